"""From rows of data to scored completions, for training and for evaluation."""

from collections.abc import Hashable, Sequence
from types import SimpleNamespace
from typing import Any

from plait import models, rollout
from plait.run.crew import Crew
from plait.run.data import Data
from plait.run.display import Display
from plait.run.playing import episode_metrics, play, reward_arguments
from plait.run.prompts import Prompts, encode
from plait.run.rewards import Rewards, Scores, mean
from plait.run.settings import EvalSettings
from plait.run.tools import Tools
from plait.run.trainer import Trainer


class CrewEngine(rollout.Engine):
    """The ranks' engine, on the weights that they hold."""

    def __init__(self, crew: Crew) -> None:
        self.crew, self.name, self.exact = crew, crew.trainer.engine.name, crew.trainer.engine.exact
        self._requests: list[rollout.Request] = []

    def load(self, params: object) -> None:
        self._requests = []
        self.crew.call(Trainer.begin_rollout)

    def submit(self, request: rollout.Request) -> None:
        self._requests.append(request)

    def poll(self) -> dict[Hashable, rollout.Completion]:
        requests, self._requests = self._requests, []
        return self.crew.call(Trainer.poll, requests)

    def release(self) -> None:
        if self.crew.linked:
            self.crew.call(Trainer.end_rollout)


class Sampler:
    """A model on its ranks, and all that it takes to sample from it and score the result."""

    def __init__(
        self, settings: EvalSettings, rewards: Rewards | None, display: Display, crew: Crew, tools: Tools | None = None
    ) -> None:
        self.settings, self.display, self.crew = settings, display, crew
        self.rewards: Any = rewards  # without them it only draws
        self.model = models.describe(settings.model)
        self.tools = rewards.tools if rewards else tools
        self.tokenizer = models.Tokenizer(self.model.folder, self.tools.schemas if self.tools else ())
        self.chat = models.Chat(self.tokenizer, self.model.stop_tokens) if self.tools else None
        crew.start(self.model)
        self.engine: Any = CrewEngine(crew)
        if crew.size > 1:
            display.say(f"Running on {crew.size} ranks, as {crew.trainer.mesh}")
        display.say(f"Sampling with {self.engine.name}")

    def encode(self, data: Data) -> Prompts:
        return encode(data, self.tokenizer, self.model.config, self.settings)

    def draw(self, prompts: Prompts, rows: Sequence[int], **options: Any) -> list[rollout.Group]:
        """A group for each row. The options are those of `Engine.sample`."""
        if self.tools and self.chat:
            return play(self.engine, self.tools, self.chat, prompts, rows, **options)
        return self.engine.sample(None, [prompts.ids[row] for row in rows], **options)

    def score(
        self, prompts: Prompts, rows: Sequence[int], completions: Sequence[rollout.Completion], state: SimpleNamespace
    ) -> Scores:
        """`rows` has an entry for each completion."""
        ids = [completion.ids for completion in completions]
        texts, played = [self.tokenizer.decode(each) for each in ids], list(map(reward_arguments, completions))
        return self.rewards.score(prompts.data, rows, texts, ids, state, played)

    def sample(
        self, prompts: Prompts, rows: Sequence[int], state: SimpleNamespace, **options: Any
    ) -> tuple[list[rollout.Group], list[str], Scores]:
        """A group for each row; and each completion's text and scores. A group is scored while others are sampled."""
        texts: dict[int, list[str]] = {}
        with self.rewards.scoring(prompts.data, state) as scoring:

            def score(slot: int, group: rollout.Group) -> None:
                ids = [completion.ids for completion in group.completions]
                texts[slot] = [self.tokenizer.decode(each) for each in ids]
                scoring.add(slot, rows[slot], texts[slot], ids, list(map(reward_arguments, group.completions)))

            with self.display.phase("rollout", len(rows) * options["n"]):
                groups = self.draw(prompts, rows, on_completion=self.display.advance, on_group=score, **options)
            with self.display.phase("reward"):
                return groups, [text for slot in sorted(texts) for text in texts[slot]], scoring.finish()


def length_metrics(groups: Sequence[rollout.Group]) -> dict[str, Any]:
    completions = [completion for group in groups for completion in group.completions]
    lengths = [len(completion.sampled) for completion in completions]
    return {
        "completions/tokens": sum(lengths),
        "completions/mean_length": mean(lengths),
        "completions/min_length": min(lengths),
        "completions/max_length": max(lengths),
        "completions/clipped_ratio": mean(completion.finish_reason == "length" for completion in completions),
        **episode_metrics(completions),
    }
