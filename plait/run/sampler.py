"""From rows of data to scored completions, for training and for evaluation."""

from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

from torch import Tensor

from plait import models, rollout
from plait.run import engines
from plait.run.data import Data
from plait.run.display import Display
from plait.run.prompts import Prompts, encode
from plait.run.rewards import Rewards, Scores, mean
from plait.run.settings import EvalSettings

EVAL_ROWS = 64  # per call of a reward: as many as in a default step, so that one timeout suits both


class Sampler:
    """A model without its weights, and all that it takes to sample from it and score the result."""

    def __init__(self, settings: EvalSettings, rewards: Rewards, display: Display) -> None:
        self.settings, self.rewards, self.display = settings, rewards, display
        self.model = models.describe(settings.model)
        self.tokenizer = models.Tokenizer(self.model.folder)
        self.engine = engines.engine(settings, self.model, settings.engine, timeout=settings.engine_timeout)
        display.say(f"Sampling with {self.engine.name}")

    def load_params(self) -> models.Params[Tensor]:
        return models.load_params(self.settings.model, self.model.config)

    def encode(self, data: Data) -> Prompts:
        return encode(data, self.tokenizer, self.model.config, self.settings)

    def score(
        self, data: Data, rows: Sequence[int], groups: Sequence[rollout.Group], state: SimpleNamespace
    ) -> tuple[list[str], Scores]:
        """The text and the scores of each completion, group after group."""
        owners = [row for row, group in zip(rows, groups, strict=True) for _ in group.completions]
        ids = [completion.ids for group in groups for completion in group.completions]
        texts = [self.tokenizer.decode(each) for each in ids]
        return texts, self.rewards.score(data, owners, texts, ids, state)

    def evaluate(self, params: models.Params[Tensor], prompts: Prompts, state: SimpleNamespace) -> dict[str, Any]:
        """The mean reward of one greedy completion for each row."""
        greedy, rows = rollout.Sampling(self.settings.max_new_tokens, temperature=0), range(len(prompts.ids))
        with self.display.phase("evaluating", len(rows)):
            groups = self.engine.sample(params, prompts.ids, n=1, sampling=greedy, on_completion=self.display.advance)
            parts = [slice(start, start + EVAL_ROWS) for start in rows[::EVAL_ROWS]]
            scores = [self.score(prompts.data, rows[part], groups[part], state)[1] for part in parts]
        totals = [total for each in scores for total in each.totals]
        return {
            "reward": mean(totals),
            "count": len(totals),
            "unscored": totals.count(None),
            **{
                f"rewards/{name}/mean": mean(value for each in scores for value in each.by_reward[name])
                for name in self.rewards.rewards
            },
            **length_metrics(groups),
        }


def length_metrics(groups: Sequence[rollout.Group]) -> dict[str, Any]:
    completions = [completion for group in groups for completion in group.completions]
    lengths = [len(completion.ids) for completion in completions]
    return {
        "completions/tokens": sum(lengths),
        "completions/mean_length": mean(lengths),
        "completions/min_length": min(lengths),
        "completions/max_length": max(lengths),
        "completions/clipped_ratio": mean(completion.finish_reason == "length" for completion in completions),
    }
