"""Triton kernels, from one source for CUDA and ROCm. Importing this package imports Triton."""

import torch
from torch import Tensor

from plait import ops
from plait.kernels.gpu.attention import triton_dealt_rope_attention, triton_paged_rope_attention, triton_rope_attention
from plait.kernels.gpu.cut import triton_cut_draw, triton_cut_logprobs, triton_cut_sample
from plait.kernels.gpu.experts import triton_expert_weights, triton_permute, triton_unpermute
from plait.kernels.gpu.grouped import triton_grouped_linear
from plait.kernels.gpu.head import triton_head_logprobs, triton_head_merge, triton_head_summaries
from plait.kernels.gpu.matmul import triton_add_linear, triton_linear, triton_linear_terms, triton_linears
from plait.kernels.gpu.norm import triton_norm_rope, triton_rms_norm
from plait.kernels.gpu.sample import triton_head_draw, triton_head_logits, triton_head_sample
from plait.kernels.kernel import Kernel
from plait.ops import fused, joined, partial

_DTYPES = (torch.float32, torch.float16, torch.bfloat16)


def _mixed(*operands: Tensor) -> str | None:
    return "its operands differ in dtype" if len({x.dtype for x in operands}) > 1 else None


def _refuses_product(x: Tensor, weight: Tensor, *_: object) -> str | None:
    return _mixed(x, weight)


def _refuses_attention(q: Tensor, k: Tensor, v: Tensor, *_: object) -> str | None:
    if q.shape[-1] * q.element_size() > 512:
        return f"a head of {q.shape[-1]} in {q.dtype} does not fit in shared memory"
    return _mixed(q, k, v)


KERNELS: tuple[Kernel, ...] = (
    Kernel(ops.linear, triton_linear, _DTYPES, _refuses_product),
    Kernel(joined.linears, triton_linears, _DTYPES, lambda x, weights, _: _mixed(x, *weights)),
    Kernel(joined.add_linear, triton_add_linear, _DTYPES, lambda *args: _mixed(*args[:3])),
    Kernel(ops.rms_norm, triton_rms_norm, _DTYPES),
    Kernel(fused.norm_rope, triton_norm_rope, _DTYPES),
    Kernel(fused.rope_attention, triton_rope_attention, _DTYPES, _refuses_attention),
    Kernel(fused.paged_rope_attention, triton_paged_rope_attention, _DTYPES, _refuses_attention),
    Kernel(fused.head_logprobs, triton_head_logprobs, _DTYPES, _refuses_product),
    Kernel(fused.head_sample, triton_head_sample, _DTYPES, _refuses_product),
    Kernel(fused.cut_logprobs, triton_cut_logprobs, _DTYPES, _refuses_product),
    Kernel(fused.cut_sample, triton_cut_sample, _DTYPES, _refuses_product),
    Kernel(partial.cut_draw, triton_cut_draw, (torch.float32,)),
    Kernel(partial.linear_terms, triton_linear_terms, _DTYPES, _refuses_product),
    Kernel(partial.dealt_rope_attention, triton_dealt_rope_attention, _DTYPES, _refuses_attention),
    Kernel(partial.head_summaries, triton_head_summaries, _DTYPES, _refuses_product),
    Kernel(partial.head_merge, triton_head_merge, (torch.float32,)),
    Kernel(partial.head_logits, triton_head_logits, _DTYPES, _refuses_product),
    Kernel(partial.head_draw, triton_head_draw, (torch.float32,)),
    Kernel(ops.expert_weights, triton_expert_weights, _DTYPES),
    Kernel(ops.permute, triton_permute, _DTYPES),
    Kernel(ops.grouped_linear, triton_grouped_linear, _DTYPES, _refuses_product),
    Kernel(ops.unpermute, triton_unpermute, _DTYPES),
)
