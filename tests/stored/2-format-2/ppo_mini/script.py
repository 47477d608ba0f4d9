# /// script
# requires-python = ">=3.11"
# dependencies = ["torch>=2.11", "gymnasium>=1.1", "numpy>=2", "tyro>=1", "wandb>=0.32"]
# ///
"""Proximal Policy Optimization (Schulman et al., 2017, arxiv.org/abs/1707.06347), for Discrete and Box actions.
Each speed-up is marked SPEED, beside the code that it replaces. ppo_fast.py adds resume, evaluation and video."""

import dataclasses
import functools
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
    baseline: bool = False  # turn off every speed switch that is not named
    batched_values: bool | None = None  # all values in one pass after the rollout; on unless --baseline
    compile: bool = False  # each gradient step as one torch.compile graph, and acting in NumPy
    cudagraphs: bool = False  # capture and replay the update and the policy
    device: str = "cpu"  # any torch device
    run_dir: str | None = None  # where the run is written; runs/NAME by default
    log_every: int = 10_000  # env steps between loss rows
    track: bool = False  # log to wandb

    def __post_init__(self) -> None:
        self.batched_values = not self.baseline if self.batched_values is None else self.batched_values
        if self.cudagraphs and not self.device.startswith("cuda"):
            sys.exit("error: --cudagraphs needs a CUDA GPU. Add --device cuda, or drop --cudagraphs.")


def with_defaults(args: Args) -> Args:
    with make_env(args) as env:
        box = isinstance(env.action_space, gym.spaces.Box)
    if box and (action_units(env.action_space)[1] != 1).any():
        print(f"Rescaling the policy's actions to {env.action_space}.")
    defaults: dict[str, Any] = {"total_timesteps": (500_000, 1_000_000), "learning_rate": (2.5e-4, 3e-4)}
    defaults |= {"num_envs": (4, 1), "num_steps": (128, 2048), "num_minibatches": (4, 32), "update_epochs": (4, 10)}
    defaults |= {"ent_coef": (0.01, 0.0), "norm_obs": (False, True), "norm_reward": (False, True)}  # (Discrete, Box)
    args = dataclasses.replace(args, **{k: pair[box] for k, pair in defaults.items() if getattr(args, k) is None})
    if (size := args.num_envs * args.num_steps) % args.num_minibatches or size < 2 * args.num_minibatches:
        sys.exit(f"error: --num-minibatches must split the rollout's {size} steps into equal parts of 2 or more.")
    if args.num_envs > 1000 or args.update_epochs < 1 or not 0 <= args.gamma <= 1:
        sys.exit("error: keep --num-envs to 1000 (ppo_fast.py takes more), --update-epochs above 0, --gamma 0 to 1.")
    return args


def make_env(args: Args) -> gym.Env:
    env = gym.make(args.env_id)
    flat = isinstance(env.observation_space, gym.spaces.Box) and len(env.observation_space.shape) == 1
    env = gym.wrappers.RecordEpisodeStatistics(env if flat else gym.wrappers.FlattenObservation(env))
    if isinstance(space := env.action_space, gym.spaces.Discrete):
        return gym.wrappers.TransformAction(env, lambda x: int(x) + int(space.start), None) if space.start else env
    if not isinstance(space, gym.spaces.Box) or space.low.ndim != 1 or space.low.dtype.kind != "f":
        sys.exit(f"error: can't act in {space}. ppo_fast.py takes any Box, and a recipe adds MultiDiscrete.")
    centre, radius = (unit.astype(space.dtype) for unit in action_units(space))
    return gym.wrappers.TransformAction(env, lambda x: (centre + radius * x).clip(space.low, space.high), None)


def action_units(box: Any) -> tuple[np.ndarray, np.ndarray]:
    """The centre and radius that map a unit Gaussian onto a Box. Bounds near [-1, 1], or infinite, need no scaling."""
    low, high = np.array([box.low, box.high], float).clip(-1e30, 1e30)
    centre, radius = (high + low) / 2, (high - low) / 2
    unscaled = (radius > 1e18) | ((abs(centre) <= 0.5) & (radius >= 0.25) & (radius <= 3))
    return np.where(unscaled, np.clip(0, low, high), centre), np.where(unscaled, 1, radius)


def linear(n_in: int, n_out: int, gain: float = math.sqrt(2)) -> nn.Linear:
    layer = nn.Linear(n_in, n_out)
    nn.init.orthogonal_(layer.weight, gain)
    nn.init.zeros_(layer.bias)
    return layer


def mlp(*sizes: int, gain: float) -> nn.Sequential:
    layers: list[nn.Module] = []
    for n_in, n_out in zip(sizes, sizes[1:-1]):
        layers += [linear(n_in, n_out), nn.Tanh()]
    return nn.Sequential(*layers, linear(sizes[-2], sizes[-1], gain))


class Normalizer:
    """A running mean and variance (Welford), in float64 on the host."""

    def __init__(self, size: int, on: bool) -> None:
        self.on, self.count, self.mean, self.squares = on, 0, np.zeros((1, size)), np.full((1, size), 1e-4)

    def std(self) -> np.ndarray:
        return np.sqrt(self.squares / (self.count or 1e-4) + 1e-8)

    def scale(self, x: np.ndarray, learn: bool = False) -> np.ndarray:
        """Standardise x [N, size], after adding it to the statistics if `learn`."""
        if not self.on:
            return x
        centred = x - self.mean
        if learn:
            self.count += len(x)
            shift = np.add.reduce(centred, keepdims=True) / self.count
            before, centred = centred, centred - shift
            self.mean += shift
            self.squares += np.add.reduce(before * centred, keepdims=True)
        return np.minimum(np.maximum(centred / self.std(), -10.0), 10.0).astype(np.float32)

    def state_dict(self) -> dict[str, Any]:
        return {"count": self.count, "mean": torch.tensor(self.mean), "squares": torch.tensor(self.squares)}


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


class Agent(nn.Module):
    def __init__(self, args: Args, obs_space: Any, action_space: Any) -> None:
        super().__init__()
        self.args, self.discrete = args, isinstance(action_space, gym.spaces.Discrete)
        self.obs_dim, self.size = obs_space.shape[0], gym.spaces.flatdim(action_space)
        self.log_std = None if self.discrete else nn.Parameter(torch.zeros(self.size))
        self.actor = mlp(self.obs_dim, *args.hidden_sizes, self.size, gain=0.01)  # logits, or a Gaussian's mean
        self.critic = mlp(self.obs_dim, *args.hidden_sizes, 1, gain=1.0)
        self.obs_norm, self.return_norm = Normalizer(self.obs_dim, args.norm_obs), Normalizer(1, args.norm_reward)
        self.optimizer = Optimizer(self.parameters(), args.learning_rate, eps=1e-5)

    def noise(self, *shape: int) -> Tensor:
        """What turns the actor's output into a sample: Gumbel noise for logits, and normal noise for a mean."""
        noise = torch.empty(*shape, self.size, device=self.args.device)
        return -noise.exponential_().log() if self.discrete else self.log_std.exp() * noise.normal_()

    def greedy(self, obs: Any, noise: Any = 0) -> Any:
        out = noise + (numpy_forward(self.actor, obs) if isinstance(obs, np.ndarray) else self.actor(obs))  # [B, A]
        return out.argmax(-1) if self.discrete else out

    def score(self, obs: Tensor, action: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Each action's log-probability, its state's value, and the policy's entropy there."""
        out, value = self.actor(obs), self.critic(obs).squeeze(-1)
        if self.discrete:
            log_p = out.log_softmax(-1)
            return log_p.gather(-1, action[:, None]).squeeze(-1), value, -(log_p.exp() * log_p).sum(-1)
        z, log_scale = (action - out) / self.log_std.exp(), self.log_std + 0.5 * math.log(2 * math.pi)
        return (-0.5 * z**2 - log_scale).sum(-1), value, (log_scale + 0.5).sum(-1)

    def update(self, data: list[Tensor], index: Tensor) -> dict[str, Tensor]:
        obs, action, old_log_prob, old_value, advantage, returns = (field[index] for field in data)
        args, (log_prob, value, entropy) = self.args, self.score(obs, action)
        log_ratio = log_prob - old_log_prob  # [B]
        if args.norm_adv:
            advantage = (advantage - advantage.mean()) / (advantage.std() + 1e-8)
        ratio, clipped_ratio = log_ratio.exp(), log_ratio.exp().clamp(1 - args.clip_coef, 1 + args.clip_coef)
        policy_loss = -torch.min(ratio * advantage, clipped_ratio * advantage).mean()
        clipped = value.clamp(old_value - args.clip_coef, old_value + args.clip_coef) if args.clip_vloss else value
        value_loss = 0.5 * torch.max((value - returns).square(), (clipped - returns).square()).mean()
        loss = policy_loss + args.vf_coef * value_loss - args.ent_coef * entropy.mean()
        self.optimizer.descend(loss, args.max_grad_norm)
        stats = {"policy_loss": policy_loss, "value_loss": value_loss, "entropy": entropy, "old_approx_kl": -log_ratio}
        stats |= {"approx_kl": ratio - 1 - log_ratio, "clipfrac": (ratio != clipped_ratio).float()}
        return {f"losses/{name}": value.detach().mean() for name, value in stats.items()}


def gae(outcomes: np.ndarray, value: np.ndarray, last_value: np.ndarray, agent: Agent) -> np.ndarray:
    """Advantages [T * N]. last_value holds the value at each time limit, which bootstraps, then the N latest."""
    args, (reward, running_return, terminated, truncated) = agent.args, outcomes.T  # [T * N] each
    if args.norm_reward:
        agent.return_norm.scale(running_return[:, None], learn=True)
        reward = (reward / agent.return_norm.std().item()).clip(-10, 10)
    next_value = np.concatenate([value[args.num_envs :], last_value[-args.num_envs :]])
    next_value[truncated > 0] = last_value[: -args.num_envs]
    advantage = (reward + args.gamma * (1 - terminated) * next_value - value).reshape(args.num_steps, -1)  # [T, N]
    decay = (args.gamma * args.gae_lambda * (1 - terminated) * (1 - truncated)).reshape(args.num_steps, -1)
    for t in reversed(range(args.num_steps - 1)):
        advantage[t] += decay[t] * advantage[t + 1]
    return advantage.flatten().astype(np.float32)


def train(args: Args) -> Agent:
    args = with_defaults(args)
    torch.set_num_threads(1)
    for seed in (random.seed, np.random.seed, torch.manual_seed):
        seed(args.seed)
    envs, size = [make_env(args) for _ in range(args.num_envs)], args.num_steps * args.num_envs
    agent = Agent(args, envs[0].observation_space, envs[0].action_space).to(args.device)
    policy, update = speed_up(agent.greedy, args), speed_up(agent.update, args, **{"cpp.use_decompose_tanh": True})
    log, scale, in_numpy = Log(args), agent.obs_norm.scale, args.compile and args.device == "cpu"
    raw_obs = np.array([env.reset(seed=1000 * args.seed % 2**31 + i)[0] for i, env in enumerate(envs)], np.float32)
    running_return, on_device = [0.0] * args.num_envs, functools.partial(torch.as_tensor, device=args.device)
    device_obs, device_noise = (torch.empty(args.num_envs, n).to(args.device) for n in (agent.obs_dim, agent.size))
    data, index = list[Tensor](), torch.arange(size // args.num_minibatches, device=args.device)

    for step in range(0, args.total_timesteps, size):
        played, outcomes, scores, last_obs = [], [], [], []
        with torch.no_grad():
            noises = agent.noise(args.num_steps, args.num_envs)
            for noise in noises.numpy() if in_numpy else noises:
                obs = scale(raw_obs.copy(), learn=True)
                if in_numpy:  # SPEED: on a few observations, NumPy beats even compiled torch
                    action = agent.greedy(obs, noise)
                else:  # a CUDA graph reads fixed addresses, so inputs are written in place
                    device_obs.copy_(torch.from_numpy(obs), non_blocking=True)
                    action = policy(device_obs, device_noise.copy_(noise)).cpu().numpy()
                played.append((obs, action))
                if not args.batched_values:
                    scores.append(agent.score(on_device(obs), on_device(action)))
                for i, env in enumerate(envs):
                    raw_obs[i], reward, terminated, truncated, info = env.step(action[i])
                    running_return[i] = float(reward) + args.gamma * running_return[i]
                    outcomes.append((reward, running_return[i], terminated, truncated))
                    if truncated:
                        last_obs.append(scale(raw_obs[[i]]))
                    if terminated or truncated:
                        log.record(step + len(outcomes), info)
                        raw_obs[i], running_return[i] = env.reset()[0], 0.0

            all_obs, actions = (on_device(np.concatenate(field)) for field in zip(*played))  # [T * N, ...]
            if args.batched_values:  # SPEED: one big pass, where the baseline makes a small one at each step
                scores = [agent.score(all_obs, actions)]
            log_prob, value = torch.cat([score[0] for score in scores]), torch.cat([score[1] for score in scores])
            last_value = agent.critic(on_device(np.concatenate([*last_obs, scale(raw_obs)]))).squeeze(-1)
        advantage = on_device(gae(np.array(outcomes, float), value.cpu().numpy(), last_value.cpu().numpy(), agent))
        fresh, clipfracs = [all_obs, actions, log_prob, value, advantage, advantage + value], []
        data = [old.copy_(new) for old, new in zip(data, fresh)] if data else fresh

        agent.optimizer.lr.fill_(args.learning_rate * (1 - step / args.total_timesteps if args.anneal_lr else 1))
        for _ in range(args.update_epochs):
            for minibatch in torch.randperm(size, device=args.device).view(args.num_minibatches, -1):
                stats = update(data, index.copy_(minibatch))
                clipfracs.append(stats["losses/clipfrac"].clone())
            if args.target_kl is not None and stats["losses/approx_kl"] > args.target_kl:
                break
        stats["losses/explained_variance"] = 1 - advantage.var() / ((advantage + value).var() + 1e-8)
        stats |= {"losses/clipfrac": torch.stack(clipfracs).mean(), "charts/learning_rate": agent.optimizer.lr}
        log.record(step + size, {}, stats)
    normalizers = {"obs_norm": agent.obs_norm.state_dict(), "return_norm": agent.return_norm.state_dict()}
    torch.save({"agent": agent.state_dict(), **normalizers}, log.dir / "weights.pt")
    for env in envs:
        env.close()
    return agent


def numpy_forward(net: Any, x: np.ndarray) -> np.ndarray:
    """net(x), with stock layers in NumPy. Any other module runs in torch, so an edit costs speed but is followed."""
    kind = None if net._forward_hooks or net._forward_pre_hooks or "forward" in vars(net) else type(net)
    if kind is nn.Linear and (bias := net._parameters.get("bias")) is not None:
        weight, bias = _as_numpy(net, net._parameters["weight"].data_ptr(), bias.data_ptr())
        return x.dot(weight) + bias
    if kind is nn.ReLU or kind is nn.Tanh:
        return np.maximum(x, 0) if kind is nn.ReLU else np.tanh(x)
    if kind is nn.Sequential:
        return functools.reduce(lambda x, layer: numpy_forward(layer, x), net, x)
    with torch.no_grad():
        return net(torch.from_numpy(x)).numpy()


@functools.lru_cache
def _as_numpy(layer: nn.Linear, *addresses: int) -> tuple[np.ndarray, np.ndarray]:
    return layer.weight.detach().numpy().T, layer.bias.detach().numpy()[None]  # live views, until an address changes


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
