import pytest
import torch
from torch.testing import assert_close

import plait

both = pytest.mark.parametrize("wrap", [lambda f: f, plait.jit], ids=["eager", "jit"])


def loss(params, rows):
    out = torch.tanh(rows @ params["w"])
    return out.sum(), {"rows": out.new_ones(len(out.shape)).sum() * rows.shape[0] / 2, "peak": out.max()}


def merge(a, b):
    return {"peak": torch.maximum(a["peak"], b["peak"]), "rows": a["rows"] + b["rows"]}


@both
def test_micro_batches_add_up_to_the_whole_batch(wrap):
    step = wrap(plait.value_and_grad(loss, has_aux=True, merge=merge))
    params = {"w": torch.randn(4, 3), "unused": torch.randn(2)}
    for sizes in ([3, 5], [2, 9, 4], [6]):
        rows = torch.randn(sum(sizes), 4)
        grads, expected = torch.func.grad_and_value(loss, has_aux=True)(params, rows)
        assert_close(step(params, plait.Microbatches(rows.split(sizes))), (expected, grads))

    zeros = (torch.tensor(0.0), {"rows": torch.tensor(0.0), "peak": torch.tensor(0.0)})
    nothing = step(params, plait.Microbatches([], like=torch.randn(2, 4)))
    assert_close(nothing, (zeros, {key: torch.zeros_like(x) for key, x in params.items()}))
    assert len(getattr(step, "programs", [None])) == 1


@both
def test_only_the_chosen_argument_is_differentiated_even_if_it_is_passed_twice(wrap):
    x = torch.randn(3)
    value, grad = wrap(plait.value_and_grad(lambda a, b: (a * a * b).sum(), argnums=1))(x, x)
    assert_close((value, grad), ((x**3).sum(), x * x))
    assert x.grad is None and not x.requires_grad


@both
@pytest.mark.parametrize(
    ("f", "x", "message"),
    [
        (lambda x: x * 2, torch.ones(2), "returns a scalar"),
        (lambda x: (x.sum(), x), torch.ones(2), "returns a scalar"),
        (lambda x: x.sum(), torch.ones(2, dtype=torch.int64), "floating-point"),
        (lambda x: plait.value_and_grad(torch.sum)(x)[1].sum(), torch.ones(2), "cannot be nested"),
    ],
)
def test_mistakes_are_named(wrap, f, x, message):
    with pytest.raises(plait.PlaitError, match=message):
        wrap(plait.value_and_grad(f))(x)


def test_micro_batches_that_one_program_cannot_serve_are_refused():
    step = plait.jit(plait.value_and_grad(lambda w, x: (w * x).sum() * (1 if x.shape[0] > 3 else 2)))
    with pytest.raises(plait.PlaitError, match="cannot share one program"):
        step(torch.ones(()), plait.Microbatches([torch.ones(2), torch.ones(5)]))
    with pytest.raises(plait.PlaitError, match="not in structure, dtype or device"):
        step(torch.ones(()), plait.Microbatches([torch.ones(2), torch.ones(2).double()]))
