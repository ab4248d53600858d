"""The settings of low-rank adapters."""

from dataclasses import dataclass

from plait.run.settings.declaring import Declared


@dataclass(frozen=True, kw_only=True)
class LoraSettings(Declared):
    """Whether adapters are trained in place of the weights, and their shape."""
