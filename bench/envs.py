"""Stored runs have ids such as bench.envs:Cue-v0, and their own scripts import this to resume."""

import briskrl.simulators  # noqa: F401
