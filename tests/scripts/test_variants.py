"""Pixels and memory."""

import numpy as np
import pytest
import torch
from helpers import assert_same, build, checkpoint, edited, rows, toy, train

from bench import scripts

PIXELS = ["ppo_atari", "dqn_atari"]
BREAKOUT = ["--env-id=BreakoutNoFrameskip-v4", "--hidden-sizes=8"]


def assert_replay_rebuilds_the_env_s_stacks(flags, steps, random):
    module, envs, agent = build("dqn_atari", *flags)
    replay, obs = module.Replay(agent.args, envs.obs_space, envs.action_space), envs.vector.reset(seed=0)[0]
    truth, ends = {}, 0
    for step in range(1, steps + 1):
        action = random.integers(agent.num_actions, size=len(obs))
        next_obs, _, terminated, truncated, new_obs = envs.step(action)
        tags = len(truth) + np.arange(len(obs))  # stored as the reward, to tell which transition a sample is
        truth |= dict(zip(tags, zip(obs.copy(), action, tags, next_obs.copy(), terminated)))
        replay.add(obs, action, tags, next_obs, terminated, terminated | truncated)
        obs, ends = new_obs, ends + (terminated | truncated).sum()
        if step == steps // 2:  # through a checkpoint, which ends every episode
            state, replay = replay.state_dict(), module.Replay(agent.args, envs.obs_space, envs.action_space)
            replay.load_state_dict(state)
            obs = envs.vector.reset(seed=1)[0]
        replay.flush()
        for sample in zip(*replay.sample(16)):
            assert all(map(np.array_equal, sample, truth[int(sample[2])]))
    assert ends and replay.count > len(replay.rows)
    assert replay.span[1] >= len(replay.rows) // 2


@pytest.mark.parametrize("seed", range(12))
def test_replay_rebuilds_stacks(seed):
    random = np.random.default_rng(seed)
    flags = [f"--num-envs={random.integers(1, 5)}", f"--frame-stack={random.integers(1, 5)}"]
    flags += [f"--buffer-size={random.integers(5, 40)}", "--env-id=toys:Noise-v0", "--hidden-sizes=8"]
    assert_replay_rebuilds_the_env_s_stacks(flags, 60, random)


def test_replay_rebuilds_the_ale_s_stacks():
    flags = [*BREAKOUT, "--num-envs=2", "--buffer-size=50", "--env-kwargs={'max_num_frames_per_episode': 90}"]
    assert_replay_rebuilds_the_env_s_stacks(flags, 70, np.random.default_rng(0))


def test_a_million_transitions_take_7_gb(monkeypatch):
    module, envs, agent = build("dqn_atari", *BREAKOUT)
    monkeypatch.setattr(module, "allocate", lambda shape, dtype, _: torch.empty(shape, dtype=dtype, device="meta"))
    replay = module.Replay(agent.args, envs.obs_space, envs.action_space)
    assert (replay.frames.nbytes + replay.rows.nbytes) / 1e9 == pytest.approx(7.1, abs=0.05)


def test_lives_and_signs_are_for_learning_and_whole_raw_games_for_the_log():
    module, envs, agent = build("dqn_atari", "--env-id=SpaceInvadersNoFrameskip-v4", "--hidden-sizes=8")
    rules, games, learned, random = module.AtariRules(agent.args, envs), [], [], np.random.default_rng(0)
    envs.log = games.append
    envs.vector.reset(seed=0)
    while not games:
        _, reward, terminated, _, _ = envs.step(random.integers(6, size=1))
        learned.append([reward, *rules(reward, terminated)])
    raw, clipped, ends = np.array(learned)[..., 0].T
    assert games == [{"charts/episodic_return": raw.sum(), "charts/episodic_length": len(raw)}]
    assert raw.max() >= 5 and clipped.max() == 1
    assert ends.sum() in (3, 4)  # three lives; the game may end some frames after the last is lost


@pytest.mark.parametrize("name", PIXELS)
def test_channels_first_and_last_train_alike(name, tmp_path):
    for last in (True, False):
        train(name, str(last), *toy(name), "--env-id=bench.envs:Catch-v0", f"--env-kwargs={{'channels_last': {last}}}")
    assert_same(checkpoint(tmp_path / "True")["agent"], checkpoint(tmp_path / "False")["agent"])


@pytest.mark.parametrize("name", PIXELS)
def test_pong_updates_saves_and_resumes(name, tmp_path):
    train(name, tmp_path, *toy(name), "--env-id=PongNoFrameskip-v4", "--env-kwargs={}", "--eval-max-steps=5")
    train(name, tmp_path, "--resume", "--total-timesteps=96")
    assert checkpoint(tmp_path)["updates"] == (32 if "ppo" in name else 42)
    assert [row["global_step"] for row in rows(tmp_path, "eval/return_mean")] == [48, 96]


@pytest.mark.parametrize("name", PIXELS)
def test_an_env_that_redraws_one_array_gets_true_stacks(name):
    envs = build(name, *toy(name, n=9))[1]
    envs.vector.reset()
    assert [envs.step(np.zeros(1, int))[0] for _ in range(4)][-1][0, :, 0, 0].tolist() == [1, 2, 3, 4]


@pytest.mark.parametrize(
    ("flags", "native"),
    [
        (["--env-id=ALE/Backgammon-v5"], True),
        (["--env-id=Breakout-v4"], True),
        (["--env-id=ALE/Breakout-v5", "--env-kwargs={'mode': 4, 'difficulty': 1}"], False),
    ],
)
def test_the_usual_atari_ids_and_settings_train(flags, native, tmp_path, capfd):
    train("dqn_atari", tmp_path, *toy("dqn_atari"), "--env-kwargs={}", *flags, "--eval-max-steps=3")
    assert checkpoint(tmp_path)["replay"]["frames"].shape[1:] == (1, 84, 84)
    assert ("step through make_env" not in capfd.readouterr().err) == native


def test_training_uses_a_wrapper_added_to_an_atari_make_env(tmp_path):
    line = "    env = gym.wrappers.FrameStackObservation("
    script = edited("dqn_atari", tmp_path, (line, f"    env = gym.wrappers.TransformReward(env, lambda r: -7)\n{line}"))
    train(script, "run", *toy("dqn_atari"), *BREAKOUT, "--env-kwargs={}", "--no-clip-reward", "--eval-episodes=0")
    assert checkpoint(tmp_path / "run")["replay"]["rows"][:, -2].tolist() == [-7] * 48


def test_breakout_ends_for_a_policy_that_never_fires():
    module, _, agent = build("dqn_atari", *BREAKOUT)
    with module.make_env(agent.args) as env:
        env.reset(seed=0)
        _, _, terminated, _, info = next(out for out in (env.step(0) for _ in range(1000)) if out[2])
    assert terminated and info["lives"] == 0


def test_memory_is_torch_s_lstm_and_resets():
    memory, reference = scripts.load("ppo_lstm").Memory(3, 5), torch.nn.LSTM(3, 5, batch_first=True)
    weights = [memory.input.weight, memory.recurrent.weight, memory.input.bias, torch.zeros(20)]
    reference.load_state_dict(dict(zip(reference.state_dict(), weights)))
    obs, h, c = torch.randn(1, 6, 3), torch.randn(1, 5), torch.randn(1, 5)
    wanted = torch.cat([reference(obs[:, :4], (h[None], c[None]))[0], reference(obs[:, 4:])[0]], dim=1)
    torch.testing.assert_close(memory.unroll(obs, torch.tensor([[0.0, 0, 0, 0, 1, 0]]), h, c), wanted[0])


@pytest.mark.parametrize("batched", [True, False])
def test_lstm_replays_its_rollout_and_bootstraps_from_the_episode_s_own_state(batched):
    flags = ["--num-envs=2", "--num-steps=8", "--seq-len=4", "--gamma=0.9", "--gae-lambda=1"]
    module, envs, agent = build("ppo_lstm", *toy("ppo_lstm"), *flags, f"--batched-values={batched}")
    rollout = module.Rollout(agent.args, agent, envs)
    rollout.collect(rollout.collect(envs.vector.reset()[0]))  # the second begins mid-episode, at t = 2
    data, zero = rollout.data, torch.zeros(1, 4)
    values = agent.critic(agent.memory.unroll(torch.arange(4.0).view(1, 4, 1), zero, zero, zero))  # of t = 0 to 3
    t = data.obs.flatten().long()
    torch.testing.assert_close(data.value.flatten(), values[t])
    torch.testing.assert_close(data.returns.flatten()[t == 2], (1 + 0.9 * values[3]).expand(6))
    replayed = agent.memory.unroll(data.obs, data.first, data.h[:, 0], data.c[:, 0])
    torch.testing.assert_close(agent.critic(replayed), values[t])
