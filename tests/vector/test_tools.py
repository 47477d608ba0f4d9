"""The tools on the vector scripts, and the scripts on real simulators."""

import json
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from helpers import VECTOR, counting, launch, recent_return, rewritten, train

from bench import __main__ as cli
from bench import evaluate, scripts
from bench.policy import Policy

WRAPPED = (
    r"^(?=    (space: Any|box) = env\.single_action_space)",
    "    env = gym.wrappers.vector.TransformObservation(env, lambda obs: -obs)\n",
)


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
    agent = train(rewritten(name, tmp_path, WRAPPED), "run", *counting(name, mode="NextStep"))
    x = -torch.ones(1, 3)
    if "ppo" in name:
        assert agent.obs_norm.mean[0] == pytest.approx(-2.5)
        x = agent.obs_norm(x)
    assert Policy("run")(np.ones(3)) == pytest.approx((2 if "sac" in name else 1) * agent.greedy(x).item(), abs=1e-6)


@pytest.mark.parametrize("mode", ["SameStep", "NextStep"])
def test_evaluate_counts_as_many_episodes_from_each_env(mode):
    train("ppo_vector", "run", *counting("ppo", mode=mode))
    assert evaluate.SavedRun("run").evaluate(12) == [3, 306, 810, 603, 1206, 2010] * 2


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


@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("ppo_vector", "--env-id=toys:AimDiscrete-v0 --num-steps=8"),
        ("ppo_vector", "--env-id=toys:AimFlat-v0 --num-steps=8 --learning-rate=1e-2 --total-timesteps=12000"),
        ("sac_vector", "--env-id=toys:AimFlat-v0 --learning-starts=320 --no-autotune --alpha=0.02 --q-lr=1e-2"),
    ],
)
def test_it_learns(name, flags, tmp_path):
    sizes = ["--num-envs=16", "--hidden-sizes", "32", "32", "--total-timesteps=6400", "--log-every=32"]
    train(name, "run", *sizes, *flags.split())
    assert recent_return(tmp_path / "run") > -0.3  # random play gets -1 or less


def test_a_renamed_lone_copy_trains(tmp_path):
    Path("mine.py").write_text(scripts.find("ppo_vector").read_text())
    result = launch("mine.py", "--total-timesteps=8192", env={"PYTHONPATH": ""})
    (folder,) = tmp_path.glob("runs/CartPole-v1__mine__1__*")
    assert result.returncode == 0 and 15 < recent_return(folder) < 25  # as random play does
