"""A switch changes the speed and nothing else. The compiled modes here use the real Inductor backend."""

import contextlib

import numpy as np
import pytest
import torch
from helpers import ALL, CORE, assert_same, build, checkpoint, edited, toy, train
from torch import nn

from bench import check, scripts, standin

SMALL = ["--hidden-sizes", "16", "16"]
CATCH = ["--env-id=bench.envs:Catch-v0", "--hidden-sizes=16", "--num-envs=2"]
CASES = {
    "sac": ("sac", [*SMALL, "--batch-size=32", "--fuse-thin"]),
    "td3": ("td3", [*SMALL, "--batch-size=32", "--num-envs=2"]),
    "dqn": ("dqn", [*SMALL, "--double-q", "--tau=0.5", "--gradient-steps=2"]),
    "ppo": ("ppo", [*SMALL, "--target-kl=0.5"]),
    "ppo-box": ("ppo", [*SMALL, "--env-id=Pendulum-v1", "--num-envs=2", "--env-kwargs={'max_episode_steps': 50}"]),
    "ppo-std": ("ppo", [*SMALL, "--env-id=Pendulum-v1", "--state-dependent-std"]),
    "ppo_atari": ("ppo_atari", [*CATCH, "--num-steps=16"]),
    "dqn_atari": ("dqn_atari", [*CATCH, "--batch-size=8"]),
    "ppo_lstm": ("ppo_lstm", [*SMALL, "--seq-len=4", "--lstm-size=8", "--env-kwargs={'max_episode_steps': 15}"]),
}


def faults(script, flags, *modes, **options):
    return [row["_fault"] for row in check.check(check.Options(script, modes, **options), flags) if "_fault" in row]


@pytest.mark.parametrize("case", CASES)
def test_every_mode_matches_the_baseline_in_one_graph(case):
    assert faults(*CASES[case], tolerance=0.02 if "atari" in case else 0.002) == []


DQN_LOSS = "        loss = (q - target).square().mean()\n"
AGENT = "        self.optimizer = Adam(args, self.q.parameters(), args.learning_rate)\n"
LOOP = "        for step in run.steps():\n"
SCHEDULED = [(DQN_LOSS, DQN_LOSS + "        loss = loss + self.weight * q.mean()\n")]
SCHEDULED += [(LOOP, LOOP + "            agent.weight = step / 10\n")]
PLANTED = {  # the edits, the mode that must notice, and what it must name
    "wrong Adam": ([("m.mul_(0.9).add_(0.1 * g)", "m.mul_(0.9).add_(0.11 * g)")], "compile", "differs"),
    "wrong Polyak": ([("sources, args.tau)", "sources, args.tau / 2)")], "eager", "q.net"),
    "graph break": ([(DQN_LOSS, DQN_LOSS + "        print(loss)\n")], "compile", "print(loss)"),
    "recompile": (SCHEDULED, "compile", "self.weight"),
    "frozen float": (SCHEDULED, "cudagraphs", "q.net"),
    "Python bound": ([("% self.size", "% min(self.count, len(self.rows))")], "cudagraphs", "q.net"),
    "rebound": ([("self.size.fill_(min(", "self.size = torch.tensor(min(")], "cudagraphs", "q.net"),
    "stray tensor": ([(AGENT, AGENT + "        self.scale = torch.ones(2)\n")], "cudagraphs", "scale would stay"),
}  # fmt: skip
for line in (
    "q.mean().item()",
    "q.cpu()",
    "q[q > 0]",
    "torch.tensor([1.0])",
    "torch.zeros(2)",
    "torch.normal(q, q * q)",
):
    PLANTED[line] = ([(DQN_LOSS, f"{DQN_LOSS}        {line}\n")], "cudagraphs", f": {line}")


@pytest.mark.parametrize("fault", PLANTED)
def test_check_names_a_planted_fault(fault, tmp_path):
    edits, mode, named = PLANTED[fault]
    (message,) = faults(edited("dqn", tmp_path, *edits), CASES["dqn"][1], mode)
    assert named in message


def test_critics_with_running_statistics_batch_correctly(tmp_path):
    line = "        self.net = mlp(obs_dim + action_dim, *args.hidden_sizes, 1)\n"
    script = edited("td3", tmp_path, (line, line + "        self.net.insert(0, nn.BatchNorm1d(4))\n"))
    assert faults(script, CASES["td3"][1], "eager", "cudagraphs") == []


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
        ("sac", ["--gradient-steps=1", "--gradient-steps=1000"]),
        ("ppo", ["--num-steps=16", "--num-steps=2048"]),
        ("ppo_lstm", ["--num-steps=16", "--num-steps=2048"]),
    ],
)
def test_the_graph_does_not_grow_with_the_loop(name, sizes, monkeypatch):
    compile, graphs = torch.compile, []

    def backend(graph, _):
        graphs.append(len(graph.graph.nodes))
        return graph

    monkeypatch.setattr(torch, "compile", lambda fn, options, **kwargs: compile(fn, backend=backend, **kwargs))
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


def test_numpy_policy_runs_any_layer():
    module, x = scripts.load("sac"), torch.randn(3, 4)
    net = nn.Sequential(nn.Linear(4, 8), nn.LayerNorm(8), nn.GELU("tanh"), nn.Linear(8, 8, False), nn.ReLU(True))

    def policy(obs):
        a, b = net(obs).chunk(2, -1)
        out = torch.cat([1 - a, (b > 0) * 0.5, torch.add(a, b, alpha=2), torch.ones(3, 1)], -1) * obs.sum()
        return out.masked_fill(out > 1, -torch.inf).softmax(-1), out.argmax(-1, keepdim=True), out.max(1).values

    ours = module.NumpyPolicy(policy)(x.numpy())
    torch.testing.assert_close(tuple(map(torch.from_numpy, ours)), policy(x))


def test_numpy_policy_fails_loudly_on_what_it_would_freeze():
    module, x, scale = scripts.load("sac"), np.ones((1, 2), np.float32), [1.0]
    with pytest.raises(RuntimeError):
        module.NumpyPolicy(lambda obs: obs if obs.sum() > 0 else -obs)(x)
    policy = module.NumpyPolicy(lambda obs: obs * scale[0])
    with pytest.raises(module.UserError, match="Python value"):
        for _ in range(10):
            policy(x)
            scale[0] /= 2


@pytest.mark.parametrize("name", ALL)
def test_a_run_may_change_mode_at_each_resume(name, tmp_path):
    flags = [*toy(name), "--no-anneal-lr"] if "ppo" in name else toy(name)
    flags += ["--exploration-fraction=0"] * ("dqn" in name)
    modes = ["baseline", "compile+cudagraphs", "eager", "cudagraphs", "baseline"]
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
