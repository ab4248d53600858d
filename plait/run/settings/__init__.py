"""Every setting, declared once. The command line, the TOML file and the manual's table follow from these classes."""

# ruff: noqa: RUF009 (`declare` returns a dataclass field)

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from plait.errors import PlaitError
from plait.run.settings.declaring import URL, Declared, Setting, declare, suggest
from plait.run.settings.episodes import EpisodeSettings
from plait.run.settings.learning import LearningSettings
from plait.run.settings.lora import LoraSettings
from plait.run.settings.sampling import CompletionSettings, SamplingSettings

__all__ = ["EngineSettings", "EvalSettings", "ServeSettings", "Setting", "Settings", "declare", "suggest"]

OVERLAP = {"auto": None, "on": True, "off": False}


@dataclass(frozen=True, kw_only=True)
class EngineSettings(Declared):
    """What every command takes that starts an engine."""

    model: str = declare("A Hugging Face id, or a folder with a checkpoint.", metavar="ID_OR_DIR")
    numerics: str = declare(
        "Bit for bit, or the vendor's kernels and vLLM's stock model.", "exact", choices=("exact", "native")
    )
    strict: bool = declare("Make a log-probability mismatch or a kernel fallback an error.", False, may_change=True)
    cache_tokens: int | None = declare(
        "The size of the sampler's KV cache.", None, unset="by memory", least=1, may_change=True
    )
    kv_host_gib: float = declare("Host memory into which vLLM's KV cache overflows.", 0.0, least=0, may_change=True)
    kv_folder: list[str] | None = declare(
        "A folder into which that overflows. Repeat it for several drives.", None, metavar="DIR", may_change=True
    )
    kv_folder_gib: float = declare("The most that all KV folders hold together.", 16.0, above=0, may_change=True)
    kv_direct: bool = declare("Reach the KV folders by GPUDirect Storage, past the host.", False, may_change=True)
    weights_dir: Path | None = declare(
        "A folder shared by trainer and servers, for the weights.",
        None,
        metavar="DIR",
        unset="over NIXL",
        may_change=True,
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.strict and self.numerics == "native":
            raise PlaitError("--strict refuses the mismatch that --numerics native allows. Choose one of them.")

    @classmethod
    def in_files(cls) -> list[Setting]:
        """Every command takes its part of a training run's file."""
        return Settings.declared() + cls.declared()


@dataclass(frozen=True, kw_only=True)
class ServeSettings(EngineSettings):
    """What `plait serve` takes."""

    host: str = declare("The address to listen on. Any but loopback needs PLAIT_TOKEN.", "127.0.0.1", metavar="HOST")
    port: int = declare("The port. 0 takes a free one.", 8000, least=0, most=65535)
    role: str = declare("Do all of a request, or one half.", "both", choices=("both", "prefill", "decode"))
    kv_host_buffer: bool = declare("Hand KV over through host memory, where NIXL cannot reach the GPUs.", False)


@dataclass(frozen=True, kw_only=True)
class EvalSettings(EpisodeSettings, CompletionSettings, EngineSettings):
    """What `plait eval` takes."""

    data: Path = declare("The prompts: JSON Lines, JSON, CSV, TSV, Parquet, or hf:NAME:SPLIT.")
    reward: list[str | Callable[..., Any]] = declare(
        "exact, math or FILE.py:FUNC. Repeat it to sum several.", metavar="REWARD", functions=True
    )
    prompt_field: str = declare("The column that holds the prompt.", "prompt", metavar="NAME")
    answer_field: str = declare("The column that holds the right answer.", "answer", metavar="NAME")
    prompt_template: str | None = declare(
        "Make the prompt from this, with each {column} filled in.", None, metavar="TEXT"
    )
    system_prompt: str | None = declare("Put this system message first. It implies --chat.", None, metavar="TEXT")
    chat: bool = declare("Send a prompt that is text as a user's message, through the chat template.", False)
    reward_weight: list[float] | None = declare(
        "A reward's weight in the sum. Give one for each.", None, metavar="X", unset="1", item=float
    )
    reward_per: list[str] | None = declare(
        "What one call of your reward gets. Give one for all, or one for each.",
        None,
        unset="step",
        choices=("step", "group", "completion"),
        may_change=True,
    )
    reward_workers: int | None = declare(
        "Processes for the calls per group or completion.", None, unset="the cores, up to 8", least=1, may_change=True
    )
    reward_timeout: float = declare(
        "The limit on one call of a reward.", 300.0, metavar="SECONDS", above=0, may_change=True
    )
    engine: str = declare(
        "The sampler. Put commas between several servers.",
        "auto",
        choices=("auto", "embedded", "vllm", URL),
        may_change=True,
    )
    engine_timeout: float = declare(
        "How long a server may show no progress.", 120.0, metavar="SECONDS", above=0, most=86400, may_change=True
    )
    tp: int = declare("Ranks that share each layer's heads, MLP and vocabulary.", 1, least=1, may_change=True)
    cp: int = declare("Ranks that share the tokens of each sequence.", 1, least=1, may_change=True)
    ep: int = declare("Ranks that share each layer's experts, and the batch as --dp's do.", 1, least=1, may_change=True)
    overlap: str = declare(
        "Hide the experts' traffic behind half a batch. auto: where it leaves a machine.",
        "auto",
        choices=tuple(OVERLAP),
        may_change=True,
    )
    dp: int | None = declare(
        "Ranks that share the batch and the state.",
        None,
        unset="1, or torchrun's other ranks",
        least=1,
        may_change=True,
    )
    rollout_tp: int | None = declare("The sampler's --tp.", None, unset="as --tp", least=1, may_change=True)
    rollout_ep: int | None = declare("The sampler's --ep.", None, unset="as --ep", least=1, may_change=True)
    rollout_cp: int = declare("The sampler's --cp. The other ranks sample side by side.", 1, least=1, may_change=True)
    rank_timeout: float = declare(
        "How long a rank may give no sign of life.", 60.0, metavar="SECONDS", least=3, most=86400, may_change=True
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        count = len(self.reward)
        if self.reward_weight and len(self.reward_weight) != count:
            raise PlaitError(f"Give one --reward-weight for each --reward: {count}, not {len(self.reward_weight)}.")
        if self.reward_per and len(self.reward_per) not in (1, count):
            raise PlaitError(f"Give one --reward-per, or one for each --reward: {count}, not {len(self.reward_per)}.")


@dataclass(frozen=True, kw_only=True)
class Settings(LoraSettings, LearningSettings, SamplingSettings, EvalSettings):
    """What `plait train` takes."""

    out: Path = declare("The run folder. The same command continues the run in it.", metavar="DIR", may_change=True)
    eval_data: Path | None = declare("Held-out prompts, evaluated before the first step and after the last.", None)
    seed: int = declare("Decides the data order and every sample.", 0, least=0)
    token_budget: int | None = declare(
        "Tokens in a micro-batch. Lower it to save memory.", None, unset="by device", least=1, may_change=True
    )
    activation_gib: float | None = declare(
        "Memory for activations, past which layers are computed again.",
        None,
        unset="by memory",
        least=0,
        may_change=True,
    )
    log_to: list[str] | None = declare(
        "Also send the metrics there. Repeat it for both.", None, choices=("tensorboard", "wandb"), may_change=True
    )
    save_every: int | None = declare("Also save a checkpoint every N steps.", None, least=1, may_change=True)
    save_minutes: float = declare("The longest time between checkpoints.", 10.0, above=0, may_change=True)
    keep_checkpoints: int = declare("How many of the newest checkpoints stay.", 2, least=1, may_change=True)
