"""Hugging Face checkpoints, in and out."""

import json
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from plait import tree
from plait.errors import PlaitError
from plait.models.config import Config, read_config
from plait.models.decoder import Model
from plait.models.params import Params, Spec, check_mesh, specs
from plait.models.stacking import pieces, unstack
from plait.models.text import Tokenizer
from plait.sharding import Mesh, gather, is_sharded, layout, mesh_of
from plait.target import default_device

COMPANIONS = ("*.json", "*.txt", "*.jinja", "*.model", "additional_chat_templates/*.jinja")
WEIGHTS, INDEX = "model.safetensors", "model.safetensors.index.json"
FILE_BYTES = 2 * 10**9


def load(
    name: str | Path, *, device: torch.device | str | None = None, dtype: torch.dtype | None = None, mesh: Mesh = Mesh()
) -> tuple[Model, Params[Tensor]]:
    """The model and its float32 parameters, from a folder or a Hugging Face id. See `describe` for `dtype`."""
    model = describe(name, device=device, dtype=dtype)
    return model, load_params(name, model.config, device=device, mesh=mesh)


def describe(name: str | Path, *, device: torch.device | str | None = None, dtype: torch.dtype | None = None) -> Model:
    """The model without its weights. By default it computes in float32 on a CPU and in bfloat16 on a GPU."""
    folder = fetch(name, COMPANIONS)
    on_cpu = torch.device(device or default_device()).type == "cpu"
    dtype = dtype or (torch.float32 if on_cpu else torch.bfloat16)
    return Model(read_config(folder), dtype, _stop_tokens(folder), folder)


def load_params(
    name: str | Path, config: Config, *, device: torch.device | str | None = None, mesh: Mesh = Mesh()
) -> Params[Tensor]:
    """Account for every tensor, and read this rank's part of each. All ranks of `mesh` call it."""
    check_mesh(config, mesh)
    mesh.connect()
    folder = fetch(name, ("*.json", "model*.safetensors"))
    wanted, structure = tree.flatten(specs(config))
    found = _index(folder)
    head = found.pop("lm_head.weight", None) if config.tied else None
    apart = {spec: pieces(spec) for spec in wanted if spec.name not in found}
    names = {name for spec in wanted for name in [piece.name for piece, *_ in apart.get(spec, ())] or [spec.name]}
    for problem, keys in (("lacks", names - found.keys()), ("has the unknown tensor", found.keys() - names)):
        if keys:
            raise PlaitError(
                f"{folder} {problem} {min(keys)}" + (f" and {len(keys) - 1} more." if len(keys) > 1 else ".")
            )

    def read(spec: Spec, files: dict[str, Path]) -> Any:
        each = layout(mesh, spec.shape, spec.axes)
        box = each.box()
        shape = [span.stop - span.start for span in box]
        local = torch.empty(shape, dtype=torch.float32, device=device or default_device())
        if spec not in apart:
            _read(files[spec.name], spec, box, local)
        for piece, expert, rows in apart.get(spec, ()):
            if box[0].start <= expert < box[0].stop:
                _read(files[piece.name], piece, (slice(None),), local[expert - box[0].start, rows])
        return each.hold(local)

    leaves = [read(spec, found) for spec in wanted]
    twin = replace(wanted[0], name="lm_head.weight")
    if head and not torch.equal(*tree.tensors([leaves[0], read(twin, {twin.name: head})])):
        raise PlaitError(f"{folder} has a head of its own, but its config.json sets tie_word_embeddings.")
    return tree.unflatten(leaves, structure)


def check_params(config: Config, params: Params[Tensor]) -> None:
    """Refuse parameters that are not this model's."""
    for spec, leaf in paired(config, params):
        _check_shape(spec, leaf.shape)


def save(model: Model, params: Params[Tensor], folder: str | Path) -> None:
    """Write a Hugging Face folder, with the source checkpoint's tokenizer, template and generation files.

    If the parameters are sharded, all ranks call it. The first writes, and holds one file's tensors at a time.
    """
    from huggingface_hub import split_state_dict_into_shards_factory

    folder, everyone = Path(folder), mesh_of(params).everyone
    check_params(model.config, params)
    tensors = {spec.name: (spec, leaf) for spec, leaf in paired(model.config, params)}
    stacked, files = _is_stacked(model), {}
    split = split_state_dict_into_shards_factory(
        tensors,
        get_storage_size=lambda pair: pair[1].nbytes,
        filename_pattern="model{suffix}.safetensors",
        max_shard_size=FILE_BYTES,
    )

    def write(work: Callable[..., object], *args: Any) -> None:
        def on_first() -> None:
            try:
                if everyone.index == 0:
                    work(*args)
            except (OSError, SafetensorError) as error:
                raise PlaitError(f"Cannot write {folder}: {error}") from None

        everyone.together(on_first)

    def save_whole(file: str, whole: dict[Spec, Tensor]) -> None:
        named = dict(each for spec, x in whole.items() for each in ([(spec.name, x)] if stacked else unstack(spec, x)))
        save_file(named, folder / file, {"format": "pt"})
        files.update(dict.fromkeys(named, file))

    write(_copy_companions, model, params.embedding.dtype, folder)
    for file, names in split.filename_to_tensors.items():
        whole = {
            spec: gather(leaf, rank=0).detach().cpu().contiguous() for spec, leaf in map(tensors.__getitem__, names)
        }
        write(save_whole, file, whole)
    if split.is_sharded:
        index = {"metadata": split.metadata, "weight_map": files}
        write((folder / INDEX).write_text, json.dumps(index, indent=2) + "\n")


def _copy_companions(model: Model, dtype: torch.dtype, folder: Path) -> None:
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
    config |= dict.fromkeys({"dtype"} | (config.keys() & {"torch_dtype"}), str(dtype).removeprefix("torch."))
    (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n")


def weight_files(folder: Path) -> list[Path]:
    if (folder / WEIGHTS).is_file():
        return [folder / WEIGHTS]
    if not (folder / INDEX).is_file():
        raise PlaitError(f"{folder} has no {WEIGHTS} or {INDEX}. plait reads safetensors only.")
    return [folder / name for name in sorted(set(_json(folder / INDEX).get("weight_map", {}).values()))]


def paired(config: Config, params: Params[Tensor]) -> Iterator[tuple[Spec, Tensor]]:
    """Each parameter with its spec."""
    (wanted, structure), (leaves, given) = (
        tree.flatten(specs(config)),
        tree.flatten(replace(params, config=config), is_leaf=is_sharded),
    )
    if given != structure:
        raise PlaitError("These parameters belong to another model: their tree differs from the config's.")
    return zip(wanted, leaves, strict=True)


def _check_shape(spec: Spec, shape: Sequence[int]) -> None:
    if tuple(shape) != spec.shape:
        raise PlaitError(f"{spec.name} has shape {list(shape)}, but the config needs {list(spec.shape)}.")


@contextmanager
def _open(path: Path) -> Iterator[Any]:
    try:
        with safe_open(path, "pt") as file:
            yield file
    except (OSError, SafetensorError) as error:
        raise PlaitError(f"Cannot read {path}: {error}") from None


def _read(path: Path, spec: Spec, box: tuple[slice, ...], into: Tensor) -> None:
    with _open(path) as file:
        _check_shape(spec, (stored := file.get_slice(spec.name)).get_shape())
        if into.numel():
            into.copy_(stored[box])


def _is_stacked(model: Model) -> bool:
    """Whether the model's own checkpoint is at hand, and holds its experts stacked."""
    with suppress(PlaitError):
        return any(name.endswith(".experts.down_proj") for name in (_index(model.folder) if model.folder else ()))
    return False


def _index(folder: Path) -> dict[str, Path]:
    """The file that holds each tensor. Old checkpoints also store RoPE's frequencies, which the config implies."""
    found: dict[str, Path] = {}
    for path in weight_files(folder):
        with _open(path) as file:
            found |= dict.fromkeys(file.keys(), path)
    return {name: path for name, path in found.items() if not name.endswith("rotary_emb.inv_freq")}


def fetch(name: str | Path, patterns: tuple[str, ...]) -> Path:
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
