"""Computes each rank's memory and traffic for Qwen3-8B from the lowered update. It runs nothing, and needs no GPU."""

from collections import Counter

import torch
from torch._subclasses import FakeTensorMode

import plait
from plait import Mesh, models, optim, rl, rollout, tree
from plait.fx import costs

CONFIG = models.Config(151_936, 4096, 36, 32, 8, 128, 12_288, 1e-6, (1.0,) * 64, 1.0, 40_960, False, True, frozenset())
MESHES = [
    *(Mesh(dp=8), Mesh(dp=4, tp=2), Mesh(tp=8), Mesh(cp=4, tp=2)),
    *(Mesh(dp=64), Mesh(dp=8, tp=8), Mesh(dp=4, cp=4, tp=4)),
]


def microbatch(mesh: Mesh) -> plait.Microbatches[rl.Batch]:
    """8,192 tokens for each rank of `cp`: groups of a 256-token prompt and 8 completions."""
    completion = rollout.Completion([0] * 224, [0.0] * 224, "length", 1)
    groups = [rollout.Group((0,) * 256, [completion] * 8, rollout.Sampling())] * (4 * mesh.cp)
    return rl.pack(groups, [[1.0] * 8] * len(groups), token_budget=8192 * mesh.cp, device="cpu")


def main() -> None:
    optimizer = optim.chain(optim.clip_by_global_norm(1.0), optim.adamw(1e-6))
    specs, structure = tree.flatten(models.specs(CONFIG))
    with FakeTensorMode():
        state = rl.State.create(tree.unflatten([torch.empty(spec.shape) for spec in specs], structure), optimizer)
    update = plait.jit(rl.grpo_step(rl.Objective(models.Model(CONFIG, torch.bfloat16)), optimizer), donate="state")
    print(
        "| GPUs | layout | state | gradients | activations | layers recomputed | sent: weights | sent: tp | sent: cp |"
    )
    print("| --- " * 9 + "|")
    for mesh in MESHES:
        program = update.lower(state, microbatch(mesh), mesh=mesh, target="cuda:sm_90").program
        memory, sent = costs.memory(program), Counter[str]()
        for each in costs.traffic(program):
            dealt = any(split.dealt for split in getattr(each.collective, "splits", ()))
            name = each.collective.group.name
            sent[name if name == "tp" or dealt else "weights"] += each.calls * each.bytes
        sizes = [f"{size / 2**30:.1f}" for size in (*memory[:3], sent["weights"], sent["tp"], sent["cp"])]
        print(
            f"| {mesh.size} | {mesh} | {' | '.join(sizes[:3])} | {memory.recomputed} | {' | '.join(sizes[3:])} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
