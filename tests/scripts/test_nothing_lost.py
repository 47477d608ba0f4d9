"""An env's habits and a machine's faults neither bend a run nor lose it."""

import os
from pathlib import Path

import pytest
import torch
from helpers import CORE, MINIS, VECTOR, checkpoint, refusal, rows, toy, train
from torch.nn.utils import parameters_to_vector

from bench import __main__ as cli
from bench import evaluate, scripts
from bench.policy import Policy
from bench.study import results


def episodes(folder):
    return [row["charts/episodic_return"] for row in rows(Path(folder), "charts/episodic_return")]


@pytest.mark.parametrize("name", [*MINIS, *VECTOR, *CORE])
def test_an_env_that_seeds_everything_when_it_is_made_leaves_seeds_apart_and_repeatable(name):
    flags = toy(name, "Seeder", when="made")
    if name in VECTOR:
        flags = [flag for flag in flags if "eval" not in flag]
    one, two, again = (
        parameters_to_vector(train(name, f"run{i}", *flags, f"--seed={seed}").parameters())
        for i, seed in enumerate([1, 2, 1])
    )
    assert one.equal(again) and not one.allclose(two, atol=0.2)


@pytest.mark.parametrize("name", ["sac_mini", "td3_mini", "sac"])
def test_an_env_that_seeds_everything_at_each_reset_repeats_no_exploration(name):
    module, actions = scripts.load(name), []
    add = module.Replay.add
    module.Replay.add = lambda replay, *row: actions.append(str(row[1])) or add(replay, *row)
    train(module, "run", *toy(name, "Seeder", when="reset"), "--learning-starts=46")
    assert len({*actions}) == 48


@pytest.mark.parametrize("name", [*MINIS, *CORE])
def test_a_game_of_several_lives_is_logged_and_evaluated_whole(name):
    train(name, "run", *toy(name, "Lives"))
    assert episodes("run") == [12] * 4 and evaluate.SavedRun("run").evaluate(2) == [12, 12]


@pytest.mark.parametrize("name", MINIS)
def test_a_time_limit_around_make_env_s_result_logs_its_episodes(name):
    module = scripts.load(name)
    make_env = module.make_env
    module.make_env = lambda args: module.gym.wrappers.TimeLimit(make_env(args), 2)
    train(module, "run", *toy(name))
    assert episodes("run") == [2] * 24


@pytest.mark.parametrize("name", [*MINIS, *CORE])
def test_a_nan_from_a_reset_names_the_env(name):
    assert "The env gave a NaN" in refusal(name, *toy(name, "BadStart", nan=True))


def test_success_may_be_a_tensor(tmp_path):
    train("dqn", "run", *toy("dqn", "Informer", says="tensor"))
    assert rows(tmp_path / "run", "charts/success_rate")[-1]["charts/success_rate"] == 0.25


@pytest.mark.parametrize("name", CORE)
def test_a_failed_first_reset_leaves_the_folder_free(name, tmp_path):
    Path("broken").touch()
    with pytest.raises((OSError, SystemExit), match="no licence"):
        train(name, "run", *toy(name, "BadStart"))
    os.remove("broken")
    train(name, "run", *toy(name, "BadStart"))
    assert checkpoint(tmp_path / "run")["global_step"] == 48


@pytest.mark.parametrize("cause", [OSError(28, "No space left on device"), KeyboardInterrupt()])
def test_a_save_that_is_cut_short_leaves_only_whole_files(cause, monkeypatch, tmp_path):
    save = torch.save

    def torn(state, path):
        save(state, path)
        if state["global_step"] == 48:
            os.truncate(path, 100)
            raise cause

    monkeypatch.setattr(torch, "save", torn)
    with pytest.raises((SystemExit, KeyboardInterrupt)):
        train("dqn_mini", "run", *toy("dqn_mini"), "--save-every=24")
    assert [path.name for path in Path("run").rglob("*.pt")] == ["24.pt"] and Policy("run").run.step == 24
    assert "cut short" in results.read_run(tmp_path / "run")["left_out"]


def test_a_torn_file_from_a_release_locks_out_no_snapshot(capsys):
    train("dqn_mini", "run", *toy("dqn_mini"), "--save-every=12")
    for name in ("weights.pt", "snapshots/48.pt"):
        os.truncate(f"run/{name}", 100)
    with pytest.warns(UserWarning, match="cut off"):
        cli.main(["evaluate", "run", "--snapshots", "--episodes=1", "--jobs=1"])
    assert "3 saved steps" in capsys.readouterr().out
