"""What each operation means, in plain PyTorch. Kernels are tested against these definitions."""

from plait.ops.attend import attention, paged_attention, store
from plait.ops.cut import NO_CUT, truncate
from plait.ops.dense import linear, pairwise, rms_norm, rope, rotary, sample, vocabulary_leaf, widen
from plait.ops.experts import choose_experts, expert_weights, grouped_linear, permute, sort_slots, unpermute
from plait.ops.layout import Cache, Packed, Paged

__all__ = [
    "NO_CUT",
    "Cache",
    "Packed",
    "Paged",
    "attention",
    "choose_experts",
    "expert_weights",
    "grouped_linear",
    "linear",
    "paged_attention",
    "pairwise",
    "permute",
    "rms_norm",
    "rope",
    "rotary",
    "sample",
    "sort_slots",
    "store",
    "truncate",
    "unpermute",
    "vocabulary_leaf",
    "widen",
]
