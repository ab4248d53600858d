import pytest
import torch
from torch.testing import assert_close

import plait
from plait import optim, rl, tree


def applying(optimizer):
    return plait.jit(lambda state, grads: state.apply(optimizer, grads), donate="state")


def test_clipped_adamw_matches_torch():
    params = [torch.randn(3, 4), torch.randn(5), torch.randn(())]
    optimizer = optim.chain(optim.clip_by_global_norm(1.0), optim.adamw(0.01, weight_decay=0.1))
    state, step = rl.State.create(params, optimizer), applying(optimizer)
    theirs = torch.optim.AdamW([p.requires_grad_() for p in params], lr=0.01, weight_decay=0.1)
    for scale in (10.0, 0.01, 0.0, 1.0):
        for p in params:
            p.grad = torch.randn_like(p) * scale
        state = step(state, [p.grad.clone() for p in params])
        torch.nn.utils.clip_grad_norm_(params, 1.0)
        theirs.step()
        assert_close(state.params, params)


def test_whole_numbers_and_infinity_are_fine_as_settings():
    optimizer = optim.chain(optim.clip_by_global_norm(torch.inf), optim.adamw(1))
    state = rl.State.create([torch.zeros(2)], optimizer)
    optim.learning_rate(state.optimizer).fill_(0.5)
    assert_close(state.apply(optimizer, [torch.tensor([3.0, -4.0])]).params, [torch.tensor([-0.5, 0.5])])


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_a_tiny_rate_moves_a_weight_and_a_non_finite_gradient_moves_nothing(bad):
    optimizer = optim.adamw(1e-6)
    step = applying(optimizer)
    state = step(rl.State.create([torch.ones(4, dtype=torch.bfloat16)], optimizer), [torch.ones(4)])
    assert_close(state.params, [torch.full((4,), 1 - 1e-6)], rtol=0, atol=1e-7)
    before = tree.tensors(tree.map(torch.clone, state))
    assert_close(tree.tensors(step(state, [torch.tensor([1.0, bad, 1.0, 1.0])])), before, rtol=0, atol=0)


@pytest.mark.parametrize(("warmup", "end"), [(0, 0.0), (3, 0.0), (3, 0.1)])
@pytest.mark.parametrize("decay", ["constant", "linear", "cosine"])
def test_schedules_are_those_of_transformers(decay, warmup, end):
    import transformers

    name, options = {
        "constant": ("constant_with_warmup", {}),
        "linear": ("polynomial", {"lr_end": end}) if end else ("linear", {}),
        "cosine": ("cosine_with_min_lr", {"min_lr": end}) if end else ("cosine", {}),
    }[decay]
    optimizer, rate = (
        torch.optim.SGD([torch.zeros(1)], 0.5),
        optim.schedule(0.5, decay, warmup=warmup, steps=9, end=end),
    )
    theirs = transformers.get_scheduler(name, optimizer, warmup, 9, options)
    for done in range(10):
        assert rate(done) == pytest.approx(theirs.get_last_lr()[0])
        optimizer.step()
        theirs.step()
    assert rate(50) == rate(9)
