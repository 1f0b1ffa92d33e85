"""`aioflow.metrics.Collector`, as prometheus-client's own parsers read it."""

import asyncio

import pytest
from prometheus_client import CollectorRegistry, generate_latest, parser
from prometheus_client.openmetrics import exposition as openmetrics
from prometheus_client.openmetrics import parser as strict_parser

import aioflow as af
from aioflow.metrics import Collector
from tests.support import run_python

pytestmark = pytest.mark.usefixtures("aioflow_session")

MIB = 1 << 20


class Scrape:
    def __init__(self):
        registry = CollectorRegistry()
        registry.register(Collector())
        # This parser refuses repeated series, bad names and inconsistent histograms.
        text = openmetrics.generate_latest(registry).decode()
        assert list(strict_parser.text_string_to_metric_families(text))
        text = generate_latest(registry).decode()
        self.families = list(parser.text_string_to_metric_families(text))

    def __call__(self, name, **labels):
        samples = [each for family in self.families for each in family.samples]
        (found,) = [
            each.value
            for each in samples
            if each.name == f"aioflow_{name}" and labels.items() <= each.labels.items()
        ]
        return found


def test_queues_and_streams(gate):
    stream, before = af.Stream(name="disk"), Scrape()
    af.submit(int, stream=stream).result()
    held = gate.hold(stream=stream)
    af.submit(int, stream=stream), af.submit(str, held, stream=stream)
    now = Scrape()
    figures = "pending ready running completed_total".split()  # noqa: SIM905
    labels = {"stream": "disk", "device": "cpu"}
    assert [now(f"stream_instructions_{each}", **labels) for each in figures] == [3, 1, 1, 1]
    assert now("stream_threads", **labels) == 1 and now("stream_busy_seconds_total", **labels) > 0
    assert now("instructions_pending") == 3 and now("threads") == af.session().stats().threads
    assert now("instructions_issued_total") - before("instructions_issued_total") == 4
    gate.open()
    af.session().reset()
    after = Scrape()
    assert after("instructions_pending") == 0
    assert after("resets_total") - before("resets_total") == 1


def test_busy_time_never_falls():
    stream, registry = af.Stream(name="settling"), CollectorRegistry()
    registry.register(Collector())
    af.submit(int, stream=stream).result()
    series = "aioflow_stream_busy_seconds_total", {"stream": "settling", "device": "cpu"}
    stream._queue.busy_seconds += 100
    first = registry.get_sample_value(*series)
    stream._queue.busy_seconds -= 100
    assert registry.get_sample_value(*series) >= first >= 100


def test_memory(gate):
    af.session().reset()
    before = Scrape()("memory_live_bytes", device="cpu")
    with af.Stream():  # what runs in the caller takes no memory from the cache
        t = af.ones(MIB, dtype=af.float32)
    af.synchronize()
    assert Scrape()("memory_live_bytes", device="cpu") == before + 4 * MIB
    reader = af.submit(gate, t)
    del t
    assert Scrape()("memory_pending_bytes") == 4 * MIB
    gate.open()
    reader.result()


async def test_batched_functions_and_their_histograms(gate):
    def make():
        @af.batched(max_size=3, max_wait=60, max_queue=3, name="metered")
        def double(items):
            gate()
            return [2 * each for each in items]

        return double

    double, twin = make(), make()
    assert Scrape()("serving_batch_size_count", function="metered") == 0
    running = asyncio.gather(*map(double, range(3)))
    await asyncio.to_thread(gate.wait_until_reached)
    queued = asyncio.gather(*map(double, range(3)))
    await asyncio.sleep(0)
    with pytest.raises(af.Overloaded):
        await double(9)
    scrape, labels = Scrape(), {"function": "metered", "kind": "batched"}
    figures = "queued running total refused_total failed_total".split()  # noqa: SIM905
    assert [scrape(f"serving_requests_{each}", **labels) for each in figures] == [3, 3, 6, 1, 0]
    gate.open()
    await asyncio.gather(running, queued, *map(twin, range(3)))
    scrape = Scrape()
    sizes = [scrape("serving_batch_size_bucket", le=le, **labels) for le in ("2.0", "4.0", "+Inf")]
    assert sizes == [0, 3, 3] and scrape("serving_batch_size_sum", **labels) == 9
    assert scrape("serving_wait_seconds_count", **labels) == 9
    assert scrape("serving_run_seconds_count", **labels) == 3
    total = double.stats().run_seconds.sum + twin.stats().run_seconds.sum
    assert scrape("serving_run_seconds_sum", **labels) == pytest.approx(total)


async def test_streaming_functions():
    @af.streaming(max_size=2, name="counted")
    def count(active):
        for request in active:
            request.emit(request.steps)
            if request.steps == 3:
                request.finish()

    assert [each async for each in count(None)] == [0, 1, 2, 3]
    scrape, labels = Scrape(), {"function": "counted", "kind": "streaming"}
    figures = "values_emitted_total batches_total run_seconds_count wait_seconds_count".split()  # noqa: SIM905
    assert [scrape(f"serving_{each}", **labels) for each in figures] == [4, 4, 4, 1]


def test_streams_that_share_an_awkward_name_make_one_series():
    streams = [af.Stream(name='a"\\\n\udc80é') for _ in range(2)]
    for stream in streams:
        af.submit(int, stream=stream).result()
    assert Scrape()("stream_instructions_completed_total", stream='a"\\\n\\udc80é') == 2


def test_a_registry_filters_by_name_and_refuses_a_second_collector():
    registry = CollectorRegistry()
    registry.register(Collector())
    (family,) = registry.restricted_registry(["aioflow_resets_total"]).collect()
    assert (family.name, family.type) == ("aioflow_resets", "counter")
    with pytest.raises(ValueError, match="Duplicated"):
        registry.register(Collector())


def test_a_scrape_starts_no_session():
    done = run_python("""
        import prometheus_client
        from aioflow.runtime import state
        prometheus_client.REGISTRY.register(af.metrics.Collector())
        assert b"\\naioflow_instructions_pending 0.0\\n" in prometheus_client.generate_latest()
        print(state.started, threading.active_count())
    """)
    assert (done.stdout, done.stderr) == ("False 1\n", "")


def test_without_prometheus_client_the_error_names_the_extra():
    done = run_python("""
        sys.modules["prometheus_client"] = None
        exec("from aioflow import *")
        print("only asking for it fails")
        import aioflow.metrics
    """)
    assert done.stdout == "only asking for it fails\n" and "the `metrics` extra" in done.stderr
