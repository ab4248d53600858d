"""From settings to the optimizer and the update."""

from plait import models, optim, rl
from plait.fx import Jitted
from plait.run import engines
from plait.run.settings import Settings


def recipe(settings: Settings, model: models.Model) -> tuple[optim.Optimizer, Jitted]:
    """The optimizer, and the update that uses it."""
    optimizer = optim.chain(
        optim.clip_by_global_norm(settings.max_grad_norm),
        optim.adamw(settings.lr, weight_decay=settings.weight_decay),
    )
    objective = rl.Objective(model, kind=settings.loss, beta=settings.beta, importance_cap=settings.importance_cap)
    return optimizer, engines.jit(settings)(rl.grpo_step(objective, optimizer), donate="state")
