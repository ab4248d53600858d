"""Where the KV cache overflows to: host memory, then folders. A tier is used only if it beats computing again."""

import logging
import math
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
import torch.nn.functional as F
from torch import Tensor

from plait import tree
from plait.errors import PlaitError
from plait.models import Model, Params
from plait.rollout.decode import PAGE_SIZE
from plait.rollout.runner import bytes_per_token
from plait.rollout.vllm.engine import Connector, Vllm

if TYPE_CHECKING:
    from plait.rollout.vllm.shelves import Shelves

log = logging.getLogger("plait.rollout")

STAGING_BYTES = 256 << 20  # the host tier that folders need, if none is asked for


@dataclass
class Tiers(Connector):
    """`folder_bytes` bounds all `folders` together. `direct` skips the host, by GPUDirect Storage."""

    host_bytes: int = 0
    folders: tuple[Path, ...] = ()
    folder_bytes: int = 16 << 30
    direct: bool = False
    shelves: "Shelves | None" = field(default=None, init=False)

    def config(self, engine: Vllm, params: Params[Tensor]) -> dict[str, Any] | None:
        from plait.rollout.vllm import offload
        from plait.rollout.vllm.shelves import Shelves

        device, page = engine.device, PAGE_SIZE * bytes_per_token(engine.model)
        if self.direct and (device.type != "cuda" or torch.version.hip or self.host_bytes or not self.folders):
            raise PlaitError("GPUDirect Storage needs an NVIDIA GPU and a KV folder, and takes the host tier's place.")
        if 0 < self.host_bytes < 4 * page:
            raise PlaitError(f"The host tier must hold at least four pages of this model's cache: {4 * page} bytes.")
        floor = recomputing_speed(engine.model, params)

        def worthwhile(tier: object, speed: float) -> bool:
            verdict = "is used" if speed > floor else "is not used"
            log.info(f"KV tier {tier} {verdict}: it reads {speed / 1e6:.0f} MB/s, recomputing makes {floor / 1e6:.0f}.")
            return speed > floor

        if not self.direct and not worthwhile("in host memory", _host_speed(device)):
            return None
        shelves = self.shelves = Shelves(self.folders, self.folder_bytes)
        shelves.weigh(lambda folder, speed: speed if worthwhile(folder, speed) else 0, page)
        if not shelves.shares and not self.host_bytes:
            return None
        options = offload.options(shelves, self.host_bytes or max(STAGING_BYTES, 4 * page), self.direct)
        return {"kv_connector": "OffloadingConnector", "kv_role": "kv_both", "kv_connector_extra_config": options}

    def weights_changed(self) -> None:
        if self.shelves:
            self.shelves.clear()

    def close(self) -> None:
        if self.shelves:
            self.shelves.close()


def recomputing_speed(model: Model, params: Params[Tensor]) -> float:
    """Bytes of cache per second, at best: prefill cannot be faster than its matmuls."""
    weight = (params.layers[0].gate or params.layers[0].q).weight.to(model.dtype)
    x = weight.new_ones(512, weight.shape[1])
    per_weight = _seconds(lambda: F.linear(x, weight)) / (len(x) * weight.numel())
    config = model.config
    unused = len(config.sparse) * (config.experts - config.top) * 3 * config.width * config.expert_mlp
    return bytes_per_token(model) / (per_weight * (sum(map(Tensor.numel, tree.tensors(params.layers))) - unused))


def _host_speed(device: torch.device) -> float:
    host = torch.zeros(16 << 20, dtype=torch.uint8, pin_memory=device.type == "cuda")
    there = torch.zeros_like(host, device=device)
    return host.nbytes / _seconds(lambda: there.copy_(host))


def _seconds(f: Callable[[], Tensor]) -> float:
    best = math.inf
    for _ in range(5):
        started = time.perf_counter()
        f().view(-1)[0].item()  # waits for the device
        best = min(best, time.perf_counter() - started)
    return best
