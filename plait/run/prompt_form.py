"""How a row becomes a prompt: by a column or a template, as plain text or as a chat."""

import functools
import json
import re
from dataclasses import dataclass
from typing import Any

from plait.errors import PlaitError

PROMPT_CHARACTERS = 1_000_000
ABSENT: Any = object()
# Only a name in braces is filled in, so LaTeX and JSON need no escapes. `\boxed{answer}` must not give the answer away.
PLACEHOLDER = re.compile(r"\{(?P<escaped>\{[^{}]*\})\}|(?<!\\boxed)\{(?P<column>[^\W\d][\w .-]*)\}")


@dataclass(frozen=True)
class PromptForm:
    field: str = "prompt"
    template: str | None = None  # takes the place of `field`
    system: str | None = None
    chat: bool = False

    def __post_init__(self) -> None:
        if not self.columns:
            raise PlaitError("--prompt-template names no column. Put a column's name in single braces, as {question}.")

    @functools.cached_property
    def columns(self) -> list[str]:
        """Those that a prompt is made of."""
        if self.template is None:
            return [self.field]
        return [match["column"] for match in PLACEHOLDER.finditer(self.template) if match["column"]]

    def build(self, row: dict[str, Any]) -> Any:
        """Text or a list of messages. A `ValueError` says why the row gives neither."""
        prompt: Any = self._fill(self.template, row) if self.template else self._read(row)
        if isinstance(prompt, str) and (self.chat or self.system):
            prompt = [{"role": "user", "content": prompt}]
        if not self.system:
            return prompt
        if prompt[0]["role"] == "system":
            raise ValueError("the prompt has a system message of its own. Remove it, or leave out --system-prompt.")
        return [{"role": "system", "content": self.system}, *prompt]

    def check(self, row: dict[str, Any]) -> None:
        prompt = self.build(row)
        text = prompt if isinstance(prompt, str) else _as_text(prompt)
        if len(text) > PROMPT_CHARACTERS:
            raise ValueError(f"the prompt has {len(text):,} characters, and the limit is {PROMPT_CHARACTERS:,}.")
        try:
            text.encode()
        except UnicodeEncodeError as error:
            name = "the prompt" if self.template else repr(self.field)
            raise ValueError(f"{name} has half of a character, {text[error.start]!r}.") from None

    def missing(self, column: str, present: list[str]) -> str:
        fix = "--prompt-template names it." if self.template else "Name the prompt's with --prompt-field."
        return f"no column {column!r} among {present!r:.300}. {fix}"

    def _read(self, row: dict[str, Any]) -> Any:
        prompt = self._value(row, self.field)
        if not isinstance(prompt, str) and not (isinstance(prompt, list) and all(map(_is_message, prompt))):
            raise ValueError(f'{self.field!r} must be text, or a list of messages with text for "role" and "content".')
        return prompt

    def _fill(self, template: str, row: dict[str, Any]) -> str:
        def text(match: re.Match[str]) -> str:
            if not (column := match["column"]):
                return match["escaped"]
            value = self._value(row, column, may_be_blank=len(self.columns) > 1)
            if isinstance(value, list | dict | bytes):
                raise ValueError(f"--prompt-template needs text or a number in {column!r}, not {value!r:.40}.")
            return str(value)

        return PLACEHOLDER.sub(text, template)

    def _value(self, row: dict[str, Any], column: str, may_be_blank: bool = False) -> Any:
        if (value := lookup(row, column, ABSENT)) is ABSENT:
            raise ValueError(self.missing(column, list(row)))
        if value is None or value != value or (value in ("", []) and not may_be_blank):  # NaN is an empty cell
            raise ValueError(f"{column!r} is empty.")
        return value


def lookup(row: dict[str, Any], name: str, default: Any = None) -> Any:
    """The column `name`, or else what its dots lead to, as in `reward_model.ground_truth`."""
    if name in row:
        return row[name]
    outer, _, inner = name.partition(".")
    return lookup(row[outer], inner, default) if isinstance(row.get(outer), dict) else default


def _is_message(message: Any) -> bool:
    has_role = isinstance(message, dict) and isinstance(message.get("role"), str)
    return has_role and (isinstance(message.get("content"), str) or bool(message.get("tool_calls")))


_as_text = json.JSONEncoder(ensure_ascii=False, default=str).encode
