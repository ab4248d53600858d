"""Warnings about a run's steps: a gradient that is not finite, a mismatch, and why nothing is being learnt."""

from typing import Any

from plait.rl.packing import computed
from plait.run.experience import Experience
from plait.run.prompts import Prompts
from plait.run.sampler import Sampler, length_metrics
from plait.run.settings import Settings

PATIENCE = 3  # steps without a learning signal before a warning


class Advice:
    def __init__(self, settings: Settings, sampler: Sampler, prompts: Prompts) -> None:
        self.settings, self.sampler, self.prompts = settings, sampler, prompts
        self._flat_steps, self._given = 0, set[str]()

    def after_step(self, seen: Experience, metrics: dict[str, Any]) -> None:
        if metrics["grad_norm"] is None:
            self.sampler.display.say(
                f"Warning: the gradient of step {metrics['step']} is not finite, so that update changed no weight."
            )
        if metrics["logprob_mismatch"] and self.sampler.engine.exact:
            self._once("mismatch", mismatch(metrics))
        self._flat_steps = 0 if computed(*seen.lesson, False, self.settings.mask_truncated) else self._flat_steps + 1
        if self._flat_steps == PATIENCE:
            if any(seen.varied):
                lack = "--mask-truncated has left no completion with an advantage"
                cause = f"They are cut off at {self.settings.max_new_tokens} tokens: raise --max-new-tokens."
            else:
                lack, cause = "no group's rewards have varied", self._why_flat(seen)
            self._once(cause, f"{lack} for {PATIENCE} steps, so there is no learning signal. {cause}")

    def _once(self, kind: str, text: str) -> None:
        if kind not in self._given:
            self._given.add(kind)
            self.sampler.display.say(f"Warning: {text}")

    def _why_flat(self, seen: Experience) -> str:
        """The likely cause of a step in which no group's rewards varied."""
        scored = {total for total in seen.scores.totals if total is not None}
        if not scored:
            return "No completion is scored: the rewards return None, or time out."
        sampling, causes = seen.groups[0].sampling, []
        chat = not isinstance(self.prompts.data.prompt(seen.rows[0]), str)
        if not sampling.ignore_eos and length_metrics(seen.groups)["completions/clipped_ratio"] == 1:
            causes.append(f"Every completion is cut off at {sampling.max_new_tokens} tokens: raise --max-new-tokens.")
        if all(each.ids == group.completions[0].ids for group in seen.groups for each in group.completions):
            causes.append("A group's completions are all alike: the task is learnt, or --temperature is too low.")
        if chat and max(scored) <= 0 and not all(reward.builtin for reward in self.sampler.rewards.rewards.values()):
            causes.append("With chat prompts a completion is a list of messages: its text is completion[0]['content'].")
        return " ".join(causes) or "The task is too easy or too hard for this reward: samples.jsonl shows what it got."


def mismatch(metrics: dict[str, Any]) -> str:
    return (
        f"the trainer's log-probability differs from the sampler's for {metrics['logprob_mismatch']} of "
        f"{metrics['logprob_compared']} tokens, by up to {metrics['logprob_gap']}."
    )
