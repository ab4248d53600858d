"""Adapters that are far from their start, and what one rank does to try them on a layout."""

import functools
import os

import torch

import plait
from plait import Mesh, lora, models, passes, rl, rollout, tree
from plait.models.adapters import adapter_specs
from tests import grpo
from tests.sharding.layouts import PROMPTS, RECORDER

LORA = lora.Lora(rank=5, alpha=7.0)
STANCE = "default" if os.environ.get("COMPILE_LAYOUTS") else "force_eager"


def trained(model, shape=LORA, device="cpu"):
    """B is random too, so that A has a gradient and the adapters matter."""
    generator = torch.Generator().manual_seed(1)
    fresh = lora.init(model, shape, device=device)
    return tree.map(lambda x: x + 0.1 * torch.randn(x.shape, generator=generator).to(device), fresh)


def by_name(adapters):
    specs = tree.flatten(adapter_specs(adapters.config, adapters.lora))[0]
    return {spec.name: x for spec, x in zip(specs, tree.tensors(adapters), strict=True)}


def attempt(folder, mesh=Mesh(), sampler=Mesh(), device="cpu", engine="embedded"):  # noqa: B008 (frozen)
    """The samples, the metrics of an update on them, and its raw gradients."""
    model, jit = models.describe(folder, device=device), functools.partial(plait.jit, pipeline=passes.default(True))
    base = lora.load_base(folder, model, LORA, device=device, mesh=mesh)
    state = rl.State.create(plait.shard(trained(model, device=device), mesh), RECORDER)
    engine = rollout.engine(model, engine, jit=jit, mesh=sampler, cache_tokens=1024)
    weights = lora.merge(model, base, state.params)
    groups = engine.sample(weights, PROMPTS, n=3, key=5, sampling=rollout.Sampling(6, 0.8))
    engine.close()
    batch = rl.pack(groups, rl.advantages(grpo.rewards(groups)), token_budget=100, device=device, mesh=mesh)
    update = jit(rl.grpo_step(rl.Objective(model, beta=0.3), RECORDER), donate="state")
    state, metrics = update(state, batch, base)
    return groups, {name: x.item() for name, x in metrics.items()}, by_name(plait.gather(state.optimizer))


def attempt_all(cases):
    with torch.compiler.set_stance(STANCE):
        return [attempt(*case) for case in cases]
