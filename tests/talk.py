"""Real chat templates, a tiny model that calls tools, and environments for any model."""

import importlib.util
import json
import random
from pathlib import Path

import pytest
import torch

from plait import rollout
from tests import tiny


def template(name):
    """One of the copies that TRL ships."""
    if not (trl := importlib.util.find_spec("trl")):
        pytest.skip("needs TRL")
    return (Path(trl.origin).parent / f"chat_templates/{name}.jinja").read_text()


def call(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def save_caller(folder):
    """A random Qwen3 with its real template. The likeliest tokens are whole calls of `calculate`, and ends of turns."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    bytewise = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    calls = [call("calculate", expression=f"{60 + i} / {i}") for i in range(24)]
    special = ["<|im_start|>", "<|im_end|>", *(f"<|end{i}|>" for i in range(18))]
    words = [*sorted(bytewise.alphabet()), *(bytewise.pre_tokenize_str(each)[0][0] for each in calls), *special]
    core = Tokenizer(models.BPE({word: i for i, word in enumerate(words)}, []))
    core.pre_tokenizer, core.decoder = bytewise, decoders.ByteLevel()
    core.add_special_tokens(special)
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<|im_end|>", chat_template=template("qwen3"))
    tokenizer.save_pretrained(folder)
    model = tiny.build("qwen3", max_position_embeddings=2048, intermediate_size=64, eos_token_id=list(range(281, 300)))
    with torch.no_grad():
        model.lm_head.weight[:256] /= 10
        model.lm_head.weight[256:] *= 2.5
    model.save_pretrained(folder)
    return folder


class Echo:
    """It answers each turn with a few ids that follow from the turn, until it has had `turns`."""

    def __init__(self, request=None, turns=3):
        self.turns, self.record = turns, []

    def step(self, turn, room):
        self.record.append(turn.ids)
        rng = random.Random(str(turn.ids))
        return rng.choices(range(20, 250), k=rng.randint(1, 20)) if len(self.record) < self.turns else None


class Scripted(rollout.Engine):
    """Its turns are `scripts[slot]`'s, one after another. `requests` holds all that it was asked."""

    name = "a script"

    def __init__(self, scripts):
        self.scripts, self.requests, self.queue = scripts, [], []

    def submit(self, request):
        self.queue.append(request)

    def poll(self):
        done = {}
        while self.queue:
            self.requests.append(request := self.queue.pop(0))
            whole = self.scripts[request.id[0]][sum(each.id == request.id for each in self.requests) - 1]
            ids = whole[: request.sampling.max_new_tokens]
            done[request.id] = rollout.Completion(ids, [-1.0] * len(ids), "stop" if ids == whole else "length", 1)
        return done
