"""Ask a script for its env and its policy. docs/editing.md lists the names that this calls, and TOOLS' keys."""

from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np

from ..common import arguments
from ..common.errors import UserError
from .switches import IN_A_GRAPH, MODES

Tensor = Any  # torch's. A timed peer imports this module, and RLtools can't share a process with torch.
_RUN_FLAGS = ("env_id", "seed", "total_timesteps", "baseline", "compile", "cudagraphs", "device", "run_dir")


class Script:
    evaluation_seed = int(np.random.SeedSequence([0]).generate_state(1)[0])  # of the global generators: seed_all(0)
    scalers: tuple[str, ...] = ("from_zero",)  # functions that wrap an env in a TransformAction

    def __init__(self, module: Any, declared: dict[str, Any]) -> None:
        self.module = module
        self.declared = declared
        self.algorithm: str = declared["algorithm"]
        self.switches: list[str] = declared["switches"].split()
        self.batched = "entries" in declared  # whether make_env gives all the envs at once

    def eager_switches(self, device: str) -> list[str]:
        """Those that do something on this device without a graph."""
        idle = {*MODES, *IN_A_GRAPH}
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

    def is_scaling(self, layer: Any) -> bool:
        """Whether this wrapper is the script's own for actions."""
        if type(layer) is getattr(self.module, "Scaled", None):
            return True
        code = getattr(getattr(layer, "func", None), "__code__", None)
        makers = [getattr(self.module, name) for name in self.scalers if hasattr(self.module, name)]
        return code is not None and any(code in maker.__code__.co_consts for maker in makers)

    def is_game_wrapper(self, layer: Any) -> bool:
        """Whether this wrapper is the script's own for Atari games."""
        return type(layer) in (getattr(self.module, "Serve", None), getattr(self.module, "NoOps", None))

    def stateful(self, env: Any) -> list:
        """The layers of an env from `make_env` whose state a run saves, in the run's order."""
        return self.module.stateful(env)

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
