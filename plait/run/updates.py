"""A step's updates, as every rank makes them: its minibatches, so many times over, at the step's rate."""

import statistics
from dataclasses import replace
from typing import Any

from plait import optim, rl, rollout
from plait.run.settings import Settings
from plait.run.trainer import Trainer

# What compares the trainer with the sampler, and means something only while their weights are the same.
COMPARISONS = "logprob_compared", "logprob_mismatch", "logprob_gap", "routing_compared", "routing_mismatch"


def learn(
    trainer: Trainer,
    groups: list[rollout.Group],
    advantages: list[list[float]],
    rate: float,
    budget: int | None,
    stale: bool,
) -> dict[str, Any]:
    """Give the step's metrics. `stale`: have the weights changed since they sampled?

    If the first update fails, the weights are as they were. If a later one does, `trainer.applied` is None.
    """
    settings, applied, results = trainer.settings, trainer.applied, list[dict[str, Any]]()
    assert isinstance(settings, Settings) and applied is not None
    count = settings.minibatches
    optim.learning_rate(trainer.state.optimizer).fill_(rate)
    for update in range(count * settings.iterations):
        part = groups[update % count :: count]
        if stale or update:  # only the engine's own values still describe the policy that sampled
            part = [replace(group, exact=True) for group in part]
        batch = rl.pack(
            part,
            advantages[update % count :: count],
            token_budget=budget,
            keep_all=settings.keep_all,
            mask_truncated=settings.mask_truncated,
            mesh=trainer.mesh,
            overlap=trainer.overlap,
        )
        results.append(trainer.apply(batch))
        trainer.applied = None
    trainer.applied = applied + 1
    return _merged(results, count, stale)


def _merged(results: list[dict[str, Any]], minibatches: int, stale: bool) -> dict[str, Any]:
    first, moved = results[0], results if stale else results[1:]
    return {
        **{name: statistics.fmean(each[name] for each in results) for name in first},
        **{name: 0 if stale else first[name] for name in COMPARISONS if name in first},
        **({"logprob_drift": max(each["logprob_gap"] for each in moved)} if moved else {}),
        "entropy_sum": sum(each["entropy_sum"] for each in results[:minibatches]),
    }
