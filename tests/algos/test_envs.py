"""Envs as people write them: their spaces, wrappers and habits."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import (
    ALL,
    CORE,
    VECTOR,
    assert_same,
    checkpoint,
    column,
    first_return,
    kept,
    on,
    refusal,
    rows,
    saving_at_each_step,
    small,
    toy,
    train,
    wrapped,
)

from briskrl import command as cli
from briskrl.common.loading import load
from briskrl.policy.policy import Policy


def actions(name, folder, *flags):
    """Those that the training env got."""
    module = load(name)
    envs = kept(module, "Episodes")
    train(module, folder, *flags)
    return np.array(envs[0].unwrapped.actions)


@pytest.mark.parametrize(("obs", "width"), [("dict", 5), ("tuple", 7), ("matrix", 6), ("scalar", 1)])
def test_any_flattenable_observation_trains(obs, width):
    assert train("dqn", "run", *toy("dqn", obs=obs)).q[0].in_features == width


@pytest.mark.parametrize("kind", ["uneven", "float64", "float16", "matrix", "scalar", "integer"])
@pytest.mark.parametrize("name", ["td3", "ppo"])
def test_actions_reach_the_env_inside_its_space(name, kind):
    assert len(np.unique(actions(name, "run", *toy(name, action=kind)))) > 4  # the env asserts its space


@pytest.mark.parametrize("name", ["dqn", "ppo"])
def test_discrete_start_is_kept(name):
    assert set(actions(name, "run", *toy(name, action="offset"))) == {-1, 0, 1}


@pytest.mark.parametrize(("flag", "mean"), [("--rescale-actions", 2.5), ("--no-rescale-actions", 2.0)])
def test_ppo_s_gaussian_starts_in_the_middle_of_far_bounds(flag, mean):
    assert actions("ppo", "run", *toy("ppo", action="matrix"), flag).mean() == pytest.approx(mean, abs=0.1)


@pytest.mark.parametrize("when", ["step", "reset"])
@pytest.mark.parametrize("name", CORE)
def test_nothing_that_an_env_seeds_makes_exploration_repeat(name, when):
    flags = [*toy(name, "Seeder", when=when, n=12), "--total-timesteps=240"]
    flags += ["--end-e=1"] * (name == "dqn") + ["--learning-starts=120", "--gradient-steps=1"] * ("ppo" not in name)
    episodes = actions(name, "run", *flags).reshape(20, -1)
    assert len(np.unique(episodes, axis=0)) == 20
    assert name in ("dqn", "ppo") or len(np.unique(episodes.reshape(240, 2), axis=0)) == 240


def test_an_env_that_seeds_at_each_step_repeats_no_batch():
    module, batches = load("dqn"), []
    module.Agent.update = lambda agent, replay: batches.append(torch.rand(()).item()) or {}
    train(module, "run", *toy("dqn", "Seeder", when="step"))
    assert len(set(batches)) == len(batches) == 18


@pytest.mark.parametrize("name", ["td3", "ppo"])
def test_an_env_that_seeds_when_it_is_made_leaves_seeds_apart_and_repeatable(name):
    for folder, seed in zip("abc", "112"):
        train(name, folder, *toy(name, "Seeder", when="made"), f"--seed={seed}")
    a, b, c = (next(iter(checkpoint(folder)["agent"].values())) for folder in "abc")
    assert a.equal(b) and not a.equal(c)


@pytest.mark.parametrize(
    "wrapper",
    [
        "gym.wrappers.NormalizeReward(env)",
        "gym.wrappers.TransformReward(env, lambda r: 7 * r)",
        "gym.wrappers.TransformReward(gym.wrappers.RecordEpisodeStatistics(env), lambda r: 7 * r)",
    ],
)
@pytest.mark.parametrize("name", ["dqn", "ppo"])
def test_returns_are_the_env_s_own_under_any_reward_wrapper(name, wrapper, tmp_path):
    train(wrapped(name, tmp_path, wrapper), "run", *toy(name))
    assert set(column("run", "charts/episodic_return") + column("run", "eval/return_mean")) == {3}
    assert first_return(Policy("run")) == 3
    assert name == "ppo" or checkpoint("run")["replay"]["rows"][0, 2] != 1  # learning gets the changed reward


@pytest.mark.parametrize("name", ["sac", "ppo"])
def test_normalize_observation_is_refused_with_what_to_use(name, tmp_path):
    assert "--norm-obs" in refusal(wrapped(name, tmp_path, "gym.wrappers.NormalizeObservation(env)"), *toy(name))


def test_a_time_limit_in_make_env_ends_the_logged_episodes(tmp_path):
    train(wrapped("dqn", tmp_path, "gym.wrappers.TimeLimit(env, 2)"), "run", *toy("dqn"))
    assert column("run", "charts/episodic_length") == [2] * 24


@pytest.mark.parametrize("name", ["dqn", "ppo"])
def test_a_game_of_several_lives_is_logged_and_evaluated_whole(name):
    train(name, "run", *toy(name, "Lives"))
    assert column("run", "charts/episodic_return") + column("run", "eval/return_mean") == [12] * 5
    assert first_return(Policy("run")) == 12


@pytest.mark.parametrize("name", ALL)
def test_every_episode_is_logged_in_raw_reward(name):
    train(name, "run", *toy(name), *["--norm-reward", "--num-envs=2"] * ("ppo" in name))
    assert column("run", "charts/episodic_return") == column("run", "charts/episodic_length") == [3] * 16


@pytest.mark.parametrize("habit", ["single", "one info", "greedy"])
@pytest.mark.parametrize("name", ["dqn", "ppo"])
def test_one_open_instance_a_reused_info_and_changed_kwargs_train_and_evaluate(name, habit):
    train(name, "run", *toy(name, "Habit", habit=habit, goal=[1, 2]), "--eval-episodes=2")
    assert column("run", "charts/episodic_return") + column("run", "eval/episodic_return") == [4] * 14


def test_numeric_infos_and_success_are_logged():
    train("dqn", "run", *toy("dqn", "Habit", habit="informs"), "--eval-episodes=4")
    assert column("run", "info/distance") == list(range(4, 49, 4))
    assert column("run", "charts/success_rate")[:5] == pytest.approx([1, 1 / 2, 1 / 3, 1 / 4, 2 / 5])
    assert {key for row in rows("run") for key in row if key.startswith("info/")} == {
        "info/distance",
        "info/is_success",
    }
    assert column("run", "eval/success_rate") + column("run", "eval/info/distance") == [0.25, 10]


@pytest.mark.parametrize("says", ["is_success", "success", "tensor"])
def test_an_episode_that_says_nothing_has_failed(says):
    train("dqn", "run", *toy("dqn", "Informer", says=says))
    assert (column("run", "charts/success_rate")[-1], column("run", "charts/episodic_return")[-1]) == (0.25, 3)


@pytest.mark.parametrize(
    ("env", "habit"), [("Counter", {"fault": x}) for x in ("reward", "observation")] + [("BadStart", {"nan": 1})]
)
def test_a_nan_from_the_env_stops_the_run_with_a_clean_checkpoint(env, habit):
    module = saving_at_each_step("dqn")
    assert "NaN or infinite. Fix the env" in refusal(module, *toy("dqn", env, **habit), "--total-timesteps=200")
    saved = checkpoint("refused")
    assert saved["global_step"] in (149, 20) and saved["replay"]["rows"].isfinite().all()


@pytest.mark.parametrize("name", CORE)
def test_evaluation_leaves_training_bit_identical(name):
    flags = toy(name, "Habit", habit="numpy")
    train(name, "on", *flags, "--eval-every=12")
    train(name, "off", *flags, "--eval-episodes=0")
    assert len(column("on", "eval/return_mean")) == 4
    for part in checkpoint("on").keys() & {"agent", "replay", "return_norm"}:
        assert_same(checkpoint("on")[part], checkpoint("off")[part])


def test_evaluation_is_bounded():
    train("td3", "run", *toy("td3", n=10**9), "--eval-max-steps=7")
    assert column("run", "eval/return_mean") == [7]


def test_a_seed_fixes_a_run_on_a_real_env():
    for folder in "ab":
        train("sac", folder, *toy("sac"), *on("Pendulum-v1"))
    assert_same(checkpoint("a")["agent"], checkpoint("b")["agent"])


def on_toy(name, env, **kwargs):
    """Flags for a toy of single envs, in any script."""
    return [*small(name), *toy(name, env, **kwargs)[:4], "--eval-episodes=1"]


@pytest.mark.parametrize("name", [*ALL, *VECTOR])
def test_an_env_that_calls_backward_trains_and_is_evaluated(name):
    train(name, "run", *on_toy(name, "Learner"), "--no-batched-values" if "ppo" in name else "--lerp")
    assert column("run", "eval/return_mean") == [first_return(Policy("run"))] == [18]


@pytest.mark.parametrize("kind", ["bytes", "nested bytes"])
@pytest.mark.parametrize("name", ["dqn", "ppo"])
def test_a_wrapper_s_fractions_stay_where_its_space_says_bytes(name, kind, tmp_path):
    scaled = "lambda x: torch.utils._pytree.tree_map(lambda part: 0 * part + 0.5, x)"
    module = load(wrapped(name, tmp_path, f"gym.wrappers.TransformObservation(env, {scaled}, None)"))
    env = module.Episodes(module.make_env(module.parse_args(toy(name, obs=kind))))
    assert env.reset()[0].tolist() == env.step(0)[0].tolist() == [0.5] * 4


@pytest.mark.parametrize("name", ["td3", "ppo_vector"])
def test_an_env_that_never_ends_shows_its_return_so_far_and_is_reported(name, capsys):
    train(name, "run", *on_toy(name, "Counter", n=10**9), "--eval-max-steps=5")
    steps = 12 if name in VECTOR else 48
    assert f"return {steps} so far" in capsys.readouterr().out
    cli.main(["report", "run", "--out=report"])
    assert json.loads(Path("report/summary.json").read_text())["rows"][0]["mean"] == steps


@pytest.mark.parametrize("name", ["sac", "ppo", "ppo_vector"])
def test_an_env_that_makes_float64_the_default_gets_one_line(name, request, tmp_path):
    request.addfinalizer(lambda: torch.set_default_dtype(torch.float32))
    assert "default dtype" in refusal(name, *on_toy(name, "Precise")) and not any(tmp_path.iterdir())


def test_an_error_in_the_env_s_init_is_given_with_its_type_and_line():
    assert "('mass': KeyError at " in (message := refusal("dqn", "--env-id=toys:Massless-v0")) and "toys.py:" in message


def test_small_returns_keep_their_digits(capsys):
    train("dqn", "run", *toy("dqn", pay=0.0001234))
    cli.main(["evaluate", "run"])
    assert capsys.readouterr().out.count("return 0.0003702") == 3
