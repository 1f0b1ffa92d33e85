"""`aioflow.metrics.Collector`, as prometheus-client's own parsers read it."""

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


def test_a_scrape_starts_no_session_and_loads_no_numpy():
    done = run_python("""
        import prometheus_client
        from aioflow.runtime import state
        prometheus_client.REGISTRY.register(af.metrics.Collector())
        assert b"\\naioflow_instructions_pending 0.0\\n" in prometheus_client.generate_latest()
        print(state.started, threading.active_count(), "numpy" in sys.modules)
    """)
    assert (done.stdout, done.stderr) == ("False 1 False\n", "")


def test_without_prometheus_client_the_error_names_the_extra():
    done = run_python("""
        sys.modules["prometheus_client"] = None
        exec("from aioflow import *")
        print("only asking for it fails")
        import aioflow.metrics
    """)
    assert done.stdout == "only asking for it fails\n" and "the `metrics` extra" in done.stderr
