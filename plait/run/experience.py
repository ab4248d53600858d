"""What a step learns from: its prompts, sampled and scored, and each completion's advantage."""

import itertools
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from types import SimpleNamespace
from typing import TypeVar

from plait import rl, rollout
from plait.run.data import rows_of_step
from plait.run.prompts import Prompts
from plait.run.rewards import Scores, mean
from plait.run.sampler import Sampler
from plait.run.settings import Settings

T = TypeVar("T")

OVERLONG = "overlong_penalty"  # its name among the rewards


@dataclass(frozen=True)
class Experience:
    """`texts` and `scores` run over all the completions, group after group."""

    rows: list[int]
    groups: list[rollout.Group]
    texts: list[str]
    scores: Scores
    advantages: list[list[float]]
    chosen: list[int]  # the groups that the update gets: all, but for dynamic sampling
    seconds: dict[str, float]  # by phase
    staleness: int = 0  # the steps that the weights have taken since they sampled

    @property
    def lesson(self) -> tuple[list[rollout.Group], list[list[float]]]:
        """The chosen groups, and their advantages."""
        return [self.groups[i] for i in self.chosen], [self.advantages[i] for i in self.chosen]

    @property
    def varied(self) -> list[bool]:
        """For each group, whether its rewards differ."""
        return _varied(self.scores, len(self.groups[0].completions))


def collect(sampler: Sampler, prompts: Prompts, settings: Settings, step: int) -> Experience:
    """With the weights that the sampler's engine loads. Dynamic sampling draws further sets of prompts while too few
    groups vary, each set from a pass of its own over the data, so that no step depends on how many another took."""
    n, count, size = settings.group_size, settings.prompts_per_step, len(prompts.ids)
    state = trainer_state(settings, prompts, step - 1)
    rows, groups, texts, parts, varied, seconds = [], [], [], [], [], Counter[str]()
    for extra in range(settings.dynamic_sampling + 1):
        asked = rows_of_step(size, count, f"{settings.seed}/{extra}" if extra else settings.seed, step)
        key = (settings.seed, step, count + extra) if extra else (settings.seed, step)  # past the first set's slots
        drawn, decoded, scores = sampler.sample(prompts, asked, state, n=n, key=key, sampling=settings.sampling())
        rows += asked
        groups += drawn
        texts += decoded
        parts.append(scores)
        varied += _varied(scores, n)
        seconds.update({name: sampler.display.seconds[name] for name in ("rollout", "reward")})
        if sum(varied) >= count:
            break
    chosen = sorted(sorted(range(len(groups)), key=lambda i: not varied[i])[:count])
    scores = _penalized(_joined(parts), groups, settings)
    rloo, totals = settings.loss == "rloo", _grouped(scores.totals, n)
    scale = settings.scale_rewards or ("none" if rloo else "group")
    found = dict(zip(chosen, rl.advantages([totals[i] for i in chosen], scale=scale, leave_one_out=rloo), strict=True))
    advantages = [found.get(i, [0.0] * n) for i in range(len(groups))]
    return Experience(rows, groups, texts, scores, advantages, chosen, dict(seconds))


def trainer_state(settings: Settings, prompts: Prompts, done: int) -> SimpleNamespace:
    """What rewards are told after `done` steps."""
    epoch = done * settings.prompts_per_step / len(prompts.ids)
    return SimpleNamespace(global_step=done, max_steps=settings.steps, epoch=epoch)


def _grouped(values: Sequence[T], n: int) -> list[Sequence[T]]:
    return [values[start : start + n] for start in range(0, len(values), n)]


def _varied(scores: Scores, n: int) -> list[bool]:
    return [len(set(totals) - {None}) > 1 for totals in _grouped(scores.totals, n)]


def _penalized(scores: Scores, groups: list[rollout.Group], settings: Settings) -> Scores:
    """An unscored completion stays so."""
    if not settings.overlong_tokens:
        return scores
    lengths = (len(completion.ids) for group in groups for completion in group.completions)
    penalties = [
        None if total is None else rl.overlong_penalty(length, settings.max_new_tokens, settings.overlong_tokens)
        for length, total in zip(lengths, scores.totals, strict=True)
    ]
    name = f"{OVERLONG}#{len(scores.by_reward) + 1}" if OVERLONG in scores.by_reward else OVERLONG
    return replace(scores, by_reward=scores.by_reward | {name: penalties})


def _joined(parts: list[Scores]) -> Scores:
    """The scores of sets of equal size, as those of one."""
    size = len(parts[0].totals)

    def columns(tables: list[dict[str, list]]) -> dict[str, list]:
        names = dict.fromkeys(itertools.chain(*tables))
        return {name: [value for table in tables for value in table.get(name, [None] * size)] for name in names}

    logged = dict.fromkeys(name for part in parts for name in part.metrics)
    return replace(
        parts[0],
        by_reward=columns([part.by_reward for part in parts]),
        metrics={name: mean(part.metrics.get(name) for part in parts) or 0.0 for name in logged},
        extras=columns([part.extras for part in parts]),
        timeouts=sum(part.timeouts for part in parts),
        incomparable=frozenset(i * size + place for i, part in enumerate(parts) for place in part.incomparable),
    )
