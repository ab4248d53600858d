"""Replays a function of tensors from CUDA (or HIP) graphs, one graph for each set of input shapes."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from plait import tree


def bucket(size: int) -> int:
    """The next power of two up to 64, then the next multiple of 64."""
    return 1 << (size - 1).bit_length() if size <= 64 else -(-size // 64) * 64


class Graphs:
    """Calls `f`, which may write to its input. Without `capture`, no graph is made."""

    def __init__(self, f: Callable[[Any], Any], device: torch.device, capture: bool) -> None:
        self.f, self.device, self.capture = f, device, capture
        self.pool = torch.cuda.graph_pool_handle() if capture else None
        self.captured: dict[tuple[torch.Size, ...], tuple[torch.cuda.CUDAGraph, Any, Any]] = {}

    def __call__(self, inputs: Any, times: int) -> tuple[Any, Any]:
        """The input as it is after `times` calls, and the last one's result. Both are valid until the next call."""
        leaves = tree.tensors(inputs)
        shapes = tuple(leaf.shape for leaf in leaves)
        if shapes in self.captured:
            buffers = self.captured[shapes][1]
            for buffer, leaf in zip(tree.tensors(buffers), leaves, strict=True):
                buffer.copy_(leaf, non_blocking=True)
        else:
            buffers = tree.map(lambda leaf: leaf.to(self.device), inputs)
            result, times = self.f(buffers), times - 1  # compiling and loading kernels cannot be captured
            if self.capture:
                self.captured[shapes] = self._capture(buffers)
        for _ in range(times):
            if self.capture:
                graph, _, result = self.captured[shapes]
                graph.replay()
            else:
                result = self.f(buffers)
        return buffers, result

    def _capture(self, buffers: Any) -> tuple[torch.cuda.CUDAGraph, Any, Any]:
        """`torch.cuda.graph` would also wait for the device and empty the allocator's cache, in every rollout."""
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.stream(_side_stream(self.device)):
            graph.capture_begin(self.pool, capture_error_mode="thread_local")
            try:
                result = self.f(buffers)
            finally:
                graph.capture_end()
        return graph, buffers, result


_side_stream = functools.cache(torch.cuda.Stream)
