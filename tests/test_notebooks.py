"""The notebooks in examples/, in a real Jupyter kernel, on a tiny model and without Inductor."""

import os
import sys
from pathlib import Path

import nbformat
import pytest
from jupyter_client import AsyncKernelManager
from jupyter_client.kernelspec import KernelSpec
from nbclient import NotebookClient
from nbformat.v4 import new_code_cell

from tests import tiny

ROOT = Path(__file__).parents[1]
INTERRUPTING = """
import signal
calls, patient = iter(range(10**6)), reward
def reward(text):
    if next(calls) == 40:
        signal.raise_signal(signal.SIGINT)
    return patient(text)
"""


class ThisPython(AsyncKernelManager):
    kernel_spec = KernelSpec(argv=[sys.executable, "-m", "ipykernel_launcher", "-f", "{connection_file}"])


def code(name):
    cells = [cell for cell in nbformat.read(ROOT / "examples" / name, 4).cells if cell.cell_type == "code"]
    assert not any(cell.outputs or cell.execution_count for cell in cells)
    return [cell.source for cell in cells]


def said(output):
    return f"raised {output.ename}: {output.evalue}" if "ename" in output else output.get("text", "")


@pytest.fixture(scope="module")
def execute(tmp_path_factory):
    """Gives what each cell printed, or the name of what it raised. One kernel serves both notebooks."""
    folder = tmp_path_factory.mktemp("jupyter")
    manager = ThisPython(transport="ipc", ip=str(folder / "k"), connection_file=str(folder / "kernel.json"))
    client = NotebookClient(nbformat.v4.new_notebook(), manager, allow_errors=True, timeout=600)

    def run(*sources):
        client.nb.cells = list(map(new_code_cell, sources))
        cells = [client.execute_cell(cell, i) for i, cell in enumerate(client.nb.cells)]
        return ["".join(map(said, cell.outputs)) for cell in cells]

    with client.setup_kernel(cleanup_kc=True, cwd=str(ROOT), env=os.environ | {"IPYTHONDIR": str(folder)}):
        run("import torch; torch.compiler.set_stance('force_eager')")
        yield run


def test_grpo_trains_and_survives_an_interrupt_and_cells_that_run_again(execute, checkpoint):
    *setup, create, loop, compare = (cell.replace(tiny.SMOL, str(checkpoint("llama"))) for cell in code("grpo.ipynb"))
    loop = loop.replace("range(6)", "range(2)")
    moved = "print(int(state.optimizer[1].count), len(step.programs), state.params.norm.equal(params.norm))"
    *quiet, interrupted, again, after, _, fresh, shown = execute(
        *setup, create, INTERRUPTING, loop, loop, moved, create, moved, compare
    )
    assert "raised" not in "".join([*quiet, again, shown]), quiet
    assert "step 1 " in interrupted and "raised KeyboardInterrupt" in interrupted and "step 2 " not in interrupted
    assert "step 2 " in again and "step 3 " in again
    assert (after, fresh) == ("3 1 False\n", "0 1 True\n") and "after [" in shown


def test_the_tour_of_the_compiler_shows_what_it_says(execute):
    cells = code("compiler.ipynb")
    printed = "".join(execute(*cells, *cells[-3:-1]))
    assert "raised" not in printed, printed
    for text in (
        "= plait.rope_attention(",
        "its mask depends on the input",
        "check_exactness: ",
        "triton_rope_attention",
    ):
        assert text in printed
    assert printed.count("= aten.silu(x)") == printed.count("rms_norm -> wide_norm") == 2
