import fnmatch
import os
import signal
import sys
import types
from pathlib import Path

import pytest

os.environ.update(WANDB_MODE="offline", WANDB_ERROR_REPORTING="false", SDL_VIDEODRIVER="dummy", OMP_NUM_THREADS="1")
os.environ["PYTHON"] = sys.executable  # for benchmark.sh
_paths = [*map(str, Path(__file__).parents[:2]), *filter(None, [os.environ.get("PYTHONPATH")])]
os.environ["PYTHONPATH"] = os.pathsep.join(_paths)  # for toy envs in subprocesses

# nohup and a shell's & hand these down as ignored, and the scripts that the tests start would then ignore them too.
signal.signal(signal.SIGHUP, signal.SIG_DFL)
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    yield
    if "WANDB_SERVICE" in os.environ:  # a service that stayed would write the next test's runs from this folder
        sys.modules["wandb"].teardown()


def pytest_addoption(parser):
    parser.addoption("--inductor", action="store_true", help="build kernels in the tests that otherwise only trace")
    parser.addoption("--all", action="store_true", help="also run the slow tests, and every case of the quick ones")


def pytest_collection_modifyitems(config, items):
    def wanted(item):
        quick = item.get_closest_marker("quick")
        if item.get_closest_marker("slow"):
            return False
        return not quick or any(fnmatch.fnmatch(item.callspec.id, pattern) for pattern in quick.args)

    if not config.getoption("--all"):
        config.hook.pytest_deselected(items=[item for item in items if not wanted(item)])
        items[:] = filter(wanted, items)
    items.sort(key=lambda item: item.path.name != "test_docs.py")  # the longest first, so that workers end together


@pytest.fixture
def trace_only(request, monkeypatch):
    """--compile with Dynamo's graphs and guards, but without the 20 seconds that Inductor takes for each."""
    if not request.config.getoption("--inductor"):
        monkeypatch.setattr("torch._inductor.compile", lambda graph, *_: graph)


@pytest.fixture
def stand_ins(monkeypatch):
    """ManiSkill and Isaac Lab, as far as their recipes use them."""
    import batched

    for name, members in batched.simulator_modules().items():
        monkeypatch.setitem(sys.modules, name, types.SimpleNamespace(**members))
