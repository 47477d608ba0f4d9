"""Time contestants in fresh processes that take turns on the same cores, so that all see the same machine noise."""

import contextlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from typing import Any

from briskrl.common import arguments, loading
from briskrl.common.errors import UserError
from briskrl.common.tables import Row


class Contestant:
    """Starts clock.py and waits until it trains steadily. `cache` is the folder where compiling keeps its work."""

    def __init__(self, job: Row, cores: int = 1, cache: str | None = None, wait: bool = True) -> None:
        env = environment(cores, cache)
        read, write = os.pipe()
        self.answers, self.log = open(read), tempfile.TemporaryFile("w+")  # noqa: SIM115  (closed in close)
        self.rates: list[float] = []
        self.began = time.perf_counter()
        self.process = subprocess.Popen(
            [sys.executable, "-m", f"{__package__}.clock", json.dumps(job), str(write)],
            stdin=subprocess.PIPE, stdout=self.log, stderr=self.log, pass_fds=[write], env=env, text=True,
            preexec_fn=lambda: pin(cores),
        )  # fmt: skip
        os.close(write)
        if wait:
            self.wait()

    def wait(self) -> None:
        self.answer()
        self.startup = time.perf_counter() - self.began

    def answer(self) -> float:
        if not (line := self.answers.readline()):
            self.process.wait()
            self.log.seek(0)
            raise UserError("A timed run failed:\n" + "".join(self.log.readlines()[-12:]).strip())
        self.peak_mb = json.loads(line)["peak_mb"]
        return json.loads(line)["sps"]

    def run(self, seconds: float) -> None:
        print(seconds, file=self.process.stdin, flush=True)
        self.rates.append(self.answer())

    def dismiss(self) -> None:
        assert self.process.stdin
        self.process.stdin.close()

    def close(self) -> None:
        self.dismiss()
        self.process.wait()
        self.answers.close()
        self.log.close()

    @property
    def sps(self) -> float:
        return statistics.median(self.rates)

    @property
    def spread(self) -> str:
        return f"{min(self.rates):,.0f}-{max(self.rates):,.0f}"

    def over(self, other: "Contestant") -> float:
        """The median, over rounds, of the ratio within a round."""
        return statistics.median(a / b for a, b in zip(self.rates, other.rates))


def environment(cores: int, cache: str | None) -> dict[str, str]:
    """The variables of a contestant's process."""
    env = os.environ | {"OMP_NUM_THREADS": str(cores or 1), "MKL_NUM_THREADS": str(cores or 1)}
    env |= cache_variables(cache) if cache else {}
    env["PYTHONPATH"] = os.pathsep.join([str(loading.HOME), *filter(None, [env.get("PYTHONPATH")])])
    return env


def cache_variables(folder: str) -> dict[str, str]:
    """Inductor keeps precompiled headers under TMPDIR, wherever its cache is."""
    return {"TMPDIR": folder, "TORCHINDUCTOR_CACHE_DIR": folder, "TRITON_CACHE_DIR": folder}


def pin(cores: int) -> None:
    if cores and hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[-cores:])


def race(
    jobs: dict[str, Row],
    rounds: int,
    seconds: float,
    cores: int = 1,
    cache: str | None = None,
    turns: bool = True,
    together: bool = False,
) -> dict[str, Contestant]:
    """Without `turns`, each contestant runs all its windows at once, so that its own wall clock has no pauses.

    With `together` all start at once, and their start-up times mean nothing.
    """
    assert turns or not together
    field = {}
    with contextlib.ExitStack() as stack:
        for name, job in jobs.items():
            print(f"  starting {name}", file=sys.stderr, flush=True)
            field[name] = stack.enter_context(contextlib.closing(Contestant(job, cores, cache, wait=not together)))
            for _ in range(0 if turns else rounds):
                field[name].run(seconds)
        for contestant in field.values() if together else ():
            contestant.wait()
        for _ in range(rounds if turns else 0):
            for contestant in field.values():
                contestant.run(seconds)
                if cores > 1:
                    time.sleep(0.25)  # Intel's OpenMP threads spin for 0.2 s, which would slow the next contestant
        for contestant in field.values():
            contestant.dismiss()  # all at once, as each takes seconds to end
    return field


def script_job(script: str, *flags: Any) -> Row:
    return {"script": str(loading.find(script)), "flags": list(map(str, flags))}


def mode_job(script: str, mode: str, *flags: str) -> tuple[str, Row]:
    """The mode's true name, and its job. The mode cpu is --compile on the CPU."""
    flags = (*flags, *(["--compile", "--device=cpu"] if mode == "cpu" else arguments.mode_flags(mode)))
    return arguments.true_mode(mode, loading.load(script).parse_args([*flags])), script_job(script, *flags)


def fastest(device: str) -> list[str]:
    return ["--compile", "--cudagraphs"] if device.startswith("cuda") else ["--compile"]
