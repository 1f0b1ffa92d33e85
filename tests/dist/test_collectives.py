import inspect

import numpy as np
import pytest

import aioflow as af
from tests.dist import orderings, values
from tests.dist.ranks import assert_all_pass, play
from tests.support import REAL_GPU, run_python


def enough_gpus(count):
    if REAL_GPU and af.cuda.device_count() < count:
        pytest.skip(f"needs {count} GPUs")


@pytest.mark.parametrize("count", [2, 3])  # the fewest, and the fewest that split a tensor unevenly
def test_on_the_cpu(count):
    play(count, values, orderings)


def test_on_eight_ranks():
    source = """
        import asyncio
        from tests.dist import orderings, values

        async def main():
            await values.odd_sizes_and_scalars(rank, 8)
            await values.unequal_lengths(rank, 8)
            await values.objects(rank, 8)
            await values.messages_round_a_ring(rank, 8)
            await values.groups(rank, 8)
            await orderings.a_mismatch_names_every_line(rank, 8)
            for length in (1, 20_000):
                every = values.inputs(8, (8, length))
                values.same(await af.dist.reduce_scatter(every[rank]), every.sum(0)[rank, None])
                values.same(await af.dist.all_to_all(every[rank]), every[:, rank])
                values.same(await af.dist.broadcast(every[rank], 5), every[5])

        asyncio.run(main())
    """
    assert_all_pass(8, source)


def test_over_gloo():
    play(3, values, orderings, transport="gloo")


@pytest.mark.parametrize(("scenarios", "count"), [(values, 2), (orderings, 3)], ids=["2", "3"])
def test_on_gpus(scenarios, count):
    enough_gpus(count)
    play(count, scenarios, device="cuda")


@pytest.mark.parametrize(
    "scenario", [each for each in vars(values).values() if inspect.iscoroutinefunction(each)]
)
async def test_in_a_single_process(scenario, aioflow_device):
    await scenario(0, 1)


def test_as_if_on_two_machines():
    """MPICH then joins some ranks by its shared memory, and others by its network layer."""
    play(4, orderings, env={"MPIR_CVAR_NUM_CLIQUES": "2"})


def test_a_single_process_loads_no_mpi():
    done = run_python("""
        af.dist.barrier().result(), af.dist.send(af.ones(1), 0)
        print(af.dist.all_reduce(af.dist.recv(0)).item(), "mpi4py" in sys.modules)
    """)
    assert (done.stdout, done.stderr) == ("1.0 False\n", "")


def test_over_two_gibibytes():
    assert_all_pass(
        2,
        """
        size = (1 << 31) + 5
        array = np.zeros(size, np.uint8)
        marks = [0, 1 << 30, size - 1]
        array[marks] = rank + 1
        t = af.asarray(array, copy=False)
        af.dist.broadcast(t, 1, out=t)
        tail = t[-(65 << 20) :]  # a reduction goes in rounds of 64 MiB, whatever its size
        af.dist.all_reduce(tail, out=tail)
        af.synchronize()
        assert array[marks].tolist() == [2, 2, 4] and not array[1 : size - 1 : 4099].any()
        """,
    )


@pytest.mark.parametrize(
    ("call", "error", "text"),
    [
        (lambda t: af.dist.all_reduce(t, "avg"), ValueError, "op is one of sum, mean"),
        (lambda t: af.dist.all_reduce(t * 1j, "max"), TypeError, "complex numbers have no max"),
        (lambda t: af.dist.all_reduce(t, out=t[1:]), ValueError, r"is \(3,\) .* out is \(2,\)"),
        (lambda t: af.dist.all_reduce(t, out=np.ones(3)), TypeError, "out must be a tensor"),
        (lambda t: af.dist.all_reduce(t, out=af.broadcast_to(t[0], (3,))), ValueError, "read-only"),
        (lambda t: af.dist.all_reduce(t, key=1.5), TypeError, "a key is a string"),
        (lambda t: af.dist.all_reduce(t, group=[0]), TypeError, "must come from new_group"),
        (lambda t: af.dist.broadcast(t, 1), ValueError, "no rank 1 in a job of 1"),
        (lambda t: af.dist.send(t, "0"), TypeError, "a rank is an integer"),
        (lambda t: af.dist.all_to_all(t[0]), ValueError, "does not split evenly"),
        (lambda t: af.dist.new_group([0, 0]), ValueError, "different ranks"),
        (lambda t: af.dist.average_gradients([t > 0]), TypeError, "item 0 is bool"),
    ],
)
def test_bad_input(call, error, text):
    with pytest.raises(error, match=text):
        call(af.ones(3))
