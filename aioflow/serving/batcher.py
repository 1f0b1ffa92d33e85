"""One batched function: lets requests into its lines, and out again if their callers give up."""

from __future__ import annotations

import asyncio
import weakref
from collections.abc import Hashable
from functools import partial
from typing import Any

from aioflow.runtime import (
    ClosedError,
    DeadlockError,
    IndirectWait,
    Node,
    Overloaded,
    change,
    current_node,
    get_options,
    hooks,
    is_closed,
    locate,
    locked,
    scheduler,
    type_name,
    unretired,
)
from aioflow.serving.line import Line
from aioflow.serving.requests import Request, ring
from aioflow.serving.results import tensors_in
from aioflow.serving.running import Work
from aioflow.serving.tally import Tally
from aioflow.serving.turn import Turn

_batchers: dict[weakref.ref[Batcher], None] = {}  # unlike a weak set, it is copied in one step


class Batcher:
    """Guarded by the session's lock.

    Each instance of a method has a line, and for a function that runs on its callers' loop so has
    each loop. A line lasts only while it has requests, so it keeps neither alive.
    """

    def __init__(self, work: Work, *, is_async: bool) -> None:
        self.work = work
        self.runs_on_callers_loop = is_async and work.settings.stream is None
        self.turns: dict[Hashable, Turn] = {}  # of each line
        self.tally = Tally()
        _batchers[weakref.ref(self, _batchers.pop)] = None

    async def request(self, owner: tuple[Any, ...], item: Any) -> Any:
        get_options()
        # Waited for here, a slow, spoilt or cancelled tensor is its own caller's trouble alone.
        for tensor in tensors_in(item):
            await tensor.ready()
        request = Request(owner, item, self._key(item))
        loop = request.bell.get_loop() if self.runs_on_callers_loop else None
        place = id(owner[0]) if owner else None, loop
        try:
            locked(partial(self._join, place, request)).start()
            if current_node() is None:
                await request.bell
            else:
                with IndirectWait(partial(self._serving, place), partial(ring, [request.bell])):
                    await request.bell
        except BaseException as error:
            self._leave(place, request, error)
            raise
        return request.outcome()

    def describe(self) -> dict[str, Any]:
        turns = list(self.turns.values())
        return {
            "name": self.work.name,
            "queued": sum(len(turn.line) for turn in turns),
            "running": sum(len(turn.unanswered) for turn in turns),
            **self.tally.describe(),
            "made_at": locate(self.work.origin),
        }

    def _serving(self, place: Hashable) -> list[Node]:
        return [] if (turn := self.turns.get(place)) is None else [turn.instruction]

    def _key(self, item: Any) -> Hashable:
        if self.work.settings.key is None:
            return None
        key = self.work.settings.key(item)
        try:
            hash(key)
        except TypeError:
            raise TypeError(
                f"{self.work.name}: key must give something hashable, such as a tuple, "
                f"not {type_name(key)}"
            ) from None
        return key

    def _join(self, place: Hashable, request: Request) -> Turn:
        settings, turn = self.work.settings, self.turns.get(place)
        if (caller := current_node()) is not None or is_closed():
            self._refuse_if_hopeless(turn, caller)
        if turn is None:
            turn = self.turns[place] = Turn(self, place, Line(settings.max_size))
        elif turn.is_cancelled:
            turn.turn_away(None)  # those before this one, if the turn has yet to notice
        line = turn.line
        if settings.max_queue is not None and len(line) >= settings.max_queue:
            self.tally.refused += 1
            raise Overloaded(
                f"{self.work.name} has {len(line):,} requests waiting, which is its max_queue; "
                "try again later"
            )
        request.root = scheduler.issued
        line.add(request)
        self.tally.requests += 1
        if line.has_full_batch:
            turn.wake()
        return turn

    def _refuse_if_hopeless(self, turn: Turn | None, caller: Any) -> None:
        name, caller = self.work.name, unretired(caller)
        if caller is None and is_closed():
            raise ClosedError(f"{name} was called after the session closed at exit")
        while caller is not None:
            if turn is not None and caller is turn.instruction:
                raise DeadlockError(
                    f"{name} calls itself, but its next batch waits for this one; "
                    f"call {name}.__wrapped__ with a list instead"
                )
            caller = caller.parent

    def _leave(self, place: Hashable, request: Request, why: BaseException) -> None:
        def leave() -> None:
            if (turn := self.turns.get(place)) is not None:
                turn.line.discard(request)
                if not turn.line:
                    turn.wake()
            self.tally.cancelled += isinstance(why, asyncio.CancelledError)

        change(leave)
        if isinstance(why, asyncio.CancelledError):
            if (on_leave := request.on_leave) is not None:
                on_leave()
        elif not isinstance(why, GeneratorExit) and (turn := self.turns.get(place)) is not None:
            turn.start()  # Ctrl-C may have come between making it and starting it


def _living() -> list[Batcher]:
    return [batcher for ref in list(_batchers) if (batcher := ref()) is not None]


def _forget_parents_requests() -> None:
    for batcher in _living():
        batcher.turns, batcher.tally = {}, Tally()


hooks.activities["batchers"] = lambda: [batcher.describe() for batcher in _living()]
hooks.forked.append(_forget_parents_requests)
