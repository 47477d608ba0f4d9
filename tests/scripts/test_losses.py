"""Each loss against values worked out another way."""

import copy
import math

import numpy as np
import pytest
import torch
from helpers import build, toy, train
from torch import distributions as D
from torch import nn

from bench import scripts


def random_batch(module, action):
    torch.manual_seed(1)
    return module.Batch(torch.randn(4, 1), action, torch.randn(4), torch.randn(4, 1), torch.tensor([0.0, 1, 0, 0]))


def q_by_hand(critics, i, obs, action):
    w1, b1, w2, b2 = critics[i].parameters()
    return ((torch.cat([obs, action], 1) @ w1.T + b1).relu() @ w2.T + b2)[:, 0]


def scramble(*networks):
    for network in networks:
        for p in network.parameters():
            p.data.normal_(0, 0.5)


def assert_loss(ours, expected, params):
    torch.testing.assert_close(ours, expected, rtol=1e-4, atol=1e-5)
    params = list(params)
    grads = [torch.autograd.grad(loss, params, retain_graph=True) for loss in (ours, expected)]
    torch.testing.assert_close(*grads, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("mode", ["--batched-values", "--baseline"])
def test_sac(mode):
    module, _, agent = build("sac", *toy("sac"), mode, "--gamma=0.9")
    scramble(agent.target_critics)
    agent.log_alpha.data.fill_(math.log(0.3))
    batch = random_batch(module, torch.rand(4, 2))

    def sample(obs):
        torch.manual_seed(2)
        mean, log_std = agent.actor(obs)
        policy = D.TransformedDistribution(D.Normal(mean, log_std.exp()), D.TanhTransform(cache_size=1))
        action = policy.rsample()
        torch.manual_seed(2)
        return action, policy.log_prob(action).sum(1)

    action, log_prob = sample(batch.next_obs)
    soft = torch.min(*[q_by_hand(agent.target_critics, i, batch.next_obs, action) for i in (0, 1)]) - 0.3 * log_prob
    y = torch.where(batch.terminated > 0, batch.reward, batch.reward + 0.9 * soft).detach()
    expected = sum(nn.functional.mse_loss(q_by_hand(agent.critics, i, batch.obs, batch.action), y) for i in (0, 1))
    assert_loss(agent.critic_loss(batch)[0], expected, agent.critics.parameters())

    action, log_prob = sample(batch.obs)
    expected = (0.3 * log_prob - torch.min(*[q_by_hand(agent.critics, i, batch.obs, action) for i in (0, 1)])).mean()
    loss, stats = agent.actor_loss(batch)
    assert_loss(loss, expected, agent.actor.parameters())
    expected = (-agent.log_alpha.exp() * (log_prob.detach() - 2)).mean()
    assert_loss(agent.alpha_loss(stats["entropy"].detach())[0], expected, [agent.log_alpha])


def test_td3():
    module, _, agent = build("td3", *toy("td3"), "--gamma=0.9", "--policy-noise=0")
    scramble(agent.target_critics, agent.target_actor)
    batch = random_batch(module, torch.rand(4, 2))
    action = agent.target_actor(batch.next_obs)
    next_q = torch.min(*[q_by_hand(agent.target_critics, i, batch.next_obs, action) for i in (0, 1)])
    y = torch.where(batch.terminated > 0, batch.reward, batch.reward + 0.9 * next_q)
    expected = sum(nn.functional.mse_loss(q_by_hand(agent.critics, i, batch.obs, batch.action), y) for i in (0, 1))
    assert_loss(agent.critic_loss(batch)[0], expected, agent.critics.parameters())
    expected = -q_by_hand(agent.critics, 0, batch.obs, agent.actor(batch.obs)).mean()
    assert_loss(agent.actor_loss(batch)[0], expected, agent.actor.parameters())


@pytest.mark.parametrize("name", ["dqn", "dqn_atari"])
@pytest.mark.parametrize(("double", "next_q"), [(False, 30), (True, 10)])
def test_dqn(name, double, next_q):
    module, _, agent = build(name, *toy(name), "--gamma=0.5", f"--double-q={double}")
    agent.q.forward = lambda obs: torch.tensor([[3.0, 2, 1]] * 2)
    agent.target_q.forward = lambda obs: torch.tensor([[10.0, 30, 20]] * 2)
    batch = module.Batch(None, torch.tensor([1.0, 2]), torch.tensor([1.0, 5]), None, torch.tensor([0.0, 1]))
    assert agent.loss(batch)[0] == ((2 - (1 + 0.5 * next_q)) ** 2 + (1 - 5) ** 2) / 2


@pytest.mark.parametrize("kind", ["discrete", "box", "state-dependent"])
def test_ppo(kind):
    flags = toy("ppo", action="discrete" if kind == "discrete" else "box")
    module, _, agent = build("ppo", *flags, "--ent-coef=0.1", f"--state-dependent-std={kind == 'state-dependent'}")
    scramble(agent)
    obs = torch.randn(64, 1)
    out, value = agent.actor.net(obs), agent.critic(obs)
    if kind == "discrete":
        policy = D.Categorical(logits=out)
    else:
        policy = D.Independent(D.Normal(out[:, :2], (agent.actor.log_std if kind == "box" else out[:, 2:]).exp()), 1)
    action = policy.sample()
    old_log_prob, old_value = (x.detach() + 0.3 * torch.randn(64) for x in (policy.log_prob(action), value))
    batch = module.Batch(obs, action, old_log_prob, old_value, torch.randn(64), torch.randn(64))
    ratio = (policy.log_prob(action) - old_log_prob).exp()
    a = (batch.advantage - batch.advantage.mean()) / batch.advantage.std()
    surrogate = a * torch.where(a > 0, ratio.clamp(max=1.2), ratio.clamp(min=0.8))
    errors = torch.stack([value, old_value + (value - old_value).clamp(-0.2, 0.2)]) - batch.returns
    expected = -surrogate.mean() + 0.25 * errors.abs().amax(0).square().mean() - 0.1 * policy.entropy().mean()
    loss, stats = agent.loss(batch)
    assert_loss(loss, expected, agent.parameters())
    assert 0 < stats["clipfrac"] == ((ratio - 1).abs() > 0.2).float().mean()


def test_gae_is_the_sum_in_the_paper():
    module, rng = scripts.load("ppo"), np.random.default_rng(0)
    reward, value, next_value = rng.normal(size=(3, 20, 3))
    terminated, truncated = rng.random((2, 20, 3)) < 0.15
    done = terminated | truncated
    ours = module.gae(reward, value, next_value, terminated, done, module.Args(gamma=0.9, gae_lambda=0.8))
    for t, i in np.ndindex(20, 3):
        end = next((k for k in range(t, 20) if done[k, i]), 19)
        deltas = [reward[k, i] + (0 if terminated[k, i] else 0.9 * next_value[k, i]) - value[k, i] for k in range(20)]
        assert ours[t, i] == pytest.approx(sum(0.72 ** (k - t) * deltas[k] for k in range(t, end + 1)))


def test_categorical_samples_follow_the_logits():
    module, _, agent = build("ppo", *toy("ppo"))
    actions = module.Categorical(torch.tensor([0.1, 0.2, 0.7]).log()).sample(agent.actor.noise(20_000, 1, "cpu"))
    assert (actions.flatten().bincount() / 20_000).tolist() == pytest.approx([0.1, 0.2, 0.7], abs=0.01)


def test_normalizer_matches_numpy():
    normalizer, x = scripts.load("ppo").Normalizer(2, True), np.random.default_rng(0).normal(3, 5, (300, 2))
    for part in np.split(x, [1, 2, 50]):
        normalizer.scale(part, learn=True)
    assert normalizer.scale(x) == pytest.approx((x - x.mean(0)) / x.std(0), abs=1e-4)


def test_saturated_tanh():
    mean = torch.tensor([[20.0]], requires_grad=True)
    _, log_prob = scripts.load("sac").tanh_gaussian(mean, torch.zeros(1, 1), torch.zeros(1, 1))
    assert log_prob.item() == pytest.approx(37.695, abs=1e-3)
    assert torch.autograd.grad(log_prob.sum(), mean)[0].item() == pytest.approx(2)


@pytest.mark.parametrize("name", ["sac", "td3", "dqn"])
def test_no_broadcast_between_q_and_target(name):
    module, _, agent = build(name, *toy(name))
    for network in [agent.q] if name == "dqn" else agent.critics:
        first, first_bias, last, last_bias = (p.data.zero_() for p in network.parameters())
        first[0, 0] = last[:, 0] = 1  # Q(s, a) = s
    obs = torch.tensor([[1.0], [2], [3]])
    batch = module.Batch(obs, torch.zeros(3) if name == "dqn" else torch.zeros(3, 2), obs[:, 0], obs, torch.ones(3))
    assert (agent.loss if name == "dqn" else agent.critic_loss)(batch)[0] == 0


@pytest.mark.parametrize("lerp", [True, False])
def test_polyak(lerp):
    module, online, target = scripts.load("sac"), nn.BatchNorm1d(2), nn.BatchNorm1d(2)
    target.weight.data.zero_()
    online(torch.randn(5, 2))
    module.polyak(online, target, module.Args(lerp=lerp))
    assert target.weight.tolist() == pytest.approx([0.005] * 2)
    for _ in range(199):
        module.polyak(online, target, module.Args(lerp=lerp))
    assert target.weight.tolist() == pytest.approx([0.63304] * 2, abs=1e-5)
    scramble(online)
    module.polyak(online, target, module.Args(lerp=lerp, tau=1))
    torch.testing.assert_close(target.state_dict(), online.state_dict(), rtol=0, atol=0)


def test_td3_acts_and_smooths_in_uneven_bounds():
    _, envs, agent = build("td3", *toy("td3", action="uneven"))
    for actor in (agent.actor, agent.target_actor):
        actor.net[-1].weight.data.zero_()
        actor.net[-1].bias.data = torch.tensor([0.6, -0.7]).atanh()
    envs.step(agent.greedy()(envs.vector.reset()[0]))
    env = envs.vector.envs[0]
    assert env.unwrapped.actions[0] == pytest.approx([0.8, -7])
    agent.args.policy_noise = 0
    assert env.centre + env.radius * agent.target_action(torch.zeros(1, 1))[0].numpy() == pytest.approx([0.8, -7])
    agent.args.policy_noise = 0.2
    agent.target_actor.net[-1].bias.data.zero_()
    spread = env.radius * agent.target_action(torch.zeros(20_000, 1)).std(0).numpy()
    assert spread == pytest.approx([0.099, 1.98], rel=0.02)


@pytest.mark.parametrize(
    ("reference", "options"),
    [(torch.optim.Adam, {}), (torch.optim.AdamW, {"betas": (0.5, 0.9), "weight_decay": 0.1})],
)
def test_the_optimizer_is_torch_s(reference, options):
    torch.manual_seed(0)
    module, ours, x = scripts.load("sac"), nn.Linear(3, 2), torch.randn(8, 3)
    theirs = copy.deepcopy(ours)
    adam = module.Adam(module.Args(), ours.parameters(), 0.01, eps=1e-5, max_norm=0.5, **options)
    reference = reference(theirs.parameters(), eps=1e-5, **options)
    for lr in np.linspace(0.03, 0, 40).tolist():
        adam.set_lr(lr)
        adam.minimize(ours(x).square().mean(), {})
        reference.param_groups[0]["lr"] = lr
        reference.zero_grad()
        theirs(x).square().mean().backward()
        nn.utils.clip_grad_norm_(theirs.parameters(), 0.5)
        reference.step()
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())
    torch.testing.assert_close(adam.eager.state_dict()["state"], reference.state_dict()["state"])


def test_normalizer_has_no_made_up_first_sample():
    normalizer, x = scripts.load("ppo").Normalizer(1, True), np.random.default_rng(0).normal(101_325, 1, (10_240, 1))
    for part in np.split(x, 2560):
        normalizer.scale(part, learn=True)
    assert normalizer.std().item() == pytest.approx(x.std(), rel=1e-6)


@pytest.mark.parametrize("name", ["sac", "td3", "dqn"])
def test_bf16_rounds_the_update_and_nothing_that_is_kept(name, tmp_path):
    exact, rounded = (train(name, str(on), *toy(name), f"--bf16={on}").state_dict() for on in (False, True))
    assert {key: x.dtype for key, x in rounded.items()} == {key: x.dtype for key, x in exact.items()}
    moments = next(key for key in exact if key.endswith("optimizer.m"))
    assert 1e-5 < (rounded[moments] - exact[moments]).norm() / exact[moments].norm() < 0.1
