"""The script of a run stored with an id such as briskrl.bench.envs:Cue-v0 imports this to resume."""

import briskrl.simulators  # noqa: F401
