"""Flags as people and sweeps write them, and one line for what can't work."""

import os
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import ALL, VECTOR, launch, refusal, rewritten, toy, train

from briskrl.common.loading import find, load
from briskrl.runs.interface import describe


@pytest.mark.parametrize(
    ("words", "wanted"),
    [
        ("--total-timesteps 1e6 --seed=2.0", {"total_timesteps": 10**6, "seed": 2}),
        ("--norm_adv=False --compile=true --learning_rate=1e-05", {"norm_adv": False, "compile": True}),
        (
            "--no-norm-adv --norm-obs --batched_values=False",
            {"norm_adv": False, "norm_obs": True, "batched_values": False},
        ),
        ("--hidden-sizes 32 16", {"hidden_sizes": (32, 16)}),
        ("--hidden_sizes=[32,_16]", {"hidden_sizes": (32, 16)}),
        ('--env-kwargs {"g":9.5,"on":true}', {"env_kwargs": {"g": 9.5, "on": True}}),
        ("--exp-name=true --run-dir 1e3", {"exp_name": "true", "run_dir": "1e3"}),
    ],
)
def test_flags_parse_as_people_and_sweeps_write_them(words, wanted):
    args = load("ppo").parse_args([word.replace(",_", ", ") for word in words.split()])
    assert vars(args).items() >= wanted.items()


@pytest.mark.parametrize("words", ["--seed 1.5", "--hidden-sizes 1,024", "--env-kwargs g=1", "--bf16"])
def test_an_unreadable_flag_is_named(words, capsys):
    with pytest.raises(SystemExit):
        load("ppo").parse_args(words.split())
    assert words.split()[0] in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "flags", "named"),
    [
        ("sac", "--gamma=1.5", "--gamma is 1.5. Choose a value from 0 to 1"),
        ("sac", "--env-id=CartPole-v1", "dqn_fast.py"),
        ("td3", '--env-id=toys:Counter-v0 --env-kwargs={"action":"huge"}', "finite bounds"),
        ("dqn", "--env-id=Pendulum-v1", "sac_fast.py"),
        ("dqn", "--env-id=Nope-v0", "Check --env-id"),
        ("dqn", "--env-kwargs=[1]", "Check --env-id and --env-kwargs"),
        ("dqn", "--env-id=batched:Counting-v0", "ppo_vector.py"),
        ("dqn", '--env-id=toys:Counter-v0 --env-kwargs={"obs":"sequence"}', "fixed size"),
        ("dqn", "--buffer-size=1e13", "Lower --buffer-size"),
        ("dqn", "--hidden-sizes=20000", "from 1 to 16384"),
        ("dqn", "--device=nope", "a device that works"),
        ("dqn", "--cudagraphs", "needs --device cuda"),
        ("ppo", "--num-minibatches=7", "equal parts"),
        ("ppo", "--env-id=toys:Pair-v0", "MultiDiscrete recipe"),
        ("ppo_atari", "--env-id=briskrl.simulators:Catch-v0 --num-steps=1e6 --num-envs=64", "Lower --num-steps"),
        ("ppo_lstm", "--num-steps=1e6 --num-envs=256 --lstm-size=1024", "Lower --num-steps"),
        ("ppo_lstm", "--seq-len=5", "--seq-len must divide"),
        ("ppo_atari", "--env-id=CartPole-v1", "uint8"),
        ("dqn_atari", '--env-kwargs={"obs_type":"ram"}', "obs_type=ram gives no images. Use dqn_fast.py"),
        ("dqn_atari", '--env-id=toys:Counter-v0 --env-kwargs={"obs":"film"}', "[H, W], [H, W, C] or [C, H, W]"),
        ("sac", "--env-id=briskrl.simulators:Slide-v0", "the recipe drq"),
        ("dqn", "--env-id=Unimported/Pong-v5", "as in ale_py:ALE/Pong-v5"),
    ],
)
def test_bad_input_is_refused_before_anything_is_written(name, flags, named, tmp_path):
    assert named in refusal(name, *flags.split()) and not any(tmp_path.iterdir())


@pytest.mark.parametrize("value", [np.float32(9), (1, 2), {1: 2}])
def test_env_kwargs_that_json_would_change_are_refused(value):
    module = load("sac")
    with pytest.raises(module.UserError, match="saved as JSON"):
        module.Args(env_kwargs={"g": value})


@pytest.mark.parametrize("held", ["[nn.Linear(2, 2)]", "{'a': [nn.Parameter(torch.ones(1))]}"])
def test_layers_in_a_plain_list_are_refused(held, tmp_path):
    script = rewritten("sac", tmp_path, (r"^( +)(?=self\.net = )", rf"\1self.hidden = {held}\n\1"))
    assert "nn.ModuleList" in refusal(script, *toy("sac")) and not Path("refused").exists()
    script = rewritten("sac", tmp_path, (r"self\.net = (.*)", r"self.net = [\1]"))
    assert "nn.ModuleList" in refusal(script, *toy("sac"))


def test_a_missing_compiler_is_named_before_training(monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    assert "Install g++" in refusal("dqn", "--compile")


def test_a_diverged_run_stops_and_keeps_its_last_good_weights(tmp_path):
    script = rewritten("dqn", tmp_path, (r"loss = losses", "loss = math.inf * losses"))
    assert "Lower the learning rate" in refusal(script, *toy("dqn"))
    assert all(x.isfinite().all() for x in torch.load("refused/weights.pt")["agent"].values())


@pytest.mark.parametrize("name", [*ALL, *VECTOR])
def test_baseline_turns_off_every_switch_but_those_named(name):
    module = load(name)
    first, *rest = describe(module).switches
    args = module.parse_args(["--baseline", f"--{first}"])
    assert getattr(args, first) is True and not any(getattr(args, switch) for switch in rest)


def test_a_notebook_s_cell_trains_and_its_folder_converts():
    from briskrl import command as cli
    from briskrl.policy.policy import Policy

    source = find("dqn").read_text().replace('__name__ == "__main__"', "False")
    cell = sys.modules.setdefault("cell", type(sys)("cell"))
    exec(source, vars(cell))
    agent = cell.train(cell.Args(total_timesteps=60, learning_starts=10, run_dir="run", eval_episodes=0))
    assert Path("run/script.py").read_text() == ""
    cli.main(["convert", "run", "whole"])
    assert Policy("whole").q_values(np.ones(4)) == pytest.approx(agent.q(torch.ones(4)).tolist())
    assert train("dqn", "whole", "--resume", "--total-timesteps=70").optimizer.bias1 > agent.optimizer.bias1


def test_an_env_module_in_the_current_folder_is_found_and_errors_are_one_line():
    Path("mine.py").write_text("import gymnasium, toys\ngymnasium.register('Mine-v0', toys.Counter, kwargs={'n': 5})")
    env = {"PYTHONPATH": str(Path(__file__).parents[1])}
    flags = ["--env-id=mine:Mine-v0", "--total-timesteps=20", "--run-dir=run"]
    assert "greedy return 5\n" in launch("dqn", *flags, env=env).stdout
    again = launch("dqn", *flags, env=env | {"PYTHONWARNINGS": "ignore"})
    assert again.returncode == 1 and "run already holds a run" in again.stderr and again.stderr.count("\n") == 1


def test_the_chosen_gpu_is_made_current(monkeypatch):
    module, chosen = load("sac"), []
    monkeypatch.setattr(torch, "zeros", lambda *_, device: type("Zeros", (), {"device": torch.device(device)}))
    monkeypatch.setattr(torch.cuda, "set_device", chosen.append)
    module.set_up(module.Args(device="cuda:1"))
    assert chosen == [torch.device("cuda:1")] and torch.get_num_threads() == 1


def test_the_code_that_ran_is_saved_whatever_is_on_disk_by_then(tmp_path):
    module = load(rewritten("dqn", tmp_path))
    os.remove("edited.py")
    train(module, "run", *toy("dqn"))
    assert Path("run/script.py").read_text() == find("dqn").read_text()
