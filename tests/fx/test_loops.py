import pytest
import torch
from torch._dynamo.utils import counters
from torch.testing import assert_close

import plait
from plait import tree


def interpreted(f, *args):
    """The tensors of `f`'s result, from its rewritten graph but without Inductor."""
    return plait.jit(f).lower(*args).program.interpret()(*tree.tensors(args))


def mlp(layers, x, scale):
    def block(h, layer):
        h = torch.tanh(h @ layer["w"]) * scale
        return h, {"mean": h.mean(), "kind": "block"}

    return plait.scan(block, x, layers)


def test_scan_is_the_loop_that_it_stands_for():
    layers, x, scale = [{"w": torch.randn(4, 4)} for _ in range(3)], torch.randn(2, 4), torch.rand(())
    h, means = x, []
    for layer in layers:
        h = torch.tanh(h @ layer["w"]) * scale
        means.append(h.mean())
    for out, ys in (mlp(layers, x, scale), plait.jit(mlp)(layers, x, scale)):
        assert_close([out, [y["mean"] for y in ys]], [h, means])
        assert [y["kind"] for y in ys] == ["block"] * 3


def test_depth_changes_neither_what_is_compiled_nor_the_dump():
    def work(depth):
        args = [{"w": torch.randn(4, 4)} for _ in range(depth)], torch.randn(2, 4), torch.rand(())
        step, before = plait.jit(plait.value_and_grad(lambda *args: mlp(*args)[0].sum())), counters["stats"].copy()
        step(*args)
        return counters["stats"] - before, len(step.lower(*args).text().splitlines())

    shallow = work(2)
    assert shallow[0]["unique_graphs"] == 3  # the sum, and the body with and without a learned carry
    assert work(30) == shallow


def test_a_tensor_is_scanned_along_its_leading_axis():
    def f(xs):
        return plait.scan(lambda total, x: (total + x, total + x), torch.zeros(2), xs)

    xs = torch.randn(5, 2)
    assert_close(interpreted(f, xs), [xs.sum(0), xs.cumsum(0)])
    assert_close(list(f(xs)), [xs.sum(0), xs.cumsum(0)])
    with pytest.raises(plait.PlaitError, match="can stack only tensors"):
        plait.scan(lambda count, _: (count + 1, count), 0, xs)


@pytest.mark.parametrize("start", [0.0, None])
def test_carries_and_items_that_change_type_match_eager(start):
    def f(xs):
        return plait.scan(lambda c, x: (x.sum(0) + (0 if c is None else c), x * 2), start, xs)

    xs = [torch.randn(rows, 3) for rows in (2, 2, 2, 5, 5)]
    assert_close(interpreted(f, xs), tree.tensors(f(xs)))


def test_scans_nest_and_an_empty_one_returns_its_carry():
    def f(x, grid):
        def row(c, ws):
            return plait.scan(lambda c, w: (c * w + x, None), c, ws)[0], None

        return plait.scan(row, plait.scan(row, x, [])[0], grid)[0]

    x, grid = torch.randn(3), [[torch.randn(3) for _ in range(2)] for _ in range(3)]
    assert_close(interpreted(f, x, grid), [f(x, grid)])


def test_a_tensor_that_escapes_its_loop_is_refused():
    def f(x):
        kept = []
        plait.scan(lambda c, _: (kept.append(c + 1) or c, None), x, [None, None])
        return kept[0]

    with pytest.raises(plait.PlaitError, match="used outside"):
        plait.jit(f)(torch.ones(2))


def test_leaves_of_any_shape_and_dtype_are_mapped_and_summed():
    def f(a, b, scale):
        return plait.map_leaves(lambda x, y: x * scale + y, a, b), plait.sum_leaves(lambda x: x.float().sum(), a)

    a = {
        "matrix": torch.randn(3, 4).T,
        "scalar": torch.randn(()),
        "wide": torch.randn(5).double(),
        "row": torch.randn(7),
    }
    b, scale = tree.map(torch.randn_like, a), torch.tensor(3.0)
    expected = {key: a[key] * 3 + b[key] for key in a}, sum(x.float().sum() for x in a.values())
    assert_close(plait.jit(f)(a, b, scale), expected)
    assert_close(f(a, b, scale), expected)


def test_a_size_that_a_body_has_read_may_be_read_again_after_it():
    def f(x):
        y, _ = plait.scan(lambda h, w: (torch.cat([h, h])[: h.shape[0]] * w, None), x, [torch.tensor(2.0)] * 2)
        return y.new_ones(y.shape[0]), y.reshape(y.shape[0], -1)

    compiled = plait.jit(f)
    with torch.compiler.set_stance("force_eager"):
        for rows in 3, 4, 5:  # from the second on, a symbol
            torch.testing.assert_close(compiled(torch.ones(rows, 4)), f(torch.ones(rows, 4)))
