import asyncio
import itertools
import weakref

import pytest

import aioflow as af
from aioflow import devices
from aioflow.monitor.trace import chrome, recorder
from aioflow.runtime import hooks
from tests.monitor.timeline import Timeline
from tests.support import Gate, boom, run_python

pytestmark = pytest.mark.usefixtures("aioflow_session")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "trace.json"


def test_streams_get_tracks_and_dependencies_get_arrows(path, gate):
    left, right, file = af.Stream(name="left"), af.Stream(name='ri"ght\x1b'), af.Resource()
    af.submit(int, name="before").result()
    with af.trace_to(path):
        source = af.submit(int, stream=left, name="source")
        source.result()  # the arrow is drawn even though nothing has to wait
        af.submit(str, source, writes=[file], stream=right, name="write").result()
        af.submit(gate, reads=[file], stream=left, name="read")
        af.submit(int, writes=[file], stream=right, name="rewrite")
        gate.open()
        with left:
            af.tanh(af.full(3, 1.0))
    af.submit(int, name="after").result()
    timeline = Timeline(path)
    assert {name: span["track"] for name, span in timeline.named.items()} == {
        **dict.fromkeys(["source", "read", "full", "tanh"], "left"),
        **dict.fromkeys(["write", "rewrite"], 'ri"ght\x1b'),
    }
    assert timeline.arrows == [
        ("full", "tanh"),
        ("read", "rewrite"),
        ("source", "write"),
        ("write", "read"),
        ("write", "rewrite"),
    ]
    file, line = timeline.named["source"]["args"]["issued_at"].rsplit(":", 1)
    with open(file) as source_code:
        assert 'name="source"' in source_code.readlines()[int(line) - 1]
    assert hooks.tracer is None and not timeline.file["otherData"]["truncated"]


async def test_coroutines_that_overlap_get_rows_of_their_own(path):
    async def meet(barrier):
        await barrier.wait()

    async with af.trace_to(path):
        barrier = asyncio.Barrier(3)
        await asyncio.gather(*[af.submit(meet, barrier) for _ in range(3)])
        af.submit(asyncio.sleep, 0.01)
    spans = Timeline(path).spans
    assert [(span["name"], span["args"]["status"]) for span in spans][3:] == [("sleep", "ok")]
    assert {span["track"] for span in spans} == {f"coroutines (tasks {n})" for n in (1, 2, 3)}


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
def test_a_block_that_fails_leaves_a_trace_with_what_was_running(path, gate, error):
    with pytest.raises(error), af.trace_to(path):
        with pytest.raises(ValueError):
            af.submit(boom).result()
        gate.hold(name="stuck")
        raise error
    gate.open()
    statuses = {name: span["args"]["status"] for name, span in Timeline(path).named.items()}
    assert statuses == {"boom": "failed", "stuck": "unfinished"}


def test_work_that_needs_what_follows_the_block_is_no_deadlock(path, gate):
    af.configure(stall_timeout=0.01)
    with af.trace_to(path):
        gate.hold(name="server")
    gate.open()
    assert Timeline(path).named["server"]["args"]["status"] == "unfinished"


def test_only_the_latest_instructions_are_kept_and_no_results(path, monkeypatch):
    monkeypatch.setattr(recorder, "MAX_SPANS", 10)
    with af.trace_to(path):
        last = af.submit(Gate)
        result = weakref.ref(last.result())
        for step in range(100):
            last = af.submit(id, last, name=str(step))
        last.result()
        af.session().reset()
        assert result() is None
    timeline = Timeline(path)
    assert list(timeline.named) == [str(step) for step in range(90, 100)]
    assert len(timeline.arrows) == 9 and timeline.file["otherData"]["truncated"]


def test_traces_nest_and_a_stream_keeps_its_track_across_a_reset(path, tmp_path):
    stream = af.Stream(name="mine")
    with af.trace_to(path):
        af.submit(int, stream=stream, name="first").result()
        af.session().reset()
        af.submit(int, name="pooled").result()
        with af.trace_to(tmp_path / "inner.json"):
            af.submit(int, stream=stream, name="second")
        af.submit(int, stream=stream, name="third")
    assert list(Timeline(tmp_path / "inner.json").named) == ["second"]
    spans = Timeline(path).named
    assert spans["first"]["tid"] == spans["third"]["tid"] != spans["pooled"]["tid"]


def test_ctrl_c_while_writing_leaves_valid_json(path, monkeypatch):
    def interrupted(*arguments, whole=chrome.events):
        yield from itertools.islice(whole(*arguments), 2)
        raise KeyboardInterrupt

    monkeypatch.setattr(chrome, "events", interrupted)
    with pytest.raises(KeyboardInterrupt), af.trace_to(path):
        af.submit(str, af.submit(int))
    assert list(Timeline(path).named) == ["int", "str"]


def test_an_empty_block_and_bad_paths(path):
    with af.trace_to(path) as trace:
        assert Timeline(path).spans == []  # what a process that is killed leaves
        with pytest.raises(RuntimeError, match="already recording"), trace:
            pass
    assert Timeline(path).spans == []
    with pytest.raises(TypeError, match="path of a file, not int"):
        af.trace_to(1)
    with pytest.raises(FileNotFoundError), af.trace_to(path.parent / "missing" / "trace.json"):
        pytest.fail("the work must not start")
    assert hooks.tracer is None


def test_exit_saves_an_open_trace_and_a_forked_child_does_not(path):
    done = run_python(
        """
        import warnings
        warnings.simplefilter("ignore", DeprecationWarning)
        af.trace_to(sys.argv[1]).__enter__()
        if os.fork() == 0:
            for _ in range(100):
                af.submit(int, name="child")
            sys.exit()
        os.wait()
        af.submit(int, name="parent")
        """,
        path,
    )
    assert (done.returncode, done.stderr) == (0, "")
    assert list(Timeline(path).named) == ["parent"]


def test_gpu_spans_come_from_events(path):
    if devices.cuda_problem():
        pytest.skip(devices.cuda_problem())
    with af.Stream("cuda", name="compute"):
        x = af.ones(1000, device="cuda")
        af.synchronize()
        with af.trace_to(path):
            af.sum(af.tanh(x))
    timeline = Timeline(path)
    on_device = [span for span in timeline.spans if span["cat"] == "gpu"]
    assert [(s["name"], s["track"]) for s in on_device] == [
        ("tanh", "compute (GPU)"),
        ("sum", "compute (GPU)"),
    ]
    assert on_device[0]["args"] == timeline.named["tanh"]["args"]
    assert timeline.arrows == [("tanh", "sum")]
