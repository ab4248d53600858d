"""The settings of low-rank adapters."""

# ruff: noqa: RUF009 (`declare` returns a dataclass field)

from dataclasses import dataclass
from typing import TYPE_CHECKING

from plait.errors import PlaitError
from plait.run.settings.declaring import Declared, declare

if TYPE_CHECKING:
    from plait.models import Lora

# As in `plait.models.adapters`, which is slow to import.
ALPHA, TARGETS = 32.0, ("q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj")


@dataclass(frozen=True, kw_only=True)
class LoraSettings(Declared):
    """Whether adapters are trained in place of the weights, and their shape."""

    lora_rank: int = declare("Freeze the weights, and train adapters of this rank. 0 trains the weights.", 0, least=0)
    lora_alpha: float = declare("An adapter counts alpha / rank times.", ALPHA, above=0)
    lora_target: list[str] | None = declare(
        "A projection that gets adapters, such as q_proj. Repeat it for several.",
        None,
        metavar="NAME",
        unset="all seven",
        choices=TARGETS,
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.lora_rank and (self.lora_target or self.lora_alpha != ALPHA):
            raise PlaitError("--lora-alpha and --lora-target need a --lora-rank.")

    @property
    def lora(self) -> "Lora | None":
        from plait.models import Lora

        return Lora(self.lora_rank, self.lora_alpha, tuple(self.lora_target or TARGETS)) if self.lora_rank else None
