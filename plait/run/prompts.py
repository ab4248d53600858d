"""From rows of data to the token ids of their prompts."""

from dataclasses import dataclass

from plait import models
from plait.errors import PlaitError
from plait.run.data import Data
from plait.run.settings import EvalSettings


@dataclass(frozen=True)
class Prompts:
    data: Data
    ids: list[list[int]]  # for each row


def encode(data: Data, tokenizer: models.Tokenizer, config: models.Config, settings: EvalSettings) -> Prompts:
    """Tokenize every prompt, and refuse one that leaves no room for a completion."""
    ids = []
    for row in range(len(data.rows)):
        try:
            ids.append(tokenizer.encode(data.prompt(row)))
            _check(ids[-1], config, settings)
        except PlaitError as error:
            raise PlaitError(f"{data.where(row)}: {error}") from None
    return Prompts(data, ids)


def _check(ids: list[int], config: models.Config, settings: EvalSettings) -> None:
    new = settings.max_new_tokens
    if not ids or max(ids) >= config.vocabulary:
        raise PlaitError("The prompt has a token that the model lacks." if ids else "The prompt has no tokens.")
    for what, limit in ("the model's context of", config.context), ("--cache-tokens", settings.cache_tokens):
        if limit and len(ids) + new > limit:
            raise PlaitError(
                f"The prompt is too long: its {len(ids)} tokens and {new} new ones are more than {what} {limit}. "
                "Shorten it, or lower --max-new-tokens."
            )
