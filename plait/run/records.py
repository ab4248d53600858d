"""What is said about a step: its metrics, its samples, and why it taught nothing."""

import statistics
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from plait import rollout
from plait.rl.packing import length_of
from plait.run.rewards import Scores, mean
from plait.run.sampler import length_metrics


@dataclass(frozen=True)
class Experience:
    """`texts` and `scores` run over all the completions, group after group."""

    rows: list[int]
    groups: list[rollout.Group]
    texts: list[str]
    scores: Scores
    advantages: list[list[float]]


def metrics(seen: Experience, update: dict[str, Any], keep_all: bool) -> dict[str, Any]:
    """`update` holds the trainer's own metrics, which cover only the groups that it computed."""
    update, lengths, totals = dict(update), length_metrics(seen.groups), seen.scores.totals
    flat = [group for group, row in zip(seen.groups, seen.advantages, strict=True) if not any(row)]
    # Minus the log-probability of a sampled token is an unbiased estimate of the entropy there.
    estimated = 0 if keep_all else -sum(_logprob(each) for group in flat for each in group.completions)
    tokens = sum(length_of(each) for group in seen.groups for each in group.completions)
    entropy = (update.pop("entropy_sum") + estimated) / tokens
    return {
        "reward": mean(totals),
        "reward_std": _deviation(totals),
        **{
            f"rewards/{name}/{statistic}": of(values)
            for name, values in seen.scores.by_reward.items()
            for statistic, of in (("mean", mean), ("std", _deviation))
        },
        "frac_reward_zero_std": len(flat) / len(seen.groups),
        "unscored": totals.count(None),
        "reward_timeouts": seen.scores.timeouts,
        **update,
        "entropy": entropy,
        **lengths,
    }


def samples(step: int, seen: Experience) -> Iterator[dict[str, Any]]:
    totals, extras, places = seen.scores.totals, seen.scores.extras, iter(range(len(seen.texts)))
    for row, group, advantages in zip(seen.rows, seen.groups, seen.advantages, strict=True):
        completions = [
            {
                "ids": completion.ids,
                "logprobs": completion.logprobs,
                **({"given": completion.given} if completion.given else {}),
                "text": seen.texts[i],
                "finish_reason": completion.finish_reason,
                "reward": totals[i],
                "advantage": advantage,
                **({"extra": {name: values[i] for name, values in extras.items()}} if extras else {}),
            }
            for completion, advantage, i in zip(group.completions, advantages, places, strict=False)
        ]
        yield {"step": step, "row": row, "prompt_ids": group.prompt, "completions": completions}


def why_flat(seen: Experience, gets_messages: bool) -> str:
    """The likely cause of a step in which no group's rewards varied. `gets_messages`: does a user's reward?"""
    scored = {total for total in seen.scores.totals if total is not None}
    if not scored:
        return "No completion is scored: the rewards return None, or time out."
    sampling, causes = seen.groups[0].sampling, []
    if not sampling.ignore_eos and length_metrics(seen.groups)["completions/clipped_ratio"] == 1:
        causes.append(f"Every completion is cut off at {sampling.max_new_tokens} tokens: raise --max-new-tokens.")
    if all(each.ids == group.completions[0].ids for group in seen.groups for each in group.completions):
        causes.append("A group's completions are all alike: the task is learnt, or --temperature is too low.")
    if gets_messages and max(scored) <= 0:
        causes.append("With chat prompts a completion is a list of messages: its text is completion[0]['content'].")
    return " ".join(causes) or "The task is too easy or too hard for this reward: samples.jsonl shows what it got."


def _logprob(completion: rollout.Completion) -> float:
    """Of all its sampled tokens."""
    logprobs = completion.logprobs
    return sum(logprobs) - sum(sum(logprobs[start:stop]) for start, stop in completion.given)


def _deviation(values: list[float | None]) -> float | None:
    scored = [value for value in values if value is not None]
    return statistics.stdev(scored) if len(scored) > 1 else None
