# /// script
# requires-python = ">=3.11"
# dependencies = ["torch>=2.11", "gymnasium>=1.1", "numpy>=2", "tyro>=1", "wandb>=0.32", "threadpoolctl"]
# ///
"""Soft Actor-Critic (Haarnoja et al., 2018, arxiv.org/abs/1812.05905), for bounded Box actions.

    python sac_mini.py --baseline   # eager PyTorch
    python sac_mini.py --compile    # the same training, faster

Read Agent.update, then train. Each speed-up is marked SPEED, beside the code that it replaces.
In shapes, B is the batch, A the action's size and C the number of critics.
sac_fast.py adds resume, evaluation and video.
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
    seed: int = 1  # seeds the weights, the noise and the env
    total_timesteps: int = 15_000  # env steps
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
    autotune: bool = True  # tune the temperature, starting from 1
    alpha: float = 0.2  # the fixed temperature under --no-autotune

    baseline: bool = False  # turn off every speed switch that is not named
    lerp: bool | None = None  # in-place Polyak averaging; on unless --baseline
    batched_values: bool | None = None  # all critics in one batched pass; on with --compile on a GPU
    compile: bool = False  # each gradient step as one torch.compile graph
    cudagraphs: bool = False  # capture and replay the update and the policy

    device: str = "cpu"  # any torch device
    run_dir: str | None = None  # where the run is written; runs/NAME by default
    log_every: int = 1_000  # env steps between loss rows
    track: bool = False  # log to wandb
    num_threads: int = 1  # CPU threads of torch and of NumPy
    env_kwargs: dict = dataclasses.field(default_factory=dict)  # for gym.make, as in '{"g": 9.81}'
    save_every: int = 0  # env steps between snapshots of the weights; 0 keeps only the last

    def __post_init__(self) -> None:
        if self.lerp is None:
            self.lerp = not self.baseline
        if self.batched_values is None:  # it saves kernel launches, and a CPU has none to save
            self.batched_values = self.compile and self.device != "cpu" and not self.baseline
        _require(self, 0, 1, "gamma tau")
        _require(self, 0, 2**32 - 1, "seed learning_starts log_every save_every")
        _require(self, 0, 1e15, "policy_lr q_lr alpha")
        _require(self, 1, 1e15, "buffer_size train_frequency gradient_steps policy_frequency")
        _require(self, 1, 2**20, "batch_size")
        _require(self, 1, 16_384, "hidden_sizes num_critics num_threads")
        if self.total_timesteps <= self.learning_starts:
            raise UserError("--total-timesteps must be above --learning-starts.")


def make_env(args: Args) -> gym.Env:
    """The env, with flat observations and with actions in [-1, 1]."""
    with _explain(f"Can't make {args.env_id}", "Check --env-id and --env-kwargs."):
        env = gym.make(args.env_id, **copy.deepcopy(args.env_kwargs))
    box = env.action_space
    if not isinstance(box, gym.spaces.Box) or box.low.ndim != 1 or box.low.dtype.kind != "f":
        raise UserError(f"Can't act in {box}. dqn_mini.py takes Discrete, and sac_fast.py any Box.")
    if np.abs([box.low, box.high]).max() > 1e18:  # some envs write float32's maximum for infinity
        raise UserError(f"Actions need finite bounds, not {box}. Bound them, or use ppo_mini.py.")
    centre = (box.high + box.low) / 2
    radius = (box.high - box.low) / 2

    def rescale(action: np.ndarray) -> np.ndarray:
        if math.isnan(action.dot(action)):
            raise UserError("Training diverged: the action is NaN. Lower the learning rate.")
        return np.minimum(np.maximum(centre + radius * action, box.low), box.high)

    return gym.wrappers.TransformAction(_Adapter(env), rescale, None)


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
    """A ring of transitions, one row each, so that a batch is one gather."""

    def __init__(self, args: Args, obs_dim: int, action_dim: int) -> None:
        self.capacity = args.buffer_size
        self.count = 0  # transitions ever added
        self.widths = [obs_dim, action_dim, 1, obs_dim, 1]
        with _explain("The replay doesn't fit", "Lower --buffer-size."):
            self.host = torch.empty(self.capacity, sum(self.widths))
            self.rows = self.host.to(args.device)  # on a CPU, the same tensor as host
        self.columns = np.hsplit(self.host.numpy(), np.cumsum(self.widths[:-1]))
        self.size = torch.tensor(0, device=args.device)  # an int would recompile as it grew

    def add(self, *fields: object) -> None:
        """Store (obs, action, reward, next_obs, terminated), over the oldest row once full."""
        slot = self.count % self.capacity
        for column, value in zip(self.columns, fields, strict=True):
            column[slot] = value
        if self.rows is not self.host:
            self.rows[slot].copy_(self.host[slot], non_blocking=self.rows.is_cuda)
        self.count += 1
        if self.count <= self.capacity:
            self.size.fill_(self.count)

    def sample(self, batch_size: int) -> tuple[Tensor, ...]:
        """The same five fields for random rows, [B, width] each."""
        # randint takes no tensor for a bound, so draw from a huge range and wrap around.
        huge = 2**31 - 1 if self.rows.is_mps else 2**62
        index = torch.randint(huge, (batch_size,), device=self.rows.device) % self.size
        return self.rows[index].split(self.widths, dim=1)


class Agent(nn.Module):
    """The networks, the temperature alpha, and their optimizers."""

    def __init__(self, args: Args, obs_space: gym.Space, action_space: gym.Space) -> None:
        super().__init__()
        self.args = args
        self.action_dim = gym.spaces.flatdim(action_space)
        obs_dim = gym.spaces.flatdim(obs_space)
        self.actor = Actor(args, obs_dim, self.action_dim)
        self.critics = Critics(args, obs_dim + self.action_dim)
        self.target_critics = copy.deepcopy(self.critics).requires_grad_(False)
        self.log_alpha = nn.Parameter(torch.tensor(1.0 if args.autotune else args.alpha).log())
        self.actor_optimizer = Optimizer(self.actor.parameters(), args.policy_lr)
        self.critic_optimizer = Optimizer(self.critics.parameters(), args.q_lr)
        self.alpha_optimizer = Optimizer([self.log_alpha], args.q_lr)

    def greedy(self, obs: Tensor) -> Tensor:
        """The action without noise, for evaluation."""
        mean, _ = self.actor(obs)
        return mean.tanh()

    def explore(self, obs: Tensor) -> Tensor:
        """A sampled action, for training."""
        mean, log_std = self.actor(obs)
        return (mean + log_std.exp() * torch.randn_like(mean)).tanh()

    def update(self, replay: Replay, train_actor: bool) -> dict[str, Tensor]:
        """One gradient step, which returns its statistics. --compile makes all of it one graph."""
        obs, action, reward, next_obs, terminated = replay.sample(self.args.batch_size)

        # Every critic regresses to the same soft Bellman target.
        with torch.no_grad():
            alpha = self.log_alpha.exp()
            next_action, next_log_prob = self.actor.sample(next_obs)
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
            new_action, log_prob = self.actor.sample(obs)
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
    env = make_env(args)
    agent = Agent(args, env.observation_space, env.action_space).to(args.device)
    obs, _ = env.reset(seed=1000 * args.seed % 2**31)  # the seed that the full script gives env 0
    replay = Replay(args, len(obs), agent.action_dim)

    update = speed_up(agent.update, args)
    explore = agent.explore  # on a CPU, one observation is too little to gain from compiling
    if args.device != "cpu" or args.cudagraphs:
        explore = speed_up(explore, args)
    device_obs = torch.empty(1, len(obs), device=args.device)  # a CUDA graph reads one address
    stats: dict[str, Tensor] = {}
    updates = 0

    with env, Log(args, env, agent=agent) as log:
        if args.compile and _onednn_gains(args):
            log.enter_context(onednn_matmuls(args.device))  # until the run ends
        for step in range(1, args.total_timesteps + 1):
            if step <= args.learning_starts:
                action = np.random.uniform(-1, 1, agent.action_dim).astype(np.float32)
            else:
                device_obs.copy_(torch.from_numpy(obs), non_blocking=device_obs.is_cuda)
                with torch.no_grad():
                    action = explore(device_obs).cpu().numpy()[0]
            next_obs, reward, terminated, truncated, info = env.step(action)
            replay.add(obs, action, reward, next_obs, terminated)  # not truncated, which bootstraps
            obs = next_obs
            if terminated or truncated:
                obs, _ = env.reset()

            if step > args.learning_starts and step % args.train_frequency == 0:
                for _ in range(args.gradient_steps):
                    updates += 1
                    train_actor = updates % args.policy_frequency == 0
                    stats |= update(replay, train_actor)
            log.record(step, info, stats)
    return agent


# -------- That is all of SAC. Below is how it gets fast, then the log and the command line. --------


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
        self.params = [p for p in params if p.requires_grad]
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

        if self.weight_decay:
            torch._foreach_mul_(self.params, 1 - self.lr * self.weight_decay)
        pieces = step.split([p.numel() for p in self.params])
        torch._foreach_sub_(self.params, [piece.view_as(p) for piece, p in zip(pieces, self.params)])

    def descend(self, loss: Tensor, max_norm: float = 0.0) -> None:
        """The three usual calls in one. To read or clip the gradients, write them out."""
        self.zero_grad()
        loss.backward(inputs=self.params)
        self.step(max_norm)


def _trained_by(optimizer: Any) -> list[Tensor]:
    """The parameters of our Optimizer, or of one of torch's."""
    if isinstance(optimizer, Optimizer):
        return optimizer.params
    return [p for group in optimizer.param_groups for p in group["params"]]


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
    """Whether each critic is just these modules, with no hook or patch that batching would skip."""
    modules = [module for q in critics for module in q.modules()]
    for module in modules:
        patched = not isinstance(module.forward, types.MethodType)
        if patched or module._forward_hooks or module._forward_pre_hooks:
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
        return graph

    whole = _trace_whole(fn, backend)
    pieces = None

    def call(*inputs: object) -> object:
        nonlocal pieces
        if pieces:
            return pieces(*inputs)
        try:
            return whole(*inputs)
        except torch._dynamo.exc.FailOnRecompileLimitHit:
            reasons = torch._dynamo.utils.guard_failures[fn.__code__][-8:]  # "0/7: self.beta == 0.4"
            names = " or ".join({reason.split()[1] for reason in reasons})
            raise UserError(f"{names} keeps changing. Make it an nn.Buffer, and fill_() it.") from None
        except (torch._dynamo.exc.Unsupported, torch._dynamo.exc.TorchRuntimeError) as error:
            advice = _advice(error)
        out = fn(*inputs)  # tracing ran nothing, so a bug in fn raises its own error here
        if args.cudagraphs:
            raise UserError(f"--cudagraphs needs one graph. {advice}")
        print(f"Going on in several graphs, at about half the speed. {advice}", flush=True)
        pieces = _trace_in_pieces(fn, backend)
        return out

    return call


def _trace_whole(fn: Callable, backend: Callable) -> Callable:
    """torch.compile(fn, fullgraph=True), except that .item() is a break, as it is to a CUDA graph."""
    gc.set_threshold(200_000)  # SPEED: tracing makes millions of objects, and few are garbage
    _mend_dynamo()
    config = torch._dynamo.config
    config.trace_autograd_ops = True  # lets backward() into the graph
    config.skip_nnmodule_hook_guards = False  # notices a hook that is added later
    config.automatic_dynamic_shapes = False  # a changed number gets its own graph
    config.fail_on_recompile_limit_hit = True  # and never, without a word, eager code
    config.record_runtime_overhead = False  # SPEED: no profiler marks at each call
    config.use_lamba_guard_for_object_aliasing = False  # SPEED: those checks in C++, not Python

    def keep(guards: Sequence) -> list[bool]:  # SPEED: check all that fn read but torch's own insides
        insides = "__import_torch_dot_|__builtins_dict_|hooks_with_kwargs"
        return [not re.search(insides, guard.name) for guard in guards]

    return torch._dynamo.optimize(backend, error_on_graph_break=True, guard_filter_fn=keep)(fn)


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
    ops = len(graph.graph.nodes)
    print(f"Compiling {ops} ops: up to a minute for 500, or seconds once cached.", flush=True)
    if ops > 1000:
        print("A Python loop is unrolled, turn by turn. Write it as tensor ops if you can.", flush=True)
    if getattr(args, "fuse_thin", True):  # a flag in the full scripts
        _rewrite_linears(graph.graph)
        graph.recompile()
    on_cpu = args.device == "cpu"
    options = options | {
        # The baseline's noise: torch's own generator, called in the written order.
        "fallback_random": True,
        "reorder_for_locality": False,
        "reorder_for_peak_memory": False,
        # SPEED, all the rest.
        "pattern_matcher": False,  # it would undo _rewrite_linears
        "size_asserts": False,  # Dynamo has checked the shapes
        "cpp.enable_tiling_heuristics": False,  # always vectorise
        "cpp.vec_isa_ok": True,  # build no test programs to probe the CPU
        "cpp.threads": args.num_threads,  # so that the cache keeps kernels for each count
        "compile_threads": 1,  # a pool of compilers takes longer to start than it saves
        "cpp_wrapper": on_cpu,  # call the kernels from C++
        "force_pointwise_cat": not on_cpu,  # fuse cat into its neighbours
    }
    return torch._inductor.compile(graph, inputs, options)


def _rewrite_linears(graph: torch.fx.Graph) -> None:
    """SPEED: the bias fuses into the next kernel, and so does all of a layer too thin for a matmul."""

    def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        side = len(weight) if x.is_cpu else min(weight.shape)  # weight is [out, in]
        out = (x.unsqueeze(-2) * weight).sum(-1) if side < 8 else x @ weight.T
        return out if bias is None else out + bias

    for node in graph.find_nodes(op="call_function", target=nn.functional.linear):
        node.target = linear


class CudaGraph:
    """Records fn's kernels once, then replays them with one launch.

    A replay reads the recorded addresses and overwrites the last output.
    """

    def __init__(self, fn: Callable) -> None:
        self.fn = fn
        self.stream = torch.cuda.Stream()
        self.addresses = [-1]  # of the recorded inputs; this matches no call
        self.misses = 0  # calls in a row that had to record
        warnings.filterwarnings("error", "The CUDA Graph is empty")  # replaying it would train nothing

    def __call__(self, *tensors: Tensor) -> Any:
        """Replay, or record again if a tensor has moved."""
        addresses = [x.data_ptr() for x in tensors]
        if addresses == self.addresses:
            self.graph.replay()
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


def tune_cpu(args: Args) -> None:
    """Settings for the whole process."""
    torch.set_num_threads(args.num_threads)
    threadpoolctl.threadpool_limits(args.num_threads)  # NumPy's BLAS has threads of its own
    wide = max(args.hidden_sizes, default=0) >= 256
    if wide and args.device == "cpu" and args.num_threads == 1:
        print("Networks this wide train faster on two cores. If one is spare, add --num-threads 2.")
    # SPEED: glibc gives freed memory back to the kernel, and the next update faults it in again.
    # Once it has freed a block this big, it keeps the smaller ones.
    np.empty(30_000_000, np.uint8)


def _set_up(args: Args) -> None:
    """Check that this machine can do the run, and seed it."""
    with _explain(f"Can't use --device {args.device}", "Use --device cpu."):
        device = torch.zeros(1, device=args.device).device
    if device.type == "cuda":
        torch.cuda.set_device(device)  # streams and graphs belong to the current device
    elif args.cudagraphs:
        raise UserError("--cudagraphs needs a CUDA GPU. Add --device cuda, or drop --cudagraphs.")
    if args.compile:
        from torch._inductor.cpp_builder import get_cpp_compiler  # private; compiling would ask it later

        with _explain("Can't compile", "Install g++, or drop --compile."):
            get_cpp_compiler()
    if args.compile or args.cudagraphs:
        torch.compiler.reset()  # earlier runs in this process would count as recompiles
    tune_cpu(args)
    random.seed(args.seed)
    np.random.seed(args.seed)
    torch.manual_seed(args.seed)


class _Adapter(gym.Wrapper):
    """Gives flat float32 observations, float rewards, and info["episode"] at an episode's end."""

    def __init__(self, env: gym.Env) -> None:
        space = env.observation_space
        spaces = {"observation_space": str(space), "action_space": str(env.action_space)}
        with _explain("Observations need a fixed size", "Add a TransformObservation to make_env."):
            size = gym.spaces.flatdim(space)
        if not isinstance(space, gym.spaces.Box) or space.shape != (size,):
            env = gym.wrappers.FlattenObservation(env)
        super().__init__(env)
        self.metadata = env.metadata | {"spaces": spaces}  # for the run's record

    def reset(self, **kwargs: Any) -> tuple:
        self.total = 0.0
        self.length = 0
        obs, info = self.env.reset(**kwargs)
        return np.array(obs, np.float32), info  # a copy, as some envs reuse their array

    def step(self, action: object) -> tuple:
        obs, reward, terminated, truncated, info = self.env.step(action)
        obs = np.array(obs, np.float32)
        if type(reward) is not float:
            reward = np.asarray(reward, float).item()  # some envs give an array of one
        if not math.isfinite(reward + obs.dot(obs)):
            raise UserError("The env gave a NaN or infinite reward or observation. Fix the env.")
        self.total += reward
        self.length += 1

        info = dict(info)
        own = info.pop("episode", None)  # a RecordEpisodeStatistics inside the env knows best
        if terminated or truncated:
            recorded = isinstance(own, dict) and own.keys() >= {"r", "l"}
            info["episode"] = own if recorded else {"r": self.total, "l": self.length}
        return obs, reward, terminated, truncated, info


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
        if env:
            config |= env.metadata.get("spaces", {})
        if "NormalizeObservation" in str(env):
            print("NormalizeObservation's statistics won't be saved. Keep them in the Agent, as buffers.")
        if args.track:
            import wandb

            project = os.environ.get("WANDB_PROJECT", "briskrl")
            self.wandb = wandb.init(project=project, name=self.dir.name, config=config, dir=self.dir)
            self.push(lambda _, error, __: self.wandb.finish(exit_code=int(error is not None)))
            Path(self.wandb.dir, "script.py").write_bytes(_SOURCE)  # wandb uploads that folder
        self.file = self.enter_context((self.dir / "metrics.jsonl").open("x", buffering=1))
        (self.dir / "config.json").write_text(json.dumps(config, indent=1, default=repr))
        (self.dir / "script.py").write_bytes(_SOURCE)

        self.callback(self._save, self.dir / "weights.pt")
        with contextlib.suppress(ValueError):  # only the main thread may handle a signal
            previous = signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))  # and so save
            self.callback(signal.signal, signal.SIGTERM, previous)

    def write(self, step: int, row: dict) -> None:
        """Add one row to metrics.jsonl. A tensor becomes a number, or a list."""
        row = {"global_step": step, "charts/wall_time": time.time() - self.began} | row
        with _explain(f"The loss is NaN or infinite by step {step}", "Lower the learning rate."):
            line = json.dumps(row, allow_nan=False, default=lambda x: x.squeeze().tolist())
        print(line, file=self.file)
        if self.args.track:
            self.wandb.log(json.loads(line), step=step)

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
        path.parent.mkdir(exist_ok=True)
        torch.save(state | {"global_step": self.step}, path)
        print(f"Saved {path}")


def _sibling_modules() -> dict[str, int]:
    """A checksum of each imported file beside this one, so that loading the run can notice an edit."""
    files = _FILE.parent.glob("*.py")
    return {file.stem: zlib.crc32(file.read_bytes()) for file in files if file.stem in sys.modules}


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
