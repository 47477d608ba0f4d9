"""The games in the ALE's threads and in Python, their protocols, and the replay of frames."""

import json
import shutil
from unittest import mock

import gymnasium as gym
import imageio
import numpy as np
import pytest
import torch
from helpers import checkpoint, column, faults, kept, recipe, refusal, rewritten, toy, train

from briskrl import command as cli
from briskrl.common.loading import HOME as ROOT
from briskrl.common.loading import load
from briskrl.policy.policy import Policy

DQN = load("dqn_atari")


def games(env_id="BreakoutNoFrameskip-v4", module=DQN, **flags):
    envs = module.open_envs(module.Args(env_id=env_id, **flags), module.Run())
    envs.reset(seed=1)
    return envs


def step(envs, action):
    envs.send(np.array(action))
    return envs.receive()


def on(game, **kwargs):
    return [f"--env-id={game}", f"--env-kwargs={json.dumps(kwargs)}"]


@pytest.mark.parametrize(
    ("game", "flags"),
    [
        ("Breakout", {"fire_after": 5, "frame_skip": 8}),
        ("Breakout", {"fire_after": 1, "frame_skip": 3, "env_kwargs": {"max_num_frames_per_episode": 400}}),
        ("SpaceInvaders", {"frame_stack": 2, "frame_skip": 8}),
    ],
)
def test_the_threads_give_python_s_frames_rewards_ends_and_presses(game, flags):
    both = [games(f"{game}NoFrameskip-v4", num_envs=2, noop_max=0, async_envs=on, **flags) for on in (False, True)]
    assert [type(envs).__name__ for envs in both] == ["InTurn", "InThreads"]
    random, ends, paid, games_over = np.random.default_rng(0), 0, 0, 0
    for _ in range(330):
        action = random.choice([0, 2, 3], 2)  # never FIRE, so a ball is in play only after a press of ours
        assert np.array_equal(both[0].obs, both[1].obs)
        (*python, python_rows), (*threads, thread_rows) = (step(envs, action) for envs in both)
        assert all(map(np.array_equal, python, threads)) and python_rows.keys() == thread_rows.keys()
        assert all(python_rows[i].items() >= row.items() for i, row in thread_rows.items())
        ends, paid, games_over = (
            ends + (python[2] | python[3]).sum(),
            paid + python[1].sum(),
            games_over + len(python_rows),
        )
    assert ends > games_over > 0 and (paid > 0 or game == "Breakout")


def test_no_ops_are_0_to_the_flag_both_ways():
    env = DQN.make_env(DQN.Args(noop_max=2))
    env.reset(seed=0)
    in_python = {env.reset() and env.unwrapped.ale.getEpisodeFrameNumber() for _ in range(20)}
    threads = games("PongNoFrameskip-v4", noop_max=2).games
    assert in_python == {threads.reset()[1]["episode_frame_number"].item() for _ in range(20)} == {0, 1, 2}
    assert "autoreset_mode" not in gym.vector.VectorEnv.metadata


@pytest.mark.parametrize(("fire_after", "presses"), [(0, []), (1, [1, 101, 201]), (100, [100, 200])])
def test_fire_is_pressed_as_the_flag_says_and_again_until_the_game_pays(fire_after, presses):
    env = DQN.make_env(DQN.Args(env_id="ALE/Breakout-v5", fire_after=fire_after))
    env.reset(seed=0)
    press, watch = env.get_wrapper_attr("press"), env.get_wrapper_attr("watch")
    assert [i for i in range(1, 250) if press(0) == 1] == presses
    watch(1.0, new_life=False)
    assert not any(press(0) for _ in range(300))


def test_breakout_ends_for_a_policy_that_never_fires_though_most_presses_are_swallowed():
    envs = games("ALE/Breakout-v5", num_envs=2, env_kwargs={"repeat_action_probability": 0.8})
    over = set()
    assert any(over.update(step(envs, [0, 0])[-1]) or len(over) == 2 for _ in range(3000))


@pytest.mark.parametrize("flags", [{"frame_skip": 3}, {"env_kwargs": {"frameskip": 3}}])
def test_the_frame_skip_is_the_one_given(flags):
    env = DQN.make_env(args := DQN.Args(env_id="ALE/Pong-v5", noop_max=0, **flags))
    env.reset()
    assert env.step(0)[-1]["episode_frame_number"] == args.frame_skip == 3


def test_a_time_limit_counts_steps(capsys):
    train("dqn_atari", "run", *toy("dqn_atari"), *on("ALE/Pong-v5", max_episode_steps=20), "--train-frequency=99")
    assert column("run", "charts/episodic_length") == [20, 20] and "--no-async-envs" in capsys.readouterr().out


def test_continuous_actions_train():
    flags = [*toy("ppo_atari"), *on("ALE/Pong-v5", continuous=True), "--eval-max-steps=2", "--total-timesteps=12"]
    assert train("ppo_atari", "run", *flags).log_std.abs().sum() > 0


@pytest.mark.parametrize(
    "edit",
    [
        (r"^    env = make_frames.*\n", r"\g<0>    env = gym.wrappers.TransformAction(env, lambda a: 0, None)\n"),
        (r"noop_max=0, ", "noop_max=0, terminal_on_life_loss=True, "),
        (r"noop_max=0, ", "noop_max=0, grayscale_obs=False, "),
        (r'padding_type="zero"', 'padding_type="reset"'),
    ],
)
def test_an_edited_game_is_played_in_python_and_the_run_says_so(edit, tmp_path, capsys):
    envs = games(module=load(rewritten("dqn_atari", tmp_path, edit)))
    assert type(envs).__name__ == "InTurn" and "as under --no-async-envs" in capsys.readouterr().out


@pytest.mark.parametrize("name", ["dqn_atari", "ppo_atari"])
def test_check_compares_the_threads_with_python(name, tmp_path):
    flags = ["--env-id=ALE/Breakout-v5", "--hidden-sizes=8", "--num-envs=2"]
    flags += ["--batch-size=2"] if "dqn" in name else ["--num-steps=4", "--update-epochs=1"]
    assert faults(name, flags, "baseline+async_envs", updates=8) == []
    wrong = rewritten(name, tmp_path, (r'frameskip=setting\("frame_skip"\)', "frameskip=2"))
    assert "differs" in faults(wrong, flags, "baseline+async_envs", updates=8)[0]


def test_a_film_shows_the_brighter_of_two_frames_in_real_time():
    flags = [*toy("dqn_atari"), *on("ALE/Asteroids-v5"), "--total-timesteps=1", "--eval-episodes=0", "--noop-max=0"]
    train("dqn_atari", "run", *flags)
    with mock.patch("imageio.get_writer", wraps=imageio.get_writer) as writer:
        cli.main(["evaluate", "run", "--video=film", "--episodes=1", "--max-steps=8"])
    assert writer.call_args.kwargs["fps"] == 15
    frame = imageio.mimread("film/rl-video-episode-0.mp4")[-1].max(-1)
    assert frame[95:115, 78:92].max() > 100 and (frame[20:90] > 100).sum() > 50  # the ship, and rocks


def test_a_released_run_resumes_with_its_replay_and_only_with_one_env():
    shutil.copytree(ROOT / "tests/stored/5-format-3/dqn_atari_fast", "old")
    before = checkpoint("old")["replay"]
    assert "num_envs = 1" in refusal("dqn_atari", "--resume", "--num-envs=2", "--total-timesteps=72", folder="old")
    train("dqn_atari", "old", "--resume", "--total-timesteps=72")
    after = checkpoint("old")["replay"]
    assert all(after[key][: len(before[key])].equal(before[key]) for key in ("frames", "rows"))


def truly_n_steps_on(truth, first, steps, gamma):
    """The transition that starts at this one. `truth` holds (obs, action, reward, next_obs, terminated, ended)."""
    window = []
    for transition in truth[first:][:steps]:
        window.append(transition)
        if transition[-1]:
            break
    reward = sum(gamma**k * transition[2] for k, transition in enumerate(window))
    left_out = 1 - gamma ** (len(window) - 1) * (1 - window[-1][4])
    return window[0][0], window[0][1], reward, window[-1][3], left_out


@pytest.mark.parametrize("seed", range(12))
def test_the_replay_gives_true_transitions_for_any_number_of_envs(seed, tmp_path):
    """Every third case is of n steps, drawn by priority. The action's column tells which transition a sample is."""
    random, n_step = np.random.default_rng(seed), seed % 3 == 0
    module = load(recipe("n-step prioritised", tmp_path, "dqn_atari")) if n_step else DQN
    count = [1, 2, 3, 8][seed % 4]
    size = count * int(random.integers(5, 30)) + int(random.integers(count))
    flags = {"num_envs": count, "frame_stack": int(random.integers(1, 5)), "buffer_size": size, "gamma": 0.5}
    envs = games("toys:Noise-v0", module, batch_size=16, **flags)
    replay = module.Replay(envs.args, envs.observation_space.shape)
    truth, goes_on = [[] for _ in range(count)], False
    for t in range(60):
        obs, numbers, reward = envs.obs, t * count + np.arange(count), random.integers(9, size=count)
        next_obs, _, terminated, truncated, _ = step(envs, [0] * count)
        with mock.patch.object(torch.Tensor, "is_cpu", t % 2):  # every other step, as on a GPU
            replay.add(obs, numbers, reward, next_obs, terminated)
        if n_step:
            replay.link(goes_on)
            goes_on = ~(terminated | truncated)
        for i, transition in enumerate(zip(obs, numbers, reward, next_obs, terminated, terminated | truncated)):
            truth[i].append(transition)
        if t == 30:  # through a checkpoint
            state, replay = replay.state_dict(), module.Replay(envs.args, envs.observation_space.shape)
            replay.load_state_dict(state)
        replay.flush()
        for sample in zip(*replay.sample(16)):
            first, env = divmod(int(sample[1]), count)
            wanted = truly_n_steps_on(truth[env], first, 3 if n_step else 1, 0.5)
            assert all(np.array_equal(ours.flatten(), np.ravel(true)) for ours, true in zip(sample, wanted))
    assert replay.count > replay.capacity >= replay.span[1] >= replay.capacity // 5


def test_a_next_obs_that_is_several_frames_on_is_refused():
    replay, frames = DQN.Replay(DQN.Args(buffer_size=9), (4, 2, 2)), np.arange(28, dtype=np.uint8).reshape(1, 7, 2, 2)
    with pytest.raises(DQN.UserError, match="use the recipe n-step"):
        replay.add(frames[:, :4], [0], [0], frames[:, 3:], [False])


@pytest.mark.parametrize("count", [1, 3, 8])
def test_each_env_step_earns_the_same_updates_for_any_number_of_envs(count):
    module, updates, syncs = load("dqn_atari"), [], []
    module.Agent.update = lambda agent, replay: updates.append(1) or {}
    module.polyak = lambda *_: syncs.append(1)
    flags = ["--learning-starts=24", "--train-frequency=4", "--target-network-frequency=10", "--total-timesteps=120"]
    train(module, "run", *toy("dqn_atari"), *flags, f"--num-envs={count}")
    assert (len(updates), len(syncs), column("run", "charts/episodic_return")) == (24, 10, [3] * (40 // count * count))


def test_ppo_bootstraps_a_time_limit_from_its_final_frames():
    module = load("ppo_atari")
    rollouts = kept(module, "Rollout")
    train(module, "run", *toy("ppo_atari"), "--num-envs=2")
    cut = rollouts[0].truncated > 0
    assert cut.sum() == 8 and (rollouts[0].final_obs[cut][:, :, 0, 0] == [0, 1, 2, 3]).all()


@pytest.mark.parametrize("name", ["dqn_atari", "ppo_atari"])
def test_tf32_holds_only_while_the_run_lasts(name):
    module, seen = load(name), []
    record = module.Run.record
    backends = torch.backends
    module.Run.record = lambda *inputs: (
        seen.append(backends.cudnn.allow_tf32 and backends.cuda.matmul.allow_tf32) or record(*inputs)
    )
    train(module, "run", *toy(name), "--tf32", "--total-timesteps=12")
    assert all(seen) and torch.get_float32_matmul_precision() == "highest"
    assert Policy("run").run.args.tf32
