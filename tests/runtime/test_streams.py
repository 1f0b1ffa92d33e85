import asyncio
import concurrent.futures
import copy
import gc
import pickle
import threading

import pytest

import aioflow as af
from tests.support import LIMIT, run_python


def thread_of(**options):
    return af.submit(threading.current_thread, **options).result()


async def test_the_current_stream_belongs_to_one_task():
    streams = [af.Stream(name="left"), af.Stream(name="right")]

    async def names(stream):
        with stream:
            await asyncio.sleep(0)
            with streams[0]:
                inner = thread_of().name
            return inner, thread_of().name

    left, right = await asyncio.gather(*map(names, streams))
    assert "left" in left[1] and "left" in right[0] and "right" in right[1]
    assert "cpu" in thread_of().name


def test_tiny_ops_run_on_a_named_stream(gate):
    stream, ones = af.Stream(), af.ones(2)
    assert "pending" not in repr(ones + ones)
    gate.hold(stream=stream)
    with stream:
        assert "pending" in repr(ones + ones)
    gate.open()


def test_a_stream_starts_on_first_use_and_ends_on_close(aioflow_session):
    stream = af.Stream()
    assert aioflow_session.stats().threads == 0
    thread = thread_of(stream=stream)
    stream.close()
    assert not thread.is_alive() and aioflow_session.stats().streams == 0
    with pytest.raises(af.ClosedError):
        af.submit(int, stream=stream)


@pytest.mark.parametrize("how", ["close", "drop"])
def test_queued_work_finishes_before_the_thread_ends(gate, how):
    stream = af.Stream()
    queued = af.submit(lambda _: threading.current_thread(), gate.hold(), stream=stream)
    if how == "close":
        stream.close()
    del stream
    gate.open()
    queued.result().join(LIMIT)
    assert not queued.result().is_alive()


def test_a_stream_used_as_a_context_is_freed_when_dropped():
    with af.Stream():
        instruction = af.submit(threading.current_thread)
    instruction.result().join(LIMIT)
    assert not instruction.result().is_alive()


def test_ten_thousand_streams_hit_no_limit(aioflow_session):
    af.configure(max_threads=8)
    for count in range(10_000):
        last = af.submit(threading.current_thread, stream=af.Stream())
        if count % 1000 == 0:
            aioflow_session.reset()
    assert int(last.result().name.rsplit("-")[-1]) < 8


def test_issuers_that_compete_for_slots_all_get_one(aioflow_session):
    af.configure(max_threads=4)  # each issuer holds one stream at a time

    def issue(_):
        return sum(
            each.result() for each in [af.submit(int, 1, stream=af.Stream()) for _ in range(50)]
        )

    with concurrent.futures.ThreadPoolExecutor(4) as issuers:
        assert list(issuers.map(issue, range(4))) == [50] * 4


def test_the_thread_limit_names_the_owners():
    af.configure(max_threads=3)
    streams = [af.Stream(name="hoarded") for _ in range(4)]
    for stream in streams[:3]:
        af.submit(int, stream=stream)
    with pytest.raises(af.ThreadLimitError, match=rf"3 x stream 'hoarded' made at {__file__}:\d+"):
        af.submit(int, stream=streams[3])
    cycle = [streams.pop(0)]
    cycle.append(cycle)
    gc.disable()
    try:
        del cycle
        assert af.submit(int, stream=streams[-1]).result() == 0
    finally:
        gc.enable()


def test_a_thread_that_the_system_refuses_fails_the_work(monkeypatch):
    def refuse(thread):
        raise RuntimeError("can't start new thread")

    with monkeypatch.context() as patch:
        patch.setattr(threading.Thread, "start", refuse)
        with pytest.raises(af.ThreadLimitError, match="can't start new thread"):
            af.submit(int).result(LIMIT)
    assert af.submit(int).result(LIMIT) == 0


def test_stopping_a_streams_loop_does_not_end_it():
    stream = af.Stream()
    af.submit(lambda: asyncio.get_running_loop().stop(), stream=stream).result()
    assert af.submit(asyncio.sleep, 0.001, "alive", stream=stream).result(LIMIT) == "alive"


@pytest.mark.parametrize("free", [0, 2, 3, 4, 7, 9, 10])
def test_too_few_descriptors_for_a_loop_is_an_error_that_passes(free):
    result = run_python(
        """
        import resource
        resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
        stream, taken = af.Stream(), []
        try:
            while True:
                taken.append(os.dup(0))
        except OSError:
            for _ in range(int(sys.argv[1])):
                os.close(taken.pop())
        try:
            print(af.submit(int, stream=stream).result())
        except af.ThreadLimitError as error:
            print("Too many open files" in str(error))
        for descriptor in taken:
            os.close(descriptor)
        print(af.submit(int, stream=stream).result())
        """,
        free,
    )
    assert result.returncode == 0, result.stderr
    # A loop needs ten. The control socket's thread may hold some while it starts, then free them.
    assert result.stdout.split() in (["True", "0"], ["0", "0"] if free >= 7 else None)


class File(af.Resource):
    pass


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda each: pickle.loads(pickle.dumps(each))])
def test_a_copy_of_a_resource_is_another_with_nothing_pending(gate, clone):
    file = File("log")
    file.path = "a.txt"
    gate.hold(file)
    other = clone(file)
    assert (other.name, other.path) == ("log", "a.txt")
    assert af.submit(int, writes=[other]).result(LIMIT) == 0


def test_a_resource_may_choose_its_own_state():
    class Log(af.Resource):
        def __getstate__(self):
            return {"name": "chosen"}

    assert copy.deepcopy(Log()).name == "chosen"


def test_a_copy_of_a_model_shares_its_stream():
    stream = af.Stream()
    assert copy.deepcopy({"stream": stream})["stream"] is stream is copy.copy(stream)
