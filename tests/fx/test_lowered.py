import importlib.util
import re

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

import plait
from plait.fx import flops
from plait.fx.graph import inputs
from plait.fx.summary import flop, size
from tests import browser
from tests.browser import HOSTILE


@pytest.fixture(scope="module")
def show():
    with browser.chromium() as show:
        yield show


def network(layers, x):
    def layer(h, weight):
        return h + F.silu(F.linear(h, weight)), None

    return plait.scan(layer, x, layers)[0].square().sum()


def lower(depth=3, **options):
    step = plait.jit(plait.value_and_grad(network))
    return step.lower([torch.ones(8, 8) for _ in range(depth)], torch.ones(5, 8), **options)


def test_a_line_has_its_type_kernel_and_source_and_depth_changes_only_counts():
    at = network.__code__.co_firstlineno + 2
    assert f": float32[5, 8] = onednn_linear(carry, x, None, 1)  # test_lowered.py:{at}\n" in lower().text()
    deep, deeper = lower(20).text(), lower(30).text()
    assert "given layers.*: float32[8, 8] (x20)\n" in deep and deep.replace("20", "30") == deeper.replace("20", "30")


def test_sizes_that_vary_are_named_after_their_input():
    parts = plait.Microbatches([{"rows": torch.ones(n, 4)} for n in (3, 7)])
    step = plait.jit(plait.value_and_grad(lambda w, part: (part["rows"] * w).view(part["rows"].shape[0], 2, 2).sum()))
    assert re.search(
        r"float32\[n_rows, 2, 2\] = aten.view\(\w+, \[n_rows, 2, 2\]\)", step.lower(torch.ones(4), parts).text()
    )


@pytest.mark.parametrize("seed", range(3))
def test_the_backward_graph_computes_what_autograd_does(seed):
    def loss(params, x):
        a, b = (x @ params["w"]).exp().unbind(1)
        return (a * b.detach() + a.tanh() * params["s"] / b).sum()

    generator = torch.Generator().manual_seed(seed)
    w, s, x = (torch.randn(shape, generator=generator) for shape in ((3, 2), (4,), (4, 3)))
    lowered = plait.fx.jit(plait.value_and_grad(loss)).lower({"w": w, "s": s}, x)
    forward, back = (
        next(n.target.body for n in p.graph.nodes if hasattr(n.target, "body"))
        for p in (lowered.program, lowered.backward_program)
    )

    interpreter = torch.fx.Interpreter(torch.fx.GraphModule({}, forward), garbage_collect_values=False)
    interpreter.run(w, s, x)
    values = {node.name: value for node, value in interpreter.env.items()}
    values |= {"unbind[0]": values["unbind"][0], "unbind[1]": values["unbind"][1], "grad_sum_1": torch.ones(())}
    given = [values[node.meta["label"]] for node in inputs(back)]
    expected = torch.func.grad(loss)({"w": w, "s": s}, x)
    assert_close(torch.fx.Interpreter(torch.fx.GraphModule({}, back)).run(*given), list(expected.values()))


def test_there_is_no_backward_graph_without_a_gradient_or_with_a_write_in_place():
    x = torch.ones(3)
    assert plait.jit(lambda x: x * 2).lower(x).backward() == ""
    assert "left out" in plait.jit(plait.value_and_grad(lambda x: (x * 2).add_(1).sum())).lower(x).backward()


def test_flops_are_those_that_pytorch_counts_in_an_eager_run():
    def loss(params, x):
        return (network(params[:2], x @ params[2]) + torch.einsum("ab,cb->ac", x, x).sum()) * F.linear(
            x, params[3]
        ).sum()

    params, x = [torch.ones(shape) for shape in ((8, 8), (8, 8), (6, 8), (3, 6))], torch.ones(5, 6)
    with FlopCounterMode(display=False) as counter:
        plait.value_and_grad(loss)(params, x)
    work = flops.work(plait.jit(plait.value_and_grad(loss)).lower(params, x).program)
    assert sum(each.calls * (each.forward + each.backward) for each in work) == counter.get_total_flops()


def test_amounts_get_the_unit_that_fits():
    assert [*map(size, (0, 1023, 1536, 3 << 30))] == ["0 B", "1023 B", "1.5 KiB", "3 GiB"]
    assert [*map(flop, (999, 1000, 2.5e12))] == ["999 FLOP", "1 kFLOP", "2.5 TFLOP"]


def test_inductors_code_is_what_a_call_then_compiles_and_runs():
    from torch._inductor.utils import run_and_get_code

    def kernels(texts):
        return sorted(re.search(r"r'''.*'''", text, re.DOTALL)[0] for text in texts)

    step, x = plait.jit(plait.value_and_grad(lambda x: x.sin().sum())), torch.arange(6.0)
    code = step.lower(x).inductor()
    assert list(code) == ["gradient.part1.forward", "gradient.part1.backward"]
    result, built = run_and_get_code(step, x)
    assert_close(result, (x.sin().sum(), x.cos()))
    assert kernels(code.values()) == kernels(built)
    with pytest.raises(plait.PlaitError, match="only for the machine at hand"):
        step.lower(x, target="rocm:gfx000").inductor()


def test_the_page_draws_each_stage_and_tells_about_a_node(tmp_path, show):
    (path := tmp_path / "page.html").write_text(lower().html(), encoding="utf-8")
    with show(path) as page:
        titles = page.locator(".node .op")
        assert titles.all_text_contents() == ["carry", "x", "onednn_linear", "silu", "add", "return"]
        assert page.locator(".edge").count() == 6
        page.locator(".node.kernel").click()
        facts = page.locator("aside dd").all_inner_texts()
        assert {"float32[5, 8]", "640 FLOP, 3 times", "return h + F.silu(F.linear(h, weight)), None"} < set(facts)
        assert any("the batch-invariant kernel for float32 on cpu" in fact for fact in facts)

        page.get_by_role("button", name="whole").click()
        page.locator(".node.region").dblclick()
        assert "budgeted_scan ×3" in titles.all_text_contents()
        page.get_by_role("button", name="scan ×3").click()
        page.get_by_role("button", name="select_kernels").click()
        assert page.locator(".node:has(circle) .op").all_text_contents() == ["onednn_linear"]
        page.get_by_role("button", name="Diff").click()
        assert "= plait.linear(" in page.locator(".removed").last.inner_text()
        assert page.get_by_role("button", name="fuse_head").is_disabled()
        page.get_by_role("button", name="backward").click()
        assert "silu_backward" in titles.all_text_contents()
        page.get_by_role("button", name="Inductor").click()
        assert "on request" in page.locator("main").inner_text()


def test_a_notebook_shows_the_page_with_markup_in_a_source_line_or_a_name_as_text(tmp_path, show):
    line = f"return sum(xs.values()).exp()  # {HOSTILE}"
    (tmp_path / "cell.py").write_text(f"def f(xs):\n    {line}\n")
    spec = importlib.util.spec_from_file_location("cell", tmp_path / "cell.py")
    spec.loader.exec_module(cell := importlib.util.module_from_spec(spec))
    lowered = plait.jit(cell.f).lower({"<img src=x>": torch.ones(2)})
    assert repr(lowered).startswith("f for cpu on one rank")

    (path := tmp_path / "notebook.html").write_text(f"<meta charset=utf-8>{lowered._repr_html_()}", encoding="utf-8")
    with show(path) as page:
        frame = page.frame_locator("iframe")
        frame.locator(".node", has_text="exp").click()
        assert frame.locator(".source").text_content() == line
        assert frame.locator(".node .op").first.text_content() == "xs.<img src=x>"
