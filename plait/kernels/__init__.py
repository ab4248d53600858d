"""How the ops run fast, and with bits that do not depend on the batch."""

from plait.kernels.checking import check
from plait.kernels.cpu.matmul import constant, frugal
from plait.kernels.kernel import Kernel
from plait.kernels.registry import available, choose, register, unregister

__all__ = ["Kernel", "available", "check", "choose", "constant", "frugal", "register", "unregister"]
