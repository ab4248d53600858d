"""Compares a kernel with the op that it implements, computed in float64."""

import itertools

import torch

# The largest error, relative to the largest expected value: a few roundings, and in float32 a long sum's as well.
TOLERANCE = {torch.float32: 5e-6, torch.float16: 2**-9, torch.bfloat16: 2**-6}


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
    assert actual.shape == expected.shape
    assert (actual.double() - expected).abs().max() <= TOLERANCE[dtype] * expected.abs().max()


def assert_same_bits(a, b):
    assert a.dtype == b.dtype and not a.isnan().any()
    assert torch.equal(a.detach().contiguous().view(torch.uint8), b.detach().contiguous().view(torch.uint8))


def differentiate(function, args, dtype, used=(0,)):
    """The outputs in `used`, then the gradients of the arguments that require one, for seeded cotangents."""
    outputs = function(*args)
    outputs = [outputs[i] for i in used] if isinstance(outputs, tuple) else [outputs]
    seed = torch.Generator(outputs[0].device).manual_seed(1)
    cotangents = [torch.randn(x.shape, generator=seed).to(dtype).to(x.dtype) for x in outputs]
    leaves = [x for x in args if torch.is_tensor(x) and x.requires_grad]
    return [*outputs, *(torch.autograd.grad(outputs, leaves, cotangents) if leaves else [])]


def widened(args):
    floating = lambda x: torch.is_tensor(x) and x.is_floating_point()  # noqa: E731
    return [x.detach().double().requires_grad_(x.requires_grad) if floating(x) else x for x in args]


def assert_matches(kernels, op, *args, used=(0,)):
    """Values and gradients agree with the op's in float64. Returns the kernel's."""
    dtype = args[0].dtype
    actual = differentiate(kernels[op], args, dtype, used)
    for ours, exact in zip(actual, differentiate(op, widened(args), dtype, used), strict=True):
        assert_close(ours, exact, dtype)
    return actual


def peak_bytes(profile):
    events = sorted(profile.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    return max(itertools.accumulate(event.nbytes() for event in events if event.name() == "[memory]"))
