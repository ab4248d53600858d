"""Decides which tokens go through the model next, and on which pages of the cache they lie.

A prompt, less its last token, is a *prefix*: it is computed and stored once for all the requests that name it.
Each request starts by decoding that last token. If it fills a page, all write it there and go on sharing the page. A
request is admitted with all the pages that it could ever need, so none is preempted.

A finished request with `keep` leaves its history as a prefix, which the next request under its id continues.
"""

from collections import Counter, deque
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from plait.errors import PlaitError
from plait.rollout.decode import PAGE_SIZE, SPARE_PAGE, Segment
from plait.rollout.protocol import Request

GRACE = 64  # passes for which a history is safe from other requests, so that a quick reply finds it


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

    @property
    def shared(self) -> int:
        """How many pages the prompt fills."""
        return len(self.request.prompt) // PAGE_SIZE

    @property
    def pages(self) -> list[int]:
        return self.prefix.pages[: self.shared] + self.own_pages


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
        self.kept: dict[Hashable, tuple[Prefix, int]] = {}  # by request id, oldest first: a history and its last pass
        self._holders, self._passes = Counter[int](), 0  # how many prefixes and requests hold each page

    def add(self, request: Request) -> None:
        if sum(_pages_needed(request)) > self.capacity:
            raise PlaitError(
                f"A prompt of {len(request.prompt)} tokens and {request.sampling.max_new_tokens} new ones do not fit "
                f"in a cache of {self.capacity * PAGE_SIZE} tokens. Raise cache_tokens, or lower max_new_tokens."
            )
        if request.id in self.kept:  # it holds pages, so the sooner it is done the better
            self.waiting.appendleft(request)
        else:
            self.waiting.append(request)

    def next(self) -> Work:
        self._passes += 1
        self._admit()
        work = Work([], [], [run for run in self.running if run.prefix.filled == len(run.prefix.tokens)], [])
        for run in work.decoding:
            if not run.ids:  # a page on which the prompt leaves room is continued by each request in its own way
                work.copies.extend(zip(run.prefix.pages[run.shared :], run.own_pages, strict=False))
            token = (run.ids or run.request.prompt)[-1]
            draw, cut = run.draws[len(run.ids)], run.request.sampling.cut
            work.segments.append(Segment((token,), run.prefix.filled + len(run.ids), run.pages, draw, cut))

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
        if run.request.keep:
            tokens = (*run.request.prompt, *run.ids[:-1])
            pages = run.pages[: -(-len(tokens) // PAGE_SIZE)]
            self._holders.update(pages)
            self._evict(run.request.id)
            self.kept[run.request.id] = Prefix(tokens, pages, len(tokens), run.prefix.routes + run.routes), self._passes
        self._drop(run.own_pages)

    def _admit(self) -> None:
        if not self.waiting or len(self.running) == self.max_running:
            return
        fresh = next((request for request in self.waiting if request.id not in self.kept), self.waiting[0])
        self._drop_prefixes(but=fresh.prompt)

        while self.waiting and len(self.running) < self.max_running:
            request = self.waiting[0]
            shared, own = _pages_needed(request)
            stored = self.prefixes.get(request.prompt)
            start = stored or self._history(request)
            if not self._make_room(own + shared - len(start.pages), request):
                return
            if not stored:
                self._holders.update(start.pages)
                pages = start.pages + self._take(shared - len(start.pages))
                self.prefixes[request.prompt] = Prefix(request.prompt[:-1], pages, start.filled, list(start.routes))
            self._evict(request.id)
            draws = request.sampling.draws(request.seed)
            self.running.append(Running(self.waiting.popleft(), self.prefixes[request.prompt], self._take(own), draws))

    def _history(self, request: Request) -> Prefix:
        """What is stored of the request's prefix. No other prefix or request has its last, unfilled page."""
        history = self.kept[request.id][0] if request.id in self.kept else None
        return history if history and request.prompt[:-1][: history.filled] == history.tokens else Prefix((), [])

    def _make_room(self, count: int, request: Request) -> bool:
        """With nothing running, all may go that the request does not use, and then it fits."""
        if count > len(self.free):
            if not self.running:
                self._drop_prefixes(but=request.prompt)
            used = self._history(request) if request.prompt not in self.prefixes else None
            for name, (history, last_pass) in list(self.kept.items()):
                if count <= len(self.free) or (self.running and self._passes - last_pass < GRACE):
                    break
                if history is not used:
                    self._evict(name)
        return count <= len(self.free)

    def _drop_prefixes(self, but: tuple[int, ...]) -> None:
        """Those that nothing running reads."""
        wanted = {id(run.prefix) for run in self.running} | {id(self.prefixes.get(but))}
        for prompt in [prompt for prompt, prefix in self.prefixes.items() if id(prefix) not in wanted]:
            self._drop(self.prefixes.pop(prompt).pages)

    def _evict(self, name: Hashable) -> None:
        if name in self.kept:
            self._drop(self.kept.pop(name)[0].pages)

    def _take(self, count: int) -> list[int]:
        self._holders.update(pages := [self.free.pop() for _ in range(count)])
        return pages

    def _drop(self, pages: list[int]) -> None:
        self._holders.subtract(pages)
        self.free += [page for page in pages if not self._holders[page]]


def _pages_needed(request: Request) -> tuple[int, int]:
    """For the prefix, and for the request alone."""
    prompt = len(request.prompt)
    return -(-(prompt - 1) // PAGE_SIZE), -(-(prompt % PAGE_SIZE + request.sampling.max_new_tokens - 1) // PAGE_SIZE)
