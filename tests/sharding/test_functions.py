"""Users' own functions, the collectives and resharding, on four real ranks. Each rank checks its own results."""

import itertools
import random
import time

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import plait
from plait import Mesh, ops, sharding, tree
from plait.fx import costs
from plait.sharding import collectives, regather, world
from tests import ranks

MESHES = Mesh(tp=4), Mesh(dp=2, tp=2), Mesh(dp=2, cp=2), Mesh(dp=4)
AXES = {
    "up": ("width", "mlp"),
    "bias": ("mlp",),
    "qkv": ("heads", "width"),
    "down": ("mlp", "width"),
    "scale": ("width",),
}


def weights():
    shapes = {
        "up": (6, 10),
        "bias": (10,),
        "qkv": (8, 6),
        "down": (10, 6),
        "scale": (6,),
    }  # none divides evenly everywhere
    return {
        name: torch.randn(shape, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
        for name, shape in shapes.items()
    }


def mlp(w, x):
    h = F.gelu(x @ w["up"] + w["bias"])
    h *= 2
    return ((h @ w["down"]) * w["scale"]).square().mean() + (w["up"] ** 2).sum()


def attention(w, x):
    q = F.linear(x, w["qkv"]).view(1, x.shape[0], 4, 2).transpose(1, 2)
    mixed = F.scaled_dot_product_attention(q, q.cos(), q.sin(), is_causal=True).transpose(1, 2).reshape(x.shape[0], 8)
    return (mixed @ w["qkv"]).softmax(-1)[:, 0].sum()


def no_rules(w, x):
    h = (x @ w["up"]).roll(1, 1).cumsum(0) * w["bias"] + x.sum() * w["bias"]
    return h.log_softmax(-1).max() + plait.sum_leaves(lambda leaf: leaf.norm(), w)


def functions_have_one_processs_values_and_gradients():
    generator = torch.Generator().manual_seed(1)
    parts = [torch.randn(rows, 6, generator=generator, dtype=torch.float64) for rows in (5, 3, 8)]
    for f, mesh in itertools.product([mlp, attention, no_rules], MESHES):

        def step(w, batch, f=f):
            value, grads = plait.value_and_grad(f)(w, batch)
            return tree.map(lambda p, g: p - 0.1 * g, w, grads), value

        for batch in plait.Microbatches(parts), parts[0]:
            compiled = plait.jit(step, donate="w", pipeline=plait.passes.default()[:-1])
            new, value = compiled(plait.shard(weights(), mesh, AXES), batch)
            assert_close((plait.gather(new), value), step(weights(), batch), msg=lambda text: f"{f} {mesh} {text}")  # noqa: B023


def the_all_reduce_has_the_fixed_trees_bits_at_any_size():
    group = Mesh(tp=4).everyone
    for size, terms in itertools.product([1, 7, 100_003], [1, 3]):  # the last is reduced in two hops
        each = torch.randn(4, 2, size * terms, generator=torch.Generator().manual_seed(size))
        (total,) = collectives.AllReduce(group, terms=terms)([each[group.index]])
        assert torch.equal(total, ops.pairwise(torch.add, [term for x in each for term in x.chunk(terms, -1)]))
    (stock,) = collectives.AllReduce(group, exact=False)([each[group.index]])
    assert_close(stock, each.sum(0))


def any_layout_moves_to_any_other():
    rng = random.Random(0)
    names = [None, "mlp", "vocabulary", sharding.Axis("kv_heads", 3)]
    for _ in range(40):
        shape, dim = (rng.choice([3, 6, 300]), rng.choice([3, 6])), rng.randrange(2)
        whole = torch.arange(float(shape[0] * shape[1])).view(shape)
        axes = [tuple(rng.choice(names) if i == dim else None for i in range(2)) for _ in "ab"]
        source, wanted = (sharding.layout(rng.choice(MESHES), shape, each, rng.random() < 0.5) for each in axes)
        (moved,) = sharding.reshard([source.hold(whole[source.box()].clone())], [wanted])
        assert torch.equal(tree.tensors(moved)[0], whole[wanted.box()])
        assert torch.equal(plait.gather(moved), whole)


def gathered_weights_are_freed_before_the_backward_pass_and_the_traffic_is_as_computed():
    from torch.multiprocessing.reductions import StorageWeakRef

    mesh, storages, mark, most = Mesh(dp=4), [], regather.mark, [0]
    layers = plait.shard([torch.eye(256)] * 6, mesh, [("width", "width")] * 6)

    def watch(gathered, launch):
        storages.extend(StorageWeakRef(x.untyped_storage()) for x in gathered)
        most[0] = max(most[0], sum(not each.expired() for each in storages))
        mark(gathered, launch)

    def loss(layers, x):
        return plait.scan(lambda x, w: (F.linear(x, w).sin(), None), x, layers)[0].sum()

    def written():
        return int(dict(line.split() for line in open("/proc/self/io"))["wchar:"])  # noqa: PTH123

    step, batch = plait.jit(plait.value_and_grad(loss)), plait.Microbatches([torch.ones(2, 256)] * 4)
    step(layers, batch)
    regather.mark, before = watch, written()
    step(layers, batch)
    regather.mark, sent = mark, written() - before
    assert len(storages) == 6 and most[0] <= 2
    assert sent == pytest.approx(
        sum(each.calls * each.bytes for each in costs.traffic(step.lower(layers, batch).program)), rel=0.02
    )


def a_rank_that_never_comes_is_named_on_all_and_new_links_work():
    everyone, old = Mesh(dp=4).everyone, world.current()
    everyone.exchange(None)
    old.timeout = 3 / world.STALL_FACTOR
    while everyone.index == 2 and not old.pulse.failure:
        time.sleep(0.1)
    with pytest.raises(world.LinkError, match=r"rank 2 on .* has held a collective up for 3 s"):
        collectives.AllReduce(everyone)([torch.ones(3)])
    world.meet(old.root, old.rank, old.size)
    assert collectives.AllReduce(everyone)([torch.ones(3)])[0].tolist() == [4, 4, 4]


def an_error_between_collectives_reaches_all_and_gives_none_a_sum():
    everyone, old = Mesh(dp=4).everyone, world.current()
    everyone.exchange(None)
    old.timeout = 2

    def work():
        if everyone.index == 3:
            raise plait.PlaitError("Mine alone.")
        collectives.AllReduce(everyone)([torch.ones(world.SLOT // 4)])  # as large as an exchange's first round
        raise AssertionError("a sum came back")

    with pytest.raises(world.LinkError, match="rank 3 has failed: Mine alone"):
        everyone.together(work)
    world.meet(old.root, old.rank, old.size)


CHECKS = [
    functions_have_one_processs_values_and_gradients,
    the_all_reduce_has_the_fixed_trees_bits_at_any_size,
    any_layout_moves_to_any_other,
    gathered_weights_are_freed_before_the_backward_pass_and_the_traffic_is_as_computed,
    a_rank_that_never_comes_is_named_on_all_and_new_links_work,
    an_error_between_collectives_reaches_all_and_gives_none_a_sum,
]


def run_checks():
    with torch.compiler.set_stance("force_eager"):
        return [check() or check.__name__ for check in CHECKS]


def test_every_check_holds_on_every_rank():
    assert ranks.run(4, run_checks) == [[check.__name__ for check in CHECKS]] * 4
