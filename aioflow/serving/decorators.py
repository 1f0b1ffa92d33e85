"""`af.batched` and `af.streaming`: from a function of a list to a function of one item."""

from __future__ import annotations

import copy
import dataclasses
import functools
import inspect
from collections.abc import Callable, Coroutine, Hashable, Iterable
from typing import Any, Protocol, Self, TypedDict, TypeVar, Unpack, overload

from aioflow._platform import caller_frames
from aioflow._platform.pickling import global_name
from aioflow.runtime import Callsite, Stream
from aioflow.serving.batching.batcher import Batcher
from aioflow.serving.core import signatures
from aioflow.serving.core.service import Definition, Service
from aioflow.serving.core.settings import Settings, checked
from aioflow.serving.core.stats import Stats
from aioflow.serving.streams.reader import Reader
from aioflow.serving.streams.streamer import Streamer

Item = TypeVar("Item")
Result = TypeVar("Result")
Takes = TypeVar("Takes", contravariant=True)
Gives = TypeVar("Gives", covariant=True)
Later = Coroutine[Any, Any, Result]
Results = list[Result] | Later[list[Result]]


class Served(Protocol[Takes, Gives]):
    """A decorated function, or a decorated method once it is bound."""

    __name__: str
    __wrapped__: Callable[..., Any]

    def __call__(self, item: Takes, /) -> Gives: ...
    def stats(self) -> Stats: ...
    def configure(self, **limits: float | None) -> None: ...


class BatchedDecorator(Protocol):
    @overload
    def __call__(
        self, fn: Callable[[list[Item]], Results[Result]], /
    ) -> Served[Item, Later[Result]]: ...
    @overload
    def __call__(
        self, fn: Callable[[Any, list[Item]], Results[Result]], /
    ) -> Served[Item, Later[Result]]: ...
    @overload
    def __call__(self, fn: Callable[..., Any], /) -> Served[Any, Later[Any]]: ...


class _Options(TypedDict, total=False):
    name: str | None
    max_size: int
    max_queue: int | None
    priority: Callable[[Any], float] | None
    promote_after: float
    cost: Callable[[list[Any]], float] | None
    max_cost: float | None
    stream: Stream | None


class _BatchedOptions(_Options, total=False):
    max_wait: float
    key: Callable[[Any], Hashable] | None
    pad_to: Iterable[int] | None
    retry: bool
    concurrency: int


class _StreamingOptions(_Options, total=False):
    max_buffer: int
    on_leave: Callable[..., object] | None


@overload
def batched(**options: Unpack[_BatchedOptions]) -> BatchedDecorator: ...
@overload
def batched(
    fn: Callable[..., Any], /, **options: Unpack[_BatchedOptions]
) -> Served[Any, Later[Any]]: ...
def batched(
    fn: Callable[..., Any] | None = None,
    /,
    *,
    max_size: int = 32,
    max_wait: float = 0.005,
    max_queue: int | None = None,
    key: Callable[[Any], Hashable] | None = None,
    pad_to: Iterable[int] | None = None,
    retry: bool = True,
    concurrency: int = 1,
    priority: Callable[[Any], float] | None = None,
    promote_after: float = 1.0,
    cost: Callable[[list[Any]], float] | None = None,
    max_cost: float | None = None,
    stream: Stream | None = None,
    name: str | None = None,
) -> Any:
    """Turn a function from a list of items to as many results into an async function of one item.

    A batch goes when it has `max_size` items or its oldest has waited `max_wait` seconds. Up to
    `concurrency` run at a time, and the next forms meanwhile. Only items with equal `key(item)`
    share a batch. `pad_to` lists the sizes that the function may see besides `max_size`: a batch is
    filled up by repeating its last item, and the extra results are dropped.

    Items of lower `priority(item)` go first. Once four batches in a row have left the oldest item
    behind, those that have waited `promote_after` seconds get up to half of the next. If an item
    arrives with `max_queue` waiting, the least urgent, new or queued, raises `af.Overloaded`.
    A batch takes items while `cost(items)`, with any padding, is within `max_cost`; an item that is
    over it goes alone. `cost` should be quick, and must not fall as items are added.

    From a list, a tuple or a generator, each caller gets its element as it is, once any tensors in
    that are ready. From a NumPy array or a tensor, it gets a NumPy copy of its row, and from a
    torch or CuPy array its row of a copy. An instruction stands for its result.

    A batch that fails is run again in halves, until only the items at fault fail. If eight fail
    alone before any part succeeds, that is an outage, and the rest fail untried. Give
    `retry=False`, and no `pad_to`, if the function has side effects. Only callers hear of a batch's
    failure, each with an exception of its own. Work that a successful batch issued but did not
    return is not waited for, unless it writes a persistent tensor, and its failures go to the next
    drain. A call from the function itself, or from an instruction that the batch is waiting for,
    raises `af.DeadlockError`.

    A plain function runs on the session's pool and an async one on its callers' loop, unless
    `stream` names another place. It sees none of its callers' context variables, scopes or streams.
    A caller that is cancelled leaves at once and harms no other; if none is left, an async function
    is cancelled. Tensors in an item are waited for before it is queued.

    A drain, a reset or a normal exit serves the waiting items without `max_wait`, and lets running
    batches finish. `reset(cancel=True)` or an exit by an exception raises `af.InstructionCancelled`
    in waiting callers and cancels running batches, though a plain function finishes its call. None
    of these waits for an async function while its callers' loop is stopped or blocked in `reset()`.
    After a fork, all requests stay with the parent.

    The result has `stats()`, `configure(**limits)` and the original function as `__wrapped__`. On a
    method, each instance has a queue of its own. A deep copy or a pickle of a model that holds
    `af.batched(self.method)` batches its own method, but one with a `stream` cannot be pickled.
    After `copy.copy` it stays bound to the original; a decorated method suits all three.
    """
    settings = checked(
        "batched",
        max_size=max_size,
        max_wait=max_wait,
        max_queue=max_queue,
        key=key,
        pad_to=pad_to,
        retry=retry,
        concurrency=concurrency,
        priority=priority,
        promote_after=promote_after,
        cost=cost,
        max_cost=max_cost,
        stream=stream,
        name=name,
    )
    # `capture_callsite` records nothing until the session has started.
    decorate = functools.partial(_decorate, settings, caller_frames(1))
    return decorate if fn is None else decorate(fn)


@overload
def streaming(
    **options: Unpack[_StreamingOptions],
) -> Callable[[Callable[..., Any]], Served[Any, Reader[Any]]]: ...
@overload
def streaming(
    fn: Callable[..., Any], /, **options: Unpack[_StreamingOptions]
) -> Served[Any, Reader[Any]]: ...
def streaming(
    fn: Callable[..., Any] | None = None,
    /,
    *,
    max_size: int = 32,
    max_queue: int | None = None,
    max_buffer: int = 64,
    on_leave: Callable[..., object] | None = None,
    priority: Callable[[Any], float] | None = None,
    promote_after: float = 1.0,
    cost: Callable[[list[Any]], float] | None = None,
    max_cost: float | None = None,
    stream: Stream | None = None,
    name: str | None = None,
) -> Any:
    """Turn one step over a list of requests into a function from one item to a stream of values.

    The step is called again and again while any `aioflow.serving.Request` is active. Requests join
    and leave between steps, up to `max_size` at a time. A step that raises fails the requests in it
    and drops what it emitted. A request with `max_buffer` unread values sits out steps, and keeps
    its slot, until its reader catches up.

    `on_leave(request)` is called once for each request that has been in a step, however it ends:
    between steps, where they run, and before its slot is given to another. It may be async, and for
    a method may take `self` first. If it raises, the caller gets that, or else the next drain does.
    Ops that it issues are not waited for, so their failures go to the next drain.

    A drain, a reset or a normal exit waits until each request has finished or paused for its
    reader. Exit then cancels the paused ones.

    A call returns an `aioflow.serving.Reader`. The other options, and where the function runs, are
    as for `af.batched`; `cost` sees the items of all the requests that would be active together.
    """
    settings = checked(
        "streaming",
        max_size=max_size,
        max_queue=max_queue,
        max_buffer=max_buffer,
        on_leave=on_leave,
        priority=priority,
        promote_after=promote_after,
        cost=cost,
        max_cost=max_cost,
        stream=stream,
        name=name,
    )
    decorate = functools.partial(_decorate, settings, caller_frames(1))
    return decorate if fn is None else decorate(fn)


def _decorate(settings: Settings, origin: Callsite, fn: Any) -> Any:
    if isinstance(fn, (staticmethod, classmethod)):
        return type(fn)(_decorate(settings, origin, fn.__func__))
    definition = _define(settings.kind, fn, origin)
    service = (Batcher if settings.kind == "batched" else Streamer)(definition, settings)
    wrapper: Any = service.wrapper(is_method=definition.is_method)
    if not definition.is_method and not inspect.isfunction(fn):
        wrapper = _Copyable(wrapper)
        wrapper._service = service  # noqa: SLF001
    wrapper.stats, wrapper.configure = service.stats, service.configure
    # `updated=()`: do not copy the `__dict__` of a callable model, as the copy would go stale.
    return functools.update_wrapper(wrapper, fn, updated=())


def _define(kind: str, fn: Any, origin: Callsite) -> Definition:
    if not callable(fn):
        raise TypeError(
            f"{kind}: expected a function, not {fn!r}; options go by keyword, "
            f"as in @af.{kind}(max_size=32)"
        )
    name, inner = signatures.name_of(fn), signatures.unwrapped(fn)
    is_generator = inspect.isgeneratorfunction(inner) or inspect.isasyncgenfunction(inner)
    if kind == "streaming" and is_generator:
        raise TypeError(
            f"streaming: {name} is a generator; have it run one step and call request.emit(value), "
            "or give a generator for one request to af.iterate"
        )
    if inspect.isasyncgenfunction(inner):
        raise TypeError(
            f"batched: {name} is an async generator; return a list of results instead, "
            "or use @af.streaming to give each caller many values"
        )
    is_method = signatures.is_method(kind, fn, name)
    return Definition(fn, name, origin, signatures.is_async(fn), is_method)


class _Copyable(functools.partial[Any]):
    """A decorated bound method or callable object, which is deep-copied along with its model.

    `copy` and `pickle` never look inside a function. As a partial, this still passes
    `inspect.iscoroutinefunction`, by which web frameworks decide to await it.
    """

    _service: Service

    def __get__(self, instance: object, owner: type | None = None) -> Self:
        return self

    def __copy__(self) -> Self:
        return self

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        service, settings = self._service, self._service.settings
        options = {
            each: getattr(settings, each) for each in ("key", "priority", "cost", "on_leave")
        }
        fn, options = copy.deepcopy((service.function, options), memo)
        if id(self) in memo:  # the model holds this object
            return memo[id(self)]
        return _decorate(dataclasses.replace(settings, **options), service.origin, fn)

    def __reduce__(self) -> Any:
        service, settings = self._service, self._service.settings
        if name := global_name(self):
            return name
        if settings.stream is not None:
            raise TypeError(
                f"cannot pickle {settings.kind} {service.name}, since its stream belongs to this "
                "process; leave it out in __getstate__ and make it again in __setstate__"
            )
        # Copy the settings: `key` may refer back to this object, and find them half unpickled.
        return _decorate, (dataclasses.replace(settings), [], service.function)

    def __repr__(self) -> str:
        return f"<{self._service.settings.kind} {self._service.name}>"
