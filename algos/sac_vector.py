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

import collections
import contextlib
import copy
import ctypes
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
    is_flat_box = isinstance(box, gym.spaces.Box) and box.low.ndim == 1
    if not is_flat_box or box.low.dtype.kind != "f":
        raise UserError(f"Can't act in {box}. Wrap it as a flat Box of floats.")
    span = 2 * args.action_radius
    top = np.minimum(box.high, args.action_radius)
    low = np.where(box.low < -1e18, top - span, box.low)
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
        if not self.on:
            return x
        x = (x - self.mean) / self.std()
        return x.clamp(-10, 10)

    def learn(self, x: Tensor, real: Tensor) -> None:
        """Add the rows of x [B, size] where `real` [B] is 1 to the statistics (Chan et al., 1979)."""
        if self.on:
            count = real.sum()
            weight = real[:, None] / count.clamp(min=1)
            mean = (weight * x).sum(0)
            var = (weight * (x - mean).square()).sum(0)
            share = count / self.count.add_(count).clamp(min=1)
            shift = mean - self.mean
            self.var.lerp_(var + (1 - share) * shift.square(), share)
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
        latest = torch.column_stack(fields)
        self.window.copy_(torch.cat([self.window[1:], latest[None]]))
        obs_dim, action_dim, *_ = self.widths
        widths = [obs_dim, action_dim, obs_dim, 1, 1, 1, 1]
        first, *later = [step.split(widths, dim=1) for step in self.window]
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
        numbers = self.count + real.cumsum(0) - 1
        slots = torch.where(real, numbers % self.capacity, self.capacity)
        transitions = [obs, action, reward, next_obs, terminated, steps]
        self.rows[slots] = torch.cat(transitions, dim=1)
        self.count += real.sum()

    def sample(self, batch_size: int) -> tuple[Tensor, ...]:
        """obs, action, the discounted sum of rewards, next_obs, terminated and the steps between, [B, width] each."""
        # randint takes no tensor for a bound, so draw from a huge range and wrap around.
        huge = 2**31 - 1 if self.rows.is_mps else 2**62
        size = self.count.clamp(1, self.capacity)
        index = torch.randint(huge, (batch_size,), device=self.rows.device) % size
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
    with Run() as run:
        envs = open_envs(args, run)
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
            outcome = envs.step(torch.detach(action))  # Dynamo skips a function with no tensor and no `torch`
            store(obs, action, *outcome)

        on_cpu = args.device == "cpu" and not args.cudagraphs  # where these two gain too little to be worth compiling
        act = choose if on_cpu else in_a_graph(choose, args)
        store = keep if on_cpu else in_a_graph(keep, args)
        step_envs = whole_step(play_step, args)
        update = speed_up(agent.update, args)
        stats: dict[str, Tensor] = {}

        start(run, args, envs, agent=agent, replay=replay)
        for step in range(run.step + args.num_envs, args.total_timesteps + args.num_envs, args.num_envs):
            t = step // args.num_envs  # steps of each env
            step_envs(step <= args.learning_starts)
            if step > args.learning_starts and t >= args.n_steps and t % args.train_frequency == 0:
                for _ in range(args.gradient_steps):
                    run.updates += 1
                    train_actor = run.updates % args.policy_frequency == 0
                    stats |= update(replay, train_actor)
            run.record(step, stats | envs.tally.summary(run, step))
    return agent


TOOLS = {  # what check, load and the other tools can't work out
    "algorithm": "sac_vector",
    "switches": "compile cudagraphs lerp batched_values onednn fuse_thin transposed compile_env",
    "scratch": "stats replay.rows replay.window",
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
        custom_op = re.match(r"torch\._?ops\.(?!aten|_c10d|higher_order)", str(getattr(node.target, "__module__", "")))
        if custom_op and args.cudagraphs and args.compile_env:
            raise UserError(f"A CUDA graph misses what `{node.name}` may do on its own stream. Drop --compile-env.")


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


def in_a_graph(fn: Callable, args: Args) -> Callable:
    """A part of a step, in a graph of its own, unless --compile-env makes the whole step one."""
    fast = fn if args.compile_env else speed_up(fn, args)

    @functools.cache
    def slot(position: int, shape: tuple, dtype: torch.dtype) -> Tensor:  # a lasting address for each argument
        return torch.empty(shape, dtype=dtype, device=args.device)

    def at_fixed_addresses(*inputs: Any) -> object:  # an env gives new tensors, and a CUDA graph reads the recorded
        slots = []
        for i, x in enumerate(inputs):
            if torch.is_tensor(x):
                x = slot(i, x.shape, x.dtype).copy_(x)
            slots.append(x)
        return fast(*slots)

    return at_fixed_addresses if args.cudagraphs and not args.compile_env else fast


def whole_step(fn: Callable, args: Args) -> Callable:
    if args.compile_env and not args.compile and not args.cudagraphs:
        raise UserError("--compile-env needs a graph to join. Add --compile or --cudagraphs.")
    return speed_up(fn, args) if args.compile_env else fn  # SPEED: acting, the env and the bookkeeping fuse


def is_plain_mlp(net: nn.Module) -> bool:
    """Whether net is still Linear and ReLU by turns, with no hook or patch that batching would skip."""
    for m in net.modules():
        hooked = m._forward_hooks or m._forward_pre_hooks or m._backward_hooks or m._backward_pre_hooks
        replaced = "forward" in vars(m) or m.forward.__name__ != "forward"
        if hooked or replaced or getattr(m, "bias", 0) is None:
            return False
    kinds = [type(m) for m in net.modules()]
    hidden = [nn.Linear, nn.ReLU] * (len(kinds) // 2 - 1)
    return kinds == [nn.Sequential, *hidden, nn.Linear]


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


def use_tf32(run: "Run") -> None:
    """Let a GPU round the inputs of matmuls and convolutions, until the run ends. This changes results."""
    run.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
    torch.set_float32_matmul_precision("high")
    torch.backends.cudnn.allow_tf32 = True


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
    """Any Gymnasium vector env, as flat tensors on the device."""

    def __init__(self, env: Any, args: Args) -> None:
        self.env = env
        self.args = args
        self.close = env.close
        mode = env.metadata.get("autoreset_mode")
        self.mode = mode and gym.vector.AutoresetMode(mode).value
        if self.mode == "Disabled" or env.num_envs != args.num_envs:
            raise UserError(f"The env must be {args.num_envs} envs that reset themselves. Check make_env.")
        wrappers, own = unwrap(env)
        self.changes_obs = any(isinstance(x, gym.vector.VectorObservationWrapper) for x in wrappers)
        self.own_reward: Tensor | None = None
        if wrappers:
            own.step = functools.partial(self.keep_reward, own.step)

        self.observation_space = space = env.single_observation_space
        self.action_space = env.single_action_space
        self.spaces = {"observation_space": str(space), "action_space": str(self.action_space)}
        if isinstance(space, gym.spaces.Dict):
            actor, critic = entries(args, space)
            self.observation_space = gym.spaces.Dict([(key, space[key]) for key in actor + critic])
        self.to_env = ToEnv(self.action_space, args)

        zeros = functools.partial(torch.zeros, device=args.device)
        self.obs = zeros(args.num_envs, gym.spaces.flatdim(self.observation_space))  # what to act on
        self.ended = zeros(args.num_envs, dtype=torch.bool)  # whether the last step ended an episode
        self.idle = zeros(args.num_envs, dtype=torch.bool)  # whether the next step only resets, or starts from a NaN
        self.tally = Tally(args, self.ended)
        self.row = self.tally.row
        self.account = in_a_graph(self.count_step, args)
        self.twin: Envs | None = None  # other envs, for evaluation

    def keep_reward(self, step: Callable, action: Any) -> tuple:
        """The step under make_env's wrappers, whose reward is the one to log."""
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
        for x in (self.ended, self.idle, self.tally.running):
            x.zero_()

    def step(self, action: Tensor) -> tuple[Tensor, ...]:
        """next_obs [N, O], then reward, terminated, truncated and real, [N] each, until the next call.

        next_obs is the true final observation where an episode ends. A row that isn't `real` is no transition.
        """
        action = self.as_array(self.to_env(action).to(self.home))
        result = self.env.step(action) if self.args.compile_env else unseeded(self.env.step, action)
        self.last_result = None if self.args.compile_env else result  # or JAX may reuse memory that we have yet to read
        obs, *outcome, info = result
        success = self.tally.read(info)
        obs = self.flat(self.observation_space, obs)
        columns = [as_column(x, self.args.device) for x in (*outcome, self.own_reward, success)]
        return self.account(obs, self.final_obs(obs, info), *columns)

    def final_obs(self, obs: Tensor, info: dict) -> Tensor | None:
        """[N, O], with the final observation where an episode has ended. None if the env gives none."""
        final: Any = info.get("final_obs", info.get("final_observation"))
        if final is None or self.mode == "NextStep":
            return None
        if self.changes_obs:
            raise UserError("A vector wrapper would miss each final observation. Change observations inside the env.")
        space = self.observation_space
        if not isinstance(final, np.ndarray) or final.dtype != object:
            return self.flat(space, final)
        rows = [i for i, x in enumerate(final) if x is not None]  # Gymnasium's own envs list just those
        batch: Any = gym.vector.utils.create_empty_array(space, len(rows))
        batch = gym.vector.utils.concatenate(space, final[rows], batch)
        obs = obs.clone()
        obs[rows] = self.flat(space, batch)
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
        own_reward = reward if own_reward is None else own_reward
        self.tally.add(own_reward, success, played, ends, broken, guessed=truncated & ~terminated & guessed)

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


def unwrap(env: Any) -> tuple[list, Any]:
    """make_env's vector wrappers, and the env under them. It refuses what would lose a state or spoil the log."""
    wrappers = []
    while isinstance(env, gym.vector.VectorWrapper):
        wrappers.append(env)
        env = env.env

    def single_envs_have(name: str) -> bool:
        return any(env.call("has_wrapper_attr", name))

    options = getattr(getattr(env, "spec", None), "kwargs", ())  # make_vec's, whose wrappers go around each single env
    spoiled = "wrappers" in options and any(map(single_envs_have, ["obs_rms", "reward", "return_rms"]))
    if spoiled or any(hasattr(wrapper, "obs_rms") for wrapper in wrappers):
        raise UserError("Use --norm-obs for NormalizeObservation, and gym.wrappers.vector's to change rewards.")
    if isinstance(env, gym.vector.AsyncVectorEnv) and single_envs_have("load_state_dict"):
        raise UserError("The state of envs in subprocesses can't be saved. Drop vectorization_mode.")
    return wrappers, env


class ToEnv:
    """Turns the agent's actions into a new tensor of the env's, which it may read late."""

    def __init__(self, space: Any, args: Args) -> None:
        self.dtype = torch.from_numpy(np.zeros(1, space.dtype)).dtype
        self.discrete = isinstance(space, gym.spaces.Discrete)
        if self.discrete:
            self.first = int(space.start)
        else:
            centre, radius = action_units(args, space)
            self.centre = torch.tensor(centre, device=args.device)
            self.radius = torch.tensor(radius, device=args.device)
            self.low = torch.tensor(space.low, device=args.device)
            self.high = torch.tensor(space.high, device=args.device)

    def __call__(self, action: Tensor) -> Tensor:
        if self.discrete:
            return (self.first + action).to(self.dtype)
        action = self.centre + self.radius * action.nan_to_num()  # a divergence needn't crash the env
        return action.clamp(self.low, self.high).to(self.dtype)


class Tally:
    """The sums behind the log. They stay on the device until a row is due."""

    SUMS = ("return", "length", "success", "episodes", "guessed", "nan_rows")

    def __init__(self, args: Args, ended: Tensor) -> None:
        self.args = args
        self.ended = ended  # [N]: whether the last step ended an episode
        self.running = torch.zeros(3, args.num_envs, device=args.device)  # each episode's return, length and success
        self.streak = torch.zeros(args.num_envs, device=args.device)  # NaN steps in a row
        self.sums = torch.zeros(len(self.SUMS), device=args.device)
        self.unlogged: Any = collections.Counter()  # the same sums on the host, until a row has had them
        self.terms: dict = {}  # the sum and count of each number in info["log"]
        self.judged = False  # whether the env tells of success
        self.first_step = 0  # at which the run started or resumed
        self.say_once = functools.cache(say)

    def read(self, info: dict) -> Any:
        """Add up the numbers in info["log"]. Returns each env's success, if it tells."""
        log = info.get("log", {})
        for key, x in log.items():
            if not key.startswith("_") and not isinstance(x, str | dict):
                with contextlib.suppress(TypeError, ValueError):  # as for an array of text
                    x = as_tensor(x).float()
                    given = as_tensor(log.get(f"_{key}", ~x.isnan()))  # which envs gave it
                    term = torch.stack([x.nansum(), given.sum()])
                    self.terms[key] = self.terms[key].add_(term) if key in self.terms else term
        info = info | info.get("final_info", {})
        success = info.get("is_success", info.get("success"))
        self.judged |= success is not None
        return success

    def add(self, reward: Tensor, success: Any, played: Tensor, ends: Tensor, broken: Tensor, guessed: Tensor) -> None:
        """One step of every env, [N] each."""
        reward = torch.where(played & ~broken, reward, 0)
        so_far = self.running[:2] * ~self.ended
        self.running[:2] = so_far + torch.stack([reward, played])
        self.running[2] = torch.zeros_like(ends) if success is None else success.float().nan_to_num()
        total, length, succeeded = self.running * ends
        self.sums += torch.stack([total, length, succeeded, ends, guessed, broken]).sum(1)  # as SUMS names them
        self.streak.copy_(torch.where(played, (self.streak + 1) * broken, self.streak))

    def summary(self, run: "Run", step: int) -> dict[str, float]:
        """If a row of the log is due, the means since the last. Only this waits for the device."""
        args = self.args
        every = args.log_every or math.inf
        if step < args.total_timesteps and step // every == run.step // every:
            return {}
        if self.streak.max() >= 10:
            raise UserError(f"By step {step}, env {self.streak.argmax()} keeps giving NaNs. Fix it, then --resume.")
        sums = self.unlogged
        sums.update(dict(zip(self.SUMS, self.sums.tolist())))
        row = {}
        for key, (total, count) in self.terms.items():
            if count:
                row[f"info/{key}"] = float(total / count)
        for x in (self.sums, *self.terms.values()):
            x.zero_()
        if sums["guessed"]:
            self.say_once('The env gives no info["final_obs"], so a time limit bootstraps from the state before it.')
        if broken := sums.pop("nan_rows"):
            row["charts/nan_rows"] = broken

        # While some env is still in its first episode, those that have ended are the short ones. So may a few be.
        played = (step - self.first_step) // args.num_envs
        longest = (self.running[1] * ~self.ended).max()
        biased = longest >= played and played < args.eval_max_steps
        count = sums["episodes"]
        if count >= args.num_envs / 2 and not biased:
            row["charts/episodes"] = count
            row["charts/episodic_return"] = sums["return"] / count
            row["charts/episodic_length"] = sums["length"] / count
            if self.judged:
                row["charts/success_rate"] = sums["success"] / count
            run.episodes[:] = [row]
            sums.clear()
        return row

    def row(self, _info: dict) -> dict:
        """The episodes so far."""
        return {"charts/episodic_return": self.running[0].mean().item()}


def as_tensor(x: Any) -> Tensor:
    """A number, or an array of NumPy, torch or JAX. It may share the env's memory."""
    if isinstance(x, Tensor):
        return x.detach()
    if "jax" in type(x).__module__:
        return torch.from_dlpack(x)
    boxed = getattr(x, "dtype", None) == "O"  # as Gymnasium batches np.bool_, with None where an env gave nothing
    return torch.from_numpy(np.array(x, float if boxed else None))


def as_column(x: Any, device: str) -> Tensor | None:
    """A number for each env, [N]."""
    return None if x is None else as_tensor(x).to(device).flatten()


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
    actor, _ = entries(args, space)
    return sum(gym.spaces.flatdim(space[key]) for key in actor)


def open_envs(args: Args, run: "Run") -> Envs:
    """The envs that training steps, and others for any evaluation on the way."""
    if sys.platform == "linux":
        prepare_workers()
        ctypes.CDLL(None).mallopt(-4, 0)  # SPEED: a large batch's tensors come from the heap (M_MMAP_MAX),
        ctypes.CDLL(None).mallopt(-1, 2**31 - 1)  # which keeps their pages for the next (M_TRIM_THRESHOLD)
    if args.tf32:
        use_tf32(run)  # first, so that a simulator can follow it
    envs = Envs(run.open(make_env(args)), args)
    envs.reset(seed=args.seed % 2**30)
    if isinstance(envs.observation_space, gym.spaces.Dict):
        actor, critic = entries(args, envs.observation_space)
        say(f"The actor sees {actor}, and the critic {actor + critic}.")
    if args.eval_episodes and (args.eval_every or args.eval_env_kwargs):
        eager = dataclasses.replace(args, compile=False, cudagraphs=False, compile_env=False)
        eager.env_kwargs = args.env_kwargs | args.eval_env_kwargs
        try:
            envs.twin = Envs(run.open(make_env(eager)), eager)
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
    """Open the run, which under --resume restores the parts and the envs' own state."""
    run.start(args, envs, **parts)
    envs.reset(seed=run.seed)
    envs.tally.first_step = run.step
    del run.episodes[:-1]  # here a row is the mean of many


def play(run: "Run") -> Iterator[dict]:
    """The rows of greedy episodes. Every env plays as many, since the first to end would favour short ones."""
    args = run.args
    agent = run.agent
    envs = run.env.twin or run.env  # without a twin, training is over
    source = envs if args.eval_env_kwargs else run.env
    states = copy.deepcopy([layer.state_dict() for layer in stateful(source)])
    for first in range(0, args.eval_episodes, args.num_envs):
        load_states(envs, states)  # a curriculum learns nothing from evaluation
        envs.reset(seed=1_000_000 + first)
        result = envs.tally.running.clone()
        over = envs.ended.clone()
        for _ in range(args.eval_max_steps):
            envs.step(agent.greedy(agent.obs_norm(envs.obs)).detach())
            result = torch.where(over, result, envs.tally.running)
            over |= envs.ended
            if over.all():
                break
        totals, _, successes = result.tolist()
        for total, success, ended in zip(totals, successes, over.tolist()):
            row = {"charts/episodic_return": total, "cut": not ended}
            yield row | {"info/is_success": success} if envs.tally.judged else row
    load_states(envs, states)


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
