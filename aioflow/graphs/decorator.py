"""`@af.graph`, and the object that it makes of a function."""

from __future__ import annotations

import copy
import functools
import inspect
import weakref
from collections.abc import Callable, Sequence
from types import MethodType
from typing import Any, Concatenate, Generic, ParamSpec, Self, TypeVar, overload

from aioflow._platform.pickling import global_name
from aioflow.graphs import explain
from aioflow.graphs.buckets import Bucket, Bucketer
from aioflow.graphs.cache import Cache, Signature
from aioflow.graphs.execution.program import Program
from aioflow.runtime import capture_callsite, get_options, submit, type_name
from aioflow.tensor import tracer

Params = ParamSpec("Params")
Bound = ParamSpec("Bound")
Result = TypeVar("Result")
Buckets = Bucket | Sequence[Bucket]

_CACHE_SIZE = 32


class Graph(Generic[Params, Result]):
    """A function of tensors that is traced once for each signature, then replayed.

    Made by `@af.graph`. As a method, it is a separate graph for each instance.

    `copy.deepcopy` and `pickle` take `self.step = af.graph(self.forward)` along with its model: the
    copy gets a graph of its own method, and traces anew. `copy.copy` shares attributes, so there
    `step` stays bound to the original. `@af.graph` on the method suits all three. A lambda that
    closes over `self` is never copied, so pass the method itself.

    If a write to an `af.persistent` tensor fails, so do all the call's results. That does not cover
    a collective that writes it directly, or a call that runs as eager ops because its arguments
    alias; issue those inside an `af.scope`. A floating-point error that is raised inside a large
    fused region may leave that region's writes partly done.

    A failure in a replay spoils only what depends on it, or all the results of a large fused
    region. A call whose updated argument aliases another tensor runs as eager ops. NumPy arguments
    are copied.

    When a global, closure variable, attribute, item or method that it reads is rebound, it is
    traced again. Traces for four settings of such a flag are kept, and 16 retraces in a row warn.
    It does not notice changes to:

    - state behind library calls: `os.environ`, iterators, context variables, weak references
    - members of sets, the order of a dict, and non-tensor items of containers longer than 256
    - values that it only assigns or increments, or reads only in `__eq__`, `__hash__` or `__repr__`
    - a list of numbers that it appends to only under another name, which is taken for a log

    A brief call whose inputs are ready runs in the caller. The graph's threads start with the first
    call that is queued; once half of `max_threads` is in use, it shares the session's instead.
    Cancelling a scope cancels the parts of a call that have not started. `aioflow inspect sessions`
    lists live graphs, and exit closes them. Calling a closed graph raises `af.ClosedError`.
    """

    def __init__(
        self,
        function: Callable[Params, Result],
        /,
        *,
        name: str | None = None,
        cache_size: int = _CACHE_SIZE,
        buckets: Buckets = (),
    ) -> None:
        if not callable(function):
            raise TypeError(f"graph: expected a function, not {type_name(function)}")
        if inspect.iscoroutinefunction(function) or inspect.isasyncgenfunction(function):
            raise TypeError("graph: expected a plain function; await its results outside it")
        if inspect.isgeneratorfunction(function):
            raise TypeError("graph: expected a plain function, not a generator")
        _check_options(name, cache_size, buckets)
        functools.update_wrapper(self, function, updated=())
        get_options()
        name = name or getattr(function, "__name__", type(function).__name__)
        self._function: Callable[..., Any] = function
        self._cache = Cache(name, cache_size, capture_callsite(), bool(buckets))
        self._instances: dict[int, tuple[weakref.ref[Any], Cache]] = {}
        self._buckets = (buckets,) if isinstance(buckets, Bucket) else tuple(buckets)
        self._bucketer = Bucketer(name, function, self._buckets) if self._buckets else None
        self._is_bound = False

    def __call__(self, /, *args: Params.args, **keywords: Params.kwargs) -> Result:
        """Start the function's work and return its tensors at once."""
        if self._bucketer is None:
            return self._cache.call(self._function, args, keywords)  # type: ignore[no-any-return]
        padded, named, lengths = self._pad(args, keywords)
        result = self._cache.call(self._function, padded, named)
        return self._bucketer.trim(result, lengths)  # type: ignore[no-any-return]

    async def call_async(self, /, *args: Params.args, **keywords: Params.kwargs) -> Result:
        """Call it, but trace a new signature on a worker thread, which leaves the loop free.

        It returns what a call does, and does not wait for the values. The work takes its place in
        program order when this returns, so cancelling the wait means that none of it runs. While
        the function is traced, other tasks must not rebind what it reads.
        """
        cache, function = self._cache, self._function
        padded, named, lengths = self._pad(args, keywords)
        signature = Signature(cache.name, padded, named)

        def trace_and_compile() -> Program:
            program = cache.find(function, signature)
            program.executable()
            return program

        program = cache.lookup(function, signature)
        if program is None:
            program = await submit(trace_and_compile, name=f"trace {cache.name}")
        result = cache.run(program, signature, function, padded, named)
        return result if self._bucketer is None else self._bucketer.trim(result, lengths)  # type: ignore[no-any-return]

    def warmup(self, /, *args: Params.args, **keywords: Params.kwargs) -> None:
        """Trace and compile for arguments like these, which blocks. No op runs."""
        if tracer.get() is None:
            self._program_for(args, keywords).warm_up()

    def explain(self, /, *args: Any, **keywords: Any) -> str:
        """The regions, streams and bytes of every signature so far, or of these arguments."""
        cache = self._cache
        if args or keywords:
            programs = [self._program_for(args, keywords)]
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
        bound._is_bound = True
        return bound

    def __copy__(self) -> Self:
        return self

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        """A graph of a method goes with the copy of its instance, and is traced anew."""
        function = copy.deepcopy(self._function, memo)
        if id(self) in memo:  # the instance holds this graph
            return memo[id(self)]
        return self if function is self._function else _remade(function, *self._options())

    def __reduce__(self) -> Any:
        return global_name(self) or (_remade, (self._function, *self._options()))

    def __repr__(self) -> str:
        cache = self._cache
        state = "closed" if cache.closed else f"with {len(cache.programs)} signature(s)"
        return f"<Graph {cache.name!r} {state}>"

    def _options(self) -> tuple[str, int, Buckets]:
        return self._cache.name, self._cache.size, self._buckets

    def _pad(
        self, args: tuple[Any, ...], keywords: dict[str, Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any], list[int | None]]:
        if self._bucketer is None:
            return args, keywords, []
        return self._bucketer.pad(args, keywords, is_bound=self._is_bound)

    def _program_for(self, args: tuple[Any, ...], keywords: dict[str, Any]) -> Program:
        args, keywords, _ = self._pad(args, keywords)
        return self._cache.find(self._function, Signature(self._cache.name, args, keywords))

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
            instances.setdefault(key, (alive, Cache(own.name, own.size, own.callsite, own.pads)))
        return instances[key][1]


@overload
def graph(
    function: Callable[Params, Result],
    /,
    *,
    name: str | None = None,
    cache_size: int = ...,
    buckets: Buckets = (),
) -> Graph[Params, Result]: ...
@overload
def graph(
    *, name: str | None = None, cache_size: int = ..., buckets: Buckets = ()
) -> Callable[[Callable[Params, Result]], Graph[Params, Result]]: ...
def graph(
    function: Callable[..., Any] | None = None,
    /,
    *,
    name: str | None = None,
    cache_size: int = _CACHE_SIZE,
    buckets: Buckets = (),
) -> Any:
    """Compile a function of tensors: trace it, fuse its ops and replay it on streams of its own.

    It is traced for each new signature: the shapes, dtypes and devices of its tensors, and the
    values of its other arguments. The `cache_size` signatures used last are kept. `buckets` takes
    an `af.Bucket` for each length that grows, so that similar lengths share a signature.

    A graph of 100 ops or more is compiled on its own thread, unless it has collectives or spans
    devices; until that ends, its branches do not overlap. Compiling shares the GIL, and garbage
    collection pauses every thread.

    With the `native` extra, float16, complex numbers and transcendental functions other than a few
    such as `exp`, `log` and `tanh` stay with NumPy. So does everything under an `np.errstate` that
    raises. On a GPU, the CUDA graph leaves out cuBLAS, indexing by arrays, and kernels on arguments
    or results over 1 MiB.
    """
    if function is None:
        _check_options(name, cache_size, buckets)
        return functools.partial(Graph, name=name, cache_size=cache_size, buckets=buckets)
    return Graph(function, name=name, cache_size=cache_size, buckets=buckets)


def _remade(
    function: Callable[..., Any], name: str, cache_size: int, buckets: Buckets = ()
) -> Graph[Any, Any]:
    return Graph(function, name=name, cache_size=cache_size, buckets=buckets)


def _check_options(name: object, cache_size: object, buckets: object) -> None:
    if name is not None and not isinstance(name, str):
        raise TypeError(f"graph: name must be a string, not {type_name(name)}")
    if type(cache_size) is not int or cache_size < 1:
        raise ValueError(f"graph: cache_size must be a whole number, 1 or more, not {cache_size!r}")
    listed = buckets if isinstance(buckets, (list, tuple)) else [buckets]
    if not all(isinstance(each, Bucket) for each in listed):
        raise TypeError(f"graph: buckets must be an af.Bucket or a list of them, not {buckets!r}")
