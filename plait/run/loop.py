"""The training loop: sample, score, update, record. A step is a pure function of its state, so it may be replayed."""

import time
from collections.abc import Callable
from contextlib import ExitStack
from types import SimpleNamespace
from typing import Any, TypeVar

from plait import rl, rollout
from plait.errors import PlaitError
from plait.rl.packing import TOKEN_BUDGET
from plait.run import checkpoints, files, records
from plait.run.data import Data, rows_of_step
from plait.run.folder import EVALS, METRICS, SAMPLES, Folder, finite
from plait.run.keeper import Keeper
from plait.run.sampler import Sampler
from plait.run.settings import Settings
from plait.run.signals import Signals
from plait.run.text import summary
from plait.run.trackers import trackers
from plait.run.trainer import OUT_OF_MEMORY, Trainer
from plait.sharding.world import LinkError
from plait.target import default_device

T = TypeVar("T")

PATIENCE = 3  # steps without a learning signal before a warning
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
        self.done = self._furthest = self._failures = self._flat_steps = 0
        self._recorded = True  # is the state the one that the logs end with?
        self._warned: set[str] = set()
        self._trackers = ExitStack()
        self._restored = False
        self._surviving(self._check_engine)
        self._track = self._trackers.enter_context(trackers(settings.log_to, folder.path, vars(settings), self.done))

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
        with self._trackers:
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
        self.crew.call(Trainer.prepare)
        self.folder.check(model=checkpoints.fingerprint(self.sampler.model))
        self.done = self.keeper.restore()
        self.display.step, self.display.steps = self.done, self.settings.steps
        self.evaluations = {step: each for step, each in self.folder.evaluations().items() if step <= self.done}
        self._restored, self._recorded, self._begun = True, True, False

    def _check_engine(self) -> None:
        with self.display.phase("checking the engine"):
            self.crew.call(Trainer.check_engine, self.prompts.ids[0])

    def _step(self) -> dict[str, Any]:
        self._check()
        if not self.done and self._evaluate():
            self.display.say(f"Held out, before training: {summary(self.evaluations[0])}")
        settings, step, started = self.settings, self.done + 1, time.perf_counter()
        seen, keep_all = self._collect(step), settings.beta > 0
        with self.signals.held():
            self.keeper.finish()
            self._recorded = False
            with self.display.phase("update"):
                update = self.crew.call(Trainer.step, seen.groups, seen.advantages, self.token_budget, keep_all)
            metrics = self._metrics(step, records.metrics(seen, update, keep_all), time.perf_counter() - started)
            metrics = finite(metrics | {name: x for name, x in seen.scores.metrics.items() if name not in metrics})
            if metrics["logprob_mismatch"] and settings.strict:
                raise PlaitError(f"Step {step}: {_mismatch(metrics)} --strict makes that an error.")

            self._begin()
            self.folder.append(SAMPLES, records.samples(step, seen))
            self.folder.append(METRICS, [metrics])
            self.done, self._recorded = step, True
            if step > self._furthest:
                self._furthest, self._failures = step, 0
            self._track(metrics)
            self.display.finish_step(metrics)
            self._warn(seen, metrics)
            if self.keeper.is_due(step, metrics["time/step"]):
                self.keeper.start(step)
        return metrics

    def _check(self) -> None:
        self.signals.check()
        if not self._recorded:
            raise PlaitError("An update of this run broke off. Start it again, to continue from its last checkpoint.")

    def _collect(self, step: int) -> records.Experience:
        settings, n = self.settings, self.settings.group_size
        rows = rows_of_step(len(self.prompts.ids), settings.prompts_per_step, settings.seed, step)
        sampling = rollout.Sampling(settings.max_new_tokens, settings.temperature, settings.ignore_eos)
        groups, texts, scores = self.sampler.sample(
            self.prompts, rows, self._trainer_state(), n=n, key=(settings.seed, step), sampling=sampling
        )
        totals = scores.totals
        advantages = rl.advantages(totals[start : start + n] for start in range(0, len(totals), n))
        return records.Experience(rows, groups, texts, scores, advantages)

    def _metrics(self, step: int, measured: dict[str, Any], seconds: float) -> dict[str, Any]:
        return {
            "step": step,
            **measured,
            "learning_rate": self.settings.lr,
            "epoch": self._epoch(step),
            **{f"time/{name}": self.display.seconds[name] for name in ("rollout", "reward", "update")},
            "time/step": seconds,
            "tokens_per_second": measured["completions/tokens"] / seconds,
        }

    def _begin(self) -> None:
        """The folder is first written when a step has worked, so that a run that cannot start leaves no trace."""
        if not self._begun:
            self.folder.begin(self.done)
            self._log_evaluations()
            self._begun = True

    def _evaluate(self) -> bool:
        """Evaluate, unless there is no held-out data or this step has its evaluation."""
        if not self.held_out or self.done in self.evaluations:
            return False
        self.evaluations[self.done] = self.sampler.evaluate(self.held_out, self._trainer_state())
        return True

    def _log_evaluations(self) -> None:
        for step in sorted(self.evaluations.keys() - self.folder.evaluations().keys()):
            self.folder.append(EVALS, [{"step": step, **self.evaluations[step]}])

    def _epoch(self, step: int) -> float:
        return step * self.settings.prompts_per_step / len(self.prompts.ids)

    def _trainer_state(self) -> SimpleNamespace:
        return SimpleNamespace(global_step=self.done, max_steps=self.settings.steps, epoch=self._epoch(self.done))

    def _warn(self, seen: records.Experience, metrics: dict[str, Any]) -> None:
        def once(kind: str, text: str) -> None:
            if kind not in self._warned:
                self._warned.add(kind)
                self.display.say(f"Warning: {text}")

        if metrics["grad_norm"] is None:
            self.display.say(
                f"Warning: the gradient of step {self.done} is not finite, so the weights stay as they were."
            )
        if metrics["logprob_mismatch"] and self.sampler.engine.exact:
            once("mismatch", _mismatch(metrics))
        self._flat_steps = self._flat_steps + 1 if metrics["frac_reward_zero_std"] == 1 else 0
        if self._flat_steps == PATIENCE:
            chat = not isinstance(self.prompts.data.prompt(seen.rows[0]), str)
            cause = records.why_flat(
                seen, chat and any(not reward.builtin for reward in self.sampler.rewards.rewards.values())
            )
            once(cause, f"no group's rewards have varied for {PATIENCE} steps, so there is no learning signal. {cause}")


def _mismatch(metrics: dict[str, Any]) -> str:
    return (
        f"the trainer's log-probability differs from the sampler's for {metrics['logprob_mismatch']} of "
        f"{metrics['logprob_compared']} tokens, by up to {metrics['logprob_gap']}."
    )
