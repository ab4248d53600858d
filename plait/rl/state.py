"""All that training changes, as one pytree."""

from typing import Any

import torch
from torch import Tensor

from plait import ops, optim, tree
from plait.errors import PlaitError
from plait.fx import map_leaves


@tree.node
class State:
    params: Any  # float32 masters
    optimizer: Any

    @staticmethod
    def create(params: Any, optimizer: optim.Optimizer) -> "State":
        """A state with its own copy of `params`, which therefore stay valid when the state is donated."""
        if not all(leaf.is_floating_point() for leaf in tree.tensors(params)):
            raise PlaitError("Parameters must be floating-point tensors.")
        masters = tree.map(lambda p: ops.widen(p.detach()).clone(memory_format=torch.contiguous_format), params)
        return State(masters, optimizer.init(masters))

    def apply(self, optimizer: optim.Optimizer, grads: Any) -> "State":
        """The state after one update; or this one unchanged, if the gradient is not finite."""
        finite = optim.global_norm(grads).isfinite()
        updates, optimizer_state = optimizer.update(grads, self.optimizer, self.params)
        new = State(map_leaves(torch.add, self.params, updates), optimizer_state)

        def choose(new: Tensor, old: Tensor) -> Tensor:
            return torch.where(finite, new, old)

        # One loop for each tree that is shaped like the parameters, so that all of them fuse into one.
        return tree.map_subtrees(lambda *trees: map_leaves(choose, *trees), new, self, like=self.params)
