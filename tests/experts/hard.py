"""A tiny mixture of experts with the routers that are hardest to get right, and what one rank does with it."""

import dataclasses

import torch

import plait
from plait import models, passes, rl, rollout
from tests import grpo, tiny

SHAPE = {"num_hidden_layers": 3, "num_attention_heads": 8, "moe_intermediate_size": 32, "num_experts_per_tok": 2}
PROMPTS = [[7], list(range(20, 61)), [5, 299, 128, 3, 255]]


def save(folder):
    """Layer 0's router is random. Layer 1's is all ties, so that experts 0 and 1 get every token and the others none.

    Layer 2's logits differ only in their last bits. The experts are whole vectors wide, for eager `silu`'s sake.
    """
    hf = tiny.build("moe", **SHAPE)
    _, tied, close = (layer.mlp.gate.weight.detach() for layer in hf.model.layers)
    tied.zero_()
    close.copy_(close[0] + 1e-7 * close)
    hf.save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    return folder


@torch.compiler.set_stance("force_eager")
def attempt(folder, groups, mesh, sampler, overlap):
    """The samples, which are `groups` without a `sampler`; and the metrics and raw gradients of two batches.

    The second is one token, so that all ranks but one, and every second half, have nothing of their own.
    """
    model, params = models.load(folder, device="cpu", mesh=mesh)
    if sampler:
        engine = rollout.engine(model, "embedded", mesh=sampler, prefill_tokens=25, cache_tokens=512, overlap=overlap)
        groups = engine.sample(params, PROMPTS, n=3, key=5, sampling=rollout.Sampling(6, 0.8))
    first = groups[1].completions[0]
    lone = dataclasses.replace(
        groups[1], completions=[dataclasses.replace(first, ids=first.ids[:1], logprobs=first.logprobs[:1])]
    )
    objective, steps = rl.Objective(model), []
    pipeline = passes.default(strict=True, activation_bytes=0 if mesh.tp > 1 else None)
    gradient = plait.jit(plait.value_and_grad(objective, has_aux=True, merge=objective.merge), pipeline=pipeline)
    for each, advantages in (groups, rl.advantages(grpo.rewards(groups))), ([lone], [[0.7]]):
        batch = rl.pack(each, advantages, token_budget=60, device="cpu", mesh=mesh, overlap=overlap)
        (_, metrics), grads = gradient(params, batch)
        steps.append((metrics, grpo.by_name(model, plait.gather(grads))))
    return groups, steps


def attempt_all(folder, groups, cases):
    return [attempt(folder, groups, *case) for case in cases]
