"""The fast path follows autograd's rarer uses or says why not, and leaves the process as it found it."""

import types

import pytest
import torch
from helpers import CASES, MINIS, VECTOR, faults, refusal, rewritten, toy, train
from torch import nn

from bench import scripts
from bench.verify import standin

HOOKS = {
    "register_hook": "lambda g: g * 0",
    "register_post_accumulate_grad_hook": "lambda p: [p.grad.zero_(), None][1]",
}


def at(step, line):
    return r"^( +)for step in .*\n", rf"\g<0>\1    if step == {step}: {line}\n"


@pytest.mark.parametrize("name", ["dqn_mini", "dqn"])
def test_the_user_s_own_compiled_code_keeps_its_gradient_after_a_run(name, trace_only):
    before = torch._dynamo.config.get_config_copy()
    train(name, "run", *toy(name), "--compile")
    assert torch._dynamo.config.get_config_copy() == before
    weight = nn.Parameter(torch.tensor(3.0))

    @torch.compile(backend="eager")
    def step(x):
        loss = (weight * x).square()
        print("a break")
        loss.backward()

    step(torch.tensor(2.0))
    assert weight.grad == 24


def test_the_private_frame_hook_traces_a_method_once_and_is_then_taken_off():
    """_trace_whole calls torch's set_eval_frame itself. Were that to do nothing, the update would run eagerly."""
    graphs, net = [], nn.Sequential(nn.Identity())
    method = types.MethodType(lambda self, x: self(x) + 1, net)
    fast = scripts.load("dqn_mini")._trace_whole(method, lambda graph, _: graphs.append(graph) or (lambda x: (x + 7,)))
    assert [fast(torch.zeros(1)).item() for _ in range(3)] == [7] * 3 and len(graphs) == 1
    assert method(torch.zeros(1)) == 1


@pytest.mark.parametrize("step", [1, 150])
@pytest.mark.parametrize("hook", HOOKS)
def test_a_gradient_hook_is_followed_or_stops_a_capture(hook, step, tmp_path, trace_only):
    script = rewritten("dqn_mini", tmp_path, at(step, f"agent.q[0].weight.{hook}({HOOKS[hook]})"))
    assert faults(script, CASES["dqn_mini"][1], "compile", updates=24) == []
    module = scripts.load(script)
    with standin.fake_cuda(module):
        assert "gradient hook" in refusal(module, *toy("dqn_mini"), "--cudagraphs", "--total-timesteps=200")


def test_an_in_place_edit_of_data_compiles(tmp_path):
    decay = r"^( +)self\.optimizer\.step\(\)\n", r"\g<0>\1for p in self.q.parameters(): p.data -= 0.02 * p.data\n"
    assert faults(rewritten("dqn_mini", tmp_path, decay), ["--hidden-sizes=8"], "compile", updates=8) == []


@pytest.mark.parametrize("mode", ["--baseline", "--compile"])
@pytest.mark.parametrize("name", ["sac_mini", "td3_mini", "sac"])
@pytest.mark.quick("sac_mini*", "sac---baseline")
def test_a_layer_that_is_frozen_during_a_run_stays_still(name, mode, tmp_path, trace_only):
    line = "agent.first = [next(agent.actor.parameters()).requires_grad_(False).clone(), list(agent.actor.parameters())[-1].clone()]"  # noqa: E501
    agent = train(rewritten(name, tmp_path, at(24, line)), "run", *toy(name), mode)
    first, *_, last = agent.actor.parameters()
    assert first.equal(agent.first[0]) and not last.equal(agent.first[1])


def test_a_trunk_that_is_given_twice_steps_once():
    weight = nn.Parameter(torch.zeros(1))
    scripts.load("ppo_mini").Optimizer([weight, weight], 0.01).descend(weight.sum())
    assert weight.item() == pytest.approx(-0.01)


def test_a_layer_that_is_thawed_later_says_what_to_do():
    module, net = scripts.load("ppo_mini"), nn.Linear(1, 1)
    net.bias.requires_grad_(False)
    optimizer = module.Optimizer(net.parameters(), 0.01)
    net.bias.requires_grad_(True)
    with pytest.raises(module.UserError, match="Make a new Optimizer"):
        optimizer.descend(net(torch.ones(1)).sum())


@pytest.mark.parametrize("name", [*MINIS, *VECTOR])
def test_a_captured_function_takes_fresh_arguments_and_writes_back(name):
    module = scripts.load(name)

    class Sum(nn.Module):
        def update(self, obs, total):
            total += obs.sum()
            return 2 * obs

    obs, total = torch.arange(40.0).view(20, 2), torch.zeros(())
    with standin.fake_cuda(module):
        update = module.speed_up(Sum().update, module.Args(cudagraphs=True))
        assert [update(obs[[i]], total).tolist() for i in range(20)] == (2 * obs[:, None]).tolist()
    assert total == 780 and module.CudaGraph.replays == 19


def test_a_slice_by_a_tensor_has_the_mend_that_the_docs_give(tmp_path, trace_only):
    mend = "torch.where(torch.arange(len(priority), device=priority.device) < self.size, priority, 0)"
    assert mend in (scripts.ROOT / "docs/editing.md").read_text()
    lines = f"priority = self.rows[:, 0].abs(); self.rows[0, 2] += 1e-3 * {mend}.max()"
    script = rewritten("dqn_mini", tmp_path, (r"^( +)(?=huge = )", rf"\1{lines}\n\1"))
    module = scripts.load(script)
    with standin.fake_cuda(module):
        captured = train(module, "captured", *toy("dqn_mini"), "--cudagraphs")
    torch.testing.assert_close(captured.state_dict(), train(script, "eager", *toy("dqn_mini")).state_dict())


def test_a_speed_setting_that_torch_lacks_is_skipped(tmp_path, monkeypatch):
    renamed = [(name, "gone_from_torch") for name in ("record_runtime_overhead", "size_asserts")]
    given = []
    monkeypatch.setattr("torch._inductor.compile", lambda graph, _, options: given.append(options) or graph)
    train(rewritten("dqn_mini", tmp_path, *renamed), "run", *toy("dqn_mini"), "--compile")
    assert "gone_from_torch" not in given[0] and given[0]["fallback_random"]


@pytest.mark.parametrize("graphs", [False, True])
def test_compiling_on_a_gpu_without_graphs_says_so_once(graphs, monkeypatch, capsys):
    module = scripts.load("sac_mini")
    monkeypatch.setattr(torch, "zeros", lambda *_, device: types.SimpleNamespace(device=torch.device(device)))
    monkeypatch.setattr(torch.cuda, "set_device", lambda device: None)
    module._set_up(module.Args(device="cuda", compile=True, cudagraphs=graphs))
    assert capsys.readouterr().out.count("Add --cudagraphs") == (not graphs)


@pytest.mark.parametrize(
    ("edit", "flags", "named"),
    [
        ((r"^( +)(?=self\.optimizer = )", r"\1self.heads = [nn.Linear(2, 2)]\n\1"), [], "heads aren't saved"),
        (("^", ""), ["--env-id=toys:Overflowing-v0"], "outside Discrete(2)"),
    ],
)
def test_check_names_a_mistake_that_every_mode_shares(edit, flags, named, tmp_path):
    (message,) = faults(rewritten("dqn_mini", tmp_path, edit), ["--hidden-sizes=8", *flags], "eager", updates=8)
    assert named in message


@pytest.mark.parametrize("name", ["td3_mini", "td3"])
def test_a_critic_with_a_backward_hook_isn_t_batched(name, tmp_path):
    line = "list(agent.critics[1].modules())[-1].register_full_backward_hook(lambda layer, into, out: (-into[0],))"
    script = rewritten(name, tmp_path, (r"^( +)agent = Agent.*\n", rf"\g<0>\1{line}\n"))
    assert faults(script, CASES[name][1], "baseline+batched_values", updates=8) == []
