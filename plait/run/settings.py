"""Every setting, declared once. The command line, the TOML file and the manual's table follow from these classes."""

# ruff: noqa: RUF009 (`declare` returns a dataclass field)

import dataclasses
import difflib
import math
import os
import tomllib
import types
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import MISSING, dataclass
from pathlib import Path
from typing import Any, Self, get_args, get_origin

from plait.errors import PlaitError
from plait.run.files import read_text

URL = "URL"  # among a setting's choices, it stands for any
KINDS = {bool: "true or false", int: "a whole number", float: "a number", str: "text", Path: "a path"}
TRL_NAMES = {
    "learning_rate": "lr",
    "loss_type": "loss",
    "max_completion_length": "max_new_tokens",
    "max_steps": "steps",
    "num_generations": "group_size",
    "output_dir": "out",
    "reward_funcs": "reward",
    "reward_weights": "reward_weight",
    "save_steps": "save_every",
}
OVERLAP = {"auto": None, "on": True, "off": False}


@dataclass(frozen=True)
class Setting:
    """One field of `Settings`: what it means, and which values it takes."""

    name: str
    kind: type
    default: Any
    help: str
    metavar: str | None = None
    least: float | None = None
    above: float | None = None
    most: float | None = None
    choices: tuple[str, ...] = ()
    unset: str = "none"  # what a default of None stands for
    may_change: bool = False  # when a run is continued
    item: type = str  # of a list
    functions: bool = False  # may a list hold them, from Python?

    @property
    def option(self) -> str:
        return "--" + self.name.replace("_", "-")

    @property
    def placeholder(self) -> str:
        return self.metavar or "|".join(self.choices) or {int: "N", float: "X", Path: "FILE"}.get(self.kind, "")

    @property
    def shown_default(self) -> str:
        return (
            "required" if self.default is MISSING else self.unset if self.default is None else str(self.default).lower()
        )

    def check(self, value: Any, label: str) -> Any:
        """`value` as this setting's type, or an error that calls the setting `label`."""

        def require(holds: bool, wanted: str, hint: str = "") -> None:
            if not holds:
                raise PlaitError(f"{label} must be {wanted}, not {value!r}.{hint}")

        if value is None and self.default is None:
            return None
        if self.kind is list:
            items = value if isinstance(value, list | tuple) else [value]
            require(bool(items), f"{KINDS[self.item]} or a list of {'texts' if self.item is str else 'numbers'}")
            return [self._check_item(item, label) for item in items]
        value = os.fspath(value) if isinstance(value, os.PathLike) else value
        accepted = {float: (int, float), Path: (str,)}.get(self.kind, (self.kind,))
        require(isinstance(value, accepted) and isinstance(value, bool) == (self.kind is bool), KINDS[self.kind])
        if isinstance(value, str):
            require(bool(value) and "\0" not in value, KINDS[self.kind])
            chosen = (
                URL if value.lower().startswith(("http://", "https://")) else value.lower() if value == URL else value
            )
            require(not self.choices or chosen in self.choices, " or ".join(self.choices), suggest(value, self.choices))
            return Path(os.path.expanduser(value)) if self.kind is Path else value  # noqa: PTH111 (Path's can raise)
        require(-math.inf < value < math.inf, "finite")
        require(self.least is None or value >= self.least, f"at least {self.least}")
        require(self.above is None or value > self.above, f"above {self.above}")
        require(self.most is None or value <= self.most, f"at most {self.most}")
        return self.kind(value)

    def _check_item(self, item: Any, label: str) -> Any:
        if self.functions and callable(item):
            return item
        if isinstance(item, str):  # as the command line gives every item
            with suppress(ValueError):
                item = self.item(item)
        return dataclasses.replace(self, kind=self.item, default=MISSING).check(item, label)


def declare(help: str, default: Any = MISSING, **rules: Any) -> Any:
    return dataclasses.field(default=default, metadata={"help": help, **rules})


@dataclass(frozen=True, kw_only=True)
class EngineSettings:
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
        for setting in self.declared():
            object.__setattr__(self, setting.name, setting.check(getattr(self, setting.name), setting.option))
        if self.strict and self.numerics == "native":
            raise PlaitError("--strict refuses the mismatch that --numerics native allows. Choose one of them.")

    @classmethod
    def declared(cls) -> list[Setting]:
        """The settings, the required ones first."""
        fields = sorted(dataclasses.fields(cls), key=lambda field: field.default is not MISSING)
        return [Setting(field.name, _kind(field.type), field.default, **field.metadata) for field in fields]

    @classmethod
    def load(cls, config: str | Path | None = None, **overrides: Any) -> Self:
        """The settings in the TOML file `config`, with `overrides` on top."""
        names = {setting.name for setting in cls.declared()}
        stored = _read_toml(Path(config), cls) if config else {}
        values = {name: value for name, value in stored.items() if name in names} | overrides
        if missing := [s.option for s in cls.declared() if s.default is MISSING and s.name not in values]:
            raise PlaitError(f"Missing {', '.join(missing)}. Give each as an option, or in a --config file.")
        return cls(**values)


@dataclass(frozen=True, kw_only=True)
class ServeSettings(EngineSettings):
    """What `plait serve` takes."""

    host: str = declare("The address to listen on. Any but loopback needs PLAIT_TOKEN.", "127.0.0.1", metavar="HOST")
    port: int = declare("The port. 0 takes a free one.", 8000, least=0, most=65535)
    role: str = declare("Do all of a request, or one half.", "both", choices=("both", "prefill", "decode"))
    kv_host_buffer: bool = declare("Hand KV over through host memory, where NIXL cannot reach the GPUs.", False)


@dataclass(frozen=True, kw_only=True)
class EvalSettings(EngineSettings):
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
    max_new_tokens: int = declare("The most tokens in a completion.", 512, least=1)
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
class Settings(EvalSettings):
    """What `plait train` takes."""

    out: Path = declare("The run folder. The same command continues the run in it.", metavar="DIR", may_change=True)
    eval_data: Path | None = declare("Held-out prompts, evaluated before the first step and after the last.", None)
    steps: int = declare("The step at which the run ends.", 100, least=1, may_change=True)
    prompts_per_step: int = declare("Prompts in a step.", 8, least=1)
    group_size: int = declare("Completions of each prompt.", 8, least=2)
    temperature: float = declare("The sampling temperature.", 1.0, above=0)
    ignore_eos: bool = declare("Sample on past stop tokens, so that all completions are equally long.", False)
    seed: int = declare("Decides the data order and every sample.", 0, least=0)
    loss: str = declare("Average over the step's tokens, or per completion first.", "dapo", choices=("dapo", "grpo"))
    beta: float = declare("The weight of the KL penalty against the base model.", 0.0, least=0)
    importance_cap: float = declare("With --numerics native, the largest weight of a token.", 3.0, least=1)
    lr: float = declare("AdamW's learning rate.", 1e-6, least=0)
    weight_decay: float = declare("AdamW's weight decay.", 0.0, least=0)
    max_grad_norm: float = declare("The norm to which the gradient is clipped.", 1.0, above=0)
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


def suggest(word: str, known: Iterable[str]) -> str:
    """A sentence that names the nearest of `known`, if one is near."""
    return "".join(f" Did you mean {match}?" for match in difflib.get_close_matches(word.lower(), list(known), n=1))


def _kind(annotation: Any) -> type:
    return (
        _kind(get_args(annotation)[0])
        if isinstance(annotation, types.UnionType)
        else get_origin(annotation) or annotation
    )


def _read_toml(path: Path, command: type[EngineSettings]) -> Mapping[str, Any]:
    try:
        values = tomllib.loads(read_text(path))
    except (ValueError, RecursionError) as error:
        raise PlaitError(f"{path} is not valid TOML: {error}") from None
    declared = {setting.name: setting for setting in Settings.declared() + command.declared()}
    for key, value in values.items():
        if key not in declared:
            hint = " Settings stand at the top of the file, in no [table]." if isinstance(value, dict) else ""
            raise PlaitError(f"{path}: unknown setting {key!r}.{hint or suggest(TRL_NAMES.get(key, key), declared)}")
    return {key: declared[key].check(value, f"{path}: {key}") for key, value in values.items()}
