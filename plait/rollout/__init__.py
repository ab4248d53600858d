"""Rollout engines: they turn prompts into groups of completions, with the log-probability of each token."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from plait import passes
from plait.errors import PlaitError
from plait.fx import Jitted
from plait.models import Model
from plait.rollout.embedded import Embedded
from plait.rollout.protocol import Completion, Engine, Group, Limits, Request, Sampling
from plait.rollout.vllm import environment
from plait.rollout.vllm.engine import Connector, Vllm
from plait.rollout.vllm.native import NativeVllm
from plait.rollout.vllm.tiers import Tiers
from plait.target import default_device

__all__ = ["Completion", "Engine", "Group", "Limits", "Request", "Sampling", "Tiers", "engine"]


def engine(
    model: Model,
    name: str = "auto",
    *,
    numerics: str = "exact",
    jit: Callable[..., Jitted] = passes.jit,
    connectors: tuple[Connector, ...] = (),
    weights_dir: Path | None = None,
    timeout: float = 120,
    **limits: Any,
) -> Engine:
    """The engine that `--engine name` stands for: `auto`, `embedded`, `vllm`, or servers' URLs with commas between.

    `connectors`, such as `Tiers`, are for vLLM in this process, and `weights_dir` and `timeout` for servers.
    `limits` are the fields of `Limits`.
    """
    if numerics not in ("exact", "native"):
        raise PlaitError(f"Unknown numerics {numerics!r}. Choose exact or native.")
    exact = numerics == "exact"
    if name == "auto":
        name = "vllm" if default_device().type == "cuda" and not environment.problem() else "embedded"
    if name == "vllm":
        return (Vllm if exact else NativeVllm)(model, Limits(**limits), jit, connectors)
    if name != "embedded" and "://" not in name:
        raise PlaitError(f"Unknown engine {name!r}. Choose auto, embedded, vllm or a server's URL.")
    if connectors:
        raise PlaitError("KV tiers are vLLM's: add --engine vllm, or give them to `plait serve`.")
    if name == "embedded":
        return Embedded(model, Limits(**limits), jit, exact)

    from plait.rollout.remote.engine import Remote

    return Remote(model, [url.strip() for url in name.split(",")], exact, weights_dir, timeout)
