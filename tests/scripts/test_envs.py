"""Environments as people write them."""

import subprocess
import sys
import tracemalloc
from pathlib import Path

import gymnasium as gym
import imageio
import numpy as np
import pytest
import toys
from helpers import ALL, build, checkpoint, edited, refusal, rewritten, rows, toy, train

from bench import __main__ as cli
from bench import scripts

STEPPERS = ["--lean-envs", "--no-lean-envs", "--async-envs"]


def returns(folder):
    return [row["charts/episodic_return"] for row in rows(Path(folder), "charts/episodic_return")]


@pytest.mark.parametrize("library", ["numpy", "python", "torch"])
def test_async_envs_are_independent_and_repeatable(library):
    flags = [*toy("dqn", "Habit", habit=library), "--async-envs", "--num-envs=4", "--total-timesteps=64"]
    for folder, seed in (("a", 1), ("b", 1), ("c", 2)):
        train("dqn", folder, *flags, f"--seed={seed}")
    assert returns("a") == returns("b") and len({*returns("a"), *returns("c")}) == 32


def test_a_resumed_seed_shares_no_episode_with_the_next_seed():
    flags = [*toy("dqn", "Habit", habit="own"), "--learning-starts=1e9", "--total-timesteps=1000"]
    train("dqn", "one", *flags)
    train("dqn", "one", "--resume", "--total-timesteps=2000")
    train("dqn", "two", *flags, "--seed=2")
    assert len({*returns("one"), *returns("two")}) == 750
    assert returns("two")[0] == pytest.approx(np.random.default_rng(2000).random(4).sum())  # a fresh run's stream


def test_a_worker_inherits_no_held_lock():
    with toys.Habit.lock:
        train("dqn", "run", *toy("dqn", "Habit", habit="locks"), "--async-envs", "--eval-episodes=0")
    assert returns("run") == [4] * 12


def test_a_program_may_register_its_env_and_train_async_without_a_main_guard(tmp_path):
    (tmp_path / "program.py").write_text(
        "import gymnasium as gym, toys\nfrom algos.dqn_fast import Args, train\n"
        "class Mine(toys.Counter): pass\ngym.register('Mine-v0', '__main__:Mine', disable_env_checker=True)\n"
        "train(Args('Mine-v0', total_timesteps=12, num_envs=2, async_envs=True, run_dir='run'))\n"
    )
    subprocess.run([sys.executable, "program.py"], check=True, timeout=60)
    assert returns("run") == [3] * 4


def test_env_kwargs_arrive_as_typed_every_time(tmp_path):
    typed = {"goal": [(1, 2), {3: "x"}]}
    train("dqn", "run", *toy("dqn", "Habit"), "--num-envs=2", "--env-kwargs", repr({"habit": "greedy"} | typed))
    train("dqn", "run", "--resume", "--total-timesteps=60")
    cli.main(["evaluate", "run"])
    assert {line.split(" ", 1)[1] for line in (tmp_path / "made.txt").read_text().splitlines()} == {repr(typed)}


@pytest.mark.parametrize("habit", ["single", "array"])
@pytest.mark.parametrize("name", ALL)
def test_one_open_instance_and_an_array_reward_both_train_and_evaluate(name, habit, tmp_path):
    train(name, "run", *toy(name, "Habit", habit=habit))
    assert returns("run") == [4] * 12 and rows(tmp_path / "run")[-1]["eval/return_mean"] == 4


def test_periodic_evaluation_of_a_single_instance_is_refused_at_once(tmp_path):
    assert "Drop --eval-every" in refusal("dqn", *toy("dqn", "Habit", habit="single"), "--eval-every=10")
    assert not (tmp_path / "refused").exists()


@pytest.mark.parametrize("stepper", STEPPERS)
def test_numeric_infos_and_success_are_logged(stepper, tmp_path):
    train("ppo", "run", *toy("ppo", "Habit", habit="informs"), stepper, "--eval-episodes=4")
    episodes, final = rows(tmp_path / "run", "charts/episodic_return"), rows(tmp_path / "run")[-1]
    assert [row["info/distance"] for row in episodes] == list(range(4, 49, 4))
    assert [row["charts/success_rate"] for row in episodes[:5]] == [1, 1 / 2, 1 / 3, 1 / 4, 2 / 5]
    assert {key for key in episodes[0] if key.startswith("info/")} == {"info/distance", "info/is_success"}
    assert (final["eval/success_rate"], final["eval/info/distance"]) == (0.25, 10)


@pytest.mark.parametrize("stepper", STEPPERS)
def test_statistics_from_under_a_reward_wrapper_are_the_ones_logged(stepper, tmp_path):
    line = "    env = gym_make(args, **kwargs)\n"
    scaled = "    env = gym.wrappers.TransformReward(gym.wrappers.RecordEpisodeStatistics(env), lambda r: 0.1 * r)\n"
    train(edited("dqn", tmp_path, (line, line + scaled)), "run", *toy("dqn"), stepper)
    assert returns("run") == [3] * 16 and rows(tmp_path / "run")[-1]["eval/return_mean"] == 3
    assert checkpoint(tmp_path / "run")["replay"]["rows"][:, 2].tolist() == pytest.approx([0.1] * 48)


@pytest.mark.parametrize(("low", "high"), [(-1, 1), (-2, 2), (-3, 3), (-0.4, 0.4), (0, 1), (-np.inf, np.inf)])
def test_ppo_leaves_the_bounds_of_gymnasium_s_own_tasks_unscaled(low, high):
    assert scripts.load("ppo").action_units(gym.spaces.Box(low, high, ())) == (0, 1)


def test_filming_keeps_no_frames(tmp_path, monkeypatch):
    module, _, agent = build("dqn", *toy("dqn", n=300))
    monkeypatch.setattr(toys.Counter, "render", lambda env: np.full((256, 256, 3), env.t % 256, np.uint8))
    tracemalloc.start()
    module.evaluate(agent, agent.args, tmp_path / "film")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 20e6  # the frames are 59 MB
    with imageio.get_reader(next(tmp_path.glob("film/*.mp4"))) as film:
        assert film.count_frames() == 301


@pytest.mark.parametrize("key", ["is_success", "success"])
def test_an_episode_that_says_nothing_has_failed(key, tmp_path):
    train("dqn", tmp_path, *toy("dqn", "Informer", says=key), "--eval-episodes=8")
    assert rows(tmp_path, "charts/success_rate")[-1]["charts/success_rate"] == 0.25
    assert rows(tmp_path, "eval/success_rate")[-1]["eval/success_rate"] == 0.25


@pytest.mark.parametrize("flags", [["--resume", "--total-timesteps=60"], ["--init-from=run", "--run-dir=new"]])
def test_weights_are_refused_once_the_env_s_keys_have_moved(flags, monkeypatch):
    start = [*toy("td3"), "--env-id=toys:Keyed-v0", "--env-kwargs={}", "--run-dir=run"]
    module = scripts.load("td3")
    module.train(module.parse_args(start))
    monkeypatch.setenv("KEYS", "ba")
    with pytest.raises(module.UserError, match=r"trained on Dict\('a'.*the env gives Dict\('b'"):
        module.train(module.parse_args([*start, *flags]))


def test_async_envs_are_refused_where_there_is_no_fork_server(monkeypatch):
    monkeypatch.setattr("multiprocessing.get_all_start_methods", lambda: ["spawn"])
    assert "needs Linux or macOS" in refusal("dqn", *toy("dqn"), "--async-envs")


@pytest.mark.parametrize("name", ["dqn", "dqn_mini"])
def test_statistics_that_would_be_lost_are_named_at_the_start(name, tmp_path, capfd):
    wrap = (r"^( +)env = gym[._]make\(.*\n", r"\g<0>\1env = gym.wrappers.NormalizeObservation(env)\n")
    train(rewritten(name, tmp_path, wrap), "run", *toy(name))
    assert "".join(capfd.readouterr()).count("NormalizeObservation's statistics won't be saved") == 1
