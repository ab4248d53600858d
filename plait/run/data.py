"""Data files: rows of plain Python values, all checked before any is used, and the order in which they come."""

import functools
import hashlib
import json
import random
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from plait.errors import PlaitError
from plait.run.files import read_text


@dataclass(frozen=True)
class Data:
    path: Path
    prompt_field: str
    rows: list[dict[str, Any]]
    lines: list[int]  # where each row stands in the file

    @functools.cached_property
    def columns(self) -> list[str]:
        return list(dict.fromkeys(key for row in self.rows for key in row))

    def prompt(self, row: int) -> Any:
        return self.rows[row][self.prompt_field]

    def where(self, row: int) -> str:
        return f"{self.path}, line {self.lines[row]}"

    def fingerprint(self) -> str:
        """Of the rows, so that a file may move, or be saved with other line endings."""
        digest = hashlib.sha256()
        for row in self.rows:
            digest.update(json.dumps(row, sort_keys=True).encode())
        return digest.hexdigest()


def read_data(path: Path, prompt_field: str = "prompt") -> Data:
    rows, lines = [], []
    for number, line in enumerate(read_text(path).split("\n"), 1):  # `splitlines` would also split at U+2028
        if line.strip():
            try:
                rows.append(_parse(line, prompt_field))
            except (ValueError, RecursionError) as error:
                raise PlaitError(f"{path}, line {number}: {error}") from None
            lines.append(number)
    if not rows:
        raise PlaitError(f"{path} has no rows.")
    return Data(path, prompt_field, rows, lines)


def rows_of_step(size: int, count: int, seed: int, step: int) -> list[int]:
    """The `count` rows of `step` (from 1), out of one shuffled pass over `size` rows after another."""
    places = (divmod(place, size) for place in range((step - 1) * count, step * count))
    return [_shuffled(size, seed, epoch)[index] for epoch, index in places]


@functools.lru_cache(maxsize=1)
def _shuffled(size: int, seed: int, epoch: int) -> list[int]:
    generator = random.Random(f"{seed} {epoch}")
    return sorted(range(size), key=lambda _: generator.random())  # of all its methods, only this one is frozen


def _parse(line: str, prompt_field: str) -> dict[str, Any]:
    layout = "Each line must hold one whole JSON object."
    try:
        row = json.loads(line)
    except json.JSONDecodeError as error:
        raise ValueError(f"invalid JSON at column {error.colno} ({error.msg.removesuffix(' at')}). {layout}") from None
    if not isinstance(row, dict):
        raise ValueError(f"this is no JSON object. {layout}")
    if prompt_field not in row:
        raise ValueError(f"no column {prompt_field!r} among {list(row)}. Name the prompt's with --prompt-field.")

    prompt = row[prompt_field]
    if prompt in ("", [], None):
        raise ValueError(f"{prompt_field!r} is empty.")
    if not isinstance(prompt, str) and not (isinstance(prompt, list) and all(map(_is_message, prompt))):
        raise ValueError(f'{prompt_field!r} must be text, or a list of messages with text for "role" and "content".')
    try:
        json.dumps(prompt, ensure_ascii=False).encode()
    except UnicodeEncodeError as error:
        raise ValueError(f"{prompt_field!r} has half of a character, {error.object[error.start]!r}.") from None
    return row


def _is_message(message: Any) -> bool:
    has_role = isinstance(message, dict) and isinstance(message.get("role"), str)
    return has_role and (isinstance(message.get("content"), str) or bool(message.get("tool_calls")))
