"""The embedded sampler: the trainer's own model function, compiled with a paged cache."""

import math
import mmap
from collections.abc import Callable, Hashable
from functools import partial
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from plait.fx import Jitted
from plait.models import Model, Params
from plait.ops import Cache
from plait.rollout.decode import PAGE_SIZE
from plait.rollout.ending import ending
from plait.rollout.protocol import Completion, Engine, Limits, Request, loaded
from plait.rollout.runner import Runner, check_weights, compile_decode, default_cache_tokens, own_kv_heads
from plait.rollout.scheduler import Running, Scheduler
from plait.sharding import Mesh


def _pages(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    """On a CPU most stay untouched. Taken from the heap, they would tie up memory that is paged in already."""
    if device.type != "cpu":
        return torch.empty(shape, dtype=dtype, device=device)
    memory = mmap.mmap(-1, math.prod(shape) * dtype.itemsize, access=mmap.ACCESS_COPY)
    return torch.frombuffer(memory, dtype=dtype).view(shape).detach()


class Embedded(Engine):
    """Samples on the device of the parameters. `jit` must select the same kernels as the trainer's."""

    name = "the embedded sampler"

    def __init__(
        self, model: Model, limits: Limits, jit: Callable[..., Jitted], exact: bool, mesh: Mesh = Mesh()
    ) -> None:
        self.model, self.limits, self.decode, self.exact = model, limits, compile_decode(model, jit), exact
        self.mesh, self.version, self._cache_tokens = mesh, 0, limits.cache_tokens
        self._loaded: tuple[Scheduler, Runner] | None = None

    def load(self, params: Params[Tensor]) -> None:
        check_weights(self.model, params, self.mesh)
        self.release()
        model, limits, device = self.model, self.limits, params.embedding.device
        self._cache_tokens = self._cache_tokens or default_cache_tokens(model, device, limits.max_running, self.mesh)
        pages = 2 + -(-self._cache_tokens // PAGE_SIZE)  # the spare one, and a copy of that on which a prompt ends
        shape = pages, PAGE_SIZE, own_kv_heads(model, self.mesh), model.config.head_size
        empty = partial(_pages, shape, model.dtype, device)
        cache, record = [Cache(empty(), empty()) for _ in params.layers], bool(model.config.sparse) and not self.exact
        runner = Runner(model, self.decode, params, cache, self.mesh, limits.overlap, record)
        self._loaded = Scheduler(pages, limits.max_running, limits.prefill_tokens), runner
        self.version += 1

    def submit(self, request: Request) -> None:
        request.check(self.model.config)
        loaded(self._loaded)[0].add(request)

    def poll(self) -> dict[Hashable, Completion]:
        scheduler, runner = loaded(self._loaded)
        work = scheduler.next()
        if not work.segments:
            return {}
        routes: list[np.ndarray] = []
        if runner.ahead > 1 and not work.filling:
            draws = (run.draws[len(run.ids) : len(run.ids) + runner.ahead] for run in work.decoding)
            drawn = runner.streak(work.segments, work.copies, [[u for _, u in own] for own in draws])
        else:
            single, routes = runner(work.segments, work.copies)
            drawn = [([token], [logprob]) for token, logprob in single]
        records = [run.routes for run in work.decoding] + [prefix.routes for prefix in work.filling]
        for record, chunk in zip(records, routes, strict=False):
            record.append(chunk)
        finished: dict[Hashable, Completion] = {}
        for run, (tokens, logprobs) in zip(work.decoding, drawn, strict=True):
            reason = self._extend(run, tokens)
            run.logprobs += logprobs[: len(run.ids) - len(run.logprobs)]
            if reason:
                scheduler.finish(run)
                taken = np.concatenate(run.prefix.routes + run.routes) if routes else None
                finished[run.request.id] = Completion(run.ids, run.logprobs, reason, self.version, taken)
        return finished

    def _extend(self, run: Running, tokens: list[int]) -> Literal["stop", "length"] | None:
        """Append `tokens`, up to the one that ends the completion."""
        sampling = run.request.sampling
        if not sampling.stop and self.model.stop_tokens.isdisjoint(tokens):  # only the last can end it
            run.ids += tokens[:-1]
            tokens = tokens[-1:]
        for token in tokens:
            run.ids.append(token)
            if reason := ending(self.model, sampling, run.ids):
                return reason
        return None

    def release(self) -> None:
        self._loaded = None
