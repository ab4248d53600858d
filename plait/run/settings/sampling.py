"""The settings that say how a completion is drawn."""

from dataclasses import dataclass

from plait.run.settings.declaring import Declared, declare


@dataclass(frozen=True, kw_only=True)
class CompletionSettings(Declared):
    """Where a completion ends, in training and in evaluation."""

    max_new_tokens: int = declare("The most tokens in a completion.", 512, least=1)


@dataclass(frozen=True, kw_only=True)
class SamplingSettings(Declared):
    """How training draws tokens."""

    temperature: float = declare("The sampling temperature.", 1.0, above=0)
    ignore_eos: bool = declare("Sample on past stop tokens, so that all completions are equally long.", False)
