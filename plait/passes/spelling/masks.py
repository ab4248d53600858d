"""Proves that an attention mask is the causal one, at every size, by working out one element of it in symbols."""

import operator
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import sympy
import torch
from torch import fx

from plait.passes.matching import Miss, match, movable, name, shape, value
from plait.passes.spelling.views import CASTS, COPIES, aten, is_tensor

Index = Sequence[Any]

# Every element is a number, and a truth is 0 or 1.
_ELEMENTWISE: dict[str, Callable[..., Any]] = {
    "add": lambda a, b, alpha: a + alpha * b,
    "sub": lambda a, b, alpha: a - alpha * b,
    **{name: getattr(sympy, name.title()) for name in ("le", "lt", "ge", "gt", "eq", "ne")},
    "where": lambda condition, a, b: sympy.Piecewise((b, sympy.Eq(condition, 0)), (a, True)),
    "masked_fill": lambda x, condition, fill: sympy.Piecewise((x, sympy.Eq(condition, 0)), (fill, True)),
}
_LOGICAL = {
    **dict.fromkeys(("__and__", "bitwise_and", "logical_and"), sympy.And),
    **dict.fromkeys(("__or__", "bitwise_or", "logical_or"), sympy.Or),
    **dict.fromkeys(("bitwise_not", "logical_not"), sympy.Not),
}
_FILLED = {f"{prefix}{kind}{suffix}": kind for kind in ("zeros", "ones", "full") for prefix, suffix in
           (("", ""), ("new_", ""), ("", "_like"))}  # fmt: skip
_WHOLE = (torch.bool, torch.int32, torch.int64)


def require_causal(mask: fx.Node, until: fx.Node) -> None:
    """Raise a `Miss` unless each query sees exactly the keys up to its own."""
    *batch, at, gap = sympy.symbols(f"i:{max(value(mask).ndim, 2)}", integer=True, nonnegative=True)
    reader = _Reader()
    past, future = (reader.element(mask, [*batch, *pair]) for pair in ((at + gap, at), (at, at + gap + 1)))
    if (past, future) != ((1, 0) if value(mask).dtype == torch.bool else (0, -sympy.oo)):
        raise Miss("its mask is not the causal one")
    if not movable([*reader.read, until]):
        raise Miss("a tensor is written after its mask is begun")


class _Reader:
    def __init__(self) -> None:
        self.read: list[fx.Node] = []

    def element(self, node: Any, index: Index) -> Any:
        """`node[index]` as a number, with broadcasting."""
        if not isinstance(node, fx.Node):
            return sympy.sympify(int(node) if float(node).is_integer() else node)
        if node.op == "placeholder":
            raise Miss(f"its mask depends on {name(node)}. Use is_causal=True, and pad on the right without a mask")
        self.read.append(node)
        found = None
        if is_tensor(node) and hasattr(node.target, "tags"):
            sizes = shape(node)
            own = zip(sizes, index[len(index) - len(sizes) :], strict=True)
            with suppress(TypeError):  # sympy's, for a comparison with NaN
                found = self._element(node, [sympy.Integer(0) if size == "1" else i for size, i in own])
        if found is None:
            raise Miss(f"its mask cannot be proved causal through {name(node)}")
        return _as_dtype(found, value(node).dtype)

    def _element(self, node: fx.Node, index: list[Any]) -> Any:
        kind, args = name(node), match(node, node.target)
        if kind in _FILLED:
            fill = {"zeros": 0, "ones": 1}.get(_FILLED[kind], args[2 if kind == "new_full" else 1 % len(args)])
            return self.element(fill, [])
        if kind in _LOGICAL and value(node).dtype == torch.bool:
            return _LOGICAL[kind](*(sympy.Ne(self.element(operand, index), 0) for operand in args))
        if kind in _ELEMENTWISE:
            return _ELEMENTWISE[kind](*(self.element(operand, index) for operand in args))
        if node.target in (aten.arange.default, aten.arange.start) and value(node).dtype in _WHOLE:
            return index[0] + (self.element(args[0], []) if node.target is aten.arange.start else 0)
        if node.target in (*CASTS, *COPIES, aten.detach.default, aten.expand.default):
            return self.element(args[0], index)
        if kind in ("tril", "triu"):
            kept = (operator.le if kind == "tril" else operator.ge)(index[-1] - index[-2], self.element(args[1], []))
            return sympy.Piecewise((self.element(args[0], index), kept), (0, True))
        if kind in ("view", "reshape", "unsqueeze") and node.target is not aten.view.dtype:
            return self._without_ones(node, args[0], index)
        if kind == "index" and None not in args[1] and len(args[1]) == value(args[0]).ndim:
            places = [self.element(part, index) for part in args[1]]
            return self.element(args[0], places) if all(getattr(p, "is_nonnegative", False) for p in places) else None
        return self._along_an_axis(kind, args, index)

    def _without_ones(self, node: fx.Node, x: fx.Node, index: list[Any]) -> Any:
        """A reshape that only adds or drops axes of size 1."""
        if [size for size in shape(x) if size != "1"] != [size for size in shape(node) if size != "1"]:
            return None
        places = (i for size, i in zip(shape(node), index, strict=True) if size != "1")
        return self.element(x, [0 if size == "1" else next(places) for size in shape(x)])

    def _along_an_axis(self, kind: str, args: list[Any], index: list[Any]) -> Any:
        """What `transformers` uses to find sequences that are packed into one row."""

        def at(x: fx.Node, dim: int, place: Any) -> Any:
            moved = list(index)
            moved[dim] = place
            return self.element(x, moved)

        free = sympy.Dummy(integer=True, nonnegative=True)
        if kind == "slice" and args[2] in (0, None) and args[4] == 1:
            return self.element(args[0], index)
        if kind == "cumsum" and not at(args[0], args[1], free).free_symbols:
            return at(args[0], args[1], free) * (index[args[1]] + 1)
        if kind == "diff" and args[1] == 1 and args[3] and shape(args[3])[args[2]] == "1" and args[4] is None:
            x, dim = args[0], args[2]
            first = at(x, dim, 0) - at(args[3], dim, 0)
            return first if at(x, dim, free + 1) - at(x, dim, free) == first else None
        return None


def _number(x: Any) -> Any:
    return x if isinstance(x, sympy.Expr) else sympy.Piecewise((1, x), (0, True))


def _as_dtype(x: Any, dtype: torch.dtype) -> Any:
    x = _number(x)
    if dtype == torch.bool:
        return _number(sympy.Ne(x, 0))
    if not (x.is_integer if dtype in _WHOLE else x in (0, 1) or (x == -sympy.oo and dtype.is_floating_point)):
        raise Miss("its mask cannot be proved causal: it holds numbers other than 0 and -inf")
    return x
