# /// script
# requires-python = ">=3.11"
# dependencies = ["torch>=2.11", "gymnasium>=1.1", "numpy>=2", "tyro>=1", "wandb>=0.32"]
# ///
"""Proximal Policy Optimization (Schulman et al., 2017, arxiv.org/abs/1707.06347), on thousands of envs.

It takes any Gymnasium vector env with Discrete or Box actions, and keeps all its data on the device.

    python ppo_vector.py --baseline   # eager PyTorch
    python ppo_vector.py --compile    # the same training, faster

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
    """Each field is a command-line flag."""

    env_id: str = "CartPole-v1"  # a Gymnasium id, or my_module:MyEnv-v0
    seed: int = 1  # seeds the weights, the noise and the envs
    total_timesteps: int = 1_500_000  # env steps, summed over the envs
    num_envs: int = 256  # envs stepped side by side
    hidden_sizes: tuple[int, ...] = (64, 64)  # layer widths of the actor and of the critic
    num_steps: int = 32  # steps of each env per rollout
    num_minibatches: int = 4  # gradient steps per epoch
    update_epochs: int = 4  # passes over each rollout
    learning_rate: float = 3e-3  # Adam's
    anneal_lr: bool = True  # lower the learning rate linearly to 0
    desired_kl: float | None = None  # in place of that, adapt the rate to keep the KL near this, as rsl_rl does
    gamma: float = 0.99  # discount
    gae_lambda: float = 0.95  # GAE's trace decay
    clip_coef: float = 0.2  # clip range of the probability ratio, and of the value's change
    clip_vloss: bool = True  # clip the value loss too
    norm_adv: bool = True  # standardise advantages in each minibatch
    ent_coef: float = 0.0  # weight of the entropy bonus
    vf_coef: float = 0.5  # weight of the value loss
    max_grad_norm: float = 0.5  # gradient clipping; 0 turns it off
    target_kl: float | None = None  # skip the remaining epochs once the KL passes this; it waits for the device
    initial_std: float = 1.0  # of the Gaussian policy, for Box actions
    norm_obs: bool = True  # standardise observations
    norm_reward: bool = True  # scale rewards by the spread of the discounted return
    actor_obs: tuple[str, ...] = ()  # the entries of a Dict observation that the actor sees
    critic_obs: tuple[str, ...] = ()  # those that the critic sees as well; all the rest by default
    tf32: bool = False  # let a GPU round the inputs of matmuls to TF32

    baseline: bool = False  # turn off every speed switch that is not named
    batched_values: bool | None = None  # all values in one pass after the rollout; on by default
    onednn: bool | None = None  # matmuls in oneDNN; on for AMD CPUs with AVX-512
    compile: bool = False  # each gradient step as one torch.compile graph
    fuse_thin: bool | None = None  # with --compile, fuse thin layers into other kernels; on by default
    transposed: bool | None = None  # with --compile, matmuls on transposed weights; on by default on a CPU
    quick_tanh: bool | None = None  # with --compile on a CPU, compute tanh from exp; on by default
    cudagraphs: bool = False  # capture and replay the update, the policy and the envs' bookkeeping
    compile_env: bool = False  # with either, put the step of an env that is written in torch into the graph too

    device: str = "cpu"  # any torch device
    num_threads: int = 1  # torch's CPU threads
    env_kwargs: dict = dataclasses.field(default_factory=dict)  # JSON for the env, as in '{"g": 9.81}'
    run_dir: str | None = None  # where the run is written; runs/NAME by default
    resume: bool = False  # continue the run in --run-dir, if there is one
    init_from: str | None = None  # a run whose weights this one starts from
    log_every: int = 30_000  # env steps between rows of the log
    save_every: int = 0  # env steps between snapshots of the weights; 0 keeps only the last
    eval_every: int = 0  # env steps between evaluations; 0 evaluates only at the end
    eval_episodes: int = 20  # greedy episodes per evaluation; 0 turns it off
    eval_env_kwargs: dict = dataclasses.field(default_factory=dict)  # evaluate on other envs, which get these too
    eval_max_steps: int = 10_000  # where an evaluation's episode is cut short
    track: bool = False  # log to wandb
    exp_name: str = ""  # the run's label; the script's name by default
    wandb_project_name: str = ""  # $WANDB_PROJECT by default, or else briskrl
    wandb_entity: str | None = None  # a wandb team or user

    def __post_init__(self) -> None:
        settle(self, batched_values=True, onednn=has_onednn(self), quick_tanh=True)
        require(self, 0, 1, "gamma gae_lambda")
        require(self, 0, math.inf, "learning_rate clip_coef vf_coef max_grad_norm target_kl")
        require(self, 1, 65_536, "num_envs num_steps num_minibatches update_epochs")
        require(self, 1e-6, 1e6, "initial_std desired_kl")
        size = self.num_envs * self.num_steps
        if size % self.num_minibatches or size < 2 * self.num_minibatches:
            raise UserError(f"--num-minibatches must split the rollout's {size} steps into equal parts of 2 or more.")


def make_env(args: Args) -> Any:
    """All N envs. Training, evaluation and a loaded policy get theirs here, so put vector wrappers here."""
    with explain(f"Can't make {args.env_id}", "Check --env-id and --env-kwargs."):
        env = gym.make_vec(args.env_id, args.num_envs, **copy.deepcopy(args.env_kwargs))
    return env


def action_units(args: Args, box: gym.spaces.Box) -> tuple:
    """The centre and radius that map a unit Gaussian onto a Box."""
    if not isinstance(box, gym.spaces.Box) or box.low.ndim != 1 or box.low.dtype.kind != "f":
        raise UserError(f"Can't act in {box}. Wrap it as Discrete, or as a flat Box of floats.")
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
    return nn.Sequential(*layers, linear(sizes[-2], sizes[-1], gain))


class Normalizer(nn.Module):
    """A running mean and variance of each column. Switched off, it changes nothing."""

    def __init__(self, size: int, on: bool) -> None:
        super().__init__()
        self.on = on
        self.count = nn.Buffer(torch.zeros(()))
        self.mean = nn.Buffer(torch.zeros(size))
        self.var = nn.Buffer(torch.ones(size))

    def std(self) -> Tensor:
        return (self.var + 1e-8).sqrt()

    def forward(self, x: Tensor) -> Tensor:
        """x [..., size], standardised into [-10, 10]."""
        return ((x - self.mean) / self.std()).clamp(-10, 10) if self.on else x

    def learn(self, x: Tensor, real: Tensor) -> None:
        """Add the rows of x [B, size] where `real` [B] is 1 to the statistics (Chan et al., 1979)."""
        if self.on:
            count = real.sum()
            weight = real[:, None] / count.clamp(min=1)
            mean = (weight * x).sum(0)
            var = (weight * (x - mean).square()).sum(0)
            share = count / self.count.add_(count).clamp(min=1)
            self.var.lerp_(var + (1 - share) * (mean - self.mean).square(), share)
            self.mean.lerp_(mean, share)


class Agent(nn.Module):
    """The actor and the critic, their one optimizer, and the normalisers. Its methods take normalised obs."""

    def __init__(self, args: Args, obs_space: gym.Space, action_space: gym.Space) -> None:
        super().__init__()
        self.args = args
        self.discrete = isinstance(action_space, gym.spaces.Discrete)
        self.obs_dim = int(gym.spaces.flatdim(obs_space))
        self.actor_dim = int(actor_width(args, obs_space))  # any later columns are for the critic alone
        self.size = int(gym.spaces.flatdim(action_space))
        self.log_std = None if self.discrete else nn.Parameter(torch.full([self.size], math.log(args.initial_std)))
        self.actor = mlp(self.actor_dim, *args.hidden_sizes, self.size, gain=0.01)  # logits, or a mean
        self.critic = mlp(self.obs_dim, *args.hidden_sizes, 1, gain=1.0)
        self.obs_norm = Normalizer(self.obs_dim, args.norm_obs)
        self.return_norm = Normalizer(1, args.norm_reward)
        self.optimizer = Optimizer(self.parameters(), args.learning_rate, eps=1e-5)

    def greedy(self, obs: Tensor) -> Tensor:
        """The likeliest action, [B] or [B, A]."""
        out = self.actor(obs[..., : self.actor_dim])
        return out.argmax(-1) if self.discrete else out

    def explore(self, obs: Tensor) -> Tensor:
        """A sampled action: by Gumbel noise on logits, or normal noise on a mean."""
        out = self.actor(obs[..., : self.actor_dim])
        if self.discrete:
            return (out - (-torch.rand_like(out).log()).log()).argmax(-1)
        return out + self.log_std.exp() * torch.randn_like(out)

    def score(self, obs: Tensor, action: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Each action's log-probability, its state's value, and the policy's entropy there."""
        out = self.actor(obs[..., : self.actor_dim])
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
        """One gradient step on these rows of a rollout. --compile makes all of it one graph."""
        args = self.args
        obs, action, real, old_log_prob, old_value, advantage, returns = [field[index] for field in data]

        def mean(x: Tensor) -> Tensor:  # over the rows that are transitions
            return (x * real).sum() / real.sum().clamp(min=1)

        log_prob, value, entropy = self.score(obs, action)
        if args.norm_adv:
            advantage = advantage - mean(advantage)
            advantage = advantage / (mean(advantage.square()).sqrt() + 1e-8)

        # The policy gains nothing from moving an action's probability past the clip range.
        log_ratio = log_prob - old_log_prob  # [B]
        ratio = log_ratio.exp()
        clipped_ratio = ratio.clamp(1 - args.clip_coef, 1 + args.clip_coef)
        policy_loss = -mean(torch.min(ratio * advantage, clipped_ratio * advantage))

        # Nor does the critic, from moving a value past it.
        error = (value - returns).square()
        if args.clip_vloss:
            clipped_value = value.clamp(old_value - args.clip_coef, old_value + args.clip_coef)
            error = torch.max(error, (clipped_value - returns).square())
        value_loss = 0.5 * mean(error)

        kl = mean(ratio - 1 - log_ratio)
        if args.desired_kl:
            adapt_rate(self.optimizer.lr, kl, args.desired_kl)
        loss = policy_loss + args.vf_coef * value_loss - args.ent_coef * mean(entropy)
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step(max_norm=args.max_grad_norm)
        self.optimizer.zero_grad()  # a gradient that outlives a graph has to be copied out of it
        stats = {
            "policy_loss": policy_loss,
            "value_loss": value_loss,
            "entropy": mean(entropy),
            "old_approx_kl": -mean(log_ratio),
            "approx_kl": kl,
            "clipfrac": mean(ratio != clipped_ratio),
        }
        return {f"losses/{name}": value.detach() for name, value in stats.items()}


def adapt_rate(lr: Tensor, kl: Tensor, desired: float) -> None:
    """rsl_rl's rule: outside half to twice the desired KL, the rate moves by a factor of 1.5."""
    lower = (lr / 1.5).clamp(min=1e-5)
    higher = (lr * 1.5).clamp(max=1e-2)
    lr.copy_(torch.where(kl > 2 * desired, lower, torch.where(kl < desired / 2, higher, lr)))


class Rollout:
    """T steps of each of N envs, as tensors [T, N, ...]."""

    def __init__(self, args: Args, agent: Agent, envs: "Envs") -> None:
        self.args = args
        self.agent = agent
        self.envs = envs
        self.act = in_a_graph(self.choose, args)
        self.step = whole_step(self.play_step, args)
        self.score = speed_up(self.scores_of, args)
        zeros = functools.partial(torch.zeros, args.num_steps, args.num_envs, device=args.device)
        with explain("The rollout doesn't fit", "Lower --num-steps or --num-envs."):
            self.obs = zeros(agent.obs_dim)  # raw
            self.next_obs = zeros(agent.obs_dim)
        self.action = zeros(*envs.action_space.shape)
        self.outcomes = zeros(4)
        self.reward, self.terminated, self.truncated, self.real = self.outcomes.unbind(-1)  # a real row is a transition
        self.scores = zeros(3)
        self.log_prob, self.value, self.next_value = self.scores.unbind(-1)
        self.running_return = torch.zeros(args.num_envs, device=args.device)  # discounted
        self.t = torch.tensor([0], device=args.device)  # a tensor, so that one graph serves every step

    def choose(self) -> Tensor:
        """Sample and store this step's actions."""
        action = self.agent.explore(self.agent.obs_norm(self.envs.obs))
        self.obs[self.t] = self.envs.obs
        self.action[self.t] = action.to(torch.float32)  # Dynamo skips a function that has no tensor and no `torch`
        return action

    def play_step(self) -> None:
        next_obs, *outcome = self.envs.step(self.act())
        self.next_obs[self.t] = next_obs
        self.outcomes[self.t] = torch.stack(outcome, dim=-1)
        self.t.add_(1)

    @torch.no_grad()
    def play(self) -> None:
        """Fill the rollout, on normalisers that stand still."""
        self.t.zero_()
        for t in range(self.args.num_steps):
            self.step()
            if not self.args.batched_values:
                self.scores[t] = self.score(self.obs[t], self.action[t], self.next_obs[t])
        if self.args.batched_values:  # SPEED: one big pass, in place of one at each step
            self.scores[:] = self.score(self.obs, self.action, self.next_obs)

    def scores_of(self, obs: Tensor, action: Tensor, next_obs: Tensor) -> Tensor:
        log_prob, value, _ = self.agent.score(self.agent.obs_norm(obs), action)
        next_value = self.agent.critic(self.agent.obs_norm(next_obs)).squeeze(-1)
        return torch.stack([log_prob, value, next_value], dim=-1)

    def scaled_reward(self) -> Tensor:
        """The rewards over the spread of the discounted return, which this adds to."""
        decay = self.args.gamma * (1 - self.terminated) * (1 - self.truncated)
        returns = self.reward.clone(memory_format=torch.contiguous_format)
        for t in range(self.args.num_steps):
            returns[t] += self.running_return
            self.running_return = decay[t] * returns[t]
        self.agent.return_norm.learn(returns.view(-1, 1), self.real.flatten())
        return (self.reward / self.agent.return_norm.std()).clamp(-10, 10)

    def rows(self) -> list[Tensor]:
        """The rollout as Agent.update takes it: seven fields of T * N rows."""
        reward = self.scaled_reward() if self.args.norm_reward else self.reward
        advantage = gae(self, reward, self.args)
        obs = self.agent.obs_norm(self.obs)
        fields = [obs, self.action, self.real, self.log_prob, self.value, advantage, advantage + self.value]
        return [field.flatten(0, 1).contiguous() for field in fields]


def gae(rollout: Rollout, reward: Tensor, args: Args) -> Tensor:
    """Advantages [T, N]. A time limit ends the trace, but bootstraps."""
    alive = 1 - rollout.terminated
    delta = reward + args.gamma * alive * rollout.next_value - rollout.value
    decay = args.gamma * args.gae_lambda * alive * (1 - rollout.truncated) * rollout.real
    advantage = delta * rollout.real
    for t in reversed(range(args.num_steps - 1)):
        advantage[t] += decay[t] * advantage[t + 1]
    return advantage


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
    envs = open_envs(args)
    agent = Agent(args, envs.observation_space, envs.action_space).to(args.device)
    rollout = Rollout(args, agent, envs)
    update = speed_up(agent.update, args)
    size = args.num_steps * args.num_envs
    anneal = args.anneal_lr and not args.desired_kl
    data: list[Tensor] = []  # written in place: a CUDA graph reads a list's tensors where they are

    with Run() as run:
        start(run, args, envs, agent=agent)
        if anneal and 0 < run.step < args.total_timesteps:  # a longer run raises it
            say(f"The learning rate goes from {agent.optimizer.lr:.3g} to {annealed_rate(run.step, args):.3g}.")
        for step in range(run.step, args.total_timesteps, size):
            rollout.play()
            fresh = rollout.rows()
            data = data or fresh
            torch._foreach_copy_(data, fresh)
            if anneal:
                agent.optimizer.lr.fill_(annealed_rate(step, args))
            stats = learn(update, data, args)
            agent.obs_norm.learn(rollout.obs.flatten(0, 1), rollout.real.flatten())
            if not agent.discrete:
                stats["charts/action_std"] = agent.log_std.detach().exp().mean()
            stats["charts/learning_rate"] = agent.optimizer.lr
            run.record(step + size, stats | envs.summary(run, step + size))
    return agent


TOOLS = {  # what check, load and the other tools can't work out
    "algorithm": "ppo_vector",
    "switches": "batched_values onednn compile fuse_thin transposed quick_tanh cudagraphs compile_env",
    "entries": lambda args, space: entries(args, space),
    "action_units": action_units,
    "normalizer": lambda agent: agent.obs_norm,
    "return_normalizer": lambda agent: agent.return_norm,
    "sample": lambda agent, obs: agent.explore(obs),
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


def in_a_graph(fn: Callable, args: Args) -> Callable:
    """A part of a step, in a graph of its own, unless --compile-env makes the whole step one."""
    return fn if args.compile_env else speed_up(fn, args)


def whole_step(fn: Callable, args: Args) -> Callable:
    if not args.compile_env:
        return fn
    if not args.compile and not args.cudagraphs:
        raise UserError("--compile-env needs a graph to join. Add --compile or --cudagraphs.")
    return speed_up(fn, args)  # SPEED: acting, the env and the bookkeeping fuse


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


# -------- Below are the envs as the agent sees them, and their evaluation. --------


class Envs:
    """Any Gymnasium vector env, as flat tensors on the device. It sums what the log needs there too."""

    def __init__(self, env: Any, args: Args) -> None:
        self.env = self.own = env  # `own` is under all of make_env's wrappers
        self.args = args
        self.close = env.close
        self.device = args.device
        self.mode = env.metadata.get("autoreset_mode")
        self.mode = self.mode and gym.vector.AutoresetMode(self.mode).value
        if self.mode == "Disabled" or env.num_envs != args.num_envs:
            raise UserError(f"The env must be {args.num_envs} envs that reset themselves. Check make_env.")
        self.own_reward: Tensor | None = None
        while isinstance(self.own, gym.vector.VectorWrapper):
            refuse_wrapper(hasattr(self.own, "obs_rms"))
            self.own = self.own.env
        if "wrappers" in getattr(getattr(self.own, "spec", None), "kwargs", ()):  # make_vec's, around each env
            refuse_wrapper(any(self.own.call("has_wrapper_attr", x)[0] for x in ("obs_rms", "reward", "return_rms")))
        if self.own is not env:
            self.own.step = functools.partial(self.keep_reward, self.own.step)

        self.observation_space = space = env.single_observation_space
        self.action_space = box = env.single_action_space
        self.spaces = {"observation_space": str(space), "action_space": str(box)}
        if isinstance(space, gym.spaces.Dict):
            actor, critic = entries(args, space)
            self.observation_space = gym.spaces.Dict([(key, space[key]) for key in actor + critic])
        units = (box.start, 1, -(2**31), 2**31) if isinstance(box, gym.spaces.Discrete) else None
        units = units or (*action_units(args, box), box.low, box.high)
        self.units = [torch.tensor(np.array(x), device=self.device) for x in units]
        self.dtype = torch.from_numpy(np.zeros(1, box.dtype)).dtype

        zeros = functools.partial(torch.zeros, device=self.device)
        self.obs = zeros(args.num_envs, gym.spaces.flatdim(self.observation_space))  # what to act on
        self.flags = zeros(2, args.num_envs, dtype=torch.bool)  # has the episode ended; is the next step no transition
        self.running = zeros(3, args.num_envs)  # each episode's return, length and success
        self.streak = zeros(args.num_envs)  # NaN steps in a row
        self.sums = zeros(6)  # what `summary` reads
        self.terms: dict = {}  # the sum and count of each number in info["log"]
        self.judged = False  # whether the env tells of success
        self.account = in_a_graph(self.count_step, args)
        self.say_once = functools.cache(say)
        self.seed = 0  # of the last reset
        self.twin: Envs | None = None  # other envs, for evaluation

    def keep_reward(self, step: Callable, action: Any) -> tuple:
        outcome = step(action)
        self.own_reward = as_tensor(outcome[1]).clone()
        return outcome

    def reset(self, seed: int) -> None:
        """Start an episode in every env."""
        self.seed = seed
        obs, _ = unseeded(self.env.reset, seed=seed)
        with explain("Can't read the observations", "Give finite Box, Discrete, Dict or Tuple ones."):
            self.obs.copy_(self.flat(self.observation_space, obs))
            np.asarray_chkfinite(self.obs.cpu())
        example = torch.utils._pytree.tree_leaves(obs)[0]  # actions go back as this kind of array
        self.arrays = None if isinstance(example, Tensor) else example.__array_namespace__()  # NumPy or JAX
        self.home = as_tensor(example).device
        self.flags.zero_()
        self.running.zero_()

    def step(self, action: Tensor) -> tuple[Tensor, ...]:
        """next_obs [N, O], then reward, terminated, truncated and real, [N] each, until the next call.

        next_obs is the true final observation where an episode ends. A row that isn't `real` is no transition.
        """
        action = self.to_env(action).to(self.home)
        action = self.arrays.from_dlpack(action) if self.arrays else action
        obs, *outcome, info = self.env.step(action) if self.args.compile_env else unseeded(self.env.step, action)
        self.add_terms(info.get("log", {}))
        last_info = info | info.get("final_info", {})
        success = last_info.get("is_success", last_info.get("success"))
        self.judged |= success is not None
        obs = self.flat(self.observation_space, obs)
        columns = [*outcome, self.own_reward, success]
        columns = [x if x is None else as_tensor(x).to(self.device).flatten() for x in columns]
        return self.account(obs, self.final_obs(obs, info), *columns)

    def to_env(self, action: Tensor) -> Tensor:
        """A new tensor, so the env may read it late."""
        centre, radius, low, high = self.units
        action = action.nan_to_num()  # the log reports a divergence, which needn't crash the env
        return (centre + radius * action).clamp(low, high).to(self.dtype)

    def add_terms(self, log: dict) -> None:
        for key, x in log.items():
            if not key.startswith("_") and not isinstance(x, str | dict):  # _key says which envs gave key
                x = as_tensor(x).float()
                term = torch.stack([x.nansum(), as_tensor(log.get(f"_{key}", ~x.isnan())).sum()])
                self.terms[key] = self.terms[key].add_(term) if key in self.terms else term

    def final_obs(self, obs: Tensor, info: dict) -> Tensor | None:
        """[N, O], with the final observation where an episode has ended. None if the env gives none."""
        final: Any = None if self.mode == "NextStep" else info.get("final_obs", info.get("final_observation"))
        space = self.observation_space
        if not isinstance(final, np.ndarray) or final.dtype != object:
            return None if final is None else self.flat(space, final)
        rows = [i for i, x in enumerate(final) if x is not None]  # Gymnasium's own envs list just those
        batch: Any = gym.vector.utils.create_empty_array(space, len(rows))
        obs = obs.clone()
        obs[rows] = self.flat(space, gym.vector.utils.concatenate(space, final[rows], batch))
        return obs

    def count_step(self, obs: Tensor, final: Tensor | None, *columns: Any) -> tuple[Tensor, ...]:
        reward, terminated, truncated, own_reward, success = columns
        ended, idle = self.flags.clone()
        next_step = final is None and self.mode != "SameStep"  # then the step after an end only resets
        played = ~(ended & idle) if next_step else torch.ones_like(ended)
        terminated = played & terminated.bool()
        truncated = played & truncated.bool()
        done = terminated | truncated
        unknown = truncated & ~terminated & (final is None and not next_step)
        final = obs if next_step else self.obs if final is None else final  # at worst, the state before the step
        next_obs = torch.where(done[:, None], final, obs)
        broken = played & ~(reward + next_obs.sum(1)).isfinite()
        real = ~idle & ~broken

        own_reward = torch.where(played & ~broken, reward if own_reward is None else own_reward, 0)
        self.running[:2] = self.running[:2] * ~ended + torch.stack([own_reward, played])
        self.running[2] = torch.zeros_like(done) if success is None else success
        self.sums += torch.stack([*(self.running * done), done, unknown, broken]).sum(1)
        self.streak.copy_(torch.where(played, (self.streak + 1) * broken, self.streak))
        idle = (done & next_step) | ~obs.sum(1).isfinite()
        self.flags.copy_(torch.stack([done, idle]))
        self.obs.copy_(torch.where(idle[:, None], 0, obs))
        next_obs = torch.where(real[:, None], next_obs, 0)
        return next_obs, torch.where(real, reward.float(), 0), terminated, truncated, real

    def flat(self, space: Any, x: Any) -> Tensor:
        """A batch of observations as [N, O], with what only the critic sees at the end."""
        if isinstance(space, gym.spaces.Dict | gym.spaces.Tuple):
            parts = enumerate(space) if isinstance(space, gym.spaces.Tuple) else space.items()
            return torch.cat([self.flat(part, x[key]) for key, part in parts], dim=1)
        x = as_tensor(x).to(self.device)
        if isinstance(space, gym.spaces.Discrete):
            x = nn.functional.one_hot(x.long() - int(space.start), int(space.n))
        return x.reshape(len(x), -1).float()

    def summary(self, run: "Run", step: int) -> dict[str, float]:
        """If a row of the log is due, the means since the last. Only this waits for the device."""
        every = self.args.log_every or math.inf
        if step < self.args.total_timesteps and step // every == run.step // every:
            return {}
        if self.streak.max() >= 10:
            raise UserError(f"By step {step}, env {self.streak.argmax()} keeps giving NaNs. Fix it, then --resume.")
        total, length, successes, count, unknown, broken = self.sums.tolist()
        row = {f"info/{key}": float(x[0] / x[1]) for key, x in self.terms.items() if x[1]}
        for x in (self.sums, *self.terms.values()):
            x.zero_()
        if unknown:
            self.say_once('The env gives no info["final_obs"], so a time limit bootstraps from the state before it.')
        if broken:
            row["charts/nan_rows"] = broken
        if count:
            row["charts/episodes"] = count
            row["charts/episodic_return"] = total / count
            row["charts/episodic_length"] = length / count
            run.episodes = [row]
        if count and self.judged:
            row["charts/success_rate"] = successes / count
        return row

    def stateful(self) -> Any:
        """The outermost layer that has a state_dict(), as an env with a curriculum may."""
        env = self.env
        while hasattr(env, "env") and not hasattr(env, "state_dict"):
            env = env.env
        return env if hasattr(env, "state_dict") else getattr(env, "unwrapped", env)

    def state_dict(self) -> dict:
        return copy.deepcopy(getattr(self.stateful(), "state_dict", dict)())

    def load_state_dict(self, state: dict) -> None:
        if state:
            self.stateful().load_state_dict(copy.deepcopy(state))


def refuse_wrapper(found: bool) -> None:
    if found:
        raise UserError("Use --norm-obs for NormalizeObservation, and gym.wrappers.vector's to change rewards.")


def as_tensor(x: Any) -> Tensor:
    """A number, or an array of NumPy, torch or JAX. It may share the env's memory."""
    if isinstance(x, Tensor):
        return x.detach()
    return torch.from_dlpack(x) if "jax" in type(x).__module__ else torch.from_numpy(np.array(x))


def entries(args: Args, space: gym.spaces.Dict) -> tuple[list[str], list[str]]:
    """The keys that the actor sees, and those that only the critic does."""
    hidden = args.critic_obs or ("critic", "privileged_state")
    actor = list(args.actor_obs) or [key for key in space.spaces if key not in hidden]
    critic = [key for key in args.critic_obs or space.spaces if key not in actor]
    settled = len(actor) == 1 or args.actor_obs or args.critic_obs
    if not actor or not settled or not space.keys() >= {*actor, *critic}:
        raise UserError(f"The observation has {list(space.spaces)}. Name the actor's entries with --actor-obs.")
    return actor, critic


def actor_width(args: Args, space: gym.Space) -> int:
    """How many of a flat observation's first columns the actor sees."""
    if not isinstance(space, gym.spaces.Dict):
        return gym.spaces.flatdim(space)
    return sum(gym.spaces.flatdim(space[key]) for key in entries(args, space)[0])


def open_envs(args: Args) -> Envs:
    """The envs that training steps."""
    if hasattr(os, "fork"):
        prepare_workers()
    envs = Envs(make_env(args), args)
    envs.reset(seed=args.seed % 2**30)
    if isinstance(envs.observation_space, gym.spaces.Dict):
        actor, critic = entries(args, envs.observation_space)
        say(f"The actor sees {actor}, and the critic {actor + critic}.")
    if args.eval_env_kwargs:
        envs.twin = Envs(make_env(dataclasses.replace(args, env_kwargs=args.env_kwargs | args.eval_env_kwargs)), args)
    seed_all(args.seed)  # again, as some envs seed too
    return envs


@functools.cache
def prepare_workers() -> None:
    """A forked env would share its siblings' generators, and hang on torch's threads, which it doesn't inherit."""

    def start() -> None:
        torch.set_num_threads(1)
        seed_all(np.random.randint(2**31))

    os.register_at_fork(before=np.random.rand, after_in_child=start)


def start(run: "Run", args: Args, envs: Envs, **parts: Any) -> None:
    """Open the run, which under --resume restores the parts and the env's own state."""
    run.callback(envs.close)
    if args.tf32:
        matmul = torch.backends.cuda.matmul
        run.callback(setattr, matmul, "fp32_precision", matmul.fp32_precision)
        matmul.fp32_precision = "tf32"
    run.start(args, envs, envs=envs, **parts)
    envs.reset(seed=run.seed)


def play(agent: Agent, args: Args, envs: Envs) -> Iterator[dict]:
    """The rows of greedy episodes, on training's own envs: a simulator may allow no others.

    Every env plays as many, since the first to end would favour short ones. Then training's episodes start anew.
    """
    envs = envs.twin or envs
    state = envs.state_dict()
    seed, sums, terms = copy.deepcopy((envs.seed, envs.sums, envs.terms))
    for first in range(0, args.eval_episodes, args.num_envs):
        envs.reset(seed=1_000_000 + first)
        result = envs.running.clone()
        over = envs.flags[0].clone()
        for _ in range(args.eval_max_steps):
            envs.step(agent.greedy(agent.obs_norm(envs.obs)))
            result = torch.where(over, result, envs.running)
            over |= envs.flags[0]
            if over.all():
                break
        envs.load_state_dict(state)  # a curriculum learns nothing from evaluation
        for total, _, success in result.T.tolist():
            yield {"charts/episodic_return": total} | ({"info/is_success": success} if envs.judged else {})
    envs.reset(seed=seed + args.num_envs)
    envs.sums.copy_(sums)
    for key, x in envs.terms.items():
        x.copy_(terms.get(key, 0))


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
