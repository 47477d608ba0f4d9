"""Each mini trains as its full script does, and keeps its own few promises."""

import dataclasses
import json
import re
import shutil

import pytest
import torch
from helpers import MINIS, SMALL, contents, launch, refusal, rows, toy, train

from bench import scripts

OFF_POLICY = [*SMALL, "--learning-starts=170", "--total-timesteps=260", "--batch-size=32", "--buffer-size=230"]
PAIRS = {  # every run passes an episode's end and trains after it
    "sac": ("sac", OFF_POLICY),
    "td3": ("td3", [*OFF_POLICY, "--gradient-steps=2", "--train-frequency=3"]),
    "dqn": ("dqn", [*OFF_POLICY, "--total-timesteps=700", "--target-network-frequency=90", "--tau=0.5"]),
    "ppo": ("ppo", [*SMALL, "--num-steps=32", "--total-timesteps=384"]),
    "ppo-box": ("ppo", [*SMALL, "--env-id=Pendulum-v1", "--num-envs=2", "--num-steps=96", "--total-timesteps=576"]),
}
PAIRS["ppo-box"][1].extend(["--num-minibatches=2", "--update-epochs=3"])


def gap(mini, full):
    """The largest difference between the two agents' tensors, whose names differ only by `.net`."""
    ours, theirs = (
        mini.state_dict(),
        {re.sub(r"\.net|actor\.(?=log_std)", "", k): x for k, x in full.state_dict().items()},
    )
    ours = {name.replace(".net", ""): x for name, x in ours.items()}
    assert ours.keys() == {name for name in theirs if not name.endswith(".t")}
    return max((x - theirs[name]).abs().max().item() for name, x in ours.items() if "optimizer" not in name)


@pytest.mark.parametrize("mode", ["--baseline", "--compile"])
@pytest.mark.parametrize("pair", PAIRS)
@pytest.mark.quick("*baseline", "sac-*", "dqn-*", "ppo-box-*")
def test_a_mini_ends_at_its_full_script_s_weights(pair, mode, tmp_path):
    """The full script's baseline stands for its compiled mode too: test_modes.py ties those two."""
    name, flags = PAIRS[pair]
    full = train(name, "full", *flags, "--baseline", "--eval-episodes=0")
    assert gap(train(f"{name}_mini", "mini", *flags, mode), full) < 2e-5
    mini_log, full_log = (rows(tmp_path / size, "charts/episodic_return") for size in ("mini", "full"))
    assert len(mini_log) == len(full_log) > 0
    for ours, theirs in zip([*mini_log, rows(tmp_path / "mini")[-1]], [*full_log, rows(tmp_path / "full")[-1]]):
        assert ours.keys() == theirs.keys()
        for key in ours.keys() - {"global_step", "charts/wall_time", "charts/SPS"}:
            assert ours[key] == pytest.approx(theirs[key], rel=1e-3, abs=1e-4), key


@pytest.mark.parametrize("env", ["CartPole-v1", "Pendulum-v1"])
@pytest.mark.parametrize("name", MINIS)
def test_flags_have_the_full_script_s_names_and_defaults(name, env):
    modules = scripts.load(name), scripts.load(name.removesuffix("_mini"))
    mini, full = (
        dataclasses.asdict(scripts.parse(module, [f"--env-id={env}"] * ("ppo" in name))) for module in modules
    )
    assert {key for key in mini if mini[key] != full[key]} == {"save_every"}  # a mini keeps snapshots, if asked


@pytest.mark.parametrize("name", MINIS)
@pytest.mark.quick("td3_mini", "ppo_mini")
def test_a_renamed_lone_copy_writes_its_run_once(name, tmp_path):
    shutil.copy(scripts.find(name), "mine.py")
    env = "CartPole-v1" if name == "dqn_mini" else "Pendulum-v1"
    flags = [*toy(name), f"--env-id={env}", "--total-timesteps=2.4e2", "--run-dir=run"]
    result = launch("mine.py", *flags, env={"PYTHONPATH": ""})
    assert re.search(r"step 240  \d+ steps/s  return -?\d+\.\d  0 s left", result.stdout), result.stderr
    before = contents(tmp_path / "run")
    assert before.keys() == {"config.json", "metrics.jsonl", "script.py", "weights.pt"}
    assert json.loads(before["config.json"])["exp_name"] == "mine"
    assert before["script.py"] == scripts.find(name).read_bytes()
    assert name != "ppo_mini" or torch.load("run/weights.pt", weights_only=True)["obs_norm"]["count"] == 240
    assert "already holds a run" in refusal("mine.py", *flags, folder="run")
    assert contents(tmp_path / "run") == before


@pytest.mark.parametrize(
    ("name", "flags", "named"),
    [
        ("sac_mini", ["--env-id=CartPole-v1"], "dqn_mini.py"),
        ("td3_mini", toy("td3_mini", action="matrix"), "_fast.py"),
        ("sac_mini", toy("sac_mini", action="unbounded"), "ppo_mini.py"),
        ("dqn_mini", ["--env-id=Pendulum-v1"], "sac_mini.py"),
        ("ppo_mini", toy("ppo_mini", action="multi"), "recipe"),
        ("ppo_mini", ["--num-minibatches=7"], "equal parts"),
        ("td3_mini", ["--total-timesteps=2e4"], "--learning-starts"),
        ("dqn_mini", ["--gamma=1.5"], "--gamma"),
        ("ppo_mini", ["--cudagraphs"], "CUDA GPU"),
    ],
)
def test_what_a_mini_cannot_train_is_refused_before_anything_is_written(name, flags, named, tmp_path):
    assert named in refusal(name, *flags, "--compile")
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize("name", MINIS)
def test_a_nan_loss_stops_the_run(name, tmp_path):
    module = scripts.load(name)
    update = module.Agent.update
    module.Agent.update = lambda *inputs: update(*inputs) | {"losses/loss": torch.tensor(torch.nan)}
    assert "NaN or infinite by step 24" in refusal(module, *toy(name), "--log-every=24")
    assert "NaN" not in (tmp_path / "refused" / "metrics.jsonl").read_text()


@pytest.mark.parametrize("name", ["sac_mini", "td3_mini", "dqn_mini"])
def test_a_reused_array_and_a_time_limit_are_stored_rightly(name):
    module, replays = scripts.load(name), []
    module.Agent.update = lambda agent, replay, *_: replays.append(replay) or {}
    train(module, "run", *toy(name, action="offset" if "dqn" in name else "uneven"))  # the env asserts its bounds
    assert replays[0].rows[:9, [0, -2, -1]].tolist() == [[0, 1, 0], [1, 2, 0], [2, 3, 0]] * 3
