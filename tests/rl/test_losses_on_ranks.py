"""The losses on two real ranks, against one micro-batch in plain PyTorch. ALL_LOSSES tries each on each, compiled."""

import dataclasses
import functools
import os

import pytest
import torch

import plait
from plait import Mesh, models, passes, rl
from plait.rl.losses import LOSSES
from tests import grpo, ranks, tiny

ALL = bool(os.environ.get("ALL_LOSSES"))
CASES = [(Mesh(cp=2), "gspo"), (Mesh(tp=2), "rloo")]
if ALL:
    CASES = [(mesh, kind) for mesh in (Mesh(cp=2), Mesh(tp=2), Mesh(dp=2)) for kind in LOSSES]


def attempt(folder, groups, mesh, kind):
    model, params = models.load(folder, device="cpu", mesh=mesh)
    objective = rl.Objective(model, kind, epsilon=0.05, entropy_bonus=0.1)
    gradient = plait.value_and_grad(objective, has_aux=True, merge=objective.merge)
    if mesh.size > 1:
        gradient = plait.jit(gradient, pipeline=passes.default(strict=True))
    options = {"token_budget": 40 if mesh.size > 1 else None, "keep_all": True, "device": "cpu", "mesh": mesh}
    with torch.compiler.set_stance("default" if ALL else "force_eager"):
        (loss, metrics), grads = gradient(params, rl.pack(groups, rl.advantages(grpo.rewards(groups)), **options))
    scalars = loss.item(), float(metrics.get("clip_ratio/region_mean", 0))
    return scalars, grpo.by_name(model, plait.gather(grads))


def attempt_all(folder, groups):
    return [attempt(folder, groups, *case) for case in CASES]


def test_the_loss_and_its_raw_gradient_do_not_depend_on_the_layout(checkpoint):
    hf, generator = tiny.build("llama"), torch.Generator().manual_seed(0)

    def near(group, completion):
        logprobs = grpo.logprobs(hf, group, completion) + 0.2 * torch.randn(len(completion.ids), generator=generator)
        return dataclasses.replace(completion, logprobs=logprobs.tolist())

    groups = grpo.groups(5, n=4, longest=25)
    groups = [dataclasses.replace(g, completions=list(map(functools.partial(near, g), g.completions))) for g in groups]
    for (_, kind), *results in zip(CASES, *ranks.run(2, attempt_all, checkpoint("llama"), groups), strict=True):
        scalars, grads = attempt(checkpoint("llama"), groups, Mesh(), kind)
        assert scalars[1] > 0 or kind in ("sapo", "cispo")
        for theirs in results:
            assert theirs[0] == pytest.approx(scalars, rel=1e-4, abs=1e-6)
            grpo.assert_same_gradients(theirs[1], grads)
