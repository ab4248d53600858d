"""What is said about a step: its metrics and its samples."""

import statistics
from collections.abc import Iterator
from typing import Any

from plait import rollout
from plait.rl.batch import length_of
from plait.rl.packing import computed
from plait.run.experience import Experience
from plait.run.rewards import mean
from plait.run.sampler import length_metrics
from plait.run.settings import Settings


def metrics(seen: Experience, update: dict[str, Any], settings: Settings) -> dict[str, Any]:
    """`update` holds the trainer's own metrics, which cover only the completions that it computed."""
    update, totals = dict(update), seen.scores.totals
    completions = [completion for group in seen.groups for completion in group.completions]
    pieces = computed(*seen.lesson, settings.keep_all, settings.mask_truncated)
    known = {id(completion) for piece in pieces for completion, _ in piece.members}
    # Minus the log-probability of a sampled token is an unbiased estimate of the entropy there.
    estimated = -sum(_logprob(completion) for completion in completions if id(completion) not in known)
    entropy = (update.pop("entropy_sum") + estimated) / sum(map(length_of, completions))
    return {
        "reward": mean(totals),
        "reward_std": _deviation(totals),
        **{
            f"rewards/{name}/{statistic}": of(values)
            for name, values in seen.scores.by_reward.items()
            for statistic, of in (("mean", mean), ("std", _deviation))
        },
        "frac_reward_zero_std": seen.varied.count(False) / len(seen.groups),
        "unscored": totals.count(None),
        "reward_timeouts": seen.scores.timeouts,
        **update,
        "entropy": entropy,
        **length_metrics(seen.groups),
        **({"sampling_rounds": len(seen.groups) // len(seen.chosen)} if settings.dynamic_sampling else {}),
        **({"staleness": seen.staleness} if settings.staleness else {}),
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


def _logprob(completion: rollout.Completion) -> float:
    """Of all its sampled tokens."""
    logprobs = completion.logprobs
    return sum(logprobs) - sum(sum(logprobs[start:stop]) for start, stop in completion.given)


def _deviation(values: list[float | None]) -> float | None:
    scored = [value for value in values if value is not None]
    return statistics.stdev(scored) if len(scored) > 1 else None
