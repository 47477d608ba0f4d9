"""The tools on the vector scripts."""

import json
import subprocess
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from helpers import (
    VECTOR,
    benchmark,
    checkpoint,
    column,
    command,
    counting,
    launch,
    rewritten,
    saving_often,
    train,
    wait_for,
    wandb_history,
    wrapped,
)

import briskrl
from briskrl import command as cli
from briskrl.policy.policy import Policy

NEGATED = "gym.wrappers.vector.TransformObservation(env, lambda obs: -obs)"


@pytest.mark.parametrize("name", VECTOR)
def test_load_and_export_act_as_training_does_and_need_only_the_actor_s_part(name):
    agent = train(name, "run", *counting(name, arrays="torch", keys=["policy", "critic"], bound=7))
    seen = np.random.default_rng(0).normal(2, 1, (5, 3))
    flat = torch.tensor(np.hstack([seen, -seen])).float()
    with torch.no_grad():
        flat = agent.obs_norm(flat) if "ppo" in name else flat
        wanted = 7 * agent.greedy(flat).numpy()
    policy = Policy("run")
    assert policy({"policy": seen}) == pytest.approx(wanted, abs=1e-5)
    if "ppo" in name:
        value = agent.return_norm.std() * agent.critic(flat)[:, 0]  # in the env's units
        assert policy.value({"policy": seen, "critic": -seen}) == pytest.approx(value.tolist(), 1e-4)
    cli.main(["export", "run", "--steps=10"])
    (action,) = onnxruntime.InferenceSession("policy.onnx").run(None, {"obs.policy": np.float32(seen)})
    assert action == pytest.approx(wanted, abs=1e-5)


@pytest.mark.parametrize("name", VECTOR)
def test_a_wrapper_in_make_env_holds_in_training_and_in_load(name, tmp_path):
    agent = train(wrapped(name, tmp_path, NEGATED), "run", *counting(name, mode="NextStep"))
    x = -torch.ones(1, 3)
    if "ppo" in name:
        assert agent.obs_norm.mean[0] == pytest.approx(-np.average(range(6), weights=[8, 9, 10] * 2))  # real rows
        x = agent.obs_norm(x)
    assert Policy("run")(np.ones(3)) == pytest.approx((2 if "sac" in name else 1) * agent.greedy(x).item(), abs=1e-6)


@pytest.mark.parametrize("mode", ["SameStep", "NextStep"])
def test_evaluate_counts_as_many_episodes_from_each_env(mode):
    train("ppo_vector", "run", *counting("ppo", mode=mode))
    assert briskrl.SavedRun("run").evaluate(12) == [3, 306, 810, 603, 1206, 2010] * 2


def test_sweep_evaluate_and_report():
    flags = ["--num-envs=6", "--hidden-sizes=8", "--total-timesteps=192", "--save-every=96"]
    for name, more in zip(VECTOR, ("--num-steps=8", "--learning-starts=30")):
        sweep = ["sweep", "--scripts", name, "--envs=batched:Counting-v0", "--modes=eager", "--seeds=1", "--out=runs"]
        cli.main([*sweep, "--", *flags, more])
    cli.main(["evaluate", "runs", "--snapshots", "--episodes=6", "--jobs=1"])
    cli.main(["report", "runs", "--metric=eval/return_mean", "--out=report"])
    summary = json.loads(Path("report/summary.json").read_text())
    assert [(run["script"], run["steps"], run["final"]) for run in summary["runs"]] == [
        (name, [96, 192], 823) for name in VECTOR
    ]


def test_a_torch_env_gets_its_kind_of_action():
    train("ppo_vector", "run", *counting("ppo", arrays="torch"))
    policy = Policy("run")
    env = policy.make_env(num_envs=4)
    assert env.step(policy(env.reset()[0]))[1].tolist() == [1, 101, 201, 301]  # the env asserts the kind


@pytest.mark.parametrize("name", VECTOR)
@pytest.mark.quick("ppo_vector")
def test_a_lab_s_env_goes_from_training_through_a_kill_to_export(name, tmp_path):
    """Each step is a process, and Robots allows each only one env."""
    often = rewritten(name, tmp_path, saving_often(1))
    flags = ["--env-id=batched:Robots-v0", "--actor-obs=policy", "--num-envs=32", "--hidden-sizes=16", "--track"]
    flags += ["--run-dir=run", "--log-every=256", "--save-every=5120", "--total-timesteps=1e9", "--compile"]
    flags += ["--gamma=0.5"]  # values near -350 would swamp so small a critic
    with subprocess.Popen(command(often, *flags)) as process:
        try:
            wait_for(lambda: Path("run/config.json").exists() and checkpoint("run")["global_step"] > 60_000, 300)
        finally:
            process.kill()
    step = checkpoint("run")["global_step"]
    result = launch(often, "--run-dir=run", "--resume", f"--total-timesteps={step + 5120}")
    assert result.returncode == 0, result.stderr

    history = wandb_history(sorted(Path("run/wandb").glob("offline-run-*"))[-1])
    assert {row["info/level"] for row in history if "info/level" in row} == {3}
    assert 0 < [row["info/miss"] for row in history if "info/miss" in row][-1] < 1
    assert sum(row.get("charts/nan_rows", 0) for row in history) in (1, 2)
    assert column("run", "eval/success_rate")[-1] == 1
    said = benchmark("evaluate", "run").stdout
    assert f"return {column('run', 'eval/return_mean')[-1]:.5g} " in said and "1.00 at the end, 1.00 at any" in said
    assert "return -8" in benchmark("evaluate", "run", '--env-kwargs={"level": 10}').stdout

    assert benchmark("export", "run", "--steps=10").returncode == 0
    (action,) = onnxruntime.InferenceSession("policy.onnx").run(None, {"obs.policy": np.float32([[-1], [1]])})
    assert action.ravel() == pytest.approx([-0.5, 0.5], abs=0.25)
