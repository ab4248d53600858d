"""An engine on a mesh: replicas sample side by side, each on its own ranks, and all learn all results."""

from collections import defaultdict
from collections.abc import Hashable

from torch import Tensor

from plait import sharding
from plait.models import Model, Params, check_params
from plait.rollout.embedded import Embedded
from plait.rollout.protocol import Completion, Engine, Request, loaded
from plait.rollout.runner import AHEAD
from plait.sharding import Mesh
from plait.sharding.splits import REPLICA

STEPS = 32  # of decoding, between two exchanges of results


class Spread(Engine):
    """Every rank makes the same calls with the same requests. `own` is this rank's part of its replica."""

    polls = STEPS  # of a replica, between two exchanges

    def __init__(self, own: Engine, model: Model, mesh: Mesh) -> None:
        self.own, self.model, self.mesh, self.exact = own, model, mesh, own.exact
        self.name = f"{own.name} on {mesh}"
        self.replicas, self.replica = mesh.dp, mesh.group("dp").index
        self._queued: dict[Hashable, list[Request]] = defaultdict(list)
        self._homes: dict[Hashable, int] = {}  # the replica that has the KV of a request's earlier turn
        self._running: list[dict[Hashable, int]] | None = None  # for each replica, its requests' tokens

    def load(self, params: Params[Tensor]) -> None:
        check_params(self.model.config, params)
        self.release()
        self.give_weights(self.model.cast(params))
        if isinstance(self.own, Embedded):  # one poll of it may take several steps
            self.polls = max(STEPS // AHEAD[params.embedding.device.type], 1)
        self._running = [{} for _ in range(self.replicas)]

    def give_weights(self, params: Params[Tensor]) -> None:
        weights = sharding.reshard(params, sharding.layouts(params, self.mesh, stored=False))
        self.mesh.everyone.together(lambda: self.own.load(weights))

    def submit(self, request: Request) -> None:
        request.check(self.model.config)
        loaded(self._running)
        self._queued[request.prompt, self._homes.get(request.id)].append(request)

    def poll(self) -> dict[Hashable, Completion]:
        running, new = loaded(self._running), self._assign()

        def work() -> dict[Hashable, Completion]:
            for request in new:
                self.own.submit(request)
            done: dict[Hashable, Completion] = {}
            for _ in range(self.polls):
                if self.replica < self.replicas and len(done) < len(running[self.replica]):
                    done |= self.own.poll()
            return done if self.mesh.group(*REPLICA).index == 0 else {}

        finished = {name: each for done in self.mesh.everyone.together(work) for name, each in done.items()}
        self._running = [{name: size for name, size in each.items() if name not in finished} for each in running]
        return finished

    def release(self) -> None:
        self._running = None
        self._queued.clear()
        self._homes.clear()
        self.own.release()

    def close(self) -> None:
        self.own.close()

    def _assign(self) -> list[Request]:
        """Give each group to the least busy replica, and return this one's. Groups are cut only to use idle ones."""
        running, groups = loaded(self._running), sorted(self._queued.values(), key=_tokens)
        self._queued.clear()
        while 0 < len(groups) < running.count({}) and len(largest := groups[-1]) > 1:
            groups = sorted([*groups[:-1], largest[::2], largest[1::2]], key=_tokens)
        loads, own = [sum(each.values()) for each in running], []
        for group in reversed(groups):
            replica = self._homes.get(group[0].id, loads.index(min(loads)))
            self._homes |= {request.id: replica for request in group if request.keep}
            loads[replica] += _tokens(group)
            running[replica] |= {request.id: _tokens([request]) for request in group}
            own += group * (replica == self.replica)
        return own


def _tokens(group: list[Request]) -> int:
    return len(group[0].prompt) + sum(request.sampling.max_new_tokens for request in group)
