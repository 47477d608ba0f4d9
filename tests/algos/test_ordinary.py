"""Ordinary PyTorch in a copy: real gradients, torch's optimizers, and Python in the middle of an update."""

import re

import pytest
import torch
from helpers import ALL, CASES, faults, on, rewritten, rows, small, toy, train

from briskrl.check import check, standin
from briskrl.common.loading import load

BEFORE_STEP = r"^( +)(?=self\.(?:critic_)?optimizer\.step\()"
BEFORE_BACKWARD = r"^( +)(?=(?:critic_)?loss\.backward\()"
PARAMS = "getattr(self, 'critic_optimizer', getattr(self, 'optimizer', None)).params"


def inserted(name, folder, place, *lines):
    return rewritten(name, folder, (place, "".join(rf"\1{line}\n" for line in lines) + r"\1"))


def with_torch_optimizers(name, folder, *more):
    """Every optimizer is torch's RMSprop."""
    edits = [(r"= Optimizer\((\[.*\]|\S+\(\)), (args\.\w+).*", r"= torch.optim.RMSprop(\1, \2, eps=1e-3)")]
    if "ppo" in name:
        edits += [(r"agent\.optimizer\.lr\.fill_\((.*)\)$", r"agent.optimizer.param_groups[0]['lr'] = \1")]
        edits += [(r"step\(max_norm=args\.max_grad_norm\)", "step()"), (r"agent\.optimizer\.lr\b", "0")]
    return rewritten(name, folder, *edits, *more)


def in_graphs(script, flags, updates=8):
    (row,) = check.check(check.Options(script, ("compile",), updates), flags)
    assert row.get("_fault") is None
    return row


@pytest.mark.parametrize("name", ALL)
@pytest.mark.quick("td3", "ppo")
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


@pytest.mark.parametrize("name", ["sac", "td3"])
@pytest.mark.quick("td3")
def test_gradients_left_by_the_last_update_do_not_stop_a_capture(name, tmp_path, trace_only):
    script = rewritten(name, tmp_path, (r"optimizer\.zero_grad\(\)  # so a graph.*", "pass"))
    assert faults(script, CASES[name][1], "cudagraphs", updates=32) == []


@pytest.mark.parametrize("name", ALL)
@pytest.mark.quick("sac", "dqn")
def test_torch_s_optimizers_train_at_the_baseline_s_weights(name, tmp_path, trace_only):
    row = in_graphs(with_torch_optimizers(name, tmp_path), CASES[name][1])
    assert row["result"] == "right, but not in one graph" and "optimizer." in row["_advice"]


def test_a_scheduler_drives_torch_s_optimizer_under_compile(tmp_path, capsys):
    make = r"\g<0>        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(agent.optimizer, 18)\n"
    edits = [(r"^ +agent = Agent.*\n", make), (r"^( +)stats \|= update.*\n", r"\g<0>\1schedule.step()\n")]
    script = with_torch_optimizers("dqn", tmp_path, *edits)
    eager, compiled = (train(script, mode, *toy("dqn"), f"--{mode}") for mode in ("baseline", "compile"))
    torch.testing.assert_close(compiled.state_dict(), eager.state_dict(), rtol=0, atol=1e-6)
    assert compiled.optimizer.param_groups[0]["lr"] == pytest.approx(0)
    assert capsys.readouterr().out.count("Going on uncompiled") == 1


def test_a_resume_keeps_the_state_of_torch_s_optimizer(tmp_path):
    script = with_torch_optimizers("dqn", tmp_path)
    train(script, "run", *toy("dqn"))
    state = train(script, "run", "--resume", "--total-timesteps=60").optimizer.state_dict()["state"]
    assert state[0]["step"] == (60 - 12) // 2


@pytest.mark.parametrize("name", ["dqn", "sac", "ppo"])
@pytest.mark.parametrize("line", ["print('loss', LOSS)", "self.last = LOSS.item()", "if LOSS > 0: LOSS = 2 * LOSS"])
def test_python_in_an_update_runs_and_is_named_once(line, name, tmp_path, capsys, trace_only):
    line = line.replace("LOSS", "critic_loss" if "sac" in name else "loss")
    script = inserted(name, tmp_path, BEFORE_BACKWARD, line)
    eager, compiled = (train(script, mode, *toy(name), f"--{mode}") for mode in ("baseline", "compile"))
    torch.testing.assert_close(compiled.state_dict(), eager.state_dict(), rtol=1e-4, atol=1e-6)
    (said,) = [text for text in capsys.readouterr().out.splitlines() if "Going on uncompiled" in text]
    assert f"`{line}`" in said and "For one graph" in said

    module = load(script)
    with standin.fake_cuda(), pytest.raises(module.UserError) as refusal:
        train(module, "captured", *toy(name), "--cudagraphs")
    assert str(refusal.value) == said.replace(said.split(script)[0], "This mode needs one graph, and ")


@pytest.mark.parametrize("name", ["dqn"])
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
    assert "For one graph" not in capsys.readouterr().out


def test_an_unrolled_loop_shows_in_the_count_of_ops(tmp_path, capsys, trace_only):
    script = inserted("dqn", tmp_path, BEFORE_BACKWARD, "for i in range(300): loss = loss + 0 * q[i % 4].sum()")
    train(script, "run", *toy("dqn"), "--compile")
    assert int(re.search(r"Compiling (\d+) ops", capsys.readouterr().out)[1]) > 1200


@pytest.mark.parametrize("name", ["dqn"])
def test_a_vector_among_the_statistics_is_logged_as_a_list(name, tmp_path):
    module = load(name)
    update = module.Agent.update
    module.Agent.update = lambda *inputs: update(*inputs) | {"charts/v": torch.arange(3.0), "charts/one": torch.ones(1)}
    train(module, "run", *toy(name))
    (row,) = rows(tmp_path / "run", "charts/v")
    assert (row["charts/v"], row["charts/one"]) == ([0, 1, 2], 1)


@pytest.mark.parametrize("name", ["dqn", "ppo", "ppo_lstm"])
def test_the_unedited_policy_computes_in_numpy(name, capsys):
    module = load(name)
    train(module, "run", *toy(name))
    assert module.as_numpy.cache_info().hits > 20 and "--no-numpy-policy" not in capsys.readouterr().out


@pytest.mark.parametrize("name", ["dqn", "ppo"])
@pytest.mark.parametrize(
    "edit",
    [
        (r"\.argmax\(-1\)", ".add(torch.randn(2, device='cpu')).argmax(-1)"),
        (r"\.argmax\(-1\)", ".softmax(-1).max(1).indices"),
        (r"^( +)(?=self\.optimizer = )", r"\1next(self.children()).register_forward_hook(lambda m, x, y: y.cos())\n\1"),
    ],
)
def test_an_edited_policy_acts_in_torch_and_says_so(edit, name, tmp_path, capsys):
    script = rewritten(name, tmp_path, edit)
    assert faults(script, CASES[name][1], "baseline+numpy_policy", updates=8) == []
    train(script, "run", *toy(name), *on("CartPole-v1"))
    assert capsys.readouterr().out.count("--no-numpy-policy") == 1


@pytest.mark.parametrize("name", ["ppo", "ppo_lstm", "ppo_vector"])
@pytest.mark.parametrize("layer", ["nn.Flatten()", "nn.Softmax(1)", "nn.BatchNorm1d(sizes[0])", "nn.Dropout(0.3)"])
def test_a_layer_that_expects_a_plain_batch_gives_the_baseline_s_weights(layer, name, tmp_path):
    script = rewritten(name, tmp_path, (r"layers: list\[nn.Module\] = \[\]", f"layers = [{layer}]"))
    flags = [*small(name), *on("CartPole-v1"), "--num-envs=4", "--total-timesteps=96", "--eval-episodes=0"]
    baseline, fast = (train(script, str(i), *flags, *mode).state_dict() for i, mode in enumerate([["--baseline"], []]))
    torch.testing.assert_close(fast, baseline, rtol=1e-3, atol=1e-4)


def test_any_script_s_convolutions_stay_in_float32(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", True)
    train("td3", "run", *toy("td3"))
    assert not torch.backends.cudnn.allow_tf32
