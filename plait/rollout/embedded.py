"""The embedded sampler: the trainer's own model function, compiled with a paged cache."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from plait import kernels, passes, tree
from plait.errors import PlaitError
from plait.fx import Jitted
from plait.models import Model, Params, check_params
from plait.ops import Cache
from plait.rollout.decode import Tick, decode, make_tick
from plait.rollout.graphs import Graphs, bucket
from plait.rollout.protocol import Completion, Engine, Request
from plait.rollout.scheduler import PAGE_SIZE, Scheduler, Work

CPU_CACHE_BYTES = 4 << 30  # only the pages in use take up memory
GPU_CACHE_SHARE = 0.6  # of the memory that is free at the first load


@dataclass
class _Loaded:
    """All that `release` gives back."""

    scheduler: Scheduler
    cache: list[Cache]
    run: Callable[[Tick], tuple[Tensor, Tensor]]
    graphs: Graphs | None


class Embedded(Engine):
    """Samples on the device of the parameters, with at most `cache_tokens` in its cache and `max_running` at a time.

    `jit` compiles the decode function, and must select the same kernels as the trainer's.
    """

    def __init__(
        self,
        model: Model,
        *,
        cache_tokens: int | None = None,
        max_running: int = 256,
        prefill_tokens: int = 2048,
        jit: Callable[..., Jitted] = passes.jit,
    ) -> None:
        if min(max_running, prefill_tokens, 1 if cache_tokens is None else cache_tokens) < 1:
            raise PlaitError("cache_tokens, max_running and prefill_tokens must be at least 1.")
        self.model, self.cache_tokens = model, cache_tokens
        self.max_running, self.prefill_tokens = max_running, prefill_tokens
        self.decode = jit(partial(decode, model), donate="cache", atomic=False)
        self.version = 0
        self._loaded: _Loaded | None = None

    @torch.inference_mode()
    def load(self, params: Params[Tensor]) -> None:
        check_params(self.model.config, params)
        self.release()
        config, device = self.model.config, params.embedding.device
        weights = tree.map(kernels.constant, self.model.cast(params))
        self.cache_tokens = self.cache_tokens or self._default_cache_tokens(device)
        pages = 1 + -(-self.cache_tokens // PAGE_SIZE)
        empty = partial(weights.embedding.new_empty, pages, PAGE_SIZE, config.kv_heads, config.head_size)
        cache = [Cache(empty(), empty()) for _ in range(config.layers)]

        def run(tick: Tick) -> tuple[Tensor, Tensor]:
            return self.decode(weights, cache, tree.map(lambda leaf: leaf.to(device), tick))[1:]

        graphs = Graphs(run, device) if device.type == "cuda" else None
        self._loaded = _Loaded(Scheduler(pages, self.max_running, self.prefill_tokens), cache, run, graphs)
        self.version += 1

    def submit(self, request: Request) -> None:
        config, length = self.model.config, len(request.prompt)
        if not length or min(request.prompt) < 0 or max(request.prompt) >= config.vocabulary:
            raise PlaitError(f"A prompt must be one or more token ids from 0 to {config.vocabulary - 1}.")
        if length + request.sampling.max_new_tokens > config.context:
            raise PlaitError(
                f"A prompt of {length} tokens and {request.sampling.max_new_tokens} new ones are more than "
                f"the model's context of {config.context}."
            )
        if min(request.seed) < 0:
            raise PlaitError(f"A key or seed cannot be negative: {request.seed}.")
        self._state.scheduler.add(request)

    @torch.inference_mode()
    def poll(self) -> dict[Hashable, Completion]:
        scheduler = self._state.scheduler
        work = scheduler.next()
        if not work.segments:
            return {}
        tokens, logprobs = self._run(work)
        finished: dict[Hashable, Completion] = {}
        for run, token, [logprob] in zip(work.decoding, tokens.tolist(), logprobs.tolist(), strict=False):
            run.ids.append(token)
            run.logprobs.append(logprob)
            stopped = token in self.model.stop_tokens and not run.request.sampling.ignore_eos
            if stopped or len(run.ids) == run.request.sampling.max_new_tokens:
                scheduler.finish(run)
                finished[run.request.id] = Completion(
                    run.ids, run.logprobs, "stop" if stopped else "length", self.version
                )
        return finished

    def release(self) -> None:
        self._loaded = None

    @property
    def _state(self) -> _Loaded:
        if self._loaded is None:
            raise PlaitError("The engine has no weights. Call load(params) first.")
        return self._loaded

    def _run(self, work: Work) -> tuple[Tensor, Tensor]:
        state = self._state
        if work.copies:
            sources, destinations = torch.tensor(work.copies, device=state.cache[0].keys.device).T
            for pages in tree.tensors(state.cache):
                pages[destinations] = pages[sources]
        if state.graphs and len(work.segments) == len(work.decoding):
            return state.graphs(make_tick(work, bucket))
        return state.run(make_tick(work))

    def _default_cache_tokens(self, device: torch.device) -> int:
        config, budget = self.model.config, float(CPU_CACHE_BYTES)
        if device.type == "cuda":
            torch.cuda.empty_cache()
            budget = GPU_CACHE_SHARE * torch.cuda.mem_get_info(device)[0]
        per_token = 2 * config.layers * config.kv_heads * config.head_size * self.model.dtype.itemsize
        return min(int(budget / per_token), self.max_running * (config.context + 2 * PAGE_SIZE))
