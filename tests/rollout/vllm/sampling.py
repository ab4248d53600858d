"""Rollouts to compare, and vLLM's own counters."""

import torch
from prometheus_client import generate_latest
from prometheus_client.parser import text_string_to_metric_families

from plait import rollout, tree
from tests import tiny
from tests.talk import Echo

PROMPTS = [list(range(start, start + length)) for start, length in [(20, 100), (30, 1), (40, 17), (50, 64), (60, 90)]]
NARROW = rollout.Sampling(50, 0.8, top_k=100, top_p=0.9, stop=("e", "7", "ab"))


def ends_at_its_first_stop(completion, sampling=NARROW):
    ids, _, reason = completion
    decode, words = tiny.tokenizer().decode, (*sampling.stop, "</s>")
    hits = [any(word in decode(ids[:end]) for word in words) for end in range(1, len(ids) + 1)]
    return hits == ([False] * (len(ids) - 1) + [True] if reason == "stop" else [False] * sampling.max_new_tokens)


def drawn(engine, params, prompts=PROMPTS, n=4, sampling=rollout.Sampling(50, 0.8)):
    groups = engine.sample(params, prompts, n=n, key=(1, 2), sampling=sampling)
    return [[(each.ids, each.logprobs, each.finish_reason) for each in group.completions] for group in groups]


def played(engine, params, prompts=PROMPTS[2:4], n=3):
    """Episodes of up to three turns, which frequent stop strings end."""
    sampling = rollout.Sampling(150, stop=tuple("abcdefghijklm"))
    groups = rollout.Episodes(engine, Echo).sample(params, prompts, n=n, key=3, sampling=sampling)
    return [(each.ids, each.logprobs, each.given) for group in groups for each in group.completions]


def trained(params, seed=0):
    torch.manual_seed(seed)
    return tree.map(lambda leaf: leaf + 0.01 * torch.randn_like(leaf), params)


def counter(name, text=None):
    """From a server's /metrics, or else from this process."""
    families = text_string_to_metric_families(text or generate_latest().decode())
    values = [sample.value for family in families for sample in family.samples if sample.name == f"vllm:{name}"]
    assert values, f"vLLM has no counter {name}"
    return sum(values)


def finish(engine, prompt, sampling=rollout.Sampling(3, ignore_eos=True)):
    """One request, on weights that stay loaded."""
    engine.submit(rollout.Request("only", tuple(prompt), sampling, (0,)))
    while not (done := engine.poll()):
        pass
    return done["only"].ids, done["only"].logprobs
