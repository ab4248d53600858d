"""The GRPO update: a pure function from a state and a batch to a state and metrics."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from plait import optim
from plait.fx import Microbatches, value_and_grad
from plait.models import Model, Params
from plait.rl import routing
from plait.rl.losses import grpo_loss, kl_estimate
from plait.rl.packing import Batch
from plait.rl.state import State

Metrics = dict[str, Tensor]


@dataclass(frozen=True)
class Objective:
    """The loss of a micro-batch, with statistics that `merge` combines over micro-batches."""

    model: Model
    kind: str = "dapo"
    epsilon: float = 0.2
    beta: float = 0.0
    importance_cap: float = 3.0

    def __call__(
        self, params: Params[Tensor], batch: Batch | tuple[Batch, Batch], reference: Params[Tensor] | None = None
    ) -> tuple[Tensor, Metrics]:
        if isinstance(batch, tuple):
            (first, metrics), (second, more) = (self(params, half, reference) for half in batch)
            return first + second, self.merge(metrics, more)
        model, anchor = self.model, None
        if self.beta and reference is not None:
            anchor = model.logprobs(reference, replace(batch, routes=None))  # it has routers of its own
        hidden, _, chosen = model.forward(params, batch.tokens, batch.layout, routes=batch.routes)
        logprobs, entropy = model.read(params, hidden, batch)
        loss = grpo_loss(
            logprobs,
            batch,
            kind=self.kind,
            epsilon=self.epsilon,
            beta=self.beta,
            reference=anchor,
            importance_cap=self.importance_cap,
        )

        logprobs, entropy = logprobs.detach(), entropy.detach()
        metrics = {
            "logprob_compared": batch.mask.sum(),
            "logprob_mismatch": (batch.mask & (logprobs != batch.sampled)).sum(),
            "logprob_gap": (logprobs - batch.sampled).abs().where(batch.mask, 0).max(),
            "entropy_sum": entropy.where(batch.mask, 0).sum(),
        }
        if anchor is not None:
            metrics["kl"] = kl_estimate(logprobs, anchor, batch).sum() / batch.total_tokens
        return loss, metrics | (routing.count(chosen, batch, model.config.experts) if chosen else {})

    @staticmethod
    def merge(a: Metrics, b: Metrics) -> Metrics:
        return {key: torch.maximum(a[key], b[key]) if key == "logprob_gap" else a[key] + b[key] for key in a}


def grpo_step(objective: Objective, optimizer: optim.Optimizer) -> Callable[..., tuple[State, Metrics]]:
    """Make `update(state, batch, reference=None)`, for `plait.jit(update, donate="state")`.

    Its metrics are scalars: `loss`, `grad_norm` (before clipping) and the objective's, over the tokens in `batch`.
    """
    gradient = value_and_grad(objective, has_aux=True, merge=objective.merge)

    def update(
        state: State, batch: Microbatches[Batch], reference: Params[Tensor] | None = None
    ) -> tuple[State, Metrics]:
        (loss, metrics), grads = gradient(state.params, batch, reference)
        metrics = {"loss": loss, "grad_norm": optim.global_norm(grads), **routing.summarize(metrics)}
        return state.apply(optimizer, grads), metrics

    return update
