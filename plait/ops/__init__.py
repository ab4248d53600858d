"""What each operation means, in plain PyTorch. Kernels are tested against these definitions."""

from plait.ops.attend import attention, paged_attention, store
from plait.ops.dense import linear, pairwise, rms_norm, rope, rotary, sample, vocabulary_leaf, widen
from plait.ops.layout import Cache, Packed, Paged

__all__ = [
    "Cache",
    "Packed",
    "Paged",
    "attention",
    "linear",
    "paged_attention",
    "pairwise",
    "rms_norm",
    "rope",
    "rotary",
    "sample",
    "store",
    "vocabulary_leaf",
    "widen",
]
