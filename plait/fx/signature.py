"""What a trace may depend on in a call's arguments: their structure, their types, and some of their sizes."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, is_dataclass
from typing import Any

import torch
from torch import Tensor

from plait import tree
from plait.errors import PlaitError
from plait.fx.gradient import Microbatches
from plait.fx.scope import Like
from plait.sharding import Sharded, is_sharded

Pattern = list[int | None]  # every size of every tensor, in order; None where it is a symbol
_INPUTS = Tensor, Sharded, Microbatches


class Call:
    """The arguments of one call, flattened. `inputs` are the graph's: tensors, and micro-batches.

    Of a sharded tensor it holds this rank's part, and in `layouts` how that lies in the whole.
    """

    def __init__(self, arguments: dict[str, Any]) -> None:
        self.arguments = arguments
        leaves, self.structure = tree.flatten(arguments, is_leaf=is_sharded)
        self.leaves = [leaf.local if isinstance(leaf, Sharded) else leaf for leaf in leaves]
        self.layouts = [x.layout if isinstance(x, Sharded) else None for x in leaves if isinstance(x, _INPUTS)]
        self.inputs = [leaf for leaf in self.leaves if isinstance(leaf, Tensor | Microbatches)]
        self.kind = self.structure, [_kind(leaf) for leaf in self.leaves], self.layouts

    def values(self) -> list[Any]:
        return [x if isinstance(x, Tensor) else [tree.tensors(part) for part in x] for x in self.inputs]

    def examples(self) -> list[Tensor]:
        return [leaf for x in self.inputs for leaf in ([x] if isinstance(x, Tensor) else tree.tensors(x.like))]

    def sizes(self) -> list[list[int]]:
        """The sizes of `examples`, once for each micro-batch."""
        choices = [
            [x.shape] if isinstance(x, Tensor) else [_sizes(part) for part in x.items or [x.like]] for x in self.inputs
        ]
        return [list(itertools.chain(*shapes)) for shapes in itertools.product(*choices)]

    def pattern(self, earlier: Sequence[Pattern]) -> Pattern:
        """A size is a symbol if its tensor is `Ragged`, or if it has been seen to vary."""
        roots = [self.arguments, *(x.like for x in self.inputs if isinstance(x, Microbatches))]
        nodes, _ = tree.flatten(roots, is_leaf=lambda x: isinstance(x, tree.Ragged))
        ragged = {id(leaf) for node in nodes if isinstance(node, tree.Ragged) for leaf in tree.tensors(node)}
        owners = [leaf for leaf in self.examples() for _ in leaf.shape]
        return [
            None
            if seen[0] >= tree.Ragged.MIN_SIZE and leaf.is_contiguous() and (id(leaf) in ragged or len(set(seen)) > 1)
            else seen[0]
            for leaf, *seen in zip(owners, *self.sizes(), *earlier, strict=True)
        ]

    def likes(self, pattern: Pattern, symbol: Callable[[int], Any]) -> list[Like]:
        """The types of `examples`, with `symbol(size)` where the pattern has None."""
        fixed = iter(pattern)
        return [
            Like(
                tuple(symbol(size) if next(fixed) is None else size for size in leaf.shape),
                None if leaf.is_contiguous() else leaf.stride(),
                leaf.dtype,
                leaf.device,
            )
            for leaf in self.examples()
        ]

    def device(self) -> torch.device:
        devices = [leaf.device for leaf in self.examples()]
        return next((device for device in devices if device.type != "cpu"), torch.device("cpu"))


@dataclass(frozen=True)
class Signature:
    """The calls that one trace serves."""

    kind: Any
    pattern: Pattern
    conditions: Callable[[Sequence[int]], bool]

    def admits(self, call: Call) -> bool:
        return self.kind == call.kind and all(map(self._fits, call.sizes()))

    def _fits(self, sizes: list[int]) -> bool:
        pairs = list(zip(self.pattern, sizes, strict=True))
        return all(fixed in (size, None) for fixed, size in pairs) and self.conditions(
            [size for fixed, size in pairs if fixed is None]
        )


def _sizes(part: Any) -> list[int]:
    return [size for leaf in tree.tensors(part) for size in leaf.shape]


def _kind(leaf: Any) -> Any:
    if isinstance(leaf, Tensor):
        return leaf.dtype, leaf.device, leaf.ndim, leaf.requires_grad, leaf.is_contiguous() or leaf.stride()
    if isinstance(leaf, Microbatches):
        kinds = [Call({"part": part}).kind for part in [leaf.like, *leaf.items[1:]]]
        if any(kinds[0][2]):
            raise PlaitError("Micro-batches hold whole tensors, the same on every rank.")
        if any(kind != kinds[0] for kind in kinds):
            raise PlaitError("Micro-batches may differ in their sizes, but not in structure, dtype or device.")
        return kinds[0]
    if is_dataclass(leaf) and tree.hides_tensors(leaf):
        raise PlaitError(
            f"jit cannot see the tensors in a {type(leaf).__name__}. Decorate its class with plait.tree.node."
        )
    try:
        hash(leaf)
    except TypeError:
        raise PlaitError(
            f"jit takes tensors, trees of them, and hashable constants; {type(leaf).__name__} is none of these."
        ) from None
    return type(leaf), repr(leaf) if isinstance(leaf, float) else leaf  # 0.0 equals -0.0, and NaN nothing
