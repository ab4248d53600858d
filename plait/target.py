"""The hardware that a program is compiled for."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

import torch

from plait.errors import PlaitError

USUAL_GIB = {"gfx942": 192, "gfx90a": 64}  # of a GPU that is not at hand; others count as 80
CGROUP_LIMIT = Path("/sys/fs/cgroup/memory.max")


@dataclass(frozen=True)
class Target:
    """A backend (`cpu`, `cuda` or `rocm`) and, for a GPU, its architecture (`sm_90`, `gfx942`)."""

    backend: str
    arch: str = ""

    @staticmethod
    def parse(text: str) -> "Target":
        if not re.fullmatch(r"cpu|cuda:sm_\d+|rocm:gfx[0-9a-f]+", text):
            raise PlaitError(f"Unknown target {text!r}. Write it like cpu, cuda:sm_90 or rocm:gfx942.")
        return Target(*text.split(":"))

    @staticmethod
    def of(device: torch.device) -> "Target":
        if device.type == "cpu":
            return Target("cpu")
        if device.type != "cuda":
            raise PlaitError(f"plait runs on CPUs and on CUDA and ROCm GPUs, not on {device.type}.")
        gpu = torch.cuda.get_device_properties(device)
        if torch.version.hip:
            return Target("rocm", gpu.gcnArchName.partition(":")[0])
        return Target("cuda", f"sm_{gpu.major}{gpu.minor}")

    def memory(self, ranks: int = 1) -> int:
        """The bytes that one of `ranks` has. On CPUs, those on one machine share its memory."""
        if self.backend == "cpu":
            limit = CGROUP_LIMIT.read_text().strip() if CGROUP_LIMIT.exists() else ""
            total = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
            return min(total, int(limit) if limit.isdigit() else total) // int(
                os.environ.get("LOCAL_WORLD_SIZE", ranks)
            )
        if Target.of(device := default_device()) == self:
            return torch.cuda.get_device_properties(device).total_memory
        return USUAL_GIB.get(self.arch, 80) << 30

    def __str__(self) -> str:
        return f"{self.backend}:{self.arch}" if self.arch else self.backend


def default_device() -> torch.device:
    """The current GPU if there is one, else the CPU."""
    return torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_available() else torch.device("cpu")
