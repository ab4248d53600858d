"""Reading users' text files, and writing ours so that a crash leaves the old version or the new one."""

import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from plait.errors import PlaitError

SCRATCH = ".*.partial"  # what a crash can leave behind
NOT_UTF8 = "this is not UTF-8 text. Save the file as UTF-8."


def read_text(path: Path) -> str:
    """UTF-8 text, without its byte-order mark, and with `\\n` for every line ending."""
    try:
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise PlaitError(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise PlaitError(f"{path}, line {line}: {NOT_UTF8}") from None


def read_lines(path: Path, limit: int) -> Iterator[str]:
    """The lines of `read_text`, one at a time. Reading stops at one of more than `limit` characters."""
    try:
        with path.open(encoding="utf-8-sig", errors="surrogateescape") as file:
            for number, line in enumerate(iter(lambda: file.readline(limit + 1), ""), 1):
                if not line.isascii() and re.search("[\udc80-\udcff]", line):
                    raise PlaitError(f"{path}, line {number}: {NOT_UTF8}")
                if len(line) > limit and not line.endswith("\n"):
                    raise PlaitError(f"{path}, line {number}: the line is over the limit of {limit:,} characters.")
                yield line
    except OSError as error:
        raise PlaitError(f"Cannot read {path}: {error.strerror}.") from None


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turn a full disk or a missing permission into a message."""
    try:
        yield
    except OSError as error:
        raise PlaitError(f"Cannot write {path}: {error.strerror or error}.") from None


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a scratch path. The file or folder written there is synced, and then takes the place of `path`."""
    new = path.with_name(f".{path.name}.partial")
    with writing(path):
        _delete(new)
        try:
            yield new
            for written in [*new.rglob("*"), new]:
                sync(written)
            if path.is_dir():
                discard(path)
            new.replace(path)
            sync(path.parent)
        finally:
            _delete(new)


def discard(path: Path) -> None:
    """Delete a folder, which is never seen half gone under its own name."""
    old = path.with_name(f".{path.name}.old.partial")
    _delete(old)
    _delete(path.rename(old))


def sweep(folder: Path) -> None:
    for path in folder.glob(SCRATCH):
        _delete(path)


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _delete(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)
