"""What `plait verify` compares. All is measured against the embedded sampler and the trainer, exact, on one device."""

import random
import runpy
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from plait import models, passes, rl, rollout, sharding, tree
from plait.fx import Jitted, Program, value_and_grad
from plait.rollout.embedded import Embedded
from plait.run import engines, layouts, locating
from plait.run.crew import Crew
from plait.run.display import Display
from plait.run.sampler import CrewEngine
from plait.run.trainer import Trainer
from plait.run.verify import Comparison, Verdict, VerifySettings

PROMPTS = (3, 30, 61)  # with their completions, they cross the end of a page and of a tile of keys
ADVANTAGES = [[1.0, -0.5]] * len(PROMPTS)
TEMPERATURE = 0.8
GRADIENT_ERROR = {4: 5e-3, 2: 0.1}  # relative to a tensor's norm, by the bytes of the dtype


class _Scored(NamedTuple):
    """How the trainer's log-probabilities differ from the sampled ones, and its gradients."""

    tokens: int
    differing: int
    mean_gap: float
    gradients: dict[str, Tensor]

    def exact(self, what: str) -> Comparison:
        gap = f", by {self.mean_gap * self.tokens / self.differing:.1g}" if self.differing else ""
        return Comparison(what, f"{self.differing} of {self.tokens} tokens differ{gap}", not self.differing)

    def close(self, what: str, model: models.Model) -> Comparison:
        limit = engines.ROUNDING[model.dtype.itemsize]
        return Comparison(what, f"mean gap {self.mean_gap:.1g}, limit {limit:g}", self.mean_gap <= limit)


def compare(settings: VerifySettings, display: Display, crew: Crew) -> Verdict:
    model = models.describe(settings.model)
    layouts.check(settings, model)
    _run_files(None, settings.kernels or [])
    params = models.load_params(settings.model, model.config)
    rng, room = random.Random(0), max(model.config.context - settings.tokens, 1)
    prompts = [[rng.randrange(model.config.vocabulary) for _ in range(min(length, room))] for length in PROMPTS]
    sampling = rollout.Sampling(
        settings.tokens, TEMPERATURE, ignore_eos=True, top_k=settings.top_k, top_p=settings.top_p
    )

    def sample(engine: rollout.Engine) -> list[rollout.Group]:
        return engine.sample(params, prompts, n=len(ADVANTAGES[0]), sampling=sampling)

    def keep(program: Program) -> Program:
        programs.append(program)
        return program

    programs, pipeline = list[Program](), [*passes.default(), keep]
    engine = Embedded(model, rollout.Limits(settings.cache_tokens), partial(passes.jit, pipeline=pipeline), exact=True)
    with display.phase("sampling"):
        groups = sample(engine)
        engine.limits = replace(engine.limits, max_running=1, prefill_tokens=7)
        alone = sample(engine)

    with display.phase("training"):
        exact, batch = passes.jit(_gradient(model), pipeline=pipeline), _pack(groups)
        whole, parts = (_score(exact, params, each) for each in (batch, _pack(groups, token_budget=1)))
        reference = _score(_gradient(replace(model, dtype=torch.float32)), params, batch).gradients
        bits = [
            whole.exact("rollout against training"),
            _same_samples("rollout, one sequence at a time", alone, groups),
            parts.exact("training, in small micro-batches"),
        ]
        what = "training with native numerics"
        native = Comparison(what, f"the same program, on {programs[-1].target}", True)
        if passes.use_vendor_kernels(programs[-1]) is not programs[-1]:
            vendors = passes.jit(_gradient(model), pipeline=passes.default(exact=False))
            native = _score(vendors, params, batch).close(what, model)
    doubts = list(dict.fromkeys(doubt for program in programs for doubt in passes.doubts(program)))
    rows = [
        Comparison("ops not known to be batch-invariant", str(len(doubts)), not doubts),
        *bits,
        native,
    ]
    causes = [f"{doubt}." for doubt in doubts]

    def add_gradients(what: str, scored: _Scored) -> None:
        errors, limit = _errors(scored.gradients, reference), GRADIENT_ERROR[model.dtype.itemsize]
        wrong = [name for name, error in errors.items() if not error <= limit]
        worst = torch.tensor(list(errors.values())).max()
        rows.append(Comparison(what, f"largest error {worst:.1g}, limit {limit:g}", not wrong))
        if wrong:
            causes.append(f"{len(wrong)} {what} are wrong. The nearest to the loss is that of {_nearest(wrong)}.")

    add_gradients("compiled gradients", whole)
    if not all(row.holds for row in bits):
        with display.phase("looking for the first difference"):
            causes.append(locating.on_one_device(model, params, groups))

    mesh = layouts.meshes(settings)[0]
    if mesh.size > 1 or settings.numerics == "native" or _engine_name(settings) != "embedded":
        with display.phase("sampling as it is configured"):
            crew.start(model)
            crew.call(_run_files, settings.kernels or [])
            crew.call(Trainer.load)
            theirs = sample(CrewEngine(crew))
        what = f"rollout by {crew.trainer.engine.name}"
        if settings.numerics == "native":
            rows.append(_score(exact, params, _pack(theirs)).close(f"native {what}", model))
        else:
            rows.append(_same_samples(what, theirs, groups))
            if not rows[-1].holds:
                causes.append(_first_token(what, theirs, groups))
    if mesh.size > 1:
        with display.phase(f"training on {mesh}"):
            spread, what = crew.call(_score_on_ranks, groups), f"training on {mesh}"
            rows.append(spread.close(what, model) if settings.numerics == "native" else spread.exact(what))
            if not rows[-1].holds and all(row.holds for row in bits):
                causes.append(locating.on_ranks(model, params, groups, crew))
            add_gradients(f"gradients on {mesh}", spread)
    return Verdict(rows, causes)


def _engine_name(settings: VerifySettings) -> str:
    return "embedded" if settings.engine == "auto" and not torch.cuda.is_available() else settings.engine


def _run_files(trainer: Trainer | None, paths: list[str]) -> None:
    """On the first rank before all else, and on the others once they have started."""
    if trainer is None or trainer.mesh.rank:
        for path in paths:
            runpy.run_path(path)


def _pack(groups: list[rollout.Group], **options: Any) -> Any:
    return rl.pack(groups, ADVANTAGES, **options)


def _gradient(model: models.Model) -> Any:
    """Of a loss without clipping, whose gradient would jump on a rounding error."""

    def loss(params: models.Params[Tensor], batch: rl.Batch) -> tuple[Tensor, tuple[Tensor, ...]]:
        logprobs, entropy = model.score(params, batch)
        gaps = (logprobs.detach() - batch.sampled).abs().where(batch.mask, 0)
        total = (batch.advantages * logprobs + entropy / 10).where(batch.mask, 0).sum()
        return total / batch.total_tokens, (batch.mask.sum(), (gaps != 0).sum(), gaps.sum())

    return value_and_grad(loss, has_aux=True)


def _score(gradient: Jitted, params: models.Params[Tensor], batch: Any) -> _Scored:
    (_, (count, differing, gaps)), gradients = gradient(params, batch)
    named = tree.named_tensors(sharding.gather(gradients, rank=0))
    return _Scored(int(count), int(differing), float(gaps / count), {name: x.cpu() for name, x in named.items()})


def _score_on_ranks(trainer: Trainer, groups: list[rollout.Group]) -> _Scored:
    gradient = engines.jit(trainer.settings)(_gradient(trainer.model))
    return _score(gradient, trainer.state.params, _pack(groups, mesh=trainer.mesh))


def _errors(ours: dict[str, Tensor], reference: dict[str, Tensor]) -> dict[str, float]:
    """Relative to each tensor's norm. The floor is for a key's bias, whose gradient nearly cancels."""
    floor = 1e-3 * max(float(x.norm()) for x in reference.values())
    return {name: float((ours[name] - x).norm()) / max(float(x.norm()), floor) for name, x in reference.items()}


def _nearest(names: list[str]) -> str:
    """Parameters are in the order of their use, apart from the layers, which the final norm and the head follow."""
    return max(reversed(names), key=lambda name: (name != "embedding", not name.startswith("layers.")))


def _draws(groups: list[rollout.Group]) -> list[list[tuple[int, float]]]:
    return [list(zip(each.ids, each.logprobs, strict=True)) for group in groups for each in group.completions]


def _same_samples(what: str, ours: list[rollout.Group], theirs: list[rollout.Group]) -> Comparison:
    same = [a == b for both in zip(_draws(ours), _draws(theirs), strict=True) for a, b in zip(*both, strict=True)]
    return Comparison(what, f"{same.count(False)} of {len(same)} tokens differ", all(same))


def _first_token(what: str, ours: list[rollout.Group], theirs: list[rollout.Group]) -> str:
    pairs = zip(_draws(ours), _draws(theirs), strict=True)
    place, a, b = min((i, a, b) for both in pairs for i, (a, b) in enumerate(zip(*both, strict=True)) if a != b)
    return f"The {what} first differs at new token {place}: id {a[0]} at {a[1]:.9g}, for id {b[0]} at {b[1]:.9g}."
