"""The files of a Hugging Face folder: fetching them, and reading parts of their tensors."""

import json
import shutil
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from torch import Tensor

from plait.errors import PlaitError
from plait.models.params import Spec
from plait.sharding import Group

COMPANIONS = ("*.json", "*.txt", "*.jinja", "*.model", "additional_chat_templates/*.jinja")
WEIGHTS, INDEX = "model.safetensors", "model.safetensors.index.json"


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


def read_json(path: Path) -> dict[str, Any]:
    """Empty, if there is no such file."""
    try:
        values = json.loads(path.read_bytes()) if path.is_file() else {}
    except ValueError as error:
        raise PlaitError(f"Cannot read {path}: {error}") from None
    if not isinstance(values, dict):
        raise PlaitError(f"Cannot read {path}: it holds no JSON object.")
    return values


def weight_files(folder: Path) -> list[Path]:
    if (folder / WEIGHTS).is_file():
        return [folder / WEIGHTS]
    if not (folder / INDEX).is_file():
        raise PlaitError(f"{folder} has no {WEIGHTS} or {INDEX}. plait reads safetensors only.")
    return [folder / name for name in sorted(set(read_json(folder / INDEX).get("weight_map", {}).values()))]


def index(paths: Iterable[Path]) -> dict[str, Path]:
    """The file that holds each tensor. Old checkpoints also store RoPE's frequencies, which the config implies."""
    found: dict[str, Path] = {}
    for path in paths:
        with _open(path) as file:
            found |= dict.fromkeys(file.keys(), path)
    return {name: path for name, path in found.items() if not name.endswith("rotary_emb.inv_freq")}


def account(folder: Path, wanted: set[str], found: set[str]) -> None:
    for problem, keys in (("lacks", wanted - found), ("has the unknown tensor", found - wanted)):
        if keys:
            raise PlaitError(
                f"{folder} {problem} {min(keys)}" + (f" and {len(keys) - 1} more." if len(keys) > 1 else ".")
            )


def read(path: Path, spec: Spec, box: tuple[slice, ...] = (slice(None),)) -> Tensor:
    """A part of a tensor, as it is stored. It may still lie in the file."""
    with _open(path) as file:
        check_shape(spec, (stored := file.get_slice(spec.name)).get_shape())
        if any(span.stop is not None and span.start == span.stop for span in box):  # which safetensors may refuse
            return stored[:1].new_empty([span.stop - span.start for span in box])
        return stored[box]


def check_shape(spec: Spec, shape: Sequence[int]) -> None:
    if tuple(shape) != spec.shape:
        raise PlaitError(f"{spec.name} has shape {list(shape)}, but the config needs {list(spec.shape)}.")


def write(everyone: Group, folder: Path, work: Callable[..., object], *args: Any) -> None:
    """The first rank does `work` in `folder`, and all learn of its errors."""

    def on_first() -> None:
        try:
            if everyone.index == 0:
                work(*args)
        except (OSError, SafetensorError) as error:
            raise PlaitError(f"Cannot write {folder}: {error}") from None

    everyone.together(on_first)


def copy_companions(source: Path | None, folder: Path, leave: tuple[str, ...] = ()) -> None:
    """Begin a new folder with the tokenizer, template and generation files of another."""
    if source is None:
        raise PlaitError("Only a model that was loaded from a checkpoint can be saved as one.")
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise PlaitError(f"{folder} is not an empty folder. Save the model somewhere new.")
    folder.mkdir(parents=True, exist_ok=True)
    for path in [path for pattern in COMPANIONS for path in source.glob(pattern)]:
        if not path.name.endswith(".index.json") and path.name not in leave:
            destination = folder / path.relative_to(source)
            destination.parent.mkdir(exist_ok=True)
            shutil.copyfile(path, destination)


@contextmanager
def _open(path: Path) -> Iterator[Any]:
    try:
        with safe_open(path, "pt") as file:
            yield file
    except (OSError, SafetensorError) as error:
        raise PlaitError(f"Cannot read {path}: {error}") from None
