"""Stored runs have ids such as bench.envs:Cue-v0 or briskrl.bench.envs:Cue-v0. Their scripts import this to resume."""

import briskrl.simulators  # noqa: F401
