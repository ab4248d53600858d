"""The settings of `plait graph` and `plait profile`: those of a run that shape its programs, and a few of their own."""

# ruff: noqa: RUF009 (`declare` returns a dataclass field)

from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Self

from plait.errors import PlaitError
from plait.run.settings import Setting, Settings, declare

SHARED = (
    *("model", "numerics", "strict", "tp", "cp", "dp", "ep", "overlap", "rollout_tp", "rollout_cp", "rollout_ep"),
    *("prompts_per_step", "group_size", "prompt_tokens", "max_new_tokens", "top_k", "top_p"),
    *("loss", "beta", "entropy_bonus", "token_budget", "cache_tokens", "activation_gib"),
    *("lora_rank", "lora_alpha", "lora_target"),
)


@dataclass(frozen=True, kw_only=True)
class StepSettings(Settings):
    """A step on made-up prompts. Of `Settings` it takes those in `TAKEN`, so a run's config.toml serves as it is."""

    TAKEN: ClassVar[tuple[str, ...]] = SHARED

    data: Any = declare("", None)
    reward: Any = declare("", ())
    out: Any = declare("", None)
    prompt_tokens: int = declare("The tokens in each prompt.", 256, least=1)

    @classmethod
    def declared(cls) -> list[Setting]:
        known = {setting.name: setting for setting in super().declared()}
        return [known[name] for name in cls.TAKEN]


@dataclass(frozen=True, kw_only=True)
class GraphSettings(StepSettings):
    """What `plait graph` takes."""

    TAKEN = ("model", "out", "target", "inductor", *SHARED[1:])

    out: Path = declare("The folder for the page and the text files.", metavar="DIR")
    target: str | None = declare(
        "Such as cpu, cuda:sm_90 or rocm:gfx942.", None, metavar="TARGET", unset="this machine"
    )
    inductor: bool = declare("Also generate Inductor's code, if the target is this machine.", False)

    @classmethod
    def load(cls, config: str | Path | None = None, **overrides: Any) -> Self:
        if config and "out" not in overrides:
            raise PlaitError("Missing --out. That of a --config file is the run's own folder.")
        return super().load(config, **overrides)


@dataclass(frozen=True, kw_only=True)
class ProfileSettings(StepSettings):
    """What `plait profile` takes. By default its step is small enough for a CPU."""

    TAKEN = ("model", "trace", "repeats", *SHARED[1:], "engine", "engine_timeout", "weights_dir", "rank_timeout")

    trace: Path = declare("The trace, for Perfetto.", Path("plait-trace.json.gz"), metavar="FILE.json.gz")
    repeats: int = declare("Timed steps, after one that compiles.", 3, least=1)
    prompts_per_step: int = declare("Prompts in a step.", 4, least=1)
    prompt_tokens: int = declare("The tokens in each prompt.", 48, least=1)
    max_new_tokens: int = declare("The tokens in each completion.", 32, least=1)

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.trace.name.endswith(".json.gz") or self.trace.is_dir() or not self.trace.parent.is_dir():
            raise PlaitError(f"--trace must name a .json.gz file in a folder that exists, not {self.trace}.")
