# /// script
# requires-python = ">=3.11"
# dependencies = ["torch>=2.11", "gymnasium>=1.1", "numpy>=2", "tyro>=1", "wandb>=0.32", "threadpoolctl"]
# ///
"""Soft Actor-Critic (Haarnoja et al., 2018, arxiv.org/abs/1812.05905), on thousands of envs.

It takes any Gymnasium vector env with Box actions, and keeps all its data on the device.

    python sac_vector.py --baseline   # eager PyTorch
    python sac_vector.py --compile    # the same training, faster

Read Agent.update, then train. Each speed-up is marked SPEED, beside the code that it replaces.
In shapes, B is the batch, N the number of envs, A the action's size and C the number of critics.
"""

import contextlib
import copy
import dataclasses
import functools
import gc
import inspect
import json
import math
import os
import pickle
import random
import re
import signal
import sys
import time
import types
import warnings
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
import threadpoolctl
import torch
import tyro
from torch import Tensor, nn


@dataclasses.dataclass
class Args:
    """Each field is a command-line flag."""

    env_id: str = "Pendulum-v1"  # a Gymnasium id, or my_module:MyEnv-v0
    seed: int = 1  # seeds the weights, the noise and the envs
    total_timesteps: int = 102_400  # env steps, summed over the envs
    num_envs: int = 32  # envs stepped side by side
    hidden_sizes: tuple[int, ...] = (256, 256)  # layer widths of the actor and of each critic
    num_critics: int = 2  # Q-networks, whose lowest value is the target
    buffer_size: int = 1_000_000  # replay capacity, in transitions
    batch_size: int = 256  # transitions per gradient step
    learning_starts: int = 5_000  # env steps of random actions before the first update
    train_frequency: int = 1  # steps of each env between training rounds
    gradient_steps: int = 2  # updates per training round
    gamma: float = 0.99  # discount
    tau: float = 0.02  # Polyak rate of the target critics
    policy_lr: float = 1e-3  # learning rate of the actor
    q_lr: float = 1e-3  # learning rate of the critics and the temperature
    policy_frequency: int = 1  # critic updates per actor update
    autotune: bool = True  # tune the temperature, starting from 1
    alpha: float = 0.2  # the fixed temperature under --no-autotune
    action_radius: float = 1.0  # half the range of an action that has no bounds
    tf32: bool = False  # let a GPU round the inputs of matmuls to TF32

    baseline: bool = False  # turn off every speed switch that is not named
    lerp: bool | None = None  # in-place Polyak averaging; on unless --baseline
    batched_values: bool | None = None  # all critics in one batched pass; on with --compile on a GPU
    compile: bool = False  # each gradient step as one torch.compile graph
    cudagraphs: bool = False  # capture and replay the update, the policy and the envs' bookkeeping

    device: str = "cpu"  # any torch device
    run_dir: str | None = None  # where the run is written; runs/NAME by default
    log_every: int = 6_400  # env steps between rows of the log
    track: bool = False  # log to wandb
    num_threads: int = 1  # CPU threads of torch and of NumPy
    env_kwargs: dict = dataclasses.field(default_factory=dict)  # for gym.make_vec, as in '{"g": 9.81}'
    save_every: int = 0  # env steps between snapshots of the weights; 0 keeps only the last

    def __post_init__(self) -> None:
        if self.lerp is None:
            self.lerp = not self.baseline
        if self.batched_values is None:  # it saves kernel launches, and a CPU has none to save
            self.batched_values = self.compile and self.device != "cpu" and not self.baseline
        _require(self, 0, 1, "gamma tau")
        _require(self, 0, 2**32 - 1, "seed")
        _require(self, 0, 1e15, "learning_starts log_every save_every policy_lr q_lr alpha action_radius")
        _require(self, 1, 65_536, "num_envs")
        _require(self, self.num_envs, 1e15, "buffer_size")
        _require(self, 1, 1e15, "train_frequency gradient_steps policy_frequency")
        _require(self, 1, 2**20, "batch_size")
        _require(self, 1, 16_384, "hidden_sizes num_critics num_threads")
        if self.total_timesteps <= self.learning_starts:
            raise UserError("--total-timesteps must be above --learning-starts.")


def make_env(args: Args) -> "Envs":
    """All N envs. Training, evaluation and a loaded policy get theirs here, so put vector wrappers here."""
    with _explain(f"Can't make {args.env_id}", "Check --env-id and --env-kwargs."):
        env = gym.make_vec(args.env_id, args.num_envs, **copy.deepcopy(args.env_kwargs))
    box = env.single_action_space
    if not isinstance(box, gym.spaces.Box) or box.low.ndim != 1 or box.low.dtype.kind != "f":
        raise UserError(f"Can't act in {box}. Wrap it as a flat Box of floats, or use ppo_vector.py for Discrete.")
    return Envs(env, args, *action_units(args, box))


def action_units(args: Args, box: gym.spaces.Box) -> tuple[np.ndarray, np.ndarray]:
    """The centre and radius that map [-1, 1] onto a Box. --action-radius stands in for a missing bound."""
    span = 2 * args.action_radius
    low = np.where(box.low < -1e18, np.minimum(box.high, span / 2) - span, box.low)
    high = np.where(box.high > 1e18, low + span, box.high)
    return (high + low) / 2, (high - low) / 2


def mlp(*sizes: int) -> nn.Sequential:
    """Linear layers of these widths, from input to output, with ReLUs between them."""
    layers: list[nn.Module] = []
    for n_in, n_out in zip(sizes, sizes[1:-1]):
        layers += [nn.Linear(n_in, n_out), nn.ReLU()]
    return nn.Sequential(*layers, nn.Linear(sizes[-2], sizes[-1]))


class Actor(nn.Module):
    """The policy: a diagonal Gaussian, squashed into [-1, 1] by tanh."""

    def __init__(self, args: Args, obs_dim: int, action_dim: int) -> None:
        super().__init__()
        self.net = mlp(obs_dim, *args.hidden_sizes, 2 * action_dim)

    def forward(self, obs: Tensor) -> tuple[Tensor, Tensor]:
        """The Gaussian's mean and log standard deviation, [B, A] each."""
        mean, log_std = self.net(obs).chunk(2, dim=-1)
        return mean, 3.5 * log_std.tanh() - 1.5  # log_std within [-5, 2]

    def sample(self, obs: Tensor) -> tuple[Tensor, Tensor]:
        """An action [B, A] that gradients flow through, and its log-density [B, 1]."""
        mean, log_std = self(obs)
        noise = torch.randn(mean.shape, device=obs.device)
        u = mean + log_std.exp() * noise
        log_normal = -0.5 * noise**2 - log_std - 0.5 * math.log(2 * math.pi)
        # tanh changes the density by its slope. This is log(1 - tanh(u)^2), finite for any u.
        log_slope = 2 * (math.log(2) - u - nn.functional.softplus(-2 * u))
        return u.tanh(), (log_normal - log_slope).sum(-1, keepdim=True)


class Critics(nn.ModuleList):
    """C independent Q-networks."""

    def __init__(self, args: Args, n_in: int) -> None:
        super().__init__([mlp(n_in, *args.hidden_sizes, 1) for _ in range(args.num_critics)])
        self.args = args

    def forward(self, obs: Tensor, action: Tensor) -> Tensor:
        """Every critic's Q(obs, action), [C, B, 1]."""
        x = torch.cat([obs, action], dim=-1)
        if self.args.batched_values:  # SPEED: one matmul a layer, for all C
            hidden = [nn.Linear, nn.ReLU] * len(self.args.hidden_sizes)
            if _unedited(self, [nn.Sequential, *hidden, nn.Linear]):
                return _batched_forward(self, x)
        return torch.stack([q(x) for q in self])


class Replay:
    """A ring of transitions on the device, one row each, so that a batch is one gather."""

    def __init__(self, args: Args, obs_dim: int, action_dim: int) -> None:
        self.capacity = args.buffer_size
        self.widths = [obs_dim, action_dim, 1, obs_dim, 1]
        # One more row takes the steps that are no transitions: leaving them out would wait for the device.
        self.rows = _allocate(self.capacity + 1, sum(self.widths), device=args.device)
        self.rows[0] = 0  # what a batch holds until there is a transition
        self.count = torch.tensor(0, device=args.device)  # transitions ever added

    def add(self, real: Tensor, *fields: Tensor) -> None:
        """Store N envs' (obs, action, reward, next_obs, terminated) where `real`, over the oldest rows."""
        slots = (self.count + real.cumsum(0) - 1) % self.capacity
        self.rows[torch.where(real, slots, self.capacity)] = torch.column_stack(fields)
        self.count += real.sum()

    def sample(self, batch_size: int) -> tuple[Tensor, ...]:
        """The same five fields for random rows, [B, width] each."""
        # randint takes no tensor for a bound, so draw from a huge range and wrap around.
        huge = 2**31 - 1 if self.rows.is_mps else 2**62
        index = torch.randint(huge, (batch_size,), device=self.rows.device) % self.count.clamp(1, self.capacity)
        return self.rows[index].split(self.widths, dim=1)


class Agent(nn.Module):
    """The networks, the temperature alpha, and their optimizers."""

    def __init__(self, args: Args, obs_space: gym.Space, action_space: gym.Space) -> None:
        super().__init__()
        self.args = args
        self.action_dim = gym.spaces.flatdim(action_space)
        obs_dim = gym.spaces.flatdim(obs_space)
        self.actor_dim = _actor_dim(obs_space)  # any later columns are for the critics alone
        self.actor = Actor(args, self.actor_dim, self.action_dim)
        self.critics = Critics(args, obs_dim + self.action_dim)
        self.target_critics = copy.deepcopy(self.critics).requires_grad_(False)
        self.log_alpha = nn.Parameter(torch.tensor(1.0 if args.autotune else args.alpha).log())
        self.actor_optimizer = Optimizer(self.actor.parameters(), args.policy_lr)
        self.critic_optimizer = Optimizer(self.critics.parameters(), args.q_lr)
        self.alpha_optimizer = Optimizer([self.log_alpha], args.q_lr)

    def greedy(self, obs: Tensor) -> Tensor:
        """The action without noise, for evaluation."""
        mean, _ = self.actor(obs[:, : self.actor_dim])
        return mean.tanh()

    def explore(self, obs: Tensor) -> Tensor:
        """A sampled action, for training."""
        mean, log_std = self.actor(obs[:, : self.actor_dim])
        return (mean + log_std.exp() * torch.randn_like(mean)).tanh()

    def update(self, replay: Replay, train_actor: bool) -> dict[str, Tensor]:
        """One gradient step, which returns its statistics. --compile makes all of it one graph."""
        obs, action, reward, next_obs, terminated = replay.sample(self.args.batch_size)

        # Every critic regresses to the same soft Bellman target.
        with torch.no_grad():
            alpha = self.log_alpha.exp()
            next_action, next_log_prob = self.actor.sample(next_obs[:, : self.actor_dim])
            next_q = self.target_critics(next_obs, next_action).amin(0)  # [B, 1]
            next_value = next_q - alpha * next_log_prob
            target = reward + self.args.gamma * (1 - terminated) * next_value
        q = self.critics(obs, action)
        qf_losses = (q - target).square().mean((1, 2))  # [C]
        stats = {"qf_loss": qf_losses.mean()}
        for i in range(len(q)):
            stats[f"qf{i + 1}_values"] = q[i].mean()
            stats[f"qf{i + 1}_loss"] = qf_losses[i]
        critic_loss = qf_losses.sum()
        self.critic_optimizer.zero_grad()
        critic_loss.backward()
        self.critic_optimizer.step()

        if train_actor:
            # The actor seeks value, plus alpha times entropy.
            new_action, log_prob = self.actor.sample(obs[:, : self.actor_dim])
            new_q = self.critics(obs, new_action).amin(0)
            actor_loss = (alpha * log_prob - new_q).mean()
            entropy = -log_prob.detach().mean()
            self.actor_optimizer.zero_grad()
            actor_loss.backward(inputs=_trained_by(self.actor_optimizer))  # the critics need no gradient
            self.actor_optimizer.step()

            # alpha rises while the entropy is below its target, and falls while it is above.
            target_entropy = -self.action_dim
            alpha_loss = self.log_alpha.exp() * (entropy - target_entropy)
            if self.args.autotune:
                self.alpha_optimizer.zero_grad()
                alpha_loss.backward()
                self.alpha_optimizer.step()
            stats.update(actor_loss=actor_loss, alpha_loss=alpha_loss, alpha=alpha, entropy=entropy)

        polyak(self.critics, self.target_critics, self.args)
        for optimizer in (self.critic_optimizer, self.actor_optimizer, self.alpha_optimizer):
            optimizer.zero_grad()  # SPEED: a gradient that outlives the graph is copied out of it
        return {f"losses/{name}": value.detach() for name, value in stats.items()}


@torch.no_grad()
def polyak(online: nn.Module, target: nn.Module, args: Args) -> None:
    """Move the target's weights a share tau of the way to the online network's."""
    sources = tuple(online.parameters())
    params = tuple(target.parameters())
    if args.lerp:  # SPEED: one in-place pass, no temporaries
        torch._foreach_lerp_(params, sources, args.tau)
    else:
        for param, source in zip(params, sources):
            param.copy_(args.tau * source + (1 - args.tau) * param)
    for buffer, source_buffer in zip(target.buffers(), online.buffers()):
        buffer.copy_(source_buffer)  # BatchNorm's statistics, if you add it


def train(args: Args) -> Agent:
    """Act, store and update. The agent comes back with the run's `run_dir` and `recent_return`."""
    _set_up(args)
    envs = _unseeding(make_env)(args)
    agent = Agent(args, envs.observation_space, envs.action_space).to(args.device)
    envs.reset(seed=65_536 * args.seed % 2**31)  # env i gets this plus i
    replay = Replay(args, envs.obs.shape[1], agent.action_dim)

    @torch.no_grad()
    def choose(at_random: bool) -> tuple[Tensor, Tensor]:
        """The observations, kept from the next step, and their actions."""
        obs = envs.obs.clone()
        if at_random:
            return obs, 2 * torch.rand(len(obs), agent.action_dim, device=obs.device) - 1
        return obs, agent.explore(obs)

    act = _on_a_gpu(choose, args)
    store = _on_a_gpu(replay.add, args)
    update = speed_up(agent.update, args)
    stats: dict[str, Tensor] = {}
    updates = 0

    with _VectorLog(args, envs, agent) as log:
        for t in range(1, math.ceil(args.total_timesteps / args.num_envs) + 1):
            step = t * args.num_envs
            obs, action = act(step <= args.learning_starts)
            next_obs, reward, terminated, truncated, real = envs.step(action)
            store(real, obs, action, reward, next_obs, terminated)  # not truncated, which bootstraps

            if step > args.learning_starts and t % args.train_frequency == 0:
                for _ in range(args.gradient_steps):
                    updates += 1
                    train_actor = updates % args.policy_frequency == 0
                    stats |= update(replay, train_actor)
            log.record(step, {}, stats)
    return agent


TOOLS = {  # what check, load and the other tools can't work out; training reads none of it
    "algorithm": "sac_vector",
    "size": "vector",
    "privileged": lambda key: _is_privileged(key),
    "switches": "lerp batched_values compile cudagraphs",
    "action_units": action_units,
    "sample": lambda agent, obs: agent.explore(obs),
    "q_values": lambda agent, obs, action: agent.critics(obs, action),
}


# -------- That is all of SAC. Below are the envs, how it gets fast, the log and the command line. --------


class Envs:
    """Any Gymnasium vector env, as flat tensors on the device. It sums the episodes there too."""

    def __init__(self, env: Any, args: Args, centre: Any, radius: Any) -> None:
        """The env is given centre + radius * action, within its bounds."""
        self.env = env
        self.close = env.close
        self.device = args.device
        self.observation_space = env.single_observation_space
        self.action_space = space = env.single_action_space
        spaces = {"observation_space": str(self.observation_space), "action_space": str(space)}
        env.metadata = env.metadata | {"spaces": spaces}  # for the run's record
        self.mode = gym.vector.AutoresetMode(env.metadata.get("autoreset_mode", "NextStep")).value
        if self.mode == "Disabled" or env.num_envs != args.num_envs:
            raise UserError(f"The env must be {args.num_envs} envs that reset themselves. Check make_env.")
        for single in getattr(env.unwrapped, "envs", []):
            single.reset = _unseeding(single.reset)

        bounds = (space.low, space.high) if isinstance(space, gym.spaces.Box) else (-(2**62), 2**62)
        self.units = [torch.tensor(np.array(x, space.dtype), device=self.device) for x in (centre, radius, *bounds)]
        self.account = speed_up(self._account, args)

    def reset(self, seed: int) -> None:
        """Start every env's first episode. `obs` [N, O] is always the observation to act on."""
        obs, _ = _unseeding(self.env.reset)(seed=seed)
        with _explain("Can't read the observations", "Give finite Box, Discrete, Dict or Tuple ones."):
            self.obs = self.flat(self.observation_space, obs).clone()
            np.asarray_chkfinite(self.obs.cpu())
        self.example = torch.utils._pytree.tree_leaves(obs)[0]  # actions go back as this kind of array
        self.home = _as_tensor(self.example).device
        self.resetting = torch.zeros(len(self.obs), dtype=torch.bool, device=self.device)
        self.running = torch.zeros(2, len(self.obs), device=self.device)  # each episode's return and length
        self.sums = torch.zeros(5, device=self.device)  # what `episodes` reads
        self.say_once = functools.cache(print)

    def step(self, action: Tensor) -> tuple[Tensor, ...]:
        """next_obs [N, O], then reward, terminated, truncated and real, [N] each, until the next call.

        next_obs is the true final observation where an episode ends. A row that isn't `real` is no transition.
        """
        action = self.to_env(action).to(self.home)
        if not isinstance(self.example, Tensor):
            action = self.example.__array_namespace__().from_dlpack(action)  # NumPy or JAX
        obs, *outcome, info = self.env.step(action)

        obs = self.flat(self.observation_space, obs)
        final = obs if self.mode == "NextStep" else self._final(obs, info)
        return self.account(obs, final, *[_as_tensor(x).to(self.device).flatten() for x in outcome])

    def to_env(self, action: Tensor) -> Tensor:
        """A new tensor, so the env may read it late."""
        centre, radius, low, high = self.units
        action = action.nan_to_num().to(centre.dtype)  # the log reports a divergence, which needn't crash the env
        return (centre + radius * action).clamp(low, high)

    def _final(self, obs: Tensor, info: dict) -> Tensor | None:
        """[N, O], with the final observation where an episode has ended. None if the env keeps it back."""
        final: Any = info.get("final_obs", info.get("final_observation"))
        space = self.observation_space
        if not isinstance(final, np.ndarray) or final.dtype != object:
            return None if final is None else self.flat(space, final)
        rows = [i for i, x in enumerate(final) if x is not None]  # Gymnasium's own list just those
        batch: Any = gym.vector.utils.create_empty_array(space, len(rows))
        obs = obs.clone()
        obs[rows] = self.flat(space, gym.vector.utils.concatenate(space, final[rows], batch))
        return obs

    def _account(self, obs: Tensor, final: Tensor | None, *outcome: Tensor) -> tuple[Tensor, ...]:
        reward, terminated, truncated = outcome
        played = ~self.resetting  # under NextStep, the step after an end only resets
        terminated = played & terminated.bool()
        truncated = played & truncated.bool()
        done = terminated | truncated
        next_obs = torch.where(done[:, None], self.obs if final is None else final, obs)
        unknown = truncated & ~terminated & (final is None)  # there is nothing true to bootstrap from
        broken = ~(reward + obs.sum(1) + next_obs.sum(1)).isfinite()
        reward = torch.where(played & ~broken, reward.float(), 0)

        self.running += torch.stack([reward, played])
        self.sums += torch.stack([*(self.running * done), done, unknown, broken]).sum(1)
        self.running *= ~done
        self.resetting.copy_(done & (self.mode == "NextStep"))
        self.obs.copy_(obs.nan_to_num(0, 0, 0))  # a NaN stops the run at the next log, with its weights unspoilt
        return next_obs.nan_to_num(0, 0, 0), reward, terminated, truncated, played & ~unknown & ~broken

    def flat(self, space: Any, x: Any) -> Tensor:
        """A batch of observations as [N, O], with what only the critic may see at the end."""
        if isinstance(space, gym.spaces.Dict | gym.spaces.Tuple):
            keys: Any = range(len(space)) if isinstance(space, gym.spaces.Tuple) else sorted(space, key=_is_privileged)
            return torch.cat([self.flat(space[key], x[key]) for key in keys], dim=1)
        x = _as_tensor(x).to(self.device)
        if isinstance(space, gym.spaces.Discrete):
            x = nn.functional.one_hot(x.long() - int(space.start), int(space.n))
        return x.reshape(len(x), gym.spaces.flatdim(space)).float()

    def episodes(self) -> dict[str, float]:
        """The mean and count of the episodes since the last call. This waits for the device."""
        total, length, count, unknown, broken = self.sums.tolist()
        self.sums.zero_()
        if broken:
            raise UserError("The env gave a NaN or infinite reward or observation. Fix the env.")
        if unknown:
            self.say_once('The env gives no info["final_obs"], so the step that meets a time limit isn\'t learnt from.')
        if not count:
            return {}
        return {
            "charts/episodic_return": total / count,
            "charts/episodic_length": length / count,
            "charts/episodes": count,
        }


def _as_tensor(x: Any) -> Tensor:
    """An array of NumPy, torch or JAX. It may share the env's memory."""
    if isinstance(x, Tensor):
        return x.detach()
    return torch.from_numpy(x.copy()) if isinstance(x, np.ndarray) else torch.from_dlpack(x)


def _is_privileged(key: str) -> bool:
    """Whether only the critic may see this entry of a Dict observation."""
    return key in ("critic", "privileged_state")


def _actor_dim(space: Any) -> int:
    """How many of a flat observation's first columns the actor sees."""
    parts = space.items() if isinstance(space, gym.spaces.Dict) else [("", space)]
    return sum(gym.spaces.flatdim(part) for key, part in parts if not _is_privileged(key))


def _allocate(*shape: int, device: str) -> Tensor:
    """torch.empty, refused now if it can't fit: Linux would grant it, then kill the run as it fills."""
    size = 4 * math.prod(shape)
    with _explain(f"{size / 1e9:.1f} GB don't fit", "Lower --buffer-size."):
        if device == "cpu" and os.name == "posix" and size > os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"):
            raise MemoryError("that is more than this machine has")
        return torch.empty(shape, device=device)


def _on_a_gpu(fn: Callable, args: Args) -> Callable:
    """speed_up(fn), for a few small ops. On a CPU they wouldn't win back their compiling."""
    return speed_up(fn, args) if args.device != "cpu" or args.cudagraphs else fn


class Optimizer(nn.Module):
    """AdamW, written out because torch.optim's step() doesn't trace into one graph.

    It sees its parameters as one long vector. Its state is buffers, so the agent saves it.
    """

    def __init__(
        self,
        params: Iterable[Tensor],
        lr: float,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
    ) -> None:
        super().__init__()
        params = dict.fromkeys(params)  # once each, though two networks may share a trunk
        self.params = [p for p in params if p.requires_grad]
        self.frozen = [p for p in params if not p.requires_grad]
        self.betas = betas
        self.eps = eps
        self.weight_decay = weight_decay
        size = sum(p.numel() for p in self.params)
        self.m = nn.Buffer(self.params[0].new_zeros(size))  # running mean of the gradient
        self.v = nn.Buffer(self.m.clone())  # and of its square
        self.lr = nn.Buffer(self.m.new_tensor(lr))  # to schedule it, call lr.fill_()
        self.bias1 = nn.Buffer(self.m.new_tensor(0))  # 1 - beta1^t, after t steps
        self.bias2 = nn.Buffer(self.m.new_tensor(0))  # 1 - beta2^t

    def zero_grad(self, set_to_none: bool = True) -> None:
        for p in self.params:
            p.grad = None if set_to_none else torch.zeros_like(p)

    @torch.no_grad()
    def step(self, max_norm: float = 0.0) -> None:
        """Follow each parameter's .grad. `max_norm` clips as clip_grad_norm_ does, but faster."""
        if any(p.requires_grad for p in self.frozen):
            raise UserError("A parameter was frozen when its Optimizer was made. Make a new Optimizer.")
        grads = [torch.zeros_like(p) if p.grad is None else p.grad for p in self.params]
        g = torch.cat([grad.flatten() for grad in grads])
        if max_norm:
            g = g * (max_norm / (g.norm() + 1e-6)).clamp(max=1)

        beta1, beta2 = self.betas
        self.m.lerp_(g, 1 - beta1)
        self.v.lerp_(g * g, 1 - beta2)
        self.bias1.mul_(beta1).add_(1 - beta1)
        self.bias2.mul_(beta2).add_(1 - beta2)
        rms = (self.v * (1 / self.bias2)).sqrt()
        step = self.lr / self.bias1 * self.m / (rms + self.eps)

        params = [p for p in self.params if p.requires_grad]
        if self.weight_decay:
            torch._foreach_mul_(params, 1 - self.lr * self.weight_decay)
        pieces = zip(step.split([p.numel() for p in self.params]), self.params)
        torch._foreach_sub_(params, [piece.view_as(p) for piece, p in pieces if p.requires_grad])

    def descend(self, loss: Tensor, max_norm: float = 0.0) -> None:
        """The three usual calls in one, leaving each .grad as it was. To read those, write them out."""
        before = [p.grad for p in self.params]
        self.zero_grad()
        loss.backward(inputs=[p for p in self.params if p.requires_grad])
        self.step(max_norm)
        for p, grad in zip(self.params, before):
            p.grad = grad


def _trained_by(optimizer: Any) -> list[Tensor]:
    """The unfrozen parameters of our Optimizer, or of one of torch's."""
    groups = [{"params": optimizer.params}] if isinstance(optimizer, Optimizer) else optimizer.param_groups
    return [p for group in groups for p in group["params"] if p.requires_grad]


def _batched_forward(critics: nn.ModuleList, x: Tensor) -> Tensor:
    """torch.stack([q(x) for q in critics]) for plain MLPs, a layer of all at a time."""
    x = x.expand(len(critics), *x.shape)  # [C, B, width]
    for layers in zip(*critics):
        if isinstance(layers[0], nn.ReLU):
            x = x.relu()
        else:
            weight = torch.stack([layer.weight for layer in layers])
            bias = torch.stack([layer.bias for layer in layers])
            x = torch.vmap(nn.functional.linear)(x, weight, bias)
    return x


def _unedited(critics: nn.ModuleList, layers: Sequence[type]) -> bool:
    """Whether each critic is just these modules, with biases, and no hook or patch that batching would skip."""
    modules = [module for q in critics for module in q.modules()]
    for module in modules:
        patched = not isinstance(module.forward, types.MethodType)
        hooked = module._forward_hooks or module._forward_pre_hooks or module._backward_hooks
        if patched or hooked or module._backward_pre_hooks or (type(module) is nn.Linear and module.bias is None):
            return False
    return [type(module) for module in modules] == list(layers) * len(critics)


def speed_up(fn: Callable, args: Args, **options: object) -> Callable:
    """fn as one graph, which --compile compiles and --cudagraphs replays.

    Dynamo, the tracer of torch.compile, traces fn again whenever a module or a Python value that
    it read has changed. `options` go to the compiler, Inductor.
    """
    if not args.compile and not args.cudagraphs:
        return fn

    def backend(graph: Any, inputs: list[Tensor]) -> Callable:
        if args.compile:  # SPEED: no Python between ops, and elementwise ops fuse
            graph = _compile(graph, inputs, args, options)
        if args.cudagraphs:  # SPEED: one launch replays every kernel
            graph = CudaGraph(graph)
        return _refusing_hooks(graph, inputs) if torch.is_grad_enabled() and not pieces else graph

    whole = _trace_whole(fn, backend)
    pieces: Callable | None = None

    def call(*inputs: object) -> object:
        nonlocal pieces
        if pieces:
            return pieces(*inputs)
        try:
            return whole(*inputs)
        except torch._dynamo.exc.FailOnRecompileLimitHit:
            check = torch._dynamo.utils.guard_failures[fn.__code__][-1].split("#")[0]  # self.beta == 0.4
            raise UserError(f"The value in `{check}` keeps changing. Make it an nn.Buffer, and fill_() it.") from None
        except (torch._dynamo.exc.Unsupported, torch._dynamo.exc.TorchRuntimeError) as error:
            advice = _advice(error)
        except NotImplementedError as error:
            advice = str(error)
        out = fn(*inputs)  # tracing ran nothing, so a bug in fn raises its own error here
        if args.cudagraphs:
            raise UserError(f"--cudagraphs needs one graph. {advice}")
        print(f"Going on in several graphs, at about half the speed. {advice}", flush=True)
        pieces = _trace_in_pieces(fn, backend)
        return out

    return _at_fixed_addresses(call, args.device) if args.cudagraphs else call


def _trace_whole(fn: Callable, backend: Callable) -> Callable:
    """torch.compile(fn, fullgraph=True), except that .item() is a break, as it is to a CUDA graph."""
    gc.set_threshold(200_000)  # SPEED: tracing makes millions of objects, and few are garbage
    _mend_dynamo()
    config: Any = torch._dynamo.config
    # SPEED: no profiler marks at each call, and checks in C++, not Python.
    slow = ("record_runtime_overhead", "use_lamba_guard_for_object_aliasing")
    settings = config.patch(
        trace_autograd_ops=True,  # lets backward() into the graph
        skip_nnmodule_hook_guards=False,  # notices a hook that is added later
        automatic_dynamic_shapes=False,  # a changed number gets its own graph
        fail_on_recompile_limit_hit=True,  # and never, without a word, eager code
        **{name: False for name in slow if hasattr(config, name)},
    )

    def keep(guards: Sequence) -> list[bool]:  # SPEED: check all that fn read but torch's own insides
        insides = "__import_torch_dot_|__builtins_dict_|hooks_with_kwargs"
        return [not re.search(insides, guard.name) for guard in guards]

    dynamo: Any = torch._dynamo.optimize(backend, guard_filter_fn=keep)

    @functools.wraps(dynamo.callback)
    def trace(*frame: object) -> object:  # the settings hold only here: they would spoil other compiled code
        with settings, torch._dynamo.error_on_graph_break(True):
            return trace.__wrapped__(*frame)

    def call(*inputs: object) -> object:  # SPEED: all that matters of torch.compile's wrapper
        previous = set_eval_frame(trace)
        try:
            return fn(*inputs)
        finally:
            set_eval_frame(previous)

    set_eval_frame: Any = torch._C._dynamo.eval_frame.set_eval_frame
    dynamo.callback = trace
    return call if inspect.ismethod(fn) else dynamo(fn)


def _refusing_hooks(graph: Callable, inputs: list[Tensor]) -> Callable:
    """The graph, behind a check for gradient hooks, which a traced backward() would skip."""
    trained = [i for i, x in enumerate(inputs) if x.requires_grad]

    def call(*tensors: Tensor) -> object:
        for i in trained:
            if tensors[i]._backward_hooks or tensors[i]._post_accumulate_grad_hooks:
                raise NotImplementedError("A gradient hook needs Python. For full speed, edit .grad before step().")
        return graph(*tensors)

    return call


@functools.cache
def _mend_dynamo() -> None:
    """Dynamo has one object for None, which tracing a .grad of None overwrites. Hand it a copy."""
    tensor: Any = torch._dynamo.variables.TensorVariable
    if read_grad := getattr(tensor, "method_attr_grad", None):  # torch 2.11 has no such fault
        tensor.method_attr_grad = lambda *inputs: copy.copy(read_grad(*inputs))


def _trace_in_pieces(fn: Callable, backend: Callable) -> Callable:
    """torch.compile(fn), with a graph between each break and the next."""
    agent = getattr(fn, "__self__", fn)
    for part in vars(agent).values():
        if isinstance(part, torch.optim.Optimizer):  # compiled, it would recompile at each new rate
            part.step = torch.compiler.disable(part.step)  # type: ignore[method-assign]
    # A traced backward() would silently miss the parameters that an earlier graph used.
    untraced_backward = torch._dynamo.config.patch(trace_autograd_ops=False, fail_on_recompile_limit_hit=False)
    return untraced_backward(torch.compile(fn, backend=backend))


def _advice(error: Any) -> str:
    """The line that broke the graph, Dynamo's reason, and the mend."""
    frames = [frame for frame in error.real_stack if torch.__path__[0] not in frame.filename]
    reason = str(error).splitlines()[0]
    return (
        f"Line {frames[-1].lineno}, `{frames[-1].line}`, needs Python ({reason}). For full speed, use "
        "Optimizer for torch.optim, torch.where for an `if`, and the statistics for print or .item()."
    )


def _compile(graph: Any, inputs: list, args: Args, options: dict) -> Callable:
    """Dynamo's graph, as Inductor's kernels."""
    ops = len(graph.graph.nodes)  # a Python loop is unrolled, turn by turn
    print(f"Compiling {ops} ops: up to a minute for 500, or seconds once cached.", flush=True)
    for node in graph.graph.nodes:  # Inductor can't take p.data -= x
        sets_data = getattr(node.target, "__name__", "") in ("set_", "shallow_copy_data_")
        if sets_data and re.match("iadd|isub|imul|itruediv", str(node.args[-1])):
            node.target = Tensor.copy_
    if getattr(args, "fuse_thin", True):  # a flag in the full scripts
        _rewrite_linears(graph.graph)
    graph.recompile()
    on_cpu = args.device == "cpu"
    # The baseline's noise: torch's own generator, called in the written order.
    same_noise = {"fallback_random": True, "reorder_for_locality": False, "reorder_for_peak_memory": False}
    speed = {  # SPEED; one that this torch lacks is skipped
        "pattern_matcher": False,  # it would undo _rewrite_linears
        "size_asserts": False,  # Dynamo has checked the shapes
        "cpp.enable_tiling_heuristics": False,  # always vectorise
        "cpp.vec_isa_ok": True,  # build no test programs to probe the CPU
        "cpp.threads": args.num_threads,  # so that the cache keeps kernels for each count
        "compile_threads": 1,  # a pool of compilers takes longer to start than it saves
        "cpp_wrapper": on_cpu,  # call the kernels from C++
        "force_pointwise_cat": not on_cpu,  # fuse cat into its neighbours
    }
    known = torch._inductor.list_options()
    speed = {name: value for name, value in speed.items() if name in known}
    return torch._inductor.compile(graph, inputs, options | speed | same_noise)


def _rewrite_linears(graph: torch.fx.Graph) -> None:
    """SPEED: the bias fuses into the next kernel, and so does all of a layer too thin for a matmul."""

    def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        side = len(weight) if x.is_cpu else min(weight.shape)  # weight is [out, in]
        out = (x.unsqueeze(-2) * weight).sum(-1) if side < 8 else x @ weight.T
        return out if bias is None else out + bias

    for node in graph.find_nodes(op="call_function", target=nn.functional.linear):
        node.target = linear


def _at_fixed_addresses(fn: Callable, device: str) -> Callable:
    """fn, on a lasting copy of each tensor argument, since a CUDA graph reads the addresses that it recorded."""
    slot = functools.cache(lambda i, shape, dtype: torch.empty(shape, dtype=dtype, device=device))
    written = set()  # the arguments that fn changes in place

    def call(*inputs: Any) -> object:
        fixed = list(inputs)
        versions = {}
        for i, x in enumerate(inputs):
            if type(x) is Tensor:
                fixed[i] = slot(i, x.shape, x.dtype).copy_(x, non_blocking=True)
                versions[i] = fixed[i]._version
        out = fn(*fixed)
        for i, version in versions.items():
            if i in written or fixed[i]._version != version:
                written.add(i)
                inputs[i].copy_(fixed[i])
        return out

    return call


class CudaGraph:
    """Records fn's kernels once, then replays them with one launch.

    A replay reads the recorded addresses and overwrites the last output.
    """

    replays = 0  # of all graphs; a replay writes to tensors without raising their _version

    def __init__(self, fn: Callable) -> None:
        self.fn = fn
        self.stream = torch.cuda.Stream()
        self.addresses = [-1]  # of the recorded inputs; this matches no call
        self.misses = 0  # calls in a row that had to record
        warnings.filterwarnings("error", "The CUDA Graph is empty")  # replaying it would train nothing

    def __call__(self, *tensors: Tensor) -> Any:
        """Replay, or record again if a tensor has moved."""
        addresses = list(map(Tensor.data_ptr, tensors))
        if addresses == self.addresses:
            self.graph.replay()
            CudaGraph.replays += 1
            self.misses = 0
            return self.out
        if len({x.device for x in tensors}) > 1:
            raise UserError("A tensor isn't on --device. Make it an nn.Buffer.")
        if self.misses == 8:
            raise UserError("A tensor is replaced at every call. Keep one, and copy_() into it.")

        self.stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self.stream):  # this call's real work, and the warm-up
            out = self.fn(*tensors)
        self.graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(self.graph, stream=self.stream):  # records, and runs no kernel
            self.out = self.fn(*tensors)
        self.addresses = addresses
        self.misses += 1
        return out


def _choose_matmuls(args: Args, log: "Log") -> None:
    """--tf32, or else the fastest that keep float32, until the log closes."""
    if args.tf32:
        log.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
        torch.set_float32_matmul_precision("high")
    elif args.compile and args.device == "cpu" and "AMD" in str(torch.cpu.get_capabilities()):
        # SPEED: oneDNN uses AMD's AVX-512 and MKL doesn't. Allowing bf16 is torch's only way to pick it.
        matmul = torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
        log.callback(setattr, matmul, "fp32_precision", matmul.fp32_precision)
        matmul.fp32_precision = "bf16"
        x = torch.full((256, 256), 1 + 2**-20)  # fewer bits would round this to 1
        if not x.equal(x @ torch.eye(256)):
            matmul.fp32_precision = "ieee"


def tune_cpu(args: Args) -> None:
    """Settings for the whole process."""
    torch.set_num_threads(args.num_threads)
    threadpoolctl.threadpool_limits(args.num_threads)  # NumPy's BLAS has threads of its own
    # SPEED: glibc gives freed memory back to the kernel, and the next update faults it in again.
    # Once it has freed a block this big, it keeps the smaller ones.
    np.empty(30_000_000, np.uint8)


def _set_up(args: Args) -> None:
    """Check that this machine can do the run, and seed it."""
    with _explain(f"Can't use --device {args.device}", "Use --device cpu."):
        device = torch.zeros(1, device=args.device).device
    if device.type == "cuda":
        torch.cuda.set_device(device)  # streams and graphs belong to the current device
        if args.compile and not args.cudagraphs:
            print("Add --cudagraphs: a graph launches all of an update's kernels at once, which is faster.")
    elif args.cudagraphs:
        raise UserError("--cudagraphs needs a CUDA GPU. Add --device cuda, or drop --cudagraphs.")
    if args.compile:
        from torch._inductor.cpp_builder import get_cpp_compiler  # private; compiling would ask it later

        with _explain("Can't compile", "Install g++, or drop --compile."):
            get_cpp_compiler()
    if args.compile or args.cudagraphs:
        torch.compiler.reset()  # earlier runs in this process would count as recompiles
    tune_cpu(args)
    _seed(args.seed)


def _unseeding(fn: Callable) -> Callable:
    """fn, after which the global generators start anew if it has seeded them. Or runs would repeat."""
    clean_calls = 0

    def state() -> int:
        return zlib.crc32(pickle.dumps([random.getstate(), np.random.get_state(), torch.get_rng_state().numpy()]))

    def call(*inputs: object, **options: object) -> object:
        nonlocal clean_calls
        if clean_calls == 2:  # looking takes longer than most resets
            return fn(*inputs, **options)
        before = state()
        out = fn(*inputs, **options)
        if state() == before:
            clean_calls += 1
        else:
            _seed(before)
        return out

    return call


def _seed(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)


_FILE = Path(globals().get("__file__", "notebook"))
_SOURCE = _FILE.read_bytes() if _FILE.is_file() else b""  # now, as the file may be edited during a run


class Log(contextlib.ExitStack):
    """The run's folder, its progress line, and wandb under --track.

    However its `with` block ends, it saves `parts`: the agent, and all else with a state_dict().
    """

    def __init__(self, args: Args, env: Any = None, **parts: Any) -> None:
        super().__init__()
        self.args = args
        self.parts = parts
        self.began = time.time()
        self.step = 0  # env steps that the weights have seen
        self.last = (0, self.began)  # the step and time of the last progress line
        self.returns: list[float] = []  # of the last 20 episodes

        name = re.sub(r"[^\w.-]", "_", f"{args.env_id}__{_FILE.stem}__{args.seed}__{self.began}")
        self.dir = Path(args.run_dir or f"runs/{name}")
        for file in ("config.json", "metrics.jsonl", "script.py", "weights.pt"):
            if (self.dir / file).exists():
                raise UserError(f"{self.dir} already holds a run. Choose another --run-dir.")
        self.dir.mkdir(parents=True, exist_ok=True)
        config = vars(args) | {"exp_name": _FILE.stem, "modules": _sibling_modules()}
        config["env_kwargs_typed"] = repr(args.env_kwargs)  # JSON has no tuples
        if env:
            config |= env.metadata.get("spaces", {})
        if "NormalizeObservation" in str(env):
            print("NormalizeObservation's statistics won't be saved. Keep them in the Agent, as buffers.")
        if args.track:
            self._track(name, config)
        self.file = self.enter_context((self.dir / "metrics.jsonl").open("x", buffering=1))
        (self.dir / "config.json").write_text(json.dumps(config, indent=1, default=repr))
        (self.dir / "script.py").write_bytes(_SOURCE)
        if args.track:
            self.wandb.save(self.dir / "script.py", self.dir, glob=False)

        self.callback(self._save, self.dir / "weights.pt")
        with contextlib.suppress(ValueError):  # only the main thread may handle a signal
            previous = signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))  # and so save
            self.callback(signal.signal, signal.SIGTERM, previous)

    def _track(self, name: str, config: dict) -> None:
        """Join the caller's wandb run, or start one in a group with this setting's other seeds."""
        import wandb

        self.wandb: Any = wandb.run
        if not self.wandb:
            setting = zlib.crc32(repr(vars(self.args) | {"seed": 0, "run_dir": ""}).encode() + _SOURCE)
            self.wandb = wandb.init(
                project=os.getenv("WANDB_PROJECT", "briskrl"),
                group=os.getenv("WANDB_RUN_GROUP", f"{self.args.env_id}__{_FILE.stem}__{setting:x}"),
                name=os.getenv("WANDB_NAME", name),
                dir=self.dir,
            )
            self.push(lambda _, error, __: self.wandb.finish(int(error is not None)))
        config["wandb_run"] = self.wandb.project, self.wandb.group, self.wandb.name
        self.wandb.config.update(config, allow_val_change=True)
        self.wandb.define_metric("*", step_metric="global_step")  # rows with one wandb step would merge

    def write(self, step: int, row: dict) -> None:
        """Add one row to metrics.jsonl. A tensor becomes a number, or a list."""
        row = {"global_step": step, "charts/wall_time": time.time() - self.began} | row
        line = json.dumps(row, default=lambda x: x.squeeze().tolist())
        print(line, file=self.file)
        if self.args.track:
            self.wandb.log(json.loads(line))

    def record(self, step: int, info: dict, stats: dict | None = None) -> None:
        """Log the episode if it has just ended. With `stats`, also log and save whatever is due."""
        if episode := info.get("episode"):
            self.returns = [*self.returns[-19:], episode["r"]]
            self.write(step, {"charts/episodic_return": episode["r"], "charts/episodic_length": episode["l"]})
        if stats is None:
            return
        before = self.step
        self.step = step
        if 0 < self.args.log_every <= step - self.last[0] or step >= self.args.total_timesteps:
            self._report(step, stats)
        every = self.args.save_every
        if every and step // every > before // every:
            self._save(self.dir / f"snapshots/{step}.pt")

    def _report(self, step: int, stats: dict) -> None:
        if not all(torch.as_tensor(x).isfinite().all() for name, x in stats.items() if "loss" in name):
            raise UserError(f"The loss is NaN or infinite by step {step}. Lower the learning rate.")
        last_step, last_time = self.last
        sps = (step - last_step) / (time.time() - last_time)
        self.last = (step, time.time())
        self.write(step, stats | {"charts/SPS": sps})
        recent = np.mean(self.returns or math.nan)
        left = max(self.args.total_timesteps - step, 0) / sps
        print(f"step {step}  {sps:.0f} steps/s  return {recent:.1f}  {left:.0f} s left", flush=True)

    def _save(self, path: Path) -> None:
        agent = self.parts["agent"]
        agent.run_dir = self.dir
        agent.recent_return = np.mean(self.returns or math.nan)
        if any(p.isnan().any() for p in agent.parameters()):
            raise UserError(f"The weights are NaN by step {self.step}. Lower the learning rate.")
        state = {name: part.state_dict() for name, part in self.parts.items()}
        partial = path.with_suffix(".partial")  # so that a file appears whole or not at all
        with _explain(f"Can't write {path}", "Free some disk space."):
            path.parent.mkdir(exist_ok=True)
            torch.save(state | {"global_step": self.step}, partial)
        partial.replace(path)
        print(f"Saved {path}")


class _VectorLog(Log):
    """A Log whose rows hold the mean and count of the episodes since the last."""

    def __init__(self, args: Args, envs: Envs, agent: Agent) -> None:
        super().__init__(args, envs.env, agent=agent)
        self.envs = envs
        self.callback(envs.close)
        _choose_matmuls(args, self)

    def _report(self, step: int, stats: dict) -> None:
        episodes = self.envs.episodes()
        if episodes:
            self.returns = [episodes["charts/episodic_return"]]
        super()._report(step, stats | episodes)


def _sibling_modules() -> dict[str, int]:
    """A checksum of each imported module that isn't installed, so that opening the run can notice an edit."""
    checksums = {}
    for name, module in sys.modules.copy().items():
        file = str(getattr(module, "__file__", ""))
        if not re.search(r"-packages|/python3\.", file) and os.path.isfile(file):
            checksums[name] = zlib.crc32(Path(file).read_bytes())
    return checksums


class UserError(SystemExit, Exception):
    """A cause and its mend. `except Exception` catches it, and uncaught it is just that one line."""


@contextlib.contextmanager
def _explain(problem: str, mend: str) -> Iterator[None]:
    """Turn any error in the block into a UserError."""
    try:
        yield
    except Exception as error:
        cause = str(error).partition("\n")[0]
        raise UserError(f"{problem} ({cause or repr(error)}). {mend}") from error


def _require(args: Args, low: float, high: float, names: str) -> None:
    """Refuse a number outside [low, high] in any of these flags."""
    for name in names.split():
        for value in np.ravel(getattr(args, name, ())):
            if value is not None and not low <= value <= high:
                flag = name.replace("_", "-")
                raise UserError(f"--{flag} is {value}. Choose a value from {low} to {high:.10g}.")


def _whole_number(word: str) -> int:
    if not float(word).is_integer():
        raise ValueError(f"{word} isn't a whole number")
    return int(float(word))


def parse_args(argv: list[str]) -> Args:
    """tyro's parser, taught to read an int such as 1e6, and a dict as JSON."""

    def spec(metavar: str, read: Callable) -> Any:
        return tyro.constructors.PrimitiveConstructorSpec(
            nargs=1,
            metavar=metavar,
            instance_from_str=lambda words: read(*words),
            is_instance=lambda value: value is not None,
            str_from_instance=lambda value: [str(value)],
        )

    specs = {int: spec("INT", _whole_number), dict: spec("JSON", json.loads)}
    registry = tyro.constructors.ConstructorRegistry()
    registry.primitive_rule(lambda info: specs.get(info.type))
    return tyro.cli(Args, args=argv, description=__doc__, config=[tyro.conf.DisallowNone], registry=registry)


if __name__ == "__main__":
    try:
        train(parse_args(sys.argv[1:]))
    except UserError as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
