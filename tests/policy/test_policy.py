"""load, evaluate and export hand over the policy that was trained."""

import shutil

import gymnasium as gym
import numpy as np
import onnxruntime
import pytest
import torch
from helpers import ALL, MINIS, edited, rows, toy, toy_id, train

from bench import __main__ as cli
from bench import scripts
from bench.policy import Policy

TASKS = {"dqn": "CartPole-v1", "dqn_mini": "CartPole-v1", "ppo_atari": "bench.envs:Catch-v0"}
TASKS["dqn_atari"] = "bench.envs:Catch-v0"


def trained(name, env=None, script=None):
    flags = [*toy(name), f"--env-id={env or TASKS.get(name, 'Pendulum-v1')}", *["--env-kwargs={}"] * (name in ALL)]
    return train(script or name, "run", *flags)


def play(policy, env):
    policy.reset()
    obs, total, over = env.reset(seed=1_000_000)[0], 0.0, False
    while not over:
        assert env.action_space.contains(action := policy(obs))
        obs, reward, terminated, truncated, _ = env.step(action)
        total, over = total + reward, terminated or truncated
    return total


@pytest.mark.parametrize("name", ALL)
def test_a_plain_loop_gets_the_return_that_the_run_logged(name, tmp_path, capsys):
    trained(name)
    policy, logged = Policy("run"), rows(tmp_path / "run")[-1]["eval/return_mean"]
    env = policy.make_env() if "atari" in name else gym.make(policy.run.args.env_id)
    assert play(policy, env) == play(policy, env) == pytest.approx(logged)
    capsys.readouterr()
    cli.main(["evaluate", "run"])
    assert f"greedy return {logged:.1f} " in capsys.readouterr().out


@pytest.mark.parametrize("name", MINIS)
def test_a_mini_s_policy_is_its_full_script_s(name, tmp_path, capsys):
    trained(name.removesuffix("_mini"))
    logged = rows((tmp_path / "run").rename("full"))[-1]["eval/return_mean"]
    trained(name)
    assert play(Policy("run"), Policy("run").make_env()) == pytest.approx(logged, rel=1e-3)
    cli.main(["evaluate", "run", "--episodes=1"])
    assert f"greedy return {logged:.1f} " in capsys.readouterr().out


@pytest.mark.parametrize("name", [*ALL, *MINIS])
@pytest.mark.quick("*_mini", "ppo_lstm")
def test_a_batch_a_sample_and_an_export(name):
    trained(name)
    policy = Policy("run")
    policy.observation_space.seed(0)
    batch, singles = np.array([policy.observation_space.sample() for _ in range(5)]), []
    for obs in batch:
        policy.reset()
        singles.append(policy(obs))
    policy.reset()
    assert policy(batch) == pytest.approx(np.array(singles), abs=1e-5)
    assert len(np.unique(Policy("run", sample=True)(batch[[0] * 2000]), axis=0)) > 1

    cli.main(["export", "run", "--steps=20"])
    state = dict.fromkeys("hc" if "lstm" in name else "", np.zeros((5, 4), np.float32))
    action, *new_state = onnxruntime.InferenceSession("policy.onnx").run(None, {"obs": batch} | state)
    assert action == pytest.approx(np.array(singles), abs=1e-4) and len(new_state) == len(state)


@pytest.mark.parametrize(
    ("name", "kwargs"),
    [
        ("ppo", {"obs": "dict", "action": "matrix"}),
        ("dqn_mini", {"obs": "tuple", "action": "offset"}),
        ("ppo_mini", {"action": "uneven", "offset": 101_325}),
    ],
)
def test_flattening_and_action_units_are_inside_the_policy_and_its_export(name, kwargs, capsys):
    trained(name, toy_id("Counter", **kwargs))
    policy = Policy("run")
    assert play(policy, gym.make(policy.run.args.env_id)) == 3  # the env asserts its space
    cli.main(["export", "run", "--steps=20"])
    assert "acted as the policy does for 20 steps" in capsys.readouterr().out


def test_an_edited_env_is_followed_by_load_and_fails_the_export(tmp_path):
    line = "    env = gym_make(args, **kwargs)\n"
    negated = "    env = gym.wrappers.TransformObservation(env, np.negative, None)\n"
    trained("td3", script=edited("td3", tmp_path, (line, line + negated)))
    assert play(Policy("run"), gym.make("Pendulum-v1")) == pytest.approx(rows(tmp_path / "run")[-1]["eval/return_mean"])
    with pytest.raises(SystemExit, match="the ONNX file acts"):
        cli.main(["export", "run"])
    assert not (tmp_path / "policy.onnx").exists()


def test_an_atari_policy_names_and_offers_its_env():
    train("ppo_atari", "run", *toy("ppo_atari"), "--env-id=ALE/Pong-v5", "--env-kwargs={}", "--eval-episodes=0")
    policy = Policy("run")
    assert {"AtariPreprocessing", "FrameStackObservation"} < {*policy.wrappers}
    assert policy(policy.make_env().reset()[0]) in range(6)
    with pytest.raises(scripts.UserError, match="policy.make_env"):
        policy(gym.make("ALE/Pong-v5").reset()[0])


@pytest.mark.filterwarnings("ignore:.*has changed since")
@pytest.mark.parametrize("name", ALL)
def test_a_format_1_run_loads(name, tmp_path):
    folder = shutil.copytree(scripts.ROOT / "tests" / "format-1" / name, tmp_path / "run")
    with pytest.warns(UserWarning, match="stands in"):
        policy = Policy(folder)
    assert play(policy, policy.make_env()) == rows(folder, "eval/return_mean")[-1]["eval/return_mean"]


def test_a_gpu_run_loads_on_a_cpu(tmp_path, monkeypatch):
    monkeypatch.setattr(torch.serialization, "location_tag", lambda storage: "cuda:0")  # as a GPU saves them
    agent, config = trained("td3_mini"), tmp_path / "run" / "config.json"
    config.write_text(
        config.read_text().replace('"cpu"', '"cuda"').replace('"cudagraphs": false', '"cudagraphs": true')
    )
    assert Policy("run")(np.ones(3, np.float32)) == pytest.approx(2 * agent.greedy(torch.ones(3)).item())


def test_epsilon_is_the_share_of_random_actions():
    trained("dqn")
    obs = np.zeros((4000, 4), np.float32)
    assert (Policy("run", epsilon=0.5)(obs) != Policy("run")(obs)).mean() == pytest.approx(0.25, abs=0.04)


def test_evaluate_films_a_saved_run(tmp_path, capsys):
    train("td3_mini", "run", *toy("td3_mini"))
    cli.main(["evaluate", "run", "--episodes=2", "--video=film", "--sample"])
    assert "sampled return 3.0 +/- 0.0, 2 episodes" in capsys.readouterr().out
    assert next((tmp_path / "film").glob("*.mp4")).stat().st_size > 0


@pytest.mark.parametrize("command", ["evaluate", "export"])
@pytest.mark.parametrize("name", ["dqn", "dqn_mini"])
def test_a_folder_that_cannot_load_gets_one_line(name, command, tmp_path):
    def message(folder):
        with pytest.raises(SystemExit) as error:
            cli.main([command, folder])
        assert "\n" not in str(error.value)
        return str(error.value)

    trained(name)
    weights = next(tmp_path.glob("run/*.pt"))
    assert "is no run" in message("nowhere")
    weights.write_bytes(weights.read_bytes()[:999])
    assert "cut off" in message("run")
    weights.unlink()
    assert "has no checkpoint.pt or weights.pt" in message("run")
