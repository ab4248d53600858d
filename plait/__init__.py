"""JAX-style RL post-training for language models, on `torch.compile`. Importing it loads nothing else."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from plait.errors import PlaitError
    from plait.fx import Microbatches, map_leaves, scan, sum_leaves, value_and_grad
    from plait.passes import jit
    from plait.sharding import Mesh, gather, shard

__all__ = [
    "Mesh",
    "Microbatches",
    "PlaitError",
    "gather",
    "jit",
    "map_leaves",
    "scan",
    "shard",
    "sum_leaves",
    "value_and_grad",
]

_HOMES = dict.fromkeys(__all__, "plait.fx") | {"PlaitError": "plait.errors", "jit": "plait.passes"}
_HOMES |= dict.fromkeys(["Mesh", "gather", "shard"], "plait.sharding")
_MODULES = ("fx", "kernels", "lora", "models", "ops", "optim", "passes", "rl", "rollout", "run", "sharding", "tree")


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(importlib.import_module(_HOMES[name]), name)
    if name in _MODULES:
        return importlib.import_module(f"plait.{name}")
    raise AttributeError(f"module 'plait' has no attribute {name!r}")
