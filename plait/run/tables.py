"""Rows out of CSV and TSV, as people and spreadsheets save them. Every cell stays text."""

import csv
import itertools
import json
import re
import statistics
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from plait.errors import PlaitError
from plait.run.files import read_lines
from plait.run.formats import ROW_CHARACTERS, TOO_LARGE, Rows
from plait.run.prompt_form import PromptForm

HEADER_LINES = 50  # among which the header is sought
QUOTING = 'Put a cell that holds the separator, a line break or a quote in double quotes, and write " as "".'
MESSAGES = re.compile(r"""\s*\[\s*\{\s*["'](role|content)["']\s*:""")


def table(path: Path, form: PromptForm, answer_field: str) -> Rows:
    lines = read_lines(path, ROW_CHARACTERS)
    top = list(itertools.islice(lines, HEADER_LINES))
    if not "".join(top).strip():
        return
    before = csv.field_size_limit(ROW_CHARACTERS)
    try:
        start, dialect = _find_header(path, top, form)
        records = _records(path, itertools.chain(top[start:], lines), start, dialect)
        line, titles = next(records)
        header = _names(titles, [*form.columns, answer_field])
        if twice := [name for name in header if name and header.count(name) > 1]:
            raise PlaitError(f"{path}, line {line}: two columns are named {twice[0]!r}.")
        for line, cells in records:
            try:
                if cells == titles:
                    raise ValueError("the header stands here again. Remove it.")
                yield line, _row(header, cells, form)
            except (ValueError, RecursionError) as error:
                raise PlaitError(f"{path}, line {line}: {error}") from None
    finally:
        csv.field_size_limit(before)


def _find_header(path: Path, top: list[str], form: PromptForm) -> tuple[int, dict[str, Any]]:
    """The first line that names the prompt's columns under some separator. What stands above it is a title."""
    separators = "\t,;|" if path.suffix.lower() == ".tsv" else ",;\t|"
    readings = []
    for index, (line, separator) in enumerate(itertools.product(top, separators)):
        # Spaces after a separator belong to the cell, unless the header has them too.
        dialect: dict[str, Any] = {"delimiter": separator, "skipinitialspace": f"{separator} " in line}
        names = list(filter(None, _names(next(csv.reader([line], **dialect), []), form.columns)))
        readings.append((names, index // len(separators), dialect))
    readings.sort(key=lambda reading: -min(len(reading[0]), 2))  # a cell that stands alone may be a title
    for names, index, dialect in readings:
        if set(form.columns) <= set(names):
            above = next(csv.reader(top[index - 1 : index], **dialect), [])
            if 1 < len(names) == sum(bool(cell.strip()) for cell in above):  # this may be a row that holds the name
                raise PlaitError(
                    f"{path}, line {index + 1}: this names {form.columns[0]!r}, but the line above is as wide.\n"
                    "Put an empty line under a title. If the header is further up, name one of its columns instead."
                )
            return index, dialect
    # For the message: the header is as wide as most lines are.
    width = statistics.mode([len(names) for names, _, _ in readings if len(names) > 1] or [len(readings[0][0])])
    names, index, _ = next(reading for reading in readings if len(reading[0]) == width)
    lacking = next(column for column in form.columns if column not in names)
    raise PlaitError(f"{path}, line {index + 1}: {form.missing(lacking, names)}")


def _names(titles: list[str], wanted: list[str]) -> list[str]:
    """Without spaces at the ends, and spelled as in `wanted` where only case, spaces or hyphens differ."""

    def key(name: str) -> str:
        return re.sub(r"[\s_-]+", "_", name.casefold())

    names = [title.strip() for title in titles]
    spelling = {key(name): name for name in wanted if name not in names}
    return [name if name in wanted else spelling.get(key(name), name) for name in names]


def _records(path: Path, lines: Iterable[str], above: int, dialect: dict[str, Any]) -> Iterator[tuple[int, list[str]]]:
    """Those that are not empty, each with its first line."""
    reader, line = csv.reader(lines, strict=True, **dialect), above + 1
    try:
        for cells in reader:
            if len(text := "".join(cells)) > ROW_CHARACTERS:
                raise PlaitError(f"{path}, line {line}: {TOO_LARGE}")
            if text.strip():
                yield line, cells
            line = above + reader.line_num + 1
    except csv.Error as error:
        raise PlaitError(f"{path}, line {line}: the quotes do not pair up ({error}). {QUOTING}") from None


def _row(header: list[str], cells: list[str], form: PromptForm) -> dict[str, Any]:
    if any(header[len(cells) :]):
        raise ValueError(f"the row has only {len(cells)} of the header's {len(header)} cells: {cells!r:.60}.")
    row: dict[str, Any] = {}
    for place, (name, cell) in enumerate(itertools.zip_longest(header, cells), 1):
        if name:
            row[name] = cell
        elif row and cell and cell.strip():  # before the first name stands a data frame's index
            raise ValueError(f"cell {place}, {cell!r:.40}, has no name in the header. {QUOTING}")
    if not form.template and MESSAGES.match(row[form.field]):
        try:
            row[form.field] = json.loads(row[form.field])
        except ValueError:
            raise ValueError(f"{form.field!r} holds messages that are not JSON. Write them with json.dumps.") from None
    return row
