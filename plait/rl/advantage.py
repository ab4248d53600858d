"""How much better each completion did than the others of its group."""

import math
import statistics
from collections.abc import Iterable

from plait.errors import PlaitError


def advantages(rewards: Iterable[Iterable[float | None]]) -> list[list[float]]:
    """`(R - group mean) / (group deviation + 1e-4)`, with Bessel's correction, for rewards [groups][completions].

    None or NaN means unscored: such a completion stays out of the mean and the deviation, and gets 0.
    A group whose scores are all equal gets exactly 0.
    """
    try:
        groups = [[math.nan if reward is None else float(reward) for reward in group] for group in rewards]
    except (TypeError, ValueError):
        raise PlaitError("advantages takes a list of numbers for each group.") from None
    return [_normalize(group) for group in groups]


def _normalize(group: list[float]) -> list[float]:
    scored = [reward for reward in group if not math.isnan(reward)]
    if any(map(math.isinf, scored)):
        raise PlaitError("A reward is infinite. Return a finite number, or None to leave a completion unscored.")
    if len(set(scored)) < 2:
        return [0.0] * len(group)
    mean, scale = statistics.mean(scored), statistics.stdev(scored) + 1e-4
    return [0.0 if math.isnan(reward) else (reward - mean) / scale for reward in group]
