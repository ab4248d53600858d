"""Gives freed host memory back to the system."""

import ctypes
import sys


def trim() -> None:
    """glibc keeps freed blocks for reuse, and those of one phase seldom fit the next. Paging in again takes time."""
    if sys.platform == "linux" and hasattr(libc := ctypes.CDLL(None), "malloc_trim"):
        libc.malloc_trim(0)
