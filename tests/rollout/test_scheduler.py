import collections
import itertools
import random

import numpy as np
import pytest
import torch

from plait import PlaitError, tree
from plait.rollout import Request, Sampling
from plait.rollout.decode import PAGE_SIZE, make_tick
from plait.rollout.graphs import bucket
from plait.rollout.scheduler import Scheduler


@pytest.mark.parametrize("seed", range(30))
def test_each_request_reads_its_own_history_and_each_prompt_is_computed_once(seed):
    """The cache here holds tokens in place of keys, so that what a request would read can be checked."""
    rng = random.Random(seed)
    pages, most = rng.randint(9, 40), rng.randint(1, 9)
    scheduler, cache = Scheduler(pages, most, rng.randint(1, 60)), torch.full((pages, PAGE_SIZE), -1)
    prompts = [tuple(range(1000 * i, 1000 * i + rng.choice([1, 16, 17, 33, rng.randint(2, 60)]))) for i in range(1, 5)]
    requests = [
        Request((p, i), p, Sampling(rng.randint(1, 40)), (0,)) for p in prompts for i in range(rng.randint(1, 5))
    ]
    for request in requests:
        scheduler.add(request)

    computed, finished = collections.Counter(), []
    while len(finished) < len(requests):
        work = scheduler.next()
        assert work.segments and len(work.decoding) <= most
        tick = make_tick(work.segments, rng.choice([bucket, int]))
        assert all(min(leaf.shape) >= 2 for leaf in tree.tensors(tick))
        for source, destination in work.copies:
            cache[destination] = cache[source]
        cache.view(-1)[tick.layout.slots] = tick.tokens
        computed.update(token for segment in work.segments for token in segment.tokens)
        for run, (_, length, offset), table in zip(
            work.decoding, tick.layout.segments, tick.layout.pages, strict=False
        ):
            assert cache[table].view(-1)[: offset + length].tolist() == [*run.request.prompt, *run.ids]
            run.ids.append(rng.randrange(1000))
            if len(run.ids) == run.request.sampling.max_new_tokens or rng.random() < 0.05:
                scheduler.finish(run)
                finished.append(run.request.id)
    assert sorted(finished) == sorted(request.id for request in requests)
    assert all(computed[token] == 1 for prompt in prompts for token in prompt[:-1])


def test_a_finished_request_is_replaced_at_once():
    scheduler = Scheduler(100, 2, 100)
    for i in range(3):
        scheduler.add(Request(i, (5,), Sampling(9), (0,)))
    scheduler.finish(scheduler.next().decoding[0])
    assert [run.request.id for run in scheduler.next().decoding] == [1, 2]


def test_a_request_that_could_never_fit_is_refused():
    with pytest.raises(PlaitError, match="do not fit in a cache of 32 tokens"):
        Scheduler(3, 4, 100).add(Request(0, (1,) * 10, Sampling(20), (0,)))


def play(rng, pages, delay):
    """Episodes on a cache of tokens, all of which differ. Gives how often each was computed, and the scheduler."""
    scheduler, cache = Scheduler(pages, rng.randint(1, 9), rng.randint(1, 60)), torch.full((pages, PAGE_SIZE), -1)
    fresh, computed, replies, turns = itertools.count(), collections.Counter(), collections.defaultdict(list), {}
    for slot in range(3):
        prompt = tuple(itertools.islice(fresh, rng.choice([1, 16, 17, 33, rng.randint(2, 40)])))
        for i in range(rng.randint(1, 4)):
            scheduler.add(Request((slot, i), prompt, Sampling(20), (0,), keep=True))
            turns[slot, i] = rng.randint(1, 4)
    for now in itertools.count():
        for request in replies.pop(now, ()):
            scheduler.add(request)
        if not any(turns.values()):
            return computed, scheduler
        work = scheduler.next()
        assert work.segments or (replies and not scheduler.waiting)
        for source, destination in work.copies:
            cache[destination] = cache[source]
        if work.segments:
            tick = make_tick(work.segments)
            cache.view(-1)[tick.layout.slots] = tick.tokens
        for prefix, segment in zip(work.filling, work.segments[len(work.decoding) :], strict=True):
            prefix.routes.append(np.array(segment.tokens))
            computed.update(segment.tokens)
        for run, segment in zip(work.decoding, work.segments, strict=False):
            history, name = [*run.request.prompt, *run.ids], run.request.id
            run.routes.append(np.array(segment.tokens))
            computed.update(segment.tokens if len(history) > 1 and (run.ids or len(run.request.seed) > 1) else ())
            assert cache[segment.pages].view(-1)[: segment.offset + 1].tolist() == history
            assert np.concatenate(run.prefix.routes + run.routes).tolist() == history
            run.ids.append(next(fresh))
            if len(run.ids) == 20 or rng.random() < 0.1:
                scheduler.finish(run)
                turns[name] -= 1
                longer = (*history, run.ids[-1], *itertools.islice(fresh, rng.choice([0, 1, 15, 16])))
                if turns[name]:
                    replies[now + rng.randint(1, delay)].append(Request(name, longer, Sampling(20), (0, 1), keep=True))


@pytest.mark.parametrize("seed", range(15))
def test_later_turns_compute_no_token_again(seed):
    computed, _ = play(random.Random(seed), 200, 100)
    assert set(computed.values()) == {1}


@pytest.mark.parametrize("seed", range(25))
def test_episodes_finish_in_a_cache_that_holds_only_the_longest_and_leave_no_page_behind(seed):
    rng = random.Random(seed)
    _, scheduler = play(rng, rng.randint(14, 20), rng.choice([2, 100]))
    scheduler.add(Request("all pages", (1,), Sampling(scheduler.capacity * PAGE_SIZE), (0,)))
    assert sorted(scheduler.next().decoding[0].own_pages) == list(range(1, scheduler.capacity + 1))


def test_a_quick_reply_finds_its_history_although_others_wait_for_pages():
    scheduler, prompt = Scheduler(11, 9, 100), tuple(range(33))
    for i, each in enumerate([prompt, (7,), (8,)]):
        scheduler.add(Request(i, each, Sampling(48 if i == 0 else 80), (0,), keep=True))
    scheduler.next()
    (run, _) = scheduler.next().decoding
    run.ids.append(99)
    scheduler.finish(run)
    scheduler.next()
    scheduler.add(Request(0, (*prompt, 99, 100, 101), Sampling(9), (0,), keep=True))
    assert scheduler.next().segments[-1][:2] == ((99, 100), 33)


def test_a_prompt_that_does_not_continue_its_id_starts_afresh():
    scheduler = Scheduler(9, 9, 100)
    scheduler.add(Request(0, (5,), Sampling(9), (0,), keep=True))
    scheduler.finish(scheduler.next().decoding[0])
    scheduler.add(Request(0, (6, 7, 8), Sampling(9), (0,)))
    assert scheduler.next().segments[0][:2] == ((6, 7), 0)


@pytest.mark.parametrize("length", [15, 16, 17, 18, 32, 47])
def test_a_group_shares_every_page_that_its_prompt_fills(length):
    scheduler = Scheduler(100, 2, 100)
    for i in range(2):
        scheduler.add(Request(i, tuple(range(length)), Sampling(20), (0,)))
    scheduler.next()
    first, second = (set(segment.pages) for segment in scheduler.next().segments)
    assert len(first & second) == length // PAGE_SIZE
