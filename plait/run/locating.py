"""Finds the first layer and op at which two ways to compute the same tokens differ.

The programs are compiled again, with a tap on each kernel's input and outputs that keeps a hash of every row. So the
two ways may batch, order and pad their tokens as they like: each row of the first must occur in the second.
"""

import operator
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import torch
import xxhash
from torch import Tensor, fx

from plait import models, passes, rl, rollout, tree
from plait.fx import Program
from plait.fx.graph import clone
from plait.fx.loops import Scan
from plait.kernels.kernel import opaque
from plait.ops import Cache
from plait.passes.matching import insert, op_name, source
from plait.rollout.decode import PAGE_SIZE, Segment, make_tick
from plait.rollout.runner import compile_decode
from plait.run.crew import Crew
from plait.run.trainer import Trainer


class _Place(NamedTuple):
    """It is the same in training and in decoding."""

    layer: int | None
    op: str
    nth: int  # among the layer's ops of that name, from 1
    side: int  # the output's index, or -1 for the input


class _Site(NamedTuple):
    place: _Place
    kernel: str
    source: str
    in_layer: bool
    opens_layer: bool


@dataclass
class _Record:
    """The places are in the order of the computation."""

    rows: dict[_Place, set[bytes]] = field(default_factory=lambda: defaultdict(set))
    sites: dict[_Place, _Site] = field(default_factory=dict)
    layer: int = -1


_sites: dict[str, _Site] = {}
_record: ContextVar[_Record] = ContextVar("record")


@opaque(lambda x, key: x.new_empty(x.shape))
def _tap(x: Tensor, key: str) -> Tensor:
    record, site = _record.get(), _sites[key]
    record.layer += site.opens_layer
    place = site.place._replace(layer=record.layer if site.in_layer else None)
    record.sites[place] = site
    rows = x.unsqueeze(-1).flatten(1).double().cpu().numpy()
    record.rows[place].update(xxhash.xxh3_64_digest(row.tobytes()) for row in rows)
    return x.clone(memory_format=torch.contiguous_format)


def _add_taps(program: Program, only: str | None) -> Program:
    program = replace(program, graph=clone(program.graph))
    layers = [node.target.body for node in program.nodes() if isinstance(node.target, Scan)]
    seen: Counter[tuple[fx.Graph, str]] = Counter()
    opened = set()
    for node in [node for node in program.nodes() if "kernel" in node.meta]:
        op, in_layer = op_name(node).removeprefix("paged_"), node.graph in layers
        seen[node.graph, op] += 1
        for side, value, readers in _sides(node, op) if only in (None, op) else ():
            place, opens = _Place(None, op, seen[node.graph, op], side), in_layer and node.graph not in opened
            opened.add(node.graph)
            site = _Site(place, node.meta["kernel"].name, source(node), in_layer, opens)
            _sites[str(site)] = site
            tap = insert(node if side < 0 else value.next, _tap, (value, str(site)))
            tap.meta["val"] = value.meta["val"]
            for reader in readers:
                reader.replace_input_with(value, tap)
    return program


def _sides(node: fx.Node, op: str) -> Iterator[tuple[int, Any, list[fx.Node]]]:
    """The floating-point tensors with a row for each token that go in and come out, and who reads each."""
    items = [(user.args[1], user) for user in node.users if user.target is operator.getitem]
    given = [] if op == "embedding" else [(-1, node.args[0])]
    for side, value in [*given, *(items or [(0, node)])]:
        if isinstance(fake := value.meta.get("val"), Tensor) and fake.is_floating_point():  # type: ignore[union-attr]
            yield side, value, [node] if side < 0 else list(value.users)  # type: ignore[misc,union-attr,operator]


def _jit(only: str | None = None) -> Any:
    return partial(passes.jit, pipeline=[*passes.default(), partial(_add_taps, only=only)])


def _recorded(run: Callable[[Any], Any], batches: Any) -> _Record:
    token = _record.set(record := _Record())
    try:
        for batch in batches:
            record.layer = -1
            with torch.no_grad():
                run(batch)
    finally:
        _record.reset(token)
    return record


def _packed(groups: Sequence[rollout.Group], **options: Any) -> Any:
    return rl.pack(groups, [[1.0] * len(group.completions) for group in groups], **options)


def _difference(a: _Record, b: _Record, between: str) -> str | None:
    for place, site in a.sites.items():
        if place in b.sites and not a.rows[place] <= b.rows[place]:
            layer = "outside the layers" if place.layer is None else f"in layer {place.layer}"
            kernels = " and ".join(dict.fromkeys([site.kernel, b.sites[place].kernel]))
            op = f"{place.op} number {place.nth} ({kernels}, at {site.source})"
            what = f"the ops that lead to {op}" if place.side < 0 else op
            return f"The first difference between {between} arises {layer}, in {what}."
    return None


def on_one_device(model: models.Model, params: models.Params[Tensor], groups: Sequence[rollout.Group]) -> str:
    """Each side is first compared with itself at other batch sizes, which tells a kernel from its twin."""
    device, weights = params.embedding.device, model.cast(params)
    sequences = [(len(g.prompt), [*g.prompt, *each.ids[:-1]]) for g in groups for each in g.completions]
    pages = -(-max(len(ids) for _, ids in sequences) // PAGE_SIZE)
    shape = 1 + pages * len(sequences), PAGE_SIZE, model.config.kv_heads, model.config.head_size
    cache = [Cache(*(torch.zeros(shape, dtype=model.dtype, device=device) for _ in "kv")) for _ in params.layers]
    decode, score = compile_decode(model, _jit()), _jit()(model.score)

    def segment(i: int, start: int, stop: int) -> Segment:
        return Segment(sequences[i][1][start:stop], start, [1 + i * pages + page for page in range(pages)], (1.0, -1.0))

    def sampled(ticks: Any) -> _Record:
        return _recorded(lambda work: decode(weights, cache, tree.map(lambda x: x.to(device), make_tick(work))), ticks)

    def trained(**options: Any) -> _Record:
        return _recorded(partial(score, params), _packed(groups, **options))

    steps = [
        [segment(i, 0, prompt), *(segment(i, at, at + 1) for at in range(prompt, len(ids)))]
        for i, (prompt, ids) in enumerate(sequences)
    ]
    at_once, training = sampled([[segment(i, 0, len(ids)) for i, (_, ids) in enumerate(sequences)]]), trained()
    return (
        _difference(at_once, sampled(zip(*steps, strict=True)), "a prefill and decoding")
        or _difference(at_once, sampled([step] for each in steps for step in each), "a batch and a sequence alone")
        or _difference(training, trained(token_budget=1), "a large and a small micro-batch")
        or _difference(at_once, training, "rollout and training")
        or "Every op agrees up to the head, so the difference arises between head_sample and head_logprobs."
    )


def on_ranks(model: models.Model, params: models.Params[Tensor], groups: Sequence[rollout.Group], crew: Crew) -> str:
    """Only the norms are compared: between them, a rank holds parts of rows."""
    whole = _recorded(partial(_jit("rms_norm")(model.score), params), _packed(groups))
    spread = crew.call(_record_on_ranks, groups)
    found = _difference(whole, spread, f"one rank and {crew.trainer.mesh}")
    return found or "Every norm agrees with one rank's, so the difference arises in the head."


def _record_on_ranks(trainer: Trainer, groups: Sequence[rollout.Group]) -> _Record:
    record = _recorded(partial(_jit("rms_norm")(trainer.model.score), trainer.state.params), _packed(groups))
    for rows in trainer.mesh.everyone.exchange(dict(record.rows)):
        for place, hashes in rows.items():
            record.rows[place] |= hashes
    return record
