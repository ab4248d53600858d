"""Checkpoints hold a layer's experts stacked in two tensors, as plait does, or in three tensors for each expert."""

from collections.abc import Iterator

from torch import Tensor

from plait.models.params import Spec


def pieces(spec: Spec) -> list[tuple[Spec, int, slice]]:
    """A stack's tensors in the other layout, each with its expert and its rows. Others have none."""
    stem, _, last = spec.name.rpartition(".")
    if not stem.endswith(".experts"):
        return []
    names = ("gate_proj", "up_proj") if last == "gate_up_proj" else (last,)
    rows = spec.shape[1] // len(names)
    return [
        (
            Spec(f"{stem}.{expert}.{name}.weight", spec.axes[1:], (rows, spec.shape[2])),
            expert,
            slice(i * rows, (i + 1) * rows),
        )
        for expert in range(spec.shape[0])
        for i, name in enumerate(names)
    ]


def unstack(spec: Spec, leaf: Tensor) -> Iterator[tuple[str, Tensor]]:
    """A parameter as named tensors, with three for each expert."""
    yield from [(piece.name, leaf[expert, rows]) for piece, expert, rows in pieces(spec)] or [(spec.name, leaf)]
