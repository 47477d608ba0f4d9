"""Each recipe computes its formula, on every script that it is offered for."""

import copy
import functools
import itertools
import os
import subprocess
import sys
import types
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
import toys
from helpers import (
    RECIPES,
    assert_same,
    at,
    checkpoint,
    column,
    contents,
    counting,
    faults,
    kept,
    on,
    recipe,
    refusal,
    rewritten,
    small,
    toy,
    train,
)
from torch import nn

from briskrl import command as cli
from briskrl.check import standin
from briskrl.common.loading import load
from briskrl.policy.policy import Policy
from briskrl.study import results


def offered(name):
    return pytest.mark.parametrize("script", RECIPES[name].hunks)


def trained(names, script, folder, *flags):
    """The module with these recipes, its agent after a tiny run, and any replay."""
    module = load(recipe(names, folder, script))
    replays = kept(module, "Replay") if hasattr(module, "Replay") else [None]
    return module, train(module, "run", *small(script), *flags), replays[0]


def update(agent, replay):
    return agent.update(replay, *[False] * (agent.update.__code__.co_argcount - 2))


@offered("rmsprop")
def test_rmsprop_is_torch_s(script, tmp_path):
    ours, x = nn.Linear(3, 2), torch.randn(8, 3)
    theirs = copy.deepcopy(ours)
    optimizers = [load(recipe("rmsprop", tmp_path, script)).Optimizer(ours.parameters(), 1e-3)]
    for net, optimizer in zip([ours, theirs], [*optimizers, torch.optim.RMSprop(theirs.parameters(), 1e-3)]):
        for _ in range(20):
            optimizer.zero_grad()
            net(x).square().mean().backward()
            optimizer.step()
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())


@offered("muon")
def test_muon_is_torch_s_on_the_hidden_matrices_and_adam_has_the_rest(script, tmp_path):
    _, agent, _ = trained("muon", script, tmp_path, "--hidden-sizes", "6", "10")
    optimizer = getattr(agent, "optimizer", None) or agent.critic_optimizer
    assert optimizer.by_muon == [p.shape == (10, 6) for p in optimizer.params]
    ours = optimizer.params[optimizer.by_muon.index(True)]
    theirs = nn.Parameter(ours.data.zero_().clone())
    optimizer.m.zero_(), optimizer.lr.fill_(0.01), torch.manual_seed(0)
    reference = torch.optim.Muon([theirs], 0.01, weight_decay=0, momentum=0.9, adjust_lr_fn="match_rms_adamw")
    for _ in range(10):
        ours.grad = theirs.grad = torch.randn(10, 6)
        optimizer.step(), reference.step()
    assert (ours - theirs).norm() < 0.03 * theirs.norm()  # torch's is in bf16


@offered("activation")
def test_every_hidden_linear_layer_has_silu_also_in_numpy(script, tmp_path, capsys):
    module, agent, _ = trained("activation", script, tmp_path)
    pairs = [pair for net in agent.modules() if isinstance(net, nn.Sequential) for pair in itertools.pairwise(net)]
    assert {type(after) for layer, after in pairs if isinstance(layer, nn.Linear)} == {nn.SiLU}
    in_numpy = getattr(module, "ACTIVATIONS", {}).get(nn.SiLU)
    assert not in_numpy or in_numpy(np.float32(-2)) == pytest.approx(-2 / (1 + np.e**2))
    assert "--no-numpy-policy" not in capsys.readouterr().out


@offered("schedule")
def test_the_rate_follows_a_cosine_to_0_and_does_again_when_extended(script, tmp_path):
    module, rates = load(recipe("schedule", tmp_path, script)), {}
    record = module.Run.record

    def watched(run, step, stats):
        optimizer = getattr(run.agent, "optimizer", None) or run.agent.critic_optimizer
        rates[run.step if "ppo" in script else step] = optimizer.lr.item()
        record(run, step, stats)

    module.Run.record = watched
    for total in (144, 288):
        rates.clear()
        args = train(module, "run", *small(script), "--resume", f"--total-timesteps={total}").args
        first, rate = getattr(args, "learning_starts", 0), getattr(args, "q_lr", None) or args.learning_rate
        progress = ((np.array([*rates]) - first) / (total - first)).clip(0, 1)
        assert [*rates.values()] == pytest.approx(rate * (1 + np.cos(np.pi * progress)) / 2, abs=1e-9)
    assert "ppo" in script or rates[288] == 0


@offered("early-stop")
@pytest.mark.parametrize("flag", ["--goal=3", "--patience=30"])
@pytest.mark.quick("--goal*", "*-dqn")
def test_a_run_stops_at_its_goal_or_plateau_and_stays_finished(script, flag, tmp_path):
    flags = [*small(script), *toy(script)[:4], "--total-timesteps=2000", "--log-every=6", "--eval-episodes=1", flag]
    train(copied := recipe("early-stop", tmp_path, script), "run", *flags)
    last = {"ppo_vector": 72, "sac_vector": 42}.get(script, 60)  # the 20th episode ends at 60, or a row has many
    late = checkpoint("run")["global_step"] - last
    assert (30 <= late <= 72 if "patience" in flag else late == 0) and results.read_run(tmp_path / "run")["final"] == 3
    before = contents("run")
    train(copied, "run", "--resume")
    assert contents("run") == before


@offered("n-step")
@pytest.mark.parametrize("end", ["truncated", "terminated"])
def test_n_step_stops_at_an_episode_s_end_and_at_a_resume(script, end, tmp_path):
    module, *_ = trained("n-step", script, tmp_path, *toy(script, n=4, end=end), "--gamma=0.5", "--total-timesteps=6")
    replays = kept(module, "Replay")
    train(module, "run", "--resume", "--total-timesteps=9")
    obs, _, reward, next_obs, left_out = (x.flatten(1)[:, -1].tolist() for x in replays[0].get(torch.arange(9)))
    assert (obs, next_obs) == ([0, 1, 2, 3, 0, 1, 0, 1, 2], [3, 4, 4, 4, 2, 2, 3, 3, 3])
    assert reward == [1.75, 1.75, 1.5, 1, 1.5, 1, 1.75, 1.5, 1]
    at_the_end = [0.125, 0.25, 0.5] if end == "truncated" else [0, 0, 0]
    assert [0.5 * (1 - x) for x in left_out] == [0.125, *at_the_end, 0.25, 0.5, 0.125, 0.25, 0.5]


@offered("prioritised")
def test_priorities_give_the_draws_the_weights_and_the_loss(script, tmp_path):
    _, agent, replay = trained("prioritised", script, tmp_path, "--batch-size=8")
    priorities = replay.priorities
    assert priorities.beta == 1 and priorities.values[47] == priorities.highest and not priorities.values[48:].any()
    priorities.values.zero_()[[3, 40, 41]] = torch.tensor([1.0, 2, 5])
    drawn = torch.cat([replay.draw(8) for _ in range(500)])
    assert (drawn.bincount()[[3, 40, 41]] / 4000).tolist() == pytest.approx([1 / 8, 2 / 8, 5 / 8], abs=0.025)

    seen, weigh, before = [], priorities.weigh, priorities.values.clone()
    priorities.beta.fill_(0.5)
    priorities.weigh = lambda error: seen.append(error.detach()) or weigh(error)
    stats = update(agent, replay)
    weight = (before[priorities.drawn, None] / before[priorities.drawn].min()) ** -0.5
    assert stats.get("losses/td_loss", stats.get("losses/qf_loss")) == pytest.approx((weight * seen[0] ** 2).mean())
    wanted = (seen[0].abs().view(-1, 8).mean(0)[-1] + 1e-3) ** 0.6
    assert priorities.values[priorities.drawn[-1]] == pytest.approx(wanted)


def test_init_from_takes_no_priorities(tmp_path):
    module, *_ = trained("prioritised", "dqn", tmp_path)
    train(module, "new", *toy("dqn"), "--init-from=run", "--total-timesteps=3")
    assert checkpoint("new")["replay"]["priorities"]["values"][:5].tolist() == [1, 1, 1, 0, 0]


@offered("c51")
@pytest.mark.parametrize("double", ["--double-q", "--no-double-q"])
def test_c51_s_loss_is_the_cross_entropy_to_the_projected_target(script, double, tmp_path):
    flags = ["--atoms=3", "--v-min=0", "--v-max=4", "--gamma=0.5", "--max-clamped=1", "--learning-starts=99", double]
    _, agent, replay = trained("c51", script, tmp_path, *flags)
    online = torch.tensor([[0.2, 0.3, 0.5], [0.8, 0.1, 0.1], [0.8, 0.1, 0.1]])  # by action, over 0, 2 and 4
    slow = torch.tensor([[0.5, 0.5, 1e-9], [1e-9, 0.5, 0.5], [0.8, 0.1, 0.1]])
    for net, p in [(agent.q, online), (agent.target_q, slow)]:
        net[-1].weight.data.zero_()
        net[-1].bias.data.copy_(p.log().flatten())
    obs, *_ = replay.get(torch.tensor([0]))
    assert agent.q_values(obs)[0].tolist() == pytest.approx([2.6, 0.6, 0.6])
    one = torch.ones(1, 1)
    stats = agent.update(types.SimpleNamespace(sample=lambda _: (obs, 0 * one, one, obs, 0 * one)))
    target = [0.25, 0.75, 0] if double == "--double-q" else [0, 0.75, 0.25]  # returns of 1 and 2, or of 2 and 3
    assert stats["losses/td_loss"] == pytest.approx(-np.dot(target, online[0].log().tolist()), abs=1e-5)


@pytest.mark.parametrize("case", ["c51 dqn", "c51 dqn_atari", "fastsac sac_vector", "fasttd3 sac_vector"])
def test_returns_outside_the_atoms_stop_the_run_and_name_the_flags(case, tmp_path):
    name, script = case.split()
    module, flags = load(recipe(name, tmp_path, script)), [*small(script), "--v-min=-0.5", "--v-max=0.5"]
    assert "wider --v-min and --v-max" in refusal(module, *flags)
    atoms = train(module, "refused", "--resume", "--max-clamped=1").atoms
    returns, p = 0.1 + 0.5 * atoms.values[None], torch.randn(2, 1, 101).softmax(-1)
    target, clamped = atoms.project(returns, p)
    torch.testing.assert_close([target @ atoms.values, clamped], [(p * returns).sum(-1), torch.zeros(())])


def test_fastsac_s_published_flags_parse(tmp_path):
    args = load(recipe("fastsac", tmp_path)).parse_args(RECIPES["fastsac"].flags("sac_vector"))
    assert (args.buffer_size / args.num_envs, args.gradient_steps / args.policy_frequency, args.tau) == (1024, 2, 0.125)


@offered("noisy-dueling")
def test_noisy_weights_are_factorised_and_the_streams_add_up(script, tmp_path):
    _, agent, _ = trained("noisy-dueling c51", script, tmp_path, "--atoms=5", "--max-clamped=1")
    head = agent.q[-1]
    layer = head.value[0]
    x = torch.randn(2, layer.in_features)
    torch.manual_seed(0)
    noise = torch.randn(layer.in_features + 8)
    noise_in, noise_out = (noise.sign() * noise.abs().sqrt()).split([layer.in_features, 8])
    weight = layer.weight + layer.weight_sigma * torch.outer(noise_out, noise_in)
    torch.manual_seed(0)
    torch.testing.assert_close(layer(x), x @ weight.T + layer.bias + layer.bias_sigma * noise_out)
    q, advantage = (net(x).view(2, 3, 5) for net in (head.eval(), head.advantage))
    torch.testing.assert_close([q.mean(1), q[:, 0] - q[:, 1]], [head.value(x), advantage[:, 0] - advantage[:, 1]])


@offered("norm-obs")
def test_every_network_sees_standardised_observations_also_when_loaded(script, tmp_path):
    module, agent, _ = trained("norm-obs", script, tmp_path, *toy(script, offset=1000), "--batch-size=256")
    norm = agent.obs_norm
    assert [norm.mean.item(), norm.var.item()] == pytest.approx([1001, 2 / 3], abs=0.08)
    assert norm(torch.tensor([1002.0, 7])).tolist() == pytest.approx(
        [(1002 - norm.mean.item()) / norm.var.item() ** 0.5, 7], abs=1e-3
    )
    assert all(net[0] is norm for net in module.networks(agent))
    wanted = agent.greedy(torch.tensor([[1002.0]]))[0].tolist()
    assert Policy("run")(np.array([1002.0])) == pytest.approx(wanted, abs=1e-6)


@offered("droq")
def test_droq_s_critics_and_their_targets_drop_out_and_normalise(script, tmp_path):
    _, agent, _ = trained("droq", script, tmp_path)
    for q in [*agent.critics, *agent.target_critics]:
        assert [type(layer) for layer in [q[0], *q[1], q[2]]] == [nn.Linear, nn.Dropout, nn.LayerNorm, nn.ReLU]
        assert q[1][0].p == 0.01 and q.training


@offered("hindsight")
def test_hindsight_stores_goals_that_were_reached_later_with_their_rewards(script, tmp_path):
    module, *_, replay = trained("hindsight", script, tmp_path, *on("toys:Reach-v0"), "--total-timesteps=5")
    rows = replay.rows[: replay.count].tolist()  # obs is (observation, desired, achieved), and next_obs starts at 5
    assert len(rows) == 5 + 4 * 5 and [row[4] for row in rows[:5]] == [-1] * 5
    reached = [row[7] for row in rows[:5]]
    for i, row in enumerate(rows[5:]):
        assert [row[k] for k in (0, 2, 3, 5, 7)] == [rows[i // 4][k] for k in (0, 2, 3, 5, 7)]
        assert row[1] == row[6] in reached[i // 4 :] and row[4] == -(abs(row[7] - row[1]) > 0.05)


@pytest.mark.parametrize(
    ("case", "env", "named"),
    [
        ("discrete-sac sac", "Pendulum-v1", "needs Discrete actions"),
        ("state-std ppo", "CartPole-v1", "needs Box actions"),
        ("multidiscrete ppo", "CartPole-v1", "needs a flat MultiDiscrete"),
        ("hindsight td3", "Pendulum-v1", "needs an env with compute_reward"),
        ("dqn-masks dqn", "CartPole-v1", "an observation like Dict"),
        ("ppo-masks ppo_vector", "Pendulum-v1", "need Discrete actions"),
        ("drq dqn_atari", "briskrl.simulators:Catch-v0", "needs a Box"),
        ("muon dqn", "CartPole-v1", "two widths or more"),
    ],
)
def test_what_a_recipe_can_t_handle_is_refused_before_anything_is_written(case, env, named, tmp_path):
    name, script = case.split()
    assert named in refusal(recipe(name, tmp_path, script), *small(script), *on(env)) and not Path("refused").exists()


def test_discrete_sac_exports_and_values_each_action(tmp_path, capsys):
    _, agent, _ = trained("discrete-sac", "sac", tmp_path, *toy("sac", action="offset"))
    policy, obs = Policy("run"), torch.ones(1, 1)
    assert policy(np.ones(1)) == agent.actor(obs).argmax() - 1
    assert policy.q_values(np.ones(1)) == pytest.approx(
        [agent.critics(obs, a[None]).min().item() for a in torch.eye(3)]
    )
    cli.main(["export", "run", "--out=p.pt2", "--steps=5"])
    assert "acted as the policy does" in capsys.readouterr().out


@pytest.mark.parametrize("script", ["dqn", *RECIPES["ppo-masks"].hunks])
def test_no_forbidden_action_is_taken_with_normalising_sampling_or_epsilon(script, tmp_path):
    flags = [*on("toys:Masked-v0"), "--end-e=0.9" if script == "dqn" else "--norm-obs"]
    flags += {"ppo_vector": ["--actor-obs", "mask", "obs"], "ppo_lstm": ["--lstm-size=8"]}.get(script, [])
    trained(f"{script[:3]}-masks", script, tmp_path, *flags)  # the env asserts that each action is allowed
    obs = {"mask": np.int8([[1, 0, 1, 0]] * 300), "obs": np.zeros((300, 2), np.float32)}
    assert {*Policy("run", sample=True)(obs)} == {*Policy("run", epsilon=1)(obs)} == {0, 2}


def test_extending_pqn_never_raises_epsilon(tmp_path):
    module, *_ = trained("pqn", "ppo_vector", tmp_path, *counting("ppo", bound=0), "--total-timesteps=144")
    record, seen = module.Run.record, []
    module.Run.record = lambda run, *inputs: seen.append(run.agent.epsilon.item()) or record(run, *inputs)
    train(module, "run", "--resume", "--total-timesteps=1440")
    assert seen == pytest.approx([0.05] * 18)


@offered("impala")
def test_impala_has_fifteen_convolutions_with_skips(script, tmp_path):
    module, agent, _ = trained("impala", script, tmp_path, "--total-timesteps=14")
    encoder = module.Encoder(agent.args, (3, 64, 64))
    widths = [layer.out_channels for layer in encoder.modules() if isinstance(layer, nn.Conv2d)]
    assert (widths, encoder.size) == ([16] * 5 + [32] * 10, 32 * 8 * 8)
    block, x = encoder.convs[2], torch.randn(1, 16, 5, 5)
    torch.testing.assert_close(block(x), x + block.second(block.first(x.relu()).relu()))


def test_drq_shifts_as_padding_and_cropping_do_and_follows_its_losses(tmp_path):
    module, agent, replay = trained(
        "drq", "dqn_atari", tmp_path, *toy("dqn_atari", action="uneven", n=9), "--gamma=0.5"
    )
    assert [x[0].flatten()[-1].item() for x in replay.get(torch.tensor([0]))[2:4]] == [2 + 1 + 0.5, 6]  # held twice
    frames = torch.randint(256, (500, 2, 12, 12), dtype=torch.uint8)
    crops = nn.functional.pad(frames, [4] * 4, "replicate").unfold(2, 12, 1).unfold(3, 12, 1)  # [B, C, 9, 9, H, W]
    found = (crops == module.random_shift(frames)[:, :, None, None]).all((1, 4, 5)).flatten(1)
    assert found.any(1).all() and found.any(0).sum() > 75

    module.random_shift = lambda obs: obs
    agent.std.zero_(), agent.optimizer.lr.zero_()
    obs, action, reward, next_obs, left_out = batch = replay.sample(4)
    q = agent.q(agent.encoder(obs), action)
    target = reward + 0.5 * (1 - left_out) * agent.target_q(agent.encoder(next_obs), agent.greedy(next_obs)).amin(0)
    wanted = [
        (q - target).square().mean().item(),
        -agent.q(agent.encoder(obs), agent.greedy(obs)).amin(0).mean().item(),
    ]
    stats = agent.update(types.SimpleNamespace(sample=lambda _: batch))
    assert [stats["losses/td_loss"], stats["losses/actor_loss"]] == pytest.approx(wanted, abs=1e-5)


def test_torchrun_s_ranks_play_apart_and_resume_from_one_step_to_equal_weights(tmp_path):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
    launcher += ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1", script := recipe("torchrun", tmp_path)]
    flags = ["--num-envs=8", "--log-every=1", "--target-kl=0.001", "--resume", "--eval-episodes=0"]
    for folder, steps in [("run", 512), ("run-rank1", 256)]:  # as a kill leaves them
        train(script, folder, *flags, f"--total-timesteps={steps}")
    words = [*launcher, *flags, "--total-timesteps=1536", "--run-dir=run"]
    subprocess.run(words, env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"}, check=True, timeout=120)
    assert_same(*[torch.load(f"{folder}/weights.pt")["agent"] for folder in ("run", "run-rank1")])
    assert column("run-rank1", "global_step") == [256, 768, 1024, 1280, 1536]
    assert column("run", "charts/episodic_return")[-1] != column("run-rank1", "charts/episodic_return")[-1]


@offered("bf16")
def test_bf16_rounds_the_hidden_layers_and_nothing_that_is_kept(script, tmp_path):
    copies = enumerate((script, recipe("bf16", tmp_path, script)))
    exact, rounded = (train(each, str(i), *toy(script)).state_dict() for i, each in copies)
    assert {key: x.dtype for key, x in rounded.items()} == {key: x.dtype for key, x in exact.items()}
    assert 1e-5 < (rounded["critic_optimizer.m"] / exact["critic_optimizer.m"] - 1).abs().nanmedian() < 0.1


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


def test_redq_takes_the_lower_of_two_of_its_critics_and_the_actor_their_mean(tmp_path):
    _, agent, replay = trained("redq", "sac", tmp_path, "--num-critics=3", "--gamma=1", "--no-autotune", "--alpha=0")
    for critics, values in [(agent.critics, [0, 0, 3]), (agent.target_critics, [1, 2, 9])]:
        for q, value in zip(critics, values):
            q[-1].weight.data.zero_(), q[-1].bias.data.fill_(value)
    agent.critic_optimizer.lr.zero_()
    steps = [agent.update(replay, True, False) for _ in range(40)]
    assert {stats["losses/qf1_loss"].item() for stats in steps} == {2**2, 3**2}
    assert {stats["losses/actor_loss"].item() for stats in steps} == {-1}
