"""Has glibc's malloc keep the memory of freed gradients for the next step.

By default it returns that to the system, and each step then pays a page fault for every page of
them: about as long as averaging them takes.
"""

import ctypes
import functools
import os

from aioflow.runtime import get_options

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
# glibc raises its mmap threshold up to this as blocks are freed, and trims beyond twice as much.
# It stops doing so once either is set.
_LARGEST_MMAP_THRESHOLD = 32 << 20
_SETTINGS = (
    "MALLOC_TRIM_THRESHOLD_",
    "MALLOC_MMAP_THRESHOLD_",
    "MALLOC_TOP_PAD_",
    "GLIBC_TUNABLES",
)


@functools.cache
def keep_freed_memory() -> None:
    """Up to the option `cache_bytes`, unless the user has tuned malloc."""
    limit, libc = min(get_options().cache_bytes, 1 << 30), ctypes.CDLL(None)
    is_tuned = any(name in os.environ for name in _SETTINGS)
    if hasattr(libc, "mallopt") and not is_tuned and limit > 2 * _LARGEST_MMAP_THRESHOLD:
        libc.mallopt(_M_MMAP_THRESHOLD, _LARGEST_MMAP_THRESHOLD)
        libc.mallopt(_M_TRIM_THRESHOLD, limit)
