"""Many ranks: their mesh, how a tensor is spread over them, and the collectives between them."""

from plait.sharding.mesh import Group, Mesh
from plait.sharding.moving import gather, reshard
from plait.sharding.splits import Annotated, Axis, Layout, Sharded, Split, is_sharded, layout, layouts, mesh_of, shard

__all__ = [
    "Annotated",
    "Axis",
    "Group",
    "Layout",
    "Mesh",
    "Sharded",
    "Split",
    "gather",
    "is_sharded",
    "layout",
    "layouts",
    "mesh_of",
    "reshard",
    "shard",
]
