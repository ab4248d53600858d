"""Every backend's kernels face the same tests. Triton's run in the interpreter, or on the GPU if there is one."""

import contextlib
import importlib.util

import pytest
import torch

from plait.kernels import available
from plait.target import Target, default_device

collect_ignore_glob = [] if importlib.util.find_spec("triton") else ["gpu/*"]

TRITON = ["triton-float32", "triton-float16", pytest.param("triton-bfloat16", marks=pytest.mark.gpu)]


def pytest_generate_tests(metafunc):
    """A test that takes `dtype` runs in each precision; one that takes `kernels` on the CPU too, outside gpu/."""
    names, explicit = metafunc.fixturenames, [mark.args[0] for mark in metafunc.definition.iter_markers("parametrize")]
    path = metafunc.definition.path
    precisions = "dtype" in names and not any("dtype" in each for each in explicit)
    cpu = "kernels" in names and path.parent.name != "gpu"
    backends = ["cpu-float32"] * cpu + (TRITON if precisions else TRITON[:1])
    metafunc.parametrize("backend", ["cpu-float32"] if path.name == "test_cpu.py" else backends, indirect=True)


@pytest.fixture(autouse=True)
def backend(request):
    name, dtype = request.param.split("-")
    if name == "triton":
        pytest.importorskip("triton")
    torch.manual_seed(0)
    with default_device() if name == "triton" else contextlib.nullcontext():
        yield name, getattr(torch, dtype)


@pytest.fixture
def dtype(backend):
    return backend[1]


@pytest.fixture
def kernels(backend):
    """Each op's kernel."""
    target = Target("cpu") if backend[0] == "cpu" else Target("cuda", "sm_90")
    return {kernel.op: kernel.call for kernel in available(target)}
