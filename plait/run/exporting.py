"""`plait export`: a Hugging Face model or a PEFT adapter, from any checkpoint of a run."""

import tempfile
from pathlib import Path
from typing import Any

import torch

from plait import lora, models, rl, tree
from plait.errors import PlaitError
from plait.models.adapters import adapter_specs
from plait.models.files import COMPANIONS, fetch
from plait.models.peft_format import is_adapter
from plait.run import checkpoints, files
from plait.run.folder import IDENTITY, Folder, read_json
from plait.run.settings import Settings
from plait.sharding import Mesh

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}


def export(
    source: str | Path, out: str | Path, *, merge: bool = False, dtype: str = "float32", model: str | None = None
) -> Path:
    """Write `out` from a run folder's newest checkpoint, from one checkpoint, or from a model or an adapter.

    Adapters stay adapters unless `merge`. `model` is a run's base model, if that has moved. All happens on the CPU.
    """
    source, out = Path(source).expanduser(), Path(out).expanduser()
    if dtype not in DTYPES:
        raise PlaitError(f"--dtype must be {' or '.join(DTYPES)}, not {dtype!r}.")
    if not source.is_dir():
        raise PlaitError(f"Cannot find the folder {source}.")
    with files.writing(out):
        if out.exists() and (not out.is_dir() or any(out.iterdir())):
            raise PlaitError(f"{out} is not an empty folder. Choose another --out.")
    if (source / IDENTITY).is_file() or (source / checkpoints.MANIFEST).is_file():
        base, described, params = _trained(source, model, torch.float32 if merge else DTYPES[dtype])
    elif model:
        raise PlaitError(f"--model names the base model of a run, and {source} is neither a run nor a checkpoint.")
    elif is_adapter(source) and not merge:
        raise PlaitError(f"{source} is an adapter already. Add --merge to make a whole model of it.")
    else:
        base, (described, params) = "", _whole(source, DTYPES[dtype])
    if merge and isinstance(params, lora.Adapters):
        with tempfile.TemporaryDirectory() as folder:
            lora.save(described, params, folder)
            described, params = _whole(Path(folder), DTYPES[dtype])

    with files.writing(out):
        out.resolve().parent.mkdir(parents=True, exist_ok=True)
    with files.replacing(out.resolve()) as new:
        if isinstance(params, lora.Adapters):
            lora.save(described, params, new, base)
        else:
            models.save(described, tree.map(lambda x: x.to(DTYPES[dtype]), params), new)
    return out


def _whole(folder: Path, dtype: torch.dtype) -> tuple[models.Model, Any]:
    model = models.describe(folder, device="cpu")
    return model, models.load_params(folder, model.config, device="cpu", dtype=lambda *_: dtype)


def _trained(source: Path, base: str | None, dtype: torch.dtype) -> tuple[str, models.Model, Any]:
    """The base model's name and description, and what the checkpoint holds of weights or adapters."""
    run = source if (source / IDENTITY).is_file() else source.resolve().parent.parent
    if not (run / IDENTITY).is_file():
        raise PlaitError(f"A checkpoint needs its run folder, and {source} does not lie in one's checkpoints/.")
    settings = Settings.load(run / "config.toml", out=run)
    if run is source:
        if not (steps := (folder := Folder(settings)).saved()):
            raise PlaitError(f"The run in {run} has no checkpoint.")
        source = folder.checkpoint(steps[-1])

    base = base or settings.model
    if Path(base).is_absolute() and not Path(base).is_dir():
        raise PlaitError(f"Cannot find the run's base model {base}. Give its new place with --model.")
    model = models.describe(own := fetch(base, (*COMPANIONS, "model*.safetensors")), device="cpu")
    if is_adapter(own) or checkpoints.fingerprint(model) != read_json(run / IDENTITY).get("model"):
        raise PlaitError(f"The run in {run} was started with another base model than {base}. Give that with --model.")

    shapes = adapter_specs(model.config, settings.lora) if settings.lora else models.specs(model.config)
    specs, structure = tree.flatten(shapes)
    params = tree.unflatten([torch.empty(spec.shape, dtype=dtype) for spec in specs], structure)
    checkpoints.restore(rl.State(params, ()), source, Mesh().everyone, optimizer=False)
    return base, model, params
