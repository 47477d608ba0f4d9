"""Hooks in a loaded script, which hold from then on."""

import traceback
from collections.abc import Callable
from typing import Any

from ..runs.interface import Script


def _after(owner: Any, name: str, then: Callable[..., Any]) -> None:
    original = getattr(owner, name)
    setattr(owner, name, lambda *inputs, **kwargs: then(original(*inputs, **kwargs), *inputs))


def actions(script: Script, watch: Callable[[Any, int], Any]) -> None:
    """The envs get watch(action, number of envs) in place of each action."""
    module = script.module

    def watched_send(send: Callable) -> Callable:
        def call(envs: Any, action: Any) -> None:
            action[:] = watch(action, len(action))  # in place, so that this is what gets stored
            send(envs, action)

        return call

    def make_env(args: Any, *more: Any, make: Callable = module.make_env) -> Any:
        env = make(args, *more)
        step = env.step
        env.step = lambda action: step(watch(action, args.num_envs if script.batched else 1))
        return env

    if hasattr(module, "InThreads"):
        for kind in (module.InTurn, module.InThreads):
            kind.send = watched_send(kind.send)
    else:
        module.make_env = make_env


def updates(script: Script, before: Callable[[Any], None], after: Callable[[Any, tuple], None]) -> None:
    """`before` gets the agent before each update, and `after` gets it and the update's inputs."""
    agents: list = []  # an edit may build more, to copy fresh weights from
    _after(script.module.Agent, "__init__", lambda _, agent, *__: agents.append(agent))

    def watched(fast: Callable, fn: Any, *_: Any) -> Callable:
        def update(*inputs: Any) -> Any:
            agent = getattr(fn, "__self__", None) or agents[0]
            before(agent)
            out = fast(*inputs)
            after(agent, inputs)
            return out

        return update if "update" in getattr(fn, "__name__", "") else fast

    _after(script.module, "speed_up", watched)


def steps(script: Script, watch: Callable[[Any, dict[str, Any], bool], None]) -> None:
    """watch(run, the variables of `train`, whether one step is left), once the run starts and after each step."""
    seen = []
    train = script.module.train.__code__

    def call(_: None, run: Any, *__: Any) -> None:
        frame = next(frame for frame, _ in traceback.walk_stack(None) if frame.f_code is train)
        seen.append(run.step)
        watch(run, frame.f_locals, 2 * run.step - seen[-2:][0] >= run.args.total_timesteps)

    _after(script.module.Run, "start", call)
    _after(script.module.Run, "record", call)


def broken_graphs(script: Script, watch: Callable[[str], None]) -> None:
    """`watch` gets the line and the mend, where a function can't be one graph."""
    give_up: Any = getattr(script.module, "give_up_the_graph", None)

    def watched(why: str, args: Any) -> None:
        watch(why)
        give_up(why, args)

    if give_up:
        script.module.give_up_the_graph = watched


def change_graphs(script: Script, change: Callable[[Any], Any]) -> None:
    """A CUDA graph records change(fn)."""
    if hasattr(script.module, "CudaGraph"):
        _after(script.module.CudaGraph, "__init__", lambda _, graph, fn, *__: setattr(graph, "fn", change(fn)))


def change_stored_actions(script: Script, change: Callable[[Any], Any]) -> None:
    """A replay of one env stores change(action)."""
    if hasattr(script.module, "Replay") and not script.batched:
        add = script.module.Replay.add
        script.module.Replay.add = lambda replay, obs, action, *rest: add(replay, obs, change(action), *rest)
