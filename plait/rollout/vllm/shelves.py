"""The files of the folder tier: which folder takes a block, how many blocks there may be, and when they go."""

import bisect
import itertools
import mmap
import shutil
import tempfile
import time
import weakref
import zlib
from collections.abc import Callable, Iterable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import ClassVar

from filelock import FileLock, Timeout
from vllm.v1.kv_offload.tiering.fs.io import batch_load_block, batch_store_block, probe_o_direct

from plait.errors import PlaitError

PREFIX = "plait-kv-"
PROBE_BYTES = 16 << 20


class Shelves:
    """It keeps to a directory of its own in each folder, and removes those that dead engines have left there.

    To vLLM it is a `FileMapper`, found by `name`.
    """

    named: ClassVar["weakref.WeakValueDictionary[str, Shelves]"] = weakref.WeakValueDictionary()

    def __init__(self, folders: Iterable[Path], capacity: int) -> None:
        self.capacity, self.name = capacity, str(id(self))
        self.named[self.name] = self
        self.shares: dict[Path, float] = {}
        self.stored: set[bytes] = set()
        self._stack = ExitStack()
        self.close = weakref.finalize(self, self._stack.close)
        self.homes = [self._move_in(Path(folder)) for folder in folders]

    def weigh(self, share: Callable[[Path, float], float], block_bytes: int) -> None:
        """Give each folder `share(folder, bytes that it reads per second)` of the blocks."""
        shares = {home: share(home.parent, _read_speed(home / "blocks", block_bytes)) for home in self.homes}
        self.shares = {home: weight for home, weight in shares.items() if weight}
        self.clear()

    def get_file_name(self, key: bytes) -> str:
        ends = list(itertools.accumulate(self.shares.values()))
        home = list(self.shares)[bisect.bisect(ends, zlib.crc32(key) / 2**32 * ends[-1])]
        return str(home / "blocks" / key.hex()[:2] / key.hex())

    def get_all_rank_file_names(self, key: bytes) -> list[str]:
        return [self.get_file_name(key)]

    def admit(self, key: bytes, block_bytes: int) -> bool:
        """Once full it takes no more until the weights change, so it never holds more than its capacity."""
        if (len(self.stored) + 1) * block_bytes <= self.capacity:
            self.stored.add(key)
        return key in self.stored

    def clear(self) -> None:
        self.stored.clear()
        for home in self.homes:
            shutil.rmtree(home / "blocks", ignore_errors=True)

    def _move_in(self, folder: Path) -> Path:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            for lock in folder.glob(f"{PREFIX}*/lock"):
                with suppress(Timeout, OSError), FileLock(lock, blocking=False):
                    shutil.rmtree(lock.parent)
            home = Path(self._stack.enter_context(tempfile.TemporaryDirectory(prefix=PREFIX, dir=folder)))
            self._stack.enter_context(FileLock(home / "lock", thread_local=False))
        except OSError as error:
            raise PlaitError(f"Cannot keep KV blocks in {folder}: {error.strerror}.") from None
        return home


def _read_speed(folder: Path, block_bytes: int) -> float:
    """With vLLM's own reader, which goes past the page cache where the file system allows."""
    size = -(-block_bytes // mmap.PAGESIZE) * mmap.PAGESIZE
    paths = [str(folder / str(i)) for i in range(min(max(PROBE_BYTES // size, 4), 64))]
    transfer = paths, memoryview(mmap.mmap(-1, size)), [0] * len(paths), size, probe_o_direct(str(folder.parent))
    try:
        batch_store_block(*transfer)
        started = time.perf_counter()
        batch_load_block(*transfer)
    except OSError as error:
        raise PlaitError(f"Cannot keep KV blocks in {folder.parents[1]}: {error}") from None
    return len(paths) * block_bytes / (time.perf_counter() - started)
