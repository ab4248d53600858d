"""From settings to an engine, and the check that it computes what the trainer does."""

import functools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from plait import models, passes, rl, rollout
from plait.errors import PlaitError
from plait.fx import Jitted
from plait.run.settings import EngineSettings
from plait.sharding import mesh_of

# The largest mean gap in log-probability that rounding explains, by the bytes of the dtype.
ROUNDING = {4: 0.01, 2: 0.3}


def jit(settings: EngineSettings) -> Callable[..., Jitted]:
    gib = getattr(settings, "activation_gib", None)
    pipeline = passes.default(settings.strict, settings.numerics == "exact", None if gib is None else int(gib * 2**30))
    return functools.partial(passes.jit, pipeline=pipeline)


def engine(
    settings: EngineSettings, model: models.Model, name: str, *connectors: Any, **options: Any
) -> rollout.Engine:
    if settings.kv_host_gib or settings.kv_folder or settings.kv_direct:
        folders = tuple(Path(folder).expanduser() for folder in settings.kv_folder or ())
        sizes = int(settings.kv_host_gib * 2**30), int(settings.kv_folder_gib * 2**30)
        connectors = *connectors, rollout.Tiers(sizes[0], folders, sizes[1], settings.kv_direct)
    return rollout.engine(
        model,
        name,
        numerics=settings.numerics,
        jit=jit(settings),
        connectors=connectors,
        weights_dir=settings.weights_dir,
        cache_tokens=settings.cache_tokens,
        **options,
    )


def check_agreement(
    engine: rollout.Engine, model: models.Model, params: models.Params[Tensor], prompt: Sequence[int], tokens: int
) -> None:
    """Compare a few sampled tokens with the plain model function. Each step then compares all tokens, bit for bit."""
    sampling = rollout.Sampling(min(tokens, 4), ignore_eos=True)
    groups = engine.sample(params, [prompt[:32]], n=2, sampling=sampling)
    (batch,) = rl.pack(groups, [[0.0, 0.0]], keep_all=True, device=params.embedding.device)
    # Sharded, and otherwise as it is written.
    plain = passes.jit(model.logprobs, pipeline=[passes.shard]) if mesh_of(params).size > 1 else model.logprobs
    with torch.no_grad(), torch.compiler.set_stance("force_eager"):
        gap = (plain(params, batch) - batch.sampled).abs().mean().item()
    if model.config.sparse and engine.exact and gap > ROUNDING[model.dtype.itemsize]:
        # Rounding may tip a nearly tied router, and then only the trainer's own kernels choose the same experts.
        gap = (passes.jit(model.logprobs)(params, batch) - batch.sampled).abs().mean().item()
    if not gap <= ROUNDING[model.dtype.itemsize]:
        raise PlaitError(
            f"The trainer does not agree with {engine.name}: their log-probabilities differ by {gap:.2g} on average. "
            "Check the model's weights, or try --engine embedded."
        )
