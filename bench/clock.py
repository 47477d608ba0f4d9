"""One contestant of a race, in its own process, timed from outside: a peer at its envs, and ours at its log.

The process warms up, then runs one timed window for each line on its standard input, and answers on a pipe.
"""

import json
import os
import resource
import sys
import tempfile
import time
from types import SimpleNamespace
from typing import Any

import gymnasium as gym

from briskrl.common import arguments, loading

from . import peer_models, vector_peers

LEARNING_STARTS = 1000


class Clock:
    def __init__(self, pipe: int) -> None:
        self.pipe, self.steps, self.mark, self.period = pipe, 0, 0, 1
        self.began, self.began_at, self.seconds = 0.0, 0, 0.0

    def schedule(self, args: Any) -> None:
        """Windows hold whole training cycles, and start once every branch of the update has run a few times."""
        if hasattr(args, "num_steps"):
            self.period = self.mark = args.num_steps * args.num_envs
        else:
            self.period = args.train_frequency * getattr(args, "num_envs", 1) * getattr(args, "policy_frequency", 1)
            self.mark = (args.learning_starts // self.period + 6) * self.period

    def tick(self, steps: int) -> None:
        if self.steps >= self.mark:
            self.mark += self.period
            if time.perf_counter() - self.began >= self.seconds:
                wait_for_gpu()
                elapsed = time.perf_counter() - self.began
                peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (1e6 if sys.platform == "darwin" else 1e3)
                answer = {"sps": (self.steps - self.began_at) / elapsed, "peak_mb": peak}
                os.write(self.pipe, json.dumps(answer).encode() + b"\n")
                if not (line := sys.stdin.readline()):
                    raise SystemExit  # the race is over
                self.seconds, self.began_at, self.began = float(line), self.steps, time.perf_counter()
        self.steps += steps


def wait_for_gpu() -> None:
    """Or work that is only queued would count as done, and would run in the next contestant's window."""
    if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
        torch.cuda.synchronize()


class Clocked(gym.Wrapper):
    def __init__(self, env: gym.Env, clock: Clock) -> None:
        super().__init__(env)
        self.clock = clock

    def step(self, action: Any) -> Any:
        self.clock.tick(1)
        return self.env.step(action)


def steady_flags(module: Any) -> list[str]:
    """Flags that take a script straight to its steady state and keep it there."""
    values = {"total_timesteps": 10**12, "eval_episodes": 0, "learning_starts": LEARNING_STARTS}
    return arguments.flags_for(module, **values, start_e=0.05, end_e=0.05)


def run_script(clock: Clock, script: str, flags: list[str]) -> None:
    def clocked(run: Any, step: int, stats: dict) -> None:
        clock.steps = step
        clock.tick(0)
        record(run, step, stats)

    module = loading.load(script)
    with tempfile.TemporaryDirectory() as folder:
        tracked = "--track" in flags  # wandb's files must outlive the run
        args = arguments.parse(module, [*steady_flags(module), *([] if tracked else ["--run-dir", folder]), *flags])
        clock.schedule(args)
        record = module.Run.record
        module.Run.record = clocked
        module.train(args)


if __name__ == "__main__":
    job, timer = json.loads(sys.argv[1]), Clock(int(sys.argv[2]))
    if "peer" in job:
        timer.schedule(settings := SimpleNamespace(**job["config"]))
        if job["algo"].endswith("_vector"):
            vector_peers.run(timer.tick, job["peer"], settings)
        else:
            peer_models.run_peer(lambda env: Clocked(env, timer), job["peer"], job["algo"], settings, timer.tick)
    else:
        run_script(timer, **job)
