import pytest
import torch
import torch.nn.functional as F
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
        (lambda x: x.weight.sum(), torch.nn.Linear(2, 2), "plait.tree.node"),
        (lambda x: plait.value_and_grad(torch.sum)(x)[1].sum(), torch.ones(2), "cannot be nested"),
    ],
)
def test_mistakes_are_named(wrap, f, x, message):
    with pytest.raises(plait.PlaitError, match=message):
        wrap(plait.value_and_grad(f))(x)


def written_through_a_view(y):
    with torch.no_grad():
        buffer = torch.zeros(3)
    buffer[:2] += y[:2]
    with torch.no_grad():
        return buffer * 2


CONSTANT_FACTORS = {
    "a cast that returns its argument": torch.no_grad()(lambda y: y.float().mean()),
    "a broadcast that returns its arguments": torch.no_grad()(lambda y: F.mse_loss(y, torch.ones(3))),
    "scan": torch.no_grad()(lambda y: plait.scan(lambda c, k: (c * k, None), y, [y, y])[0]),
    "map_leaves": torch.no_grad()(lambda y: plait.map_leaves(torch.sin, [y, y])[1]),
    "a buffer with a history": written_through_a_view,
}


def interpreted(f, *args):
    return plait.jit(f).lower(*args).program.interpret()(*args)


@pytest.mark.parametrize("name", CONSTANT_FACTORS)
def test_no_grad_stops_the_gradient_of_what_it_computes_and_no_other(name):
    factor, w = CONSTANT_FACTORS[name], torch.randn(3)

    def loss(w):
        y = w * 2
        scale = factor(y)
        return (y * scale).sum()

    assert_close(interpreted(plait.value_and_grad(loss), w)[1], 2 * factor(w * 2).expand(3))


def test_a_detach_inside_one_of_pytorchs_functions_is_kept():
    def loss(w):
        torch.manual_seed(0)
        return F.gumbel_softmax(w, hard=True) @ torch.arange(3.0)

    w = torch.zeros(3)
    program = plait.jit(plait.value_and_grad(loss)).lower(w).program
    expected = torch.func.grad(loss)(w)
    torch.manual_seed(0)
    assert_close(program.interpret()(w)[1], expected)


def test_a_tensor_that_a_loss_only_casts_is_still_there_afterwards():
    shift = torch.randn(3)

    @torch.no_grad()
    def step(w, scale):
        return plait.value_and_grad(lambda w: (w * scale.float() + shift.float()).sum())(w)[1] + scale + shift

    scale = torch.randn(3)
    assert_close(plait.jit(step)(torch.randn(3), scale), 2 * scale + shift)


@both
def test_gradients_that_would_be_zeros_are_refused(wrap):
    step, x = wrap(plait.value_and_grad(lambda x: x.sum())), torch.ones(2)
    with torch.inference_mode(), pytest.raises(plait.PlaitError, match="inference mode"):
        step(x)
    step(x.clone().requires_grad_())  # so that the nested call traces nothing
    with pytest.raises(plait.PlaitError, match="cannot be nested"):
        plait.value_and_grad(lambda x: step(x)[0])(x)
    with pytest.raises(plait.PlaitError, match="grad_and_value"):
        torch.vmap(step)(x)


@both
def test_python_numbers_are_not_taken_from_the_first_micro_batch_alone(wrap):
    step = wrap(plait.value_and_grad(lambda w, x: ((w * x).sum(), x.shape[0]), has_aux=True))
    with pytest.raises(plait.PlaitError, match="Python number in aux"):
        step(torch.ones(()), plait.Microbatches([torch.ones(2), torch.ones(3)]))


def test_micro_batches_that_one_program_cannot_serve_are_refused():
    step = plait.jit(plait.value_and_grad(lambda w, x: (w * x).sum() * (1 if x.shape[0] > 3 else 2)))
    with pytest.raises(plait.PlaitError, match="cannot share one program"):
        step(torch.ones(()), plait.Microbatches([torch.ones(2), torch.ones(5)]))
    with pytest.raises(plait.PlaitError, match="not in structure, dtype or device"):
        step(torch.ones(()), plait.Microbatches([torch.ones(2), torch.ones(2).double()]))
