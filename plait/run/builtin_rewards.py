"""The rewards that go by a name. Those in `NAMES` give 1 for a right answer and 0 for a wrong one."""

import inspect
import json
import unicodedata
from decimal import Decimal
from typing import Any

NAMES = ("exact", "math")
ANSWERS = (str, int, float, Decimal)  # Parquet has decimals


def exact(completions: list[Any], answer: list[Any]) -> list[float]:
    """Whether the completion equals the answer, apart from white space at the ends."""
    return [float(_text(completion) == _text(gold)) for completion, gold in zip(completions, answer, strict=True)]


def math(completions: list[Any], answer: list[Any]) -> list[float | None]:
    """Whether the completion's final answer is mathematically equal; None if the gold answer cannot be parsed."""
    from math_verify import parse, verify

    def score(completion: str, gold: str) -> float | None:
        has_delimiters = gold.count("$") - gold.count("\\$") > 1 or any(m in gold for m in ("\\boxed", "\\(", "\\["))
        expected = parse(gold if has_delimiters else f"${gold.removeprefix('$')}$")
        return float(verify(expected, parse(completion))) if expected else None

    return [score(_final(completion), _final(gold)) for completion, gold in zip(completions, answer, strict=True)]


async def environment(environments: list[Any]) -> list[Any]:
    """What each episode's environment says of it."""
    rewards = [each.get_reward() for each in environments]
    return [await reward if inspect.isawaitable(reward) else reward for reward in rewards]


def _text(value: Any) -> str:
    """Of a completion, plain or chat, or of an answer, which may be a number."""
    value = value[-1]["content"] if isinstance(value, list) else value
    if isinstance(value, float | Decimal):
        return format(Decimal(str(value)).normalize(), "f")  # 18 for the 18.0 of a data frame, and never 1e-05
    return unicodedata.normalize("NFC", value.strip()) if isinstance(value, str) else json.dumps(value)


def _final(value: Any) -> str:
    """GSM8K's solutions end with a line `#### answer`. On any other line, that is a Markdown heading."""
    text = _text(value)
    _, marker, result = text.rpartition("\n")[2].rpartition("####")
    return result.strip() if marker else text
