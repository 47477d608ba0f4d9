"""Every recipe applies to each of its scripts, combines as the manual says, and matches its baseline in one graph."""

import itertools
import re

import pytest
from helpers import (
    ALL,
    CASES,
    RECIPES,
    SMALL,
    VECTOR,
    column,
    first_return,
    recent_return,
    recipe,
    train,
)

from briskrl import command as cli
from briskrl.check import check
from briskrl.command import combining
from briskrl.common.errors import UserError
from briskrl.common.loading import HOME as ROOT
from briskrl.common.loading import find
from briskrl.policy.policy import Policy

AIM = "--env-id toys:AimFlat-v0 --hidden-sizes 32 32 --learning-starts 200 --total-timesteps 1000 --batch-size 32"
SAC = f"{AIM} --policy-lr 5e-3 --q-lr 1e-2 --no-autotune --alpha 0.02"
DQN = f"{AIM} --train-frequency 1 --target-network-frequency 50 --learning-rate 3e-3 --end-e 0"
MANY = "--num-envs 16 --hidden-sizes 32 32 --log-every 32"
FLAGS = {
    "untraced": "--policy-frequency=2",
    "droq": "--gradient-steps=4 --policy-frequency=4",
    "redq": "--num-critics=4",
    "muon": "--hidden-sizes 16 8",
    "drq": "--env-id=briskrl.simulators:Slide-v0 --feature-size=8",
    "c51": "--atoms=11 --max-clamped=1",
    "rainbow": "--atoms=11 --max-clamped=1",
    "ppo-masks": "--env-id=toys:Masked-v0",
    "dqn-masks": "--env-id=toys:Masked-v0",
    "between-episodes": '--env-kwargs={"max_episode_steps":4}',
    "discrete-sac": "--env-id=CartPole-v1",
    "multidiscrete": "--env-id=toys:Pair-v0",
    "hindsight": "--env-id=toys:Reach-v0",
    "maniskill": "--env-id=PickCube-v1 --num-envs=4",
    "isaac-lab": "--env-id=Isaac-Cartpole --num-envs=4",
    "fastsac": "--num-envs=4 --batch-size=16 --norm-obs --max-clamped=1",
    "state-std": "--env-id=Pendulum-v1",
    "fasttd3": "--num-envs=4 --batch-size=16 --max-clamped=1",
    "pqn": "--num-envs=4",
    "torchrun": "--num-envs=4",
}
TASKS = {  # flags, and the training return to beat; random play gets -1 or less
    "crossq": (f"{SAC} --policy-frequency 3", -0.3),
    "redq": (f"{SAC} --num-critics 4", -0.3),
    "resets": (f"{SAC} --total-timesteps 1500", -0.3),
    "discrete-sac": (f"{SAC} --env-id toys:AimDiscrete-v0", -0.2),
    "prioritised": (f"{DQN} --env-id toys:AimDiscrete-v0", -0.2),
    "noisy-dueling": (f"{DQN} --env-id toys:AimDiscrete-v0 --start-e 0", -0.2),
    "rmsprop": (f"{DQN} --env-id toys:AimDiscrete-v0", -0.2),
    "muon": (f"{DQN} --env-id toys:AimDiscrete-v0", -0.2),
    "c51": (f"{DQN} --env-id toys:AimDiscrete-v0 --learning-rate 1e-2", -0.2),
    "multidiscrete": ("--env-id toys:Pair-v0 --total-timesteps 6000 --learning-rate 5e-3", -0.2),
    "pqn": (f"{MANY} --env-id toys:AimDiscrete-v0 --num-steps 8 --total-timesteps 12000 --learning-rate 1e-2", -0.2),
    "fastsac": (
        f"{MANY} --env-id toys:AimFlat-v0 --total-timesteps 6400 --learning-starts 320 --q-lr 1e-2"
        " --initial-alpha 0.001 --v-min -20 --v-max 20",
        -0.4,
    ),
    "norm-obs": (SAC, -0.3),
    "bf16": (SAC, -0.3),
    "between-episodes": (SAC, -0.3),
    "n-step": (f"{DQN} --env-id toys:AimDiscrete-v0", -0.2),
    "state-std": (
        "--env-id toys:Aim-v0 --total-timesteps 8000 --num-steps 256 --num-minibatches 2 --learning-rate 3e-3",
        -0.4,
    ),
    "fasttd3": (f"{MANY} --env-id toys:AimFlat-v0 --total-timesteps 6400 --learning-starts 320 --q-lr 1e-2", -0.6),
}


@pytest.mark.parametrize("name", TASKS)
@pytest.mark.quick("pqn")
def test_recipe_learns(name, tmp_path):
    flags, bar = TASKS[name]
    script = "dqn" if flags.startswith(DQN) else None
    train(recipe(name, tmp_path, script), "run", *flags.split())
    assert recent_return(tmp_path / "run") > bar


def flags_of(names, script):
    """For a small run on an env that suits all these recipes."""
    base = {"ppo_vector": [*SMALL, "--num-envs=4"], "ppo": SMALL}.get(script) or CASES[script][1]
    flags = [word for word in base if "max_episode_steps" not in word and word != "--env-kwargs"]
    flags += " ".join(FLAGS.get(name, "") for name in sorted(names)).split()
    if "drq" in names:
        flags.remove("--start-e=0.3")
    if {"hindsight", "discrete-sac"} <= {*names}:
        flags += ['--env-kwargs={"discrete":true}']
    elif {"hindsight", "between-episodes"} <= {*names}:
        flags += ["--env-kwargs={}"]
    return flags + ["--actor-obs", "mask", "obs"] * ("ppo-masks" in names and script == "ppo_vector")


def assert_one_graph_and_the_baseline_s_weights(names, script, folder):
    """The stand-in refuses whatever would wait for a GPU, and the run stops if an update needs Python."""
    copied = recipe(" ".join(names), folder, script)
    rows = check.check(check.Options(copied, ("compile+cudagraphs", "resume"), 8), flags_of(names, script))
    assert [(row["result"], row.get("_fault")) for row in rows] == [("ok", None)] * 2


OFFERED = [f"{name} {script}" for name, found in RECIPES.items() for script in found.hunks]


@pytest.mark.parametrize("case", OFFERED)
@pytest.mark.quick("crossq *", "f*_vector", "pqn *", "multidiscrete *", "ppo-masks *_*", "redq *", "untraced *")
def test_a_recipe_alone(case, tmp_path, stand_ins):
    name, script = case.split()
    assert_one_graph_and_the_baseline_s_weights([name], script, tmp_path)


def clashes():
    """The pairs in the manual's table."""
    table = (ROOT / "docs/recipes.md").read_text().split("## Combining")[1].split("\n## ")[0]
    rows = [[re.findall(r"`([\w-]+)`", cell) for cell in row] for row in re.findall(r"(?m)^\|(.*)\|(.*)\|$", table)]
    return {frozenset([a, b]) for left, right in rows for a in left for b in right}


def test_every_pair_combines_or_is_refused_as_the_manual_s_table_says():
    refused = set()
    for a, b in itertools.combinations(RECIPES.values(), 2):
        for script in a.hunks.keys() & b.hunks.keys():
            try:
                source = combining.apply([a, b], find(script).read_text(), script)
            except UserError as error:
                assert " clash. " in str(error)
                refused.add(frozenset([a.name, b.name]))
            else:
                assert frozenset([a.name, b.name]) not in CLASHES and a.name in source and b.name in source
    assert refused == CLASHES


def crowds(script):
    """Sets of recipes, as large as they can be, that between them hold every pair that combines."""
    names = [name for name, found in RECIPES.items() if script in found.hunks]
    left = [pair for pair in itertools.combinations(names, 2) if frozenset(pair) not in CLASHES]
    while left:
        crowd = [*left[0]]
        for name in [*itertools.chain(*left), *names]:
            if name not in crowd and not any(frozenset([name, other]) in CLASHES for other in crowd):
                crowd.append(name)
        left = [pair for pair in left if not {*pair} <= {*crowd}]
        yield crowd


CLASHES = clashes()


CROWDS = {f"{script}-{i}": crowd for script in [*ALL, *VECTOR] for i, crowd in enumerate(crowds(script))}


@pytest.mark.parametrize("case", CROWDS)
@pytest.mark.quick("sac-[01]", "td3-0", "dqn-1", "dqn_atari-[01]", "ppo-[01]", "ppo_vector-0")
def test_recipes_together(case, tmp_path, stand_ins):
    assert_one_graph_and_the_baseline_s_weights(CROWDS[case], case.split("-")[0], tmp_path)


CATCH = "--env-id briskrl.simulators:Catch-v0 --frame-stack 1 --hidden-sizes 64 --learning-rate 1e-3 --num-envs 4"
WHOLE = {  # the script, its flags, and the greedy return to beat
    "rainbow": (
        "dqn_atari",
        f"{CATCH} --total-timesteps 2400 --learning-starts 200 --buffer-size 5000 --target-network-frequency 100"
        " --double-q --start-e 0 --end-e 0 --atoms 11 --v-min -1 --v-max 1",
        0.8,
    ),
    "rainbow-cartpole": (
        "dqn",
        " ".join(f for n in ("noisy-dueling", "rainbow") for f in RECIPES[n].flags("dqn")),
        195,
    ),
    "drq": (
        "dqn_atari",
        "--frame-stack 1 --action-repeat 1 --hidden-sizes 64 64 --batch-size 32 --learning-rate 5e-4 --tau 0.05"
        " --total-timesteps 3000 --learning-starts 300 --buffer-size 5000 --exploration-fraction 1 --end-std 0.3",
        0.5,
    ),
}


@pytest.mark.filterwarnings("ignore:This policy expects")
@pytest.mark.parametrize("case", WHOLE)
@pytest.mark.quick("rainbow")
def test_a_whole_algorithm_learns_resumes_loads_and_exports(case, tmp_path, capsys):
    script, flags, bar = WHOLE[case]
    copied = recipe(case.split("-")[0], tmp_path, script)
    total = train(copied, "run", *flags.split()).args.total_timesteps
    assert column("run", "eval/return_mean")[0] > bar
    train(copied, "run", "--resume", f"--total-timesteps={total + 8}", "--eval-episodes=1")
    assert first_return(Policy("run")) == pytest.approx(column("run", "eval/return_mean")[1], abs=1e-5)
    cli.main(["export", "run", "--out=policy.pt2", "--steps=20"])
    assert "acted as the policy does for 20 steps" in capsys.readouterr().out
