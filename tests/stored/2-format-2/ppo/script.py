# /// script
# requires-python = ">=3.11"
# dependencies = [
#     "torch>=2.11", "gymnasium>=1.1", "numpy>=2", "tyro>=1", "wandb>=0.32", "tqdm", "filelock", "threadpoolctl",
#     "cloudpickle",
# ]
# ///
"""Proximal Policy Optimization (Schulman et al., 2017, arxiv.org/abs/1707.06347), for Discrete and Box actions.

    python ppo_fast.py --compile
    python ppo_fast.py --baseline
    python ppo_fast.py --compile --env-id HalfCheetah-v4

To edit: networks are in Actor and Critic, the loss in Agent. Each speed-up is marked SPEED, beside what it replaces.
"""

from __future__ import annotations

import contextlib
import copy
import ctypes
import dataclasses
import functools
import gc
import inspect
import itertools
import json
import math
import multiprocessing
import os
import random
import re
import shlex
import shutil
import signal
import sys
import sysconfig
import tempfile
import threading
import time
import zipfile
from ast import literal_eval
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple, get_type_hints
from unittest import mock

import cloudpickle
import filelock
import gymnasium as gym
import numpy as np
import threadpoolctl
import torch
import tyro
from torch import Tensor, nn
from tqdm import tqdm

Stats = dict[str, Tensor]
_FILE = Path(globals().get("__file__", "notebook"))
_QUICK_TANH = {"cpp.use_decompose_tanh": True}  # SPEED: Inductor computes tanh from exp


@dataclasses.dataclass
class Args:
    env_id: str = "CartPole-v1"  # a Gymnasium id, or my_module:MyEnv-v0
    env_kwargs: dict[str, Any] = dataclasses.field(default_factory=dict)  # for gym.make, as in '{"g": 9.81}'
    seed: int = 1  # seeds the weights, the noise and the envs
    total_timesteps: int | None = None  # env steps, summed over the envs; 5e5 for Discrete actions, 1e6 for Box
    num_envs: int | None = None  # envs stepped side by side; 4 for Discrete, 1 for Box
    hidden_sizes: tuple[int, ...] = (64, 64)  # layer widths of the actor and of the critic
    num_steps: int | None = None  # steps of each env per rollout; 128 for Discrete, 2048 for Box
    num_minibatches: int | None = None  # gradient steps per epoch; 4 for Discrete, 32 for Box
    update_epochs: int | None = None  # passes over each rollout; 4 for Discrete, 10 for Box
    learning_rate: float | None = None  # Adam's; 2.5e-4 for Discrete, 3e-4 for Box
    anneal_lr: bool = True  # lower the learning rate linearly to 0
    gamma: float = 0.99  # discount
    gae_lambda: float = 0.95  # GAE's trace decay
    clip_coef: float = 0.2  # clip range of the probability ratio, and of the value's change
    clip_vloss: bool = True  # clip the value loss too
    norm_adv: bool = True  # standardise advantages in each minibatch
    ent_coef: float | None = None  # weight of the entropy bonus; 0.01 for Discrete, 0 for Box
    vf_coef: float = 0.5  # weight of the value loss
    max_grad_norm: float = 0.5  # gradient clipping; 0 turns it off
    target_kl: float | None = None  # skip the remaining epochs once the KL passes this
    norm_obs: bool | None = None  # standardise observations; on for Box
    norm_reward: bool | None = None  # scale rewards by the spread of the discounted return; on for Box
    state_dependent_std: bool = False  # Box: the actor outputs log_std too
    rescale_actions: bool | None = None  # Box: scale the Gaussian to bounds far from [-1, 1]; on for a new run
    init_from: str | None = None  # start from the weights and normalisers of this run folder

    # Speed switches. Each changes the speed and nothing else.
    baseline: bool = False  # turn off every switch that is not named
    batched_values: bool | None = None  # all values in one pass after the rollout; on unless --baseline
    lean_envs: bool | None = None  # step the envs without the vector env's bookkeeping; on unless --baseline
    keep_heap: bool | None = None  # stop glibc from handing freed memory back; on unless --baseline
    onednn: bool | None = None  # matmuls in oneDNN; on for all but small networks on AMD CPUs with AVX-512
    fuse_thin: bool | None = None  # compile thin matmuls as loops; on with --compile on a GPU, or where --onednn is
    numpy_policy: bool | None = None  # act through NumPy; on with --compile on a CPU
    compile: bool = False  # each gradient step as one torch.compile graph
    cudagraphs: bool = False  # capture and replay the update and the policy
    fused_adam: bool | None = None  # accepted, and does nothing: every mode has the one optimizer
    few_guards: bool | None = None  # accepted, and does nothing: torch.compile keeps all its checks

    # The run.
    device: str = "cpu"  # any torch device
    num_threads: int = 1  # CPU threads of torch and of NumPy's BLAS
    async_envs: bool = False  # step each env in a subprocess
    run_dir: str | None = None  # where the run is written; runs/NAME by default
    resume: bool = False  # continue the run in --run-dir, or start it
    log_every: int = 10_000  # env steps between loss rows; 0 means only at the end
    save_every: int = 50_000  # env steps between checkpoints; 0 means only at the end
    eval_every: int = 0  # env steps between greedy evaluations; 0 means only at the end
    eval_episodes: int = 20  # episodes per evaluation; 0 turns evaluation off
    eval_max_steps: int = 10_000  # where an evaluation episode is cut off
    capture_video: bool = False  # film the first episode of each evaluation
    track: bool = False  # log to wandb
    exp_name: str = _FILE.stem  # part of the run's name
    wandb_project_name: str = "briskrl"  # wandb project
    wandb_entity: str | None = None  # wandb team or user
    wandb_group: str | None = None  # wandb group; one per env, script and mode by default

    def __post_init__(self) -> None:
        settle(self)


def with_defaults(args: Args) -> Args:
    with make_env(args) as env:
        box = isinstance(env.action_space, gym.spaces.Box)
    defaults: dict[str, Any] = {"total_timesteps": (500_000, 1_000_000), "learning_rate": (2.5e-4, 3e-4)}
    defaults |= {"num_envs": (4, 1), "num_steps": (128, 2048), "num_minibatches": (4, 32), "update_epochs": (4, 10)}
    defaults |= {"ent_coef": (0.01, 0.0), "norm_obs": (False, True), "norm_reward": (False, True)}  # (Discrete, Box)
    args = dataclasses.replace(args, **{k: pair[box] for k, pair in defaults.items() if getattr(args, k) is None})
    if (size := args.num_envs * args.num_steps) % args.num_minibatches or size < 2 * args.num_minibatches:
        raise UserError(f"--num-minibatches must split the rollout's {size} steps into equal parts of 2 or more.")
    return args


def make_env(args: Args, **kwargs: Any) -> gym.Env:
    env = gym_make(args, **kwargs)
    if not isinstance(env.action_space, gym.spaces.Discrete | gym.spaces.Box):
        raise unsupported(env.action_space)
    return Adapter(env, units=None if args.rescale_actions is False else action_units)  # flat float32 observations


def make_envs(args: Args) -> gym.vector.VectorEnv:
    return vectorize(functools.partial(make_env, args), args)


def action_units(box: Any) -> tuple[np.ndarray, np.ndarray]:
    """The centre and radius that map a unit Gaussian onto a Box. Bounds near [-1, 1], or infinite, need no scaling."""
    low, high = np.array([box.low, box.high], float).clip(-1e30, 1e30)
    centre, radius = (high + low) / 2, (high - low) / 2
    unscaled = (radius > 1e18) | ((abs(centre) <= 0.5) & (radius >= 0.25) & (radius <= 3))
    return np.where(unscaled, np.clip(0, low, high), centre), np.where(unscaled, 1, radius)


def linear(n_in: int, n_out: int, gain: float = math.sqrt(2)) -> nn.Linear:
    layer = nn.Linear(n_in, n_out)
    nn.init.orthogonal_(layer.weight, gain)
    nn.init.zeros_(layer.bias)
    return layer


def mlp(*sizes: int, gain: float) -> nn.Sequential:
    layers: list[nn.Module] = []
    for n_in, n_out in itertools.pairwise(sizes[:-1]):
        layers += [linear(n_in, n_out), nn.Tanh()]
    return _MLP(*layers, linear(sizes[-2], sizes[-1], gain))


class Categorical:
    """In place of torch.distributions, whose checks and samplers read the host and so can't be captured."""

    def __init__(self, logits: Tensor) -> None:
        self.logits = logits  # [B, A]

    def sample(self, gumbel: Tensor) -> Tensor:
        return (self.logits + gumbel).argmax(-1)

    def mode(self) -> Tensor:
        return self.logits.argmax(-1)

    def log_prob(self, action: Tensor) -> Tensor:
        return self.logits.log_softmax(-1).gather(-1, action.unsqueeze(-1)).squeeze(-1)

    def entropy(self) -> Tensor:
        log_p = self.logits.log_softmax(-1)
        return -(log_p.exp() * log_p).sum(-1)


class Gaussian:
    def __init__(self, mean: Tensor, log_std: Tensor) -> None:
        self.mean, self.log_std = mean, log_std  # [B, A], and [B, A] or [A]

    def sample(self, normal: Tensor) -> Tensor:
        return self.mean + normal * self.log_std.exp()

    def mode(self) -> Tensor:
        return self.mean

    def log_prob(self, action: Tensor) -> Tensor:
        z = (action - self.mean) / self.log_std.exp()
        return (-0.5 * z**2 - self.log_std - 0.5 * math.log(2 * math.pi)).sum(-1)

    def entropy(self) -> Tensor:
        return (self.log_std + 0.5 * math.log(2 * math.pi * math.e)).sum(-1)


class Actor(nn.Module):
    def __init__(self, args: Args, obs_dim: int, action_space: Any) -> None:
        super().__init__()
        self.discrete = isinstance(action_space, gym.spaces.Discrete)
        self.outputs_std = args.state_dependent_std and not self.discrete
        self.size = size = int(action_space.n) if self.discrete else action_space.shape[0]
        self.net = mlp(obs_dim, *args.hidden_sizes, 2 * size if self.outputs_std else size, gain=0.01)
        if not self.discrete and not self.outputs_std:
            self.log_std = nn.Parameter(torch.zeros(size))

    def forward(self, obs: Tensor) -> Categorical | Gaussian:
        out = self.net(obs)
        if self.discrete:
            return Categorical(out)
        if self.outputs_std:
            mean, log_std = out.chunk(2, dim=-1)
            return Gaussian(mean, log_std.clamp(-5, 2))
        return Gaussian(out, _beside(out, self.log_std))

    def noise(self, steps: int, num_envs: int, device: str) -> Tensor:
        """What `sample` needs for a whole rollout, [T, N, A]."""
        noise = torch.empty(steps, num_envs, self.size, device=device)
        return -noise.exponential_().log() if self.discrete else noise.normal_()


class Critic(nn.Module):
    def __init__(self, args: Args, obs_dim: int) -> None:
        super().__init__()
        self.net = mlp(obs_dim, *args.hidden_sizes, 1, gain=1.0)

    def forward(self, obs: Tensor) -> Tensor:
        return self.net(obs).squeeze(-1)  # [B]


class Optimizer(nn.Module):
    # AdamW, written out because backward() and torch.optim's step() don't compile into one graph.
    def __init__(self, params: Any, lr: float, betas: Any = (0.9, 0.999), eps: float = 1e-8, weight_decay: float = 0):
        super().__init__()
        self.params = [p for p in params if p.requires_grad]  # the rule sees them as one long vector
        self.betas, self.eps, self.weight_decay = betas, eps, weight_decay
        self.m, self.v = (nn.Buffer(self.params[0].new_zeros(sum(p.numel() for p in self.params))) for _ in range(2))
        self.lr, self.bias1, self.bias2 = (nn.Buffer(self.m.new_tensor(x)) for x in (lr, 0, 0))

    def descend(self, loss: Tensor, max_norm: float = 0.0) -> None:
        g = torch.cat([grad.flatten() for grad in torch.autograd.grad(loss, self.params, materialize_grads=True)])
        if max_norm:
            g = g * (max_norm / (g.norm() + 1e-6)).clamp(max=1)
        beta1, beta2 = self.betas
        m, v = self.m.lerp_(g, 1 - beta1), self.v.lerp_(g * g, 1 - beta2)
        bias1, bias2 = self.bias1.mul_(beta1).add_(1 - beta1), self.bias2.mul_(beta2).add_(1 - beta2)  # 1 - beta^t
        steps = (self.lr / bias1 * m / ((v * (1 / bias2)).sqrt() + self.eps)).split([p.numel() for p in self.params])
        with torch.no_grad():
            torch._foreach_mul_(self.params, 1 - self.lr * self.weight_decay)
            torch._foreach_sub_(self.params, [step.view_as(p) for step, p in zip(steps, self.params)])


class Agent(nn.Module):
    def __init__(self, args: Args, obs_space: Any, action_space: Any) -> None:
        super().__init__()
        self.args = args
        self.actor = Actor(args, obs_space.shape[0], action_space)
        self.critic = Critic(args, obs_space.shape[0])
        self.obs_norm, self.return_norm = Normalizer(obs_space.shape[0], args.norm_obs), Normalizer(1, args.norm_reward)
        self.optimizer = Adam(args, self.parameters(), args.learning_rate, eps=1e-5, max_norm=args.max_grad_norm)

    def explore(self, obs: Tensor, noise: Tensor) -> Tensor | tuple[Tensor, ...]:
        policy = self.actor(obs)
        action = policy.sample(noise)
        if self.args.batched_values:  # SPEED: log-probabilities and values wait for one pass in Rollout.finish
            return action
        return action, policy.log_prob(action), self.critic(obs)

    def greedy(self) -> Callable[[np.ndarray], np.ndarray]:
        """The evaluation policy for one episode: raw observations [N, O] to actions [N, ...]."""
        policy = on_host(lambda obs: self.actor(obs).mode(), self.args.device)
        return lambda obs: policy(self.obs_norm.scale(obs))

    def loss(self, batch: Batch) -> tuple[Tensor, Stats]:
        args, policy, value = self.args, self.actor(batch.obs), self.critic(batch.obs)
        log_ratio = policy.log_prob(batch.action) - batch.log_prob  # [B]
        ratio, advantage = log_ratio.exp(), batch.advantage
        if args.norm_adv:
            advantage = (advantage - advantage.mean()) / (advantage.std() + 1e-8)
        clipped_ratio = ratio.clamp(1 - args.clip_coef, 1 + args.clip_coef)
        policy_loss = -torch.min(ratio * advantage, clipped_ratio * advantage).mean()
        error = (value - batch.returns).square()
        if args.clip_vloss:
            clipped_value = value.clamp(batch.value - args.clip_coef, batch.value + args.clip_coef)
            error = torch.max(error, (clipped_value - batch.returns).square())
        value_loss, entropy = 0.5 * error.mean(), policy.entropy().mean()
        loss = policy_loss + args.vf_coef * value_loss - args.ent_coef * entropy
        stats = {"policy_loss": policy_loss, "value_loss": value_loss, "entropy": entropy}
        stats |= {"old_approx_kl": -log_ratio.mean(), "approx_kl": (ratio - 1 - log_ratio).mean()}
        return loss, stats | {"clipfrac": (ratio != clipped_ratio).float().mean()}

    def update(self, data: Batch, index: Tensor) -> Stats:
        """One gradient step. --compile makes all of it one graph."""
        return self.optimizer.minimize(*self.loss(Batch(*[field[index] for field in data])))


def discounted(x: np.ndarray, decay: np.ndarray, carry: Any = 0.0) -> np.ndarray:
    """out[t] = x[t] + decay[t] * out[t - 1], for arrays [T, N]."""
    return np.array([carry := x_t + decay_t * carry for x_t, decay_t in zip(x, decay)])


def gae(
    reward: np.ndarray, value: np.ndarray, next_value: np.ndarray, terminated: np.ndarray, done: np.ndarray, args: Args
) -> np.ndarray:
    """Advantages [T, N]. A time limit ends the trace but still bootstraps."""
    delta = reward + args.gamma * ~terminated * next_value - value
    return discounted(delta[::-1], args.gamma * args.gae_lambda * ~done[::-1])[::-1]


class Normalizer:
    """A running mean and variance (Welford), in float64 on the host."""

    def __init__(self, size: int, on: bool) -> None:
        self.on, self.count, self.mean, self.squares = on, 0, np.zeros((1, size)), np.full((1, size), 1e-4)

    def std(self) -> np.ndarray:
        return np.sqrt(self.squares / (self.count or 1e-4) + 1e-8)

    def scale(self, x: np.ndarray, learn: bool = False) -> np.ndarray:
        """Standardise x [N, size], after adding it to the statistics if `learn`."""
        if not self.on:
            return x
        centred = x - self.mean
        if learn:
            self.count += len(x)
            shift = np.add.reduce(centred, keepdims=True) / self.count
            before, centred = centred, centred - shift
            self.mean += shift
            self.squares += np.add.reduce(before * centred, keepdims=True)
        return np.minimum(np.maximum(centred / self.std(), -10.0), 10.0).astype(np.float32)

    def state_dict(self) -> dict[str, Any]:
        return {"count": self.count, "mean": torch.tensor(self.mean), "squares": torch.tensor(self.squares)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.count, self.mean[:], self.squares[:] = state["count"], state["mean"].numpy(), state["squares"].numpy()


class Batch(NamedTuple):
    obs: Tensor  # [B, O], normalised
    action: Tensor  # [B] or [B, A]
    log_prob: Tensor  # [B], like the rest
    value: Tensor
    advantage: Tensor
    returns: Tensor


class Rollout:
    """Collects on the host, then moves each rollout to the device at once, always into the tensors of `data`."""

    def __init__(self, args: Args, agent: Agent, envs: Envs) -> None:
        self.args, self.agent, self.envs = args, agent, envs
        self.explore, self.critic = fast_policy(agent.explore, args), on_host(agent.critic, args.device)
        self.running_return, self.was_done = np.zeros(args.num_envs), np.ones(args.num_envs, bool)
        size, action = args.num_steps * args.num_envs, torch.tensor(envs.action_space.sample())
        self.data = Batch(
            allocate((size, *envs.obs_space.shape), torch.float32, args.device),
            allocate((size, *action.shape), action.dtype, args.device),
            *[allocate((size,), torch.float32, args.device) for _ in Batch._fields[2:]],
        )

    def collect(self, raw_obs: np.ndarray) -> np.ndarray:
        """Fill `data`, starting from raw_obs [N, O], and return the observations to go on from."""
        steps, final_obs, scale = [], [], self.agent.obs_norm.scale
        noises = self.agent.actor.noise(self.args.num_steps, self.args.num_envs, self.args.device)
        for noise in noises.numpy() if self.args.device == "cpu" else noises:
            obs = scale(raw_obs, learn=True)
            out = self.explore(obs, noise)
            action, *scores = (out,) if self.args.batched_values else out
            next_obs, reward, terminated, truncated, raw_obs = self.envs.step(action)
            steps.append((obs, action, reward, terminated, truncated, *scores))
            if True in truncated.tolist():
                final_obs.append(scale(next_obs[truncated]))
        self.finish(np.concatenate([*final_obs, scale(raw_obs)]), *map(np.array, zip(*steps)))
        return raw_obs

    @torch.no_grad()
    def finish(self, last_obs: np.ndarray, *fields: np.ndarray) -> None:
        """`fields` are [T, N, ...]. last_obs holds the final observation of each time limit, then the N latest."""
        obs, action, reward, terminated, truncated, *scores = fields
        args, data, done = self.args, self.data, terminated | truncated
        self.store(obs=obs, action=action)
        if args.batched_values:  # SPEED: one big pass, where the baseline makes a small one at each step
            values = self.agent.critic(torch.cat([data.obs, torch.from_numpy(last_obs).to(args.device)])).cpu().numpy()
            value, last_value = values[: reward.size].reshape(reward.shape), values[reward.size :]
            data.log_prob.copy_(self.agent.actor(data.obs).log_prob(data.action))
        else:
            value, last_value = scores[1], self.critic(last_obs)
            self.store(log_prob=scores[0])
        next_value = np.concatenate([value[1:], last_value[None, -args.num_envs :]])  # [T, N]
        next_value[truncated] = last_value[: -args.num_envs]
        advantage = gae(self.scaled(reward, done), value, next_value, terminated, done, args)
        self.store(value=value, advantage=advantage, returns=advantage + value)

    def scaled(self, reward: np.ndarray, done: np.ndarray) -> np.ndarray:
        if not self.args.norm_reward:
            return reward
        returns = discounted(reward, self.args.gamma * ~np.vstack([self.was_done, done[:-1]]), self.running_return)
        self.running_return, self.was_done = returns[-1], done[-1]
        self.agent.return_norm.scale(returns.reshape(-1, 1), learn=True)
        return (reward / self.agent.return_norm.std()).clip(-10, 10)

    def store(self, **fields: np.ndarray) -> None:
        for name, array in fields.items():
            getattr(self.data, name).copy_(torch.from_numpy(np.ascontiguousarray(array)).flatten(0, 1))


def train(args: Args) -> Agent:
    args = with_defaults(args)
    with Run(args) as run:
        agent = Agent(args, run.envs.obs_space, run.envs.action_space).to(args.device)
        rollout, update = Rollout(args, agent, run.envs), fast_update(agent.update, args, **_QUICK_TANH)
        obs, data = run.start(agent=agent, obs_norm=agent.obs_norm, return_norm=agent.return_norm), rollout.data

        for step in run.steps():
            lr = args.learning_rate * (1 - step / args.total_timesteps if args.anneal_lr else 1)
            agent.optimizer.set_lr(lr)
            obs = rollout.collect(obs)

            clipfracs = []
            for _ in range(args.update_epochs):
                for index in torch.randperm(len(data.obs), device=args.device).view(args.num_minibatches, -1):
                    run.updates += 1
                    run.stats |= update(data, index)
                    clipfracs.append(run.stats["clipfrac"].clone())
                if args.target_kl is not None and run.stats["approx_kl"] > args.target_kl:
                    break
            explained = 1 - data.advantage.var() / (data.returns.var() + 1e-8)
            run.stats |= {"clipfrac": torch.stack(clipfracs).mean(), "explained_variance": explained}
            run.stats["charts/learning_rate"] = lr
    return agent


# ======== The algorithm ends here. The rest is the same in every script. ========
# -------- Speed: compiling, CUDA graphs and acting. --------


class Adam(Optimizer):
    """The Optimizer above, with a fixed clipping norm, a step count, and a way to pass statistics through."""

    def __init__(
        self, args: Args, params: Iterable[Tensor], lr: float, eps: float = 1e-8, max_norm: float = 0.0, **more: Any
    ) -> None:
        super().__init__(params, lr, eps=eps, **more)
        self.args, self.max_norm, self.t = args, max_norm, nn.Buffer(torch.tensor(0, device=self.lr.device))

    def minimize(self, loss: Tensor, stats: Stats) -> Stats:
        self.t.add_(1)
        with torch.autocast(loss.device.type, enabled=False):  # --bf16 is for the forward pass
            self.descend(loss, self.max_norm)
        return {name: value.detach() for name, value in stats.items()}

    def set_lr(self, lr: float) -> None:
        self.lr.fill_(lr)

    @functools.cached_property
    def eager(self) -> torch.optim.Adam:
        """torch's Adam on the same rate and moments, for its schedulers. Training never steps it."""
        adam, sizes = torch.optim.Adam(self.params, self.lr, self.betas, self.eps), [p.numel() for p in self.params]
        for p, m, v in zip(self.params, self.m.split(sizes), self.v.split(sizes)):
            adam.state[p] = {"step": self.t.float().cpu(), "exp_avg": m.view_as(p), "exp_avg_sq": v.view_as(p)}
        return adam


def fast_update(fn: Callable[..., Any], args: Args, **options: Any) -> Callable[..., Any]:
    if args.fuse_thin:  # SPEED: to multiply a few rows or columns, a fused loop beats a library call
        options["post_grad_custom_post_pass"] = thin_matmuls_as_loops()
    fn = speed_up(fn, args, **options)
    if getattr(args, "bf16", False):  # no cache, as weights change within an update
        fn = torch.autocast(torch.device(args.device).type, torch.bfloat16, cache_enabled=False)(fn)
    return CudaGraphs(fn, capture=False) if args.cudagraphs else fn


def speed_up(fn: Any, args: Args, **options: Any) -> Any:
    """Dynamo traces fn, and traces it again when a module or Python value that it reads has changed."""
    if not args.compile and not args.cudagraphs:
        return fn
    options |= {"fallback_random": True, "reorder_for_locality": False, "reorder_for_peak_memory": False}  # same draws
    options |= {"size_asserts": False, "cpp.enable_tiling_heuristics": False, "cpp.vec_isa_ok": True}  # SPEED: leaner
    options |= {"cpp_wrapper": True, "compile_threads": 1} if args.device == "cpu" else {"force_pointwise_cat": True}
    gc.set_threshold(200_000)  # SPEED: tracing makes objects by the million, and few of them are garbage

    def backend(graph: Any, inputs: list[Any], **_: Any) -> Any:
        if args.compile:  # SPEED: no Python between ops, and elementwise ops fuse
            print(f"Compiling {fn.__name__}: up to a minute, or seconds once cached.", flush=True)
            graph = torch._inductor.compile(graph, inputs, options)
        return CudaGraph(graph) if args.cudagraphs else graph  # SPEED: one launch replays every kernel

    def call(*inputs: Any) -> Any:
        try:
            return traced(*inputs)
        except torch._dynamo.exc.FailOnRecompileLimitHit:
            names = {reason.split()[1] for reason in torch._dynamo.utils.guard_failures[fn.__code__][-8:]}
            sys.exit(f"error: {' or '.join(sorted(names))} keeps changing. Make it an nn.Buffer, and fill_() it.")
        except torch._dynamo.exc.Unsupported as error:
            mend = "Write optimizer.descend(loss) for backward() and step(), and torch.where for an `if` on a tensor."
            sys.exit(f"error: can't trace `{error.real_stack[-1].line}`\n{mend}")

    config, internal = torch._dynamo.config, re.compile("__import_torch_dot_|__builtins_dict_|hooks_with_kwargs").search
    config.trace_autograd_ops, config.skip_nnmodule_hook_guards, config.automatic_dynamic_shapes = True, False, False
    config.record_runtime_overhead = config.use_lamba_guard_for_object_aliasing = False  # SPEED: less Python per call
    watch: Any = {"guard_filter_fn": lambda guards: [not internal(g.name) for g in guards]}  # all but torch's insides
    traced = torch.compile(fn, backend=backend, fullgraph=True, options=watch)
    return call


class CudaGraph:
    # Runs a call as the warm-up, captures it, and replays it until a tensor is replaced. Outputs are overwritten.
    def __init__(self, fn: Any) -> None:
        self.fn, self.stream, self.addresses, self.misses = fn, torch.cuda.Stream(), [-1], 0

    def __call__(self, *tensors: Tensor) -> Any:
        if (addresses := [x.data_ptr() for x in tensors]) == self.addresses:
            self.graph.replay()
            self.misses = 0
            return self.out
        if self.misses == 8 or len({x.device for x in tensors}) > 1:
            sys.exit("error: a tensor is on the CPU, or is replaced at every call. Make it an nn.Buffer, and copy_().")
        self.stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self.stream):
            out = self.fn(*tensors)
        self.graph, self.addresses, self.misses = torch.cuda.CUDAGraph(), addresses, self.misses + 1
        with torch.cuda.graph(self.graph, stream=self.stream):  # waits for the warm-up, and runs no kernel
            self.out = self.fn(*tensors)
        return out


class CudaGraphs:
    """Keeps tensor arguments at fixed addresses, with a CudaGraph for each value of the rest unless fn has its own."""

    def __init__(self, fn: Callable[..., Any], capture: bool = True) -> None:
        self.fn, self.capture = fn, capture
        self.graphs: dict[tuple, tuple[Callable[..., Any], list[Tensor]]] = {}

    def __call__(self, *inputs: Any) -> Any:
        tensors = [x for x in inputs if isinstance(x, Tensor)]
        key = tuple(x.shape if isinstance(x, Tensor) else x for x in inputs)
        if key not in self.graphs:
            static = [x.clone() if isinstance(x, Tensor) else x for x in inputs]
            call, slots = functools.partial(self.fn, *static), [x for x in static if isinstance(x, Tensor)]
            self.graphs[key] = CudaGraph(call) if self.capture else call, slots
        graph, slots = self.graphs[key]
        for slot, x in zip(slots, tensors):
            slot.copy_(x)
        return graph()


def thin_matmuls_as_loops() -> Any:
    from torch._inductor import custom_graph_pass, pattern_matcher  # private

    aten, patterns = torch.ops.aten, pattern_matcher.PatternMatcherPass()
    matmuls = pattern_matcher.CallFunctionVarArgs([aten.mm.default, aten.addmm.default, aten.bmm.default])

    def product(*x: Tensor) -> Tensor:  # x is a and b, after a bias for addmm
        thin = min(*x[-2].shape[-2:], x[-1].shape[-1]) < 8
        out = (x[-2].unsqueeze(-1) * x[-1].unsqueeze(-3)).sum(-2) if thin else x[-2] @ x[-1]
        return out + x[0] if len(x) == 3 else out

    @pattern_matcher.register_graph_pattern(matmuls, lambda match: not match.kwargs, pass_dict=patterns)
    def rewrite(match: Any, *inputs: Any) -> None:
        match.replace_by_example(product, list(inputs))

    class Pass(custom_graph_pass.CustomGraphPass):
        def __call__(self, graph: torch.fx.Graph) -> None:
            patterns.apply(graph)

        def uuid(self) -> str:  # its part of the compile cache's key
            return inspect.getsource(thin_matmuls_as_loops)

    return Pass()


def fast_policy(fn: Callable[..., Any], args: Args) -> Callable[..., Any]:
    """Turn a function of tensors into the fastest function of NumPy arrays that the switches allow."""
    if args.numpy_policy:  # SPEED: on a few observations NumPy beats both eager and compiled torch
        return NumpyPolicy(fn)
    if args.cudagraphs:
        return on_host(CudaGraphs(speed_up(fn, args), capture=False), args.device)
    return on_host(fn if args.device == "cpu" else speed_up(fn, args), args.device)


def on_host(fn: Callable[..., Any], device: str) -> Callable[..., Any]:
    """On a GPU, only the last copy back waits."""

    def call(*arrays: np.ndarray) -> Any:
        with torch.no_grad():
            out = fn(*[torch.as_tensor(array).to(device, non_blocking=True) for array in arrays])
        if isinstance(out, Tensor):
            return out.cpu().numpy()
        early = [x.to("cpu", non_blocking=True, copy=True) for x in out[:-1]]
        return tuple(x.numpy() for x in [*early, out[-1].cpu()])

    return call


class NumpyPolicy:
    """Calls fn on _Arrays. Its Python runs at every call, so whatever an edit changes is followed."""

    def __init__(self, fn: Callable[..., Any]) -> None:
        self.fn = fn

    def __call__(self, *arrays: np.ndarray) -> Any:
        was_on = torch.is_grad_enabled()
        torch._C._set_grad_enabled(False)  # private: no_grad() would take as long as a layer
        try:
            out = self.fn(*map(_Array, arrays))
        finally:
            torch._C._set_grad_enabled(was_on)
        return tuple([x.numpy() for x in out]) if isinstance(out, (tuple, list)) else out.numpy()

    def trace(self, arrays: tuple[np.ndarray, ...]) -> None:
        """Does nothing: there is no trace to refresh."""

    @staticmethod
    def in_torch(op: Callable[..., Any], *inputs: Any, **kwargs: Any) -> Any:
        out = op(*NumpyPolicy.tensors(inputs), **{name: NumpyPolicy.tensors(x) for name, x in kwargs.items()})
        return out.numpy() if isinstance(out, Tensor) else out

    @staticmethod
    def tensors(x: Any) -> Any:
        if isinstance(x, _Array | np.ndarray):
            return torch.from_numpy(x.array if isinstance(x, _Array) else x)
        return type(x)(map(NumpyPolicy.tensors, x)) if type(x) in (list, tuple) else x


class _Array:
    """A NumPy array in a tensor's place. What has no NumPy form here runs in torch, on the same memory."""

    def __init__(self, array: Any) -> None:
        self.array = array

    def __getattr__(self, name: str) -> Any:
        return getattr(torch.from_numpy(self.array), name)

    def numpy(self) -> np.ndarray:
        return self.array

    def chunk(self, chunks: int, dim: int = 0) -> Any:
        width, rest = divmod(self.array.shape[-1], chunks)
        if dim != -1 or rest:
            return torch.from_numpy(self.array).chunk(chunks, dim)
        return tuple(_Array(self.array[..., i * width : (i + 1) * width]) for i in range(chunks))

    @classmethod
    def __torch_function__(cls, op: Any, types: Any, inputs: tuple = (), kwargs: Any = None) -> Any:
        if op is nn.functional.linear and len(inputs) == 3 and isinstance(inputs[1], nn.Parameter):
            x, weight, bias = inputs
            out = x.numpy().dot(_view(weight, weight.data_ptr()).T)
            return _Array(out if bias is None else out + bias.numpy())
        return op(*NumpyPolicy.tensors(inputs), **{name: NumpyPolicy.tensors(x) for name, x in (kwargs or {}).items()})

    @staticmethod
    def method(name: str, in_numpy: Any) -> Callable[..., Any]:
        def call(self: _Array, *inputs: Any, **kwargs: Any) -> Any:
            if in_numpy and not kwargs and (x := self.array).dtype.char == "f" and x.ndim > 1:  # a float32 batch
                kind = type(inputs[0]) if len(inputs) == 1 else None
                if not inputs or kind is int or kind is float:
                    return _Array(np.asarray(in_numpy(x, *inputs)))
                if (kind is _Array or kind is Tensor) and (other := inputs[0].numpy()).dtype.char == "f":
                    return _Array(in_numpy(x, other))
            return _Array.__torch_function__(getattr(Tensor, name), (), (self, *inputs), kwargs)

        return call


_IN_NUMPY: dict[str, Any] = {"__add__": np.add, "__sub__": np.subtract, "__mul__": np.multiply, "__rmul__": np.multiply}
_IN_NUMPY |= {"tanh": np.tanh, "exp": np.exp, "argmax": np.ndarray.argmax}
_IN_NUMPY |= {"sigmoid": lambda x: np.tanh(x / 2) / 2 + 0.5}
_OPERATORS = ["add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul", "neg", "abs", "lt", "le", "gt", "ge"]
_OPERATORS += ["eq", "ne", "and", "or", "invert", "getitem", "setitem", "len", "iter", "bool", "float", "int"]
for _name in [*_IN_NUMPY, *[f"__{side}{op}__" for op in _OPERATORS for side in ("", "r", "i")]]:
    if hasattr(Tensor, _name):  # Python finds operators on the class alone, never through __getattr__
        setattr(_Array, _name, _Array.method(_name, _IN_NUMPY.get(_name)))


class _MLP(nn.Sequential):
    def forward(self, x: Any) -> Any:
        if type(x) is _Array:  # SPEED: skips the layers' calls too
            array = x.array
            for layer in self._modules.values():
                array = numpy_forward(layer, array)
            return _Array(array)
        if not torch.is_autocast_enabled(x.device.type):
            return nn.Sequential.forward(self, x)
        for layer in list(self)[:-1]:
            x = layer(x)
        with torch.autocast(x.device.type, enabled=False):  # in bf16 a value near 1,000 would move in steps of 4
            return self[-1](x.float())


def numpy_forward(net: Any, x: np.ndarray) -> np.ndarray:
    """net(x), with stock layers in NumPy. Any other module runs in torch, so an edit costs speed but is followed."""
    kind = None if net._forward_hooks or net._forward_pre_hooks or "forward" in vars(net) else type(net)
    if kind is nn.Linear and (bias := net._parameters.get("bias")) is not None:
        weight, bias = _as_numpy(net, net._parameters["weight"].data_ptr(), bias.data_ptr())
        return x.dot(weight) + bias
    if kind is nn.ReLU or kind is nn.Tanh:
        return np.maximum(x, 0) if kind is nn.ReLU else np.tanh(x)
    if kind is nn.Sequential:
        return functools.reduce(lambda x, layer: numpy_forward(layer, x), net, x)
    with torch.no_grad():
        return net(torch.from_numpy(x)).numpy()


@functools.lru_cache
def _as_numpy(layer: nn.Linear, *addresses: int) -> tuple[np.ndarray, np.ndarray]:
    return layer.weight.detach().numpy().T, layer.bias.detach().numpy()[None]  # live views, until an address changes


def _beside(x: Any, parameter: Tensor) -> Any:
    """The parameter, in NumPy if x is. SPEED: one torch op amid NumPy's costs as much as all the layers."""
    return _Array(_view(parameter, parameter.data_ptr())[None]) if type(x) is _Array else parameter


@functools.lru_cache
def _view(parameter: Tensor, address: int) -> np.ndarray:
    return parameter.detach().numpy()


def has_onednn(device: str) -> bool:
    cpu = torch.cpu.get_capabilities()
    return device == "cpu" and bool(cpu.get("avx512_bf16")) and not cpu.get("amx_bf16")


@contextlib.contextmanager
def onednn_matmuls(device: str) -> Iterator[None]:
    """SPEED: torch's usual BLAS, MKL, leaves AVX-512 unused on AMD CPUs. oneDNN uses it.

    Allowing bf16 is torch's only way to send it float32 matmuls. Without AMX it computes in float32 all the same.
    """
    matmul: Any = torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
    previous, matmul.fp32_precision = matmul.fp32_precision, "bf16"
    try:
        x = torch.full((256, 256), 1 + 2**-20)  # fewer bits would round this to 1
        if not has_onednn(device) or not torch.equal(x @ torch.eye(256), x):
            raise UserError("--onednn keeps float32 only on a CPU with AVX-512 BF16 and no AMX. Use --no-onednn.")
        yield
    finally:
        matmul.fp32_precision = previous


# -------- Environments and evaluation. --------


def gym_make(args: Args, **kwargs: Any) -> gym.Env:
    if ":" in args.env_id and os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    mend = "Check --env-id and --env-kwargs, install what the env needs, and write a package's env as package:Name."
    if args.env_id.startswith("ALE/") or "NoFrameskip" in args.env_id:
        mend = "Atari games train in ppo_atari_fast.py and dqn_atari_fast.py. Check --env-id and --env-kwargs."
    own = _literal(repr(args.env_kwargs), args.env_kwargs)  # a copy, since an env may change what it is given
    with explain(f"Can't make {args.env_id}", mend):
        return gym.make(args.env_id, **own | kwargs)


class Adapter(gym.Wrapper):
    """Gives the agent flat observations and flat, zero-based actions, and the env only actions inside its space."""

    def __init__(self, env: gym.Env, rescale: bool = False, flatten: bool = True, units: Any = None) -> None:
        """`rescale` maps [-1, 1] to the bounds. `units` is a function that gives a Box another centre and radius."""
        seen: Any = env.observation_space
        if flatten and not (isinstance(seen, gym.spaces.Box) and len(seen.shape) == 1):
            with explain(f"{seen} has no fixed size", "Give it one with TransformObservation in make_env."):
                gym.spaces.flatdim(seen)
            env = gym.wrappers.FlattenObservation(env)
        super().__init__(env)
        if flatten:
            self.observation_space = gym.spaces.Box(-np.inf, np.inf, env.observation_space.shape)
        self.obs_dtype, self.rescale = self.observation_space.dtype, rescale
        space: Any = env.action_space
        self.space = space
        self.first = int(space.start) if isinstance(env.action_space, gym.spaces.Discrete) else None
        if self.first is not None:  # Discrete
            self.action_space = gym.spaces.Discrete(int(space.n))
            return
        self.action_space = gym.spaces.Box(-1, 1, (space.low.size,))
        if rescale:
            low, high = space.low.astype(float), space.high.astype(float)
            if max(np.abs(low).max(), np.abs(high).max()) > 1e18:
                raise UserError(f"Actions need finite bounds, not {space}. Bound them, or use ppo_fast.py.")
            self.centre, self.radius = (high + low) / 2, (high - low) / 2
        elif units:
            self.centre, self.radius = units(space)
            self.rescale = bool(np.any(self.centre != 0) or np.any(self.radius != 1))
            if self.rescale:
                _say_once(f"Rescaling the policy's actions to {space}. --no-rescale-actions only clips them.")

    def reset(self, **kwargs: Any) -> tuple[np.ndarray, dict[str, Any]]:
        obs, info = self.env.reset(**kwargs)
        return np.array(obs, self.obs_dtype), info  # a copy, as some envs reuse their array

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        if self.first is not None:
            action = int(action) + self.first
        else:
            action = action.reshape(self.space.shape)
            action = self.centre + self.radius * action if self.rescale else action
            action = action if self.space.dtype.kind == "f" else action.round()
            action = np.asarray(np.minimum(np.maximum(action, self.space.low), self.space.high), self.space.dtype)
        obs, reward, terminated, truncated, info = self.env.step(action)
        reward = reward.item() if isinstance(reward, np.ndarray) else reward
        return np.array(obs, self.obs_dtype), float(reward), bool(terminated), bool(truncated), info


def vectorize(make: Callable[[], gym.Env], args: Args) -> gym.vector.VectorEnv:
    if args.async_envs:
        return _Workers(make, args)
    return gym.vector.SyncVectorEnv([make] * args.num_envs, autoreset_mode=gym.vector.AutoresetMode.SAME_STEP)


class _Workers(gym.vector.AsyncVectorEnv):
    """Each env in a process from a fresh server: a fork of this one would inherit its threads' locks."""

    def __init__(self, make: Callable[[], gym.Env], args: Args) -> None:
        specs: list[Any] = [copy.copy(spec) for name, spec in gym.registry.items() if name.startswith(args.env_id)]
        for spec in specs:  # the workers don't run the main program, so what it has registered travels by value
            if isinstance(spec.entry_point, str):
                spec.entry_point = gym.envs.registration.load_env_creator(spec.entry_point)
        starts = [functools.partial(_start_worker, make, args, specs, os.getpid(), i) for i in range(args.num_envs)]
        multiprocessing.set_forkserver_preload(["torch", "gymnasium"])
        cloudpickle.register_pickle_by_value(sys.modules[__name__])
        self.processes: list[Any] = []
        same_step = gym.vector.AutoresetMode.SAME_STEP
        with mock.patch.multiple(sys.modules["__main__"], create=True, __spec__=None, __file__=None), self._watched():
            super().__init__(starts, context="forkserver", autoreset_mode=same_step)
        self.error_queue.get = functools.partial(self.error_queue.get, timeout=5)  # type: ignore[method-assign]

    def step(self, actions: Any) -> Any:
        with self._watched():
            return super().step(actions)

    @contextlib.contextmanager
    def _watched(self) -> Iterator[None]:
        try:
            yield
        except (EOFError, ConnectionError) as error:
            self.close()
            raise UserError("An env's process died. Its error is above, or shows with --no-async-envs.") from error

    def close_extras(self, *_: Any, **__: Any) -> None:
        """Asks the workers to close, then kills what is left of them and of their children."""
        for pipe in getattr(self, "parent_pipes", []):
            with contextlib.suppress(OSError, AttributeError):  # a dead worker's pipe is broken, or None
                pipe.send(("close", None))
        deadline = time.time() + 3
        for worker in self.processes:
            worker.join(max(deadline - time.time(), 0))
            with contextlib.suppress(OSError):
                os.killpg(worker.pid, signal.SIGKILL)
            worker.kill()


def _start_worker(make: Callable[[], gym.Env], args: Args, specs: list[Any], parent: int, index: int) -> gym.Env:
    if os.getpid() == parent:  # the vector env makes one here, to read its spaces
        return make()
    os.setsid()  # out of reach of the terminal's signals, so that the envs live while the run saves
    signal.signal(signal.SIGTERM, lambda *_: None)  # and of a scheduler's
    os.register_at_fork(after_in_child=lambda: signal.signal(signal.SIGTERM, signal.SIG_DFL))
    multiprocessing.current_process().daemon = False  # so the env may start processes, in the usual way
    multiprocessing.set_start_method(None, force=True)
    torch.set_num_threads(args.num_threads)
    threadpoolctl.threadpool_limits(args.num_threads)
    gym.registry.update({spec.id: spec for spec in specs})
    seed_everything(_mix(args.seed, index))
    return _SeedGlobals(make())


class _SeedGlobals(gym.Wrapper):
    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        if seed is not None:
            seed_everything(_mix(seed))
        return self.env.reset(seed=seed, options=options)


class Envs:
    """Steps N envs, counts their steps, and reports each finished episode."""

    def __init__(self, args: Args, log: Callable[[dict[str, float]], None]) -> None:
        self.vector, self.log, self.count = make_envs(args), log, 0
        self.obs_space: Any = self.vector.single_observation_space
        self.action_space: Any = self.vector.single_action_space
        self.lean = self.vector.envs if args.lean_envs and isinstance(self.vector, gym.vector.SyncVectorEnv) else []
        self.returns, self.lengths = [0.0] * args.num_envs, [0] * args.num_envs
        self.recent: deque[float] = deque(maxlen=20)
        self.successes: deque[float] = deque(maxlen=100)
        self.info: dict[str, Any] = {}  # the vector env's; empty under --lean-envs

    def step(self, action: np.ndarray) -> tuple[np.ndarray, ...]:
        """Returns next_obs, reward, terminated, truncated, and the observation to act on, which follows any reset."""
        if action.dtype.kind == "f" and math.isnan(np.vdot(action, action)):  # faster than isnan().any()
            raise self.not_finite("action", action)
        if self.lean:  # SPEED: the vector env spends longer on batching and infos than a simple env does on its step
            *fields, infos = zip(*[env.step(action[i]) for i, env in enumerate(self.lean)])
            next_obs, reward, terminated, truncated = map(np.array, fields)
            obs = next_obs.copy()
        else:
            obs, reward, terminated, truncated, self.info = self.vector.step(action)
            next_obs = obs.copy()
        self.count += len(obs)
        for i, r in enumerate(reward.tolist()):
            self.returns[i] += r
            self.lengths[i] += 1
            if not math.isfinite(r):
                raise self.not_finite("reward", action)
            if terminated[i] or truncated[i]:
                self._log_episode(i, infos[i] if self.lean else _info_of(i, self.info.get("final_info", {})))
                if self.lean:
                    obs[i] = self.lean[i].reset()[0]
                else:
                    next_obs[i] = self.info["final_obs"][i]
                if not np.isfinite(obs[i]).all():
                    raise self.not_finite("observation", action)
        if obs.dtype.kind == "f" and np.count_nonzero(np.isfinite(next_obs)) < obs.size:  # faster than all()
            raise self.not_finite("observation", action)
        return next_obs, reward, terminated, truncated, obs

    def _log_episode(self, i: int, info: dict[str, Any]) -> None:
        row = _episode_row(self.returns[i], self.lengths[i], info)
        self.returns[i], self.lengths[i] = 0.0, 0
        self.recent.append(row["charts/episodic_return"])
        if "info/is_success" in row:
            self.successes.append(row["info/is_success"])
            row["charts/success_rate"] = sum(self.successes) / len(self.successes)
        self.log(row)

    def not_finite(self, what: str, action: np.ndarray) -> UserError:
        if not np.isfinite(action).all():
            return UserError(f"Training diverged: NaN in the action at step {self.count}. Lower the learning rate.")
        return UserError(f"The env gave a NaN or infinite {what} at step {self.count}. Fix it, then --resume.")


def _info_of(i: int, infos: dict[str, Any]) -> dict[str, Any]:
    """One env's part of a vector env's info, where the mask _key says which envs gave key."""
    given = {key: x for key, x in infos.items() if f"_{key}" in infos and infos[f"_{key}"][i]}
    return {key: _info_of(i, x) if isinstance(x, dict) else x[i] for key, x in given.items()}


def _episode_row(total: float, length: int, info: dict[str, Any]) -> dict[str, float]:
    if isinstance(inner := info.get("episode"), dict) and {"r", "l"} <= inner.keys():  # before any reward wrapper
        total, length = np.asarray(inner["r"]).item(), np.asarray(inner["l"]).item()
    arrays = {key: np.asarray(x) for key, x in info.items() if isinstance(x, int | float | np.generic | np.ndarray)}
    numbers = {f"info/{key}": float(x.item()) for key, x in arrays.items() if x.size == 1 and x.dtype.kind in "biuf"}
    numbers = {key: x for key, x in numbers.items() if math.isfinite(x)}  # JSON has no NaN
    return {"charts/episodic_return": total, "charts/episodic_length": length} | numbers


def evaluate(agent: Agent, args: Args, video: Path | None = None) -> list[float]:
    """Greedy returns on a new env with fixed seeds. Training's random state is left as it was."""
    return [row["charts/episodic_return"] for row in _play(agent, args, video)]


def _play(agent: Agent, args: Args, video: Path | None) -> list[dict[str, float]]:
    rows = []
    with contextlib.ExitStack() as stack:
        stack.callback(set_random_state, random_state(args.device), args.device)
        for module in agent.modules():
            stack.callback(setattr, module, "training", module.training)
        seed_everything(0)
        env = stack.enter_context(_Film(args, video) if video else make_env(args))
        agent.eval()
        for episode in range(args.eval_episodes):
            policy, (obs, _), rewards = agent.greedy(), env.reset(seed=1_000_000 + episode), []
            for _step in range(args.eval_max_steps):
                obs, reward, terminated, truncated, info = env.step(policy(obs[None])[0])
                rewards.append(float(reward))
                if terminated or truncated:
                    break
            rows.append(_episode_row(sum(rewards), len(rewards), info))
    return rows


class _Film(gym.Wrapper):
    """Streams the first episode to a file, frame by frame."""

    def __init__(self, args: Args, folder: Path) -> None:
        import imageio

        super().__init__(make_env(args, render_mode="rgb_array"))
        folder.mkdir(parents=True, exist_ok=True)
        path, fps = folder.resolve() / "rl-video-episode-0.mp4", self.metadata.get("render_fps", 30)
        self.writer, self.episodes = imageio.get_writer(path, fps=fps, macro_block_size=2), 0

    def reset(self, **kwargs: Any) -> Any:
        self.episodes += 1
        return self.shoot(self.env.reset(**kwargs))

    def step(self, action: Any) -> Any:
        return self.shoot(self.env.step(action))

    def shoot(self, outcome: Any) -> Any:
        if self.episodes == 1:
            self.writer.append_data(np.asarray(self.env.render()))
        return outcome

    def close(self) -> None:
        self.writer.close()
        self.env.close()


# -------- The run: its folder, log, checkpoints and random state. --------


class Run(contextlib.ExitStack):
    """A run's envs, folder, log, checkpoints and signals. However its `with` block ends, _save_and_stop runs."""

    FORMAT = 2

    def __init__(self, args: Args) -> None:
        super().__init__()
        self.args, self.began, self.updates, self.signal = args, time.time(), 0, 0
        self.saved_step, self.evaluated_step, self.leaving = 0, -1, False
        self.stats: dict[str, Any] = {}
        self.wandb: Any = None
        self.group = re.sub(r"[^\w.+-]", "_", f"{args.env_id}__{args.exp_name}-{mode(args)}")
        self.name = f"{self.group}__{args.seed}__{int(self.began * 1000)}"
        self.dir = Path(args.run_dir or f"runs/{self.name}")
        if getattr(args, "rescale_actions", False) is None:  # on, but for a run that began without it
            old = read_config(self.dir) if args.resume else {}
            vars(args)["rescale_actions"] = old.get("rescale_actions", not old)
        prepare_machine(args)
        _try_evaluation(args)
        seed_everything(args.seed)
        self.envs = Envs(args, self.log)
        self.callback(self.envs.vector.close)

    def start(self, **parts: Any) -> np.ndarray:
        """Open the run folder, restore `parts` if it holds a checkpoint, and return the first observations."""
        args, self.parts = self.args, parts
        if args.onednn:
            self.enter_context(onednn_matmuls(args.device))
        if args.init_from and not (self.dir / "checkpoint.pt").exists():
            self._init_from(Path(args.init_from))
        with explain(f"Can't use {self.dir}", "Choose a --run-dir that is writable and not in use."):
            self.dir.mkdir(parents=True, exist_ok=True)
            self.enter_context(filelock.FileLock(self.dir / ".lock", timeout=0))
        if not args.resume and any((self.dir / f).exists() for f in ("config.json", "metrics.jsonl", "checkpoint.pt")):
            raise UserError(f"{self.dir} already holds a run. Add --resume, or choose another --run-dir.")
        old, config = read_config(self.dir), _as_json(dataclasses.asdict(args))
        saved = config | _as_json(old)
        if changed := [f"{flag(k)} was {old[k]}" for k in hyperparameters(args) if saved[k] != config[k]]:
            raise UserError(f"Can't resume: {', '.join(changed)}. Keep the old values, or choose another --run-dir.")
        if (self.dir / "checkpoint.pt").exists():
            self.load()
        self._open_log(old.get("total_timesteps", math.inf))
        config |= {"mode": mode(args), "run_name": old.get("run_name", self.name), "wandb_id": old.get("wandb_id")}
        config |= {f"{m.__name__}_version": str(m.__version__) for m in (torch, gym, np)}
        trains = self.envs.count < args.total_timesteps  # a run that trains nothing rewrites nothing
        if args.track and (trains or self.evaluated_step < self.envs.count):
            self.track(config if trains else _as_json(config | old))
        if trains:
            self._write_record(config | {"env_kwargs_typed": repr(args.env_kwargs)})
        self.file = self.enter_context((self.dir / "metrics.jsonl").open("ab", buffering=0))
        self._catch_signals()
        self.push(self._save_and_stop)
        print(f"{self.dir}: {mode(args)} on {args.device}, from step {self.envs.count}", flush=True)
        if args.total_timesteps <= getattr(args, "learning_starts", 0):
            _say("warning: --total-timesteps isn't above --learning-starts, so this run will make no update.")
        fresh = self.envs.count == 0 and args.num_envs <= 1000  # env i gets seed + i, so each --seed owns 1,000
        return self.envs.vector.reset(seed=1000 * args.seed % 2**31 if fresh else _mix(args.seed, self.envs.count))[0]

    def _init_from(self, folder: Path) -> None:
        config, state, agent = read_config(folder), read_checkpoint(folder), self.parts["agent"]
        for name in ("norm_obs", "rescale_actions"):  # they say what the weights' inputs and outputs mean
            if bool(config.get(name)) != bool(getattr(self.args, name, False)):
                raise UserError(f"{folder} needs {flag(name)}={bool(config.get(name))}. Add that flag.")
        new = tuple(f"{name}." for name, module in agent.named_modules() if isinstance(module, Optimizer))
        new += () if config.get("autotune") and getattr(self.args, "autotune", False) else ("log_alpha",)
        with explain(f"Can't start from {folder}", "Use its script, --hidden-sizes and spaces."):
            weights = {name: x for name, x in state["agent"].items() if not name.startswith(new)}
            agent.load_state_dict({name: x for name, x in agent.state_dict().items() if name.startswith(new)} | weights)
            for name in self.parts.keys() & {"obs_norm", "return_norm"}:
                self.parts[name].load_state_dict(state[name])

    def _open_log(self, old_total: float) -> None:
        """Rows after the checkpoint are about to be redone, so they move to another file, as do torn ones."""
        path, kept, dropped = self.dir / "metrics.jsonl", list[bytes](), list[bytes]()
        for line in path.read_bytes().splitlines() if path.exists() else []:
            row = {"global_step": math.nan}
            with contextlib.suppress(ValueError):
                row = json.loads(line)
            if row["global_step"] >= old_total and not self.saved_step:
                raise UserError(f"{self.dir} has finished, and has no checkpoint. Choose another --run-dir.")
            (kept if row["global_step"] <= self.saved_step else dropped).append(line + b"\n")
            if row["global_step"] <= self.saved_step and "eval/return_mean" in row:
                self.evaluated_step = int(row["global_step"])
        if dropped:
            with open(self.dir / "metrics-dropped.jsonl", "ab") as file:
                file.writelines(dropped)
        if path.exists() and path.stat().st_size != sum(map(len, kept)):
            write_atomically(path, lambda file: file.writelines(kept))

    def _write_record(self, config: dict[str, Any]) -> None:
        write_atomically(self.dir / "config.json", lambda file: file.write(json.dumps(config, indent=1).encode()))
        script = self.dir / "script.py"
        if SOURCE:
            if self.saved_step and script.exists() and script.read_bytes() != SOURCE:
                script.replace(self.dir / f"script-until-{self.saved_step}.py")
            write_atomically(script, lambda file: file.write(SOURCE))
        if SOURCE and self.wandb:
            self.wandb.save(script, base_path=self.dir, policy="now")

    def _catch_signals(self) -> None:
        names = ("SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2", "SIGALRM", "SIGXCPU", "SIGVTALRM", "SIGPROF", "SIGPWR")
        fatal = [n for n in signal.Signals if n.name in names and signal.getsignal(n) == signal.SIG_DFL]
        self.timer = threading.Timer(5, lambda: os.kill(os.getpid(), self.signal))  # for a step that hangs
        with contextlib.suppress(ValueError):  # only the main thread may handle signals
            for number in (signal.SIGINT, signal.SIGTERM, *fatal):
                self.callback(signal.signal, number, signal.signal(number, self._on_signal))

    def _on_signal(self, number: int, frame: Any) -> None:
        if self.leaving:
            return
        if self.signal:
            raise SystemExit(128 + number)
        self.signal = number
        self.timer.start()
        _say("Stopping: saving after this step, or in 5 seconds. Signal again to save and exit at once.")

    def _save_and_stop(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        self.leaving = True
        self.timer.cancel()
        try:
            if self.envs.count > self.saved_step:
                self.save()
        except UserError as refusal:
            if error is None:
                raise
            _say(f"Not saved, so any earlier checkpoint stays. {str(refusal).splitlines()[0]}")
        self.leaving = False
        if self.saved_step and (error or self.signal):
            _say(f"Saved at step {self.saved_step}. Continue with --run-dir {shlex.quote(str(self.dir))} --resume")
        if self.signal:  # it may have killed the compiler or the output's reader, whose errors are then no news
            raise SystemExit(128 + self.signal)
        if self.args.compile and isinstance(error, torch._dynamo.exc.BackendCompilerFailed):
            cause = next((line for line in str(error).splitlines() if "error:" in line), str(error))
            mend = "Check the compiler, and keep Python and TORCHINDUCTOR_CACHE_DIR on usable paths without spaces."
            raise UserError(f"Compiling failed: {' '.join(cause.split())[:300]}\n{mend}") from error

    def track(self, config: dict[str, Any]) -> None:
        args = self.args
        with explain("wandb can't start", "Run wandb login, or set WANDB_MODE=offline."):
            import wandb

            self.wandb = wandb.init(
                project=args.wandb_project_name,
                entity=args.wandb_entity,
                group=args.wandb_group or self.group,
                name=config["run_name"],
                id=config["wandb_id"],
                resume="allow",
                dir=self.dir,
            )
        # 255 is what wandb itself reports for a run that Ctrl-C has stopped
        self.push(lambda _, error, __: self.wandb.finish(exit_code=255 if self.signal else int(error is not None)))
        config["wandb_id"] = self.wandb.id
        self.wandb.config.update(config, allow_val_change=True)
        self.wandb.define_metric("*", step_metric="global_step")  # wandb's own step can't go back after a resume

    def steps(self) -> Iterator[int]:
        """Yields the env step count until training is over. Logs, evaluates and saves between iterations."""
        args, envs = self.args, self.envs
        bar = self.enter_context(tqdm(total=args.total_timesteps, initial=envs.count, unit=" steps", disable=None))
        self.last_report = envs.count, time.time()
        chores: list[Any] = [(args.log_every, lambda: self.report(bar)), (args.eval_every, self.evaluate)]
        chores += [(args.save_every, self.save), (100, lambda: bar.update(envs.count - bar.n))]
        chores, due = [(every, chore) for every, chore in chores if every], 0
        while (step := envs.count) < args.total_timesteps:
            yield step
            if due <= envs.count < args.total_timesteps:
                for every, chore in chores:
                    if envs.count // every > step // every:
                        chore()
                due = min((envs.count // every + 1) * every for every, _ in chores)
            if self.signal and envs.count < args.total_timesteps:
                raise SystemExit(128 + self.signal)
        if envs.count > self.saved_step:
            bar.update(envs.count - bar.n)
            self.report(bar)
            self.save()
        if self.evaluated_step < envs.count and not self.signal:
            envs.vector.close()  # some simulators allow one open instance
            self.evaluate()

    def log(self, row: dict[str, float]) -> None:
        row = {"global_step": self.envs.count, "charts/wall_time": round(time.time() - self.began, 3), **row}
        line = json.dumps(row).encode() + b"\n"
        with explain("Can't write the log", "Free some disk space, then --resume."):
            if (written := self.file.write(line)) < len(line):  # one unbuffered write, so a kill can't tear a row
                self.file.truncate(self.file.tell() - written)
                raise OSError("the disk is full")
        if self.wandb:
            self.wandb.log(row)

    def checked_stats(self, *tensors: Tensor) -> dict[str, float]:
        stats = {name if "/" in name else f"losses/{name}": float(value) for name, value in self.stats.items()}
        if not all(map(math.isfinite, stats.values())) or any(x.isnan().any() for x in tensors):
            raise UserError(f"Training diverged: NaN in the loss or weights by step {self.envs.count}. Lower the rate.")
        return stats

    def report(self, bar: tqdm) -> None:
        step, total, recent = self.envs.count, self.args.total_timesteps, self.envs.recent
        stats = self.checked_stats()
        sps = (step - self.last_report[0]) / max(time.time() - self.last_report[1], 1e-9)
        self.log(stats | {"charts/SPS": sps})
        self.last_report = step, time.time()
        text = f"return {np.mean(recent):.1f}" if recent else "no episode yet"
        if bar.disable:
            left = tqdm.format_interval(max(total - step, 0) / sps)
            print(f"step {step}/{total}  {sps:.0f} steps/s  {text}  {left} left", flush=True)
        else:
            bar.set_postfix_str(text)

    def evaluate(self) -> None:
        if not self.args.eval_episodes:
            return
        video = self.dir / "videos" / f"step-{self.envs.count}" if self.args.capture_video else None
        rows = _play(self.parts["agent"], self.args, video)
        returns = [row["charts/episodic_return"] for row in rows]
        for value in returns:
            self.log({"eval/episodic_return": value})
        keys = dict.fromkeys(key for row in rows for key in row if key.startswith("info/"))
        means = {f"eval/{key}": float(np.mean([row[key] for row in rows if key in row])) for key in keys}
        if "info/is_success" in keys:  # an episode that doesn't say has failed
            means["eval/success_rate"] = float(np.mean([row.get("info/is_success", 0) for row in rows]))
        self.log({"eval/return_mean": float(np.mean(returns)), "eval/return_std": float(np.std(returns))} | means)
        tqdm.write(f"step {self.envs.count}: greedy return {np.mean(returns):.1f} +/- {np.std(returns):.1f}")
        if video and self.wandb:
            import wandb

            clip = wandb.Video(str(next(video.glob("*.mp4"))), format="mp4")
            self.wandb.log({"global_step": self.envs.count, "eval/video": clip})

    def save(self) -> None:
        self.checked_stats(*self.parts["agent"].state_dict().values())  # never replace a good checkpoint with NaNs
        with contextlib.suppress(OSError):  # a log that fails is no reason to lose the weights
            os.fsync(self.file.fileno())
        state = {name: part.state_dict() for name, part in self.parts.items()}
        state |= {"format": self.FORMAT, "global_step": self.envs.count, "updates": self.updates}
        state |= {"wall_time": time.time() - self.began, "log_bytes": os.fstat(self.file.fileno()).st_size}
        state |= {"random": random_state(self.args.device)}
        write_atomically(self.dir / "checkpoint.pt", lambda file: torch.save(state, file))
        self.saved_step = self.envs.count

    def load(self) -> int:
        state = read_checkpoint(self.dir)
        with explain("The checkpoint doesn't fit this script", f"Resume with {self.dir / 'script.py'}."):
            for name, part in self.parts.items():
                part.load_state_dict(state[name])
        self.envs.count = self.saved_step = state["global_step"]
        self.updates, self.began = state["updates"], self.began - state["wall_time"]
        set_random_state(state["random"], self.args.device)
        if self.envs.count >= self.args.total_timesteps:
            print(f"This run finished at step {self.envs.count}. Raise --total-timesteps to extend it.")
        return state["log_bytes"]


def _try_evaluation(args: Args) -> None:
    """Fail now, not after hours."""
    if args.capture_video:
        mend = "Run pip install 'imageio[ffmpeg]' pygame-ce. Headless MuJoCo also needs MUJOCO_GL=egl."
        with explain("Can't film", mend), tempfile.TemporaryDirectory() as folder, _Film(args, Path(folder)) as env:
            env.reset(seed=0)
    if args.eval_every and args.eval_episodes:
        with make_env(args):
            try:
                make_env(args).close()
            except UserError as error:
                raise UserError(
                    "This env can't be open twice. Drop --eval-every: the end is still evaluated."
                ) from error


def read_config(folder: Path) -> dict[str, Any]:
    if not (folder / "config.json").exists() and not (folder / "checkpoint.pt").exists():
        return {}
    with explain(f"Can't read {folder / 'config.json'}", "Restore it, or choose another --run-dir."):
        config = json.loads((folder / "config.json").read_bytes())
        typed = _literal(config.get("env_kwargs_typed", ""), None)  # JSON turns tuples to lists, and keys to text
    return config | {"env_kwargs": typed} if typed and _as_json(typed) == config["env_kwargs"] else config


def read_checkpoint(folder: Path) -> dict[str, Any]:
    with explain(f"Can't read {folder / 'checkpoint.pt'}", "Restore it, or choose another folder."):
        with zipfile.ZipFile(folder / "checkpoint.pt") as archive:
            if archive.testzip():  # torch.load skips the checksums
                raise ValueError("it is damaged")
        state = torch.load(folder / "checkpoint.pt", map_location="cpu", weights_only=True, mmap=True)
        if state["format"] > Run.FORMAT:
            raise UserError(f"{folder} has checkpoint format {state['format']}. Open it with a newer script.")
        return state | {"agent": _from_format_1(state["agent"])} if state["format"] == 1 else state


def _from_format_1(agent: dict[str, Tensor]) -> dict[str, Tensor]:
    """Format 1 stacks the two critics' tensors, and has a pair of Adam moments for each tensor."""
    new, moments = dict[str, Tensor](), defaultdict[str, list[Tensor]](list)
    for name, x in agent.items():
        if match := re.fullmatch(r"(.*optimizer\.[mv])\d+", name):
            moments[match[1]].append(x)
        elif "critics.net." in name:
            new |= {name.replace("critics.net.", f"critics.{i}."): x[i] for i in range(2)}
        else:
            new[name] = x
    for name, parts in moments.items():
        rows = 2 if name.startswith("critic_optimizer.") else 1
        new[name] = torch.cat([x.reshape(rows, -1) for x in parts], dim=1).flatten()
    return new


def write_atomically(path: Path, write: Callable[[Any], Any]) -> None:
    partial = path.with_suffix(".partial")
    try:
        with explain(f"Can't write {path}", "Free some disk space, then --resume."), open(partial, "wb") as file:
            write(file)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def allocate(shape: tuple[int, ...], dtype: torch.dtype, device: str) -> Tensor:
    """torch.empty, refused now if it can't fit: Linux would grant it, then kill the run as it fills."""
    size = math.prod(shape) * dtype.itemsize
    with explain(f"The buffer needs {size / 1e9:.1f} GB", "Lower --buffer-size (for PPO, --num-steps or --num-envs)."):
        memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") if hasattr(os, "sysconf") else math.inf
        if device == "cpu" and size > memory:
            raise MemoryError(f"this machine has {memory / 1e9:.1f} GB")
        return torch.empty(shape, dtype=dtype, device=device)


def filled(tensor: Tensor, count: int) -> Tensor:
    return torch.from_numpy(tensor[:count].cpu().numpy())  # torch.save would write a plain slice's whole storage


def _mix(*numbers: int) -> int:
    """A seed that shares no stream with its neighbours', with room above it for one seed an env."""
    return 2**30 + int(np.random.SeedSequence([len(numbers), *numbers]).generate_state(1)[0]) % (2**30 - 2**20)


def seed_everything(seed: int) -> None:
    for seeder in (random.seed, np.random.seed, torch.manual_seed):
        seeder(seed)


def random_state(device: str) -> dict[str, Any]:
    numpy = [x.tolist() if isinstance(x, np.ndarray) else x for x in np.random.get_state()]
    state = {"python": random.getstate(), "numpy": tuple(numpy), "torch": {"cpu": torch.get_rng_state()}}
    if hasattr(module := getattr(torch, kind := torch.device(device).type, None), "get_rng_state"):
        state["torch"][kind] = module.get_rng_state(device)  # type: ignore[index, union-attr]
    return state


def set_random_state(state: dict[str, Any], device: str) -> None:
    random.setstate(state["python"])
    np.random.set_state(state["numpy"])
    torch.set_rng_state(state["torch"]["cpu"])
    if (kind := torch.device(device).type) != "cpu" and kind in state["torch"]:
        getattr(torch, kind).set_rng_state(state["torch"][kind], device)


def prepare_machine(args: Args) -> None:
    with explain(f"Can't use --device {args.device}", "Use --device cpu, or install a torch built for that device."):
        torch.zeros(1, device=args.device)
    cuda, cpu = args.device.startswith("cuda"), torch.cpu.get_capabilities()
    if args.cudagraphs and not cuda:
        raise UserError("--cudagraphs needs a CUDA GPU. Add --device cuda, or drop --cudagraphs.")
    if args.device.startswith("cuda:"):
        torch.cuda.set_device(args.device)  # streams and graphs belong to the current device
    if cuda:
        torch.backends.cudnn.allow_tf32 = False  # float32 convolutions, like the matmuls
    if cuda and args.compile and not args.cudagraphs:
        _say_once("Add --cudagraphs to launch each update's kernels at once.")
    if getattr(args, "bf16", False) and args.device == "cpu" and not (cpu.get("avx512_bf16") or cpu.get("bf16")):
        _say_once("This CPU has no bf16 instructions, so --bf16 will be far slower than float32.")
    if args.compile:
        _need_compiler("--compile", "CXX", {"darwin": "clang++", "win32": "cl"}.get(sys.platform, "g++"))
    if cuda and (args.compile or (hasattr(args, "num_critics") and getattr(args, "batched_values", False))):
        _need_compiler("Triton", "CC", "gcc")  # torch's eager bmm uses Triton too
    if args.compile or args.cudagraphs:
        with explain("Can't use the compile cache", "Set TORCHINDUCTOR_CACHE_DIR to a folder that you can write."):
            from torch._inductor.codecache import cache_dir  # private

            tempfile.TemporaryFile(dir=cache_dir()).close()
        torch.compiler.reset()  # earlier runs in this process would count towards the recompile limit
    torch.set_num_threads(args.num_threads)
    threadpoolctl.threadpool_limits(args.num_threads)
    if args.keep_heap and sys.platform == "linux" and hasattr(libc := ctypes.CDLL(None), "mallopt"):
        libc.mallopt(-1, 256 << 20)  # SPEED: M_TRIM_THRESHOLD and M_MMAP_THRESHOLD. By default glibc returns an
        libc.mallopt(-3, 32 << 20)  # update's temporaries to the kernel, and the next update faults them back in.


def _need_compiler(user: str, variable: str, default: str) -> None:
    if not shutil.which(compiler := os.environ.get(variable, default)):
        kind = "C++" if variable == "CXX" else "C"
        raise UserError(f"{user} needs a {kind} compiler and can't find {compiler}. Install it, or set {variable}.")
    if not Path(sysconfig.get_path("include"), "Python.h").exists():
        raise UserError(f"{user} needs Python.h. Install Python's headers: python3-dev, or python3-devel.")


# -------- Errors and the command line. --------


class UserError(Exception):
    """A cause and its mend, which the command line shows without a traceback."""


@contextlib.contextmanager
def explain(problem: str, mend: str) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except Exception as error:
        raise UserError(f"{problem}: {' '.join(str(error).split())[:300] or repr(error)}\n{mend}") from error


def unsupported(space: gym.Space) -> UserError:
    takers = {
        gym.spaces.Box: "sac_fast.py, td3_fast.py or ppo_fast.py",
        gym.spaces.Discrete: "dqn_fast.py or ppo_fast.py",
    }
    mend = takers.get(type(space), "ppo_fast.py, after mapping it to Discrete or Box with TransformAction in make_env")
    return UserError(f"This script can't act in {space}. Use {mend}.")


def _say(text: str) -> None:
    with contextlib.suppress(OSError):  # safe in a signal handler, and when the terminal or pipe has gone
        os.write(2, f"{text}\n".encode())


def _say_once(text: str) -> None:
    if text not in _SAID and multiprocessing.parent_process() is None:
        _SAID.add(text)
        _say(text)


def _literal(text: str, otherwise: Any) -> Any:
    with contextlib.suppress(ValueError, SyntaxError):
        return literal_eval(text)
    return otherwise


def _as_json(value: Any) -> Any:
    return json.loads(json.dumps(value, default=repr, skipkeys=True))


_SAID: set[str] = set()
SOURCE = _FILE.read_bytes() if _FILE.is_file() else b""
ON_BY_DEFAULT = ("lerp", "batched_values", "fused_adam", "lean_envs", "keep_heap", "channels_last")
_SWITCHES = (*ON_BY_DEFAULT, "onednn", "fuse_thin", "numpy_policy", "few_guards", "baseline", "compile", "cudagraphs")
_RUN_FLAGS = ["device", "num_threads", "async_envs", "run_dir", "resume", "log_every", "save_every", "total_timesteps"]
_RUN_FLAGS += ["eval_every", "eval_episodes", "eval_max_steps", "capture_video", "track", "exp_name"]
_RUN_FLAGS += ["wandb_project_name", "wandb_entity", "wandb_group"]
_FRACTIONS = ("gamma", "tau", "gae_lambda", "start_e", "end_e", "exploration_fraction")
_COUNTS = ["total_timesteps", "buffer_size", "train_frequency", "policy_frequency", "target_network_frequency"]
_COUNTS += ["gradient_steps", "num_steps", "num_minibatches", "update_epochs", "seq_len", "eval_max_steps"]
_LIMITS = dict.fromkeys(_FRACTIONS, (0, 1)) | dict.fromkeys(_COUNTS, (1, 10**15))  # other numbers: 0 to 1e15
_LIMITS |= {"hidden_sizes": (1, 16_384), "lstm_size": (1, 16_384), "num_critics": (1, 1000), "frame_stack": (1, 1000)}
_LIMITS |= {"batch_size": (1, 2**20), "num_envs": (1, 65_536), "eval_episodes": (0, 100_000)}
_LIMITS |= {"num_threads": (1, 1024), "seed": (0, 2**32 - 1)}
_CLEANRL = {  # its flags that we lack: the value that we match, and what to write for the other
    "cuda": (False, "Write --device cuda for --cuda."),
    "save_model": (True, "Drop --no-save-model: a run always writes checkpoint.pt."),
    "upload_model": (False, "Drop --upload-model and --hf-entity, and upload the run folder yourself."),
    "hf_entity": (None, "Drop --upload-model and --hf-entity, and upload the run folder yourself."),
    "torch_deterministic": (False, "Drop --torch-deterministic: a seed fixes a run on a CPU."),
}


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def hyperparameters(args: Any) -> list[str]:
    """The fields that a resume must keep."""
    return [field.name for field in dataclasses.fields(args) if field.name not in (*_SWITCHES, *_RUN_FLAGS)]


def switch_defaults(args: Args) -> dict[str, bool]:
    defaults = {name: not args.baseline for name in ON_BY_DEFAULT if hasattr(args, name)}
    amd = "AMD" in torch.cpu.get_capabilities().get("cpu_name", "") and has_onednn(args.device)
    width = max(args.hidden_sizes, default=0)  # oneDNN's calls cost more, so small matmuls lose
    big = width >= 256 or (args.compile and width * getattr(args, "batch_size", 0) >= 64 * 256)
    defaults["onednn"] = amd and big and not args.baseline
    fewer_launches = args.device.startswith("cuda") and not args.baseline
    defaults["fuse_thin"] = args.compile and (fewer_launches or (defaults["onednn"] and args.onednn is not False))
    defaults["few_guards"] = args.compile and not args.baseline
    return defaults | {"numpy_policy": defaults["few_guards"] and args.device == "cpu" and not args.cudagraphs}


def mode(args: Args) -> str:
    """The switches as they would be typed: eager, compile, baseline+lerp, compile+no_lerp."""
    words = [name for name in ("baseline", "compile", "cudagraphs") if getattr(args, name)]
    for name, default in switch_defaults(args).items():
        if getattr(args, name) != default:
            words.append(f"no_{name}" if default else name)
    return "+".join(words) or "eager"


def settle(args: Args, counts: str = "", fractions: str = "") -> None:
    """Fill in the switches that weren't named, and check each number against _LIMITS, or as a count or fraction."""
    for name, on in switch_defaults(args).items():
        setattr(args, name, on if getattr(args, name) is None else getattr(args, name))
    limits = dict.fromkeys(counts.split(), (1, 10**15)) | dict.fromkeys(fractions.split(), (0, 1)) | _LIMITS
    for name, value in vars(args).items():
        low, high = (1, 1024) if name == "num_envs" and args.async_envs else limits.get(name, (0, 10**15))
        for x in value if isinstance(value, tuple) else [value]:
            if isinstance(x, int | float) and not low <= x <= high:
                raise UserError(f"{flag(name)} is {x}. Choose a value from {low} to {high:.10g}.")
    for wrong, message in [
        (len(args.hidden_sizes) > 1024, "--hidden-sizes has over 1,024 layers. Give each layer's width."),
        (args.resume and not args.run_dir, "--resume needs the run's folder. Add --run-dir."),
        (args.numpy_policy and args.device != "cpu", "--numpy-policy reads weights on the CPU. Drop it, or --device."),
        (args.capture_video and not args.eval_episodes, "--capture-video films evaluations. Raise --eval-episodes."),
    ]:
        if wrong:
            raise UserError(message)


def _read_flags(argv: list[str]) -> dict[str, list[str]]:
    """Each flag's name and the words after it. --no-name is name, then False."""
    typed: dict[str, list[str]] = {}
    values: list[str] | None = None
    for word in argv:
        if word.startswith("--") or word == "-h":
            name, *values = word.lstrip("-").split("=", 1)
            name = name.replace("-", "_")
            if name.startswith("no_") and name not in Args.__dataclass_fields__:
                name, values = name.removeprefix("no_"), ["False", *values]
            typed["help" if name == "h" else name] = values
        elif values is None:
            raise UserError(f"{word} belongs to no flag. Write it as in --env-id {word}.")
        else:
            values.append(word)
    return typed


def _whole_numbers(name: str, values: list[str]) -> list[str]:
    """1e6, [64, 64] and 64,64, as tyro reads them."""
    text = " ".join(values)
    if re.search(r"\b\d,\d{3}\b|,0\d", text) and not text.startswith(("[", "(")):
        raise UserError(f"{flag(name)} {text} is ambiguous. Write no commas in a number, and spaces between numbers.")
    words = re.findall(r"[^][(), ]+", text)
    return [str(float(word)).removesuffix(".0") if isinstance(_literal(word, None), float) else word for word in words]


def parse_args(argv: list[str]) -> Args:
    """tyro, after respelling what people and wandb sweeps write: 1e6, --flag, --no-flag, --flag=false, [64, 64]."""
    typed, hints, words, extra = _read_flags(argv), get_type_hints(Args), [], dict[str, Any]()
    for name, values in typed.items():
        truth = [{"1": "True", "0": "False"}.get(value, value.capitalize()) for value in values] or ["True"]
        if name in _CLEANRL and name not in hints:
            if truth != [str(_CLEANRL[name][0])]:
                raise UserError(_CLEANRL[name][1])
        elif name == "env_kwargs":
            with explain("Can't read --env-kwargs", """Write it as JSON: --env-kwargs '{"name": 1.5}'."""):
                (text,) = values
                try:
                    extra[name] = dict(json.loads(text))
                except ValueError:
                    extra[name] = dict(literal_eval(text))
        elif hints.get(name) in (bool, bool | None):
            words += [flag(name), *truth]
        elif hints.get(name) in (int, int | None, tuple[int, ...]):
            words += [flag(name), *_whole_numbers(name, values)]
        else:
            words += [f"{flag(name)}={values[0]}"] if len(values) == 1 else [flag(name), *values]
    args = tyro.cli(Args, args=words, description=__doc__, config=(tyro.conf.FlagConversionOff,))
    if args.resume:  # flags that aren't typed again keep their saved values, except the speed switches and the device
        kept = hints.keys() - {*_SWITCHES, "device", "run_dir", "resume", *typed}
        old = {name: value for name, value in read_config(Path(str(args.run_dir))).items() if name in kept}
        extra |= {name: tuple(value) if isinstance(value, list) else value for name, value in old.items()}
        extra |= {name: None for name in switch_defaults(args) if name not in typed}  # they may follow a saved value
    return dataclasses.replace(args, **extra)


def main() -> None:
    try:
        train(parse_args(sys.argv[1:]))
    except UserError as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
