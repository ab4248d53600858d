"""From rows of data to the token ids of their prompts. All are checked at the start, and no token is kept."""

import unicodedata
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from plait import models
from plait.errors import PlaitError
from plait.run.data import Data
from plait.run.settings import EvalSettings

ADDED_TOKENS = 16  # more than a tokenizer puts around a text
MARGIN = 2  # a chat that fits this often is spared its template, which takes longer than reading the row


@dataclass(frozen=True)
class Prompts:
    data: Data
    ids: Sequence[list[int]]  # for each row
    encode: Callable[[int, models.Prompt], list[int]]  # another prompt for a row, with the same checks


def encode(data: Data, tokenizer: models.Tokenizer, config: models.Config, settings: EvalSettings) -> Prompts:
    """Refuse a prompt that leaves no room for a completion. One that clearly fits is not tokenized until its use."""
    ids = _Ids(data, tokenizer, config, settings)
    room = min(ids.limits.values(), default=float("inf")) - settings.max_new_tokens
    knows_all_tokens = max(tokenizer.hf.get_vocab().values()) < config.vocabulary
    frames: dict[tuple[str, ...], int] = {}  # what the chat template adds to messages of these roles
    for row in range(len(ids)):
        roles, size = _outline(prompt := data.prompt(row))
        if knows_all_tokens and roles in frames and MARGIN * (frames[roles] + size) <= room:
            continue
        try:
            text = tokenizer.render(prompt)
        except PlaitError as error:
            raise PlaitError(f"{data.where(row)}: {error}") from None
        if roles:
            frames[roles] = max(frames.get(roles, 0), _most_tokens(text) - size)
        if not (knows_all_tokens and text.strip() and _most_tokens(text) <= room):
            ids.of(row)
    return Prompts(data, ids, ids.of)


def _outline(prompt: Any) -> tuple[tuple[str, ...], int]:
    """The roles of a chat whose messages hold only text, and the most tokens in that text. No roles for any other."""
    if isinstance(prompt, str) or any(len(each) > 2 or "content" not in each for each in prompt):
        return (), 0
    return tuple(each["role"] for each in prompt), _most_tokens("".join(each["content"] for each in prompt))


def _most_tokens(text: str) -> int:
    """A token covers at least a byte, of the text as it is or as the tokenizer normalizes it."""
    forms = [text] if text.isascii() else [text, unicodedata.normalize("NFKD", text)]
    return max(len(form.encode()) for form in forms) + ADDED_TOKENS


class _Ids(Sequence[list[int]]):
    def __init__(self, data: Data, tokenizer: models.Tokenizer, config: models.Config, settings: EvalSettings) -> None:
        self.data, self.tokenizer, self.vocabulary = data, tokenizer, config.vocabulary
        limits = {"the model's context of": config.context, "--cache-tokens": settings.cache_tokens}
        self.limits, self.new = {what: limit for what, limit in limits.items() if limit}, settings.max_new_tokens

    def __len__(self) -> int:
        return len(self.data.rows)

    def __getitem__(self, index: Any) -> Any:
        rows = range(len(self))[index]
        return [self.of(row) for row in rows] if isinstance(rows, range) else self.of(rows)

    def of(self, row: int, prompt: models.Prompt | None = None) -> list[int]:
        ids = self.tokenizer.encode(prompt or self.data.prompt(row))
        if not ids or max(ids) >= self.vocabulary:
            fault = "a token that the model lacks" if ids else "no tokens"
            raise PlaitError(f"{self.data.where(row)}: The prompt has {fault}.")
        for what, limit in self.limits.items():
            if len(ids) + self.new > limit:
                raise PlaitError(
                    f"{self.data.where(row)}: The prompt is too long: its {len(ids)} tokens and {self.new} new ones "
                    f"are more than {what} {limit}. Shorten it, or lower --max-new-tokens."
                )
        return ids
