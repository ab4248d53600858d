"""What a rollout engine is asked, and what it answers. Only token ids travel."""

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Literal, Protocol

from torch import Tensor

from plait.errors import PlaitError
from plait.models import Params


@dataclass(frozen=True)
class Sampling:
    """The whole sampling spec: nothing is inherited from a checkpoint's generation settings but its stop tokens."""

    max_new_tokens: int = 512
    temperature: float = 1.0  # 0 takes the likeliest token
    ignore_eos: bool = False

    def __post_init__(self) -> None:
        if self.max_new_tokens < 1:
            raise PlaitError(f"max_new_tokens must be at least 1, not {self.max_new_tokens}.")
        if not 0 <= self.temperature < math.inf:
            raise PlaitError(f"temperature must be 0 or a positive number, not {self.temperature}.")

    @property
    def scoring_temperature(self) -> float:
        """The temperature of the reported log-probabilities: greedy tokens are scored at 1."""
        return self.temperature or 1.0


@dataclass(frozen=True)
class Request:
    id: Hashable
    prompt: tuple[int, ...]
    sampling: Sampling
    seed: tuple[int, ...]  # with the weights and the prompt, it alone decides the completion


@dataclass(frozen=True)
class Completion:
    ids: list[int]  # with the stop token, if one ended it
    logprobs: list[float]
    finish_reason: Literal["stop", "length"]
    version: int  # of the weights that sampled it


@dataclass(frozen=True)
class Group:
    prompt: tuple[int, ...]
    completions: list[Completion]
    sampling: Sampling


class Engine(Protocol):
    def load(self, params: Params[Tensor]) -> None:
        """Take new weights under the next version, and forget all that the old ones computed."""

    def submit(self, request: Request) -> None:
        """Queue a request, or refuse one that could never finish."""

    def poll(self) -> dict[Hashable, Completion]:
        """Do some work, and return the completions that it finished, by request id."""

    def release(self) -> None:
        """Give the memory back until the next `load`. Unfinished requests are dropped."""

    def sample(
        self,
        params: Params[Tensor],
        prompts: Sequence[Sequence[int]],
        *,
        n: int = 8,
        key: int | tuple[int, ...] = 0,
        sampling: Sampling = Sampling(),
        on_completion: Callable[[Completion], None] = lambda completion: None,
    ) -> list[Group]:
        """Draw `n` completions of each prompt. Sample `i` of prompt `slot` is seeded by `(key, slot, i)`."""
        keys = key if isinstance(key, tuple) else (key,)
        ids = [_token_ids(prompt) for prompt in prompts]
        done: dict[Hashable, Completion] = {}
        try:
            self.load(params)
            for slot, prompt in enumerate(ids):
                for i in range(n):
                    self.submit(Request((slot, i), prompt, sampling, (*keys, slot, i)))
            while len(done) < len(ids) * n:
                for request_id, completion in self.poll().items():
                    done[request_id] = completion
                    on_completion(completion)
        finally:
            self.release()
        return [Group(prompt, [done[slot, i] for i in range(n)], sampling) for slot, prompt in enumerate(ids)]


def _token_ids(prompt: Sequence[int]) -> tuple[int, ...]:
    if isinstance(prompt, str) or any(isinstance(token, str | dict) for token in prompt):
        raise PlaitError("An engine takes token ids, not text. Encode prompts with models.Tokenizer.encode.")
    return tuple(map(int, prompt))
