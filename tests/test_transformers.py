"""An unmodified `transformers` model, all the way through Inductor."""

import torch
from torch.testing import assert_close

import plait
from tests import tiny
from tests.passes.test_spelling import language_model


def test_a_transformers_model_compiles_for_changing_shapes():
    loss, params = language_model("qwen3", num_hidden_layers=1)
    jitted = plait.jit(plait.value_and_grad(loss))
    for shape, stance in [((2, 6), "force_eager"), ((3, 9), "default"), ((4, 70), "fail_on_recompile")]:
        args = params, torch.randint(tiny.VOCABULARY, shape), {"use_cache": False}
        with torch.compiler.set_stance(stance):
            actual = jitted(*args)
        assert_close(actual[::-1], torch.func.grad_and_value(loss)(*args), rtol=1e-4, atol=1e-5)
    assert len(jitted.programs) == 2 and "= cpu_rope_attention(" in jitted.lower(*args).text()
