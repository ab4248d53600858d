import dataclasses
import os
import subprocess
import sys
from unittest import TestCase

import pytest
import torch
from torch.testing import assert_close

import plait
from plait import tree


@tree.node
class Tokens(tree.Ragged):
    values: torch.Tensor
    weights: torch.Tensor


def test_pytrees_keywords_closures_and_constants_pass_through():
    shift = torch.randn(3)

    def f(inputs, scale=2, *, name="plain"):
        return {"sum": inputs["a"] * scale + inputs["b"][0] + shift, "name": name, "nothing": None, "same": inputs["a"]}

    inputs, jitted = {"a": torch.randn(3), "b": (torch.randn(3), "text")}, plait.jit(f)
    for args, kwargs in [((), {}), ((3,), {"name": "other"})]:
        actual, expected = jitted(inputs, *args, **kwargs), f(inputs, *args, **kwargs)
        assert actual.pop("name") == expected.pop("name")
        assert_close(actual, expected)
    shift.add_(1)
    assert_close(jitted(inputs)["sum"], f(inputs)["sum"])
    assert len(jitted.programs) == 2


def test_constants_that_compare_equal_are_told_apart():
    f = plait.jit(lambda x, k: x * k)
    assert [f.lower(torch.tensor([1]), k).text().count("float32") for k in (1, 1.0)] == [0, 1]
    assert [f(torch.tensor([1]), k).dtype for k in (1, 1.0)] == [torch.int64, torch.float32]
    assert [f(torch.tensor([1]), k).signbit() for k in (0.0, -0.0)] == [False, True]


def test_a_number_that_keeps_changing_is_pointed_out():
    f = plait.jit(lambda x, rate: x)
    with pytest.warns(UserWarning, match="compiled 8 times.*as tensors"):
        for step in range(9):
            f(torch.ones(2), 0.9**step)


def test_a_method_takes_its_instance():
    @dataclasses.dataclass(frozen=True)
    class Scale:
        factor: int

        @plait.jit
        def apply(self, x):
            return x * self.factor

    assert [Scale(factor).apply(torch.ones(())) for factor in (2, 3)] == [2, 3]


def test_a_number_made_from_a_size_may_be_negative():
    def f(tokens):
        shift = tokens.values.shape[0] - 10
        return plait.scan(lambda c, _: (c + shift, None), tokens.values, [None, None])[0]

    assert plait.jit(f)(Tokens(torch.zeros(3), torch.zeros(3))).tolist() == [-14] * 3


def test_a_size_that_changes_becomes_a_symbol_and_branches_on_it_stay_right():
    def f(x):
        return x.reshape(x.shape[0] * 2, 2).amax(1) if len(x.shape) == 2 and x.shape[0] < 10 else -x

    jitted = plait.jit(f)
    for rows, programs in [(3, 1), (4, 2), (7, 2), (3, 2), (12, 3), (20, 3)]:
        x = torch.randn(rows, 4)
        assert_close(jitted(x), f(x))
        assert len(jitted.programs) == programs


def test_ragged_nodes_compile_once_for_every_length():
    def f(tokens):
        total, _ = plait.scan(lambda c, k: (c + k * tokens.values.shape[0], None), tokens.values, [torch.ones(())] * 2)
        return (total * tokens.weights).sum() / total.shape[0]

    jitted = plait.jit(f)
    jitted(Tokens(torch.rand(5), torch.rand(5)))
    with torch.compiler.set_stance("fail_on_recompile"):
        for length in (2, 9, 4097, 70_000):
            tokens = Tokens(torch.rand(length), torch.rand(length))
            assert_close(jitted(tokens), f(tokens))


def test_strided_inputs_and_writes_to_inputs_behave_as_in_eager():
    def f(x, y):
        y.add_(1)
        y.data *= 2
        return x.contiguous().view(-1) * y[0]

    x, ours, theirs = torch.randn(3, 4).T, torch.zeros(2), torch.zeros(2)
    assert_close(plait.jit(f)(x, ours), f(x, theirs))
    assert_close(ours, theirs)


def test_detach_no_grad_and_nested_jit_keep_their_gradients():
    inner = plait.jit(lambda x: x.sin())

    def loss(w):
        with torch.no_grad():
            scale = (w * w).sum()
        return (inner(w) * scale + w.detach() * w + w.data.cos() * w).sum()

    w = torch.randn(5, requires_grad=True)
    (expected,) = torch.autograd.grad(loss(w), w)
    assert_close(plait.jit(plait.value_and_grad(loss))(w.detach())[1], expected)
    assert_close(torch.autograd.grad(plait.jit(loss)(w), w)[0], expected)


def test_functions_that_use_grad_and_vmap_match_eager():
    def loss(w, x):
        hidden, _ = plait.scan(lambda h, layer: (torch.tanh(layer @ h), None), x, [w, w.T.detach()])
        return hidden.square().sum()

    def per_example(w, xs):
        return torch.vmap(torch.func.grad(loss), in_dims=(None, 0))(w, xs)

    def penalty(w, xs):
        return per_example(w, xs).square().sum()

    w, xs = torch.randn(4, 4), torch.randn(3, 4)
    assert_close(plait.jit(per_example)(w, xs), per_example(w, xs))
    second_order = plait.jit(plait.value_and_grad(penalty))(w, xs)[1]
    assert_close(second_order, torch.func.grad(penalty)(w, xs), rtol=1e-4, atol=1e-4)
    assert_close(torch.func.grad(plait.jit(loss))(w, xs[0]), torch.func.grad(loss)(w, xs[0]))


class Doubling(torch.autograd.Function):
    @staticmethod
    def forward(x):
        return x.clone()

    @staticmethod
    def setup_context(ctx, inputs, output):
        pass

    @staticmethod
    def backward(ctx, grad):
        return 2 * grad


class Reversal(Doubling):
    @staticmethod
    def forward(x):
        return x


@pytest.mark.parametrize("transform", [plait.value_and_grad, torch.func.grad])
@pytest.mark.parametrize(("function", "name"), [(Doubling, "Doubling"), (Reversal, "")])
def test_a_custom_backward_is_refused_and_never_dropped(transform, function, name):
    with pytest.raises(plait.PlaitError, match=rf"custom backward of {name}.*test_jit\.py:\d+"):
        plait.jit(transform(lambda x: function.apply(x).sum()))(torch.ones(3))


def test_a_choice_on_a_value_is_refused_with_its_line():
    with pytest.raises(plait.PlaitError, match=r"depends on a tensor's value, at .*test_jit\.py:\d+"):
        plait.jit(lambda x: x if x.sum() > 0 else -x)(torch.ones(3))


@dataclasses.dataclass(frozen=True)
class Plain:
    x: torch.Tensor


@pytest.mark.parametrize(
    ("f", "message"),
    [
        (lambda x: x.requires_grad_().sum().backward(), r"backward\(\), at .*test_jit\.py:\d+"),
        (lambda x: torch.autograd.grad(x.requires_grad_().sum(), x), "torch.autograd.grad"),
        (lambda x: setattr(x, "data", x * 2), "assignment to .data"),
        (lambda x: torch.rand(2, generator=torch.Generator()), "torch.Generator"),
        (lambda x: x.numpy(), r"conversion to NumPy, at .*test_jit\.py:\d+"),
        (lambda x: torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,)), r"torch.cond, at .*test_jit\.py:\d+"),
        (lambda x: torch.while_loop(lambda x: x.sum() < 9, lambda x: (x + 1,), (x,)), "torch.while_loop, at"),
    ],
)
def test_what_a_trace_would_lose_is_refused(f, message):
    with pytest.raises(plait.PlaitError, match=message):
        plait.jit(f)(torch.ones(2, 2))


@torch.compiler.set_stance("force_eager")
def test_autocast_inside_the_function_gives_eagers_bits_and_around_it_is_refused():
    def loss(w, x):
        with torch.autocast("cpu"):
            hidden = torch.nn.functional.linear(x, w)
        return hidden.float().square().sum(), hidden

    f, args = plait.value_and_grad(loss, has_aux=True), (torch.randn(3, 4), torch.randn(2, 4))
    assert_close(plait.jit(f)(*args), f(*args), rtol=0, atol=0)
    assert f(*args)[0][1].dtype == torch.bfloat16 and not torch.is_autocast_enabled("cpu")
    with torch.autocast("cpu"), pytest.raises(plait.PlaitError, match="autocast around it"):
        plait.jit(f)(*args)


def test_a_compiled_function_is_traced_through_and_a_transform_has_the_callers_line():
    inner = torch.compile(lambda x: x.sin().sum())
    assert "aten.sin(x)" in plait.jit(lambda x: inner(x)).lower(torch.ones(2)).text()
    nodes = plait.jit(torch.func.grad(lambda x: x.sin().sum())).lower(torch.ones(2)).program.nodes()
    assert {node.meta["source"].rpartition(":")[0] for node in nodes if node.op == "call_function"} == {__file__}


@torch.compiler.set_stance("force_eager")
def test_tensors_within_a_returned_object_are_real_and_none_is_left_in_an_argument():
    class Box:
        def __init__(self, *items):
            self.items = list(items)

    shared = torch.ones(2)
    jitted = plait.jit(lambda x: (Box(Plain(x + 1), Box(x * 3, shared), "text"), -x))
    (first, negated), (second, _) = jitted(torch.ones(2)), jitted(torch.zeros(2))
    assert [box.items[0].x.tolist() for box in (first, second)] == [[2, 2], [1, 1]] and negated.tolist() == [-1, -1]
    assert first.items[1].items[0].tolist() == [3, 3] and first.items[1].items[1] is shared
    with pytest.raises(plait.PlaitError, match="takes a Box for a constant"):
        plait.jit(lambda box, x: box.items.append(x + 1))(Box(), torch.ones(2))


def test_mistakes_are_named():
    with pytest.raises(plait.PlaitError, match="tensors in a Plain"):
        plait.jit(lambda plain: plain.x)(Plain(torch.ones(2)))
    with pytest.raises(plait.PlaitError, match="Cannot donate 'stat'"):
        plait.jit(lambda state: state, donate="stat")
    with pytest.raises(plait.PlaitError, match="set is none of these"):
        plait.jit(lambda x: x)({1})
    with pytest.raises(plait.PlaitError, match="Unknown target 'cuda'"):
        plait.jit(lambda x: x).lower(torch.ones(2), target="cuda")
    with pytest.raises(plait.PlaitError, match="no stage 'shards'"):
        plait.jit(lambda x: x).lower(torch.ones(2)).text("shards")


def test_compiling_is_announced_once():
    @plait.jit
    def double(x):
        return x + x

    with TestCase().assertLogs("plait.fx") as logs:
        double(torch.ones(2)), double(torch.ones(2))
    assert [record.compiling for record in logs.records if "double" in record.getMessage()] == [True, False]


def test_a_second_process_reads_the_cache_on_disk():
    script = (
        f"import plait, torch; plait.jit(lambda x: x * {int.from_bytes(os.urandom(3))})(torch.ones(4));"
        "counts = torch._dynamo.utils.counters['inductor'];"
        "print(counts['fxgraph_cache_miss'], counts['fxgraph_cache_hit'])"
    )
    runs = [subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True) for _ in "ab"]
    assert [run.stdout.split() for run in runs] == [["1", "0"], ["0", "1"]]


def test_importing_plait_loads_no_torch():
    subprocess.run([sys.executable, "-c", "import plait, sys; assert 'torch' not in sys.modules"], check=True)
