"""All that the tools know of a script's insides. docs/editing.md lists the names that they call, and TOOLS' keys."""

import re
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np

from ..common import arguments
from ..common.errors import UserError

Tensor = Any  # torch's. A timed peer imports this module, and RLtools can't share a process with torch.
_RUN_FLAGS = ("env_id", "seed", "total_timesteps", "baseline", "compile", "cudagraphs", "device", "run_dir")
MODES = ("baseline", "compile", "cudagraphs", "compile_env")
LESSER_SWITCHES = ["lerp", "batched_values", "channels_last", "onednn", "numpy_policy"]
LESSER_SWITCHES += ["fuse_thin", "transposed", "quick_tanh"]
# What `train` holds that a resume makes anew, or of which it saves only the part in use.
_NOT_STATE = "args run stats env envs games seats rollout data index training"
_NOT_STATE += " replay.rows replay.host replay.transitions replay.frames replay.size replay.span replay.window"
NOT_STATE = f"{_NOT_STATE} replay.last_obs".split()
_NEED_A_GRAPH = ("compile", "cudagraphs", "fuse_thin", "transposed", "quick_tanh", "compile_env")


class Script:
    evaluation_seed = int(np.random.SeedSequence([0]).generate_state(1)[0])  # of the global generators: seed_all(0)

    def __init__(self, module: Any, declared: dict[str, Any]) -> None:
        self.module = module
        self.declared = declared
        self.algorithm: str = declared["algorithm"]
        self.switches: list[str] = declared["switches"].split()
        self.batched = "entries" in declared  # whether make_env gives all the envs at once

    def eager_switches(self, device: str) -> list[str]:
        """Those that do something on this device without a graph."""
        idle = {*_NEED_A_GRAPH}
        if "onednn" in self.switches and not self.module.Args(device=device, hidden_sizes=(256,)).onednn:
            idle.add("onednn")
        return [name for name in self.switches if name not in idle]

    def ask(self, key: str, *inputs: Any) -> Any:
        """Call what TOOLS has under this key."""
        where = f'TOOLS["{key}"] in {self.module.__file__}'
        if key not in self.declared:
            raise UserError(f"This needs {where}. Declare it, as docs/editing.md says.")
        try:
            return self.declared[key](*inputs)
        except (AttributeError, NameError) as error:
            raise UserError(f"{where} is out of date ({error}). Make it follow your edit.") from error

    def make_env(self, args: Any) -> Any:
        """The env as the agent sees it."""
        env = self.module.make_env(args)
        return self.module.Envs(env, args) if self.batched else self.module.Episodes(env)

    def is_adapter(self, layer: Any) -> bool:
        """Whether this wrapper is the script's own, which keeps no state that acting needs."""
        return isinstance(layer, self.module.Episodes)

    def spaces(self, env: Any) -> dict[str, str]:
        """The env's own, as a run records them."""
        return env.spaces

    def watch_actions(self, watch: Callable[[Any, int], Any]) -> None:
        """From now on, the envs get watch(action, number of envs) in place of each action."""
        make = self.module.make_env

        def make_env(args: Any, *more: Any) -> Any:
            env = make(args, *more)
            step = env.step
            env.step = lambda action: step(watch(action, args.num_envs if self.batched else 1))
            return env

        self.module.make_env = make_env

    def watch_updates(self, before: Callable[[Any], None], after: Callable[[Any], None]) -> None:
        """From now on, these get the agent around each update."""
        agents: list = []  # an edit may build more, to copy fresh weights from
        _after(self.module.Agent, "__init__", lambda _, agent, *__: agents.append(agent))

        def watched(fast: Callable, fn: Any, *_: Any) -> Callable:
            def update(*inputs: Any) -> Any:
                agent = getattr(fn, "__self__", None) or agents[0]
                before(agent)
                out = fast(*inputs)
                after(agent)
                return out

            return update if "update" in getattr(fn, "__name__", "") else fast

        _after(self.module, "speed_up", watched)

    def watch_run(self, watch: Callable[[Any, dict[str, Any], bool], None]) -> None:
        """watch(run, the variables of `train`, whether one step is left), once the run starts and after each step."""
        steps = []

        def call(_: None, run: Any, *__: Any) -> None:
            frames = (frame for frame, _ in traceback.walk_stack(None) if frame.f_code.co_name == "train")
            steps.append(run.step)
            watch(run, next(frames).f_locals, 2 * run.step - steps[-2:][0] >= run.args.total_timesteps)

        _after(self.module.Run, "start", call)
        _after(self.module.Run, "record", call)

    def change_graphs(self, change: Callable[[Any], Any]) -> None:
        """From now on, a CUDA graph records change(fn)."""
        if hasattr(self.module, "CudaGraph"):
            _after(self.module.CudaGraph, "__init__", lambda _, graph, fn, *__: setattr(graph, "fn", change(fn)))

    def change_stored_actions(self, change: Callable[[Any], Any]) -> None:
        """From now on, a replay of one env stores change(action)."""
        if hasattr(self.module, "Replay") and not self.batched:
            add = self.module.Replay.add
            self.module.Replay.add = lambda replay, obs, action, *rest: add(replay, obs, change(action), *rest)

    def is_scaling(self, layer: Any) -> bool:
        """Whether this wrapper is the script's own for actions."""
        return getattr(getattr(layer, "func", None), "__qualname__", "").startswith(("scaled.", "from_zero."))

    def read(self, path: Path) -> dict[str, Any]:
        """The state in one of a run's files."""
        import torch

        return torch.load(path, "cpu", weights_only=True, mmap=True)

    def action_units(self, args: Any, box: gym.spaces.Box) -> tuple[Any, Any]:
        """The env is given centre + radius * action. Unless declared, [-1, 1] spans the bounds."""
        if "action_units" in self.declared:
            return self.ask("action_units", args, box)
        low, high = np.array([box.low, box.high], float)
        return (high + low) / 2, (high - low) / 2

    def normalizer(self, agent: Any, key: str = "normalizer") -> Any:
        """None unless it has one, and that is on."""
        norm = self.ask(key, agent) if key in self.declared else None
        return norm if norm and norm.on else None

    def normalized(self, agent: Any, obs: Tensor) -> Tensor:
        norm = self.normalizer(agent)
        if not norm:
            return obs
        return norm(obs) if callable(norm) else obs.new_tensor(norm.scale(obs.cpu().numpy()))

    def state_sizes(self, args: Any) -> dict[str, int]:
        """The name and width of each tensor that the policy remembers."""
        return self.ask("state", args) if "state" in self.declared else {}

    def remember(self, agent: Any, obs: Tensor, state: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
        """What the heads take for this normalised observation, and the new state."""
        if "features" in self.declared:
            obs = self.ask("features", agent, obs)
        if not state:
            return obs, state
        state = list(self.ask("remember", agent, obs, *state))
        return state[0], state

    def head(self, agent: Any, x: Tensor, sample: bool = False) -> Tensor:
        """The actions for what `remember` gave."""
        if sample or "greedy" in self.declared:
            return self.ask("sample" if sample else "greedy", agent, x)
        if not hasattr(agent, "greedy"):
            raise UserError(f'{self.module.__file__} has no Agent.greedy. Declare TOOLS["greedy"].')
        return agent.greedy(x)

    def act(self, agent: Any, obs: Tensor, state: list[Tensor], sample: bool) -> Tensor:
        """Actions [N, ...] for observations [N, ...] of make_env's. `state` moves on, in place."""
        x, state[:] = self.remember(agent, self.normalized(agent, obs), state)
        return self.head(agent, x, sample)


def _after(owner: Any, name: str, then: Callable[..., Any]) -> None:
    original = getattr(owner, name)
    setattr(owner, name, lambda *inputs, **kwargs: then(original(*inputs, **kwargs), *inputs))


def adam_squares(module: Any) -> tuple[list[Tensor], Tensor] | None:
    """If it is one of the scripts' optimizers, its parameters and their mean squared gradient, as one vector."""
    return (module.params, module.v) if hasattr(module, "params") and hasattr(module, "v") else None


def algorithm_length(source: list[str]) -> int:
    """The number of lines above the speed machinery."""
    return next((i for i, line in enumerate(source) if line.startswith("# -------- That is all of")), len(source))


def broken_graph(said: str) -> str:
    """Where a script has said that its update can't be one graph, the line and the mend."""
    return "".join(re.findall(r"(?:needs one graph, and|half the speed:|Going on uncompiled:) (.*)", said)[:1])


def describe(module: Any) -> Script:
    fields = arguments.fields(module)
    if missing := [name for name in _RUN_FLAGS if name not in fields]:
        raise UserError(f"The tools set {missing[0]}, which {module.__file__} lacks. Keep that name in Args.")
    declared = getattr(module, "TOOLS", {})
    if not declared.keys() >= {"algorithm", "switches"} or "size" in declared:
        mend = "If it is a copy from an earlier release, move your edit to one of today's scripts."
        raise UserError(f'{module.__file__} needs a TOOLS with "algorithm" and "switches", and no "size". {mend}')
    script = Script(module, declared)
    if lost := [name for name in script.switches if name not in fields]:
        raise UserError(f'TOOLS["switches"] in {module.__file__} names {lost[0]}, which Args lacks. Update it.')
    return script
