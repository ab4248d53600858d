"""The GRPO update: a pure function from a state and a batch to a state and metrics."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from plait import optim
from plait.fx import Microbatches, value_and_grad
from plait.models import Adapters, Model, Params
from plait.rl import routing
from plait.rl.batch import Batch
from plait.rl.losses import SAPO_TEMPERATURES, TokenLoss, clipped_share, grpo_loss, kl_estimate
from plait.rl.state import State

Metrics = dict[str, Tensor]


@dataclass(frozen=True)
class Objective:
    """The loss of a micro-batch, with statistics that `merge` combines over micro-batches. See `grpo_loss`."""

    model: Model
    kind: str | TokenLoss = "dapo"
    epsilon: float = 0.2
    beta: float = 0.0
    importance_cap: float = 3.0
    epsilon_high: float | None = None
    temperatures: tuple[float, float] = SAPO_TEMPERATURES
    entropy_bonus: float = 0.0  # times the mean entropy of the step's tokens, is taken off the loss

    def __call__(
        self,
        params: Params[Tensor] | Adapters,
        batch: Batch | tuple[Batch, Batch],
        reference: Params[Tensor] | None = None,
    ) -> tuple[Tensor, Metrics]:
        if isinstance(batch, tuple):
            (first, metrics), (second, more) = (self(params, half, reference) for half in batch)
            return first + second, self.merge(metrics, more)
        if isinstance(params, Adapters):  # `reference` is then their base
            params = params.on(reference)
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
            epsilon_high=self.epsilon_high,
            temperatures=self.temperatures,
            beta=self.beta,
            reference=anchor,
            importance_cap=self.importance_cap,
        )
        entropy_sum = (entropy if self.entropy_bonus else entropy.detach()).where(batch.mask, 0).sum()
        if self.entropy_bonus:
            loss = loss - self.entropy_bonus * entropy_sum / batch.total_tokens

        logprobs = logprobs.detach()
        metrics = {
            "logprob_compared": batch.mask.sum(),
            "logprob_mismatch": (batch.mask & (logprobs != batch.sampled)).sum(),
            "logprob_gap": (logprobs - batch.sampled).abs().where(batch.mask, 0).max(),
            "entropy_sum": entropy_sum.detach(),
        }
        if (share := clipped_share(logprobs, batch, self.kind, self.epsilon, self.epsilon_high)) is not None:
            metrics["clip_ratio/region_mean"] = share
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
