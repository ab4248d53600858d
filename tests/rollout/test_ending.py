"""Stop strings, against a search of the whole decoded text."""

import random
from types import SimpleNamespace

import pytest
from tokenizers import Tokenizer, decoders, models
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from plait import PlaitError, rollout
from plait.rollout.ending import StopStrings
from tests import tiny

PIECES = ["a", "b", " ", "\n", "é", "😀", "</s>", "ab", " the", "</answer>", "日本"]


def with_byte_fallback():
    """As Llama 2's: it drops a leading space, and one stray byte spoils a whole run of bytes."""
    words = ["</s>", "a", "b", "ab", "▁", *(f"<0x{byte:02X}>" for byte in range(256))]
    core = Tokenizer(models.BPE({word: i for i, word in enumerate(words)}, [("a", "b")], byte_fallback=True))
    steps = decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)
    core.decoder = decoders.Sequence(list(steps))
    return PreTrainedTokenizerFast(tokenizer_object=core, eos_token="</s>")


@pytest.mark.parametrize("make", [tiny.tokenizer, with_byte_fallback, lambda: AutoTokenizer.from_pretrained(tiny.SMOL)])
def test_a_completion_ends_with_the_first_token_that_completes_a_string(make):
    hf, rng, found = make(), random.Random(0), 0
    for _ in range(300):
        stops = ["".join(rng.choices(PIECES, k=rng.randint(1, 2)))[rng.randint(-9, 0) :] for _ in range(2)]
        text = "".join(rng.choices(PIECES, k=25))
        ids = hf.encode(text.replace(" ", "▁") if make is with_byte_fallback else text, add_special_tokens=False)
        starts, strings = [ids[:end] for end in range(1, len(ids) + 1)], StopStrings(SimpleNamespace(hf=hf), stops)
        expected = next((each for each in starts if any(stop in hf.decode(each) for stop in stops)), None)
        assert next(filter(strings.end, starts), None) == expected
        found += expected is not None
    assert 150 < found < 300


@pytest.mark.parametrize("stop", [[""], [3], "\udc80", "\ufffd"])
def test_a_stop_string_that_is_no_text_is_refused(stop):
    with pytest.raises(PlaitError, match="stop string"):
        rollout.Sampling(stop=stop)
