"""How much better each completion did than the others of its group."""

import math
import statistics
from collections.abc import Iterable

from plait.errors import PlaitError

SCALES = "group", "batch", "none"


def advantages(
    rewards: Iterable[Iterable[float | None]], *, scale: str = "group", leave_one_out: bool = False
) -> list[list[float]]:
    """`(R - group mean) / (deviation + 1e-4)`, with Bessel's correction, for rewards [groups][completions].

    The deviation is that of the "group" or of the whole "batch"; with "none", nothing is divided.
    With `leave_one_out`, the mean is that of the group's other completions, as in RLOO.
    None or NaN means unscored: such a completion stays out of the mean and the deviation, and gets 0.
    A group whose scores are all equal gets exactly 0.
    """
    if scale not in SCALES:
        raise PlaitError(f"Unknown scale {scale!r}. Choose {' or '.join(SCALES)}.")
    try:
        groups = [[math.nan if reward is None else float(reward) for reward in group] for group in rewards]
    except (TypeError, ValueError):
        raise PlaitError("advantages takes a list of numbers for each group.") from None
    scores = [[reward for reward in group if not math.isnan(reward)] for group in groups]
    batch = [reward for scored in scores for reward in scored]
    if any(map(math.isinf, batch)):
        raise PlaitError("A reward is infinite. Return a finite number, or None to leave a completion unscored.")
    shared = _deviation(batch) if scale == "batch" and len(batch) > 1 else 1.0

    def normalize(group: list[float], scored: list[float]) -> list[float]:
        if len(set(scored)) < 2:
            return [0.0] * len(group)
        mean, divisor = statistics.mean(scored), _deviation(scored) if scale == "group" else shared
        if leave_one_out:  # R - the others' mean = (R - mean) n / (n - 1)
            divisor *= 1 - 1 / len(scored)
        return [0.0 if math.isnan(reward) else (reward - mean) / divisor for reward in group]

    return list(map(normalize, groups, scores))


def overlong_penalty(length: int, limit: int, zone: int) -> float:
    """DAPO's: 0 up to `limit - zone` tokens, then falling evenly to -1 at `limit`."""
    return max(min(limit - zone - length, 0) / zone, -1.0)


def _deviation(scored: list[float]) -> float:
    return statistics.stdev(scored) + 1e-4
