"""Hugging Face checkpoints, in and out."""

import json
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from plait import tree
from plait.errors import PlaitError
from plait.models.config import Config, read_config
from plait.models.decoder import Model
from plait.models.params import Params, Spec, specs
from plait.models.text import Tokenizer
from plait.target import default_device

COMPANIONS = ("*.json", "*.txt", "*.jinja", "*.model", "additional_chat_templates/*.jinja")
WEIGHTS, INDEX = "model.safetensors", "model.safetensors.index.json"


def load(
    name: str | Path, *, device: torch.device | str | None = None, dtype: torch.dtype | None = None
) -> tuple[Model, Params[Tensor]]:
    """The model and its float32 parameters, from a folder or a Hugging Face id. See `describe` for `dtype`."""
    model = describe(name, device=device, dtype=dtype)
    return model, load_params(name, model.config, device=device)


def describe(name: str | Path, *, device: torch.device | str | None = None, dtype: torch.dtype | None = None) -> Model:
    """The model without its weights. By default it computes in float32 on a CPU and in bfloat16 on a GPU."""
    folder = _fetch(name, COMPANIONS)
    on_cpu = torch.device(device or default_device()).type == "cpu"
    dtype = dtype or (torch.float32 if on_cpu else torch.bfloat16)
    return Model(read_config(folder), dtype, _stop_tokens(folder), folder)


def load_params(name: str | Path, config: Config, *, device: torch.device | str | None = None) -> Params[Tensor]:
    """Read the weights a tensor at a time, and account for every one of them."""
    folder = _fetch(name, ("*.json", "model*.safetensors"))
    wanted, structure = tree.flatten(specs(config))
    found = {key: tensor.to(device or default_device(), torch.float32, copy=True) for key, tensor in _read(folder)}

    embedding = found.get("model.embed_tokens.weight")
    if config.tied and embedding is not None and not torch.equal(found.pop("lm_head.weight", embedding), embedding):
        raise PlaitError(f"{folder} has a head of its own, but its config.json sets tie_word_embeddings.")
    names = {spec.name for spec in wanted}
    for problem, keys in (("lacks", names - found.keys()), ("has the unknown tensor", found.keys() - names)):
        if keys:
            raise PlaitError(
                f"{folder} {problem} {min(keys)}" + (f" and {len(keys) - 1} more." if len(keys) > 1 else ".")
            )
    params = tree.unflatten([found[spec.name] for spec in wanted], structure)
    check_params(config, params)
    return params


def check_params(config: Config, params: Params[Tensor]) -> None:
    """Refuse parameters that are not this model's."""
    for spec, leaf in paired(config, params):
        if leaf.shape != spec.shape:
            raise PlaitError(f"{spec.name} has shape {list(leaf.shape)}, but the config needs {list(spec.shape)}.")


def save(model: Model, params: Params[Tensor], folder: str | Path) -> None:
    """Write a Hugging Face folder, with the source checkpoint's tokenizer, template and generation files."""
    from huggingface_hub import save_torch_state_dict

    folder = Path(folder)
    check_params(model.config, params)
    if model.folder is None:
        raise PlaitError("Only a model that was loaded from a checkpoint can be saved as one.")
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise PlaitError(f"{folder} is not an empty folder. Save the model somewhere new.")
    for source in [path for pattern in COMPANIONS for path in model.folder.glob(pattern)]:
        if not source.name.endswith(".index.json"):
            destination = folder / source.relative_to(model.folder)
            destination.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(source, destination)
    config = _json(folder / "config.json")
    precision = str(params.embedding.dtype).removeprefix("torch.")
    config |= dict.fromkeys({"dtype"} | (config.keys() & {"torch_dtype"}), precision)
    (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n")
    save_torch_state_dict({spec.name: leaf.detach() for spec, leaf in paired(model.config, params)}, folder)


def weight_files(folder: Path) -> list[Path]:
    if (folder / WEIGHTS).is_file():
        return [folder / WEIGHTS]
    if not (folder / INDEX).is_file():
        raise PlaitError(f"{folder} has no {WEIGHTS} or {INDEX}. plait reads safetensors only.")
    return [folder / name for name in sorted(set(_json(folder / INDEX).get("weight_map", {}).values()))]


def paired(config: Config, params: Params[Tensor]) -> Iterator[tuple[Spec, Tensor]]:
    """Each parameter with its spec."""
    (wanted, structure), (leaves, given) = tree.flatten(specs(config)), tree.flatten(params)
    if given != structure:
        raise PlaitError("These parameters belong to another model: their tree differs from the config's.")
    return zip(wanted, leaves, strict=True)


def _read(folder: Path) -> Iterator[tuple[str, Tensor]]:
    for path in weight_files(folder):
        try:
            with safe_open(path, "pt") as file:
                for key in file.keys():  # noqa: SIM118 (it is no dict)
                    if not key.endswith("rotary_emb.inv_freq"):  # old checkpoints store what the config implies
                        yield key, file.get_tensor(key)
        except (OSError, SafetensorError) as error:
            raise PlaitError(f"Cannot read {path}: {error}") from None


def _fetch(name: str | Path, patterns: tuple[str, ...]) -> Path:
    if Path(name).is_dir():
        return Path(name)
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(str(name), allow_patterns=list(patterns)))
    except Exception as error:  # the hub's client raises its own types, its HTTP library's, and OSError
        cause = str(error).strip().partition("\n")[0]
        raise PlaitError(
            f"The model {str(name)!r} is no folder, and the Hugging Face Hub has not sent it: {cause}"
        ) from None


def _stop_tokens(folder: Path) -> frozenset[int]:
    """Every end-of-sequence token that the checkpoint declares, in any of its three places."""
    declared = [_json(folder / name).get("eos_token_id") for name in ("config.json", "generation_config.json")]
    if (folder / "tokenizer_config.json").is_file():
        declared.append(Tokenizer(folder).eos_id)
    return frozenset(i for ids in declared for i in (ids if isinstance(ids, list) else [ids]) if i is not None)


def _json(path: Path) -> dict[str, Any]:
    try:
        return json.loads(path.read_bytes()) if path.is_file() else {}
    except ValueError as error:
        raise PlaitError(f"Cannot read {path}: {error}") from None
