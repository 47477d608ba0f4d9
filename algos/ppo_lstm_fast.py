# /// script
# requires-python = ">=3.11"
# dependencies = ["torch>=2.11", "gymnasium>=1.1", "numpy>=2", "tyro>=1", "wandb>=0.32", "filelock>=3.13"]
# ///
"""PPO (Schulman et al., 2017, arxiv.org/abs/1707.06347) with memory: ppo_fast.py with an LSTM under both heads.

    python ppo_lstm_fast.py --baseline                # eager PyTorch
    python ppo_lstm_fast.py --compile --device cuda   # the same training, faster

The state runs through a whole episode. Gradients run back through S sequences of L steps, each of which
starts from the state that the rollout stored. H is the LSTM's width.

Read Agent.update and gae, then train. Each speed-up is marked SPEED, beside the code that it replaces.
In shapes, B is the batch, O and A are the sizes of an observation and an action, and a rollout
is T steps of N envs.
"""

import contextlib
import copy
import dataclasses
import enum
import functools
import gc
import json
import math
import os
import random
import re
import shutil
import signal
import sys
import time
import traceback
import types
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import filelock
import gymnasium as gym
import numpy as np
import torch
import tyro
from torch import Tensor, nn


@dataclasses.dataclass
class Args:
    """Each field is a command-line flag. with_defaults fills in those that follow the action space."""

    env_id: str = "CartPole-v1"  # a Gymnasium id, or my_module:MyEnv-v0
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
    rescale_actions: bool = True  # scale the Gaussian to a Box whose bounds are far from [-1, 1]
    lstm_size: int = 64  # width of the LSTM
    seq_len: int = 16  # steps that a gradient runs back through; compile time grows with it

    baseline: bool = False  # turn off every speed switch that is not named
    compile: bool = False  # each gradient step as one torch.compile graph
    cudagraphs: bool | None = None  # replay the update and the policy; on with --compile on a CUDA GPU
    batched_values: bool | None = None  # all values in one pass after the rollout; on by default
    numpy_policy: bool | None = None  # act in NumPy; on for a few envs and small layers
    onednn: bool | None = None  # matmuls in oneDNN; on for wide layers on AMD CPUs with AVX-512
    fuse_thin: bool | None = None  # with --compile, fuse thin layers into other kernels; on by default
    transposed: bool | None = None  # with --compile, matmuls on transposed weights; on by default on a CPU
    quick_tanh: bool | None = None  # with --compile on a CPU, compute tanh from exp; on by default

    device: str = "cpu"  # any torch device
    num_threads: int = 1  # torch's CPU threads
    env_kwargs: dict = dataclasses.field(default_factory=dict)  # JSON for the env, as in '{"g": 9.81}'
    run_dir: str | None = None  # where the run is written; runs/NAME by default
    resume: bool = False  # continue the run in --run-dir, if there is one
    init_from: str | None = None  # a run whose weights this one starts from
    log_every: int = 10_000  # env steps between loss rows
    save_every: int = 0  # env steps between snapshots of the weights; 0 keeps only the last
    eval_every: int = 0  # env steps between evaluations; 0 evaluates only at the end
    eval_episodes: int = 20  # greedy episodes per evaluation; 0 turns it off
    eval_max_steps: int = 10_000  # where an evaluation's episode is cut short
    track: bool = False  # log to wandb
    exp_name: str = ""  # the run's label; the script's name by default
    wandb_project_name: str = ""  # $WANDB_PROJECT by default, or else briskrl
    wandb_entity: str | None = None  # a wandb team or user

    def __post_init__(self) -> None:
        small = (self.num_envs or 4) * max(self.hidden_sizes, default=0) ** 2 <= 2**18  # or NumPy starts threads
        settle(self, batched_values=True, numpy_policy=small, quick_tanh=True)
        require(self, 0, 1, "gamma gae_lambda")
        require(self, 0, math.inf, "learning_rate clip_coef vf_coef max_grad_norm target_kl")
        require(self, 1, 2**20, "num_steps num_minibatches update_epochs")
        require(self, 1, 65_536, "num_envs")
        require(self, 1, 16_384, "lstm_size seq_len")


def with_defaults(args: Args) -> Args:
    """args, with CleanRL's value for this kind of action in each flag that wasn't given."""
    with make_env(args) as env:
        box = isinstance(env.action_space, gym.spaces.Box)
    defaults = {
        "total_timesteps": 1_000_000 if box else 500_000,
        "num_envs": 1 if box else 4,
        "num_steps": 2048 if box else 128,
        "num_minibatches": 32 if box else 4,
        "update_epochs": 10 if box else 4,
        "learning_rate": 3e-4 if box else 2.5e-4,
        "ent_coef": 0.0 if box else 0.01,
        "norm_obs": box,
        "norm_reward": box,
    }
    missing: dict = {name: value for name, value in defaults.items() if getattr(args, name) is None}
    args = dataclasses.replace(args, **missing)
    size = args.num_envs * args.num_steps
    if size % args.num_minibatches or size < 2 * args.num_minibatches:
        raise UserError(f"--num-minibatches must split the rollout's {size} steps into equal parts of 2 or more.")
    if args.num_steps % args.seq_len or size // args.num_minibatches % args.seq_len:
        raise UserError("--seq-len must divide --num-steps, and the steps of a minibatch.")
    return args


def make_env(args: Args) -> gym.Env:
    """The env, with actions that count from 0 or suit a unit Gaussian. Evaluation and a policy get theirs here too."""
    mend = "Check --env-id and --env-kwargs. A package's env needs its module, as in ale_py:ALE/Pong-v5"
    with explain(f"Can't make {args.env_id}", f"{mend}, and a vector env needs ppo_vector.py."):
        env = gym.make(args.env_id, **copy.deepcopy(args.env_kwargs))
    space = env.action_space
    if isinstance(space, gym.spaces.Discrete):
        return from_zero(env)
    if not isinstance(space, gym.spaces.Box):
        raise UserError(f"The actions must be Discrete or a Box, not {space}. See the MultiDiscrete recipe.")
    return Scaled(env, *action_units(args, space))


def action_units(args: Args, box: gym.spaces.Box) -> tuple:
    """The centre and radius that map a unit Gaussian onto a Box."""
    if not args.rescale_actions:
        return 0, 1
    low, high = np.array([box.low, box.high], float).clip(-1e30, 1e30)
    centre = (high + low) / 2
    radius = (high - low) / 2
    near_unit = (abs(centre) <= 0.5) & (radius >= 0.25) & (radius <= 3)
    unscaled = near_unit | (radius > 1e18)  # such bounds only clip, as in CleanRL
    centre = np.where(unscaled, np.clip(0, low, high), centre)
    radius = np.where(unscaled, 1, radius)
    return np.float32(centre), np.float32(radius)  # float64 would slow each step


def linear(n_in: int, n_out: int, gain: float = math.sqrt(2)) -> nn.Linear:
    """A layer with orthogonal weights and no offset."""
    layer = nn.Linear(n_in, n_out)
    nn.init.orthogonal_(layer.weight, gain)
    nn.init.zeros_(layer.bias)
    return layer


def mlp(*sizes: int, gain: float) -> nn.Sequential:
    """Linear layers of these widths, with tanh between them. `gain` scales the last."""
    layers: list[nn.Module] = []
    for n_in, n_out in zip(sizes, sizes[1:-1]):
        layers += [linear(n_in, n_out), nn.Tanh()]
    return MLP(*layers, linear(sizes[-2], sizes[-1], gain))


class Normalizer:
    """A running mean and variance (Welford), in float64 on the host. Switched off, it changes nothing."""

    def __init__(self, size: int, on: bool) -> None:
        self.on = on
        self.count = 0
        self.mean = np.zeros((1, size))
        self.squares = np.full((1, size), 1e-4)  # summed squared deviations
        self.low = np.array(-10.0)  # NumPy would convert a plain number at every call
        self.high = np.array(10.0)

    def std(self) -> np.ndarray:
        return np.sqrt(self.squares / (self.count or 1e-4) + 1e-8)

    def scale(self, x: np.ndarray, learn: bool = False) -> np.ndarray:
        """Standardise x [N, size] into [-10, 10], after adding it to the statistics if `learn`."""
        if not self.on:
            return x
        centred = x.astype(float) - self.mean  # mixed types would take longer
        if learn:
            total: Any = np.add.reduce if len(x) > 1 else np.asarray  # sum() is slower, and one row needs none
            self.count += len(x)
            shift = total(centred) / self.count
            self.mean += shift
            recentred = centred - shift
            self.squares += total(centred * recentred)
            centred = recentred
        clipped = np.minimum(np.maximum(centred / self.std(), self.low), self.high)  # clip() is slower
        return clipped.astype(np.float32)

    def state_dict(self) -> dict:
        return {"count": self.count, "mean": torch.tensor(self.mean), "squares": torch.tensor(self.squares)}

    def load_state_dict(self, state: dict) -> None:
        self.count = state["count"]
        self.mean[:] = state["mean"].numpy()
        self.squares[:] = state["squares"].numpy()


class Memory(nn.Module):
    """An LSTM, written out because nn.LSTM can neither reset inside a sequence nor be compiled."""

    def __init__(self, obs_dim: int, size: int) -> None:
        super().__init__()
        self.input = linear(obs_dim, 4 * size, gain=1.0)
        self.recurrent = nn.Linear(size, 4 * size, bias=False)
        nn.init.orthogonal_(self.recurrent.weight)

    def cell(self, gates: Tensor, h: Tensor, c: Tensor) -> tuple[Tensor, Tensor]:
        i, f, g, o = (gates + self.recurrent(h)).chunk(4, dim=-1)  # [B, H] each
        c = f.sigmoid() * c + i.sigmoid() * g.tanh()
        return o.sigmoid() * c.tanh(), c

    def step(self, obs: Tensor, state: Tensor) -> Tensor:
        """The next state, [B, 2, H]: h, which the heads take, and c."""
        return torch.stack(self.cell(self.input(obs), *state.unbind(1)), dim=1)

    def unroll(self, obs: Tensor, goes_on: Tensor, state: Tensor) -> Tensor:
        """Each step's h, [S, L, H], from obs [S, L, O]. goes_on [S, L] is 0 where a step ends its episode."""
        h, c = state.unbind(1)
        features = []
        all_gates = self.input(obs)  # [S, L, 4 H]
        for gates, keep in zip(all_gates.unbind(1), goes_on[..., None].unbind(1)):
            h, c = self.cell(gates, h, c)
            features.append(h)
            h = h * keep
            c = c * keep
        return torch.stack(features, dim=1)


class Agent(nn.Module):
    """The LSTM, its actor and critic, their one optimizer, and the normalisers. For obs, the heads take its h."""

    def __init__(self, args: Args, obs_space: gym.Space, action_space: gym.Space) -> None:
        super().__init__()
        self.args = args
        self.discrete = isinstance(action_space, gym.spaces.Discrete)
        self.size = int(gym.spaces.flatdim(action_space))
        obs_dim = gym.spaces.flatdim(obs_space)
        self.log_std = None if self.discrete else nn.Parameter(torch.zeros(self.size))
        self.memory = Memory(obs_dim, args.lstm_size)
        self.actor = mlp(args.lstm_size, *args.hidden_sizes, self.size, gain=0.01)  # logits, or a mean
        self.critic = mlp(args.lstm_size, *args.hidden_sizes, 1, gain=1.0)
        self.obs_norm = Normalizer(obs_dim, args.norm_obs)
        self.return_norm = Normalizer(1, args.norm_reward)
        self.optimizer = Optimizer(self.parameters(), args.learning_rate, eps=1e-5)

    def noise(self, *shape: int) -> Tensor:
        """What makes `greedy` a sample, [*shape, A]: Gumbel noise for logits, normal noise for a mean."""
        noise = torch.empty(*shape, self.size, device=self.args.device)
        if self.discrete:
            return -noise.exponential_().log()
        return self.log_std.exp() * noise.normal_()

    def greedy(self, obs: Tensor, noise: Tensor | float = 0) -> Tensor:
        """The likeliest action, [B] or [B, A]. With `noise`, a sampled one."""
        out = self.actor(obs) + noise
        return out.argmax(-1) if self.discrete else out

    def score(self, obs: Tensor, action: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Each action's log-probability, its state's value, and the policy's entropy there."""
        out = self.actor(obs)
        if self.discrete:
            log_p = out.log_softmax(-1)
            log_prob = log_p.gather(-1, action[..., None].long()).squeeze(-1)
            entropy = -(log_p.exp() * log_p).sum(-1)
        else:
            z = (action - out) / self.log_std.exp()
            log_scale = self.log_std + 0.5 * math.log(2 * math.pi)
            log_prob = (-0.5 * z**2 - log_scale).sum(-1)
            entropy = (log_scale + 0.5).sum(-1)
        return log_prob, self.critic(obs).squeeze(-1), entropy

    def update(self, data: list[Tensor], index: Tensor) -> dict[str, Tensor]:
        """One gradient step on these sequences of a rollout. --compile makes all of it one graph."""
        args = self.args
        obs, goes_on, state, *rest = [field[index] for field in data]  # [S, L, ...]
        action, old_log_prob, old_value, advantage, returns = [field.flatten(0, 1) for field in rest]  # [B, ...]
        h = self.memory.unroll(obs, goes_on, state[:, 0])  # [S, L, H]
        log_prob, value, entropy = self.score(h.flatten(0, 1), action)
        if args.norm_adv:
            advantage = (advantage - advantage.mean()) / (advantage.std() + 1e-8)

        # The policy gains nothing from moving an action's probability past the clip range.
        log_ratio = log_prob - old_log_prob  # [B]
        ratio = log_ratio.exp()
        clipped_ratio = ratio.clamp(1 - args.clip_coef, 1 + args.clip_coef)
        policy_loss = -torch.min(ratio * advantage, clipped_ratio * advantage).mean()

        # Nor does the critic, from moving a value past it.
        error = (value - returns).square()
        if args.clip_vloss:
            clipped_value = value.clamp(old_value - args.clip_coef, old_value + args.clip_coef)
            error = torch.max(error, (clipped_value - returns).square())
        value_loss = 0.5 * error.mean()

        loss = policy_loss + args.vf_coef * value_loss - args.ent_coef * entropy.mean()
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step(max_norm=args.max_grad_norm)
        self.optimizer.zero_grad()  # so a graph needn't keep gradients
        stats = {
            "policy_loss": policy_loss,
            "value_loss": value_loss,
            "entropy": entropy.mean(),
            "old_approx_kl": -log_ratio.mean(),
            "approx_kl": (ratio - 1 - log_ratio).mean(),
            "clipfrac": (ratio != clipped_ratio).float().mean(),
        }
        return {f"losses/{name}": value.detach() for name, value in stats.items()}


class Rollout:
    """T steps of each of N envs, as arrays [T, N, ...]."""

    def __init__(self, args: Args, agent: Agent, envs: list) -> None:
        self.args = args
        self.agent = agent
        self.envs = envs
        self.batched = args.batched_values and not re.search("BatchNorm|Dropout", str(agent))  # which a pass changes
        self.policy = in_numpy(agent.greedy, args)
        self.remember = on_arrays(agent.memory.step, args)
        self.latest = np.empty((len(envs), *envs[0].observation_space.shape), np.float32)  # raw obs, [N, O]
        self.running = [0.0] * len(envs)  # each env's discounted return, whose spread scales the rewards

        shape = (args.num_steps, args.num_envs)
        self.obs = np.empty((args.num_steps, *self.latest.shape), self.latest.dtype)  # normalised
        self.final_obs = np.empty_like(self.obs)  # written only where a time limit cuts an episode
        self.state = np.zeros((args.num_envs, 2, args.lstm_size), np.float32)
        self.before = np.empty((args.num_steps, *self.state.shape), np.float32)  # the state that each step starts from
        self.after = np.empty_like(self.before)
        self.action = np.empty(shape + envs[0].action_space.shape, np.float32)
        self.reward = np.empty(shape)
        self.running_return = np.empty(shape)
        self.terminated = np.empty(shape)
        self.truncated = np.empty(shape)
        self.log_prob = torch.empty(shape, device=args.device)
        self.value = torch.empty(shape, device=args.device)

    def play(self, step: int, run: "Run") -> None:
        """Fill the rollout, from env step `step` on."""
        noises = self.agent.noise(*self.reward.shape).numpy(force=True)  # [T, N, A]
        scale = self.agent.obs_norm.scale
        for t, noise in enumerate(noises):
            obs = scale(self.latest, learn=True)
            self.obs[t] = obs
            self.before[t] = self.state
            self.state = self.remember(obs, self.state)
            self.after[t] = self.state
            h = self.after[t, :, 0]
            action = self.policy(h, noise)
            self.action[t] = action
            if not self.batched:
                self.log_prob[t], self.value[t], _ = self.score(h, action)

            for i, env in enumerate(self.envs):
                step += 1
                next_obs, reward, terminated, truncated, info = env.step(action[i])
                self.running[i] = reward + self.args.gamma * self.running[i]
                self.reward[t, i] = reward
                self.running_return[t, i] = self.running[i]
                self.terminated[t, i] = terminated
                self.truncated[t, i] = truncated
                if truncated:
                    self.final_obs[t, i] = scale(next_obs[None])
                if terminated or truncated:
                    next_obs, episode = env.restart(info)
                    run.log_episode(step, episode)
                    self.running[i] = 0.0
                    self.state[i] = 0
                self.latest[i] = next_obs

    def to_device(self, x: Any) -> Tensor:
        return torch.as_tensor(x).to(self.args.device, non_blocking="cuda" in self.args.device)

    @torch.no_grad()  # not around `play`, as an env may call backward()
    def score(self, obs: np.ndarray, action: np.ndarray) -> tuple[Tensor, ...]:
        return self.agent.score(self.to_device(obs), self.to_device(action))

    @torch.no_grad()
    def rows(self) -> list[Tensor]:
        """The rollout as Agent.update takes it: eight fields of S sequences."""
        agent = self.agent
        if self.batched:  # SPEED: one big pass, where `play` would make one at each step
            h = self.after[:, :, 0]
            log_probs, values, _ = self.score(merged(h), merged(self.action))
            self.log_prob = log_probs.view_as(self.log_prob)
            self.value = values.view_as(self.value)

        cut = self.truncated > 0
        last_obs = np.vstack([self.final_obs[cut], agent.obs_norm.scale(self.latest)])
        last_state = np.vstack([self.after[cut], self.state])
        last_h = agent.memory.step(self.to_device(last_obs), self.to_device(last_state))[:, 0]
        last_value = agent.critic(last_h).squeeze(-1).numpy(force=True)
        at_time_limits, latest = np.split(last_value, [-self.args.num_envs])
        value = self.value.numpy(force=True)
        next_value = np.vstack([value[1:], latest])
        next_value[cut] = at_time_limits

        reward = self.reward
        if self.args.norm_reward:
            agent.return_norm.scale(self.running_return.reshape(-1, 1), learn=True)
            reward = (reward / agent.return_norm.std()).clip(-10, 10)
        advantage = gae(self, reward, value, next_value, self.args)
        goes_on = ((1 - self.terminated) * (1 - self.truncated)).astype(np.float32)
        returns = advantage + value
        fields = [self.obs, goes_on, self.before, self.action, self.log_prob, self.value, advantage, returns]
        by_env = [self.to_device(field).transpose(0, 1) for field in fields]  # [N, T, ...]
        return [x.reshape(-1, self.args.seq_len, *x.shape[2:]) for x in by_env]


def merged(x: Any) -> Any:
    """[T, N, ...] as [T * N, ...]."""
    return x.reshape(-1, *x.shape[2:])


def gae(rollout: Rollout, reward: np.ndarray, value: np.ndarray, next_value: np.ndarray, args: Args) -> np.ndarray:
    """Advantages [T, N]. A time limit ends the trace, but bootstraps."""
    alive = 1 - rollout.terminated
    advantage = reward + args.gamma * alive * next_value - value
    decay = args.gamma * args.gae_lambda * alive * (1 - rollout.truncated)
    for t in reversed(range(len(reward) - 1)):
        advantage[t] += decay[t] * advantage[t + 1]
    return advantage.astype(np.float32)


def learn(update: Callable, data: list[Tensor], index: Tensor, args: Args) -> dict[str, Tensor]:
    """Some epochs of shuffled minibatches. Returns the statistics of the last."""
    advantage, returns = data[-2:]
    clipfracs = []
    for _ in range(args.update_epochs):
        order = torch.randperm(len(returns), device=args.device)
        for minibatch in order.view(args.num_minibatches, -1):
            stats = update(data, index.copy_(minibatch))
            clipfracs.append(stats["losses/clipfrac"].clone())  # a CUDA graph overwrites its output
        if args.target_kl is not None and stats["losses/approx_kl"] > args.target_kl:
            break
    stats["losses/clipfrac"] = torch.stack(clipfracs).mean()
    stats["losses/explained_variance"] = 1 - advantage.var() / (returns.var() + 1e-8)
    return stats


def annealed_rate(step: int, args: Args) -> float:
    return args.learning_rate * (1 - step / args.total_timesteps)


def train(args: Args) -> Agent:
    """Play, score and learn. The agent comes back with the run's `run_dir` and `recent_return`."""
    set_up(args)
    with Run() as run:
        args = with_defaults(args)
        envs = [Episodes(run.open(make_env(args))) for _ in range(args.num_envs)]
        seed_all(args.seed)  # again, as some envs seed too
        agent = Agent(args, envs[0].observation_space, envs[0].action_space).to(args.device)
        update = speed_up(agent.update, args)
        with explain("The rollout doesn't fit", "Lower --num-steps or --num-envs."):
            rollout = Rollout(args, agent, envs)
        size = args.num_steps * args.num_envs
        data: list[Tensor] = []  # this and `index` are written in place: a CUDA graph reads tensors where they are
        index = torch.empty(size // args.num_minibatches // args.seq_len, dtype=torch.long, device=args.device)

        run.start(args, *envs, agent=agent)  # under --resume, this restores the agent
        for i, env in enumerate(envs):
            rollout.latest[i], _ = env.reset(seed=run.seed + i)
        if args.anneal_lr and 0 < run.step < args.total_timesteps:  # a longer run raises it
            say(f"The learning rate goes from {agent.optimizer.lr:.3g} to {annealed_rate(run.step, args):.3g}.")
        for step in range(run.step, args.total_timesteps, size):
            rollout.play(step, run)
            if data:  # refill the first rollout's tensors
                torch._foreach_copy_(data, rollout.rows())
            else:
                data = rollout.rows()
            if args.anneal_lr:
                agent.optimizer.lr.fill_(annealed_rate(step, args))
            stats = learn(update, data, index, args)
            run.record(step + size, stats | {"charts/learning_rate": agent.optimizer.lr})
    return agent


TOOLS = {  # what check, load and the other tools can't work out
    "algorithm": "ppo_lstm",
    "switches": "compile cudagraphs batched_values numpy_policy onednn fuse_thin transposed quick_tanh",
    "scratch": "data index rollout.(.*obs|latest|action|reward|.*ated|running.*|log_prob|value|state|before|after)",
    "action_units": action_units,
    "normalizer": lambda agent: agent.obs_norm,
    "return_normalizer": lambda agent: agent.return_norm,
    "state": lambda args: {"h": args.lstm_size, "c": args.lstm_size},
    "remember": lambda agent, obs, *state: agent.memory.step(obs, torch.stack(state, dim=1)).unbind(1),
    "sample": lambda agent, obs: agent.greedy(obs, agent.noise(len(obs))),
    "log_prob": lambda agent, obs, action: agent.score(obs, action)[0],
    "value": lambda agent, obs: agent.critic(obs),
}


# -------- That is all of PPO. Below is how it gets fast. --------


def speed_up(fn: Callable, args: Args) -> Callable:
    """fn as one graph, backward() included. torch traces it again whenever something that it read has changed."""
    if not args.compile and not args.cudagraphs:
        return fn

    def backend(traced: torch.fx.GraphModule, inputs: list) -> Callable:
        refuse_host_work(traced, args)
        names = [node.meta["grapharg"].source for node in traced.graph.find_nodes(op="placeholder")]
        graph: Callable = traced
        if args.compile:  # SPEED: no Python between ops, and elementwise ops fuse
            graph = inductor(traced, inputs, args)
        if args.cudagraphs:  # SPEED: one launch replays every kernel
            graph = CudaGraph(graph, names)
        return graph

    fast = one_graph(fn, backend)

    def call(*inputs: object) -> object:
        nonlocal fast
        try:
            return fast(*inputs)
        except torch._dynamo.exc.FailOnRecompileLimitHit:
            raise UserError("The Python value above keeps changing. Make it an nn.Buffer, and fill_() it.") from None
        except torch._dynamo.exc.BackendCompilerFailed as error:
            raise error.inner_exception from None
        except (torch._dynamo.exc.Unsupported, torch._dynamo.exc.TorchRuntimeError) as error:
            *_, frame = [frame for frame in error.real_stack if torch.__path__[0] not in frame.filename]
        out = fn(*inputs)  # tracing ran nothing, so a bug in fn raises its own error here
        cause = f"{frame.filename}:{frame.lineno}, `{frame.line}`, needs Python"
        mend = "For one graph, use Optimizer for torch.optim, torch.where for `if`, torch's noise, and no .item()."
        give_up_the_graph(f"{cause}. {mend}", args)
        fast = fn
        return out

    return call


def give_up_the_graph(why: str, args: Args) -> None:
    if args.cudagraphs:
        raise UserError(f"This mode needs one graph, and {why}")
    say(f"Going on uncompiled: {why}")


def one_graph(fn: Callable, backend: Callable) -> Callable:
    """fn, traced whole by Dynamo, the front end of torch.compile."""
    settings = torch._dynamo.config.patch(
        trace_autograd_ops=True,  # lets backward() in
        skip_nnmodule_hook_guards=False,  # notice a hook that is added later
        use_numpy_random_stream=True,  # never swap np.random for torch's generator
        automatic_dynamic_shapes=False,  # a changed number gets its own graph,
        fail_on_recompile_limit_hit=True,  # and never, without a word, eager code
        record_runtime_overhead=False,  # no profiler marks at each call
        use_lamba_guard_for_object_aliasing=False,  # check in C++, not Python
    )
    # SPEED: the rest is this line, with less Python at each call. Should a new torch break it, use the line.
    # return settings(torch.compile(fn, backend=backend, fullgraph=True))

    def keep(guards: Any) -> list:  # a guard checks, at each call, one thing that fn read
        inside_torch = "__import_torch_dot_|__builtins_dict_|hooks_with_kwargs"
        return [not re.search(inside_torch, guard.name) for guard in guards]

    def tell(failure: Any) -> None:
        guard = re.split(r" +#|\n", failure.reason)[0]
        say(f"Tracing {fn.__name__} again, as this no longer holds: {guard.partition(': ')[2]}")

    dynamo: Any = torch._dynamo.optimize(backend, guard_filter_fn=keep, guard_fail_fn=tell)
    set_eval_frame: Any = torch._C._dynamo.eval_frame.set_eval_frame

    @functools.wraps(dynamo.callback)
    def trace(*frame: object) -> object:  # the settings hold only here: they would spoil other compiled code
        with settings, torch._dynamo.error_on_graph_break(True):
            return dynamo.callback(*frame)

    def call(*inputs: object) -> object:
        previous = set_eval_frame(trace)
        try:
            return fn(*inputs)
        finally:
            set_eval_frame(previous)

    return call


def refuse_host_work(traced: torch.fx.GraphModule, args: Args) -> None:
    """Compiling garbles a draw from Python's `random`, and a CUDA graph would freeze whatever the CPU computes."""
    for node in traced.graph.nodes:
        value = node.meta.get("example_value")
        off_device = isinstance(value, Tensor) and value.device.type != torch.device(args.device).type
        if "random_value" in node.name or (args.cudagraphs and off_device):
            raise UserError(f"`{node.name}` is made on the host. Use an nn.Buffer, or torch's noise with a device=.")


def inductor(traced: torch.fx.GraphModule, inputs: list, args: Args) -> Callable:
    """The graph, as Inductor's kernels."""
    say(f"Compiling {len(traced.graph.nodes)} ops: up to a minute for 500, or seconds once cached.")

    def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        round_sizes = all(n < 16 or n % 16 == 0 for n in weight.shape)  # g++ takes half a minute to transpose others
        large_batch = x.numel() > weight.numel()
        if args.fuse_thin and len(weight) < 8:  # SPEED: too few outputs for a matmul, so it fuses with its neighbours
            out = (x.unsqueeze(-2) * weight).sum(-1)
        elif args.transposed and round_sizes and large_batch:  # SPEED: the matmul gains more than a copy costs
            out = x @ weight.T.contiguous()
        else:
            out = x @ weight.T
        return out if bias is None else out + bias  # which fuses into the next kernel

    for node in traced.graph.nodes:
        if node.target is nn.functional.linear:
            node.target = linear
        sets_data = node.name.startswith(("set_", "shallow_copy_data_"))
        if sets_data and re.search(", i(add|sub|mul|truediv)", str(node.args)):  # to the result of an in-place op
            node.target = Tensor.copy_  # that was p.data -= x, which Inductor can't take
    traced.recompile()
    options = {
        "cpp.use_decompose_tanh": getattr(args, "quick_tanh", False),  # SPEED: tanh from exp
        "fallback_random": True,  # the baseline's noise: torch's own generator,
        "reorder_for_locality": False,  # called in the written order
        "reorder_for_peak_memory": False,
        "pattern_matcher": False,  # it would undo `linear`
        "size_asserts": False,  # tracing has checked the shapes
        "force_pointwise_cat": args.device != "cpu",  # fuse cat into its neighbours
        "cpp_wrapper": args.device == "cpu",  # call the kernels from C++
        "cpp.enable_tiling_heuristics": False,  # always vectorise
        "cpp.vec_isa_ok": True,  # build no test programs to probe the CPU
        "cpp.threads": args.num_threads,
        "compile_threads": 1,  # a pool of compilers takes longer to start than it saves
    }
    return torch._inductor.compile(traced, inputs, options)


class CudaGraph:
    """Records fn's kernels once, then replays them: on the recorded addresses, and over the last output."""

    graph: torch.cuda.CUDAGraph
    out: Any

    def __init__(self, fn: Callable, names: Iterable = ()) -> None:
        self.fn = fn
        self.names = names  # of its inputs, as Dynamo found them
        self.addresses = [-1]  # of the recorded inputs; this matches no call
        self.misses = 0  # calls in a row that had to record

    def __call__(self, *tensors: Tensor) -> Any:
        addresses = list(map(Tensor.data_ptr, tensors))
        if addresses == self.addresses:
            self.misses = 0
            self.graph.replay()
            torch.autograd.graph.increment_version(tensors)  # so that whoever keeps a copy of one renews it
            return self.out
        self.misses += 1
        if self.misses > 8:
            inputs = zip(self.names, addresses, self.addresses)
            moved = [source.name for source, now, before in inputs if now != before]
            name = re.sub(r"L\['(\w+)'\]", r"\1", ", ".join(moved[:3]))  # L['self'] is self
            name = re.sub(r"\._\w+\['(\w+)'\]", r".\1", name)  # ._buffers['top'] is .top
            raise UserError(f"{name} is a new tensor at every call of a graph. Make it once, and copy_() into it.")
        self.addresses = addresses

        stream = torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):  # this call's real work, and the warm-up
            out = self.fn(*tensors)
        self.graph = torch.cuda.CUDAGraph()
        torch._C._cuda_clearCublasWorkspaces()  # so that the graph gets its own, which nobody else can free
        # Recording runs no kernel. A simulator's threads may use the GPU meanwhile.
        with torch.cuda.graph(self.graph, stream=stream, capture_error_mode="thread_local"):
            self.out = self.fn(*tensors)
        torch._C._cuda_clearCublasWorkspaces()
        return out


def on_arrays(policy: Callable, args: Args) -> Callable:
    """A function of tensors, as one of NumPy arrays."""
    if args.device != "cpu" or args.cudagraphs:  # on a CPU, a few observations gain nothing from compiling
        policy = speed_up(policy, args)

    @functools.cache
    def slot(position: int, shape: tuple, dtype: torch.dtype) -> Tensor:  # a lasting address for each argument
        return torch.empty(shape, dtype=dtype, device=args.device)

    @torch.no_grad()
    def call(*arrays: np.ndarray) -> np.ndarray:
        slots = []
        for i, x in enumerate(map(torch.from_numpy, arrays)):
            slots.append(slot(i, x.shape, x.dtype).copy_(x, non_blocking="cuda" in args.device))
        return policy(*slots).to("cpu", copy=True).numpy()

    return call


def in_numpy(policy: Callable, args: Args) -> Callable:
    """A function of tensors, as one of NumPy arrays that computes in NumPy for as long as it can."""
    in_torch = on_arrays(policy, args)
    wanted = args.numpy_policy
    mentions_torch = "torch" in policy.__code__.co_names  # then a try might use up noise before it fails

    def call(*arrays: np.ndarray) -> np.ndarray:
        nonlocal wanted
        if wanted and not mentions_torch:  # SPEED: on a few observations NumPy beats torch, and a GPU's launches too
            try:
                return policy(*map(Array, arrays)).array
            except Exception:
                pass  # an edit has asked for more than an Array allows
        if wanted:
            say("The edited policy needs tensors, so it goes on as under --no-numpy-policy.")
            wanted = False
        return in_torch(*arrays)

    return call


@dataclasses.dataclass(slots=True)
class Array:
    """A NumPy array that allows only what means the same on a tensor, so no edit can go wrong on it."""

    array: np.ndarray

    def __add__(self, other: "Array") -> "Array":
        return Array(self.array + other.array)

    def argmax(self, dim: int) -> "Array":
        return Array(self.array.argmax(dim))


class MLP(nn.Sequential):
    """An nn.Sequential that also takes an Array, while its layers are stock ones."""

    def __call__(self, x: Any) -> Any:  # nn.Module's own takes as long as a layer in NumPy
        plain = isinstance(x, Array) and not self._forward_hooks and not self._forward_pre_hooks
        return self.forward(x) if plain else super().__call__(x)

    def forward(self, x: Any) -> Any:
        if not isinstance(x, Array):
            return super().forward(x)
        x = x.array
        for layer in self._modules.values():
            parts = vars(layer)  # layer.weight would take as long as the product
            if parts["_forward_hooks"] or parts["_forward_pre_hooks"] or "forward" in parts:
                raise TypeError
            if type(layer) is nn.Linear:
                weight, bias = parts["_parameters"].values()
                writes = 0 if weight.is_cpu else weight._version + bias._version  # each outdates a copy from a GPU
                weight, bias = as_numpy(layer, weight.data_ptr(), bias.data_ptr(), writes)
                x = x.dot(weight)
                x += bias
            else:
                x = ACTIVATIONS[type(layer)](x)
        return Array(x)


ZERO = np.zeros((), np.float32)  # NumPy would convert a plain 0 at every call
ACTIVATIONS: dict = {nn.Tanh: np.tanh, nn.ReLU: functools.partial(np.maximum, ZERO)}


@functools.lru_cache
def as_numpy(layer: nn.Linear, *key: int) -> tuple:
    """The weight [in, out] and bias [1, out]: live views on a CPU, and copies from a GPU. A new `key` renews them."""
    return layer.weight.numpy(force=True).T, layer.bias.numpy(force=True)[None]


class Optimizer(nn.Module):
    """AdamW on one long vector, written out because torch.optim's step() can't join a graph."""

    def __init__(
        self,
        params: Iterable,
        lr: float,
        betas: tuple = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
    ) -> None:
        super().__init__()
        self.params = list(dict.fromkeys(params))  # once each, though two networks may share a trunk
        self.betas = betas
        self.eps = eps
        self.weight_decay = weight_decay
        self.sizes = [p.numel() for p in self.params]
        like = self.params[0] if self.params else Tensor()  # for its device
        self.m = nn.Buffer(like.new_zeros(sum(self.sizes)))  # running mean of the gradient
        self.v = nn.Buffer(self.m.clone())  # and of its square
        self.lr = nn.Buffer(self.m.new_tensor(lr))  # to schedule it, call lr.fill_()
        self.bias1 = nn.Buffer(0 * self.lr)  # 1 - beta1^t, after t steps
        self.bias2 = nn.Buffer(0 * self.lr)  # 1 - beta2^t

    @property
    def param_groups(self) -> list:
        raise UserError("Optimizer has no param_groups. To change its rate, write optimizer.lr.fill_(x).")

    def zero_grad(self, set_to_none: bool = True) -> None:
        for p in self.params:
            p.grad = None if set_to_none else torch.zeros_like(p)

    @torch.no_grad()
    def step(self, max_norm: float = 0.0) -> None:
        """Follow each parameter's .grad. `max_norm` clips as clip_grad_norm_ does, but faster."""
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
        pieces = zip(step.split(self.sizes), self.params)
        torch._foreach_sub_(params, [piece.view_as(p) for piece, p in pieces if p.requires_grad])


def use_onednn(run: "Run") -> None:
    """SPEED: on AMD, oneDNN uses AVX-512 and torch's usual MKL doesn't. Allowing bf16 is the only way to pick it."""
    matmul = torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
    run.callback(setattr, matmul, "fp32_precision", matmul.fp32_precision)
    matmul.fp32_precision = "bf16"  # without AMX it stays in float32
    x = torch.full((256, 256), 1 + 2**-20)  # fewer bits would round this to 1
    if not x.equal(x @ torch.eye(256)):
        raise UserError("oneDNN would round float32 on this CPU. Add --no-onednn.")


# -------- Below is the env as the agent sees it, and its evaluation. --------


def from_zero(env: Any) -> gym.Env:
    """The env, whose Discrete actions now count from 0."""
    first = int(env.action_space.start)
    plain = gym.spaces.Discrete(env.action_space.n)
    if env.action_space == plain:
        return env
    return gym.wrappers.TransformAction(env, lambda action: first + int(action), plain)


class Scaled(gym.ActionWrapper):
    """The env gets centre + radius * action, within its Box. `action` may also be a batch."""

    def __init__(self, env: Any, centre: Any, radius: Any) -> None:
        super().__init__(env)
        self.box = env.action_space
        self.centre = centre
        self.radius = radius
        self.action_space = gym.spaces.Box(-1, 1, (self.box.low.size,))

    def action(self, action: np.ndarray) -> np.ndarray:
        box = self.box
        action = self.centre + self.radius * action.reshape(action.shape[:-1] + box.shape)
        if box.dtype.kind != "f":
            action = action.round()
        action = np.minimum(np.maximum(action, box.low), box.high)  # clip() is slower
        return np.asarray(action, box.dtype)


class Episodes(gym.Wrapper):
    """Gives flat float32 copies of observations, and float rewards. It reports episodes in the env's own reward."""

    def __init__(self, env: Any) -> None:
        if env.has_wrapper_attr("obs_rms"):
            raise UserError("NormalizeObservation's statistics would be lost. Use PPO's --norm-obs, or the recipe.")
        super().__init__(env)
        self.space = env.observation_space
        if self.space.dtype == np.uint8 and sum(side >= 36 for side in self.space.shape) >= 2:
            raise UserError("These are images. Use dqn_atari_fast.py, with the recipe drq for Box actions.")
        with explain("Observations need a fixed size", "Add a TransformObservation to make_env."):
            size = gym.spaces.flatdim(self.space)
        self.observation_space = gym.spaces.Box(-np.inf, np.inf, [size])
        layer: Any = self  # the lowest wrapper that make_env has put on gym.make's env
        while isinstance(layer.env, gym.Wrapper) and not isinstance(layer.env, gym.wrappers.OrderEnforcing):
            layer = layer.env
        own = layer.env
        self.spaces = {"observation_space": str(own.observation_space), "action_space": str(own.action_space)}
        if "RecordEpisodeStatistics" not in str(env):
            layer.env = gym.wrappers.RecordEpisodeStatistics(own, stats_key="own")
        if stateful(env):
            self.reset(seed=0)  # its state may not exist before

    def reset(self, **options: Any) -> tuple:
        obs, info = unseeded(self.env.reset, **options)
        return self.observe(obs), info

    def step(self, action: Any) -> tuple:
        obs, reward, terminated, truncated, info = unseeded(self.env.step, action)
        reward = float(reward if isinstance(reward, float) else np.asarray(reward).item())  # it may be an array of one
        return self.observe(obs, reward), reward, terminated, truncated, info

    def observe(self, obs: Any, reward: float = 0) -> np.ndarray:
        if type(self.space) is not gym.spaces.Box:
            obs = flat(self.space, obs)
        obs = np.array(obs, np.float32).ravel()
        if not math.isfinite(sum(obs.tolist(), reward)):
            raise UserError("A reward or observation is NaN or infinite. Fix the env, or lower the learning rate.")
        return obs

    def row(self, info: dict) -> dict:
        """The episode so far, and each number in its last info."""
        info.pop("own", None)  # the recorder refuses a dict that it has written to, and some envs reuse theirs
        row = {
            "charts/episodic_return": np.asarray(self.get_wrapper_attr("episode_returns")).item(),
            "charts/episodic_length": self.get_wrapper_attr("episode_lengths"),
        }
        info = {"is_success": info.get("success")} | info  # envs use either name
        for key, x in info.items():
            with contextlib.suppress(Exception):  # it is no number
                row[f"info/{key}"] = float(x)
        return row

    def restart(self, info: dict) -> tuple:
        """Reset after an end. Returns the observation, and the episode's row unless only a life was lost."""
        row = self.row(info)
        obs, _ = self.reset()
        game_goes_on = self.get_wrapper_attr("episode_lengths") >= row["charts/episodic_length"]
        return obs, None if game_goes_on else row


def flat(space: Any, x: Any) -> Any:
    """As gym's flatten, which would round a wrapper's fractions to a Box's own type."""
    if isinstance(space, gym.spaces.Dict | gym.spaces.Tuple):
        parts = enumerate(space) if isinstance(space, gym.spaces.Tuple) else space.items()
        return np.concatenate([flat(part, x[key]) for key, part in parts])
    return np.ravel(x) if isinstance(space, gym.spaces.Box) else gym.spaces.flatten(space, x)


def play(run: "Run") -> Iterator[dict]:
    """The rows of greedy episodes, on an env of their own that has the training env's state."""
    args = dataclasses.replace(run.args, compile=False, cudagraphs=False)
    states = [layer.state_dict() for layer in stateful(run.env)]
    if run.over:
        run.envs.close()  # a simulator may allow only one open env
    cut = True
    with contextlib.ExitStack() as opened:
        for episode in range(args.eval_episodes):
            if cut:  # a wrapper for lives would go on with the game that was cut
                opened.close()
                env = opened.enter_context(Episodes(make_env(args)))
            load_states(env, states)
            row = play_episode(run.agent, args, env, seed=1_000_000 + episode)
            cut = row["cut"]
            yield row


def play_episode(agent: Agent, args: Args, env: Episodes, seed: int) -> dict:
    greedy = on_arrays(agent.greedy, args)
    remember = on_arrays(agent.memory.step, args)
    state = np.zeros((1, 2, args.lstm_size), np.float32)
    obs, _ = env.reset(seed=seed)
    for _ in range(args.eval_max_steps):
        state = remember(agent.obs_norm.scale(obs[None]), state)
        action = greedy(state[:, 0])[0]
        obs, _, terminated, truncated, info = env.step(action)
        if terminated or truncated:
            obs, row = env.restart(info)
            state[:] = 0
            if row:
                return row | {"cut": False}
    return env.row(info) | {"cut": True}


# -------- Below is the run: its folder, its log and the command line. It is the same in every script. --------

FILE = Path(globals().get("__file__", "notebook"))
SOURCE = FILE.read_bytes() if FILE.is_file() else b""  # now, as the file may be edited during a run
PER_LAUNCH = f"{TOOLS['switches']} baseline device num_threads run_dir resume".split()  # a resume doesn't recall these
MAY_CHANGE = "total_timesteps|init_from|track|exp_name|(log|save)_every|eval_.*|wandb_.*|versions"  # on a resume


class Run(contextlib.ExitStack):
    """What the training loop calls. It decides when to log, evaluate and save, and how the run ends."""

    step = 0  # env steps that the weights have seen
    updates = 0  # for the training loop to count
    over = False  # whether the loop has ended

    def __init__(self) -> None:
        super().__init__()
        self.home = Path.cwd()  # now, as an env may change it
        self.kept: dict = {}  # numbers and tensors of yours that a resume should find again
        self.envs = self.enter_context(contextlib.ExitStack())
        self.stop = Stop()

    def open(self, env: Any) -> Any:
        """The env, which will be closed however the run ends."""
        self.envs.callback(env.close)
        return env

    def start(self, args: Args, *envs: Any, **parts: Any) -> None:
        """Begin, or resume. The run saves `parts`, which are anything with a state_dict(), and the envs' own state."""
        self.args = args
        self.env = envs[0]
        self.agent = parts["agent"]
        refuse_mistakes(self.agent)
        for i, layer in enumerate(stateful(*envs)):
            parts[f"envs{i or ''}"] = layer
        self.folder = Folder(self.home, args, self.env.spaces, parts)
        self.agent.run_dir = self.folder.path
        self.folder.claim(self)
        self.log = Log(self.folder.path, self.env, self)
        self.write = self.log.write
        self.log_episode = self.log.add_episode
        self.episodes = self.log.episodes

        if (self.folder.path / "config.json").exists():
            state = self.folder.restore()
            self.step = state["global_step"]
            self.updates, self.kept, seconds, log_size = copy.deepcopy(state["run"])  # which lets go of the file
            self.log.rewind(self.step, seconds, log_size)
        elif args.init_from:
            self.folder.init_from(self.home / args.init_from)

        # A run that keeps dying gets other seeds at each launch, and saves sooner.
        launches = self.folder.config["launches"]
        self.seed = seed_all(args.seed, 1 + self.step, launches - 1)  # for the envs
        self.interval = 30 / launches**3  # seconds between checkpoints, which double at each
        if not self.finished():  # a finished run stays as it is
            self.begin_training()
        say(f"{self.folder.path}: from step {self.step}")

    def finished(self) -> bool:
        return self.step >= self.args.total_timesteps

    def begin_training(self) -> None:
        if self.args.onednn:
            use_onednn(self)
        self.log.evaluated = False
        self.checkpoint()  # before config.json, so that every folder with one can be resumed
        self.folder.write_script(self.step)
        if self.args.track:
            self.log.track(self.folder, self)
        self.folder.write_config()
        self.stop.listen(self)

    def record(self, step: int, stats: dict) -> None:
        """Do whatever is due, now that the weights have seen `step` env steps. Only here is the state whole."""
        args = self.args
        taken = step - self.step
        self.step = step
        last = self.finished()
        if last or (args.log_every and step % args.log_every < taken):
            refuse_bad_gradients(self.agent, args, stats, step)
            self.log.progress(step, stats, args.total_timesteps)
        if args.eval_every and step % args.eval_every < taken and not last:
            self.evaluate()
        if args.save_every and step % args.save_every < taken:
            self.save(f"snapshots/{step}.pt")
        if last or time.time() > self.next_checkpoint or self.stop.signal:
            self.checkpoint()
            self.stop.obey()

    def evaluate(self) -> None:
        if self.args.eval_episodes:
            with evaluating(self.agent, self.args.device):
                rows = list(play(self))
            self.log.evaluation(self.step, rows, self.args.eval_episodes)

    def save(self, name: str) -> None:
        seconds = time.time() - self.log.began
        counters = (self.updates, self.kept, seconds, self.log.file.tell())
        self.folder.save(name, self.step, counters)

    def checkpoint(self) -> None:
        began = time.time()
        self.stop.saving = True
        self.save("weights.pt")
        self.save("checkpoint.pt")
        self.stop.saving = False
        usual = np.clip(50 * (time.time() - began), 60, 600)  # a minute, or more for a large replay
        self.interval = min(2 * self.interval, usual)
        self.next_checkpoint = time.time() + self.interval

    def __exit__(self, kind: Any, error: Any, trace: Any) -> None:
        self.over = True
        try:
            if not error:  # an error saves nothing, as it may have come in the middle of a step
                if not self.finished():  # the loop ended in a `break`
                    self.checkpoint()
                if not self.log.evaluated:
                    self.evaluate()
                self.agent.recent_return = self.log.recent_return()
        finally:
            try:
                super().__exit__(kind, error, trace)  # closes the log, the folder and the envs
            finally:
                self.stop.obey()  # whatever else the signal has broken


class Log:
    """metrics.jsonl, the recent episodes, the progress line, and wandb under --track."""

    wandb: Any = None
    evaluated = False  # whether it ends in an evaluation of the saved weights

    def __init__(self, folder: Path, env: Any, run: Run) -> None:
        self.path = folder / "metrics.jsonl"
        self.file = run.enter_context(self.path.open("a+", buffering=1))
        self.env = env
        self.episodes: list[dict] = []  # the rows of the last 100
        self.began = self.last_time = time.time()
        self.last_step = 0  # of the last progress line

    def rewind(self, step: int, seconds: float, size: int) -> None:
        """Go back to a checkpoint. Later rows will be redone, so set them aside, unless they are its evaluation."""
        self.began -= seconds
        self.last_step = step
        self.file.seek(size)
        late = self.file.read()
        evaluation = rf'"global_step": {step},.*"eval/return_mean".*\n\Z'
        if late and not re.search(evaluation, late):
            self.path.with_stem(f"metrics-dropped-{time.time_ns()}").write_text(late)
            self.file.truncate(self.file.seek(size))
        text = self.path.read_text()
        self.evaluated = bool(re.search(evaluation, text))
        self.episodes += map(json.loads, re.findall(r'(?m)^.*"charts/episodic_return".*', text)[-100:])

    def track(self, folder: "Folder", run: Run) -> None:
        """Join the caller's wandb run, or start one in a group with this setting's other seeds."""
        import wandb

        config = folder.config
        self.wandb = wandb.run
        if not self.wandb:
            setting = repr(config | {"seed": 0, "run_dir": "", "resume": False})
            group = f"{config['env_id']}__{config['exp_name']}__{zlib.crc32(setting.encode() + SOURCE):x}"
            place: dict = {
                "project": config["wandb_project_name"] or os.getenv("WANDB_PROJECT", "briskrl"),
                "group": os.getenv("WANDB_RUN_GROUP", group),
                "name": os.getenv("WANDB_NAME", folder.name),
            }
            place.update(zip(place, config.get("wandb_run", ())))  # a resumed run stays where it is
            place.update(entity=config["wandb_entity"], id=config.get("wandb_id"))
            with explain("wandb can't start", "Run wandb login, or set WANDB_MODE=offline."):
                self.wandb = wandb.init(**place, resume="allow", dir=folder.path)
            run.callback(lambda: self.wandb.finish(exit_code=1 if sys.exception() else 0))
        config["wandb_id"] = self.wandb.id
        config["wandb_run"] = [self.wandb.project, self.wandb.group, self.wandb.name]
        self.wandb.config.update(config, allow_val_change=True)
        self.wandb.define_metric("*", step_metric="global_step")  # wandb's own step can't go back after a resume
        self.wandb.save(folder.path / "script.py", folder.path, glob=False)

    def write(self, step: int, row: dict) -> None:
        """Add one row. A tensor becomes a number or a list, and wandb's own types, such as images, reach wandb."""
        row = {"global_step": step, "charts/wall_time": time.time() - self.began} | row
        for name, value in row.items():
            if hasattr(value, "tolist"):
                row[name] = value.squeeze().tolist()
        with explain("Can't write the log", "Free some disk space, and --resume."):
            print(json.dumps(row, default=str), file=self.file)
        if self.wandb:
            self.wandb.log(row)

    def add_episode(self, step: int, row: dict | None) -> None:
        if row:
            self.episodes.append(row)
            del self.episodes[:-100]
            self.write(step, row | success_rate(self.episodes, "charts"))

    def recent_return(self) -> float:
        """The mean of the last 20 episodes. An env may never end one, so until then it is the return so far."""
        rows = self.episodes[-20:] or [self.env.row({})]
        return np.mean([row["charts/episodic_return"] for row in rows])

    def progress(self, step: int, stats: dict, total: int) -> None:
        speed = (step - self.last_step) / (time.time() - self.last_time)
        self.last_step = step
        self.last_time = time.time()
        row = stats | {"charts/SPS": speed}
        recent = f"return {self.recent_return():.5g}"
        if not self.episodes:
            row["charts/return_so_far"] = self.recent_return()
            recent += " so far"
        self.write(step, row)
        say(f"step {step}  {speed:.0f} steps/s  {recent}  {max(total - step, 0) / speed:.0f} s left")

    def evaluation(self, step: int, rows: list[dict], listed: int) -> None:
        """A row for each of the first `listed` episodes, and one of the means of all."""
        returns = [row["charts/episodic_return"] for row in rows]
        for value in returns[:listed]:
            self.write(step, {"eval/episodic_return": value})
        cut = sum(row["cut"] for row in rows)
        summary = {"eval/return_mean": np.mean(returns), "eval/return_std": np.std(returns), "eval/cut": cut}
        for key in set().union(*rows):
            if key.startswith("info/"):
                summary[f"eval/{key}"] = np.mean([row[key] for row in rows if key in row])
        self.write(step, summary | success_rate(rows, "eval"))
        note = f", with {cut} of {len(rows)} episodes cut at --eval-max-steps" if cut else ""
        say(f"step {step}: greedy return {np.mean(returns):.5g}{note}")


class Folder:
    """Where a run is kept: its config.json, its script.py and its state."""

    def __init__(self, home: Path, args: Args, spaces: dict, parts: dict) -> None:
        self.args = args
        self.given = parts
        self.agent = parts["agent"]
        label = args.exp_name or FILE.stem
        self.name = re.sub(r"[^\w.-]", "_", f"{args.env_id}__{label}__{args.seed}__{time.time()}")
        self.path = home / (args.run_dir or f"runs/{self.name}")
        config = dataclasses.asdict(args) | spaces | {"exp_name": label, "format": 3}
        config["versions"] = {library.__name__: library.__version__ for library in (torch, gym, np)}
        self.config = as_json(config)
        self.config["launches"] = 1

    def claim(self, run: Run) -> None:
        """Lock the folder, unless another program's files are there."""
        files = {path.name for path in self.path.glob("*")}
        if files & {"weights.pt", "checkpoint.pt", "metrics.jsonl"} and not files & {"config.json", ".briskrl"}:
            raise UserError(f"{self.path} holds other weights or logs. Choose another --run-dir.")
        with explain(f"Can't use {self.path}", "Is another run using it, or is the disk full?"):
            run.enter_context(filelock.FileLock(self.path / ".lock", timeout=0))  # which makes the folder
            if "config.json" not in files:
                (self.path / ".briskrl").touch()  # ours, even if the run dies before it has a config

    def write_script(self, step: int) -> None:
        script = self.path / "script.py"
        if script.exists() and script.read_bytes() != SOURCE:
            script.replace(self.path / f"script-until-{step}.py")
        with whole(script) as file:
            file.write(SOURCE)

    def write_config(self) -> None:
        config = self.config
        config["modules"] = checksums() | config.get("modules", {})  # an edit stays on record
        config["patched"] = patched()
        config["gpu"] = torch.cuda.get_device_name() if "cuda" in self.args.device else None
        with whole(self.path / "config.json") as file:
            file.write(json.dumps(config, indent=1).encode())

    def parts(self) -> dict:
        """The agent's own state_dict() leaves out what is no nn.Module, such as torch.optim's optimizers."""
        attributes = vars(self.agent).items()
        return self.given | {name: x for name, x in attributes if hasattr(x, "state_dict")}

    def save(self, name: str, step: int, counters: tuple) -> None:
        if not all(x.isfinite().all() for x in self.agent.parameters()):
            raise UserError(f"The weights are NaN by step {step}. Lower the learning rate.")
        state: dict = {"global_step": step, "run": counters}
        state["layer_types"] = " ".join(type(layer).__name__ for layer in self.agent.modules())  # loading checks them
        for key, part in self.parts().items():
            if key != "replay" or name == "checkpoint.pt":
                state[key] = part.state_dict()
        with whole(self.path / name) as file:
            torch.save(state, file)
            file.flush()
            if kinds := torch.serialization.get_unsafe_globals_in_checkpoint(file.name):
                raise UserError(f"{name} wouldn't load, as it holds {kinds}. Keep only tensors and Python's types.")

    def restore(self) -> dict:
        """Load every part from the checkpoint, which is returned."""
        if not self.args.resume:
            raise UserError(f"{self.path} already holds a run. Add --resume, or choose another --run-dir.")
        saved = read_config(self.path)
        path = self.path / "checkpoint.pt"
        if saved.get("format") != 3 or not path.exists():
            mend = "Use its script.py" if path.exists() else "It has no checkpoint, so only --init-from applies"
            raise UserError(f"This script can't resume {self.path}. {mend}. `briskrl convert` updates an old run.")
        self.refuse_changes(saved)
        self.config = saved | self.config
        self.config["launches"] += saved.get("launches", 1)
        self.config["init_from"] = saved.get("init_from")  # only a new run takes it

        def place(storage: Any, device: str) -> Any:  # what was on a GPU goes to our device
            device = device if device == "cpu" else self.args.device
            return torch.serialization.default_restore_location(storage, device)

        with explain(f"Can't restore {path}", "Use the folder's script.py, or --init-from."):
            assert not zipfile.ZipFile(path).testzip(), "it is damaged"  # which torch.load wouldn't notice
            state = torch.load(path, place, mmap=True)
            for name, part in self.parts().items():
                if state.get(name) or not name.startswith("envs"):  # an env may have gained its state since
                    part.load_state_dict(state[name])
        return state

    def refuse_changes(self, saved: dict) -> None:
        for name, now in self.config.items():
            default = getattr(Args, name, now)  # for a flag that is newer than the run
            before = saved.get(name, as_json(default))
            if before != now and name not in PER_LAUNCH and not re.fullmatch(f"launches|{MAY_CHANGE}", name):
                raise UserError(f"This run has {name} = {before}. Keep that, or start anew with --init-from.")
        for name, now in checksums().items():
            if saved.get("modules", {}).get(name, now) != now:
                say(f"{sys.modules[name].__file__} has changed since this run began, and the run now mixes both.")

    def init_from(self, other: Path) -> None:
        """Take another run's weights and normalisers, and none of its optimizers."""
        saved = read_config(other)
        for name in ("observation_space", "norm_obs", "rescale_actions", "actor_obs", "critic_obs"):
            in_both = name in saved and name in self.config
            if in_both and without_bounds(saved[name]) != without_bounds(self.config[name]):
                raise UserError(f"The weights in {other} need {name} = {saved[name]}. Keep that.")
        with explain(f"Can't start from {other}", "Give a run of the same networks, or `briskrl convert` it."):
            state = torch.load(other / "weights.pt", "cpu")
            fresh = {name: x for name, x in self.agent.state_dict().items() if "optimizer." in name}
            self.agent.load_state_dict(state["agent"] | fresh)
            for name in self.parts().keys() & {"obs_norm", "return_norm"}:
                self.parts()[name].load_state_dict(state[name])


class Stop:
    """Turns a signal into a request, so that the step can finish and be saved."""

    signal = 0  # the number of the first that came
    saving = False

    def listen(self, run: Run) -> None:
        self.process = os.getpid()
        for number in signal.valid_signals() & {1, 2, 15}:  # SIGHUP, SIGINT and SIGTERM
            with contextlib.suppress(ValueError):  # only the main thread may handle one
                if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
                    previous = signal.signal(number, self.handle)
                    run.callback(signal.signal, number, previous)

    def handle(self, number: int, _frame: object) -> None:
        ctrl_c = number == signal.SIGINT
        if os.getpid() != self.process:  # a helper that an env has forked, which the step may need after a Ctrl-C
            if not ctrl_c:
                os._exit(128 + number)
        elif not self.signal:
            self.signal = number
            self.give_up_at = time.time() + 2
        elif ctrl_c and time.time() > self.give_up_at and not self.saving:  # the step is stuck
            raise KeyboardInterrupt

    def obey(self) -> None:
        if self.signal:
            sys.exit(128 + self.signal)


def say(text: str) -> None:
    """Print a line. Once nobody reads them, as after `| head`, the run saves and ends."""
    try:
        print(text, flush=True)
    except BrokenPipeError:
        sys.stdout = None  # or Python would try again as it exits
        signal.raise_signal(signal.SIGTERM)


def refuse_mistakes(agent: Agent) -> None:
    if torch.get_default_dtype() != torch.float32:
        raise UserError("A module has changed torch's default dtype. Give its tensors a dtype= instead.")
    owned = {*agent.modules(), *agent.parameters()}
    attributes = [vars(module) for module in agent.modules()]
    for x in torch.utils._pytree.tree_leaves(attributes):
        if isinstance(x, nn.Module | nn.Parameter) and x not in owned:
            raise UserError("Layers in a plain list or dict are neither trained nor saved. Use nn.ModuleList.")


def refuse_bad_gradients(agent: Agent, args: Args, stats: dict, step: int) -> None:
    for name, value in stats.items():
        if "loss" in name and not torch.as_tensor(value).isfinite().all():
            raise UserError(f"The loss is NaN or infinite by step {step}. Lower the learning rate.")
    hooked = any(p._backward_hooks or p._post_accumulate_grad_hooks for p in agent.parameters())
    if hooked and (args.compile or args.cudagraphs):
        raise UserError("A graph skips a gradient hook. Edit .grad between backward() and step().")


@contextlib.contextmanager
def evaluating(agent: Agent, device: str) -> Iterator:
    """The agent in eval mode, on fixed seeds. Afterwards its modes and all generators are as they were."""
    kind = "cuda" if torch.cuda.is_initialized() else torch.device(device).type  # an env may use a GPU
    gpus = [] if kind == "cpu" else range(torch.get_device_module(kind).device_count())
    modes = {module: module.training for module in agent.modules()}
    python_state = random.getstate()
    numpy_state = np.random.get_state()
    with torch.random.fork_rng(gpus, device_type=kind):
        seed_all(0)
        agent.eval()
        yield
    random.setstate(python_state)
    np.random.set_state(numpy_state)
    for module, training in modes.items():
        module.train(training)


def stateful(*envs: Any) -> list:
    """Each layer of these envs that has a state to keep, such as a curriculum's level. The outermost come first."""
    under: list = []
    for env in envs:
        inner = getattr(env, "env", getattr(env, "unwrapped", env))
        under += getattr(env, "envs", []) if inner is env else [inner]
    layers = [env for env in envs if hasattr(env, "load_state_dict")]
    scales = [RewardScale(env.return_rms) for env in envs if hasattr(env, "return_rms")]
    return layers + (stateful(*under) if under else []) + scales


def load_states(env: Any, states: list[dict]) -> None:
    for layer, state in zip(stateful(env), states):
        layer.load_state_dict(copy.deepcopy(state))


class RewardScale:
    """The statistics of Gymnasium's NormalizeReward, which has no state_dict()."""

    def __init__(self, statistics: Any) -> None:
        self.values = vars(statistics)
        self.load_state_dict = self.values.update

    def state_dict(self) -> dict:
        return {name: float(x) for name, x in self.values.items()}


def success_rate(rows: list[dict], prefix: str) -> dict:
    """Nothing, unless some episode has said if it succeeded. One that doesn't say has failed."""
    said = [row["info/is_success"] for row in rows if "info/is_success" in row]
    return {f"{prefix}/success_rate": sum(said) / len(rows)} if said else {}


def without_bounds(space: object) -> str:
    """Box(-1.0, 1.0, (3,), float32) as (3,), float32). Weights fit whatever an observation's bounds are."""
    return re.sub(r"Box\([^(]*", "", str(space))


def checksums() -> dict:
    """Of each imported module that isn't installed, so that opening the run can notice an edit."""
    found = {}
    for name, module in sys.modules.copy().items():
        file = Path(str(getattr(module, "__file__", "")))
        if not re.search(r"-packages|/python3\.|^__", f"{name} {file}") and file.is_file():
            found[name] = zlib.crc32(file.read_bytes())
    return found


def definitions() -> dict:
    """All that this file defines, with its classes' methods."""
    found = globals().copy()
    for name, owner in globals().items():
        if isinstance(owner, type) and owner.__module__ == __name__:
            found |= {f"{name}.{key}": x for key, x in vars(owner).items()}
    return found


def patched() -> list[str]:
    """What a notebook or a program has replaced. script.py lacks such an edit, so loading must know of it."""
    now = definitions()
    return [name for name, original in AS_WRITTEN.items() if now.get(name) is not original]


def as_json(value: object) -> Any:
    """As it would come back from config.json."""
    return json.loads(json.dumps(value, default=str))


def read_config(folder: Path) -> dict:
    with explain(f"Can't read {folder}/config.json", "Give a run's folder."):
        return json.loads((folder / "config.json").read_bytes())


@contextlib.contextmanager
def whole(path: Path) -> Iterator:
    """A file to write, which appears whole or not at all."""
    partial = path.with_suffix(".partial")
    with explain(f"Can't write {path}", "Free some disk space, and --resume."):
        path.parent.mkdir(exist_ok=True)
        try:
            with partial.open("wb") as file:
                yield file
                file.flush()
                os.fsync(file)
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)


def set_up(args: Args) -> None:
    """Check that this machine can do the run, and tune the process for it."""
    with explain(f"Can't run this on {args.device}", "Give a device that works. --cudagraphs needs --device cuda."):
        device = torch.zeros(1, device=args.device).device
        if device.type == "cuda" or args.cudagraphs:
            torch.cuda.set_device(device)  # streams and graphs belong to the current device
    if args.compile and not shutil.which(os.getenv("CXX", "g++")):
        raise UserError("--compile needs a C++ compiler. Install g++ and Python's headers, or set CXX.")
    if args.compile or args.cudagraphs:
        gc.set_threshold(200_000)  # tracing makes millions of objects, and few are garbage
        torch.compiler.reset()  # earlier runs in this process would count as recompiles
        # torch 2.13 and 2.14 trace an empty .grad as Dynamo's only None, which then turns into a gradient. Copy it.
        tensor: Any = torch._dynamo.variables.TensorVariable
        read_grad: Any = getattr(tensor, "method_attr_grad", None)
        if "TensorVariable" in str(read_grad):  # it is still torch's own
            tensor.method_attr_grad = lambda *inputs: copy.copy(read_grad(*inputs))
    torch.set_num_threads(args.num_threads)
    torch.backends.cudnn.allow_tf32 = False  # float32 convolutions, like the matmuls
    np.empty(30_000_000, np.uint8)  # SPEED: once glibc has freed a block this big, it keeps smaller ones for reuse
    sys.path.append(os.getcwd())  # --env-id may name a module in the current folder
    seed_all(args.seed)


def seed_all(*entropy: int) -> int:
    """Seed the global generators with a hash of these numbers. Returns another such hash."""
    seed, other = np.random.SeedSequence(entropy).generate_state(2).tolist()
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)
    return other // 4  # some simulators take only 31 bits, and add an env's index


def unseeded(method: Callable, *inputs: object, **options: object) -> Any:
    """Call an env's method. If that seeds torch, our noise would repeat, so seed it anew."""
    seed = torch.default_generator.initial_seed()
    out = method(*inputs, **options)
    if torch.default_generator.initial_seed() != seed:
        seed_all(seed)
    return out


class UserError(SystemExit, Exception):
    """A cause and its mend. `except Exception` catches it, and uncaught it is just that one line."""


@contextlib.contextmanager
def explain(problem: str, mend: str) -> Iterator:
    """Turn any error in the block into a UserError."""
    try:
        yield
    except UserError:
        raise
    except Exception as error:
        frame = traceback.extract_tb(error.__traceback__)[-1]
        where = "" if "-packages" in frame.filename else f": {type(error).__name__} at {frame.filename}:{frame.lineno}"
        raise UserError(f"{problem} ({' '.join(str(error).split())[:300]}{where}). {mend}") from error


def settle(args: Args, **defaults: bool) -> None:
    """Fill in the speed switches that weren't named, and check the flags that every script has."""
    cpu = torch.cpu.get_capabilities()
    on_cpu = args.device == "cpu"
    wide = max(args.hidden_sizes, default=0) >= 256  # small layers lose under oneDNN
    amd = on_cpu and "AMD" in str(cpu) and bool(cpu.get("avx512_bf16"))
    defaults["onednn"] = amd and defaults.get("onednn", wide)
    defaults["cudagraphs"] = args.compile and "cuda" in args.device
    defaults.update(fuse_thin=True, transposed=on_cpu)
    for name, on in defaults.items():
        if getattr(args, name) is None:
            setattr(args, name, on and not args.baseline)
    require(args, 0, 1e15, "seed log_every save_every eval_every eval_episodes")
    require(args, 1, 1e15, "total_timesteps eval_max_steps")
    require(args, 1, 16_384, "hidden_sizes num_threads")
    if args.resume and not args.run_dir:
        raise UserError("--resume needs the run's folder. Add --run-dir.")
    if repr(as_json(args.env_kwargs)) != repr(args.env_kwargs):
        raise UserError("env_kwargs is saved as JSON, so give only Python's numbers, text, lists and dicts.")


def require(args: Args, low: float, high: float, names: str) -> None:
    """Refuse a number outside [low, high] in any of these flags."""
    for name in names.split():
        for value in np.ravel(getattr(args, name)):
            if value is not None and not low <= value <= high:
                raise UserError(f"--{name.replace('_', '-')} is {value}. Choose a value from {low} to {high:.10g}.")


def parse_args(argv: list[str]) -> Args:
    """tyro's parser, taught 1e6, JSON, and what wandb's sweeps write. A resumed run's flags are the defaults."""
    readers: dict = {dict: json.loads}
    readers[int] = lambda word: int(f"{float(word):.17g}")  # 1e6 is whole, and 1.5 isn't
    registry = tyro.constructors.ConstructorRegistry()

    @registry.primitive_rule
    def rule(info: Any) -> Any:
        if read := readers.get(info.type):
            return tyro.constructors.PrimitiveConstructorSpec(
                nargs=1,
                metavar=info.type.__name__.upper(),
                instance_from_str=lambda words: read(*words),
                is_instance=lambda _: True,
                str_from_instance=lambda value: [str(value)],
            )

    words = [new for word in argv for new in respell(word)]
    options: dict = {"args": words, "description": __doc__, "registry": registry, "config": [tyro.conf.DisallowNone]}
    args = tyro.cli(Args, **options)
    if args.resume and Path(f"{args.run_dir}/config.json").exists():
        return tyro.cli(Args, default=recalled(args), **options)
    return args


def recalled(args: Args) -> Args:
    """Each flag's default, which is the saved run's value unless the command line has changed it."""
    saved = read_config(Path(f"{args.run_dir}"))
    defaults = copy.copy(args)
    for field in dataclasses.fields(args):
        value = field.default_factory() if callable(field.default_factory) else field.default
        name = field.name
        untouched = getattr(args, name) == value and name not in PER_LAUNCH
        if untouched and name in saved and saved[name] != as_json(value):
            value = as_declared(saved[name], field.type)
        setattr(defaults, name, value)
    return defaults


def as_declared(value: Any, kind: Any) -> Any:
    """A value from config.json, as the type that its flag declares."""
    if value is None:
        return None
    if isinstance(kind, types.UnionType):  # such as Path | None
        kind = kind.__args__[0]
    if isinstance(kind, enum.EnumType):
        return kind[value.split(".")[-1]]
    if hasattr(kind, "__dataclass_fields__"):
        fields = dataclasses.fields(kind)
        return kind(**{field.name: as_declared(value[field.name], field.type) for field in fields})
    return kind(value) if isinstance(value, list) or kind is Path else value


def respell(word: str) -> list[str]:
    """--flag=False as --no-flag, --flag=[64, 64] as --flag 64 64, and --flag=MyEnum.b as --flag=b."""
    name, _, value = word[2:].partition("=")
    kind = str(Args.__annotations__.get(name.replace("-", "_")))
    if "bool" in kind and value.lower() in ("true", "false"):
        return [f"--{name}" if value.lower() == "true" else f"--no-{name}"]
    if re.match("tuple|list", kind) and value.startswith("["):
        return [f"--{name}", *re.findall(r"[^][', ]+", value)]
    return [re.sub(r"=\w+\.", "=", word) if "<enum" in kind else word]


AS_WRITTEN = definitions()

if __name__ == "__main__":
    train(parse_args(sys.argv[1:]))
