"""A short run of the soak. `python tools/bench batched_soak` is the full one."""

import gc

from aioflow.serving.core.calls import Call
from aioflow.serving.core.dispatcher import Task
from tests.serving.soak import soak


async def test_no_answer_is_wrong_lost_or_crossed_and_nothing_is_left():
    counts = await soak(6000)
    assert (counts["wrong"], counts["lost"], counts.total()) == (0, 0, 6000)
    assert counts["answered"] > 3000 and counts["cancelled"] > 300 and counts["bad"]
    gc.collect()
    assert not [each for each in gc.get_objects() if issubclass(type(each), (Call, Task))]
