"""`@af.graph`, and the object that it makes of a function."""

from __future__ import annotations

import copy
import functools
import inspect
import weakref
from collections.abc import Callable
from types import MethodType
from typing import Any, Concatenate, Generic, ParamSpec, Self, TypeVar, overload

from aioflow._platform.pickling import global_name
from aioflow.graphs import explain
from aioflow.graphs.cache import Cache
from aioflow.runtime import capture_callsite, get_options, type_name
from aioflow.tensor import tracer

Params = ParamSpec("Params")
Bound = ParamSpec("Bound")
Result = TypeVar("Result")

_CACHE_SIZE = 32


class Graph(Generic[Params, Result]):
    """A function of tensors that is traced once for each signature, then replayed.

    Made by `@af.graph`. As a method, it is a separate graph for each instance.
    """

    def __init__(
        self,
        function: Callable[Params, Result],
        /,
        *,
        name: str | None = None,
        cache_size: int = _CACHE_SIZE,
    ) -> None:
        if not callable(function):
            raise TypeError(f"graph: expected a function, not {type_name(function)}")
        if inspect.iscoroutinefunction(function) or inspect.isasyncgenfunction(function):
            raise TypeError("graph: expected a plain function; await its results outside it")
        if inspect.isgeneratorfunction(function):
            raise TypeError("graph: expected a plain function, not a generator")
        _check_options(name, cache_size)
        functools.update_wrapper(self, function, updated=())
        get_options()
        name = name or getattr(function, "__name__", type(function).__name__)
        self._function: Callable[..., Any] = function
        self._cache = Cache(name, cache_size, capture_callsite())
        self._instances: dict[int, tuple[weakref.ref[Any], Cache]] = {}

    def __call__(self, /, *args: Params.args, **keywords: Params.kwargs) -> Result:
        """Start the function's work and return its tensors at once."""
        return self._cache.call(self._function, args, keywords)  # type: ignore[no-any-return]

    def warmup(self, /, *args: Params.args, **keywords: Params.kwargs) -> None:
        """Trace and compile for arguments like these, which blocks. No op runs."""
        if tracer.get() is None:
            self._cache.find(self._function, args, keywords)[0].compile()

    def explain(self, /, *args: Any, **keywords: Any) -> str:
        """The regions, streams and bytes of every signature so far, or of these arguments."""
        cache = self._cache
        if args or keywords:
            programs = [cache.find(self._function, args, keywords)[0]]
        else:
            programs = list(cache.programs.values())
        if not programs:
            state = "closed" if cache.closed else "not traced yet: call it, or its warmup"
            return f"graph {cache.name!r} is {state}"
        return "\n\n".join(map(explain.describe, programs))

    def close(self) -> None:
        """Take no more calls, and free the threads and buffers once those in flight have ended.

        It does not wait for them. Dropping the last reference does the same.
        """
        for _, cache in list(self._instances.values()):
            cache.close()
        self._cache.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @overload
    def __get__(self, instance: None, owner: type | None = None) -> Self: ...
    @overload
    def __get__(
        self: Graph[Concatenate[Any, Bound], Result], instance: object, owner: type | None = None
    ) -> Graph[Bound, Result]: ...
    def __get__(self, instance: object, owner: type | None = None) -> Any:
        if instance is None or not inspect.isfunction(self._function):
            return self
        bound: Graph[Any, Any] = object.__new__(Graph)
        vars(bound).update(vars(self))
        bound._function = vars(bound)["__wrapped__"] = MethodType(self._function, instance)
        bound._cache, bound._instances = self._cache_of(instance), {}
        return bound

    def __copy__(self) -> Self:
        return self

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        """A graph of a method goes with the copy of its instance, and is traced anew."""
        function = copy.deepcopy(self._function, memo)
        if id(self) in memo:  # the instance holds this graph
            return memo[id(self)]
        cache = self._cache
        return self if function is self._function else _remade(function, cache.name, cache.size)

    def __reduce__(self) -> Any:
        cache = self._cache
        return global_name(self) or (_remade, (self._function, cache.name, cache.size))

    def __repr__(self) -> str:
        cache = self._cache
        state = "closed" if cache.closed else f"with {len(cache.programs)} signature(s)"
        return f"<Graph {cache.name!r} {state}>"

    def _cache_of(self, instance: object) -> Cache:
        """Kept beside the instance, not in it, so that copying or pickling one is unaffected."""
        key, instances, own = id(instance), self._instances, self._cache
        if own.closed:
            return own
        if key not in instances:
            try:
                alive = weakref.ref(instance, lambda _: instances.pop(key, None))
            except TypeError:
                raise TypeError(
                    f"{own.name}: a class with a graph for a method needs '__weakref__' among "
                    "its __slots__"
                ) from None
            instances.setdefault(key, (alive, Cache(own.name, own.size, own.origin)))
        return instances[key][1]


@overload
def graph(
    function: Callable[Params, Result], /, *, name: str | None = None, cache_size: int = ...
) -> Graph[Params, Result]: ...
@overload
def graph(
    *, name: str | None = None, cache_size: int = ...
) -> Callable[[Callable[Params, Result]], Graph[Params, Result]]: ...
def graph(
    function: Callable[..., Any] | None = None,
    /,
    *,
    name: str | None = None,
    cache_size: int = _CACHE_SIZE,
) -> Any:
    """Compile a function of tensors: trace it, fuse its ops and replay it on streams of its own.

    It is traced for each new signature: the shapes, dtypes and devices of its tensors, and the
    values of its other arguments. The `cache_size` signatures used last are kept.
    """
    if function is None:
        _check_options(name, cache_size)
        return functools.partial(Graph, name=name, cache_size=cache_size)
    return Graph(function, name=name, cache_size=cache_size)


def _remade(function: Callable[..., Any], name: str, cache_size: int) -> Graph[Any, Any]:
    return Graph(function, name=name, cache_size=cache_size)


def _check_options(name: object, cache_size: object) -> None:
    if name is not None and not isinstance(name, str):
        raise TypeError(f"graph: name must be a string, not {type_name(name)}")
    if type(cache_size) is not int or cache_size < 1:
        raise ValueError(f"graph: cache_size must be a whole number, 1 or more, not {cache_size!r}")
