"""Data: rows of plain Python values, all checked before any is used, and the order in which they come."""

import functools
import hashlib
import json
import random
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from plait.errors import PlaitError
from plait.run import formats, tables
from plait.run.prompt_form import ABSENT, PromptForm, lookup
from plait.run.settings import EvalSettings

VERL_ANSWER = "reward_model.ground_truth"
UNREAD = dict.fromkeys([".xlsx", ".xls", ".ods", ".numbers"], "Save the sheet as CSV, in UTF-8.")
UNREAD |= dict.fromkeys([".gz", ".zip", ".zst", ".bz2", ".xz"], "Unpack it first.")


@dataclass(frozen=True)
class Data:
    path: Path
    form: PromptForm
    rows: list[dict[str, Any]]
    lines: list[int | None]  # where each row begins, in a text file

    @functools.cached_property
    def columns(self) -> list[str]:
        return list(dict.fromkeys(key for row in self.rows for key in row))

    def prompt(self, row: int) -> Any:
        return self.form.build(self.rows[row])

    def where(self, row: int) -> str:
        """A row's number counts from 0, as in `samples.jsonl`, and is given where no line tells the row."""
        line = self.lines[row]
        shared = line is None or (row > 0 and line == self.lines[row - 1])
        return f"{self.path}{f', line {line}' if line else ''}{f', row {row}' if shared else ''}"

    def answer_column(self, field: str) -> str | None:
        """`field` if any row has it. verl's layout has its own place for what is called `answer` here."""
        names = [field, VERL_ANSWER] if field == "answer" else [field]
        return next((name for name in names if any(lookup(row, name, ABSENT) is not ABSENT for row in self.rows)), None)

    def fingerprint(self) -> str:
        """Of the rows, so that a file may move, or be saved in another way."""
        digest, encode = hashlib.sha256(), json.JSONEncoder(sort_keys=True, default=str).encode
        for row in self.rows:
            digest.update(encode(row).encode())
        return digest.hexdigest()


def load_data(path: Path, settings: EvalSettings) -> Data:
    """The rows in `path`, with their prompts as `settings` make them."""
    form = PromptForm(settings.prompt_field, settings.prompt_template, settings.system_prompt, settings.chat)
    return read_data(path, form, settings.answer_field)


def read_data(path: Path, prompt: str | PromptForm = "prompt", answer_field: str = "answer") -> Data:
    data = Data(path, PromptForm(prompt) if isinstance(prompt, str) else prompt, [], [])
    for line, row in (rows := _rows(path, data.form, answer_field)):
        data.rows.append(row)
        data.lines.append(line)
        try:
            if not isinstance(row, dict):
                raise ValueError("this is no JSON object. A row is an object with a key for each column.")
            data.form.check(row)
        except (ValueError, RecursionError) as error:
            alone = path.suffix.lower() == ".json" and len(data.rows) == 1 and next(rows, None) is None
            hint = "\nThe whole file was read as one row. It should be a list of objects, one for each." * alone
            raise PlaitError(f"{data.where(len(data.rows) - 1)}: {error}{hint}") from None
    if not data.rows:
        raise PlaitError(f"{path} has no rows.")
    return data


def _rows(path: Path, form: PromptForm, answer_field: str) -> formats.Rows:
    suffix = path.suffix.lower()
    if formats.is_data_set(path):
        return formats.data_set(path)
    if re.fullmatch(r"[\w-]+/[\w-]+", str(path)) and not path.exists():
        raise PlaitError(f"Cannot find {path}. For a Hugging Face data set, write {formats.HUB}{path}.")
    if suffix in UNREAD:
        raise PlaitError(f"Cannot read {path}: data is JSON Lines, JSON, CSV, TSV or Parquet. {UNREAD[suffix]}")
    if suffix in (".csv", ".tsv"):
        return tables.table(path, form, answer_field)
    readers = {".json": formats.json_values, ".parquet": formats.parquet, ".pq": formats.parquet}
    return readers.get(suffix, formats.json_lines)(path)


def rows_of_step(size: int, count: int, seed: int | str, step: int) -> list[int]:
    """The `count` rows of `step` (from 1), out of one shuffled pass over `size` rows after another."""
    places = (divmod(place, size) for place in range((step - 1) * count, step * count))
    return [_shuffled(size, seed, epoch)[index] for epoch, index in places]


@functools.lru_cache(maxsize=16)  # dynamic sampling has a pass under way for each set
def _shuffled(size: int, seed: int | str, epoch: int) -> list[int]:
    generator = random.Random(f"{seed} {epoch}")
    return sorted(range(size), key=lambda _: generator.random())  # of all its methods, only this one is frozen
