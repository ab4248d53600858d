"""Lets the official vLLM wheel, whose compiled kernels are for GPUs, run on a CPU."""

import os
from typing import Any

from vllm.platforms.cpu import CpuPlatform
from vllm.platforms.interface import CpuArchEnum


class Cpu(CpuPlatform):
    @classmethod
    def get_cpu_architecture(cls) -> Any:
        """On x86, vLLM insists on a Triton for CPUs that it does not install. Elsewhere it does without."""
        return CpuArchEnum.OTHER

    @classmethod
    def import_kernels(cls) -> None:
        """plait's model brings its own."""

    @classmethod
    def check_and_update_config(cls, vllm_config: Any) -> None:
        """vLLM sets variables for worker processes that it expects to start. Here they would reach the trainer."""
        before = dict(os.environ)
        super().check_and_update_config(vllm_config)
        os.environ.clear()
        os.environ.update(before)
