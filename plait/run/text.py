"""Values and users' text, as they are printed."""

import re
from typing import Any


def printable(text: str) -> str:
    """With control characters spelled out, so that no data can steer the terminal."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]", lambda match: ascii(match[0])[1:-1], text)


def number(value: float | None, spec: str = ".3f") -> str:
    return "n/a" if value is None else format(value, spec)


def summary(evaluation: dict[str, Any]) -> str:
    unscored = f", of which {evaluation['unscored']} are unscored" if evaluation["unscored"] else ""
    passes = "".join(f", {name} {number(value)}" for name, value in evaluation.items() if name.startswith("pass@"))
    return f"reward {number(evaluation['reward'])}{passes} on {evaluation['count']} prompts{unscored}"
