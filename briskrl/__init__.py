"""BriskRL's scripts, each of which stands alone, and `load` for the policies that they train."""

from pathlib import Path
from typing import Any

_PACKAGE = Path(__file__).resolve().parent
HOME = _PACKAGE if (_PACKAGE / "algos").is_dir() else _PACKAGE.parent  # of algos/ and recipes/: a wheel, or a checkout
__path__.append(str(HOME / "algos"))  # for briskrl.sac_fast and the other scripts


def load(folder: str | Path, *, sample: bool = False, epsilon: float = 0.0, device: str = "cpu", **more: Any) -> Any:
    """The policy of a run. This runs the folder's script.py, so load only folders that you trust.

    `policy(obs)` takes the env's raw observation, or a batch, and gives an action for `env.step`. It is greedy unless
    `sample` or `epsilon` is given. `step=` picks a snapshot by its step, or "best". `script=` names a script to use
    in place of the folder's.
    """
    from .policy.policy import Policy

    return Policy(folder, sample=sample, epsilon=epsilon, device=device, **more)


def __getattr__(name: str) -> Any:
    """SavedRun, which imports torch only when it is asked for."""
    if name != "SavedRun":
        raise AttributeError(name)
    from .policy.saved_run import SavedRun

    return SavedRun
