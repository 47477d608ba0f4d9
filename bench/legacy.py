"""Guesses for the scripts and runs of releases whose scripts had no TOOLS. Nothing else in bench/ guesses."""

import contextlib
import inspect
from collections.abc import Callable
from typing import Any
from unittest import mock

import gymnasium as gym

from .arguments import fields

FORMAT_1_FLAGS = {"rescale_actions": False}  # what a run that doesn't record them did
_MARKS = {"lstm_size": "ppo_lstm", "num_steps": "ppo", "start_e": "dqn", "policy_noise": "td3"}


def declaration(module: Any) -> dict[str, Any]:
    """The TOOLS that this script would have."""
    names = fields(module)
    full = hasattr(module, "Run")
    algorithm = _algorithm(module, names)
    tools: dict[str, Any] = {
        "algorithm": f"{algorithm}_atari" if "frame_stack" in names else algorithm,
        "size": "full" if full else "mini",
        "switches": " ".join(names[names.index("baseline") + 1 : names.index("device")]),
        "idle": ["fused_adam"] if hasattr(module, "Optimizer") else [],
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

    if algorithm == "dqn":
        return tools | {"epsilon": lambda args: args.end_e, "q_values": lambda agent, obs: agent.q(obs)}
    if algorithm == "unknown":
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


def _algorithm(module: Any, names: list[str]) -> str:
    """By its flags, or else by what its Agent can do."""
    for mark, algorithm in _MARKS.items():
        if mark in names:
            return algorithm
    if hasattr(getattr(module, "Agent", None), "explore") or "q_lr" in names:
        return "sac"
    return "unknown"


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


def batches_critics_by_default(config: dict[str, Any]) -> bool:
    """On a CPU too, as the minis that had no --save-every did."""
    return "save_every" not in config
