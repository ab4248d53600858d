"""Hugging Face checkpoints, in and out."""

import json
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor

from plait import tree
from plait.errors import PlaitError
from plait.models import files, peft_format
from plait.models.config import Config, read_config
from plait.models.decoder import Model
from plait.models.files import INDEX
from plait.models.params import Adapter, Params, Spec, check_mesh, specs
from plait.models.stacking import pieces, unstack
from plait.models.text import Tokenizer
from plait.sharding import Mesh, gather, is_sharded, layout, mesh_of
from plait.target import default_device

FILE_BYTES = 2 * 10**9


def load(
    name: str | Path, *, device: torch.device | str | None = None, dtype: torch.dtype | None = None, mesh: Mesh = Mesh()
) -> tuple[Model, Params[Tensor]]:
    """The model and its float32 parameters, from a folder or a Hugging Face id. See `describe` for `dtype`.

    An adapter in PEFT's format stands for its base model with the adapter merged in.
    """
    model = describe(name, device=device, dtype=dtype)
    return model, load_params(name, model.config, device=device, mesh=mesh)


def describe(name: str | Path, *, device: torch.device | str | None = None, dtype: torch.dtype | None = None) -> Model:
    """The model without its weights. By default it computes in float32 on a CPU and in bfloat16 on a GPU."""
    folder = peft_format.fetch_base(name, files.COMPANIONS)
    on_cpu = torch.device(device or default_device()).type == "cpu"
    dtype = dtype or (torch.float32 if on_cpu else torch.bfloat16)
    return Model(read_config(folder), dtype, _stop_tokens(folder), folder)


def load_params(
    name: str | Path,
    config: Config,
    *,
    device: torch.device | str | None = None,
    mesh: Mesh = Mesh(),
    dtype: Callable[[Spec, torch.dtype], torch.dtype] = lambda spec, stored: torch.float32,
) -> Params[Tensor]:
    """Account for every tensor, and read this rank's part of each. All ranks of `mesh` call it."""
    check_mesh(config, mesh)
    mesh.connect()
    own = files.fetch(name, patterns := ("*.json", "model*.safetensors", peft_format.WEIGHTS))
    folder, adapters = peft_format.fetch_base(own, patterns), peft_format.read(own, config)
    wanted, structure = tree.flatten(specs(config))
    found = files.index(files.weight_files(folder))
    head = found.pop("lm_head.weight", None) if config.tied else None
    apart = {spec: pieces(spec) for spec in wanted if spec.name not in found}
    names = {name for spec in wanted for name in [piece.name for piece, *_ in apart.get(spec, ())] or [spec.name]}
    files.account(folder, names, set(found))

    def read(spec: Spec, paths: dict[str, Path]) -> Any:
        each = layout(mesh, spec.shape, spec.axes)
        box = each.box()
        empty = partial(torch.empty, [span.stop - span.start for span in box], device=device or default_device())
        if spec not in apart:
            stored = files.read(paths[spec.name], spec, box)
            local = empty(dtype=dtype(spec, stored.dtype))
            if adapter := adapters.get(spec):
                stored = stored + (adapter.b @ (adapter.a * adapter.scale))[box]
            return each.hold(local.copy_(stored))
        local = empty(dtype=dtype(spec, torch.float32))
        for piece, expert, rows in apart[spec]:
            if box[0].start <= expert < box[0].stop:
                local[expert - box[0].start, rows] = files.read(paths[piece.name], piece)
        return each.hold(local)

    leaves = [read(spec, found) for spec in wanted]
    twin = replace(wanted[0], name="lm_head.weight")
    if head and not torch.equal(*tree.tensors([leaves[0], read(twin, {twin.name: head})])):
        raise PlaitError(f"{folder} has a head of its own, but its config.json sets tie_word_embeddings.")
    return tree.unflatten(leaves, structure)


def check_params(config: Config, params: Params[Tensor]) -> None:
    """Refuse parameters that are not this model's."""
    for spec, leaf in paired(config, params):
        files.check_shape(spec, leaf.shape)


def save(model: Model, params: Params[Tensor], folder: str | Path) -> None:
    """Write a Hugging Face folder, with the source checkpoint's tokenizer, template and generation files.

    If the parameters are sharded, all ranks call it. The first writes, and holds one file's tensors at a time.
    """
    from huggingface_hub import split_state_dict_into_shards_factory

    folder = Path(folder)
    write = partial(files.write, mesh_of(params).everyone, folder)
    check_params(model.config, params)
    tensors = {spec.name: (spec, leaf) for spec, leaf in paired(model.config, params)}
    stacked, places = _is_stacked(model), {}
    split = split_state_dict_into_shards_factory(
        tensors,
        get_storage_size=lambda pair: pair[1].nbytes,
        filename_pattern="model{suffix}.safetensors",
        max_shard_size=FILE_BYTES,
    )

    def save_whole(file: str, whole: dict[Spec, Tensor]) -> None:
        named = dict(each for spec, x in whole.items() for each in ([(spec.name, x)] if stacked else unstack(spec, x)))
        save_file(named, folder / file, {"format": "pt"})
        places.update(dict.fromkeys(named, file))

    write(_copy_companions, model, params.embedding.dtype, folder)
    for file, names in split.filename_to_tensors.items():
        whole = {
            spec: gather(leaf, rank=0).detach().cpu().contiguous() for spec, leaf in map(tensors.__getitem__, names)
        }
        write(save_whole, file, whole)
    if split.is_sharded:
        index = {"metadata": split.metadata, "weight_map": places}
        write((folder / INDEX).write_text, json.dumps(index, indent=2) + "\n")


def _copy_companions(model: Model, dtype: torch.dtype, folder: Path) -> None:
    files.copy_companions(model.folder, folder)
    config = files.read_json(folder / "config.json")
    config |= dict.fromkeys({"dtype"} | (config.keys() & {"torch_dtype"}), str(dtype).removeprefix("torch."))
    (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n")


def paired(config: Config, params: Params[Tensor]) -> Iterator[tuple[Spec, Tensor]]:
    """Each parameter with its spec."""
    if any(isinstance(node, Adapter) for node in tree.flatten(params, lambda node: isinstance(node, Adapter))[0]):
        raise PlaitError("Plain parameters are needed here. plait.lora.merge makes them from a base and its adapters.")
    (wanted, structure), (leaves, given) = (
        tree.flatten(specs(config)),
        tree.flatten(replace(params, config=config), is_leaf=is_sharded),
    )
    if given != structure:
        raise PlaitError("These parameters belong to another model: their tree differs from the config's.")
    return zip(wanted, leaves, strict=True)


def _is_stacked(model: Model) -> bool:
    """Whether the model's own checkpoint is at hand, and holds its experts stacked."""
    with suppress(PlaitError):
        names = files.index(files.weight_files(model.folder)) if model.folder else {}
        return any(name.endswith(".experts.down_proj") for name in names)
    return False


def _stop_tokens(folder: Path) -> frozenset[int]:
    """Every end-of-sequence token that the checkpoint declares, in any of its three places."""
    declared = [
        files.read_json(folder / name).get("eos_token_id") for name in ("config.json", "generation_config.json")
    ]
    if (folder / "tokenizer_config.json").is_file():
        declared.append(Tokenizer(folder).eos_id)
    return frozenset(i for ids in declared for i in (ids if isinstance(ids, list) else [ids]) if i is not None)
