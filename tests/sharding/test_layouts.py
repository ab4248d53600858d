"""Every layout against one process, on real ranks.

Unless COMPILE_LAYOUTS is set, all but one run the sharded graph without Inductor, which is quick. The MLPs are whole
vectors wide, so that eager `silu` has the same bits everywhere.
"""

import functools
import os

import pytest
from torch.testing import assert_close

from plait import Mesh, rollout
from tests import grpo, ranks, tiny
from tests.sharding import layouts
from tests.sharding.layouts import Case

MODELS = {
    # 2 KV heads for up to 4 ranks, QK-norm, and a vocabulary of 3 leaves, the last of them short.
    "qwen3": ("qwen3", {"num_attention_heads": 8, "intermediate_size": 256}),
    # Tied, with a bias on every projection, and with 6 leaves, of which 2 ranks get no whole subtree.
    "llama": ("llama-biased", {"tie_word_embeddings": True, "intermediate_size": 192}),
}
CUT = rollout.Sampling(13, 0.8, top_k=150, top_p=0.9)
CASES = {
    "tp 2": Case("qwen3", Mesh(tp=2), Mesh(tp=2), compiled=True, activation_bytes=0),
    "tp 2, tied": Case("llama", Mesh(tp=2), Mesh(dp=2)),
    "dp 2": Case("llama", Mesh(dp=2), Mesh(tp=2)),
    "cp 2": Case("qwen3", Mesh(cp=2), Mesh(cp=2)),
    "tp 4": Case("qwen3", Mesh(tp=4), Mesh(tp=4)),
    "tp 2 × cp 2": Case("qwen3", Mesh(tp=2, cp=2), Mesh(tp=2, cp=2), activation_bytes=0),
    "tp 2 × dp 2, top-p": Case("qwen3", Mesh(tp=2, dp=2), Mesh(tp=2, dp=2), sampling=CUT),
    "cp 2 × dp 2": Case("llama", Mesh(cp=2, dp=2), Mesh(dp=4), activation_bytes=0),
}
if os.environ.get("COMPILE_LAYOUTS"):
    CASES = {name: case._replace(compiled=True) for name, case in CASES.items()}
each_case = pytest.mark.parametrize("name", CASES)


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    """`outcomes(name)` gives one process's results, and each rank's. One set of processes serves all of a size."""
    root = tmp_path_factory.mktemp("layouts")
    folders = {name: tiny.save(family, root / name, **options) for name, (family, options) in MODELS.items()}

    @functools.cache
    def on(count):
        names = [name for name, case in CASES.items() if case.mesh.size == count]
        try:
            results = ranks.run(count, layouts.attempt_all, folders, [CASES[name] for name in names])
        except AssertionError:
            return {}  # so that the other tests fail at once
        return dict(zip(names, zip(*results, strict=True), strict=True))

    alone = functools.cache(lambda case: layouts.attempt(folders[case.model], case))
    return lambda name: (
        alone(CASES[name]._replace(mesh=Mesh(), sampler=Mesh(), activation_bytes=None)),
        on(CASES[name].mesh.size)[name],
    )


@each_case
def test_a_seed_draws_the_same_samples_with_the_same_bits(outcomes, name):
    (groups, _, _), each = outcomes(name)
    assert len({len(completion.ids) for group in groups for completion in group.completions}) > 2
    assert all(theirs == groups for theirs, _, _ in each)


@each_case
def test_the_trainer_has_the_samplers_bits(outcomes, name):
    (groups, _, _), each = outcomes(name)
    tokens = sum(len(completion.ids) for group in groups for completion in group.completions)
    for _, (sampled, _, awkward), _ in each:
        assert (sampled[0]["logprob_compared"], sampled[0]["logprob_mismatch"]) == (tokens, 0)
        assert (awkward[0]["logprob_compared"], awkward[0]["logprob_mismatch"]) == (1, 0)


@each_case
def test_raw_gradients_their_norm_and_the_clipped_step_are_one_processs(outcomes, name):
    (_, steps, _), each = outcomes(name)
    for i, (metrics, raw, new) in enumerate(steps):
        assert metrics["grad_norm"] > layouts.CLIP and metrics["kl"] > 0
        assert all(theirs[i][0] == each[0][1][i][0] for _, theirs, _ in each)
        for _, theirs, _ in each:
            assert theirs[i][0] == pytest.approx(metrics, rel=1e-5, abs=1e-7)
            grpo.assert_same_gradients(theirs[i][1], raw, 1e-5)
            assert_close(theirs[i][2], new, rtol=0, atol=2e-7)


@pytest.mark.parametrize("name", ["dp 2", "cp 2 × dp 2"])
def test_each_rank_holds_its_share_of_the_state(outcomes, name):
    (_, _, whole), each = outcomes(name)
    assert [size for _, _, size in each] == pytest.approx([whole / len(each)] * len(each), rel=0.01)
