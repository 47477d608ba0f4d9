"""Steps a second beside Stable-Baselines3 and SBX: same env, network, batch, updates, precision, cores and clock."""

import dataclasses
import importlib.util
from pathlib import Path
from typing import NamedTuple

from bench import clock, output, race, scripts


class Case(NamedTuple):
    algo: str
    flags: str
    target: float  # times the faster peer, on one core


CASES = {
    "sac-cheetah": Case("sac", "--env-id HalfCheetah-v5", 1.4),
    "td3-cheetah": Case("td3", "--env-id HalfCheetah-v5", 1.4),
    "sac-pendulum": Case("sac", "--hidden-sizes 64 64", 1.5),
    "dqn-cartpole": Case("dqn", "--hidden-sizes 120 120", 4),
    "ppo-cartpole": Case("ppo", "", 4),
    "ppo-cheetah": Case("ppo", "--env-id HalfCheetah-v5", 4),
    "ppo-pong": Case("ppo_atari", "", 1.3),
    "dqn-pong": Case("dqn_atari", "--buffer-size 20000", 1.3),
    "ppo-lstm": Case("ppo_lstm", "--env-id CartPole-v1", 3),
}


@dataclasses.dataclass
class Options:
    cases: tuple[str, ...] = tuple(CASES)
    cores: int = 1  # cores that every contestant is pinned to, and its thread count; 0 is one thread, unpinned
    baseline: bool = True  # time our --baseline too
    rounds: int = 9  # timed windows per contestant
    seconds: float = 0.5  # least length of a window
    device: str = "cpu"
    out: Path = Path("results/peers.json")
    modes: tuple[str, ...] = ()  # more modes of ours to time, such as eager; cpu is --compile on the CPU
    together: bool = False  # start a case's contestants at once: quicker on many cores, but no start-up times


def measure(name: str, options: Options) -> output.Row:
    case, module = CASES[name], scripts.load(CASES[name].algo)
    flags = [*case.flags.split(), "--device", options.device, "--num-threads", str(options.cores or 1)]
    config = dataclasses.asdict(scripts.parse(module, clock.steady_flags(module) + flags))
    peers = ("sb3", "sbx") if case.algo in scripts.CORE else ("sb3",)
    jobs: dict[str, output.Row] = {peer: {"peer": peer, "algo": case.algo, "config": config} for peer in peers}
    if options.baseline:
        jobs["baseline"] = race.script_job(case.algo, *flags, "--baseline")
    for mode in options.modes:
        switches = ["--compile", "--device=cpu"] if mode == "cpu" else scripts.mode_flags(mode)
        jobs[mode] = race.script_job(case.algo, *flags, *switches)
    jobs["ours"] = race.script_job(case.algo, *flags, *race.fastest(options.device))
    if not options.together:
        race.Contestant(jobs["ours"], options.cores).close()  # fills the compile cache
    field = race.race(jobs, options.rounds, options.seconds, options.cores, together=options.together)
    ours, best = field["ours"], max((field[peer] for peer in peers), key=lambda peer: peer.sps)
    row: output.Row = {"case": name} | {key: contestant.sps for key, contestant in field.items()}
    row |= {"ours/best peer": ours.over(best), "target": case.target if options.cores == 1 else 1}
    if options.baseline:
        row |= {"baseline/sb3": field["baseline"].over(field["sb3"]), "ours/baseline": ours.over(field["baseline"])}
    if not options.together:
        row["start s"] = " / ".join(f"{field[key].startup:.0f}" for key in (*peers, "ours"))
    row["peak MB"] = " / ".join(f"{contestant.peak_mb:.0f}" for contestant in field.values())
    return row | {"_rates": {key: contestant.rates for key, contestant in field.items()}}


def main(options: Options) -> None:
    if unknown := set(options.cases) - CASES.keys():
        raise scripts.UserError(f"No case {', '.join(unknown)}. Choose from {', '.join(CASES)}.")
    if not all(map(importlib.util.find_spec, ("stable_baselines3", "sbx", "sb3_contrib"))):
        raise scripts.UserError("The peers aren't installed. Run pip install '.[peers,mujoco,atari]' in the checkout.")
    race.require(options.device)
    rows = []
    for name in options.cases:
        rows.append(measure(name, options))
        output.write_json(options.out, options.device, cores=options.cores, rows=rows)  # a later case may fail
    print("Steps a second. Start-up (warm cache) is sb3 / sbx / ours; memory follows the columns.")
    print(output.table(rows))
