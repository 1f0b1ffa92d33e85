"""`af.batched`: from a function of a list to an async function of one item."""

from __future__ import annotations

import copy
import dataclasses
import functools
import inspect
from collections.abc import Callable, Coroutine, Hashable, Iterable
from typing import Any, Protocol, Self, TypeVar, overload

from aioflow._platform import caller_frames
from aioflow._platform.pickling import global_name
from aioflow.runtime import Callsite, Stream
from aioflow.serving import settings
from aioflow.serving.batcher import Batcher
from aioflow.serving.running import Work

Item = TypeVar("Item")
Owner = TypeVar("Owner")
Result = TypeVar("Result")
Later = Coroutine[Any, Any, Result]
Results = list[Result] | Later[list[Result]]


class Decorator(Protocol):
    @overload
    def __call__(
        self, fn: Callable[[list[Item]], Results[Result]], /
    ) -> Callable[[Item], Later[Result]]: ...
    @overload
    def __call__(
        self, fn: Callable[[Owner, list[Item]], Results[Result]], /
    ) -> Callable[[Owner, Item], Later[Result]]: ...
    @overload
    def __call__(self, fn: Callable[..., Any], /) -> Callable[..., Later[Any]]: ...


@overload
def batched(
    *,
    max_size: int = ...,
    max_wait: float = ...,
    max_queue: int | None = ...,
    key: Callable[[Any], Hashable] | None = ...,
    pad_to: Iterable[int] | None = ...,
    retry: bool = ...,
    stream: Stream | None = ...,
) -> Decorator: ...
@overload
def batched(
    fn: Callable[..., Any],
    /,
    *,
    max_size: int = ...,
    max_wait: float = ...,
    max_queue: int | None = ...,
    key: Callable[[Any], Hashable] | None = ...,
    pad_to: Iterable[int] | None = ...,
    retry: bool = ...,
    stream: Stream | None = ...,
) -> Callable[..., Later[Any]]: ...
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
    stream: Stream | None = None,
) -> Any:
    """Turn a function from a list of items to as many results into an async function of one item.

    A batch goes when it has `max_size` items or its oldest has waited `max_wait` seconds. One runs
    at a time, and the next forms meanwhile. With `max_queue` items waiting, a call raises
    `af.Overloaded`. Only items with equal `key(item)` share a batch. `pad_to` lists the sizes that
    the function may see besides `max_size`. A batch that fails is run again in halves, until only
    the items at fault fail; give `retry=False` if the function has side effects.

    A plain function runs on the session's pool and an async one on its callers' loop, unless
    `stream` names another place. A caller that is cancelled leaves at once and harms no other.
    """
    chosen = settings.checked(max_size, max_wait, max_queue, key, pad_to, retry, stream)
    made_at = caller_frames(1)  # `capture_callsite` records nothing until the session has started
    decorate = functools.partial(_decorate, chosen, made_at)
    return decorate if fn is None else decorate(fn)


def _decorate(chosen: settings.Settings, made_at: Callsite, fn: Any) -> Any:
    if isinstance(fn, (staticmethod, classmethod)):
        return type(fn)(_decorate(chosen, made_at, fn.__func__))
    if not callable(fn):
        raise TypeError(
            f"batched: expected a function, not {fn!r}; options go by keyword, "
            "as in @af.batched(max_size=32)"
        )
    inner = fn
    while isinstance(inner, functools.partial):
        inner = inner.func
    name = getattr(inner, "__qualname__", type(inner).__name__).rpartition("<locals>.")[2]
    if inspect.isasyncgenfunction(inner):
        raise TypeError(f"batched: {name} is an async generator; return a list of results instead")
    is_async = any(map(inspect.iscoroutinefunction, (inner, type(inner).__call__)))
    work = Work(fn, name, made_at, chosen)
    request = Batcher(work, is_async=is_async).request

    async def function(item: Any, /) -> Any:
        return await request((), item)

    async def method(self: Any, item: Any, /) -> Any:
        return await request((self,), item)

    wrapper: Any = method if _is_method(fn, name) else function
    if wrapper is function and not inspect.isfunction(fn):
        wrapper = _Copyable(wrapper)
        wrapper._work = work  # noqa: SLF001
    # A model's attributes stay its own: copies of them would go stale.
    return functools.update_wrapper(wrapper, fn, updated=())


class _Copyable(functools.partial[Any]):
    """A batched bound method or callable object, which goes with a copy of its model.

    `copy` and `pickle` never look inside a function. As a partial, this still passes
    `inspect.iscoroutinefunction`, by which web frameworks decide to await it.
    """

    _work: Work

    def __get__(self, instance: object, owner: type | None = None) -> Self:
        return self

    def __copy__(self) -> Self:
        return self

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        work = self._work
        fn, key = copy.deepcopy((work.function, work.settings.key), memo)
        if id(self) in memo:  # the model holds this object
            return memo[id(self)]
        return _decorate(dataclasses.replace(work.settings, key=key), work.origin, fn)

    def __reduce__(self) -> Any:
        work = self._work
        if name := global_name(self):
            return name
        if work.settings.stream is not None:
            raise TypeError(
                f"cannot pickle batched {work.name}, since its stream belongs to this process; "
                "leave it out in __getstate__ and make it again in __setstate__"
            )
        return _decorate, (work.settings, [], work.function)

    def __repr__(self) -> str:
        return f"<batched {self._work.name}>"


def _is_method(fn: Callable[..., Any], name: str) -> bool:
    try:
        signature = inspect.signature(fn)
    except (TypeError, ValueError):  # a built-in
        return False
    takes_self = next(iter(signature.parameters), None) in ("self", "cls")
    if not takes_self and _accepts(signature, 1):
        return False
    if (takes_self or "." in name) and _accepts(signature, 2):
        return True
    raise TypeError(
        f"batched: {name}{signature} must take one list of items, after `self` if it is a method; "
        "put what differs between calls into the item, as a tuple"
    )


def _accepts(signature: inspect.Signature, count: int) -> bool:
    try:
        signature.bind(*[None] * count)
    except TypeError:
        return False
    return True
