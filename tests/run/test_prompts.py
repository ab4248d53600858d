import random
import re
from types import SimpleNamespace

import pytest

from plait import models
from plait.errors import PlaitError
from plait.run import EvalSettings
from plait.run.data import load_data
from plait.run.prompts import encode
from tests import tiny
from tests.run.task import write_rows

ROW = {"prompt": "Hi", "n": 7, "answer": "secret", "info": {"first name": "{n}"}, "blank": ""}
USER, SYSTEM = {"role": "user", "content": "Hi"}, {"role": "system", "content": "Be brief."}


@pytest.fixture
def tokenizer(tmp_path):
    """It has a token for each byte, and puts one more in front."""
    tiny.tokenizer().save_pretrained(tmp_path)
    return models.Tokenizer(tmp_path)


@pytest.fixture
def load(tmp_path):
    def load(rows, **options):
        write_rows(tmp_path / "d.jsonl", rows)
        load.settings = EvalSettings(model="m", data=tmp_path / "d.jsonl", reward="exact", max_new_tokens=10, **options)
        return load_data(load.settings.data, load.settings)

    return load


@pytest.fixture
def prompts(load, tokenizer):
    def prompts(each, context=1000, vocabulary=258):
        data = load([{"prompt": prompt} for prompt in each])
        return encode(data, tokenizer, SimpleNamespace(context=context, vocabulary=vocabulary), load.settings)

    return prompts


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"chat": True}, [USER]),
        ({"system_prompt": "Be brief."}, [SYSTEM, USER]),
        ({"prompt_field": "info.first name"}, "{n}"),
        ({"prompt_template": "{prompt}{blank} {n} {info.first name}", "prompt_field": "unused"}, "Hi 7 {n}"),
        ({"prompt_template": r"{n} \boxed{} \boxed{answer} {{n}} {{}}"}, r"7 \boxed{} \boxed{answer} {n} {}"),
        ({"prompt_template": '{"a": {"b": {n}}}'}, '{"a": {"b": 7}}'),
        ({"prompt_template": "{prompt}", "system_prompt": "Be brief."}, [SYSTEM, USER]),
    ],
)
def test_options_make_the_prompt_and_leave_the_row_alone(load, options, expected):
    data = load([ROW], **options)
    assert (data.prompt(0), data.rows) == (expected, [ROW])


@pytest.mark.parametrize(
    ("row", "options", "message"),
    [
        (ROW, {"prompt_template": "{{prompt}}"}, "--prompt-template names no column"),
        (ROW, {"prompt_template": "{promt}"}, "line 1: no column 'promt' among ['prompt', 'n',"),
        (ROW, {"prompt_template": "Say {blank}"}, "line 1: 'blank' is empty"),
        ({"a": None, "b": 1}, {"prompt_template": "{a} {b}"}, "line 1: 'a' is empty"),
        ({"prompt": [USER]}, {"prompt_template": "{prompt}"}, "needs text or a number in 'prompt'"),
        ({"prompt": [SYSTEM, USER]}, {"system_prompt": "a"}, "line 1: the prompt has a system message of its own"),
        ({"prompt": "a" * 1_000_001}, {}, "line 1: the prompt has 1,000,001 characters, and the limit is 1,000,000"),
    ],
)
def test_a_prompt_that_cannot_be_made_is_refused(load, row, options, message):
    with pytest.raises(PlaitError, match=re.escape(message)):
        load([row], **options)


def test_prompts_that_clearly_fit_are_tokenized_only_when_used(prompts, tokenizer, monkeypatch):
    calls, render = [], tokenizer.render
    monkeypatch.setattr(tokenizer, "render", lambda prompt: calls.append(prompt) or render(prompt))
    ids = prompts([[USER]] * 50 + ["a"]).ids
    assert calls == [[USER], "a"]
    assert len(ids) == len(list(ids)) == 51
    assert tokenizer.hf.batch_decode([ids[3], *ids[-1:]]) == ["<s>user: Hi</s>assistant: ", "<s>a"]


def test_exactly_the_prompts_that_do_not_fit_are_refused_at_the_start(prompts):
    generator = random.Random(0)
    for _ in range(60):
        text = "".join(generator.choices("a é\U0001f600", k=generator.randrange(1, 200)))
        chat = generator.random() < 0.5
        each = [[USER], [USER | {"content": text}]] if chat else ["a", text]
        tokens = max(len(text.encode()), 2) + len("user: assistant: ") + 2 if chat else len(text.encode()) + 1
        prompts(each, context=tokens + 10)
        with pytest.raises(PlaitError, match=f"The prompt is too long: its {tokens} tokens and 10 new ones"):
            prompts(each, context=tokens + 9)


def test_a_token_that_the_model_lacks_is_refused_at_the_start(prompts, tokenizer):
    tokenizer.hf.add_tokens(["<image>"])
    with pytest.raises(PlaitError, match="line 2: The prompt has a token that the model lacks"):
        prompts([[USER], [USER | {"content": "<image>"}]])


def test_each_order_of_roles_is_put_to_the_chat_template(prompts, tokenizer):
    tokenizer.hf.chat_template = "{{ raise_exception('No system role') if messages[0].role == 'system' else 'a' }}"
    with pytest.raises(PlaitError, match=r"line 2: .* refuses these messages: No system role"):
        prompts([[USER, USER], [SYSTEM, USER]])
