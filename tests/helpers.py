import json
import os
import re
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch

from briskrl.check import check
from briskrl.command import combining, recipes
from briskrl.common.arguments import parse
from briskrl.common.loading import CORE, find, load
from briskrl.common.loading import HOME as ROOT
from briskrl.policy import playing

ALL = [*CORE, "ppo_atari", "dqn_atari", "ppo_lstm"]
VECTOR = ["ppo_vector", "sac_vector"]
RECIPES = {name: found for name, found in recipes.read_all().items() if not name.startswith("_")}
SMALL = ["--hidden-sizes", "16", "16"]
CATCH = ["--env-id=briskrl.simulators:Catch-v0", "--hidden-sizes=16"]
PENDULUMS = "--env-id=briskrl.simulators:torch/Pendulum-v1"
CASES = {  # small runs on real tasks, for check
    "sac": ("sac", [*SMALL, "--batch-size=32"]),
    "td3": ("td3", [*SMALL, "--batch-size=32", "--num-critics=3"]),
    "dqn": ("dqn", [*SMALL, "--double-q", "--tau=0.5", "--gradient-steps=2", "--start-e=0.3"]),
    "ppo": ("ppo", [*SMALL, "--target-kl=0.5"]),
    "ppo-box": ("ppo", [*SMALL, "--env-id=Pendulum-v1", "--num-envs=2", '--env-kwargs={"max_episode_steps": 50}']),
    "ppo_atari": ("ppo_atari", [*CATCH, "--num-envs=2", "--num-steps=16"]),
    "dqn_atari": ("dqn_atari", [*CATCH, "--batch-size=8", "--start-e=0.3"]),
    "ppo_lstm": ("ppo_lstm", [*SMALL, "--seq-len=4", "--lstm-size=8", '--env-kwargs={"max_episode_steps": 15}']),
    "ppo_vector": ("ppo_vector", [*SMALL, "--num-envs=4", "--target-kl=0.5"]),
    "ppo_vector-box": ("ppo_vector", [*SMALL, PENDULUMS, "--num-envs=4", "--desired-kl=0.01"]),
    "sac_vector": ("sac_vector", [*SMALL, "--batch-size=32", "--num-envs=4", PENDULUMS, "--n-steps=3", "--norm-obs"]),
}


def toy(name, env="Counter", **kwargs):
    """Flags for a tiny run of a script on a toy env that it can handle."""
    kwargs = ({"action": "box"} if name[:3] in ("sac", "td3") else {"obs": "image"} if "atari" in name else {}) | kwargs
    flags = ["--env-id", f"toys:{env}-v0", "--env-kwargs", json.dumps(kwargs), "--eval-episodes=1"]
    flags += ["--hidden-sizes", "8", "--total-timesteps=48"]
    if name.startswith("ppo"):
        flags += ["--num-envs=1", "--num-steps=12", "--num-minibatches=2", "--update-epochs=2"]
        return flags + ["--seq-len=2", "--lstm-size=4"] * ("lstm" in name)
    return flags + ["--learning-starts=12", "--batch-size=4", "--buffer-size=1000", "--train-frequency=2"]


def on(env_id):
    """Flags that put a toy run on a real env."""
    return [f"--env-id={env_id}", "--env-kwargs={}"]


def small(name):
    return counting(name) if name in VECTOR else toy(name)


def counting(name, env="Counting", **habits):
    """Flags for 12 steps of 6 counting envs, in a vector script."""
    flags = [f"--env-id=batched:{env}-v0", "--env-kwargs", json.dumps(habits), "--num-envs=6", "--hidden-sizes=8"]
    flags += ["--total-timesteps=72", "--eval-episodes=0"]
    return flags + (["--num-steps=12"] if "ppo" in name else ["--learning-starts=30", "--batch-size=4"])


def train(name, folder, *flags):
    """`name` may be a loaded, patched script."""
    module = load(name) if isinstance(name, str) else name
    return module.train(module.parse_args([*map(str, flags), "--run-dir", str(folder)]))


def faults(script, flags, *modes, **options):
    return [row["_fault"] for row in check.check(check.Options(script, modes, **options), flags) if "_fault" in row]


def recent_return(folder):
    returns = [row["charts/episodic_return"] for row in rows(folder, "charts/episodic_return")[-20:]]
    return sum(returns) / len(returns)


def recipe(names, folder, script=None):
    """A copy of the first recipe's script, or of the one named, with those recipes applied."""
    chosen = [RECIPES[name] for name in names.split()]
    script = script or next(iter(chosen[0].hunks))
    (folder / "edited.py").write_text(combining.apply(chosen, find(script).read_text(), script))
    return str(folder / "edited.py")


def build(name, *flags):
    """A script's module, env and untrained agent."""
    module = load(name)
    args = parse(module, list(flags))
    torch.manual_seed(0)
    env = module.Episodes(module.make_env(args))
    return module, env, module.Agent(args, env.observation_space, env.action_space)


def kept(module, kind):
    """A list that gets each instance of one of the script's classes."""
    made, init = [], getattr(module, kind).__init__
    getattr(module, kind).__init__ = lambda self, *inputs: made.append(self) or init(self, *inputs)
    return made


def saving_at_each_step(name):
    """The script's module, as if each step took over a minute."""
    module = load(name)
    record = module.Run.record
    module.Run.record = lambda run, *inputs: setattr(run, "next_checkpoint", 1) or record(run, *inputs)
    return module


def wrapped(name, folder, wrapper):
    """A copy whose make_env puts this around the env that it makes."""
    return rewritten(name, folder, (r"^        env = gym\.make(_vec)?\(args.*\n", rf"\g<0>    env = {wrapper}\n"))


def at(step, line):
    """An edit for `rewritten`, which runs the line at the top of the training loop."""
    return r"^( +)for step in .*\n", rf"\g<0>\1    if step == {step}: {line}\n"


def first_return(policy):
    return next(playing.episodes(policy, 1, 10_000, None)).total


def column(folder, key):
    return [row[key] for row in rows(folder, key)]


def command(name, *flags):
    return [sys.executable, str(find(name)), *map(str, flags)]


def launch(name, *flags, env=None, **kwargs):
    return subprocess.run(command(name, *flags), env=os.environ | (env or {}), capture_output=True, text=True, **kwargs)


def benchmark(*words, env=None, **kwargs):
    env = os.environ | (env or {})
    words = [ROOT / "benchmark.sh", *map(str, words)]
    return subprocess.run(words, env=env, capture_output=True, text=True, **kwargs)


def rows(folder, key="global_step"):
    return [row for row in map(json.loads, Path(folder, "metrics.jsonl").read_text().splitlines()) if key in row]


def checkpoint(folder):
    return torch.load(Path(folder, "checkpoint.pt"), weights_only=True)


def contents(folder):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir() if path.is_file() and path.name != ".lock"}


def refusal(name, *flags, folder="refused"):
    module = load(name) if isinstance(name, str) else name
    with pytest.raises(getattr(module, "UserError", SystemExit)) as error:
        train(module, folder, *flags)
    assert "\n" not in str(error.value)
    return str(error.value)


def saved_parts(state):
    return {key: x for key, x in state.items() if key not in ("run", "layer_types")}


def assert_same(a, b):
    torch.testing.assert_close(a, b, rtol=0, atol=0)


def saving_often(seconds):
    """An edit for `rewritten`."""
    return r"np\.clip\(50 \* .*, 60, 600\)", str(seconds)


def edited(name, folder, *replacements):
    source = find(name).read_text()
    for old, new in replacements:
        assert source.count(old) == 1, old
        source = source.replace(old, new)
    (folder / "edited.py").write_text(source)
    return str(folder / "edited.py")


def rewritten(name, folder, *substitutions):
    """A copy edited by regular expressions, which lean on less of its text than `edited` does."""
    source = find(name).read_text()
    for pattern, replacement in substitutions:
        source, count = re.subn(pattern, replacement, source, flags=re.M)
        assert count, pattern
    (folder / "edited.py").write_text(source)
    return str(folder / "edited.py")


def wait_for(condition, seconds=120):
    deadline = time.time() + seconds
    while not condition():
        assert time.time() < deadline, "timed out"
        time.sleep(0.05)


def wandb_records(run, kind):
    """The records of one kind in an offline run's file, which is a LevelDB log of protobufs."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, at, parts, records = next(run.glob("*.wandb")).read_bytes(), 7, b"", []
    while at + 7 <= len(data):
        size, position = int.from_bytes(data[at + 4 : at + 6], "little"), data[at + 6]
        parts, at = parts + data[at + 7 : at + 7 + size], at + 7 + size
        if position in (1, 4):  # a whole record, or the last part of one
            records.append(Record.FromString(parts))
            parts = b""
        at += -at % 32768 if -at % 32768 < 7 else 0  # a block's tail is padding
    return [getattr(record, kind) for record in records if record.HasField(kind)]


def wandb_config(run):
    updates = [wandb_records(run, "run")[0].config, *wandb_records(run, "config")]
    return {item.key: json.loads(item.value_json) for config in updates for item in config.update}


def wandb_history(run):
    items = [record.item for record in wandb_records(run, "history")]
    return [{item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in row} for row in items]
