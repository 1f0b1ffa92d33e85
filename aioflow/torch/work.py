"""Awaitable torch work: a forward pass or a training step as an instruction."""

from __future__ import annotations

import contextlib
import copy
import functools
import inspect
from collections import UserDict
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, TypeVar

import torch
from torch.utils import _pytree
from torch.utils.weak import WeakIdKeyDictionary

from aioflow import runtime
from aioflow.devices import CPU
from aioflow.runtime import Instruction, Resource, Stream, current_stream
from aioflow.tensor import Tensor
from aioflow.torch.tensors import wrapped

Result = TypeVar("Result")

_UNDECLARED_WORK = Resource("torch")  # calls with no `reads` or `writes` all write this
_TORCH_TYPES = (torch.Tensor, torch.nn.Module, torch.optim.Optimizer)
_resources: Any = WeakIdKeyDictionary()  # a `Resource` for each torch object that was declared


class _Modes(NamedTuple):
    """torch's thread-local modes, which are copied from the caller to the stream's thread."""

    inference: bool
    gradients: bool
    autocast: list[tuple[str, torch.dtype]]

    @staticmethod
    def of_this_thread() -> _Modes:
        casting = [kind for kind in ("cpu", "cuda") if torch.is_autocast_enabled(kind)]
        autocast = [(kind, torch.get_autocast_dtype(kind)) for kind in casting]
        return _Modes(torch.is_inference_mode_enabled(), torch.is_grad_enabled(), autocast)

    def enter(self, stack: contextlib.ExitStack) -> None:
        if self.inference:
            stack.enter_context(torch.inference_mode())
        stack.enter_context(torch.set_grad_enabled(self.gradients))
        for kind, dtype in self.autocast:
            stack.enter_context(torch.autocast(kind, dtype))


class _Opened:
    """A `UserDict` that torch's pytrees look into. To register that class would affect others."""

    def __init__(self, mapping: UserDict[Any, Any]) -> None:
        self.mapping = mapping

    def flatten(self) -> tuple[list[Any], Any]:
        return [self.mapping.data], self.mapping

    @staticmethod
    def unflatten(children: Iterable[Any], original: Any) -> Any:
        rebuilt = copy.copy(original)
        (rebuilt.data,) = children
        return rebuilt


_pytree.register_pytree_node(_Opened, _Opened.flatten, _Opened.unflatten)


def submit(
    fn: Callable[..., Result],
    *args: Any,
    reads: Any = None,
    writes: Any = None,
    stream: Stream | None = None,
    name: str | None = None,
) -> Instruction[Result]:
    """`af.submit` for a torch module, or a function that uses torch.

    It runs under the caller's grad mode and autocast, and aioflow tensors arrive as torch tensors.
    With neither `reads` nor `writes`, such calls run one at a time, in issue order. Those two also
    take modules, optimizers and torch tensors. On a GPU, torch launches on the stream's CUDA
    stream after the caller's earlier work, and the instruction ends when the device has finished.
    """
    keywords: dict[str, Any] = {}
    while isinstance(fn, functools.partial):
        args, keywords = (*fn.args, *args), fn.keywords | keywords
        fn = fn.func
    if not callable(fn) or inspect.iscoroutinefunction(fn):
        raise TypeError("submit: torch's modes hold for a thread, so fn must be a plain function")
    call = args, keywords
    leaves, structure = _pytree.tree_flatten(call)
    if any(isinstance(leaf, UserDict) for leaf in leaves):  # such as a tokenizer's output
        leaves, structure = _pytree.tree_flatten(_pytree.tree_map_only(UserDict, _Opened, call))
    ours = frozenset(index for index, leaf in enumerate(leaves) if isinstance(leaf, Tensor))
    if stream is None:
        stream = _choose_stream([getattr(fn, "__self__", fn), *leaves])
    caller: Any = None  # the CUDA stream that torch has current here
    if isinstance(stream, Stream) and stream.device is not CPU:
        caller = torch.cuda.current_stream(torch.device(str(stream.device)))
    modes, ready = _Modes.of_this_thread(), caller and caller.record_event()
    # With no tensor or instruction to replace, containers are not rebuilt, so `fn` can mutate them.
    unchanged = None if any(isinstance(leaf, (Tensor, Instruction)) for leaf in leaves) else call

    def run(*loaded: Any) -> Result:
        with contextlib.ExitStack() as stack:
            if caller is not None:
                stack.enter_context(_on_running_stream(caller.device, ready))
            modes.enter(stack)
            values = [wrapped(leaf) if i in ours else leaf for i, leaf in enumerate(loaded)]
            positional, named = unchanged or _pytree.tree_unflatten(values, structure)
            result = fn(*positional, **named)
        for leaf in _pytree.tree_leaves(result) if caller is not None else ():
            if isinstance(leaf, torch.Tensor) and leaf.is_cuda:
                leaf.record_stream(caller)  # so torch does not reuse memory that the caller reads
        return result

    undeclared = reads is None and writes is None
    return runtime.submit(
        run,
        *leaves,
        reads=_declared(reads),
        writes=[_UNDECLARED_WORK] if undeclared else _declared(writes),
        stream=stream,
        name=getattr(fn, "__name__", type(fn).__name__) if name is None else name,
    )


def _declared(objects: Any) -> list[Any]:
    if objects is None:
        return []
    if isinstance(objects, (Tensor, str, *_TORCH_TYPES)) or not isinstance(objects, Iterable):
        objects = [objects]
    return [
        _resources.setdefault(each, Resource(type(each).__name__))
        if isinstance(each, _TORCH_TYPES)
        else each
        for each in objects
    ]


def _choose_stream(objects: list[Any]) -> Stream | None:
    """The current one, unless the module or a tensor is on another GPU."""
    current = current_stream()
    for each in objects:
        if isinstance(each, torch.nn.Module):
            each = next(each.parameters(), None)
        if isinstance(each, (Tensor, torch.Tensor)) and str(each.device).startswith("cuda"):
            device = str(each.device)
            return current if current and current.device == device else _default_stream(device)
    return current


@functools.cache
def _default_stream(device: str) -> Stream:
    return Stream(device, name=f"torch-{device}")


def _on_running_stream(device: torch.device, ready: Any) -> contextlib.AbstractContextManager[Any]:
    from aioflow.devices.cuda import interop
    from aioflow.devices.cuda.launcher import running_launcher

    interop.wait_on_running_stream(ready)
    handle = running_launcher().lend_stream()  # torch's allocator records events on it later
    return torch.cuda.stream(torch.cuda.ExternalStream(handle, device))  # type: ignore[no-untyped-call]
