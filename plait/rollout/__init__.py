"""Rollout engines: they turn prompts into groups of completions, with the log-probability of each token."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from plait import passes
from plait.errors import PlaitError
from plait.fx import Jitted
from plait.models import Model, check_mesh
from plait.rollout.conversation import Conversation
from plait.rollout.embedded import Embedded
from plait.rollout.episodes import Environment, Episode, Episodes
from plait.rollout.protocol import Completion, Engine, Group, Limits, Request, Sampling
from plait.rollout.spread import Spread
from plait.rollout.vllm import environment
from plait.rollout.vllm.engine import Connector, Vllm
from plait.rollout.vllm.native import NativeVllm
from plait.rollout.vllm.tiers import Tiers
from plait.sharding import Mesh
from plait.target import default_device

__all__ = [
    "Completion",
    "Conversation",
    "Engine",
    "Environment",
    "Episode",
    "Episodes",
    "Group",
    "Limits",
    "Request",
    "Sampling",
    "Tiers",
    "engine",
]


def engine(
    model: Model,
    name: str = "auto",
    *,
    numerics: str = "exact",
    jit: Callable[..., Jitted] = passes.jit,
    connectors: tuple[Connector, ...] = (),
    weights_dir: Path | None = None,
    timeout: float = 120,
    mesh: Mesh = Mesh(),
    **limits: Any,
) -> Engine:
    """The engine that `--engine name` stands for: `auto`, `embedded`, `vllm`, or servers' URLs with commas between.

    `connectors`, such as `Tiers`, are for vLLM in this process, and `weights_dir` and `timeout` for servers.
    `limits` are the fields of `Limits`. A `mesh` has the ranks of the parameters' mesh, in any shape: `dp` counts
    the replicas. All its ranks make the engine, and make the same calls of it.
    """
    if numerics not in ("exact", "native"):
        raise PlaitError(f"Unknown numerics {numerics!r}. Choose exact or native.")
    exact = numerics == "exact"
    if name == "auto":
        name = "vllm" if default_device().type == "cuda" and not environment.problem() else "embedded"
    if name not in ("embedded", "vllm") and "://" not in name:
        raise PlaitError(f"Unknown engine {name!r}. Choose auto, embedded, vllm or a server's URL.")
    if connectors and name != "vllm":
        raise PlaitError("KV tiers are vLLM's: add --engine vllm, or give them to `plait serve`.")
    if name == "vllm" and mesh.size > mesh.dp and (connectors or not exact):
        raise PlaitError(
            "KV tiers and vLLM's stock model need a whole model on each rank. Add --rollout-tp 1"
            + (" --rollout-ep 1." if mesh.ep > 1 else ".")
        )
    check_mesh(model.config, mesh)
    mesh.connect()
    if "://" in name:
        from plait.rollout.remote.engine import Remote
        from plait.rollout.remote.relay import Relay

        urls, options = [url.strip() for url in name.split(",")], (exact, weights_dir, timeout)
        return Remote(model, urls, *options) if mesh.size == 1 else Relay(model, urls, mesh, *options)
    own: Engine
    if name == "vllm":
        own = (Vllm if exact else NativeVllm)(model, Limits(**limits), jit, connectors, mesh)
    else:
        own = Embedded(model, Limits(**limits), jit, exact, mesh)
    return own if mesh.size == 1 else Spread(own, model, mesh)
