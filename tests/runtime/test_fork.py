import pickle
import subprocess
import sys
import textwrap

import numpy as np
import pytest

import aioflow as af
from tests.runtime.programs import outcome, run_script
from tests.support import LIMIT, boom, run_python

CHILDREN = """
import multiprocessing, warnings
warnings.filterwarnings("ignore", "This process .* is multi-threaded")
sys.stdout.reconfigure(line_buffering=True, write_through=False)

def compute(tensor):
    with af.Stream():
        result = af.sum(tensor * af.ones(20_000))
    af.submit(asyncio.sleep, 0, result).result()
    return result

def run_child(method, target, *args):
    child = multiprocessing.get_context(method).Process(target=target, args=args)
    child.start()
    child.join()
    return child.exitcode

def status_of(pid):
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
"""


def run_parent(folder, source, **options):
    return run_script(folder, CHILDREN + textwrap.dedent(source), **options)


@pytest.mark.parametrize("method", ["fork", "forkserver", "spawn"])
def test_children_of_a_busy_parent_work_and_end_in_order(tmp_path, method):
    done = run_parent(
        tmp_path,
        f"""
        def outlive():
            threading.main_thread().join()
            af.submit(print, af.submit(asyncio.sleep, 0.02, "from a thread"))

        def succeed(tensor):
            print(af.session().stats().pending, af.is_shutting_down(), compute(tensor).item())
            af.submit(lambda _: print("drained"), af.submit(until_exit))
            threading.Thread(target=outlive).start()
            sys.exit(5)

        def fail():
            af.submit(lambda: 1 / 0)
            af.session().reset()
            af.submit(print, "never", serve())
            raise LookupError

        if __name__ == "__main__":
            tensor, serving = af.full(20_000, 3.0), serve()
            tensor.numpy()
            print(run_child({method!r}, succeed, tensor), run_child({method!r}, fail))
            serving.cancel()
        """,
    )
    lines = ["0 False 60000.0", "drained", "from a thread", "cleaned up", "5 1", "cleaned up"]
    assert outcome(done)[:2] == (0, lines), done.stderr
    assert done.stderr.count("Traceback") == 2
    assert "\nLookupError\naioflow: nobody awaited 1 failed" in done.stderr


@pytest.mark.parametrize("method", ["fork", "forkserver", "spawn"])
def test_pools_send_tensors_both_ways(tmp_path, method):
    done = run_parent(
        tmp_path,
        f"""
        from concurrent.futures import ProcessPoolExecutor

        if __name__ == "__main__":
            context = multiprocessing.get_context({method!r})
            tensors = [af.full(20_000, number) for number in range(3)]
            af.synchronize()
            serving = serve()
            with context.Pool(1) as pool:
                print([each.item() for each in pool.map(compute, tensors)])
                pool.close()
                pool.join()
            with ProcessPoolExecutor(1, context) as executor:
                print([each.item() for each in executor.map(compute, tensors)])
            serving.cancel()
        """,
    )
    assert outcome(done) == (0, ["[0.0, 20000.0, 40000.0]"] * 2 + ["cleaned up"], "")


def test_a_forked_child_reads_what_was_finished_and_is_refused_the_rest(tmp_path):
    done = run_parent(
        tmp_path,
        """
        import pickle
        stream, opened = af.Stream(), threading.Event()
        finished, unfinished = af.full(100_000, 2.0), af.ones(100_000)
        af.submit(lambda: 1 / 0)  # the parent's to report
        af.session().reset()
        held = af.submit(opened.wait, reads=[finished], writes=[unfinished], stream=stream)
        later = unfinished + 1
        if not (pid := os.fork()):
            stats = af.session().stats()
            print(stats.threads, stats.streams, stats.pending, stats.pending_bytes)
            finished += 1
            print(af.submit(max, finished, stream=stream).result())
            for ask in (held.result, later.numpy, (later * 2).numpy, lambda: pickle.dumps(later)):
                try:
                    ask()
                except af.ForkError as error:
                    print(str(error).partition(";")[0])
            unfinished[...] = 7
            af.submit(lambda values, _: print(values[0]), unfinished, af.submit(until_exit))
            sys.exit(3)
        print(status_of(pid))
        opened.set()
        print(finished.numpy()[0], later.numpy()[0])
        """,
    )
    refused = [
        f"{name} had not finished when this process was forked" for name in ["wait"] + ["add"] * 3
    ]
    assert outcome(done)[:2] == (0, ["0 0 0 0", "3.0", *refused, "7.0", "3", "2.0 2.0"])
    assert done.stderr.count("nobody awaited") == 1


def test_a_forked_child_cancels_after_its_own_exception_only(tmp_path):
    done = run_parent(
        tmp_path,
        """
        sys.last_value = ValueError("as a test runner or a prompt leaves behind")
        if not (pid := os.fork()):
            af.submit(print, af.submit(asyncio.sleep, 0.02, "drained"))
            sys.exit()
        print(status_of(pid))
        if not (pid := os.fork()):
            af.submit(print, "never", serve())
            raise LookupError
        print(status_of(pid))
        """,
    )
    assert outcome(done)[:2] == (0, ["drained", "0", "cleaned up", "1"])
    assert done.stderr.count("Traceback") == 1


def test_a_child_forked_from_a_stream_ends_with_that_instruction(tmp_path):
    done = run_parent(
        tmp_path,
        """
        def work():
            af.submit(print, compute(2))

        def fork_then(ending):
            if pid := os.fork():
                return status_of(pid)
            work()
            ending()

        async def fork_in_coroutine(ending):
            return fork_then(ending)

        def fail():
            af.synchronize()
            raise LookupError

        for stream in (None, af.Stream()):
            log = af.Resource()
            statuses = [af.submit(run_child, "fork", work, writes=[log], stream=stream)] + [
                af.submit(fork, ending, writes=[log], stream=stream)
                for fork in (fork_then, fork_in_coroutine)
                for ending in (int, lambda: sys.exit(6), fail)
            ]
            print([each.result() for each in statuses])
        """,
    )
    assert outcome(done)[:2] == (0, (["40000.0"] * 7 + ["[0, 0, 6, 1, 0, 6, 1]"]) * 2)
    assert done.stderr.count("Traceback") == done.stderr.count("\nLookupError\n") == 4


def test_a_child_forked_from_another_thread_ends_with_that_thread(tmp_path):
    done = run_parent(
        tmp_path,
        """
        def fork():
            if pid := os.fork():
                print(status_of(pid))
            else:
                af.submit(print, compute(2), af.submit(until_exit))

        thread = threading.Thread(target=fork)
        thread.start()
        thread.join()
        """,
    )
    assert outcome(done) == (0, ["40000.0 None", "0"], "")


def test_forking_during_large_products_and_first_uses(tmp_path):
    done = run_parent(
        tmp_path,
        """
        def multiply(size):
            matrix = af.ones((size, size)) + 0 * af.random.normal((size, size))
            return af.max(matrix @ matrix)

        def check():
            assert multiply(300).item() == 300

        af.configure(cores=2)
        products, statuses = [], []
        for _ in range(10):
            products += [multiply(700) for _ in range(3)]
            statuses.append(run_child("fork", check))
        print(set(statuses), {product.item() for product in products})
        """,
    )
    assert outcome(done) == (0, ["{0} {700.0}"], "")


def test_a_fork_waits_for_a_stream_that_holds_a_lock_the_child_needs(tmp_path):
    done = run_parent(
        tmp_path,
        """
        from aioflow.devices.cpu import blas
        scanning, forking, scan = threading.Event(), threading.Event(), blas.ThreadpoolController

        def held_scan():
            scanning.set()
            forking.wait()
            return scan()

        def multiply():
            print(af.max(af.ones((200, 200)) @ af.ones((200, 200))).item())

        blas.ThreadpoolController = held_scan
        os.register_at_fork(before=forking.set)
        af.submit(multiply, stream=af.Stream())
        scanning.wait()
        assert run_child("fork", multiply) == 0
        """,
    )
    assert outcome(done) == (0, ["200.0"] * 2, "")


def test_a_spawned_child_can_return_a_class_of_a_script_that_runs_as_a_job(tmp_path):
    (tmp_path / "job.yaml").write_text("entry: job.py")
    (tmp_path / "job.py").write_text(
        textwrap.dedent("""
        import multiprocessing

        class Answer:
            pass

        if __name__ == "__main__":
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                assert type(pool.apply_async(Answer).get(20)) is Answer
        """)
    )
    command = [sys.executable, "-m", "aioflow_cli", "run", tmp_path / "job.yaml"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=LIMIT)
    assert done.returncode == 0, done.stderr


def test_finished_tensors_pickle_by_value():
    base = af.reshape(af.arange(200_000), (400, 500))
    af.synchronize()
    copies = pickle.loads(pickle.dumps([base, base[1::2, ::-1]]))
    base += 1
    expected = np.arange(200_000).reshape(400, 500)
    np.testing.assert_array_equal(copies[0].numpy(), expected, strict=True)
    np.testing.assert_array_equal(copies[1].numpy(), expected[1::2, ::-1], strict=True)


def test_a_spoilt_tensor_does_not_pickle():
    tensor = af.ones(3)
    af.submit(boom, writes=[tensor])
    af.session().reset()
    with pytest.raises(ValueError, match="boom"):
        pickle.dumps(tensor)


def test_ops_that_are_queued_at_a_fork_reach_the_child():
    """As with `gunicorn --preload`, where the weights are made on import."""
    result = run_python(
        CHILDREN
        + """
weights = af.ones((1000, 1000))
for _ in range(20):
    weights = weights + 1

@af.batched
def classify(rows):
    return [weights[0, 0].item()] * len(rows)

if not (pid := os.fork()):
    sys.exit(int(asyncio.run(classify(0))))
print(status_of(pid))
"""
    )
    assert result.stdout == "21\n", result.stderr
