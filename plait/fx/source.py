"""Finds the line of the user's code, or of a model's, that is being traced."""

import inspect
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
