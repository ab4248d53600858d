"""What the compiler did with a program, and what the result costs, as a few tables."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from plait.fx import costs, dump
from plait.fx.flops import Work
from plait.fx.program import Program


class Table(NamedTuple):
    """The first heading is its title."""

    headings: Sequence[str]
    rows: Sequence[Sequence[str]]

    def __str__(self) -> str:
        lines = [self.headings, *([f"  {first}", *rest] for first, *rest in self.rows)]
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)


def size(count: float) -> str:
    power = min(max(int(count).bit_length() - 1, 0) // 10, 4)
    return f"{count / 1024**power:.4g} {('B', 'KiB', 'MiB', 'GiB', 'TiB')[power]}"


def flop(count: float, per_key: bool = False) -> str:
    power = min((len(str(int(count))) - 1) // 3, 6)
    return f"{count / 1000**power:.4g} {' kMGTPE'[power].strip()}FLOP" + " per key" * per_key


def tables(stages: dict[str, Program], work: list[Work]) -> list[Table]:
    """Those that have rows. Costs are one rank's, for one micro-batch."""
    program = list(stages.values())[-1]
    return [table for table in (_passes(stages), _work(work), _traffic(program), _memory(program)) if table.rows]


def _passes(stages: dict[str, Program]) -> Table:
    rows = []
    for (_, before), (name, after) in itertools.pairwise(stages.items()):
        notes = Counter(note.text for note in after.notes[len(before.notes) :])
        rows += [(name * (not i), text + f" (x{n})" * (n > 1)) for i, (text, n) in enumerate(notes.items())]
    return Table(("Passes", ""), rows)


def _work(work: list[Work]) -> Table:
    groups = defaultdict[tuple[str, bool], list[Work]](list)
    for each in work:
        groups[dump.op_name(each.node.target), each.per_key].append(each)
    if len(known := [group for (_, per_key), group in groups.items() if not per_key]) > 1:
        groups["total" + " without attention" * (len(known) < len(groups)), False] = [*itertools.chain(*known)]
    rows = [
        (
            name,
            str(sum(each.calls for each in group)),
            flop(sum(each.calls * each.forward for each in group), per_key),
            flop(back, per_key) if (back := sum(each.calls * each.backward for each in group)) else "",
        )
        for (name, per_key), group in groups.items()
    ]
    return Table(("Products", "calls", "forward", "backward" * any(row[3] for row in rows)), rows)


def _traffic(program: Program) -> Table:
    calls = Counter[tuple[str, str, str, str, float]]()
    for each in (traffic := costs.traffic(program)):
        collective = each.collective
        calls[collective.__name__, collective.group.name, each.phase, dump.place(each.node), each.bytes] += each.calls
    rows = [(*names, str(n), size(sent), size(n * sent)) for (*names, sent), n in calls.items()]
    if len(rows) > 1:
        rows.append(("total", "", "", "", str(calls.total()), "", size(sum(x.calls * x.bytes for x in traffic))))
    return Table(("Collectives", "over", "in", "from", "calls", "sent in each", "sent"), rows)


def _memory(program: Program) -> Table:
    memory = costs.memory(program)
    rows = [(name, size(n)) for name in ("arguments", "gradients", "activations") if (n := getattr(memory, name))]
    return Table(("Memory", ""), rows + [("trips computed again", str(memory.recomputed))] * bool(memory.recomputed))
