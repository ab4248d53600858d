"""When the host's memory is given back to the system, and when Python looks for garbage."""

import ctypes
import gc
import sys
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager

_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3  # mallopt's names
_LARGEST_BLOCK = 32 << 20  # that glibc would keep of its own accord; it trims at twice that
_RARELY = 200_000  # new objects between two searches for garbage

_retained: list[int] = []


def _glibc(name: str, *args: int) -> int:
    """Arguments and result are machine words. Without glibc it does nothing, and gives 0."""
    if sys.platform != "linux" or not hasattr(libc := ctypes.CDLL(None), "malloc_trim"):
        return 0
    return ctypes.CFUNCTYPE(*[ctypes.c_ssize_t] * (1 + len(args)))((name, libc))(*args)


def trim() -> None:
    """glibc keeps freed blocks for reuse, and those of one phase seldom fit the next. Paging in again takes time."""
    _glibc("malloc_trim", 0)


def retain(owner: object, size: int) -> None:
    """While `owner` lives, keep `size` free bytes atop the heap, so that no step pages its activations in again."""
    if size > 2 * _LARGEST_BLOCK:
        _retained.append(size)
        _set_thresholds()
        weakref.finalize(owner, _release, size).atexit = False


def _release(size: int) -> None:
    _retained.remove(size)
    _set_thresholds()
    trim()


def _set_thresholds() -> None:
    size = max(_retained, default=2 * _LARGEST_BLOCK)
    _glibc("mallopt", _MMAP_THRESHOLD, _LARGEST_BLOCK)
    _glibc("mallopt", _TRIM_THRESHOLD, size if size < 1 << 31 else -1)  # it takes an int, and -1 for no limit


@contextmanager
def paging_in(owner: object, size: int) -> Iterator[None]:
    """While the block runs, another core pages in `size` bytes of the heap, which are then kept free for `owner`."""
    retain(owner, 2 * size)
    blocks = [_glibc("malloc", _LARGEST_BLOCK // 2) for _ in range(2 * size // _LARGEST_BLOCK)]

    def page_in() -> None:
        for block in filter(None, blocks):
            ctypes.memset(block, 0, _LARGEST_BLOCK // 2)

    (thread := threading.Thread(target=page_in, name="plait-heap")).start()
    try:
        yield
    finally:
        thread.join()
        for block in blocks:
            _glibc("free", block)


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
