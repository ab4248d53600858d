"""Everything with side effects: settings, data files, reward workers, the loop, checkpoints and the display."""

from typing import TYPE_CHECKING, Any

from plait.run.settings import EvalSettings, ServeSettings, Settings

if TYPE_CHECKING:
    from plait.run.commands import Outcome, evaluate, serve, start, train

__all__ = ["EvalSettings", "Outcome", "ServeSettings", "Settings", "evaluate", "serve", "start", "train"]


def __getattr__(name: str) -> Any:
    """Imported late, so that `plait --help` and the reward worker start quickly."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from plait.run import commands

    return getattr(commands, name)
