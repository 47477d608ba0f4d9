"""Write a saved run's greedy policy, normalisers and action scaling included, and check that the file acts alike."""

import dataclasses
import logging
import math
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
import torch
import tyro
from torch import Tensor, nn

from ..common import extras, files
from ..common.errors import UserError
from ..common.observations import leaves
from . import playing
from .policy import Policy


@dataclasses.dataclass
class Options:
    run: tyro.conf.Positional[Path]  # a run folder; its script.py is executed, so trust it as you would any code
    out: Path = Path("policy.onnx")  # .onnx, or .pt2 for a torch.export program
    steps: int = 200  # env steps on which the file must act as the policy does
    script: str | None = None  # use this script instead of the folder's copy
    step: str | None = None  # a saved step, or best; the last by default
    opset: int | None = None  # the ONNX opset that your runtime needs; torch's default otherwise


class _Graph(nn.Module):
    """Policy in torch alone: a batch of each array of the observation, and any state, to actions and new state."""

    def __init__(self, policy: Policy) -> None:
        super().__init__()
        run = policy.run
        self.script = run.script
        self.agent = policy.layers.run.agent
        self.spaces = {name: space for name, space, _ in leaves(policy.observation_space)}
        self.state = run.script.state_sizes(run.args)
        self.flatteners = [_Flatten(space) for space in self.spaces.values()]
        self.to_env = _ToEnv(policy)
        norm = run.script.normalizer(run.agent)
        self.normalize = norm if callable(norm) else _Normalize(norm) if norm else nn.Identity()
        space = policy.outer.observation_space
        self.shape = (gym.spaces.flatdim(space),) if run.script.batched else space.shape

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        obs = torch.cat([flatten(x) for flatten, x in zip(self.flatteners, inputs)], dim=1)
        obs = nn.functional.pad(obs, (0, math.prod(self.shape) - obs.shape[1]))  # what only a critic sees
        obs = self.normalize(obs.reshape(-1, *self.shape))
        x, state = self.script.remember(self.agent, obs, list(inputs[len(self.flatteners) :]))
        return self.to_env(self.script.head(self.agent, x)), *state


class _Flatten:
    def __init__(self, space: Any) -> None:
        counts = np.ravel(getattr(space, "nvec", space.n if isinstance(space, gym.spaces.Discrete) else []))
        self.choices = [
            torch.arange(first, first + n) for first, n in zip(np.ravel(getattr(space, "start", [])), counts)
        ]
        self.width = int(np.prod(space.shape))

    def __call__(self, x: Tensor) -> Tensor:
        x = x.reshape(-1, self.width)
        if self.choices:  # one-hot
            x = torch.cat([x[:, i, None] == choices for i, choices in enumerate(self.choices)], dim=1)
        return x.float()


class _Normalize(nn.Module):
    """A normaliser that computes in NumPy, in torch."""

    def __init__(self, norm: Any) -> None:
        super().__init__()
        mean = torch.tensor(norm.mean)  # float64, kept as two float32 parts: it may be far larger than the std
        self.mean = nn.Buffer(mean.float())
        self.rest = nn.Buffer((mean - self.mean).float())
        self.std = nn.Buffer(torch.tensor(norm.std()).float())
        far = np.full((1, mean.numel()), 1e30)  # where it ends up is the script's own clip
        self.low = nn.Buffer(torch.tensor(norm.scale(-far)).float())
        self.high = nn.Buffer(torch.tensor(norm.scale(far)).float())

    def forward(self, obs: Tensor) -> Tensor:
        obs = (obs - self.mean - self.rest) / self.std
        return torch.minimum(torch.maximum(obs, self.low), self.high)


class _ToEnv(nn.Module):
    def __init__(self, policy: Policy) -> None:
        super().__init__()
        self.space: Any = policy.action_space
        if isinstance(self.space, gym.spaces.Box):
            values = (*policy.run.script.action_units(policy.run.args, self.space), self.space.low, self.space.high)
            self.centre, self.radius, self.low, self.high = (nn.Buffer(torch.tensor(x).float()) for x in values)

    def forward(self, action: Tensor) -> Tensor:
        if not isinstance(self.space, gym.spaces.Box):
            return action + torch.tensor(self.space.start)
        action = self.centre + self.radius * action.reshape(-1, *self.space.shape)
        action = torch.minimum(torch.maximum(action, self.low), self.high)
        return action if self.space.low.dtype.kind == "f" else action.round().long()


def _arrays(policy: Policy, obs: Any) -> dict[str, np.ndarray]:
    """The file's inputs for one observation. Floats are float32, and the rest keep their type."""
    parts = {name: np.array([x], space.dtype) for name, space, x in leaves(policy.observation_space, obs)}
    return {name: x.astype(np.float32) if x.dtype.kind == "f" else x for name, x in parts.items()}


def _examples(policy: Policy, graph: _Graph) -> list[Tensor]:
    """A batch of two: torch would take a size of 1 for fixed."""
    examples = [torch.from_numpy(x.repeat(2, 0)) for x in _arrays(policy, policy.observation_space.sample()).values()]
    return examples + [torch.zeros(2, size) for size in graph.state.values()]


def _write_program(graph: _Graph, examples: list[Tensor], path: Path) -> Callable:
    """Returns the file, as a function of a dict of arrays."""
    batch = torch.export.Dim("batch")
    program = torch.export.export(graph, tuple(examples), dynamic_shapes=(tuple({0: batch} for _ in examples),))
    torch.export.save(program, path)
    module = torch.export.load(path).module()
    return lambda inputs: [x.numpy(force=True) for x in module(*map(torch.from_numpy, inputs.values()))]


def _write_onnx(graph: _Graph, examples: list[Tensor], path: Path, opset: int | None) -> Callable:
    """Returns the file, as a function of a dict of arrays."""
    import onnxruntime

    logging.getLogger("torch.onnx").setLevel(logging.ERROR)  # it lists the torchvision ops that it can't find
    logging.getLogger("onnxscript").setLevel(logging.CRITICAL)  # _require_opset says it in a line
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.onnx.export(
            graph,
            tuple(examples),
            path,
            input_names=[*graph.spaces, *graph.state],
            output_names=["action", *[f"next_{name}" for name in graph.state]],
            dynamic_shapes=(tuple({0: "batch"} for _ in examples),),
            opset_version=opset,
            external_data=False,
            verbose=False,
        )
    _require_opset(path, opset)
    try:
        session = onnxruntime.InferenceSession(path)
    except Exception as error:  # onnxruntime's errors share no base of their own
        cause = " ".join(str(error).split())[:200]
        raise UserError(f"onnxruntime can't run the file ({cause}). Try another --opset.") from error
    return lambda inputs: session.run(None, inputs)


def _require_plain_wrappers(policy: Policy) -> None:
    """The file flattens the env's own observation and scales the action, so the wrappers may do no more."""
    if policy.layers.extra:
        mend = "Move that into Agent, or register the wrapped env under its own id."
        raise UserError(f"make_env changes observations or actions with a wrapper, and the file can't. {mend}")


def _require_opset(path: Path, opset: int | None) -> None:
    """Where torch can't convert to an opset, it writes its own without an error."""
    import onnx

    (written,) = [entry.version for entry in onnx.load(path).opset_import if not entry.domain]
    if opset not in (None, written):
        raise UserError(f"torch can't write this policy in opset {opset}. Try --opset {written}.")


def _verify(policy: Policy, run_file: Callable, state_sizes: dict[str, int], steps: int) -> None:
    space = policy.action_space
    span = np.clip(space.high.astype(float) - space.low, 0, 1e18) if isinstance(space, gym.spaces.Box) else 0
    for step, (first, obs, wanted) in enumerate(playing.steps(policy, steps)):
        if first:
            state = {name: np.zeros((1, size), np.float32) for name, size in state_sizes.items()}
        action, *new_state = run_file(_arrays(policy, obs) | state)
        state = dict(zip(state_sizes, new_state))
        if not np.all(abs(action[0] - wanted) <= 1e-4 * np.where(span < 1e18, span, 1 + np.abs(wanted))):
            problem = f"At step {step} the file acts {action[0]}, and the policy {wanted}. Nothing was written"
            raise UserError(f"{problem}. Move make_env's changes into Agent, or bring TOOLS up to date.")


def main(options: Options) -> None:
    onnx = options.out.suffix == ".onnx"
    if not onnx and options.out.suffix != ".pt2":
        raise UserError(f"--out is {options.out}. End it in .onnx, or in .pt2 for a torch.export program.")
    if onnx:
        extras.need("`export`", "onnx", "onnxscript", "onnxruntime")
    elif options.opset:
        raise UserError("--opset is for ONNX. Drop it, or end --out in .onnx.")
    if options.steps < 1 or options.out.is_dir():
        raise UserError("--out must name a file, and --steps must be at least 1.")
    policy = Policy(options.run, script=options.script, step=options.step)
    if "NormalizeObservation" in policy.wrappers:
        raise UserError("NormalizeObservation's statistics weren't saved, so no file can act as training did.")
    if policy.layers.hides_scaling:
        mend = "Put it under the scaling in a copy of the run's script.py, and give that as --script."
        raise UserError(f"{policy.wrappers[-1]} in make_env stands over the actions' scaling. {mend}")
    _require_plain_wrappers(policy)
    graph = _Graph(policy).eval()
    examples = _examples(policy, graph)
    with files.whole(options.out) as draft:
        try:
            run_file = (
                _write_onnx(graph, examples, draft, options.opset) if onnx else _write_program(graph, examples, draft)
            )
        except RuntimeError as error:
            if isinstance(error.__cause__, UserError):
                raise error.__cause__ from None
            cause = str(error.__cause__ or error).strip().splitlines()[0]
            raise UserError(f"torch can't export this policy: {cause}\nKeep acting in plain torch.") from error
        _verify(policy, run_file, graph.state, options.steps)
    print(f"Wrote {options.out}, from step {policy.run.step}.")
    print(f"The file acted as the policy does for {options.steps} steps.")
    if policy.wrappers:
        print(f"It takes observations from an env under {', '.join(policy.wrappers)}.")
