"""A CPU stand-in for CUDA graphs: record each ATen call with its tensors, and replay the tape into the same tensors.

Like a real graph it freezes Python values and addresses, and refuses reads by the host. It sees no compiled code,
streams or races.
"""

import contextlib
import sys
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

FACTORIES = {"zeros", "ones", "empty", "full", "arange", "linspace", "eye", "rand", "randn", "randint", "randperm"}


class CaptureError(RuntimeError):
    pass


def tensors(tree: Any) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def uses_host(op: Any, args: tuple) -> bool:
    name = op.overloadpacket.__name__
    if name in ("index", "index_put", "index_put_"):
        return any(index.dtype == torch.bool for index in tensors(args[1]))
    if name == "normal":
        return isinstance(args[1], torch.Tensor)  # it checks std >= 0 on the host
    if name == "one_hot":
        return len(args) < 2 or args[1] < 0
    return name == "lift_fresh" or bool({torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & {*op.tags})


class HostCalls(TorchFunctionMode):
    """Calls that do nothing on a CPU, so never reach the dispatcher, but cross to the host from a GPU."""

    def __torch_function__(self, func: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        if name in ("cpu", "numpy", "tolist", "__array__"):
            raise CaptureError(f"{name}() reads a tensor on the host")
        caller = sys._getframe(1).f_globals.get("__name__", "")
        in_torch = caller.startswith("torch") and caller != "torch.fx.interpreter"
        if name in FACTORIES and "device" not in (kwargs or {}) and not in_torch:
            raise CaptureError(f"torch.{name} without device= makes a CPU tensor")
        return func(*args, **(kwargs or {}))


class Graph(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.tape: list[tuple[Any, tuple, dict, list[torch.Tensor]]] = []
        self.undo: list[tuple[torch.Tensor, torch.Tensor]] = []

    def __torch_dispatch__(self, op: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if uses_host(op, args):
            raise CaptureError(f"{op} passes data between the device and the host")
        if op.is_view or torch.Tag.inplace_view in op.tags or op.namespace == "profiler":
            return op(*args, **kwargs)
        frozen_args, frozen_kwargs = tree_map_only(torch.Tensor, torch.Tensor.detach, (args, kwargs))
        for i, parameter in enumerate(op._schema.arguments):
            if parameter.name.startswith("running_") or (parameter.alias_info and parameter.alias_info.is_write):
                written = frozen_args[i] if i < len(args) else frozen_kwargs.get(parameter.name)
                self.undo += [(tensor, tensor.clone()) for tensor in tensors(written)]
        out = op(*args, **kwargs)
        self.tape.append((op, frozen_args, frozen_kwargs, [tensor.detach() for tensor in tensors(out)]))
        return out

    @torch.no_grad()
    def replay(self) -> None:
        for op, args, kwargs, outputs in self.tape:
            for slot, value in zip(outputs, tensors(op(*args, **kwargs))):
                slot.copy_(value)


@contextlib.contextmanager
def capture(graph: Graph, **options: Any) -> Iterator[None]:
    """Capture runs no kernels, so what recording changed is put back."""
    with torch.random.fork_rng(devices=[]), graph, HostCalls():
        yield
    while graph.undo:
        tensor, before = graph.undo.pop()
        tensor.copy_(before)


def interpreted(fn: Any) -> Any:
    """Under the stand-in, so that an error names the script's line."""
    standing_in = torch.cuda.CUDAGraph is Graph and isinstance(fn, torch.fx.GraphModule)
    return torch.fx.Interpreter(fn).run if standing_in else fn


@contextlib.contextmanager
def fake_cuda() -> Iterator[None]:
    """Lets a script's own --cudagraphs code run on a CPU. With --compile, the traced graph runs uncompiled."""
    stream = mock.Mock()
    fakes: dict[str, Any] = {"CUDAGraph": Graph, "graph": capture, "stream": contextlib.nullcontext}
    with (
        mock.patch.multiple(torch.cuda, Stream=lambda *_: stream, current_stream=lambda: stream, **fakes),
        mock.patch("torch.cuda.set_device"),
        mock.patch("torch._C._cuda_clearCublasWorkspaces", create=True),
        mock.patch("torch._inductor.compile", lambda graph, *_: graph),
    ):
        yield
