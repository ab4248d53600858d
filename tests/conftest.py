"""Shared fixtures. Without a GPU, Triton kernels run in the interpreter and `gpu` tests are skipped."""

import os

import pytest
import torch

from tests import tiny

os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """`checkpoint(name)` is a folder with one of `tiny.VARIANTS`, as `transformers` saves it. Do not change it."""
    root = tmp_path_factory.mktemp("checkpoints")
    return lambda name: root / name if (root / name).exists() else tiny.save(name, root / name)
