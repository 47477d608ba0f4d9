import json
import os
import subprocess
import sys
import time

import torch

from bench import scripts

CORE = list(scripts.CORE)
ALL = [*CORE, "ppo_atari", "dqn_atari", "ppo_lstm"]
ENV = os.environ | {"PYTHONPATH": os.pathsep.join([str(scripts.ROOT), str(scripts.ROOT / "tests")])}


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
    return subprocess.run(command(name, *flags), env=ENV | (env or {}), capture_output=True, text=True, **kwargs)


def benchmark(*words, env=None, **kwargs):
    env = ENV | {"PYTHON": sys.executable} | (env or {})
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
