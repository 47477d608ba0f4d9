"""Every diff in docs/recipes.md applies, trains, compiles to one graph per branch, and matches its baseline."""

import copy
from collections import deque

import numpy as np
import pytest
import torch
from helpers import RECIPE_PAGE, RECIPES, recent_return, recipe, toy, train

from bench import scripts
from bench.policy import Policy
from bench.verify import check

AIM = "--env-id toys:AimFlat-v0 --hidden-sizes 32 32 --learning-starts 200 --total-timesteps 1000 --batch-size 32"
SAC = f"{AIM} --policy-lr 5e-3 --q-lr 1e-2 --no-autotune --alpha 0.02"
DQN = f"{AIM} --train-frequency 1 --target-network-frequency 50 --learning-rate 3e-3 --end-e 0"
FLAGS = {
    "LayerNorm and dropout critics (DroQ)": "--gradient-steps=4 --policy-frequency=4",
    "REDQ": "--num-critics=4",
    "Muon": "--hidden-sizes 16 8",
    "Action masks for PPO": "--env-id=toys:Masked-v0",
    "Discrete SAC": "--env-id=CartPole-v1",
    "MultiDiscrete actions in PPO": "--env-id=toys:Pair-v0",
}
TASKS = {  # flags, and the training return to beat; random play gets -1 or less
    "CrossQ": (f"{SAC} --policy-frequency 3", -0.3),
    "REDQ": (f"{SAC} --num-critics 4", -0.3),
    "Periodic network resets": (f"{SAC} --total-timesteps 1500", -0.3),
    "Discrete SAC": (f"{SAC} --env-id toys:AimDiscrete-v0", -0.2),
    "Prioritised replay": (f"{DQN} --env-id toys:AimDiscrete-v0", -0.2),
    "RMSprop": (f"{DQN} --env-id toys:AimDiscrete-v0", -0.2),
    "Muon": (f"{DQN} --env-id toys:AimDiscrete-v0", -0.2),
    "C51": (f"{DQN} --env-id toys:AimDiscrete-v0 --learning-rate 1e-2", -0.2),
    "MultiDiscrete actions in PPO": ("--env-id toys:Pair-v0 --total-timesteps 6000 --learning-rate 5e-3", -0.2),
}


def test_all_recipes_are_found():
    assert len(RECIPES) == RECIPE_PAGE.count("```diff") == 17


@pytest.mark.parametrize("title", RECIPES)
def test_recipe(title, tmp_path, trace_only):
    flags = ["--hidden-sizes=16", *FLAGS.get(title, "").split()]
    captured, compiled = check.check(check.Options(recipe(title, tmp_path), ("cudagraphs", "compile"), 16), flags)
    assert [captured.get("_fault"), compiled.get("_fault")] == [None, None]
    branches = 2 if RECIPES[title][0].startswith("td3") or "DroQ" in title else 1
    assert compiled["graphs"] == branches


@pytest.mark.parametrize("title", TASKS)
@pytest.mark.quick("C51", "Muon", "Prioritised replay")
def test_recipe_learns(title, tmp_path):
    flags, bar = TASKS[title]
    train(recipe(title, tmp_path), "run", *flags.split())
    assert recent_return(tmp_path / "run") > bar


def test_rmsprop_is_torch_s(tmp_path):
    ours, x = torch.nn.Linear(3, 2), torch.randn(8, 3)
    theirs = copy.deepcopy(ours)
    optimizer = scripts.load(recipe("RMSprop", tmp_path)).Optimizer(ours.parameters(), 1e-3)
    reference = torch.optim.RMSprop(theirs.parameters(), 1e-3)
    for _ in range(20):
        optimizer.descend(ours(x).square().mean())
        reference.zero_grad()
        theirs(x).square().mean().backward()
        reference.step()
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())


@pytest.mark.parametrize("shape", [(6, 10), (10, 6)])
def test_muon_is_torch_s(shape, tmp_path):
    torch.manual_seed(0)
    ours, theirs = (torch.nn.Parameter(torch.zeros(shape)) for _ in range(2))
    muon = scripts.load(recipe("Muon", tmp_path)).Muon(ours, 0.01)
    reference = torch.optim.Muon([theirs], 0.01, weight_decay=0, adjust_lr_fn="match_rms_adamw")
    for _ in range(10):
        ours.grad = theirs.grad = torch.randn(shape)
        muon.step()
        reference.step()
    assert (ours - theirs).norm() < 0.02 * theirs.norm()  # torch's is in bf16


@pytest.mark.filterwarnings("error:Detected call of")
def test_a_scheduler_drives_our_rate(tmp_path):
    module, rates = scripts.load(recipe("A learning rate schedule", tmp_path)), []
    module.Agent.update = lambda agent, replay: rates.append(agent.optimizer.lr.item()) or {}
    train(module, "run", *toy("dqn_mini"), "--learning-rate=0.1")
    assert rates == pytest.approx(0.05 * (1 + np.cos(np.pi * np.arange(18) / 18)), abs=1e-6)


def test_c51_projects_onto_the_nearest_atoms_and_a_policy_gives_its_means(tmp_path):
    agent = train(recipe("C51", tmp_path), "run", *toy("dqn_mini"))
    target = agent.project(torch.tensor([[0.5, 4.0, 999.0]]), torch.tensor([[0.4, 0.5, 0.1]]))[0]
    found = {round(agent.atoms[i].item()): target[i].item() for i in range(101) if target[i] > 1e-5}
    assert found == pytest.approx({0: 0.3, 2: 0.1, 4: 0.5, 100: 0.1}, abs=1e-5)
    means = agent.q(torch.ones(1, 1)).reshape(3, 101).softmax(-1) @ agent.atoms
    assert Policy("run").q_values(np.ones(1)) == pytest.approx(means.tolist(), abs=1e-4)


def test_n_step_stops_at_an_episode_s_end(tmp_path):
    module, no = scripts.load(recipe("n-step returns", tmp_path)), np.zeros(2, bool)
    ends = [no, np.array([False, True]), no]
    window = deque((np.full((2, 1), t), no, np.ones(2), np.full((2, 1), t + 1), no, ends[t]) for t in range(3))
    _, _, reward, next_obs, _, discount = module.n_step(window, 0.5)
    assert (reward.tolist(), next_obs.tolist(), discount.tolist()) == ([1.75, 1.5], [[3], [2]], [0.125, 0.25])
