"""Moves memory that is already in use onto Linux's huge pages."""

import ctypes

_HUGE_PAGE_BYTES = 2 << 20
_MADV_COLLAPSE = 25  # Linux 6.1; `mmap.madvise` reaches only its own mappings

_madvise = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)(
    ("madvise", ctypes.CDLL(None))
)


def move_to_huge_pages(address: int, nbytes: int) -> None:
    """Addresses and contents stay. It costs a copy, and does nothing where it is not supported."""
    start = -(-address // _HUGE_PAGE_BYTES) * _HUGE_PAGE_BYTES
    if (length := (address + nbytes - start) // _HUGE_PAGE_BYTES * _HUGE_PAGE_BYTES) > 0:
        _madvise(start, length, _MADV_COLLAPSE)
