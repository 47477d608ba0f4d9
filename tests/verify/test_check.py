"""check catches a planted fault of each kind, and says where."""

import pytest
from helpers import CASES, benchmark, edited, faults

LOSS = "        loss = (q - target).square().mean()\n"
LOOP = "    for step in range(1, args.total_timesteps + 1):\n"
AGENT = "        self.optimizer = Optimizer(self.q.parameters(), args.learning_rate)\n"
PHASE = [(AGENT, f"{AGENT}        self.phase = 'online'\n")]
PHASE += [(LOSS, f"{LOSS}        loss = loss + q.mean() if self.phase == 'offline' else loss\n")]
NO_GUARDS = [("not internal(g.name)", "False")]
NO_RECAPTURE = [("== self.addresses:", "== self.addresses or self.addresses != [-1]:")]
STALE_VIEWS = [('net._parameters["weight"].data_ptr()', "0"), ("bias.data_ptr()", "0")]
FLIP = "agent.q[-1].weight.data = agent.q[-1].weight.data.flip(0) * 9"


def at(step, line):
    return [(LOOP, f"{LOOP}        if step == {step}:\n            {line}\n")]


def only_compiled(option):
    return [(AGENT, AGENT.replace("rate)", f"rate, **({option} if args.compile else {{}}))"))]


PLANTED = {  # the edits to dqn_mini.py, the mode that must notice, and what it must say
    "stale acting weights": (STALE_VIEWS + at(150, FLIP), "compile", "the action at step 15"),
    "a frozen string": (PHASE + NO_GUARDS + at(155, "agent.phase = 'offline'"), "compile", "at step 160"),
    "a frozen float": (NO_GUARDS + at(155, "args.gamma = 0.5"), "compile", "at step 160"),
    "a replaced layer": (NO_GUARDS + at(155, "agent.target_q[1] = nn.Tanh()"), "compile", "step 160"),
    "a rebound tensor": (NO_RECAPTURE + at(155, FLIP.replace(".q", ".target_q")), "cudagraphs", "step 160"),
    "a second optimizer's weight decay": (only_compiled({"weight_decay": 0.01}), "compile", "from step 110 on"),
    "a second optimizer's betas": (only_compiled({"betas": (0.89, 0.999)}), "compile", "differs"),
    "wrong Polyak": ([("online.parameters()], args.tau)", "online.parameters()], 0.4)")], "eager", "target_q.0.bias"),
    "a graph break": ([(LOSS, LOSS + "        print(loss)\n")], "compile", "print(loss)"),
    "a Python bound": ([("draw % self.size", "draw % min(self.count, self.capacity)")], "compile", "replay.count"),
    "a stray tensor": ([(AGENT, AGENT + "        self.scale = torch.ones(2)\n")], "cudagraphs", "scale would stay"),
}
for line in ("q.mean().item()", "q.cpu()", "q[q > 0]", "torch.tensor([1.0])", "torch.zeros(2)"):
    PLANTED[line] = (
        [(LOSS, f"{LOSS}        loss = loss + torch.zeros_like(q).add({line}).sum()\n")],
        "cudagraphs",
        line,
    )


@pytest.mark.parametrize("fault", PLANTED)
def test_check_names_a_planted_fault(fault, tmp_path, trace_only):
    edits, mode, named = PLANTED[fault]
    (message,) = faults(edited("dqn_mini", tmp_path, *edits), CASES["dqn_mini"][1], mode, updates=24)
    assert named in message


def test_check_catches_critics_that_batch_wrongly(tmp_path):
    hook = "        self[1].net[0].register_forward_hook(lambda layer, x, y: 2 * y)\n"
    line = "        if args.batched_values and not self._alike():\n"
    script = edited("td3", tmp_path, (line, hook + line), (" and self._alike():", ":"))
    assert "differs" in faults(script, CASES["td3"][1], "eager")[0]


def test_steps_reach_a_late_edit_and_check_says_how_far_it_looked(tmp_path):
    script = edited("dqn_mini", tmp_path, *at(5000, "args.gamma = 0.5 if args.lerp else args.gamma"))
    short, long = (
        benchmark("check", script, "--modes=eager", *more, "--", "--hidden-sizes=8") for more in ([], ["--steps=6e3"])
    )
    assert short.returncode == 0 and "Looked at the first 580 env steps" in short.stdout
    assert long.returncode == 1 and "at step 5000" in long.stderr and "Traceback" not in long.stderr
