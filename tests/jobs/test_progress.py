import re
import threading

import numpy as np
import pytest

from aioflow.jobs.progress import PlainLines, progress, set_display


@pytest.fixture
def lines(capsys):
    """The lines so far, without their times."""

    def lines():
        captured = capsys.readouterr()
        assert captured.out == ""
        return re.sub(r" \d+\.\ds", "", captured.err).splitlines()

    set_display(PlainLines(interval=3600))
    yield lines
    set_display(PlainLines())


def test_a_fast_loop_prints_only_its_start_and_end(lines):
    assert sum(progress(range(1000), label="add")) == 499_500
    assert lines() == ["add: 0/1000 (0%)", "add: 1000/1000 (100%)"]


def test_a_slow_loop_prints_as_it_goes(lines):
    set_display(PlainLines(interval=0))
    with progress(total=4, label="fit") as bar:
        bar.advance(loss=np.array(1 / 3), phase="warm")
        bar.show(loss=np.float32(0.25))
    bar.close()
    assert lines() == [
        "fit: 0/4 (0%)",
        "fit: 1/4 (25%) loss=0.3333 phase=warm",
        "fit: 1/4 (25%) loss=0.25 phase=warm",
        "fit: 1/4 (25%) loss=0.25 phase=warm",
    ]


def test_leaving_early_shows_how_far_it_came(lines):
    for number in progress(iter(range(10))):
        if number == 3:
            break
    assert lines() == ["progress: 0", "progress: 3"]


async def test_async_items(lines):
    async def letters():
        yield "a"
        yield "b"

    assert [letter async for letter in progress(letters(), total=2)] == ["a", "b"]
    assert lines()[-1] == "progress: 2/2 (100%)"


def test_threads_lose_no_steps(lines):
    with progress(total=0) as bar:
        threads = [
            threading.Thread(target=lambda: [bar.advance() for _ in range(5000)]) for _ in range(4)
        ]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    assert lines()[-1] == "progress: 20000/0"


def test_labels_and_metrics_cannot_drive_the_terminal(lines):
    with progress(label="\x1b[2J") as bar:
        bar.show(note="a\nb\x07")
    assert lines()[-1] == r"\x1b[2J: 0 note=a\nb\x07"


def test_misuse_is_explained(lines):
    with pytest.raises(TypeError, match="total=5"):
        progress(5)
    with pytest.raises(ValueError, match="total must be 0 or more"):
        progress(total=-1)
    with pytest.raises(TypeError, match="needs items"):
        list(progress(total=1))
