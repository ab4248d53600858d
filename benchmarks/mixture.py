"""One mixture of experts at Qwen3-30B-A3B's shape, forward and backward, in plait and in `transformers`, in turns."""

import statistics
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from torch import Tensor
from transformers import Qwen3MoeConfig
from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeSparseMoeBlock

import plait
from benchmarks.gpu.timing import timed
from plait import models, tree
from plait.models.decoder import mix
from plait.models.params import Mixture
from plait.target import default_device

SHAPE = {
    "hidden_size": 2048,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "moe_intermediate_size": 768,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "norm_topk_prob": True,
}


def describe(**changes: object) -> models.Model:
    with tempfile.TemporaryDirectory() as folder:
        Qwen3MoeConfig(**SHAPE | changes).save_pretrained(folder)
        return models.describe(Path(folder))


def sides(model: models.Model) -> dict[str, Callable[[Tensor, Tensor], list[Tensor]]]:
    """Functions from the input and the output's gradient to the output and all gradients. They share the weights."""
    with default_device():
        block = Qwen3MoeSparseMoeBlock(Qwen3MoeConfig(**SHAPE, experts_implementation="grouped_mm")).to(model.dtype)
    weights = [block.gate.weight, block.experts.gate_up_proj, block.experts.down_proj]
    for weight in weights:
        torch.nn.init.normal_(weight, std=0.02)

    def peer(f: Callable[[Tensor], Tensor], x: Tensor, grad: Tensor) -> list[Tensor]:
        out = f((x := x.detach().requires_grad_())[None])[0]
        return [out.detach(), *torch.autograd.grad(out, [x, *weights], grad)]

    def loss(inputs: tuple[Tensor, Mixture[Tensor]], grad: Tensor) -> tuple[Tensor, Tensor]:
        out, _ = mix(model.config, inputs[1], inputs[0])
        return (out * grad).sum(), out

    step = plait.jit(plait.value_and_grad(loss, has_aux=True))
    return {
        "plait": lambda x, grad: tree.tensors(step((x, Mixture(*map(Tensor.detach, weights))), grad))[1:],
        "transformers, grouped_mm": partial(peer, block),
        "transformers, grouped_mm, compiled": partial(peer, torch.compile(block)),
    }


def main(tokens: list[int], repeats: int) -> None:
    torch.manual_seed(0)
    model = describe()
    runs = sides(model)
    print("| tokens | side | forward and backward | speed against the best `transformers` | largest difference |")
    print("| --- " * 5 + "|", flush=True)
    for count in tokens:
        inputs = torch.randn(2, count, model.config.width, device=default_device()).to(model.dtype).unbind()
        inputs = [x.clone() for x in inputs]
        samples = {name: [x.flatten()[::97].float().clone() for x in run(*inputs)] for name, run in runs.items()}
        rounds = [{name: timed(partial(run, *inputs))[1] for name, run in runs.items()} for _ in range(repeats)]
        seconds = {name: statistics.median(each[name] for each in rounds) for name in runs}
        best = min(value for name, value in seconds.items() if name != "plait")
        for name, value in seconds.items():
            gap = max((a - b).norm() / b.norm() for a, b in zip(samples[name], samples["plait"], strict=True))
            print(f"| {count} | {name} | {value:.3g} s | {best / value:.2f}× | {gap:.1e} |", flush=True)
