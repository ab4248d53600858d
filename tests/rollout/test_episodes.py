import dataclasses
import random
import threading
import time

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from plait import Mesh, PlaitError, models, rollout
from plait.rollout.protocol import EngineLost
from plait.rollout.runner import Runner
from tests import ranks, tiny
from tests.talk import Echo, Scripted

PROMPTS = [list(range(20, 20 + length)) for length in (40, 1, 17)]
OPTIONS = {"n": 3, "key": 5, "sampling": rollout.Sampling(90)}


def short_winded(folder, **options):
    model, params = models.load(folder, device="cpu", **options)
    return dataclasses.replace(model, stop_tokens=frozenset(range(60))), params


@pytest.fixture(scope="module")
def loaded(tmp_path_factory):
    """Without Inductor. The MLP is whole vectors wide, so eager `silu` is exact."""
    model, params = short_winded(tiny.save("qwen3", tmp_path_factory.mktemp("model"), intermediate_size=64))
    with torch.compiler.set_stance("force_eager"):
        yield rollout.engine(model, "embedded", cache_tokens=1024), params


@pytest.fixture(scope="module")
def expected(loaded):
    return played(*loaded)


def played(engine, params, environment=Echo):
    groups = rollout.Episodes(engine, environment).sample(params, PROMPTS, **OPTIONS)
    return [[dataclasses.replace(each, version=0) for each in group.completions] for group in groups]


def counting(patch):
    """A list that gets the number of tokens in each pass through the model."""
    counts, run = [], Runner.__call__

    def counted(self, work, *args):
        counts.append(sum(len(segment.tokens) for segment in work))
        return run(self, work, *args)

    patch.setattr(Runner, "__call__", counted)
    return counts


def least_tokens(groups):
    """Each prompt less its last token once, and for each episode that token and all its own but the last."""
    return sum(len(prompt) - 1 for prompt in PROMPTS) + sum(len(each.ids) for group in groups for each in group)


class Dawdling(Echo):
    def step(self, turn, room):
        time.sleep(random.random() / 20)
        return super().step(turn, room)


def test_an_episode_is_its_turns_and_replies_with_the_log_probabilities_of_transformers(expected):
    hf = tiny.build("qwen3", intermediate_size=64).requires_grad_(False)
    assert {each.turns for group in expected for each in group if each.ending == "done"} == {3}
    for prompt, group in zip(PROMPTS, expected, strict=True):
        for each in group:
            assert [each.ids[i] for i in each.sampled] == [token for turn in each.record for token in turn]
            assert [each.ids[a:b] for a, b in each.given] == [
                Echo().step(rollout.Completion(t, [], "stop", 0), 99) for t in each.record[:-1]
            ]
            ids = torch.tensor([*prompt, *each.ids])
            theirs = hf(ids[None]).logits[0, :-1].log_softmax(-1).gather(1, ids[1:, None])[len(prompt) - 1 :, 0]
            assert_close(torch.tensor(each.logprobs)[each.sampled], theirs[each.sampled], rtol=0, atol=5e-5)


def test_no_token_is_computed_twice(loaded, monkeypatch):
    counts = counting(monkeypatch)
    groups = played(*loaded)
    assert sum(counts) == least_tokens(groups)


def test_neither_timing_nor_a_cache_for_one_episode_changes_a_bit(loaded, expected, monkeypatch):
    assert played(*loaded, Dawdling) == expected
    cramped, counts = (
        rollout.engine(loaded[0].model, "embedded", cache_tokens=130, prefill_tokens=9),
        counting(monkeypatch),
    )
    monkeypatch.setattr("plait.rollout.scheduler.GRACE", 0)
    assert played(cramped, loaded[1], Dawdling) == expected
    assert sum(counts) > least_tokens(expected)


def test_a_lost_engine_is_loaded_again_and_no_environment_sees_a_turn_twice(loaded, expected, monkeypatch):
    (engine, params), polls, poll = loaded, [], loaded[0].poll

    def failing():
        polls.append(done := poll())
        if done and sum(map(bool, polls)) in (3, 9, 15):
            engine.release()
            raise EngineLost("Gone.")
        return done

    monkeypatch.setattr(engine, "poll", failing)
    before = engine.version
    assert played(engine, params) == expected and engine.version == before + 4


def test_a_slow_environment_holds_up_no_other_episode():
    others_done, order = threading.Event(), []

    class Slow(Echo):
        def step(self, turn, room):
            assert others_done.wait(60)
            return super().step(turn, room)

    def finished(episode):
        order.append(episode.ids[0])
        if len(order) == 2:
            others_done.set()

    scripts = [[[slot]] * 3 for slot in range(3)]
    episodes = rollout.Episodes(Scripted(scripts), lambda request: Slow() if request.id == (0, 0) else Echo())
    episodes.sample(None, PROMPTS, n=1, on_completion=finished)
    assert order[2] == 0


@pytest.mark.parametrize(
    ("tokens", "turns", "ids", "rooms", "ending", "reason"),
    [
        (20, 2, [1, 2, 7, 7, 7, 3, 4], [17, 0], "turns", "stop"),
        (20, 1, [1, 2], [0], "turns", "stop"),
        (5, 9, [1, 2], [2], "tokens", "stop"),
        (6, 9, [1, 2, 7, 7, 7, 3], [3, 0], "tokens", "length"),
        (1, 9, [1], [0], "tokens", "length"),
    ],
)
def test_turns_and_tokens_are_bounded(tokens, turns, ids, rooms, ending, reason):
    class Endless:
        def __init__(self, request):
            self.record = []

        def step(self, turn, room):
            self.record.append(room)
            return np.array([7, 7, 7])

    engine = Scripted([[[1, 2], [3, 4]]])
    (group,) = rollout.Episodes(engine, Endless, turns).sample(None, [[9]], n=1, sampling=rollout.Sampling(tokens))
    (episode,) = group.completions
    assert (episode.ids, episode.record, episode.ending, episode.finish_reason) == (ids, rooms, ending, reason)
    assert len({request.seed for request in engine.requests}) == episode.turns == len(rooms)


@pytest.mark.parametrize(
    ("step", "error", "message"),
    [(lambda: 1 / 0, ZeroDivisionError, "division"), (lambda: "text", PlaitError, "list of token ids or None")],
)
def test_an_environments_fault_reaches_the_caller(step, error, message):
    broken = type("Broken", (), {"step": lambda self, turn, room: step()})
    with pytest.raises(error, match=message):
        rollout.Episodes(Scripted([[[1]]]), lambda request: broken()).sample(None, [[9]], n=1)


@torch.compiler.set_stance("force_eager")
def test_an_episode_has_the_experts_of_all_its_tokens(checkpoint):
    (model, params), hf = short_winded(checkpoint("moe")), tiny.build("moe").requires_grad_(False)
    episodes = rollout.Episodes(rollout.engine(model, "embedded", numerics="native", cache_tokens=512), Echo)
    (group,) = episodes.sample(params, PROMPTS[2:], **OPTIONS)
    for each in group.completions:
        logits = hf.model(torch.tensor([[*group.prompt, *each.ids[:-1]]]), output_router_logits=True).router_logits
        theirs = torch.stack(logits, 1).topk(3).indices
        assert each.turns == 3 and np.sort(each.routes).tolist() == theirs.sort().values.tolist()


def on_replicas(folder, mesh):
    model, params = short_winded(folder, mesh=mesh)
    with pytest.MonkeyPatch.context() as patch, torch.compiler.set_stance("force_eager"):
        counts, engine = counting(patch), rollout.engine(model, "embedded", cache_tokens=2048, mesh=mesh)
        return played(engine, params, Dawdling), sum(counts)


def test_on_a_mesh_all_ranks_get_the_same_episodes_and_each_stays_on_its_replica(loaded, expected):
    folder = loaded[0].model.folder
    (first, count), (second, other_count) = ranks.run(2, on_replicas, folder, Mesh(dp=2))
    assert first == second == expected and count and other_count and count + other_count == least_tokens(expected)
