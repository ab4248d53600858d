"""Evaluation on every row: the mean reward of greedy completions, or of sampled ones with their pass@k."""

import math
from collections.abc import Sequence
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

from plait import rollout
from plait.run.prompts import Prompts
from plait.run.rewards import Scores, mean
from plait.run.sampler import Sampler, length_metrics

CALL_SIZE = 64  # completions in a call of a reward: as many as in a default step, so that one timeout suits both


def evaluate(sampler: Sampler, prompts: Prompts, state: SimpleNamespace) -> dict[str, Any]:
    """Every evaluation of a run draws the same random numbers, and no training step draws those."""
    settings, rows = sampler.settings, range(len(prompts.ids))
    n, temperature = settings.eval_samples or 1, settings.temperature if settings.eval_samples else 0
    sampling, size = replace(settings.sampling(), temperature=temperature, ignore_eos=False), max(CALL_SIZE // n, 1)
    groups: list[rollout.Group] = []
    scores: list[Scores] = []
    with sampler.display.phase("evaluating", n * len(rows)):
        for some in filter(None, (rows[:size], rows[size:])):  # a broken reward should fail early
            key = settings.seed, 0, some.start
            groups += sampler.draw(
                prompts, some, n=n, key=key, sampling=sampling, on_completion=sampler.display.advance
            )
            for part in (rows[start : start + size] for start in some[::size]):
                completions = [each for row in part for each in groups[row].completions]
                scores.append(sampler.score(prompts, [row for row in part for _ in range(n)], completions, state))

    totals = [total for each in scores for total in each.totals]
    scored = [
        row for start in range(0, len(totals), n) if (row := [x for x in totals[start : start + n] if x is not None])
    ]
    right = [sum(total >= settings.pass_reward for total in row) for row in scored]
    return {
        "reward": mean(totals),
        "count": len(rows),
        "unscored": len(rows) - len(scored),
        **(_passes(n, right) if settings.eval_samples else {}),
        **{
            f"rewards/{name}/mean": mean(value for each in scores for value in each.by_reward[name])
            for name in sampler.rewards.rewards
        },
        **length_metrics(groups),
    }


def pass_at(k: int, n: int, right: int) -> float:
    """The chance that k of n samples, chosen at random, hold one of the `right` ones. It is an unbiased pass@k."""
    return 1 - math.comb(n - right, k) / math.comb(n, k)


def _passes(n: int, right: Sequence[int]) -> dict[str, Any]:
    sizes = sorted({n, *(1 << i for i in range(n.bit_length()))})
    return {"samples": n} | {f"pass@{k}": mean(pass_at(k, n, count) for count in right) for k in sizes}
