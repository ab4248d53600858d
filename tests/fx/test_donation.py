import signal

import pytest
import torch
from torch.testing import assert_close

import plait
from plait import ops, tree

hooks = []


@torch.library.custom_op("plait_tests::hooked", mutates_args=())
def hooked(x: torch.Tensor) -> torch.Tensor:
    if hooks:
        hooks.pop(0)()
    return x.clone()


hooked.register_fake(torch.empty_like)


def new_state():
    return {"weights": [torch.randn(3, 4), torch.randn(5), torch.randn(4, 2)], "count": torch.tensor(0)}


@plait.jit(donate="state")
def step(state, old):
    """`old` may be the donated weights themselves."""
    rate = hooked(state["weights"][1]).mean()
    weights = plait.map_leaves(lambda w, o: hooked(w) * rate + o + old[0][0, 0], state["weights"], old)
    return state["weights"][0][1], {"weights": weights, "count": state["count"] + 1}


def test_the_result_takes_over_the_buffers_and_readers_of_the_old_values_still_get_them():
    state = new_state()
    before = tree.map(torch.clone, state)
    row, new = step(state, state["weights"])
    assert_close((row, new), step.f(before, before["weights"]))
    assert all(a is b for a, b in zip(tree.tensors(new), tree.tensors(state), strict=True))
    assert "copy_" in step.lower(state, state["weights"]).text().partition("= map(")[2].partition("return")[0]


def test_a_step_that_fails_leaves_the_old_state():
    state = new_state()
    before = tree.map(torch.clone, state)
    hooks.append(lambda: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        step(state, state["weights"])
    assert_close(state, before, rtol=0, atol=0)


def test_an_interrupt_in_the_commit_waits_until_the_state_is_whole():
    state = new_state()
    before = tree.map(torch.clone, state)
    hooks.extend([int, int, lambda: signal.raise_signal(signal.SIGINT)])  # after the first leaf is written
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            step(state, state["weights"])
    finally:
        signal.signal(signal.SIGINT, handler)
    assert_close(state, step.f(before, before["weights"])[1])


@pytest.mark.parametrize("strided", [False, True])
def test_leaves_may_swap_places(strided):
    def swap(state):
        return plait.map_leaves(lambda a, b: b, *state), plait.map_leaves(lambda a, b: a, *state)

    state = tuple([torch.randn(3, 3).T if strided else torch.randn(3, 3)] for _ in "ab")
    expected = tree.map(torch.clone, state)[::-1]
    plait.jit(swap, donate="state")(state)
    assert_close(state, expected)


def test_a_scratch_buffer_is_written_without_a_copy():
    def f(caches, x, slots):
        def layer(x, cache):
            cache = ops.store(cache, slots, x)
            return x + hooked(cache[0, 1]), cache

        x, caches = plait.scan(layer, x, caches)
        return caches, x * 2

    caches, x, slots = [torch.zeros(4096, 16, 2, 8) for _ in "ab"], torch.randn(2, 2, 8), torch.tensor([1, 40])
    jitted = plait.jit(f, donate="caches", atomic=False)
    expected = f(caches, x, slots)
    assert_close(jitted(caches, x, slots), expected)
    assert_close(caches, expected[0])
    with torch.profiler.profile(profile_memory=True) as profile:
        jitted(caches, x, slots)
    assert 0 < max(event.cpu_memory_usage for event in profile.events()) < caches[0].nbytes / 100


def test_a_buffer_that_cannot_be_written_is_refused_before_any_other_is():
    state = [torch.zeros(2), torch.zeros(1).expand(2)]
    with pytest.raises(plait.PlaitError, match="expanded tensor"):
        plait.jit(lambda state: [x + 1 for x in state], donate="state")(state)
    assert not state[0].any()


def test_mistakes_are_named():
    with pytest.raises(plait.PlaitError, match="no part of the result"):
        plait.jit(lambda state: state[:2], donate="state")(torch.ones(3))
    with pytest.raises(plait.PlaitError, match="same tensor twice"):
        plait.jit(lambda state: [state[0] + 1, state[1] + 2], donate="state")([torch.ones(3)] * 2)


def test_a_store_into_a_donated_column_copies_nothing_when_the_body_has_several_regions():
    def f(buffers, rows, x):
        def body(x, buffer):
            buffer = buffer.index_put((rows,), x)
            x, _ = plait.scan(lambda x, _: (x + 1, None), buffer[rows] * 2, [None])  # as a collective would stand here
            return x, buffer.index_put((rows + 2,), x)

        return plait.scan(body, x, buffers)[::-1]

    buffers, rows, x = [torch.zeros(1 << 16, 4) for _ in "ab"], torch.tensor([1, 2]), torch.ones(2, 4)
    expected, compiled = f(buffers, rows, x), plait.jit(f, donate="buffers", atomic=False)
    compiled(buffers, rows, x * 5)
    with torch.profiler.profile(profile_memory=True) as profile:
        result = compiled(buffers, rows, x)
    torch.testing.assert_close(result, expected)
    assert max(event.cpu_memory_usage for event in profile.events()) < buffers[0].nbytes
