"""Builds the launchers' real launches for each target. It needs no GPU, and says nothing about running on one."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from plait.kernels.gpu.tuning import CONSERVATIVE, TABLE
from plait.target import Target

# The shared memory that one program may use, from the vendors' manuals. gfx90a stands for those with no entry.
KIB = {"cuda:sm_80": 163, "cuda:sm_90": 227, "rocm:gfx942": 64, "rocm:gfx90a": 64}
TARGETS = os.environ.get("BUILD_TARGETS", "").split() or sorted({*KIB, *map(str, TABLE)})
each_target = pytest.mark.parametrize("target", TARGETS)


@pytest.fixture(scope="module")
def built():
    """In a process of its own, because Triton decides on import whether it interprets."""
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "tests.kernels.gpu.launches", "bfloat16", "128", *TARGETS]
    done = subprocess.run(command, env=environment, cwd=Path(__file__).parents[3], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


@each_target
def test_every_kernel_fits_in_shared_memory(built, target):
    assert [kernel for kernel in built[target] if kernel["shared"] > KIB[target] * 1024] == []


@each_target
def test_every_tile_of_the_entry_is_built(built, target):
    def tiles(name):
        return {(k["constants"]["ROWS"], k["warps"], k["stages"]) for k in built[target] if k["name"] == name}

    entry = TABLE.get(Target.parse(target), CONSERVATIVE)
    shapes = {
        (k["constants"]["ROWS"], k["constants"]["COLUMNS"])
        for k in built[target]
        if "_matmul" in k["name"] and "grouped" not in k["name"]
    }
    assert shapes == {(t.rows, t.columns) for t in entry.matmuls}
    assert tiles("_summarise") == {(t.rows, t.warps, t.stages) for t in entry.head}
    for name, t in ("_attend", entry.attention), ("_decode", entry.decode):
        assert tiles(name) == {(t.rows, t.warps, t.stages)}
    assert tiles("_query_gradient") and tiles("_key_gradient")


@each_target
@pytest.mark.parametrize("names", ["_matmul _matmul_shelved", "_grouped_matmul", "_summarise", "_attend _decode"])
def test_all_tiles_of_a_forward_kernel_use_one_matrix_instruction(built, target, names):
    kernels = [kernel for kernel in built[target] if kernel["name"] in names.split()]
    if target == "cuda:sm_90":  # its `mma` has `wgmma`'s bits, as the `gpu` tests of attention show
        kernels = [kernel for kernel in kernels if kernel["name"] != "_decode"]
    assert len(kernels[0]["products"]) == 1
    assert len({(*kernel["products"], *kernel["packing"]) for kernel in kernels}) == 1


@each_target
def test_no_kernel_has_atomics_or_lets_the_compiler_fuse_multiply_adds(built, target):
    assert [kernel for kernel in built[target] if kernel["atomics"] or kernel["fuses"]] == []


@each_target
def test_other_token_counts_compile_nothing(built, target):
    assert [kernel for kernel in built[target] if kernel["late"]] == []
