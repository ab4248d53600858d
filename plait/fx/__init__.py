"""The transforms, and the traced program on which passes work."""

from plait.fx.gradient import Microbatches, value_and_grad
from plait.fx.loops import map_leaves, scan, sum_leaves
from plait.fx.lowered import Lowered
from plait.fx.program import Pass, Program
from plait.fx.transform import Jitted, jit

__all__ = [
    "Jitted",
    "Lowered",
    "Microbatches",
    "Pass",
    "Program",
    "jit",
    "map_leaves",
    "scan",
    "sum_leaves",
    "value_and_grad",
]
