"""The settings that say how a completion is drawn."""

# ruff: noqa: RUF009 (`declare` returns a dataclass field)

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from plait.run.settings.declaring import Declared, declare

if TYPE_CHECKING:
    from plait.rollout import Sampling


@dataclass(frozen=True, kw_only=True)
class CompletionSettings(Declared):
    """What training and evaluation share."""

    max_new_tokens: int = declare("The most tokens in a completion.", 512, least=1)
    stop: list[str] | None = declare(
        "End a completion with the token that completes this text. Repeat it for several.", None, metavar="TEXT"
    )
    temperature: float = declare("The sampling temperature.", 1.0, above=0)
    top_k: int | None = declare("Draw only from the N likeliest tokens.", None, unset="all", least=1)
    top_p: float = declare("Of those, only from the fewest that hold this share of the mass.", 1.0, above=0, most=1)
    seed: int = declare("Decides every sample.", 0, least=0)
    eval_samples: int | None = declare(
        "Evaluate N sampled completions of each prompt, and report pass@k.", None, unset="one, greedy", least=1
    )
    pass_reward: float = declare("For pass@k, the least reward that counts as right.", 1.0)

    def sampling(self) -> "Sampling":
        """How tokens are drawn."""
        from plait.rollout import Sampling  # it imports torch

        return Sampling(
            self.max_new_tokens, self.temperature, top_k=self.top_k, top_p=self.top_p, stop=tuple(self.stop or ())
        )


@dataclass(frozen=True, kw_only=True)
class SamplingSettings(CompletionSettings):
    """How training draws tokens."""

    ignore_eos: bool = declare("Sample on past stop tokens, so that all completions are equally long.", False)

    def sampling(self) -> "Sampling":
        return replace(super().sampling(), ignore_eos=self.ignore_eos)
