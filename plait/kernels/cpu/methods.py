"""Ways to multiply in which a result's bits depend on neither the other rows nor the other columns.

No CPU library promises that, so each way to multiply is tried on this machine, once for each shape of weight.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from plait import torch_private

PROBED_ROWS = (1, 2, 3, 5, 8, 13, 32, 57, 130)
BLOCK_ROWS, BLOCK_COLUMNS = 32, 256
IMAGE_WIDTHS = (32, 16, 8, 4)


class Method(NamedTuple):
    """`multiply(x, prepare(weight))` is `x @ weight.T`; `pack` is a slower `prepare` for a weight in frequent use."""

    multiply: Callable[[Tensor, Any], Tensor]
    prepare: Callable[[Tensor], Any]
    pack: Callable[[Tensor], Any]


def _onednn(x: Tensor, weight: Tensor) -> Tensor:
    if len(x) == 1:  # a single row would take the matrix-vector path
        return _onednn(x.repeat(2, 1), weight)[:1]
    return torch_private.onednn_linear(x.contiguous(), weight)


def _onednn_pack(weight: Tensor) -> Tensor:
    return torch_private.onednn_pack(weight.contiguous())


def _padded(x: Tensor, multiple: int) -> Tensor:
    """Contiguous, with rows of zeros up to a `multiple`. `F.pad` would write all rows twice."""
    if not len(x) % multiple:
        return x.contiguous()
    padded = x.new_empty(len(x) + -len(x) % multiple, x.shape[1])
    padded[: len(x)], padded[len(x) :] = x, 0
    return padded


def _in_blocks(x: Tensor, weight: Tensor) -> Tensor:
    blocks = _padded(x, BLOCK_ROWS).split(BLOCK_ROWS)
    return torch.cat([F.linear(block, weight) for block in blocks])[: len(x)]


ONEDNN = Method(_onednn, Tensor.contiguous, _onednn_pack)
ONEDNN_PACKED = Method(_onednn, _onednn_pack, _onednn_pack)
BLOCKS = Method(_in_blocks, Tensor.contiguous, Tensor.contiguous)  # every call has the same shape


def _in_columns(method: Method) -> Method:
    """`method` on weights of one height."""

    def prepare(weight: Tensor) -> tuple[int, list[Any]]:
        blocks = _padded(weight, BLOCK_COLUMNS).split(BLOCK_COLUMNS)
        return len(weight), [method.pack(block) for block in blocks]

    def multiply(x: Tensor, weight: tuple[int, list[Any]]) -> Tensor:
        return torch.cat([method.multiply(x, block) for block in weight[1]], 1)[:, : weight[0]].contiguous()

    return Method(multiply, prepare, prepare)


def _in_leaves(method: Method, leaves: int) -> Method:
    """`method` on each of so many parts of the inputs, with the products side by side."""

    def each(prepare: Callable[[Tensor], Any]) -> Callable[[Tensor], Any]:
        return lambda weight: [prepare(part) for part in weight.chunk(leaves, 1)]

    def multiply(x: Tensor, weight: list[Any]) -> Tensor:
        return torch.cat(list(map(method.multiply, x.chunk(leaves, 1), weight)), 1)

    return method if leaves == 1 else Method(multiply, each(method.prepare), each(method.pack))


def _convolution(leaves: int) -> Method:
    """As `_in_leaves`, in one call: rows are pixels, and leaves are groups. oneDNN has faster code for this."""

    def prepare(weight: Tensor) -> Tensor:
        return weight.unflatten(1, (leaves, -1)).transpose(0, 1).flatten(0, 1).contiguous()[:, :, None, None]

    def multiply(x: Tensor, filters: Tensor) -> Tensor:
        rows, inputs = x.shape
        width = next(width for width in IMAGE_WIDTHS if -rows % width <= 3 + rows // 12)
        x = _padded(x, width)
        images = x.as_strided((-(-rows // width), inputs, 1, width), (width * inputs, 1, width * inputs, inputs))
        out = torch_private.onednn_convolve(images, filters, leaves).contiguous(memory_format=torch.channels_last)
        return out.as_strided_((rows, out.shape[1]), (out.shape[1], 1))

    return Method(multiply, prepare, lambda w: torch_private.onednn_pack_filters(prepare(w), leaves, IMAGE_WIDTHS[0]))


def _packs_alike(outputs: int, inputs: int, leaves: int) -> bool:
    """oneDNN's layout follows the images' width, and goes from one to another a hundred times slower than it packs."""
    filters = torch.zeros(leaves * outputs, inputs // leaves, 1, 1)
    packed = (torch_private.onednn_pack_filters(filters, leaves, width) for width in IMAGE_WIDTHS)
    return len(set(map(torch_private.onednn_layout, packed))) == 1


def agrees(method: Method, standard: Method, outputs: int, inputs: int) -> bool:
    """Whether `method` gives, for any number of rows, the bits that `standard` gives for many."""
    generator = torch.Generator().manual_seed(0)
    x, weight = (torch.rand(rows, inputs, generator=generator) - 0.5 for rows in (520, outputs))
    whole, plain, packed = standard.multiply(x, standard.prepare(weight)), method.prepare(weight), method.pack(weight)
    trials = [(len(x), plain), *((rows, form) for rows in PROBED_ROWS for form in (plain, packed))]
    return all(torch.equal(method.multiply(x[-rows:], form), whole[-rows:]) for rows, form in trials)


def _libraries() -> tuple[Method, ...]:
    return (ONEDNN, ONEDNN_PACKED) if torch.backends.mkldnn.is_available() else ()


@functools.cache
def _standard(inputs: int, threads: int) -> Method:
    """It follows from the number of inputs alone, so ranks that share the columns have the same one."""
    return _in_columns(next((each for each in _libraries() if agrees(each, each, BLOCK_COLUMNS, inputs)), BLOCKS))


@functools.cache
def fastest(outputs: int, inputs: int, leaves: int, threads: int) -> Method:
    """Of those with the standard's bits. It gives the leaves' products side by side."""
    standard = _in_leaves(_standard(inputs // leaves, threads), leaves)
    candidates = [_in_leaves(each, leaves) for each in (*_libraries(), BLOCKS)]
    if _libraries() and _packs_alike(outputs, inputs, leaves):
        candidates.insert(0, _convolution(leaves))
    return next((method for method in candidates if agrees(method, standard, outputs, inputs)), standard)
