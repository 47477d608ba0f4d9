"""A run is opened only with the code and values that trained it, and anything else is named."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import (
    assert_same,
    at,
    benchmark,
    column,
    counting,
    faults,
    launch,
    on,
    recipe,
    rewritten,
    small,
    toy,
    train,
)

import briskrl
from briskrl import command as cli
from briskrl.common.errors import UserError
from briskrl.common.loading import load
from briskrl.policy.policy import Policy
from briskrl.runs import logs

PEEK = """
class Peek(gym.ObservationWrapper):
    def observation(self, obs):
        return obs + 10 * self.unwrapped.t


def peeking(env):
    return gym.wrappers.TransformObservation(env, lambda obs: obs + 10 * env.unwrapped.t, None)


"""
UNIT = """
import enum


class Unit(enum.Enum):
    relu = 1
    tanh = 2


"""
RENAMED = [
    (r"\bq\b(?![-'])", "scores"),
    (r"\bstart_e\b", "first_epsilon"),
    (r"\bend_e\b", "last_epsilon"),
    (r"\blearning_starts\b", "warm_up"),
    (r"\blerp\b(?!_)", "in_place"),
]


@pytest.mark.filterwarnings("ignore:This policy expects")
@pytest.mark.parametrize("wrapper", ["Peek(env)", "peeking(env)"])
def test_a_wrapper_that_may_read_the_env_stays_on_the_policy_s_env(wrapper, tmp_path):
    edits = (r"^(?=def make_env)", PEEK), (r"^( +)env = gym\.make\(.*\n", rf"\g<0>\1env = {wrapper}\n")
    agent = train(rewritten("td3", tmp_path, *edits), "run", *toy("td3"))
    policy = Policy("run")
    with pytest.raises(UserError, match="needs its make_env's (Peek|TransformObservation). Step policy.make_env"):
        policy(np.ones(1))
    env = policy.make_env()
    obs = env.step(policy(env.reset()[0]))[0]
    assert obs == 11 and policy(obs) == pytest.approx(agent.greedy(torch.tensor([11.0])).tolist(), abs=1e-6)


def test_values_that_json_can_t_hold_come_back(tmp_path):
    fields = "    unit: Unit = Unit.relu\n    notes: Path = Path('a')\n    thing: object = None\n"
    script = rewritten("dqn", tmp_path, (r"^(?=@dataclasses.dataclass)", UNIT), (r"^(?=    gamma: )", fields))
    module = load(script)
    short = {"total_timesteps": 20, "learning_starts": 10}
    module.train(module.Args(**short, unit=module.Unit.tanh, notes=Path("b"), run_dir="run"))
    args = Policy("run").run.args
    assert (args.unit.name, args.notes) == ("tanh", Path("b"))
    module.train(module.Args(**short, thing=object(), run_dir="odd"))
    with pytest.warns(UserWarning, match="holds thing only as"):
        Policy("odd")


def test_an_edited_module_is_named_even_in_a_copy_without_dates(tmp_path):
    Path("models").mkdir()
    for file in ("consts.py", "models/net.py"):
        Path(file).write_text("SCALE = 1")
    script = rewritten("td3", tmp_path, (r"^import tyro\n", r"\g<0>from consts import SCALE\nimport models.net\n"))
    assert launch(script, *toy("td3"), "--run-dir=first").returncode == 0
    for file in ("consts.py", "models/net.py"):
        Path(file).write_text("SCALE = 22")
    shutil.copytree("first", "run", copy_function=shutil.copy)
    said = benchmark("evaluate", "run", "--episodes=1").stderr
    assert "consts" in said and "net" in said


def test_loading_one_run_and_then_training_another_warns_of_nothing(recwarn):
    train("dqn", "a", *toy("dqn"))
    Policy("a")
    train("dqn", "b", *toy("dqn"))
    shutil.rmtree("a")
    assert Policy("b")(np.ones(1)) in (0, 1) and not [w for w in recwarn if "changed" in str(w.message)]


def test_a_random_action_spans_the_env_s_bounds():
    train("ppo", "run", *toy("ppo"), *on("Pendulum-v1"))
    np.random.seed(0)
    actions = Policy("run", epsilon=1)(np.zeros((500, 3)))
    assert np.quantile(actions, [0, 0.25, 0.75, 1]) == pytest.approx([-2, -1, 1, 2], abs=0.2)


def test_an_lstm_reads_zeros_and_ones_as_a_mask():
    train("ppo_lstm", "run", *toy("ppo_lstm", action="box"))
    policy, obs = Policy("run"), np.ones((4, 1))
    first = policy(obs)
    policy.reset(np.array([0, 0, 0, 1]))
    assert (policy(obs) == first).all(1).tolist() == [False, False, False, True]


def test_a_torn_row_of_evaluations_is_played_again_once(capsys):
    train("dqn", "run", *toy("dqn"), "--save-every=24")
    for todo in (2, 1, 0):
        cli.main(["evaluate", "run", "--snapshots", "--episodes=1", "--jobs=1"])
        assert f"{todo} to go" in capsys.readouterr().out
        os.truncate("run/evaluations.jsonl", os.path.getsize("run/evaluations.jsonl") - 30 * (todo == 2))


def test_an_episode_that_is_cut_off_is_said_to_be():
    train("dqn", "run", *toy("dqn", n=12_000))
    with pytest.warns(UserWarning, match="1 episodes were cut off at 10,000 steps"):
        assert briskrl.SavedRun("run").evaluate(1) == [10_000]


def test_evaluating_leaves_the_caller_s_generators(monkeypatch):
    train("sac", "run", *toy("sac"))
    run, reseeded = briskrl.SavedRun("run"), []
    monkeypatch.setattr(torch.cuda, "manual_seed_all", reseeded.append)
    before = torch.get_rng_state()
    run.evaluate(1)
    assert_same(torch.get_rng_state(), before)
    assert reseeded == []


@pytest.mark.parametrize("copy", ["renamed", "pqn"])
def test_every_tool_works_on_a_copy_that_is_renamed_or_is_another_algorithm(copy, tmp_path, capsys):
    if copy == "pqn":
        script = recipe("pqn", tmp_path)
        flags = [*counting("ppo", bound=0)[1:], "--num-minibatches=2"]
        env, first, obs, final = "batched:Counting-v0", 5, np.ones(3), 823
    else:
        script = rewritten("dqn", tmp_path, *RENAMED)
        flags = ["--hidden-sizes=8", "--warm-up=12", "--total-timesteps=48", "--train-frequency=2"]
        env, first, obs, final = "toys:Counter-v0", 0, np.ones(1), 3
    assert faults(script, [f"--env-id={env}", *flags], "eager", "cudagraphs", updates=8) == []
    cli.main(["sweep", "--scripts", script, "--envs", env, "--modes=eager", "--seeds=1", "--out=runs", "--", *flags])
    cli.main(["evaluate", "runs", "--snapshots", "--episodes=6"])
    cli.main(["report", "runs", "--metric=eval/return_mean", "--out=report"])
    assert json.loads(Path("report/summary.json").read_text())["rows"][0]["mean"] == final
    (folder,) = tmp_path.glob("runs/*/*/*/seed-1")
    policy = Policy(folder)
    assert policy(obs) == first + policy.q_values(obs).argmax()
    cli.main(["export", str(folder), "--steps=5"])
    assert "acted as the policy does" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("edit", "named"),
    [
        ((r"agent\.q\(obs\),$", "agent.gone(obs),"), r'TOOLS\["q_values"\].*out of date'),
        ((r'^    "q_values": lambda.*\n', ""), "has no q_values"),
        ((r'"switches": "compile', '"switches": "gone'), "names gone"),
    ],
)
def test_a_stale_declaration_says_what_to_mend(edit, named, tmp_path):
    module = load(rewritten("dqn", tmp_path, edit))
    module.train(module.Args(total_timesteps=20, learning_starts=10, run_dir="run"))
    with pytest.raises(UserError, match=named):
        Policy("run").q_values(np.zeros(4))


SHAPER = """
class Shaper(gym.RewardWrapper):
    def reward(self, reward):
        return reward - abs(self.unwrapped.state[1])


class Twice(gym.Wrapper):
    def step(self, action):
        self.env.step(action)
        return self.env.step(action)


"""


def ending_in(wrapper, folder):
    edits = (r"^(?=def make_env)", SHAPER), (r"return (Scaled\(env, box.*)", rf"return {wrapper}".replace("ENV", r"\1"))
    return train(rewritten("td3", folder, *edits), "run", *toy("td3"), *on("Pendulum-v1"))


def test_a_reward_shaper_over_the_scaling_leaves_the_action_in_the_env_s_units(tmp_path):
    agent, obs = ending_in("Shaper(ENV)", tmp_path), torch.tensor([[1.0, 0, 3]])
    wanted = pytest.approx(2 * agent.greedy(obs).item(), abs=1e-6)
    cli.main(["export", "run", "--out=p.pt2", "--steps=5"])
    assert Policy("run")(obs[0].numpy()) == wanted and torch.export.load("p.pt2").module()(obs)[0].item() == wanted


@pytest.mark.filterwarnings("ignore:This policy expects")
def test_a_wrapper_with_state_over_the_scaling_needs_the_policy_s_own_env(tmp_path):
    ending_in("gym.wrappers.FrameStackObservation(ENV, 2)", tmp_path)
    policy = Policy("run")
    with pytest.raises(UserError, match="needs its make_env's FrameStackObservation.*policy.make_env"):
        policy(np.zeros((2, 3)))
    with pytest.raises(SystemExit, match="Put it under the scaling"):
        cli.main(["export", "run"])
    assert policy.make_env().action_space.contains(policy(np.zeros((2, 3))))


@pytest.mark.parametrize(
    ("name", "edit"),
    [
        ("sac", (r"nn.ReLU\(\)", "nn.SiLU()")),
        ("dqn", (r"nn.ReLU\(\)", "nn.SiLU()")),
        ("td3", (r"low \+ radius", "low")),
    ],
)
def test_convert_refuses_a_script_that_would_act_otherwise(name, edit, tmp_path):
    script = rewritten(name, tmp_path, edit)
    train(script, "run", *toy(name))
    with pytest.raises(SystemExit, match="acts otherwise.*--script"):
        cli.main(["convert", "run", "new"])
    assert not Path("new").exists()
    cli.main(["convert", "run", "new", f"--script={rewritten(script, tmp_path, ('import gc', 'import gc, enum'))}"])
    assert Policy("new")(np.ones(1)) == pytest.approx(Policy("run")(np.ones(1)))


@pytest.mark.filterwarnings("ignore:This policy expects")
def test_a_wrapper_that_repeats_actions_is_kept_and_not_exported(tmp_path):
    ending_in("Twice(ENV)", tmp_path)
    policy = Policy("run")
    env = policy.make_env()
    obs, _ = env.reset(seed=1_000_000)
    for _ in range(100):
        obs, *_, truncated, _ = env.step(policy(obs))
    assert truncated and env.get_wrapper_attr("episode_returns") == pytest.approx(column("run", "eval/return_mean")[0])
    with pytest.raises(SystemExit, match="Twice in make_env stands over"):
        cli.main(["export", "run"])


def test_a_batch_of_whole_actions_is_rounded_as_in_training():
    agent = train("ppo", "run", *toy("ppo", action="bits"), "--no-norm-obs", "--learning-rate=0.05")
    obs = np.random.default_rng(0).uniform(0, 3, (1000, 1)).astype(np.float32)
    wanted = (0.0 + agent.greedy(torch.from_numpy(obs))).round().clamp(0, 1)
    with torch.no_grad():
        (policy := Policy("run")).run.agent.actor[-1].bias += 0.7 - agent.greedy(torch.ones(1))
    assert policy(np.ones((5, 1))).tolist() == [[1, 1]] * 5 and Policy("run")(obs).tolist() == wanted.tolist()


def test_a_run_whose_script_was_patched_is_refused_until_a_copy_has_the_edit(tmp_path):
    module, copy = load("dqn"), rewritten("dqn", tmp_path, (r"q\.argmax", "q.argmin"))
    module.Agent.greedy = load(copy).Agent.greedy
    agent = train(module, "run", *toy("dqn"))
    for words in (["evaluate", "run"], ["export", "run"], ["convert", "run", "new"]):
        with pytest.raises(SystemExit, match="trained with another Agent.greedy than its script.py has"):
            cli.main(words)
    assert Policy("run", script=copy)(np.ones(1)) == agent.q(torch.ones(1)).argmin()


def test_a_layer_that_was_replaced_during_the_run_is_noticed(tmp_path):
    train(rewritten("dqn", tmp_path, at(20, "agent.q[1] = nn.Tanh()")), "run", *toy("dqn"))
    with pytest.raises(UserError, match="with a ReLU for its Tanh"):
        Policy("run")


@pytest.mark.filterwarnings("ignore:obs is outside")
@pytest.mark.parametrize(
    ("name", "clip"), [("ppo", r"np.array\((-?)10.0\)"), ("ppo_vector", r"(?<=return x.clamp\()(-)10, 10")]
)
def test_an_export_has_the_copy_s_own_clip(name, clip, tmp_path):
    script = rewritten(name, tmp_path, (clip, r"\g<1>2.0" if name == "ppo" else "-2, 2"))
    train(script, "run", *small(name), *on("Pendulum-v1"))
    cli.main(["export", "run", "--out=p.pt2", "--steps=1"])
    far = torch.tensor([[1.0, -1, 500], [0, 1, -500]])
    assert torch.export.load("p.pt2").module()(far)[0].detach() == pytest.approx(Policy("run")(far), abs=1e-6)


def test_a_run_s_step_is_its_own_whatever_else_has_that_name(tmp_path):
    state = {"agent": {"global_step": torch.ones(1)}, "envs": {"global_step": 7}, "global_step": 48}
    torch.save(state, "weights.pt")
    assert logs.saved_step(Path("weights.pt"), None) == 48
