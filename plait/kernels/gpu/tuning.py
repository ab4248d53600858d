"""The tile sizes and launch options for each GPU architecture."""

import functools
from collections.abc import Sequence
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
    depth: int = 64  # a product's step along K
    resident: int = 0  # if not 0, a matmul has this many programs for each core, and they take the tiles in turn


@dataclass(frozen=True)
class Tuning:
    """One architecture's entry. The forward tiles of an entry must all compile to one kind of matrix instruction."""

    cores: int  # a product shrinks its tile until it has about this many programs
    matmuls: tuple[Tile, ...]  # largest first, here and in the next two
    head: tuple[Tile, ...]  # with 128 columns
    grouped: tuple[Tile, ...]
    attention: Tile  # queries × keys; the number of keys is part of the reduction order
    decode: Tile  # the same, where segments are short
    query_gradient: Tile  # queries × keys
    key_gradient: Tile  # keys × queries
    elements: int = 2048  # for each program of a kernel that works row by row
    bundles: float = 1  # decode bundles sequences until it has about this many programs for each core
    transposed: bool = False
    bulk: bool = False  # whether there is a copy engine for tiles
    backend: dict[str, int] = field(default_factory=dict)

    def __post_init__(self) -> None:
        assert self.attention.columns == self.decode.columns, "decode and training must visit keys in the same tiles"

    def largest(self, tiles: Sequence[Tile], rows: int, columns: int) -> Tile:
        """The first of `tiles` that keeps the chip busy on a result [rows, columns], or else the last."""
        return next((tile for tile in tiles if self._busy(tile, rows, columns)), tiles[-1])

    def matmul(self, rows: int, columns: int, leaves: int) -> tuple[Tile, int]:
        """A tile, and among how many programs its leaves are shared: that is no other order, so any batch may do it."""
        shares = [leaves // each for each in (leaves, 4, 2, 1) if leaves % each == 0]
        # The widest tile leaves no registers for a finished subtree.
        plans = [(tile, n) for n in shares for tile in self.matmuls if tile.columns <= 128 or leaves == 1]
        return next(
            (plan for plan in plans if self._busy(plan[0], max(rows, self.matmuls[-1].rows), columns * plan[1])),
            plans[-1],
        )

    def programs(self, tile: Tile, tiles: int) -> int:
        return min(tiles, tile.resident * self.cores or tiles)

    def _busy(self, tile: Tile, rows: int, columns: int) -> bool:
        return tile.rows <= rows and rows * columns >= 0.7 * self.cores * tile.rows * tile.columns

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
        matmuls=(Tile(128, 256, 8, 3), Tile(128, 128, 8, 3), Tile(32, 128, 4, 4), Tile(32, 32, 4, 6)),
        head=(Tile(128, 128, 8, 3), Tile(32, 128, 4, 4)),
        grouped=(Tile(128, 256, 8, 3), Tile(128, 128, 8, 3), Tile(32, 128, 4, 4), Tile(32, 32, 4, 6)),
        attention=Tile(128, 64, 8, 3),
        decode=Tile(16, 64, 4, 3),
        query_gradient=Tile(128, 32, 8, 3),
        key_gradient=Tile(128, 32, 8, 3),
    ),
    # With fewer than 64 rows or 4 warps, Triton would leave `wgmma` for `mma`.
    Target("cuda", "sm_90"): Tuning(
        cores=132,
        matmuls=(
            Tile(128, 256, 8, 3, resident=1),
            Tile(128, 128, 8, 5, resident=1),
            Tile(64, 128, 4, 4, 128),
            Tile(64, 64, 4, 6, 128),
            Tile(64, 32, 4, 6, 128),
        ),
        head=(Tile(256, 128, 8, 3), Tile(128, 128, 8, 3), Tile(64, 128, 4, 4)),
        grouped=(Tile(128, 256, 8, 3), Tile(128, 128, 8, 3), Tile(64, 128, 4, 4), Tile(64, 32, 4, 8)),
        attention=Tile(128, 128, 8, 3),
        decode=Tile(16, 128, 4, 3),
        query_gradient=Tile(128, 64, 8, 3),
        key_gradient=Tile(64, 32, 4, 3),
        bulk=True,
    ),
    # Unless it is pinned, the shape of the `mfma` instruction follows the tile's.
    Target("rocm", "gfx942"): Tuning(
        cores=304,
        matmuls=(Tile(128, 256, 8, 2), Tile(128, 128, 4, 2), Tile(32, 128, 4, 2), Tile(32, 32, 4, 2)),
        head=(Tile(128, 128, 4, 2), Tile(32, 128, 4, 2)),
        grouped=(Tile(128, 256, 8, 2), Tile(128, 128, 4, 2), Tile(32, 128, 4, 2), Tile(32, 32, 4, 2)),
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
    matmuls=(Tile(64, 128, 8, 2, 32),),
    head=(Tile(64, 128, 8, 2, 32),),
    grouped=(Tile(64, 128, 8, 2, 32),),
    attention=Tile(32, 32, 4, 1),
    decode=Tile(32, 32, 4, 1),
    query_gradient=Tile(32, 16, 4, 1),
    key_gradient=Tile(32, 16, 4, 1),
)

# Triton's interpreter pays by the operation. As on a GPU, small batches and decode get tiles of their own.
INTERPRETER = Tuning(
    cores=2,
    matmuls=(Tile(64, 128, 1, 1, resident=1), Tile(16, 128, 1, 1)),
    head=(Tile(64, 128, 1, 1), Tile(16, 128, 1, 1)),
    grouped=(Tile(64, 128, 1, 1), Tile(16, 128, 1, 1)),
    attention=Tile(64, 32, 1, 1),
    decode=Tile(16, 32, 1, 1),
    query_gradient=Tile(64, 32, 1, 1),
    key_gradient=Tile(32, 64, 1, 1),
    elements=16384,
    bundles=0.5,
    transposed=True,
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
