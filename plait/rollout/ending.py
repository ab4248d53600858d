"""Where a completion ends. Every engine asks here, so all give the same ids."""

import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

from plait.models import Model, Tokenizer
from plait.rollout.protocol import Sampling

BROKEN = "\ufffd"  # what a part of a character decodes to


def ending(model: Model, sampling: Sampling, ids: Sequence[int]) -> Literal["stop", "length"] | None:
    """Why a completion ends with the last of `ids`, if it does. No shorter start of `ids` may have ended it."""
    if ids[-1] in model.stop_tokens and not sampling.ignore_eos:
        return "stop"
    if sampling.stop and stop_strings(model.folder, sampling.stop).end(ids):
        return "stop"
    return "length" if len(ids) >= sampling.max_new_tokens else None


class StopStrings:
    """Finds strings in the text of ids, special tokens included, at a cost that does not grow with their number."""

    def __init__(self, tokenizer: Tokenizer, strings: Sequence[str]) -> None:
        self.strings, self.longest = strings, max(len(each.encode()) for each in strings)
        self._decode = functools.partial(tokenizer.hf.decode, clean_up_tokenization_spaces=False)
        self._may_end = functools.cache(self._has_last_character)

    def end(self, ids: Sequence[int]) -> bool:
        """Whether the last of `ids` completes one of the strings."""
        if not self._may_end(ids[-1]):
            return False
        # A token has a byte at least. The first may lose its leading space, and must not begin within a character.
        texts = (self._decode(list(ids[-self.longest - more :])) for more in (1, 2, 3, 4))
        for text in texts:
            if any(each in text for each in self.strings):
                return True
            if not text.startswith(BROKEN):
                break
        return False

    def _has_last_character(self, token: int) -> bool:
        text = self._decode([token, token])
        return BROKEN in text or any(each[-1] in text for each in self.strings)


@functools.lru_cache(maxsize=16)
def stop_strings(folder: Path | None, strings: tuple[str, ...]) -> StopStrings:
    """For the tokenizer in `folder`."""
    return StopStrings(_tokenizer(folder), strings)


_tokenizer = functools.lru_cache(maxsize=1)(Tokenizer)
