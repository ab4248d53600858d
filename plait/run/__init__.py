"""Everything with side effects: settings, data files, reward workers, the loop, checkpoints and the display."""

import importlib
from typing import TYPE_CHECKING, Any

from plait.run.inspection import GraphSettings, ProfileSettings
from plait.run.sampling import SampleSettings
from plait.run.settings import EvalSettings, ServeSettings, Settings

if TYPE_CHECKING:
    from plait.run.commands import Outcome, evaluate, sample, serve, start, train
    from plait.run.exporting import export
    from plait.run.graphs import graph
    from plait.run.profiles import profile
    from plait.run.reports import report

__all__ = [
    "EvalSettings",
    "GraphSettings",
    "Outcome",
    "ProfileSettings",
    "SampleSettings",
    "ServeSettings",
    "Settings",
    "evaluate",
    "export",
    "graph",
    "profile",
    "report",
    "sample",
    "serve",
    "start",
    "train",
]

_HOMES = dict.fromkeys(__all__, "commands") | {
    "export": "exporting",
    "graph": "graphs",
    "profile": "profiles",
    "report": "reports",
}


def __getattr__(name: str) -> Any:
    """Imported late, so that `plait --help` and the reward worker start quickly."""
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
