"""Checkpoints: a resumed run is the same run, and nothing that goes wrong destroys one."""

import json
import os
import resource
import shutil
import signal
import subprocess

import filelock
import numpy as np
import pytest
import torch
from helpers import ALL, assert_same, checkpoint, command, contents, edited, launch, refusal, rows, toy, train, wait_for

from bench import scripts
from bench.evaluate import SavedRun

TIMED = ("charts/wall_time", "charts/SPS")


def stop_at(name, step, folder, *flags):
    module = scripts.load(name)
    env_step = module.Envs.step

    def interrupted(envs, action):
        if envs.count == step - 1:
            signal.raise_signal(signal.SIGTERM)
        return env_step(envs, action)

    module.Envs.step = interrupted
    with pytest.raises(SystemExit, match="143"):
        train(module, folder, *flags)


def untimed(folder):
    return [{key: value for key, value in row.items() if key not in TIMED} for row in rows(folder)]


@pytest.mark.parametrize("mode", ["--baseline", "--numpy-policy"])
@pytest.mark.parametrize("name", ALL)
@pytest.mark.quick("sac-*", "ppo_lstm-*", "dqn_atari-*")
def test_stop_and_resume_equals_the_unbroken_run(name, mode, tmp_path):
    flags = [*toy(name), mode, "--log-every=12", "--norm-reward" if "ppo" in name else "--buffer-size=20"]
    flags += ["--norm-obs"] * (name in ("ppo", "ppo_lstm"))
    train(name, "whole", *flags)
    stop_at(name, 24, "parts", *flags, "--resume")
    assert checkpoint(tmp_path / "parts")["global_step"] == 24
    train(name, "parts", mode, "--resume")  # no flag is typed again
    whole, parts = checkpoint(tmp_path / "whole"), checkpoint(tmp_path / "parts")
    for part in whole.keys() - {"wall_time", "log_bytes", "random"}:
        assert_same(whole[part], parts[part])
    assert untimed(tmp_path / "whole") == untimed(tmp_path / "parts")


def test_schedules_carry_on_and_no_false_transition_joins_the_parts(tmp_path):
    flags = [*toy("dqn"), "--total-timesteps=1000", "--log-every=1"]
    stop_at("dqn", 250, tmp_path, *flags)
    assert checkpoint(tmp_path)["replay"]["rows"].untyped_storage().nbytes() == 250 * 5 * 4  # only the filled part
    train("dqn", tmp_path, "--resume")
    assert rows(tmp_path, "charts/epsilon")[250]["charts/epsilon"] == pytest.approx(0.525)
    stored = checkpoint(tmp_path)["replay"]["rows"]
    assert_same(stored[:, 3], stored[:, 0] + 1)


def test_a_longer_total_extends_a_run_and_the_same_one_does_nothing(tmp_path, tmp_path_factory):
    train("sac", tmp_path, *toy("sac"))
    before = contents(tmp_path)
    train("sac", tmp_path, "--resume")
    train(
        edited("sac", tmp_path_factory.mktemp("copy"), ("3.5 * log_std", "3 * log_std")),
        tmp_path,
        "--resume",
        "--baseline",
    )
    assert contents(tmp_path) == before
    train("sac", tmp_path, "--resume", "--total-timesteps=96")
    assert checkpoint(tmp_path)["updates"] == (96 - 12) // 2
    assert [row["global_step"] for row in rows(tmp_path, "eval/return_mean")] == [48, 96]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_signalled_run_resumes_with_a_clean_log(number, tmp_path):
    flags = [*toy("dqn"), "--total-timesteps=1e9", "--save-every=30", "--num-envs=2", "--run-dir", tmp_path]
    flags += ["--async-envs"] * (number != signal.SIGKILL)
    with subprocess.Popen(command("dqn", *flags), start_new_session=True) as process:
        try:
            wait_for((tmp_path / "checkpoint.pt").exists)
        finally:
            os.killpg(process.pid, number)  # as a terminal or a scheduler does
    assert process.returncode == (-number if number == signal.SIGKILL else 128 + number)
    saved = checkpoint(tmp_path)["global_step"]
    assert number == signal.SIGKILL or saved >= rows(tmp_path)[-1]["global_step"]
    with open(tmp_path / "metrics.jsonl", "a") as log:
        log.write('{"global_step": 99')  # as a power cut might leave it
    train("dqn", tmp_path, "--resume", f"--total-timesteps={saved + 60}")
    ends = [row["global_step"] for row in rows(tmp_path, "charts/episodic_return")]
    assert ends == np.repeat([*range(6, saved + 1, 6), *range(saved + 6, saved + 61, 6)], 2).tolist()


@pytest.mark.parametrize("first_to_fail", ["checkpoint.pt", "log"])
def test_a_full_disk_leaves_the_previous_checkpoint(first_to_fail, tmp_path):
    flags = ["--hidden-sizes", "256", "256"] if first_to_fail == "checkpoint.pt" else ["--log-every=1"]
    train("dqn", tmp_path, *toy("dqn"), *flags)
    before = contents(tmp_path)["checkpoint.pt"]

    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))

    result = launch("dqn", "--run-dir", tmp_path, "--resume", "--total-timesteps=999", preexec_fn=limit)
    assert first_to_fail in result.stderr and "disk space" in result.stderr and "Traceback" not in result.stderr
    if first_to_fail == "log":  # the checkpoint still fits
        assert checkpoint(tmp_path)["global_step"] >= rows(tmp_path)[-1]["global_step"] > 48
    else:
        assert contents(tmp_path)["checkpoint.pt"] == before
    assert rows(tmp_path) and not list(tmp_path.glob("*.partial"))
    train("dqn", tmp_path, "--resume", "--total-timesteps=999")
    assert rows(tmp_path, "eval/return_mean")[-1]["global_step"] == 999


def flip_a_weight(path):
    data = path.read_bytes()
    weight = checkpoint(path.parent)["agent"]["q.net.0.weight"].numpy().tobytes()
    path.write_bytes(data.replace(weight, weight[::-1]))


DAMAGE = {
    "Add --resume": (lambda path: None, []),
    "--gamma was 0.99": (lambda path: None, ["--resume", "--gamma=0.5"]),
    "Can't read": (lambda path: path.write_bytes(path.read_bytes()[:999]), ["--resume"]),
    "damaged": (flip_a_weight, ["--resume"]),
    "newer script": (lambda path: torch.save({"format": 99}, path), ["--resume"]),
    "config.json": (lambda path: path.with_name("config.json").unlink(), ["--resume"]),
}


@pytest.mark.parametrize("message", DAMAGE)
def test_a_refusal_destroys_nothing(message, tmp_path):
    module, (damage, flags) = scripts.load("dqn"), DAMAGE[message]
    train(module, tmp_path, *toy("dqn"))
    damage(tmp_path / "checkpoint.pt")
    before = contents(tmp_path)
    with pytest.raises(module.UserError, match=message):
        train(module, tmp_path, *toy("dqn"), "--total-timesteps=96", *flags)
    assert contents(tmp_path) == before


def test_two_runs_cannot_share_a_folder(tmp_path):
    module = scripts.load("dqn")
    with filelock.FileLock(tmp_path / ".lock"), pytest.raises(module.UserError, match="not in use"):
        train(module, tmp_path, *toy("dqn"), "--resume")


@pytest.mark.parametrize("name", ["ppo", "ppo_lstm"])
def test_a_saved_run_acts_with_its_frozen_normaliser(name, tmp_path):
    agent = train(name, tmp_path, *toy(name, action="box", offset=1000))
    saved, obs = SavedRun(tmp_path), np.float32([[1001]])
    assert saved.agent.obs_norm.mean.item() == pytest.approx(1001, abs=0.01)
    assert saved.evaluate(2) == [3, 3]
    assert_same(saved.agent.obs_norm.state_dict(), agent.obs_norm.state_dict())
    assert_same(saved.agent.greedy()(obs), agent.greedy()(obs))


def as_format_1(agent):
    """The inverse of the migration, written from the live modules."""
    state = agent.state_dict()
    for name, module in agent.named_children():
        if name.endswith("critics"):
            for key in module[0].state_dict():
                state[f"{name}.net.{key}"] = torch.stack([state.pop(f"{name}.{i}.{key}") for i in range(2)])
        for moment in "mv" if name.endswith("optimizer") else "":
            parts = state.pop(f"{name}.{moment}").split([p.numel() for p in module.params])
            parts = [part.view_as(p) for part, p in zip(parts, module.params)]
            if name == "critic_optimizer":
                parts = [torch.stack(pair) for pair in zip(parts[: len(parts) // 2], parts[len(parts) // 2 :])]
            state |= {f"{name}.{moment}{i}": part for i, part in enumerate(parts)}
    return dict(state)


@pytest.mark.filterwarnings("ignore:.*has changed since")
@pytest.mark.parametrize("name", ALL)
def test_format_1_folders_open_whole_and_resume(name, tmp_path):
    """The fixtures are released run folders, less their script.py. Never regenerate them."""
    folder = shutil.copytree(scripts.ROOT / "tests" / "format-1" / name, tmp_path / "run")
    old, log = checkpoint(folder), rows(folder)
    assert_same(as_format_1(SavedRun(folder, script=name).agent), old["agent"])
    module = scripts.load(name)
    module.Run.steps = lambda run: run.save() or []  # load everything, and write it back
    assert_same(as_format_1(train(module, folder, "--resume")), old["agent"])
    for part in old.keys() - {"wall_time", "random", "agent", "format"}:
        torch.testing.assert_close(checkpoint(folder)[part], old[part], rtol=0, atol=0, check_dtype=False)
    agent = train(name, folder, "--resume", "--total-timesteps=72")
    assert (checkpoint(folder)["format"], checkpoint(folder)["updates"]) == (2, 24 if "ppo" in name else 30)
    assert rows(folder)[: len(log)] == log
    assert not getattr(agent.args, "rescale_actions", False)  # it goes on acting as it began


def test_a_resume_without_a_checkpoint_destroys_no_log(tmp_path):
    train("dqn", tmp_path, *toy("dqn"))
    (tmp_path / "checkpoint.pt").unlink()
    before = contents(tmp_path)
    assert "has no checkpoint" in refusal("dqn", "--resume", folder=tmp_path)
    assert contents(tmp_path) == before
    killed = b"".join(before["metrics.jsonl"].splitlines(keepends=True)[:5])
    (tmp_path / "metrics.jsonl").write_bytes(killed)
    train("dqn", tmp_path, "--resume")
    assert contents(tmp_path)["metrics-dropped.jsonl"] == killed
    assert len(rows(tmp_path, "charts/episodic_return")) == 16


def test_a_resume_keeps_the_run_s_flags_and_its_earlier_script(tmp_path):
    train("dqn", "run", *toy("dqn"), "--async-envs", "--num-threads=2")
    script = edited("dqn", tmp_path, ("(q - target).square()", "(q - target).abs()"))
    args = train(script, "run", "--resume", "--total-timesteps=60").args
    torch.set_num_threads(1)
    assert (args.async_envs, args.num_threads) == (True, 2)
    assert contents(tmp_path / "run")["script-until-48.py"] == scripts.find("dqn").read_bytes()


@pytest.mark.parametrize("name", ALL)
def test_init_from_takes_weights_and_normalisers_and_nothing_else(name, tmp_path):
    flags = toy(name, action="box") if "ppo" in name else toy(name)
    old = train(name, "old", *flags).state_dict()
    module = scripts.load(name)
    module.Run.steps = lambda run: run.save() or []
    new = train(module, "new", *flags, "--init-from=old", "--gamma=0.5", "--seed=2").state_dict()
    weights = [key for key in old if "optimizer" not in key]
    assert_same([new[key] for key in weights], [old[key] for key in weights])
    assert not any(new[key].any() for key in new if key.endswith(("optimizer.m", "optimizer.t")))
    for part in checkpoint(tmp_path / "old").keys() & {"obs_norm", "return_norm"}:
        assert_same(checkpoint(tmp_path / "new")[part], checkpoint(tmp_path / "old")[part])
    assert "--hidden-sizes" in refusal(name, *flags, "--init-from=old", "--hidden-sizes=9")


@pytest.mark.parametrize("name", ["sac", "td3", "dqn", "ppo"])
def test_init_from_a_mini_gives_its_policy(name):
    env = "--env-id=CartPole-v1" if name == "dqn" else "--env-id=Pendulum-v1"
    mini = train(f"{name}_mini", "mini", *toy(f"{name}_mini"), env)
    module = scripts.load(name)
    module.Run.steps = lambda run: []
    full = train(module, "full", env, "--hidden-sizes=8", "--init-from=mini")
    obs = torch.randn(5, 4 if name == "dqn" else 3)
    seen = torch.tensor(mini.obs_norm.scale(obs.numpy())) if name == "ppo" else obs
    assert full.greedy()(obs.numpy()) == pytest.approx(mini.greedy(seen).detach().numpy(), abs=1e-6)


def test_init_from_another_algorithm_names_the_true_cause():
    train("ppo", "ppo", *toy("ppo"))
    assert "The weights of ppo_fast in ppo don't fit" in refusal("dqn", *toy("dqn"), "--init-from=ppo")


@pytest.mark.parametrize("name", ["sac", "ppo"])
def test_format_1_weights_start_a_run_and_load_into_an_agent(name):
    folder = scripts.ROOT / "tests" / "format-1" / name
    module = scripts.load(name)
    module.Run.steps = lambda run: []
    env_kwargs = json.dumps(json.loads((folder / "config.json").read_text())["env_kwargs"])
    flags = [*toy(name), f"--env-kwargs={env_kwargs}", *["--norm-obs"] * (name == "ppo")]
    agent = train(module, "run", *flags, f"--init-from={folder}")
    old = checkpoint(folder)["agent"]
    assert_same(agent.actor.net[0].weight.data, old["actor.net.0.weight"])
    agent.load_state_dict(checkpoint(folder)["agent"])
    assert_same(as_format_1(agent), old)


def test_a_program_may_add_to_the_numpy_policy_s_ops_and_any_op_still_gives_torch_s_result():
    module, net = scripts.load("dqn"), scripts.load("dqn").mlp(3, 4, 2)
    module.NumpyPolicy.OPS["aten.cos.default"] = "np.sin({0})"
    x = torch.randn(5, 3)
    ours = module.NumpyPolicy(lambda obs: net(obs).cos())(x.numpy())  # and grad mode is off, or numpy() would raise
    torch.testing.assert_close(torch.from_numpy(ours), net(x).cos())
    assert torch.is_grad_enabled()
