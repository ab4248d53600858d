import collections
import random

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
