"""The tools behind the `briskrl` command. A checkout imports them as `bench`, and an install as `briskrl.bench`."""

import importlib.abc
import importlib.util
import sys
from typing import Any

FOLDERS = dict.fromkeys(("check", "standin", "gpu", "versions"), "verify")
FOLDERS |= dict.fromkeys(("sweep", "slurm", "report", "tuned"), "study")
FOLDERS |= dict.fromkeys(("ablate", "peers", "solve", "micro", "start", "race", "clock"), "speed")


class _ShortNames(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """Makes `bench.check` another name for `bench.verify.check`, and so on."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        package, _, short = name.rpartition(".")
        return importlib.util.spec_from_loader(name, self) if package == __name__ and short in FOLDERS else None

    def exec_module(self, module: Any) -> None:
        short = module.__name__.rpartition(".")[2]
        sys.modules[module.__name__] = importlib.import_module(f".{FOLDERS[short]}.{short}", __name__)


sys.meta_path.append(_ShortNames())
