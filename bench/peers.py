"""Steps a second beside SB3, SBX, RLtools, rsl_rl and pure JAX: same env, network, batch, updates, cores and clock."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from briskrl.common import arguments, extras, loading, records, tables
from briskrl.common.errors import UserError
from briskrl.runs.interface import describe

from . import clock, race, vector


class Case(NamedTuple):
    algo: str
    flags: str


CASES = {
    "sac-cheetah": Case("sac", "--env-id HalfCheetah-v5"),
    "td3-cheetah": Case("td3", "--env-id HalfCheetah-v5"),
    "sac-pendulum": Case("sac", "--hidden-sizes 64 64"),
    "dqn-cartpole": Case("dqn", "--hidden-sizes 120 120"),
    "ppo-cartpole": Case("ppo", ""),
    "ppo-cheetah": Case("ppo", "--env-id HalfCheetah-v5"),
    "ppo-pong": Case("ppo_atari", ""),
    "dqn-pong": Case("dqn_atari", "--buffer-size 20000"),
    "ppo-pong-64": Case("ppo_atari", "--num-envs 64"),
    "dqn-pong-8": Case("dqn_atari", "--buffer-size 20000 --num-envs 8"),
    "ppo-lstm": Case("ppo_lstm", "--env-id CartPole-v1"),
}
_RLTOOLS_CASES = ("sac-cheetah", "td3-cheetah", "sac-pendulum", "ppo-cheetah")  # it has no discrete actions

WORK = ["env_id", "hidden_sizes", "batch_size", "train_frequency", "gradient_steps", "policy_frequency", "num_critics"]
WORK += ["num_envs", "num_steps", "num_minibatches", "update_epochs"]  # what decides the amount of work


@dataclasses.dataclass
class Options:
    cases: tuple[str, ...] = (*CASES, *[name for name in vector.CASES if name != "playground-large"])
    cores: int = 1  # cores that every contestant is pinned to, and its thread count; 0 is one thread, unpinned
    baseline: bool = True  # time our --baseline too
    rounds: int = 9  # timed windows per contestant
    seconds: float = 0.5  # least length of a window
    device: str = "cpu"
    out: Path = Path("results/peers.json")
    modes: tuple[str, ...] = ()  # more modes of ours to time, such as eager; cpu is --compile on the CPU
    together: bool = False  # start all cases at once: quicker with many cores and much memory, but no start-up times
    scripts: tuple[str, ...] = ()  # more scripts to time, such as edited copies, each in its algorithm's cases
    rltools: bool = False  # time RLtools too, in the cases that it can run


def entries(name: str, options: Options) -> dict[str, tables.Row]:
    """The job of each of a case's contestants."""
    if name in vector.CASES:
        return vector.entries(name, options)

    def job(script: str, *switches: str) -> tables.Row:
        machine = arguments.flags_for(loading.load(script), device=options.device, num_threads=options.cores or 1)
        return race.script_job(script, *case.flags.split(), *machine, *switches)

    case, module, core = CASES[name], loading.load(CASES[name].algo), CASES[name].algo in loading.CORE
    config = dataclasses.asdict(arguments.parse(module, clock.steady_flags(module) + job(case.algo)["flags"]))
    peers = ("sb3", "sbx") if core else ("sb3",)
    rivals = [*peers, "rltools"] if options.rltools and name in _RLTOOLS_CASES else peers
    jobs: dict[str, tables.Row] = {peer: {"peer": peer, "algo": case.algo, "config": config} for peer in rivals}
    if name in ("ppo-pong-64", "dqn-pong-8"):
        jobs["sb3"]["config"] = config | {"subprocesses": True}
    if "pong" in name and options.device != "cpu":  # where the peer's convolutions are TF32
        jobs["ours, tf32"] = job(case.algo, *race.fastest(options.device), "--tf32")
    ours = {"ours": case.algo}
    ours |= {script: script for script in options.scripts if describe(loading.load(script)).algorithm == case.algo}
    if options.baseline:
        jobs["baseline"] = job(case.algo, "--baseline")
    modes = [mode for mode in options.modes if mode != "cpu" or core]  # a round of the others takes a CPU minutes
    jobs |= dict(race.mode_job(case.algo, mode, *job(case.algo)["flags"]) for mode in modes)
    for key, script in ours.items():
        jobs[key] = job(script, *race.fastest(options.device))
        require_equal_settings(script, jobs[key]["flags"], config)
        if not options.together:
            race.Contestant(jobs[key], options.cores).close()  # fills the compile cache
    return jobs


def result(name: str, field: dict[str, race.Contestant], options: Options) -> tables.Row:
    if name in vector.CASES:
        return vector.result(name, field)
    best = max((field[peer] for peer in ("sb3", "sbx") if peer in field), key=lambda contestant: contestant.sps)
    ours = [key for key in ("ours", *options.scripts) if key in field]
    row: tables.Row = {"case": name} | {key: contestant.sps for key, contestant in field.items()}
    row |= {f"{key}/best peer": field[key].over(best) for key in ours}
    if "rltools" in field:
        row |= {f"{key}/rltools": field[key].over(field["rltools"]) for key in ours}
    row |= {f"{key}/ours": field[key].over(field["ours"]) for key in ours if key != "ours"}
    if options.baseline:
        row["baseline/sb3"] = field["baseline"].over(field["sb3"])
        row |= {f"{key}/baseline": field[key].over(field["baseline"]) for key in ours}
    if not options.together:
        row["start s"] = " / ".join(f"{contestant.startup:.0f}" for contestant in field.values())
    row["peak MB"] = " / ".join(f"{contestant.peak_mb:.0f}" for contestant in field.values())
    return row | {"_rates": {key: contestant.rates for key, contestant in field.items()}}


def measure(names: Sequence[str], options: Options) -> list[tables.Row]:
    """These cases, in one race."""
    cases = {name: entries(name, options) for name in names}
    jobs = {f"{name}: {key}": job for name in names for key, job in cases[name].items()}
    field = race.race(jobs, options.rounds, options.seconds, options.cores, together=options.together)
    return [result(name, {key: field[f"{name}: {key}"] for key in cases[name]}, options) for name in names]


def _print_tables(rows: list[tables.Row]) -> None:
    """A column for each case."""

    def show(title: str, cases: list[tables.Row]) -> None:
        names = dict.fromkeys(name for case in cases for name in case)
        lines = [{title: name} | {row["case"]: case.get(name) for row, case in zip(rows, cases)} for name in names]
        print(tables.table(lines), end="\n\n")

    print("`best peer` is the fastest peer but RLtools.")
    show("steps a second", [{name: row[name] for name in row["_rates"]} for row in rows])
    show("ratio", [{name: row[name] for name in row if "/" in name and name not in row["_rates"]} for row in rows])
    for title in ("start s", "peak MB"):
        if any(title in row for row in rows):
            show(title, [dict(zip(row["_rates"], row.get(title, "").split(" / "))) for row in rows])


def require_equal_settings(script: str, flags: list[str], config: tables.Row) -> None:
    module = loading.load(script)
    own = vars(arguments.parse(module, clock.steady_flags(module) + flags))
    for name in WORK:
        if name in own and name in config and own[name] != config[name]:
            raise UserError(f"{script} has {name} {own[name]}, and the peers {config[name]}. Use ablate.")


def main(options: Options) -> None:
    cases: dict = CASES | vector.CASES
    if unknown := set(options.cases) - cases.keys():
        raise UserError(f"No case {', '.join(unknown)}. Choose from {', '.join(cases)}.")
    algos = {cases[name].algo for name in options.cases}
    for script in options.scripts:
        if describe(loading.load(script)).algorithm not in algos:
            raise UserError(f"No case runs the algorithm of {script}. Add one to --cases.")
    for name in options.cases:
        extras.need(name, *getattr(cases[name], "needs", ("stable_baselines3", "sbx", "sb3_contrib")))
    if options.rltools:
        extras.need("--rltools", "rltools")
        if options.device != "cpu":
            raise UserError("RLtools' Python package runs only on a CPU. Drop --rltools, or --device.")
    for name in options.cases:
        extras.need(name, *["mujoco"] * ("cheetah" in name), *["ale_py"] * ("pong" in name))
    extras.require(options.device)
    rows = []
    for names in [options.cases] if options.together else zip(options.cases):
        rows += measure(names, options)
        records.write_json(options.out, options.device, cores=options.cores, rows=rows)  # a later case may fail
    _print_tables(rows)
