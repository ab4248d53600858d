"""The tile sizes and launch options for each GPU architecture."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from plait.target import Target


@dataclass(frozen=True)
class Tile:
    """What one program works on at a time, and with how many warps and pipeline stages."""

    rows: int
    columns: int
    warps: int
    stages: int


@dataclass(frozen=True)
class Tuning:
    """One architecture's entry. The forward tiles of an entry must all compile to one kind of matrix instruction."""

    cores: int  # a matmul shrinks its tile until it has about this many programs
    depth: int  # the step along K, which is part of the reduction order
    matmuls: tuple[Tile, ...]  # largest first; the head takes those with 128 columns
    attention: Tile  # queries × keys; the number of keys is part of the reduction order
    decode: Tile  # the same, where segments are short
    query_gradient: Tile  # queries × keys
    key_gradient: Tile  # keys × queries
    elements: int = 2048  # for each program of a kernel that works row by row
    backend: dict[str, int] = field(default_factory=dict)

    def __post_init__(self) -> None:
        assert self.attention.columns == self.decode.columns, "decode and training must visit keys in the same tiles"

    def matmul(self, rows: int, columns: int, allowed: Callable[[Tile], bool]) -> Tile:
        """The largest allowed tile that keeps the chip busy on a result [rows, columns]."""
        *larger, smallest = filter(allowed, self.matmuls)
        busy = (t for t in larger if t.rows <= rows and rows * columns >= 0.75 * self.cores * t.rows * t.columns)
        return next(busy, smallest)

    def rowwise(self, width: int) -> Tile:
        """As many whole rows as make up `elements`, each padded to a power of two."""
        columns = padded(width)
        return Tile(max(1, self.elements // columns), columns, 4 if columns <= 4096 else 8, 1)

    def options(self, tile: Tile) -> dict[str, Any]:
        """Triton's launch options. Left to itself, the compiler would fuse multiply-adds differently in each kernel."""
        return {"num_warps": tile.warps, "num_stages": tile.stages, "enable_fp_fusion": False, **self.backend}


TABLE = {
    Target("cuda", "sm_80"): Tuning(
        cores=108,
        depth=64,
        matmuls=(Tile(128, 256, 8, 3), Tile(128, 128, 8, 3), Tile(32, 128, 4, 4), Tile(32, 32, 4, 6)),
        attention=Tile(128, 64, 8, 3),
        decode=Tile(16, 64, 4, 3),
        query_gradient=Tile(128, 32, 8, 3),
        key_gradient=Tile(128, 32, 8, 3),
    ),
    # With fewer than 64 rows or 4 warps, Triton would leave `wgmma` for `mma`.
    Target("cuda", "sm_90"): Tuning(
        cores=132,
        depth=64,
        matmuls=(Tile(128, 256, 8, 3), Tile(128, 128, 8, 3), Tile(64, 128, 4, 4), Tile(64, 32, 4, 8)),
        attention=Tile(128, 64, 8, 3),
        decode=Tile(64, 64, 4, 3),
        query_gradient=Tile(128, 64, 8, 3),
        key_gradient=Tile(128, 32, 8, 3),
    ),
    # Unless it is pinned, the shape of the `mfma` instruction follows the tile's.
    Target("rocm", "gfx942"): Tuning(
        cores=304,
        depth=64,
        matmuls=(Tile(128, 256, 8, 2), Tile(128, 128, 4, 2), Tile(32, 128, 4, 2), Tile(32, 32, 4, 2)),
        attention=Tile(128, 64, 4, 1),
        decode=Tile(16, 64, 4, 1),
        query_gradient=Tile(64, 32, 4, 1),
        key_gradient=Tile(64, 32, 4, 1),
        backend={"matrix_instr_nonkdim": 16, "kpack": 1},
    ),
}

# Fits 64 KiB of shared memory even in float32. With one tile for every batch, it need not know the instructions.
CONSERVATIVE = Tuning(
    cores=1,
    depth=32,
    matmuls=(Tile(64, 128, 8, 2),),
    attention=Tile(32, 32, 4, 1),
    decode=Tile(32, 32, 4, 1),
    query_gradient=Tile(32, 16, 4, 1),
    key_gradient=Tile(32, 16, 4, 1),
)

# Triton's interpreter pays by the operation. As on a GPU, small batches and decode get tiles of their own.
INTERPRETER = Tuning(
    cores=1,
    depth=64,
    matmuls=(Tile(64, 128, 1, 1), Tile(16, 128, 1, 1)),
    attention=Tile(64, 32, 1, 1),
    decode=Tile(16, 32, 1, 1),
    query_gradient=Tile(64, 32, 1, 1),
    key_gradient=Tile(32, 64, 1, 1),
    elements=16384,
)


def padded(size: int) -> int:
    """The power of two that holds `size`, and at least the 16 that `tl.dot` needs."""
    return max(16, 1 << (size - 1).bit_length())


@functools.cache
def _target(device: torch.device) -> Target:
    return Target.of(device)


def tuning_for(x: Tensor, head_size: int = 0) -> Tuning:
    """The entry for x's device. Those in the table are sized for 16-bit operands and heads of up to 128."""
    target = _target(x.device)
    if target.backend == "cpu":
        return INTERPRETER
    return TABLE.get(target, CONSERVATIVE) if x.element_size() == 2 and head_size <= 128 else CONSERVATIVE
