"""`plait verify`: its settings, and the table that it prints. The comparisons are in `plait.run.comparisons`."""

# ruff: noqa: RUF009 (`declare` returns a dataclass field)

from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from rich.console import Console
from rich.table import Table
from rich.text import Text

from plait.errors import PlaitError
from plait.run.commands import announce, ranks
from plait.run.display import Display
from plait.run.inspection import StepSettings
from plait.run.settings import declare
from plait.run.text import printable


@dataclass(frozen=True, kw_only=True)
class VerifySettings(StepSettings):
    """What `plait verify` takes."""

    TAKEN = (
        *("model", "engine", "numerics", "tp", "cp", "dp", "ep", "overlap"),
        *("rollout_tp", "rollout_ep", "rollout_cp", "kernels", "tokens", "top_k", "top_p"),
        *("cache_tokens", "activation_gib", "weights_dir", "engine_timeout", "rank_timeout"),
    )

    kernels: list[str] | None = declare("Run this first: it registers kernels of your own.", None, metavar="FILE.py")
    tokens: int = declare("Tokens to sample for each of six completions.", 12, least=2)


class Comparison(NamedTuple):
    what: str
    found: str
    holds: bool


@dataclass(frozen=True)
class Verdict:
    """`causes` say where the first differences arise."""

    comparisons: list[Comparison]
    causes: list[str]

    @property
    def holds(self) -> bool:
        return all(comparison.holds for comparison in self.comparisons)


def verify(settings: VerifySettings, console: Console | None = None) -> Verdict:
    """Make every comparison, and print the table."""
    for path in settings.kernels or ():
        if not Path(path).is_file():
            raise PlaitError(f"Cannot find --kernels {path}.")
    with Display(console) as display, ranks(settings, display) as (_, crew):
        announce(settings, display)
        from plait.run.comparisons import compare

        verdict = compare(settings, display, crew())
    table = Table("comparison", "found", "", box=None, pad_edge=False)
    for what, found, holds in verdict.comparisons:
        table.add_row(Text(printable(what)), Text(found), Text("ok", "green") if holds else Text("FAILED", "bold red"))
    display.console.print(table)
    for cause in verdict.causes:
        display.say(cause)
    failed = sum(not comparison.holds for comparison in verdict.comparisons)
    display.say(f"{failed} of {len(verdict.comparisons)} comparisons failed." if failed else "Every comparison holds.")
    return verdict
