"""Programs that were written for a release, and must go on working."""

import json
import math
import shutil
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
import toys
from helpers import MINIS, build, rows, toy, train
from torch import nn

from bench import __main__ as cli
from bench import evaluate, scripts
from bench.policy import Policy

pytestmark = pytest.mark.filterwarnings("ignore:.*has changed since")
TESTS = Path(__file__).parents[1]


def agent_of(name, *flags):
    module = scripts.load(name)
    args = module.parse_args(list(flags))
    args = module.with_defaults(args) if "ppo" in name else args
    env = module.make_env(args)
    return module.Agent(args, env.observation_space, env.action_space), env


@pytest.mark.parametrize("name", ["sac_mini", "td3_mini", "dqn_mini"])
def test_make_env_is_replaced_with_an_env_that_reuses_its_array(name):
    module, added = scripts.load(name), []
    action = "discrete" if "dqn" in name else "box"
    module.make_env = lambda args: gym.wrappers.RecordEpisodeStatistics(toys.Counter(action=action))
    add = module.Replay.add
    module.Replay.add = lambda replay, *row: added.append([row[0].item(), row[3].item()]) or add(replay, *row)
    train(module, "run", *toy(name))
    assert added == [[0, 1], [1, 2], [2, 3]] * 16


@pytest.mark.parametrize("name", MINIS)
def test_a_second_optimizer_steps_after_descend(name):
    weight = nn.Parameter(torch.ones(1))
    scripts.load(name).Optimizer([weight], 0.25).descend(100 * weight.sum())
    weight.sum().backward()
    torch.optim.SGD([weight], 0.5).step()
    assert weight.item() == pytest.approx(0.25)


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")
@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize("name", [*MINIS, "dqn", "ppo"])
def test_a_network_goes_through_torchscript(name):
    agent = agent_of(name)[0] if name in MINIS else build(name)[2]
    net = agent.q if "dqn" in name else agent.actor.net if name == "ppo" else agent.actor
    x = torch.randn(5, 3 if name[:3] in ("sac", "td3") else 4)
    torch.testing.assert_close(torch.jit.script(net)(x), net(x))


@pytest.mark.parametrize(
    ("name", "flag"),
    [
        ("ppo_mini", "--max-grad-norm=inf"),
        ("td3_mini", "--noise-clip=inf"),
        ("ppo_mini", "--clip-coef=1e10"),
        ("dqn_mini", "--log-every=1e10"),
    ],
)
def test_a_limit_is_turned_off_by_a_huge_value(name, flag):
    weights = train(name, "run", *toy(name), flag).state_dict()
    same = train(name, "same", *toy(name), flag.split("=")[0] + "=1e6").state_dict()
    torch.testing.assert_close(weights, same)


@pytest.mark.parametrize("name", MINIS)
def test_a_log_subclass_takes_args_alone_and_writes_a_nan(name, tmp_path):
    module = scripts.load(name)

    class Log(module.Log):
        def __init__(self, args):
            super().__init__(args)
            self.write(0, {"charts/best": math.nan})

    module.Log = Log
    train(module, "run", *toy(name))
    assert math.isnan(rows(tmp_path / "run")[0]["charts/best"]) and torch.load("run/weights.pt")["global_step"] == 48


@pytest.mark.parametrize("name", ["sac_mini", "td3_mini", "ppo_mini"])
def test_the_env_takes_a_list_and_times_its_episodes(name):
    _, env = agent_of(name, "--env-id=Pendulum-v1")
    env.reset(seed=0)
    for _ in range(200):
        info = env.step([0.5])[4]
    assert env.unwrapped.last_u == (0.5 if "ppo" in name else 1)
    assert info["episode"]["l"] == 200 and 0 < info["episode"]["t"] < 60


@pytest.mark.parametrize("name", ["dqn_mini", "ppo_mini"])
def test_greedy_takes_an_array_with_one_s_own_network(name):
    agent, _ = agent_of(name)
    net = nn.Sequential(nn.Linear(4, 8), nn.ELU(), nn.Linear(8, 2))
    setattr(agent, "q" if "dqn" in name else "actor", net)
    x = np.random.default_rng(0).normal(0, 3, (50, 4)).astype(np.float32)
    assert agent.greedy(x).tolist() == net(torch.from_numpy(x)).argmax(1).tolist()


def test_q_values_of_the_first_release_s_sac():
    folder = shutil.copytree(TESTS / "format-1/sac", "run")
    today = Policy(folder, script="sac")
    shutil.copy(TESTS / "released/65b65f2/sac_fast.py", "run/script.py")
    obs = np.ones(1)
    assert Policy(folder).q_values(obs) == pytest.approx(today.q_values(obs), abs=1e-6)
    assert len({*today.q_values(obs)}) == 2


@pytest.mark.parametrize("name", ["sac_mini", "ppo_lstm"])
def test_a_run_with_snapshots_plays_as_it_did_and_exports(name, capsys):
    """By its own script, which has no TOOLS, and by today's."""
    folder = Path(shutil.copytree(TESTS / "format-snapshots" / name, "run"))
    for row in map(json.loads, (folder / "evaluations.jsonl").read_text().splitlines()):
        for script in (None, name):
            ((total, _),) = evaluate.play(Policy(folder, script=script, step=row["global_step"]), 1)
            assert total == pytest.approx(row["eval/return_mean"], rel=1e-4)
    cli.main(["evaluate", "run", "--snapshots", "--episodes=1"])
    cli.main(["export", "run", "--steps=5"])
    out = capsys.readouterr().out
    assert ", 0 to go" in out and "acted as the policy does" in out


def test_a_released_copy_is_checked_and_tuned(capsys):
    script = str(TESTS / "format-snapshots/sac_mini/script.py")
    cli.main(["check", script, "--modes", "baseline+lerp", "eager", "--updates=8", "--", "--hidden-sizes=8"])
    cli.main(["tuned", script, "Pendulum-v1"])
    out = capsys.readouterr().out
    assert out.count("| ok ") == 2 and "--learning-starts=100" in out


def test_released_import_paths():
    from bench.evaluate import SavedRun, play  # noqa: F401
    from bench.policy import leaves
    from bench.scripts import UserError, find, load, parse

    assert parse(load(find("dqn_mini")), ["--seed=4"]).seed == 4
    assert [name for name, _, _ in leaves(toys.OBSERVATIONS["dict"])] == ["obs.a", "obs.b.c"]
    with pytest.raises(UserError):
        find("no_such_script")
