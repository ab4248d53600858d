"""Keeps gathered weights out of what autograd saves: the backward pass gathers them again, one layer ahead."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor

Launch = Callable[[], Callable[[], list[Tensor]]]


class _Source:
    """One gather. Its results live as long as the part of the autograd graph that needs them."""

    def __init__(self, launch: Launch) -> None:
        self.launch, self.saved = launch, False
        self.earlier: _Source | None = None
        self._finish: Any = None
        self._results: list[Tensor] = []

    def start(self) -> None:
        if not self._finish and not self._results:
            self._finish = self.launch()

    def results(self) -> list[Tensor]:
        if not self._results:
            self.start()
            self._results, self._finish = self._finish(), None
            if self.earlier:
                self.earlier.start()
        return self._results


def mark(gathered: Sequence[Tensor], launch: Launch) -> None:
    """Each of `gathered` has a storage of its own, and `launch()()` makes them again."""
    source = _Source(launch)
    for index, x in enumerate(gathered):
        x.untyped_storage().gathered = source, index  # type: ignore[attr-defined]


def dropping() -> AbstractContextManager[None]:
    """The context for one forward pass."""
    latest: list[_Source] = []

    def pack(x: Tensor) -> Any:
        source, index = getattr(x.untyped_storage(), "gathered", (None, 0))
        if source is None:
            return x.detach()
        if not source.saved:
            source.saved, source.earlier = True, latest.pop() if latest else None
            latest.append(source)
        return source, index, (x.shape, x.stride(), x.storage_offset())

    def unpack(saved: Any) -> Tensor:
        latest.clear()
        if isinstance(saved, Tensor):
            return saved
        source, index, view = saved
        return source.results()[index].as_strided(*view)

    return torch.autograd.graph.saved_tensors_hooks(pack, unpack)
