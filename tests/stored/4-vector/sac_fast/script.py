# /// script
# requires-python = ">=3.11"
# dependencies = [
#     "torch>=2.11", "gymnasium>=1.1", "numpy>=2", "tyro>=1", "wandb>=0.32", "threadpoolctl", "tqdm", "filelock",
#     "cloudpickle",
# ]
# ///
"""Soft Actor-Critic (Haarnoja et al., 2018, arxiv.org/abs/1812.05905), for Box actions.

    python sac_fast.py --compile
    python sac_fast.py --baseline
    python sac_fast.py --compile --env-id HalfCheetah-v4 --total-timesteps 1e6

To edit: networks are in Actor and QNetwork, losses in Agent. Each speed-up is marked SPEED, beside what it replaces.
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
import pickle
import random
import re
import shlex
import signal
import sys
import sysconfig
import tempfile
import threading
import time
import types
import warnings
import zipfile
import zlib
from ast import literal_eval
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, get_type_hints
from unittest import mock

import cloudpickle
import filelock
import gymnasium as gym
import numpy as np
import threadpoolctl
import torch
import torch.nn.functional as F
import tyro
from torch import Tensor, nn
from tqdm import tqdm

Stats = dict[str, Tensor]
_FILE = Path(globals().get("__file__", "notebook"))


@dataclasses.dataclass
class Args:
    env_id: str = "Pendulum-v1"  # a Gymnasium id, or my_module:MyEnv-v0
    env_kwargs: dict[str, Any] = dataclasses.field(default_factory=dict)  # for gym.make, as in '{"g": 9.81}'
    seed: int = 1  # seeds the weights, the noise and the envs
    total_timesteps: int = 15_000  # env steps, summed over the envs
    num_envs: int = 1  # envs stepped side by side
    hidden_sizes: tuple[int, ...] = (256, 256)  # layer widths of the actor and of each critic
    num_critics: int = 2  # Q-networks, whose lowest value is the target
    buffer_size: int = 1_000_000  # replay capacity, in transitions
    batch_size: int = 256  # transitions per gradient step
    learning_starts: int = 5_000  # env steps of random actions before the first update
    train_frequency: int = 1  # env steps between training rounds
    gradient_steps: int = 1  # updates per training round
    gamma: float = 0.99  # discount
    tau: float = 0.005  # Polyak rate of the target critics
    policy_lr: float = 3e-4  # learning rate of the actor
    q_lr: float = 1e-3  # learning rate of the critics and the temperature
    policy_frequency: int = 1  # critic updates per actor update
    target_network_frequency: int = 1  # critic updates per Polyak update
    autotune: bool = True  # tune the temperature, starting from 1
    alpha: float = 0.2  # the fixed temperature under --no-autotune
    bf16: bool = False  # run the hidden layers of the update in bfloat16; weights and the optimizer stay float32
    init_from: str | None = None  # start from the weights and normalisers of this run folder

    # Speed switches. Each changes the speed and nothing else.
    baseline: bool = False  # turn off every switch that is not named
    lerp: bool | None = None  # in-place Polyak averaging; on unless --baseline
    batched_values: bool | None = None  # all critics in one batched pass; on with --compile on a GPU
    lean_envs: bool | None = None  # step the envs without the vector env's bookkeeping; on unless --baseline
    keep_heap: bool | None = None  # stop glibc from handing freed memory back; on unless --baseline
    onednn: bool | None = None  # matmuls in oneDNN; on for layers of 256 or more on AMD CPUs with AVX-512
    fuse_thin: bool | None = None  # fuse biases and thin layers into their neighbours; on with --compile
    numpy_policy: bool | None = None  # act through NumPy; on with --compile, where that is faster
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
    log_every: int = 1_000  # env steps between loss rows; 0 means only at the end
    save_every: int = 50_000  # env steps between checkpoints; 0 means only at the end
    eval_every: int = 0  # env steps between greedy evaluations; 0 means only at the end
    eval_episodes: int = 20  # episodes per evaluation; 0 turns evaluation off
    eval_max_steps: int = 10_000  # where an evaluation episode is cut off
    capture_video: bool = False  # film the first episode of each evaluation
    track: bool = False  # log to wandb
    exp_name: str = _FILE.stem  # part of the run's name
    wandb_project_name: str = "briskrl"  # wandb project; $WANDB_PROJECT replaces this default
    wandb_entity: str | None = None  # wandb team or user
    wandb_group: str | None = None  # wandb group; $WANDB_RUN_GROUP, or else one for each setting

    def __post_init__(self) -> None:
        settle(self, counts="buffer_size train_frequency gradient_steps policy_frequency target_network_frequency")
        _require(self, 0, 1, "tau")
        _require(self, 0, 1e15, "learning_starts policy_lr q_lr alpha")
        _require(self, 1, 2**20, "batch_size")
        _require(self, 1, 1000, "num_critics")


def make_env(args: Args, **kwargs: Any) -> gym.Env:
    env = gym_make(args, **kwargs)
    if not isinstance(env.action_space, gym.spaces.Box):
        raise unsupported(env.action_space)
    return Adapter(env, rescale=True)  # flat float32 observations; the agent acts in [-1, 1]


def make_envs(args: Args) -> gym.vector.VectorEnv:
    return vectorize(functools.partial(make_env, args), args)


def mlp(*sizes: int) -> nn.Sequential:
    layers: list[nn.Module] = []
    for n_in, n_out in itertools.pairwise(sizes[:-1]):
        layers += [nn.Linear(n_in, n_out), nn.ReLU()]
    return _MLP(*layers, nn.Linear(sizes[-2], sizes[-1]))


class Actor(nn.Module):
    def __init__(self, args: Args, obs_dim: int, action_dim: int) -> None:
        super().__init__()
        self.net = mlp(obs_dim, *args.hidden_sizes, 2 * action_dim)

    def forward(self, obs: Tensor) -> tuple[Tensor, Tensor]:
        mean, log_std = self.net(obs).chunk(2, dim=-1)  # [B, A] each
        return mean, 3.5 * log_std.tanh() - 1.5  # log_std within [-5, 2]

    def sample(self, obs: Tensor) -> tuple[Tensor, Tensor]:
        mean, log_std = self(obs)
        return tanh_gaussian(mean, log_std, torch.randn(mean.shape, device=obs.device))


def tanh_gaussian(mean: Tensor, log_std: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
    """A squashed sample [B, A] and its log-probability [B]."""
    u = mean + log_std.exp() * noise
    log_normal = -0.5 * noise**2 - log_std - 0.5 * math.log(2 * math.pi)
    log_slope = 2 * (math.log(2) - u - F.softplus(-2 * u))  # log(1 - tanh(u)^2), finite where tanh saturates
    return u.tanh(), (log_normal - log_slope).sum(-1)


class QNetwork(nn.Module):
    has_own_state = False  # an attribute, which batching would take from the first critic

    def __init__(self, args: Args, obs_dim: int, action_dim: int) -> None:
        super().__init__()
        self.net = mlp(obs_dim + action_dim, *args.hidden_sizes, 1)

    def forward(self, obs: Tensor, action: Tensor) -> Tensor:
        return self.net(torch.cat([obs, action], dim=-1)).squeeze(-1)  # [B]

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name not in ("net", "training"):
            super().__setattr__("has_own_state", True)  # type: ignore[arg-type]


class Critics(nn.ModuleList):
    def __init__(self, args: Args, obs_dim: int, action_dim: int) -> None:
        super().__init__([QNetwork(args, obs_dim, action_dim) for _ in range(args.num_critics)])
        self.args = args
        if args.batched_values and not self._alike():
            _say_once("The critics aren't plain MLPs, so they run one by one, without --batched-values.")

    def forward(self, *inputs: Tensor) -> Tensor:
        """Each critic's values, [C, B]."""
        if self.args.batched_values and self._alike():  # SPEED: one matmul a layer, for all C
            return _batched_forward(self, *inputs)
        return torch.stack([critic(*inputs) for critic in self])

    def first(self, *inputs: Tensor) -> Tensor:
        return self[0](*inputs)

    def weights(self) -> dict[str, Tensor]:
        return _stacked_weights(self)

    def _alike(self) -> bool:
        """Whether the first critic's code, on another's weights, is that other critic."""
        hidden = [nn.Linear, nn.ReLU] * len(self.args.hidden_sizes)
        plain = _unedited(self, [QNetwork, _MLP, *hidden, nn.Linear])
        return plain and not any(q.has_own_state or q._buffers for q in self)


class Agent(nn.Module):
    def __init__(self, args: Args, obs_space: Any, action_space: Any) -> None:
        super().__init__()
        self.args, self.action_dim = args, action_space.shape[0]
        self.actor = Actor(args, obs_space.shape[0], self.action_dim)
        self.critics = Critics(args, obs_space.shape[0], self.action_dim)
        self.target_critics = copy.deepcopy(self.critics).requires_grad_(False)
        self.log_alpha = nn.Parameter(torch.tensor(1.0 if args.autotune else args.alpha).log())
        self.actor_optimizer = Adam(args, self.actor.parameters(), args.policy_lr)
        self.critic_optimizer = Adam(args, self.critics.parameters(), args.q_lr)
        self.alpha_optimizer = Adam(args, [self.log_alpha], args.q_lr)
        self.register_load_state_dict_pre_hook(_upgrade_format_1)

    def explore(self, obs: Tensor) -> Tensor:
        mean, log_std = self.actor(obs)
        return (mean + log_std.exp() * torch.randn_like(mean)).tanh()

    def greedy(self) -> Callable[[np.ndarray], np.ndarray]:
        """The evaluation policy for one episode: observations [N, O] to actions [N, A]."""
        return on_host(lambda obs: self.actor(obs)[0].tanh(), self.args.device)

    def critic_loss(self, batch: Batch) -> tuple[Tensor, Stats]:
        with torch.no_grad():
            next_action, next_log_prob = self.actor.sample(batch.next_obs)
            next_q = self.target_critics(batch.next_obs, next_action).amin(0)  # [B]
            next_value = next_q - self.log_alpha.exp() * next_log_prob
            target = batch.reward + self.args.gamma * (1 - batch.terminated) * next_value
        q = self.critics(batch.obs, batch.action)  # [C, B]
        losses = (q - target).square().mean(1)  # [C]
        stats = {f"qf{i + 1}_values": q[i].mean() for i in range(len(q))} | {"qf_loss": losses.mean()}
        return losses.sum(), stats | {f"qf{i + 1}_loss": losses[i] for i in range(len(q))}

    def actor_loss(self, batch: Batch) -> tuple[Tensor, Stats]:
        action, log_prob = self.actor.sample(batch.obs)
        alpha = self.log_alpha.detach().exp()
        loss = (alpha * log_prob - self.critics(batch.obs, action).amin(0)).mean()
        return loss, {"actor_loss": loss, "alpha": alpha, "entropy": -log_prob.detach().mean()}

    def alpha_loss(self, entropy: Tensor) -> tuple[Tensor, Stats]:
        loss = self.log_alpha.exp() * (entropy + self.action_dim)  # the target entropy is -action_dim
        return loss, {"alpha_loss": loss}

    def update(self, replay: Replay, train_actor: bool, move_targets: bool) -> Stats:
        """One gradient step. --compile makes all of it one graph."""
        batch = replay.sample(self.args.batch_size)
        critic_loss, stats = self.critic_loss(batch)
        self.critic_optimizer.zero_grad()
        critic_loss.backward()
        self.critic_optimizer.step()
        if train_actor:
            actor_loss, actor_stats = self.actor_loss(batch)
            stats |= actor_stats
            self.actor_optimizer.zero_grad()
            actor_loss.backward(inputs=_trained_by(self.actor_optimizer))  # the critics need no gradient
            self.actor_optimizer.step()
            if self.args.autotune:
                alpha_loss, alpha_stats = self.alpha_loss(stats["entropy"])
                stats |= alpha_stats
                self.alpha_optimizer.zero_grad()
                alpha_loss.backward()
                self.alpha_optimizer.step()
        if move_targets:
            polyak(self.critics, self.target_critics, self.args)
        for optimizer in (self.critic_optimizer, self.actor_optimizer, self.alpha_optimizer):
            optimizer.zero_grad()  # SPEED: a gradient that outlives the graph is copied out of it
        return _detached(stats)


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


class Batch(NamedTuple):
    obs: Tensor  # [B, O]
    action: Tensor  # [B, ...]
    reward: Tensor  # [B]
    next_obs: Tensor  # [B, O], the true final observation where an episode ended
    terminated: Tensor  # [B], 0 at a time limit, which therefore bootstraps


class Replay:
    """A ring of transitions on the device, one row each, so that a batch is one gather and a write is one copy."""

    def __init__(self, args: Args, obs_space: Any, action_space: Any) -> None:
        self.shapes = [obs_space.shape, action_space.shape, (), obs_space.shape, ()]  # of Batch's fields
        self.widths = [math.prod(shape) for shape in self.shapes]
        self.rows = allocate((args.buffer_size, sum(self.widths)), torch.float32, args.device)
        self.size = torch.zeros((), dtype=torch.long, device=args.device)  # a tensor, or graphs would freeze it
        self.count = 0
        self.pending: list[tuple[np.ndarray, ...]] = []

    def add(self, *fields: np.ndarray) -> None:
        """Queue Batch's fields for N envs. They can be sampled after the next flush."""
        self.pending.append(fields)
        if len(self.pending) == 1000:
            self.flush()

    def flush(self) -> None:
        if not self.pending:
            return
        columns = [np.array(field).reshape(-1, width) for field, width in zip(zip(*self.pending), self.widths)]
        rows, self.pending = np.concatenate(columns, axis=1, dtype=np.float32), []
        capacity = self.rows.shape[0]
        while len(rows):  # a second round where the ring wraps
            start = self.count % capacity
            fit, rows = rows[: capacity - start], rows[capacity - start :]
            if self.rows.is_cpu:  # SPEED: NumPy's slicing and copying cost less than torch's
                self.rows.numpy()[start : start + len(fit)] = fit
            else:
                self.rows[start : start + len(fit)].copy_(torch.from_numpy(fit), non_blocking=self.rows.is_cuda)
            self.count += len(fit)
        self.size.fill_(min(self.count, capacity))

    def sample(self, batch_size: int) -> Batch:
        draw = torch.randint(2**31 - 1 if self.rows.is_mps else 2**62, (batch_size,), device=self.rows.device)
        columns = self.rows[draw % self.size].split(self.widths, dim=1)
        return Batch(*[column.reshape(batch_size, *shape) for column, shape in zip(columns, self.shapes)])

    def state_dict(self) -> dict[str, Any]:
        self.flush()
        return {"rows": filled(self.rows, self.count), "count": self.count}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.rows[: len(state["rows"])], self.count = state["rows"], state["count"]
        self.size.fill_(len(state["rows"]))


def _warn_of_waste(args: Args) -> None:
    if args.total_timesteps <= args.learning_starts:
        _say("warning: --total-timesteps isn't above --learning-starts, so this run will make no update.")
    cpu = torch.cpu.get_capabilities()
    if args.bf16 and args.device == "cpu" and not (cpu.get("avx512_bf16") or cpu.get("bf16")):
        _say("This CPU has no bf16 instructions, so --bf16 will be far slower than float32.")


def train(args: Args) -> Agent:
    _warn_of_waste(args)
    with Run(args) as run:
        envs = run.envs
        agent = Agent(args, envs.obs_space, envs.action_space).to(args.device)
        replay = Replay(args, envs.obs_space, envs.action_space)
        explore, update = fast_policy(agent.explore, args), fast_update(agent.update, args)
        obs = run.start(agent=agent, replay=replay)

        for step in run.steps():
            if step < args.learning_starts:
                action = np.random.uniform(-1, 1, (args.num_envs, agent.action_dim)).astype(np.float32)
            else:
                action = explore(obs)
            next_obs, reward, terminated, truncated, new_obs = envs.step(action)
            replay.add(obs, action, reward, next_obs, terminated)
            obs = new_obs

            for t in range(step + 1, step + args.num_envs + 1):  # frequencies count env steps
                if t > args.learning_starts and t % args.train_frequency == 0:
                    replay.flush()
                    for _ in range(args.gradient_steps):
                        run.updates += 1
                        train_actor = run.updates % args.policy_frequency == 0
                        move_targets = run.updates % args.target_network_frequency == 0
                        run.stats |= update(replay, train_actor, move_targets)
    return agent


TOOLS = {  # what check, load and the other tools can't work out; training reads none of it
    "algorithm": "sac",
    "size": "full",
    "switches": "lerp batched_values lean_envs keep_heap onednn fuse_thin numpy_policy compile cudagraphs",
    "greedy": lambda agent, obs: agent.actor(obs)[0].tanh(),
    "sample": lambda agent, obs: agent.explore(obs),
    "q_values": lambda agent, obs, action: agent.critics(obs, action),
}


# -------- The optimizer, and the batching of the critics. --------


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


def _batched_forward(critics: nn.ModuleList, *inputs: Tensor) -> Tensor:
    """torch.stack([q(*inputs) for q in critics]), as the first critic's code on stacked weights."""

    def run(weights: dict[str, Tensor]) -> Tensor:
        return torch.func.functional_call(critics[0], weights, inputs)

    return torch.vmap(run)(_stacked_weights(critics))


def _stacked_weights(critics: nn.ModuleList) -> dict[str, Tensor]:
    """Each parameter of a critic by name, [C, ...]."""
    each = [dict(q.named_parameters()) for q in critics]
    return {name: torch.stack([weights[name] for weights in each]) for name in each[0]}


def _unedited(critics: nn.ModuleList, layers: Sequence[type]) -> bool:
    """Whether each critic is just these modules, with biases, and no hook or patch that batching would skip."""
    modules = [module for q in critics for module in q.modules()]
    for module in modules:
        patched = not isinstance(module.forward, types.MethodType)
        hooked = module._forward_hooks or module._forward_pre_hooks or module._backward_hooks
        if patched or hooked or module._backward_pre_hooks or (type(module) is nn.Linear and module.bias is None):
            return False
    return [type(module) for module in modules] == list(layers) * len(critics)


# ======== The algorithm ends here. The rest is the same in every script. ========
# -------- Speed: compiling, CUDA graphs and acting. --------


class Adam(Optimizer):
    """The Optimizer above, with a step count and a fixed clipping norm."""

    def __init__(
        self, args: Args, params: Iterable[Tensor], lr: float, eps: float = 1e-8, max_norm: float = 0.0, **more: Any
    ) -> None:
        super().__init__(params, lr, eps=eps, **more)
        self.args = args
        self.max_norm = max_norm
        self.t = nn.Buffer(self.bias1.long())  # 0

    def step(self, max_norm: float | None = None) -> None:
        self.t.add_(1)
        super().step(self.max_norm if max_norm is None else max_norm)

    def minimize(self, loss: Tensor, stats: Stats) -> Stats:
        self.descend(loss, self.max_norm)
        return _detached(stats)

    def set_lr(self, lr: float) -> None:
        self.lr.fill_(lr)

    @functools.cached_property
    def eager(self) -> torch.optim.Adam:
        """torch's Adam on the same rate and moments, for its schedulers. Training never steps it."""
        adam = torch.optim.Adam(self.params, self.lr, self.betas, self.eps)
        sizes = [p.numel() for p in self.params]
        for p, m, v in zip(self.params, self.m.split(sizes), self.v.split(sizes)):
            adam.state[p] = {"step": self.t.float().cpu(), "exp_avg": m.view_as(p), "exp_avg_sq": v.view_as(p)}
        return adam


def _detached(stats: Stats) -> Stats:
    return {name: value.detach() for name, value in stats.items()}


def fast_update(fn: Callable, args: Args, **options: object) -> Callable:
    """A function of tensors, as fast as the switches allow."""
    fn = speed_up(fn, args, **options)
    if getattr(args, "bf16", False):  # no cache, as weights change within an update
        fn = torch.autocast(args.device.split(":")[0], torch.bfloat16, cache_enabled=False)(fn)
    return fn


def fast_policy(fn: Callable, args: Args) -> Callable:
    """A function of tensors, as the fastest function of NumPy arrays that the switches allow."""
    global _device
    _device = args.device
    in_numpy = NumpyPolicy(fn)  # SPEED: on a few observations NumPy beats torch, and a GPU's launches too
    if args.device != "cpu" or args.cudagraphs:
        fn = speed_up(fn, args)
    in_torch = on_host(fn, "cpu" if args.cudagraphs else args.device)  # a graph copies its own arguments

    def beside_a_gpu(*arrays: np.ndarray) -> Any:
        with contextlib.suppress(RuntimeError, TypeError):  # what mixing devices raises
            return in_numpy(*arrays)
        _say_once("This policy reads tensors on the GPU, so it acts there. --no-numpy-policy spares it the attempt.")
        return in_torch(*arrays)

    if not args.numpy_policy:
        return in_torch
    return in_numpy if args.device == "cpu" else beside_a_gpu


def on_host(fn: Callable, device: str) -> Callable:
    """A function of tensors, as one of NumPy arrays. On a GPU, only the last copy back waits."""
    cuda = torch.cuda.is_initialized()  # elsewhere, a copy that doesn't block may read freed memory

    @torch.no_grad()
    def call(*arrays: np.ndarray) -> Any:
        out = fn(*[torch.as_tensor(array).to(device, non_blocking=cuda) for array in arrays])
        if isinstance(out, Tensor):
            return out.cpu().numpy()
        early = [x.to("cpu", non_blocking=cuda, copy=True) for x in out[:-1]]
        return tuple(x.numpy() for x in [*early, out[-1].cpu()])

    return call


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


class CudaGraphs:
    """Keeps tensor arguments at fixed addresses, with a CudaGraph for each value of the rest unless fn has its own."""

    def __init__(self, fn: Callable, capture: bool = True) -> None:
        self.fn = fn
        self.capture = capture
        self.graphs: dict = {}

    def __call__(self, *inputs: Any) -> Any:
        key = tuple(x.shape if isinstance(x, Tensor) else x for x in inputs)
        if key not in self.graphs:
            slots = [x.clone() if isinstance(x, Tensor) else x for x in inputs]
            call = functools.partial(self.fn, *slots)
            self.graphs[key] = (CudaGraph(call) if self.capture else call, slots)
        graph, slots = self.graphs[key]
        for slot, x in zip(slots, inputs):
            if isinstance(x, Tensor):
                slot.copy_(x)
        return graph()


class NumpyPolicy:
    """A function of tensors, as one of NumPy arrays whose MLPs compute in NumPy."""

    def __init__(self, fn: Callable) -> None:
        self.fn = fn

    def __call__(self, *arrays: np.ndarray) -> Any:
        global _acting_in_numpy
        had_grad = torch.is_grad_enabled()
        _acting_in_numpy = True
        torch._C._set_grad_enabled(False)  # private: torch.no_grad() takes as long as two layers
        try:
            out = self.fn(*map(torch.from_numpy, arrays))
            return out.numpy() if isinstance(out, Tensor) else tuple(map(Tensor.numpy, out))
        finally:
            _acting_in_numpy = False
            torch._C._set_grad_enabled(had_grad)

    # Training uses none of the rest. It stays for programs that do.
    OPS: dict[str, str] = {}

    def trace(self, arrays: tuple) -> None:
        """Does nothing: the policy's Python runs at every call."""

    @staticmethod
    def in_torch(op: Callable, *inputs: Any, **kwargs: Any) -> Any:
        out = op(*NumpyPolicy.tensors(inputs), **NumpyPolicy.tensors(kwargs))
        return out.numpy() if isinstance(out, Tensor) else out

    @staticmethod
    def tensors(x: Any) -> Any:
        return torch.utils._pytree.tree_map_only(np.ndarray, torch.from_numpy, x)


_acting_in_numpy = False


class _MLP(nn.Sequential):
    """An nn.Sequential that computes in NumPy for an array or a NumpyPolicy, and ends in float32 under --bf16."""

    def forward(self, x: Any) -> Any:
        if isinstance(x, np.ndarray):
            for layer in self._modules.values():
                x = numpy_forward(layer, x)
            return x
        if _acting_in_numpy and not torch.is_grad_enabled():
            return torch.from_numpy(self.forward(x.numpy()))
        if not torch.is_autocast_enabled(x.device.type):
            return super().forward(x)
        *hidden, output = self
        for layer in hidden:
            x = layer(x)
        with torch.autocast(x.device.type, enabled=False):  # in bf16 a value near 1,000 would move in steps of 4
            return output(x.float())

    def __prepare_scriptable__(self) -> nn.Module:  # for torch.jit.script
        return nn.Sequential(*self)


_device = "cpu"  # where the policy's weights are
_ZERO = np.zeros((), np.float32)  # NumPy would convert a plain 0 at every call


def numpy_forward(net: Any, x: np.ndarray) -> np.ndarray:
    """net(x). Any but a stock layer runs in torch, so an edit is slower, and followed."""
    edited = net._forward_hooks or net._forward_pre_hooks or "forward" in net.__dict__
    kind = None if edited else type(net)
    if kind is nn.ReLU:
        return np.maximum(x, _ZERO)
    if kind is nn.Tanh:
        return np.tanh(x)
    if kind is nn.Linear and (bias := net._parameters.get("bias")) is not None:
        weight = net._parameters["weight"]  # net.weight would take as long as the product
        version = _device == "cpu" or weight._version + bias._version + CudaGraph.replays
        weight, bias = _as_numpy(net, weight.data_ptr(), bias.data_ptr(), version)
        return x.dot(weight) + bias
    if kind is _MLP:
        return net.forward(x)
    with torch.no_grad():
        return net(torch.as_tensor(x, device=_device)).cpu().numpy()


@functools.lru_cache
def _as_numpy(layer: nn.Linear, *key: int) -> tuple[np.ndarray, np.ndarray]:
    """The weights: live views on a CPU, and copies from a GPU. A new `key` renews them."""
    weight = layer.weight.detach().cpu().numpy().T  # [in, out]
    bias = layer.bias.detach().cpu().numpy()[None]  # [1, out], as broadcasting would take longer than the sum
    return weight, bias


def has_onednn(device: str) -> bool:
    """Whether torch can hand this CPU's matmuls to oneDNN, and keep them in float32."""
    cpu = torch.cpu.get_capabilities()
    return device == "cpu" and bool(cpu.get("avx512_bf16")) and not cpu.get("amx_bf16")


def _onednn_gains(args: Args) -> bool:
    """On AMD, oneDNN uses AVX-512 and torch's usual MKL doesn't. Its calls cost more, so small matmuls lose."""
    amd = "AMD" in torch.cpu.get_capabilities().get("cpu_name", "")
    wide = max(args.hidden_sizes, default=0) >= 256
    return amd and wide and has_onednn(args.device) and not args.baseline


@contextlib.contextmanager
def onednn_matmuls(device: str) -> Iterator[None]:
    """SPEED: allowing bf16 is torch's only way to pick oneDNN, which without AMX stays in float32."""
    matmul: Any = torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
    previous = matmul.fp32_precision
    matmul.fp32_precision = "bf16"
    try:
        x = torch.full((256, 256), 1 + 2**-20)  # fewer bits would round this to 1
        if not has_onednn(device) or not torch.equal(x @ torch.eye(256), x):
            raise UserError("oneDNN would round float32 here. Add --no-onednn, or to a mini --baseline.")
        yield
    finally:
        matmul.fp32_precision = previous


def thin_matmuls_as_loops() -> Callable:
    """The pass behind --fuse-thin, for a program that applies it itself."""
    return _rewrite_linears


# -------- Environments and evaluation. --------


def gym_make(args: Args, **kwargs: Any) -> gym.Env:
    if ":" in args.env_id and os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    mend = (
        "Check --env-id and --env-kwargs, install what the env needs, and write a package's env as package:Name. "
        "Atari games train in ppo_atari_fast.py and dqn_atari_fast.py, and vector envs in ppo_vector.py."
    )
    own = _literal(repr(args.env_kwargs), args.env_kwargs)  # a copy, since an env may change what it is given
    with explain(f"Can't make {args.env_id}", mend):
        return gym.make(args.env_id, **own | kwargs)


class Adapter(gym.Wrapper):
    """Gives the agent flat observations and flat, zero-based actions, and the env only actions inside its space."""

    def __init__(self, env: Any, rescale: bool = False, flatten: bool = True, units: Any = None) -> None:
        """`rescale` maps [-1, 1] to the bounds. `units` is a function that gives a Box another centre and radius."""
        if isinstance(env, gym.vector.VectorEnv):
            raise UserError("That is a vector env. Use ppo_vector.py or sac_vector.py.")
        seen = env.observation_space
        space = self.space = env.action_space
        super().__init__(env)
        self.metadata = env.metadata | {"spaces": {"observation_space": str(seen), "action_space": str(space)}}
        if flatten:
            with explain(f"{seen} has no fixed size", "Give it one with TransformObservation in make_env."):
                shape = (gym.spaces.flatdim(seen),)
            self.observation_space = gym.spaces.Box(-np.inf, np.inf, shape)
            if not isinstance(seen, gym.spaces.Box) or seen.shape != shape:
                self.env = gym.wrappers.FlattenObservation(env)
        self.obs_dtype = self.observation_space.dtype
        self.rescale = rescale
        self.first = None  # of a Discrete space's actions
        if isinstance(space, gym.spaces.Discrete):
            self.first = int(space.start)
            self.action_space = gym.spaces.Discrete(space.n)
            return
        self.action_space = gym.spaces.Box(-1, 1, (space.low.size,))
        if rescale:
            low, high = bounds = np.array([space.low, space.high], float)
            if abs(bounds).max() > 1e18:
                raise UserError(f"Actions need finite bounds, not {space}. Bound them, or use ppo_fast.py.")
            self.centre = (high + low) / 2
            self.radius = (high - low) / 2
        elif units:
            self.centre, self.radius = units(space)
            self.rescale = bool(np.any(self.centre) or np.any(self.radius != 1))
            if self.rescale:
                _say_once(f"Rescaling the policy's actions to {space}. --no-rescale-actions only clips them.")

    def reset(self, **kwargs: Any) -> tuple:
        obs, info = self.env.reset(**kwargs)
        return np.array(obs, self.obs_dtype), info  # a copy, as some envs reuse their array

    def step(self, action: Any) -> tuple:
        space = self.space
        if self.first is not None:
            action = int(action) + self.first
        else:
            action = action.reshape(space.shape)
            if self.rescale:
                action = self.centre + self.radius * action
            if space.dtype.kind != "f":
                action = action.round()
            action = np.asarray(np.minimum(np.maximum(action, space.low), space.high), space.dtype)
        obs, reward, terminated, truncated, info = self.env.step(action)
        if type(reward) is not float:
            reward = np.asarray(reward, float).item()  # some envs give an array of one
        return np.array(obs, self.obs_dtype), reward, bool(terminated), bool(truncated), info


def vectorize(make: Callable, args: Args) -> gym.vector.VectorEnv:
    if args.async_envs:
        envs: Any = _Workers(make, args)
    else:
        envs = gym.vector.SyncVectorEnv([make] * args.num_envs, autoreset_mode="SameStep")
    if "NormalizeObservation" in envs.call("__str__")[0]:
        _say("NormalizeObservation's statistics won't be saved. Use PPO's --norm-obs, or buffers in the Agent.")
    return envs


class _Workers(gym.vector.AsyncVectorEnv):
    """Each env in a process from a fresh server: a fork of this one would inherit its threads' locks."""

    def __init__(self, make: Callable, args: Args) -> None:
        self.processes: list = []
        if "forkserver" not in multiprocessing.get_all_start_methods():
            raise UserError("--async-envs needs Linux or macOS. Drop it.")
        specs: list = [copy.copy(spec) for name, spec in gym.registry.items() if name.startswith(args.env_id)]
        for spec in specs:  # the workers don't run the main program, so what it has registered travels by value
            if isinstance(spec.entry_point, str):
                spec.entry_point = gym.envs.registration.load_env_creator(spec.entry_point)
        starts = [functools.partial(_start_worker, make, args, specs, os.getpid(), i) for i in range(args.num_envs)]
        multiprocessing.set_forkserver_preload(["torch", "gymnasium"])
        cloudpickle.register_pickle_by_value(sys.modules[__name__])
        with mock.patch.multiple(sys.modules["__main__"], create=True, __spec__=None, __file__=None), self._watched():
            super().__init__(starts, context="forkserver", autoreset_mode="SameStep")
        self.error_queue.get = functools.partial(self.error_queue.get, timeout=5)  # type: ignore[method-assign]

    def step(self, actions: Any) -> Any:
        with self._watched():
            return super().step(actions)

    @contextlib.contextmanager
    def _watched(self) -> Iterator:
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


def _start_worker(make: Callable, args: Args, specs: list, parent: int, index: int) -> gym.Env:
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

    def __init__(self, args: Args, log: Callable) -> None:
        self.vector = _unseeding(make_envs)(args)
        self.log = log
        self.count = 0
        self.obs_space: Any = self.vector.single_observation_space
        self.action_space = self.vector.single_action_space
        self.discrete = isinstance(self.action_space, gym.spaces.Discrete)
        self.lean = self.vector.envs if args.lean_envs and isinstance(self.vector, gym.vector.SyncVectorEnv) else []
        if not self.lean and self.vector.metadata.get("autoreset_mode") == gym.vector.AutoresetMode.NEXT_STEP:
            raise UserError("This vector env resets on the next step. Use ppo_vector.py or sac_vector.py.")
        for env in getattr(self.vector, "envs", []):
            env.reset = _unseeding(env.reset)
        self.recorded = hasattr(self.vector, "call") and self.vector.call("has_wrapper_attr", "episode_lengths")[0]
        self.returns = [0.0] * args.num_envs
        self.lengths = [0] * args.num_envs
        self.recent: deque = deque(maxlen=20)  # returns
        self.successes: deque = deque(maxlen=100)
        self.judged = False  # whether any episode has said if it succeeded
        self.info: dict = {}  # the vector env's; empty under --lean-envs

    def step(self, action: np.ndarray) -> tuple:
        """Returns next_obs, reward, terminated, truncated, and the observation to act on, which follows any reset."""
        if not self.discrete and math.isnan(np.vdot(action, action)):  # faster than isnan().any()
            raise self.not_finite("action", action)
        if self.lean:  # SPEED: the vector env spends longer on batching and infos than a simple env does on its step
            *fields, infos = zip(*[env.step(action[i]) for i, env in enumerate(self.lean)])
            obs, reward, terminated, truncated = map(np.array, fields)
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
                if self.lean:
                    info = dict(infos[i])  # the reset may reuse it
                    obs[i], _ = self.lean[i].reset()
                    self._log_episode(i, info)
                else:
                    self._log_episode(i, _info_of(i, self.info.get("final_info", {})))
                    next_obs[i] = self.info["final_obs"][i]
        if not math.isfinite(np.vdot(obs, next_obs)):  # a NaN in either shows
            raise self.not_finite("observation", action)
        return next_obs, reward, terminated, truncated, obs

    def _log_episode(self, i: int, info: dict) -> None:
        if "episode" not in info and self.recorded and self.vector.get_attr("episode_lengths")[i]:
            return  # the env's own recorder is still counting after the reset: only a life was lost
        row = _episode_row(self.returns[i], self.lengths[i], info)
        self.returns[i] = 0.0
        self.lengths[i] = 0
        self.recent.append(row["charts/episodic_return"])
        self.successes.append(row.get("info/is_success", 0))  # an episode that doesn't say has failed
        self.judged |= "info/is_success" in row
        if self.judged:
            row["charts/success_rate"] = np.mean(self.successes)
        self.log(row)

    def not_finite(self, what: str, action: np.ndarray) -> UserError:
        if not np.isfinite(action).all():
            return UserError(f"Training diverged: NaN in the action at step {self.count}. Lower the learning rate.")
        return UserError(f"The env gave a NaN or infinite {what} at step {self.count}. Fix it, then --resume.")


def _info_of(i: int, infos: dict) -> dict:
    """One env's part of a vector env's info, where the mask _key says which envs gave key."""
    given = {key: x for key, x in infos.items() if f"_{key}" in infos and infos[f"_{key}"][i]}
    return {key: _info_of(i, x) if isinstance(x, dict) else x[i] for key, x in given.items()}


def _episode_row(total: float, length: int, info: dict) -> dict:
    """An episode's return and length, and each finite number in its last info."""
    inner = info.get("episode")
    if isinstance(inner, dict) and {"r", "l"} <= inner.keys():  # recorded before any reward wrapper
        total = np.asarray(inner["r"]).item()
        length = np.asarray(inner["l"]).item()
    row = {"charts/episodic_return": total, "charts/episodic_length": length}
    for key, x in ({"is_success": info.get("success")} | info).items():
        if isinstance(x, np.ndarray | np.generic | Tensor) and math.prod(x.shape) == 1:
            x = x.item()
        if isinstance(x, int | float) and math.isfinite(x):
            row[f"info/{key}"] = float(x)
    return row


def evaluate(agent: Agent, args: Args, video: Path | None = None) -> list[float]:
    """Greedy returns on a new env with fixed seeds. Training's random state is left as it was."""
    return [row["charts/episodic_return"] for row in _play(agent, args, video)]


def _play(agent: Agent, args: Args, video: Path | None) -> list[dict]:
    rows = []
    with contextlib.ExitStack() as stack:
        stack.callback(set_random_state, random_state(args.device), args.device)
        for module in agent.modules():
            stack.callback(setattr, module, "training", module.training)
        seed_everything(0)
        env = stack.enter_context(_Film(args, video) if video else make_env(args))
        agent.eval()
        for episode in range(args.eval_episodes):
            policy = agent.greedy()
            obs, _ = env.reset(seed=1_000_000 + episode)
            rewards: list[float] = []
            over = False
            while not over:
                obs, reward, terminated, truncated, info = env.step(policy(obs[None])[0])
                rewards.append(float(reward))
                over = terminated or truncated
                if over and "episode" not in info and env.has_wrapper_attr("episode_lengths"):
                    obs, _ = env.reset()
                    over = not env.get_wrapper_attr("episode_lengths")  # or only a life was lost
                over |= len(rewards) == args.eval_max_steps
            rows.append(_episode_row(sum(rewards), len(rewards), info))
    return rows


class _Film(gym.Wrapper):
    """Streams the first episode to a file, frame by frame."""

    def __init__(self, args: Args, folder: Path) -> None:
        import imageio

        super().__init__(make_env(args, render_mode="rgb_array"))
        folder.mkdir(parents=True, exist_ok=True)
        fps = self.metadata.get("render_fps", 30)
        self.writer = imageio.get_writer(folder.resolve() / "rl-video-episode-0.mp4", fps=fps, macro_block_size=2)
        self.episodes = 0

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
                raise UserError("This env can't be open twice. Drop --eval-every: the end is evaluated.") from error


# -------- The run, then its signals, its log and its folder. --------


class Run(contextlib.ExitStack):
    """Counts a run's steps, and logs, evaluates and saves on the way. However its `with` block ends, it saves."""

    FORMAT = 2

    def __init__(self, args: Args) -> None:
        super().__init__()
        self.args = args
        self.began = time.time()
        self.updates = 0
        self.saved_step = 0
        self.stats: dict = {}
        self.wandb: Any = None
        self.signals = _Signals()
        self.group = re.sub(r"[^\w.+-]", "_", f"{args.env_id}__{args.exp_name}-{mode(args)}")
        self.name = f"{self.group}__{args.seed}__{int(self.began * 1000)}"
        self.dir = Path(args.run_dir or f"runs/{self.name}")
        prepare_machine(args)
        _try_evaluation(args)
        seed_everything(args.seed)
        self.envs = Envs(args, self.log)
        self.callback(self.envs.vector.close)

    def start(self, **parts: Any) -> np.ndarray:
        """Open the run folder, restore `parts` if it holds a checkpoint, and return the first observations."""
        args = self.args
        envs = self.envs
        optimizers = {name: x for name, x in vars(parts["agent"]).items() if isinstance(x, torch.optim.Optimizer)}
        self.parts: dict = parts | optimizers  # the agent's state_dict() lacks those
        config = _as_json(dataclasses.asdict(args)) | envs.vector.metadata.get("spaces", {})
        resumes = (self.dir / "checkpoint.pt").exists()
        if args.onednn:
            self.enter_context(onednn_matmuls(args.device))
        if args.init_from and not resumes:
            _init_from(Path(args.init_from), parts, config)
        with explain(f"Can't use {self.dir}", "Choose a --run-dir that is writable and not in use."):
            self.dir.mkdir(parents=True, exist_ok=True)
            self.enter_context(filelock.FileLock(self.dir / ".lock", timeout=0))
        old = _earlier_config(self.dir, args, config)
        if resumes:
            self.load()
        fresh = envs.count == 0 and args.num_envs <= 1000  # env i gets seed + i, so each --seed owns 1,000
        obs, _ = envs.vector.reset(seed=1000 * args.seed % 2**31 if fresh else _mix(args.seed, envs.count))
        if not np.isfinite(obs).all():
            raise envs.not_finite("observation", np.zeros(1))
        self.evaluated_step = _trim_log(self.dir, self.saved_step, old.get("total_timesteps", math.inf))

        modules = _sibling_modules()
        for name, checksum in old.get("modules", {}).items():
            if modules.get(name, checksum) != checksum and name not in ("__main__", "__mp_main__", __name__):
                _say(f"warning: the module {name} has changed since this run began.")
        config |= {
            "mode": mode(args),
            "run_name": old.get("run_name", self.name),
            "wandb_id": old.get("wandb_id"),
            "env_kwargs_typed": repr(args.env_kwargs),
            "modules": modules | old.get("modules", {}),  # an edit stays on record
        }
        config |= {f"{m.__name__}_version": str(m.__version__) for m in (torch, gym, np)}
        trains = envs.count < args.total_timesteps  # a run that trains nothing rewrites nothing
        if args.track and (trains or self.evaluated_step < envs.count):
            self.track(config if trains else config | old)
        if trains:
            _write_record(self.dir, config, self.saved_step)
        if self.wandb and SOURCE:
            self.wandb.save(self.dir / "script.py", self.dir, glob=False)
        self.file = self.enter_context((self.dir / "metrics.jsonl").open("ab", buffering=0))
        self.signals.catch(self)
        self.push(self._save_and_stop)
        print(f"{self.dir}: {mode(args)} on {args.device}, from step {envs.count}", flush=True)
        return obs

    def _save_and_stop(self, kind: Any, error: Any, traceback: Any) -> None:
        try:
            with self.signals.held():
                if self.envs.count > self.saved_step:
                    self.save()
        except UserError as refusal:
            if error is None:
                raise
            _say(f"Not saved, so any earlier checkpoint stays. {str(refusal).splitlines()[0]}")
        if self.saved_step and (error or self.signals.number):
            _say(f"Saved at step {self.saved_step}. Continue with --run-dir {shlex.quote(str(self.dir))} --resume")
        self.signals.obey()  # it may have killed the compiler or the output's reader, whose errors are then no news
        if self.args.compile and isinstance(error, torch._dynamo.exc.BackendCompilerFailed):
            cause = re.search(".*error:.*", str(error))  # the C++ compiler's, amid its command lines
            mend = "Check the compiler, and keep Python and TORCHINDUCTOR_CACHE_DIR on usable paths without spaces."
            with explain("Compiling failed", mend):
                raise RuntimeError(cause[0] if cause else error)

    def track(self, config: dict) -> None:
        """Join the caller's wandb run, or start or continue our own, in a group with this setting's other seeds."""
        args = self.args
        setting = [config.get(name) for name in [*hyperparameters(args), "total_timesteps"] if name != "seed"]
        group = os.getenv("WANDB_RUN_GROUP", f"{self.group}__{zlib.crc32(repr(setting).encode() + SOURCE):x}")
        with explain("wandb can't start", "Run wandb login, or set WANDB_MODE=offline."):
            import wandb

            callers = wandb.run
            self.wandb = callers or wandb.init(
                project=args.wandb_project_name,
                entity=args.wandb_entity,
                group=args.wandb_group or group,
                name=os.getenv("WANDB_NAME", config["run_name"]),
                id=config["wandb_id"],
                resume="allow",
                dir=self.dir,
            )
        if not callers:  # 255 is what wandb itself reports for a run that Ctrl-C has stopped
            self.push(lambda _, error, __: self.wandb.finish(255 if self.signals.number else int(error is not None)))
        config["wandb_id"] = self.wandb.id
        config["wandb_run"] = self.wandb.project, self.wandb.group, self.wandb.name
        self.wandb.config.update(config, allow_val_change=True)
        self.wandb.define_metric("*", step_metric="global_step")  # wandb's own step can't go back after a resume

    def steps(self) -> Iterator[int]:
        """Yields the env step count until training is over. Logs, evaluates and saves between iterations."""
        args = self.args
        envs = self.envs
        bar = self.enter_context(tqdm(total=args.total_timesteps, initial=envs.count, unit=" steps", disable=None))
        self.last_report = (envs.count, time.time())
        chores: list = [
            (100, lambda: bar.update(envs.count - bar.n)),
            (args.log_every, lambda: self.report(bar)),
            (args.eval_every, self.evaluate),
            (args.save_every, self.save),
        ]
        due = 0  # no chore falls before this step
        while (step := envs.count) < args.total_timesteps:
            self.signals.obey()
            yield step
            if due <= envs.count < args.total_timesteps:
                for every, chore in chores:
                    if every and envs.count // every > step // every:
                        chore()
                due = min((envs.count // every + 1) * every for every, _ in chores if every)
        if envs.count > self.saved_step:
            self.report(bar)
            self.save()
        if self.evaluated_step < envs.count and not self.signals.number:
            envs.vector.close()  # some simulators allow one open instance
            self.evaluate()

    def log(self, row: dict) -> None:
        row = {"global_step": self.envs.count, "charts/wall_time": round(time.time() - self.began, 3)} | row
        line = json.dumps(row).encode() + b"\n"
        with explain("Can't write the log", "Free some disk space, then --resume."):
            written = self.file.write(line)  # one unbuffered write, so a kill can't tear a row
            if written < len(line):
                self.file.truncate(self.file.tell() - written)
                raise OSError("the disk is full")
        if self.wandb:
            self.wandb.log(row)

    def checked_stats(self, *tensors: Tensor) -> dict:
        """`stats` as numbers, or lists for vectors. Stops the run on a NaN in them or in `tensors`."""
        stats = {}
        for name, value in self.stats.items():
            key = name if "/" in name else f"losses/{name}"
            stats[key] = value.squeeze().tolist() if hasattr(value, "squeeze") else value
        if not all(np.isfinite(x).all() for x in stats.values()) or any(x.isnan().any() for x in tensors):
            raise UserError(f"Training diverged: NaN in the loss or weights by step {self.envs.count}. Lower the rate.")
        return stats

    def report(self, bar: tqdm) -> None:
        step = self.envs.count
        last_step, last_time = self.last_report
        sps = (step - last_step) / max(time.time() - last_time, 1e-9)
        self.log(self.checked_stats() | {"charts/SPS": sps})
        self.last_report = (step, time.time())
        text = f"return {np.mean(self.envs.recent):.1f}" if self.envs.recent else "no episode yet"
        if bar.disable:
            left = tqdm.format_interval(max(self.args.total_timesteps - step, 0) / sps)
            print(f"step {step}/{self.args.total_timesteps}  {sps:.0f} steps/s  {text}  {left} left", flush=True)
        else:
            bar.n = step
            bar.set_postfix_str(text)

    def evaluate(self) -> None:
        if not self.args.eval_episodes:
            return
        video = self.dir / f"videos/step-{self.envs.count}" if self.args.capture_video else None
        rows = _play(self.parts["agent"], self.args, video)
        returns = [row["charts/episodic_return"] for row in rows]
        for value in returns:
            self.log({"eval/episodic_return": value})
        summary = {"eval/return_mean": np.mean(returns), "eval/return_std": np.std(returns)}
        for key in sorted({key for row in rows for key in row if key.startswith("info/")}):
            summary[f"eval/{key}"] = np.mean([row[key] for row in rows if key in row])
        if "eval/info/is_success" in summary:  # an episode that doesn't say has failed
            summary["eval/success_rate"] = np.mean([row.get("info/is_success", 0) for row in rows])
        self.log(summary)
        tqdm.write(f"step {self.envs.count}: greedy return {np.mean(returns):.1f} +/- {np.std(returns):.1f}")
        if video and self.wandb:
            import wandb

            clip = wandb.Video(f"{video}/rl-video-episode-0.mp4", format="mp4")
            self.wandb.log({"global_step": self.envs.count, "eval/video": clip})

    def save(self) -> None:
        self.checked_stats(*self.parts["agent"].state_dict().values())  # never replace a good checkpoint with NaNs
        with contextlib.suppress(OSError):  # a log that fails is no reason to lose the weights
            os.fsync(self.file)
        state = {name: part.state_dict() for name, part in self.parts.items()}
        state |= {
            "format": self.FORMAT,
            "global_step": self.envs.count,
            "updates": self.updates,
            "wall_time": time.time() - self.began,
            "log_bytes": self.file.seek(0, os.SEEK_END),
            "random": random_state(self.args.device),
        }
        write_atomically(self.dir / "checkpoint.pt", lambda file: torch.save(state, file))
        self.saved_step = self.envs.count

    def load(self) -> int:
        state = read_checkpoint(self.dir)
        with explain("The checkpoint doesn't fit this script", f"Resume with {self.dir / 'script.py'}."):
            for name, part in self.parts.items():
                part.load_state_dict(state[name])
        self.envs.count = self.saved_step = state["global_step"]
        self.updates = state["updates"]
        self.began -= state["wall_time"]
        set_random_state(state["random"], self.args.device)
        if self.saved_step >= self.args.total_timesteps:
            print(f"This run finished at step {self.envs.count}. Raise --total-timesteps to extend it.")
        return state["log_bytes"]


class _Signals:
    """The first signal is only noted, so that the step can end. A second, or 5 seconds, stops the run at once."""

    number = 0  # of the first signal
    holding = False

    def catch(self, run: contextlib.ExitStack) -> None:
        """Until the run ends, handle SIGINT, SIGTERM, and any other signal that would kill it."""
        others = "SIG(HUP|QUIT|USR.|ALRM|XCPU|VTALRM|PROF|PWR)"
        fatal = [n for n in signal.Signals if re.match(others, n.name) and signal.getsignal(n) == signal.SIG_DFL]
        self.timer = threading.Timer(5, lambda: os.kill(os.getpid(), self.number))  # for a step that hangs
        with contextlib.suppress(ValueError):  # only the main thread may handle signals
            for number in (signal.SIGINT, signal.SIGTERM, *fatal):
                previous = signal.signal(number, self._note)
                run.callback(signal.signal, number, previous)

    def _note(self, number: int, frame: object) -> None:
        if self.holding:
            return
        self.obey()
        self.number = number
        self.timer.start()
        _say("Stopping: saving after this step, or in 5 seconds. Signal again to save and exit at once.")

    def obey(self) -> None:
        if self.number:
            raise SystemExit(128 + self.number)

    @contextlib.contextmanager
    def held(self) -> Iterator:
        """No signal cuts the last save short."""
        self.holding = True
        self.timer.cancel()
        yield
        self.holding = False


def _trim_log(folder: Path, saved_step: int, old_total: float) -> int:
    """Sets aside torn rows, and those after the checkpoint, which will be redone. Returns the last evaluated step."""
    path = folder / "metrics.jsonl"
    text = path.read_bytes() if path.exists() else b""
    kept = []
    dropped = []
    evaluated_step = -1
    for line in text.splitlines():
        step = math.nan
        with contextlib.suppress(ValueError):
            step = json.loads(line)["global_step"]
        if step >= old_total and not saved_step:
            raise UserError(f"{folder} has finished, and has no checkpoint. Choose another --run-dir.")
        if step <= saved_step:
            kept.append(line + b"\n")
            if b'"eval/return_mean"' in line:
                evaluated_step = int(step)
        else:
            dropped.append(line + b"\n")
    if dropped:
        with open(folder / "metrics-dropped.jsonl", "ab") as file:
            file.writelines(dropped)
    if b"".join(kept) != text:
        write_atomically(path, lambda file: file.writelines(kept))
    return evaluated_step


def _earlier_config(folder: Path, args: Args, config: dict) -> dict:
    """That of the run in the folder, if there is one. Refuses a run that `config` can't continue."""
    if not args.resume and any((folder / name).exists() for name in ("config.json", "metrics.jsonl", "checkpoint.pt")):
        raise UserError(f"{folder} already holds a run. Add --resume, or choose another --run-dir.")
    old = read_config(folder)
    saved = config | _as_json(old)
    kept = [*hyperparameters(args), "action_space"]
    changed = [f"{flag(name)} was {old.get(name)}" for name in kept if saved.get(name) != config.get(name)]
    if changed:
        raise UserError(f"Can't resume: {', '.join(changed)}. Keep the old values, or choose another --run-dir.")
    _require_same_layout(saved, config)
    return old


def _require_same_layout(old: dict, new: dict) -> None:
    """Weights fit only observations whose parts have the same names, order and shapes."""
    now = new.get("observation_space", "")
    before = old.get("observation_space", now)
    bounds = r"Box\([^(]*"  # which don't matter
    if re.sub(bounds, "", before) != re.sub(bounds, "", now):
        raise UserError(f"The weights were trained on {before}, and the env gives {now}. Restore the env.")


def _init_from(folder: Path, parts: dict, config: dict) -> None:
    """Take the weights and normalisers of a run of either size."""

    def bare(name: str) -> str:  # a mini nests its layers less deeply
        return re.sub(r"\.net\b|actor\.(?=log_std)", "", name)

    old = read_config(folder)
    agent = parts["agent"]
    own = agent.state_dict()
    names = {bare(name): name for name in own}
    fresh = tuple(f"{name}." for name, module in agent.named_modules() if isinstance(module, Optimizer))
    if not (old.get("autotune") and config.get("autotune")):
        fresh += ("log_alpha",)
    with explain(f"The weights of {old.get('exp_name')} in {folder} don't fit", "Use its script and --hidden-sizes."):
        mini = folder / "weights.pt"
        state = torch.load(mini, "cpu") if mini.exists() else read_checkpoint(folder)
        weights = {names.get(bare(name), name): x for name, x in state["agent"].items()}
        agent.load_state_dict(weights | {name: x for name, x in own.items() if name.startswith(fresh)})
        for name in parts.keys() & {"obs_norm", "return_norm"}:
            parts[name].load_state_dict(state[name])
    _require_same_layout(old, config)
    for name in ("norm_obs", "rescale_actions"):  # they say what the weights' inputs and outputs mean
        if name in old and old[name] != config.get(name):
            raise UserError(f"{folder} needs {flag(name)}={old[name]}. Add that flag.")


def _write_record(folder: Path, config: dict, saved_step: int) -> None:
    """The flags and the script. An earlier, different script is kept beside it."""
    write_atomically(folder / "config.json", lambda file: file.write(json.dumps(config, indent=1).encode()))
    script = folder / "script.py"
    if SOURCE:
        if saved_step and script.exists() and script.read_bytes() != SOURCE:
            script.replace(folder / f"script-until-{saved_step}.py")
        write_atomically(script, lambda file: file.write(SOURCE))


def _sibling_modules() -> dict[str, int]:
    """A checksum of each imported module that isn't installed, so that opening the run can notice an edit."""
    checksums = {}
    for name, module in sys.modules.copy().items():
        file = str(getattr(module, "__file__", ""))
        if not re.search(r"-packages|/python3\.", file) and os.path.isfile(file):
            checksums[name] = zlib.crc32(Path(file).read_bytes())
    return checksums


def read_config(folder: Path) -> dict:
    path = folder / "config.json"
    if not path.exists() and not (folder / "checkpoint.pt").exists():
        return {}
    with explain(f"Can't read {path}", "Restore it, or choose another --run-dir."):
        config = json.loads(path.read_bytes())
        typed = _literal(config.get("env_kwargs_typed", ""), None)  # JSON turns tuples to lists, and keys to text
    return config | {"env_kwargs": typed} if typed and _as_json(typed) == config["env_kwargs"] else config


def read_checkpoint(folder: Path) -> dict:
    path = folder / "checkpoint.pt"
    with explain(f"Can't read {path}", "Restore it, or choose another folder."):
        with zipfile.ZipFile(path) as archive:
            if archive.testzip():  # torch.load skips the checksums
                raise ValueError("it is damaged")
        state = torch.load(path, "cpu", weights_only=True, mmap=True)
        if state["format"] > Run.FORMAT:
            raise UserError(f"{folder} has checkpoint format {state['format']}. Open it with a newer script.")
        _upgrade_format_1(None, state["agent"])
        return state


def _upgrade_format_1(agent: object, state: dict, *_: object) -> None:
    """In place. Format 1 stacks the two critics' tensors, and has a pair of Adam moments for each tensor."""
    moments = defaultdict(list)
    for name in list(state):
        if match := re.fullmatch(r"(.*optimizer\.[mv])\d+", name):
            rows = 2 if name.startswith("critic_optimizer.") else 1
            moments[match[1]].append(state.pop(name).reshape(rows, -1))
        elif "critics.net.net." in name:
            for i, x in enumerate(state.pop(name)):
                state[name.replace("critics.net.", f"critics.{i}.")] = x
    for name, parts in moments.items():
        state[name] = torch.cat(parts, dim=1).flatten()


def write_atomically(path: Path, write: Callable) -> None:
    partial = path.with_suffix(".partial")
    try:
        with explain(f"Can't write {path}", "Free some disk space, then --resume."), open(partial, "wb") as file:
            write(file)
            file.flush()
            os.fsync(file)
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
            seed_everything(before)
        return out

    return call


def seed_everything(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)


def random_state(device: str) -> dict:
    kind = torch.device(device).type
    module: Any = getattr(torch, kind, None)
    generators = {"cpu": torch.get_rng_state()}
    if hasattr(module, "get_rng_state"):
        generators[kind] = module.get_rng_state(device)
    numpy = tuple(np.asarray(x).tolist() for x in np.random.get_state())  # weights_only loads no array
    return {"python": random.getstate(), "numpy": numpy, "torch": generators}


def set_random_state(state: dict, device: str) -> None:
    random.setstate(state["python"])
    np.random.set_state(state["numpy"])
    torch.set_rng_state(state["torch"]["cpu"])
    kind = torch.device(device).type
    if kind != "cpu" and kind in state["torch"]:
        getattr(torch, kind).set_rng_state(state["torch"][kind], device)


def prepare_machine(args: Args) -> None:
    """Check that this machine can do the run, and set what holds for the whole process."""
    with explain(f"Can't use --device {args.device}", "Use --device cpu, or install a torch built for that device."):
        device = torch.zeros(1, device=args.device).device
    if device.type == "cuda":
        torch.cuda.set_device(device)  # streams and graphs belong to the current device
        torch.backends.cudnn.allow_tf32 = False  # float32 convolutions, like the matmuls
        if args.compile and not args.cudagraphs:
            _say_once("Add --cudagraphs: a graph launches all of an update's kernels at once, which is faster.")
    elif args.cudagraphs:
        raise UserError("--cudagraphs needs a CUDA GPU. Add --device cuda, or drop --cudagraphs.")
    if args.compile:
        with explain("Can't compile", "Install g++ or set CXX, and keep TORCHINDUCTOR_CACHE_DIR writable."):
            from torch._inductor import codecache, cpp_builder  # private; compiling would ask them later

            cpp_builder.get_cpp_compiler()
            tempfile.TemporaryFile(dir=codecache.cache_dir()).close()
        if not Path(sysconfig.get_path("include"), "Python.h").exists():
            raise UserError("--compile needs Python.h. Install Python's headers: python3-dev, or python3-devel.")
    if args.compile or args.cudagraphs:
        torch.compiler.reset()  # earlier runs in this process would count as recompiles
    torch.set_num_threads(args.num_threads)
    threadpoolctl.threadpool_limits(args.num_threads)  # NumPy's BLAS has threads of its own
    if args.keep_heap and sys.platform == "linux" and hasattr(libc := ctypes.CDLL(None), "mallopt"):
        libc.mallopt(-1, 256 << 20)  # SPEED: M_TRIM_THRESHOLD and M_MMAP_THRESHOLD. By default glibc returns an
        libc.mallopt(-3, 32 << 20)  # update's temporaries to the kernel, and the next update faults them back in.


# -------- Errors and the command line. --------


class UserError(Exception):
    """A cause and its mend, which the command line shows without a traceback."""


@contextlib.contextmanager
def explain(problem: str, mend: str) -> Iterator:
    """Turn any error in the block into a UserError."""
    try:
        yield
    except UserError:
        raise
    except Exception as error:
        raise UserError(f"{problem}: {' '.join(str(error).split())[:300] or repr(error)}\n{mend}") from error


def unsupported(space: gym.Space) -> UserError:
    return UserError(
        f"This script can't act in {space}. sac_fast.py and td3_fast.py take a Box, dqn_fast.py Discrete, and "
        "ppo_fast.py either. Map any other to those with TransformAction. For a vector env, use ppo_vector.py."
    )


def _say(text: str) -> None:
    with contextlib.suppress(OSError):  # safe in a signal handler, and when the terminal or pipe has gone
        os.write(2, f"{text}\n".encode())


def _say_once(text: str) -> None:
    if text not in _SAID and not multiprocessing.parent_process():
        _SAID.add(text)
        _say(text)


def _literal(text: str, otherwise: Any) -> Any:
    with contextlib.suppress(ValueError, SyntaxError):
        return literal_eval(text)
    return otherwise


def _as_json(value: Any) -> Any:
    return json.loads(json.dumps(value, default=repr, skipkeys=True))


_SAID: set = set()
SOURCE = _FILE.read_bytes() if _FILE.is_file() else b""  # now, as the file may be edited during a run
ON_BY_DEFAULT = ("lerp", "batched_values", "fused_adam", "lean_envs", "keep_heap", "channels_last")
_SWITCHES = (*ON_BY_DEFAULT, "onednn", "fuse_thin", "numpy_policy", "few_guards", "baseline", "compile", "cudagraphs")
_RUN_FLAGS = """
    device num_threads async_envs run_dir resume log_every save_every total_timesteps eval_every eval_episodes
    eval_max_steps capture_video track exp_name wandb_project_name wandb_entity wandb_group
"""
_CLEANRL = {  # its flags that we lack: the value that we match, and what to write for the other
    "cuda": ("False", "Write --device cuda for --cuda."),
    "save_model": ("True", "Drop --no-save-model: a run always writes checkpoint.pt."),
    "upload_model": ("False", "Drop --upload-model and --hf-entity, and upload the run folder yourself."),
    "hf_entity": ("None", "Drop --upload-model and --hf-entity, and upload the run folder yourself."),
    "torch_deterministic": ("False", "Drop --torch-deterministic: a seed fixes a run on a CPU."),
}


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def hyperparameters(args: Args) -> list[str]:
    """The fields that a resume must keep."""
    return [name for name in args.__dataclass_fields__ if name not in (*_SWITCHES, *_RUN_FLAGS.split())]


def switch_defaults(args: Args) -> dict[str, bool]:
    defaults = {name: not args.baseline for name in ON_BY_DEFAULT if hasattr(args, name)}
    compiled = args.compile and not args.baseline
    defaults["onednn"] = _onednn_gains(args)
    defaults["fuse_thin"] = defaults["few_guards"] = compiled
    # Copying weights from a GPU pays if they are few, and serve several steps.
    plain = vars(args).keys().isdisjoint(["num_critics", "frame_stack", "lstm_size"])
    small = plain and max(args.hidden_sizes, default=0) <= 256
    defaults["numpy_policy"] = compiled and (not args.cudagraphs if args.device == "cpu" else small)
    if "num_critics" in vars(args):  # batching them saves kernel launches, and a CPU has none to save
        defaults["batched_values"] = compiled and args.device != "cpu"
    return defaults


def mode(args: Args) -> str:
    """The switches as they would be typed: eager, compile, baseline+lerp, compile+no_lerp."""
    words = [name for name in ("baseline", "compile", "cudagraphs") if getattr(args, name)]
    for name, default in switch_defaults(args).items():
        if getattr(args, name) != default:
            words.append(f"no_{name}" if default else name)
    return "+".join(words) or "eager"


def settle(args: Args, counts: str = "", fractions: str = "") -> None:
    """Fill in the switches that weren't named, and check the run's flags, and those named as counts or fractions."""
    for name, on in switch_defaults(args).items():
        if getattr(args, name) is None:
            setattr(args, name, on)
    if args.wandb_project_name is Args.wandb_project_name:  # the default itself, and not an equal word that was typed
        args.wandb_project_name = os.environ.get("WANDB_PROJECT", "briskrl")
    _require(args, 0, 1, f"gamma {fractions}")
    _require(args, 1, 1e15, f"total_timesteps eval_max_steps {counts}")
    _require(args, 0, 1e15, "log_every save_every eval_every")
    _require(args, 0, 2**32 - 1, "seed")
    _require(args, 1, 16_384, "hidden_sizes")
    _require(args, 0, 100_000, "eval_episodes")
    _require(args, 1, 1024, "num_threads")
    _require(args, 1, 1024 if args.async_envs else 65_536, "num_envs")
    if len(args.hidden_sizes) > 1024:
        raise UserError("--hidden-sizes has over 1,024 layers. Give each layer's width.")
    if args.resume and not args.run_dir:
        raise UserError("--resume needs the run's folder. Add --run-dir.")
    if args.capture_video and not args.eval_episodes:
        raise UserError("--capture-video films evaluations. Raise --eval-episodes.")


def _require(args: Args, low: float, high: float, names: str) -> None:
    """Refuse a number outside [low, high] in any of these flags."""
    for name in names.split():
        for value in np.ravel(getattr(args, name, ())):
            if value is not None and not low <= value <= high:
                flag = name.replace("_", "-")
                raise UserError(f"--{flag} is {value}. Choose a value from {low} to {high:.10g}.")


def _read_flags(argv: list[str]) -> dict[str, list[str]]:
    """Each flag's name and the words after it. --no-name is name, then False."""
    typed = {}
    for word in argv:
        if word.startswith("--") or word == "-h":
            name, *values = word.lstrip("-").split("=", 1)
            name = name.replace("-", "_")
            if name.startswith("no_") and name not in Args.__dataclass_fields__:
                name = name.removeprefix("no_")
                values.insert(0, "False")
            typed["help" if name == "h" else name] = values
        elif typed:
            values.append(word)
        else:
            raise UserError(f"{word} belongs to no flag. Write it as in --env-id {word}.")
    return typed


def _whole_numbers(name: str, values: list[str]) -> list[str]:
    """1e6, [64, 64] and 64,64, as tyro reads them."""
    text = " ".join(values)
    if re.match(r"(?![\[(]).*(\b\d,\d{3}\b|,0\d)", text):  # 1,024 outside brackets
        raise UserError(f"{flag(name)} {text} is ambiguous. Write no commas in a number, and spaces between numbers.")
    words = re.findall(r"[^][(), ]+", text)
    return [str(float(word)).removesuffix(".0") if isinstance(_literal(word, None), float) else word for word in words]


def parse_args(argv: list[str]) -> Args:
    """tyro, after respelling what people and wandb sweeps write: 1e6, --flag, --no-flag, --flag=false, [64, 64]."""
    typed = _read_flags(argv)
    hints = get_type_hints(Args)
    words = []
    extra: dict = {}  # what tyro doesn't read
    for name, values in typed.items():
        truth = [{"1": "True", "0": "False"}.get(value, value.capitalize()) for value in values] or ["True"]
        if name in _CLEANRL and name not in hints:
            ours, mend = _CLEANRL[name]
            if truth != [ours]:
                raise UserError(mend)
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
    args = tyro.cli(Args, args=words, description=__doc__, config=[tyro.conf.FlagConversionOff])
    if args.resume:  # flags that aren't typed again keep their saved values, except the speed switches and the device
        kept = hints.keys() - {*_SWITCHES, "device", "run_dir", "resume", *typed}
        for name, value in read_config(Path(str(args.run_dir))).items():
            if name in kept:
                extra[name] = tuple(value) if isinstance(value, list) else value
        extra |= dict.fromkeys(switch_defaults(args).keys() - typed)  # None again: they may follow a saved value
    return dataclasses.replace(args, **extra)


def main() -> None:
    try:
        train(parse_args(sys.argv[1:]))
    except UserError as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
