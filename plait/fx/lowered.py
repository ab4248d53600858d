"""A function's program after each stage of the compiler, and the ways to look at it."""

import difflib
import functools
import html
from dataclasses import dataclass, field

from plait.errors import PlaitError
from plait.fx import dump, flops, page
from plait.fx.backward import backward
from plait.fx.generated import generated
from plait.fx.program import Program
from plait.fx.summary import Table, tables


@dataclass(frozen=True, repr=False)
class Lowered:
    """A function's program after each stage: `trace`, each pass by its name, and `donate` if it donates.

    `keys` is how many keys a query sees on average. Without it, attention's FLOPs are given for each key.
    """

    stages: dict[str, Program]
    name: str = "function"
    keys: float | None = field(default=None, kw_only=True)

    @property
    def program(self) -> Program:
        return list(self.stages.values())[-1]

    def text(self, stage: str | None = None) -> str:
        """The graph after `stage`, by default the last."""
        if stage is not None and stage not in self.stages:
            raise PlaitError(f"There is no stage {stage!r}. The stages are {', '.join(self.stages)}.")
        return self._text(self.stages[stage] if stage else self.program)

    def diff(self, stage: str) -> str:
        """What `stage` changed."""
        after, names = self.text(stage), list(self.stages)
        earlier = names[max(names.index(stage) - 1, 0)]
        return "".join(
            difflib.unified_diff(self.text(earlier).splitlines(True), after.splitlines(True), earlier, stage)
        )

    def backward(self) -> str:
        """The graph of the backward pass. It is empty if the function calls no `value_and_grad`."""
        return self._text(self.backward_program) if self.backward_program else ""

    def inductor(self) -> dict[str, str]:
        """Inductor's code for each compiled part. It takes seconds for each, and a target that is this machine's."""
        return generated(self.program)

    def summary(self) -> str:
        """What the passes did, and one rank's FLOPs, traffic and memory for a call with one micro-batch."""
        return "\n\n".join([f"{self.name} for {self.program.target} on {self.program.mesh}", *map(str, self.tables())])

    def html(self, inductor: bool = False) -> str:
        """All of it as one page, with the graphs drawn."""
        return page.render(self.name, [page.describe(self, self.inductor() if inductor else None)])

    def tables(self) -> list[Table]:
        return tables(self.stages, flops.work(self.program, self.keys))

    @functools.cached_property
    def backward_program(self) -> Program | None:
        return backward(self.program)

    @functools.cached_property
    def symbols(self) -> dict[str, str]:
        return dump.name_symbols(next(iter(self.stages.values())))

    @functools.cached_property
    def _listings(self) -> dict[int, list[dump.Line]]:
        return {}

    def listing(self, program: Program) -> list[dump.Line]:
        """The lines of one of its programs."""
        if id(program) not in self._listings:
            self._listings[id(program)] = dump.listing(program, self.symbols)
        return self._listings[id(program)]

    def _text(self, program: Program) -> str:
        return dump.text(program, self.listing(program))

    def __repr__(self) -> str:
        return self.summary()

    def _repr_html_(self) -> str:
        """In a frame of its own, which shares no style and no script with the notebook."""
        style = "width: 100%; height: 720px; border: 0; resize: vertical"
        return f'<iframe sandbox="allow-scripts" style="{style}" srcdoc="{html.escape(self.html())}"></iframe>'
