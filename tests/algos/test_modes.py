"""A switch changes the speed and nothing else. The compiled modes here use the real Inductor backend."""

import contextlib
from unittest import mock

import numpy as np
import pytest
import torch
from helpers import ALL, CASES, build, checkpoint, faults, toy, train
from torch import nn

from briskrl.check import check, standin
from briskrl.common.arguments import mode_flags, parse, true_mode
from briskrl.common.loading import load
from briskrl.runs.interface import describe
from briskrl.study import settings


@pytest.mark.parametrize("case", CASES)
@pytest.mark.quick("sac", "td3", "dqn", "ppo*")
def test_every_eager_mode_and_capture_match_the_baseline(case):
    script, flags = CASES[case]
    alone = [f"baseline+{name}" for name in describe(load(script)).eager_switches("cpu")]
    assert faults(script, flags, *alone, "eager", "cudagraphs", updates=16) == []


@pytest.mark.parametrize("case", CASES)
@pytest.mark.quick("sac", "td3", "ppo")  # test_fast_path.py builds DQN's, and test_vector.py a vector script's
def test_compiling_matches_the_baseline_in_one_graph(case):
    script, flags = CASES[case]
    (row,) = check.check(check.Options(script, ("compile+batched_values" if case == "sac" else "compile",)), flags)
    assert (row["result"], row["graphs"]) == ("ok", {"td3": 2, "ppo_vector": 4, "sac_vector": 2}.get(script, 1))


def test_plain_critics_stay_batched_when_traced(name="td3", layers=3):
    module, graphs = load(name), []
    args = parse(module, ["--num-critics=4", "--batched-values"])
    env = module.make_env(args)
    critics = module.Agent(args, env.observation_space, env.action_space).critics
    torch.compile(critics, backend=lambda graph, _: graphs.append(graph) or graph)(*torch.zeros(5, 4).split(3, 1))
    assert [node.target for node in graphs[0].graph.nodes].count(nn.functional.linear) == layers  # and not 12


def test_onednn_keeps_float32():
    module, (a, b) = load("sac"), torch.randn(2, 2, 256, 256)
    if not module.Args().onednn:
        pytest.skip("oneDNN is for AMD's CPUs with AVX-512")
    with contextlib.ExitStack() as run:
        module.use_onednn(run)
        assert (a @ b - a.double() @ b.double()).abs().max() < 2e-4  # bf16 would be off by about 0.2


def test_onednn_is_refused_where_it_would_round():
    module, before = load("sac"), torch.backends.mkldnn.matmul.fp32_precision
    rounding = mock.patch.object(torch.Tensor, "__matmul__", lambda x, y: x.bfloat16().float())
    with contextlib.ExitStack() as run, rounding, pytest.raises(module.UserError, match="--no-onednn"):
        module.use_onednn(run)
    assert torch.backends.mkldnn.matmul.fp32_precision == before


def test_sac_s_captured_update_matches_at_a_high_polyak_rate():
    assert faults("sac", ["--tau=0.5"], "cudagraphs", updates=16) == []


@pytest.mark.parametrize(
    ("flags", "in_check", "in_report"),
    [
        ("compile", "compile+cudagraphs", "compile+cudagraphs"),
        ("compile+no_cudagraphs", "compile+no_cudagraphs", "compile+no_cudagraphs"),
        ("baseline+compile", "baseline+compile", "baseline+compile"),
    ],
)
def test_a_mode_on_a_gpu_is_named_truly(flags, in_check, in_report):
    args = load("sac").parse_args([*mode_flags(flags), "--device=cuda:1"])
    assert (true_mode(flags, args), settings.mode(vars(args))) == (in_check, in_report)


@pytest.mark.parametrize(
    ("name", "sizes"),
    [
        ("dqn", ["--gradient-steps=1", "--gradient-steps=100"]),
        ("ppo_lstm", ["--num-steps=16", "--num-steps=256"]),
    ],
)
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


def test_a_captured_policy_draws_fresh_noise_and_follows_loaded_weights():
    module, _, agent = build("td3", *toy("td3"), "--cudagraphs")
    with standin.fake_cuda():
        policy, obs = module.on_arrays(agent.explore, agent.args), np.zeros((1, 1), np.float32)
        for shift in (0, 0.3):
            agent.load_state_dict(agent.state_dict() | {"actor.net.2.bias": torch.full((2,), shift)})
            actions = np.concatenate([policy(obs).copy() for _ in range(1000)])
            assert len(np.unique(actions, axis=0)) == 1000
            assert actions.std(0) == pytest.approx([0.1, 0.1], rel=0.1)
            assert actions.mean(0) == pytest.approx(agent.greedy(torch.zeros(1)).tolist(), abs=0.015)


@pytest.mark.parametrize("name", ALL)
@pytest.mark.quick("dqn", "ppo")
def test_a_run_may_change_mode_at_each_resume(name):
    for i, mode in enumerate(["baseline", "compile+cudagraphs", "eager"], 1):
        flags = [*toy(name), "--resume", f"--total-timesteps={36 * i}"]
        with standin.fake_cuda():
            train(name, "mixed", *flags, *mode_flags(mode))
        train(name, "plain", *flags, "--baseline")
    torch.testing.assert_close(checkpoint("mixed")["agent"], checkpoint("plain")["agent"], rtol=1e-3, atol=1e-5)
