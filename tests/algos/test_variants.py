"""Pixels and memory."""

import pytest
import torch
from helpers import assert_same, build, checkpoint, first_return, kept, on, refusal, rewritten, rows, toy, train

from briskrl.common.loading import load
from briskrl.policy.policy import Policy

PIXELS = ["ppo_atari", "dqn_atari"]


def test_a_million_transitions_take_7_gb():
    module = load("dqn_atari")
    replay = module.Replay(module.Args(device="meta"), (4, 84, 84))
    assert (replay.frames.nbytes + replay.rows.nbytes) / 1e9 == pytest.approx(7.1, abs=0.05)


@pytest.mark.parametrize("flags", [[], ["--no-async-envs"]])
def test_lives_and_signs_are_for_learning_and_whole_raw_games_for_the_log(flags):
    module = load("ppo_atari")
    rollouts = kept(module, "Rollout")
    module.learn = lambda *_: {}
    flags = [*flags, "--env-id=SpaceInvadersNoFrameskip-v4", "--hidden-sizes=8", "--num-envs=1", "--num-steps=1000"]
    train(module, "run", *flags, "--total-timesteps=1000", "--eval-episodes=0")
    game, (rollout,) = rows("run", "charts/episodic_return")[0], rollouts
    signs, ends = (x[: game["global_step"], 0] for x in (rollout.reward, rollout.terminated))
    assert set(signs) == {0, 1} and game["charts/episodic_return"] >= 5 * signs.sum()  # an invader pays 5 or more
    assert ends.sum() in (3, 4)  # three lives; the game may end some frames after the last is lost
    assert game["charts/episodic_length"] == game["global_step"]


@pytest.mark.parametrize("name", PIXELS)
def test_channels_first_and_last_train_alike(name, tmp_path):
    for last in (True, False):
        train(
            name,
            str(last),
            *toy(name),
            "--env-id=briskrl.simulators:Catch-v0",
            f'--env-kwargs={{"channels_last": {last:d}}}',
        )
    assert_same(checkpoint(tmp_path / "True")["agent"], checkpoint(tmp_path / "False")["agent"])


def test_an_env_that_redraws_one_array_gets_true_stacks():
    env = build("dqn_atari", *toy("dqn_atari", n=9))[1]
    env.reset()
    assert [env.step(0)[0] for _ in range(4)][-1][:, 0, 0].tolist() == [1, 2, 3, 4]


@pytest.mark.parametrize(
    "flags",
    [on("ALE/Backgammon-v5"), on("ale_py:Breakout-v4"), ["--env-id=ALE/Breakout-v5", '--env-kwargs={"mode": 4}']],
)
def test_the_usual_atari_ids_and_settings_train(flags):
    train("dqn_atari", "run", *toy("dqn_atari"), *flags, "--eval-episodes=0")
    assert checkpoint("run")["replay"]["frames"].shape[1:] == (1, 84, 84)


def test_memory_is_torch_s_lstm_and_resets():
    memory, reference = load("ppo_lstm").Memory(3, 5), torch.nn.LSTM(3, 5, batch_first=True)
    weights = [memory.input.weight, memory.recurrent.weight, memory.input.bias, torch.zeros(20)]
    reference.load_state_dict(dict(zip(reference.state_dict(), weights)))
    obs, h, c = torch.randn(1, 6, 3), torch.randn(1, 5), torch.randn(1, 5)
    wanted = torch.cat([reference(obs[:, :4], (h[None], c[None]))[0], reference(obs[:, 4:])[0]], dim=1)
    torch.testing.assert_close(memory.unroll(obs, torch.tensor([[1.0, 1, 1, 0, 1, 1]]), torch.stack([h, c], 1)), wanted)


@pytest.mark.parametrize("batched", [True, False])
def test_lstm_replays_its_rollout_and_bootstraps_from_the_episode_s_own_state(batched):
    module, seen = load("ppo_lstm"), []
    module.learn = lambda update, data, *_: seen.append(data) or {}
    flags = ["--num-envs=2", "--num-steps=8", "--seq-len=4", "--gamma=0.9", "--gae-lambda=1", "--total-timesteps=32"]
    agent = train(module, "run", *toy("ppo_lstm"), *flags, f"--batched-values={batched}")
    obs, goes_on, state, _, _, value, _, returns = seen[-1]  # this second rollout begins mid-episode, at t = 2
    whole = agent.memory.unroll(torch.arange(4.0).view(1, 4, 1), torch.ones(1, 4), torch.zeros(1, 2, 4))
    values, t = agent.critic(whole).flatten(), obs.flatten().long()  # of t = 0 to 3
    torch.testing.assert_close(value.flatten(), values[t])
    torch.testing.assert_close(returns.flatten()[t == 2], (1 + 0.9 * values[3]).expand(6))
    torch.testing.assert_close(agent.critic(agent.memory.unroll(obs, goes_on, state[:, 0])).flatten(), values[t])


def test_a_run_on_the_ale_s_threads_opens_and_resumes_without_them():
    flags = [*toy("ppo_atari"), "--env-id=Breakout-v4", '--env-kwargs={"max_num_frames_per_episode": 400}']
    train("ppo_atari", "run", *flags, "--async-envs")
    assert first_return(Policy("run")) == rows("run")[-1]["eval/return_mean"]
    train("ppo_atari", "run", "--resume", "--no-async-envs", "--total-timesteps=60")
    assert checkpoint("run")["global_step"] == 60


@pytest.mark.parametrize("name", PIXELS)
def test_frames_that_a_wrapper_has_scaled_are_refused(name, tmp_path):
    scaling = r"\g<0>    env = gym.wrappers.TransformObservation(env, lambda x: x / 255, None)\n"
    assert "uint8" in refusal(rewritten(name, tmp_path, (r"^    env = .*make_frames.*\n", scaling)), *toy(name))
