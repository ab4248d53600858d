"""float32 kernels for the CPU, on oneDNN, the BLAS and Inductor."""

import torch

from plait import ops
from plait.kernels.cpu import attention, cut, experts, head, matmul, norm
from plait.kernels.kernel import Kernel
from plait.ops import fused, joined, partial

KERNELS = tuple(
    Kernel(op, call, (torch.float32,))
    for op, call in (
        (ops.linear, matmul.onednn_linear),
        (joined.linears, matmul.onednn_linears),
        (ops.rms_norm, norm.cpu_rms_norm),
        (fused.norm_rope, norm.cpu_norm_rope),
        (fused.rope_attention, attention.cpu_rope_attention),
        (fused.paged_rope_attention, attention.cpu_paged_rope_attention),
        (fused.head_logprobs, head.cpu_head_logprobs),
        (fused.head_sample, head.cpu_head_sample),
        (partial.linear_terms, matmul.onednn_linear_terms),
        (partial.dealt_rope_attention, attention.cpu_dealt_rope_attention),
        (partial.head_summaries, head.cpu_head_summaries),
        (partial.head_merge, head.cpu_head_merge),
        (partial.head_logits, head.cpu_head_logits),
        (partial.head_draw, head.cpu_head_draw),
        (fused.cut_logprobs, cut.cpu_cut_logprobs),
        (fused.cut_sample, cut.cpu_cut_sample),
        (partial.cut_draw, cut.cpu_cut_draw),
        (ops.expert_weights, experts.cpu_expert_weights),
        (ops.permute, experts.cpu_permute),
        (ops.grouped_linear, experts.cpu_grouped_linear),
        (ops.unpermute, experts.cpu_unpermute),
    )
)
