"""plait's model as vLLM sees it: a cache to plan, and a function that runs on it."""

from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from vllm import ModelRegistry
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase
from vllm.v1.attention.backend import AttentionBackend
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager
from vllm.v1.kv_cache_interface import AttentionSpec
from vllm.v1.kv_cache_layout import KVCacheLayout

from plait.ops import Cache
from plait.rollout.decode import PAGE_SIZE


def _fused(self: Any = None, input_ids: Any = None, positions: Any = None) -> NoReturn:
    raise TypeError("plait's worker runs embedding, attention, head and sampling as one compiled function")


class PagedBackend(AttentionBackend):
    """Tells vLLM's connectors how the cache is laid out."""

    get_impl_cls = get_builder_cls = staticmethod(_fused)

    @staticmethod
    def get_name() -> str:
        return "CUSTOM"

    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec: Any = None) -> list[int]:
        return [PAGE_SIZE]

    @classmethod
    def supported_kv_cache_layouts(cls) -> tuple[Any, ...]:
        return (KVCacheLayout.LBNHC,)


class Pages(AttentionLayerBase):
    """One layer's keys, or its values.

    vLLM keeps a head's key and value side by side, and plait's kernels want each in a tensor of its own. So each is
    declared as a layer whose heads are half as wide.
    """

    def __init__(self, config: Any) -> None:
        heads, size = config.hf_config.plait_kv_heads, config.get_head_size()
        self.spec = AttentionSpec(block_size=PAGE_SIZE, num_kv_heads=heads, head_size=size // 2, dtype=config.dtype)

    def get_attn_backend(self) -> type[AttentionBackend]:
        return PagedBackend

    def get_kv_cache_config(self, vllm_config: Any) -> Any:
        return FullAttentionManager.layer_config(self.spec)


class PlaitForCausalLM(nn.Module):
    embed_input_ids = forward = compute_logits = _fused  # vLLM knows a language model by these names

    def __init__(self, *, vllm_config: Any, prefix: str = "") -> None:
        super().__init__()
        config = vllm_config.model_config
        self.pages = {f"pages.{i}": Pages(config) for i in range(2 * config.hf_config.num_hidden_layers)}
        vllm_config.compilation_config.static_forward_context.update(self.pages)

    def cache(self, views: dict[str, Tensor]) -> list[Cache]:
        """vLLM's views [pages, heads, page size, head size] as plait's cache, in the same memory."""
        # Through DLPack each has a storage of its own, or torch.compile would take them for overlapping inputs.
        tensors = [torch.from_dlpack(views[name].transpose(1, 2)) for name in self.pages]
        return [Cache(keys, values) for keys, values in zip(tensors[::2], tensors[1::2], strict=True)]


def register() -> None:
    ModelRegistry.register_model(PlaitForCausalLM.__name__, PlaitForCausalLM)
