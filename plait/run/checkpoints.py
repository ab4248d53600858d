"""The stored form of a training state, and the fingerprint of the model that it started from.

It is a `torch.distributed.checkpoint` folder of whole tensors in parts, so any layout reads what any other wrote.
Later versions must open what this one writes: a change of keys or meaning needs a new `FORMAT`, beside the old one.
"""

import hashlib
import json
import warnings
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
import xxhash
from torch import Tensor
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, MetadataIndex, TensorProperties
from torch.distributed.checkpoint.planner import TensorWriteData, WriteItemType
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list

from plait import models, rl, tree
from plait.errors import PlaitError
from plait.run.folder import read_json
from plait.sharding import Group, Sharded, is_sharded

FORMAT = 1
MANIFEST, INDEX = "checkpoint.json", ".metadata"
DESCRIPTIONS = ("config.json", "generation_config.json", "tokenizer*", "vocab.json", "merges.txt", "*.jinja")


class Damaged(PlaitError):
    """The checkpoint's files are not as they were written."""


class _Parts:
    """This rank's part of each of a state's tensors."""

    def __init__(self, state: rl.State) -> None:
        leaves = tree.named_leaves(state, is_sharded)
        self.tensors: dict[str, Tensor] = {name: x.local if isinstance(x, Sharded) else x for name, x in leaves.items()}
        self.shapes = {name: x.shape for name, x in leaves.items()}
        starts = {n: [s.start for s in x.layout.box()] if is_sharded(x) else [0] * x.ndim for n, x in leaves.items()}
        self.chunks = {
            name: ChunkStorageMetadata(torch.Size(starts[name]), x.shape)
            for name, x in self.tensors.items()
            if x.numel()
        }


class _Saver(_Parts, dcp.DefaultSavePlanner):
    def __init__(self, state: rl.State) -> None:
        dcp.DefaultSavePlanner.__init__(self, flatten_state_dict=False)
        _Parts.__init__(self, state)
        self.tensors = {name: x.cpu() for name, x in self.tensors.items()}

    def create_local_plan(self) -> dcp.SavePlan:
        def item(name: str, chunk: ChunkStorageMetadata) -> dcp.WriteItem:
            data = TensorWriteData(chunk, TensorProperties.create_from_tensor(self.tensors[name]), self.shapes[name])
            return dcp.WriteItem(MetadataIndex(name, chunk.offsets), WriteItemType.SHARD, tensor_data=data)

        return dcp.SavePlan([item(name, chunk) for name, chunk in self.chunks.items()])

    def lookup_object(self, index: MetadataIndex) -> Tensor:
        return self.tensors[index.fqn]


class _Loader(_Parts, dcp.DefaultLoadPlanner):
    def __init__(self, state: rl.State, prefix: str) -> None:
        _Parts.__init__(self, state)
        self.prefix = prefix

    def set_up_planner(self, state_dict: Any, metadata: Any = None, is_coordinator: bool = False) -> None:
        self.stored = {name: x for name, x in metadata.state_dict_metadata.items() if name.startswith(self.prefix)}

    def create_local_plan(self) -> dcp.LoadPlan:
        if {name: each.size for name, each in self.stored.items()} != self.shapes:
            raise ValueError("it holds other tensors than this run's state")
        reads = [
            create_read_items_for_chunk_list(name, self.stored[name], [chunk]) for name, chunk in self.chunks.items()
        ]
        return dcp.LoadPlan([item for items in reads for item in items])

    def lookup_tensor(self, index: MetadataIndex) -> Tensor:
        return self.tensors[index.fqn]


class Saving:
    """A checkpoint that a thread is writing. All ranks make one, and `finish` it.

    A state on the CPU is read where it lies, so it must not change in between.
    """

    def __init__(self, state: rl.State, step: int, folder: Path, everyone: Group) -> None:
        self.step, self.folder, self.everyone, saver = step, folder, everyone, _Saver(state)
        self.writer = dcp.FileSystemWriter(folder, per_thread_copy_ahead=0)
        plans, self.metadata = saver.create_global_plan(everyone.exchange(saver.create_local_plan()))
        plan = self.writer.prepare_global_plan(plans)[everyone.index]

        def write() -> tuple[list[Any], dict[str, str]]:
            with self._reported():
                folder.mkdir(exist_ok=True)
                results = self.writer.write_data(plan, saver).wait()
                return results, _checksums(folder, {result.storage_data.relative_path for result in results})

        pool = ThreadPoolExecutor(1)
        self.written = pool.submit(write)
        pool.shutdown(wait=False)

    def finish(self) -> None:
        results, checksums = zip(*self.everyone.together(self.written.result), strict=True)

        def describe() -> None:
            files = {name: checksum for each in checksums for name, checksum in each.items()}
            with self._reported():
                if lacking := [name for name in files if not (self.folder / name).exists()]:
                    raise OSError(f"the first rank cannot see {lacking[0]}. All ranks must share the run folder")
                self.writer.finish(self.metadata, list(results))
                manifest = {"format": FORMAT, "step": self.step, "xxh3": files | _checksums(self.folder, {INDEX})}
                (self.folder / MANIFEST).write_text(json.dumps(manifest) + "\n")

        self.everyone.together(describe if self.everyone.index == 0 else lambda: None)

    def _reported(self) -> Any:
        return _reported(PlaitError, f"Cannot save the checkpoint of step {self.step}")


def restore(state: rl.State, folder: Path, everyone: Group, optimizer: bool = True) -> None:
    """Check the files, and overwrite `state` in place, a tensor at a time. All ranks call it.

    Without `optimizer`, the state has none, and only the parameters are read.
    """

    def check() -> None:
        with _reported(Damaged, f"{folder} is damaged"):
            manifest = read_json(folder / MANIFEST)
            found, expected = int(manifest["format"]), dict(manifest.get("xxh3", {}))
        if found != FORMAT:
            raise PlaitError(f"{folder} is in checkpoint format {found}, and this plait reads {FORMAT}. Upgrade plait.")
        with _reported(Damaged, f"{folder} is damaged"):
            for name, checksum in _checksums(folder, set(sorted(expected)[everyone.index :: everyone.size])).items():
                if checksum != expected[name]:
                    raise ValueError(f"{name} does not have its checksum")

    def load() -> None:
        with _reported(Damaged, f"{folder} is damaged"), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is .*single process")
            planner = _Loader(state, "" if optimizer else "params.")
            dcp.load({}, storage_reader=dcp.FileSystemReader(folder), planner=planner, no_dist=True)

    everyone.together(check)
    everyone.together(load)


def fingerprint(model: models.Model) -> str:
    """Of the weights, the config and the tokenizer, wherever they lie."""
    assert model.folder
    described = sorted(path for pattern in DESCRIPTIONS for path in model.folder.glob(pattern) if path.is_file())
    digests = (_digest(path, "sha256") for path in described + models.weight_files(model.folder))
    return hashlib.sha256(b"".join(digests)).hexdigest()


def _digest(path: Path, algorithm: Any) -> bytes:
    with path.open("rb") as file:
        return hashlib.file_digest(file, algorithm).digest()


def _checksums(folder: Path, names: set[str]) -> dict[str, str]:
    return {name: _digest(folder / name, xxhash.xxh3_128).hex() for name in sorted(names)}


@contextmanager
def _reported(kind: type[PlaitError], problem: str) -> Iterator[None]:
    try:
        yield
    except (Exception, dcp.CheckpointException) as error:
        cause = next(iter(error.failures.values()))[0] if isinstance(error, dcp.CheckpointException) else error
        if isinstance(cause, KeyboardInterrupt):
            raise cause from None
        reason = str(cause.__context__ if isinstance(cause.__context__, OSError) else cause).partition("\n")[0]
        raise kind(f"{problem}: {reason.rstrip('.') or type(cause).__name__:.200}.") from None
