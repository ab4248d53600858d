"""The run folder: whose it is, who holds it, and its logs."""

import json
import math
import re
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import MISSING
from pathlib import Path
from typing import Any

import filelock
import tomli_w

from plait.errors import PlaitError
from plait.run import files, formats
from plait.run.rewards import parse_rewards
from plait.run.settings import Settings
from plait.run.tools import parse_tools

LOCK, IDENTITY = ".lock", "run.json"
METRICS, SAMPLES, EVALS = LOGS = ("metrics.jsonl", "samples.jsonl", "eval.jsonl")
BY_CONTENT = {"model": "another base model", "data": "other data", "eval_data": "other evaluation data"}


class Folder:
    """Nothing in it changes before `begin`."""

    def __init__(self, settings: Settings) -> None:
        self.settings, self.path = settings, settings.out
        self.checkpoints, self.model = self.path / "checkpoints", self.path / "model"
        self.identity: dict[str, Any] = {}

    @contextmanager
    def hold(self) -> Iterator["Folder"]:
        """Keep other processes out. A run that never began leaves nothing behind."""
        with files.writing(self.path):
            if self.path.exists() and not (self.path / IDENTITY).is_file():
                ours = {self.path / LOCK, *self.path.glob(files.SCRATCH)}
                if not self.path.is_dir() or set(self.path.iterdir()) - ours:
                    raise PlaitError(f"{self.path} holds something other than a plait run. Choose another --out.")
            created = [path for path in (self.path, *self.path.parents) if not path.exists()]
            self.path.mkdir(parents=True, exist_ok=True)
            lock = filelock.FileLock(self.path / LOCK, blocking=False)
            try:
                lock.acquire()
            except filelock.Timeout:
                raise PlaitError(
                    f"Another process is training in {self.path}. Stop it, or choose another --out."
                ) from None
        try:
            yield self
        finally:
            if not (self.path / IDENTITY).exists():
                with suppress(OSError):
                    (self.path / LOCK).unlink(missing_ok=True)
                    for path in created:
                        path.rmdir()
            lock.release()

    def check(self, **fingerprints: str | None) -> None:
        """Refuse to continue a run with other settings, or with other contents for those in `BY_CONTENT`."""
        fixed = {s.name: s for s in Settings.declared() if not s.may_change}
        self.identity |= {name: getattr(self.settings, name) for name in fixed if name not in BY_CONTENT} | fingerprints
        # A reward's file may move, and be mended.
        self.identity["loss"] = Path(self.settings.loss).name
        self.identity |= self._code(lambda file: Path(file.name))
        if not (self.path / IDENTITY).exists():
            return
        stored = read_json(self.path / IDENTITY)
        for name, value in self.identity.items():
            # A setting that is newer than the run was at its default.
            if (before := stored.get(name, fixed[name].default)) != value:
                if before is MISSING:
                    raise PlaitError(f"{self.path} holds something other than a plait run. Choose another --out.")
                what = BY_CONTENT.get(name) or f"{fixed[name].option} {before}, not {value}"
                raise PlaitError(
                    f"The run in {self.path} was started with {what}.\n"
                    f"Continue it with --config {self.path / 'config.toml'}, or choose another --out."
                )
        step = max(self.saved(), default=0)
        if step > self.settings.steps:
            raise PlaitError(f"The run in {self.path} is at step {step}, past --steps {self.settings.steps}.")
        if not step and self.model.exists():
            raise PlaitError(f"The run in {self.path} has no checkpoint left to continue from. Choose another --out.")

    def begin(self, step: int) -> None:
        """Record the settings, and forget what a killed process logged after `step`.

        A checkpoint of a later step has been found damaged. It is set aside, and never deleted.
        """
        for name, text in (IDENTITY, json.dumps(self.identity, indent=2) + "\n"), ("config.toml", self._config()):
            with files.replacing(self.path / name) as new:
                new.write_text(text, encoding="utf-8")
        with files.writing(self.path):
            self.checkpoints.mkdir(exist_ok=True)
            files.sweep(self.path)
            files.sweep(self.checkpoints)
            for later in (each for each in self.saved() if each > step):
                self.checkpoint(later).rename(tempfile.mkdtemp(prefix=f"damaged-step-{later}-", dir=self.checkpoints))
            for log in self._logs():
                _truncate(log, step)

    def append(self, log: str, records: Iterable[dict[str, Any]]) -> None:
        """Each record has `step` as its first key."""
        with files.writing(self.path / log), (self.path / log).open("a", encoding="utf-8") as file:
            file.writelines(json.dumps(finite(record)) + "\n" for record in records)

    def evaluations(self) -> dict[int, dict[str, Any]]:
        """By step."""
        lines = files.read_text(self.path / EVALS).split("\n")[:-1] if (self.path / EVALS).exists() else []
        return {record.pop("step"): record for record in map(json.loads, lines)}

    def checkpoint(self, step: int) -> Path:
        return self.checkpoints / f"step-{step}"

    @contextmanager
    def saving(self, step: int) -> Iterator[Path]:
        """Yield the path to write a checkpoint to. The logs reach the disk before it, and older ones go after it."""
        with files.replacing(self.checkpoint(step)) as new:
            for log in self._logs():
                files.sync(log)
            yield new
        with files.writing(self.checkpoints):
            for old in self.saved()[: -self.settings.keep_checkpoints]:
                files.discard(self.checkpoint(old))

    def saved(self) -> list[int]:
        matches = (re.fullmatch(r"step-([1-9][0-9]*)", path.name) for path in self.checkpoints.glob("step-*"))
        return sorted(int(match[1]) for match in matches if match)

    def _logs(self) -> list[Path]:
        return [self.path / log for log in LOGS if (self.path / log).exists()]

    def _config(self) -> str:
        """With absolute paths, so that it means the same from any directory."""
        values = {name: value for name, value in vars(self.settings).items() if value is not None}
        values |= {name: str(value.absolute()) for name, value in values.items() if isinstance(value, Path)}
        sources = {"data": self.settings.data, "eval_data": self.settings.eval_data}
        values |= {name: formats.absolute(source) for name, source in sources.items() if source}
        if Path(values["model"]).is_dir():
            values["model"] = str(Path(values["model"]).absolute())
        if ":" in values["loss"]:
            values["loss"] = str(Path(values["loss"]).expanduser().absolute())
        if folders := values.get("kv_folder"):
            values["kv_folder"] = [str(Path(folder).expanduser().absolute()) for folder in folders]
        return tomli_w.dumps(values | self._code(Path.absolute))

    def _code(self, spell: Callable[[Path], Path]) -> dict[str, Any]:
        """The settings that name users' code, as text."""
        parsed = {"reward": parse_rewards(self.settings), **parse_tools(self.settings)}
        named = {kind: [str(x._replace(file=x.file and spell(x.file))) for x in parsed[kind]] for kind in parsed}
        return {kind: texts[0] if kind == "environment" else texts for kind, texts in named.items() if texts}


def finite(value: Any) -> Any:
    """With None for NaN and the infinities, which JSON lacks."""
    if isinstance(value, dict):
        return {key: finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def read_json(path: Path) -> dict[str, Any]:
    with suppress(ValueError):
        if isinstance(value := json.loads(files.read_text(path)), dict):
            return value
    raise PlaitError(f"{path} is damaged: it holds no JSON object.")


def _truncate(log: Path, step: int) -> None:
    """Cut at the first line that is torn, or later than `step`."""
    with log.open("r+b") as file:
        end = 0
        for line in file:
            match = re.match(rb'\{"step": ?(\d+)', line)
            if not line.endswith(b"\n") or (match and int(match[1]) > step):
                break
            end += len(line)
        file.truncate(end)
