"""Install the oldest libraries that pyproject.toml allows, and the newest; train and check every script on each.

Each venv holds torch's default build, of several GB. They are kept in --out, for the next time.
"""

import dataclasses
import json
import re
import shlex
import subprocess
import sys
import tempfile
import tomllib
import venv
from pathlib import Path
from typing import Literal

from briskrl.common import arguments, loading, records, tables
from briskrl.common.errors import UserError
from briskrl.runs.interface import describe

Age = Literal["oldest", "newest"]


@dataclasses.dataclass
class Options:
    ages: tuple[Age, ...] = ("oldest", "newest")
    scripts: tuple[str, ...] = ()  # names or paths; all of ours if empty
    out: Path = Path("results/versions")


def requirements(age: Age) -> list[str]:
    project = tomllib.loads((loading.HOME / "pyproject.toml").read_text())["project"]
    declared = project["dependencies"] + project["optional-dependencies"]["atari"]
    return [line.replace(">=", "==") for line in declared] if age == "oldest" else declared


def _install(folder: Path, age: Age) -> Path:
    """The venv's Python."""
    venv.create(folder, with_pip=True)
    python = folder / "bin" / "python"
    print(f"Installing {shlex.join(requirements(age))}", flush=True)
    # uv follows none of pip's settings, so no constraint there hides a release.
    install: list = ["-m", "uv", "pip", "install", "--upgrade", "--python", python, *requirements(age)]
    if error := _run(python, "-m", "pip", "install", "uv") or _run(python, *install):
        raise UserError(f"Installing failed: {error}")
    return python


def held_back(python: Path) -> str:
    """A note, unless this venv's torch is the newest that is released for any Python."""
    command: list = [python, "-m", "pip", "index", "versions", "--ignore-requires-python", "torch"]
    listing = subprocess.run(command, capture_output=True, text=True).stdout
    found = dict(re.findall(r"(INSTALLED|LATEST): +([\d.]+)", listing))
    if len(found) < 2:
        return "The index can't say which torch is the newest."
    if found["INSTALLED"] != found["LATEST"]:
        return "torch {LATEST} is out, but this Python, platform or uv's settings hold it at {INSTALLED}.".format(
            **found
        )
    return ""


def _run(*command: str | Path) -> str:
    """The last line of its errors, if it failed."""
    result = subprocess.run(command, cwd=loading.HOME, capture_output=True, text=True)
    lines = result.stderr.strip().splitlines() or [f"exit code {result.returncode}"]
    return lines[-1] if result.returncode else ""


def _small_flags(script: str) -> list[str]:
    module = loading.load(script)
    flags = ["--hidden-sizes=16", *arguments.flags_for(module, batch_size=8, lstm_size=8, seq_len=2, start_e=0.3)]
    if "atari" in describe(module).algorithm:
        flags += ["--env-id=briskrl.simulators:Catch-v0", *arguments.flags_for(module, num_envs=2)]
    if describe(module).batched:
        flags += ["--num-envs=4"]
    return flags + arguments.flags_for(module, num_steps=16, buffer_size=1000, eval_episodes=1)


def trial(python: Path, script: str) -> tables.Row:
    """`check` in both graph modes, then a compiled run from the script's own command line."""
    flags = _small_flags(script)
    short = arguments.flags_for(loading.load(script), total_timesteps=200, learning_starts=100)
    with tempfile.TemporaryDirectory() as folder:
        report = Path(folder, "check.json")
        check = [
            "-m",
            "briskrl",
            "check",
            script,
            "--modes",
            "compile",
            "cudagraphs",
            "--updates=16",
            f"--out={report}",
        ]
        checked = _run(python, *check, "--", *flags)
        if not checked:  # "right, but in 3 graphs" passes `check`, and not this
            checked = "; ".join({row["result"] for row in json.loads(report.read_text())["rows"]})
        trained = _run(python, loading.find(script), "--compile", *flags, *short, f"--run-dir={folder}/run")
    return {"script": Path(script).stem, "check": checked, "train": trained or "ok"}


def _versions(python: Path) -> str:
    listing = subprocess.run([python, "-m", "pip", "freeze"], capture_output=True, text=True, check=True).stdout
    names = ("torch==", "gymnasium==", "numpy==", "tyro==")
    return " ".join(line for line in listing.splitlines() if line.startswith(names))


def main(options: Options) -> None:
    paths = [loading.find(name) for name in options.scripts] or sorted(loading.ALGOS.glob("[a-z]*.py"))
    rows = []
    notes = []
    for age in options.ages:
        python = _install(options.out.resolve() / age, age)
        libraries = _versions(python)
        if age == "newest" and (note := held_back(python)):
            notes.append(note)
        for path in paths:
            rows.append({"libraries": libraries} | trial(python, str(path)))
            print(*rows[-1].values(), flush=True)
    print(tables.table(rows), *notes, sep="\n")
    records.write_json(options.out / "versions.json", "cpu", rows=rows, notes=notes)
    if any(row["check"] != "ok" or row["train"] != "ok" for row in rows):
        sys.exit("Some scripts failed.")
