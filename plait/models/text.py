"""Text to token ids and back, as the checkpoint's own tokenizer and chat template do it."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from plait.errors import PlaitError

Prompt = str | list[dict[str, Any]]


class Tokenizer:
    """`tools` are shown in every chat: functions with type hints and a docstring, or their JSON schemas."""

    def __init__(self, folder: Path | None, tools: Sequence[Callable[..., Any] | dict[str, Any]] = ()) -> None:
        from transformers import AutoTokenizer  # slow to import
        from transformers.utils import get_json_schema

        # Without these files, `transformers` builds a tokenizer with an empty vocabulary.
        if folder is None or not any(
            (folder / f).is_file() for f in ("tokenizer.json", "tokenizer.model", "vocab.json")
        ):
            raise PlaitError(f"The model in {folder} has no tokenizer.")
        try:
            self.hf: Any = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        except Exception as error:  # the Rust parser raises plain Exception
            raise PlaitError(f"Cannot read the tokenizer in {folder}: {error}") from None
        self.eos_id: int | None = self.hf.eos_token_id
        self.tools = [get_json_schema(tool) if callable(tool) else tool for tool in tools] or None

    def encode(self, prompt: Prompt) -> list[int]:
        """A string is used as it is; messages go through the chat template. A BOS token is never doubled."""
        plain = isinstance(prompt, str)
        ids = self.hf.encode(self.render(prompt), add_special_tokens=plain, verbose=False)
        return ids[1:] if plain and ids[:2] == [self.hf.bos_token_id] * 2 else ids

    def render(self, prompt: Prompt) -> str:
        """The text that is tokenized."""
        return prompt if isinstance(prompt, str) else self.apply_template(prompt, tools=self.tools)

    def apply_template(self, messages: list[dict[str, Any]], **options: Any) -> Any:
        """`apply_chat_template`, by default as text that ends where the model's turn begins."""
        if not self.hf.chat_template:
            raise PlaitError("The prompt is a list of messages, but the model has no chat template.")
        from jinja2 import TemplateError

        try:
            return self.hf.apply_chat_template(messages, **{"add_generation_prompt": True, "tokenize": False} | options)
        except (TemplateError, TypeError) as error:
            raise PlaitError(f"The model's chat template refuses these messages: {error}") from None

    def decode(self, ids: Sequence[int]) -> str:
        """The text without special tokens."""
        return self.hf.decode(list(ids), skip_special_tokens=True)
