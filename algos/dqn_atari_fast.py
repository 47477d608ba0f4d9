# /// script
# requires-python = ">=3.11"
# dependencies = ["torch>=2.11", "gymnasium>=1.1", "numpy>=2", "tyro>=1", "wandb>=0.32", "filelock>=3.13",
#     "ale-py>=0.12", "opencv-python-headless"]
# ///
"""DQN (Mnih et al., 2015, nature.com/articles/nature14236) from pixels: dqn_fast.py with a CNN and a frame replay.

    python dqn_atari_fast.py --baseline                # eager PyTorch
    python dqn_atari_fast.py --compile --device cuda   # the same training, faster

Read Agent.update, then train. Each speed-up is marked SPEED, beside the code that it replaces.
In shapes, B is the batch, N the number of envs and A that of the actions.
An observation is K frames of C channels, H high and W wide.
Like CleanRL's, it runs Adam on a squared error, where the paper has RMSprop on a clipped one.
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
    """Each field is a command-line flag."""

    env_id: str = "PongNoFrameskip-v4"  # a Gymnasium id, or my_module:MyEnv-v0
    seed: int = 1  # seeds the weights, the exploration and the env
    total_timesteps: int = 10_000_000  # env steps, summed over the envs
    num_envs: int = 1  # envs stepped side by side; each env step still earns the same updates
    hidden_sizes: tuple[int, ...] = (512,)  # layer widths, after the convolutions
    buffer_size: int = 1_000_000  # replay capacity, in transitions
    batch_size: int = 32  # transitions per gradient step
    learning_starts: int = 80_000  # env steps before the first update
    train_frequency: int = 4  # env steps between training rounds
    gradient_steps: int = 1  # updates per training round
    gamma: float = 0.99  # discount
    learning_rate: float = 1e-4  # Adam's
    target_network_frequency: int = 1000  # env steps between target updates
    tau: float = 1.0  # Polyak rate of the target network; 1 copies it
    double_q: bool = False  # let the online network choose the next action (van Hasselt et al., 2016)
    start_e: float = 1.0  # first epsilon, the chance of a random action
    end_e: float = 0.01  # last epsilon
    exploration_fraction: float = 0.1  # share of the run over which epsilon falls
    frame_stack: int = 4  # frames per observation
    frame_skip: int = 4  # Atari games: frames for which an action is held
    noop_max: int = 30  # Atari games: the most idle frames at a game's start
    fire_after: int = 100  # Atari games: press FIRE at this step of a life, if the policy hasn't; 0 never does
    clip_reward: bool = True  # Atari games: learn from each reward's sign
    episodic_life: bool = True  # Atari games: learn as if a lost life ended the episode
    tf32: bool = False  # let a GPU round the inputs of convolutions and matmuls to TF32
    baseline: bool = False  # turn off every speed switch that is not named
    compile: bool = False  # each gradient step as one torch.compile graph
    cudagraphs: bool | None = None  # replay the update and the policy; on with --compile on a CUDA GPU
    async_envs: bool | None = None  # Atari games: play them in the ALE's own threads; on by default
    lerp: bool | None = None  # in-place Polyak averaging; on by default
    channels_last: bool | None = None  # convolutions in the NHWC layout; on by default
    onednn: bool | None = None  # matmuls in oneDNN; on for wide layers on AMD CPUs with AVX-512
    fuse_thin: bool | None = None  # with --compile, fuse thin layers into other kernels; on by default
    transposed: bool | None = None  # with --compile, matmuls on transposed weights; on by default on a CPU

    device: str = "cpu"  # any torch device
    num_threads: int = 1  # torch's CPU threads
    env_kwargs: dict = dataclasses.field(default_factory=dict)  # JSON for the env, as in '{"g": 9.81}'
    run_dir: str | None = None  # where the run is written; runs/NAME by default
    resume: bool = False  # continue the run in --run-dir, if there is one
    init_from: str | None = None  # a run whose weights this one starts from
    log_every: int = 10_000  # env steps between loss rows
    save_every: int = 0  # env steps between snapshots of the weights; 0 keeps only the last
    eval_every: int = 0  # env steps between evaluations; 0 evaluates only at the end
    eval_episodes: int = 10  # greedy episodes per evaluation; 0 turns it off
    eval_max_steps: int = 27_000  # where an evaluation's episode is cut short
    track: bool = False  # log to wandb
    exp_name: str = ""  # the run's label; the script's name by default
    wandb_project_name: str = ""  # $WANDB_PROJECT by default, or else briskrl
    wandb_entity: str | None = None  # a wandb team or user

    def __post_init__(self) -> None:
        settle(self, async_envs=True, lerp=True, channels_last=True)
        self.frame_skip = self.env_kwargs.get("frameskip", self.frame_skip)  # the ALE's own name for it
        require(self, 1, 1000, "frame_stack frame_skip num_envs")
        require(self, 0, 1000, "noop_max fire_after")
        require(self, 0, 1, "gamma tau start_e end_e")
        require(self, 0, 1e15, "learning_starts learning_rate exploration_fraction")
        require(self, self.num_envs, 1e15, "buffer_size")
        require(self, 1, 1e15, "train_frequency gradient_steps target_network_frequency")
        require(self, 1, 2**20, "batch_size")


def make_env(args: Args) -> gym.Env:
    """The env, with actions that count from 0. Training, evaluation and a loaded policy all get theirs here."""
    env = make_frames(args)
    if not isinstance(env.action_space, gym.spaces.Discrete):
        raise UserError(f"The actions must be Discrete, not {env.action_space}. sac_fast.py takes a Box.")
    return from_zero(env)


class Encoder(nn.Module):
    """The Nature CNN (Mnih et al., 2015)."""

    def __init__(self, args: Args, shape: Any) -> None:
        super().__init__()
        self.args = args
        self.convs = nn.Sequential(
            nn.Conv2d(shape[0], 32, kernel_size=8, stride=4),
            nn.ReLU(),
            nn.Conv2d(32, 64, kernel_size=4, stride=2),
            nn.ReLU(),
            nn.Conv2d(64, 64, kernel_size=3, stride=1),
            nn.ReLU(),
        )
        self.size = self.convs(torch.zeros(shape)).numel()

    def forward(self, obs: Tensor) -> Tensor:
        """uint8 [B, K * C, H, W] to features [B, size]."""
        if self.args.channels_last:  # SPEED: the layout that convolution kernels work in, set while it is still bytes
            obs = obs.contiguous(memory_format=torch.channels_last)
        return self.convs(obs / 255).permute(0, 2, 3, 1).flatten(1)


def mlp(*sizes: int) -> nn.Sequential:
    """Linear layers of these widths, from input to output, with ReLUs between them."""
    layers: list[nn.Module] = []
    for n_in, n_out in zip(sizes, sizes[1:-1]):
        layers += [nn.Linear(n_in, n_out), nn.ReLU()]
    return nn.Sequential(*layers, nn.Linear(sizes[-2], sizes[-1]))


class Replay:
    """A ring of single frames for each of N envs, and one ring of transitions, which takes N rows at each step.

    A transition names the last of its K + 1 frames: obs is the first K of them, and next_obs the last K.
    An episode's first K frames take slots too, so with short episodes less than --buffer-size is kept.
    """

    def __init__(self, args: Args, shape: Any, action_dim: int = 1) -> None:
        self.stack = args.frame_stack
        self.channels = shape[0] // self.stack
        self.num_envs = args.num_envs
        steps = args.buffer_size // self.num_envs
        self.capacity = steps * self.num_envs  # transitions
        self.slots = steps + 2 * self.stack  # frames of each env
        self.count = 0  # transitions ever added
        self.oldest = 0  # the first that still has its row and all its frames
        self.frame_counts = np.zeros(self.num_envs, int)  # frames ever added
        self.last_obs: Any = None
        self.widths = [action_dim, 1, 1]  # a row is its last frame's number, then action, reward and terminated
        size = (self.slots * self.num_envs, self.channels, *shape[1:])
        with explain("The replay doesn't fit", "Lower --buffer-size."):
            self.frames = torch.empty(size, dtype=torch.uint8, device=args.device)
        self.host = torch.empty(self.capacity, 1 + sum(self.widths), dtype=torch.float64)
        self.table = self.host.numpy()  # the same memory, which NumPy writes sooner
        self.rows = self.host.to(args.device)  # on a CPU, the same tensor as host
        self.host_span = torch.tensor([0, 0])  # the oldest transition, and how many there are
        self.span = self.host_span.to(args.device)

    def add(self, obs: np.ndarray, action: Any, reward: Any, next_obs: np.ndarray, terminated: Any) -> None:
        """Store a step of every env, [N, ...] each."""
        if not np.array_equal(next_obs[0, : -self.channels], obs[0, self.channels :]):
            raise UserError("The replay needs next_obs to be obs, one frame on. For more steps, use the recipe n-step.")
        if obs is not self.last_obs:  # some env has begun an episode
            for env in range(self.num_envs):
                if self.last_obs is None or not np.array_equal(obs[env], self.last_obs[env]):
                    for frame in np.split(obs[env], self.stack):
                        self.add_frames(np.array([env]), frame[None])
        self.last_obs = next_obs
        self.add_frames(np.arange(self.num_envs), next_obs[:, -self.channels :])

        new = self.rows_of_step(self.count)
        self.table[new] = np.column_stack([self.frame_counts - 1, action, reward, terminated])
        if self.rows is not self.host:
            self.rows[new].copy_(self.host[new], non_blocking=self.rows.is_cuda)
        self.count += self.num_envs
        self.oldest = max(self.oldest, self.count - self.capacity)
        while self.has_lost_a_frame(self.oldest):
            self.oldest += self.num_envs

    def add_frames(self, envs: np.ndarray, frames: np.ndarray) -> None:
        """One frame for each of these envs, over its oldest."""
        places = self.place(self.frame_counts[envs], envs)
        self.frame_counts[envs] += 1
        if self.frames.is_cpu:
            self.frames.numpy()[places] = frames  # torch would copy them byte by byte
        else:
            self.frames.index_copy_(0, self.to_device(places), self.to_device(frames))

    def place(self, number: Any, env: Any) -> Any:
        """Where this frame of this env lies."""
        return number % self.slots * self.num_envs + env

    def rows_of_step(self, first: int) -> slice:
        """The N rows from this transition on."""
        return slice(first % self.capacity, first % self.capacity + self.num_envs)

    def has_lost_a_frame(self, first: int) -> bool:
        """Whether some env has overwritten a frame of the step that begins with this transition."""
        first_frames = self.table[self.rows_of_step(first), 0] - self.stack
        return (first_frames < self.frame_counts - self.slots).any()

    def to_device(self, x: Any) -> Tensor:
        return torch.as_tensor(x).to(self.rows.device, non_blocking=self.rows.is_cuda)

    def flush(self) -> None:
        """Let `draw` see all that has been added."""
        self.host_span.numpy()[:] = self.oldest, self.count - self.oldest
        if self.span is not self.host_span:
            self.span.copy_(self.host_span, non_blocking=self.span.is_cuda)

    def draw(self, batch_size: int) -> Tensor:
        """The indices of random rows, [B]."""
        oldest, size = self.span
        # randint takes no tensor for a bound, so draw from a huge range and wrap around.
        offset = torch.randint(2**62, (batch_size,), device=self.rows.device) % size
        return (oldest + offset) % self.capacity

    def get(self, index: Tensor) -> tuple[Tensor, ...]:
        """obs [B, K * C, H, W], action [B, 1], reward [B, 1], next_obs and terminated of these rows."""
        rows = self.rows[index]
        last = rows[:, :1].long()
        numbers = last + torch.arange(-self.stack, 1, device=index.device)  # of the frames, [B, K + 1]
        env = index[:, None] % self.num_envs
        frames = self.frames[self.place(numbers, env)]  # [B, K + 1, C, H, W]
        obs = frames[:, :-1].flatten(1, 2)  # flattening before the slice compiles to a much slower kernel
        next_obs = frames[:, 1:].flatten(1, 2)
        action, reward, terminated = rows[:, 1:].float().split(self.widths, dim=1)
        return obs, action, reward, next_obs, terminated

    def sample(self, batch_size: int) -> tuple[Tensor, ...]:
        return self.get(self.draw(batch_size))

    def state_dict(self) -> dict:
        used = self.frames[: self.frame_counts.max() * self.num_envs]
        return {
            "frames": torch.from_numpy(used.numpy(force=True)),  # torch would save all that lies under a slice
            "rows": torch.from_numpy(self.table[: self.count]),
            "counts": (self.count, *self.frame_counts.tolist(), self.oldest),
        }

    def load_state_dict(self, state: dict) -> None:
        self.count, *self.frame_counts[:], self.oldest = state["counts"]
        self.frames[: len(state["frames"])] = state["frames"]
        self.host[: self.count] = state["rows"]
        self.rows[: self.count] = state["rows"]


class Agent(nn.Module):
    """The Q-network, its slow copy, and its optimizer."""

    def __init__(self, args: Args, obs_space: gym.Space, action_space: gym.Space) -> None:
        super().__init__()
        self.args = args
        self.num_actions = int(gym.spaces.flatdim(action_space))
        encoder = Encoder(args, obs_space.shape)
        outputs = self.num_actions
        self.q = nn.Sequential(encoder, *mlp(encoder.size, *args.hidden_sizes, outputs))
        self.target_q = copy.deepcopy(self.q).requires_grad_(False)
        self.optimizer = Optimizer(self.q.parameters(), args.learning_rate)

    def greedy(self, obs: Tensor) -> Tensor:
        """The action of the highest value, [B]."""
        q = self.q(obs)
        return q.argmax(-1)

    def update(self, replay: Replay) -> dict[str, Tensor]:
        """One gradient step, which returns its statistics. --compile makes all of it one graph."""
        args = self.args
        obs, action, reward, next_obs, terminated = replay.sample(args.batch_size)

        # The value of the action taken regresses to the Bellman target.
        with torch.no_grad():
            next_q = self.target_q(next_obs)  # [B, A]
            if args.double_q:
                next_value = next_q.gather(-1, self.greedy(next_obs)[:, None])
            else:
                next_value = next_q.amax(-1, keepdim=True)  # [B, 1]
            target = reward + args.gamma * (1 - terminated) * next_value
        q = self.q(obs).gather(-1, action.long())  # [B, 1]
        td_error = q - target
        losses = td_error.square()
        loss = losses.mean()
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()  # so a graph needn't keep gradients
        stats = {"td_loss": loss, "q_values": q.mean()}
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
    """Act, update and store. The agent comes back with the run's `run_dir` and `recent_return`."""
    set_up(args)
    with Run() as run:
        envs = open_envs(args, run)
        seed_all(args.seed)  # again, as some envs seed too
        if args.tf32:
            use_tf32(run)
        agent = Agent(args, envs.observation_space, envs.action_space).to(args.device)
        replay = Replay(args, envs.observation_space.shape)
        update = speed_up(agent.update, args)
        greedy = on_arrays(agent.greedy, args)
        exploration_steps = max(args.exploration_fraction * args.total_timesteps, 1)
        stats: dict[str, float | Tensor] = {}

        run.start(args, envs, agent=agent, replay=replay)  # under --resume, this restores both
        rng = np.random.default_rng(run.seed)
        reached = run.kept.get("progress", 0)  # so that extending a run never raises epsilon
        envs.reset(seed=run.seed)
        for step in range(run.step + args.num_envs, args.total_timesteps + args.num_envs, args.num_envs):
            obs = envs.obs
            progress = max(min(run.step / exploration_steps, 1), reached)
            epsilon = args.start_e + progress * (args.end_e - args.start_e)
            run.kept["progress"] = progress
            stats["charts/epsilon"] = epsilon
            action = rng.integers(agent.num_actions, size=args.num_envs)
            exploit = rng.random(args.num_envs) >= epsilon
            if exploit.any():
                action = np.where(exploit, greedy(obs), action)
            envs.send(action)

            if step > args.learning_starts and replay.count:  # queued here, a GPU learns while the games play
                for env_step in range(run.step + 1, step + 1):
                    if env_step % args.train_frequency == 0:
                        replay.flush()
                        for _ in range(args.gradient_steps):
                            stats |= update(replay)
                    if env_step % args.target_network_frequency == 0:
                        polyak(agent.q, agent.target_q, args)

            next_obs, reward, terminated, truncated, episodes = envs.receive()
            replay.add(obs, action, reward, next_obs, terminated)  # not truncated, which bootstraps
            for i, episode in episodes.items():
                run.log_episode(run.step + i + 1, episode)
            run.record(step, stats)
    return agent


TOOLS = {  # what check, load and the other tools can't work out
    "algorithm": "dqn_atari",
    "switches": "compile cudagraphs async_envs lerp channels_last onednn fuse_thin transposed",
    "scratch": "stats replay.rows replay.host replay.table replay.frames replay.(host_)?span replay.last_obs",
    "epsilon": lambda args: args.end_e,
    "q_values": lambda agent, obs: agent.q(obs),
}


# -------- That is all of DQN. Below is how it gets fast. --------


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


# -------- Below is the env as the agent sees it, and its evaluation. --------


def from_zero(env: Any) -> gym.Env:
    """The env, whose Discrete actions now count from 0."""
    first = int(env.action_space.start)
    plain = gym.spaces.Discrete(env.action_space.n)
    if env.action_space == plain:
        return env
    return gym.wrappers.TransformAction(env, lambda action: first + int(action), plain)


def make_frames(args: Args) -> gym.Env:
    """Observations are uint8 stacks [K * C, H, W]: the last K frames, with zeros before an episode's first."""
    name = args.env_id.removeprefix("ale_py:")
    known = ":" in name or name in gym.registry  # the games are registered only once ale_py is imported
    is_game = name != args.env_id or not known or "ale_py" in str(gym.registry.get(name))
    kwargs = copy.deepcopy(args.env_kwargs)
    with explain(f"Can't make {args.env_id}", "Check --env-id and --env-kwargs. Games need 'briskrl[atari]'."):
        env: Any = make_game(name, kwargs, args) if is_game else gym.make(name, **kwargs)
    if not is_game or len(env.observation_space.shape) > 2:
        env = channels_first(env)
    env = gym.wrappers.FrameStackObservation(env, args.frame_stack, padding_type="zero")
    *planes, height, width = env.observation_space.shape
    return gym.wrappers.ReshapeObservation(env, (math.prod(planes), height, width))


def channels_first(env: Any) -> gym.Env:
    space = env.observation_space
    is_image = space.dtype == np.uint8 and len(space.shape) in (2, 3)
    if not is_image or sorted(space.shape)[-2] < 36:
        wanted = "An observation must be one uint8 image of at least 36x36: [H, W], [H, W, C] or [C, H, W]"
        raise UserError(f"{wanted}. Convert {space} to that, and leave the stacking to --frame-stack.")
    channels_last = len(space.shape) == 3 and space.shape[2] < space.shape[0]

    def to_frame(image: np.ndarray) -> np.ndarray:
        return np.array(image.transpose(2, 0, 1) if channels_last else image)  # a copy, as some envs redraw one array

    frames = gym.spaces.Box(0, 255, to_frame(space.low).shape, np.uint8)
    return gym.wrappers.TransformObservation(env, to_frame, frames)


def make_game(name: str, kwargs: dict, args: Args) -> gym.Env:
    """An Atari game as the papers play it: in 84x84 grey frames, each the brighter of the last two that it drew."""
    if kwargs.get("obs_type") == "ram":
        raise UserError("obs_type=ram gives no images. Use dqn_fast.py or ppo_fast.py, with an id such as ale_py:ID.")
    limit = kwargs.pop("max_episode_steps", None)  # gym.make would count frames
    kwargs["frameskip"] = 1
    env = gym.make(f"ale_py:{name}", **kwargs)
    env = NoOps(env, args.noop_max)
    env = gym.wrappers.AtariPreprocessing(env, noop_max=0, frame_skip=args.frame_skip)
    if isinstance(env.action_space, gym.spaces.Discrete):
        env = Serve(env, args.fire_after)
    return gym.wrappers.TimeLimit(env, limit) if limit else env


class NoOps(gym.Wrapper):
    """A game starts with 0 to `most_noops` idle frames. InThreads does this in C++: rename the class if you edit it."""

    def __init__(self, env: Any, most_noops: int) -> None:
        super().__init__(env)
        self.most_noops = most_noops
        self.ale = env.unwrapped.ale

    def reset(self, **options: Any) -> tuple:
        outcome = self.env.reset(**options)
        for _ in range(self.np_random.integers(self.most_noops + 1)):
            self.ale.act(self.ale.getLegalActionSet()[0])
        return outcome


class Serve(gym.Wrapper):
    """Presses FIRE for a policy that hasn't, as some games wait for it. `press` and `watch` also serve InThreads."""

    def __init__(self, env: Any, fire_after: int) -> None:
        super().__init__(env)
        self.ale = env.unwrapped.ale
        self.fires = np.array(["FIRE" in meaning for meaning in env.unwrapped.get_action_meanings()])
        self.first_wait = fire_after if fire_after and self.fires.any() else math.inf
        self.wait: Any = self.first_wait  # steps until the next press

    def press(self, action: Any) -> Any:
        """The action to play. A sticky action can swallow a press, so another comes 100 steps later."""
        wait = self.wait - 1
        action = np.where(wait <= 0, self.fires.argmax(), action)
        self.wait = np.maximum(wait, 100 * self.fires[action])
        return action

    def watch(self, reward: Any, new_life: Any) -> None:
        """A reward shows that the game is on, until the next life."""
        self.wait = np.where(reward, math.inf, self.wait)
        self.wait = np.where(new_life, self.first_wait, self.wait)

    def reset(self, **options: Any) -> tuple:
        self.watch(0, new_life=True)
        return self.env.reset(**options)

    def step(self, action: Any) -> Any:
        lives = self.ale.lives()
        outcome = self.env.step(int(self.press(action)))
        self.watch(outcome[1], new_life=self.ale.lives() != lives)
        return outcome


def open_envs(args: Args, run: "Run") -> "InTurn":
    """Training's N envs."""
    first = run.open(make_env(args))
    if args.async_envs and first.has_wrapper_attr("ale"):
        if suits_threads(first):  # SPEED: every game on a core of its own, with no Python
            return InThreads(args, [Episodes(first)])
        say("The ALE's threads lack this game's options or wrappers, so it goes on as under --no-async-envs.")
    others = [run.open(make_env(args)) for _ in range(args.num_envs - 1)]
    return InTurn(args, [Episodes(env) for env in [first, *others]])


def suits_threads(env: Any) -> bool:
    """Whether InThreads does all that this env does."""
    stock = "<ReshapeObservation<FrameStackObservation<Serve<AtariPreprocessing<NoOps<OrderEnforcing<PassiveEnvChecker"
    if not str(env).startswith(f"{stock}<AtariEnv<"):
        return False
    setting = env.get_wrapper_attr
    edited = setting("noop_max") or setting("terminal_on_life_loss") or setting("padding_type") != "zero"
    return not edited and env.unwrapped.spec.kwargs.keys() <= {*InThreads.OPTIONS, "frameskip", "obs_type"}


class InTurn:
    """N envs that Python steps one after another. A step is `send` and then `receive`, on arrays [N, ...]."""

    obs: np.ndarray  # what to act on
    lives: np.ndarray

    def __init__(self, args: Args, envs: list) -> None:
        self.args = args
        self.envs = envs
        self.is_game = envs[0].has_wrapper_attr("ale")
        self.observation_space = envs[0].observation_space
        self.action_space = envs[0].action_space
        self.spaces = envs[0].spaces

    def reset(self, seed: int) -> None:
        starts = [env.reset(seed=seed + i) for i, env in enumerate(self.envs)]
        self.obs = np.stack([obs for obs, _ in starts])
        self.count_lives()

    def send(self, action: np.ndarray) -> None:
        self.action = action

    def receive(self) -> tuple:
        """next_obs, reward, terminated and truncated to learn from, and the row of each env whose episode has ended."""
        lives = self.lives
        next_obs, reward, terminated, truncated, episodes = self.play()
        if self.is_game and self.args.episodic_life:  # the game itself goes on
            terminated = terminated | ((self.lives < lives) & ~truncated)
        if self.is_game and self.args.clip_reward:
            reward = np.sign(reward)
        return next_obs, reward, terminated, truncated, episodes

    def play(self) -> tuple:
        outcomes = [env.step(action) for env, action in zip(self.envs, self.action)]
        next_obs, reward, terminated, truncated, info = map(np.array, zip(*outcomes))
        self.obs = next_obs.copy()
        episodes = {}
        for i in np.flatnonzero(terminated + truncated).tolist():
            self.obs[i], episodes[i] = self.envs[i].restart(info[i])
        self.count_lives()
        return next_obs, reward, terminated > 0, truncated > 0, episodes

    def count_lives(self) -> None:
        self.lives = np.array([env.get_wrapper_attr("ale").lives() for env in self.envs if self.is_game])

    def row(self, info: dict) -> dict:
        """The first env's episode so far."""
        return self.envs[0].row(info)


class InThreads(InTurn):
    """N of the one game in `envs`, in the ALE's own vector env. They play between `send` and `receive`."""

    OPTIONS = ("game", "repeat_action_probability", "full_action_space", "max_num_frames_per_episode")

    def __init__(self, args: Args, envs: list) -> None:
        from ale_py import AtariVectorEnv

        class Games(AtariVectorEnv):
            metadata: dict = {}  # or it would write to the one that all vector envs share

        super().__init__(args, envs)
        setting = envs[0].get_wrapper_attr
        options = envs[0].unwrapped.spec.kwargs
        self.games = Games(
            **{name: options[name] for name in self.OPTIONS},
            num_envs=args.num_envs,
            autoreset_mode="SameStep",
            frameskip=setting("frame_skip"),
            noop_max=setting("most_noops") + 1,  # it draws from below this
            stack_num=setting("stack_size"),
            img_width=setting("screen_size")[0],
            img_height=setting("screen_size")[1],
            reward_clipping=False,  # `receive` does that, after the log has the score
            use_fire_reset=False,
        )
        self.press = setting("press")
        self.watch = setting("watch")
        self.scores = np.zeros(args.num_envs)  # of the games so far
        self.lengths = np.zeros(args.num_envs, int)

    def reset(self, seed: int) -> None:
        self.obs, info = self.games.reset(seed=seed)
        self.lives = info["lives"]

    def send(self, action: np.ndarray) -> None:
        self.games.send(self.press(action))

    def play(self) -> tuple:
        self.obs, reward, terminated, truncated, info = self.games.recv()
        ended = terminated | truncated
        self.watch(reward, new_life=ended | (info["lives"] != self.lives))
        self.lives = info["lives"]
        self.scores += reward
        self.lengths += 1
        if not ended.any():
            return self.obs, reward, terminated, truncated, {}

        episodes = {i: self.row(info, i) for i in np.flatnonzero(ended).tolist()}
        self.scores[ended] = 0
        self.lengths[ended] = 0
        next_obs = self.obs.copy()
        next_obs[ended] = info["final_obs"][ended]
        return next_obs, reward, terminated, truncated, episodes

    def row(self, info: dict, i: int = 0) -> dict:
        return {"charts/episodic_return": self.scores[i], "charts/episodic_length": self.lengths[i]}


class Episodes(gym.Wrapper):
    """Gives copied observations and float rewards, and reports episodes in the env's own reward."""

    def __init__(self, env: Any) -> None:
        if env.has_wrapper_attr("obs_rms"):
            raise UserError("NormalizeObservation's statistics would be lost. Scale the frames in Encoder instead.")
        super().__init__(env)
        layer: Any = self  # the lowest wrapper that make_env has put on gym.make's env
        stock = gym.wrappers.OrderEnforcing | gym.wrappers.AtariPreprocessing
        while isinstance(layer.env, gym.Wrapper) and not isinstance(layer.env, stock):
            layer = layer.env
        own = layer.env
        self.spaces = {"observation_space": str(own.observation_space), "action_space": str(own.action_space)}
        if env.has_wrapper_attr("ale"):  # a game's frames follow from the flags, and the ALE's threads stack theirs
            del self.spaces["observation_space"]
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
        if obs.dtype != np.uint8:
            raise UserError(f"A frame is {obs.dtype}, and would be stored as uint8. Scale it in Encoder instead.")
        if not math.isfinite(reward):
            raise UserError("A reward is NaN or infinite. Fix the env, or lower the learning rate.")
        return obs.copy()  # as some envs reuse their array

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


def play(run: "Run") -> Iterator[dict]:
    """The rows of greedy episodes, on an env of their own that has the training env's state."""
    args = dataclasses.replace(run.args, compile=False, cudagraphs=False)
    states = [layer.state_dict() for layer in stateful(run.env.envs[0])]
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
    obs, _ = env.reset(seed=seed)
    for _ in range(args.eval_max_steps):
        action = greedy(obs[None])[0]
        obs, _, terminated, truncated, info = env.step(action)
        if terminated or truncated:
            obs, row = env.restart(info)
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
