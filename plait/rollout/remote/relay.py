"""Servers for a trainer on a mesh. The first rank speaks to them, and passes the weights on a round at a time."""

from typing import Any

from torch import Tensor

from plait import sharding
from plait.models import Model, Params
from plait.rollout.remote import weights
from plait.rollout.remote.engine import Remote
from plait.rollout.spread import Spread
from plait.sharding import Mesh
from plait.sharding.splits import whole_leaves

ROUND_BYTES = 1 << 30


class Relay(Spread):
    polls = 1  # each waits for a group
    own: Remote

    def __init__(self, model: Model, urls: list[str], mesh: Mesh, *options: Any) -> None:
        mesh, made = Mesh(dp=mesh.size), []
        mesh.everyone.together(lambda: made.append(Remote(model, urls if mesh.rank == 0 else [], *options)))
        super().__init__(made[0], model, mesh)
        self.name, self.replicas = self.own.name, 1

    def give_weights(self, params: Params[Tensor]) -> None:
        leaves: list[Any] = whole_leaves(params)
        digests: list[bytes] = []

        def send(first: int, tensors: list[Tensor]) -> None:
            if self.mesh.rank == 0:
                digests.extend(weights.digests(tensors))
                self.own.send(tensors, first, weights.combined(digests) if len(digests) == len(leaves) else None)

        for part in weights.buckets(leaves, ROUND_BYTES):
            tensors = [x.detach().contiguous() for x in sharding.gather(leaves[part], rank=0)]
            self.mesh.everyone.together(lambda: send(part.start, tensors))  # noqa: B023 (used at once)
