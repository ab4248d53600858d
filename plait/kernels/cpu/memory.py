"""Large results in memory that has been used before: paging a gradient in takes longer than computing it."""

import math
import weakref
from collections import defaultdict, deque

import numpy as np
import torch
from torch import Tensor

LARGE = 1 << 20  # elements; the C library reuses smaller blocks by itself
LINE = 16  # elements in a cache line

# For each power of two, a block for each of two half-batches: what stays behind does not grow with the layers.
_spare: dict[int, deque[np.ndarray]] = defaultdict(lambda: deque(maxlen=2))


def empty(*shape: int) -> Tensor:
    """As `torch.empty`, in float32."""
    count = math.prod(shape)
    if count < LARGE:
        return torch.empty(shape)
    size = 1 << (count - 1).bit_length()
    spare = _spare[size]
    block = spare.pop() if spare else np.empty(size + LINE, np.float32)  # pages that are never touched cost nothing
    array = block[-block.ctypes.data // 4 % LINE :][:count].reshape(shape)
    weakref.finalize(array, spare.append, block)  # the tensor's storage holds `array`
    return torch.from_numpy(array)
