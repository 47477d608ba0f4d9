"""Evaluate or film a saved run, with the flags and the copy of the script that its folder holds."""

import dataclasses
from pathlib import Path
from typing import Any

import numpy as np
import tyro

from bench import scripts


@dataclasses.dataclass
class Options:
    run: tyro.conf.Positional[Path]  # a run folder; its script.py is executed, so trust it as you would any code
    episodes: int | None = None  # the run's --eval-episodes by default
    video: Path | None = None  # a folder for a film of the first episode
    script: str | None = None  # use this script instead of the folder's copy
    device: str = "cpu"


class SavedRun:
    """`agent.greedy()` gives the policy for one episode, and `make_env()` an env that it can act in."""

    def __init__(self, folder: str | Path, device: str = "cpu", script: str | None = None) -> None:
        folder = Path(folder)
        if not (folder / "checkpoint.pt").exists():
            raise scripts.UserError(f"{folder} has no checkpoint.pt. Give the folder of a run that has saved.")
        self.module = module = scripts.load(script or folder / "script.py")
        config, state = module.read_config(folder), module.read_checkpoint(folder)
        kept = {*module.Args.__dataclass_fields__} - {*scripts.switches(module), "device", "resume"}
        self.args = module.Args(**{name: value for name, value in config.items() if name in kept}, device=device)
        module.prepare_machine(self.args)
        with self.make_env() as env:
            self.agent = module.Agent(self.args, env.observation_space, env.action_space).to(device).eval()
        self.agent.load_state_dict(state["agent"])
        for name in state.keys() & vars(self.agent).keys():  # the normalisers
            getattr(self.agent, name).load_state_dict(state[name])
        self.step = state["global_step"]

    def make_env(self, **kwargs: Any) -> Any:
        return self.module.make_env(self.args, **kwargs)

    def evaluate(self, episodes: int, video: Path | None = None) -> list[float]:
        returns = self.module.evaluate(self.agent, dataclasses.replace(self.args, eval_episodes=episodes), video)
        self.agent.eval()
        return returns


def main(options: Options) -> None:
    run = SavedRun(options.run, options.device, options.script)
    with run.module.explain("Can't evaluate", "Filming needs pip install moviepy pygame-ce."):
        returns = run.evaluate(options.episodes or run.args.eval_episodes or 20, options.video)
    print(f"step {run.step}: greedy return {np.mean(returns):.1f} +/- {np.std(returns):.1f}, {len(returns)} episodes")
