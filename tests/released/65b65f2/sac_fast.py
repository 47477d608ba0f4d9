# /// script
# requires-python = ">=3.11"
# dependencies = [
#     "torch>=2.11", "gymnasium>=1.1", "numpy>=2", "tyro>=1", "wandb>=0.22", "tqdm", "filelock", "threadpoolctl",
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
import inspect
import itertools
import json
import math
import os
import random
import re
import shutil
import signal
import sys
import tempfile
import time
import zipfile
from ast import literal_eval
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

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


@dataclasses.dataclass
class Args:
    env_id: str = "Pendulum-v1"  # a Gymnasium id, or my_module:MyEnv-v0
    env_kwargs: dict[str, Any] = dataclasses.field(default_factory=dict)  # for gym.make, as in '{"g": 9.81}'
    seed: int = 1  # seeds the weights, the noise and the envs
    total_timesteps: int = 15_000  # env steps, summed over the envs
    num_envs: int = 1  # envs stepped side by side
    hidden_sizes: tuple[int, ...] = (256, 256)  # layer widths of the actor and of each critic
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

    # Speed switches. Each changes the speed and nothing else.
    baseline: bool = False  # turn off every switch that is not named
    lerp: bool | None = None  # in-place Polyak averaging; on unless --baseline
    batched_values: bool | None = None  # both critics in one batched pass; on unless --baseline
    fused_adam: bool | None = None  # Adam as one kernel, on only the gradients it needs; on unless --baseline
    lean_envs: bool | None = None  # step the envs without the vector env's bookkeeping; on unless --baseline
    keep_heap: bool | None = None  # stop glibc from handing freed memory back; on unless --baseline
    onednn: bool | None = None  # matmuls in oneDNN; on for all but small networks on AMD CPUs with AVX-512
    fuse_thin: bool | None = None  # compile thin matmuls as loops; on with --compile where --onednn is
    numpy_policy: bool | None = None  # act through NumPy; on with --compile on a CPU
    few_guards: bool | None = None  # skip most of torch.compile's checks before each call; on with --compile
    compile: bool = False  # each gradient step as one torch.compile graph
    cudagraphs: bool = False  # capture and replay the update and the policy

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
    exp_name: str = Path(__file__).stem  # part of the run's name
    wandb_project_name: str = "briskrl"  # wandb project
    wandb_entity: str | None = None  # wandb team or user
    wandb_group: str | None = None  # wandb group; one per env, script and mode by default

    def __post_init__(self) -> None:
        counts = "buffer_size batch_size train_frequency gradient_steps policy_frequency target_network_frequency"
        settle(self, counts=counts, fractions="gamma tau")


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
    return nn.Sequential(*layers, nn.Linear(sizes[-2], sizes[-1]))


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
    def __init__(self, args: Args, obs_dim: int, action_dim: int) -> None:
        super().__init__()
        self.net = mlp(obs_dim + action_dim, *args.hidden_sizes, 1)

    def forward(self, obs: Tensor, action: Tensor) -> Tensor:
        return self.net(torch.cat([obs, action], dim=-1)).squeeze(-1)  # [B]


class Critics(nn.Module):
    """Two QNetworks with their weights stacked: each tensor of `net` has a leading axis of 2."""

    def __init__(self, args: Args, obs_dim: int, action_dim: int) -> None:
        super().__init__()
        self.args = args
        self.net, twin = (QNetwork(args, obs_dim, action_dim) for _ in range(2))
        for first, second in zip(self.net.state_dict(keep_vars=True).values(), twin.state_dict().values()):
            first.data = torch.stack([first.data, second])
            if args.batched_values and first.ndim == 3:  # store matrices as bmm lays out their gradients
                first.data = first.data.mT.contiguous().mT

    def forward(self, *inputs: Tensor) -> Tensor:
        """Each critic's values, [2, B]."""
        weights, call = self.weights(), functools.partial(torch.func.functional_call, self.net)
        if self.args.batched_values:  # SPEED: one batched matmul per layer serves both critics
            return torch.vmap(call, in_dims=(0, None), randomness="different")(weights, inputs)
        return torch.stack([call({name: w[i] for name, w in weights.items()}, inputs) for i in range(2)])

    def weights(self) -> dict[str, Tensor]:
        return dict(self.net.named_parameters()) | dict(self.net.named_buffers())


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
        q = self.critics(batch.obs, batch.action)  # [2, B]
        losses, values = (q - target).square().mean(1), q.mean(1)  # [2] each
        stats = {"qf1_values": values[0], "qf2_values": values[1], "qf1_loss": losses[0], "qf2_loss": losses[1]}
        return losses.sum(), stats | {"qf_loss": losses.mean()}

    def actor_loss(self, batch: Batch) -> tuple[Tensor, Stats]:
        action, log_prob = self.actor.sample(batch.obs)
        alpha = self.log_alpha.detach().exp()
        loss = (alpha * log_prob - self.critics(batch.obs, action).amin(0)).mean()
        return loss, {"actor_loss": loss, "alpha": alpha, "entropy": -log_prob.mean()}

    def alpha_loss(self, entropy: Tensor) -> tuple[Tensor, Stats]:
        loss = self.log_alpha.exp() * (entropy + self.action_dim)  # the target entropy is -action_dim
        return loss, {"alpha_loss": loss}

    def update(self, replay: Replay, train_actor: bool, move_targets: bool) -> Stats:
        """One gradient step. --compile makes all of it one graph."""
        batch = replay.sample(self.args.batch_size)
        stats = self.critic_optimizer.minimize(*self.critic_loss(batch))
        if train_actor:
            stats |= self.actor_optimizer.minimize(*self.actor_loss(batch))
            if self.args.autotune:
                stats |= self.alpha_optimizer.minimize(*self.alpha_loss(stats["entropy"]))
        if move_targets:
            polyak(self.critics, self.target_critics, self.args)
        return stats


@torch.no_grad()
def polyak(online: nn.Module, target: nn.Module, args: Args) -> None:
    sources: list[Tensor] = list(online.parameters())
    targets: list[Tensor] = list(target.parameters())
    if args.lerp:  # SPEED: one in-place pass, no temporaries
        torch._foreach_lerp_(targets, sources, args.tau)
    else:
        for source, param in zip(sources, targets):
            param.copy_(args.tau * source + (1 - args.tau) * param)
    for source_buffer, buffer in zip(online.buffers(), target.buffers()):
        buffer.copy_(source_buffer)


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
            self.rows[start : start + len(fit)] = torch.from_numpy(fit)
            self.count += len(fit)
        self.size.fill_(min(self.count, capacity))

    def sample(self, batch_size: int) -> Batch:
        index = torch.randint(2**62, (batch_size,), device=self.rows.device) % self.size
        columns = self.rows[index].split(self.widths, dim=1)
        return Batch(*[column.reshape(batch_size, *shape) for column, shape in zip(columns, self.shapes)])

    def state_dict(self) -> dict[str, Any]:
        self.flush()
        return {"rows": filled(self.rows, self.count), "count": self.count}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.rows[: len(state["rows"])], self.count = state["rows"], state["count"]
        self.size.fill_(len(state["rows"]))


def train(args: Args) -> Agent:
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


# ======== The algorithm ends here. The rest is the same in every script. ========
# -------- Speed: the optimizer, compiling, CUDA graphs and acting. --------


class Adam(nn.Module):
    """Adam with gradient clipping. Its state is buffers, so it moves, saves and loads with the agent, in place."""

    def __init__(
        self, args: Args, params: Iterable[nn.Parameter], lr: float, eps: float = 1e-8, max_norm: float = 0.0
    ) -> None:
        super().__init__()
        self.args, self.eps, self.max_norm = args, eps, max_norm
        self.params = [p for p in params if p.requires_grad]
        self.lr, self.t = nn.Buffer(torch.tensor(float(lr))), nn.Buffer(torch.tensor(0))
        self.bias1, self.bias2 = nn.Buffer(torch.tensor(0.0)), nn.Buffer(torch.tensor(0.0))  # 1 - beta^t
        for i, p in enumerate(self.params):
            self.register_buffer(f"m{i}", torch.zeros_like(p))
            self.register_buffer(f"v{i}", torch.zeros_like(p))

    def minimize(self, loss: Tensor, stats: Stats) -> Stats:
        self.t.add_(1)
        self.bias1.mul_(0.9).add_(0.1)  # no pow(): Inductor would redo it for every weight
        self.bias2.mul_(0.999).add_(0.001)
        if self.args.compile:  # SPEED: backward() and step() would break the graph; this traces whole
            grads = torch.autograd.grad(loss, self.params, materialize_grads=True)
            with torch.no_grad():
                if self.max_norm:
                    scale = self.max_norm / (torch.stack([g.square().sum() for g in grads]).sum().sqrt() + 1e-6)
                    grads = tuple(g * scale.clamp(max=1) for g in grads)
                for i, (p, g) in enumerate(zip(self.params, grads)):
                    m, v = getattr(self, f"m{i}"), getattr(self, f"v{i}")
                    m.mul_(0.9).add_(0.1 * g)
                    v.mul_(0.999).add_(0.001 * g * g)
                    p.sub_(self.lr / self.bias1 * m / ((v * (1 / self.bias2)).sqrt() + self.eps))
        else:
            self.eager.zero_grad()
            loss.backward(inputs=self.params if self.args.fused_adam else None)
            if self.max_norm:
                nn.utils.clip_grad_norm_(self.params, self.max_norm)
            self.eager.step()
        return {name: value.detach() for name, value in stats.items()}

    @functools.cached_property
    def eager(self) -> torch.optim.Adam:
        """torch's Adam on the same moments, made during the first step and so after any resume."""
        if self.args.fused_adam:  # SPEED: one kernel for all tensors, and no Python number for a graph to freeze
            adam = torch.optim.Adam(self.params, self.lr, eps=self.eps, fused=True, capturable=self.args.cudagraphs)
        else:
            adam = torch.optim.Adam(self.params, self.lr.item(), eps=self.eps)
        for i, p in enumerate(self.params):
            step = (self.t if self.args.fused_adam else self.t.cpu()) - 1.0
            adam.state[p] = {"step": step, "exp_avg": getattr(self, f"m{i}"), "exp_avg_sq": getattr(self, f"v{i}")}
        return adam

    def set_lr(self, lr: float) -> None:
        self.lr.fill_(lr)
        if "eager" in vars(self) and not self.args.fused_adam:
            self.eager.param_groups[0]["lr"] = self.lr.item()


def fast_update(fn: Callable[..., Any], args: Args) -> Callable[..., Any]:
    if args.compile:  # SPEED: no Python between ops, and elementwise ops fuse
        torch._dynamo.config.trace_autograd_ops = True  # private: lets autograd.grad into the graph
        options: dict[str, Any] = {"fallback_random": True}  # draw the same random numbers as eager code
        if torch.__version__ < "2.13":  # these passes would change the order of the draws
            options |= {"reorder_for_locality": False, "reorder_for_peak_memory": False}
        if args.device == "cpu":  # call the kernels from C++
            options |= {"cpp_wrapper": True, "compile_threads": 1}
        if args.fuse_thin:  # SPEED: to multiply a few rows or columns, a fused loop beats a library call
            options["post_grad_custom_post_pass"] = thin_matmuls_as_loops()
        if args.few_guards:  # SPEED: modules and shapes are fixed, so re-check only Python numbers
            options["guard_filter_fn"] = lambda guards: [
                type(g.value) in (bool, int, float) and "__import_" not in g.name for g in guards
            ]
        fn = torch.compile(fn, fullgraph=True, dynamic=False, options=options)
    if args.cudagraphs:  # SPEED: one launch replays every kernel
        fn = CudaGraphs(fn)
    return fn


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
    return on_host(fn if args.device == "cpu" and not args.cudagraphs else fast_update(fn, args), args.device)


def on_host(fn: Callable[..., Any], device: str) -> Callable[..., Any]:
    def call(*arrays: np.ndarray) -> Any:
        with torch.no_grad():
            out = fn(*[torch.as_tensor(array, device=device) for array in arrays])
        return out.cpu().numpy() if isinstance(out, Tensor) else tuple(x.cpu().numpy() for x in out)

    return call


class CudaGraphs:
    """One CUDA graph for each value of the non-tensor arguments. The next replay overwrites a graph's outputs."""

    def __init__(self, fn: Callable[..., Any]) -> None:
        self.fn, self.stream = fn, torch.cuda.Stream()
        self.calls: dict[tuple, int] = {}
        self.graphs: dict[tuple, tuple[torch.cuda.CUDAGraph, list[Any], Any]] = {}

    def __call__(self, *inputs: Any) -> Any:
        key = tuple(x.shape if isinstance(x, Tensor) else x for x in inputs)
        if key not in self.graphs:
            static = [x.clone() if isinstance(x, Tensor) else x for x in inputs]
            self.calls[key] = self.calls.get(key, 0) + 1
            if len(self.calls) > 8:
                raise UserError("--cudagraphs needs a graph per value of a Python argument. Pass a tensor instead.")
            if self.calls[key] <= 3:  # the first real calls are the warm-up
                self.stream.wait_stream(torch.cuda.current_stream())
                with torch.cuda.stream(self.stream):
                    out = self.fn(*static)
                torch.cuda.current_stream().wait_stream(self.stream)
                return out
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph, stream=self.stream):  # runs no kernel: the replay below does this call's work
                self.graphs[key] = graph, static, self.fn(*static)
        graph, static, out = self.graphs[key]
        for slot, x in zip(static, inputs):
            if isinstance(x, Tensor):
                slot.copy_(x)
        graph.replay()
        return out


class NumpyPolicy:
    """Traces a function and rewrites it as NumPy code, kept in `source`, on views of the live weights.

    An op that OPS lacks runs in torch, so an edited network acts correctly. A branch on a tensor fails in the trace.
    """

    OPS = {
        "addmm": "{1}.dot({2}) + {0}", "t": "{0}.T", "relu": "np.maximum({0}, 0)", "tanh": "np.tanh({0})",
        "add": "{0} + {1}", "sub": "{0} - {1}", "mul": "{0} * {1}", "neg": "-{0}", "exp": "np.exp({0})",
        "log": "np.log({0})", "argmax": "{0}.argmax({1})", "view": "{0}.reshape({1})",
    }  # fmt: skip

    def __init__(self, fn: Callable[..., Any]) -> None:
        self.fn, self.source, self.calls, self.next_trace = fn, "", 0, 1

    def __call__(self, *arrays: np.ndarray) -> Any:
        self.calls += 1
        if self.calls == self.next_trace:  # trace again, ever more rarely, to catch a Python number that changes
            self.next_trace, old = 8 * self.calls, self.source
            self.trace(arrays)
            if old not in ("", self.source):
                raise UserError("A Python value in the policy changed. Keep it in a tensor, or use --no-numpy-policy.")
        return self.policy(*arrays)

    def trace(self, arrays: tuple[np.ndarray, ...]) -> None:
        from torch.fx.experimental.proxy_tensor import make_fx

        with torch.random.fork_rng(devices=[]), torch.no_grad():
            module = make_fx(lambda *xs: self.fn(*xs))(*map(torch.from_numpy, arrays))
        module.graph.eliminate_dead_code()
        scope: dict[str, Any] = {"np": np, "torch": torch, "device": lambda type: type, "inf": math.inf}
        lines = [f"def policy({str(module.graph.find_nodes(op='placeholder'))[1:-1]}):"]
        for node in module.graph.nodes:
            if node.op == "get_attr":
                scope[node.name] = getattr(module, node.target).detach().numpy()
            elif node.op == "call_function":
                code = self.OPS.get(node.target.__name__.split(".")[0], "")
                floats = all(getattr(n.meta.get("val"), "dtype", None) == torch.float32 for n in node.all_input_nodes)
                if code and floats and not node.kwargs and code.count("{") == len(node.args):
                    lines.append(f"{node} = {code.format(*node.args)}")
                else:
                    scope[f"{node}_op"] = functools.partial(self.in_torch, node.target)
                    lines.append(f"{node} = {node}_op(*{node.args}, **{node.kwargs})")
            elif node.op == "output":
                lines.append(f"return {node.args[0]}")
        self.source = "\n    ".join(lines)
        exec(self.source, scope)
        self.policy = scope["policy"]

    @staticmethod
    def in_torch(op: Callable[..., Any], *inputs: Any, **kwargs: Any) -> Any:
        out = op(*map(NumpyPolicy.tensors, inputs), **kwargs)
        return out.numpy() if isinstance(out, Tensor) else out  # a tuple's tensors convert as they are picked out

    @staticmethod
    def tensors(x: Any) -> Any:
        if isinstance(x, (np.ndarray, np.generic)):
            return torch.from_numpy(np.asarray(x))
        return list(map(NumpyPolicy.tensors, x)) if isinstance(x, list) else x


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
    with explain(f"Can't make {args.env_id}", "Check --env-id and --env-kwargs, and install what the env needs."):
        return gym.make(args.env_id, **args.env_kwargs | kwargs)


class Adapter(gym.Wrapper):
    """Gives the agent flat observations and flat, zero-based actions, and the env only actions inside its space."""

    def __init__(self, env: gym.Env, rescale: bool = False, flatten: bool = True) -> None:
        seen: Any = env.observation_space
        if flatten and not seen.is_np_flattenable:
            raise UserError(f"{seen} has no fixed size. Give it one with TransformObservation in make_env.")
        if flatten and not (isinstance(seen, gym.spaces.Box) and len(seen.shape) == 1):
            env = gym.wrappers.FlattenObservation(env)
        super().__init__(env)
        if flatten:
            self.observation_space = gym.spaces.Box(-np.inf, np.inf, env.observation_space.shape)
        self.obs_dtype, self.rescale = self.observation_space.dtype, rescale
        space: Any = env.action_space
        self.space = space
        self.first = int(space.start) if isinstance(env.action_space, gym.spaces.Discrete) else None
        if self.first is not None:  # Discrete
            self.action_space = gym.spaces.Discrete(int(self.space.n))
            return
        self.action_space = gym.spaces.Box(-1, 1, (self.space.low.size,))
        if rescale:
            low, high = self.space.low.astype(float), self.space.high.astype(float)
            if max(np.abs(low).max(), np.abs(high).max()) > 1e18:
                raise UserError(f"Actions need finite bounds, not {self.space}. Bound them, or use ppo_fast.py.")
            self.centre, self.radius = (high + low) / 2, (high - low) / 2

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
        return np.array(obs, self.obs_dtype), float(reward), bool(terminated), bool(truncated), info


def vectorize(make: Callable[[], gym.Env], args: Args) -> gym.vector.VectorEnv:
    def in_worker() -> gym.Env:
        if os.getpid() != parent:  # a signal to the process group must leave the envs alive while the run saves
            for number in (signal.SIGINT, signal.SIGTERM):
                signal.signal(number, signal.SIG_IGN)
        return make()

    parent, kind = os.getpid(), gym.vector.AsyncVectorEnv if args.async_envs else gym.vector.SyncVectorEnv
    return kind([in_worker] * args.num_envs, autoreset_mode=gym.vector.AutoresetMode.SAME_STEP)


class Envs:
    """Steps N envs, counts their steps, and reports each finished episode."""

    def __init__(self, args: Args, log: Callable[[dict[str, float]], None]) -> None:
        self.vector, self.log, self.count = make_envs(args), log, 0
        self.obs_space: Any = self.vector.single_observation_space
        self.action_space: Any = self.vector.single_action_space
        self.lean = self.vector.envs if args.lean_envs and isinstance(self.vector, gym.vector.SyncVectorEnv) else []
        self.returns, self.lengths = [0.0] * args.num_envs, [0] * args.num_envs
        self.recent: deque[float] = deque(maxlen=20)
        self.info: dict[str, Any] = {}  # the vector env's; empty under --lean-envs

    def step(self, action: np.ndarray) -> tuple[np.ndarray, ...]:
        """Returns next_obs, reward, terminated, truncated, and the observation to act on, which follows any reset."""
        if self.lean:  # SPEED: the vector env spends longer on batching and infos than a simple env does on its step
            *fields, _ = zip(*[env.step(action[i]) for i, env in enumerate(self.lean)])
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
                if self.lean:
                    obs[i] = self.lean[i].reset()[0]
                else:
                    next_obs[i] = self.info["final_obs"][i]
                if not np.isfinite(obs[i]).all():
                    raise self.not_finite("observation", action)
                self.log({"charts/episodic_return": self.returns[i], "charts/episodic_length": self.lengths[i]})
                self.recent.append(self.returns[i])
                self.returns[i], self.lengths[i] = 0.0, 0
        if obs.dtype.kind == "f" and np.count_nonzero(np.isfinite(next_obs)) < obs.size:  # faster than all()
            raise self.not_finite("observation", action)
        return next_obs, reward, terminated, truncated, obs

    def not_finite(self, what: str, action: np.ndarray) -> UserError:
        if not np.isfinite(action).all():
            return UserError(f"Training diverged: NaN in the action at step {self.count}. Lower the learning rate.")
        return UserError(f"The env gave a NaN or infinite {what} at step {self.count}. Fix it, then --resume.")


def evaluate(agent: Agent, args: Args, video: Path | None = None) -> list[float]:
    """Greedy returns on a new env with fixed seeds. Training's random state is left as it was."""
    state, returns = random_state(args.device), [0.0] * args.eval_episodes
    seed_everything(0)
    env = make_env(args, render_mode="rgb_array") if video else make_env(args)
    if video:
        env = gym.wrappers.RecordVideo(env, str(video), episode_trigger=lambda episode: episode == 0)
    agent.eval()
    with env:
        for episode in range(args.eval_episodes):
            policy, (obs, _) = agent.greedy(), env.reset(seed=1_000_000 + episode)
            for _step in range(args.eval_max_steps):
                obs, reward, terminated, truncated, _ = env.step(policy(obs[None])[0])
                returns[episode] += float(reward)
                if terminated or truncated:
                    break
    agent.train()
    set_random_state(state, args.device)
    return returns


# -------- The run: its folder, log, checkpoints and random state. --------


class Run(contextlib.ExitStack):
    """A run's envs, folder, log, checkpoints and signals."""

    FORMAT = 1

    def __init__(self, args: Args) -> None:
        super().__init__()
        self.args, self.began, self.updates, self.signal = args, time.time(), 0, 0
        self.stats: dict[str, Any] = {}
        self.wandb: Any = None
        self.group = re.sub(r"[^\w.+-]", "_", f"{args.env_id}__{args.exp_name}-{mode(args)}")
        self.name = f"{self.group}__{args.seed}__{int(self.began * 1000)}"
        self.dir = Path(args.run_dir or f"runs/{self.name}")
        prepare_machine(args)
        seed_everything(args.seed)
        self.envs = Envs(args, self.log)
        self.callback(self.envs.vector.close)

    def start(self, **parts: Any) -> np.ndarray:
        """Open the run folder, restore `parts` if it holds a checkpoint, and return the first observations."""
        args, self.parts = self.args, parts
        if args.onednn:
            self.enter_context(onednn_matmuls(args.device))
        if args.capture_video:
            mend = "Run pip install moviepy pygame-ce. Headless MuJoCo also needs MUJOCO_GL=egl."
            with explain("Can't film", mend), tempfile.TemporaryDirectory() as folder:  # fail now, not at the end
                evaluate(parts["agent"], dataclasses.replace(args, eval_episodes=1, eval_max_steps=2), Path(folder))
        with explain(f"Can't use {self.dir}", "Choose a --run-dir that is writable and not in use."):
            self.dir.mkdir(parents=True, exist_ok=True)
            self.enter_context(filelock.FileLock(self.dir / ".lock", timeout=0))
        if not args.resume and any((self.dir / f).exists() for f in ("config.json", "metrics.jsonl", "checkpoint.pt")):
            raise UserError(f"{self.dir} already holds a run. Add --resume, or choose another --run-dir.")
        old, config = read_config(self.dir), json.loads(json.dumps(dataclasses.asdict(args), default=repr))
        if changed := [f"{flag(k)} was {old[k]}" for k in hyperparameters(args) if old.get(k, config[k]) != config[k]]:
            raise UserError(f"Can't resume: {', '.join(changed)}. Keep the old values, or choose another --run-dir.")
        log_bytes = self.load() if (self.dir / "checkpoint.pt").exists() else 0
        config |= {"mode": mode(args), "run_name": old.get("run_name", self.name), "wandb_id": old.get("wandb_id")}
        config |= {f"{m.__name__}_version": str(m.__version__) for m in (torch, gym, np)}
        if args.track:
            self.track(config)
        write_atomically(self.dir / "config.json", lambda f: f.write(json.dumps(config, indent=1).encode()))
        write_atomically(self.dir / "script.py", lambda f: f.write(SOURCE))
        if self.wandb:
            self.wandb.save(self.dir / "script.py", base_path=self.dir, policy="now")
        self.file = self.enter_context((self.dir / "metrics.jsonl").open("ab", buffering=0))
        self.file.truncate(min(log_bytes, self.file.tell()))  # rows after the checkpoint are about to be redone
        with contextlib.suppress(ValueError):  # only the main thread may handle signals
            for number in (signal.SIGINT, signal.SIGTERM):
                previous = signal.signal(number, lambda number, _: setattr(self, "signal", number))
                self.callback(signal.signal, number, previous)
        print(f"{self.dir}: {mode(args)} on {args.device}, from step {self.envs.count}", flush=True)
        if args.compile:
            print("The first update compiles: up to a minute, or seconds once cached.", flush=True)
        return self.envs.vector.reset(seed=(1000 * args.seed + self.envs.count) % 2**31)[0]

    def track(self, config: dict[str, Any]) -> None:
        args, mend = self.args, "Run wandb login, or set WANDB_MODE=offline."
        with explain("wandb can't start", mend):
            import wandb

            self.wandb = wandb.init(
                project=args.wandb_project_name, entity=args.wandb_entity, group=args.wandb_group or self.group,
                name=config["run_name"], id=config["wandb_id"], resume="allow", dir=self.dir,
            )  # fmt: skip
        self.push(lambda _, error, __: self.wandb.finish(exit_code=int(isinstance(error, Exception))))
        config["wandb_id"] = self.wandb.id
        self.wandb.config.update(config, allow_val_change=True)
        self.wandb.define_metric("*", step_metric="global_step")  # wandb's own step can't go back after a resume

    def steps(self) -> Iterator[int]:
        """Yields the env step count until training is over. Logs, evaluates and saves between iterations."""
        args, envs = self.args, self.envs
        bar = self.enter_context(tqdm(total=args.total_timesteps, initial=envs.count, unit=" steps", disable=None))
        self.last_report = envs.count, time.time()
        chores = [
            (args.log_every, lambda: self.report(bar)),
            (args.eval_every, self.evaluate),
            (args.save_every, self.save),
        ]
        while (step := envs.count) < args.total_timesteps:
            yield step
            bar.update(envs.count - step)
            if envs.count >= args.total_timesteps:
                self.report(bar)
                try:
                    self.evaluate()
                finally:
                    self.save()
                return
            for every, chore in chores:
                if every and envs.count // every > step // every:
                    chore()
            if self.signal:
                self.save()
                tqdm.write(f"Saved at step {envs.count}. Continue with --run-dir {self.dir} --resume")
                raise SystemExit(128 + self.signal)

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
            steps = f"between steps {self.last_report[0]} and {self.envs.count}"
            raise UserError(f"Training diverged: NaN in the loss or weights {steps}. Lower the learning rate.")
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
        returns = evaluate(self.parts["agent"], self.args, video)
        self.log({"eval/return_mean": float(np.mean(returns)), "eval/return_std": float(np.std(returns))})
        tqdm.write(f"step {self.envs.count}: greedy return {np.mean(returns):.1f} +/- {np.std(returns):.1f}")
        if video and self.wandb:
            clip = sys.modules["wandb"].Video(str(next(video.glob("*.mp4"))), format="mp4")
            self.wandb.log({"global_step": self.envs.count, "eval/video": clip})

    def save(self) -> None:
        self.checked_stats(*self.parts["agent"].state_dict().values())  # never replace a good checkpoint with NaNs
        os.fsync(self.file.fileno())
        state = {name: part.state_dict() for name, part in self.parts.items()}
        state |= {"format": self.FORMAT, "global_step": self.envs.count, "updates": self.updates}
        state |= {"wall_time": time.time() - self.began, "log_bytes": os.fstat(self.file.fileno()).st_size}
        state |= {"random": random_state(self.args.device)}
        write_atomically(self.dir / "checkpoint.pt", lambda f: torch.save(state, f))

    def load(self) -> int:
        state = read_checkpoint(self.dir)
        with explain("The checkpoint doesn't fit this script", f"Resume with {self.dir / 'script.py'}."):
            for name, part in self.parts.items():
                part.load_state_dict(state[name])
        self.envs.count, self.updates = state["global_step"], state["updates"]
        self.began -= state["wall_time"]
        set_random_state(state["random"], self.args.device)
        if self.envs.count >= self.args.total_timesteps:
            print(f"This run finished at step {self.envs.count}. Raise --total-timesteps to extend it.")
        return state["log_bytes"]


def read_config(folder: Path) -> dict[str, Any]:
    if not (folder / "config.json").exists() and not (folder / "checkpoint.pt").exists():
        return {}
    with explain(f"Can't read {folder / 'config.json'}", "Restore it, or choose another --run-dir."):
        return json.loads((folder / "config.json").read_bytes())


def read_checkpoint(folder: Path) -> dict[str, Any]:
    with explain(f"Can't read {folder / 'checkpoint.pt'}", "Restore it, or choose another --run-dir."):
        with zipfile.ZipFile(folder / "checkpoint.pt") as archive:
            if archive.testzip():  # torch.load skips the checksums
                raise ValueError("it is damaged")
        state = torch.load(folder / "checkpoint.pt", map_location="cpu", weights_only=True, mmap=True)
        if state["format"] > Run.FORMAT:
            raise UserError(f"{folder} has checkpoint format {state['format']}. Open it with a newer script.")
    return state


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
    if args.cudagraphs and not (args.device.startswith("cuda") and torch.cuda.is_available()):
        raise UserError("--cudagraphs needs a CUDA GPU. Add --device cuda, or drop --cudagraphs.")
    if args.device.startswith("cuda:"):
        torch.cuda.set_device(args.device)  # streams and graphs belong to the current device
    if args.compile:
        compiler = os.environ.get("CXX", {"darwin": "clang++", "win32": "cl"}.get(sys.platform, "g++"))
        if not shutil.which(compiler):
            raise UserError(f"--compile needs a C++ compiler and can't find {compiler}. Install it, or set CXX.")
        torch.compiler.reset()  # earlier runs in this process would count towards the recompile limit
    torch.set_num_threads(args.num_threads)
    threadpoolctl.threadpool_limits(args.num_threads)
    if args.keep_heap and sys.platform == "linux" and hasattr(libc := ctypes.CDLL(None), "mallopt"):
        libc.mallopt(-1, 256 << 20)  # SPEED: M_TRIM_THRESHOLD and M_MMAP_THRESHOLD. By default glibc returns an
        libc.mallopt(-3, 32 << 20)  # update's temporaries to the kernel, and the next update faults them back in.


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


SOURCE = Path(__file__).read_bytes()
ON_BY_DEFAULT = ("lerp", "batched_values", "fused_adam", "lean_envs", "keep_heap", "channels_last")


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def hyperparameters(args: Any) -> list[str]:
    """The fields that a resume must keep: those above the speed switches, except the run's length."""
    names = [field.name for field in dataclasses.fields(args)]
    return [name for name in names[: names.index("baseline")] if name != "total_timesteps"]


def switch_defaults(args: Args) -> dict[str, bool]:
    defaults = {name: not args.baseline for name in ON_BY_DEFAULT if hasattr(args, name)}
    defaults["fused_adam"] |= args.cudagraphs
    amd = "AMD" in torch.cpu.get_capabilities().get("cpu_name", "") and has_onednn(args.device)
    width = max(args.hidden_sizes, default=0)  # oneDNN's calls cost more, so small matmuls lose
    big = width >= 256 or (args.compile and width * getattr(args, "batch_size", 0) >= 64 * 256)
    defaults["onednn"] = amd and big and not args.baseline
    defaults["fuse_thin"] = defaults["onednn"] and args.compile and args.onednn is not False
    defaults["few_guards"] = args.compile and not args.baseline
    return defaults | {"numpy_policy": defaults["few_guards"] and args.device == "cpu" and not args.cudagraphs}


def mode(args: Args) -> str:
    """The switches as they would be typed: eager, compile, baseline+lerp, compile+no_lerp."""
    words = [name for name in ("baseline", "compile", "cudagraphs") if getattr(args, name)]
    words += ["no_" * on + name for name, on in switch_defaults(args).items() if getattr(args, name) != on]
    return "+".join(words) or "eager"


def settle(args: Args, counts: str, fractions: str) -> None:
    """Fill in the switches that weren't named, and check every number's range."""
    for name, on in switch_defaults(args).items():
        setattr(args, name, on if getattr(args, name) is None else getattr(args, name))
    counts += " total_timesteps num_envs hidden_sizes num_threads eval_max_steps"
    for name, value in vars(args).items():
        low = 1 if name in counts.split() else 0
        high = 1 if name in fractions.split() else 2**32 - 1 if name == "seed" else 1e15
        for x in value if isinstance(value, tuple) else [value]:
            if isinstance(x, int | float) and not low <= x <= high:
                raise UserError(f"{flag(name)} is {x}. Choose a value from {low} to {high:.10g}.")
    for wrong, message in [
        (args.resume and not args.run_dir, "--resume needs the run's folder. Add --run-dir."),
        (args.numpy_policy and args.device != "cpu", "--numpy-policy reads weights on the CPU. Drop it, or --device."),
        (args.cudagraphs and not args.fused_adam, "--cudagraphs can only capture fused Adam. Drop --no-fused-adam."),
        (args.capture_video and not args.eval_episodes, "--capture-video films evaluations. Raise --eval-episodes."),
    ]:
        if wrong:
            raise UserError(message)


def parse_args(argv: list[str]) -> Args:
    """tyro, after respelling what people and wandb sweeps write: 1e6, --flag, --no-flag, --flag=false, [64, 64]."""
    types = {flag(field.name): str(field.type) for field in dataclasses.fields(Args)}
    words, kind, extra = [], "", dict[str, Any]()
    for word in [part for arg in argv for part in (arg.split("=", 1) if arg.startswith("--") else [arg])]:
        if word.startswith("--") or word == "-h":
            name = word.replace("_", "-").replace("--no-", "--")
            kind = types.get(name, "")
            if "bool" in kind:
                words += [name, str(word[:5] not in ("--no-", "--no_"))]
            elif "dict" not in kind:
                words.append(word)
        elif "bool" in kind:
            words[-1] = {"1": "True", "0": "False"}.get(word, word.capitalize())
        elif "dict" in kind:
            with explain("Can't read --env-kwargs", """Write it as JSON: --env-kwargs '{"name": 1.5}'."""):
                extra["env_kwargs"] = dict(literal_eval(word) if re.search("'|True|False", word) else json.loads(word))
        elif "int" in kind and re.fullmatch(r"[\[(]?(\d[\d_]*(\.\d*)?([eE]\+?\d\d?)?(, ?| |[\])]|$))+", word):
            words += [str(float(x)).removesuffix(".0") for x in re.findall(r"[^\[(, )\]]+", word)]
        else:
            words.append(word)
    args = tyro.cli(Args, args=words, description=__doc__, config=(tyro.conf.FlagConversionOff,))
    if args.resume:  # flags that aren't typed again keep their saved values, except the speed switches and the device
        names, typed = list(vars(args)), {word.replace("_", "-") for word in words}
        kept = names[: names.index("baseline")] + names[names.index("resume") + 1 :]
        old = {k: v for k, v in read_config(Path(str(args.run_dir))).items() if k in kept and flag(k) not in typed}
        extra = {k: tuple(v) if isinstance(v, list) else v for k, v in old.items()} | extra
        extra |= {k: None for k in switch_defaults(args) if flag(k) not in typed}  # they may follow a saved value
    return dataclasses.replace(args, **extra)


def main() -> None:
    try:
        train(parse_args(sys.argv[1:]))
    except UserError as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
