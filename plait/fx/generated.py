"""The code that Inductor generates for a program, without building or running any of it."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import SymInt, Tensor, fx

from plait.errors import PlaitError
from plait.fx.compile import compile_graph
from plait.fx.graph import Region
from plait.fx.program import Program
from plait.target import Target, default_device
from plait.torch_private import generated_code, size_at, without_data


def why_not(program: Program) -> str | None:
    """What keeps Inductor from generating this program's code here."""
    if program.target in (Target("cpu"), here := Target.of(default_device())):
        return None
    return f"Inductor generates code only for the machine at hand, which is {here}, not {program.target}."


def generated(program: Program) -> dict[str, str]:
    """For each part that goes to `torch.compile`, its code and that of its backward pass, by the part's place."""
    if reason := why_not(program):
        raise PlaitError(reason)
    device = torch.device("cpu") if program.target.backend == "cpu" else default_device()
    code: dict[str, str] = {}
    for name, node in _parts(compile_graph(program.graph), ""):
        with torch.inference_mode(False), torch.enable_grad():
            with without_data():
                args = [_example(source, device) for source in node.args]
            found = generated_code(node.target, args)
        code |= {f"{name}.{kind}": text for kind, text in found.items()}
    return code


def _parts(compiled: Any, within: str) -> Iterator[tuple[str, Any]]:
    calls = [node for node in compiled.__self__.graph.nodes if node.op == "call_function"]
    parts = [node for node in calls if getattr(node.target, "__module__", None) == compile_graph.__module__]
    for node in calls:
        if node in parts:
            yield f"{within}part{parts.index(node) + 1}", node
        elif isinstance(node.target, Region):
            yield from _parts(node.target.body, f"{within}{node.name}.")


def _example(node: fx.Node, device: torch.device) -> Any:
    """A leaf's length has no example, so it gets one that is neither 0 nor 1, which would be compiled in."""

    def size(value: Any) -> int:
        return size_at(value) or size_at(value, 1024)

    x = node.meta["val"]
    if not isinstance(x, Tensor):
        return size(x) if isinstance(x, SymInt) else x
    empty = torch.empty_strided([*map(size, x.shape)], [*map(size, x.stride())], dtype=x.dtype, device=device)
    return empty.requires_grad_(x.is_floating_point() and node.meta.get("learned", False))
