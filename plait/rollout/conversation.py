"""An environment that speaks messages: it runs the tools that the model calls, and may answer as a user."""

from collections import Counter
from collections.abc import Callable, Mapping
from concurrent.futures import CancelledError
from dataclasses import dataclass, field
from typing import Any

from plait.errors import PlaitError
from plait.models.chat import Chat, Message
from plait.rollout.protocol import Completion

FAILURES = ("malformed", "unknown", "bad_arguments", "raised", "timed_out", "crashed")
REPLY_CHARACTERS = 1_000_000  # more than any context holds, and quick to tokenize


class ToolFailure(Exception):
    """A call that failed in one of the ways in `FAILURES`. The model reads `text`."""

    def __init__(self, kind: str, text: str) -> None:
        super().__init__(text)
        self.kind = kind


@dataclass
class Transcript:
    messages: list[Message] = field(default_factory=list)  # all that follow the prompt
    calls: int = 0
    failures: Counter[str] = field(default_factory=Counter)  # a malformed turn is no call


class Conversation:
    """`tools` are the functions behind the schemas of `chat`'s tokenizer, by name.

    A turn that calls none ends the episode, unless `reply(its text)` gives the user's next message.
    """

    def __init__(
        self,
        chat: Chat,
        tools: Mapping[str, Callable[..., Any]],
        reply: Callable[[str], str | None] = lambda text: None,
    ) -> None:
        self.chat, self.tools, self.reply, self.record = chat, tools, reply, Transcript()
        self._parameters = {t["function"]["name"]: t["function"]["parameters"] for t in chat.tokenizer.tools or ()}

    def step(self, turn: Completion, room: int) -> list[int] | None:
        message, well_formed = self.chat.read(turn.ids)
        self.record.messages.append(message)
        if not well_formed and turn.finish_reason == "stop":
            self.record.failures["malformed"] += 1
        if calls := [call["function"] for call in message.get("tool_calls", ())]:
            if not room:
                return []
            replies = [{"role": "tool", "name": _text(each["name"]), "content": self._call(each)} for each in calls]
        elif (text := self.reply(message["content"])) is not None:
            replies = [{"role": "user", "content": _text(text)}]
        else:
            return None
        if len(ids := self.chat.write(replies, after=turn.ids[-1])) <= room:
            self.record.messages += replies
        return ids

    def _call(self, call: dict[str, Any]) -> str:
        """A failure is a result too, in the form that TRL gives it."""
        name, arguments = call["name"], call["arguments"]
        self.record.calls += 1
        try:
            if name not in self._parameters:
                raise ToolFailure("unknown", f"Tool {name} not found.")
            known, required = list(self._parameters[name]["properties"]), self._parameters[name].get("required", [])
            if not isinstance(arguments, dict) or not set(required) <= set(arguments) <= set(known):
                raise ToolFailure("bad_arguments", f"{name} takes the arguments {known}, and requires {required}.")
            return _text(self.tools[name](**arguments))
        except (PlaitError, CancelledError):  # no fault of the model's
            raise
        except Exception as error:
            self.record.failures[error.kind if isinstance(error, ToolFailure) else "raised"] += 1
            return _text({"error": str(error)})


def _text(value: Any) -> str:
    """Without the half characters that JSON may spell, and that no tokenizer takes."""
    return str(value)[:REPLY_CHARACTERS].encode(errors="replace").decode()
