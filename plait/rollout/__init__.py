"""Rollout engines: they turn prompts into groups of completions, with the log-probability of each token."""

from typing import Any

from plait.errors import PlaitError
from plait.models import Model
from plait.rollout.embedded import Embedded
from plait.rollout.protocol import Completion, Engine, Group, Request, Sampling

__all__ = ["Completion", "Embedded", "Engine", "Group", "Request", "Sampling", "engine"]


def engine(model: Model, name: str = "auto", **options: Any) -> Engine:
    """The engine that `--engine name` stands for. `options` go to its constructor."""
    if name not in ("auto", "embedded"):
        raise PlaitError(f"Unknown engine {name!r}. Choose auto or embedded.")
    return Embedded(model, **options)
