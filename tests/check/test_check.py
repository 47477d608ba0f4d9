"""check catches a planted fault of each kind, and says where."""

import re

import helpers
import pytest
from helpers import CASES, benchmark, faults, rewritten

from briskrl import command as cli
from briskrl.common.loading import HOME as ROOT

OPTIMIZER = r"^ +self\.optimizer = .*(?=\)$)"
NO_GUARDS = [(r"guard_filter_fn=\w+", "guard_filter_fn=lambda guards: [False] * len(guards)")]
NO_RECAPTURE = [(r"== self\.addresses", r"\g<0> or self.addresses != [-1]")]
STALE_VIEWS = [(r"as_numpy\(layer, .*", "as_numpy(layer)")]
FLIP = "agent.q[-1].weight.data = agent.q[-1].weight.data.flip(0) * 9"


def at(step, line):
    return [helpers.at(step, line)]


def in_init(line):
    return [(r"^( +)(?=self\.optimizer = )", rf"\1{line}\n\1")]


def in_update(line):
    return [(r"^( +)(?=loss\.backward)", rf"\1{line}\n\1")]


def only_compiled(option):
    return [(OPTIMIZER, rf"\g<0>, **({option} if args.compile else {{}})")]


PHASE = in_init("self.phase = 'online'") + in_update("loss = loss + q.mean() if self.phase == 'offline' else loss")
PLANTED = {  # the edits to dqn_fast.py, the mode that must notice, and what it must say
    "stale acting weights": (STALE_VIEWS + at(150, FLIP), "compile", "the action at step 15"),
    "a frozen string": (PHASE + NO_GUARDS + at(155, "agent.phase = 'offline'"), "compile", "at step 160"),
    "a frozen float": (NO_GUARDS + at(155, "args.gamma = 0.5"), "compile", "at step 160"),
    "a replaced layer": (NO_GUARDS + at(155, "agent.target_q[1] = nn.Tanh()"), "compile", "step 160"),
    "a rebound tensor": (NO_RECAPTURE + at(155, FLIP.replace(".q", ".target_q")), "cudagraphs", "step 160"),
    "a second optimizer's weight decay": (only_compiled({"weight_decay": 0.01}), "compile", "from step 110 on"),
    "a second optimizer's betas": (only_compiled({"betas": (0.89, 0.999)}), "compile", "differs"),
    "wrong Polyak": ([(r"lerp_\(source, args\.tau", "lerp_(source, 0.4")], "eager", "target_q.0.bias"),
    "a Python bound": ([(r"% self\.size", "% min(self.count, self.capacity)")], "compile", "keeps changing"),
    "a stray tensor": (in_init("self.scale = torch.ones(2)"), "cudagraphs", "scale would stay"),
    "a wrong value after a break": (
        in_update("print(q); loss = loss + self.args.compile * q.sum()"),
        "compile",
        "differs",
    ),
}
for line in ("q.cpu()", "torch.tensor([1.0])", "torch.zeros(2)"):
    PLANTED[line] = (in_update(f"loss = loss + torch.zeros_like(q).add({line}).sum()"), "cudagraphs", line)


@pytest.mark.parametrize("fault", PLANTED)
def test_check_names_a_planted_fault(fault, tmp_path, trace_only):
    edits, mode, named = PLANTED[fault]
    (message,) = faults(rewritten("dqn", tmp_path, *edits), CASES["dqn"][1], mode, updates=24)
    assert named in message


@pytest.mark.parametrize("line", ["print(loss)", "loss = loss + q.mean().item()", "loss = loss + q[q > 0].sum()"])
def test_check_tells_a_broken_graph_from_wrong(line, tmp_path, capsys, trace_only):
    script = rewritten("dqn", tmp_path, *in_update(line))
    cli.main(["check", script, "--updates=8", "--modes", "compile", "cudagraphs", "--", "--hidden-sizes=8"])
    out = capsys.readouterr().out
    assert re.search(r"compile +\| right, but not in one graph", out) and "stops: needs one graph" in out
    assert out.count(f"`{line}`") == 1


def test_check_catches_critics_that_batch_wrongly(tmp_path):
    hook = r"\g<0>        agent.critics[1][0].register_forward_hook(lambda layer, x, y: 2 * y)\n"
    script = rewritten(
        "td3", tmp_path, (r"^ +agent = Agent.*\n", hook), (r" and all\(map\(is_plain_mlp, self\)\):", ":")
    )
    assert "differs" in faults(script, CASES["td3"][1], "batched_values")[0]


def test_steps_reach_a_late_edit_and_check_says_how_far_it_looked(tmp_path):
    script = rewritten("dqn", tmp_path, *at(5000, "args.gamma = 0.5 if args.lerp else args.gamma"))
    short, long = (
        benchmark("check", script, "--modes=eager", *more, "--", "--hidden-sizes=8") for more in ([], ["--steps=6e3"])
    )
    assert short.returncode == 0 and re.search(r"Looked at the first 5\d\d env steps", short.stdout)
    assert long.returncode == 1 and "at step 5000" in long.stderr and "Traceback" not in long.stderr


@pytest.mark.parametrize("case", ["sac", "ppo", "ppo_vector"])
@pytest.mark.quick("sac")
def test_a_copy_of_a_released_script_passes(case, trace_only):
    name = case if "vector" in case else f"{case}_fast"
    assert faults(str(ROOT / "tests/stored/5-format-3" / name / "script.py"), CASES[case][1], updates=8) == []


@pytest.mark.parametrize("case", CASES)
def test_a_stock_script_loses_nothing_in_a_resume(case):
    assert faults(*CASES[case], "resume", updates=8) == []


def before_the_loop(line):
    return [(r"^( +)agent = Agent.*\n", rf"\g<0>\1{line}\n")]


def in_the_loop(line):
    return [(r"^( +)run\.record", rf"\1{line}\n\g<0>")]


@pytest.mark.parametrize(
    ("edits", "lost"),
    [
        (in_init("self.q[0].count = 0") + in_update("self.q[0].count += 1"), "agent.q.0.count"),
        (in_init("self.n = nn.Buffer(torch.zeros(()), persistent=False)") + in_update("self.n += 1"), "agent.n"),
        (before_the_loop("seen = []") + in_the_loop("seen.append(reward)"), "seen"),
        (in_the_loop("replay.age = getattr(replay, 'age', 0) + 1"), "replay.age"),
        (in_the_loop("args.gamma *= 0.9"), "args.gamma"),
        (before_the_loop("visited = set()") + in_the_loop("visited.add(step)"), "visited"),
        (before_the_loop("data = [0]") + in_the_loop("data[0] += 1"), "data"),
        (before_the_loop("began = time.time()") + in_the_loop("agent.beta = step / 100"), None),
    ],
)
def test_check_names_the_state_that_a_resume_loses(edits, lost, tmp_path):
    found = faults(rewritten("dqn", tmp_path, *edits), CASES["dqn"][1], "resume", updates=8)
    assert [fault.partition(" didn't come back")[0] for fault in found] == ([lost] if lost else [])


def test_check_names_a_count_on_the_rollout(tmp_path):
    script = rewritten("ppo", tmp_path, *in_the_loop("rollout.count = getattr(rollout, 'count', 0) + 1"))
    assert faults(script, CASES["ppo"][1], "resume", updates=48)[0].startswith("rollout.count didn't come back")
