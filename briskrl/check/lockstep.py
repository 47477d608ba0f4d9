"""Train a script in two modes in turns, and compare them at every action and update.

After each comparison the fast run takes the baseline's action or weights. So rounding never builds up, and one
tolerance serves a run of any length.
"""

import contextlib
import math
import queue
import random
import tempfile
import threading
from collections import defaultdict, deque
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch._inductor.config

from ..common import arguments, loading
from ..common.observations import in_numpy
from ..runs import interface
from . import standin, watching

JUMP = 100  # a single update may differ by this many tolerances: rounding now and then flips a ReLU
CONV_JUMP = 1000  # and under a convolution, flips it over a whole plain background
RUN = 5  # a tensor fails when its median difference over this many of its changes passes the tolerance
MATMUL: Any = torch.backends.mkldnn.matmul  # type: ignore[attr-defined]


class Differs(BaseException):
    """Not an Exception, so that nothing in the script catches it."""


class Enough(BaseException):
    """Ends a run whose flags couldn't shorten it."""


class _Trainer:
    """One run, which calls `pause(kind, value)` at each action and update, and acts on what that returns."""

    def __init__(self, script: Path, pause: Callable[[str, Any], Any], watch_actions: bool) -> None:
        self.module = loading.load(script)
        self.pause = pause
        self.agent: Any = None
        self.others: dict[str, torch.nn.Module] = {}  # that an update's inputs hold, such as a replay's priorities
        self.steps = self.updates = 0
        self.tie: Any = None  # the discrete action that the env got, where that wasn't the chosen one
        inside = interface.describe(self.module)
        watching.updates(inside, self._before_update, self._after_update)
        watching.change_graphs(inside, standin.interpreted)
        watching.change_stored_actions(inside, lambda action: action if self.tie is None else self.tie)
        self.advice: list[str] = []  # on what broke a graph
        watching.broken_graphs(inside, self.advice.append)
        if watch_actions:
            watching.actions(inside, self._act)

    def _before_update(self, agent: Any) -> None:
        self.agent = agent
        if not self.updates:
            self.pause("start", agent)

    def _after_update(self, agent: Any, inputs: tuple) -> None:
        self.updates += 1
        parts = [part for x in inputs for part in getattr(x, "__dict__", {}).items()]
        self.others = {name: part for name, part in parts if isinstance(part, torch.nn.Module)}
        self.pause("update", agent)

    def _act(self, action: Any, count: int) -> Any:
        self.steps += count
        played = self.pause("action", action)
        self.tie = played if isinstance(action, int) and action != played else None
        return played

    def train(self, flags: list[str], mode: str, device: str) -> None:
        with tempfile.TemporaryDirectory() as folder, contextlib.suppress(Enough):
            words = [*flags, *arguments.mode_flags(mode), "--device", device, "--run-dir", folder]
            self.pause("end", self.module.train(self.module.parse_args(words)))


class _Baseline:
    """The baseline, in a thread that runs only during `advance`, on its own random state."""

    def __init__(self, script: Path, flags: list[str], device: str, watch_actions: bool) -> None:
        self.trainer = _Trainer(script, self._pause, watch_actions)
        self.device = device
        self.go: queue.SimpleQueue[bool] = queue.SimpleQueue()
        self.events: queue.SimpleQueue[tuple[str, Any]] = queue.SimpleQueue()
        self.state = self._process_state()
        self.thread = threading.Thread(target=self._train, args=(flags,), daemon=True)
        self.thread.start()

    def _train(self, flags: list[str]) -> None:
        try:
            if self.go.get():
                self.trainer.train(flags, "baseline", self.device)
        except BaseException as error:
            self.events.put(("error", error))

    def _pause(self, kind: str, value: Any) -> Any:
        self.events.put((kind, value))
        if not self.go.get():
            raise SystemExit
        return value

    def _process_state(self) -> list[Any]:
        cuda = torch.cuda.get_rng_state(self.device) if self.device.startswith("cuda") else None
        return [random.getstate(), np.random.get_state(), torch.get_rng_state(), cuda, MATMUL.fp32_precision]

    def _swap(self) -> None:
        (python, numpy, cpu, cuda, precision), self.state = self.state, self._process_state()
        random.setstate(python)
        np.random.set_state(numpy)
        torch.set_rng_state(cpu)
        MATMUL.fp32_precision = precision
        if cuda is not None:
            torch.cuda.set_rng_state(cuda, self.device)

    def advance(self) -> tuple[str, Any]:
        self._swap()
        self.go.put(True)
        event = self.events.get()
        self._swap()
        return event

    def close(self) -> None:
        self.go.put(False)
        self.thread.join()


class Comparison:
    """`run` raises Differs at the first action or tensor that leaves the baseline's."""

    def __init__(self, script: Path, flags: list[str], mode: str, device: str, tolerance: float) -> None:
        self.most_updates = self.most_steps = math.inf
        self.script, self.flags, self.mode, self.device, self.tolerance = script, flags, mode, device, tolerance
        self.watch_actions = "compile_env" not in mode.replace("-", "_")  # or they never leave the graph
        self.fast = _Trainer(script, self._compare, self.watch_actions)
        self.before: dict[str, torch.Tensor] = {}
        self.recent: dict[str, deque[tuple[float, int]]] = defaultdict(lambda: deque(maxlen=RUN))
        self.lasting = self.single = 0.0  # the largest differences seen
        self.flips: list[int] = []

    def run(self, stand_in: bool) -> None:
        with contextlib.ExitStack() as stack:
            stack.callback(setattr, MATMUL, "fp32_precision", MATMUL.fp32_precision)  # some copies leave it set
            baseline = _Baseline(self.script, self.flags, self.device, self.watch_actions)
            self.baseline = stack.enter_context(contextlib.closing(baseline))
            if torch.__version__ < "2.13":
                stack.enter_context(torch._inductor.config.patch(post_grad_custom_post_pass=_draw_in_order))
            if stand_in:
                stack.enter_context(standin.fake_cuda())
            self.fast.train(self.flags, self.mode, self.device)

    def _compare(self, kind: str, ours: Any) -> Any:
        their_kind, theirs = self.baseline.advance()
        if their_kind == "error":
            raise theirs
        if kind != their_kind:
            raise Differs(f"after step {self.fast.steps} comes `{kind}`, where the baseline has `{their_kind}`.")
        if kind == "action":
            self._compare_actions(*[np.asarray(in_numpy(x)) for x in (ours, theirs)])
        else:
            _forgive_noise(ours, theirs)
            convolves = any(isinstance(module, torch.nn.Conv2d) for module in ours.modules())
            self._compare_tensors(ours.state_dict(), theirs.state_dict(), CONV_JUMP if convolves else JUMP)
            for name, part in self.fast.others.items():
                part.load_state_dict(self.baseline.trainer.others[name].state_dict())
            if self.fast.updates >= self.most_updates or self.fast.steps >= self.most_steps:
                raise Enough
        return theirs

    def _compare_actions(self, ours: np.ndarray, theirs: np.ndarray) -> None:
        if np.allclose(ours, theirs, rtol=1e-4, atol=1e-4):
            return
        self.flips.append(self.fast.steps)
        if ours.dtype.kind == "f" or len(self.flips) > self.fast.steps // 2000:  # a near tie may go either way
            raise Differs(f"the action at step {self.flips[0]} differs from the baseline's: acting misses a change.")

    def _compare_tensors(self, ours: dict[str, torch.Tensor], theirs: dict[str, torch.Tensor], jump: int) -> None:
        for name in sorted(ours.keys() | theirs.keys(), key=lambda name: ("optimizer" in name, name)):
            if name not in ours or name not in theirs or ours[name].shape != theirs[name].shape:
                raise Differs(f"{name} is missing, or has another shape, at step {self.fast.steps}.")
            gap = self._gap(name, ours[name], theirs[name])
            ours[name].copy_(theirs[name])
            if gap is None:
                self.before[name] = self.before[name] if name in self.before else theirs[name].clone()
                continue
            self.before[name], recent = theirs[name].clone(), self.recent[name]
            recent.append((gap, self.fast.steps))
            lasting = float(np.median([gap for gap, _ in recent])) if len(recent) == RUN else 0.0
            self.single, self.lasting = max(self.single, gap), max(self.lasting, lasting)
            if lasting > self.tolerance:
                gap, step = next((gap, step) for gap, step in recent if gap > self.tolerance)
                raise Differs(f"{name} differs from the baseline's from step {step} on, by {gap:.2g} of an update.")
            if not gap <= jump * self.tolerance:
                raise Differs(
                    f"{name} differs from the baseline's at step {self.fast.steps}, by {gap:.2g} of an update."
                )

    def _gap(self, name: str, ours: torch.Tensor, theirs: torch.Tensor) -> float | None:
        """The difference beyond float32's last bits, over the baseline's move. None if neither has moved."""
        before = self.before.get(name, theirs)
        before = before if before.shape == theirs.shape else torch.zeros_like(theirs)
        if torch.equal(ours, theirs):
            return None if torch.equal(theirs, before) else 0.0
        ours, theirs, before = ours.float(), theirs.float(), before.float()
        beyond = ((ours - theirs).abs() - 2.4e-7 * torch.maximum(theirs.abs(), before.abs())).clamp(min=0)
        return float(beyond.norm() / (theirs - before).norm().clamp(min=1e-30))


def _draw_in_order(graph: Any) -> None:
    """Before torch 2.13, Inductor may swap two independent draws. That run is as good, but it isn't the baseline's."""
    from torch._inductor.fx_passes.control_dependencies import preserve_node_ordering

    draws = [node for node in graph.nodes if torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())]
    order: Any = {later: [earlier] for earlier, later in zip(draws, draws[1:])}
    preserve_node_ordering(graph, order)


def _adam_squares(module: Any) -> tuple[list[torch.Tensor], torch.Tensor] | None:
    """If it is one of the scripts' optimizers, its parameters and their mean squared gradient, as one vector."""
    return (module.params, module.v) if hasattr(module, "params") and hasattr(module, "v") else None


@torch.no_grad()
def _forgive_noise(ours: Any, theirs: Any) -> None:
    """Where a gradient is 0 but for rounding, as for a bias before BatchNorm, Adam turns the rounding into a step."""
    for mine, other in zip(ours.modules(), theirs.modules()):
        if (own := _adam_squares(mine)) and (reference := _adam_squares(other)):
            (params, v), (their_params, their_v) = own, reference
            if v.shape == their_v.shape:
                squares = torch.maximum(v, their_v)
                noise = (squares > 0) & (squares < 1e-10 * their_v.mean())
                for p, q, mask in zip(params, their_params, noise.split([q.numel() for q in their_params])):
                    p.copy_(torch.where(mask.view_as(q), q, p))
