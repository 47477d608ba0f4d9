"""Print the flags for a standard task, as in: python my_ppo.py $(briskrl tuned ppo LunarLander-v3)"""

import dataclasses
import tomllib
from pathlib import Path
from typing import Any

import tyro

from ..common import arguments, loading
from ..common.errors import UserError
from ..runs.interface import describe


@dataclasses.dataclass
class Options:
    algorithm: tyro.conf.Positional[str] = ""  # sac, td3, dqn or ppo, or a script; all of them if empty
    env: tyro.conf.Positional[str] = ""  # a Gymnasium id; without one, the tasks are listed


def table() -> dict[str, dict[str, dict[str, Any]]]:
    """The settings by algorithm, then by env."""
    data = tomllib.loads(Path(__file__).with_suffix(".toml").read_text())
    playground = data.pop("playground")
    found = {algorithm: _by_env(tasks) for algorithm, tasks in data.items()}
    changes = _by_env(playground["changes"])
    for task in playground["tasks"].split():
        found["ppo_vector"][f"briskrl.simulators:playground/{task}"] = playground["all"] | changes.get(task, {})
    return found


def _by_env(tasks: dict[str, dict]) -> dict[str, dict]:
    """A key of the file may name several envs."""
    return {env: values for envs, values in tasks.items() for env in envs.split()}


def tasks(algorithm: str) -> dict[str, dict[str, Any]]:
    if algorithm not in table():
        raise UserError(f"Nothing is tuned for {algorithm}. Choose from {', '.join(table())}.")
    return table()[algorithm]


def settings(algorithm: str, env: str) -> dict[str, Any]:
    known = tasks(algorithm)
    if env not in known:
        raise UserError(f"{algorithm} isn't tuned for {env}. Choose from {', '.join(known)}.")
    return known[env]


def _algorithm(word: str) -> str:
    if word.lower() in table():
        return word.lower()
    return describe(loading.load(word)).algorithm


def main(options: Options) -> None:
    if options.env:
        values = {"env_id": options.env} | settings(_algorithm(options.algorithm), options.env)
        print(*arguments.spelled(values))
        return
    for algorithm in [_algorithm(options.algorithm)] if options.algorithm else table():
        print(f"{algorithm}:", *tasks(algorithm))
