# /// script
# requires-python = ">=3.11"
# dependencies = ["torch>=2.11", "gymnasium>=1.1", "numpy>=2", "tyro>=1", "wandb>=0.32"]
# ///
"""Soft Actor-Critic (Haarnoja et al., 2018, arxiv.org/abs/1812.05905), for bounded Box actions.
Each speed-up is marked SPEED, beside the code that it replaces. sac_fast.py adds resume, evaluation and video."""

import copy
import dataclasses
import gc
import json
import math
import random
import re
import sys
import time
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
import torch
import tyro
from torch import Tensor, nn


@dataclasses.dataclass
class Args:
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
    batched_values: bool | None = None  # all critics in one batched pass; on unless --baseline
    compile: bool = False  # each gradient step as one torch.compile graph
    cudagraphs: bool = False  # capture and replay the update and the policy
    device: str = "cpu"  # any torch device
    run_dir: str | None = None  # where the run is written; runs/NAME by default
    log_every: int = 1_000  # env steps between loss rows
    track: bool = False  # log to wandb

    def __post_init__(self) -> None:
        self.lerp = not self.baseline if self.lerp is None else self.lerp
        self.batched_values = not self.baseline if self.batched_values is None else self.batched_values
        if self.cudagraphs and not self.device.startswith("cuda"):
            sys.exit("error: --cudagraphs needs a CUDA GPU. Add --device cuda, or drop --cudagraphs.")
        if self.total_timesteps <= self.learning_starts or self.gradient_steps < 1 or not 0 <= self.gamma <= 1:
            sys.exit("error: keep --total-timesteps above --learning-starts, --gradient-steps above 0, --gamma 0 to 1.")


def make_env(args: Args) -> gym.Env:
    env = gym.wrappers.RecordEpisodeStatistics(gym.wrappers.FlattenObservation(gym.make(args.env_id)))
    if not isinstance(box := env.action_space, gym.spaces.Box) or box.low.ndim != 1 or box.low.dtype.kind != "f":
        sys.exit(f"error: can't act in {box}. Use dqn_mini.py for Discrete actions, or sac_fast.py for any Box.")
    if np.abs([box.low, box.high]).max() > 1e18:
        sys.exit(f"error: actions need finite bounds, not {box}. Bound them, or use ppo_mini.py.")
    centre, radius = (box.high + box.low) / 2, (box.high - box.low) / 2  # the agent acts in [-1, 1]
    return gym.wrappers.TransformAction(env, lambda x: (centre + radius * x).clip(box.low, box.high), None)


def mlp(*sizes: int) -> nn.Sequential:
    layers: list[nn.Module] = []
    for n_in, n_out in zip(sizes, sizes[1:-1]):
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
        noise = torch.randn(mean.shape, device=obs.device)
        u = mean + log_std.exp() * noise
        log_normal = -0.5 * noise**2 - log_std - 0.5 * math.log(2 * math.pi)
        log_slope = 2 * (math.log(2) - u - nn.functional.softplus(-2 * u))  # log(1 - tanh(u)^2), kept finite
        return u.tanh(), (log_normal - log_slope).sum(-1, keepdim=True)  # an action [B, A] and its log-density [B, 1]


class Critics(nn.ModuleList):
    def __init__(self, args: Args, n_in: int) -> None:
        super().__init__([mlp(n_in, *args.hidden_sizes, 1) for _ in range(args.num_critics)])
        self.args = args

    def forward(self: Any, obs: Tensor, action: Tensor) -> Tensor:
        x, parts = torch.cat([obs, action], dim=-1), [m for q in self for m in q.modules()]
        plain = [nn.Sequential, *[nn.Linear, nn.ReLU] * len(self.args.hidden_sizes), nn.Linear] * len(self)
        hooks = [m._forward_hooks or m._forward_pre_hooks or type(m.forward) is not type(self.forward) for m in parts]
        if not self.args.batched_values or any(hooks) or [type(m) for m in parts] != plain:
            return torch.stack([q(x) for q in self])  # [C, B, 1]. Edited critics run one by one, like the baseline's
        weights = [torch.stack([q[i].weight for q in self]) for i in range(0, len(self[0]), 2)]  # [C, out, in] each
        biases = [torch.stack([q[i].bias[None] for q in self]) for i in range(0, len(self[0]), 2)]
        for weight, bias in zip(weights[:-1], biases):  # SPEED: one batched matmul serves a layer of every critic
            x = (torch.bmm(x.expand(len(self), -1, -1), weight.mT) + bias).relu()
        return (x.unsqueeze(-2) * weights[-1].unsqueeze(1)).sum(-1) + biases[-1]  # too thin to gain from a matmul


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


class Replay:
    """A ring of transitions (obs, action, reward, next_obs, terminated), one row each, so a batch is one gather."""

    def __init__(self, args: Args, obs_dim: int, action_dim: int) -> None:
        self.capacity, self.widths, self.count = args.buffer_size, [obs_dim, action_dim, 1, obs_dim, 1], 0
        self.host = torch.empty(self.capacity, sum(self.widths))
        self.columns = [column.numpy() for column in self.host.split(self.widths, dim=1)]
        self.rows, self.size = self.host.to(args.device), torch.tensor(0, device=args.device)  # an int would recompile

    def add(self, *fields: Any) -> None:
        slot, self.count = self.count % self.capacity, self.count + 1
        for column, value in zip(self.columns, fields, strict=True):
            column[slot] = value
        if self.rows is not self.host:  # on a CPU they are one tensor
            self.rows[slot].copy_(self.host[slot], non_blocking=True)
        if self.count <= self.capacity:
            self.size.fill_(self.count)

    def sample(self, batch_size: int) -> tuple[Tensor, ...]:
        draw = torch.randint(2**31 - 1 if self.rows.is_mps else 2**62, (batch_size,), device=self.rows.device)
        return self.rows[draw % self.size].split(self.widths, dim=1)


class Agent(nn.Module):
    def __init__(self, args: Args, obs_space: Any, action_space: Any) -> None:
        super().__init__()
        self.args, self.action_dim = args, action_space.shape[0]
        self.actor = Actor(args, obs_space.shape[0], self.action_dim)
        self.critics = Critics(args, obs_space.shape[0] + self.action_dim)
        self.target_critics = copy.deepcopy(self.critics).requires_grad_(False)
        self.log_alpha = nn.Parameter(torch.tensor(1.0 if args.autotune else args.alpha).log())
        self.actor_optimizer = Optimizer(self.actor.parameters(), args.policy_lr)
        self.critic_optimizer = Optimizer(self.critics.parameters(), args.q_lr)
        self.alpha_optimizer = Optimizer([self.log_alpha], args.q_lr)

    def greedy(self, obs: Tensor) -> Tensor:
        return self.actor(obs)[0].tanh()

    def explore(self, obs: Tensor) -> Tensor:
        mean, log_std = self.actor(obs)
        return (mean + log_std.exp() * torch.randn_like(mean)).tanh()

    def update(self, replay: Replay, train_actor: bool) -> dict[str, Tensor]:
        obs, action, reward, next_obs, terminated = replay.sample(self.args.batch_size)
        with torch.no_grad():
            alpha = self.log_alpha.exp()
            next_action, next_log_prob = self.actor.sample(next_obs)
            next_value = self.target_critics(next_obs, next_action).amin(0) - alpha * next_log_prob
            target = reward + self.args.gamma * (1 - terminated) * next_value  # [B, 1]
        q = self.critics(obs, action)
        qf_losses = (q - target).square().mean((1, 2))  # [C]
        self.critic_optimizer.descend(qf_losses.sum())
        stats = {f"qf{i + 1}_values": q[i].mean() for i in range(len(q))} | {"qf_loss": qf_losses.mean()}
        stats |= {f"qf{i + 1}_loss": qf_losses[i] for i in range(len(q))}
        if train_actor:
            action, log_prob = self.actor.sample(obs)
            actor_loss = (alpha * log_prob - self.critics(obs, action).amin(0)).mean()
            self.actor_optimizer.descend(actor_loss)
            entropy = -log_prob.detach().mean()
            alpha_loss = self.log_alpha.exp() * (entropy + self.action_dim)  # the target entropy is -action_dim
            if self.args.autotune:
                self.alpha_optimizer.descend(alpha_loss)
            stats |= {"actor_loss": actor_loss, "alpha_loss": alpha_loss, "alpha": alpha, "entropy": entropy}
        polyak(self.critics, self.target_critics, self.args)
        return {f"losses/{name}": value.detach() for name, value in stats.items()}


@torch.no_grad()
def polyak(online: nn.Module, target: nn.Module, args: Args) -> None:
    if args.lerp:  # SPEED: one in-place pass, no temporaries
        torch._foreach_lerp_([*target.parameters()], [*online.parameters()], args.tau)
    else:
        for source, param in zip(online.parameters(), target.parameters()):
            param.copy_(args.tau * source + (1 - args.tau) * param)
    for source_buffer, buffer in zip(online.buffers(), target.buffers()):
        buffer.copy_(source_buffer)


def tune_cpu(args: Args) -> None:
    torch.set_num_threads(1)
    np.empty(30_000_000, np.uint8)  # SPEED: once glibc has freed a block this big, it keeps smaller ones for reuse
    cpu = torch.cpu.get_capabilities()
    if args.compile and "AMD" in cpu.get("cpu_name", "") and cpu.get("avx512_bf16") and not cpu.get("amx_bf16"):
        torch.backends.mkldnn.matmul.fp32_precision = "bf16"  # type: ignore  # SPEED: oneDNN, here still in float32


def train(args: Args) -> Agent:
    tune_cpu(args)
    for seed in (random.seed, np.random.seed, torch.manual_seed):
        seed(args.seed)
    env: Any = make_env(args)
    agent = Agent(args, env.observation_space, env.action_space).to(args.device)
    explore = agent.explore if args.device == "cpu" and not args.cudagraphs else speed_up(agent.explore, args)
    update, log = speed_up(agent.update, args), Log(args)
    obs, stats, updates = env.reset(seed=1000 * args.seed % 2**31)[0], dict[str, Tensor](), 0
    replay, device_obs = Replay(args, len(obs), agent.action_dim), torch.empty(1, len(obs), device=args.device)

    for step in range(1, args.total_timesteps + 1):
        if step <= args.learning_starts:
            action = np.random.uniform(-1, 1, agent.action_dim).astype(np.float32)
        else:
            with torch.no_grad():
                action = explore(device_obs.copy_(torch.from_numpy(obs), non_blocking=True)).cpu().numpy()[0]
        next_obs, reward, terminated, truncated, info = env.step(action)
        replay.add(obs, action, reward, next_obs, terminated)  # a time limit isn't stored, so it bootstraps
        obs = env.reset()[0] if terminated or truncated else next_obs

        if step > args.learning_starts and step % args.train_frequency == 0:
            for _ in range(args.gradient_steps):
                updates += 1
                stats |= update(replay, updates % args.policy_frequency == 0)
        log.record(step, info, stats)
    torch.save({"agent": agent.state_dict()}, log.dir / "weights.pt")
    env.close()
    return agent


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


class Log:
    def __init__(self, args: Args) -> None:
        self.args, self.began, self.last, self.returns = args, time.time(), (0, time.time()), list[float]()
        config = vars(args) | {"exp_name": Path(__file__).stem}
        self.dir = Path(args.run_dir or f"runs/{args.env_id}__{config['exp_name']}__{args.seed}__{self.began}")
        if any((self.dir / name).exists() for name in ("config.json", "metrics.jsonl", "script.py", "weights.pt")):
            sys.exit(f"error: {self.dir} already holds a run. Choose another --run-dir.")
        self.dir.mkdir(parents=True, exist_ok=True)
        if args.track:
            import wandb

            self.wandb = wandb.init(project="briskrl", name=self.dir.name, config=config, dir=self.dir, save_code=True)
        self.file = (self.dir / "metrics.jsonl").open("x", buffering=1)
        (self.dir / "config.json").write_text(json.dumps(config, indent=1))
        (self.dir / "script.py").write_bytes(Path(__file__).read_bytes())
        if args.compile and args.device.startswith("cuda") and not args.cudagraphs:
            print("Add --cudagraphs to launch each update's kernels at once.")

    def write(self, step: int, row: dict[str, Any]) -> None:
        row = {"global_step": step, "charts/wall_time": time.time() - self.began} | {k: float(row[k]) for k in row}
        print(json.dumps(row), file=self.file)
        if self.args.track:
            self.wandb.log(row, step=step)

    def record(self, step: int, info: dict[str, Any], stats: dict[str, Any] | None = None) -> None:
        if episode := info.get("episode"):
            self.returns = [*self.returns[-19:], episode["r"]]
            self.write(step, {"charts/episodic_return": episode["r"], "charts/episodic_length": episode["l"]})
        if stats is not None and (step >= self.args.total_timesteps or step - self.last[0] >= self.args.log_every > 0):
            if not np.isfinite([float(value) for value in stats.values()]).all():
                sys.exit(f"error: the loss is NaN or infinite by step {step}. Check the env, or lower the rate.")
            sps, self.last = (step - self.last[0]) / (time.time() - self.last[1]), (step, time.time())
            self.write(step, stats | {"charts/SPS": sps})
            recent, left = np.mean(self.returns or np.nan), max(self.args.total_timesteps - step, 0) / sps
            print(f"step {step}  {sps:.0f} steps/s  return {recent:.1f}  {left:.0f} s left", flush=True)


if __name__ == "__main__":
    argv = [re.sub(r"(?<![^=])[\d.]+e\d+$", lambda n: f"{float(n[0]):.0f}", word) for word in sys.argv[1:]]  # 1e6
    train(tyro.cli(Args, args=argv, description=__doc__, config=(tyro.conf.DisallowNone,)))
