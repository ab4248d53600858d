"""Kernel tests run in the interpreter, or on the GPU if there is one. Only a GPU computes in bfloat16."""

import importlib.util

import pytest
import torch

from plait.target import default_device

collect_ignore_glob = [] if importlib.util.find_spec("triton") else ["*"]


@pytest.fixture(params=["float32", "float16", pytest.param("bfloat16", marks=pytest.mark.gpu)])
def dtype(request):
    return getattr(torch, request.param)


@pytest.fixture(autouse=True)
def seeded_on_device():
    torch.manual_seed(0)
    with default_device():
        yield
