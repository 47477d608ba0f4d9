# /// script
# requires-python = ">=3.11"
# dependencies = ["torch>=2.11", "gymnasium>=1.1", "numpy>=2", "tyro>=1", "wandb>=0.32", "filelock>=3.13"]
# ///
"""Soft Actor-Critic (Haarnoja et al., 2018, arxiv.org/abs/1812.05905), on thousands of envs.

It takes any Gymnasium vector env with Box actions, and keeps all its data on the device.

    python sac_vector.py --baseline                # eager PyTorch
    python sac_vector.py --compile --device cuda   # the same training, faster

Read Agent.update, then train. Each speed-up is marked SPEED, beside the code that it replaces.
In shapes, B is the batch, N the number of envs, O and A are the sizes of an observation and an action,
and C is the number of critics.
"""

import contextlib
import copy
import ctypes
import dataclasses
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
    n_steps: int = 1  # rewards in a target, unless the episode ends first
    tau: float = 0.02  # Polyak rate of the target critics
    policy_lr: float = 1e-3  # learning rate of the actor
    q_lr: float = 1e-3  # learning rate of the critics and the temperature
    policy_frequency: int = 1  # critic updates per actor update
    autotune: bool = True  # tune the temperature
    initial_alpha: float = 1.0  # where that starts
    target_entropy: float | None = None  # what it aims for; minus the action's size by default
    alpha: float = 0.2  # the fixed temperature under --no-autotune
    norm_obs: bool = False  # standardise observations
    action_radius: float = 1.0  # half the range of an action that has no bounds
    actor_obs: tuple[str, ...] = ()  # the entries of a Dict observation that the actor sees
    critic_obs: tuple[str, ...] = ()  # those that the critic sees as well; all the rest by default
    tf32: bool = False  # let a GPU round the inputs of matmuls to TF32

    baseline: bool = False  # turn off every speed switch that is not named
    compile: bool = False  # each gradient step as one torch.compile graph
    cudagraphs: bool | None = None  # replay the update, the policy and the bookkeeping; on with --compile on a CUDA GPU
    lerp: bool | None = None  # in-place Polyak averaging; on by default
    batched_values: bool | None = None  # all critics in one pass; on with --compile on a GPU, for small batches
    onednn: bool | None = None  # matmuls in oneDNN; on for AMD CPUs with AVX-512
    fuse_thin: bool | None = None  # with --compile, fuse thin layers into other kernels; on by default
    transposed: bool | None = None  # with --compile, matmuls on transposed weights; on by default on a CPU
    compile_env: bool = False  # with either, put the step of an env that is written in torch into the graph too

    device: str = "cpu"  # any torch device
    num_threads: int = 1  # torch's CPU threads
    env_kwargs: dict = dataclasses.field(default_factory=dict)  # JSON for the env, as in '{"g": 9.81}'
    run_dir: str | None = None  # where the run is written; runs/NAME by default
    resume: bool = False  # continue the run in --run-dir, if there is one
    init_from: str | None = None  # a run whose weights this one starts from
    log_every: int = 6_400  # env steps between rows of the log
    save_every: int = 0  # env steps between snapshots of the weights; 0 keeps only the last
    eval_every: int = 0  # env steps between evaluations; 0 evaluates only at the end
    eval_episodes: int = 20  # greedy episodes per evaluation; 0 turns it off
    eval_env_kwargs: dict = dataclasses.field(default_factory=dict)  # added to --env-kwargs for evaluation
    eval_max_steps: int = 10_000  # where an evaluation's episode is cut short
    track: bool = False  # log to wandb
    exp_name: str = ""  # the run's label; the script's name by default
    wandb_project_name: str = ""  # $WANDB_PROJECT by default, or else briskrl
    wandb_entity: str | None = None  # a wandb team or user

    def __post_init__(self) -> None:
        bound_by_launches = self.compile and self.device != "cpu" and self.batch_size < 2048
        settle(self, lerp=True, batched_values=bound_by_launches, onednn=True)
        require(self, 0, 1, "gamma tau")
        require(self, 0, 1e15, "learning_starts policy_lr q_lr alpha action_radius")
        require(self, 1e-15, 1e15, "initial_alpha")
        require(self, 1, 65_536, "num_envs")
        require(self, 1, 100, "n_steps")
        require(self, self.num_envs, 1e15, "buffer_size")
        require(self, 1, 2**20, "batch_size num_critics train_frequency gradient_steps policy_frequency")


def make_env(args: Args) -> Any:
    """All N envs. Training, evaluation and a loaded policy get theirs here, so put vector wrappers here."""
    with explain(f"Can't make {args.env_id}", "Check --env-id and --env-kwargs."):
        env = gym.make_vec(args.env_id, args.num_envs, **copy.deepcopy(args.env_kwargs))
    return env


def action_units(args: Args, box: gym.spaces.Box) -> tuple:
    """The centre and radius that map [-1, 1] onto a Box. --action-radius stands in for a missing bound."""
    if not isinstance(box, gym.spaces.Box) or box.low.ndim != 1 or box.low.dtype.kind != "f":
        raise UserError(f"Can't act in {box}. Wrap it as a flat Box of floats.")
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
        if self.args.batched_values and all(map(is_plain_mlp, self)):  # SPEED: one matmul a layer, for all C
            return batched_forward(self, x)
        return torch.stack([q(x) for q in self])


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


class Replay:
    """A ring of n-step transitions on the device, one row each, so that a batch is one gather."""

    def __init__(self, args: Args, obs_dim: int, action_dim: int) -> None:
        self.args = args
        self.capacity = args.buffer_size
        self.widths = [obs_dim, action_dim, 1, obs_dim, 1, 1]
        with explain("The replay doesn't fit", "Lower --buffer-size."):
            # One more row takes the steps that are no transitions: leaving them out would wait for the device.
            self.rows = torch.empty(self.capacity + 1, sum(self.widths), device=args.device)
        self.rows[0] = 0  # what a batch holds until there is a transition
        self.count = torch.tensor(0, device=args.device)  # transitions ever added
        self.window = self.rows.new_zeros(args.n_steps, args.num_envs, sum(self.widths) + 1)  # the last n steps

    def add(self, *fields: Tensor) -> None:
        """Take N envs' (obs, action, next_obs, reward, terminated, truncated, real), and store the step n - 1 back."""
        self.window.copy_(torch.cat([self.window[1:], torch.column_stack(fields)[None]]))
        obs_dim, action_dim, *_ = self.widths
        first, *later = [step.split([obs_dim, action_dim, obs_dim, 1, 1, 1, 1], dim=1) for step in self.window]
        obs, action, next_obs, reward, terminated, truncated, real = first
        steps = torch.ones_like(reward)
        goes_on = real > 0
        for _, _, new_obs, new_reward, new_terminated, new_truncated, new_real in later:
            goes_on = goes_on & (terminated + truncated == 0) & (new_real > 0)
            reward = reward + goes_on * self.args.gamma**steps * new_reward
            steps = steps + goes_on
            next_obs = torch.where(goes_on, new_obs, next_obs)
            terminated = torch.where(goes_on, new_terminated, terminated)
            truncated = new_truncated

        real = real[:, 0] > 0
        slots = torch.where(real, (self.count + real.cumsum(0) - 1) % self.capacity, self.capacity)
        self.rows[slots] = torch.cat([obs, action, reward, next_obs, terminated, steps], dim=1)
        self.count += real.sum()

    def sample(self, batch_size: int) -> tuple[Tensor, ...]:
        """obs, action, the discounted sum of rewards, next_obs, terminated and the steps between, [B, width] each."""
        # randint takes no tensor for a bound, so draw from a huge range and wrap around.
        huge = 2**31 - 1 if self.rows.is_mps else 2**62
        index = torch.randint(huge, (batch_size,), device=self.rows.device) % self.count.clamp(1, self.capacity)
        return self.rows[index].split(self.widths, dim=1)

    def state_dict(self) -> dict:
        used = self.rows[: self.count.clamp(max=self.capacity)].numpy(force=True)  # or torch would save all rows
        return {"rows": torch.from_numpy(used), "count": self.count}

    def load_state_dict(self, state: dict) -> None:
        self.rows[: len(state["rows"])] = state["rows"]
        self.count.copy_(state["count"])


class Agent(nn.Module):
    """The networks, the temperature alpha, their optimizers, and a normaliser. Its networks take normalised obs."""

    def __init__(self, args: Args, obs_space: gym.Space, action_space: gym.Space) -> None:
        super().__init__()
        if isinstance(action_space, gym.spaces.Discrete):
            raise UserError(f"Can't act in {action_space}. Use ppo_vector.py.")
        self.args = args
        self.obs_dim = int(gym.spaces.flatdim(obs_space))
        self.actor_dim = int(actor_width(args, obs_space))  # any later columns are for the critics alone
        self.action_dim = gym.spaces.flatdim(action_space)
        self.actor = Actor(args, self.actor_dim, self.action_dim)
        self.critics = Critics(args, self.obs_dim + self.action_dim)
        self.target_critics = copy.deepcopy(self.critics).requires_grad_(False)
        self.log_alpha = nn.Parameter(torch.tensor(math.log(args.initial_alpha)))
        self.obs_norm = Normalizer(self.obs_dim, args.norm_obs)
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
        args = self.args
        obs, action, reward, next_obs, terminated, steps = replay.sample(args.batch_size)
        obs = self.obs_norm(obs)
        next_obs = self.obs_norm(next_obs)

        # Every critic regresses to the same soft Bellman target.
        with torch.no_grad():
            alpha = self.log_alpha.exp() if args.autotune else reward.new_full([], args.alpha)
            next_action, next_log_prob = self.actor.sample(next_obs[:, : self.actor_dim])
            next_q = self.target_critics(next_obs, next_action).amin(0)  # [B, 1]
            next_value = next_q - alpha * next_log_prob
            target = reward + args.gamma**steps * (1 - terminated) * next_value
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
            actor_loss.backward()
            self.actor_optimizer.step()

            # alpha rises while the entropy is below its target, and falls while it is above.
            target_entropy = -self.action_dim if args.target_entropy is None else args.target_entropy
            alpha_loss = self.log_alpha.exp() * (entropy - target_entropy)
            if args.autotune:
                self.alpha_optimizer.zero_grad()
                alpha_loss.backward()
                self.alpha_optimizer.step()
            stats.update(actor_loss=actor_loss, alpha_loss=alpha_loss, alpha=alpha, entropy=entropy)

        polyak(self.critics, self.target_critics, args)
        for optimizer in (self.critic_optimizer, self.actor_optimizer, self.alpha_optimizer):
            optimizer.zero_grad()  # so a graph needn't keep gradients, or compute those that no step used
        return {f"losses/{name}": value.detach() for name, value in stats.items()}


@torch.no_grad()
def polyak(online: nn.Module, target: nn.Module, args: Args) -> None:
    """Move the target's weights a share tau of the way to the online network's."""
    for param, source in zip(target.parameters(), online.parameters()):
        if args.lerp:  # SPEED: one in-place pass, no temporaries
            param.lerp_(source, args.tau)
        else:
            param.copy_(args.tau * source + (1 - args.tau) * param)
    for buffer, latest in zip(target.buffers(), online.buffers()):
        buffer.copy_(latest)  # BatchNorm's statistics, if you add it


def train(args: Args) -> Agent:
    """Act, store and update. The agent comes back with the run's `run_dir` and `recent_return`."""
    set_up(args)
    envs = open_envs(args)
    agent = Agent(args, envs.observation_space, envs.action_space).to(args.device)
    replay = Replay(args, agent.obs_dim, agent.action_dim)

    def choose(at_random: bool) -> tuple[Tensor, Tensor]:
        """The observations, kept from the next step, and their actions."""
        obs = envs.obs.clone()
        if at_random:
            return obs, 2 * torch.rand(len(obs), agent.action_dim, device=obs.device) - 1
        with torch.no_grad():  # not around the env's step, which may call backward()
            return obs, agent.explore(agent.obs_norm(obs))

    def keep(*fields: Tensor) -> None:
        replay.add(*fields)
        agent.obs_norm.learn(fields[0], real=fields[-1])

    def play_step(at_random: bool) -> None:
        obs, action = act(at_random)
        store(obs, action, *envs.step(torch.detach(action)))  # Dynamo skips a function with no tensor and no `torch`

    on_cpu = args.device == "cpu" and not args.cudagraphs  # where these two gain too little to be worth compiling
    act = choose if on_cpu else in_a_graph(choose, args)
    store = keep if on_cpu else in_a_graph(keep, args)
    step_envs = whole_step(play_step, args)
    update = speed_up(agent.update, args)
    stats: dict[str, Tensor] = {}

    with Run() as run:
        start(run, args, envs, agent=agent, replay=replay)
        for t in range(run.step // args.num_envs + 1, math.ceil(args.total_timesteps / args.num_envs) + 1):
            step = t * args.num_envs
            step_envs(step <= args.learning_starts)
            if step > args.learning_starts and t >= args.n_steps and t % args.train_frequency == 0:
                for _ in range(args.gradient_steps):
                    run.updates += 1
                    train_actor = run.updates % args.policy_frequency == 0
                    stats |= update(replay, train_actor)
            run.record(step, stats | envs.summary(run, step))
    return agent


TOOLS = {  # what check, load and the other tools can't work out
    "algorithm": "sac_vector",
    "switches": "compile cudagraphs lerp batched_values onednn fuse_thin transposed compile_env",
    "entries": lambda args, space: entries(args, space),
    "action_units": action_units,
    "normalizer": lambda agent: agent.obs_norm,
    "sample": lambda agent, obs: agent.explore(obs),
    "q_values": lambda agent, obs, action: agent.critics(obs, action),
}


# -------- That is all of SAC. Below is how it gets fast. --------


def speed_up(fn: Callable, args: Args) -> Callable:
    """fn as one graph, backward() included. torch traces it again whenever something that it read has changed."""
    if not args.compile and not args.cudagraphs:
        return fn

    def backend(traced: torch.fx.GraphModule, inputs: list) -> Callable:
        refuse_host_work(traced, args)
        graph: Callable = traced
        if args.compile:  # SPEED: no Python between ops, and elementwise ops fuse
            graph = inductor(traced, inputs, args)
        if args.cudagraphs:  # SPEED: one launch replays every kernel
            graph = CudaGraph(graph)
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
        if args.cudagraphs:
            raise UserError(f"This mode needs one graph, and {cause}. {mend}")
        print(f"Going on uncompiled: {cause}. {mend}")
        fast = fn
        return out

    return call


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

    def keep(guards: Any) -> list:  # check all that fn read but torch's own insides
        return [not re.search("__import_torch_dot_|__builtins_dict_|hooks_with_kwargs", guard.name) for guard in guards]

    dynamo: Any = torch._dynamo.optimize(backend, guard_filter_fn=keep)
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
        custom_op = re.match(r"torch\._?ops\.(?!aten|_c10d|higher_order)", str(getattr(node.target, "__module__", "")))
        if custom_op and args.cudagraphs and args.compile_env:
            raise UserError(f"A CUDA graph misses what `{node.name}` may do on its own stream. Drop --compile-env.")


def inductor(traced: torch.fx.GraphModule, inputs: list, args: Args) -> Callable:
    """The graph, as Inductor's kernels."""
    print(f"Compiling {len(traced.graph.nodes)} ops: up to a minute for 500, or seconds once cached.")

    def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        even = all(n < 16 or n % 16 == 0 for n in weight.shape)  # transposing any other takes g++ half a minute
        if args.fuse_thin and len(weight) < 8:  # SPEED: too few outputs for a matmul, so it fuses with its neighbours
            out = (x.unsqueeze(-2) * weight).sum(-1)
        elif args.transposed and even and x.numel() > weight.numel():  # SPEED: the matmul gains more than a copy costs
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

    def __init__(self, fn: Callable) -> None:
        self.fn = fn
        self.addresses = [-1]  # of the recorded inputs; this matches no call
        self.misses = 0  # calls in a row that had to record

    def __call__(self, *tensors: Tensor) -> Any:
        addresses = list(map(Tensor.data_ptr, tensors))
        if addresses == self.addresses:
            self.misses = 0
            self.graph.replay()
            torch.autograd.graph.increment_version(tensors)  # so that whoever keeps a copy of one renews it
            return self.out
        self.addresses = addresses
        self.misses += 1
        if self.misses > 8:
            raise UserError("A graph gets a new tensor at every call. Make it once, and copy_() into it.")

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


def in_a_graph(fn: Callable, args: Args) -> Callable:
    """A part of a step, in a graph of its own, unless --compile-env makes the whole step one."""
    fast = fn if args.compile_env else speed_up(fn, args)
    slot = functools.cache(lambda i, shape, dtype: torch.empty(shape, dtype=dtype, device=args.device))

    def at_fixed_addresses(*inputs: Any) -> object:  # an env gives new tensors, and a CUDA graph reads the recorded
        return fast(*[slot(i, x.shape, x.dtype).copy_(x) if torch.is_tensor(x) else x for i, x in enumerate(inputs)])

    return at_fixed_addresses if args.cudagraphs and not args.compile_env else fast


def whole_step(fn: Callable, args: Args) -> Callable:
    if args.compile_env and not args.compile and not args.cudagraphs:
        raise UserError("--compile-env needs a graph to join. Add --compile or --cudagraphs.")
    return speed_up(fn, args) if args.compile_env else fn  # SPEED: acting, the env and the bookkeeping fuse


def is_plain_mlp(net: nn.Module) -> bool:
    """Whether net is still Linear and ReLU by turns, with no hook or patch that batching would skip."""
    for m in net.modules():
        hooked = m._forward_hooks or m._forward_pre_hooks or m._backward_hooks or m._backward_pre_hooks
        if hooked or "forward" in vars(m) or m.forward.__name__ != "forward" or getattr(m, "bias", 0) is None:
            return False
    kinds = [type(m) for m in net.modules()]
    return kinds == [nn.Sequential, *[nn.Linear, nn.ReLU] * (len(kinds) // 2 - 1), nn.Linear]


def batched_forward(critics: nn.ModuleList, x: Tensor) -> Tensor:
    """torch.stack([q(x) for q in critics]) for plain MLPs, a layer of all at a time."""
    x = x.expand(len(critics), *x.shape)  # [C, B, width]
    for layers in zip(*critics, strict=True):
        if isinstance(layers[0], nn.ReLU):
            x = x.relu()
        else:
            weight = torch.stack([layer.weight for layer in layers])
            bias = torch.stack([layer.bias for layer in layers])
            x = torch.vmap(nn.functional.linear)(x, weight, bias)
    return x


class Optimizer(nn.Module):
    """AdamW on one long vector, written out because torch.optim's step() can't join a graph."""

    def __init__(
        self, params: Iterable, lr: float, betas: tuple = (0.9, 0.999), eps: float = 1e-8, weight_decay: float = 0
    ) -> None:
        super().__init__()
        self.params = list(dict.fromkeys(params))  # once each, though two networks may share a trunk
        self.betas, self.eps, self.weight_decay = betas, eps, weight_decay
        self.sizes = [p.numel() for p in self.params]
        self.m = nn.Buffer(next(iter(self.params), Tensor()).new_zeros(sum(self.sizes)))  # running mean of the gradient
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
        g = torch.cat([(torch.zeros_like(p) if p.grad is None else p.grad).flatten() for p in self.params])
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


# -------- Below are the envs as the agent sees them, and their evaluation. --------


class Envs:
    """Any Gymnasium vector env, as flat tensors on the device. It sums what the log needs there too."""

    def __init__(self, env: Any, args: Args) -> None:
        self.env = env
        self.args = args
        self.close = env.close
        self.mode = env.metadata.get("autoreset_mode")
        self.mode = self.mode and gym.vector.AutoresetMode(self.mode).value
        if self.mode == "Disabled" or env.num_envs != args.num_envs:
            raise UserError(f"The env must be {args.num_envs} envs that reset themselves. Check make_env.")

        layers = [env]  # from the outermost wrapper inwards
        while hasattr(layers[-1], "env"):
            layers.append(layers[-1].env)
        own = next(x for x in layers if not isinstance(x, gym.vector.VectorWrapper))  # under make_env's wrappers
        self.stateful = next((x for x in layers if hasattr(x, "state_dict")), getattr(own, "unwrapped", own))
        self.changes_obs = any(isinstance(x, gym.vector.VectorObservationWrapper) for x in layers)
        singly = "wrappers" in getattr(getattr(own, "spec", None), "kwargs", ())  # make_vec's, around each env
        singly = singly and any(own.call("has_wrapper_attr", x)[0] for x in ("obs_rms", "reward", "return_rms"))
        if singly or any(hasattr(x, "obs_rms") for x in layers if x is not own):
            raise UserError("Use --norm-obs for NormalizeObservation, and gym.wrappers.vector's to change rewards.")
        self.own_reward: Tensor | None = None
        if own is not env:
            own.step = functools.partial(self.keep_reward, own.step)

        self.observation_space = space = env.single_observation_space
        self.action_space = box = env.single_action_space
        self.spaces = {"observation_space": str(space), "action_space": str(box)}
        if isinstance(space, gym.spaces.Dict):
            actor, critic = entries(args, space)
            self.observation_space = gym.spaces.Dict([(key, space[key]) for key in actor + critic])
        units = (box.start, 1, -(2**31), 2**31) if isinstance(box, gym.spaces.Discrete) else None
        units = units or (*action_units(args, box), box.low, box.high)
        self.units = [torch.tensor(np.array(x), device=args.device) for x in units]
        self.dtype = torch.from_numpy(np.zeros(1, box.dtype)).dtype

        zeros = functools.partial(torch.zeros, device=args.device)
        self.obs = zeros(args.num_envs, gym.spaces.flatdim(self.observation_space))  # what to act on
        self.ended = zeros(args.num_envs, dtype=torch.bool)  # whether the last step ended an episode
        self.idle = zeros(args.num_envs, dtype=torch.bool)  # whether the next step only resets, or starts from a NaN
        self.running = zeros(3, args.num_envs)  # each episode's return, length and success
        self.streak = zeros(args.num_envs)  # NaN steps in a row
        self.sums = zeros(6)  # what `summary` reads
        self.terms: dict = {}  # the sum and count of each number in info["log"]
        self.judged = False  # whether the env tells of success
        self.account = in_a_graph(self.count_step, args)
        self.say_once = functools.cache(print)
        self.first_step = 0  # at which the run started or resumed
        self.twin: Envs | None = None  # other envs, for evaluation

    def keep_reward(self, step: Callable, action: Any) -> tuple:
        self.own_result = step(action)  # kept for JAX, as in `step`
        self.own_reward = as_tensor(self.own_result[1]).clone()
        return self.own_result

    def reset(self, seed: int) -> None:
        """Start an episode in every env."""
        obs, _ = unseeded(self.env.reset, seed=seed)
        with explain("Can't read the observations", "Give finite Box, Discrete, Dict or Tuple ones."):
            self.obs.copy_(self.flat(self.observation_space, obs))
            np.asarray_chkfinite(self.obs.cpu())
        example = torch.utils._pytree.tree_leaves(obs)[0]  # actions go back as this kind of array
        self.as_array: Callable = Tensor.numpy if isinstance(example, np.ndarray) else Tensor.detach
        if "jax" in type(example).__module__:
            self.as_array = example.__array_namespace__().from_dlpack
        self.home = as_tensor(example).device
        for x in (self.ended, self.idle, self.running):
            x.zero_()

    def step(self, action: Tensor) -> tuple[Tensor, ...]:
        """next_obs [N, O], then reward, terminated, truncated and real, [N] each, until the next call.

        next_obs is the true final observation where an episode ends. A row that isn't `real` is no transition.
        """
        action = self.as_array(self.to_env(action).to(self.home))
        result = self.env.step(action) if self.args.compile_env else unseeded(self.env.step, action)
        self.last_result = None if self.args.compile_env else result  # or JAX may reuse memory that we have yet to read
        obs, *outcome, info = result
        self.add_terms(info.get("log", {}))
        last_info = info | info.get("final_info", {})
        success = last_info.get("is_success", last_info.get("success"))
        self.judged |= success is not None
        obs = self.flat(self.observation_space, obs)
        columns = [*outcome, self.own_reward, success]
        columns = [x if x is None else as_tensor(x).to(self.args.device).flatten() for x in columns]
        return self.account(obs, self.final_obs(obs, info), *columns)

    def to_env(self, action: Tensor) -> Tensor:
        """A new tensor, so the env may read it late."""
        centre, radius, low, high = self.units
        action = action.nan_to_num()  # the log reports a divergence, which needn't crash the env
        return (centre + radius * action).clamp(low, high).to(self.dtype)

    def add_terms(self, log: dict) -> None:
        for key, x in log.items():
            if not key.startswith("_") and not isinstance(x, str | dict):  # _key says which envs gave key
                with contextlib.suppress(TypeError, ValueError):  # as for an array of text
                    x = as_tensor(x).float()
                    term = torch.stack([x.nansum(), as_tensor(log.get(f"_{key}", ~x.isnan())).sum()])
                    self.terms[key] = self.terms[key].add_(term) if key in self.terms else term

    def final_obs(self, obs: Tensor, info: dict) -> Tensor | None:
        """[N, O], with the final observation where an episode has ended. None if the env gives none."""
        final: Any = None if self.mode == "NextStep" else info.get("final_obs", info.get("final_observation"))
        if final is not None and self.changes_obs:
            raise UserError("A vector wrapper would miss each final observation. Change observations inside the env.")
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
        resets_late = final is None and self.mode != "SameStep"  # on the step after an end, which plays nothing
        played = ~(self.ended & self.idle & resets_late)
        terminated = played & terminated.bool()
        truncated = played & truncated.bool()
        ends = terminated | truncated

        # Where an episode ends, the state that it ended in. Failing that, the one before.
        guessed = final is None and not resets_late
        if final is None:
            final = self.obs if guessed else obs
        next_obs = torch.where(ends[:, None], final, obs)
        broken = played & ~(reward + next_obs.sum(1)).isfinite()
        real = ~self.idle & ~broken

        # The log's sums.
        own_reward = torch.where(played & ~broken, reward if own_reward is None else own_reward, 0)
        self.running[:2] = self.running[:2] * ~self.ended + torch.stack([own_reward, played])
        self.running[2] = torch.zeros_like(ends) if success is None else success.float().nan_to_num()
        self.sums += torch.stack([*(self.running * ends), ends, truncated & ~terminated & guessed, broken]).sum(1)
        self.streak.copy_(torch.where(played, (self.streak + 1) * broken, self.streak))

        # What the next step starts from.
        self.ended.copy_(ends)
        self.idle.copy_((ends & resets_late) | ~obs.sum(1).isfinite())
        self.obs.copy_(torch.where(self.idle[:, None], 0, obs))
        next_obs = torch.where(real[:, None], next_obs, 0)
        return next_obs, torch.where(real, reward.float(), 0), terminated, truncated, real

    def flat(self, space: Any, x: Any) -> Tensor:
        """A batch of observations as [N, O], with what only the critic sees at the end."""
        if isinstance(space, gym.spaces.Dict | gym.spaces.Tuple):
            parts = enumerate(space) if isinstance(space, gym.spaces.Tuple) else space.items()
            return torch.cat([self.flat(part, x[key]) for key, part in parts], dim=1)
        x = as_tensor(x).to(self.args.device)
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
        # While some env is still in its first episode, those that have ended are the short ones.
        played = (step - self.first_step) // self.args.num_envs
        biased = played < self.args.eval_max_steps and (self.running[1] * ~self.ended).max() >= played
        nothing_better = step >= self.args.total_timesteps and not run.episodes
        if count and (nothing_better or not biased):
            row["charts/episodes"] = count
            row["charts/episodic_return"] = total / count
            row["charts/episodic_length"] = length / count
            row |= {"charts/success_rate": successes / count} if self.judged else {}
            run.episodes = [row]
        return row

    def row(self, _info: dict) -> dict:
        """The episodes so far."""
        return {"charts/episodic_return": self.running[0].mean().item()}

    def state_dict(self) -> dict:
        """The env's own, such as the level of a curriculum."""
        return copy.deepcopy(getattr(self.stateful, "state_dict", dict)())

    def load_state_dict(self, state: dict) -> None:
        if state:
            self.stateful.load_state_dict(copy.deepcopy(state))


def as_tensor(x: Any) -> Tensor:
    """A number, or an array of NumPy, torch or JAX. It may share the env's memory."""
    if isinstance(x, Tensor):
        return x.detach()
    if "jax" in type(x).__module__:
        return torch.from_dlpack(x)
    boxed = getattr(x, "dtype", None) == "O"  # as Gymnasium batches np.bool_, with None where an env gave nothing
    return torch.from_numpy(np.array(x, float if boxed else None))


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
    seen = [space[key] for key in entries(args, space)[0]] if isinstance(space, gym.spaces.Dict) else [space]
    return sum(map(gym.spaces.flatdim, seen))


def open_envs(args: Args) -> Envs:
    """The envs that training steps, and others for any evaluation on the way."""
    if sys.platform == "linux":
        prepare_workers()
        ctypes.CDLL(None).mallopt(-4, 0)  # SPEED: a large batch's tensors come from the heap (M_MMAP_MAX),
        ctypes.CDLL(None).mallopt(-1, 2**31 - 1)  # which keeps their pages for the next (M_TRIM_THRESHOLD)
    envs = Envs(make_env(args), args)
    envs.reset(seed=args.seed % 2**30)
    if isinstance(envs.observation_space, gym.spaces.Dict):
        actor, critic = entries(args, envs.observation_space)
        print(f"The actor sees {actor}, and the critic {actor + critic}.")
    if args.eval_episodes and (args.eval_every or args.eval_env_kwargs):
        eager = dataclasses.replace(args, compile=False, cudagraphs=False, compile_env=False)
        eager.env_kwargs = args.env_kwargs | args.eval_env_kwargs
        try:
            envs.twin = Envs(make_env(eager), eager)
            envs.twin.reset(seed=0)
        except Exception as error:
            raise UserError(f"Evaluation needs more envs. {error} If there can be none, use --save-every.") from error
    seed_all(args.seed)  # again, as some envs seed too
    return envs


@functools.cache
def prepare_workers() -> None:
    """A forked env would share its siblings' generators, and hang on torch's threads, which it doesn't inherit."""

    def start() -> None:
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the run, which needs its step to finish
        torch.set_num_threads(1)
        seed_all(np.random.randint(2**31))

    os.register_at_fork(before=np.random.rand, after_in_child=start)


def start(run: "Run", args: Args, envs: Envs, **parts: Any) -> None:
    """Open the run, which under --resume restores the parts and the env's own state."""
    run.callback(lambda: run.signal and sys.exit(128 + run.signal))  # closing fails if the workers got it too
    for made in filter(None, (envs, envs.twin)):
        run.callback(made.close)
    if args.tf32:
        run.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
        torch.set_float32_matmul_precision("high")
    run.start(args, envs, **parts)
    envs.reset(seed=run.seed)
    envs.first_step = run.step
    run.episodes = run.episodes[-1:]  # here a row is the mean of many


def play(agent: Agent, args: Args, training_envs: Envs) -> Iterator[dict]:
    """The rows of greedy episodes. Every env plays as many, since the first to end would favour short ones."""
    envs = training_envs.twin or training_envs  # without a twin, training is over
    state = (envs if args.eval_env_kwargs else training_envs).state_dict()
    for first in range(0, args.eval_episodes, args.num_envs):
        envs.load_state_dict(state)  # a curriculum learns nothing from evaluation
        envs.reset(seed=1_000_000 + first)
        result = envs.running.clone()
        over = envs.ended.clone()
        for _ in range(args.eval_max_steps):
            envs.step(agent.greedy(agent.obs_norm(envs.obs)).detach())
            result = torch.where(over, result, envs.running)
            over |= envs.ended
            if over.all():
                break
        for total, _, success in result.T.tolist():
            yield {"charts/episodic_return": total} | ({"info/is_success": success} if envs.judged else {})
    envs.load_state_dict(state)


# -------- Below is the run: its folder, its log and the command line. It is the same in every script. --------

FILE = Path(globals().get("__file__", "notebook"))
SOURCE = FILE.read_bytes() if FILE.is_file() else b""  # now, as the file may be edited during a run
PER_LAUNCH = f"{TOOLS['switches']} baseline device num_threads run_dir resume".split()  # a resume doesn't recall these
MAY_CHANGE = "total_timesteps|async_envs|init_from|track|exp_name|(log|save)_every|eval_.*|wandb_.*|modules|versions"


class Run(contextlib.ExitStack):
    """The run's folder, its progress line, its evaluations, and wandb under --track."""

    step = 0  # env steps that the weights have seen
    updates = 0  # for the training loop to count
    signal = 0  # the number of one that has asked the run to stop
    evaluated = False  # whether a finished run has had its last evaluation
    wandb: Any = None

    def start(self, args: Args, *envs: Any, **parts: Any) -> None:
        """About once a minute, on a signal and when the loop ends, it saves `parts`: anything with a state_dict()."""
        self.args, self.env, self.agent = args, envs[0], parts["agent"]
        self.given = parts | {f"envs{i or ''}": env for i, env in enumerate(envs) if hasattr(env, "state_dict")}
        self.began = time.time()
        self.episodes: list[dict] = []  # the rows of the last 100
        self.kept: dict = {}  # numbers and tensors of yours that a resume should find again
        self.callback(lambda: setattr(self.agent, "recent_return", self.recent_return()))
        self.callback(lambda: self.signal and sys.exit(128 + self.signal))  # whatever else the signal has broken
        self.refuse_mistakes()
        label = args.exp_name or FILE.stem
        about = {"exp_name": label, "format": 3, "versions": {x.__name__: x.__version__ for x in (torch, gym, np)}}
        self.config = json.loads(json.dumps(vars(args) | self.env.spaces | about, default=str))
        name = re.sub(r"[^\w.-]", "_", f"{args.env_id}__{label}__{args.seed}__{self.began}")
        self.dir = self.agent.run_dir = Path(args.run_dir or f"runs/{name}")
        if any(self.dir.glob("*.pt")) and not (self.dir / "metrics.jsonl").exists():
            raise UserError(f"{self.dir} holds other weights. Choose another --run-dir.")
        with explain(f"Can't use {self.dir}", "Is another run using it, or is the disk full?"):
            self.enter_context(filelock.FileLock(self.dir / ".lock", timeout=0))  # which makes the folder
            self.file = self.enter_context((self.dir / "metrics.jsonl").open("a+", buffering=1))
        if (self.dir / "config.json").exists():
            self.restore()
        elif args.init_from:
            self.init_from(Path(args.init_from))
        self.seed = seed_all(args.seed, 1 + self.step)  # for the envs
        self.last_step, self.last_time = self.step, time.time()  # of the last progress line
        print(f"{self.dir}: from step {self.step}")
        if self.step < args.total_timesteps:  # a finished run stays as it is
            self.begin_training(label, name)
        self.push(lambda error, *_: None if error or self.evaluated else self.evaluate())
        self.push(lambda error, *_: None if error or self.step >= args.total_timesteps else self.checkpoint())

    def refuse_mistakes(self) -> None:
        if torch.get_default_dtype() != torch.float32:
            raise UserError("A module has changed torch's default dtype. Give its tensors a dtype= instead.")
        owned = {*self.agent.modules(), *self.agent.parameters()}
        for x in torch.utils._pytree.tree_leaves([vars(module) for module in self.agent.modules()]):
            if isinstance(x, nn.Module | nn.Parameter) and x not in owned:
                raise UserError("Layers in a plain list or dict are neither trained nor saved. Use nn.ModuleList.")

    def begin_training(self, label: str, name: str) -> None:
        if self.args.onednn:
            use_onednn(self)
        self.checkpoint()  # before config.json, so that every folder with one can be resumed
        script = self.dir / "script.py"
        if script.exists() and script.read_bytes() != SOURCE:
            script.replace(self.dir / f"script-until-{self.step}.py")
        with whole(script) as file:
            file.write(SOURCE)
        if self.args.track:
            self.track(label, name)
        self.config["modules"] = checksums() | self.config.get("modules", {})  # an edit stays on record
        self.config["gpu"] = torch.cuda.get_device_name() if "cuda" in self.args.device else None
        with whole(self.dir / "config.json") as file:
            file.write(json.dumps(self.config, indent=1).encode())
        for number in signal.valid_signals() & {1, 2, 15}:  # SIGHUP, SIGINT and SIGTERM
            with contextlib.suppress(ValueError):  # only the main thread may handle one
                if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
                    self.callback(signal.signal, number, signal.signal(number, self.stop))  # until the run ends

    def stop(self, number: int, _frame: object) -> None:
        """A signal lets the step finish and be saved. A Ctrl-C that comes 2 s later waits only for a save."""
        if self.signal and number == signal.SIGINT and self.next_checkpoint and time.time() > self.signalled_at + 2:
            raise KeyboardInterrupt
        self.signal = number
        self.signalled_at: float = time.time()

    def track(self, label: str, name: str) -> None:
        """Join the caller's wandb run, or start one in a group with this setting's other seeds."""
        import wandb

        self.wandb = wandb.run
        if not self.wandb:
            setting = zlib.crc32(repr(self.config | {"seed": 0, "run_dir": "", "resume": False}).encode() + SOURCE)
            project = self.args.wandb_project_name or os.getenv("WANDB_PROJECT", "briskrl")
            group = os.getenv("WANDB_RUN_GROUP", f"{self.args.env_id}__{label}__{setting:x}")
            project, group, name = self.config.get("wandb_run", (project, group, os.getenv("WANDB_NAME", name)))
            where = {"project": project, "entity": self.args.wandb_entity, "group": group, "name": name}
            with explain("wandb can't start", "Run wandb login, or set WANDB_MODE=offline."):
                self.wandb = wandb.init(**where, id=self.config.get("wandb_id"), resume="allow", dir=self.dir)
            self.push(lambda _, error, __: self.wandb.finish(int(error is not None)))
        self.config.update(wandb_id=self.wandb.id, wandb_run=[self.wandb.project, self.wandb.group, self.wandb.name])
        self.wandb.config.update(self.config, allow_val_change=True)
        self.wandb.define_metric("*", step_metric="global_step")  # wandb's own step can't go back after a resume
        self.wandb.save(self.dir / "script.py", self.dir, glob=False)

    def write(self, step: int, row: dict) -> None:
        """Add one row to metrics.jsonl. A tensor becomes a number, or a list."""
        row = {"global_step": step, "charts/wall_time": time.time() - self.began} | row
        line = json.dumps(row, default=lambda x: x.squeeze().tolist())
        with explain("Can't write the log", "Free some disk space, and --resume."):
            print(line, file=self.file)
        if self.wandb:
            self.wandb.log(json.loads(line))

    def log_episode(self, step: int, row: dict | None) -> None:
        if row:
            self.episodes = [*self.episodes[-99:], row]
            self.write(step, row | success_rate(self.episodes, "charts"))

    def recent_return(self) -> float:
        """The mean of the last 20 episodes. An env may never end one, so until then it is the return so far."""
        return np.mean([row["charts/episodic_return"] for row in self.episodes[-20:] or [self.env.row({})]])

    def record(self, step: int, stats: dict) -> None:
        """Do whatever is due, now that the weights have seen `step` env steps. Only here is the state whole."""
        args = self.args
        taken = step - self.step
        self.step = step
        last = step >= args.total_timesteps
        if last or (args.log_every and step % args.log_every < taken and not self.signal):  # Ctrl-C ends `| tee` too
            self.report(stats)
        if args.eval_every and step % args.eval_every < taken and not last:
            self.evaluate()
        if args.save_every and step % args.save_every < taken:
            self.save(f"snapshots/{step}.pt")
        if last or time.time() > self.next_checkpoint or self.signal:  # last, so that none can come in between
            self.checkpoint()
        if self.signal:
            sys.exit(128 + self.signal)

    def report(self, stats: dict) -> None:
        if not all(torch.as_tensor(x).isfinite().all() for name, x in stats.items() if "loss" in name):
            raise UserError(f"The loss is NaN or infinite by step {self.step}. Lower the learning rate.")
        hooked = any(p._backward_hooks or p._post_accumulate_grad_hooks for p in self.agent.parameters())
        if hooked and (self.args.compile or self.args.cudagraphs):
            raise UserError("A graph skips a gradient hook. Edit .grad between backward() and step().")
        sps = (self.step - self.last_step) / (time.time() - self.last_time)
        self.last_step, self.last_time = self.step, time.time()
        so_far = {} if self.episodes else {"charts/return_so_far": self.recent_return()}
        self.write(self.step, stats | so_far | {"charts/SPS": sps})
        left = max(self.args.total_timesteps - self.step, 0) / sps
        recent = f"return {self.recent_return():.5g}" + " so far" * len(so_far)
        print(f"step {self.step}  {sps:.0f} steps/s  {recent}  {left:.0f} s left", flush=True)

    def evaluate(self) -> None:
        """Greedy episodes, which leave the agent and the generators as they were."""
        if not self.args.eval_episodes:
            return
        kind = "cuda" if torch.cuda.is_initialized() else torch.device(self.args.device).type  # an env may use a GPU
        gpus = [] if kind == "cpu" else range(torch.get_device_module(kind).device_count())
        with torch.random.fork_rng(gpus, device_type=kind), contextlib.ExitStack() as stack:
            stack.callback(random.setstate, random.getstate())
            stack.callback(np.random.set_state, np.random.get_state())
            for module in reversed(list(self.agent.modules())):  # so that parents go back first
                stack.callback(module.train, module.training)
            seed_all(0)
            rows = list(play(self.agent.eval(), self.args, self.env))
        returns = [row["charts/episodic_return"] for row in rows]
        for value in returns[: self.args.eval_episodes]:
            self.write(self.step, {"eval/episodic_return": value})
        summary = {"eval/return_mean": np.mean(returns), "eval/return_std": np.std(returns)}
        for key in {key for row in rows for key in row if key.startswith("info/")}:
            summary[f"eval/{key}"] = np.mean([row[key] for row in rows if key in row])
        self.write(self.step, summary | success_rate(rows, "eval"))
        print(f"step {self.step}: greedy return {np.mean(returns):.5g}")

    def parts(self) -> dict:
        """The agent's own state_dict() leaves out what is no nn.Module, such as torch.optim's optimizers."""
        return self.given | {name: x for name, x in vars(self.agent).items() if hasattr(x, "state_dict")}

    def save(self, name: str, without: str = "replay") -> None:
        if not all(x.isfinite().all() for x in self.agent.parameters()):
            raise UserError(f"The weights are NaN by step {self.step}. Lower the learning rate.")
        state = {key: part.state_dict() for key, part in self.parts().items() if key != without}
        state["global_step"] = self.step
        state["run"] = self.updates, self.kept, time.time() - self.began, self.file.tell()
        with whole(self.dir / name) as file:
            torch.save(state, file)
            file.flush()
            if kinds := torch.serialization.get_unsafe_globals_in_checkpoint(file.name):
                raise UserError(f"{name} wouldn't load, as it holds {kinds}. Keep only tensors and Python's types.")

    def checkpoint(self) -> None:
        began = time.time()
        self.next_checkpoint = 0.0  # which tells `stop` that one is being written
        self.save("weights.pt")
        self.save("checkpoint.pt", without="")
        self.next_checkpoint = time.time() + np.clip(50 * (time.time() - began), 60, 600)  # later, for a large replay

    def restore(self) -> None:
        if not self.args.resume:
            raise UserError(f"{self.dir} already holds a run. Add --resume, or choose another --run-dir.")
        saved = read_config(self.dir)
        path = self.dir / "checkpoint.pt"
        if saved.get("format") != 3 or not path.exists():
            mend = "Use its script.py" if path.exists() else "It has no checkpoint, so only --init-from applies"
            raise UserError(f"This script can't resume {self.dir}. {mend}. `briskrl convert` updates an old run.")
        for name, value in saved.items():
            if value != self.config.get(name, value) and name not in PER_LAUNCH and not re.fullmatch(MAY_CHANGE, name):
                raise UserError(f"This run has {name} = {value}. Keep that, or start anew with --init-from.")
        for name in {name for name, x in checksums().items() if saved.get("modules", {}).get(name, x) != x}:
            print(f"{sys.modules[name].__file__} has changed since this run began, and the run now mixes both.")
        self.config = saved | self.config
        with explain(f"Can't restore {path}", "Use the folder's script.py, or --init-from."):
            assert not zipfile.ZipFile(path).testzip(), "it is damaged"  # which torch.load wouldn't notice
            move = torch.serialization.default_restore_location  # what was on a GPU goes to our device
            state = torch.load(path, lambda x, at: move(x, "cpu" if at == "cpu" else self.args.device), mmap=True)
            for name, part in self.parts().items():
                if name in state or not name.startswith("envs"):  # an env may have gained its state_dict() since
                    part.load_state_dict(state[name])
        self.step = state["global_step"]
        self.updates, self.kept, seconds, logged = copy.deepcopy(state["run"])  # which lets go of the file
        self.began -= seconds
        self.file.seek(logged)
        late = self.file.read()  # rows from after the checkpoint
        if late and (self.step < saved["total_timesteps"] or "eval/return_mean" not in late):  # they will be redone
            (self.dir / f"metrics-dropped-{time.time_ns()}.jsonl").write_text(late)
            self.file.truncate(self.file.seek(logged))
        log = Path(self.file.name).read_text().splitlines()
        self.episodes = [json.loads(line) for line in log if '"charts/episodic_return"' in line][-100:]
        self.evaluated = self.step >= self.args.total_timesteps and "eval/return_mean" in str(log[-1:])

    def init_from(self, folder: Path) -> None:
        """Take a run's weights and normalisers, and none of its optimizers."""
        saved = read_config(folder)
        for name in saved.keys() & {"observation_space", "norm_obs", "rescale_actions", "actor_obs", "critic_obs"}:
            theirs, ours = (re.sub(r"Box\([^(]*", "", str(x[name])) for x in (saved, saved | self.config))  # no bounds
            if theirs != ours:
                raise UserError(f"The weights in {folder} need {name} = {saved[name]}. Keep that.")
        with explain(f"Can't start from {folder}", "Give a run of the same networks, or `briskrl convert` it."):
            state = torch.load(folder / "weights.pt", "cpu")
            fresh = {name: x for name, x in self.agent.state_dict().items() if "optimizer." in name}
            self.agent.load_state_dict(state["agent"] | fresh)
            for name in self.parts().keys() & {"obs_norm", "return_norm"}:
                self.parts()[name].load_state_dict(state[name])


def success_rate(rows: list[dict], prefix: str) -> dict:
    """Nothing, unless some episode has said if it succeeded. One that doesn't say has failed."""
    said = [row["info/is_success"] for row in rows if "info/is_success" in row]
    return {f"{prefix}/success_rate": sum(said) / len(rows)} if said else {}


def checksums() -> dict:
    """Of each imported module that isn't installed, so that opening the run can notice an edit."""
    files = {name: Path(str(getattr(module, "__file__", ""))) for name, module in sys.modules.copy().items()}
    own = {name: file for name, file in files.items() if not re.search(r"-packages|/python3\.|^__", f"{name} {file}")}
    return {name: zlib.crc32(file.read_bytes()) for name, file in own.items() if file.is_file()}


def read_config(folder: Path) -> dict:
    with explain(f"Can't read {folder}/config.json", "Give a run's folder."):
        return json.loads((folder / "config.json").read_bytes())


@contextlib.contextmanager
def whole(path: Path) -> Iterator:
    """A file to write, which appears whole or not at all."""
    partial = path.with_suffix(".partial")
    with explain(f"Can't write {path}", "Free some disk space, and --resume."), contextlib.ExitStack() as stack:
        stack.callback(partial.unlink, missing_ok=True)
        path.parent.mkdir(exist_ok=True)
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file)
        partial.replace(path)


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
        tensor: Any = torch._dynamo.variables.TensorVariable
        read_grad: Any = getattr(tensor, "method_attr_grad", None)
        if "TensorVariable" in str(read_grad):  # torch's own, in 2.13 and 2.14: it gives out Dynamo's only None,
            tensor.method_attr_grad = lambda *inputs: copy.copy(read_grad(*inputs))  # which then turns into a .grad
    torch.set_num_threads(args.num_threads)
    torch.backends.cudnn.allow_tf32 = False  # float32 convolutions, like the matmuls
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
    amd = args.device == "cpu" and "AMD" in str(cpu) and bool(cpu.get("avx512_bf16"))
    defaults["onednn"] = amd and defaults.get("onednn", max(args.hidden_sizes, default=0) >= 256)  # small layers lose
    defaults.update(cudagraphs=args.compile and "cuda" in args.device, fuse_thin=True, transposed=args.device == "cpu")
    for name, on in defaults.items():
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


def parse_args(argv: list[str], recall: bool = True) -> Args:
    """tyro's parser, taught 1e6, JSON, and what wandb's sweeps write. A resumed run's flags are the defaults."""
    readers: dict = {int: lambda word: int(f"{float(word):.17g}"), dict: json.loads}  # 1e6 is whole, and 1.5 isn't
    registry = tyro.constructors.ConstructorRegistry()

    @registry.primitive_rule
    def rule(info: Any) -> Any:
        if read := readers.get(info.type):
            spec = tyro.constructors.PrimitiveConstructorSpec
            return spec(1, info.type.__name__.upper(), lambda words: read(*words), lambda _: True, lambda x: [str(x)])

    words = [new for word in argv for new in respell(word)]
    args = tyro.cli(Args, args=words, description=__doc__, config=[tyro.conf.DisallowNone], registry=registry)
    if not recall or not args.resume or not Path(f"{args.run_dir}/config.json").exists():
        return args
    saved = read_config(Path(f"{args.run_dir}"))
    names = [name for name, x in vars(args).items() if name not in PER_LAUNCH and saved.get(name) not in (None, str(x))]
    kept = [f"--{name}={json.dumps(saved[name]) if type(saved[name]) is dict else saved[name]}" for name in names]
    return parse_args(kept + argv, recall=False)


def respell(word: str) -> list[str]:
    """--flag=False as --no-flag, --flag=[64, 64] as --flag 64 64, and --flag=MyEnum.b as --flag=b."""
    name, _, value = word[2:].partition("=")
    kind = str(Args.__annotations__.get(name.replace("-", "_")))
    if "bool" in kind and value.lower() in ("true", "false"):
        return [f"--{name}" if value.lower() == "true" else f"--no-{name}"]
    if re.match("tuple|list", kind) and value.startswith("["):
        return [f"--{name}", *re.findall(r"[^][', ]+", value)]
    return [re.sub(r"=\w+\.", "=", word) if "<enum" in kind else word]


if __name__ == "__main__":
    train(parse_args(sys.argv[1:]))
