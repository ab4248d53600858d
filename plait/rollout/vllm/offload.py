"""Puts vLLM's offloading connector on plait's shelves, and lets it copy when the device is a CPU."""

import ctypes
from types import SimpleNamespace
from typing import Any

import numpy as np
from vllm.platforms import PlatformEnum
from vllm.v1.kv_offload.cpu.engines.base import CopyBatch, CopyEngine, CopyStream
from vllm.v1.kv_offload.cpu.platforms.base import DeviceRuntime, RuntimeCapabilities
from vllm.v1.kv_offload.cpu.platforms.factory import DeviceRuntimeFactory
from vllm.v1.kv_offload.fs.manager import FSOffloadingManager
from vllm.v1.kv_offload.fs.spec import FSOffloadingSpec
from vllm.v1.kv_offload.tiering.fs.manager import FileSystemTierManager, FsAsyncLookupManager

from plait.rollout.vllm.shelves import Shelves


def options(shelves: Shelves, host_bytes: int, direct: bool) -> dict[str, Any]:
    """The connector's own configuration. Completions are stored too, since a preempted request needs them back."""
    common = {"offload_prompt_only": False}
    if not shelves.shares:
        return common | {"cpu_bytes_to_use": host_bytes}
    place = {"root_dir": str(next(iter(shelves.shares))), "shelves": shelves.name}
    if direct:
        return common | place | {"spec_name": DirectSpec.__name__, "spec_module_path": __name__}
    tier = place | {"type": FolderTier.__name__, "module_path": __name__}
    return common | {"cpu_bytes_to_use": host_bytes, "spec_name": "TieringOffloadingSpec", "secondary_tiers": [tier]}


class FolderTier(FileSystemTierManager):
    """Files behind the host tier."""

    def __init__(self, *, shelves: str, **options: Any) -> None:
        super().__init__(**options)
        self.file_mapper = Shelves.named[shelves]
        self._lookup_manager.shutdown()  # type: ignore[has-type]
        self._lookup_manager = FsAsyncLookupManager(self.file_mapper, self.tier_type)

    def submit_store(self, job: Any) -> None:
        fits = [self.file_mapper.admit(key, self.block_size_bytes) for key in job.keys]
        keys, chunks = [key for key, fit in zip(job.keys, fits, strict=True) if fit], job.chunk_ids[fits]
        super().submit_store(
            SimpleNamespace(job_id=job.job_id, req_context=job.req_context, keys=keys, chunk_ids=chunks)
        )


class DirectSpec(FSOffloadingSpec):
    """Files that the GPU reads and writes itself."""

    extra_config_keys = FSOffloadingSpec.extra_config_keys | {"shelves"}

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        self.file_mapper = Shelves.named[self.extra_config["shelves"]]
        self._manager = BoundedManager(self.file_mapper, config.worker_kv_bytes_per_block * self.blocks_per_chunk)


class BoundedManager(FSOffloadingManager):
    def __init__(self, shelves: Shelves, block_bytes: int) -> None:
        super().__init__(shelves)
        self.shelves, self.block_bytes = shelves, block_bytes

    def prepare_store(self, keys: Any, *args: Any, **options: Any) -> Any:
        return super().prepare_store(
            [key for key in keys if self.shelves.admit(key, self.block_bytes)], *args, **options
        )


class Memmove(CopyStream):
    """Every copy is over when `submit` returns, so there is never anything to wait for."""

    def submit(self, batch: CopyBatch, count: int) -> None:
        for copy in np.stack([batch.dst_ptrs, batch.src_ptrs, batch.sizes], 1)[:count].tolist():
            ctypes.memmove(*copy)

    def done(self) -> bool:
        return True

    def wait_for(self, previous: CopyStream | None = None) -> None:
        pass

    wait_for_compute = make_compute_wait = synchronize = abort = elapsed_seconds = wait_for


class HostCopies(CopyEngine):
    def __init__(self, device_to_cpu: bool) -> None:
        self.device_to_cpu = device_to_cpu

    def new_stream(self) -> CopyStream:
        return Memmove()

    def new_batch(self, count: int) -> CopyBatch:
        return CopyBatch(*np.empty((3, count), np.int64))


class CpuRuntime(DeviceRuntime):
    capabilities = RuntimeCapabilities(cpu_offload=True, shared_region=True)

    def create_copy_engine(self, *, device_to_cpu: bool, **_: Any) -> CopyEngine:
        return HostCopies(device_to_cpu)


DeviceRuntimeFactory.register(PlatformEnum.CPU, __name__, CpuRuntime.__name__)
