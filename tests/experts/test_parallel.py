"""Expert parallelism against one process, on real ranks; and the graphs that its passes leave."""

import functools
import re

import pytest
import torch

import plait
from plait import Mesh, PlaitError, models, ops, rl, rollout
from plait.rollout.decode import Segment, decode, halves, make_tick
from tests import grpo, ranks
from tests.experts import hard

# The trainer's mesh, the sampler's, and whether batches go in halves.
CASES = {
    "ep 4": (Mesh(ep=4), None, False),
    "ep 4, halves": (Mesh(ep=4), None, True),
    "ep 2 × dp 2": (Mesh(ep=2, dp=2), None, False),
    "ep 2 × tp 2, halves": (Mesh(ep=2, tp=2), Mesh(ep=2, tp=2), True),
}
each_case = pytest.mark.parametrize("name", CASES)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return hard.save(tmp_path_factory.mktemp("hard"))


@pytest.fixture(scope="module")
def outcomes(folder):
    """One process's results, and by case each rank's. One set of processes serves all cases."""
    alone = hard.attempt(folder, None, Mesh(), Mesh(), False)
    results = ranks.run(4, hard.attempt_all, folder, alone[0], list(CASES.values()))
    return alone, dict(zip(CASES, zip(*results, strict=True), strict=True))


@each_case
def test_sampler_and_trainer_have_one_processs_bits(outcomes, name):
    (groups, _), each = outcomes
    tokens = sum(len(completion.ids) for group in groups for completion in group.completions)
    for theirs, steps in each[name]:
        assert theirs == groups
        assert [(m["logprob_compared"], m["logprob_mismatch"]) for m, _ in steps] == [(tokens, 0), (1, 0)]


@each_case
def test_raw_gradients_are_one_processs_and_exactly_zero_for_an_idle_expert(outcomes, name):
    (_, steps), each = outcomes
    for _, theirs in each[name]:
        for (_, expected), (_, grads) in zip(steps, theirs, strict=True):
            grpo.assert_same_gradients(grads, expected, 1e-5)
            for stack in ("gate_up_proj", "down_proj"):
                assert grads[f"model.layers.1.mlp.experts.{stack}"].flatten(1).any(1).tolist() == [1, 1] + [0] * 6
        assert torch.equal(theirs[1][0]["expert_rows"], steps[1][0]["expert_rows"])  # padding is not counted


def lowered(folder, what, mesh, overlap, dtype=None):
    pytest.importorskip("triton")
    model, params = models.load(folder, device="cpu", dtype=dtype)
    if what == "update":
        groups = grpo.groups(0)
        batch = rl.pack(groups, rl.advantages(grpo.rewards(groups)), device="cpu", mesh=mesh, overlap=overlap)
        return plait.jit(plait.value_and_grad(rl.Objective(model), has_aux=True)).lower(
            params, batch, mesh=mesh, target="cuda:sm_90"
        )
    work = [Segment(range(40), 0, [1, 2, 3], (1.0, 0.5))]
    cache = [ops.Cache(*(torch.empty(4, 16, 2, 16, dtype=model.dtype) for _ in "kv")) for _ in params.layers]
    tick = tuple(map(make_tick, halves(work))) if overlap else make_tick(work)
    return plait.jit(functools.partial(decode, model)).lower(params, cache, tick, mesh=mesh, target="cuda:sm_90")


@pytest.mark.parametrize(("what", "mesh"), [("update", Mesh(ep=2)), ("prefill", Mesh(ep=2))], ids=str)
def test_the_other_half_computes_between_each_all_to_all_and_its_wait(folder, what, mesh):
    stages = lowered(folder, what, mesh, overlap=True, dtype=torch.bfloat16)
    text = stages.text()
    assert "two loops over the same experts are one" in text and "= all_to_all" not in text
    spans = re.findall(r"(?=\b(\w+) = start_all_to_all_(\w+)\((.*?)= wait\(\1\))", text, re.DOTALL)
    assert [kind for _, kind, _ in spans] == ["dispatch", "dispatch", "combine", "combine"]
    for (_, _, between), kernel in zip(spans, ["linear", "grouped_linear", "grouped_linear", "unpermute"], strict=True):
        assert f"_{kernel}(" in between

    def calls(stage):
        return sorted(
            str(x.target) for x in stages.stages[stage].nodes() if getattr(x.target, "namespace", "") == "plait"
        )

    assert calls("fuse_maps") == calls("pair_halves") and calls("merge_collectives") == calls("overlap_collectives")
    weights = [node.args[1] for node in stages.stages["pair_halves"].nodes() if node.target is ops.grouped_linear]
    assert (len(weights), len(set(weights))) == (4, 2)  # both halves read one cast


def test_without_halves_the_rows_travel_once_each_way(folder):
    text = lowered(folder, "update", Mesh(ep=4), overlap=False).text()
    assert re.findall(r"= (\w*all_to_all\w*)\(", text) == ["all_to_all_dispatch", "all_to_all_combine"]
    assert "float32[2, 64, 48]{0: ep}" in text  # two of the eight experts


def test_a_loop_that_starts_from_the_others_result_is_left_alone(folder):
    model, params = models.load(folder, device="cpu")

    def twice(params, x):
        def block(x, layer):
            return models.decoder.mix(model.config, layer.mixture, x)[0], None

        return plait.scan(block, plait.scan(block, x, params.layers)[0] * 2, params.layers)[0]

    assert "two loops" not in plait.jit(twice).lower(params, torch.ones(5, 48), mesh=Mesh(ep=2)).text()


def test_mixing_an_experts_rows_is_refused_by_its_line(folder):
    def f(params, x):
        places, _ = ops.sort_slots(ops.choose_experts(x, 2), 8)
        return ops.permute(x @ params.layers[0].mixture.router, places).cumsum(0)

    with pytest.raises(PlaitError, match=r"cumsum.*test_parallel.py.*an expert's rows"):
        plait.jit(f).lower(models.load(folder)[1], torch.ones(5, 8), mesh=Mesh(ep=2))


def test_a_mesh_that_does_not_fit_the_experts_is_refused(folder, checkpoint):
    with pytest.raises(PlaitError, match=r"no experts to spread over ep 2\. Use dp 2"):
        models.load(checkpoint("qwen3"), mesh=Mesh(ep=2))
    with pytest.raises(PlaitError, match="16 ranks of ep × tp needs an expert, and there are 8"):
        models.load(folder, mesh=Mesh(ep=8, tp=2))


def test_halves_are_the_default_only_where_rows_leave_their_machine(monkeypatch):
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "4")
    assert [mesh.overlaps() for mesh in (Mesh(ep=4), Mesh(dp=2, ep=4), Mesh(ep=8), Mesh(ep=4, tp=2))] == [0, 0, 1, 1]
    assert Mesh(ep=2).overlaps(True) and not Mesh(ep=8).overlaps(False) and not Mesh(dp=2).overlaps(True)


def test_halves_are_about_equal_and_hold_every_token_once():
    completions = [rollout.Completion([i] * 50, [0.0] * 50, "length", 1) for i in range(8)]
    groups = [rollout.Group((9,) * 25, completions, rollout.Sampling())] * 4
    batch = rl.pack(groups, [[1.0] * 8] * 4, token_budget=800, device="cpu", mesh=Mesh(ep=2), overlap=True)
    assert [[len(half.targets) for half in pair] for pair in batch] == [[200, 200]] * 4
    assert torch.cat([half.targets for pair in batch for half in pair]).bincount().tolist() == [200] * 8
