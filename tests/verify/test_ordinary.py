"""Ordinary PyTorch in a copy: real gradients, torch's optimizers, and Python in the middle of an update."""

import re

import pytest
import torch
from helpers import ALL, CASES, MINIS, faults, rewritten, rows, toy, train

from bench import scripts
from bench.verify import check, standin

SCRIPTS = [*MINIS, *ALL]
BEFORE_STEP = r"^( +)(?=self\.(?:critic_)?optimizer\.step\()"
BEFORE_BACKWARD = r"^( +)(?=(?:critic_)?loss\.backward\()"
PARAMS = "getattr(self, 'critic_optimizer', getattr(self, 'optimizer', None)).params"


def inserted(name, folder, place, *lines):
    return rewritten(name, folder, (place, "".join(rf"\1{line}\n" for line in lines) + r"\1"))


def with_torch_optimizers(name, folder, *more):
    """Every optimizer is torch's RMSprop."""
    edits = [
        (r"= (?:Optimizer\(|Adam\(args, )(\[.*\]|\S+\(\)), (args\.\w+).*", r"= torch.optim.RMSprop(\1, \2, eps=1e-3)")
    ]
    if "ppo" in name:
        edits += [(r"agent\.optimizer\.(?:lr\.fill_|set_lr)\((.*)\)$", r"agent.optimizer.param_groups[0]['lr'] = \1")]
    if name == "ppo_mini":
        edits += [(r"step\(max_norm=args\.max_grad_norm\)", "step()"), (r"agent\.optimizer\.lr\b", "0")]
    return rewritten(name, folder, *edits, *more)


def in_graphs(script, flags, updates=8):
    (row,) = check.check(check.Options(script, ("compile",), updates), flags)
    assert row.get("_fault") is None
    return row


@pytest.mark.parametrize("name", SCRIPTS)
@pytest.mark.quick("td3_mini", "dqn_mini", "ppo")
def test_a_clip_clips_and_gives_the_true_norm_in_one_graph(name, tmp_path, trace_only):
    clip = f"self.norm.copy_(nn.utils.clip_grad_norm_({PARAMS}, 1e-3))"
    norm = (r"^( +)(?=self\.(?:critic_)?optimizer = )", r"\1self.norm = nn.Buffer(torch.zeros(()))\n\1")
    script = rewritten(name, tmp_path, (BEFORE_STEP, rf"\1{clip}\n\1"), norm)
    one_update = ["--total-timesteps=14"]
    if "ppo" in name:
        one_update = ["--total-timesteps=12", "--num-minibatches=1", "--update-epochs=1", "--max-grad-norm=0"]
    clipped = train(script, "clipped", *toy(name), *one_update, "--compile")
    plain = train(name, "plain", *toy(name), *one_update, "--baseline")
    ours, theirs = (getattr(agent, "critic_optimizer", None) or agent.optimizer for agent in (clipped, plain))
    assert clipped.norm.item() == pytest.approx(10 * theirs.m.norm().item(), rel=1e-4)  # m is a tenth of the gradient
    assert 10 * ours.m.norm().item() == pytest.approx(1e-3, rel=1e-3)
    assert faults(script, CASES[name][1], "compile+cudagraphs", updates=8) == []


@pytest.mark.parametrize("name", ["sac_mini", "td3"])
@pytest.mark.quick("td3")
def test_gradients_left_by_the_last_update_do_not_stop_a_capture(name, tmp_path, trace_only):
    edits = [
        (r"backward\(inputs=.*", "backward()"),
        (r"optimizer\.zero_grad\(\)  # SPEED.*", "pass"),
    ]
    assert faults(rewritten(name, tmp_path, *edits), CASES[name][1], "cudagraphs", updates=32) == []
    assert in_graphs(with_torch_optimizers(name, tmp_path, *edits), CASES[name][1])["graphs"] > 2


def test_tracing_a_gradient_leaves_none_as_it_is(tmp_path, trace_only):
    script = rewritten("dqn_mini", tmp_path, (BEFORE_STEP, r"\1self.last = None\n\1"))
    assert train(script, "run", *toy("dqn_mini"), "--compile").last is None


def test_descend_is_the_three_calls(tmp_path, trace_only):
    script = rewritten(
        "dqn_mini", tmp_path, (r"self\.optimizer\.zero_grad\(\)\n.*\n.*\n.*", "self.optimizer.descend(loss)")
    )
    short, usual = (train(s, str(i), *toy("dqn_mini"), "--compile") for i, s in enumerate((script, "dqn_mini")))
    torch.testing.assert_close(short.state_dict(), usual.state_dict(), rtol=0, atol=0)
    assert all(p.grad is None for p in short.q.parameters())


@pytest.mark.parametrize("name", SCRIPTS)
@pytest.mark.quick("sac_mini", "dqn")
def test_torch_s_optimizers_train_at_the_baseline_s_weights(name, tmp_path, trace_only):
    row = in_graphs(with_torch_optimizers(name, tmp_path), CASES[name][1])
    assert re.fullmatch(r"right, but in \d+ graphs", row["result"]) and "optimizer." in row["_advice"]


def test_a_scheduler_drives_torch_s_optimizer_through_inductor(tmp_path, capsys):
    make = r"\g<0>    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(agent.optimizer, 18)\n"
    edits = [(r"^    agent = Agent.*\n", make), (r"^( +)stats \|= update.*\n", r"\g<0>\1schedule.step()\n")]
    script = with_torch_optimizers("dqn_mini", tmp_path, *edits)
    eager, compiled = (train(script, mode, *toy("dqn_mini"), f"--{mode}") for mode in ("baseline", "compile"))
    torch.testing.assert_close(compiled.state_dict(), eager.state_dict(), rtol=0, atol=1e-6)
    assert compiled.optimizer.param_groups[0]["lr"] == pytest.approx(0)
    out = capsys.readouterr().out
    assert out.count("several graphs") == 1 and out.count("Compiling") < 5


def test_a_resume_keeps_the_state_of_torch_s_optimizer(tmp_path):
    script = with_torch_optimizers("dqn", tmp_path)
    train(script, "run", *toy("dqn"))
    state = train(script, "run", "--resume", "--total-timesteps=60").optimizer.state_dict()["state"]
    assert state[0]["step"] == (60 - 12) // 2


@pytest.mark.parametrize("name", ["dqn_mini", "sac_mini", "ppo"])
@pytest.mark.parametrize("line", ["print('loss', LOSS)", "self.last = LOSS.item()", "if LOSS > 0: LOSS = 2 * LOSS"])
@pytest.mark.quick("*dqn_mini")
def test_python_in_an_update_runs_and_is_named_once(line, name, tmp_path, capsys, trace_only):
    line = line.replace("LOSS", "critic_loss" if "sac" in name else "loss")
    script = inserted(name, tmp_path, BEFORE_BACKWARD, line)
    eager, compiled = (train(script, mode, *toy(name), f"--{mode}") for mode in ("baseline", "compile"))
    torch.testing.assert_close(compiled.state_dict(), eager.state_dict(), rtol=1e-4, atol=1e-6)
    (said,) = [text for text in capsys.readouterr().out.splitlines() if "several graphs" in text]
    assert f"`{line}`" in said and "For full speed" in said

    module = scripts.load(script)
    with standin.fake_cuda(module), pytest.raises(module.UserError) as refusal:
        train(module, "captured", *toy(name), "--cudagraphs")
    assert str(refusal.value) == said.replace(said.split("Line")[0], "--cudagraphs needs one graph. ")


@pytest.mark.parametrize("name", ["dqn_mini", "dqn"])
@pytest.mark.parametrize(
    ("line", "kind", "message"),
    [
        ("loss = loss + self.nothing", AttributeError, "nothing"),
        ("loss = loss + torch.ones(2) @ torch.ones(3)", RuntimeError, "inconsistent tensor size"),
        ("loss = los", NameError, "los"),
    ],
)
def test_a_bug_shows_its_own_error(line, kind, message, name, tmp_path, capsys, trace_only):
    with pytest.raises(kind, match=message) as caught:
        train(inserted(name, tmp_path, BEFORE_BACKWARD, line), "run", *toy(name), "--compile")
    assert caught.type is kind and caught.value.__context__ is None
    assert "For full speed" not in capsys.readouterr().out


def test_an_unrolled_loop_shows_in_the_count_of_ops(tmp_path, capsys, trace_only):
    script = inserted("dqn_mini", tmp_path, BEFORE_BACKWARD, "for i in range(300): loss = loss + 0 * q[i % 4].sum()")
    train(script, "run", *toy("dqn_mini"), "--compile")
    assert int(re.search(r"Compiling (\d+) ops", capsys.readouterr().out)[1]) > 1200


@pytest.mark.parametrize("name", ["dqn_mini", "dqn"])
def test_a_vector_among_the_statistics_is_logged_as_a_list(name, tmp_path):
    module = scripts.load(name)
    update = module.Agent.update
    module.Agent.update = lambda *inputs: update(*inputs) | {"charts/v": torch.arange(3.0), "charts/one": torch.ones(1)}
    train(module, "run", *toy(name))
    (row,) = rows(tmp_path / "run", "charts/v")
    assert (row["charts/v"], row["charts/one"]) == ([0, 1, 2], 1)


@pytest.mark.parametrize("name", ["dqn_mini", "ppo_mini", "dqn", "ppo", "ppo_lstm"])
def test_the_unedited_policy_computes_in_numpy(name, trace_only):
    module, layers = scripts.load(name), []
    forward = module.numpy_forward
    module.numpy_forward = lambda layer, x: layers.append(type(layer)) or forward(layer, x)
    train(module, "run", *toy(name), "--compile")
    assert torch.nn.Linear in layers


@pytest.mark.parametrize("name", ["dqn_mini", "ppo_mini", "dqn"])
@pytest.mark.parametrize(
    "edit",
    [
        (r"(?<=greedy|action)(\(self, obs: Tensor.*\n(?: +\"\"\".*\n)?)", r"\1        assert type(obs) is Tensor\n"),
        (r"\.argmax\(-1\)", ".argmax(dim=-1)"),
        (r"\.argmax\(-1\)", ".softmax(-1).max(1).indices"),
        (r"^( +)(?=self\.optimizer = )", r"\1next(self.children()).register_forward_hook(lambda m, x, y: y.cos())\n\1"),
    ],
)
@pytest.mark.quick("*dqn_mini")
def test_an_edited_policy_is_given_tensors(edit, name, tmp_path, trace_only):
    assert faults(rewritten(name, tmp_path, edit), CASES[name][1], "compile", updates=8) == []


def test_a_policy_that_calls_a_method_is_given_tensors():
    class Agent(torch.nn.Module):
        def q(self, obs):
            return obs.cos()

        def greedy(self, obs):
            return _apply(self.q, obs).argmax(-1)

    _apply = scripts.load("dqn_mini")._apply
    assert scripts.load("dqn_mini")._takes_arrays(Agent().greedy) is False
