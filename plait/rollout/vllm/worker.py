"""The vLLM worker for plait's model: vLLM schedules the tokens and owns the pages, and plait computes and samples."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from vllm.distributed import ensure_model_parallel_initialized, init_distributed_environment
from vllm.distributed.kv_transfer import ensure_kv_transfer_initialized, ensure_kv_transfer_shutdown
from vllm.v1.outputs import LogprobsLists, ModelRunnerOutput
from vllm.v1.worker.cpu.kv_connector import NO_OP_KV_CONNECTOR, get_kv_connector
from vllm.v1.worker.gpu_worker import Worker as StockWorker
from vllm.v1.worker.utils import allocate_kv_cache
from vllm.v1.worker.worker_base import CompilationTimes, WorkerBase

from plait.fx import Jitted
from plait.models import Model, Params
from plait.ops import Cache
from plait.rollout.decode import Segment
from plait.rollout.protocol import loaded
from plait.rollout.runner import Runner
from plait.rollout.vllm.model import PlaitForCausalLM
from plait.sharding import Mesh


@dataclass
class _Sequence:
    tokens: list[int]  # the prompt, and all that has been sampled
    prompt_length: int
    computed: int
    pages: list[int]
    draws: list[tuple[float, float]]
    cut: tuple[float, float] | None


class Worker(WorkerBase):
    get_kv_connector_handshake_metadata = StockWorker.get_kv_connector_handshake_metadata

    def init_device(self) -> None:
        self.device = self.device_config.device
        self.runner: Runner | None = None
        self.sequences: dict[str, _Sequence] = {}
        self.connector = NO_OP_KV_CONNECTOR
        self.lent: dict[str, Tensor] | None = None
        if self.kv_transfer_config:  # connectors ask for their rank
            init_distributed_environment(1, 0, self.distributed_init_method, 0, "gloo")
            ensure_model_parallel_initialized(1, 1)

    def load_model(self, *, load_dummy_weights: bool = False) -> None:
        self.model = self.model_config.registry.resolve_model_cls(self.model_config.architectures, self.model_config)[
            0
        ](vllm_config=self.vllm_config)

    def get_model(self) -> PlaitForCausalLM:
        return self.model

    def get_supported_tasks(self) -> tuple[str, ...]:
        return ("generate",)

    def get_kv_cache_layer_configs(self) -> dict[str, Any]:
        return {name: pages.get_kv_cache_config(self.vllm_config) for name, pages in self.model.pages.items()}

    def determine_available_memory(self) -> int:
        return self.cache_config.kv_cache_memory_bytes

    def initialize_from_config(self, plan: Any) -> None:
        self.plan = plan
        if self.kv_transfer_config:  # a connector holds the cache's addresses, so the cache stays
            self.cache_config.hash_block_size = plan.hash_block_size
            self.cache_config.cache_hit_alignment_tokens = plan.cache_hit_alignment_tokens
            ensure_kv_transfer_initialized(self.vllm_config, plan)
            self.lent = self._allocate()
            self.connector = get_kv_connector(self.vllm_config, self.lent)

    def compile_or_warm_up_model(self) -> CompilationTimes:
        return CompilationTimes(0.0, 0.0)

    def load(self, model: Model, compiled: Jitted, params: Params[Tensor], mesh: Mesh, overlap: bool | None) -> None:
        cache: list[Cache] = self.model.cache(self.lent or self._allocate())
        self.runner = Runner(model, compiled, params, cache, mesh, overlap)

    def release(self) -> None:
        self.runner = None

    def execute_model(self, step: Any) -> ModelRunnerOutput:
        self._follow(step)
        if not step.total_num_scheduled_tokens:
            return self.connector.no_forward(step)
        ids = list(step.num_scheduled_tokens)
        work = [self._segment(self.sequences[name], step.num_scheduled_tokens[name]) for name in ids]
        self.connector.pre_forward(step)
        drawn = iter(loaded(self.runner)(work).drawn)
        self.connector.finish_forward()

        results = [next(drawn) if segment.draw else (0, 0.0) for segment in work]
        sampled = [[token] if segment.draw else [] for segment, (token, _) in zip(work, results, strict=True)]
        for name, new in zip(ids, sampled, strict=True):
            self.sequences[name].tokens += new
        tokens, logprobs = (np.array(column)[:, None] for column in zip(*results, strict=True))
        return ModelRunnerOutput(
            req_ids=ids,
            sampled_token_ids=sampled,
            logprobs=LogprobsLists(tokens.astype(np.int32), logprobs.astype(np.float32), np.ones(len(ids), np.int32)),
            kv_connector_output=self.connector.post_forward(step.finished_req_ids),
        )

    def shutdown(self) -> None:
        ensure_kv_transfer_shutdown()
        self.runner = self.lent = None

    def _allocate(self) -> dict[str, Tensor]:
        def empty(size: int) -> Tensor:  # vLLM's would be zeroed, which on a CPU takes up all of the memory at once
            return torch.empty(size, dtype=torch.int8, device=self.device)

        return allocate_kv_cache(self.plan, self.device, self.cache_config.get_resolved_kv_cache_layout(), None, empty)

    def _follow(self, step: Any) -> None:
        """A request that was preempted comes back as a new one, with the tokens that it had."""
        for name in step.finished_req_ids | (step.preempted_req_ids or set()):
            self.sequences.pop(name, None)
        for new in step.scheduled_new_reqs:
            sampling, seed = (new.sampling_params.extra_args[name] for name in ("sampling", "seed"))
            tokens, pages = list(new.prefill_token_ids), list(new.block_ids[0])
            self.sequences[new.req_id] = _Sequence(
                tokens, new.prompt_len, new.num_computed_tokens, pages, sampling.draws(seed), sampling.cut
            )
        known = step.scheduled_cached_reqs
        for name, computed, pages in zip(known.req_ids, known.num_computed_tokens, known.new_block_ids, strict=True):
            self.sequences[name].computed = computed
            self.sequences[name].pages += pages[0] if pages else []

    @staticmethod
    def _segment(sequence: _Sequence, count: int) -> Segment:
        end = sequence.computed + count
        draw = sequence.draws[end - sequence.prompt_length] if end == len(sequence.tokens) else None
        return Segment(sequence.tokens[sequence.computed : end], sequence.computed, sequence.pages, draw, sequence.cut)
