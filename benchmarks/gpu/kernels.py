"""Attention and the head on their own, beside their peers. Each result is checked before it is timed."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from triton.testing import do_bench

from plait import ops
from plait.kernels.gpu.attention import gpu_rope_attention, triton_rope_attention
from plait.kernels.gpu.head import triton_head_logprobs
from plait.kernels.gpu.norm import gpu_norm_rope


def _randn(*shape: int, scale: float = 1.0) -> Tensor:
    return (torch.randn(shape, device="cuda") * scale).bfloat16()


def _milliseconds(f: Callable[[], Any], expected: list[Tensor]) -> float:
    for ours, theirs in zip(f(), expected, strict=True):
        assert (ours.float() - theirs).norm() < 0.02 * theirs.norm()
    return do_bench(f, rep=300, return_mode="median")


def attention(sequences: int = 2, length: int = 8192, heads: int = 16, size: int = 128) -> Iterator[dict[str, str]]:
    """Causal, forward, with Qwen3-1.7B's heads. All sides but the last also normalise and rotate."""
    q, k, v = (_randn(sequences * length, count, size) for count in (heads, heads // 2, heads // 2))
    norm, starts = _randn(size, scale=0.1) + 1, torch.arange(sequences, device="cuda", dtype=torch.int32) * length
    positions = torch.arange(length, device="cuda").repeat(sequences)
    rotation = 1e-6, *ops.rotary(positions, [1e6 ** (-2 * i / size) for i in range(size // 2)], 1.0)
    layout = torch.stack([starts, torch.full_like(starts, length), 0 * starts], 1), starts

    def rotated() -> list[Tensor]:
        return [gpu_norm_rope(x, norm, *rotation) for x in (q, k)]

    def plain(q: Tensor, k: Tensor) -> list[Tensor]:
        return [gpu_rope_attention(q, k, v, None, 0.0, None, None, *layout, 0, 1)[0]]

    def pytorch(backend: SDPBackend) -> list[Tensor]:
        batched = [x.unflatten(0, (sequences, length)).transpose(1, 2) for x in (*rotated(), v)]
        with sdpa_kernel(backend):
            out = F.scaled_dot_product_attention(*batched, is_causal=True, enable_gqa=True)
        return [out.transpose(1, 2).flatten(0, 1)]

    ready = rotated()
    sides = {
        "plait, fused": lambda: [triton_rope_attention(q, k, v, norm, norm, *rotation, *layout)],
        "plait, RoPE and then attention": lambda: plain(*rotated()),
        "RoPE and PyTorch's FlashAttention-2": lambda: pytorch(SDPBackend.FLASH_ATTENTION),
        "RoPE and cuDNN": lambda: pytorch(SDPBackend.CUDNN_ATTENTION),
        "plait, attention alone": lambda: plain(*ready),
    }
    expected = [x.float() for x in pytorch(SDPBackend.FLASH_ATTENTION)]
    for name, f in sides.items():
        time = _milliseconds(f, expected)
        rate = 2 * sequences * length * (length + 1) * heads * size / time / 1e9
        yield {"attention": name, "time": f"{time:.3f} ms", "TFLOP/s": f"{rate:.0f}"}


def head(rows: int = 16384, width: int = 2048, words: int = 151_936) -> Iterator[dict[str, str]]:
    """Forward and backward of the targets' mean log-probability. Extra memory is all but the two gradients."""
    from liger_kernel.ops.fused_linear_scaled_cross_entropy import LigerFusedLinearScaledCrossEntropyFunction
    from liger_kernel.transformers import LigerFusedLinearCrossEntropyLoss

    hidden, weight = _randn(rows, width).requires_grad_(), _randn(words, width, scale=0.02).requires_grad_()
    targets, ones = torch.randint(words, (rows,), device="cuda"), torch.ones(rows, 1, device="cuda")
    sides = {
        "plait": lambda: -triton_head_logprobs(hidden, weight, ones, targets[:, None])[0].mean(),
        "Liger, a value for each token": lambda: LigerFusedLinearScaledCrossEntropyFunction.apply(
            hidden, weight, targets
        ).mean(),
        "Liger, cross entropy alone": lambda: LigerFusedLinearCrossEntropyLoss()(weight, hidden, targets),
        "PyTorch, whole logits": lambda: F.cross_entropy(F.linear(hidden, weight).float(), targets),
    }

    def gradients(loss: Callable[[], Tensor]) -> tuple[Tensor, ...]:
        return torch.autograd.grad(loss(), (hidden, weight))

    expected = [x.float() for x in gradients(sides["PyTorch, whole logits"])]
    for name, loss in sides.items():
        time = _milliseconds(lambda loss=loss: gradients(loss), expected)
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        gradients(loss)
        extra = torch.cuda.max_memory_allocated() - before - hidden.nbytes - weight.nbytes
        yield {"head": name, "time": f"{time:.1f} ms", "extra memory": f"{extra / 2**30:.2f} GiB"}
