"""What one rank does to try a layout. The same functions give one process's results, on `Mesh()`."""

import dataclasses
import functools
from typing import NamedTuple

import torch

import plait
from plait import Mesh, models, optim, passes, rl, rollout, tree
from tests import grpo

CLIP = 0.05  # below the gradients' norm
# Keeps the raw gradient as its state, beside the clipped one that moves the parameters.
RECORDER = optim.Optimizer(
    lambda params: tree.map(torch.zeros_like, params), lambda grads, state, params: (grads, grads)
)
OPTIMIZER = optim.chain(RECORDER, optim.clip_by_global_norm(CLIP))
PROMPTS = [[7], list(range(20, 91)), [5, 299, 128, 3, 255], list(range(100, 133))]


class Case(NamedTuple):
    model: str
    mesh: Mesh
    sampler: Mesh
    compiled: bool = False
    activation_bytes: int | None = None
    sampling: rollout.Sampling = rollout.Sampling(13, 0.8)


def awkward(groups):
    """One group whose prompt fills the rows of all ranks but one, and which leaves a rank of `dp` without tokens."""
    first = groups[1].completions[0]
    lone = dataclasses.replace(first, ids=first.ids[:1], logprobs=first.logprobs[:1])
    return [dataclasses.replace(groups[1], completions=[lone])], [[0.7]]


def attempt(folder, case):
    """The samples, and for each of three batches the metrics, the raw gradients and the new parameters."""
    with torch.compiler.set_stance(stance := "default" if case.compiled else "force_eager"):
        model, params = models.load(folder, device="cpu", mesh=case.mesh)
        model = dataclasses.replace(model, stop_tokens=frozenset(range(15)))
        pipeline = passes.default(strict=True, activation_bytes=case.activation_bytes)
        jit = functools.partial(plait.jit, pipeline=pipeline)
        engine = rollout.engine(model, "embedded", jit=jit, mesh=case.sampler, prefill_tokens=50, cache_tokens=1024)
        groups = engine.sample(params, PROMPTS, n=3, key=5, sampling=case.sampling)
        update = jit(rl.grpo_step(rl.Objective(model, beta=0.3), OPTIMIZER), donate="state")
        reference, made_up = tree.map(lambda p: p * 0.9, params), grpo.groups(4, count=3)
        batches = [
            (groups, rl.advantages(grpo.rewards(groups))),
            (made_up, rl.advantages(grpo.rewards(made_up))),  # whose ratios get clipped
            awkward(groups),
        ]
        steps = []
        for i, (each, advantages) in enumerate(batches):
            batch = rl.pack(each, advantages, token_budget=100, keep_all=True, device="cpu", mesh=case.mesh)
            with torch.compiler.set_stance("fail_on_recompile" if case.compiled and i else stance):
                state, metrics = update(rl.State.create(params, OPTIMIZER), batch, reference)
            raw, new = (grpo.by_name(model, plait.gather(x)) for x in (state.optimizer[0], state.params))
            steps.append(({name: value.item() for name, value in metrics.items()}, raw, new))
    return groups, steps, sum(x.nbytes for x in tree.tensors(state))


def attempt_all(folders, cases):
    return [attempt(folders[case.model], case) for case in cases]
