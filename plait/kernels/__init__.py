"""How the ops run fast, and with bits that do not depend on the batch."""

import importlib.util

from plait.kernels import cpu, portable
from plait.kernels.cpu.matmul import constant
from plait.kernels.kernel import Kernel
from plait.target import Target

__all__ = ["Kernel", "available", "constant"]


def available(target: Target) -> tuple[Kernel, ...]:
    """The kernels for `target`, best first."""
    if target.backend == "cpu":
        return *cpu.KERNELS, *portable.KERNELS
    if importlib.util.find_spec("triton") is None:
        return portable.KERNELS
    from plait.kernels import gpu

    return *gpu.KERNELS, *portable.KERNELS
