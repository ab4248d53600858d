"""RoPE and then causal `scaled_dot_product_attention`, as plait's `rope` and `attention` on packed tokens."""

import math
from typing import Any, NamedTuple

import torch
from torch import fx

from plait import ops
from plait.fx.graph import pick
from plait.ops import batched, fused
from plait.passes.matching import Miss, emit, insert, learned, match, movable, name, shape, substitute, value
from plait.passes.spelling import masks, rope
from plait.passes.spelling.views import aten, chain, require_kernel, reshaped, same, unpermute
from plait.target import Target


class _Heads(NamedTuple):
    """A tensor, and the order that permutes it to [..., length, heads, size]."""

    node: fx.Node
    order: list[int]

    @property
    def number(self) -> str:
        return shape(self.node)[self.order[-2]]


def rule(target: Target, node: fx.Node) -> str | None:
    if not (args := match(node, aten.scaled_dot_product_attention.default)):
        return None
    _require_plain(node, *args[:7])
    dtype, axes = value(node).dtype, list(range(value(node).ndim))
    q, k, v = (_Heads(*unpermute(x, [*axes[:-3], axes[-2], axes[-3], axes[-1]], dtype)) for x in args[:3])
    k = _unrepeat(k, dtype)
    v = v if v.number == k.number else _unrepeat(v, dtype)
    if v.number != k.number or not (q.number + k.number).isdigit() or int(q.number) % int(k.number):
        raise Miss("its keys and values are not repeated alike, for a fixed number of heads")

    q_rope, k_rope = _rope("queries", q, node), _rope("keys", k, node)
    if not movable(chain(node, [*q_rope[:3], *k_rope[:3], v.node, args[3]])):
        raise Miss("a tensor is written between RoPE and it")
    if q.order != k.order or not same(q_rope[1:], k_rope[1:], node):
        raise Miss("its queries and keys are not rotated by the same tables")
    tables = q_rope.cos, q_rope.sin
    if any((["1"] * len(axes) + shape(table))[-len(axes) :][q.order[-2]] != "1" for table in tables):
        raise Miss("its angles differ from head to head")
    require_kernel(fused.rope_attention, target, value(q_rope.x), value(k_rope.x), value(v.node))

    size = int(shape(node)[-1])
    paired = shape(q_rope.cos)[-1] != str(size) or all(rope.repeats(t, q_rope.interleaved, node) for t in tables)
    if any(map(learned, tables)):
        if shape(q_rope.cos)[-1] != str(size):
            raise Miss("its angles are learned")
        paired = False
    _replace(node, q.order, q_rope, k_rope.x, v, size // 2 if paired else size)
    style = "interleaved" if q_rope.interleaved else "rotate-half"
    return f"{style} RoPE and causal attention" + ", as table_rope_attention" * (not paired)


def _require_plain(
    node: fx.Node, q: fx.Node, k: fx.Node, v: fx.Node, mask: Any, dropout: Any, causal: bool, scale: Any
) -> None:
    shapes = [shape(x) for x in (q, k, v)]
    if any(len(s) < 3 or "0" in s or [*s[:-3], *s[-2:]] != [*shapes[0][:-3], *shapes[0][-2:]] for s in shapes):
        raise Miss("its queries, keys and values are not all [..., heads, length, size], for one length and size")
    if len(set(map(len, shapes))) > 1 or not shapes[0][-1].isdigit():
        raise Miss("it broadcasts, or its head size varies")
    if dropout != 0:
        raise Miss("it has dropout")
    usual = int(shapes[0][-1]) ** -0.5
    if scale is not None and not (isinstance(scale, float | int) and math.isclose(scale, usual, rel_tol=1e-12)):
        raise Miss(f"its scale is {scale}, not 1 / sqrt(head size)")
    if mask is not None:
        masks.require_causal(mask, node)
    elif not causal and shapes[0][-2] != "1":
        raise Miss("it is not causal")


def _unrepeat(heads: _Heads, dtype: torch.dtype) -> _Heads:
    """Before each KV head was repeated in place, which is what attention does by itself."""
    node, axis = heads.node, heads.order[-2]
    if (args := match(node, aten.repeat_interleave.self_int)) and args[2] in (axis, axis - len(heads.order)):
        return _Heads(*unpermute(args[0], heads.order, dtype))
    expanded = match(reshaped(node), aten.expand.default)
    if expanded and (x := reshaped(expanded[0])):
        before, after = shape(x)[: axis + 1], shape(x)[axis + 1 :]
        widened = shape(node.all_input_nodes[0])
        inserted = shape(expanded[0]) == [*before, "1", *after] and widened == [
            *before,
            *widened[axis + 1 :][:1],
            *after,
        ]
        if inserted and shape(node) == [*before[:-1], heads.number, *after]:
            return _Heads(*unpermute(x, heads.order, dtype))
    return heads


def _rope(role: str, heads: _Heads, node: fx.Node) -> rope.Rope:
    if not (found := rope.read(heads.node, node)):
        raise Miss(f"its {role} come from {name(heads.node)}, and not from a rotation of whole heads")
    if value(found.x).dtype != value(node).dtype:
        raise Miss(f"RoPE changes the dtype of its {role}")
    return found


def _replace(node: fx.Node, order: list[int], q_rope: rope.Rope, k: fx.Node, v: _Heads, width: int) -> None:
    q, cos, sin, interleaved = q_rope
    dtype = value(node).dtype

    def pack(x: fx.Node) -> fx.Node:
        """A norm of each head is packed before it is computed, so that it can be fused too."""
        earlier, its_order = unpermute(x, order, dtype)
        norm = match(earlier, ops.rms_norm)
        if norm and not interleaved and value(norm[0]).dtype == dtype and movable([earlier, node]):
            return emit(node, ops.rms_norm, emit(node, batched.pack_heads, norm[0], its_order, False), *norm[1:])
        return emit(node, batched.pack_heads, x, order, interleaved)

    cos, sin = (
        emit(node, batched.pack_table, t, q, order, interleaved, width, bool(i)) for i, t in enumerate((cos, sin))
    )
    for table, original in zip((cos, sin), q_rope[1:3], strict=True):
        table.meta["learned"] = learned(original)  # of `q`, only the shape is read
    layout = emit(node, batched.whole_sequences, q, order)
    segments, prefixes = (pick(layout, i, value(layout)[i]) for i in range(2))
    packed = pack(q), pack(k), emit(node, batched.pack_heads, *v, False)
    if width == value(q).shape[-1]:
        out = insert(node, batched.table_rope_attention, (*packed, cos, sin, segments, prefixes))
    else:
        rotated = [emit(node, ops.rope, x, cos, sin) for x in packed[:2]]
        out = insert(node, ops.attention, (*rotated, packed[2], segments, prefixes))
    out.meta.update(val=value(packed[0]), learned=learned(node))
    substitute(node, batched.unpack_heads, (out, q, order, list(value(node).dim_order())))
