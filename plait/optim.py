"""Optimizers as `init`/`update` pairs that chain, in the manner of optax."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from plait import tree
from plait.errors import PlaitError
from plait.fx import map_leaves, sum_leaves

# The share of the rate that is left, from the share of the decay that has passed.
DECAYS: dict[str, Callable[[float], float]] = {
    "constant": lambda passed: 1.0,
    "linear": lambda passed: 1 - passed,
    "cosine": lambda passed: (1 + math.cos(math.pi * passed)) / 2,
}


class Optimizer(NamedTuple):
    """`init(params)` gives a state. `update(grads, state, params)` gives what to add to the params, and a new state."""

    init: Callable[[Any], Any]
    update: Callable[[Any, Any, Any], tuple[Any, Any]]


@tree.node
class AdamState:
    """The rate is state, and no constant of the trace, so that changing it compiles nothing."""

    learning_rate: Tensor
    count: Tensor
    mean: Any
    variance: Any


def global_norm(grads: Any) -> Tensor:
    return sum_leaves(lambda g: g.square().sum(), grads).sqrt()


def chain(*optimizers: Optimizer) -> Optimizer:
    """Each optimizer takes the updates of the one before it as its gradients."""

    def update(grads: Any, states: tuple[Any, ...], params: Any) -> tuple[Any, tuple[Any, ...]]:
        new_states = []
        for optimizer, state in zip(optimizers, states, strict=True):
            grads, state = optimizer.update(grads, state, params)
            new_states.append(state)
        return grads, tuple(new_states)

    return Optimizer(lambda params: tuple(optimizer.init(params) for optimizer in optimizers), update)


def clip_by_global_norm(max_norm: float) -> Optimizer:
    if not max_norm > 0:
        raise PlaitError(f"The norm to clip to must be above 0, not {max_norm}.")

    def update(grads: Any, state: tuple[()], params: Any) -> tuple[Any, tuple[()]]:
        scale = (max_norm / global_norm(grads)).clamp(max=1)
        return map_leaves(lambda g: g * scale, grads), state

    return Optimizer(lambda params: (), update)


def adamw(
    learning_rate: float, b1: float = 0.9, b2: float = 0.999, eps: float = 1e-8, weight_decay: float = 0.0
) -> Optimizer:
    """Adam with decoupled weight decay, as in `torch.optim.AdamW`."""

    def init(params: Any) -> AdamState:
        device = tree.tensors(params)[0].device
        rate, count = torch.tensor(float(learning_rate), device=device), torch.tensor(0, device=device)
        return AdamState(rate, count, tree.map(torch.zeros_like, params), tree.map(torch.zeros_like, params))

    def update(grads: Any, state: AdamState, params: Any) -> tuple[Any, AdamState]:
        count = state.count + 1
        unbias_mean, unbias_variance = ((1 / (1 - b ** count.double())).float() for b in (b1, b2))

        def step(m: Tensor, v: Tensor, p: Tensor) -> Tensor:
            direction = m * unbias_mean / ((v * unbias_variance).sqrt() + eps)
            return -state.learning_rate * (direction + weight_decay * p)

        mean = map_leaves(lambda m, g: b1 * m + (1 - b1) * g, state.mean, grads)
        variance = map_leaves(lambda v, g: b2 * v + (1 - b2) * g * g, state.variance, grads)
        return map_leaves(step, mean, variance, params), AdamState(state.learning_rate, count, mean, variance)

    return Optimizer(init, update)


def schedule(
    peak: float, decay: str = "constant", *, warmup: int = 0, steps: int = 0, end: float = 0.0
) -> Callable[[int], float]:
    """The rate after so many steps: from 0 up to `peak` after `warmup`, then down to `end` after `steps` in all."""
    if decay not in DECAYS:
        raise PlaitError(f"Unknown decay {decay!r}. Choose {' or '.join(DECAYS)}.")
    if decay != "constant" and steps < 1:
        raise PlaitError(f"A {decay} decay needs the number of `steps` after which it ends.")

    def rate(done: int) -> float:
        if done < warmup:
            return peak * done / warmup
        left = DECAYS[decay](min((done - warmup) / max(steps - warmup, 1), 1))
        return peak * left + end * (1 - left)

    return rate


def learning_rate(state: Any) -> Tensor:
    """The rate in the state of `adamw`, or of a chain with it. `.fill_(rate)` sets that of the next updates."""
    leaves = tree.named_leaves(state, lambda node: isinstance(node, AdamState)).values()
    if len(found := [leaf for leaf in leaves if isinstance(leaf, AdamState)]) != 1:
        raise PlaitError(f"This optimizer's state has {len(found)} learning rates, not one.")
    return found[0].learning_rate
