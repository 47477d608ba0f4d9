# /// script
# requires-python = ">=3.11"
# dependencies = ["torch>=2.11", "gymnasium>=1.1", "numpy>=2", "tyro>=1", "wandb>=0.32"]
# ///
"""PPO (Schulman et al., 2017, arxiv.org/abs/1707.06347) with memory: ppo_fast.py with an LSTM under both heads.

    python ppo_lstm_fast.py --baseline   # eager PyTorch
    python ppo_lstm_fast.py --compile    # the same training, faster

The state runs through a whole episode. Gradients run back through S sequences of L steps, each of which
starts from the state that the rollout stored. H is the LSTM's width.

Read Agent.update and gae, then train. Each speed-up is marked SPEED, beside the code that it replaces.
In shapes, B is the batch, O and A are the sizes of an observation and an action, and a rollout
is T steps of N envs.
"""

import contextlib
import copy
import dataclasses
import functools
import gc
import json
import math
import os
import random
import re
import shlex
import shutil
import signal
import sys
import time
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
    batched_values: bool | None = None  # all values in one pass after the rollout; on by default
    numpy_policy: bool | None = None  # act in NumPy; on for a few envs and small layers
    onednn: bool | None = None  # matmuls in oneDNN; on for wide layers on AMD CPUs with AVX-512
    compile: bool = False  # each gradient step as one torch.compile graph
    fuse_thin: bool | None = None  # with --compile, fuse thin layers into other kernels; on by default
    transposed: bool | None = None  # with --compile, matmuls on transposed weights; on by default on a CPU
    quick_tanh: bool | None = None  # with --compile on a CPU, compute tanh from exp; on by default
    cudagraphs: bool = False  # capture and replay the update and the policy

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
    with explain(f"Can't make {args.env_id}", "Check --env-id and --env-kwargs. A vector env needs ppo_vector.py."):
        env = gym.make(args.env_id, **copy.deepcopy(args.env_kwargs))
    space = env.action_space
    if isinstance(space, gym.spaces.Discrete):
        return from_zero(env)
    if not isinstance(space, gym.spaces.Box):
        raise UserError(f"The actions must be Discrete or a Box, not {space}. See the MultiDiscrete recipe.")
    return scaled(env, *action_units(args, space))


def action_units(args: Args, box: gym.spaces.Box) -> tuple:
    """The centre and radius that map a unit Gaussian onto a Box."""
    if not args.rescale_actions:
        return 0, 1
    low, high = np.array([box.low, box.high], float).clip(-1e30, 1e30)
    centre = (high + low) / 2
    radius = (high - low) / 2
    near_unit = (abs(centre) <= 0.5) & (radius >= 0.25) & (radius <= 3)
    unscaled = near_unit | (radius > 1e18)  # such bounds only clip, as in CleanRL
    return np.where(unscaled, np.clip(0, low, high), centre), np.where(unscaled, 1, radius)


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
        return np.minimum(np.maximum(centred / self.std(), self.low), self.high).astype(np.float32)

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
        for gates, keep in zip(self.input(obs).unbind(1), goes_on[..., None].unbind(1)):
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
        obs, goes_on, state, action, old_log_prob, old_value, advantage, returns = [field[index] for field in data]
        log_prob, value, entropy = self.score(self.memory.unroll(obs, goes_on, state[:, 0]), action)
        if args.norm_adv:
            advantage = (advantage - advantage.mean()) / (advantage.std() + 1e-8)

        # The policy gains nothing from moving an action's probability past the clip range.
        log_ratio = log_prob - old_log_prob  # [S, L]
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
        self.optimizer.zero_grad()  # a gradient that outlives a graph has to be copied out of it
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

    def __init__(self, args: Args, agent: Agent, envs: list, seed: int) -> None:
        self.args = args
        self.agent = agent
        self.envs = envs
        self.policy = in_numpy(agent.greedy, args)
        self.remember = on_arrays(agent.memory.step, args)
        self.to_device = lambda x: torch.as_tensor(x).to(args.device, non_blocking="cuda" in args.device)
        self.latest = np.array([env.reset(seed=seed + i)[0] for i, env in enumerate(envs)])  # raw obs, [N, O]
        self.running = [0.0] * len(envs)  # each env's discounted return, whose spread scales the rewards

        shape = (args.num_steps, args.num_envs)
        self.obs = np.empty((args.num_steps, *self.latest.shape), self.latest.dtype)  # normalised
        self.final_obs = np.empty_like(self.obs)  # written only where a time limit cuts an episode
        self.state = np.zeros((args.num_envs, 2, args.lstm_size), np.float32)
        self.before, self.after = np.empty((2, args.num_steps, *self.state.shape), np.float32)  # each step's states
        self.action = np.empty(shape + envs[0].action_space.shape, np.float32)
        self.log_prob, self.value = torch.empty(2, *shape, device=args.device)

    @torch.no_grad()
    def play(self, step: int, run: "Run") -> None:
        """Fill the rollout, from env step `step` on."""
        noises = self.agent.noise(self.args.num_steps, self.args.num_envs).numpy(force=True)  # [T, N, A]
        scale = self.agent.obs_norm.scale
        outcomes: list = []
        for t, noise in enumerate(noises):
            self.obs[t] = obs = scale(self.latest, learn=True)
            self.before[t] = self.state
            self.after[t] = self.state[:] = self.remember(obs, self.before[t])
            h = self.after[t, :, 0]
            self.action[t] = action = self.policy(h, noise)
            if not self.args.batched_values:
                self.log_prob[t], self.value[t], _ = self.agent.score(self.to_device(h), self.to_device(action))

            for i, env in enumerate(self.envs):
                step += 1
                next_obs, reward, terminated, truncated, info = env.step(action[i])
                self.running[i] = reward + self.args.gamma * self.running[i]
                outcomes += reward, self.running[i], terminated, truncated
                if truncated:
                    self.final_obs[t, i] = scale(next_obs[None])
                if terminated or truncated:
                    next_obs, episode = env.restart(info)
                    run.log_episode(step, episode)
                    self.running[i] = 0.0
                    self.state[i] = 0
                self.latest[i] = next_obs
        table = np.array(outcomes, float).reshape(len(noises), -1, 4)
        self.reward, self.running_return, self.terminated, self.truncated = np.moveaxis(table, -1, 0)

    @torch.no_grad()
    def rows(self) -> list[Tensor]:
        """The rollout as Agent.update takes it: eight fields of S sequences."""
        agent = self.agent
        obs = self.to_device(self.obs)
        action = self.to_device(self.action)
        if self.args.batched_values:  # SPEED: one big pass, where `play` would make one at each step
            self.log_prob, self.value, _ = agent.score(self.to_device(self.after[:, :, 0]), action)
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
        advantage = self.to_device(gae(self, reward, value, next_value, self.args))
        goes_on = self.to_device((1 - self.terminated) * (1 - self.truncated)).float()
        state = self.to_device(self.before)
        fields = [obs, goes_on, state, action, self.log_prob, self.value, advantage, advantage + self.value]
        return [field.transpose(0, 1).reshape(-1, self.args.seq_len, *field.shape[2:]) for field in fields]


def gae(rollout: Rollout, reward: np.ndarray, value: np.ndarray, next_value: np.ndarray, args: Args) -> np.ndarray:
    """Advantages [T, N]. A time limit ends the trace, but bootstraps."""
    alive = 1 - rollout.terminated
    advantage = reward + args.gamma * alive * next_value - value
    decay = args.gamma * args.gae_lambda * alive * (1 - rollout.truncated)
    for t in reversed(range(len(reward) - 1)):
        advantage[t] += decay[t] * advantage[t + 1]
    return advantage.astype(np.float32)


def learn(update: Callable, data: list[Tensor], args: Args) -> dict[str, Tensor]:
    """Some epochs of shuffled minibatches. Returns the statistics of the last."""
    advantage, returns = data[-2:]
    clipfracs = []
    for _ in range(args.update_epochs):
        order = torch.randperm(len(returns), device=args.device)
        for index in order.view(args.num_minibatches, -1):
            stats = update(data, index)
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
    args = with_defaults(args)
    envs = [Episodes(make_env(args)) for _ in range(args.num_envs)]
    seed_all(args.seed)  # again, as some envs seed too
    agent = Agent(args, envs[0].observation_space, envs[0].action_space).to(args.device)
    update = speed_up(agent.update, args)
    size = args.num_steps * args.num_envs
    data: list[Tensor] = []  # written in place: a CUDA graph reads a list's tensors where they are

    with Run() as run:
        run.start(args, envs[0], agent=agent)  # under --resume, this restores the agent
        for env in envs:
            run.enter_context(env)
        rollout = Rollout(args, agent, envs, run.seed)
        if args.anneal_lr and 0 < run.step < args.total_timesteps:  # a longer run raises it
            say(f"The learning rate goes from {agent.optimizer.lr:.3g} to {annealed_rate(run.step, args):.3g}.")
        for step in range(run.step, args.total_timesteps, size):
            rollout.play(step, run)
            fresh = rollout.rows()
            data = data or fresh
            torch._foreach_copy_(data, fresh)
            if args.anneal_lr:
                agent.optimizer.lr.fill_(annealed_rate(step, args))
            stats = learn(update, data, args)
            run.record(step + size, stats | {"charts/learning_rate": agent.optimizer.lr})
    return agent


TOOLS = {  # what check, load and the other tools can't work out
    "algorithm": "ppo_lstm",
    "switches": "batched_values numpy_policy onednn compile fuse_thin transposed quick_tanh cudagraphs",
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


class Optimizer(nn.Module):
    """AdamW, written out because torch.optim's step() doesn't trace into one graph.

    It sees its parameters as one long vector. Its state is buffers, so the agent saves it.
    """

    def __init__(
        self, params: Iterable, lr: float, betas: tuple = (0.9, 0.999), eps: float = 1e-8, weight_decay: float = 0
    ) -> None:
        super().__init__()
        params = dict.fromkeys(params)  # once each, though two networks may share a trunk
        self.params = [p for p in params if p.requires_grad]
        self.frozen = [p for p in params if not p.requires_grad]
        if not self.params:
            raise UserError("An Optimizer has nothing to train. Keep layers in an nn.ModuleList, not a plain list.")
        self.betas = betas
        self.eps = eps
        self.weight_decay = weight_decay
        self.sizes = [p.numel() for p in self.params]
        self.m = nn.Buffer(self.params[0].new_zeros(sum(self.sizes)))  # running mean of the gradient
        self.v = nn.Buffer(self.m.clone())  # and of its square
        self.lr = nn.Buffer(self.m.new_tensor(lr))  # to schedule it, call lr.fill_()
        self.bias1 = nn.Buffer(0 * self.lr)  # 1 - beta1^t, after t steps
        self.bias2 = nn.Buffer(0 * self.lr)  # 1 - beta2^t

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
        pieces = zip(step.split(self.sizes), self.params)
        torch._foreach_sub_(params, [piece.view_as(p) for piece, p in pieces if p.requires_grad])


def in_numpy(policy: Callable, args: Args) -> Callable:
    """A function of tensors, as one of NumPy arrays that computes in NumPy for as long as it can."""
    in_torch = on_arrays(policy, args)
    wanted = args.numpy_policy
    unedited = "torch" not in policy.__code__.co_names  # or it might draw noise before it fails

    def call(*arrays: np.ndarray) -> np.ndarray:
        nonlocal wanted
        if wanted:  # SPEED: on a few observations NumPy beats torch, and a GPU's launches too
            try:
                assert unedited
                return policy(*map(Array, arrays)).array
            except Exception:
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
                version = weight.is_cpu or weight._version + bias._version
                weight, bias = as_numpy(layer, weight.data_ptr(), bias.data_ptr(), version)
                x = x.dot(weight)
                x += bias
            else:
                x = ACTIVATIONS[type(layer)](x)
        return Array(x)


ACTIVATIONS: dict = {nn.Tanh: np.tanh, nn.ReLU: functools.partial(np.maximum, np.zeros((), np.float32))}


@functools.lru_cache
def as_numpy(layer: nn.Linear, *key: int) -> tuple:
    """The weight [in, out] and bias [1, out]: live views on a CPU, and copies from a GPU. A new `key` renews them."""
    return layer.weight.numpy(force=True).T, layer.bias.numpy(force=True)[None]


def on_arrays(policy: Callable, args: Args) -> Callable:
    """A function of tensors, as one of NumPy arrays."""
    if args.device != "cpu" or args.cudagraphs:  # on a CPU, a few observations gain nothing from compiling
        policy = speed_up(policy, args)
    device = "cpu" if args.cudagraphs else args.device  # a graph copies its own arguments

    @torch.no_grad()
    def call(*arrays: np.ndarray) -> np.ndarray:
        tensors = [torch.from_numpy(x).to(device, non_blocking="cuda" in device) for x in arrays]
        return policy(*tensors).to("cpu", copy=True).numpy()

    return call


def speed_up(fn: Callable, args: Args) -> Callable:
    """fn as one graph, which --compile compiles and --cudagraphs replays.

    Dynamo, the tracer of torch.compile, traces fn again whenever something that it read has changed.
    """
    if not args.compile and not args.cudagraphs:
        return fn

    def backend(graph: Any, inputs: list) -> Callable:
        names = [node.name for node in graph.graph.nodes]
        if args.compile:  # SPEED: no Python between ops, and elementwise ops fuse
            graph = inductor(graph, inputs, args)
        if args.cudagraphs:  # SPEED: one launch replays every kernel
            graph = CudaGraph(graph, names)
        return refusing_hooks(graph, inputs) if fast is whole and torch.is_grad_enabled() else graph

    fast = whole = one_graph(fn, backend)
    errors: Any = torch._dynamo.exc

    def call(*inputs: object) -> object:
        nonlocal fast
        try:
            return fast(*inputs)
        except errors.FailOnRecompileLimitHit:
            check = torch._dynamo.utils.guard_failures[fn.__code__][-1].split("#")[0]
            raise UserError(f"A Python value keeps changing ({check}). Make it an nn.Buffer, and fill_() it.") from None
        except (errors.Unsupported, errors.TorchRuntimeError) as error:
            *_, frame = [frame for frame in error.real_stack if torch.__path__[0] not in frame.filename]
            cause = f"{frame.filename}:{frame.lineno}, `{frame.line}`, needs Python"
        except NotImplementedError as error:
            cause = str(error)
        out = fn(*inputs)  # tracing ran nothing, so a bug in fn raises its own error here
        mend = "For one graph, use Optimizer for torch.optim, torch.where for `if`, torch's noise, and no .item()."
        if args.cudagraphs or fn.__name__ == "play_step":  # which --compile-env has asked for whole
            raise UserError(f"This mode needs one graph, and {cause}. {mend}")
        say(f"Going on in several graphs, at about half the speed: {cause}. {mend}")
        for part in vars(getattr(fn, "__self__", fn)).values():
            if isinstance(part, torch.optim.Optimizer):  # compiled, it would recompile at each new rate
                vars(part)["step"] = torch.compiler.disable(part.step)
        fast = torch._dynamo.config.patch(FOLLOW_EDITS)(torch.compile(fn, backend=backend))
        return out

    return at_fixed_addresses(call, args.device) if args.cudagraphs else call


FOLLOW_EDITS: dict = {  # Dynamo's settings
    "skip_nnmodule_hook_guards": False,  # notice a hook that is added later
    "use_numpy_random_stream": True,  # never swap np.random for torch's generator
}


def one_graph(fn: Callable, backend: Callable) -> Callable:
    """torch.compile(fn, fullgraph=True), with backward() inside the graph."""
    mend_dynamo()
    settings = torch._dynamo.config.patch(
        **FOLLOW_EDITS,
        trace_autograd_ops=True,  # lets backward() in
        automatic_dynamic_shapes=False,  # a changed number gets its own graph
        fail_on_recompile_limit_hit=True,  # and never, without a word, eager code
        record_runtime_overhead=False,  # no profiler marks at each call
        use_lamba_guard_for_object_aliasing=False,  # check in C++, not Python
    )

    def keep(guards: Any) -> list:  # check all that fn read but torch's own insides
        return [not re.search("__import_torch_dot_|__builtins_dict_|hooks_with_kwargs", guard.name) for guard in guards]

    dynamo: Any = torch._dynamo.optimize(backend, guard_filter_fn=keep)

    @functools.wraps(dynamo.callback)
    def trace(*frame: object) -> object:  # the settings hold only here: they would spoil other compiled code
        with settings, torch._dynamo.error_on_graph_break(True):
            return dynamo.callback(*frame)

    def call(*inputs: object) -> object:  # all that matters of torch.compile's slower wrapper
        previous = set_eval_frame(trace)
        try:
            return fn(*inputs)
        finally:
            set_eval_frame(previous)

    set_eval_frame: Any = torch._C._dynamo.eval_frame.set_eval_frame
    return call


@functools.cache
def mend_dynamo() -> None:
    """In torch 2.13 and 2.14, tracing a .grad of None overwrites Dynamo's one None. Hand it a copy."""
    tensor: Any = torch._dynamo.variables.TensorVariable
    if read_grad := getattr(tensor, "method_attr_grad", None):
        tensor.method_attr_grad = lambda *inputs: copy.copy(read_grad(*inputs))


def refusing_hooks(graph: Callable, inputs: list) -> Callable:
    """The graph, behind a check for gradient hooks, which a traced backward() would skip."""
    trained = [i for i, x in enumerate(inputs) if x.requires_grad]

    def call(*tensors: Tensor) -> object:
        for i in trained:
            if tensors[i]._backward_hooks or tensors[i]._post_accumulate_grad_hooks:
                raise NotImplementedError("a gradient hook needs Python, where editing .grad before step() doesn't")
        return graph(*tensors)

    return call


def inductor(graph: Any, inputs: list, args: Args) -> Callable:
    """Dynamo's graph, as Inductor's kernels."""
    say(f"Compiling {len(graph.graph.nodes)} ops: up to a minute for 500, or seconds once cached.")

    def linear(x: Tensor, weight: Tensor, bias: Any = None) -> Tensor:
        side = len(weight) if x.is_cpu else min(weight.shape)  # weight is [out, in]
        even = all(n < 16 or n % 16 == 0 for n in weight.shape)  # transposing any other takes g++ half a minute
        if args.fuse_thin and side < 8:  # SPEED: too thin for a matmul, so it fuses with its neighbours
            out = (x.unsqueeze(-2) * weight).sum(-1)
        elif args.transposed and even and x.numel() > weight.numel():  # SPEED: the matmul gains more than a copy costs
            out = x @ weight.T.contiguous()
        else:
            out = x @ weight.T
        return out if bias is None else out + bias  # which fuses into the next kernel

    for node in graph.graph.nodes:
        if node.target is nn.functional.linear:
            node.target = linear
        if re.match(r"(set|shallow_copy_data)_.*, i(add|sub|mul|truediv)", f"{node}{node.args}"):
            node.target = Tensor.copy_  # that was p.data -= x, which Inductor can't take
    graph.recompile()
    options = {
        "cpp.use_decompose_tanh": getattr(args, "quick_tanh", False),  # SPEED: tanh from exp
        "fallback_random": True,  # the baseline's noise: torch's own generator,
        "reorder_for_locality": False,  # called in the written order
        "reorder_for_peak_memory": False,
        "pattern_matcher": False,  # it would undo `linear`
        "size_asserts": False,  # Dynamo has checked the shapes
        "cpp_wrapper": args.device == "cpu",  # call the kernels from C++
        "force_pointwise_cat": args.device != "cpu",  # fuse cat into its neighbours
        "cpp.enable_tiling_heuristics": False,  # always vectorise
        "cpp.vec_isa_ok": True,  # build no test programs to probe the CPU
        "cpp.threads": args.num_threads,
        "compile_threads": 1,  # a pool of compilers takes longer to start than it saves
    }
    return torch._inductor.compile(graph, inputs, options)


def at_fixed_addresses(fn: Callable, device: str) -> Callable:
    """fn, on a lasting copy of each tensor argument, since a CUDA graph reads the addresses that it recorded."""
    slot = functools.cache(lambda i, shape, dtype: torch.empty(shape, dtype=dtype, device=device))

    def call(*inputs: Any) -> object:
        fixed = list(inputs)
        versions = {}
        for i, x in enumerate(inputs):
            if type(x) is Tensor:
                fixed[i] = slot(i, x.shape, x.dtype).copy_(x, non_blocking=True)
                versions[i] = fixed[i]._version
        out = fn(*fixed)
        for i, version in versions.items():
            if fixed[i]._version != version:  # fn has changed its argument in place
                inputs[i].copy_(fixed[i])
        return out

    return call


class CudaGraph:
    """Records fn's kernels once, then replays them with one launch.

    A replay reads the recorded addresses and overwrites the last output.
    """

    graph: Any
    out: Any
    written: list[Tensor]  # the inputs that fn changes in place

    def __init__(self, fn: Callable, names: list[str]) -> None:
        self.fn = fn
        self.names = names  # of its inputs
        self.addresses = [-1]  # of the recorded inputs; this matches no call
        self.misses = 0  # calls in a row that had to record

    def __call__(self, *tensors: Tensor) -> Any:
        """Replay, or record again if a tensor has moved."""
        addresses = list(map(Tensor.data_ptr, tensors))
        if addresses == self.addresses:
            self.graph.replay()
            torch.autograd.graph.increment_version(self.written)  # as any other write would
            self.misses = 0
            return self.out
        if len({x.device for x in tensors}) > 1:
            raise UserError("A tensor is off the GPU. Make it an nn.Buffer, so that it moves with the agent.")
        if self.misses == 8:
            moved = [name for name, old, new in zip(self.names, self.addresses, addresses) if old != new]
            raise UserError(f"{moved} is a new tensor at every call. Make it once, and copy_() into it.")

        versions = [x._version for x in tensors]
        stream = torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):  # this call's real work, and the warm-up
            out = self.fn(*tensors)
        self.graph = torch.cuda.CUDAGraph()
        # Recording runs no kernel. A simulator's threads may use the GPU meanwhile.
        with torch.cuda.graph(self.graph, stream=stream, capture_error_mode="thread_local"):
            self.out = self.fn(*tensors)
        self.written = [x for x, version in zip(tensors, versions) if x._version != version]
        self.addresses = addresses
        self.misses += 1
        return out


def has_onednn(args: Args) -> bool:
    cpu = torch.cpu.get_capabilities()
    return args.device == "cpu" and "AMD" in str(cpu) and bool(cpu.get("avx512_bf16"))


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
    return env if env.action_space == plain else gym.wrappers.TransformAction(env, lambda x: first + int(x), plain)


def scaled(env: gym.Env, centre: Any, radius: Any) -> gym.Env:
    """The env, which gets centre + radius * action, within its Box."""
    box: Any = env.action_space
    centre, radius = np.array([centre, radius], np.float32)  # mixing in float64 would slow each step
    unit = not centre.any() and (radius == 1).all()  # as in most of MuJoCo

    def to_env(action: np.ndarray) -> np.ndarray:
        action = action.reshape(box.low.shape)
        if not unit:
            action = centre + radius * action
        if box.dtype.kind != "f":
            action = action.round()
        return np.asarray(np.minimum(np.maximum(action, box.low), box.high), box.dtype)  # clip() is slower

    return gym.wrappers.TransformAction(env, to_env, gym.spaces.Box(-1, 1, (box.low.size,)))


class Episodes(gym.Wrapper):
    """Gives flat float32 observations and float rewards, and reports episodes in the env's own reward."""

    def __init__(self, env: Any) -> None:
        if env.has_wrapper_attr("obs_rms"):
            raise UserError("NormalizeObservation's statistics would be lost. Use PPO's --norm-obs, or the recipe.")
        with explain("Observations need a fixed size", "Add a TransformObservation to make_env."):
            if env.observation_space.shape != (gym.spaces.flatdim(env.observation_space),):
                env = gym.wrappers.FlattenObservation(env)
        super().__init__(env)
        layer: Any = self  # the lowest wrapper that make_env has put on gym.make's env
        stock = gym.wrappers.OrderEnforcing | gym.wrappers.AtariPreprocessing
        while isinstance(layer.env, gym.Wrapper) and not isinstance(layer.env, stock):
            layer = layer.env
        own = layer.env
        self.spaces = {"observation_space": str(own.observation_space), "action_space": str(own.action_space)}
        if "RecordEpisodeStatistics" not in str(env):
            layer.env = gym.wrappers.RecordEpisodeStatistics(own, stats_key="own")

    def reset(self, **options: Any) -> tuple:
        obs, info = unseeded(self.env.reset, **options)
        return finite(obs), info

    def step(self, action: Any) -> tuple:
        obs, reward, terminated, truncated, info = unseeded(self.env.step, action)
        if not isinstance(reward, float):
            reward = np.asarray(reward).item()  # some envs give an array of one
        reward = float(reward)
        return finite(obs, reward), reward, terminated, truncated, info

    def row(self, info: dict) -> dict:
        """The episode so far, and each number in its last info."""
        info.pop("own", None)  # the recorder refuses a dict that it has written to, and some envs reuse theirs
        row = {}
        for key, x in ({"is_success": info.get("success", "")} | info).items():
            with contextlib.suppress(Exception):
                row[f"info/{key}"] = float(x)
        row["charts/episodic_return"] = np.asarray(self.get_wrapper_attr("episode_returns")).item()
        return row | {"charts/episodic_length": self.get_wrapper_attr("episode_lengths")}

    def restart(self, info: dict) -> tuple:
        """Reset after an end. Returns the observation, and the episode's row unless only a life was lost."""
        row = self.row(info)
        obs, _ = self.reset()
        return obs, row if self.get_wrapper_attr("episode_lengths") < row["charts/episodic_length"] else None


def finite(obs: Any, reward: float = 0) -> np.ndarray:
    obs = np.array(obs, np.float32)  # a copy, as some envs reuse their array
    if not math.isfinite(sum(obs.tolist(), reward)):
        raise UserError("A reward or observation is NaN or infinite. Fix the env, or lower the learning rate.")
    return obs


def play(agent: Agent, args: Args, _training_env: object) -> Iterator[dict]:
    """The rows of greedy episodes, on an env of their own."""
    with Episodes(make_env(args)) as env:
        for episode in range(args.eval_episodes):
            obs, info = env.reset(seed=1_000_000 + episode)
            row = None
            state = torch.zeros(1, 2, args.lstm_size, device=args.device)
            for _ in range(args.eval_max_steps):
                x = torch.as_tensor(agent.obs_norm.scale(obs[None]), device=args.device)
                state = agent.memory.step(x, state)
                action = agent.greedy(state[:, 0])
                obs, _, terminated, truncated, info = env.step(action.numpy(force=True)[0])
                if terminated or truncated:
                    obs, row = env.restart(info)
                    state.zero_()
                if row:
                    break
            yield row or env.row(info)


# -------- Below is the run: its set-up, its folder and the command line. It is the same in every script. --------

FILE = Path(globals().get("__file__", "notebook"))
SOURCE = FILE.read_bytes() if FILE.is_file() else b""  # now, as the file may be edited during a run
PER_LAUNCH = f"{TOOLS['switches']} baseline device num_threads run_dir resume".split()  # a resume doesn't recall these
MAY_CHANGE = "total_timesteps|async_envs|track|exp_name|modules|init_from|eval_.*|wandb_.*|.*_every"  # in a resume


def set_up(args: Args) -> None:
    """Check that this machine can do the run, and tune the process for it."""
    with explain(f"Can't use --device {args.device}", "Use --device cpu."):
        device = torch.zeros(1, device=args.device).device
    if device.type == "cuda":
        torch.cuda.set_device(device)  # streams and graphs belong to the current device
    if args.cudagraphs:
        with explain("--cudagraphs needs a CUDA GPU", "Add --device cuda."):
            torch.cuda.Stream(device)
    if args.compile and not shutil.which(os.getenv("CXX", "g++")):
        raise UserError("--compile needs a C++ compiler. Install g++ and Python's headers, or set CXX.")
    if args.compile or args.cudagraphs:
        gc.set_threshold(200_000)  # tracing makes millions of objects, and few are garbage
        torch.compiler.reset()  # earlier runs in this process would count as recompiles
    torch.set_num_threads(args.num_threads)
    np.empty(30_000_000, np.uint8)  # once glibc has freed a block this big, it keeps smaller ones for reuse
    sys.path.append("")  # --env-id may name a module in the current folder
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


class Run(contextlib.ExitStack):
    """The run's folder, its progress line, its evaluations, and wandb under --track."""

    step = 0  # env steps that the weights have seen
    updates = 0  # for the training loop to count
    signal = 0  # the number of one that has asked the run to stop
    unwritten = b""  # rows that wait for disk space
    wandb: Any = None

    def start(self, args: Args, env: Any, **parts: Any) -> None:
        """Every ten minutes, and however the `with` block ends, it saves `parts`: all that has a state_dict()."""
        self.args = args
        self.env = env
        self.agent = parts["agent"]
        # The agent's own state_dict() leaves out what is no nn.Module, such as torch.optim's optimizers.
        self.parts = parts | {name: x for name, x in vars(self.agent).items() if hasattr(x, "state_dict")}
        self.began = time.time()
        self.episodes: list[dict] = []  # the rows of the last 100
        self.kept: dict = {}  # numbers and tensors of yours that a resume should find again
        require_owned(self.agent)
        if args.onednn:
            use_onednn(self)

        label = args.exp_name or FILE.stem
        self.config = json.loads(json.dumps(vars(args) | env.spaces | {"exp_name": label, "format": 3}, default=str))
        name = re.sub(r"[^\w.-]", "_", f"{args.env_id}__{label}__{args.seed}__{self.began}")
        self.dir = self.agent.run_dir = Path(args.run_dir or f"runs/{name}")
        with explain(f"Can't use {self.dir}", "Is another run using it, or is the disk full?"):
            self.enter_context(filelock.FileLock(self.dir / ".lock", timeout=0))
            self.file = self.enter_context((self.dir / "metrics.jsonl").open("a+b", buffering=0))
        if (self.dir / "config.json").exists():
            self.restore()
        elif args.init_from:
            self.init_from(Path(args.init_from))
        self.seed = seed_all(args.seed, self.step)  # for the envs
        self.last = (self.step, time.time())  # of the last progress line
        say(f"{self.dir}: from step {self.step}")
        if self.step >= args.total_timesteps:
            return  # a finished run stays as it is

        if args.track:
            self.track(label, name)
        self.checkpoint()  # before config.json, so that every folder with one can be resumed
        script = self.dir / "script.py"
        if script.exists() and script.read_bytes() != SOURCE:
            script.replace(self.dir / f"script-until-{self.step}.py")
        write_whole(script, Path.write_bytes, SOURCE)
        self.config["modules"] = checksums() | self.config.get("modules", {})  # an edit stays on record
        write_whole(self.dir / "config.json", Path.write_text, json.dumps(self.config, indent=1))
        if self.wandb:
            self.wandb.save(script, self.dir, glob=False)
        for number in signal.valid_signals() & {1, 2, 15}:  # SIGHUP, SIGINT and SIGTERM
            with contextlib.suppress(ValueError):  # only the main thread may handle one
                if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
                    self.callback(signal.signal, number, signal.signal(number, self.stop))
        self.callback(self.checkpoint)
        self.push(lambda error, *_: None if error else self.evaluate())

    def stop(self, number: int, _frame: object) -> None:
        """The first signal lets the step finish."""
        if self.signal:
            sys.exit(128 + number)
        self.signal = number

    def track(self, label: str, name: str) -> None:
        """Join the caller's wandb run, or start one in a group with this setting's other seeds."""
        import wandb

        self.wandb = wandb.run
        if not self.wandb:
            setting = zlib.crc32(repr(self.config | {"seed": 0, "run_dir": "", "resume": False}).encode() + SOURCE)
            project = self.args.wandb_project_name or os.getenv("WANDB_PROJECT", "briskrl")
            group = os.getenv("WANDB_RUN_GROUP", f"{self.args.env_id}__{label}__{setting:x}")
            project, group, name = self.config.get("wandb_run", (project, group, os.getenv("WANDB_NAME", name)))
            with explain("wandb can't start", "Run wandb login, or set WANDB_MODE=offline."):
                self.wandb = wandb.init(
                    project=project,
                    entity=self.args.wandb_entity,
                    group=group,
                    name=name,
                    id=self.config.get("wandb_id"),
                    resume="allow",
                    dir=self.dir,
                )
            self.push(lambda _, error, __: self.wandb.finish(int(error is not None)))
        self.config.update(wandb_id=self.wandb.id, wandb_run=[self.wandb.project, self.wandb.group, self.wandb.name])
        self.wandb.config.update(self.config, allow_val_change=True)
        self.wandb.define_metric("*", step_metric="global_step")  # wandb's own step can't go back after a resume

    def write(self, step: int, row: dict) -> None:
        """Add one row to metrics.jsonl. A tensor becomes a number, or a list."""
        row = {"global_step": step, "charts/wall_time": time.time() - self.began} | row
        line = json.dumps(row, default=lambda x: x.squeeze().tolist())
        self.unwritten += f"{line}\n".encode()
        with contextlib.suppress(OSError):
            self.unwritten = self.unwritten[self.file.write(self.unwritten) :]
        if self.wandb:
            self.wandb.log(json.loads(line))

    def log_episode(self, step: int, row: dict | None) -> None:
        if row:
            self.episodes = [*self.episodes[-99:], row]
            self.write(step, row | success_rate(self.episodes, "charts"))

    def record(self, step: int, stats: dict) -> None:
        """Do whatever is due, now that the weights have seen `step` env steps."""
        args = self.args
        taken = step - self.step
        self.step = step
        last = step >= args.total_timesteps
        if last or (args.log_every and step % args.log_every < taken):
            self.report(stats)
        if args.eval_every and step % args.eval_every < taken and not last:
            self.evaluate()
        try:
            if args.save_every and step % args.save_every < taken:
                self.save(f"snapshots/{step}.pt")
            if time.time() > self.saved_at + 600:
                self.checkpoint()
        except UserError as error:
            say(f"Training goes on, and will try again. {error}")
        if self.signal:
            sys.exit(128 + self.signal)

    def report(self, stats: dict) -> None:
        if not all(torch.as_tensor(x).isfinite().all() for name, x in stats.items() if "loss" in name):
            raise UserError(f"The loss is NaN or infinite by step {self.step}. Lower the learning rate.")
        last_step, last_time = self.last
        sps = (self.step - last_step) / (time.time() - last_time)
        self.last = (self.step, time.time())
        self.write(self.step, stats | {"charts/SPS": sps})
        recent = np.mean([row["charts/episodic_return"] for row in self.episodes[-20:]] or math.nan)
        self.agent.recent_return = recent
        left = max(self.args.total_timesteps - self.step, 0) / sps
        say(f"step {self.step}  {sps:.0f} steps/s  return {recent:.1f}  {left:.0f} s left")

    def evaluate(self) -> None:
        """Greedy episodes, which leave the agent and the generators as they were."""
        if not self.args.eval_episodes:
            return
        kind = torch.device(self.args.device).type
        forked = torch.random.fork_rng([] if kind == "cpu" else [self.args.device], device_type=kind)
        with contextlib.ExitStack() as stack, forked, torch.no_grad():
            stack.callback(random.setstate, random.getstate())
            stack.callback(np.random.set_state, np.random.get_state())
            for module in self.agent.modules():
                stack.callback(setattr, module, "training", module.training)
            seed_all(0)
            rows = list(play(self.agent.eval(), self.args, self.env))
        returns = [row["charts/episodic_return"] for row in rows]
        for value in returns[: self.args.eval_episodes]:
            self.write(self.step, {"eval/episodic_return": value})
        summary = {"eval/return_mean": np.mean(returns), "eval/return_std": np.std(returns)}
        for key in {key for row in rows for key in row if key.startswith("info/")}:
            summary[f"eval/{key}"] = np.mean([row[key] for row in rows if key in row])
        self.write(self.step, summary | success_rate(rows, "eval"))
        say(f"step {self.step}: greedy return {np.mean(returns):.1f}")

    def save(self, name: str, without: str = "replay") -> None:
        if any(p.isnan().any() for p in self.agent.parameters()):
            raise UserError(f"The weights are NaN by step {self.step}. Lower the learning rate.")
        state = {key: part.state_dict() for key, part in self.parts.items() if key != without}
        state["global_step"] = self.step
        state["run"] = self.updates, self.kept, time.time() - self.began, self.file.tell()
        write_whole(self.dir / name, lambda path, state: torch.save(state, path), state)

    def checkpoint(self) -> None:
        self.saved_at = time.time()
        self.save("checkpoint.pt", without="")
        self.save("weights.pt")

    def restore(self) -> None:
        saved = read_config(self.dir)
        if not self.args.resume:
            raise UserError(f"{self.dir} already holds a run. Add --resume, or choose another --run-dir.")
        if saved.get("format") != 3:
            command = "python {0}/script.py --run-dir {0} --resume".format(shlex.quote(str(self.dir)))
            raise UserError(f"An earlier script wrote this run. Use `{command}`, or `briskrl convert`.")
        for name, value in saved.items():
            if name not in PER_LAUNCH and not re.fullmatch(MAY_CHANGE, name) and value != self.config.get(name):
                raise UserError(f"This run has {name} = {value}. Keep that, or start anew with --init-from.")
        self.config = saved | self.config
        with explain(f"Can't restore {self.dir}/checkpoint.pt", "Use the folder's script.py, or --init-from."):
            state = torch.load(self.dir / "checkpoint.pt", "cpu")
            for name, part in self.parts.items():
                part.load_state_dict(state[name])
        self.step = state["global_step"]
        self.updates, self.kept, seconds, logged = state["run"]
        self.began -= seconds
        self.file.seek(logged)
        if late := self.file.read():  # rows from after the checkpoint, which will be redone
            write_whole(self.dir / f"metrics-dropped-{time.time_ns()}.jsonl", Path.write_bytes, late)
            self.file.truncate(self.file.seek(logged))

    def init_from(self, folder: Path) -> None:
        """Take a run's weights and normalisers, and none of its optimizers."""
        saved = read_config(folder)
        for name in saved.keys() & {"observation_space", "norm_obs", "rescale_actions", "actor_obs", "critic_obs"}:
            if len({re.sub(r"Box\([^(]*", "", str(x.get(name))) for x in (saved, self.config)}) > 1:  # bounds may move
                raise UserError(f"The weights in {folder} need {name} = {saved[name]}. Keep that.")
        with explain(f"Can't start from {folder}", "Give a run of the same networks, or `briskrl convert` it."):
            state = torch.load(folder / "weights.pt", "cpu")
            fresh = {name: x for name, x in self.agent.state_dict().items() if "optimizer." in name}
            self.agent.load_state_dict(state["agent"] | fresh)
            for name in self.parts.keys() & {"obs_norm", "return_norm"}:
                self.parts[name].load_state_dict(state[name])


def success_rate(rows: list[dict], prefix: str) -> dict:
    """Nothing, unless some episode has said if it succeeded. One that doesn't say has failed."""
    said = [row["info/is_success"] for row in rows if "info/is_success" in row]
    return {f"{prefix}/success_rate": sum(said) / len(rows)} if said else {}


def require_owned(agent: nn.Module) -> None:
    """Layers in a plain list or dict are neither trained nor saved."""
    owned = {*agent.modules(), *agent.parameters()}
    for x in torch.utils._pytree.tree_leaves([vars(module) for module in agent.modules()]):
        if isinstance(x, nn.Module | nn.Parameter) and x not in owned:
            raise UserError(f"A {type(x).__name__} is in a plain list or dict. Use nn.ModuleList or nn.ParameterList.")


def checksums() -> dict:
    """Of each imported module that isn't installed, so that opening the run can notice an edit."""
    files = {name: str(getattr(module, "__file__", "")) for name, module in sys.modules.copy().items()}
    return {
        name: zlib.crc32(Path(file).read_bytes())
        for name, file in files.items()
        if not re.search(r"-packages|/python3\.", file) and os.path.isfile(file)
    }


def read_config(folder: Path) -> dict:
    with explain(f"Can't read {folder}/config.json", "Give a run's folder."):
        return json.loads((folder / "config.json").read_bytes())


def write_whole(path: Path, write: Callable, content: object) -> None:
    """The file appears whole, or stays as it was."""
    partial = path.with_suffix(".partial")
    try:
        with explain(f"Can't write {path}", "Free some disk space."):
            path.parent.mkdir(exist_ok=True)
            write(partial, content)
            partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def say(text: str) -> None:
    """print, for a run that a full disk shouldn't end."""
    with contextlib.suppress(OSError):
        try:
            print(text, flush=True)
        except BrokenPipeError:
            sys.stdout = None  # or Python would try again as it exits
            raise UserError("Stopped, as nothing reads the output any more.") from None


class UserError(SystemExit, Exception):
    """A cause and its mend. `except Exception` catches it, and uncaught it is just that one line."""


@contextlib.contextmanager
def explain(problem: str, mend: str) -> Iterator:
    """Turn any error in the block into a UserError."""
    try:
        yield
    except Exception as error:
        raise UserError(f"{problem} ({' '.join(str(error).split())[:300]}). {mend}") from error


def settle(args: Args, **defaults: bool) -> None:
    """Fill in the speed switches that weren't named, and check the flags that every script has."""
    wide = max(args.hidden_sizes, default=0) >= 256  # oneDNN's calls cost more, so small matmuls lose
    shared = {"onednn": wide and has_onednn(args), "fuse_thin": True, "transposed": args.device == "cpu"}
    for name, on in (shared | defaults).items():
        if getattr(args, name) is None:
            setattr(args, name, on and not args.baseline)
    require(args, 0, 1e15, "seed log_every save_every eval_every eval_episodes")
    require(args, 1, 1e15, "total_timesteps eval_max_steps")
    require(args, 1, 16_384, "hidden_sizes num_threads")
    if args.resume and not args.run_dir:
        raise UserError("--resume needs the run's folder. Add --run-dir.")
    if repr(json.loads(json.dumps(args.env_kwargs, default=str))) != repr(args.env_kwargs):
        raise UserError("env_kwargs is saved as JSON, so give only Python's numbers, text, lists and dicts.")


def require(args: Args, low: float, high: float, names: str) -> None:
    """Refuse a number outside [low, high] in any of these flags."""
    for name in names.split():
        for value in np.ravel(getattr(args, name)):
            if value is not None and not low <= value <= high:
                raise UserError(f"--{name.replace('_', '-')} is {value}. Choose a value from {low} to {high:.10g}.")


def whole_number(word: str) -> int:
    if not float(word).is_integer():
        raise ValueError(f"{word} isn't a whole number")
    return int(float(word))


def parse_args(argv: list[str]) -> Args:
    """tyro's parser, taught 1e6, JSON, and what wandb's sweeps write. A resumed run's flags are the defaults."""
    readers: dict = {int: whole_number, dict: json.loads}
    registry = tyro.constructors.ConstructorRegistry()

    @registry.primitive_rule
    def rule(info: Any) -> Any:
        if read := readers.get(info.type):
            return tyro.constructors.PrimitiveConstructorSpec(
                1, info.type.__name__.upper(), lambda words: read(*words), lambda _: True, lambda x: [str(x)]
            )

    def parse(words: list[str]) -> Args:
        words = [new for word in words for new in respell(word)]
        return tyro.cli(Args, args=words, description=__doc__, config=[tyro.conf.DisallowNone], registry=registry)

    args = parse(argv)
    if not args.resume or not Path(f"{args.run_dir}/config.json").exists():
        return args
    saved = read_config(Path(f"{args.run_dir}"))
    kept = {name: x for name, x in saved.items() if name in vars(args) and name not in PER_LAUNCH and x is not None}
    return parse([f"--{name}={json.dumps(x) if isinstance(x, dict) else x}" for name, x in kept.items()] + argv)


def respell(word: str) -> list[str]:
    """--flag=False as --no-flag, and --flag=[64, 64] as --flag 64 64."""
    name, _, value = word.removeprefix("--").partition("=")
    kind = str(Args.__annotations__.get(name.replace("-", "_")))
    if "bool" in kind and value.lower() in ("true", "false"):
        return [f"--{name}" if value.lower() == "true" else f"--no-{name}"]
    if "tuple" in kind and value.startswith("["):
        return [f"--{name}", *re.findall(r"[^][', ]+", value)]
    return [word]


if __name__ == "__main__":
    train(parse_args(sys.argv[1:]))
