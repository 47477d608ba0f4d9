"""A saved run's agent and flags, for use in Python."""

import warnings
from pathlib import Path
from typing import Any

from . import playing
from .policy import Policy


class SavedRun:
    """A run's `agent` and `args`, and the env that the agent acts in."""

    def __init__(self, folder: str | Path, device: str = "cpu", script: str | None = None) -> None:
        self.policy = Policy(folder, device=device, script=script)
        self.module = self.policy.run.module
        self.args = self.policy.run.args
        self.step = self.policy.run.step

    @property
    def agent(self) -> Any:
        return self.policy.layers.run.agent

    def make_env(self, **kwargs: Any) -> Any:
        return self.policy.make_agent_env(**kwargs).env

    def evaluate(self, episodes: int, video: Path | None = None) -> list[float]:
        """Each episode's return, on the seeds of the run's own evaluation."""
        max_steps = getattr(self.args, "eval_max_steps", 10_000)
        played = list(playing.episodes(self.policy, episodes, max_steps, video))
        if cut := sum(episode.cut for episode in played):
            warnings.warn(f"{cut} episodes were cut off at {max_steps:,} steps.", stacklevel=2)
        return [episode.total for episode in played]
