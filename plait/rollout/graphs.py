"""Replays a function of tensors from CUDA (or HIP) graphs, one graph for each set of input shapes."""

from collections.abc import Callable
from typing import Any

import torch

from plait import tree


def bucket(size: int) -> int:
    """The next power of two up to 64, then the next multiple of 64."""
    return 1 << (size - 1).bit_length() if size <= 64 else -(-size // 64) * 64


class Graphs:
    """Calls `f`, which must be safe to run twice on one input. Its result is valid until the next call."""

    def __init__(self, f: Callable[[Any], Any], device: torch.device) -> None:
        self.f, self.device = f, device
        self.pool = torch.cuda.graph_pool_handle()
        self.captured: dict[tuple[torch.Size, ...], tuple[torch.cuda.CUDAGraph, Any, Any]] = {}

    def __call__(self, inputs: Any) -> Any:
        leaves = tree.tensors(inputs)
        shapes = tuple(leaf.shape for leaf in leaves)
        if shapes not in self.captured:
            self.captured[shapes] = self._capture(tree.map(lambda leaf: leaf.to(self.device), inputs))
        graph, buffers, outputs = self.captured[shapes]
        for buffer, leaf in zip(tree.tensors(buffers), leaves, strict=True):
            buffer.copy_(leaf, non_blocking=True)
        graph.replay()
        return outputs

    def _capture(self, buffers: Any) -> tuple[torch.cuda.CUDAGraph, Any, Any]:
        self.f(buffers)  # compiling and loading kernels cannot be captured
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, pool=self.pool):
            outputs = self.f(buffers)
        return graph, buffers, outputs
