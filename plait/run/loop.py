"""The training loop: sample, score, update, record."""

import time
from types import SimpleNamespace
from typing import Any

from plait import models, optim, rl, rollout
from plait.errors import PlaitError
from plait.run import checkpoints, engines, files, records
from plait.run.data import Data, rows_of_step
from plait.run.folder import EVALS, METRICS, SAMPLES, Folder, finite
from plait.run.sampler import Sampler
from plait.run.settings import Settings
from plait.run.signals import Signals
from plait.run.text import summary

PATIENCE = 3  # steps without a learning signal before a warning


class Run:
    """A run that stands after `done` steps, new or restored. `plait.run.start` makes one."""

    def __init__(
        self, settings: Settings, data: Data, held_out: Data | None, sampler: Sampler, folder: Folder, signals: Signals
    ) -> None:
        self.settings, self.sampler, self.folder, self.signals = settings, sampler, folder, signals
        self.display, model = sampler.display, sampler.model
        self.prompts = sampler.encode(data)
        self.held_out = sampler.encode(held_out) if held_out else None

        params = sampler.load_params()
        folder.check(model=checkpoints.fingerprint(model))
        optimizer = optim.chain(
            optim.clip_by_global_norm(settings.max_grad_norm),
            optim.adamw(settings.lr, weight_decay=settings.weight_decay),
        )
        self.state = rl.State.create(params, optimizer)
        self.reference = model.cast(params) if settings.beta else None
        del params
        objective = rl.Objective(model, kind=settings.loss, beta=settings.beta, importance_cap=settings.importance_cap)
        self.update = engines.jit(settings)(rl.grpo_step(objective, optimizer), donate="state")

        self.done = self._saved = folder.last_saved()
        if self.done:
            checkpoints.restore(self.state, folder.checkpoint(self.done))
            self.display.say(f"Continuing from step {self.done}.")
        self.display.step, self.display.steps = self.done, settings.steps
        with self.display.phase("checking the engine"):
            engines.check_agreement(
                sampler.engine, model, self.state.params, self.prompts.ids[0], settings.max_new_tokens
            )
        self.evaluations = {step: each for step, each in folder.evaluations().items() if step <= self.done}
        self._saved_at, self._flat_steps = time.monotonic(), 0
        self._begun = False
        self._recorded = True  # is the state the one that the logs end with?
        self._warned: set[str] = set()

    def step(self) -> dict[str, Any]:
        """Take the next step, and return its line of `metrics.jsonl`."""
        self._check()
        if not self.done and self._evaluate():
            self.display.say(f"Held out, before training: {summary(self.evaluations[0])}")
        settings, phase, step, started = self.settings, self.display.phase, self.done + 1, time.perf_counter()
        seen, keep_all = self._collect(step), settings.beta > 0
        with self.signals.held():
            self._recorded = False
            with phase("update"):
                batch = rl.pack(seen.groups, seen.advantages, token_budget=settings.token_budget, keep_all=keep_all)
                self.state, scalars = self.update(self.state, batch, self.reference)
                update = {name: scalar.item() for name, scalar in scalars.items()}
            metrics = self._metrics(step, records.metrics(seen, update, keep_all), time.perf_counter() - started)
            metrics = finite(metrics | {name: x for name, x in seen.scores.metrics.items() if name not in metrics})
            if metrics["logprob_mismatch"] and settings.strict:
                raise PlaitError(f"Step {step}: {_mismatch(metrics)} --strict makes that an error.")

            self._begin()
            self.folder.append(SAMPLES, records.samples(step, seen))
            self.folder.append(METRICS, [metrics])
            self.done, self._recorded = step, True
            self.display.finish_step(metrics)
            self._warn(seen, metrics)
        overdue = time.monotonic() + metrics["time/step"] > self._saved_at + 60 * settings.save_minutes
        if overdue or (settings.save_every and step % settings.save_every == 0):
            self.save()
        return metrics

    def save(self) -> None:
        """Write a checkpoint, unless there is nothing new or an update broke off."""
        if self.done == self._saved or not self._recorded:
            return
        with self.signals.held(), self.display.phase("saving"):
            with self.folder.saving(self.done) as path:
                checkpoints.save(self.state, self.done, path)
            self._saved, self._saved_at = self.done, time.monotonic()

    def finish(self) -> None:
        """Save, write `model/`, and evaluate."""
        self._check()
        self._begin()
        self.save()
        with self.display.phase("exporting"), files.replacing(self.folder.model) as path:
            models.save(self.sampler.model, self.state.params, path)
        self._evaluate()
        self._log_evaluations()

    def close(self) -> None:
        try:
            self.save()
        finally:
            if 0 < self._saved < self.settings.steps:
                self.display.say(f"Stopped. The same command continues from the checkpoint of step {self._saved}.")

    def _check(self) -> None:
        self.signals.check()
        if not self._recorded:
            raise PlaitError("An update of this run broke off. Start it again, to continue from its last checkpoint.")

    def _collect(self, step: int) -> records.Experience:
        settings, data, n = self.settings, self.prompts.data, self.settings.group_size
        rows = rows_of_step(len(data.rows), settings.prompts_per_step, settings.seed, step)
        with self.display.phase("rollout", len(rows) * n):
            groups = self.sampler.engine.sample(
                self.state.params,
                [self.prompts.ids[row] for row in rows],
                n=n,
                key=(settings.seed, step),
                sampling=rollout.Sampling(settings.max_new_tokens, settings.temperature, settings.ignore_eos),
                on_completion=self.display.advance,
            )
        with self.display.phase("reward"):
            texts, scores = self.sampler.score(data, rows, groups, self._trainer_state())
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
        self.evaluations[self.done] = self.sampler.evaluate(self.state.params, self.held_out, self._trainer_state())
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
                seen, chat and any(reward.file for reward in self.sampler.rewards.rewards.values())
            )
            once(cause, f"no group's rewards have varied for {PATIENCE} steps, so there is no learning signal. {cause}")


def _mismatch(metrics: dict[str, Any]) -> str:
    return (
        f"the trainer's log-probability differs from the sampler's for {metrics['logprob_mismatch']} of "
        f"{metrics['logprob_compared']} tokens, by up to {metrics['logprob_gap']}."
    )
