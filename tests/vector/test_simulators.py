"""Each adapter gives its simulator's true transitions. A test skips without that simulator's extra."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from helpers import launch, rows, train

from bench import evaluate, scripts


def envs(name, count, **kwargs):
    module = scripts.load("ppo_vector")
    made = module.make_env(module.Args(env_id=f"bench.simulators:{name}", num_envs=count, env_kwargs=kwargs))
    made.reset(seed=1)
    return made


def test_the_pendulums_are_gymnasium_s():
    ours, theirs = envs("torch/Pendulum-v1", 3), gym.make("Pendulum-v1")
    theirs.reset()
    for action in torch.linspace(-3, 3, 200):
        theirs.unwrapped.state = np.array([ours.env.angle[1], ours.env.speed[1]], float)
        next_obs, *outcome, _ = (x[1].tolist() for x in ours.step(action.expand(3, 1)))
        obs, *wanted, _ = theirs.step(action[None].numpy())
        assert [*next_obs, *outcome] == pytest.approx([*obs, *wanted], abs=1e-3)
    assert ours.episodes()["charts/episodic_length"] == 200


def test_envpool_s_cartpole_ends_on_the_pole_s_fall_and_repeats_with_its_seed():
    pytest.importorskip("envpool")
    pool, falls = envs("envpool/CartPole-v1", 4), 0
    assert pool.obs.equal(envs("envpool/CartPole-v1", 4).obs) and len(pool.obs.unique(dim=0)) == 4
    for _ in range(40):
        obs = pool.obs.clone()
        next_obs, _, terminated, _, real = pool.step(torch.ones(4, dtype=torch.long))
        assert next_obs[real, 0] == pytest.approx(obs[real, 0] + 0.02 * obs[real, 1], abs=1e-6)
        assert terminated.equal(next_obs[:, 2].abs() > 0.2095)
        falls += terminated.sum().item()
    episodes = pool.episodes()
    assert episodes["charts/episodes"] == falls >= 12
    assert episodes["charts/episodic_return"] == episodes["charts/episodic_length"]


def test_sac_trains_and_is_evaluated_on_envpool_s_half_cheetah(tmp_path):
    pytest.importorskip("envpool")
    flags = ["--env-id=bench.simulators:envpool/HalfCheetah-v4", '--env-kwargs={"max_episode_steps": 10}']
    train("sac_vector", "run", *flags, "--num-envs=4", "--learning-starts=40", "--total-timesteps=88")
    (row,) = rows(tmp_path / "run")
    assert (row["charts/episodes"], row["charts/episodic_length"]) == (8, 10)
    returns = evaluate.SavedRun("run").evaluate(4)
    assert returns == evaluate.SavedRun("run").evaluate(4) and len({*returns}) == 4


def test_playground_keeps_the_final_observation_and_tells_a_time_limit():
    pytest.importorskip("mujoco_playground")
    short, long = (envs("playground/CartpoleBalance", 2, episode_length=n) for n in (3, 9))
    first = short.obs.clone()
    for _ in range(3):
        final, _, terminated, truncated, real = short.step(torch.ones(2, 1))
        long.step(torch.ones(2, 1))
    assert (truncated & real & ~terminated).all() and short.obs.equal(first) and not final.equal(first)
    torch.testing.assert_close(final, long.obs)


def test_a_missing_simulator_names_its_extra(tmp_path):
    (tmp_path / "envpool.py").write_text("raise ModuleNotFoundError")
    env = {"PYTHONPATH": f"{tmp_path}:{scripts.ROOT}"}
    result = launch("ppo_vector", "--env-id=bench.simulators:envpool/CartPole-v1", env=env)
    assert result.returncode == 1 and "[envpool]" in result.stderr and "Traceback" not in result.stderr
