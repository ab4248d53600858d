"""The stored form of a training state, and the fingerprint of the model that it started from.

Later versions must open what this one writes: a change of keys or meaning needs a new `FORMAT`, beside the old one.
"""

import hashlib
import json
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch.distributed.checkpoint as dcp

from plait import models, rl, tree
from plait.errors import PlaitError
from plait.run.folder import read_json

FORMAT = 1
MANIFEST = "checkpoint.json"
DESCRIPTIONS = ("config.json", "generation_config.json", "tokenizer*", "vocab.json", "merges.txt", "*.jinja")


def save(state: rl.State, step: int, folder: Path) -> None:
    tensors = tree.named_tensors(state)
    # The writer keeps the host copy of every tensor in a file until that file is done.
    on_host = all(tensor.is_cpu for tensor in tensors.values())
    writer = dcp.FileSystemWriter(folder, single_file_per_rank=on_host, sync_files=False)
    with _reported(f"Cannot save the checkpoint of step {step}"):
        dcp.save(tensors, storage_writer=writer, no_dist=True)
    (folder / MANIFEST).write_text(json.dumps({"format": FORMAT, "step": step}) + "\n")


def restore(state: rl.State, folder: Path) -> None:
    """Overwrite `state` in place, a tensor at a time."""
    if (found := read_json(folder / MANIFEST).get("format")) != FORMAT:
        raise PlaitError(f"{folder} is in checkpoint format {found}, and this plait reads {FORMAT}. Upgrade plait.")
    with _reported(f"{folder} is damaged. Delete it to continue from the checkpoint before it"):
        dcp.load(tree.named_tensors(state), storage_reader=dcp.FileSystemReader(folder), no_dist=True)


def fingerprint(model: models.Model) -> str:
    """Of the weights, the config and the tokenizer, wherever they lie."""
    assert model.folder
    described = sorted(path for pattern in DESCRIPTIONS for path in model.folder.glob(pattern) if path.is_file())
    digest = hashlib.sha256()
    for path in described + models.weight_files(model.folder):
        with path.open("rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()


@contextmanager
def _reported(problem: str) -> Iterator[None]:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "torch.distributed is .*single process")
        try:
            yield
        except dcp.CheckpointException as error:
            cause, _ = next(iter(error.failures.values()))
            if isinstance(cause, KeyboardInterrupt):
                raise cause from None
            reason = str(cause.__context__ if isinstance(cause.__context__, OSError) else cause).partition("\n")[0]
            raise PlaitError(f"{problem}: {type(cause).__name__}: {reason:.200}") from None
