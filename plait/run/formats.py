"""Rows out of JSON Lines, JSON, Parquet and Hugging Face data sets, each with its line if it has one."""

import json
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from plait.errors import PlaitError
from plait.run.files import read_lines, read_text

Rows = Iterator[tuple[int | None, Any]]

ROW_CHARACTERS = 50_000_000
TOO_LARGE = f"the row is larger than the limit of {ROW_CHARACTERS:,} characters."
BATCH_ROWS = 256
HUB = "hf:"
SPACE = re.compile(r"\s*")


def json_lines(path: Path) -> Rows:
    layout = "Each line must hold one whole JSON object. A list of rows needs the suffix .json, and a table .csv."
    for number, line in enumerate(read_lines(path, ROW_CHARACTERS), 1):
        if line.isspace():
            continue
        try:
            row = json.loads(line)
        except (ValueError, RecursionError) as error:
            raise PlaitError(f"{path}, line {number}: {_invalid(error)} {layout}") from None
        if not isinstance(row, dict):
            raise PlaitError(f"{path}, line {number}: this is no JSON object. {layout}")
        yield number, row


def json_values(path: Path) -> Rows:
    """A list of rows, or rows one after another. They are decoded one by one, to know their lines."""
    text, decode = read_text(path), json.JSONDecoder().raw_decode
    line, counted, at = 1, 0, _skip(text, 0)
    if listed := text.startswith("[", at):
        at = _skip(text, at + 1)
    try:
        while not text.startswith("]", at) if listed else at < len(text):
            line, counted = line + text.count("\n", counted, at), at
            row, end = decode(text, at)
            if end - at > ROW_CHARACTERS:
                raise PlaitError(f"{path}, line {line}: {TOO_LARGE}")
            yield line, row
            at = _skip(text, end)
            if listed and text.startswith(",", at):
                at = _skip(text, at + 1)
            elif listed and not text.startswith("]", at):
                raise json.JSONDecodeError("Expecting ',' or ']'", text, at)
        if listed and (at := _skip(text, at + 1)) < len(text):
            raise json.JSONDecodeError("Extra data", text, at)
    except (ValueError, RecursionError) as error:
        raise PlaitError(f"{path}, line {getattr(error, 'lineno', line)}: {_invalid(error)}") from None


def parquet(path: Path) -> Rows:
    import pyarrow  # type: ignore[import-untyped]
    import pyarrow.parquet  # type: ignore[import-untyped]

    try:
        with path.open("rb") as file:
            batches = pyarrow.parquet.ParquetFile(file).iter_batches(BATCH_ROWS)
            yield from _arrow_rows(path, ((each.nbytes, each.to_pylist(maps_as_pydicts="strict")) for each in batches))
    except (OSError, ValueError, KeyError, OverflowError, pyarrow.ArrowException) as error:
        raise PlaitError(f"Cannot read {path} as Parquet: {getattr(error, 'strerror', None) or error}") from None


def data_set(source: Path) -> Rows:
    """`hf:NAME`, `hf:NAME:SPLIT` or `hf:NAME:SUBSET:SPLIT`, where the name may be a folder; or just a folder."""
    try:
        import datasets  # type: ignore[import-untyped]
    except ImportError:
        raise PlaitError(f"{source} needs plait's `datasets` extra. Install it with: pip install datasets") from None
    name, *parts = _hub_parts(source) or [str(source)]
    if len(parts) > 2 or not all([name, *parts]) or (name.startswith(("/", ".", "~")) and not Path(name).is_dir()):
        raise PlaitError(f"Cannot find {source}. Write {HUB}NAME, {HUB}NAME:SPLIT or {HUB}NAME:SUBSET:SPLIT.")
    subset, split = [None, None, *parts][-2:]
    saved = not subset and any(Path(name, file).is_file() for file in ("dataset_dict.json", "state.json"))
    try:
        loaded = datasets.load_from_disk(name) if saved else datasets.load_dataset(name, subset)
    except Exception as error:  # of the network, the hub, Arrow or pandas
        cause = " ".join(str(error.__cause__ or error).split())
        hint = f"\nName a subset as {HUB}{name}:SUBSET:SPLIT." if "config" in cause.lower() else ""
        raise PlaitError(f"Cannot load the data set {name}: {cause:.400}{hint}") from None
    splits = loaded if isinstance(loaded, dict) else {str(loaded.split or "train"): loaded}
    if split not in splits and (split or len(splits) != 1):
        prefix = ":".join(filter(None, [name, subset]))
        raise PlaitError(f"The data set {name} has the splits {', '.join(splits)}. Name one, as {HUB}{prefix}:SPLIT.")
    chosen = splits[split or next(iter(splits))]
    batches = (chosen.select(range(i, min(i + BATCH_ROWS, len(chosen)))) for i in range(0, len(chosen), BATCH_ROWS))
    yield from _arrow_rows(source, ((each.data.nbytes, each.to_list()) for each in batches))


def is_data_set(source: Path) -> bool:
    return bool(_hub_parts(source)) or source.is_dir()


def absolute(source: Path) -> str:
    """A name for `source` that means the same from any directory."""
    if not (parts := _hub_parts(source)):
        return str(source.absolute())
    return HUB + ":".join([str(Path(parts[0]).absolute()) if Path(parts[0]).is_dir() else parts[0], *parts[1:]])


def _hub_parts(source: Path) -> list[str]:
    if not str(source).startswith(HUB):
        return []
    return os.path.expanduser(str(source).removeprefix(HUB)).split(":")  # noqa: PTH111 (Path's can raise)


def _arrow_rows(source: Path, batches: Iterable[tuple[int, list[dict[str, Any]]]]) -> Rows:
    """`batches` holds bytes and rows. Arrow gives all messages the same keys, and chat templates test for keys."""
    rows = ((size, row) for size, batch in batches for row in batch)
    for index, (size, row) in enumerate(rows):
        if size > ROW_CHARACTERS and len(repr(row)) > ROW_CHARACTERS:
            raise PlaitError(f"{source}, row {index}: {TOO_LARGE}")
        for column, value in row.items():
            if isinstance(value, list) and all(isinstance(item, dict) and "role" in item for item in value):
                row[column] = [{k: v for k, v in item.items() if v is not None or k == "content"} for item in value]
        yield None, row


def _skip(text: str, at: int) -> int:
    match = SPACE.match(text, at)
    assert match
    return match.end()


def _invalid(error: Exception) -> str:
    if isinstance(error, json.JSONDecodeError):
        found = error.doc[error.pos : error.pos + 20].partition("\n")[0]
        place = f"before {found!r}" if found else "at the line's end"
        return f"invalid JSON at column {error.colno}, {place} ({error.msg.removesuffix(' at')})."
    return f"{error}."
