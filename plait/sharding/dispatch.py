"""Rows to the ranks that hold their experts, and back: an all-to-all with uneven splits, so no padding travels."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from plait import tree
from plait.ops.library import Eager
from plait.sharding.collectives import Collective, Finish
from plait.sharding.mesh import Group
from plait.sharding.splits import Parts
from plait.torch_private import all_gather


class Plan(NamedTuple):
    """One dispatch, as this rank sees it. Rows arrive sorted by rank, and the experts want them sorted by expert."""

    counts: Tensor  # [ranks, experts], on the host
    sent: list[int]  # rows, to each rank
    received: list[int]
    order: Tensor  # for each of the experts' rows, its place among those that arrive


@dataclass(frozen=True, eq=False)
class PlanDispatch(Eager):
    """`counts -> [plan, the counts of this rank's experts]`. The host waits here, since it has to name the splits."""

    group: Group
    parts: Parts  # each rank's experts

    def __call__(self, counts: Tensor) -> list[Any]:
        every, (first, end) = counts.new_empty(self.group.size * len(counts)), self.parts[self.group.index]
        self.group.launch(all_gather, every, counts, overlap=False)()
        table = (every := every.view(self.group.size, -1)).cpu()
        sent = [int(table[self.group.index, start:stop].sum()) for start, stop in self.parts]
        received, own = table[:, first:end].sum(1).tolist(), every[:, first:end]
        experts = torch.arange(end - first, device=counts.device).repeat(self.group.size)
        order = experts.repeat_interleave(own.flatten(), output_size=sum(received)).argsort(stable=True)
        rows = own.sum(0)
        rows[-1] += _lacking(len(order))
        return [Plan(table, sent, received, order), rows]


@dataclass(frozen=True, eq=False)
class AllToAll(Collective):
    """`([rows], plan) -> [rows]`: to their experts if `outward`, and else back to their tokens."""

    outward: bool

    @property
    def __name__(self) -> str:
        return "all_to_all_dispatch" if self.outward else "all_to_all_combine"

    def launch(self, xs: Sequence[Tensor], length: Any, overlap: bool) -> Finish:
        (rows,), plan = xs, length
        if not self.outward:
            rows = rows.new_empty(len(plan.order), *rows.shape[1:]).index_copy_(0, plan.order, rows[: len(plan.order)])
        arrive = self.send(rows.contiguous(), plan, overlap)
        return lambda: [_by_expert(arrive()[0], plan.order)] if self.outward else arrive()

    def send(self, rows: Tensor, plan: Plan, overlap: bool) -> Finish:
        """Rows that are sorted by rank on both sides."""
        given, taken = (plan.sent, plan.received) if self.outward else (plan.received, plan.sent)
        out = rows.new_empty(sum(taken), *rows.shape[1:])
        splits = {"output_split_sizes": taken, "input_split_sizes": given}
        wait = self.group.launch(dist.all_to_all_single, out, rows, overlap=overlap, **splits)
        return lambda: (wait(), [out])[1]

    def transposed(self) -> Collective:
        return replace(self, outward=not self.outward)

    def sent(self, given: int, result: int) -> float:
        """Under even routing."""
        return given * (1 - 1 / self.group.size)


def _lacking(rows: int) -> int:
    """PyTorch compiles 0 and 1 rows separately, so an idle rank gives its last expert rows of zeros."""
    return max(tree.Ragged.MIN_SIZE - rows, 0)


def _by_expert(rows: Tensor, order: Tensor) -> Tensor:
    rows, lacking = rows.index_select(0, order), _lacking(len(order))
    return torch.cat([rows, rows.new_zeros(lacking, *rows.shape[1:])]) if lacking else rows
