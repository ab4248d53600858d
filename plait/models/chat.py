"""The middle of a chat, as a checkpoint's template has it: a sampled turn as a message, and replies as token ids."""

import re
from collections.abc import Collection, Sequence
from contextlib import suppress
from typing import Any

from plait.errors import PlaitError
from plait.models.text import Tokenizer

Message = dict[str, Any]

QUESTION, ANSWER = {"role": "user", "content": "?"}, {"role": "assistant", "content": "!"}
CALL = {"type": "function", "function": {"name": "probe", "arguments": {"number": 1}}}


class Chat:
    """It refuses a template that cannot carry a second turn, or the tools that `tokenizer` has."""

    def __init__(self, tokenizer: Tokenizer, stop_tokens: Collection[int]) -> None:
        self.tokenizer, self.stop_tokens = tokenizer, frozenset(stop_tokens)
        # By default only some added tokens are guarded, and Qwen marks few of its own as special.
        tokenizer.hf.chat_control_tokens = [token for token in tokenizer.hf.get_added_vocab() if token.strip()]
        self._ends_before = len(self._ends(self._encode([QUESTION])))
        if len(self._ends(self._encode([QUESTION, ANSWER], add_generation_prompt=False))) <= self._ends_before:
            raise PlaitError(
                "The model's chat template ends a turn with a token that the model does not stop at. "
                "Use an instruct model, or add that token to eos_token_id in its generation_config.json."
            )
        asked = tokenizer.apply_template([QUESTION], add_generation_prompt=False)
        self._opening = tokenizer.apply_template([QUESTION]).removeprefix(asked)
        self._format = self._find_format() if tokenizer.tools else None

    def read(self, ids: Sequence[int]) -> tuple[Message, bool]:
        """A sampled turn as a message, and whether it was well formed. If not, it is all `content`."""
        if self._format:
            with suppress(ValueError, TypeError, RecursionError):
                return self._parse(ids, self._format), True
        return {"role": "assistant", "content": self.tokenizer.decode(ids)}, not self._format

    def write(self, messages: list[Message], after: int) -> list[int]:
        """What follows a turn whose last token is `after`, up to the next. A token's spelling in a message is text."""
        ids = self._encode([QUESTION, ANSWER, *messages])
        return ids[self._ends(ids)[self._ends_before] + (after in self.stop_tokens) :]

    def _encode(self, messages: list[Message], **options: Any) -> list[int]:
        options = {"tokenize": True, "return_dict": False, "sanitize_control_tokens": True} | options
        return self.tokenizer.apply_template(messages, tokenizer_kwargs={"verbose": False}, **options)

    def _ends(self, ids: list[int]) -> list[int]:
        return [place for place, token in enumerate(ids) if token in self.stop_tokens]

    def _parse(self, ids: Sequence[int], format: dict[str, Any]) -> Message:
        message = self.tokenizer.hf.parse_response(list(ids), format, prefix=self._opening, tools=self.tokenizer.tools)
        for call in message.get("tool_calls", ()):
            if not isinstance(function := call.get("function"), dict) or not isinstance(function.get("name"), str):
                raise ValueError("A call has no name.")
            if function.get("arguments") is None:
                function["arguments"] = {}
        return {"content": ""} | message

    def _find_format(self) -> dict[str, Any]:
        """The format that reads back a call as the template writes it."""
        hf, result = self.tokenizer.hf, {"role": "tool", "name": "probe", "content": "probe's result"}
        names = [tool["function"]["name"] for tool in self.tokenizer.tools or ()]
        shown = self.tokenizer.render([QUESTION])
        if shown == self.tokenizer.apply_template([QUESTION]) or not all(name in shown for name in names):
            raise PlaitError(
                "The model's chat template has no place for tools. Use a model that was tuned for them, such as "
                "Qwen3, or put a template that has them into the model's folder, as chat_template.jinja."
            )
        calling = {"role": "assistant", "content": "", "tool_calls": [CALL]}
        text = self.tokenizer.apply_template([QUESTION, calling], add_generation_prompt=False)
        header = self._opening.partition("<think>")[0]
        turn = hf.encode(text.rpartition(header)[2], add_special_tokens=False) if header else []
        end = "|".join(re.escape(hf.decode([token])) for token in sorted(self.stop_tokens))
        for format in filter(None, [getattr(hf, "response_template", None), *_formats(header, f"(?:{end})")]):
            with suppress(ValueError, TypeError):
                answered = "result" in hf.decode(self.write([result], -1))
                if answered and self._parse(turn, format).get("tool_calls") == [CALL]:
                    return format
        raise PlaitError(
            "The model's chat template writes tool calls in a form that plait cannot read. "
            "Describe it as `response_template` in the model's tokenizer_config.json."
        )


def _formats(header: str, end: str) -> list[dict[str, Any]]:
    """As `transformers` describes responses: JSON between tags, as Qwen writes it, and bare JSON, as Llama does."""

    def calls(opening: str, closing: str, function: Any) -> dict[str, Any]:
        marks = {"open_pattern": opening, "close_pattern": closing}
        return marks | {"repeats": True, "content": "json", "transform": {"type": "function", "function": function}}

    text = {"close_pattern": end, "content": "text"}
    tagged = {
        "reasoning_content": {"open": "<think>", "close_pattern": r"</think>\s*", "content": "text"},
        "tool_calls": calls(r"\n?<tool_call>", r"</tool_call>\s*", "{content}"),
        "content": text | {"content_args": {"strip": False}},
    }
    named = r'\{"name":\s*"(?P<name>[^"]+)",\s*"parameters":'
    bare = {"tool_calls": calls(named, r"\}" + end, {"name": "{name}", "arguments": "{content}"}), "content": text}
    return [{"defaults": {"role": "assistant"}, "start_anchor": header, "fields": each} for each in (tagged, bare)]
