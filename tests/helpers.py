import json
import os
import subprocess
import sys
import time

import torch

from bench import scripts

CORE = list(scripts.CORE)
ALL = [*CORE, "ppo_atari", "dqn_atari", "ppo_lstm"]


def toy(name, env="Counter", **kwargs):
    """Flags for a tiny run of a script on a toy env that it can handle."""
    fitting = {"action": "box"} if name in ("sac", "td3") else {"obs": "image"} if "atari" in name else {}
    flags = ["--env-id", f"toys:{env}-v0", "--env-kwargs", json.dumps(fitting | kwargs), "--hidden-sizes", "8"]
    flags += ["--total-timesteps=48", "--eval-episodes=1", "--num-envs=1"]
    if name.startswith("ppo"):
        flags += ["--num-steps=12", "--num-minibatches=2", "--update-epochs=2"]
        return flags + ["--seq-len=2", "--lstm-size=4"] * ("lstm" in name)
    return flags + ["--learning-starts=12", "--batch-size=4", "--buffer-size=1000", "--train-frequency=2"]


def train(name, folder, *flags):
    """`name` may be a loaded, patched script."""
    module = scripts.load(name) if isinstance(name, str) else name
    return module.train(module.parse_args([*map(str, flags), "--run-dir", str(folder)]))


def build(name, *flags):
    """A script's module, envs and untrained agent."""
    module = scripts.load(name)
    args = scripts.parse(module, list(flags))
    torch.manual_seed(0)
    envs = module.Envs(args, lambda row: None)
    return module, envs, module.Agent(args, envs.obs_space, envs.action_space)


def command(name, *flags):
    return [sys.executable, str(scripts.find(name)), *map(str, flags)]


def launch(name, *flags, env=None, **kwargs):
    return subprocess.run(command(name, *flags), env=os.environ | (env or {}), capture_output=True, text=True, **kwargs)


def benchmark(*words, env=None, **kwargs):
    env = os.environ | (env or {})
    words = [scripts.ROOT / "benchmark.sh", *map(str, words)]
    return subprocess.run(words, env=env, capture_output=True, text=True, **kwargs)


def rows(folder, key="global_step"):
    return [row for row in map(json.loads, (folder / "metrics.jsonl").read_text().splitlines()) if key in row]


def checkpoint(folder):
    return torch.load(folder / "checkpoint.pt", weights_only=True)


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.is_file() and path.name != ".lock"}


def assert_same(a, b):
    torch.testing.assert_close(a, b, rtol=0, atol=0)


def edited(name, folder, *replacements):
    source = scripts.find(name).read_text()
    for old, new in replacements:
        assert source.count(old) == 1, old
        source = source.replace(old, new)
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


def wandb_history(run):
    items = [record.item for record in wandb_records(run, "history")]
    return [{item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in row} for row in items]
