"""The settings of episodes with several turns."""

# ruff: noqa: RUF009 (`declare` returns a dataclass field)

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from plait.run.settings.declaring import Declared, declare


@dataclass(frozen=True, kw_only=True)
class EpisodeSettings(Declared):
    """What answers the model between its turns, and the limits on an episode."""

    tool: list[str | Callable[..., Any]] | None = declare(
        "A function that the model may call. Repeat it for several.", None, metavar="FILE.py:FUNC", functions=True
    )
    environment: str | None = declare(
        "A class with an instance for each episode, whose methods are tools.", None, metavar="FILE.py:CLASS"
    )
    max_turns: int = declare("The model's turns in an episode. All share --max-new-tokens.", 8, least=1)
    tool_timeout: float = declare(
        "The limit on one call of a tool or an environment.", 60.0, metavar="SECONDS", above=0, may_change=True
    )
    tool_workers: int = declare("The most processes that run tools at a time.", 16, least=1, may_change=True)
