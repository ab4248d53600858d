"""Runs every launcher at real model shapes for a GPU that is not there, so that each launch only compiles.

`python -m tests.kernels.gpu.launches DTYPE HEAD_SIZE TARGET...` prints, as JSON, a record of each kernel built.
"""

import json
import re
import sys
from contextlib import contextmanager
from types import SimpleNamespace
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget

from plait.kernels.gpu import KERNELS, cut, head, tuning
from plait.target import Target

CALLS = {kernel.name.removeprefix("triton_"): kernel.call for kernel in KERNELS}
WIDTH, WORDS, HEADS, KV_HEADS = 2048, 151_936, 16, 8  # Qwen3-1.7B


@contextmanager
def without_products():
    """The vendor's matmuls allocate their results and compute nothing."""
    with (
        mock.patch.object(torch.Tensor, "__matmul__", lambda a, b: a.new_empty(len(a), b.shape[1])),
        mock.patch.object(torch.Tensor, "addmm_", lambda *args, **options: None),
        mock.patch.object(head, "_accumulate", lambda *args: None),
    ):
        yield


def run_all(tokens, decodes, dtype, size):
    """A training step on `tokens` and a decode step for each count in `decodes`. No tensor is ever read."""

    def new(*shape, dtype=dtype):
        return torch.empty(shape, dtype=dtype, requires_grad=dtype.is_floating_point)

    def train(op, *args):
        outputs = CALLS[op](*args)
        outputs = outputs if isinstance(outputs, tuple) else (outputs,)
        torch.autograd.grad(outputs, args[:2], [torch.empty_like(x) for x in outputs])

    def rotation(rows):
        return 1e-6, new(rows, size // 2, dtype=torch.float32), new(rows, size // 2, dtype=torch.float32)

    x, words, norm, count = new(tokens, WIDTH), new(WORDS, WIDTH), new(size), tokens // 100
    train("linear", x, new(6144, WIDTH), None, 1)
    CALLS["add_linear"](x, new(tokens, 6144), new(WIDTH, 6144), new(WIDTH), 8)
    train("rms_norm", x, new(WIDTH), 1e-6)
    q, k = new(tokens, HEADS, size), new(tokens, KV_HEADS, size)
    layout = new(count, 3, dtype=torch.int32), new(count, dtype=torch.int32)
    train("rope_attention", q, k, k, norm, norm, *rotation(tokens), *layout)
    train("dealt_rope_attention", q, k, k, norm, *rotation(tokens), *layout, 1, 2)
    CALLS["linear_terms"](new(tokens, 1536), new(WIDTH, 1536), 2, 1)
    train("head_logprobs", x, words, new(tokens, 1, dtype=torch.float32), new(tokens, 1, dtype=torch.int64))

    cache = new(4096, 16, KV_HEADS, size)
    for rows, segments in [(tokens, count), *((rows, rows) for rows in decodes)]:
        layout = new(segments, 3, dtype=torch.int32), new(segments, count, dtype=torch.int32)
        CALLS["paged_rope_attention"](new(rows, HEADS, size), cache, cache, norm, *rotation(rows), *layout)
    for rows in decodes:
        with torch.no_grad():
            CALLS["linears"](new(rows, WIDTH), [new(2048, WIDTH), new(1024, WIDTH), new(1024, WIDTH)], None)
        CALLS["linear"](new(rows, WIDTH), new(6144, WIDTH), None, 1)
        CALLS["linear"](new(rows, 6144), new(WIDTH, 6144), None, 8)
        CALLS["norm_rope"](new(rows, KV_HEADS, size), norm, *rotation(rows))
        uniform = new(rows, dtype=torch.float64)
        CALLS["head_sample"](new(rows, WIDTH), words, new(rows, 1, dtype=torch.float32), uniform)
        z, floats = new(rows, WORDS, dtype=torch.float32), torch.empty(rows, 5)
        cut.PARTS.sift(z, floats[:, :2], uniform)
        cut.PARTS.slopes(z, new(rows, 1, dtype=torch.int64), floats, dtype)


def run_experts(tokens, decodes, dtype):
    """Qwen3-30B-A3B's mixture: forward and backward on `tokens`, and forward on each count in `decodes`."""
    weight = torch.empty(128, 1536, WIDTH, dtype=dtype, requires_grad=True)
    for count in (tokens, *decodes):
        x, logits = (torch.empty(count, size, dtype=dtype, requires_grad=True) for size in (WIDTH, 128))
        slots, counts = torch.empty(count, 8, dtype=torch.int64), torch.empty(128, dtype=torch.int64)
        weights = CALLS["expert_weights"](logits, slots, True).detach()
        out = CALLS["unpermute"](CALLS["grouped_linear"](CALLS["permute"](x, slots), weight, counts), slots, weights)
        if count == tokens:
            torch.autograd.grad(out, (x, weight), torch.empty_like(out))


def build(target, dtype, size):
    """A list of (kernel, its constants by name, whether it was built only once the token counts changed)."""
    cuda = target.backend == "cuda"
    gpu = GPUTarget("cuda", int(target.arch[3:]), 32) if cuda else GPUTarget("hip", target.arch, 64)
    driver = SimpleNamespace(get_current_target=lambda: gpu, get_current_device=lambda: gpu, get_current_stream=id)
    triton.runtime.driver.set_active(driver)
    built, run = {}, triton.JITFunction.run

    def compile_only(self, *args, grid, warmup, **options):
        kernel = run(self, *args, grid=grid, warmup=True, **options)
        constants = {p.name: x for p, x in zip(self.params, args, strict=True) if p.is_constexpr}
        built.setdefault(kernel.hash, (kernel, constants))

    with (
        mock.patch.object(triton.JITFunction, "run", compile_only),
        mock.patch.object(tuning, "_target", lambda _: target),
        without_products(),
    ):
        run_all(4096, [16, 192], dtype, size)
        run_experts(4096, [2, 192], dtype)
        early = set(built)
        run_all(4801, [1, 7, 193], dtype, size)
        run_experts(4801, [1, 7, 193], dtype)
    return [(*entry, key not in early) for key, entry in built.items()]


def describe(kernel, constants, late):
    assembly = kernel.asm.get("ptx") or kernel.asm["amdgcn"]
    # A wgmma's N is the tile's width. Its K, and everything else, decide the arithmetic.
    products = re.findall(r"\b(?:wgmma\.mma_async|mma\.sync|v_mfma)[\w.]+", assembly)
    return {
        "name": kernel.name,
        "constants": constants,
        "warps": kernel.metadata.num_warps,
        "stages": kernel.metadata.num_stages,
        "shared": kernel.metadata.shared,
        "fuses": kernel.metadata.enable_fp_fusion,
        "products": sorted({re.sub(r"m64n\d+", "m64", name) for name in products}),
        "packing": sorted(set(re.findall(r"kWidth = \d+", kernel.asm["ttgir"]))),  # which k share an instruction
        "atomics": "tt.atomic" in kernel.asm["ttir"],
        "late": late,
    }


if __name__ == "__main__":
    shape, targets = (getattr(torch, sys.argv[1]), int(sys.argv[2])), sys.argv[3:]
    print(json.dumps({name: [describe(*entry) for entry in build(Target.parse(name), *shape)] for name in targets}))
