"""Runs the compiled decode function on given weights and a given cache. Both exact engines sample through it."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from plait import kernels, tree
from plait.errors import PlaitError
from plait.fx import Jitted
from plait.models import Model, Params, check_params
from plait.ops import Cache
from plait.rollout.decode import PAGE_SIZE, Segment, Tick, decode, make_tick
from plait.rollout.graphs import Graphs, bucket
from plait.sharding import Layout, Mesh, Sharded, layout, mesh_of

CPU_CACHE_BYTES = 4 << 30  # only the pages in use take up memory
GPU_CACHE_SHARE = 0.6  # of the memory that is free at the first load


def compile_decode(model: Model, jit: Callable[..., Jitted]) -> Jitted:
    return jit(partial(decode, model), donate="cache", atomic=False)


class Runner:
    """It reads `params` where they lie if they have the model's dtype, so they must not change while it lives."""

    @torch.inference_mode()
    def __init__(self, model: Model, compiled: Jitted, params: Params[Tensor], cache: list[Cache], mesh: Mesh) -> None:
        weights, device = tree.map(kernels.constant, model.cast(params)), params.embedding.device
        spread = _cache_layout(model, mesh, len(cache[0].keys))
        whole = tree.map(lambda pages: Sharded(pages, spread), cache) if mesh.size > mesh.dp else cache

        def run(tick: Tick) -> tuple[Tensor, Tensor]:  # holds no reference to self, so dropping self frees all
            return compiled(weights, whole, tree.map(lambda leaf: leaf.to(device), tick))[1:]

        self.cache, self._run = cache, run
        self._graphs = Graphs(run, device) if device.type == "cuda" else None

    @torch.inference_mode()
    def __call__(self, work: Sequence[Segment], copies: Sequence[tuple[int, int]] = ()) -> list[tuple[int, float]]:
        """Copy pages (from, to), then compute `work`. Gives a token and its log-probability for each draw."""
        if copies:
            sources, destinations = torch.tensor(copies, device=self.cache[0].keys.device).T
            for pages in tree.tensors(self.cache):
                pages[destinations] = pages[sources]
        if self._graphs and all(segment.draw and len(segment.tokens) == 1 for segment in work):
            tokens, logprobs = self._graphs(make_tick(work, bucket))
        else:
            tokens, logprobs = self._run(make_tick(work))
        draws = sum(segment.draw is not None for segment in work)
        return list(zip(tokens[:draws].tolist(), logprobs[:draws, 0].tolist(), strict=True))


def check_weights(model: Model, params: Params[Tensor], mesh: Mesh) -> None:
    check_params(model.config, params)
    if (theirs := mesh_of(params)) not in (Mesh(), mesh):
        raise PlaitError(f"These parameters are spread over {theirs}. Give the engine a mesh of as many ranks.")


def _cache_layout(model: Model, mesh: Mesh, pages: int) -> Layout:
    shape = pages, PAGE_SIZE, model.config.kv_heads, model.config.head_size
    return layout(mesh, shape, (None, None, "kv_heads", None), stored=False)


def own_kv_heads(model: Model, mesh: Mesh) -> int:
    heads = _cache_layout(model, mesh, 1).box()[2]
    return heads.stop - heads.start


def bytes_per_token(model: Model, mesh: Mesh = Mesh()) -> int:
    """On one rank."""
    return 2 * model.config.layers * own_kv_heads(model, mesh) * model.config.head_size * model.dtype.itemsize


def default_cache_tokens(model: Model, device: torch.device, max_running: int, mesh: Mesh) -> int:
    """The same on all ranks of a replica, since their schedulers must decide alike."""
    budget = float(CPU_CACHE_BYTES)
    if device.type == "cuda":
        torch.cuda.empty_cache()
        budget = GPU_CACHE_SHARE * torch.cuda.mem_get_info(device)[0]
    tokens = min(mesh.group("cp", "tp").exchange(int(budget / bytes_per_token(model, mesh))))
    coarse = max(tokens.bit_length() - 3, 0)  # the size is compiled in, so it should not follow every change in memory
    return min(tokens >> coarse << coarse, max_running * (model.config.context + 2 * PAGE_SIZE))
