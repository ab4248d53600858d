"""Where each token lies, and which keys it may read.

Tokens lie on one packed axis, in *segments*: runs of consecutive tokens of one sequence. A segment is a row
`(start, length, offset)`: it holds rows `start` to `start + length` of the axis, at positions from `offset` on.
Segments are sorted by `start` and may be empty. A token in no segment is padding: it attends to nothing, nothing
attends to it, and attention gives zeros there.
"""

from torch import Tensor

from plait import tree


@tree.node
class Packed(tree.Ragged):
    """Whole sequences, for training. Completions that share a prompt name the same prefix."""

    positions: Tensor  # [tokens] int64
    segments: Tensor  # [segments, 3] int32
    prefixes: Tensor  # [segments] int32: the row at which a segment's first `offset` keys start


@tree.node
class Paged(tree.Ragged):
    """New tokens of sequences whose keys lie in a cache. Completions that share a prompt name the same pages."""

    positions: Tensor  # [tokens] int64
    segments: Tensor  # [segments, 3] int32
    pages: Tensor  # [segments, pages] int32: position p lies on page `pages[segment, p // page size]`
    slots: Tensor  # [tokens] int64: where each new key goes, as page * page size + place on the page


@tree.node
class Cache:
    """One layer's rotated keys and its values. A place that was never written may hold anything, NaN too."""

    keys: Tensor  # [pages, page size, kv heads, head size]
    values: Tensor  # the same
