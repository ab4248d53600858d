"""Lets a prefill server hand a prompt's KV to a decode server, through vLLM's NIXL connector."""

import os
import socket
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from plait.models import Params
from plait.rollout.network import is_loopback, prepare_nixl
from plait.rollout.vllm.engine import Connector, Vllm


@dataclass(frozen=True)
class Handoff(Connector):
    """`host` is the address at which others reach this server. `host_buffer` is for devices that NIXL cannot reach."""

    role: str  # prefill or decode
    host: str
    host_buffer: bool = False

    def config(self, engine: Vllm, params: Params[Tensor]) -> dict[str, Any]:
        prepare_nixl(is_loopback(self.host))
        with socket.create_server((self.host, 0), family=socket.getaddrinfo(self.host, None)[0][0]) as free:
            host, port = free.getsockname()[:2]
        os.environ.update(VLLM_NIXL_SIDE_CHANNEL_HOST=host, VLLM_NIXL_SIDE_CHANNEL_PORT=str(port))
        return {
            "kv_connector": "NixlConnector",
            "kv_role": "kv_producer" if self.role == "prefill" else "kv_consumer",
            "kv_buffer_device": "cpu" if self.host_buffer else engine.device.type,
            "kv_load_failure_policy": "fail",  # or a broken link would pass for a slow one
            "kv_connector_extra_config": {"backends": ["UCX"], "num_threads": 0},
        }
