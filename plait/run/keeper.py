"""When a run is saved, and which checkpoint it continues from."""

import time
from contextlib import ExitStack, suppress

from plait.errors import PlaitError
from plait.run.checkpoints import Damaged
from plait.run.crew import Crew
from plait.run.display import Display
from plait.run.folder import Folder
from plait.run.settings import Settings
from plait.run.trainer import Trainer


class Keeper:
    """A checkpoint is written during the next rollout, and takes its name at `finish`. `saved` is the newest's step."""

    def __init__(self, settings: Settings, crew: Crew, folder: Folder, display: Display) -> None:
        self.settings, self.crew, self.folder, self.display = settings, crew, folder, display
        self.saved, self._saved_at = 0, time.monotonic()
        self._pending: tuple[int, ExitStack] | None = None

    def restore(self) -> int:
        """Put the newest sound checkpoint into a prepared state, and give its step."""
        self.saved, self._saved_at = 0, time.monotonic()
        for step in reversed(steps := self.folder.saved()):
            try:
                self.crew.call(Trainer.restore, step, self.folder.checkpoint(step))
            except Damaged as error:
                self.display.say(f"Warning: {error} The run goes on from before it.")
                continue
            self.display.say(f"Continuing from step {step}.")
            self.saved = step
            return step
        if steps:
            self.crew.call(Trainer.prepare)
        return 0

    def is_due(self, step: int, seconds: float) -> bool:
        """Whether to save now, if the next step takes `seconds` too."""
        every = self.settings.save_every
        overdue = time.monotonic() + seconds > self._saved_at + 60 * self.settings.save_minutes
        return overdue or bool(every and step % every == 0)

    def start(self, step: int) -> None:
        if self._pending or step == self.saved:
            return
        with ExitStack() as scratch:
            self.crew.call(Trainer.start_saving, scratch.enter_context(self.folder.saving(step)))
            self._pending, self._saved_at = (step, scratch.pop_all()), time.monotonic()

    def finish(self) -> None:
        if self._pending:
            (step, scratch), self._pending = self._pending, None
            with self.display.phase("saving"), scratch:
                self.crew.call(Trainer.finish_saving)
            self.saved = step

    def drop(self) -> None:
        """Give up a checkpoint that lost ranks cannot finish."""
        if self._pending:
            (_, scratch), self._pending = self._pending, None
            self.crew.trainer.drop_saving()
            with suppress(PlaitError), scratch:
                raise PlaitError("it is never renamed")
