"""How a tensor is spread over a mesh, and the one table from logical axes to the mesh's."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn, TypeVar

import torch
from torch import Tensor

from plait import ops, tree
from plait.errors import PlaitError
from plait.sharding.mesh import Group, Mesh

T = TypeVar("T")
Parts = tuple[tuple[int, int], ...]  # (start, stop) for each rank of a group


class Axis(NamedTuple):
    """A logical axis that is cut only at multiples of `unit`. A plain name stands for one with a unit of 1."""

    name: str
    unit: int = 1


EXPERT = ("ep", "tp")  # ranks that each hold some whole experts
MESH_AXES = {"experts": EXPERT, "heads": ("tp",), "kv_heads": ("tp",), "mlp": ("tp",), "vocabulary": ("tp",)}
COPIED = ("kv_heads",)  # with fewer of these than ranks, neighbours hold the same one
STORAGE = ("dp", "ep", "cp")  # ranks that compute with the same weights store them together
DATA = ("dp", "ep")  # ranks that take different micro-batches
REPLICA = ("ep", "cp", "tp")  # ranks that sample the same tokens together


@dataclass(frozen=True)
class Split:
    """Dimension `dim` is spread over the mesh's `axes`, in one of three ways.

    With `parts`, ranks compute on those ranges. With `dealt`, they take rows in turn, whatever their number.
    With neither, they only store equal ranges, and gather them for use.
    """

    axes: tuple[str, ...]
    dim: int
    parts: Parts | None = None
    dealt: bool = False

    @property
    def stored(self) -> bool:
        return self.parts is None and not self.dealt

    def ranges(self, size: int, ranks: int) -> Parts:
        step = -(-size // ranks)
        return self.parts or tuple((min(i * step, size), min((i + 1) * step, size)) for i in range(ranks))

    def length(self, size: Any, group: Group) -> Any:
        """This rank's share of `size`. Dealt rows are padded, to 2 at least: PyTorch compiles 0 and 1 separately."""
        if self.dealt:
            return size // group.size + 2
        start, stop = self.ranges(size, group.size)[group.index]
        return stop - start

    def __str__(self) -> str:
        return f"{self.dim}: {'×'.join(self.axes)}" + " dealt" * self.dealt + " stored" * self.stored


Splits = tuple[Split, ...]  # on one dimension, each cuts what the one before it has left


def local_shape(shape: Sequence[Any], splits: Splits, mesh: Mesh) -> list[Any]:
    local = list(shape)
    for split in splits:
        local[split.dim] = split.length(local[split.dim], mesh.group(*split.axes))
    return local


@dataclass(frozen=True)
class Layout:
    mesh: Mesh
    shape: tuple[int, ...]
    splits: Splits

    def box(self, rank: int | None = None) -> tuple[slice, ...]:
        """The part of the whole tensor that `rank` holds."""
        box = [slice(0, size) for size in self.shape]
        for split in self.splits:
            group, span = self.mesh.group(*split.axes, rank=rank), box[split.dim]
            start, stop = split.ranges(span.stop - span.start, group.size)[group.index]
            box[split.dim] = slice(span.start + start, span.start + stop)
        return tuple(box)

    def hold(self, local: Tensor) -> Any:
        """The leaf for this rank's part: a plain tensor, if that is all of it."""
        return Sharded(local, self) if self.splits else local


@functools.cache
def replicas(mesh: Mesh, splits: Splits, rank: int) -> Group:
    """The ranks that hold the same part as `rank`."""

    def part(rank: int) -> list[int]:
        places = [(split.parts, mesh.group(*split.axes, rank=rank).index) for split in splits]
        return [parts.index(parts[i]) if parts and parts[i][0] < parts[i][1] else i for parts, i in places]

    ranks = tuple(other for other in range(mesh.size) if part(other) == part(rank))
    free = mesh.group(*(axis for axis in mesh.sizes if all(axis not in split.axes for split in splits)), rank=rank)
    return free if free.ranks == ranks else Group("copies", ranks, ranks.index(rank))


@tree.node
class Sharded:
    """This rank's part of a tensor. `jit` takes it as the whole tensor, and `tree.map` sees the part."""

    local: Tensor
    layout: Layout = tree.static()

    @property
    def shape(self) -> torch.Size:
        return torch.Size(self.layout.shape)

    @property
    def dtype(self) -> torch.dtype:
        return self.local.dtype

    @property
    def nbytes(self) -> int:
        return self.shape.numel() * self.dtype.itemsize

    @property
    def device(self) -> torch.device:
        return self.local.device

    @classmethod
    def __torch_function__(cls, *_: Any, **__: Any) -> NoReturn:
        raise PlaitError("A sharded tensor must be an argument of a compiled function. plait.gather makes it whole.")


def is_sharded(leaf: Any) -> bool:
    return isinstance(leaf, Sharded)


class Annotated:
    """A base for nodes that know their tensors' logical axes, as a model's parameters do."""

    def axes(self, mesh: Mesh) -> Sequence[Sequence[str | Axis | None]]:
        """Those of each tensor in turn. It refuses a mesh that does not fit."""
        raise NotImplementedError


@functools.cache
def layout(mesh: Mesh, shape: tuple[int, ...], axes: tuple[str | Axis | None, ...], stored: bool = True) -> Layout:
    """A tensor's layout by its logical `axes`. If it is `stored`, ranks that would hold the same part share that."""
    if len(axes) != len(shape):
        raise PlaitError(f"A tensor of shape {list(shape)} cannot have the axes {axes}.")
    splits: list[Split] = []
    for dim, (size, axis) in enumerate(zip(shape, axes, strict=True)):
        name, unit = axis if isinstance(axis, Axis) else (axis or "", 1)
        if (ranks := mesh.group(*MESH_AXES.get(name, ())).size) > 1 and not (name in COPIED and size == unit):
            unit = ops.vocabulary_leaf(size) if name == "vocabulary" else unit
            splits.append(Split(_used(mesh, MESH_AXES[name]), dim, _parts(size, unit, ranks, name in COPIED)))
    taken = [axis for split in splits for axis in split.axes]
    if len(set(taken)) < len(taken):
        raise PlaitError(f"Two of the axes {axes} belong to the same axis of the mesh.")
    if stored and shape and (storage := _used(mesh, [axis for axis in STORAGE if axis not in taken])):
        splits.append(Split(storage, 0))
    return Layout(mesh, shape, tuple(splits))


def layouts(value: Any, mesh: Mesh, axes: Any = None, stored: bool = True) -> list[Layout]:
    """A layout for each tensor of the tree `value`: by the parallel tree `axes`, or by its `Annotated` nodes."""
    if axes is None:
        nodes = tree.flatten(value, is_leaf=lambda x: isinstance(x, Annotated | Sharded))[0]
        named = [each for node in nodes for each in _own_axes(node, mesh)]
    else:
        leaves, structure = tree.flatten(value, is_leaf=is_sharded)
        try:
            named = [each for x, each in zip(leaves, structure.flatten_up_to(axes), strict=True) if _is_tensor(x)]
        except ValueError as error:
            raise PlaitError(f"The axes do not have the structure of the tensors: {error}") from None
    return [
        Layout(mesh, tuple(x.shape), ()) if each is None else layout(mesh, tuple(x.shape), tuple(each), stored)
        for x, each in zip(whole_leaves(value), named, strict=True)
    ]


def whole_leaves(value: Any) -> list[Tensor | Sharded]:
    return [leaf for leaf in tree.flatten(value, is_leaf=is_sharded)[0] if _is_tensor(leaf)]


def mesh_of(value: Any) -> Mesh:
    """The mesh over which a tree's tensors are spread."""
    meshes = {leaf.layout.mesh for leaf in whole_leaves(value) if isinstance(leaf, Sharded)}
    if len(meshes) > 1:
        raise PlaitError(f"These tensors lie on different meshes: {' and '.join(sorted(map(str, meshes)))}.")
    return meshes.pop() if meshes else Mesh()


def map_whole(f: Callable[..., Any], value: T, *columns: Sequence[Any]) -> T:
    """Apply `f` to each of `whole_leaves`, with the next item of each column."""
    leaves, structure = tree.flatten(value, is_leaf=is_sharded)
    rests = [iter(column) for column in columns]
    return tree.unflatten([f(x, *map(next, rests)) if _is_tensor(x) else x for x in leaves], structure)


def shard(value: T, mesh: Mesh, axes: Any = None) -> T:
    """Keep this rank's part of a tree of whole tensors, which all ranks hold alike. See `layouts` for `axes`."""
    if any(map(is_sharded, whole_leaves(value))):
        raise PlaitError("These tensors are sharded already. plait.sharding.reshard moves them to another layout.")
    mesh.connect()
    return map_whole(lambda x, each: each.hold(x[each.box()].clone()), value, layouts(value, mesh, axes))


def _is_tensor(leaf: Any) -> bool:
    return isinstance(leaf, Tensor | Sharded)


def _own_axes(node: Any, mesh: Mesh) -> Sequence[Any]:
    return node.axes(mesh) if isinstance(node, Annotated) else [None] * _is_tensor(node)


def _used(mesh: Mesh, axes: Sequence[str]) -> tuple[str, ...]:
    return tuple(axis for axis in axes if mesh.sizes[axis] > 1)


def _parts(size: int, unit: int, ranks: int, copied: bool) -> Parts:
    units = -(-size // unit)
    if copied and units < ranks:
        return tuple((i * units // ranks * unit, (i * units // ranks + 1) * unit) for i in range(ranks))
    edges = [min(-(-i * units // ranks) * unit, size) for i in range(ranks + 1)]
    return tuple(itertools.pairwise(edges))


def on_dim(split: Split, dim: int) -> Split:
    return dataclasses.replace(split, dim=dim)
