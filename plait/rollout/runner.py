"""Runs the compiled decode function on given weights and a given cache. Both exact engines sample through it."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from plait import kernels, tree
from plait.errors import PlaitError
from plait.fx import Jitted
from plait.models import Model, Params, check_params
from plait.ops import Cache
from plait.rollout.decode import PAGE_SIZE, Segment, decode, halves, make_tick
from plait.rollout.graphs import Graphs, bucket
from plait.rollout.streak import advance, make_streak
from plait.sharding import Layout, Mesh, Sharded, layout, mesh_of
from plait.sharding.splits import EXPERT, REPLICA

CPU_CACHE_BYTES = 4 << 30  # only the pages in use take up memory
GPU_CACHE_SHARE = 0.6  # of the memory that is free at the first load
AHEAD = {"cpu": 1, "cuda": 32}  # decode steps that a device takes before the host looks at their tokens


def compile_decode(model: Model, jit: Callable[..., Jitted]) -> Jitted:
    return jit(partial(decode, model), donate="cache", atomic=False)


class Outcome(NamedTuple):
    drawn: list[tuple[int, float]]  # a token and its log-probability, for each draw
    routes: list[np.ndarray]  # [tokens, sparse layers, top] for each segment, if they are recorded


class Runner:
    """It reads `params` where they lie if they have the model's dtype, so they must not change while it lives."""

    @torch.inference_mode()
    def __init__(
        self,
        model: Model,
        compiled: Jitted,
        params: Params[Tensor],
        cache: list[Cache],
        mesh: Mesh,
        overlap: bool | None = None,
        record: bool = False,
    ) -> None:
        weights, device = tree.map(kernels.constant, model.cast(params)), params.embedding.device
        spread = cache_layout(model, mesh, len(cache[0].keys))
        whole = tree.map(lambda pages: Sharded(pages, spread), cache) if mesh.size > mesh.dp else cache

        def run(tick: Any) -> tuple[Any, ...]:  # holds no reference to self, so dropping self frees all
            return compiled(weights, whole, tree.map(lambda leaf: leaf.to(device), tick), record)[1:]

        dispatches = bool(model.config.sparse) and mesh.group(*EXPERT).size > 1  # for which the host has to wait
        self.cache, self._run, self._overlap = cache, run, dispatches and mesh.overlaps(overlap)
        self._graphs = Graphs(partial(advance, run), device, device.type == "cuda" and not dispatches)
        self.ahead = 1 if record or dispatches else AHEAD[device.type]  # the most steps that `streak` takes

    @torch.inference_mode()
    def __call__(self, work: Sequence[Segment], copies: Sequence[tuple[int, int]] = ()) -> Outcome:
        """Copy pages (from, to), then compute `work`."""
        self._copy(copies)
        lengths = [len(segment.tokens) for segment in work]
        parts: Sequence[Sequence[Segment]] = [work]
        if self._overlap and max(lengths) > 1:
            parts = halves(work)
            results = self._run(tuple(map(make_tick, parts)))
        elif self._graphs.capture and max(lengths) == 1 and all(segment.draw for segment in work):
            uniforms = [segment.draw[1:] for segment in work if segment.draw]
            streak, rest = self._graphs(make_streak(work, uniforms, 1, bucket), 1)
            results = ((streak.drawn[0, :, 0].long(), streak.drawn[0, :, 1:], *rest),)
        else:
            results = (self._run(make_tick(work)),)

        drawn, routes = list[tuple[int, float]](), list[Tensor]()
        for part, (tokens, logprobs, *chosen) in zip(parts, results, strict=True):
            draws = sum(segment.draw is not None for segment in part)
            drawn += zip(tokens[:draws].tolist(), logprobs[:draws, 0].tolist(), strict=True)
            routes += [x[: sum(len(segment.tokens) for segment in part)] for x in chosen]
        return Outcome(drawn, [x.numpy() for x in torch.cat(routes).cpu().split(lengths)] if routes else [])

    @torch.inference_mode()
    def streak(
        self, work: Sequence[Segment], copies: Sequence[tuple[int, int]], uniforms: Sequence[Sequence[float]]
    ) -> list[tuple[list[int], list[float]]]:
        """After each segment of one token, draw a token for each of its `uniforms`, with the log-probabilities."""
        self._copy(copies)
        streak = make_streak(work, uniforms, self.ahead, bucket if self._graphs.capture else int)
        drawn = self._graphs(streak, max(map(len, uniforms)))[0].drawn.cpu()
        tokens, logprobs = drawn[..., 0].T.long().tolist(), drawn[..., 1].T.tolist()
        return [(tokens[row][: len(own)], logprobs[row][: len(own)]) for row, own in enumerate(uniforms)]

    def _copy(self, copies: Sequence[tuple[int, int]]) -> None:
        if copies:
            sources, destinations = torch.tensor(copies, device=self.cache[0].keys.device).T
            for pages in tree.tensors(self.cache):
                pages[destinations] = pages[sources]


def check_weights(model: Model, params: Params[Tensor], mesh: Mesh) -> None:
    check_params(model.config, params)
    if (theirs := mesh_of(params)) not in (Mesh(), mesh):
        raise PlaitError(f"These parameters are spread over {theirs}. Give the engine a mesh of as many ranks.")


def cache_layout(model: Model, mesh: Mesh, pages: int) -> Layout:
    shape = pages, PAGE_SIZE, model.config.kv_heads, model.config.head_size
    return layout(mesh, shape, (None, None, "kv_heads", None), stored=False)


def own_kv_heads(model: Model, mesh: Mesh) -> int:
    heads = cache_layout(model, mesh, 1).box()[2]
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
    tokens = min(mesh.group(*REPLICA).exchange(int(budget / bytes_per_token(model, mesh))))
    coarse = max(tokens.bit_length() - 3, 0)  # the size is compiled in, so it should not follow every change in memory
    return min(tokens >> coarse << coarse, max_running * (model.config.context + 2 * PAGE_SIZE))
