"""What is stored, and how often training happens."""

import numpy as np
import pytest
from helpers import assert_same, build, checkpoint, column, toy, train

from briskrl.common.loading import load


@pytest.mark.parametrize("batched", [True, False])
@pytest.mark.parametrize("end", ["truncated", "terminated", "both"])
def test_ppo_bootstraps_time_limits_only(end, batched):
    module, seen = load("ppo"), []
    learn, mlp = module.learn, module.mlp
    module.learn = lambda update, data, *more: seen.append(data[-1].clone()) or learn(update, data, *more)

    def valued(*sizes, gain):
        net = mlp(*sizes, gain=gain)
        if gain == 1:
            net.forward = lambda obs: 10 + obs
        return net

    module.mlp = valued
    flags = ["--num-steps=7", "--num-envs=2", "--gamma=0.9", "--gae-lambda=1", f"--batched-values={batched}"]
    train(module, "run", *toy("ppo", end=end), *flags, "--total-timesteps=14")
    episode = [12.187, 12.43, 12.7] if end == "truncated" else [2.71, 1.9, 1]
    assert seen[0].view(7, 2).T.tolist() == [pytest.approx(2 * episode + [1 + 0.9 * 11])] * 2


@pytest.mark.parametrize("end", ["truncated", "terminated"])
@pytest.mark.parametrize("name", ["td3", "dqn"])
def test_only_true_transitions_are_stored(name, end):
    train(name, "run", *toy(name, end=end), "--total-timesteps=9")
    stored = checkpoint("run")["replay"]["rows"]
    assert stored[:, [0, -2, -1]].tolist() == [[0, 1, 0], [1, 2, 0], [2, 3, end == "terminated"]] * 3


def test_the_replay_holds_the_latest_rows_across_its_wrap():
    module, _, agent = build("dqn", *toy("dqn"), "--buffer-size=10", "--train-frequency=1")
    replay = module.Replay(agent.args, 1, 1)
    for step in range(1, 26):
        replay.add(np.full(1, step), 0, step, np.full(1, step + 1), False)
        obs, _, reward, next_obs, _ = replay.sample(300)
        assert_same(next_obs, obs + 1)
        assert set(reward.flatten().tolist()) == set(range(1, step + 1)[-10:])


@pytest.mark.parametrize(("name", "actor_updates", "syncs"), [("sac", 200, 0), ("td3", 100, 0), ("dqn", 0, 3)])
def test_frequencies_count_env_steps(name, actor_updates, syncs):
    module, updates, synced = load(name), [], []
    module.Agent.update = lambda agent, replay, *branch: updates.append(branch) or {}
    module.polyak = lambda *_: synced.append(1)
    flags = ["--learning-starts=0", "--train-frequency=10", "--total-timesteps=2000"]
    train(module, "run", *toy(name), *flags, *["--target-network-frequency=501"] * (name == "dqn"))
    assert (len(updates), sum(any(branch[:1]) for branch in updates), len(synced)) == (200, actor_updates, syncs)


def test_random_actions_follow_epsilon():
    module = load("dqn")
    module.Agent.greedy = lambda agent, obs: (0 * obs).argmax(-1)
    train(module, "run", *toy("dqn"), "--total-timesteps=16000", "--learning-starts=1e9", "--buffer-size=16000")
    taken = checkpoint("run")["replay"]["rows"][:, 1].view(4, -1)
    shares = 1.5 * (taken != 0).float().mean(1)  # a third of the random actions are the greedy one
    assert shares.tolist() == pytest.approx([0.7625, 0.2875, 0.05, 0.05], abs=0.04)


def test_kl_stop_skips_epochs():
    agent = train("ppo", "run", *toy("ppo"), "--target-kl=1e-12", "--learning-rate=0.01", "--update-epochs=9")
    assert agent.optimizer.bias1.item() == pytest.approx(1 - 0.9 ** (4 * 2))


def test_a_fixed_temperature_stays_whatever_the_weights_came_with():
    train("sac", "tuned", *toy("sac"))
    train("sac", "run", *toy("sac"), "--no-autotune", "--alpha=0.3", "--init-from=tuned")
    assert column("run", "losses/alpha") == pytest.approx([0.3])
