"""load, evaluate and export hand over the policy that was trained."""

import os

import gymnasium as gym
import numpy as np
import onnxruntime
import pytest
import torch
from helpers import ALL, on, rows, toy, train, wrapped

from briskrl import command as cli
from briskrl.common.errors import UserError
from briskrl.policy.policy import Policy

TASKS = {"dqn": "CartPole-v1"} | dict.fromkeys(["ppo_atari", "dqn_atari"], "briskrl.simulators:Catch-v0")


def trained(name, script=None):
    return train(script or name, "run", *toy(name), *on(TASKS.get(name, "Pendulum-v1")))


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
    assert f"greedy return {logged:.5g} " in capsys.readouterr().out


@pytest.mark.parametrize("name", ALL)
@pytest.mark.quick("dqn", "ppo", "ppo_lstm")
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
        ("dqn", {"obs": "tuple", "action": "offset"}),
        ("ppo", {"action": "uneven", "offset": 101_325}),
    ],
)
def test_flattening_and_action_units_are_inside_the_policy_and_its_export(name, kwargs, capsys):
    train(name, "run", *toy(name, **kwargs))
    policy = Policy("run")
    assert play(policy, gym.make("toys:Counter-v0", **kwargs)) == 3  # the env asserts its space
    cli.main(["export", "run", "--steps=20"])
    assert "acted as the policy does for 20 steps" in capsys.readouterr().out


def test_an_edited_env_is_followed_by_load_and_fails_the_export(tmp_path):
    trained("td3", wrapped("td3", tmp_path, "gym.wrappers.TransformObservation(env, np.negative, None)"))
    assert play(Policy("run"), gym.make("Pendulum-v1")) == pytest.approx(rows(tmp_path / "run")[-1]["eval/return_mean"])
    with pytest.raises(SystemExit, match="changes observations or actions with a wrapper"):
        cli.main(["export", "run"])
    assert not (tmp_path / "policy.onnx").exists()


def test_an_atari_policy_names_and_offers_its_env():
    train("ppo_atari", "run", *toy("ppo_atari"), "--env-id=ALE/Pong-v5", "--env-kwargs={}", "--eval-episodes=0")
    policy = Policy("run")
    assert {"AtariPreprocessing", "FrameStackObservation"} < {*policy.wrappers}
    assert policy(policy.make_env().reset()[0]) in range(6)
    with pytest.raises(UserError, match="policy.make_env"):
        policy(gym.make("ALE/Pong-v5").reset()[0])


@pytest.mark.parametrize("name", ["sac", "ppo_lstm"])
def test_the_suffix_picks_the_kind_of_file(name):
    trained(name)
    with pytest.raises(SystemExit, match="End it in .onnx, or in .pt2"):
        cli.main(["export", "run", "--out=p.pt"])
    cli.main(["export", "run", "--out=p.pt2", "--steps=5"])
    obs, state = torch.randn(5, 3), [torch.zeros(5, 4)] * 2 * ("lstm" in name)
    action, *_ = torch.export.load("p.pt2").module()(obs, *state)
    assert action.detach().numpy() == pytest.approx(Policy("run")(obs.numpy()), abs=1e-5)
    assert sorted(os.listdir()) == ["p.pt2", "run"]


def test_a_gpu_run_loads_on_a_cpu(tmp_path, monkeypatch):
    monkeypatch.setattr(torch.serialization, "location_tag", lambda storage: "cuda:0")  # as a GPU saves them
    agent, config = trained("td3"), tmp_path / "run" / "config.json"
    config.write_text(
        config.read_text().replace('"cpu"', '"cuda"').replace('"cudagraphs": false', '"cudagraphs": true')
    )
    assert Policy("run")(np.ones(3, np.float32)) == pytest.approx(2 * agent.greedy(torch.ones(3)).item())


def test_epsilon_is_the_share_of_random_actions():
    trained("dqn")
    obs = np.zeros((4000, 4), np.float32)
    assert (Policy("run", epsilon=0.5)(obs) != Policy("run")(obs)).mean() == pytest.approx(0.25, abs=0.04)


def test_evaluate_films_a_saved_run(tmp_path, capsys):
    train("td3", "run", *toy("td3"))
    cli.main(["evaluate", "run", "--episodes=2", "--video=film", "--sample"])
    assert "sampled return 3 +/- 0, 2 episodes" in capsys.readouterr().out
    assert next((tmp_path / "film").glob("*.mp4")).stat().st_size > 0


@pytest.mark.parametrize("command", ["evaluate", "export"])
def test_a_folder_that_cannot_load_gets_one_line(command, tmp_path):
    def message(folder):
        with pytest.raises(SystemExit) as error:
            cli.main([command, folder])
        assert "\n" not in str(error.value)
        return str(error.value)

    trained("dqn")
    (tmp_path / "run/checkpoint.pt").unlink()
    weights = tmp_path / "run/weights.pt"
    assert "is no run" in message("nowhere")
    weights.write_bytes(weights.read_bytes()[:999])
    assert "cut off" in message("run")
    weights.unlink()
    assert "has no checkpoint.pt or weights.pt" in message("run")
