"""Finds the line of the user's code, or of a model's, that is being traced."""

import inspect
import itertools
import os
import traceback
from pathlib import Path
from types import FrameType, TracebackType

import torch

_PLAIT = Path(__file__).parents[1]
_COMPILER = (
    *(f"{folder}{os.sep}" for folder in (Path(torch.__file__).parent, _PLAIT / "fx", _PLAIT / "ops")),
    *(str(_PLAIT / name) for name in ("torch_private.py", "tree.py", "models/projection.py")),
)


def user_line(raised: TracebackType | None = None) -> str:
    """`file:line` of the innermost frame that is neither PyTorch's nor the compiler's: now, or when `raised`."""
    frames = reversed(list(traceback.walk_tb(raised))) if raised else traceback.walk_stack(inspect.currentframe())
    lines = (f"{frame.f_code.co_filename}:{line}" for frame, line in frames if not _is_compilers(frame))
    return next(lines, "an unknown line")


def torch_call(raised: TracebackType) -> str:
    """The name of the PyTorch function that was called at `user_line(raised)`."""
    inner = list(itertools.takewhile(_is_compilers, reversed([frame for frame, _ in traceback.walk_tb(raised)])))
    return f"torch.{inner[-1].f_code.co_name}" if inner else "this call"


def _is_compilers(frame: FrameType) -> bool:
    """PyTorch also makes a few functions from text, which belong to no module."""
    file = frame.f_code.co_filename
    return file.startswith(_COMPILER) or (file == "<string>" and "__name__" not in frame.f_globals)
