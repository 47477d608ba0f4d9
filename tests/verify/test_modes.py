"""A switch changes the speed and nothing else. The compiled modes here use the real Inductor backend."""

import contextlib

import numpy as np
import pytest
import torch
from helpers import ALL, CASES, CORE, assert_same, build, checkpoint, faults, toy, train
from torch import nn

from bench import scripts
from bench.verify import check, standin


@pytest.mark.parametrize("case", CASES)
@pytest.mark.quick("*_mini", "*_vector*", "dqn", "ppo")
def test_every_eager_mode_and_capture_match_the_baseline(case):
    script, flags = CASES[case]
    alone = [f"baseline+{name}" for name in scripts.eager_switches(scripts.load(script), "cpu")]
    assert faults(script, flags, *alone, "eager", "cudagraphs", updates=16) == []


@pytest.mark.parametrize("case", [case for case in CASES if "mini" not in case and case != "ppo-std"])
@pytest.mark.quick("ppo_lstm", "ppo_vector-box")
def test_compiling_matches_the_baseline_in_one_graph(case):
    """The minis are compiled in test_minis.py."""
    script, flags = CASES[case]
    (row,) = check.check(check.Options(script, ("compile+batched_values" if case == "sac" else "compile",)), flags)
    assert (row["result"], row["graphs"]) == ("ok", {"td3": 2, "ppo_vector": 4, "sac_vector": 2}.get(script, 1))


@pytest.mark.parametrize(("name", "layers"), [("td3", 3), ("td3_mini", 3)])
def test_plain_critics_stay_batched_when_traced(name, layers):
    module, graphs = scripts.load(name), []
    args = scripts.parse(module, ["--num-critics=4", "--batched-values"])
    env = module.make_env(args)
    critics = module.Agent(args, env.observation_space, env.action_space).critics
    torch.compile(critics, backend=lambda graph, _: graphs.append(graph) or graph)(*torch.zeros(5, 4).split(3, 1))
    assert [node.target for node in graphs[0].graph.nodes].count(nn.functional.linear) == layers  # and not 12


def test_onednn_keeps_float32_or_is_refused():
    module, (a, b) = scripts.load("sac"), torch.randn(2, 2, 256, 256)
    before = torch.backends.mkldnn.matmul.fp32_precision
    with pytest.raises(module.UserError, match="--no-onednn"), module.onednn_matmuls("cuda"):
        pass
    assert torch.backends.mkldnn.matmul.fp32_precision == before
    if module.has_onednn("cpu"):
        with module.onednn_matmuls("cpu"):
            error = (a @ b - a.double() @ b.double()).abs().max()
        assert error < 2e-4  # bf16 would be off by about 0.2


def test_the_private_torch_setting_exists():
    assert isinstance(torch._dynamo.config.trace_autograd_ops, bool)


@pytest.mark.parametrize(
    ("name", "sizes"),
    [
        ("dqn", ["--gradient-steps=1", "--gradient-steps=1000"]),
        ("dqn_mini", ["--gradient-steps=1", "--gradient-steps=1000"]),
        ("ppo", ["--num-steps=16", "--num-steps=2048"]),
        ("ppo_lstm", ["--num-steps=16", "--num-steps=2048"]),
    ],
)
@pytest.mark.quick("dqn_mini-*")
def test_the_graph_does_not_grow_with_the_loop(name, sizes, monkeypatch):
    graphs = []

    def backend(graph, *_):
        graphs.append(len(graph.graph.nodes))
        return graph

    monkeypatch.setattr("torch._inductor.compile", backend)
    for size in sizes:
        train(name, size.strip("-"), *toy(name), "--compile", "--total-timesteps=14", size)
    assert len(graphs) == 2
    assert graphs[0] == graphs[1]


@contextlib.contextmanager
def in_mode(module, mode):
    with standin.fake_cuda(module) if "cudagraphs" in mode else contextlib.nullcontext():
        yield scripts.mode_flags(mode)


@pytest.mark.parametrize("mode", ["baseline", "eager", "cudagraphs", "compile+cudagraphs"])
def test_a_zero_learning_rate_stops_the_weights(mode):
    module, envs, agent = build("ppo", *toy("ppo"), *scripts.mode_flags(mode))
    with in_mode(module, mode):
        rollout, update = module.Rollout(agent.args, agent, envs), module.fast_update(agent.update, agent.args)
        rollout.collect(envs.vector.reset()[0])
        for lr in [1e-3] * 6 + [0]:
            before = nn.utils.parameters_to_vector(agent.parameters()).detach()
            agent.optimizer.set_lr(lr)
            update(rollout.data, torch.arange(6))
            assert torch.equal(before, nn.utils.parameters_to_vector(agent.parameters())) == (lr == 0)


@pytest.mark.parametrize("mode", ["numpy_policy", "cudagraphs"])
def test_a_fast_policy_draws_fresh_noise_and_follows_loaded_weights(mode):
    module, _, agent = build("td3", *toy("td3"), *scripts.mode_flags(mode))
    with in_mode(module, mode):
        policy, obs = module.fast_policy(agent.explore, agent.args), np.zeros((1, 1), np.float32)
        for shift in (0, 0.3):
            agent.load_state_dict(agent.state_dict() | {"actor.net.2.bias": torch.full((2,), shift)})
            actions = np.concatenate([policy(obs) for _ in range(1000)])
            assert len(np.unique(actions, axis=0)) == 1000
            assert actions.std(0) == pytest.approx([0.1, 0.1], rel=0.1)
            assert actions.mean(0) == pytest.approx(agent.greedy()(obs)[0], abs=0.015)


def with_spy():
    """sac_fast, and the type of each layer that reaches its numpy_forward."""
    module, layers = scripts.load("sac"), []
    forward = module.numpy_forward
    module.numpy_forward = lambda layer, x: layers.append(type(layer)) or forward(layer, x)
    return module, layers


def test_numpy_policy_runs_any_layer():
    (module, layers), x = with_spy(), torch.randn(3, 4)
    net = module.mlp(4, 8, 8).extend([nn.LayerNorm(8), nn.GELU("tanh"), nn.Linear(8, 8, False), nn.Tanh()])

    def policy(obs):
        a, b = net(obs).chunk(2, -1)
        out = torch.cat([1 - a, (b > 0) * 0.5, torch.add(a, b, alpha=2), torch.ones(3, 1)], -1) * obs.sum()
        return out.masked_fill(out > 1, -torch.inf).softmax(-1), out.argmax(-1, keepdim=True), out.max(1).values

    ours = module.NumpyPolicy(policy)(x.numpy())
    torch.testing.assert_close(tuple(map(torch.from_numpy, ours)), policy(x))
    assert layers == [type(layer) for layer in net]


@pytest.mark.parametrize(
    "code",
    [
        "x if x.sum() > 0 else -x",
        "2 / (x**2 + 1) - x[:, :1] @ x[:1] * np.float64(0.5)",
        "3.5 * x.tanh() - x.sigmoid() * x.exp() + x.max(1, keepdim=True).values.std()",
        "x.argmax(-1) * 0.5 + x.argmax(dim=1) + len(x)",
        "(x > 0) & (x < 1) | ~(x == x)",
        "nn.functional.linear(x.double(), nn.Parameter(torch.eye(4).double()), None)",
    ],
)
def test_numpy_policy_keeps_torch_s_meaning(code):
    (module, layers), x, after = with_spy(), torch.randn(3, 4), eval(f"lambda x: {code}")
    net = module.mlp(4, 8, 4)
    ours = module.NumpyPolicy(lambda obs: after(net(obs)))(x.numpy())
    torch.testing.assert_close(torch.from_numpy(ours), after(net(x)), rtol=1e-5, atol=1e-5)
    assert layers == [nn.Linear, nn.ReLU, nn.Linear]


def test_cuda_graphs_captures_any_function_by_itself():
    module, calls = scripts.load("sac"), []
    with standin.fake_cuda(module):
        graphs = module.CudaGraphs(lambda x, scale: calls.append(scale) or x * scale)
        assert [graphs(torch.full((1,), i), 2 + i % 2).item() for i in range(8)] == [0, 3, 4, 9, 8, 15, 12, 21]
    assert calls == [2, 2, 3, 3]  # a warm-up and a capture for each scale


@pytest.mark.parametrize("name", ALL)
@pytest.mark.quick("dqn", "ppo")
def test_a_run_may_change_mode_at_each_resume(name, tmp_path):
    flags = [*toy(name), "--no-anneal-lr"] if "ppo" in name else toy(name)
    flags += ["--exploration-fraction=0"] * ("dqn" in name)
    modes = ["baseline", "compile+cudagraphs", "eager", "numpy_policy", "baseline"]
    for i, mode in enumerate(modes, 1):
        with in_mode(module := scripts.load(name), mode) as switches:
            train(module, "mixed", *flags, *switches, "--resume", f"--total-timesteps={36 * i}")
    train(name, "plain", *flags, "--baseline", "--total-timesteps=180")
    mixed, plain = (checkpoint(tmp_path / folder)["agent"] for folder in ("mixed", "plain"))
    torch.testing.assert_close(mixed, plain, rtol=1e-2, atol=1e-4)


@pytest.mark.parametrize("name", CORE)
def test_evaluation_leaves_training_bit_identical(name, tmp_path):
    flags = [*toy(name), "--env-id", "CartPole-v1" if name == "dqn" else "Pendulum-v1", "--env-kwargs={}"]
    train(name, "on", *flags, "--eval-every=12", "--eval-max-steps=20")
    train(name, "off", *flags, "--eval-episodes=0")
    on, off = checkpoint(tmp_path / "on"), checkpoint(tmp_path / "off")
    for part in on.keys() & {"agent", "replay", "obs_norm", "return_norm"}:
        assert_same(on[part], off[part])
