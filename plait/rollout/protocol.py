"""What a rollout engine is asked, and what it answers. Only token ids travel."""

import math
import operator
import re
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from numbers import Integral
from typing import Any, Literal, Protocol, TypeVar

import numpy as np
from torch import Tensor

from plait.errors import PlaitError
from plait.models import Config, Params

T = TypeVar("T")

RELOADS = 3  # in a row, with no completion in between
BROKEN_TEXT = re.compile("[\ud800-\udfff\ufffd]")


class EngineLost(PlaitError):
    """The engine has lost its weights and its requests. A `load` may bring it back."""


@dataclass(frozen=True)
class Sampling:
    """The whole sampling spec: nothing is inherited from a checkpoint's generation settings but its stop tokens."""

    max_new_tokens: int = 512
    temperature: float = 1.0  # 0 takes the likeliest token
    ignore_eos: bool = False
    top_k: int | None = None  # draw only from so many of the likeliest tokens,
    top_p: float = 1.0  # and of those only from the fewest that hold this share of their mass
    stop: tuple[str, ...] = ()  # a completion ends with the token that completes one of these texts

    def __post_init__(self) -> None:
        if not isinstance(self.max_new_tokens, Integral) or self.max_new_tokens < 1:
            raise PlaitError(f"max_new_tokens must be a whole number of at least 1, not {self.max_new_tokens}.")
        if self.temperature != 0 and not 1e-6 <= self.temperature <= 1e6:
            raise PlaitError(f"temperature must be 0, or from 1e-6 to 1e6, not {self.temperature}.")
        if self.top_k is not None and (not isinstance(self.top_k, Integral) or self.top_k < 1):
            raise PlaitError(f"top_k must be None, or a whole number of at least 1, not {self.top_k}.")
        if not 0 < self.top_p <= 1:
            raise PlaitError(f"top_p must be above 0 and at most 1, not {self.top_p}.")
        object.__setattr__(self, "stop", (self.stop,) if isinstance(self.stop, str) else tuple(self.stop or ()))
        if not all(isinstance(each, str) and each and not BROKEN_TEXT.search(each) for each in self.stop):
            raise PlaitError(f"Each stop string must be text of one or more whole characters, not {self.stop!r}.")

    @property
    def cut(self) -> tuple[float, float] | None:
        """(top-k, top-p), or None where the whole distribution is drawn from. A top-k of 0 keeps all."""
        whole = not self.temperature or (self.top_k is None and self.top_p == 1)
        return None if whole else (float(min(self.top_k or 0, 1 << 24)), float(self.top_p))

    @property
    def scoring_temperature(self) -> float:
        """The temperature of the reported log-probabilities: greedy tokens are scored at 1."""
        return self.temperature or 1.0

    def draws(self, seed: Sequence[int]) -> list[tuple[float, float]]:
        """For each token of a completion, the temperature and the random number that `ops.sample` gets."""
        count = self.max_new_tokens
        uniforms = np.random.default_rng(seed).random(count).tolist() if self.temperature else [-1.0] * count
        return [(self.scoring_temperature, uniform) for uniform in uniforms]


@dataclass(frozen=True)
class Limits:
    """How much an engine takes on. None of these changes a sample."""

    cache_tokens: int | None = None  # by default, a share of the device's memory
    max_running: int = 256  # sequences at a time
    prefill_tokens: int = 2048  # prompt tokens in one pass
    overlap: bool | None = None  # of two halves of a prefill, as `Mesh.overlaps` takes it

    def __post_init__(self) -> None:
        if any(limit is not None and limit < 1 for limit in (self.cache_tokens, self.max_running, self.prefill_tokens)):
            raise PlaitError("cache_tokens, max_running and prefill_tokens must be at least 1.")


@dataclass(frozen=True)
class Request:
    id: Hashable
    prompt: tuple[int, ...]
    sampling: Sampling
    seed: tuple[int, ...]  # with the weights and the prompt, it alone decides the completion
    keep: bool = False  # a longer prompt may follow under this id, so its KV is worth keeping, where it lies

    def check(self, config: Config) -> None:
        length, new = len(self.prompt), self.sampling.max_new_tokens
        if not length or min(self.prompt) < 0 or max(self.prompt) >= config.vocabulary:
            raise PlaitError(f"A prompt must be one or more token ids from 0 to {config.vocabulary - 1}.")
        if length + new > config.context:
            raise PlaitError(
                f"A prompt of {length} tokens and {new} new ones are more than the model's context of {config.context}."
            )
        if min(self.seed, default=-1) < 0:
            raise PlaitError(f"A key or seed cannot be negative or empty: {self.seed}.")


@dataclass(frozen=True)
class Completion:
    ids: list[int]  # with the stop token, if one ended it
    logprobs: list[float]
    finish_reason: Literal["stop", "length"]
    version: int  # of the weights that sampled it
    # From an engine that is not exact: the experts [tokens, sparse layers, top] of the prompt and all ids but the last.
    routes: np.ndarray | None = field(default=None, compare=False, repr=False)
    given: tuple[tuple[int, int], ...] = ()  # the (start, stop) of each run of ids that was not sampled, in an episode

    @property
    def sampled(self) -> list[int]:
        """The places in `ids` of the tokens that the model drew. Only they are trained on."""
        given = {place for span in self.given for place in range(*span)}
        return [place for place in range(len(self.ids)) if place not in given]


@dataclass(frozen=True)
class Group:
    prompt: tuple[int, ...]
    completions: list[Completion]
    sampling: Sampling
    exact: bool = True  # as the engine is


class Engine(Protocol):
    name: str
    exact: bool = True  # whether its log-probabilities are the trainer's, bit for bit

    def load(self, params: Params[Tensor]) -> None:
        """Take new weights under the next version, and forget all that the old ones computed."""

    def submit(self, request: Request) -> None:
        """Queue a request, or refuse one that could never finish."""

    def poll(self) -> dict[Hashable, Completion]:
        """Do some work, and return the completions that it finished, by request id."""

    def release(self) -> None:
        """Give the memory back until the next `load`. Unfinished requests are dropped."""

    def close(self) -> None:
        """Stop for good."""
        self.release()

    def sample(
        self,
        params: Params[Tensor],
        prompts: Sequence[Sequence[int]],
        *,
        n: int = 8,
        key: int | tuple[int, ...] = 0,
        sampling: Sampling = Sampling(),
        on_completion: Callable[[Completion], None] = lambda completion: None,
        on_group: Callable[[int, Group], None] = lambda slot, group: None,
    ) -> list[Group]:
        """Draw `n` completions of each prompt. Sample `i` of prompt `slot` is seeded by `(key, slot, i)`.

        If the engine is lost meanwhile, it is loaded again and asked for what is missing.
        """
        keys = key if isinstance(key, tuple) else (key,)
        ids = [_token_ids(prompt) for prompt in prompts]
        pending: dict[Any, Request] = {
            (slot, i): Request((slot, i), prompt, sampling, (*keys, slot, i))
            for slot, prompt in enumerate(ids)
            for i in range(n)
        }
        done: list[dict[int, Completion]] = [{} for _ in ids]

        def group(slot: int) -> Group:
            return Group(ids[slot], [done[slot][i] for i in range(n)], sampling, self.exact)

        try:
            for (slot, i), completion in _completions(self, params, pending):
                if not all(map(math.isfinite, completion.logprobs)):
                    raise PlaitError("The model's output is not finite. Its weights may hold NaN, or have diverged.")
                done[slot][i] = completion
                on_completion(completion)
                if len(done[slot]) == n:
                    on_group(slot, group(slot))
        finally:
            self.release()
        return [group(slot) for slot in range(len(ids))]


def _completions(
    engine: Engine, params: Params[Tensor], pending: dict[Any, Request]
) -> Iterator[tuple[Any, Completion]]:
    losses = 0
    while True:
        try:
            engine.load(params)
            for request in pending.values():
                engine.submit(request)
            while pending:
                for name, completion in engine.poll().items():
                    del pending[name]
                    losses = 0
                    yield name, completion
            return
        except EngineLost:
            if (losses := losses + 1) > RELOADS:
                raise


def loaded(state: T | None) -> T:
    """What an engine holds between `load` and `release`."""
    if state is None:
        raise PlaitError("The engine has no weights. Call load(params) first.")
    return state


def _token_ids(prompt: Sequence[int]) -> tuple[int, ...]:
    try:
        return tuple(map(operator.index, prompt))
    except TypeError:
        raise PlaitError("Each prompt must be a list of token ids, not text. See models.Tokenizer.encode.") from None
