"""Whole updates, beside the papers' equations written with torch's own parts.

The settings are extreme and the weights scrambled, so that every term, clip and minimum changes the result.
"""

import copy
import math
import types

import numpy as np
import pytest
import torch
from helpers import assert_same, build, kept, toy, train
from torch import distributions as D
from torch.nn import functional as F

from briskrl.common.arguments import parse
from briskrl.common.loading import load

B = 64


def scrambled(name, *flags, **env):
    module = load(name)
    args = parse(module, [*toy(name, **env), "--baseline", "--gamma=0.8", *flags])
    env = module.make_env(args)
    torch.manual_seed(0)
    agent = module.Agent(args, env.observation_space, env.action_space)
    for p in agent.parameters():
        p.data.normal_(0, 0.02 if "atari" in name else 0.5)
    return module, agent, env.observation_space


def transitions(module, space, action):
    """The five fields, and a replay that always gives them in the script's own shapes."""
    obs, next_obs = torch.randn(2, B, *space.shape) if len(space.shape) == 1 else 255 * torch.rand(2, B, *space.shape)
    fields = (obs, action, torch.randn(B), next_obs, (torch.rand(B) < 0.3).float())
    batch = [x.reshape(B, -1) if x.ndim < 3 else x for x in fields]
    return fields, types.SimpleNamespace(sample=lambda size: batch)


def mlp(net, *inputs, activation=torch.relu):
    w1, b1, w2, b2 = [p for name, p in net.named_parameters() if "log_std" not in name]
    return activation(torch.cat(inputs, 1) @ w1.T + b1) @ w2.T + b2


def values(critics, obs, action):
    return [mlp(critic, obs, action)[:, 0] for critic in critics]


def descend(adam, loss, max_norm=math.inf):
    params = adam.param_groups[0]["params"]
    adam.zero_grad()
    loss.backward(inputs=params)
    torch.nn.utils.clip_grad_norm_(params, max_norm)
    adam.step()


def average(online, target, tau):
    for source, p in zip(online.parameters(), target.parameters()):
        p.data = tau * source.data + (1 - tau) * p.data


def assert_alike(agent, twin, **adams):
    """The weights, and each first moment, since Adam's steps hide the gradient's scale."""
    torch.testing.assert_close(dict(agent.named_parameters()), dict(twin.named_parameters()), rtol=1e-3, atol=2e-4)
    for name, adam in adams.items():
        moment = torch.cat([adam.state[p]["exp_avg"].flatten() for p in adam.param_groups[0]["params"]])
        torch.testing.assert_close(getattr(agent, name).m, moment, rtol=2e-3, atol=1e-5)


def assert_logged(stats, **wanted):
    stats = {name.removeprefix("losses/"): value.item() for name, value in stats.items()}
    assert stats == pytest.approx({name: value.item() for name, value in wanted.items()}, rel=1e-3, abs=1e-5)


def regress(adam, critics, obs, action, y):
    qs = values(critics, obs, action)
    losses = [F.mse_loss(q, y.detach()) for q in qs]
    descend(adam, sum(losses))
    stats = {"qf1_values": qs[0].mean(), "qf2_values": qs[1].mean(), "qf_loss": sum(losses) / 2}
    return stats | {"qf1_loss": losses[0], "qf2_loss": losses[1]}


@pytest.mark.parametrize("name", ["sac"])
def test_sac(name):
    module, agent, space = scrambled(name, "--tau=0.3", "--policy-lr=0.01", "--q-lr=0.02")
    (obs, action, reward, next_obs, terminated), replay = transitions(module, space, torch.rand(B, 2))
    twin = copy.deepcopy(agent)
    actor_adam = torch.optim.Adam(twin.actor.parameters(), 0.01)
    critic_adam = torch.optim.Adam(twin.critics.parameters(), 0.02)
    alpha_adam = torch.optim.Adam([twin.log_alpha], 0.02)

    def sample(obs):
        mean, raw = mlp(twin.actor, obs).chunk(2, 1)
        std = (-5 + 7 * (raw.tanh() + 1) / 2).exp()
        policy = D.TransformedDistribution(D.Normal(mean, std), D.TanhTransform(cache_size=1))
        action = policy.rsample()
        return action, policy.log_prob(action).sum(1)

    for i, train_actor in enumerate([True, False, True]):
        torch.manual_seed(i)
        stats = agent.update(replay, train_actor, *[True] * (name == "sac"))
        torch.manual_seed(i)
        alpha = twin.log_alpha.detach().exp()
        next_action, log_prob = sample(next_obs)
        soft = torch.min(*values(twin.target_critics, next_obs, next_action)) - alpha * log_prob
        wanted = regress(critic_adam, twin.critics, obs, action, reward + torch.where(terminated > 0, 0, 0.8 * soft))
        if train_actor:
            new_action, log_prob = sample(obs)
            actor_loss = (alpha * log_prob - torch.min(*values(twin.critics, obs, new_action))).mean()
            alpha_loss = (-twin.log_alpha.exp() * (log_prob.detach() - 2)).mean()
            descend(actor_adam, actor_loss)
            descend(alpha_adam, alpha_loss)
            wanted |= {"actor_loss": actor_loss, "alpha_loss": alpha_loss, "alpha": alpha, "entropy": -log_prob.mean()}
        average(twin.critics, twin.target_critics, 0.3)
        assert_logged(stats, **wanted)
    assert_alike(agent, twin, actor_optimizer=actor_adam, critic_optimizer=critic_adam, alpha_optimizer=alpha_adam)

    torch.manual_seed(9)
    explored = agent.explore(obs)
    torch.manual_seed(9)
    torch.testing.assert_close(explored, sample(obs)[0], rtol=0, atol=1e-3)


@pytest.mark.parametrize("name", ["td3"])
def test_td3(name):
    noises = ["--policy-noise=0.9", "--noise-clip=0.7", "--exploration-noise=0.6"]
    module, agent, space = scrambled(name, "--tau=0.3", "--learning-rate=0.01", *noises)
    (obs, action, reward, next_obs, terminated), replay = transitions(module, space, torch.rand(B, 2))
    twin = copy.deepcopy(agent)
    actor_adam = torch.optim.Adam(twin.actor.parameters(), 0.01)
    critic_adam = torch.optim.Adam(twin.critics.parameters(), 0.01)
    for i, train_actor in enumerate([True, False, True]):
        torch.manual_seed(i)
        stats = agent.update(replay, train_actor)
        torch.manual_seed(i)
        smoothed = mlp(twin.target_actor, next_obs).tanh() + (0.9 * torch.randn(B, 2)).clip(-0.7, 0.7)
        next_q = torch.min(*values(twin.target_critics, next_obs, smoothed.clip(-1, 1)))
        wanted = regress(critic_adam, twin.critics, obs, action, reward + torch.where(terminated > 0, 0, 0.8 * next_q))
        if train_actor:
            wanted["actor_loss"] = -values(twin.critics, obs, mlp(twin.actor, obs).tanh())[0].mean()
            descend(actor_adam, wanted["actor_loss"])
            average(twin.actor, twin.target_actor, 0.3)
            average(twin.critics, twin.target_critics, 0.3)
        assert_logged(stats, **wanted)
    assert_alike(agent, twin, actor_optimizer=actor_adam, critic_optimizer=critic_adam)

    torch.manual_seed(9)
    explored = agent.explore(obs)
    torch.manual_seed(9)
    wanted = (mlp(twin.actor, obs).tanh() + 0.6 * torch.randn(B, 2)).clip(-1, 1)
    torch.testing.assert_close(explored, wanted, rtol=0, atol=1e-3)


@pytest.mark.parametrize("name", ["dqn", "dqn_atari"])
def test_dqn(name):
    module, agent, space = scrambled(name, "--learning-rate=1e-4" if "atari" in name else "--learning-rate=0.01")
    (obs, action, reward, next_obs, terminated), replay = transitions(module, space, torch.randint(3, [B]).float())
    twin = copy.deepcopy(agent)
    adam = torch.optim.Adam(twin.q.parameters(), agent.args.learning_rate)
    for _ in range(3):
        stats = agent.update(replay)
        y = reward + torch.where(terminated > 0, 0, 0.8 * twin.target_q(next_obs).max(1).values)
        q = twin.q(obs)[range(B), action.long()]
        loss = F.mse_loss(q, y)
        descend(adam, loss)
        assert_logged(stats, td_loss=loss, q_values=q.mean())
    assert_alike(agent, twin, optimizer=adam)


def heads(name, agent, obs, discrete):
    """The policy as one of torch's distributions, and the values."""
    if name == "ppo_atari":
        features = agent.trunk(obs)
        return D.Categorical(logits=agent.actor(features)), agent.critic(features)[:, 0]
    if name == "ppo_lstm":  # sequences of one step, from an empty memory
        obs = agent.memory.step(obs, torch.zeros(len(obs), 2, agent.args.lstm_size))[:, 0]
    out, value = (mlp(net, obs, activation=torch.tanh) for net in (agent.actor, agent.critic))
    if discrete:
        return D.Categorical(logits=out), value[:, 0]
    (log_std,) = [p for key, p in agent.named_parameters() if "log_std" in key]
    return D.Independent(D.Normal(out, log_std.exp()), 1), value[:, 0]


def as_rollout(name, module, data):
    obs, *rest = data.values()
    if name == "ppo_lstm":
        return [x[:, None] for x in (obs, torch.ones(B), torch.zeros(B, 2, 4), *rest)]
    return [obs, *rest]


@pytest.mark.parametrize("plain", [False, True], ids=["clipped", "plain"])
@pytest.mark.parametrize("case", ["ppo", "ppo box", "ppo_lstm", "ppo_atari"])
def test_ppo(case, plain):
    name, *box = case.split()
    rate = 1e-4 if "atari" in name else 0.01
    flags = [f"--learning-rate={rate}", "--clip-coef=0.15", "--ent-coef=0.3", "--vf-coef=0.7"]
    flags += ["--no-norm-adv", "--no-clip-vloss", "--max-grad-norm=0"] if plain else ["--max-grad-norm=0.01"]
    module, agent, space = scrambled(name, *flags, action="box" if box else "discrete")
    twin = copy.deepcopy(agent)
    adam = torch.optim.Adam(twin.parameters(), rate, eps=1e-5)
    obs = 255 * torch.rand(B, *space.shape) if "atari" in name else torch.randn(B, 1)
    policy, value = heads(name, twin, obs, not box)
    action = policy.sample()
    old_log_prob, old_value = (x.detach() + 0.3 * torch.randn(B) for x in (policy.log_prob(action), value))
    data = {"obs": obs, "action": action, "log_prob": old_log_prob, "value": old_value}
    data |= {"advantage": 1 + 2 * torch.randn(B), "returns": torch.randn(B)}
    rollout = as_rollout(name, module, data)

    for index in torch.randperm(B).view(2, -1):
        stats = agent.update(rollout, index)
        obs, action, old_log_prob, old_value, a, returns = (x[index] for x in data.values())
        policy, value = heads(name, twin, obs, not box)
        ratio = (policy.log_prob(action) - old_log_prob).exp()
        a = a if plain else (a - a.mean()) / a.std()
        errors = torch.stack([value, value if plain else old_value + (value - old_value).clip(-0.15, 0.15)]) - returns
        wanted = {
            "policy_loss": -(a * torch.where(a > 0, ratio.clip(max=1.15), ratio.clip(min=0.85))).mean(),
            "value_loss": errors.abs().amax(0).square().mean() / 2,
            "entropy": policy.entropy().mean(),
            "old_approx_kl": -ratio.log().mean(),
            "approx_kl": (ratio - 1 - ratio.log()).mean(),
            "clipfrac": ((ratio - 1).abs() > 0.15).float().mean(),
        }
        loss = wanted["policy_loss"] + 0.7 * wanted["value_loss"] - 0.3 * wanted["entropy"]
        descend(adam, loss, math.inf if plain else 0.01)
        assert_logged(stats, **wanted)
    assert_alike(agent, twin, optimizer=adam)


def test_gae_is_the_sum_in_the_paper():
    module, rng = load("ppo"), np.random.default_rng(0)
    reward, value, next_value = rng.normal(size=(3, 20, 3))
    terminated, truncated = rng.random((2, 20, 3)) < 0.15
    ends = types.SimpleNamespace(terminated=terminated, truncated=truncated)
    ours = module.gae(ends, reward, value, next_value, module.Args(gamma=0.8, gae_lambda=0.5))
    delta = reward + np.where(terminated, 0, 0.8 * next_value) - value
    for t, i in np.ndindex(20, 3):
        end = next((k for k in range(t, 20) if terminated[k, i] or truncated[k, i]), 19)
        assert ours[t, i] == pytest.approx(sum(0.4 ** (k - t) * delta[k, i] for k in range(t, end + 1)), abs=1e-5)


def test_ppo_scales_rewards_by_the_spread_of_the_discounted_return():
    module = load("ppo")
    rollouts = kept(module, "Rollout")
    agent = train(module, "run", *toy("ppo"), "--norm-reward", "--gamma=0.5", "--total-timesteps=12")
    assert rollouts[0].running_return.ravel().tolist() == [1, 1.5, 1.75] * 4
    assert agent.return_norm.std().item() == pytest.approx(np.std([1, 1.5, 1.75]), rel=1e-3)


def test_the_normaliser_matches_numpy_far_from_zero():
    normalizer, x = load("ppo").Normalizer(2, True), np.random.default_rng(0).normal(101_325, 5, (300, 2))
    for part in np.split(x, [1, 2, 50]):
        normalizer.scale(part, learn=True)
    assert normalizer.scale(x) == pytest.approx((x - x.mean(0)) / x.std(0), abs=1e-4)


def test_categorical_samples_follow_the_logits():
    _, _, agent = build("ppo", *toy("ppo"))
    agent.actor.forward = lambda obs: torch.tensor([0.1, 0.2, 0.7]).log()
    actions = agent.greedy(None, agent.noise(20_000))
    assert (actions.bincount() / 20_000).tolist() == pytest.approx([0.1, 0.2, 0.7], abs=0.01)


def test_sac_s_log_density_is_finite_where_tanh_saturates(monkeypatch):
    actor, mean = build("sac", *toy("sac"))[2].actor, torch.tensor([[20.0]], requires_grad=True)
    actor.forward = lambda obs: (mean, 0 * mean)
    monkeypatch.setattr(torch, "randn", torch.zeros)
    _, log_prob = actor.sample(mean)
    assert [log_prob.item(), torch.autograd.grad(log_prob, mean)[0].item()] == pytest.approx([37.695, 2], abs=1e-3)


@pytest.mark.parametrize("lerp", [True, False])
def test_polyak_averages_weights_and_copies_buffers(lerp):
    module, online, target = load("sac"), torch.nn.BatchNorm1d(2), torch.nn.BatchNorm1d(2)
    target.weight.data.zero_()
    online(torch.randn(5, 2))
    for _ in range(200):
        module.polyak(online, target, module.Args(lerp=lerp))
    assert target.weight.tolist() == pytest.approx([1 - 0.995**200] * 2, abs=1e-5)
    assert_same(target.running_mean, online.running_mean)


def test_double_q_lets_the_online_network_choose():
    _, _, agent = build("dqn", *toy("dqn"), "--gamma=0.5", "--double-q")
    agent.q.forward = lambda obs: torch.tensor([[3.0, 2, 1]] * 2, requires_grad=True)
    agent.target_q.forward = lambda obs: torch.tensor([[10.0, 30, 20]] * 2)
    action, reward, terminated = torch.tensor([[1.0, 2], [1, 5], [0, 1]])[..., None]
    stats = agent.update(types.SimpleNamespace(sample=lambda size: (None, action, reward, None, terminated)))
    assert stats["losses/td_loss"] == ((2 - (1 + 0.5 * 10)) ** 2 + (1 - 5) ** 2) / 2


def test_the_optimizer_is_torch_s_adamw():
    ours, x, options = torch.nn.Linear(3, 2), torch.randn(8, 3), {"betas": (0.5, 0.9), "eps": 1e-5, "weight_decay": 0.1}
    theirs = copy.deepcopy(ours)
    optimizer = load("sac").Optimizer(ours.parameters(), 0.01, **options)
    reference = torch.optim.AdamW(theirs.parameters(), **options)
    for lr in np.linspace(0.03, 0, 40).tolist():
        optimizer.lr.fill_(lr)
        optimizer.zero_grad()
        ours(x).square().mean().backward()
        optimizer.step(max_norm=0.5)
        reference.param_groups[0]["lr"] = lr
        descend(reference, theirs(x).square().mean(), 0.5)
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())


@pytest.mark.parametrize("name", ["sac"])
def test_sac_s_fixed_temperature_and_resting_targets_stay(name):
    module, agent, space = scrambled(name, "--no-autotune")
    before = copy.deepcopy(agent)
    agent.update(transitions(module, space, torch.rand(B, 2))[1], True, *[False] * (name == "sac"))
    assert agent.log_alpha == before.log_alpha
    if name == "sac":
        assert_same(agent.target_critics.state_dict(), before.target_critics.state_dict())


@pytest.mark.parametrize("name", ["ppo", "ppo_lstm", "ppo_atari"])
def test_equal_advantages_give_no_policy_loss(name):
    module, agent, space = scrambled(name)
    data = dict.fromkeys(["obs", "action", "log_prob", "value", "advantage", "returns"], torch.ones(B))
    data |= {"obs": torch.rand(B, *space.shape), "action": torch.zeros(B, dtype=torch.long)}
    stats = agent.update(as_rollout(name, module, data), torch.arange(B))
    assert stats.get("policy_loss", stats.get("losses/policy_loss")) == 0
