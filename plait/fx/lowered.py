"""A function's program after each stage of the compiler."""

import difflib
from dataclasses import dataclass

from plait.errors import PlaitError
from plait.fx import dump
from plait.fx.program import Program


@dataclass(frozen=True)
class Lowered:
    """A function's program after each stage: `trace`, each pass by its name, and `donate` if it donates."""

    stages: dict[str, Program]

    @property
    def program(self) -> Program:
        return list(self.stages.values())[-1]

    def text(self, stage: str | None = None) -> str:
        """The graph after `stage`, by default the last."""
        if stage is not None and stage not in self.stages:
            raise PlaitError(f"There is no stage {stage!r}. The stages are {', '.join(self.stages)}.")
        return dump.text(self.stages[stage] if stage else self.program)

    def diff(self, stage: str) -> str:
        """What `stage` changed."""
        after, names = self.text(stage), list(self.stages)
        earlier = names[max(names.index(stage) - 1, 0)]
        return "".join(
            difflib.unified_diff(self.text(earlier).splitlines(True), after.splitlines(True), earlier, stage)
        )
