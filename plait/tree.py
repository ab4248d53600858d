"""Pytrees: nests of dataclasses, lists, tuples and dicts, with tensors at the leaves."""

import dataclasses
from collections.abc import Callable
from typing import Any, TypeVar, dataclass_transform

from torch import Tensor

from plait.torch_private import pytree

T = TypeVar("T")

flatten = pytree.tree_flatten
unflatten = pytree.tree_unflatten


def static(default: Any = dataclasses.MISSING) -> Any:
    """A field of a `node` that is part of its structure, and no child."""
    return dataclasses.field(default=default, metadata={"static": True})


@dataclass_transform(frozen_default=True, field_specifiers=(dataclasses.field,))
def node(cls: type[T]) -> type[T]:
    """Make `cls` a frozen dataclass whose fields are the children of a pytree node. One that is None is no child."""
    cls = dataclasses.dataclass(frozen=True, eq=False)(cls)
    is_static = {field.name: "static" in field.metadata for field in dataclasses.fields(cls) if field.init}  # type: ignore[arg-type]

    def take_apart(value: T) -> tuple[list[Any], Any]:
        fields = {name: getattr(value, name) for name in is_static}
        fixed = {name: fields.pop(name) for name in is_static if is_static[name] or fields[name] is None}
        return list(fields.values()), (tuple(fields), tuple(fixed.items()))

    def with_keys(value: T) -> tuple[list[Any], Any]:
        children, context = take_apart(value)
        return list(zip((pytree.GetAttrKey(name) for name in context[0]), children, strict=True)), context

    def put_together(children: Any, context: Any) -> T:
        return cls(**dict(zip(context[0], children, strict=True)), **dict(context[1]))

    pytree.register_pytree_node(cls, take_apart, put_together, flatten_with_keys_fn=with_keys)
    return cls


class Ragged:
    """A base for nodes whose tensors change size from call to call: `jit` traces all their sizes as symbols.

    PyTorch compiles sizes 0 and 1 separately, so whoever builds such a node pads every axis to `MIN_SIZE`.
    """

    MIN_SIZE = 2


def tensors(tree: Any) -> list[Tensor]:
    """The tensor leaves, in order."""
    return [leaf for leaf in pytree.tree_leaves(tree) if isinstance(leaf, Tensor)]


def hides_tensors(leaf: Any) -> bool:
    """Whether `leaf` has tensors for attributes, as an object has whose class was meant to be a `node`."""
    return not isinstance(leaf, Tensor) and bool(tensors(getattr(leaf, "__dict__", None)))


def named_leaves(tree: Any, is_leaf: Callable[[Any], bool] | None = None) -> dict[str, Any]:
    """The leaves by their dotted paths, such as `layers.0.q.weight`."""
    paths, _ = pytree.tree_flatten_with_path(tree, is_leaf)
    named = {".".join(str(key).strip(".[]'") for key in path): leaf for path, leaf in paths}
    # Keys with dots of their own can spell one path twice.
    return named if len(named) == len(paths) else {pytree.keystr(path): leaf for path, leaf in paths}


def named_tensors(tree: Any) -> dict[str, Tensor]:
    return {name: leaf for name, leaf in named_leaves(tree).items() if isinstance(leaf, Tensor)}


def refill(tree: T, values: Any) -> T:
    """`tree` with its tensor leaves replaced, in order, by the next items of `values`."""
    items = iter(values)
    return map(lambda _: next(items), tree)


def map(f: Callable[..., Any], tree: T, *others: Any) -> T:
    """Apply `f` to each tensor leaf of `tree` and the matching leaves of `others`; keep the other leaves."""
    return pytree.tree_map(lambda x, *rest: f(x, *rest) if isinstance(x, Tensor) else x, tree, *others)


def map_subtrees(f: Callable[..., Any], tree: T, *others: Any, like: Any) -> T:
    """As `map`, but a subtree with the structure of `like` goes to `f` whole."""
    structure = pytree.tree_structure(like)
    return pytree.tree_map(f, tree, *others, is_leaf=lambda x: pytree.tree_structure(x) == structure)
