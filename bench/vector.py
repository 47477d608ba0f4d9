"""The cases of `peers` that time the vector scripts, on the batched pendulums, the robots or MuJoCo Playground."""

import dataclasses
from typing import Any, NamedTuple

from briskrl.common import arguments, loading
from briskrl.common.tables import Row
from briskrl.runs.interface import describe

from . import clock, race

_PENDULUMS = "--env-id=briskrl.simulators:torch/Pendulum-v1"
_PPO = "--num-envs 1024 --num-steps 16 --update-epochs 4 --num-minibatches 4 --no-norm-reward"
_LARGE = "--num-envs 4096 --num-steps 24 --update-epochs 5 --num-minibatches 4 --hidden-sizes 512 256 128"
_LARGE += " --no-norm-reward"
_SAC_LARGE = "--num-envs 1024 --batch-size 8192 --hidden-sizes 512 256"
_PLAYGROUND = """--env-id=briskrl.simulators:playground/CheetahRun --env-kwargs={"impl":"jax"} --no-norm-reward"""
_PLAYGROUND += " --hidden-sizes 128 128 --num-minibatches 32 --update-epochs 16 --learning-rate 1e-3"
_BRAX = (("brax", "physics alone"), ("mujoco_playground",))


class Case(NamedTuple):
    algo: str
    flags: str
    peers: tuple[str, ...]  # without any, it runs beside itself on ten times the envs
    needs: tuple[str, ...] = ()


CASES = {
    "ppo-vector": Case("ppo_vector", _PPO, ("rsl_rl", "rsl_rl compiled"), ("rsl_rl",)),
    "ppo-vector-plain": Case("ppo_vector", f"{_PPO} --no-norm-obs", ("jax",), ("jax",)),
    "sac-vector": Case("sac_vector", "--num-envs 128 --batch-size 1024", ("sb3", "sbx"), ("stable_baselines3", "sbx")),
    "ppo-large": Case("ppo_vector", _LARGE, ("rsl_rl", "jax"), ("rsl_rl", "jax")),
    "ppo-robot": Case("ppo_vector", f"{_LARGE} --env-id=bench.robot:Robot-v0", ("rsl_rl", "jax"), ("rsl_rl", "jax")),
    "sac-large": Case("sac_vector", _SAC_LARGE, ("sb3", "sbx"), ("stable_baselines3", "sbx")),
    "playground": Case("ppo_vector", f"{_PLAYGROUND} --num-envs 64 --num-steps 120", *_BRAX),
    "playground-large": Case("ppo_vector", f"{_PLAYGROUND} --num-envs 2048 --num-steps 480", *_BRAX),
    "ppo-tenfold": Case("ppo_vector", _PPO, ()),
    "sac-tenfold": Case("sac_vector", "--num-envs 1024 --batch-size 1024", ()),
}


def entries(name: str, options: Any) -> dict[str, Row]:
    case = CASES[name]
    flags = [_PENDULUMS, *case.flags.split(), f"--device={options.device}", f"--num-threads={options.cores or 1}"]
    fast = [*flags, *race.fastest(options.device)]
    module = loading.load(case.algo)
    config = dataclasses.asdict(arguments.parse(module, clock.steady_flags(module) + flags))
    jobs: dict[str, Row] = {peer: {"peer": peer, "algo": case.algo, "config": config} for peer in case.peers}
    jobs["ours"] = race.script_job(case.algo, *fast)
    if case.peers and "brax" not in case.peers:  # only an env in torch can join the graph
        jobs["ours, env compiled"] = race.script_job(case.algo, *fast, "--compile-env")
    if "jax" in case.peers and options.device != "cpu":  # where JAX's matmuls are TF32 by default
        jobs["ours, env compiled, tf32"] = race.script_job(case.algo, *fast, "--compile-env", "--tf32")
    if not case.peers:
        jobs["tenfold"] = race.script_job(case.algo, *fast, "--num-envs=10240")
    elif options.baseline:
        jobs["baseline"] = race.script_job(case.algo, *flags, "--baseline")
    jobs |= dict(
        race.mode_job(case.algo, mode, *flags) for mode in options.modes if mode != "cpu" or "brax" not in case.peers
    )
    copies = [script for script in options.scripts if describe(loading.load(script)).algorithm == case.algo]
    return jobs | {script: race.script_job(script, *fast) for script in copies}


def result(name: str, field: dict[str, race.Contestant]) -> Row:
    case = CASES[name]
    row: Row = {"case": name} | {key: contestant.sps for key, contestant in field.items()}
    if case.peers:
        learners = [field[peer] for peer in case.peers if peer != "physics alone"]
        best = max(learners, key=lambda contestant: contestant.sps)
        row |= {f"{key}/best peer": field[key].over(best) for key in field if key not in case.peers}
        if len(case.peers) > 1:
            row |= {f"ours/{peer}": field["ours"].over(field[peer]) for peer in case.peers}
    else:
        row["tenfold/ours"] = field["tenfold"].over(field["ours"])
    row["peak MB"] = " / ".join(f"{contestant.peak_mb:.0f}" for contestant in field.values())
    return row | {"_rates": {key: contestant.rates for key, contestant in field.items()}}
