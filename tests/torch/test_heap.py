import platform

import pytest

from tests.support import run_python

FAULTS = """
    import ctypes, resource
    from aioflow.torch.heap import keep_freed_memory

    libc, size = ctypes.CDLL(None), 20 << 20
    libc.malloc.restype, libc.free.argtypes = ctypes.c_void_p, [ctypes.c_void_p]
    libc.prctl(41, 1, 0, 0, 0)  # PR_SET_THP_DISABLE, so that a fault is one small page

    def step():
        before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
        for block in [ctypes.memset(libc.malloc(size), 1, size) for _ in range(5)]:
            libc.free(block)
        return resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before

    af.configure(cache_bytes=256 << 20)
    os.environ["MALLOC_TOP_PAD_"] = "0"
    for _ in range(2):
        keep_freed_memory.__wrapped__()
        print(step() / max(step(), 1) > 10)
        os.environ.pop("MALLOC_TOP_PAD_", None)
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs glibc")
def test_a_second_step_has_no_page_faults_unless_the_user_has_tuned_malloc():
    done = run_python(FAULTS)
    assert (done.stdout.split(), done.stderr) == (["False", "True"], "")
