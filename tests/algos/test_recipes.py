"""Every recipe applies, trains, compiles to one graph per branch, and matches its baseline."""

import copy
import functools
import itertools
import os
import re
import subprocess
import sys

import gymnasium as gym
import numpy as np
import pytest
import torch
import toys
from helpers import (
    CASES,
    RECIPES,
    assert_same,
    at,
    checkpoint,
    faults,
    kept,
    on,
    recent_return,
    recipe,
    refusal,
    rewritten,
    toy,
    train,
)

from briskrl.check import check, standin
from briskrl.common.errors import UserError
from briskrl.common.loading import load
from briskrl.policy.policy import Policy
from briskrl.study import results

AIM = "--env-id toys:AimFlat-v0 --hidden-sizes 32 32 --learning-starts 200 --total-timesteps 1000 --batch-size 32"
SAC = f"{AIM} --policy-lr 5e-3 --q-lr 1e-2 --no-autotune --alpha 0.02"
DQN = f"{AIM} --train-frequency 1 --target-network-frequency 50 --learning-rate 3e-3 --end-e 0"
MANY = "--num-envs 16 --hidden-sizes 32 32 --log-every 32"
FLAGS = {
    "untraced": "--policy-frequency=2",
    "droq": "--gradient-steps=4 --policy-frequency=4",
    "redq": "--num-critics=4",
    "muon": "--hidden-sizes 16 8",
    "ppo-masks": "--env-id=toys:Masked-v0",
    "dqn-masks": "--env-id=toys:Masked-v0",
    "between-episodes": '--env-kwargs={"max_episode_steps":4}',
    "discrete-sac": "--env-id=CartPole-v1",
    "multidiscrete": "--env-id=toys:Pair-v0",
    "hindsight": "--env-id=toys:Reach-v0",
    "maniskill": "--env-id=PickCube-v1 --num-envs=4",
    "isaac-lab": "--env-id=Isaac-Cartpole --num-envs=4",
    "fastsac": "--num-envs=4 --batch-size=16 --norm-obs",
    "state-std": "--env-id=Pendulum-v1",
    "early-stop": "--env-id=toys:Counter-v0",
    "fasttd3": "--num-envs=4 --batch-size=16",
    "pqn": "--num-envs=4",
    "torchrun": "--num-envs=4",
}
TASKS = {  # flags, and the training return to beat; random play gets -1 or less
    "crossq": (f"{SAC} --policy-frequency 3", -0.3),
    "redq": (f"{SAC} --num-critics 4", -0.3),
    "resets": (f"{SAC} --total-timesteps 1500", -0.3),
    "discrete-sac": (f"{SAC} --env-id toys:AimDiscrete-v0", -0.2),
    "prioritised": (f"{DQN} --env-id toys:AimDiscrete-v0", -0.2),
    "rmsprop": (f"{DQN} --env-id toys:AimDiscrete-v0", -0.2),
    "muon": (f"{DQN} --env-id toys:AimDiscrete-v0", -0.2),
    "c51": (f"{DQN} --env-id toys:AimDiscrete-v0 --learning-rate 1e-2", -0.2),
    "multidiscrete": ("--env-id toys:Pair-v0 --total-timesteps 6000 --learning-rate 5e-3", -0.2),
    "pqn": (f"{MANY} --env-id toys:AimDiscrete-v0 --num-steps 8 --total-timesteps 12000 --learning-rate 1e-2", -0.2),
    "fastsac": (
        f"{MANY} --env-id toys:AimFlat-v0 --total-timesteps 6400 --learning-starts 320 --q-lr 1e-2"
        " --initial-alpha 0.001",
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


@pytest.mark.parametrize("name", RECIPES)
def test_recipe(name, tmp_path, trace_only, stand_ins):
    flags = ["--hidden-sizes=16", *FLAGS.get(name, "").split()]
    captured, compiled = check.check(check.Options(recipe(name, tmp_path), ("cudagraphs", "compile"), 16), flags)
    assert [captured.get("_fault"), compiled.get("_fault")] == [None, None]
    script = next(iter(RECIPES[name].diffs))
    branches = 2 if script == "td3_fast.py" or name == "droq" else 1
    bookkeeping = {"ppo_vector.py": 3, "sac_vector.py": 1}.get(script, 0)  # acting, scoring and the envs' sums
    late_final_obs = name in ("maniskill", "isaac-lab")  # the sums have a graph with it, and one without
    assert compiled["graphs"] == (0 if name == "untraced" else branches + bookkeeping + late_final_obs)
    assert captured["result"] == "ok"


@pytest.mark.parametrize("name", RECIPES)
def test_a_recipe_keeps_its_state_across_a_resume(name, tmp_path, stand_ins):
    flags = ["--hidden-sizes=16", *FLAGS.get(name, "").split()]
    assert faults(recipe(name, tmp_path), flags, "resume", updates=16) == []


def test_priorities_that_are_not_saved_are_noticed(tmp_path):
    unsaved = (r"(self.priority = nn.Buffer.*)\)$", r"\1, persistent=False)")
    script = rewritten(recipe("prioritised", tmp_path), tmp_path, unsaved)
    assert faults(script, [], "resume", updates=16)[0].startswith("agent.priority didn't")


@pytest.mark.parametrize("name", TASKS)
@pytest.mark.quick("c51", "prioritised", "pqn", "fastsac")
def test_recipe_learns(name, tmp_path):
    flags, bar = TASKS[name]
    train(recipe(name, tmp_path), "run", *flags.split())
    assert recent_return(tmp_path / "run") > bar


def test_rmsprop_is_torch_s(tmp_path):
    ours, x = torch.nn.Linear(3, 2), torch.randn(8, 3)
    theirs = copy.deepcopy(ours)
    optimizer = load(recipe("rmsprop", tmp_path)).Optimizer(ours.parameters(), 1e-3)
    reference = torch.optim.RMSprop(theirs.parameters(), 1e-3)
    for _ in range(20):
        optimizer.zero_grad()
        ours(x).square().mean().backward()
        optimizer.step()
        reference.zero_grad()
        theirs(x).square().mean().backward()
        reference.step()
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())


@pytest.mark.parametrize("shape", [(6, 10), (10, 6)])
def test_muon_is_torch_s(shape, tmp_path):
    torch.manual_seed(0)
    ours, theirs = (torch.nn.Parameter(torch.zeros(shape)) for _ in range(2))
    muon = load(recipe("muon", tmp_path)).Muon(ours, 0.01)
    reference = torch.optim.Muon([theirs], 0.01, weight_decay=0, adjust_lr_fn="match_rms_adamw")
    for _ in range(10):
        ours.grad = theirs.grad = torch.randn(shape)
        muon.step()
        reference.step()
    assert (ours - theirs).norm() < 0.02 * theirs.norm()  # torch's is in bf16


@pytest.mark.filterwarnings("error:Detected call of")
def test_a_scheduler_drives_our_rate(tmp_path):
    module, rates = load(recipe("schedule", tmp_path)), []
    module.Agent.update = lambda agent, replay: rates.append(agent.optimizer.lr.item()) or {}
    record = module.Run.record
    module.Run.record = lambda run, step, stats: setattr(run, "signal", step == 30) or record(run, step, stats)
    with pytest.raises(SystemExit):
        train(module, "run", *toy("dqn"), "--learning-rate=0.1")
    train(module, "run", "--resume")
    assert rates == pytest.approx(0.05 * (1 + np.cos(np.pi * np.arange(18) / 18)), abs=1e-6)


def test_c51_projects_onto_the_nearest_atoms_and_a_policy_gives_its_means(tmp_path):
    agent = train(recipe("c51", tmp_path), "run", *toy("dqn"))
    target = agent.project(torch.tensor([[0.5, 4.0, 999.0]]), torch.tensor([[0.4, 0.5, 0.1]]))[0]
    found = {round(agent.atoms[i].item()): target[i].item() for i in range(101) if target[i] > 1e-5}
    assert found == pytest.approx({0: 0.3, 2: 0.1, 4: 0.5, 100: 0.1}, abs=1e-5)
    means = agent.q(torch.ones(1, 1)).reshape(3, 101).softmax(-1) @ agent.atoms
    assert Policy("run").q_values(np.ones(1)) == pytest.approx(means.tolist(), abs=1e-4)


def test_n_step_stops_at_an_episode_s_end(tmp_path):
    train(recipe("n-step", tmp_path), "run", *toy("dqn", n=4), "--gamma=0.5", "--total-timesteps=4")
    obs, _, reward, next_obs, left_out = checkpoint("run")["replay"]["rows"].T.tolist()
    assert (obs, reward, next_obs) == ([0, 1, 2, 3], [1.75, 1.75, 1.5, 1], [3, 4, 4, 4])
    assert [0.5 * (1 - x) for x in left_out] == [0.125, 0.125, 0.25, 0.5]


def test_normalised_observations_are_inside_the_loaded_policy(tmp_path):
    agent = train(recipe("norm-obs", tmp_path), "run", *toy("sac", offset=1000))
    assert agent.obs_norm.running_mean.item() == pytest.approx(1001 * (1 - 0.999**18), rel=1e-3)
    assert Policy("run")(np.ones(1)) == pytest.approx(agent.greedy(torch.ones(1)).tolist(), abs=1e-6)


def test_bf16_rounds_the_hidden_layers_and_nothing_that_is_kept(tmp_path):
    exact, rounded = (
        train(s, str(i), *toy("sac")).state_dict() for i, s in enumerate(("sac", recipe("bf16", tmp_path)))
    )
    assert {key: x.dtype for key, x in rounded.items()} == {key: x.dtype for key, x in exact.items()}
    assert 1e-5 < (rounded["critic_optimizer.m"] / exact["critic_optimizer.m"] - 1).abs().nanmedian() < 0.1


def test_fastsac_s_published_flags_parse_and_its_projection_keeps_the_mean(tmp_path):
    module = load(recipe("fastsac", tmp_path))
    args = module.parse_args(RECIPES["fastsac"].head["Flags"].split())
    assert (args.buffer_size / args.num_envs, args.gradient_steps / args.policy_frequency, args.tau) == (1024, 2, 0.125)
    agent = module.Agent(args, *[gym.spaces.Box(-1, 1, (1,))] * 2)
    returns, p = 1 + 0.5 * agent.atoms[None], torch.randn(2, 1, 101).softmax(-1)
    torch.testing.assert_close(agent.project(returns, p) @ agent.atoms, (p * returns).sum(-1), rtol=0, atol=1e-4)


def test_hindsight_stores_goals_that_were_reached_later_with_their_rewards(tmp_path):
    module, added = load(recipe("hindsight", tmp_path)), []
    add = module.Replay.add
    module.Replay.add = lambda replay, *row: added.append(row) or add(replay, *row)
    train(module, "run", "--env-id=toys:Reach-v0", "--hidden-sizes=8", "--learning-starts=4", "--total-timesteps=5")
    assert len(added) == 5 + 4 * 5 and [row[2] for row in added[:5]] == [-1] * 5
    reached = [row[3][0] for row in added[:5]]
    for i, (obs, action, reward, next_obs, _) in enumerate(added[5:]):
        real = added[i // 4]
        assert (obs[0], action, next_obs[0]) == (real[0][0], real[1], real[3][0])
        assert obs[1] == next_obs[1] in reached[i // 4 :] and reward == -(abs(next_obs[0] - obs[1]) > 0.05).item()


def test_demonstrations_fill_the_replay_in_the_agent_s_units(tmp_path):
    module = load(recipe("demonstrations", tmp_path))
    replays = kept(module, "Replay")
    demos = {"obs": [[7], [8]], "action": [[0, 10], [0.75, -5]], "reward": [5, 6], "next_obs": [[8], [9]]}
    np.savez("demos.npz", **demos, terminated=[False, True])
    flags = [*toy("sac", action="uneven"), "--demos=demos.npz"]
    train(module, "run", *flags)
    assert replays[0].rows[:2].tolist() == [[7, -1, 1, 5, 8, 0], [8, 0.5, -0.5, 6, 9, 1]]
    np.savez("demos.npz", **demos, terminated=[False])
    assert "five arrays of one length" in refusal(module, *flags)


@pytest.mark.parametrize(("flag", "last"), [("--goal=3", 60), ("--patience=30", 90)])
def test_a_run_stops_at_its_goal_or_plateau_and_counts_as_finished(flag, last, tmp_path):
    script = recipe("early-stop", tmp_path)
    train(script, "run", *toy("dqn"), "--total-timesteps=1000", flag)
    assert torch.load("run/weights.pt")["global_step"] == last  # the 20th episode ends at step 60
    assert results.read_run(tmp_path / "run")["final"] == 3


def test_torchrun_s_ranks_play_apart_and_end_at_equal_weights_and_normalisers(tmp_path):
    script = recipe("torchrun", tmp_path)
    launcher = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
    launcher += ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    flags = ["--num-envs=8", "--total-timesteps=1024", "--log-every=1", "--target-kl=0.001", "--run-dir=run"]
    env = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    subprocess.run([sys.executable, *launcher, script, *flags], env=env, check=True, timeout=120)
    first, second = (torch.load(f"{folder}/weights.pt")["agent"] for folder in ("run", "run-rank1"))
    assert_same(first, second)
    assert 900 < first["obs_norm.count"] < 1024 and first["optimizer.bias1"] > 0
    assert recent_return(tmp_path / "run") != recent_return(tmp_path / "run-rank1")


def test_an_untraced_update_is_replayed_and_check_finds_a_value_that_it_froze(tmp_path):
    module, calls = load(recipe("untraced", tmp_path)), []
    update = module.Agent.update
    module.Agent.update = functools.wraps(update)(lambda *inputs: calls.append(1) or update(*inputs))
    with standin.fake_cuda():
        agent = train(module, "run", *toy("sac"), "--cudagraphs")
    assert (len(calls), agent.critic_optimizer.state_dict()["state"][0]["step"]) == (2, 18)  # warm-up and recording
    script = rewritten(recipe("untraced", tmp_path), tmp_path, at(110, "args.gamma = 0.5"))
    assert "differs" in faults(script, ["--hidden-sizes=16"], "cudagraphs")[0]


@pytest.mark.parametrize("script", ["sac", "td3"])
def test_updates_wait_for_an_episode_s_end_and_none_is_lost_to_a_resume(script, tmp_path):
    module, stored = load(recipe("between-episodes", tmp_path, script)), []
    module.Agent.update = lambda agent, replay, *_: stored.append(replay.count) or {}
    flags = [*toy(script, n=10), "--learning-starts=4", "--train-frequency=2", "--gradient-steps=3"]
    train(module, "run", *flags, "--total-timesteps=24")
    assert stored == [10] * 9 + [20] * 15
    train(module, "run", "--resume", "--total-timesteps=34")  # which starts a new episode
    assert stored[24:] == [34] * 21


@pytest.mark.parametrize("double", ["--double-q", "--no-double-q"])
def test_dqn_neither_takes_a_masked_action_nor_bootstraps_from_one(double, tmp_path, monkeypatch):
    module = load(recipe("dqn-masks", tmp_path))
    agent = train(module, "run", *toy("dqn"), *on("toys:Masked-v0"), "--eval-max-steps=50", "--gamma=0.5", double)
    replay = module.Replay(agent.args, 6, 1)  # the env has asserted that each action was allowed
    for _ in range(2):
        replay.add([1, 0, 0, 0, 0, 0], 0, 0, [0, 1, 1, 0, 0, 0], False)
    for net in (agent.q, agent.target_q):
        net[-1].weight.data.zero_()
        net[-1].bias.data.copy_(torch.tensor([0, 2, 6, 100]))
    assert agent.update(replay)["losses/td_loss"] == (0.5 * 6) ** 2
    misplaced = gym.spaces.Dict(a=gym.spaces.Box(0, 1, (2,)), mask=gym.spaces.MultiBinary(4))
    monkeypatch.setattr(toys.Masked, "observation_space", misplaced)
    assert "Put the mask there" in refusal(module, *on("toys:Masked-v0"))


def test_correlated_noise_has_its_deviation_and_correlation_and_starts_afresh(tmp_path):
    module = load(recipe("correlated-noise", tmp_path))
    module.Agent.greedy = lambda agent, obs: torch.zeros(len(obs), agent.action_dim)
    replays = kept(module, "Replay")
    flags = "--total-timesteps=20000 --buffer-size=20000 --learning-starts=0 --train-frequency=99999"
    train(module, "run", *toy("td3", n=10), *flags.split(), "--noise-correlation=0.8", "--exploration-noise=0.1")
    noise = replays[0].rows[10:, 1].view(-1, 10).numpy()  # [episodes, steps]
    assert noise.std(0) == pytest.approx([0.1] * 10, abs=0.005)
    assert np.corrcoef(noise.T)[0] == pytest.approx(0.8 ** np.arange(10), abs=0.06)
    assert abs(np.corrcoef(noise[:-1, -1], noise[1:, 0])[0, 1]) < 0.06


PAIRS = [(a, b, script) for a, b in itertools.combinations(RECIPES, 2) for script in RECIPES[a].diffs]
PAIRS = [f"{a} {b} {script}" for a, b, script in PAIRS if script in RECIPES[b].diffs]
OTHERS = [f"{name} {script}" for name, found in RECIPES.items() for script in [*found.diffs][1:]]


@pytest.mark.parametrize("case", PAIRS + OTHERS)
@pytest.mark.quick("droq redq *", "c51 n-step *", "crossq droq *", "bf16 td3*", "rmsprop ppo_fast.py")
def test_recipes_clash_by_name_or_train_together(case, tmp_path, stand_ins):
    *names, script = case.split()
    try:
        copied = recipe(" ".join(names), tmp_path, script)
    except UserError as error:
        assert {*re.match(r"(\S+) and (\S+) clash", str(error)).groups()} == {*names}
        return
    names.sort(key=lambda name: name != "early-stop")  # so that the other's env is the one that counts
    flags = CASES[script[:-3].removesuffix("_fast")][1] + " ".join(FLAGS.get(name, "") for name in names).split()
    assert faults(copied, flags, "eager", updates=8) == []
