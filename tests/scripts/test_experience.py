"""What is stored, what is logged, and how often training happens."""

import numpy as np
import pytest
import torch
from helpers import ALL, assert_same, build, checkpoint, launch, rows, toy, train

from bench import scripts

STEPPERS = ["--lean-envs", "--no-lean-envs", "--async-envs"]


@pytest.mark.parametrize("batched", [True, False])
@pytest.mark.parametrize("steps", [3, 7])
@pytest.mark.parametrize("end", ["truncated", "terminated", "both"])
def test_ppo_bootstraps_time_limits_only(end, steps, batched):
    flags = [f"--num-steps={steps}", "--num-envs=2", "--gamma=0.9", "--gae-lambda=1", f"--batched-values={batched}"]
    module, envs, agent = build("ppo", *toy("ppo", end=end), *flags)
    agent.critic.forward = lambda obs: 10 + obs[:, 0]
    rollout = module.Rollout(agent.args, agent, envs)
    rollout.collect(envs.vector.reset()[0])
    episode = [12.187, 12.43, 12.7] if end == "truncated" else [2.71, 1.9, 1]
    for returns in rollout.data.returns.view(steps, 2).T:
        assert returns.tolist() == pytest.approx((2 * episode + [1 + 0.9 * 11])[:steps])


@pytest.mark.parametrize("stepper", STEPPERS)
@pytest.mark.parametrize("name", ["sac", "td3", "dqn"])
def test_autoreset_stores_only_true_transitions(name, stepper, tmp_path):
    train(name, tmp_path, *toy(name), "--total-timesteps=9", stepper)
    stored = checkpoint(tmp_path)["replay"]["rows"]
    assert stored[:, [0, -2, -1]].tolist() == [[0, 1, 0], [1, 2, 0], [2, 3, 0]] * 3


@pytest.mark.parametrize("num_envs", [1, 3, 11])
@pytest.mark.parametrize("flush_every", [1, 25])
def test_replay_keeps_final_observations_across_the_wrap(num_envs, flush_every):
    module, envs, agent = build("dqn", *toy("dqn"), f"--num-envs={num_envs}", "--buffer-size=10")
    replay, obs = module.Replay(agent.args, envs.obs_space, envs.action_space), envs.vector.reset()[0]
    for step in range(1, 26):
        next_obs, _, terminated, _, new_obs = envs.step(action := np.zeros(num_envs, int))
        replay.add(obs, action, envs.count - np.arange(num_envs)[::-1], next_obs, terminated)
        obs = new_obs
        if step % flush_every == 0:
            replay.flush()
            batch = replay.sample(300)
            assert_same(batch.next_obs, batch.obs + 1)
            assert set(batch.reward.tolist()) == set(range(1, envs.count + 1)[-10:])


@pytest.mark.parametrize("stepper", STEPPERS)
@pytest.mark.parametrize("name", ALL)
def test_every_episode_is_logged_in_raw_reward(name, stepper, tmp_path):
    flags = ["--num-steps=9", "--norm-reward", "--num-minibatches=1"] if "ppo" in name else []
    flags += ["--seq-len=3"] * ("lstm" in name)
    train(name, tmp_path, *toy(name), "--num-envs=2", "--total-timesteps=18", stepper, *flags)
    episodes = rows(tmp_path, "charts/episodic_return")
    assert [(row["charts/episodic_return"], row["charts/episodic_length"]) for row in episodes] == [(3, 3)] * 6


def count_training(name, folder, *flags):
    module, updates, syncs = scripts.load(name), [], []
    module.Agent.update = lambda agent, replay, *branch: updates.append(branch) or {}
    module.polyak = lambda *_: syncs.append(1)
    train(module, folder, *toy(name), "--learning-starts=0", "--train-frequency=10", *flags)
    return updates, len(syncs)


def test_target_sync_has_its_own_clock(tmp_path):
    assert count_training("dqn", tmp_path, "--target-network-frequency=501", "--total-timesteps=10100")[1] == 20


@pytest.mark.parametrize("num_envs", [1, 3, 4, 7])
@pytest.mark.parametrize("name", ["sac", "td3", "dqn"])
@pytest.mark.quick("*-3")
def test_frequencies_count_env_steps(name, num_envs, tmp_path):
    updates, syncs = count_training(name, tmp_path, "--total-timesteps=8400", f"--num-envs={num_envs}")
    assert len(updates) == 840
    assert syncs == (16 if name == "dqn" else 0)
    assert name == "dqn" or sum(branch[0] for branch in updates) == (420 if name == "td3" else 840)


def test_random_actions_follow_epsilon(tmp_path):
    module, taken = scripts.load("dqn"), []
    step = module.Envs.step
    module.Envs.step = lambda envs, action: taken.append(action[0]) or step(envs, action)
    module.Agent.best_action = lambda agent, obs: (0 * obs).argmax(-1)
    train(module, tmp_path, *toy("dqn"), "--total-timesteps=16000", "--learning-starts=1e9", "--numpy-policy")
    shares = 1.5 * (np.reshape(taken, (4, -1)) != 0).mean(1)  # a third of the random actions are the greedy one
    assert shares == pytest.approx([0.7625, 0.2875, 0.05, 0.05], abs=0.04)


def test_kl_stop_skips_epochs(tmp_path):
    train("ppo", tmp_path, *toy("ppo"), "--target-kl=1e-12", "--learning-rate=0.01", "--update-epochs=9")
    assert checkpoint(tmp_path)["updates"] == 4 * 2


def test_fixed_temperature_stays(tmp_path):
    train("sac", tmp_path, *toy("sac"), "--no-autotune", "--alpha=0.3")
    assert rows(tmp_path, "losses/alpha")[-1]["losses/alpha"] == pytest.approx(0.3)


@pytest.mark.parametrize("name", ["sac", "ppo"])
@pytest.mark.quick("ppo")
def test_a_seed_fixes_the_run(name, tmp_path):
    flags = [*toy(name), "--env-id=Pendulum-v1", "--env-kwargs={}"]
    assert launch(name, *flags, "--run-dir=a").returncode == 0
    train(name, "b", *flags)
    train(name, "c", *flags, "--seed=2")
    a, b, c = (checkpoint(tmp_path / folder)["agent"] for folder in "abc")
    assert_same(a, b)
    assert not torch.equal(a["actor.net.0.weight"], c["actor.net.0.weight"])
