import pytest
import torch

from plait import ops
from plait.ops.library import types_only


@pytest.mark.parametrize("learned", range(3))
@pytest.mark.parametrize("paged", [False, True])
def test_a_trace_gets_the_type_of_attentions_reference_without_running_it(paged, learned):
    segments, shape = torch.tensor([[0, 5, 0]]), (2, 16, 2, 4) if paged else (5, 2, 4)
    q, k, v = inputs = [torch.randn(6, 5, 4).transpose(0, 1), torch.randn(shape), torch.randn(shape)]
    inputs[learned].requires_grad_()
    op, places = (ops.paged_attention, torch.tensor([[1]])) if paged else (ops.attention, torch.tensor([0]))
    real = op(q.bfloat16(), k, v, segments, places)
    with types_only(True):
        typed = op(q.bfloat16(), k, v, segments, places)
    assert (typed.shape, typed.dtype, typed.requires_grad) == (real.shape, real.dtype, real.requires_grad)
    assert not torch.equal(typed, real) and torch.equal(op(q.bfloat16(), k, v, segments, places), real)
