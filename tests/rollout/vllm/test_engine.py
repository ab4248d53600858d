import dataclasses
import importlib.util
import os
import subprocess
import sys
import weakref
from contextlib import closing

import pytest
import torch

from plait import PlaitError, rollout, tree
from plait.run.engines import check_agreement
from tests import tiny
from tests.rollout.vllm.sampling import NARROW, PROMPTS, counter, drawn, ends_at_its_first_stop, played, trained


@pytest.fixture(scope="module")
def cramped(wide):
    """Its cache holds under three long sequences, and a pass takes 24 tokens."""
    with closing(rollout.engine(wide[0], "vllm", cache_tokens=256, max_running=8, prefill_tokens=24)) as engine:
        yield engine


def test_prefix_caching_chunked_prefill_and_preemption_change_no_bit(cramped, embedded, wide):
    samples = drawn(cramped, wide[1])
    assert samples == drawn(embedded, wide[1])
    assert {reason for group in samples for *_, reason in group} == {"stop", "length"}
    assert counter("num_preemptions_total") > 0 and counter("prefix_cache_hits_total") > 0


@pytest.mark.parametrize("sampling", [rollout.Sampling(1), rollout.Sampling(9, 0), rollout.Sampling(60, 1.5, True)])
def test_the_sampling_spec_is_plaits_alone(cramped, embedded, wide, sampling):
    assert drawn(cramped, wide[1], n=2, sampling=sampling) == drawn(embedded, wide[1], n=2, sampling=sampling)


def test_cuts_and_stop_strings_give_the_embedded_samples(cramped, embedded, wide):
    samples = drawn(cramped, wide[1], sampling=NARROW)
    assert all(ends_at_its_first_stop(each) for group in samples for each in group)
    assert {(reason, ids[-1] == tiny.EOS) for group in samples for ids, _, reason in group} >= {
        ("stop", False),
        ("length", False),
    }
    assert samples == drawn(embedded, wide[1], sampling=NARROW)


def test_a_change_to_any_tensor_gives_a_fresh_engines_values(cramped, embedded, wide):
    params, options = tree.map(torch.clone, wide[1]), {"prompts": PROMPTS[:1], "n": 1, "sampling": rollout.Sampling(2)}
    last = drawn(cramped, params, **options)
    for leaf in tree.tensors(params):
        leaf.add_(torch.randn_like(leaf), alpha=0.02)
        assert last != (last := drawn(cramped, params, **options)) == drawn(embedded, params, **options)


def test_episodes_are_the_embedded_ones_and_a_later_turn_finds_all_whole_pages_of_its_history(cramped, embedded, wide):
    assert played(cramped, wide[1]) == played(embedded, wide[1])
    before = counter("prefix_cache_hits_total")
    ((_, _, given),) = played(cramped, wide[1], PROMPTS[2:3], n=1)
    histories = [len(PROMPTS[2]) + start - 1 for start, _ in given]
    assert len(given) == 2 and counter("prefix_cache_hits_total") - before == sum(x // 16 * 16 for x in histories)


def test_the_cache_is_given_back_between_rollouts(cramped, wide):
    cramped.load(wide[1])
    pages = weakref.ref(cramped.worker.runner.cache[0].keys)
    cramped.submit(rollout.Request(0, (5, 6), rollout.Sampling(9, ignore_eos=True), (0,)))
    assert not cramped.poll()
    cramped.release()
    assert pages() is None
    with pytest.raises(PlaitError, match="no weights"):
        cramped.submit(rollout.Request(0, (5,), rollout.Sampling(2), (0,)))


def test_an_engine_that_computes_something_else_is_caught_before_training(cramped, wide):
    model, params = wide
    check_agreement(cramped, model, params, PROMPTS[0], 8)
    other = dataclasses.replace(model, config=dataclasses.replace(model.config, rope_scale=1.5))
    with pytest.raises(PlaitError, match="does not agree with vLLM"):
        check_agreement(cramped, other, trained(params), PROMPTS[0], 8)


def test_auto_takes_vllm_only_on_a_gpu(wide):
    assert ("vLLM" in rollout.engine(wide[0]).name) == torch.cuda.is_available()


def test_without_vllm_the_error_says_how_to_install_it(wide, monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(PlaitError, match=r"not installed.*pip install '\.\[vllm\]'"):
        rollout.engine(wide[0], "vllm")


def test_installing_plait_changes_nobody_elses_vllm():
    script = """
import sys
from vllm import ModelRegistry
from vllm.platforms import current_platform
from vllm.plugins import load_general_plugins
load_general_plugins()
assert "plait" not in type(current_platform).__module__
assert "PlaitForCausalLM" not in ModelRegistry.get_supported_archs()
assert {name for name in sys.modules if name.startswith("plait")} == {"plait", "plait.vllm_plugin"}
"""
    subprocess.run([sys.executable, "-c", script], check=True, env=os.environ | {"VLLM_NO_USAGE_STATS": "1"})
