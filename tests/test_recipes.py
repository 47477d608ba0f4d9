"""Every diff in docs/recipes.md applies, trains, compiles to one graph per branch, and matches its baseline."""

import re
from collections import deque

import numpy as np
import pytest
from helpers import edited

from bench import check, scripts

PAGE = (scripts.ROOT / "docs" / "recipes.md").read_text()
RECIPES = {
    title: (script, diff)
    for title, script, diff in re.findall(
        r"^## ([^\n]+)\n(?:(?!^## ).)*?```diff\n--- (\w+)\.py\n(.*?)```", PAGE, re.S | re.M
    )
}
FLAGS = {"DroQ": ["--gradient-steps=20", "--policy-frequency=20"], "masks": ["--env-id=toys:Masked-v0"]}


def apply(title, folder):
    script, diff = RECIPES[title]
    hunks = [hunk.splitlines(keepends=True) for hunk in diff.split("@@\n")]
    pairs = [["".join(line[1:] for line in hunk if line[0] != skip) for skip in "+-"] for hunk in hunks]
    return edited(script, folder, *pairs)


def test_all_recipes_are_found():
    assert len(RECIPES) == PAGE.count("```diff") == 6


@pytest.mark.parametrize("title", RECIPES)
def test_recipe(title, tmp_path):
    flags = ["--hidden-sizes=16", *[flag for word, extra in FLAGS.items() if word in title for flag in extra]]
    results = check.check(check.Options(apply(title, tmp_path), ("cudagraphs", "compile")), flags)
    assert [row.get("_fault") for row in results] == [None, None]


def test_n_step_stops_at_an_episode_s_end(tmp_path):
    module, no = scripts.load(apply("n-step returns", tmp_path)), np.zeros(2, bool)
    ends = [no, np.array([False, True]), no]
    window = deque((np.full((2, 1), t), no, np.ones(2), np.full((2, 1), t + 1), no, ends[t]) for t in range(3))
    _, _, reward, next_obs, _, discount = module.n_step(window, 0.5)
    assert (reward.tolist(), next_obs.tolist(), discount.tolist()) == ([1.75, 1.5], [[3], [2]], [0.125, 0.25])
