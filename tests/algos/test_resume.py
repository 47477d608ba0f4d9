"""Stopping, resuming and fine-tuning lose nothing."""

import errno
import json
import os
import re
import signal
import subprocess
import time
from pathlib import Path

import filelock
import pytest
import torch
from helpers import (
    ALL,
    VECTOR,
    assert_same,
    at,
    checkpoint,
    column,
    command,
    contents,
    kept,
    launch,
    on,
    refusal,
    rewritten,
    rows,
    saved_parts,
    saving_at_each_step,
    saving_often,
    small,
    toy,
    train,
    wait_for,
)

from briskrl.common.loading import load
from briskrl.policy.policy import Policy
from briskrl.study import results


@pytest.mark.parametrize("name", [*ALL, *VECTOR])
def test_a_resume_restores_every_part_and_goes_on(name):
    train(name, "run", *small(name), *["--norm-reward"] * ("ppo" in name))
    before, log = checkpoint("run"), rows("run")
    module, restored = load(name), {}
    start = module.Run.start
    module.Run.start = lambda run, *inputs, **parts: start(run, *inputs, **parts) or restored.update(checkpoint("run"))
    train(module, "run", "--resume", "--total-timesteps=144")
    assert_same(*map(saved_parts, (restored, before)))
    assert restored["run"][:2] == before["run"][:2] and restored["run"][2] > before["run"][2]
    assert checkpoint("run")["global_step"] == 144 and rows("run")[: len(log)] == log


def test_no_false_transition_joins_the_parts():
    train("dqn", "run", *toy("dqn"), "--total-timesteps=20")
    train("dqn", "run", "--resume", "--total-timesteps=24")
    assert checkpoint("run")["replay"]["rows"][18:, [0, -2]].tolist() == [
        [0, 1],
        [1, 2],
        [0, 1],
        [1, 2],
        [2, 3],
        [0, 1],
    ]


def test_extending_a_run_never_raises_epsilon():
    train("dqn", "run", *toy("dqn"), "--log-every=12")
    for total in (480, 960):
        train("dqn", "run", "--resume", f"--total-timesteps={total}")
    assert column("run", "charts/epsilon")[2:] == pytest.approx([0.05] * 78)


@pytest.mark.parametrize(
    ("name", "said"), [("ppo", "from 6.25e-05 to 0.000167"), ("ppo_vector", "from 0.003 to 0.0015")]
)
def test_extending_ppo_says_how_its_rate_moves(name, said, capsys):
    train(name, "run", *small(name))
    train(name, "run", "--resume", "--total-timesteps=144")
    assert said in capsys.readouterr().out


def test_a_finished_run_stays_as_it_is(tmp_path):
    train("dqn", "run", *toy("dqn"))
    before = contents("run")
    train(rewritten("dqn", tmp_path, ("nn.ReLU\\(\\)", "nn.Tanh()")), "run", "--resume")
    assert contents("run") == before


def test_a_resume_keeps_the_run_s_flags_and_its_earlier_script(tmp_path):
    train("ppo", "run", *toy("ppo", n=4), "--no-norm-adv", "--hidden-sizes", "4", "6", "--no-batched-values")
    args = train(rewritten("ppo", tmp_path, (r"\Z", "# new")), "run", "--resume", "--total-timesteps=60").args
    assert (args.norm_adv, args.hidden_sizes, args.env_kwargs, args.batched_values) == (False, (4, 6), {"n": 4}, True)
    assert Path("run/script-until-48.py").read_text() + "# new" == Path("run/script.py").read_text()


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        ([], "Add --resume"),
        (["--resume", "--gamma=0.5"], "gamma = 0.99"),
        (["--resume", '--env-kwargs={"n": 9}'], "env_kwargs = {}"),
    ],
)
def test_a_refusal_destroys_nothing(flags, named):
    train("dqn", "run", *toy("dqn"))
    before = contents("run")
    assert named in refusal("dqn", *flags, "--total-timesteps=60", folder="run") and contents("run") == before


def test_a_damaged_or_missing_checkpoint_destroys_nothing():
    train("dqn", "run", *toy("dqn"))
    for damage in (lambda path: path.write_bytes(path.read_bytes()[:999]), Path.unlink):
        damage(Path("run/checkpoint.pt"))
        before = contents("run")
        assert "--init-from" in refusal("dqn", "--resume", "--total-timesteps=60", folder="run")
        assert contents("run") == before


def test_two_runs_cannot_share_a_folder():
    with filelock.FileLock("refused/.lock"):
        assert "another run" in refusal("dqn", *toy("dqn"))


def test_an_env_that_raises_leaves_the_last_checkpoint():
    with pytest.raises(OSError, match="the simulator broke"):
        train(saving_at_each_step("dqn"), "run", *toy("dqn", fault="raise"))
    assert checkpoint("run")["global_step"] == checkpoint("run")["replay"]["count"] == 29


@pytest.mark.filterwarnings("ignore:(overflow|invalid value)")
@pytest.mark.parametrize("name", ["sac", "dqn", "ppo"])
def test_an_env_that_blows_up_spoils_no_checkpoint(name):
    train(name, "run", *toy(name, "Exploding"), *["--norm-obs"] * (name == "ppo"))
    before = checkpoint("run")
    Path("explode").touch()
    assert "NaN or infinite" in refusal(name, "--resume", "--total-timesteps=96", folder="run")
    assert_same(*map(saved_parts, (checkpoint("run"), before)))
    Path("explode").unlink()
    train(name, "run", "--resume")
    assert column("run", "global_step") == sorted(column("run", "global_step")) and rows("run")[-1]["global_step"] == 96


def test_ppo_s_steps_stay_in_order_after_an_env_s_error():
    with pytest.raises(OSError, match="the simulator broke"):
        train(saving_at_each_step("ppo"), "run", *toy("ppo", fault="raise"))
    train("ppo", "run", "--resume")
    assert column("run", "global_step") == sorted(column("run", "global_step"))


@pytest.mark.parametrize("number", [signal.SIGHUP, signal.SIGINT, signal.SIGTERM])
def test_a_signal_lets_the_step_finish_and_saves(number, tmp_path):
    with pytest.raises(SystemExit) as stop:
        train(rewritten("dqn", tmp_path, at(20, f"signal.raise_signal({number})")), "run", *toy("dqn"))
    assert (stop.value.code, checkpoint("run")["global_step"]) == (128 + number, 20)


def test_sigkill_loses_only_what_came_after_the_last_checkpoint(tmp_path):
    script = rewritten("dqn", tmp_path, saving_often(0.3))
    with subprocess.Popen(command(script, *toy("dqn"), "--total-timesteps=1e9", "--run-dir=run")) as process:
        try:
            wait_for(lambda: Path("run/config.json").exists() and checkpoint("run")["global_step"])
            time.sleep(0.1)
        finally:
            process.kill()
    total = checkpoint("run")["global_step"] + 30
    train(script, "run", "--resume", f"--total-timesteps={total}")
    steps = [row["global_step"] for row in rows("run", "charts/episodic_return")]
    assert steps == sorted(set(steps)) and total - 3 < steps[-1] <= total


def failing_last_checkpoint(monkeypatch, error):
    save = torch.save

    def torn(state, file):
        if "replay" in state and state["global_step"] == 48:
            file.write(b"torn")
            raise error
        save(state, file)

    monkeypatch.setattr(torch, "save", torn)


@pytest.mark.parametrize("error", [OSError(errno.ENOSPC, "No space left on device"), KeyboardInterrupt()])
def test_a_last_save_without_its_replay_keeps_the_weights_and_leaves_the_run_unfinished(error, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises((SystemExit, KeyboardInterrupt)):
        failing_last_checkpoint(patch, error)
        train("dqn", "run", *toy("dqn"))
    assert Policy("run").run.step == 48 and "unfinished" in results.read_run(Path("run"))["left_out"]
    assert not [*Path("run").glob("*.partial")]
    train("dqn", "run", "--resume")
    assert_same(torch.load("run/weights.pt")["agent"], checkpoint("run")["agent"])
    assert results.read_run(Path("run"))["greedy"] == 3 and column("run", "charts/episodic_return") == [3] * 16


def test_a_full_disk_at_the_start_gets_one_line(monkeypatch):
    monkeypatch.setattr(torch, "save", lambda *_: Path("/dev/full").write_text("x"))
    assert "Free some disk space" in refusal("dqn", *toy("dqn"))


@pytest.mark.parametrize("name", ["sac", "ppo", "ppo_vector"])
def test_init_from_takes_weights_and_normalisers_and_nothing_else(name):
    flags = [*small(name), *["--norm-obs"] * ("ppo" in name)]
    train(name, "old", *flags)
    module, first = load(name), {}
    start = module.Run.start
    module.Run.start = lambda run, *inputs, **parts: start(run, *inputs, **parts) or first.update(checkpoint("new"))
    train(module, "new", *flags, "--init-from=old", "--seed=2", "--gamma=0.5")
    for key, x in first["agent"].items():
        if "optimizer." not in key:
            assert_same(x, checkpoint("old")["agent"][key])
        elif not key.endswith(".lr"):
            assert not x.any()
    assert_same(first.get("obs_norm"), checkpoint("old").get("obs_norm"))
    assert first["global_step"] == 0


def test_init_from_refuses_weights_that_would_mean_something_else(monkeypatch):
    flags = [*toy("ppo"), *on("toys:Keyed-v0")]
    train("ppo", "old", *flags)
    assert "norm_obs = True" in refusal("ppo", *flags, "--init-from=old", "--no-norm-obs")
    assert "same networks" in refusal("ppo", *flags, "--init-from=old", "--hidden-sizes=9")
    monkeypatch.setenv("KEYS", "ba")
    assert "observation_space" in refusal("ppo", *flags, "--init-from=old")


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
@pytest.mark.parametrize("name", ["dqn", "ppo"])
def test_two_quick_signals_cut_neither_the_step_nor_the_save(name, number, tmp_path, monkeypatch):
    save, twice = torch.save, f"signal.raise_signal({number}); signal.raise_signal({number}); SENT.append(1)"
    module = load(rewritten(name, tmp_path, at(24, twice)))
    module.SENT = []
    monkeypatch.setattr(torch, "save", lambda *inputs: module.SENT and signal.raise_signal(number) or save(*inputs))
    with pytest.raises(SystemExit) as stop:
        train(module, "run", *toy(name))
    assert (stop.value.code, checkpoint("run")["global_step"]) == (128 + number, 24 if name == "dqn" else 36)


def test_a_later_ctrl_c_leaves_a_step_that_hangs(tmp_path):
    hang = "signal.raise_signal(2); run.stop.give_up_at -= 3; signal.raise_signal(2); time.sleep(900)"
    with pytest.raises(SystemExit, match="130"):
        train(rewritten("dqn", tmp_path, at(24, hang)), "run", *toy("dqn"))


@pytest.mark.parametrize(
    ("name", "flags"), [("dqn", ["--track"]), ("ppo_vector", ['--env-kwargs={"vectorization_mode": "async"}'])]
)
def test_sigterm_to_the_whole_group_gives_143(name, flags):
    words = command(name, *small(name), *on("CartPole-v1"), *flags, "--total-timesteps=1e9", "--log-every=99")
    with subprocess.Popen([*words, "--run-dir=run"], stdout=subprocess.PIPE, start_new_session=True) as process:
        process.stdout.readline(), process.stdout.readline()
        os.killpg(process.pid, signal.SIGTERM)
        process.communicate()
    assert process.returncode == 143


def test_a_stop_during_the_last_evaluation_leaves_it_to_the_resume():
    module = load("dqn")
    module.play = lambda *_: exec("raise KeyboardInterrupt")
    with pytest.raises(KeyboardInterrupt):
        train(module, "run", *toy("dqn"))
    for _ in range(2):
        assert train("dqn", "run", "--resume").recent_return == 3
    assert column("run", "eval/return_mean") == [3]


def test_a_checkpoint_with_a_zeroed_stretch_is_refused():
    train("dqn", "run", *toy("dqn"), "--hidden-sizes=4096")
    with open("run/checkpoint.pt", "r+b") as file:
        file.seek(50_000)
        file.write(bytes(1000))
    assert "it is damaged" in refusal("dqn", "--resume", "--total-timesteps=60", folder="run")


def test_someone_s_weights_are_not_overwritten():
    Path("refused").mkdir()
    Path("refused/weights.pt").write_text("theirs")
    assert "other weights" in refusal("dqn", *toy("dqn")) and contents("refused") == {"weights.pt": b"theirs"}


def test_state_that_would_not_load_is_refused_at_its_first_save(tmp_path):
    assert "wouldn't load" in refusal("dqn", *toy("dqn", "Curriculum", in_numpy=True), folder="env")
    script = rewritten("dqn", tmp_path, at(9, "run.kept['best'] = np.float64(1)"))
    assert "wouldn't load" in refusal(script, *toy("dqn")) and checkpoint("refused")["global_step"] == 0


def test_an_optimizer_that_is_made_during_a_run_is_the_one_saved(tmp_path):
    script = rewritten(
        "dqn", tmp_path, *[at(step, f"agent.extra = torch.optim.SGD(agent.q.parameters(), {step})") for step in (1, 30)]
    )
    train(script, "run", *toy("dqn"))
    assert checkpoint("run")["extra"]["param_groups"][0]["lr"] == 30


def test_a_copy_s_own_flags_are_recalled_and_may_not_change(tmp_path):
    fields = "    reset_every: int = 5\n    marks: list[int] = dataclasses.field(default_factory=list)\n"
    fields += "    unit: Unit = Unit.relu\n"
    unit = "import enum\nUnit = enum.Enum('Unit', 'relu tanh')\n"
    script = rewritten("dqn", tmp_path, (r"^(?=    gamma: )", fields), (r"^(?=@dataclasses.dataclass\n)", unit))
    train(script, "run", *toy("dqn"), "--marks", "3", "4", "--reset-every=7")
    args = train(script, "run", "--resume", "--total-timesteps=60").args
    assert (args.marks, args.reset_every, args.unit.name) == ([3, 4], 7, "relu")
    assert "reset_every = 7" in refusal(script, "--resume", "--reset-every=8", folder="run")
    train(script, "tanh", *toy("dqn"), "--unit=tanh")
    assert train(script, "tanh", "--resume", "--total-timesteps=60").args.unit.name == "tanh"


def test_the_config_has_the_libraries_versions():
    train("dqn", "run", *toy("dqn"))
    versions = json.loads(Path("run/config.json").read_text())["versions"]
    assert versions.keys() == {"torch", "gymnasium", "numpy"} and versions["torch"] == torch.__version__


@pytest.mark.parametrize("name", ["sac", "dqn", "dqn_atari", "sac_vector"])
def test_a_replay_is_saved_and_restored_with_no_second_copy(name):
    module, sources = load(name), []
    replays, restore = kept(module, "Replay"), module.Replay.load_state_dict
    field = "frames" if "atari" in name else "rows"
    train(module, "run", *small(name))
    assert replays[0].state_dict()[field].data_ptr() == getattr(replays[0], field).data_ptr()

    def watched(replay, state):
        for low, high, path in re.findall(r"(?m)^(\w+)-(\w+) .* (\S+)$", Path("/proc/self/maps").read_text()):
            sources.extend([Path(path).name] * (int(low, 16) <= state[field].data_ptr() < int(high, 16)))
        restore(replay, state)

    module.Replay.load_state_dict = watched
    train(module, "run", "--resume")
    assert sources == ["checkpoint.pt"]  # pages of the file, which the system can drop


@pytest.mark.parametrize(("name", "envs"), [("td3", 1), ("dqn_atari", 1), ("ppo", 2)])
def test_an_env_s_state_dict_comes_back(name, envs):
    train(name, "run", *toy(name, "Curriculum"), *[f"--num-envs={envs}"] * (envs > 1))
    train(name, "run", "--resume", "--total-timesteps=72")
    level = 48 // envs
    assert column("run", "charts/episodic_return")[16 : 16 + envs] == [3 * level + 6] * envs


def test_an_env_s_module_that_was_edited_is_named_on_a_resume():
    for length in (3, 5):
        Path("mine.py").write_text(
            f"import gymnasium, toys\ngymnasium.register('Mine-v0', lambda: toys.Counter({length} + 0 * {length**9}))"
        )
        flags = ["--env-id=mine:Mine-v0", f"--total-timesteps={length}", "--run-dir=run", "--resume"]
        assert ("mine.py has changed" in launch("dqn", *flags).stdout) == (length == 5)


def test_a_loop_that_ends_in_a_break_is_saved(tmp_path):
    train(rewritten("dqn", tmp_path, at(30, "break")), "run", *toy("dqn"))
    assert checkpoint("run")["global_step"] == Policy("run").run.step == 29


def test_what_was_on_a_gpu_comes_back_on_the_run_s_device(tmp_path, monkeypatch):
    script = rewritten("dqn", tmp_path, at(1, "run.kept.update(host=torch.ones(3), device=torch.ones(5))"))
    monkeypatch.setattr(
        torch.serialization, "location_tag", lambda storage: "cuda:3" if storage.nbytes() == 20 else "cpu"
    )
    train(script, "run", *toy("dqn"))
    module = load(script)
    with module.Run() as run:
        args = module.parse_args(["--run-dir=run", "--resume", "--device=meta", "--eval-episodes=0"])
        env = module.Episodes(module.make_env(args))
        run.start(args, env, agent=module.Agent(args, env.observation_space, env.action_space))
    assert [run.kept[key].device.type for key in ("host", "device")] == ["cpu", "meta"]
