"""Decides which tokens go through the model next, and on which pages of the cache they lie.

A prompt, less its last token, is a *prefix*: it is computed and stored once for all the requests that name it.
Each request starts by decoding that last token. A request is admitted with all the pages that it could ever
need, so none is preempted.
"""

from collections import deque
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from plait.errors import PlaitError
from plait.rollout.decode import PAGE_SIZE, SPARE_PAGE, Segment
from plait.rollout.protocol import Request


@dataclass
class Prefix:
    tokens: tuple[int, ...]
    pages: list[int]
    filled: int = 0
    routes: list[np.ndarray] = field(default_factory=list)  # chunk by chunk, if they are recorded


@dataclass(eq=False)
class Running:
    request: Request
    prefix: Prefix
    own_pages: list[int]
    draws: list[tuple[float, float]]
    ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    routes: list[np.ndarray] = field(default_factory=list)


class Work(NamedTuple):
    """One pass through the model. The first segments are `decoding`'s, a token each; the rest are `filling`'s."""

    copies: list[tuple[int, int]]  # pages to copy first, as (from, to)
    segments: list[Segment]
    decoding: list[Running]
    filling: list[Prefix]


class Scheduler:
    def __init__(self, pages: int, max_running: int, prefill_tokens: int) -> None:
        self.capacity, self.max_running, self.prefill_tokens = pages - 1, max_running, prefill_tokens
        self.free = list(range(pages - 1, SPARE_PAGE, -1))  # a stack, so that few pages are ever touched
        self.waiting: deque[Request] = deque()
        self.running: list[Running] = []
        self.prefixes: dict[tuple[int, ...], Prefix] = {}

    def add(self, request: Request) -> None:
        if sum(_pages_needed(request)) > self.capacity:
            raise PlaitError(
                f"A prompt of {len(request.prompt)} tokens and {request.sampling.max_new_tokens} new ones do not fit "
                f"in a cache of {self.capacity * PAGE_SIZE} tokens. Raise cache_tokens, or lower max_new_tokens."
            )
        self.waiting.append(request)

    def next(self) -> Work:
        self._admit()
        work = Work([], [], [run for run in self.running if run.prefix.filled == len(run.prefix.tokens)], [])
        for run in work.decoding:
            whole, rest = divmod(run.prefix.filled, PAGE_SIZE)
            if rest and not run.ids:  # the page on which the prefix ends is continued by each request in its own way
                work.copies.append((run.prefix.pages[whole], run.own_pages[0]))
            token = (run.ids or run.request.prompt)[-1]
            pages = run.prefix.pages[:whole] + run.own_pages
            work.segments.append(Segment((token,), run.prefix.filled + len(run.ids), pages, run.draws[len(run.ids)]))

        budget = self.prefill_tokens
        for prefix in self.prefixes.values():
            if chunk := prefix.tokens[prefix.filled : prefix.filled + budget]:
                work.segments.append(Segment(chunk, prefix.filled, prefix.pages))
                work.filling.append(prefix)
                prefix.filled += len(chunk)
                budget -= len(chunk)
        return work

    def finish(self, run: Running) -> None:
        self.running.remove(run)
        self.free += run.own_pages

    def _admit(self) -> None:
        if not self.waiting or len(self.running) == self.max_running:
            return
        wanted = {id(run.prefix) for run in self.running} | {id(self.prefixes.get(self.waiting[0].prompt))}
        for prompt in [prompt for prompt, prefix in self.prefixes.items() if id(prefix) not in wanted]:
            self.free += self.prefixes.pop(prompt).pages

        while self.waiting and len(self.running) < self.max_running:
            request = self.waiting[0]
            shared, own = _pages_needed(request)
            stored = request.prompt in self.prefixes
            if own + (0 if stored else shared) > len(self.free):
                return
            if not stored:
                self.prefixes[request.prompt] = Prefix(request.prompt[:-1], self._take(shared))
            draws = request.sampling.draws(request.seed)
            self.running.append(Running(self.waiting.popleft(), self.prefixes[request.prompt], self._take(own), draws))

    def _take(self, count: int) -> list[int]:
        return [self.free.pop() for _ in range(count)]


def _pages_needed(request: Request) -> tuple[int, int]:
    """For the prefix, and for the request alone."""
    prefix = len(request.prompt) - 1
    return -(-prefix // PAGE_SIZE), -(-(prefix % PAGE_SIZE + request.sampling.max_new_tokens) // PAGE_SIZE)
