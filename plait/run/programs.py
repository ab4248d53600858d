"""The update and the decode function of a step, lowered on tensors without data."""

import sys
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch

from plait import models, rl, rollout, sharding, tree
from plait.fx import Lowered, flops, jit
from plait.models.adapters import adapter_specs
from plait.models.config import read_config
from plait.models.peft_format import fetch_base
from plait.ops import Cache
from plait.rl.packing import TOKEN_BUDGET
from plait.rollout.decode import PAGE_SIZE, Segment, make_tick
from plait.rollout.runner import cache_layout, compile_decode
from plait.run import engines, layouts
from plait.run.inspection import GraphSettings, StepSettings
from plait.run.recipe import recipe
from plait.run.settings import OVERLAP
from plait.sharding import Mesh
from plait.sharding.splits import map_whole
from plait.target import Target, default_device
from plait.torch_private import without_data


def lower_both(settings: GraphSettings) -> Iterator[tuple[Lowered, str]]:
    """Each with a sentence on the sizes for which its costs are given."""
    target = Target.parse(settings.target) if settings.target else Target.of(default_device())
    config = read_config(fetch_base(settings.model, ("*config.json",)))
    model = models.Model(config, torch.float32 if target.backend == "cpu" else torch.bfloat16)
    trainer, sampler = layouts.meshes(settings)
    for mesh in trainer, sampler:
        models.check_mesh(config, mesh)
    yield _update(settings, model, trainer, target)
    yield _decode(settings, model, sampler, target)


def _params(model: models.Model, dtype: torch.dtype, lora: models.Lora | None = None) -> Any:
    """The weights, or else their adapters."""
    leaves, structure = tree.flatten(adapter_specs(model.config, lora) if lora else models.specs(model.config))
    return tree.unflatten([torch.empty(spec.shape, dtype=dtype) for spec in leaves], structure)


def forward_flops(settings: StepSettings, model: models.Model) -> float:
    """Of one pass of a step's tokens through the model, with each prompt counted once."""
    (batch,) = _pack(replace(settings, prompts_per_step=1), sys.maxsize, Mesh())
    with without_data():
        params = _params(model, model.dtype)
    work = flops.work(jit(model.logprobs).lower(params, batch).program, _keys(batch))
    return settings.prompts_per_step * sum(each.calls * each.forward for each in work)


def _pack(settings: StepSettings, budget: int, mesh: Mesh) -> Any:
    new, n = settings.max_new_tokens, settings.group_size
    completions = [rollout.Completion([0] * new, [0.0] * new, "length", 0)] * n
    groups = [
        rollout.Group((0,) * settings.prompt_tokens, completions, settings.sampling())
    ] * settings.prompts_per_step
    return rl.pack(
        groups,
        [[1.0] * n] * len(groups),
        token_budget=budget,
        device="cpu",
        mesh=mesh,
        overlap=OVERLAP[settings.overlap],
    )


def _keys(batch: rl.Batch) -> float:
    return batch.layout.positions.double().mean().item() + 1


def _update(settings: StepSettings, model: models.Model, mesh: Mesh, target: Target) -> tuple[Lowered, str]:
    budget = settings.token_budget or TOKEN_BUDGET["cpu" if target.backend == "cpu" else "cuda"]
    batch = _pack(settings, budget, mesh)
    optimizer, update = recipe(settings, model)
    with without_data():
        state = rl.State.create(_params(model, torch.float32, settings.lora), optimizer)
        reference = _params(model, model.dtype) if settings.beta or settings.lora else None
    lowered = update.lower(state, batch, reference, mesh=mesh, target=str(target))
    halves = batch.like if isinstance(batch.like, tuple) else (batch.like,)
    tokens = sum(len(half.tokens) for half in halves)
    caption = f"Costs are one rank's, for a micro-batch of {tokens:,} tokens; a step has {len(batch)}."
    return replace(lowered, name="update", keys=_keys(halves[0])), caption


def _decode(settings: StepSettings, model: models.Model, mesh: Mesh, target: Target) -> tuple[Lowered, str]:
    """Halfway through the completions, with a cache that holds them whole and each prompt once."""
    prompts, position = -(-settings.prompts_per_step // mesh.dp), settings.prompt_tokens + settings.max_new_tokens // 2
    count = min(prompts * settings.group_size, rollout.Limits().max_running)
    tick = make_tick(
        [Segment([0], position, [0] * (position // PAGE_SIZE + 1), (1.0, 0.0), settings.sampling().cut)] * count
    )
    tokens = settings.cache_tokens or prompts * settings.prompt_tokens + count * settings.max_new_tokens
    spread = cache_layout(model, mesh, 2 + -(-tokens // PAGE_SIZE))

    def part(layout: sharding.Layout) -> Any:
        return torch.empty([span.stop - span.start for span in layout.box()], dtype=model.dtype)

    def pages() -> Any:
        return sharding.Sharded(part(spread), spread) if mesh.size > mesh.dp else part(spread)

    with without_data():
        whole = _params(model, model.dtype)
        params = map_whole(lambda _, each: each.hold(part(each)), whole, sharding.layouts(whole, mesh, stored=False))
        cache = [Cache(pages(), pages()) for _ in whole.layers]
    lowered = compile_decode(model, engines.jit(settings)).lower(params, cache, tick, target=str(target))
    caption = f"Costs are one rank's, for the next token of {count} sequences at position {position}."
    return replace(lowered, name="decode", keys=position + 1), caption
