"""Finds the line of the user's code, or of a model's, that is being traced."""

import inspect
import itertools
import os
import traceback
from pathlib import Path
from types import TracebackType

import torch

_PLAIT = Path(__file__).parents[1]
_COMPILER = (
    *(f"{folder}{os.sep}" for folder in (Path(torch.__file__).parent, _PLAIT / "fx", _PLAIT / "ops")),
    *(str(_PLAIT / name) for name in ("torch_private.py", "tree.py")),
)


def user_line(raised: TracebackType | None = None) -> str:
    """`file:line` of the innermost frame that is neither PyTorch's nor the compiler's: now, or when `raised`."""
    frames = reversed(list(traceback.walk_tb(raised))) if raised else traceback.walk_stack(inspect.currentframe())
    places = ((frame.f_code.co_filename, line) for frame, line in frames)
    return next((f"{file}:{line}" for file, line in places if not file.startswith(_COMPILER)), "an unknown line")


def torch_call(raised: TracebackType) -> str:
    """The name of the PyTorch function that was called at `user_line(raised)`."""
    codes = [frame.f_code for frame, _ in traceback.walk_tb(raised)]
    inner = list(itertools.takewhile(lambda code: code.co_filename.startswith(_COMPILER), reversed(codes)))
    return f"torch.{inner[-1].co_name}" if inner else "this call"
