# /// script
# requires-python = ">=3.11"
# dependencies = ["torch>=2.11", "gymnasium>=1.1", "numpy>=2", "tyro>=1", "wandb>=0.32", "filelock>=3.13",
#     "ale-py>=0.12", "opencv-python-headless"]
# ///
"""PPO (Schulman et al., 2017, arxiv.org/abs/1707.06347) from pixels: ppo_fast.py with a CNN under both heads.

    python ppo_atari_fast.py --baseline                # eager PyTorch
    python ppo_atari_fast.py --compile --device cuda   # the same training, faster

Read Agent.update and gae, then train. Each speed-up is marked SPEED, beside the code that it replaces.
In shapes, B is the batch, A the size of an action, and a rollout is T steps of N envs.
An observation is K frames of C channels, H high and W wide.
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
    seed: int = 1  # seeds the weights, the noise and the envs
    total_timesteps: int = 10_000_000  # env steps, summed over the envs
    num_envs: int = 8  # envs stepped side by side
    hidden_sizes: tuple[int, ...] = (512,)  # layer widths of the trunk, after its convolutions
    num_steps: int = 128  # steps of each env per rollout
    num_minibatches: int = 4  # gradient steps per epoch
    update_epochs: int = 4  # passes over each rollout
    learning_rate: float = 2.5e-4  # Adam's
    anneal_lr: bool = True  # lower the learning rate linearly to 0
    gamma: float = 0.99  # discount
    gae_lambda: float = 0.95  # GAE's trace decay
    clip_coef: float = 0.1  # clip range of the probability ratio, and of the value's change
    clip_vloss: bool = True  # clip the value loss too
    norm_adv: bool = True  # standardise advantages in each minibatch
    ent_coef: float = 0.01  # weight of the entropy bonus
    vf_coef: float = 0.5  # weight of the value loss
    max_grad_norm: float = 0.5  # gradient clipping; 0 turns it off
    target_kl: float | None = None  # skip the remaining epochs once the KL passes this
    norm_reward: bool = False  # scale rewards by the spread of the discounted return
    rescale_actions: bool = True  # scale the Gaussian to a Box whose bounds are far from [-1, 1]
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
    batched_values: bool | None = None  # all values in one pass after the rollout; on by default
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
        settle(self, async_envs=True, batched_values=True, channels_last=True)
        self.frame_skip = self.env_kwargs.get("frameskip", self.frame_skip)  # the ALE's own name for it
        require(self, 1, 1000, "frame_stack frame_skip")
        require(self, 0, 1000, "noop_max fire_after")
        require(self, 0, 1, "gamma gae_lambda")
        require(self, 0, math.inf, "learning_rate clip_coef vf_coef max_grad_norm target_kl")
        require(self, 1, 2**20, "num_steps num_minibatches update_epochs")
        require(self, 1, 65_536, "num_envs")
        size = self.num_envs * self.num_steps
        if size % self.num_minibatches or size < 2 * self.num_minibatches:
            raise UserError(f"--num-minibatches must split the rollout's {size} steps into equal parts of 2 or more.")


def make_env(args: Args) -> gym.Env:
    """The env, with actions that count from 0 or suit a unit Gaussian. Evaluation and a policy get theirs here too."""
    env = make_frames(args)
    space = env.action_space
    if isinstance(space, gym.spaces.Discrete):
        return from_zero(env)
    if not isinstance(space, gym.spaces.Box):
        raise UserError(f"The actions must be Discrete or a Box, not {space}. See the MultiDiscrete recipe.")
    return Scaled(env, *action_units(args, space))


def action_units(args: Args, box: gym.spaces.Box) -> tuple:
    """The centre and radius that map a unit Gaussian onto a Box."""
    if not args.rescale_actions:
        return 0, 1
    low, high = np.array([box.low, box.high], float).clip(-1e30, 1e30)
    centre = (high + low) / 2
    radius = (high - low) / 2
    near_unit = (abs(centre) <= 0.5) & (radius >= 0.25) & (radius <= 3)
    unscaled = near_unit | (radius > 1e18)  # such bounds only clip, as in CleanRL
    centre = np.where(unscaled, np.clip(0, low, high), centre)
    radius = np.where(unscaled, 1, radius)
    return np.float32(centre), np.float32(radius)  # float64 would slow each step


def linear(n_in: int, n_out: int, gain: float = math.sqrt(2)) -> nn.Linear:
    """A layer with orthogonal weights and no offset."""
    layer = nn.Linear(n_in, n_out)
    nn.init.orthogonal_(layer.weight, gain)
    nn.init.zeros_(layer.bias)
    return layer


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


def make_trunk(args: Args, shape: Any) -> nn.Sequential:
    """The CNN, then linear layers of --hidden-sizes."""
    encoder = Encoder(args, shape)
    for layer in encoder.modules():
        if isinstance(layer, nn.Conv2d) and layer.bias is not None:
            nn.init.orthogonal_(layer.weight, math.sqrt(2))
            nn.init.zeros_(layer.bias)
    trunk = nn.Sequential(encoder)
    for n_in, n_out in zip((encoder.size, *args.hidden_sizes), args.hidden_sizes):
        trunk.extend([linear(n_in, n_out), nn.ReLU()])
    return trunk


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
        clipped = np.minimum(np.maximum(centred / self.std(), self.low), self.high)  # clip() is slower
        return clipped.astype(np.float32)

    def state_dict(self) -> dict:
        return {"count": self.count, "mean": torch.tensor(self.mean), "squares": torch.tensor(self.squares)}

    def load_state_dict(self, state: dict) -> None:
        self.count = state["count"]
        self.mean[:] = state["mean"].numpy()
        self.squares[:] = state["squares"].numpy()


class Agent(nn.Module):
    """The trunk, its actor and critic, their one optimizer, and a normaliser. The heads take the trunk's features."""

    def __init__(self, args: Args, obs_space: gym.Space, action_space: gym.Space) -> None:
        super().__init__()
        self.args = args
        self.discrete = isinstance(action_space, gym.spaces.Discrete)
        self.size = int(gym.spaces.flatdim(action_space))
        self.log_std = None if self.discrete else nn.Parameter(torch.zeros(self.size))
        self.trunk = make_trunk(args, obs_space.shape)
        self.actor = nn.Sequential(linear(args.hidden_sizes[-1], self.size, gain=0.01))  # logits, or a mean
        self.critic = nn.Sequential(linear(args.hidden_sizes[-1], 1, gain=1.0))
        self.return_norm = Normalizer(1, args.norm_reward)
        self.optimizer = Optimizer(self.parameters(), args.learning_rate, eps=1e-5)

    def features(self, obs: Tensor) -> Tensor:
        return self.trunk(obs)

    def noise(self, *shape: int) -> Tensor:
        """What makes `greedy` a sample, [*shape, A]: Gumbel noise for logits, normal noise for a mean."""
        noise = torch.empty(*shape, self.size, device=self.args.device)
        if self.discrete:
            return -noise.exponential_().log()
        return self.log_std.exp() * noise.normal_()

    def greedy(self, features: Tensor, noise: Tensor | float = 0) -> Tensor:
        """The likeliest action, [B] or [B, A]. With `noise`, a sampled one."""
        out = self.actor(features) + noise
        return out.argmax(-1) if self.discrete else out

    def score(self, features: Tensor, action: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Each action's log-probability, its state's value, and the policy's entropy there."""
        out = self.actor(features)
        if self.discrete:
            log_p = out.log_softmax(-1)
            log_prob = log_p.gather(-1, action[..., None].long()).squeeze(-1)
            entropy = -(log_p.exp() * log_p).sum(-1)
        else:
            z = (action - out) / self.log_std.exp()
            log_scale = self.log_std + 0.5 * math.log(2 * math.pi)
            log_prob = (-0.5 * z**2 - log_scale).sum(-1)
            entropy = (log_scale + 0.5).sum(-1)
        return log_prob, self.critic(features).squeeze(-1), entropy

    def update(self, data: list[Tensor], index: Tensor) -> dict[str, Tensor]:
        """One gradient step on these rows of a rollout. --compile makes all of it one graph."""
        args = self.args
        obs, action, old_log_prob, old_value, advantage, returns = [field[index] for field in data]
        log_prob, value, entropy = self.score(self.features(obs), action)
        if args.norm_adv:
            advantage = (advantage - advantage.mean()) / (advantage.std() + 1e-8)

        # The policy gains nothing from moving an action's probability past the clip range.
        log_ratio = log_prob - old_log_prob  # [B]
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
        self.optimizer.zero_grad()  # so a graph needn't keep gradients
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

    def __init__(self, args: Args, agent: Agent, envs: Any) -> None:
        self.args = args
        self.agent = agent
        self.envs = envs
        self.batched = args.batched_values and not re.search("BatchNorm|Dropout", str(agent))  # which a pass changes
        self.policy = on_arrays(self.act, args)
        self.latest_features = torch.empty(args.num_envs, args.hidden_sizes[-1], device=args.device)
        self.running = np.zeros(args.num_envs)  # each env's discounted return, whose spread scales the rewards

        shape = (args.num_steps, args.num_envs)
        self.obs = np.empty(shape + envs.observation_space.shape, np.uint8)
        self.final_obs = np.empty_like(self.obs)  # written only where a time limit cuts an episode
        self.features = torch.empty(*shape, args.hidden_sizes[-1], device=args.device)
        self.action = np.empty(shape + envs.action_space.shape, np.float32)
        self.reward = np.empty(shape)
        self.running_return = np.empty(shape)
        self.terminated = np.empty(shape)
        self.truncated = np.empty(shape)
        self.log_prob = torch.empty(shape, device=args.device)
        self.value = torch.empty(shape, device=args.device)

    def act(self, obs: Tensor, noise: Tensor) -> Tensor:
        """Sampled actions. Their features stay on the device, so that scoring needn't run the trunk again."""
        features = self.agent.features(obs)
        self.latest_features.copy_(features)
        return self.agent.greedy(features, noise)

    def play(self, step: int, run: "Run") -> None:
        """Fill the rollout, from env step `step` on."""
        noises = self.agent.noise(*self.reward.shape).numpy(force=True)  # [T, N, A]
        for t, noise in enumerate(noises):
            obs = self.envs.obs
            action = self.policy(obs, noise)
            self.envs.send(action)
            self.obs[t] = obs
            self.action[t] = action
            self.features[t] = self.latest_features
            if not self.batched:
                self.log_prob[t], self.value[t], _ = self.score(self.latest_features, action)

            next_obs, reward, terminated, truncated, episodes = self.envs.receive()
            self.running = reward + self.args.gamma * self.running
            self.reward[t] = reward
            self.running_return[t] = self.running
            self.terminated[t] = terminated
            self.truncated[t] = truncated
            self.final_obs[t, truncated] = next_obs[truncated]
            self.running[terminated | truncated] = 0
            for i, episode in episodes.items():
                run.log_episode(step + i + 1, episode)
            step += self.args.num_envs

    def to_device(self, x: Any) -> Tensor:
        return torch.as_tensor(x).to(self.args.device, non_blocking="cuda" in self.args.device)

    @torch.no_grad()  # not around `play`, as an env may call backward()
    def score(self, features: Tensor, action: np.ndarray) -> tuple[Tensor, ...]:
        return self.agent.score(features, self.to_device(action))

    @torch.no_grad()
    def rows(self) -> list[Tensor]:
        """The rollout as Agent.update takes it: six fields of T * N rows."""
        agent = self.agent
        if self.batched:  # SPEED: one big pass, where `play` would make one at each step
            log_probs, values, _ = self.score(merged(self.features), merged(self.action))
            self.log_prob = log_probs.view_as(self.log_prob)
            self.value = values.view_as(self.value)

        cut = self.truncated > 0
        last_obs = np.vstack([self.final_obs[cut], self.envs.obs])
        last_features = agent.features(self.to_device(last_obs))
        last_value = agent.critic(last_features).squeeze(-1).numpy(force=True)
        at_time_limits, latest = np.split(last_value, [-self.args.num_envs])
        value = self.value.numpy(force=True)
        next_value = np.vstack([value[1:], latest])
        next_value[cut] = at_time_limits

        reward = self.reward
        if self.args.norm_reward:
            agent.return_norm.scale(self.running_return.reshape(-1, 1), learn=True)
            reward = (reward / agent.return_norm.std()).clip(-10, 10)
        advantage = gae(self, reward, value, next_value, self.args)
        returns = advantage + value
        fields = [self.obs, self.action, self.log_prob, self.value, advantage, returns]
        return [self.to_device(merged(field)) for field in fields]


def merged(x: Any) -> Any:
    """[T, N, ...] as [T * N, ...]."""
    return x.reshape(-1, *x.shape[2:])


def gae(rollout: Rollout, reward: np.ndarray, value: np.ndarray, next_value: np.ndarray, args: Args) -> np.ndarray:
    """Advantages [T, N]. A time limit ends the trace, but bootstraps."""
    alive = 1 - rollout.terminated
    advantage = reward + args.gamma * alive * next_value - value
    decay = args.gamma * args.gae_lambda * alive * (1 - rollout.truncated)
    for t in reversed(range(len(reward) - 1)):
        advantage[t] += decay[t] * advantage[t + 1]
    return advantage.astype(np.float32)


def learn(update: Callable, data: list[Tensor], index: Tensor, args: Args) -> dict[str, Tensor]:
    """Some epochs of shuffled minibatches. Returns the statistics of the last."""
    advantage, returns = data[-2:]
    clipfracs = []
    for _ in range(args.update_epochs):
        order = torch.randperm(len(returns), device=args.device)
        for minibatch in order.view(args.num_minibatches, -1):
            stats = update(data, index.copy_(minibatch))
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
    with Run() as run:
        envs = open_envs(args, run)
        seed_all(args.seed)  # again, as some envs seed too
        if args.tf32:
            use_tf32(run)
        agent = Agent(args, envs.observation_space, envs.action_space).to(args.device)
        update = speed_up(agent.update, args)
        with explain("The rollout doesn't fit", "Lower --num-steps or --num-envs."):
            rollout = Rollout(args, agent, envs)
        size = args.num_steps * args.num_envs
        data: list[Tensor] = []  # this and `index` are written in place: a CUDA graph reads tensors where they are
        index = torch.empty(size // args.num_minibatches, dtype=torch.long, device=args.device)

        run.start(args, envs, agent=agent)  # under --resume, this restores the agent
        envs.reset(seed=run.seed)
        if args.anneal_lr and 0 < run.step < args.total_timesteps:  # a longer run raises it
            say(f"The learning rate goes from {agent.optimizer.lr:.3g} to {annealed_rate(run.step, args):.3g}.")
        for step in range(run.step, args.total_timesteps, size):
            rollout.play(step, run)
            if data:  # refill the first rollout's tensors
                torch._foreach_copy_(data, rollout.rows())
            else:
                data = rollout.rows()
            if args.anneal_lr:
                agent.optimizer.lr.fill_(annealed_rate(step, args))
            stats = learn(update, data, index, args)
            run.record(step + size, stats | {"charts/learning_rate": agent.optimizer.lr})
    return agent


TOOLS = {  # what check, load and the other tools can't work out
    "algorithm": "ppo_atari",
    "switches": "compile cudagraphs async_envs batched_values channels_last onednn fuse_thin transposed",
    "scratch": "data index rollout.(.*obs|.*features|action|reward|.*ated|running.*|log_prob|value)",
    "action_units": action_units,
    "features": lambda agent, obs: agent.features(obs),
    "return_normalizer": lambda agent: agent.return_norm,
    "sample": lambda agent, obs: agent.greedy(obs, agent.noise(len(obs))),
    "log_prob": lambda agent, obs, action: agent.score(obs, action)[0],
    "value": lambda agent, obs: agent.critic(obs),
}


# -------- That is all of PPO. Below is how it gets fast. --------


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


class Scaled(gym.ActionWrapper):
    """The env gets centre + radius * action, within its Box. `action` may also be a batch."""

    def __init__(self, env: Any, centre: Any, radius: Any) -> None:
        super().__init__(env)
        self.box = env.action_space
        self.centre = centre
        self.radius = radius
        self.action_space = gym.spaces.Box(-1, 1, (self.box.low.size,))

    def action(self, action: np.ndarray) -> np.ndarray:
        box = self.box
        action = self.centre + self.radius * action.reshape(action.shape[:-1] + box.shape)
        if box.dtype.kind != "f":
            action = action.round()
        action = np.minimum(np.maximum(action, box.low), box.high)  # clip() is slower
        return np.asarray(action, box.dtype)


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
    greedy = on_arrays(lambda obs: agent.greedy(agent.features(obs)), args)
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
