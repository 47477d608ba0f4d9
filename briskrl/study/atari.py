"""The scores of random and of human play on 57 Atari games, by which papers normalise theirs.

atari-scores.csv is from DeepMind's dqn_zoo (github.com/google-deepmind/dqn_zoo, atari_data.py, commit 359945d).
"""

import csv
import re
from collections.abc import Iterable
from pathlib import Path

SOURCE = "DeepMind's dqn_zoo"


def game(env_id: str) -> str | None:
    """beamrider for ALE/BeamRider-v5 or BeamRiderNoFrameskip-v4. None unless the id is clearly the ALE's."""
    match = re.fullmatch(r"(ale_py:)?(ALE/)?(\w+?)(NoFrameskip)?-v[045]", env_id)
    if match and (match[1] or match[2] or match[4] or match[3].lower() in _scores()):
        return match[3].lower()
    return None


def ranges(env_ids: Iterable[str]) -> dict[str, tuple[float, float]]:
    """The random and the human score of each of these that is one of the 57."""
    scores = _scores()
    return {env_id: scores[name] for env_id in env_ids if (name := game(env_id) or "") in scores}


def _scores() -> dict[str, tuple[float, float]]:
    rows = csv.DictReader(Path(__file__).with_name("atari-scores.csv").read_text().splitlines())
    return {row["game"].replace("_", ""): (float(row["random"]), float(row["human"])) for row in rows}
