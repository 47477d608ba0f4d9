"""`versions` itself installs gigabytes, so only its choice of versions and its verdict are tested here."""

import sys
from pathlib import Path

from helpers import rewritten

from bench import versions


def test_the_oldest_are_the_declared_floors():
    assert {"torch==2.11", "gymnasium==1.1", "numpy==2"} < set(versions.requirements("oldest"))
    assert "torch>=2.11" in versions.requirements("newest")


def test_a_script_that_stops_fails_with_its_own_message(tmp_path):
    script = rewritten("dqn", tmp_path, (r"^    set_up\(args\)", "    raise UserError('too old')"))
    row = versions.trial(Path(sys.executable), script)
    assert row["check"].endswith("too old") and row["train"] == "too old"
