"""The fast path follows autograd's rarer uses or says why not, and leaves the process as it found it."""

import types
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from helpers import ALL, CASES, VECTOR, at, build, faults, launch, refusal, rewritten, rows, toy, train
from torch import nn

from briskrl.check import standin
from briskrl.common.loading import HOME as ROOT
from briskrl.common.loading import load

HOOKS = {
    "register_hook": "lambda g: g * 0",
    "register_post_accumulate_grad_hook": "lambda p: [p.grad.zero_(), None][1]",
}


@pytest.mark.parametrize("name", ["dqn"])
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
    """one_graph calls torch's set_eval_frame itself. Were that to do nothing, the update would run eagerly."""
    graphs, net = [], nn.Sequential(nn.Identity())
    method = types.MethodType(lambda self, x: self(x) + 1, net)
    fast = load("dqn").one_graph(method, lambda graph, _: graphs.append(graph) or (lambda x: (x + 7,)))
    assert [fast(torch.zeros(1)).item() for _ in range(3)] == [7] * 3 and len(graphs) == 1
    assert method(torch.zeros(1)) == 1


@pytest.mark.parametrize("step", [1, 150])
@pytest.mark.parametrize("hook", HOOKS)
def test_a_gradient_hook_stops_a_graph_at_the_next_log_row(hook, step, tmp_path, trace_only):
    module = load(rewritten("dqn", tmp_path, at(step, f"agent.q[0].weight.{hook}({HOOKS[hook]})")))
    flags = [*toy("dqn"), "--total-timesteps=400", "--log-every=100"]
    with standin.fake_cuda():
        for mode in ("compile", "cudagraphs"):
            assert "gradient hook" in refusal(module, *flags, f"--{mode}", folder=mode)
            assert rows(mode)[-1]["global_step"] == (99 if step == 1 else 198)


def test_an_in_place_edit_of_data_compiles(tmp_path):
    decay = r"^( +)self\.optimizer\.step\(\)\n", r"\g<0>\1for p in self.q.parameters(): p.data -= 0.02 * p.data\n"
    assert faults(rewritten("dqn", tmp_path, decay), ["--hidden-sizes=8"], "compile", updates=8) == []


@pytest.mark.parametrize("mode", ["--baseline", "--compile"])
@pytest.mark.parametrize("name", ["sac", "td3"])
@pytest.mark.quick("sac*")
def test_a_layer_that_is_frozen_during_a_run_stays_still(name, mode, tmp_path, trace_only):
    line = "agent.first = [next(agent.actor.parameters()).requires_grad_(False).clone(), list(agent.actor.parameters())[-1].clone()]"  # noqa: E501
    agent = train(rewritten(name, tmp_path, at(24, line)), "run", *toy(name), mode)
    first, *_, last = agent.actor.parameters()
    assert first.equal(agent.first[0]) and not last.equal(agent.first[1])


def test_a_trunk_that_is_given_twice_steps_once():
    weight = nn.Parameter(torch.zeros(1))
    weight.sum().backward()
    load("ppo").Optimizer([weight, weight], 0.01).step()
    assert weight.item() == pytest.approx(-0.01)


def test_a_layer_that_is_thawed_later_trains():
    net = nn.Linear(1, 1)
    start = net.bias.requires_grad_(False).item()
    optimizer = load("ppo").Optimizer(net.parameters(), 0.01)
    net.bias.requires_grad_(True).sum().backward()
    optimizer.step()
    assert net.bias.item() == pytest.approx(start - 0.01)


def test_param_groups_say_how_to_change_the_rate():
    module = load("ppo")
    with pytest.raises(module.UserError, match=r"optimizer.lr.fill_\(x\)"):
        module.Optimizer(nn.Linear(1, 1).parameters(), 0.01).param_groups[0]["lr"] = 0.1


def test_a_captured_function_reads_its_arguments_where_they_are_and_refuses_new_ones():
    module = load("sac")

    def add(obs, total):
        total += obs.sum()
        return 2 * obs

    data, obs, total = torch.arange(40.0).view(20, 2), torch.zeros(2), torch.zeros(())
    with standin.fake_cuda():
        update = module.speed_up(add, module.Args(cudagraphs=True))
        assert [update(obs.copy_(row), total).tolist() for row in data] == (2 * data).tolist()
        assert total == 780
        with pytest.raises(module.UserError, match="a new tensor at every call"):
            [update(row, total) for row in data]


def test_a_replay_counts_as_a_write():
    module, tensor = load("sac"), torch.ones(2)
    with standin.fake_cuda(), mock.patch.object(standin.Graph, "replay") as replay:
        graph = module.CudaGraph(lambda x: x.add_(1))
        graph(tensor)
        before = tensor._version
        graph(tensor)
    assert (replay.call_count, tensor._version) == (1, before + 1)


@pytest.mark.parametrize("name", [*ALL, *VECTOR])
def test_compile_brings_graphs_on_a_cuda_gpu_only(name):
    modes = ["--compile --device=cuda:1", "--compile --device=cuda --no-cudagraphs", "--compile", "--device=cuda"]
    assert [load(name).parse_args(mode.split()).cudagraphs for mode in modes] == [True, False, False, False]


def test_python_s_noise_in_a_compiled_update_is_refused(tmp_path, trace_only):
    script = rewritten("dqn", tmp_path, (r"loss.backward\(\)", "(random.uniform(0.5, 1.5) * loss).backward()"))
    assert "made on the host" in refusal(script, *toy("dqn"), "--compile")


def test_a_number_drawn_on_the_cpu_is_refused_in_a_gpu_s_graph():
    module = load("sac")
    with standin.fake_cuda(), pytest.raises(module.UserError, match="`rand` is made on the host"):
        noisy = module.speed_up(lambda x: x * torch.rand(()), module.Args(cudagraphs=True, device="meta"))
        noisy(torch.ones(2, device="meta"))


def test_only_layers_with_thin_outputs_are_fused(trace_only, monkeypatch):
    graphs = []
    monkeypatch.setattr("torch._inductor.compile", lambda graph, *_: graphs.append(graph) or graph)
    module, net = load("sac"), nn.Sequential(nn.Linear(3, 16), nn.Linear(16, 1)).to("meta")
    module.speed_up(lambda x: net(x), module.Args(compile=True, device="meta"))(x := torch.ones(4, 3, device="meta"))
    linear = next(node.target for node in graphs[0].graph.nodes if node.op == "call_function")
    ends = [linear(x, net[0].weight).grad_fn.name(), linear(net[0](x), net[1].weight).grad_fn.name()]
    assert ends == ["MmBackward0", "SumBackward1"]


def test_a_gpu_s_replay_has_every_row_at_each_update():
    module = load("dqn")
    replay = module.Replay(module.Args(buffer_size=10, train_frequency=4), 1, 1)
    replay.rows = torch.zeros(10, 5)  # apart from the host's, as on a GPU
    for step in range(1, 41):
        replay.add(step, 0, 0, 0, 0)
        if step % 4 == 0:
            assert sorted(replay.rows[: replay.size, 0].tolist()) == [*range(1, step + 1)][-10:]


def test_a_slice_by_a_tensor_has_the_mend_that_the_docs_give(tmp_path, trace_only):
    mend = "torch.where(torch.arange(len(priority), device=priority.device) < self.size, priority, 0)"
    assert mend in (ROOT / "docs/editing.md").read_text()
    lines = f"priority = self.rows[:, 0].abs(); self.rows[0, 2] += 1e-3 * {mend}.max()"
    script = rewritten("dqn", tmp_path, (r"^( +)(?=huge = )", rf"\1{lines}\n\1"))
    module = load(script)
    with standin.fake_cuda():
        captured = train(module, "captured", *toy("dqn"), "--cudagraphs")
    torch.testing.assert_close(captured.state_dict(), train(script, "eager", *toy("dqn")).state_dict())


def test_capture_leaves_other_threads_free_to_use_the_gpu():
    module = load("dqn")
    with standin.fake_cuda(), mock.patch.object(torch.cuda, "graph", wraps=torch.cuda.graph) as capture:
        train(module, "run", *toy("dqn"), "--cudagraphs")
    assert capture.call_args.kwargs["capture_error_mode"] == "thread_local"


def test_numpy_s_noise_in_an_update_is_the_baseline_s_and_its_line_is_named(tmp_path, capsys, trace_only):
    line = "reward = reward + torch.from_numpy(np.random.randn(4, 1)).float()"
    script = rewritten("dqn", tmp_path, (r"^( +)obs, action, reward.*replay.sample.*\n", rf"\g<0>\1{line}\n"))
    eager, compiled = (train(script, mode, *toy("dqn"), f"--{mode}").state_dict() for mode in ("baseline", "compile"))
    torch.testing.assert_close(compiled, eager, rtol=0, atol=1e-6)
    assert f"`{line}`" in capsys.readouterr().out


def test_acting_beside_a_gpu_copies_the_weights_only_when_they_have_changed():
    module, _, agent = build("dqn", *toy("dqn"))
    greedy, obs, copies = module.in_numpy(agent.greedy, agent.args), np.ones((1, 1), np.float32), []
    as_a_gpu_does = lambda x, force: copies.append(x) or np.array(x.tolist(), np.float32)  # noqa: E731
    with mock.patch.multiple(torch.Tensor, is_cpu=False, numpy=as_a_gpu_does), torch.no_grad():
        for best in range(3):
            agent.q[-1].bias[best] = 10.0 * (best + 1)
            assert [greedy(obs).item() for _ in range(3)] == [best] * 3
    assert len(copies) == 4 + 2 + 2


def test_check_names_an_observation_outside_its_space():
    (message,) = faults("dqn", ["--hidden-sizes=8", "--env-id=toys:Overflowing-v0"], "eager", updates=8)
    assert "outside Discrete(2)" in message


def test_a_critic_with_a_backward_hook_isn_t_batched(tmp_path):
    name = "td3"
    line = "list(agent.critics[1].modules())[-1].register_full_backward_hook(lambda layer, into, out: (-into[0],))"
    script = rewritten(name, tmp_path, (r"^( +)agent = Agent.*\n", rf"\g<0>\1{line}\n"))
    assert faults(script, CASES[name][1], "baseline+batched_values", updates=8) == []


def test_tracing_a_gradient_leaves_none_as_it_is():
    """In a process of its own, as the mend outlasts a run. Without it, the user's function fails."""
    theirs = "def halve(x):\n    x.div_(2)\n\nprint(torch.compile(halve, backend='eager')(torch.ones(1)))\n"
    traced_only = (r"graph = inductor\(.*", "pass")
    result = launch(
        rewritten("dqn", Path(), traced_only, (r"\Z", theirs.replace("\n", r"\n"))), *toy("dqn"), "--compile"
    )
    assert result.stdout.endswith("None\n"), result.stderr
