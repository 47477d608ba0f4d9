"""All that the tools know of folders and study files from earlier releases: their names, scripts and weights."""

import ast
import contextlib
import inspect
import json
import re
from collections import defaultdict
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any
from unittest import mock

import gymnasium as gym
import numpy as np

from ..common.arguments import fields
from ..common.errors import UserError
from . import interface

_MARKS = {"lstm_size": "ppo_lstm", "num_steps": "ppo", "start_e": "dqn", "policy_noise": "td3", "q_lr": "sac"}
RETIRED_FLAGS = {"fused_adam", "lean_envs", "keep_heap", "few_guards", "capture_video", "wandb_group", "run_name"}
RETIRED_FLAGS |= {"mode", "env_kwargs_typed", "torch_version", "gymnasium_version", "numpy_version"}

# -------- Names. --------


def env_id(stored: str) -> str:
    return re.sub(r"^((briskrl\.)?bench|tools)\.(envs|simulators):", "briskrl.simulators:", stored)


def script_name(stored: str) -> str:
    return re.sub(r"^(sac|td3|dqn|ppo)_mini(\.py)?$", r"\1_fast", stored)


def flags(config: dict[str, Any]) -> dict[str, Any]:
    """A stored config, with the flags that its release implied, and today's name for its env."""
    implied = {"rescale_actions": False} if "mode" in config else {}  # format 1; a mini has no mode, and rescales
    with contextlib.suppress(KeyError, ValueError, SyntaxError):  # JSON has no tuples
        typed = ast.literal_eval(config["env_kwargs_typed"])
        if json.loads(json.dumps(typed, default=repr)) == config["env_kwargs"]:
            config = config | {"env_kwargs": typed}
    earlier_pixels = "frame_stack" in config and "frame_skip" not in config
    if earlier_pixels and "frameskip" in config.get("env_kwargs", {}):  # which was recorded, and ignored
        config = config | {"env_kwargs": {name: x for name, x in config["env_kwargs"].items() if name != "frameskip"}}
    if earlier_pixels and config.get("async_envs"):  # which recorded the stack, as no single env does
        config = {name: x for name, x in config.items() if name != "observation_space"}
    return implied | config | {"env_id": env_id(config["env_id"])}


def spaces(config: dict[str, Any]) -> dict[str, Any]:
    """Those that today's scripts record alike. The pixel scripts once recorded their stacks of frames."""
    return {name: x for name, x in config.items() if name != "observation_space" or "frame_stack" not in config}


def algorithm(config: dict[str, Any]) -> str:
    """The name of today's script for a run's flags."""
    if not (name := _guess(config)):
        raise UserError("This run's flags are those of none of our scripts. Name its script with --script.")
    return f"{name}_vector" if "tf32" in config and "frame_stack" not in config else name


def _guess(names: Collection[str], explores: bool = False) -> str:
    name = next((name for mark, name in _MARKS.items() if mark in names), "sac" * explores)
    return f"{name}_atari" if "frame_stack" in names else name


# -------- Scripts, through which their own folders open. --------


def describe(module: Any) -> interface.Script:
    """Any script, of today or of an earlier release."""
    declared = getattr(module, "TOOLS", None)
    if isinstance(declared, dict) and "size" not in declared:
        script = interface.describe(module)
        return script if hasattr(module, "stateful") else _OneRunClass(module, declared)
    declared = declared if isinstance(declared, dict) else _declaration(module)
    return {"full": _Full, "vector": _Vector}.get(declared["size"], Earlier)(module, declared)


class _OneRunClass(interface.Script):
    """A script of format 3 from before 0.2."""

    scalers = ("from_zero", "scaled")

    def stateful(self, env: Any) -> list:
        return [env] if hasattr(env, "load_state_dict") else []


def scratch(script: interface.Script) -> str:
    """TOOLS["scratch"], for a script that has none."""
    replay = "rows|host|transitions|frames|size|span|window|last_obs"
    rollout = "data index rollout games seats" * script.algorithm.startswith(("ppo", "pqn"))
    return script.declared.get("scratch", f"stats replay.({replay}) {rollout}")


def broken_graph(said: str) -> str:
    """Where a script without `give_up_the_graph` has said that its update can't be one graph, the line and the mend."""
    return "".join(re.findall(r"(?:needs one graph, and|half the speed:|Going on uncompiled:) (.*)", said)[:1])


class Earlier(_OneRunClass):
    """A script of the size that was called mini. The other sizes override what they do otherwise."""

    evaluation_seed = 0

    def make_env(self, args: Any) -> Any:
        env = getattr(self.module, "_training_env", self.module.make_env)(args)
        layer = env
        while isinstance(layer.env, gym.Wrapper) and not isinstance(layer.env, gym.wrappers.OrderEnforcing):
            layer = layer.env
        if "RecordEpisodeStatistics" not in str(env):  # under any wrapper that changes the rewards
            layer.env = gym.wrappers.RecordEpisodeStatistics(layer.env, stats_key="own")
        return env

    def is_adapter(self, layer: Any) -> bool:
        return type(layer).__name__ in ("Adapter", "_Adapter")

    def is_game_wrapper(self, layer: Any) -> bool:
        return "atari" in self.algorithm

    def is_scaling(self, layer: Any) -> bool:
        """They were written inside make_env."""
        return type(layer) in (gym.wrappers.TransformAction, gym.wrappers.ClipAction, gym.wrappers.RescaleAction)

    def spaces(self, env: Any) -> dict[str, str]:
        return env.metadata.get("spaces", {})


class _Vector(Earlier):
    def __init__(self, module: Any, declared: dict[str, Any]) -> None:
        super().__init__(module, declared | {"entries": self._entries})

    def _entries(self, args: Any, space: gym.spaces.Dict) -> tuple[list[str], list[str]]:
        critic = [key for key in space.spaces if self.ask("privileged", key)]
        return [key for key in space.spaces if key not in critic], critic

    def make_env(self, args: Any) -> Any:
        return self.module.make_env(args)

    def spaces(self, env: Any) -> dict[str, str]:
        return super().spaces(env.env)


class _Full(Earlier):
    def read(self, path: Path) -> dict[str, Any]:
        return self.module.read_checkpoint(path.parent)

    def act(self, agent: Any, obs: Any, state: list, sample: bool) -> Any:
        """Greedily, it is the policy of the script's own evaluation."""
        import torch

        if sample:
            return super().act(agent, obs, state, sample)
        greedy = self.declared.get("greedy_on", type(agent).greedy)(agent, state) if state else agent.greedy()
        return torch.as_tensor(greedy(obs.cpu().numpy()))


def _declaration(module: Any) -> dict[str, Any]:
    """The TOOLS that a script from before they had any would have."""
    names = fields(module)
    full = hasattr(module, "Run")
    algorithm = _guess(names, hasattr(module.Agent, "explore"))
    tools: dict[str, Any] = {
        "algorithm": algorithm,
        "size": "full" if full else "mini",
        "switches": " ".join(names[names.index("baseline") + 1 : names.index("device")]),
        "action_units": lambda args, box: _units(module, args),
        "normalizer": lambda agent: getattr(agent, "obs_norm", None),
        "return_normalizer": lambda agent: getattr(agent, "return_norm", None),
    }
    if algorithm == "ppo_lstm":
        tools["state"] = lambda args: {"h": args.lstm_size, "c": args.lstm_size}
        tools["remember"] = lambda agent, *inputs: agent.memory.step(*inputs)
        tools["greedy"] = lambda agent, h: agent.actor(h).mode()
        tools["greedy_on"] = lambda agent, state: _greedy_on(module, agent, state)
    elif full:
        tools["greedy"] = lambda agent, obs: _greedy_in_torch(module, agent, obs)

    if algorithm.startswith("dqn"):
        return tools | {"epsilon": lambda args: args.end_e, "q_values": lambda agent, obs: agent.q(obs)}
    if not algorithm:
        return tools
    if algorithm in ("sac", "td3"):
        tools["sample"] = lambda agent, obs: agent.explore(obs)
        return tools | {"q_values": lambda agent, obs, action: agent.critics(obs, action)}
    tools["value"] = lambda agent, x: agent(x)[1] if hasattr(agent, "trunk") else agent.critic(x)
    if full:
        tools["sample"] = _sample
        return tools | {"log_prob": lambda agent, x, action: _distribution(agent, x).log_prob(action)}
    tools["sample"] = lambda agent, obs: agent.greedy(obs, agent.noise(len(obs)))
    return tools | {"log_prob": lambda agent, obs, action: agent.score(obs, action)[0]}


def _units(module: Any, args: Any) -> tuple[Any, Any]:
    """From the wrapper that scales the actions: a mini's function, or a full script's Adapter."""
    with module.make_env(args) as env:
        while isinstance(env, gym.Wrapper):
            function = getattr(env, "func", None)
            names = inspect.getclosurevars(function).nonlocals if inspect.isfunction(function) else vars(env)
            if "radius" in names:
                return names.get("centre", 0), names["radius"]
            env = env.env
    return 0, 1


def _greedy_in_torch(module: Any, agent: Any, obs: Any) -> Any:
    """A full script's greedy(), without its NumPy parts."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.object(module, "on_host", lambda fn, device: fn))
        if hasattr(agent, "obs_norm"):
            stack.enter_context(mock.patch.object(agent.obs_norm, "on", False))
        return agent.greedy()(obs)


def _greedy_on(module: Any, agent: Any, state: list) -> Callable:
    """An LSTM's greedy(), on this state in place of its own."""
    with mock.patch.object(module, "on_host", wraps=module.on_host) as on_host:
        greedy = agent.greedy()
    step, _ = on_host.call_args.args
    (own,) = [x for x in inspect.getclosurevars(step).nonlocals.values() if isinstance(x, list)]

    def act(obs: Any) -> Any:
        own[:] = state
        action = greedy(obs)
        state[:] = own
        return action

    return act


def _distribution(agent: Any, x: Any) -> Any:
    return agent(x)[0] if hasattr(agent, "trunk") else agent.actor(x)


def _sample(agent: Any, x: Any) -> Any:
    noise = agent.actor.noise(1, len(x), agent.args.device)[0]
    out = agent.actor(x).sample(noise) if hasattr(agent, "memory") else agent.explore(x, noise)
    return out[0] if isinstance(out, tuple) else out


# -------- Weights, for today's scripts. --------


def weights(old: dict[str, Any], agent: Any) -> dict[str, Any]:
    """An earlier Agent's state_dict, under the names and in the order of today's."""
    import torch

    if getattr(agent, "log_std", None) is not None and not any("log_std" in name for name in old):
        raise UserError("Only its own script opens a run with --state-dependent-std. Put that in the folder.")
    names = {_bare(name): name for name in agent.state_dict()}
    state = {names.get(_bare(name), name): x for name, x in _unstacked(old).items() if not name.endswith("optimizer.t")}
    if hasattr(agent, "log_std"):  # PPO's one optimizer sees it first now
        sizes = {name: p.numel() for name, p in agent.named_parameters()}
        order = [name for name in state if name in sizes]
        for moment in ("optimizer.m", "optimizer.v"):
            if len(state[moment]) == sum(sizes.values()):
                pieces = dict(zip(order, state[moment].split([sizes[name] for name in order])))
                state[moment] = torch.cat([pieces[name] for name in sizes])
    return {name: x for name, x in agent.state_dict().items() if name.startswith("obs_norm.")} | state


def _bare(name: str) -> str:
    """Without the levels of nesting in which the scripts have differed."""
    name = re.sub(r"\.net\b|actor\.(?=log_std)", "", name)
    return re.sub(r"^(actor|critic)\.0\.", r"\1.", name)


def _unstacked(old: dict[str, Any]) -> dict[str, Any]:
    """Format 1 stacks the two critics' tensors, and has a pair of Adam moments for each tensor."""
    import torch

    state: dict = {}
    moments = defaultdict(list)
    for name, x in old.items():
        if match := re.fullmatch(r"(.*optimizer\.[mv])\d+", name):
            moments[match[1]].append(x.reshape(2 if name.startswith("critic_optimizer.") else 1, -1))
        elif "critics.net.net." in name:
            state |= {name.replace("critics.net.", f"critics.{i}."): part for i, part in enumerate(x)}
        else:
            state[name] = x
    return state | {name: torch.cat(parts, dim=1).flatten() for name, parts in moments.items()}


def as_today(run: Any, path: Path) -> dict[str, Any]:
    """All of one of a run's files, as today's script would have saved it. `run` is that file, open in that script."""
    old = run.script.read(path)
    if "run" in old:
        return old
    args = run.args
    state = run.as_saved().state | {"global_step": run.step}
    if "replay" in old:
        state["replay"] = _frame_replay(run, old["replay"]) if "frames" in old["replay"] else old["replay"]
    kept = {}
    if hasattr(args, "exploration_fraction"):
        kept["progress"] = min((run.step - 1) / max(args.exploration_fraction * args.total_timesteps, 1), 1)
    log = path.parent / "metrics.jsonl"
    lines = log.read_bytes().splitlines(keepends=True) if log.exists() else []
    logged = sum(len(line) for line in lines if line.endswith(b"}\n") and json.loads(line)["global_step"] <= run.step)
    return state | {"run": (old.get("updates", 0), kept, old.get("wall_time", 0), logged)}


def _frame_replay(run: Any, old: dict[str, Any]) -> dict[str, Any]:
    """Rows were K + 1 frames' slots, the action, the reward and the end, for each env by turns."""
    frames = old["frames"].numpy()
    rows = old["rows"].numpy()
    num_envs = run.saved.config["num_envs"]
    channels, *size = frames.shape[1:]
    replay = run.module.Replay(run.args, (run.args.frame_stack * channels, *size))
    for first in range(old["count"] - len(old["needs"]) * num_envs, old["count"], num_envs):
        step = rows[np.arange(first, first + num_envs) % len(rows)]  # a row for each env
        stacks = frames[step[:, :-3].astype(int) % len(frames)].reshape(num_envs, -1, *size)
        action, reward, terminated = step[:, -3:].T
        replay.add(stacks[:, :-channels], action, reward, stacks[:, channels:], terminated)
    return replay.state_dict()
