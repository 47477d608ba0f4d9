"""Each adapter gives its simulator's true transitions. A test skips without that simulator's extra."""

import importlib.util
import types

import gymnasium as gym
import imageio
import numpy as np
import pytest
import torch
from helpers import benchmark, column, launch, recipe, rows, train

import briskrl
from briskrl import command as cli
from briskrl.common.loading import HOME as ROOT
from briskrl.common.loading import load


def envs(name, count, **kwargs):
    module = load("ppo_vector")
    args = module.Args(env_id=f"briskrl.simulators:{name}", num_envs=count, env_kwargs=kwargs)
    made = module.Envs(module.make_env(args), args)
    made.reset(seed=1)
    return made


def summary(made):
    return made.tally.summary(types.SimpleNamespace(step=0, episodes=[]), 10**9)


def test_the_pendulums_are_gymnasium_s():
    ours, theirs = envs("torch/Pendulum-v1", 3), gym.make("Pendulum-v1")
    theirs.reset()
    for action in torch.linspace(-3, 3, 200):
        theirs.unwrapped.state = np.array([ours.env.angle[1], ours.env.speed[1]], float)
        next_obs, *outcome, _ = (x[1].tolist() for x in ours.step(action.expand(3, 1)))
        obs, *wanted, _ = theirs.step(action[None].numpy())
        assert [*next_obs, *outcome] == pytest.approx([*obs, *wanted], abs=1e-3)
    assert summary(ours)["charts/episodic_length"] == 200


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
    episodes = summary(pool)
    assert episodes["charts/episodes"] == falls >= 12
    assert episodes["charts/episodic_return"] == episodes["charts/episodic_length"]


def test_sac_trains_and_is_evaluated_on_envpool_s_half_cheetah(tmp_path, capsys):
    pytest.importorskip("envpool")
    flags = ["--env-id=briskrl.simulators:envpool/HalfCheetah-v4", '--env-kwargs={"max_episode_steps": 10}']
    train("sac_vector", "run", *flags, "--num-envs=4", "--learning-starts=40", "--total-timesteps=88")
    (row,) = rows(tmp_path / "run", "charts/episodes")
    assert (row["charts/episodes"], row["charts/episodic_length"]) == (8, 10)
    returns = briskrl.SavedRun("run").evaluate(4)
    assert returns == briskrl.SavedRun("run").evaluate(4) and len({*returns}) == 4
    cli.main(["evaluate", "run", "--env-id=HalfCheetah-v4", "--episodes=1", "--max-steps=10"])
    assert "1 episodes" in capsys.readouterr().out


def test_an_envpool_run_is_filmed():
    pytest.importorskip("envpool")
    train("ppo_vector", "run", "--env-id=briskrl.simulators:envpool/CartPole-v1", "--total-timesteps=8192")
    cli.main(["evaluate", "run", "--video=film", "--episodes=1"])
    frames = imageio.mimread("film/rl-video-episode-0.mp4", memtest=False)
    assert len(frames) == briskrl.SavedRun("run").evaluate(1)[0] and (frames[0] != frames[-1]).any()


def test_playground_keeps_the_final_observation_and_tells_a_time_limit():
    pytest.importorskip("mujoco_playground")
    short, long = (envs("playground/CartpoleBalance", 2, episode_length=n) for n in (3, 9))
    first = short.obs.clone()
    for _ in range(3):
        final, _, terminated, truncated, real = short.step(torch.ones(2, 1))
        long.step(torch.ones(2, 1))
    assert (truncated & real & ~terminated).all()
    torch.testing.assert_close(final, long.obs)
    assert not short.obs.equal(first) and short.obs.sub(first).abs().max() < 0.3  # a fresh start


def test_playground_repeats_actions_as_its_config_says():
    pytest.importorskip("mujoco_playground")
    once, twice = (envs("playground/CartpoleBalance", 2, action_repeat=n) for n in (1, 2))
    reward = sum(once.step(torch.ones(2, 1))[1].clone() for _ in range(2))
    torch.testing.assert_close([twice.step(torch.ones(2, 1))[1], twice.obs], [reward, once.obs])


def test_the_real_maniskill_trains_resumes_is_evaluated_and_exports(tmp_path):
    if not importlib.util.find_spec("mani_skill"):
        pytest.skip("needs mani_skill, and a Vulkan driver")
    script = recipe("maniskill", tmp_path)
    flags = ["--env-id=PickCube-v1", "--num-envs=1", '--env-kwargs={"render_backend": "none"}', "--eval-episodes=2"]
    for steps in (128, 256):
        result = launch(script, *flags, "--eval-every=64", f"--total-timesteps={steps}", "--run-dir=run", "--resume")
        assert f"from step {steps - 128}" in result.stdout and result.returncode == 0, result.stderr
    assert {*column("run", "charts/episodic_length")} == {50} and column("run", "eval/success_rate") == [0] * 4
    said = benchmark("evaluate", "run").stdout
    assert f"return {column('run', 'eval/return_mean')[-1]:.5g} " in said and "success rate 0.00" in said
    assert "acted as the policy does" in benchmark("export", "run", "--steps=60").stdout


def test_a_missing_simulator_names_its_extra(tmp_path):
    (tmp_path / "envpool.py").write_text("raise ModuleNotFoundError")
    env = {"PYTHONPATH": f"{tmp_path}:{ROOT}"}
    result = launch("ppo_vector", "--env-id=briskrl.simulators:envpool/CartPole-v1", env=env)
    assert result.returncode == 1 and "[envpool]" in result.stderr and "Traceback" not in result.stderr


@pytest.mark.parametrize("impl", ["jax", "warp"])
def test_playground_restarts_only_the_env_that_terminates(impl, monkeypatch):
    pytest.importorskip("mujoco_playground")
    from mujoco_playground._src.dm_control_suite.cartpole import Balance

    def falling(sim, state, action, step=Balance.step):
        state = step(sim, state, action)
        return state.replace(done=(state.data.qvel[0] > 0.5).astype(state.done.dtype))

    monkeypatch.setattr(Balance, "step", falling)
    made, ends = envs("playground/CartpoleBalance", 2, impl=impl), 0
    for _ in range(20):
        final, _, terminated, truncated, real = made.step(torch.tensor([[1.0], [0.0]]))
        assert real.all() and not truncated.any() and terminated.equal(final[:, 3] > 0.5)  # the cart's speed
        assert made.obs[1].equal(final[1]) and (made.obs[0, 3].abs() < 0.05 or not terminated[0])
        ends += terminated[0]
    assert ends >= 3


def test_playground_s_physics_is_float32_unless_asked_and_never_silently_on_the_cpu(monkeypatch):
    pytest.importorskip("mujoco_playground")
    import jax

    monkeypatch.delenv("JAX_PLATFORMS", raising=False)
    for precision, wanted in [("highest", "float32"), ("high", "tensorfloat32")]:
        monkeypatch.setattr(torch, "get_float32_matmul_precision", lambda precision=precision: precision)
        made, seen = gym.make_vec("briskrl.simulators:playground/CartpoleBalance", 2), []
        made.sim.reset = lambda key, seen=seen: seen.append(jax.config.jax_default_matmul_precision) or key
        made.start(jax.random.PRNGKey(0))
        assert seen == [wanted]
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    with pytest.raises(gym.error.DependencyNotInstalled, match="playground-cuda"):
        gym.make_vec("playground/CartpoleBalance", 2)


def test_envpool_has_every_task_that_is_listed_and_declares_the_size_that_it_draws():
    envpool = pytest.importorskip("envpool")
    pool = gym.make_vec("briskrl.simulators:envpool/Hopper-v4", 1, from_pixels=True, render_width=64, render_height=64)
    assert pool.single_observation_space.shape[-2:] == (64, 64)
    assert {spec.id[8:] for spec in gym.registry.values() if spec.namespace == "envpool"} <= {*envpool.list_all_envs()}
