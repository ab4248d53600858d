"""Compares a kernel with the op that it implements, computed in float64."""

import itertools

import torch

from plait.kernels import Kernel, check, checking
from plait.kernels.checking import widened

__all__ = ["widened"]


def randn(*shape, dtype, scale=1.0):
    return (torch.randn(shape) * scale).to(dtype).requires_grad_()


def strided(x):
    """The same values as a slice of a wider tensor, as a fused projection gives them."""
    return torch.cat([x, torch.full_like(x, torch.nan)], 1).detach()[:, : x.shape[1]].requires_grad_(x.requires_grad)


def transposed(x):
    """The same values with the axes reversed in memory."""
    axes = tuple(reversed(range(x.dim())))
    return x.detach().permute(axes).contiguous().permute(axes).requires_grad_(x.requires_grad)


def assert_close(actual, expected, dtype):
    assert checking.difference(actual, expected, dtype) is None


def assert_same_bits(a, b):
    assert a.dtype == b.dtype and not a.isnan().any()
    assert torch.equal(a.detach().contiguous().view(torch.uint8), b.detach().contiguous().view(torch.uint8))


def differentiate(function, args, dtype, used=(0,)):
    return checking.differentiate(function, args, dtype, used)


def assert_matches(kernels, op, *args, used=(0,)):
    """Values and gradients agree with the op's in float64. Returns the kernel's. Invariance has tests of its own."""
    return check(Kernel(op, kernels[op], (args[0].dtype,), invariant=False), *args, used=used)


def peak_bytes(profile):
    events = sorted(profile.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    return max(itertools.accumulate(event.nbytes() for event in events if event.name() == "[memory]"))
