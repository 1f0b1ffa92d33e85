from tests.support import run_python

PRELUDE = """
from aioflow._platform import uninterrupted
signal.signal(signal.SIGINT, signal.default_int_handler)
log = []
def work(*numbers):
    for number in numbers:
        signal.raise_signal(number)
    log.append("whole")
"""


def run(source):
    done = run_python(PRELUDE + "if True:" + source)
    assert done.stderr == ""
    return done.stdout.strip()


def test_every_handler_runs_after_the_call_even_if_one_raises():
    output = run(
        """
        signal.signal(signal.SIGUSR1, lambda number, frame: log.append(number))
        try:
            uninterrupted(work, signal.SIGINT, signal.SIGUSR1)
        except KeyboardInterrupt:
            print(log)
        """
    )
    assert output == "['whole', 10]"


def test_the_programs_handlers_are_as_they_were_for_python_and_for_the_system():
    output = run(
        """
        import ctypes
        def action():
            buffer = ctypes.create_string_buffer(256)
            ctypes.CDLL(None).sigaction(signal.SIGINT, None, buffer)
            return buffer.raw[:8], buffer.raw[136:140]  # the handler and the flags
        signal.siginterrupt(signal.SIGINT, False)
        before = action()
        uninterrupted(work)
        af.submit(int).result()
        print(signal.getsignal(signal.SIGINT) is signal.default_int_handler, action() == before)
        """
    )
    assert output == "True True"


def test_asyncio_run_still_turns_ctrl_c_into_a_cancellation():
    output = run(
        """
        async def main():
            try:
                uninterrupted(work, signal.SIGINT)
                await af.submit(asyncio.sleep, 0)
                await asyncio.Event().wait()
            except asyncio.CancelledError:
                print(log)
        af.submit(int).result()
        asyncio.run(main())
        """
    )
    assert output == "['whole']"


def test_a_loops_signal_callback_runs_once():
    output = run(
        """
        async def main():
            heard = asyncio.Queue()
            loop = asyncio.get_running_loop()
            for number in (signal.SIGUSR1, signal.SIGUSR2):
                loop.add_signal_handler(number, heard.put_nowait, int(number))
            uninterrupted(work, signal.SIGUSR1)
            signal.raise_signal(signal.SIGUSR2)
            print(await heard.get(), await heard.get())
        asyncio.run(main())
        """
    )
    assert output == "10 12"


def test_ctrl_c_is_not_lost_while_the_first_draw_imports_numpys_generators():
    source = """
        import abc
        import aioflow as af

        def register(cls, subclass, original=abc.ABCMeta.register):
            if subclass.__module__.startswith("numpy.random") and "memoryview" in subclass.__name__:
                signal.raise_signal(signal.SIGINT)
            return original(cls, subclass)

        normal, abc.ABCMeta.register = af.random.normal, register
        try:
            normal(3)
        except KeyboardInterrupt:
            print("interrupted", normal(3).numpy().shape)
    """
    assert run(source) == "interrupted (3,)"
