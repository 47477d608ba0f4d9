"""A loaded policy is an ordinary object, and never gives a wrong action without a word."""

import multiprocessing
import pickle
import shutil
import sys
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from helpers import ALL, on, rewritten, toy, train, wrapped

from briskrl import command as cli
from briskrl.common.errors import UserError
from briskrl.policy.policy import Policy

OBS = {"a": np.float32([1, 2]), "b": np.float32([3, 4]), "choice": 1}


def keyed():
    train("td3", "run", *toy("td3"), *on("toys:Keyed-v0"))
    return Policy("run")


def test_keys_in_another_order_are_named(monkeypatch):
    keyed()
    monkeypatch.setenv("KEYS", "ba")
    with pytest.raises(UserError, match=r"was Dict\('a'.* now Dict\('b'"):
        Policy("run")


@pytest.mark.parametrize(
    ("obs", "message"),
    [
        (OBS | {"choice": -1}, "obs.choice is -1"),
        (OBS | {"choice": 0.5}, "obs.choice holds fractions"),
        (OBS | {"a": np.full(2, np.nan)}, "obs.a holds a NaN"),
        (OBS | {"a": 1, "choice": OBS["a"]}, "obs.a has shape"),
        ({"a": OBS["a"], "choice": 1}, "obs has no 'b'"),
        ((OBS, {}), "Pass only the observation"),
    ],
)
def test_a_malformed_observation_is_refused_by_name(obs, message):
    with pytest.raises(UserError, match=message):
        keyed()(obs)


def test_a_list_is_a_batch_and_threads_keep_to_their_own_calls():
    policy = keyed()
    batch = [OBS | {"a": np.float32([i / 200, 0])} for i in range(1600)]
    singles = np.array([policy(obs) for obs in batch])
    assert policy(batch) == pytest.approx(singles, abs=1e-6) and len(np.unique(singles)) > 1000
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor(4) as pool:
            assert np.array_equal(list(pool.map(policy, batch, timeout=60)), singles)
    finally:
        sys.setswitchinterval(interval)


def test_a_worker_process_gets_the_same_actions_without_the_folder():
    train("ppo", "run", *toy("ppo"), *on("Pendulum-v1"))
    policy, obs = Policy("run"), np.float32([[1, 0, 3], [0, 1, -3]])
    shutil.rmtree("run")
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        assert pool.submit(policy, obs).result(120) == pytest.approx(policy(obs), abs=1e-7)


def test_an_lstm_forgets_only_the_envs_named_and_pickles_its_memory():
    train("ppo_lstm", "run", *toy("ppo_lstm", action="box"))
    policy, obs = Policy("run"), np.ones((3, 1))
    first = policy(obs)
    twin = pickle.loads(pickle.dumps(policy))
    second = twin(obs)
    assert abs(second - first).min() > 1e-7
    policy.reset([False, True, False])
    assert policy(obs) == pytest.approx(np.array([second[0], first[1], second[2]]), abs=1e-9)
    with pytest.raises(UserError, match="remembers 3 envs, and got 2"):
        policy(obs[:2])


def test_an_edited_or_missing_module_of_the_user_s_is_named(tmp_path, monkeypatch):
    name = "dqn"
    monkeypatch.setattr(sys, "path", [*sys.path])
    monkeypatch.delitem(sys.modules, "nets", raising=False)
    Path("nets.py").write_text("SCALE = 1\n")
    train(rewritten(name, tmp_path, (r"^import tyro\n", r"\g<0>import nets\n")), "run", *toy(name))
    Path("nets.py").write_text("SCALE = -1\n")
    with pytest.warns(UserWarning, match="nets.py has changed"):
        Policy("run")
    Path("nets.py").unlink()
    del sys.modules["nets"]
    with pytest.raises(UserError, match="needs the module nets"):
        Policy("run")


def test_a_cut_off_script_gets_one_line():
    keyed()
    Path("run/script.py").write_bytes(Path("run/script.py").read_bytes()[:5000])
    with pytest.raises(SystemExit, match=r"^error: [^\n]*cut off[^\n]*$"):
        cli.main(["evaluate", "run"])


def test_a_transform_under_a_time_limit_is_inside_the_policy(tmp_path):
    name = "td3"
    wrapper = "gym.wrappers.TimeLimit(gym.wrappers.TransformObservation(env, np.negative, None), 2)"
    agent = train(wrapped(name, tmp_path, wrapper), "run", *toy(name))
    assert Policy("run")(np.ones(1)) == pytest.approx(agent.actor(-torch.ones(1)).tolist(), abs=1e-6)


def test_export_refuses_a_wrapper_that_it_cannot_hold(tmp_path):
    wrapper = "gym.wrappers.FilterObservation(env, ['a'])"
    train(wrapped("td3", tmp_path, wrapper), "run", *toy("td3"), *on("toys:Keyed-v0"))
    with pytest.raises(SystemExit, match="^error: make_env changes observations"):
        cli.main(["export", "run"])


def test_export_writes_the_opset_asked_for_or_nothing():
    keyed()
    with pytest.raises(SystemExit, match="opset 3"):
        cli.main(["export", "run", "--opset=3", "--steps=2"])
    assert not Path("policy.onnx").exists()
    cli.main(["export", "run", "--opset=17", "--steps=2"])
    assert onnx.load("policy.onnx").opset_import[0].version == 17


@pytest.mark.parametrize("name", ALL)
@torch.no_grad()
def test_values_are_the_networks_own(name):
    with torch.enable_grad():
        agent = train(name, "run", *toy(name, **{"action": "uneven"} if name[:3] in ("sac", "td3") else {}))
    policy = Policy("run")
    obs, _ = policy.make_env().reset()
    obs = obs + 1
    x = torch.tensor(obs[None]) if "atari" in name else torch.ones(1, 1)
    if name.startswith("dqn"):
        assert policy.q_values(obs) == pytest.approx(agent.q(x)[0].tolist(), abs=1e-6)
    elif name.startswith("ppo"):
        if name == "ppo_lstm":
            x = agent.memory.step(x, torch.zeros(1, 2, 4))[:, 0]
        x = agent.features(x) if "atari" in name else x
        out, value = agent.actor(x), agent.critic(x)
        assert policy.probabilities(obs) == pytest.approx(out.softmax(-1)[0].tolist(), abs=1e-6)
        assert policy.value(obs) == pytest.approx(value.item(), abs=1e-6)
    else:
        wanted = agent.critics(x, torch.tensor([[0.5, -0.2]])).flatten().tolist()
        assert policy.q_values(obs, [0.75, -2]) == pytest.approx(wanted, abs=1e-6)
        assert policy.q_values(obs) == pytest.approx(policy.q_values(obs, policy(obs)), abs=1e-5)
    with pytest.raises(UserError, match="This policy has no"):
        (policy.q_values if name.startswith("ppo") else policy.value)(obs)


def test_a_value_is_in_the_env_s_units_of_reward():
    flags = ["--norm-reward", "--gamma=0.5", "--learning-rate=0.03", "--total-timesteps=1800", "--no-clip-vloss"]
    train("ppo", "run", *toy("ppo", end="terminated"), *flags)
    policy = Policy("run")
    assert policy.value(np.float64([[0], [1], [2]])) == pytest.approx([1.75, 1.5, 1], abs=0.1)
