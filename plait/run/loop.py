"""The training loop: sample, score, update, record. A step is a pure function of its state, so it may be replayed."""

import math
import time
from collections.abc import Callable
from contextlib import ExitStack, closing, nullcontext
from typing import Any, TypeVar

from plait import optim, rl
from plait.errors import PlaitError
from plait.rl.packing import TOKEN_BUDGET
from plait.run import advice, checkpoints, experience, files, records, updates
from plait.run.ahead import Ahead
from plait.run.data import Data
from plait.run.evaluation import evaluate
from plait.run.folder import EVALS, METRICS, SAMPLES, Folder, finite
from plait.run.keeper import Keeper
from plait.run.recipe import schedule
from plait.run.sampler import Sampler
from plait.run.settings import Settings
from plait.run.signals import Signals
from plait.run.text import summary
from plait.run.trackers import trackers
from plait.run.trainer import OUT_OF_MEMORY, Trainer
from plait.sharding.world import LinkError
from plait.target import default_device

T = TypeVar("T")

RECOVERIES = 3  # in a row, without getting further than before
LEAST_BUDGET = 32


class Run:
    """A run that stands after `done` steps, new or restored. `plait.run.start` makes one."""

    def __init__(
        self, settings: Settings, data: Data, held_out: Data | None, sampler: Sampler, folder: Folder, signals: Signals
    ) -> None:
        self.settings, self.sampler, self.folder, self.signals = settings, sampler, folder, signals
        self.display, self.crew = sampler.display, sampler.crew
        self.prompts = sampler.encode(data)
        self.held_out = sampler.encode(held_out) if held_out else None
        self.keeper = Keeper(settings, self.crew, folder, self.display)
        self.token_budget = settings.token_budget or TOKEN_BUDGET[default_device().type]
        self.done = self._furthest = self._failures = 0
        self._recorded = True  # is the state the one that the logs end with?
        self._advice, self._rate = advice.Advice(settings, sampler, self.prompts), schedule(settings)
        self._ahead: Ahead | None = None
        self._cleanup = ExitStack()
        self._restored = self._agrees = False
        self._surviving(self._check)
        self._track = self._cleanup.enter_context(trackers(settings.log_to, folder.path, vars(settings), self.done))
        if settings.staleness:
            self._ahead = self._cleanup.enter_context(closing(Ahead(settings, sampler, self.prompts)))

    @property
    def trainer(self) -> Trainer:
        return self.crew.trainer

    @property
    def state(self) -> rl.State:
        """This rank's part of it."""
        return self.trainer.state

    def step(self) -> dict[str, Any]:
        """Take the next step, and return its line of `metrics.jsonl`. After a lost rank, that may be an earlier one."""
        return self._surviving(self._step)

    def save(self) -> None:
        """Have a checkpoint on the disk, unless there is nothing new or an update broke off."""
        if self._recorded and self._restored and self.crew.linked:
            with self.signals.held():
                self.keeper.start(self.done)
                self.keeper.finish()

    def finish(self) -> None:
        """Save, write `model/`, and evaluate."""
        last = self.done

        def finish() -> None:
            while self.done < last:
                self._step()
            self._check()
            self._begin()
            self.save()
            with self.display.phase("exporting"), files.replacing(self.folder.model) as path:
                self.crew.call(Trainer.export, path)
            self._evaluate()
            self._log_evaluations()

        self._surviving(finish)

    def close(self) -> None:
        with self._cleanup:
            try:
                self.save()
            finally:
                self.keeper.drop()
                if 0 < (saved := self.keeper.saved) < self.settings.steps:
                    self.display.say(f"Stopped. The same command continues from the checkpoint of step {saved}.")

    def _surviving(self, work: Callable[[], T]) -> T:
        """`work()`, tried again after a lost rank or link, and with smaller micro-batches after a lack of memory."""
        while True:
            try:
                if not self.crew.linked:
                    self._relink()
                if not self._restored:
                    self._restore()
                return work()
            except PlaitError as error:
                if OUT_OF_MEMORY in str(error):
                    self._shrink(error)
                elif isinstance(error, LinkError) and self._failures < RECOVERIES and self.crew.may_recover:
                    self._failures += 1
                    self.display.say(f"Warning: {error} Recovering.")
                else:
                    raise

    def _shrink(self, error: PlaitError) -> None:
        self._recorded = True
        if self.trainer.applied is None:  # the step had made some of its updates
            self._restored = False
        if self.token_budget <= LEAST_BUDGET:
            remedy = "Lower --max-new-tokens or --activation-gib, or add ranks with --cp or --tp."
            raise PlaitError(f"{error} It did so even with one sequence at a time. {remedy}") from None
        self.token_budget //= 2
        self.display.say(f"Warning: {error} Trying again with --token-budget {self.token_budget}.")

    def _relink(self) -> None:
        self.keeper.drop()
        if self.crew.recover(self.done if self._restored else None):
            self._recorded = True
            self.display.say(f"All ranks still hold step {self.done}, and go on from there.")
        else:
            self._restored = False

    def _restore(self) -> None:
        if self._ahead:
            self._ahead.drop()
        with self.display.phase("preparing"):
            self.crew.call(Trainer.prepare, () if self._agrees else self.prompts.ids[0])
        self._agrees = True
        self.folder.check(model=checkpoints.fingerprint(self.sampler.model))
        self.done = self.keeper.restore()
        self.display.step, self.display.steps = self.done, self.settings.steps
        self.evaluations = {step: each for step, each in self.folder.evaluations().items() if step <= self.done}
        self._restored, self._recorded, self._begun = True, True, False
        last, rate = optim.learning_rate(self.state.optimizer).item(), self._rate(max(self.done - 1, 0))
        if self.done and not math.isclose(last, rate, rel_tol=1e-6):
            self.display.say(
                f"Warning: the decay follows --steps, so it now ends with step {self.settings.steps}. "
                f"The next step's rate is {self._rate(self.done):.3g}."
            )

    def _step(self) -> dict[str, Any]:
        self._check()
        self._evaluate_if_due()
        settings, step, started = self.settings, self.done + 1, time.perf_counter()
        if self._ahead:
            seen = self._ahead.experience(step)
        else:
            seen = experience.collect(self.sampler, self.prompts, settings, step)
        with self.signals.held():
            self.keeper.finish()
            self._recorded = False
            with self.display.phase("update"):
                rate, stale = self._rate(self.done), seen.staleness > 0
                update = self.crew.call(updates.learn, *seen.lesson, rate, self.token_budget, stale)
            metrics = self._metrics(step, seen, records.metrics(seen, update, settings), time.perf_counter() - started)
            metrics = finite(metrics | {name: x for name, x in seen.scores.metrics.items() if name not in metrics})
            if metrics["logprob_mismatch"] and settings.strict:
                raise PlaitError(f"Step {step}: {advice.mismatch(metrics)} --strict makes that an error.")

            self._begin()
            self.folder.append(SAMPLES, records.samples(step, seen))
            self.folder.append(METRICS, [metrics])
            self.done, self._recorded = step, True
            if step > self._furthest:
                self._furthest, self._failures = step, 0
            self._track(metrics)
            self.display.finish_step(metrics)
            self._advice.after_step(seen, metrics)
            if self.keeper.is_due(step, metrics["time/step"]):
                self.keeper.start(step)
        return metrics

    def _check(self) -> None:
        self.signals.check()
        if not self._recorded:
            raise PlaitError("An update of this run broke off. Start it again, to continue from its last checkpoint.")

    def _metrics(
        self, step: int, seen: experience.Experience, measured: dict[str, Any], seconds: float
    ) -> dict[str, Any]:
        phases = seen.seconds | {"update": self.display.seconds["update"], "step": seconds}
        return {
            "step": step,
            **measured,
            "learning_rate": self._rate(step - 1),
            "epoch": experience.trainer_state(self.settings, self.prompts, step).epoch,
            **{f"time/{name}": value for name, value in phases.items()},
            "tokens_per_second": measured["completions/tokens"] / seconds,
        }

    def _begin(self) -> None:
        """The folder is first written when a step has worked, so that a run that cannot start leaves no trace."""
        if not self._begun:
            self.folder.begin(self.done)
            self._log_evaluations()
            self._begun = True

    def _evaluate_if_due(self) -> None:
        every = self.settings.eval_every
        if (self.done % every if every else self.done) == 0 and self._evaluate():
            when = f"after step {self.done}" if self.done else "before training"
            self.display.say(f"Held out, {when}: {summary(self.evaluations[self.done])}")
            if self.done:
                self._begin()
                self._log_evaluations()

    def _evaluate(self) -> bool:
        """Evaluate, unless there is no held-out data or this step has its evaluation."""
        if not self.held_out or self.done in self.evaluations:
            return False
        state = experience.trainer_state(self.settings, self.prompts, self.done)
        with self._ahead.turns.take(self.done, self.signals.check) if self._ahead else nullcontext():
            self.evaluations[self.done] = evaluate(self.sampler, self.held_out, state)
        return True

    def _log_evaluations(self) -> None:
        for step in sorted(self.evaluations.keys() - self.folder.evaluations().keys()):
            self.folder.append(EVALS, [{"step": step, **self.evaluations[step]}])
            self._track({"step": step, **{f"eval/{name}": x for name, x in self.evaluations[step].items()}})
