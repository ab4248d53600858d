"""Copies of a run's metrics for TensorBoard and Weights & Biases."""

import importlib.util
import json
import logging
import os
import secrets
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from plait.errors import PlaitError
from plait.run.settings import suggest

log = logging.getLogger("plait.run")

Write = Callable[[int, dict[str, float]], None]
Close = Callable[[], None]


@contextmanager
def trackers(
    names: Sequence[str] | None, folder: Path, config: Mapping[str, Any], done: int = 0
) -> Iterator[Callable[[Mapping[str, Any]], None]]:
    """Yield a function that sends the numbers in a record, which has a `step`, to each of the named trackers.

    Nothing is written before the first record. The run continues after step `done`. A tracker that fails is dropped
    with a warning: the run's own logs hold everything.
    """
    waiting = list(dict.fromkeys(names or ()))
    writers: dict[str, Write] = {}
    closers: dict[str, Close] = {}
    for name in waiting:
        _check(name)
    plain = json.loads(json.dumps(dict(config), default=str))

    @contextmanager
    def guarded(name: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # each library has its own types
            writers.pop(name, None)
            log.warning("logging to %s has stopped, and the run goes on: %s", name, error)

    def record(metrics: Mapping[str, Any]) -> None:
        while waiting:
            with guarded(name := waiting.pop(0)):
                writers[name], closers[name] = TRACKERS[name](folder, plain, done)
        numbers = {key: value for key, value in metrics.items() if key != "step" and isinstance(value, int | float)}
        for name, write in list(writers.items()):
            with guarded(name):
                write(metrics["step"], numbers)

    try:
        yield record
    finally:
        for name, close in closers.items():
            with guarded(name):
                close()


def _check(name: str) -> None:
    """Find out before the long work what can be."""
    if name not in TRACKERS:
        raise PlaitError(f"There is no tracker {name!r}. Choose {' or '.join(TRACKERS)}.{suggest(name, TRACKERS)}")
    # A folder of logs with the package's name, in the working directory, has no origin.
    if not getattr(importlib.util.find_spec(name), "origin", None):
        raise PlaitError(f"Logging to {name} needs that package: pip install {name}")
    if name == "wandb":
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        import wandb

        try:
            if wandb.setup().settings.mode in ("online", "shared") and not wandb.login(prompt=False):
                raise PlaitError("Weights & Biases has no key. Run `wandb login`, or set WANDB_MODE=offline.")
        except (wandb.Error, ValueError) as error:
            raise PlaitError(f"Cannot log to Weights & Biases: {error}") from None


def _tensorboard(folder: Path, config: dict[str, Any], done: int) -> tuple[Write, Close]:
    from torch.utils.tensorboard import SummaryWriter

    # TensorBoard then forgets what a killed process logged after its last checkpoint.
    writer = SummaryWriter(str(folder / "tensorboard"), purge_step=done + 1)

    def write(step: int, numbers: dict[str, float]) -> None:
        for key, value in numbers.items():
            writer.add_scalar(key, value, step)
        writer.flush()

    return write, writer.close


def _wandb(folder: Path, config: dict[str, Any], done: int) -> tuple[Write, Close]:
    import wandb

    given, stored = wandb.setup().settings, folder / "wandb" / "id"
    if not stored.exists():
        stored.parent.mkdir(parents=True, exist_ok=True)
        stored.write_text(given.run_id or secrets.token_hex(8))
    run = wandb.init(
        id=stored.read_text(),
        resume="allow",
        dir=folder,
        project=given.project or "plait",
        name=given.run_name or folder.resolve().name,
        config=config,
        reinit="create_new",
        settings=wandb.Settings(console="off", silent=True, save_code=False, disable_git=True),
    )
    # W&B's own counter never goes back, but a continued run takes some steps again.
    run.define_metric("*", step_metric="step")
    if run.url:
        log.info("Logging to %s", run.url)
    return lambda step, numbers: run.log({"step": step, **numbers}), run.finish


TRACKERS = {"tensorboard": _tensorboard, "wandb": _wandb}
