"""Adapters in PEFT's format, in and out."""

import json
import math
from pathlib import Path
from typing import Any

from safetensors.torch import save_file
from torch import Tensor

from plait import tree
from plait.errors import PlaitError
from plait.models import files
from plait.models.adapters import Adapters, Lora, adapter_specs, factors, targeted
from plait.models.config import Config
from plait.models.decoder import Model
from plait.models.params import Adapter, Spec
from plait.sharding import gather, mesh_of

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"

# Any other key that is switched on may change the maths. Where the adapters are, their tensors' names tell.
UNDERSTOOD = {
    *("peft_type", "base_model_name_or_path", "r", "lora_alpha", "use_rslora", "bias", "init_lora_weights"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "lora_dropout", "inference_mode"),
    *("task_type", "auto_mapping", "peft_version", "megatron_core", "qalora_group_size"),
}
PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")  # others also change the base model's weights


def is_adapter(name: str | Path) -> bool:
    return (files.fetch(name, (CONFIG, "config.json")) / CONFIG).is_file()


def fetch_base(name: str | Path, patterns: tuple[str, ...]) -> Path:
    """The folder of a model, or of an adapter's base model."""
    if not (path := (folder := files.fetch(name, patterns)) / CONFIG).is_file():
        return folder
    base = _settings(path)["base_model_name_or_path"]
    if Path(base).is_absolute() and not Path(base).is_dir():
        raise PlaitError(f"Cannot find the adapter's base model {base}. Correct base_model_name_or_path in {path}.")
    if ((folder := files.fetch(base, patterns)) / CONFIG).is_file():
        raise PlaitError(f"The base model in {path} is an adapter itself. Name a merged model there.")
    return folder


def read(folder: Path, config: Config) -> dict[Spec, Adapter[Tensor]]:
    """Each adapted weight's factors, in float32 on the CPU. A plain model has none."""
    if not (folder / CONFIG).is_file():
        return {}
    settings, found = _settings(folder / CONFIG), files.index([folder / WEIGHTS])
    scale = settings["lora_alpha"] / (math.sqrt(settings["r"]) if settings.get("use_rslora") else settings["r"])
    weights = [weight for layer in targeted(config, Lora(settings["r"])) for weight in layer.values()]
    every = {weight: factors(weight, settings["r"], scale) for weight in weights}
    wanted = {weight: each for weight, each in every.items() if found.keys() & {each.a.name, each.b.name}}
    if not found:
        raise PlaitError(f"{folder / WEIGHTS} holds no tensors.")
    files.account(folder, {spec.name for each in wanted.values() for spec in (each.a, each.b)}, set(found))

    def factor(spec: Spec) -> Tensor:
        return files.read(found[spec.name], spec).float()

    return {weight: Adapter(factor(each.a), factor(each.b), scale) for weight, each in wanted.items()}


def save(model: Model, adapters: Adapters, folder: str | Path, base: str | Path | None = None) -> None:
    """Write a folder that PEFT loads, with the model's tokenizer. If the adapters are sharded, all ranks call it.

    It names `base`, a Hugging Face id or a folder, as its base model; by default the folder that `model` was read from.
    """
    folder, lora, base = Path(folder), adapters.lora, base or model.folder or ""
    everyone, whole = mesh_of(adapters).everyone, tree.tensors(gather(adapters, rank=0))
    names = [spec.name for spec in tree.flatten(adapter_specs(model.config, lora))[0]]
    # In a mixture, PEFT would take a bare `up_proj` for the experts' as well.
    modules = [
        weight.name.removesuffix(".weight") for layer in targeted(model.config, lora) for weight in layer.values()
    ]
    settings = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": str(Path(base).absolute() if Path(base).is_dir() else base),
        "r": lora.rank,
        "lora_alpha": int(lora.alpha) if lora.alpha % 1 == 0 else lora.alpha,
        "target_modules": modules if model.config.sparse else lora.targets,
        "inference_mode": True,
    }

    def write() -> None:
        files.copy_companions(model.folder, folder, leave=("config.json",))
        tensors = {name: x.detach().cpu().contiguous() for name, x in zip(names, whole, strict=True)}
        save_file(tensors, folder / WEIGHTS, {"format": "pt"})
        (folder / CONFIG).write_text(json.dumps(settings, indent=2) + "\n")

    files.write(everyone, folder, write)


def _settings(path: Path) -> dict[str, Any]:
    """Refuse all that is more than `W + s B A`."""
    values = files.read_json(path)
    asked = ["peft_type"] * (values.get("peft_type") != "LORA") + ["bias"] * (values.get("bias", "none") != "none")
    asked += ["init_lora_weights"] * (values.get("init_lora_weights", True) not in PLAIN_STARTS)
    if asked := asked + [key for key, value in values.items() if value and key not in UNDERSTOOD]:
        raise PlaitError(
            f"{path} sets {asked[0]} to {values.get(asked[0])!r}, and plait reads plain LoRA only. Merge it with PEFT."
        )
    base, rank, alpha = (values.get(key) for key in ("base_model_name_or_path", "r", "lora_alpha"))
    if not (base and isinstance(base, str) and isinstance(rank, int) and rank > 0 and isinstance(alpha, int | float)):
        raise PlaitError(f"{path} needs a base_model_name_or_path, a positive r and a lora_alpha.")
    return values
