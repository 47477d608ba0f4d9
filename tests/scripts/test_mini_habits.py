"""A mini on a researcher's ordinary day: their envs, their notebooks and loops, their slips and their Ctrl-C."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
import types
from pathlib import Path

import gymnasium as gym
import pytest
import threadpoolctl
import torch
from helpers import (
    MINIS,
    assert_same,
    command,
    launch,
    refusal,
    rows,
    toy,
    train,
    wait_for,
    wandb_history,
    wandb_records,
)

from bench import scripts


def weights(path):
    return torch.load(path, weights_only=True)


@pytest.mark.parametrize("env", [{"env": "Recorded"}, {"env": "Informer", "says": "episode"}])
@pytest.mark.parametrize("name", MINIS)
def test_an_env_s_own_episode_key_and_array_rewards_give_true_returns(name, env, tmp_path):
    agent = train(name, "run", *toy(name, **env))
    episodes = rows(tmp_path / "run", "charts/episodic_return")
    assert [(row["charts/episodic_return"], row["charts/episodic_length"]) for row in episodes] == [(3, 3)] * 16
    assert (agent.recent_return, agent.run_dir) == (3, Path("run"))


@pytest.mark.parametrize("name", MINIS)
def test_snapshots_env_kwargs_and_spaces_are_kept(name, tmp_path):
    flags = [*toy(name), '--env-kwargs={"n": 5}', "--exploration-fraction=0"][: None if "dqn" in name else -1]
    flags += ["--no-anneal-lr"] * ("ppo" in name)  # so that a shorter run is this one's start
    train(name, "run", *flags, "--save-every=24")
    train(name, "short", *flags, "--total-timesteps=24")
    assert sorted(os.listdir("run/snapshots")) == ["24.pt", "48.pt"]
    assert_same(weights("run/snapshots/24.pt"), weights("short/weights.pt"))
    assert_same(weights("run/snapshots/48.pt"), weights("run/weights.pt"))
    assert rows(tmp_path / "run")[0]["charts/episodic_length"] == 5
    config = json.loads(Path("run/config.json").read_text())
    env = gym.make(config["env_id"])
    assert (config["observation_space"], config["action_space"]) == (str(env.observation_space), str(env.action_space))


@pytest.mark.parametrize("name", MINIS)
def test_an_env_that_raises_leaves_the_weights_so_far(name):
    with pytest.raises(OSError, match="the simulator broke"):
        train(name, "run", *toy(name, fault="raise"))
    saved = weights("run/weights.pt")
    assert saved["global_step"] == (24 if "ppo" in name else 29)
    assert all(x > 0 for key, x in saved["agent"].items() if key.endswith("bias1"))


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_leaves_the_weights_so_far(number, tmp_path):
    flags = ["--total-timesteps=1e9", "--learning-starts=10", "--save-every=100", "--run-dir=run"]
    with subprocess.Popen(command("dqn_mini", *flags), stderr=subprocess.PIPE, text=True) as process:
        try:
            wait_for((tmp_path / "run/snapshots/100.pt").exists)
            process.send_signal(number)
            assert "Traceback" not in process.communicate(timeout=30)[1]
        finally:
            process.kill()
    assert process.returncode == 128 + number and weights("run/weights.pt")["global_step"] >= 100


@pytest.mark.parametrize("name", MINIS)
def test_a_nan_reward_just_before_the_end_stops_the_run(name):
    assert "NaN or infinite reward" in refusal(name, *toy(name, fault="reward"), "--total-timesteps=152")
    assert not any(x.isnan().any() for x in weights("refused/weights.pt")["agent"].values())


@pytest.mark.parametrize("name", ["sac_mini", "td3_mini", "ppo_mini"])
def test_nan_weights_reach_neither_the_env_nor_the_disk_and_can_be_caught(name):
    module = scripts.load(name)
    update = module.Agent.update

    def diverge(agent, *inputs):
        stats = update(agent, *inputs)
        next(agent.actor.parameters()).data.fill_(torch.nan)
        return stats

    module.Agent.update = diverge
    with pytest.raises(Exception, match="NaN.*Lower the learning rate"):  # the env would raise AssertionError
        train(module, "run", *toy(name, action="box"))
    assert not Path("run/weights.pt").exists()


@pytest.mark.parametrize(
    ("name", "flag", "named"),
    [
        ("ppo_mini", "--max-grad-norm=-0.5", "--max-grad-norm is -0.5"),
        ("ppo_mini", "--clip-coef=-1", "--clip-coef"),
        ("td3_mini", "--noise-clip=-1", "--noise-clip"),
        ("sac_mini", "--q-lr=-1e-3", "--q-lr"),
        ("sac_mini", "--tau=nan", "--tau"),
        ("dqn_mini", "--hidden-sizes=0", "--hidden-sizes"),
        ("dqn_mini", "--hidden-sizes=1e6", "--hidden-sizes"),
        ("dqn_mini", "--end-e=5", "--end-e"),
        ("dqn_mini", "--buffer-size=0", "--buffer-size"),
        ("dqn_mini", "--buffer-size=1e14", "Lower --buffer-size"),
        ("dqn_mini", "--device=cuda:99", "Use --device cpu"),
        ("dqn_mini", "--env-id=Nope-v0", "Check --env-id"),
        ("dqn_mini", '--env-kwargs={"obs": "mission"}', "fixed size"),
    ],
)
def test_nonsense_gets_one_line_and_leaves_the_folder_free(name, flag, named, tmp_path):
    message = refusal(name, *toy(name), flag)
    assert named in message and "\n" not in message and not any(tmp_path.iterdir())


def test_a_missing_compiler_gets_one_line(tmp_path):
    result = launch("dqn_mini", "--compile", env={"CXX": "no-such-compiler"})
    assert result.returncode == 1 and re.fullmatch(r"error: Can't compile .* Install g\+\+.*\n", result.stderr)
    assert not any(tmp_path.iterdir())


def test_only_an_int_flag_is_respelled():
    flags = ["--vf-coef", "0.5e0", "--gamma=0.99e0", "--run-dir", "1e5", "--total-timesteps=1e5"]
    args = scripts.load("ppo_mini").parse_args(flags)
    assert (args.vf_coef, args.gamma, args.run_dir, args.total_timesteps) == (0.5, 0.99, "1e5", 100_000)


@pytest.mark.parametrize("name", MINIS)
def test_a_notebook_cell_trains_in_one_folder_with_a_plain_name(name, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "cell", cell := types.ModuleType("cell"))
    exec(scripts.find(name).read_text(), vars(cell))
    monkeypatch.setitem(gym.registry, "lab/Toy-v0", gym.spec(toy(name)[1]))
    agent = cell.train(cell.parse_args([*toy(name), "--env-id=toys:lab/Toy-v0"]))
    assert re.fullmatch(r"runs/toys_lab_Toy-v0__notebook__1__[\d.]+\d", str(agent.run_dir))
    assert weights(agent.run_dir / "weights.pt")["global_step"] == 48


def test_the_code_that_ran_is_saved_whatever_is_on_disk_by_then():
    module = scripts.load(shutil.copy(scripts.find("dqn_mini"), "mine.py"))
    Path("mine.py").write_text("edited")
    train(module, "run", *toy("dqn_mini"))
    assert Path("run/script.py").read_text() == scripts.find("dqn_mini").read_text()


def test_ten_compiled_runs_share_a_process(trace_only):
    module = scripts.load("dqn_mini")
    agents = [train(module, str(i), *toy("dqn_mini"), "--compile", f"--gamma=0.{i}") for i in range(10)]
    assert [agent.optimizer.bias1.item() for agent in agents] == pytest.approx([1 - 0.9**18] * 10)


def test_each_seed_of_a_loop_is_a_finished_wandb_run(tmp_path):
    shutil.copy(scripts.find("dqn_mini"), "mine.py")
    loop = "for s in 1, 2: train(Args(seed=s, track=True, run_dir=str(s), total_timesteps=20 * s, learning_starts=9))"
    words = [sys.executable, "-c", f"from mine import *\n{loop}"]
    subprocess.run(words, env=os.environ | {"WANDB_PROJECT": "paper"}, check=True, timeout=120)
    ids = set()
    for seed in "12":
        (folder,) = tmp_path.glob(f"{seed}/wandb/offline-run-*")
        ids.add((run := wandb_records(folder, "run")[0]).run_id)
        assert run.project == "paper" and [end.exit_code for end in wandb_records(folder, "exit")] == [0]
        assert wandb_history(folder)[-1]["global_step"] == 20 * int(seed)
        assert (folder / "files/script.py").read_text() == Path("mine.py").read_text()
    assert len(ids) == 2


@pytest.mark.parametrize("name", ["dqn_mini", "dqn"])
def test_one_thread_count_holds_for_torch_and_numpy(name):
    for count in (2, 1):
        train(name, str(count), *toy(name), f"--num-threads={count}")
        blas = {pool["num_threads"] for pool in threadpoolctl.threadpool_info() if pool["user_api"] == "blas"}
        assert blas == {torch.get_num_threads()} == {count}


@pytest.mark.parametrize("name", ["sac_mini", "sac"])
def test_wide_networks_keep_to_one_thread_and_leave_the_precision_as_it_was(name, trace_only):
    train(name, "run", *toy(name), "--hidden-sizes=256", "--compile")
    assert (torch.get_num_threads(), torch.get_float32_matmul_precision()) == (1, "highest")


def test_the_chosen_gpu_is_made_current(monkeypatch):
    module, chosen = scripts.load("sac_mini"), []
    monkeypatch.setattr(torch, "zeros", lambda *_, device: types.SimpleNamespace(device=torch.device(device)))
    monkeypatch.setattr(torch.cuda, "set_device", chosen.append)
    module._set_up(module.Args(device="cuda:1"))
    assert chosen == [torch.device("cuda:1")]


def test_the_optuna_page_runs(tmp_path):
    page = (scripts.ROOT / "docs" / "optuna.md").read_text()
    assert len(page.splitlines()) < 30
    shutil.copy(scripts.find("dqn_mini"), "my_dqn.py")
    code = re.search(r"```python\n(.*?)```", page, re.S)[1]
    code = (
        code.replace("n_trials=20", "n_trials=3").replace("100_000", "10_100").replace("compile=True", "compile=False")
    )
    code += "for trial in study.trials: print('trial', trial.value, trial.user_attrs['run_dir'])"
    out = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True, timeout=120).stdout
    trials = re.findall(r"^trial (\S+) (\S+)", out, re.M)
    assert len({json.loads(Path(folder, "config.json").read_text())["learning_rate"] for _, folder in trials}) == 3
    for value, folder in trials:
        returns = [row["charts/episodic_return"] for row in rows(tmp_path / folder, "charts/episodic_return")]
        assert float(value) == pytest.approx(sum(returns[-20:]) / 20)
