"""A user's own env and flags: what is valid trains, and the rest is refused with a cause and a mend."""

import numpy as np
import pytest
import threadpoolctl
import torch
from helpers import ALL, CORE, build, checkpoint, launch, refusal, rows, toy, train

from bench import scripts


@pytest.mark.parametrize("name", CORE)
@pytest.mark.parametrize(("obs", "width"), [("dict", 5), ("tuple", 7), ("matrix", 6), ("scalar", 1)])
def test_any_flattenable_observation_trains(name, obs, width, tmp_path):
    agent = train(name, tmp_path, *toy(name, obs=obs))
    assert (agent.q if name == "dqn" else agent.actor).net[0].in_features == width


def test_frozen_lake_is_one_hot(tmp_path):
    agent = train("dqn", tmp_path, *toy("dqn"), "--env-id=FrozenLake-v1", "--async-envs", "--num-envs=2")
    assert agent.q.net[0].in_features == 16


BOXES = ["uneven", "float64", "float16", "matrix", "scalar", "integer"]
UNBOUNDED = ["unbounded", "half-bounded", "huge"]
TAKES = {"sac": BOXES, "td3": BOXES, "dqn": ["offset"], "ppo": [*BOXES, *UNBOUNDED, "offset"]}


@pytest.mark.parametrize(("name", "action"), [(name, action) for name in TAKES for action in TAKES[name]])
def test_actions_reach_the_env_inside_its_space(name, action, tmp_path):
    module, envs = scripts.load(name), []
    make_env = module.make_env
    module.make_env = lambda args: envs.append(make_env(args)) or envs[-1]
    train(module, tmp_path, *toy(name, action=action), "--eval-episodes=0")
    env = envs[-1].unwrapped
    assert len(env.actions) == 48 and all(map(env.action_space.contains, env.actions))
    assert len(np.unique(env.actions, axis=0)) >= 3


def test_discrete_start_is_kept():
    env = build("dqn", *toy("dqn", action="offset"))[1].vector.envs[0]
    env.reset()
    for action in range(3):
        env.step(action)
    assert env.unwrapped.actions == [-1, 0, 1]


@pytest.mark.parametrize("name", ["sac", "td3"])
@pytest.mark.parametrize("action", UNBOUNDED)
def test_unbounded_actions_are_refused(name, action):
    assert "finite bounds, not Box" in refusal(name, *toy(name, action=action))


@pytest.mark.parametrize(
    ("name", "flags", "named"),
    [
        ("sac", ["--env-id=CartPole-v1"], "dqn_fast.py"),
        ("dqn", ["--env-id=Pendulum-v1"], "sac_fast.py"),
        ("ppo", toy("ppo", action="multi"), "TransformAction"),
        ("ppo", toy("ppo", obs="sequence"), "no fixed size"),
        ("ppo", toy("ppo", obs="mission"), "no fixed size"),
        ("ppo", ["--env-id=ALE/Nothing-v5"], "ppo_atari_fast.py"),
        ("ppo_atari", ["--env-id=Pong-v5"], "ALE/Breakout-v5"),
        ("sac", ["--hidden-sizes=1,024"], "ambiguous"),
        ("sac", ["--total-timesteps=1,000,000"], "ambiguous"),
        ("sac", ["--hidden-sizes=1e6"], "1 to 16384"),
        ("dqn", ["--batch-size=1e9"], "1 to 1048576"),
        ("ppo", ["--num-envs=1e6"], "1 to 65536"),
        ("ppo", ["--num-envs=2000", "--async-envs"], "1 to 1024"),
        ("td3", ["--eval-episodes=1e12"], "0 to 100000"),
        ("ppo", ["--cuda"], "--device cuda"),
        ("dqn", ["--save-model", "--upload-model", "--hf-entity=me"], "Drop --upload-model"),
        ("sac", ["--init-from=nowhere"], "nowhere"),
        ("td3", ["--env-id=Pendulom-v1"], "Pendulum"),
        ("td3", ["--env-id=no_such_module:Env-v0"], "no_such_module"),
        ("dqn", ["--env-id=LunarLander-v3", "--env-kwargs={'nope': 1}"], "install"),
        ("dqn", ["--env-kwargs", "g=3"], "JSON"),
        ("sac", ["--gamma=1.5"], "--gamma is 1.5"),
        ("sac", ["--q-lr=nan"], "--q-lr is nan"),
        ("dqn", ["--hidden-sizes", "64", "0"], "--hidden-sizes is 0"),
        ("ppo", ["--num-envs=0"], "--num-envs is 0"),
        ("ppo", ["--num-steps=65", "--num-envs=1", "--num-minibatches=2"], "--num-minibatches"),
        ("ppo_lstm", ["--seq-len=7"], "--seq-len"),
        ("sac", ["--buffer-size=1e12"], "36000.0 GB"),
        ("dqn_atari", ["--buffer-size=1e10"], "--buffer-size"),
        ("ppo_atari", ["--env-id=CartPole-v1"], "uint8"),
        ("sac", ["--cudagraphs"], "needs a CUDA GPU"),
        ("sac", ["--device=cuda:63"], "--device cpu"),
        ("sac", ["--device=gpu"], "--device cpu"),
    ],
)
def test_bad_input_is_refused_before_anything_is_written(name, flags, named, tmp_path):
    assert named in refusal(name, *flags)
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize("name", ["dqn", "dqn_mini"])
@pytest.mark.quick("dqn")
def test_a_missing_compiler_is_named_before_training(name, tmp_path):
    result = launch(name, "--compile", env={"CXX": "no-such-compiler"})
    assert result.returncode == 1 and len(result.stderr.splitlines()) <= 2 and not any(tmp_path.iterdir())
    assert "no-such-compiler" in result.stderr and "Install g++" in result.stderr


@pytest.mark.parametrize("name", CORE)
@pytest.mark.parametrize("fault", ["observation", "reward", "overflow"])
def test_a_nan_stops_the_run_and_keeps_the_last_good_weights(name, fault, tmp_path):
    flags = [*toy(name, fault=fault), "--total-timesteps=600", "--save-every=120", "--no-norm-reward"]
    message = refusal(name, *flags[: None if name == "ppo" else -1], folder=tmp_path)
    assert "diverged" in message if fault == "overflow" else f"{fault} at step 150" in message
    saved = checkpoint(tmp_path)
    assert saved["global_step"] == (120 if fault == "overflow" else 150)  # the env's NaN never reaches the weights
    assert all(tensor.isfinite().all() for tensor in saved["agent"].values())


@pytest.mark.parametrize("name", ALL)
def test_flags_parse_as_people_and_sweeps_write_them(name):
    parse = scripts.load(name).parse_args
    args = parse(["--total-timesteps", "1e6", "--num_envs=16", "--compile=True", "--lean_envs=false", "--gamma=9e-1"])
    assert (args.total_timesteps, args.num_envs, args.compile, args.lean_envs, args.gamma) == (
        1e6,
        16,
        True,
        False,
        0.9,
    )
    assert type(args.total_timesteps) is int
    for spelling in (["--hidden-sizes", "8", "16"], ["--hidden_sizes=[8, 16]"], ["--hidden-sizes=8,16"]):
        assert parse(spelling).hidden_sizes == (8, 16)


def test_cleanrl_s_commands_parse():
    parse = scripts.load("sac").parse_args
    words = "--env-id Hopper-v4 --autotune False --alpha 0.2 --no_cuda --track --capture_video --save-model"
    args = parse(words.split())
    assert (args.autotune, args.alpha, args.device, args.track, args.capture_video) == (False, 0.2, "cpu", True, True)
    assert parse(["--cuda", "False", "--learning-starts", "5e3"]).learning_starts == 5000


@pytest.mark.parametrize("text", ['{"name": "it\'s", "on": true}', """{'name': "it's", 'on': True}"""])
def test_env_kwargs_parse_as_json_or_python(text):
    assert scripts.load("dqn").parse_args(["--env-kwargs", text]).env_kwargs == {"name": "it's", "on": True}


def test_a_run_too_short_to_update_says_so(capfd):
    train("td3", "run", *toy("td3"), "--learning-starts=48")
    assert "will make no update" in capfd.readouterr().err


def test_a_script_runs_from_a_notebook_cell(tmp_path):
    cell = {"__name__": "builtins"}
    exec(scripts.find("dqn").read_text(), cell)
    cell["train"](cell["Args"](total_timesteps=40, learning_starts=0, eval_episodes=1, run_dir="run"))
    assert checkpoint(tmp_path / "run")["updates"] == 4


def test_a_missing_compiler_part_is_named(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("sysconfig.get_path", lambda name: tmp_path)
        assert "Python.h" in refusal("dqn", "--compile")
    (tmp_path / "file").touch()
    result = launch("dqn", "--compile", env={"TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "file" / "cache")})
    assert "TORCHINDUCTOR_CACHE_DIR" in result.stderr.splitlines()[-1] and "Traceback" not in result.stderr


def test_baseline_turns_off_every_switch_but_those_named():
    module = scripts.load("sac")
    args = module.parse_args(["--baseline", "--lerp"])
    assert [name for name in scripts.switches(module) if getattr(args, name)] == ["lerp"]
    assert module.mode(args) == "baseline+lerp"
    assert module.mode(module.parse_args(["--compile", "--no-lerp"])) == "compile+no_lerp"


def test_an_env_module_in_the_current_folder_is_found(tmp_path):
    (tmp_path / "mine.py").write_text((scripts.ROOT / "tests" / "toys.py").read_text())
    flags = [*toy("ppo", n=4), "--env-id=mine:Counter-v0", "--async-envs", "--run-dir=run"]
    result = launch("ppo", *flags, env={"PYTHONPATH": ""})
    assert "greedy return 4.0" in result.stdout, result.stderr


def test_one_thread_by_default(tmp_path):
    torch.set_num_threads(2)
    threadpoolctl.threadpool_limits(2)
    train("dqn", tmp_path, *toy("dqn"))
    assert {torch.get_num_threads(), *[pool["num_threads"] for pool in threadpoolctl.threadpool_info()]} == {1}


@pytest.mark.parametrize("name", ALL)
def test_evaluation_counts_every_episode_once_and_is_bounded(name, tmp_path):
    train(name, "uneven", *toy(name, "Uneven"), "--eval-episodes=4", "--num-envs=2")
    train(name, "endless", *toy(name, n=-1), "--eval-max-steps=30")
    means = [rows(tmp_path / run, "eval/return_mean")[-1]["eval/return_mean"] for run in ("uneven", "endless")]
    assert means == [np.mean([1, 100, 100, 100]), 30]
