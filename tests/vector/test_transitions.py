"""What the vector scripts store and log, against envs that count."""

import json

import batched
import numpy as np
import pytest
import torch
from helpers import VECTOR, counting, recipe, refusal, rewritten, rows, train

from bench import scripts

HABITS = {
    f"{arrays}-{mode}": {"arrays": arrays, "mode": mode, "overwrites": arrays != "jax"}
    for arrays in ("numpy", "torch", "jax")
    for mode in ("SameStep", "NextStep")
} | {
    "final_observation": {"arrays": "torch", "final": "final_observation"},
    "stale": {"arrays": "torch", "final": "stale", "overwrites": True},
    "missing": {"final": None},
    "unbounded": {"bound": "inf"},
    "privileged": {"keys": ["state", "privileged_state"]},
    "an ordinary env": {"env": "One"},
    "Gymnasium's list": {"env": "Listed"},
}


def truth(next_step=False, final=True):
    """Each (obs, reward, next_obs, terminated) of 12 steps, in the order played."""
    found = []
    for step, i in np.ndindex(12, 6):
        n = batched.length(i)
        episode, t = divmod(step, n + next_step)
        over = t + 1 == n
        if t < n and (final or not over or i % 2 == 0):
            next_obs = [i, episode, t + 1] if final or not over else [i, episode, t]  # which a termination ignores
            found.append([i, episode, t, 100 * i + t + 1, *next_obs, over and i % 2 == 0])
    return found


def run(script, *flags):
    """The agent, and its rollout or replay."""
    module, kept = scripts.load(script), []
    store = getattr(module, "Rollout", None) or module.Replay
    init = store.__init__
    store.__init__ = lambda self, *inputs: kept.append(self) or init(self, *inputs)
    return train(module, "run", *flags), kept[0]


def stored(store):
    if hasattr(store, "real"):
        fields = [store.obs, store.reward[..., None], store.next_obs, store.terminated[..., None]]
        fields = [x[store.real > 0] for x in fields]
    else:
        obs, _, *rest = store.rows[: store.count].split(store.widths, 1)
        fields = [obs, *rest]
    for x in fields[0], fields[2]:
        assert x.shape[1] == 3 or x[:, 3:].equal(-x[:, :3])  # the critic's part comes last
    return torch.cat([x[:, :3] for x in fields], 1).tolist()


@pytest.mark.parametrize("habit", HABITS)
@pytest.mark.parametrize("name", VECTOR)
def test_every_transition_and_episode_is_true(name, habit, tmp_path, capsys):
    if "jax" in habit:
        pytest.importorskip("jax")
    _, store = run(name, *counting(name, **HABITS[habit]))
    next_step = "NextStep" in habit or "ordinary" in habit
    assert stored(store) == truth(next_step, final=habit != "missing")
    assert capsys.readouterr().out.count("time limit") == (habit == "missing")

    ended = [i for i in range(6) for _ in range((12 + next_step) // (batched.length(i) + next_step))]
    returns = [sum(100 * i + t + 1 for t in range(batched.length(i))) for i in ended]
    (row,) = rows(tmp_path / "run")
    logged = [row[f"charts/{key}"] for key in ("episodes", "episodic_return", "episodic_length")]
    assert logged == pytest.approx([len(ended), np.mean(returns), np.mean([batched.length(i) for i in ended])])


@pytest.mark.parametrize(("title", "env"), [("ManiSkill", "PickCube-v1"), ("Isaac Lab", "Isaac-Cartpole-v0")])
@pytest.mark.parametrize("name", VECTOR)
def test_a_simulator_s_recipe_stores_true_transitions(name, title, env, tmp_path, stand_ins):
    _, store = run(recipe(title, tmp_path, name), *counting(name), f"--env-id={env}")
    assert stored(store) == truth()


@pytest.mark.parametrize(("bound", "radius"), [(0.1, 0.1), ("inf", 3)])
def test_sac_stores_the_action_that_the_env_got(bound, radius, tmp_path):
    script = rewritten("sac_vector", tmp_path, (r"^    return agent$", "    return envs.env.actions"))
    actions, replay = run(script, *counting("sac", bound=bound), "--action-radius=3")
    assert np.ravel(actions) == pytest.approx(radius * replay.rows[:72, 3].numpy(), abs=1e-6)


@pytest.mark.parametrize(
    ("bound", "to_env"), [(2, lambda a: a.clamp(-2, 2)), ("inf", lambda a: a), (0, lambda a: a + 5)]
)
def test_ppo_stores_its_own_action_and_the_env_gets_one_in_its_space(bound, to_env):
    _, rollout = run("ppo_vector", *counting("ppo", bound=bound), "--initial-std=3")
    assert np.array(rollout.envs.env.actions) == pytest.approx(to_env(rollout.action).numpy())


@pytest.mark.parametrize("mode", ["SameStep", "NextStep"])
def test_gae_sums_each_episode_s_errors_and_bootstraps_only_at_a_time_limit(mode):
    agent, rollout = run("ppo_vector", *counting("ppo", mode=mode), "--learning-rate=0", "--no-norm-obs")
    advantage = scripts.load("ppo_vector").gae(rollout, rollout.reward, agent.args)
    for step, i in rollout.real.nonzero().tolist():
        _, episode, t = rollout.obs[step, i].tolist()
        n = batched.length(i)
        value = agent.critic(torch.tensor([[i, episode, k] for k in range(n + 1)]))[:, 0].tolist()
        value[n] *= i % 2
        errors = [100 * i + k + 1 + 0.99 * value[k + 1] - value[k] for k in range(int(t), n)][: 12 - step]
        assert advantage[step, i] == pytest.approx(np.polyval(errors[::-1], 0.99 * 0.95), abs=1e-3)


def test_a_row_that_is_no_transition_moves_no_weight():
    agent, rollout = run("ppo_vector", *counting("ppo", mode="NextStep"))
    data, before = rollout.rows(), {key: x.clone() for key, x in agent.state_dict().items()}
    agent.update(data, torch.arange(72))
    everything = {key: x.clone() for key, x in agent.state_dict().items()}
    agent.load_state_dict(before)
    agent.update(data, data[-1].nonzero()[:, 0])
    assert data[-1].sum() < 72
    torch.testing.assert_close(agent.state_dict(), everything)


def test_the_normaliser_holds_the_mean_and_variance_of_all_that_it_saw():
    norm, x = scripts.load("ppo_vector").Normalizer(2, True), 5 + 3 * torch.randn(90, 2)
    for batch in x.split([10, 50, 30]):
        norm.learn(batch)
    torch.testing.assert_close([norm.mean, norm.var], [x.mean(0), x.var(0, correction=0)])


def test_the_replay_overwrites_its_oldest_rows():
    _, replay = run("sac_vector", *counting("sac", mode="NextStep"), "--buffer-size=10")
    kept = replay.rows[:10].roll(-replay.count.item() % 10, 0)
    assert kept[:, [0, 1, 2, 4, 5, 6, 7, 8]].tolist() == truth(next_step=True)[-10:]


@pytest.mark.parametrize("nan", ["obs", "reward"])
@pytest.mark.parametrize("name", VECTOR)
def test_a_nan_names_the_env_and_leaves_clean_weights(name, nan):
    assert "The env gave a NaN" in refusal(name, *counting(name, nan=nan))
    assert all(x.isfinite().all() for x in torch.load("refused/weights.pt")["agent"].values())


@pytest.mark.parametrize(
    ("name", "habits", "flag", "named"),
    [
        ("ppo_vector", {"nan": "reset"}, "", "Give finite"),
        ("ppo_vector", {"mode": "Disabled"}, "", "reset themselves"),
        ("ppo_vector", {}, "--num-envs=65537", "from 1 to 65536"),
        ("ppo_vector", {}, "--num-minibatches=7", "equal parts"),
        ("ppo_vector", {}, "--env-id=Nope-v0", "Check --env-id"),
        ("ppo_vector", {}, "--env-id=toys:Pair-v0", "Can't act in MultiDiscrete"),
        ("sac_vector", {"bound": 0}, "", "ppo_vector.py for Discrete"),
        ("sac_vector", {}, "--buffer-size=1e13", "Lower --buffer-size"),
    ],
)
def test_what_can_t_work_gets_one_line_and_leaves_the_folder_free(name, habits, flag, named, tmp_path):
    message = refusal(name, *counting(name, **habits), *flag.split())
    assert named in message and "\n" not in message and not any(tmp_path.iterdir())


@pytest.mark.parametrize("name", ["sac_mini", "ppo_mini", "dqn_mini", "td3", "ppo"])
def test_the_other_scripts_name_the_ones_for_a_vector_env(name):
    assert "_vector.py" in refusal(name, "--env-id=batched:Counting-v0")


@pytest.mark.parametrize("name", VECTOR)
def test_65536_envs_train(name, tmp_path):
    size = 65_536 * 2
    flags = ["--num-envs=65536", f"--total-timesteps={size}", *["--num-steps=2"] * ("ppo" in name)]
    train(name, "run", *counting(name), *flags)
    assert sum(row.get("charts/episodes", 0) for row in rows(tmp_path / "run")) == 21_846  # every third
    assert json.loads((tmp_path / "run/config.json").read_text())["num_envs"] == 65_536


@pytest.mark.parametrize("flag", ["--tf32", "--compile"])
def test_the_precision_is_float32_unless_asked_and_is_put_back(flag, trace_only):
    module, seen = scripts.load("ppo_vector"), []
    x, learn = torch.full((300, 300), 1 + 2**-20), module._learn

    def watched(*inputs):
        seen.append(torch.get_float32_matmul_precision() == "high" if flag == "--tf32" else x.equal(x @ torch.eye(300)))
        return learn(*inputs)

    module._learn = watched
    train(module, "run", *counting("ppo"), flag)
    assert seen == [True] and torch.get_float32_matmul_precision() == "highest"
