"""Moves weights in buckets, over NIXL or through a shared folder. The sender offers, and each server fetches."""

import base64
import re
import tempfile
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch
import xxhash
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from plait.errors import PlaitError
from plait.rollout.network import prepare_nixl

BUCKET_BYTES = 256 << 20
BUCKET_SECONDS = 60
PREFIX = "plait-weights-"
OTHER_WAY = "If NIXL cannot link the two, give both a shared --weights-dir."

Offer = dict[str, Any]  # plain JSON


def checksum(tensors: Sequence[Tensor]) -> str:
    return combined(digests(tensors))


def combined(parts: Sequence[bytes]) -> str:
    return xxhash.xxh3_128_hexdigest(b"".join(parts))


def digests(tensors: Sequence[Tensor]) -> list[bytes]:
    def digest(tensor: Tensor) -> bytes:
        return xxhash.xxh3_128_digest(tensor.detach().cpu().contiguous().view(torch.uint8).numpy().data)

    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        return list(pool.map(digest, tensors))


def buckets(tensors: Sequence[Tensor], limit: int | None = None) -> list[slice]:
    """Runs of tensors of up to `limit` bytes, or `BUCKET_BYTES`; a larger tensor is a bucket of its own."""
    starts, size = [0], 0
    for i, tensor in enumerate(tensors):
        if size and size + tensor.nbytes > (limit or BUCKET_BYTES):
            starts.append(i)
            size = 0
        size += tensor.nbytes
    return list(map(slice, starts, [*starts[1:], len(tensors)]))


@contextmanager
def offer(tensors: Sequence[Tensor], folder: Path | None, local: bool) -> Iterator[Offer]:
    """Within the block, a server can fetch `tensors`: from `folder`, or without one over NIXL."""
    if folder is None:
        with _agent(tensors, local) as agent:
            metadata = base64.b64encode(agent.get_agent_metadata()).decode()
            places = [(x.data_ptr(), x.nbytes, max(x.get_device(), 0)) for x in tensors]
            yield {"agent": metadata, "memory": "DRAM" if tensors[0].is_cpu else "VRAM", "places": places}
        return
    with ExitStack() as stack:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            path = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix=PREFIX, dir=folder)))
            for number, bucket in enumerate(buckets(tensors)):
                save_file({str(i): x for i, x in enumerate(tensors[bucket])}, path / f"{number}.safetensors")
        except (OSError, SafetensorError) as error:
            raise PlaitError(f"Cannot write weights to {folder}: {error}") from None
        yield {"folder": path.name}


def fetch(source: Offer, tensors: Sequence[Tensor], folder: Path | None, local: bool, beat: Callable[[], None]) -> None:
    """Fill `tensors`, calling `beat` after each bucket. The caller checks what has arrived."""
    try:
        for _ in (
            _read_files(source["folder"], tensors, folder) if "folder" in source else _read(source, tensors, local)
        ):
            beat()
    except PlaitError:
        raise
    except Exception as error:  # NIXL's bindings raise a dozen types with no common base
        raise PlaitError(f"The weights did not arrive: {error!r}. {'' if 'folder' in source else OTHER_WAY}") from None


def _read_files(name: str, tensors: Sequence[Tensor], folder: Path | None) -> Iterator[None]:
    if folder is None or not re.fullmatch(rf"{PREFIX}\w+", name) or not (folder / name).is_dir():
        raise PlaitError("The server cannot see the weights' files. Give it the same shared folder with --weights-dir.")
    for number, bucket in enumerate(buckets(tensors)):
        with safe_open(folder / name / f"{number}.safetensors", "pt") as file:
            for i, tensor in enumerate(tensors[bucket]):
                tensor.copy_(file.get_tensor(str(i)))
        yield


def _read(source: Offer, tensors: Sequence[Tensor], local: bool) -> Iterator[None]:
    places = [tuple(place) for place in source["places"]]  # NIXL's own format for these is a pickle
    if [size for _, size, _ in places] != [tensor.nbytes for tensor in tensors]:
        raise PlaitError("The weights on offer are not of this model's sizes.")
    with _agent(tensors, local) as agent:
        sender = agent.add_remote_agent(base64.b64decode(source["agent"]))
        for bucket in buckets(tensors):
            here, there = (
                agent.get_xfer_descs(list(tensors[bucket])),
                agent.get_xfer_descs(places[bucket], source["memory"]),
            )
            transfer, deadline = agent.initialize_xfer("READ", here, there, sender), time.monotonic() + BUCKET_SECONDS
            state = agent.transfer(transfer)
            while state == "PROC" and time.monotonic() < deadline:
                time.sleep(0.001)
                state = agent.check_xfer_state(transfer)
            agent.release_xfer_handle(transfer)
            if state != "DONE":
                raise PlaitError(f"A bucket of weights did not arrive over NIXL within {BUCKET_SECONDS} s. {OTHER_WAY}")
            yield
        agent.remove_remote_agent(sender)


@contextmanager
def _agent(tensors: Sequence[Tensor], local: bool) -> Iterator[Any]:
    """It lives for one transfer, so nothing listens, and no memory is open to others, in between."""
    prepare_nixl(local)
    from nixl import nixl_agent, nixl_agent_config

    agent = nixl_agent(uuid.uuid4().hex, nixl_agent_config(backends=["UCX"]))
    registered = agent.register_memory(list(tensors))
    try:
        yield agent
    finally:
        agent.deregister_memory(registered)
