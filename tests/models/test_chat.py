"""Real templates on SmolLM2's real vocabulary, with each family's added tokens marked as that family marks them."""

import copy
import random

import pytest

from plait import PlaitError, models, rollout
from tests import talk, tiny
from tests.talk import call

QWEN = ["<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>", "<think>", "</think>", "<|fim_pad|>"]
LLAMA = ["<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>"]
ASKED = [{"role": "user", "content": "What is 2 + 3?"}]


def add(a: int, b: int) -> int:
    """Add two numbers.

    Args:
        a: The first.
        b: The second.
    """
    return a + b


@pytest.fixture(scope="module")
def chat():
    base = models.Tokenizer(models.describe(tiny.SMOL).folder, [add])
    base.hf.add_tokens(QWEN)
    base.hf.add_tokens(LLAMA, special_tokens=True)

    def make(name, tools=True, end=None):
        tokenizer = copy.copy(base)
        tokenizer.hf, tokenizer.tools = copy.copy(base.hf), base.tools if tools else None
        tokenizer.hf.chat_template = talk.template(name)
        tokenizer.hf.eos_token = end or ("<|eot_id|>" if "llama" in name else "<|im_end|>")
        return models.Chat(tokenizer, [tokenizer.hf.eos_token_id])

    return make


def ids_of(chat, text):
    return chat.tokenizer.hf.encode(text, add_special_tokens=False)


@pytest.mark.parametrize(
    "name", ["qwen3", "qwen2_5", "qwen3_instruct_2507", "qwen3_thinking_2507", "llama3_1", "llama3_2"]
)
def test_an_episode_is_the_templates_own_rendering_of_its_messages(chat, name):
    chat = chat(name)
    if "llama" in name:
        text, results = '{"name": "add", "parameters": {"a": 2, "b": 3}}', ['5 "é"\n']
    else:
        thought = {"qwen3": "<think>\nHm.\n</think>\n\n", "qwen3_thinking_2507": "Hm.\n</think>\n\n"}.get(name, "")
        text, results = f"{thought}So:\n{call('add', a=2, b=3)}\n{call('add', a=1, b=1)}", ["\n 5 é\n", "2"]
    turn = ids_of(chat, text + chat.tokenizer.hf.eos_token)
    message, well_formed = chat.read(turn)
    assert well_formed and message["tool_calls"][0]["function"] == {"name": "add", "arguments": {"a": 2, "b": 3}}
    replies = [{"role": "tool", "name": "add", "content": result} for result in results]
    expected = chat.tokenizer.hf.apply_chat_template(
        [*ASKED, message, *replies], tools=[add], add_generation_prompt=True, return_dict=False
    )
    reply, decode = chat.write(replies, turn[-1]), chat.tokenizer.hf.decode
    assert decode(chat.tokenizer.encode(ASKED) + turn + reply) == decode(expected) and reply == expected[-len(reply) :]
    assert chat.write(replies, turn[-2]) == turn[-1:] + reply  # after a stop string


@pytest.mark.parametrize("name", ["qwen3", "qwen2_5", "llama3_1"])
def test_any_turn_is_read_as_trl_reads_it(chat, name):
    from trl.chat_template_utils import add_response_schema, parse_response

    chat, rng = chat(name), random.Random(0)
    theirs, prompt = add_response_schema(copy.copy(chat.tokenizer.hf)), chat.tokenizer.encode(ASKED)
    if "llama" in name:
        parts = ["So", " 5", '{"name": "add", "parameters": {"a": "2", "b": 3}}', '{"name": "add", "parameters": {']
    else:
        parts = [*QWEN[:2], *QWEN[4:6], "\n", "So", " 5", "{", "[1]", '{"name": 3}', '{"name": "add"}']
        parts += [call("add", a="2", b=3), call("other")]
    kinds = set()
    for _ in range(150):
        turn = ids_of(chat, "".join(rng.choices(parts, k=rng.randint(0, 4))) + chat.tokenizer.hf.eos_token)
        message, well_formed = chat.read(turn)
        assert message == parse_response(theirs, turn, prefix=prompt, tools=chat.tokenizer.tools)
        kinds.add((well_formed, "tool_calls" in message))
    assert kinds == {(True, True), (True, False), (False, False)}


@pytest.mark.parametrize(("name", "role"), [("qwen3", "tool"), ("qwen2_5", "tool"), ("smollm2", "user")])
def test_a_tokens_spelling_in_a_reply_stays_text(chat, name, role):
    chat, rng = chat(name, tools=role == "tool"), random.Random(0)
    added = chat.tokenizer.hf.get_added_vocab()

    def written(text):
        ids = chat.write([{"role": role, "content": text}], chat.tokenizer.hf.eos_token_id)
        assert text in chat.tokenizer.hf.decode(ids)
        return [token for token in ids if token in added.values()]

    for _ in range(100):
        assert written("".join(rng.choices([*added, "<|im_", "end|>", "\n", "{{ 1 }}"], k=6))) == written("5")


def test_a_conversation_calls_plain_functions(chat):
    chat = chat("qwen2_5")
    turns = [ids_of(chat, text + "<|im_end|>") for text in (call("add", a=2, b=3) + call("add", a=2, b=[]), "5")]
    episodes = rollout.Episodes(talk.Scripted([turns]), lambda request: rollout.Conversation(chat, {"add": add}))
    (episode,) = episodes.sample(None, [chat.tokenizer.encode(ASKED)], n=1)[0].completions
    error = str({"error": "unsupported operand type(s) for +: 'int' and 'list'"})
    assert [message["content"] for message in episode.record.messages] == ["", "5", error, "5"]
    assert (episode.record.calls, episode.record.failures, episode.ending) == (2, {"raised": 1}, "done")


@pytest.mark.parametrize(
    ("name", "end", "message"),
    [
        ("smollm2", None, "no place for tools"),
        ("llama3", None, "no place for tools"),
        ("qwen3_coder", None, "a form that plait cannot read"),
        ("qwen2_5", "<|endoftext|>", "a token that the model does not stop at"),
    ],
)
def test_a_template_that_cannot_carry_tools_is_refused(chat, name, end, message):
    with pytest.raises(PlaitError, match=message):
        chat(name, end=end)
