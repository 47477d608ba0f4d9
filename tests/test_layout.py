"""Imports point one way."""

import ast
import graphlib
import importlib.util

from briskrl.common.loading import HOME as ROOT

BELOW = {  # each folder of the package, and the others that it imports
    "common": set(),
    "simulators": set(),
    "runs": {"common"},
    "check": {"common", "runs"},
    "policy": {"common", "runs"},
    "study": {"common", "runs", "policy"},
    "command": {"common"},
}


def imports(path):
    package = ".".join(path.relative_to(ROOT).parent.parts)
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom):
            base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{base}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)


def test_each_folder_imports_just_those_below_it():
    for folder, below in BELOW.items():
        names = [name.split(".") for path in (ROOT / "briskrl" / folder).glob("*.py") for name in imports(path)]
        assert {name[1] for name in names if name[0] == "briskrl"} - {folder, "HOME"} == below, folder
        assert not {name[0] for name in names} & {"bench", "algos"}, folder


def test_no_modules_import_each_other():
    paths = [*ROOT.glob("briskrl/*/*.py"), *ROOT.glob("bench/*.py")]
    found = {".".join(path.relative_to(ROOT).with_suffix("").parts): [*imports(path)] for path in paths}
    graph = {key: {*names, *[name.rpartition(".")[0] for name in names]} for key, names in found.items()}
    order = list(graphlib.TopologicalSorter(graph).static_order())
    assert order.index("briskrl.common.loading") < order.index("briskrl.check.check")
