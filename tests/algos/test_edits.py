"""An edited copy does what its author wrote, in every mode, or stops and says how to write it."""

import re
import textwrap

import pytest
import torch
from helpers import ALL, CASES, edited, faults, launch, rewritten, toy, train
from torch import nn

from briskrl.common.arguments import parse
from briskrl.common.loading import find, load

KNOBS = """
GAIN = [1.0]


class Knob(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale, self.phase, self.shift = 1.0, "online", nn.Buffer(torch.zeros(()))

    def forward(self, x):
        x = x * self.scale * GAIN[0] + self.shift * x.cumsum(-1)
        return -x if self.phase == "offline" else x


def acting_net(agent):
    net = agent.q if hasattr(agent, "q") else agent.actor
    return getattr(net, "net", net)


def add_knob(agent):
    net = acting_net(agent)
    if isinstance(net, nn.Sequential):
        net.append(Knob())
    else:
        agent.actor.net = nn.Sequential(net, Knob())


"""
CHANGES = {
    "replaced weights": "for p in net.parameters(): p.data = 0.5 * p.data + torch.randn_like(p)",
    "new strides": "net[2].weight.data = torch.randn(16, 16).T",
    "a replaced layer": "net[1] = nn.Softsign()",
    "a replaced module": "net[-1] = nn.Sequential(Knob(), nn.Tanhshrink(), Knob()); net[-1][0].scale = -9.0",
    "a hook": "net[0].register_forward_hook(lambda layer, x, y: -3 * y)",
    "a patched forward": "net[1].forward = torch.cos",
    "a rebound tensor": "net[-1].shift = torch.tensor(-5.0)",
    "a float": "net[-1].scale = -2.0",
    "a string": "net[-1].phase = 'offline'",
    "a global list": "GAIN[0] = -1.0",
}


def with_changes(name, folder, changes, prepare="add_knob(agent)"):
    """A copy that runs each line of `changes` at the top of its loop, the first time that it reaches that step."""
    loop = next(line for line in find(name).read_text().splitlines(keepends=True) if " for step in " in line)
    indent = loop[: loop.index("for")]
    before = textwrap.indent(f"{prepare}\nchanges = {changes}\n", indent)
    inside = "while changes and step >= min(changes):\n    net = acting_net(agent)\n"
    inside += "    exec(changes.pop(min(changes)), globals(), dict(locals()))\n"
    replacements = [
        (loop, before + loop + textwrap.indent(inside, indent + "    ")),
        ("def train(", KNOBS + "def train("),
    ]
    return edited(name, folder, *replacements)


@pytest.mark.parametrize("change", CHANGES)
def test_each_kind_of_change_is_followed(change, tmp_path, trace_only):
    script = with_changes("dqn", tmp_path, {135: CHANGES[change]})
    assert faults(script, CASES["dqn"][1], "compile", "cudagraphs", updates=10) == []


@pytest.mark.parametrize("name", [name for name in ALL if name != "dqn"])
@pytest.mark.quick("ppo", "sac")
def test_every_script_follows_changes(name, tmp_path, trace_only):
    script, flags = CASES[name]
    flags = (
        [*flags, "--num-steps=8", "--num-envs=2"]
        if "ppo" in name
        else [*flags, "--policy-frequency=1"][: None if "dqn" not in name else -1]
    )
    first, second = (16, 32) if "ppo" in name else (104, 108) if "dqn" not in name else (120, 140)
    changes = {first: CHANGES["replaced weights"], second: CHANGES["a string"], second + 1: CHANGES["a rebound tensor"]}
    modes = ("compile", "cudagraphs")
    assert faults(with_changes(script, tmp_path, changes), flags, *modes, updates=64 if "ppo" in name else 16) == []


SHRINK = """for p, new in zip(agent.actor.parameters(), Actor(args, 3, 1).parameters()):
    p.data = 0.8 * p.data + 0.2 * new.data"""
NEW_ACTOR = "agent.actor = Actor(args, 3, 1); agent.actor_optimizer = Optimizer(agent.actor.parameters(), 1e-3)"
FRESH = "agent.load_state_dict(Agent(args, env.observation_space, env.action_space).state_dict())"


@pytest.mark.parametrize(
    ("name", "lines"), [("sac", [SHRINK, NEW_ACTOR, FRESH]), ("td3", ["args.exploration_noise = 0"])]
)
def test_a_changed_run_ends_at_its_baseline_s_weights(name, lines, tmp_path, trace_only):
    script = with_changes(name, tmp_path, dict(zip((20, 28, 36), lines)), prepare="pass")
    flags = [*toy(name), "--env-id=Pendulum-v1", "--env-kwargs={}", "--eval-episodes=0"]
    baseline, compiled = (train(script, mode, *flags, f"--{mode}").state_dict() for mode in ("baseline", "compile"))
    torch.testing.assert_close(compiled, baseline, rtol=1e-3, atol=1e-5)
    unedited = train(name, "unedited", *flags, "--baseline").state_dict()
    assert not torch.allclose(unedited["actor_optimizer.m"], baseline["actor_optimizer.m"], rtol=1e-2, atol=0)
    assert name != "sac" or baseline["critic_optimizer.bias1"] == pytest.approx(
        1 - 0.9**7
    )  # the reset reached the optimizer's count


@pytest.mark.slow
def test_inductor_follows_a_weight_with_new_strides(tmp_path):
    script = with_changes("dqn", tmp_path, {135: CHANGES["new strides"]}, prepare="pass")
    assert faults(script, CASES["dqn"][1], "compile", updates=16) == []


def test_a_patched_layer_of_one_critic_is_followed(tmp_path, trace_only):
    name, layer = "td3", "critics[1][1]"
    script = with_changes(name, tmp_path, {106: f"agent.{layer}.forward = torch.cos"}, prepare="pass")
    assert faults(script, [*CASES[name][1], "--policy-frequency=1"], "compile+batched_values", updates=16) == []


def test_a_tensor_rebound_at_every_step_is_followed_or_stops_capture(tmp_path, trace_only):
    noisy = dict.fromkeys(range(200), "net[-1].shift = torch.randn_like(net[-1].shift)")
    (message,) = faults(with_changes("dqn", tmp_path, noisy), CASES["dqn"][1], "compile", "cudagraphs", updates=16)
    assert "shift is a new tensor at every call" in message and "copy_()" in message


def test_a_value_that_keeps_recompiling_is_named(tmp_path):
    script = with_changes("dqn", tmp_path, {step: f"net[-1].scale = {1 + step / 100}" for step in range(48)})
    said = launch(rewritten(script, tmp_path, (r"graph = inductor\(.*", "pass")), *toy("dqn"), "--compile").stderr
    assert re.search(r"(?s)\.scale.*value above keeps changing. Make it an nn\.Buffer", said)


@pytest.mark.parametrize("name", ["sac", "td3"])
def test_critics_are_ordinary_modules(name):
    module = load(name)
    args = parse(module, ["--num-critics=3", "--batched-values"])
    env = module.make_env(args)
    critics, inputs = module.Agent(args, env.observation_space, env.action_space).critics, torch.randn(5, 4).split(3, 1)
    layers = [layer for layer in critics.modules() if isinstance(layer, nn.Linear) and layer.weight.shape == (256, 256)]
    layers[0].reset_parameters()
    assert layers[0].weight.std().item() == pytest.approx(0.036, abs=0.001)
    nn.init.orthogonal_(layers[1].weight)
    torch.testing.assert_close(layers[1].weight @ layers[1].weight.T, torch.eye(256))
    for normalise in (lambda layer: None, nn.utils.spectral_norm, nn.utils.parametrizations.spectral_norm):
        normalise(layers.pop())
        critics.eval()
        each = [q(torch.cat(inputs, 1)) for q in critics]
        torch.testing.assert_close(critics(*inputs), torch.stack(each), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(
    ("name", "old", "new"),
    [
        ("td3", "mlp(n_in, *args.hidden_sizes, 1)", "mlp(4, 8, 1).insert(0, nn.BatchNorm1d(4))"),
        (
            "sac",
            "u = mean + log_std.exp() * noise",
            "u = torch.distributions.Normal(mean, log_std.exp(), validate_args=False).rsample()",
        ),
    ],
)
def test_batch_norm_and_torch_distributions_work(name, old, new, tmp_path, trace_only):
    assert faults(edited(name, tmp_path, (old, new)), CASES[name][1], "batched_values", "compile", updates=8) == []
