"""Gradients of a small mixture of experts on two ranks, over a link so slow that traffic takes as long as computing.

Each rank has a network namespace of its own, and a `veth` pair with a token bucket on each end joins the two.
"""

import functools
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

import plait
from benchmarks.mixture import describe
from plait import models, rl, rollout, tree
from plait.sharding import Mesh, world
from plait.sharding.dispatch import AllToAll, Plan

# Qwen3-30B-A3B's 128 experts and top 8, at a quarter of its widths.
SHAPE = {
    "hidden_size": 512,
    "moe_intermediate_size": 192,
    "num_attention_heads": 8,
    "num_key_value_heads": 1,
    "num_hidden_layers": 2,
    "vocab_size": 512,
}
TOKENS, LENGTH = 2048, 256  # on a rank, and in a sequence
SKEWS = {"even": 0.0, "skewed": 0.4}  # the nth most popular expert is drawn with a weight of n to the minus this
MESH = Mesh(ep=2)
SIDES = {  # what is padded, and whether halves overlap
    "padded to the fullest expert": ("expert", False),
    "padded to the fullest rank": ("rank", False),
    "all-to-all-v": (None, False),
    "all-to-all-v with overlap": (None, True),
}


def send_padded(self: AllToAll, rows: Tensor, plan: Plan, overlap: bool, *, unit: str) -> Callable[[], list[Tensor]]:
    """Equal splits, at this batch's true maximum. Only the link carries the padding: no expert computes on it."""
    ranks, own = self.group.size, self.group.index
    table = plan.counts.view(ranks, ranks, -1)
    table = table if unit == "expert" else table.sum(-1, keepdim=True)
    sent, received = (
        (torch.arange(table.max()) < counts.reshape(-1, 1)).flatten() for counts in (table[own], table[:, own])
    )
    given, taken = (mask.nonzero()[:, 0] for mask in ((sent, received) if self.outward else (received, sent)))
    padded = rows.new_empty(len(sent), rows.shape[1]).index_copy_(0, given, rows)
    wait = self.group.launch(dist.all_to_all_single, out := torch.empty_like(padded), padded, overlap=overlap)
    return lambda: (wait(), [out.index_select(0, taken)])[1]


def groups(config: models.Config, skew: float) -> list[rollout.Group]:
    """Random tokens, whose experts are drawn beforehand and replayed. The popular experts lie on random ranks."""
    rng = np.random.default_rng(0)
    popularity = np.stack([-skew * np.log1p(rng.permutation(config.experts)) for _ in config.sparse])

    def group() -> rollout.Group:
        routes = np.argsort(-popularity - rng.gumbel(size=(LENGTH - 1, *popularity.shape)))[..., : config.top]
        first, *ids = rng.integers(config.vocabulary, size=LENGTH).tolist()
        completion = rollout.Completion(ids, [0.0] * len(ids), "length", 1, routes)
        return rollout.Group((first,), [completion], rollout.Sampling(), exact=False)

    return [group() for _ in range(MESH.size * TOKENS // LENGTH)]


def sent_bytes() -> int:
    line = next(line for line in Path("/proc/net/dev").read_text().splitlines() if "wire" in line)
    return int(line.partition(":")[2].split()[8])


def measure(repeats: int) -> None:
    torch.manual_seed(0)
    model, everyone = describe(**SHAPE), MESH.everyone
    specs, structure = tree.flatten(models.specs(model.config))
    whole = [torch.randn(spec.shape) * 0.02 + ("norm" in spec.name) for spec in specs]
    params, objective = plait.shard(tree.unflatten(whole, structure), MESH), rl.Objective(model)
    gradient = plait.jit(plait.value_and_grad(objective, has_aux=True, merge=objective.merge))
    say = functools.partial(print, flush=True) if MESH.rank == 0 else lambda *_: None

    def step(work: list[rollout.Group], unit: str | None, overlap: bool) -> tuple[float, int, Any]:
        """The slower rank's seconds, the busier one's bytes, and the metrics."""
        batch = rl.pack(work, [[1.0]] * len(work), token_budget=TOKENS, device="cpu", mesh=MESH, overlap=overlap)
        padding = functools.partialmethod(send_padded, unit=unit)
        with mock.patch.object(AllToAll, "send", padding) if unit else nullcontext():
            everyone.exchange(None)
            before, started = sent_bytes(), time.perf_counter()
            (_, metrics), _ = gradient(params, batch)
            seconds = max(everyone.exchange(time.perf_counter() - started))
        return seconds, max(everyone.exchange(sent_bytes() - before)), metrics

    works = {name: groups(model.config, skew) for name, skew in SKEWS.items()}
    free = [[step(works["even"], None, overlap) for overlap in (False, True)] for _ in range(repeats + 1)][1:]
    whole_batch, in_halves = (statistics.median(seconds for seconds, *_ in side) for side in zip(*free, strict=True))
    rate = 8 * free[0][0][1] / whole_batch
    say(f"At the link's full speed a step takes {whole_batch:.2f} s, and {in_halves:.2f} s with overlap.")
    say(f"The link is now {rate / 1e6:.0f} Mbit/s each way, at which even routing's bytes take as long.\n")
    run(f"tc qdisc add dev wire{MESH.rank} root tbf rate {rate:.0f}bit burst 256kb latency 50ms")

    say("| routing | dispatch | MB sent by a rank | step | tokens/s | against the first | against the line above |")
    say("| --- " * 7 + "|")
    for routing, work in works.items():
        rounds = [[step(work, *side) for side in SIDES.values()] for _ in range(repeats)]
        entropies = [metrics["entropy_sum"].item() for *_, metrics in rounds[0]]
        assert np.allclose(entropies, entropies[0], rtol=1e-6), "the sides compute different things"
        load = rl.routing.summarize(rounds[0][0][2])["experts/max_load"]
        times = [statistics.median(seconds for seconds, *_ in side) for side in zip(*rounds, strict=True)]
        for name, (_, sent, metrics), seconds, above in zip(SIDES, rounds[0], times, times[:1] + times, strict=False):
            say(
                f"| {routing}, fullest expert {load:.1f}× | {name} | {sent / 1e6:.0f} | {seconds:.2f} s "
                f"| {metrics['logprob_compared'] / seconds:.0f} | {times[0] / seconds:.2f}× | {above / seconds:.2f}× |"
            )


def run(command: str) -> None:
    subprocess.run(command.split(), check=True)


def rank_main(folder: str, rank: int, repeats: int) -> None:
    """Rank 0 starts rank 1, and hands it one end of the link."""
    store, other = dist.FileStore(f"{folder}/store"), None
    try:
        if rank == 0:
            other = subprocess.Popen(["unshare", "--net", *_command(folder, 1, repeats)])
            store.wait(["apart"])
            run(f"ip link add wire0 mtu 9000 type veth peer name wire1 mtu 9000 netns {other.pid}")
        store.set("apart" if rank else "joined", "")
        store.wait(["joined"])
        run(f"ip address add 10.0.0.{rank + 1}/24 dev wire{rank}")
        for device in "lo", f"wire{rank}":
            run(f"ip link set {device} up")
        store.set(f"up {rank}", "")
        store.wait(["up 0", "up 1"])
        os.environ["GLOO_SOCKET_IFNAME"] = f"wire{rank}"
        world.join(store, rank, 2, 0, 1)
        measure(repeats)
        MESH.everyone.exchange(None)
    finally:
        if other:
            other.terminate()


def _command(folder: str, rank: int, repeats: int) -> list[str]:
    return [sys.executable, "-m", "benchmarks.dispatch", folder, str(rank), str(repeats)]


def main(repeats: int) -> None:
    """In a user namespace, so that it needs no privileges and leaves nothing behind."""
    environment = os.environ | {"OMP_NUM_THREADS": str(max((os.cpu_count() or 2) // 2, 1)), "CUDA_VISIBLE_DEVICES": ""}
    with tempfile.TemporaryDirectory() as folder:
        command = ["unshare", "--map-root-user", "--net", *_command(folder, 0, repeats)]
        subprocess.run(command, env=environment, check=True)


if __name__ == "__main__":
    rank_main(sys.argv[1], *map(int, sys.argv[2:]))
