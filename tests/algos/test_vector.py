"""What the vector scripts store and log, against envs that count."""

import json
import types
from pathlib import Path

import batched
import gymnasium as gym
import numpy as np
import pytest
import torch
from helpers import (
    CASES,
    PENDULUMS,
    VECTOR,
    assert_same,
    checkpoint,
    column,
    counting,
    kept,
    launch,
    recipe,
    refusal,
    rewritten,
    rows,
    train,
    wrapped,
)

import briskrl
from briskrl import command as cli
from briskrl.check import check, standin
from briskrl.common.arguments import mode_flags
from briskrl.common.loading import HOME as ROOT
from briskrl.common.loading import load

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
    "undeclared": {"env": "BatchedHabit", "habit": "undeclared"},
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
        if t < n:
            next_obs = [i, episode, t + 1] if final or not over else [i, episode, t]  # or else the state before
            found.append([i, episode, t, 100 * i + t + 1, *next_obs, over and i % 2 == 0])
    return found


def run(script, *flags):
    """The agent, and its rollout or replay."""
    module, kept = load(script), []
    store = getattr(module, "Rollout", None) or module.Replay
    init = store.__init__
    store.__init__ = lambda self, *inputs: kept.append(self) or init(self, *inputs)
    return train(module, "run", *flags), kept[0]


def stored(store):
    if hasattr(store, "real"):
        fields = [store.obs, store.reward[..., None], store.next_obs, store.terminated[..., None]]
        fields = [x[store.real > 0] for x in fields]
    else:
        obs, _, *rest, _ = store.rows[: store.count].split(store.widths, 1)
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


@pytest.mark.parametrize(("title", "env"), [("maniskill", "PickCube-v1"), ("isaac-lab", "Isaac-Cartpole")])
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
    advantage = load("ppo_vector").gae(rollout, rollout.reward, agent.args)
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
    agent.update(data, data[2].nonzero()[:, 0])
    assert data[2].sum() < 72
    torch.testing.assert_close(agent.state_dict(), everything)


def test_the_normaliser_holds_the_mean_and_variance_of_all_that_it_saw():
    norm, x = load("ppo_vector").Normalizer(2, True), 5 + 3 * torch.randn(90, 2)
    for batch in x.split([10, 0, 50, 30]):
        norm.learn(torch.cat([batch, torch.full((1, 2), 1e6)]), torch.arange(len(batch) + 1) < len(batch))
    torch.testing.assert_close([norm.mean, norm.var], [x.mean(0), x.var(0, correction=0)])


def test_the_replay_overwrites_its_oldest_rows():
    _, replay = run("sac_vector", *counting("sac", mode="NextStep"), "--buffer-size=10")
    kept = replay.rows[:10].roll(-replay.count.item() % 10, 0)
    assert kept[:, [0, 1, 2, 4, 5, 6, 7, 8]].tolist() == truth(next_step=True)[-10:]


@pytest.mark.parametrize("mode", ["SameStep", "NextStep"])
@pytest.mark.parametrize("name", VECTOR)
def test_a_nan_row_is_left_out_and_counted(name, mode):
    agent, store = run(name, *counting(name, nan="obs", mode=mode), "--norm-obs")
    lost = [row for row in truth(mode == "NextStep") if row not in stored(store)]
    assert len(stored(store)) == len(truth(mode == "NextStep")) - len(lost)
    assert [row[0] for row in lost] == [5, 5] and column("run", "charts/nan_rows") == [1]  # into it, and out of it
    assert all(x.isfinite().all() for x in agent.state_dict().values())


@pytest.mark.parametrize("name", VECTOR)
def test_nans_that_persist_stop_the_run_with_the_step_and_the_env(name):
    assert "By step 72, env 4 keeps" in refusal(name, *counting(name, "BatchedHabit", habit="stays nan"))
    assert all(x.isfinite().all() for x in torch.load("refused/weights.pt")["agent"].values())


@pytest.mark.parametrize("name", VECTOR)
def test_the_row_that_only_resets_reaches_no_normaliser(name):
    agent, _ = run(name, *counting(name, "BatchedHabit", habit="explodes", mode="NextStep"), "--norm-obs")
    assert agent.obs_norm.mean.tolist() == pytest.approx(np.mean(truth(next_step=True), 0)[:3], rel=1e-5)


def test_a_reward_that_comes_only_at_a_time_limit_is_learnt_without_a_final_observation():
    _, rollout = run("ppo_vector", *counting("ppo", final=None), "--learning-rate=0", "--no-norm-obs")
    advantage = load("ppo_vector").gae(rollout, rollout.reward, rollout.args)
    assert advantage[2, 1].item() == pytest.approx(103 + (0.99 - 1) * rollout.value[2, 1].item())


@pytest.mark.parametrize("habit", ["int32", "one flag", "seeds"])
def test_other_habits_train(habit):
    _, rollout = run("ppo_vector", *counting("ppo", "BatchedHabit", habit=habit))
    assert rollout.real.all() and column("run", "charts/episodes") == [26]
    noise = (rollout.action - rollout.agent.greedy(rollout.agent.obs_norm(rollout.obs))).flatten(1)
    assert habit != "seeds" or torch.pdist(noise).min() > 0.5


@pytest.mark.parametrize("recorder", ["env", "gym.wrappers.vector.RecordEpisodeStatistics(env)"])
def test_returns_are_the_env_s_own_under_a_reward_wrapper(recorder, tmp_path):
    script = wrapped("ppo_vector", tmp_path, f"gym.wrappers.vector.TransformReward({recorder}, lambda r: 0 * r + 7)")
    _, rollout = run(script, *counting("ppo", mode="NextStep"), "--eval-episodes=6")
    assert set(rollout.reward[rollout.real > 0].tolist()) == {7}
    assert column("run", "charts/episodic_return") == pytest.approx([(4 * 606 + 3 * 1512 + 2 * 2820) / 18])
    assert column("run", "eval/return_mean") == [np.mean(briskrl.SavedRun("run").evaluate(6))] == [823]


@pytest.mark.parametrize(
    "wrapper",
    [
        "gym.wrappers.vector.NormalizeObservation(env)",
        "gym.make_vec('One-v0', 6, wrappers=[gym.wrappers.NormalizeObservation])",
        "gym.make_vec('One-v0', 6, wrappers=[gym.wrappers.NormalizeReward])",
    ],
)
def test_a_wrapper_that_would_spoil_the_policy_or_the_log_is_refused(wrapper, tmp_path):
    assert "--norm-obs" in refusal(wrapped("ppo_vector", tmp_path, wrapper), *counting("ppo", mode="NextStep"))


def test_async_workers_draw_apart_repeat_with_the_seed_and_don_t_hang_on_threads(tmp_path):
    script = rewritten("sac_vector", tmp_path, (r"^    set_up\(args\)\n", r"\g<0>    torch.ones(500, 500).exp()\n"))
    flags = [*counting("sac", "Drawing", vectorization_mode="async"), "--num-threads=2"]
    for folder in "ab":
        assert launch(script, *flags, f"--run-dir={folder}", env={"OMP_NUM_THREADS": "2"}, timeout=90).returncode == 0
    a, b = (checkpoint(folder)["replay"]["rows"][:, 4] for folder in "ab")
    assert a.equal(b) and len(a.unique()) == len(a)


@pytest.mark.parametrize(
    ("flags", "said", "widths"),
    [
        ("--actor-obs a", "The actor sees ['a'], and the critic ['a', 'privileged'].", (3, 6)),
        ("--critic-obs a", "The actor sees ['privileged'], and the critic ['privileged', 'a'].", (3, 6)),
        ("--actor-obs a --critic-obs a", "The actor sees ['a'], and the critic ['a'].", (3, 3)),
    ],
)
def test_flags_say_who_sees_which_entry(flags, said, widths, capsys):
    agent, rollout = run("ppo_vector", *counting("ppo", keys=["a", "privileged"]), *flags.split())
    assert (agent.actor[0].in_features, agent.critic[0].in_features) == widths and said in capsys.readouterr().out
    assert rollout.obs[0, 5, 0] == (5 if "--actor-obs" in flags else -5)


@pytest.mark.parametrize(
    ("kl", "rate", "wanted"),
    [(0.03, 3e-3, 2e-3), (0.004, 2e-3, 3e-3), (0.01, 3e-3, 3e-3), (1, 1e-5, 1e-5), (0, 9e-3, 1e-2)],
)
def test_the_rate_adapts_to_the_kl_by_rsl_rl_s_rule(kl, rate, wanted):
    load("ppo_vector").adapt_rate(lr := torch.tensor(rate), torch.tensor(kl), 0.01)
    assert lr.item() == pytest.approx(wanted)


def test_an_adapted_rate_moves_at_each_minibatch_and_is_logged_with_the_noise():
    flags = ["--desired-kl=100", "--learning-rate=1e-5", "--update-epochs=2", "--initial-std=0.5"]
    run("ppo_vector", *counting("ppo"), *flags)
    assert column("run", "charts/learning_rate") == pytest.approx([1e-5 * 1.5**8])
    assert column("run", "charts/action_std") == pytest.approx([0.5], abs=1e-3)


@pytest.mark.parametrize("mode", ["SameStep", "NextStep"])
def test_n_step_returns_stop_at_an_episode_s_end(mode):
    _, replay = run("sac_vector", *counting("sac", mode=mode), "--n-steps=3", "--gamma=0.5")
    for i, episode, t, _, reward, *next_obs, terminated, steps in replay.rows[: replay.count].tolist():
        end = min(t + 3, batched.length(i))
        assert (steps, next_obs, terminated) == (end - t, [i, episode, end], end == batched.length(i) and i % 2 == 0)
        assert reward == sum(0.5**k * (100 * i + t + k + 1) for k in range(int(steps)))
    assert replay.count == sum(
        step % (batched.length(i) + (mode == "NextStep")) < batched.length(i) for step, i in np.ndindex(10, 6)
    )


@pytest.mark.parametrize("env", [PENDULUMS, "--env-id=Pendulum-v1"])
@pytest.mark.parametrize(("name", "flag"), [("ppo_vector", "--num-steps=10"), ("sac_vector", "--n-steps=3")])
def test_evaluating_on_the_way_changes_nothing_in_training(name, flag, env):
    flags = [*counting(name), env, "--env-kwargs={}", flag, "--total-timesteps=1260", "--log-every=300", "--norm-obs"]
    flags += ["--eval-episodes=6", "--eval-max-steps=9", *["--train-frequency=10"] * ("sac" in name)]
    plain, evaluated = train(name, "plain", *flags), train(name, "evaluated", *flags, "--eval-every=300")
    assert_same(plain.state_dict(), evaluated.state_dict())
    assert len(rows("evaluated", "eval/return_mean")) == 5
    assert column("evaluated", "charts/episodic_length") == [200]
    logs = [[row for row in rows(folder) if "eval/" not in str(row)] for folder in ("plain", "evaluated")]
    clock = dict.fromkeys(["charts/wall_time", "charts/SPS"])
    assert [row | clock for row in logs[0]] == [row | clock for row in logs[1]]


def test_evaluating_on_the_way_is_refused_where_a_simulator_allows_one_env(monkeypatch, tmp_path):
    monkeypatch.setattr(batched.Robots, "made", 0)
    assert "--save-every" in refusal("ppo_vector", "--env-id=batched:Robots-v0", "--actor-obs=policy", "--eval-every=9")
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize("name", VECTOR)
def test_no_return_is_logged_while_only_short_episodes_have_ended(name):
    flags = [*counting(name), "--log-every=6", "--resume", *["--num-steps=1", "--num-minibatches=1"] * ("ppo" in name)]
    train(name, "run", *flags)
    train(name, "run", *flags, "--total-timesteps=144")
    logged = [row["global_step"] // 6 for row in rows("run", "charts/episodic_return")]
    assert [logged[0], min(step for step in logged if step > 12)] == [4, 16]  # the longest episodes have four steps


def test_a_wrapper_that_would_miss_the_final_observation_is_refused(tmp_path):
    wrapper = "gym.wrappers.vector.TransformObservation(env, lambda x: x + 100)"
    flags = counting("ppo", "BatchedHabit", habit="undeclared")
    assert "would miss each final observation" in refusal(wrapped("ppo_vector", tmp_path, wrapper), *flags)


@pytest.mark.parametrize("name", VECTOR)
def test_an_env_s_outcome_lives_until_its_next_step_has_returned(name):
    _, store = run(name, *counting(name, "BatchedHabit", habit="watches its memory"))
    assert stored(store) == truth()


def test_the_log_skips_text_and_takes_flags_as_gymnasium_batches_them():
    train("ppo_vector", "run", *counting("ppo", "Logging"))
    (row,) = rows("run")
    assert {key: x for key, x in row.items() if key.startswith("info/")} == {"info/even": 0.5}


def test_an_env_may_clip_its_actions_in_place():
    _, rollout = run("ppo_vector", *counting("ppo", "BatchedHabit", habit="clips"), "--initial-std=3")
    assert np.abs(rollout.envs.env.actions).max() == 0.5 < rollout.action.abs().max()


def test_evaluation_forks_the_generator_of_a_gpu_that_only_the_env_uses(monkeypatch):
    restored = []
    gpu = {"is_initialized": lambda: True, "device_count": lambda: 2, "get_rng_state": "state {}".format}
    for name, fake in (gpu | {"set_rng_state": lambda *inputs: restored.append(inputs)}).items():
        monkeypatch.setattr(torch.cuda, name, fake)
    monkeypatch.setattr(torch.cuda, "manual_seed_all", lambda seed: None)
    train("ppo_vector", "run", *counting("ppo"), "--eval-episodes=6")
    assert restored == [("state 0", 0), ("state 1", 1)]


@pytest.mark.parametrize(("batch", "batched"), [(256, True), (8192, False)])
def test_on_a_gpu_the_batch_s_size_decides_whether_critics_run_as_one(batch, batched):
    assert load("sac_vector").Args(device="cuda", compile=True, batch_size=batch).batched_values == batched


def test_no_trace_grows_with_the_rollout(trace_only):
    sizes = {}
    for steps in (4, 12):
        module = load("ppo_vector")
        module.refuse_host_work = lambda traced, _, n=steps: sizes.setdefault(n, []).append(len(traced.graph.nodes))
        with standin.fake_cuda():
            train(module, str(steps), *counting("ppo"), f"--num-steps={steps}", "--compile", "--cudagraphs")
    assert sizes[4] == sizes[12] and len(sizes[4]) >= 6


def test_sac_s_update_follows_its_formula_with_every_option():
    module = load("sac_vector")
    args = module.parse_args(
        ["--hidden-sizes=8", "--norm-obs", "--gamma=0.5", "--initial-alpha=0.3", "--target-entropy=0.7"]
    )
    agent = module.Agent(args, *[gym.spaces.Box(-1, 1, (2,))] * 2)
    agent.obs_norm.mean.fill_(3), agent.obs_norm.var.fill_(4)
    obs, action, next_obs = torch.randn(3, 16, 2)
    reward, terminated, steps = torch.randn(16, 1), torch.rand(16, 1).round(), torch.randint(1, 4, (16, 1)).float()
    torch.manual_seed(0)
    next_action, log_prob = agent.actor.sample((next_obs - 3) / 2)
    soft = agent.target_critics((next_obs - 3) / 2, next_action).amin(0) - 0.3 * log_prob
    loss = (agent.critics((obs - 3) / 2, action) - reward - 0.5**steps * (1 - terminated) * soft).square().mean()
    torch.manual_seed(0)
    replay = types.SimpleNamespace(sample=lambda size: (obs, action, reward, next_obs, terminated, steps))
    stats = {name: x.item() for name, x in agent.update(replay, True).items()}
    assert stats["losses/qf_loss"] == pytest.approx(loss.item(), rel=1e-5)
    assert stats["losses/alpha_loss"] == pytest.approx(0.3 * (stats["losses/entropy"] - 0.7), rel=1e-5)


def test_evaluation_spoils_no_row_of_the_log_and_other_kwargs_get_envs_of_their_own():
    flags = ["--env-id=batched:Robots-v0", '--env-kwargs={"alone": false}', "--num-envs=2", "--actor-obs=policy"]
    flags += ["--num-steps=8", "--total-timesteps=64", "--eval-every=16", "--log-every=0", "--learning-rate=0"]
    train("ppo_vector", "own", *flags, "--eval-episodes=2")
    train("ppo_vector", "other", *flags, "--eval-episodes=2", '--eval-env-kwargs={"level": 10}')
    for folder, levels in (("own", [1, 2, 3, 3]), ("other", [10] * 4)):
        assert column(folder, "charts/episodes") + column(folder, "info/level") == [8, 1.5]
        assert column(folder, "eval/return_mean") == pytest.approx([-8 * (x + 0.5) for x in levels], abs=0.3)


@pytest.mark.parametrize("case", ["ppo_vector-box", "sac_vector"])
def test_an_env_inside_the_graph_gives_the_baseline_s_results(case, trace_only):
    script, flags = CASES[case]
    modes = ("compile+compile_env", "cudagraphs+compile_env")
    found = check.check(check.Options(script, modes, updates=16), [*flags, "--eval-episodes=0"])
    assert [row["result"] for row in found] == ["ok", "ok"] and found[0]["graphs"] == 3


def test_inductor_compiles_the_pendulums_to_the_baseline_s_rollout():
    flags = [PENDULUMS, "--num-envs=4", "--num-steps=256", "--total-timesteps=1024", "--eval-episodes=0"]
    rollouts = []
    for mode in ("baseline", "compile+compile_env"):
        module = load("ppo_vector")
        module.learn, rollouts = lambda *_: {}, [*rollouts, kept(module, "Rollout")]
        train(module, mode, *flags, "--hidden-sizes=8", *mode_flags(mode))
    (eager,), (compiled,) = rollouts
    assert compiled.truncated.sum() == 4
    torch.testing.assert_close(compiled.obs[200:], eager.obs[200:], rtol=0, atol=1e-2)  # from the same fresh starts


@torch.library.custom_op("simulator::kernel", mutates_args=())
def kernel(x: torch.Tensor) -> torch.Tensor:
    return x.clone()


kernel.register_fake(torch.empty_like)


@pytest.mark.parametrize(
    ("line", "named"),
    [
        ("over = over | bool(over.any())", "`over = over | bool(over.any())`"),
        ("self.speed = self.speed + 0", "is a new tensor at every call"),
        ("over = torch.ops.simulator.kernel(over)", "on its own stream"),
    ],
)
def test_an_env_that_can_t_join_the_graph_is_refused_with_its_line(line, named, tmp_path, monkeypatch):
    source = (ROOT / "briskrl/simulators/pendulum.py").read_text().replace("== 200\n", f"== 200\n        {line}\n")
    module = f"pendulum_{len(line)}"
    Path(f"{module}.py").write_text(f"{source}\ngym.register('{module}', vector_entry_point=Pendulums)")
    monkeypatch.syspath_prepend(tmp_path)
    with standin.fake_cuda():
        assert named in refusal("ppo_vector", f"--env-id={module}:{module}", "--cudagraphs", "--compile-env")
    assert checkpoint("refused")["global_step"] == 0


@pytest.mark.parametrize(
    ("name", "habits", "flag", "named"),
    [
        ("ppo_vector", {"nan": "reset"}, "", "Give finite"),
        ("ppo_vector", {"mode": "Disabled"}, "", "reset themselves"),
        ("ppo_vector", {}, "--num-envs=65537", "from 1 to 65536"),
        ("ppo_vector", {}, "--num-minibatches=7", "equal parts"),
        ("ppo_vector", {}, "--env-id=Nope-v0", "Check --env-id"),
        ("ppo_vector", {}, "--env-id=toys:Pair-v0", "Can't act in MultiDiscrete"),
        ("sac_vector", {"bound": 0}, "", "Use ppo_vector.py"),
        ("ppo_vector", {"keys": ["policy", "privileged"]}, "", "Name the actor's entries with --actor-obs"),
        ("ppo_vector", {"keys": ["policy", "critic"]}, "--actor-obs=polcy", "has ['critic', 'policy']"),
        ("ppo_vector", {}, "--compile-env", "Add --compile"),
        ("sac_vector", {}, "--buffer-size=1e13", "Lower --buffer-size"),
    ],
)
def test_what_can_t_work_gets_one_line_and_leaves_the_folder_free(name, habits, flag, named, tmp_path):
    message = refusal(name, *counting(name, **habits), *flag.split())
    assert named in message and "\n" not in message and not any(tmp_path.iterdir())


@pytest.mark.parametrize("name", VECTOR)
def test_65536_envs_train(name, tmp_path):
    size = 65_536 * 2
    flags = ["--num-envs=65536", f"--total-timesteps={size}", *["--num-steps=2"] * ("ppo" in name)]
    train(name, "run", *counting(name), *flags)
    assert sum(row.get("charts/episodes", 0) for row in rows(tmp_path / "run")) == 0  # only the shortest have ended
    assert column(tmp_path / "run", "charts/return_so_far")[-1] == pytest.approx(2 * 100 * 32_767.5 + 3, rel=1e-4)
    assert json.loads((tmp_path / "run/config.json").read_text())["num_envs"] == 65_536


@pytest.mark.parametrize("flag", ["--tf32", "--compile"])
def test_the_precision_is_float32_unless_asked_and_is_put_back(flag, trace_only):
    module, seen = load("ppo_vector"), []
    x, learn = torch.full((300, 300), 1 + 2**-20), module.learn

    def watched(*inputs):
        seen.append(torch.backends.cuda.matmul.allow_tf32 if flag == "--tf32" else x.equal(x @ torch.eye(300)))
        return learn(*inputs)

    module.learn = watched
    train(module, "run", *counting("ppo"), flag)
    assert seen == [True] and torch.get_float32_matmul_precision() == "highest"


def test_a_run_that_ends_before_its_first_episodes_do_reports_its_evaluation(capsys):
    flags = [*counting("ppo"), "--num-steps=3", "--num-minibatches=1", "--total-timesteps=18", "--eval-episodes=6"]
    train("ppo_vector", "run", *flags)
    assert rows("run", "charts/episodic_return") == []
    cli.main(["report", "run", "--out=report"])
    assert json.loads(Path("report/summary.json").read_text())["rows"][0]["mean"] == 823
    assert "this report is of eval/return_mean" in capsys.readouterr().out


def test_a_row_s_return_is_a_mean_of_half_as_many_episodes_as_envs_at_least():
    train("sac_vector", "run", *counting("sac"), "--log-every=6")
    counts = column("run", "charts/episodes")
    assert min(counts) >= 3 and sum(counts) == 26 and len(counts) < 9  # a step on which two end waits for the next


def test_the_reward_s_scale_is_the_spread_of_each_step_s_discounted_return():
    agent, rollout = run("ppo_vector", *counting("ppo"), "--num-steps=3", "--num-minibatches=1", "--gamma=0.5")
    returns = [sum(0.5**k * (100 * i + t + 1 - k) for k in range(t + 1)) for i, _, t, *_ in truth()]
    assert agent.return_norm.var.item() == pytest.approx(np.var(returns), rel=1e-4)
