"""Short soaks. `python tools/bench batched_soak streaming_soak` runs the full ones."""

import gc

from aioflow.serving.core.calls import Call
from aioflow.serving.core.dispatcher import Task
from tests.serving.models import until
from tests.serving.soak import soak, soak_streams


async def test_no_answer_is_wrong_lost_or_crossed_and_nothing_is_left():
    before = leftovers()
    counts = await soak(6000)
    assert (counts["wrong"], counts["lost"], counts.total()) == (0, 0, 6000)
    assert counts["answered"] > 3000 and counts["cancelled"] > 300 and counts["bad"]
    assert leftovers() <= before


async def test_no_streamed_value_is_wrong_lost_or_crossed_and_every_slot_is_freed():
    before = leftovers()
    counts, leaked = await soak_streams(2000)
    assert (counts["wrong"], counts["lost"], counts.total(), leaked) == (0, 0, 2000, 0)
    assert counts["finished"] > 1000 and counts["abandoned"] > 500 and counts["reset"]
    await until(lambda: leftovers() <= before)  # a thread may still be leaving the last step


def leftovers():
    gc.collect()
    return {each for each in gc.get_objects() if issubclass(type(each), (Call, Task))}
