"""When the host's memory is given back to the system, and when Python looks for garbage."""

import ctypes
import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager

_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3  # mallopt's names
_LARGEST_BLOCK = 32 << 20  # that glibc would keep of its own accord; it trims at twice that
_RARELY = 200_000  # new objects between two searches for garbage


def _glibc(name: str, *args: int) -> None:
    if sys.platform == "linux" and hasattr(libc := ctypes.CDLL(None), "malloc_trim"):
        getattr(libc, name)(*args)


def trim() -> None:
    """glibc keeps freed blocks for reuse, and those of one phase seldom fit the next. Paging in again takes time."""
    _glibc("malloc_trim", 0)


def retain(wanted: bool) -> None:
    """Keep the top of the heap when it is free, so that each step need not page its activations in again."""
    _glibc("mallopt", _MMAP_THRESHOLD, _LARGEST_BLOCK)
    _glibc("mallopt", _TRIM_THRESHOLD, -1 if wanted else 2 * _LARGEST_BLOCK)


@contextmanager
def growing() -> Iterator[None]:
    """For importing and compiling, which make millions of objects that live on. Each search would visit them all."""
    before = gc.get_threshold()
    gc.set_threshold(before[0] and _RARELY, *before[1:])
    try:
        yield
    finally:
        if before[0] != _RARELY:  # or else another block is open, perhaps on another thread
            gc.set_threshold(*before)
