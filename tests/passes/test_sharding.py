"""What the sharding passes make of a graph, on meshes that have no processes."""

from collections import Counter

import pytest
import torch
import torch.nn.functional as F
from torch._subclasses import FakeTensorMode

import plait
from plait import Mesh, PlaitError, models, optim, passes, rl, tree
from plait.fx import costs
from plait.fx.graph import inputs
from plait.fx.loops import Scan
from plait.fx.spread import BudgetedScan, Prefetch
from plait.rollout.decode import PAGE_SIZE, Segment, decode, make_tick
from plait.sharding.collectives import Reduction, Start, Wait, collective_of
from tests import grpo

OPTIMIZER = optim.chain(optim.clip_by_global_norm(1.0), optim.adamw(1e-3))
# Qwen3-8B, cut to 4 layers.
CONFIG = models.Config(151_936, 4096, 4, 32, 8, 128, 12_288, 1e-6, (0.1,) * 64, 1.0, 4096, False, True, frozenset())
MODEL = models.Model(CONFIG, torch.bfloat16)


def fake_params():
    specs, structure = tree.flatten(models.specs(CONFIG))
    return tree.unflatten([torch.empty(spec.shape) for spec in specs], structure)


def lower_update(mesh, **options):
    with FakeTensorMode():
        state = rl.State.create(fake_params(), OPTIMIZER)
    groups = grpo.groups(0)
    batch = rl.pack(groups, rl.advantages(grpo.rewards(groups)), device="cpu")
    update = plait.jit(rl.grpo_step(rl.Objective(MODEL), OPTIMIZER), donate="state", pipeline=passes.default(**options))
    return update.lower(state, batch, mesh=mesh, target="rocm:gfx942")


def layer(program):
    (loop,) = (node.target for node in program.nodes() if type(node.target) in (Scan, BudgetedScan))
    return loop


def collectives(nodes):
    return Counter((each.__name__, each.group.name) for node in nodes if (each := collective_of(node.target)))


@pytest.fixture(scope="module")
def large():
    return lower_update(Mesh(dp=4, cp=2, tp=8), strict=True)


def test_a_layers_forward_pass_has_two_reductions_around_which_the_norms_are_scattered(large):
    body = layer(large.program).body
    assert collectives(body.nodes) == {("reduce_scatter", "tp"): 2, ("all_gather", "tp"): 2, ("all_gather", "cp"): 1}
    assert "reduce_scatter" in large.diff("shard") and "all_reduce" in large.diff("shard")


def test_decode_has_two_all_reduces_in_a_layer_and_no_logit_crosses_ranks():
    with FakeTensorMode():
        params = MODEL.cast(fake_params())
        cache = [
            plait.ops.Cache(*(torch.empty(9, PAGE_SIZE, 8, 128, dtype=torch.bfloat16) for _ in "kv")) for _ in range(4)
        ]
    axes = {"cache": tree.map(lambda _: (None, None, "kv_heads", None), cache)}
    tick = make_tick([Segment([3], 5, [1], (1.0, 0.5))] * 7)
    compiled = plait.jit(lambda params, cache, tick: decode(MODEL, params, cache, tick), donate="cache", atomic=False)
    program = compiled.lower(params, cache, tick, mesh=Mesh(tp=4), axes=axes, target="cuda:sm_90").program
    assert collectives(layer(program).body.nodes) == {("all_reduce", "tp"): 2}
    assert max(costs.nbytes(each.node) for each in costs.traffic(program)) == 7 * 4096 * 2


def test_no_result_of_a_collective_in_training_has_the_vocabulary_beside_the_tokens(large):
    sizes = [x.shape for node in large.program.nodes() if collective_of(node.target) for x in node.meta["val"]]
    widths = {shape[1:].numel() for shape in sizes if shape and not isinstance(shape[0], int)}
    assert 24 * 4 in widths and max(widths) == 4096


def test_each_of_64_ranks_holds_a_64th_of_the_state(large):
    count = sum(torch.Size(spec.shape).numel() for spec in tree.flatten(models.specs(CONFIG))[0])
    memory = costs.memory(large.program)
    assert memory.arguments == pytest.approx(12 * count / 64, rel=0.01)
    assert memory.gradients == pytest.approx(4 * count / 64, rel=0.01)
    assert "commit" in large.text() and not any(
        node.target == "copy_" and costs.nbytes(node.args[0]) > 8 for node in large.program.nodes()
    )


def test_a_layers_weights_travel_merged_in_its_dtype_and_one_layer_ahead(large):
    before, merged = (collectives(layer(large.stages[name]).body.nodes) for name in ("shard", "merge_collectives"))
    assert (before["all_gather", "dp×cp"], merged["all_gather", "dp×cp"]) == (11, 1)
    (ahead,) = (node.target for node in large.program.nodes() if isinstance(node.target, Prefetch))
    (start,) = (node for node in ahead.body.nodes if isinstance(node.target, Start))
    assert {x.dtype for x in start.meta["val"]} == {torch.bfloat16}


def test_the_queries_are_projected_while_keys_and_values_travel(large):
    nodes = list(layer(large.stages["overlap_collectives"]).body.nodes)
    (start,), (wait,) = ([i for i, node in enumerate(nodes) if isinstance(node.target, kind)] for kind in (Start, Wait))
    assert [node.target for node in nodes[start + 1 : wait]] == [plait.ops.linear]


def test_as_few_layers_are_computed_again_as_the_budget_allows(large):
    loop = layer(large.program)
    elements, carried = 1024 * 4096, 1024 * 4096 * 2  # 16,384 tokens, dealt to 16 ranks
    trip = loop.fixed + loop.scaled * elements
    # Worked on paper, in bfloat16 per token of a cp rank: both norms' inputs are an 8th of 4096 each and their outputs
    # 4096 each; q and attention's output 512 each; k 128, and k and v of twice the tokens; and 4 times the MLP's 1536.
    assert trip == pytest.approx(8192 * 2 * (2 * 512 + 2 * 4096 + 2 * 512 + 128 + 4 * 128 + 4 * 1536), rel=0.01)
    for budget, repeated in (4 * trip, 0), (3.5 * trip, 1), (2.5 * trip, 2), (0, 4):
        assert BudgetedScan(None, 4, budget, loop.fixed, loop.scaled, None).repeated(elements, carried) == repeated


def test_native_numerics_take_the_vendors_all_reduce():
    program = lower_update(Mesh(tp=2), exact=False).program
    reductions = [each for node in program.nodes() if isinstance(each := collective_of(node.target), Reduction)]
    assert {getattr(each, "exact", None) for each in reductions} == {False, None}
    assert not any("linear_terms" in str(node.target) for node in program.nodes())


def test_a_mesh_that_does_not_fit_the_model_is_refused_with_those_that_would():
    with pytest.raises(PlaitError, match=r"takes tp 1 or 2 or 4 or 8.*\n.*would fit: dp 6, dp 3 × tp 2\."):
        lower_update(Mesh(tp=6))


def lower_mlp(f, *axes):
    weights = [torch.empty(8, 8), torch.empty(8, 8)]
    return plait.jit(f).lower(weights, torch.empty(3, 8), mesh=Mesh(tp=2), axes={"w": list(axes)})


def test_a_users_own_mlp_gets_one_all_reduce():
    lowered = lower_mlp(lambda w, x: F.gelu(x @ w[0]) @ w[1], ("width", "mlp"), ("mlp", "width"))
    assert collectives(lowered.program.nodes()) == {("all_reduce", "tp"): 1}
    assert [tuple(node.meta["val"].shape) for node in inputs(lowered.program.graph)] == [(8, 4), (4, 8), (3, 8)]


def test_an_op_without_a_rule_gets_whole_operands_and_a_note():
    text = lower_mlp(lambda w, x: (x @ w[0]).roll(1, 1), ("width", "mlp"), None).text()
    assert "aten.roll.default has no sharding rule" in text and "all_gather(" in text


@pytest.mark.parametrize(
    ("f", "message"),
    [
        (lambda w, x: w[0] + w[1], "split along different dimensions"),
        (lambda w, x: F.dropout(x @ w[0]), "other random numbers"),
        (lambda w, x: (x @ w[0]).index_fill_(1, torch.tensor([0]), 0.0), "writes in place"),
    ],
)
def test_what_cannot_be_sharded_is_refused_with_its_line(f, message):
    with pytest.raises(PlaitError, match=rf"test_sharding.py:{f.__code__.co_firstlineno}: .*{message}"):
        lower_mlp(f, ("width", "mlp"), ("mlp", "width"))


def test_sharded_tensors_outside_a_compiled_function_or_without_processes_get_a_message():
    with pytest.raises(PlaitError, match="takes 2 processes, and there are 1"):
        plait.shard([torch.ones(4)], Mesh(tp=2), [("mlp",)])
    part = plait.sharding.layout(Mesh(tp=2), (4,), ("mlp",)).hold(torch.ones(2))
    with pytest.raises(PlaitError, match="argument of a compiled function"):
        torch.exp(part)
