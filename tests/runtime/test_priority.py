"""Among ready work lower goes first, and what urgent work waits for becomes as urgent."""

import pytest

import aioflow as af


@pytest.fixture(params=["stream", "pool"])
def submit(request, aioflow_session, gate):
    """Queues a named call behind the gate; `submit.order()` lets all run."""
    af.configure(cores=1)
    stream, ran = af.Stream() if request.param == "stream" else None, []
    gate.hold(stream=stream)

    def submit(name, **options):
        return af.submit(ran.append, name, stream=stream, **options)

    def order():
        gate.open()
        af.synchronize()
        return "".join(ran)

    submit.order = order
    return submit


def test_lower_goes_first_and_equals_keep_their_order(submit):
    for name, priority in zip("abcdefg", [1, 0, -1, 0.5, 0, -1, -2.5], strict=True):
        submit(name, priority=priority)
    assert submit.order() == "gcfbeda"


def test_what_it_waits_for_inherits_it_and_program_order_holds(submit):
    shared = af.Resource()
    submit("a")
    first = submit("b", priority=5)
    submit("c", reads=first, writes=shared)
    submit("d", priority=9)
    submit("e", writes=shared, priority=-1)
    assert submit.order() == "bcead"


def test_usual_work_promotes_the_background_work_that_it_needs(submit):
    submit("a", priority=1)
    needed = submit("b", priority=2)
    submit("c", reads=needed)
    assert submit.order() == "bca"


def test_a_chain_gives_way_to_more_urgent_work(submit):
    first = submit("a", priority=-1)
    submit("b", reads=first, priority=1)
    submit("c")
    assert submit.order() == "acb"


def test_a_running_function_passes_it_to_what_it_issues_and_awaits(submit):
    submit("a")
    older = submit("b")

    def urgent():
        submit("c")
        with pytest.raises(TimeoutError):
            older.result(0.001)

    af.submit(urgent, stream=af.Stream(), priority=-1).result()
    assert submit.order() == "bca"


@pytest.mark.parametrize("bad", ["high", None, float("nan"), float("inf")])
def test_it_is_a_finite_number(bad):
    with pytest.raises((TypeError, ValueError), match="submit: priority must be"):
        af.submit(int, priority=bad)
