"""From settings to the optimizer, its schedule and the update."""

import traceback
from collections.abc import Callable
from pathlib import Path

import torch

from plait import models, optim, rl, rollout
from plait.errors import PlaitError
from plait.fx import Jitted
from plait.rl.losses import TokenLoss
from plait.run import engines
from plait.run.reward_worker import import_file
from plait.run.settings import Settings, suggest


def recipe(settings: Settings, model: models.Model) -> tuple[optim.Optimizer, Jitted]:
    """The optimizer, and the update that uses it."""
    optimizer = optim.chain(
        optim.clip_by_global_norm(settings.max_grad_norm),
        optim.adamw(settings.lr, weight_decay=settings.weight_decay),
    )
    objective = rl.Objective(
        model,
        kind=_own_loss(*settings.own_loss) if settings.own_loss else settings.loss,
        epsilon=settings.epsilon,
        epsilon_high=settings.epsilon_high,
        temperatures=(settings.sapo_temperature_pos, settings.sapo_temperature_neg),
        beta=settings.beta,
        entropy_bonus=settings.entropy_bonus,
        importance_cap=settings.importance_cap,
    )
    return optimizer, engines.jit(settings)(rl.grpo_step(objective, optimizer), donate="state")


def schedule(settings: Settings) -> Callable[[int], float]:
    steps = settings.decay_steps or settings.steps
    return optim.schedule(
        settings.lr, settings.lr_decay, warmup=settings.warmup_steps, steps=steps, end=settings.min_lr
    )


def _own_loss(file: Path, name: str) -> TokenLoss:
    """It is tried on two made-up completions, so that it fails before the first rollout."""
    completions = [rollout.Completion([0] * length, [-1.0] * length, "stop", 0) for length in (2, 3)]
    (batch,) = rl.pack([rollout.Group((0,), completions, rollout.Sampling())], [[1.0, -1.0]])
    try:
        functions = {key: value for key, value in vars(import_file(file.absolute())).items() if callable(value)}
        if name not in functions:
            raise PlaitError(f"Its file has no such function.{suggest(name, functions)}")
        with torch.enable_grad():
            if not rl.grpo_loss(batch.sampled.clone().requires_grad_(), batch, kind=functions[name]).requires_grad:
                raise PlaitError("Its result has no gradient with respect to `logprobs`.")
    except PlaitError as error:
        raise PlaitError(f"Cannot use the loss {file}:{name}. {error}") from None
    except Exception as error:  # whatever the user's code raises
        frames = [each for each in traceback.extract_tb(error.__traceback__) if each.filename == str(file.absolute())]
        where = (
            f"At line {frames[-1].lineno}: {frames[-1].line}" if frames else f"It is called as {name}(logprobs, batch)."
        )
        raise PlaitError(f"The loss {file}:{name} raised {type(error).__name__}: {error}\n{where}") from None
    return functions[name]
