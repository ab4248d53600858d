"""vLLM in this process, with plait's own model inside it."""

import itertools
import time
import uuid
from collections.abc import Callable, Collection, Hashable
from typing import Any

import torch
from torch import Tensor

from plait.errors import PlaitError
from plait.fx import Jitted
from plait.models import Model, Params
from plait.rollout.decode import PAGE_SIZE
from plait.rollout.ending import stop_strings
from plait.rollout.protocol import Completion, Engine, Limits, Request, loaded
from plait.rollout.runner import bytes_per_token, check_weights, compile_decode, default_cache_tokens, own_kv_heads
from plait.rollout.vllm import environment
from plait.sharding import Mesh


class Connector:
    """One of vLLM's KV connectors, as an engine uses it."""

    def config(self, engine: "Vllm", params: Params[Tensor]) -> dict[str, Any] | None:
        """The arguments of a `KVTransferConfig`, or None to do without. It is called once, just before vLLM starts."""
        raise NotImplementedError

    def weights_changed(self) -> None:
        """Nothing that was stored before will be asked for again."""

    def close(self) -> None:
        """vLLM has stopped."""


class Vllm(Engine):
    """It starts at the first `load`, on the device of the parameters, and reads them where they lie.

    On a mesh, each rank of a replica runs a vLLM of its own. Given the same requests, their schedulers decide alike.
    """

    name = "vLLM with plait's model"

    def __init__(
        self,
        model: Model,
        limits: Limits,
        jit: Callable[..., Jitted],
        connectors: tuple[Connector, ...],
        mesh: Mesh = Mesh(),
    ) -> None:
        if cause := environment.problem():
            raise PlaitError(cause)
        if model.folder is None:
            raise PlaitError("vLLM needs a model that was loaded from a checkpoint.")
        self.model, self.limits, self.connectors, self.decode = model, limits, connectors, compile_decode(model, jit)
        self.mesh, self.version = mesh, 0
        self.llm: Any = None  # vLLM's LLMEngine
        self.salt: str | None = None  # enters every block's hash, so that no tier can serve another policy's blocks
        self.requests: dict[str, Request] = {}
        self._names = map(str, itertools.count())

    def load(self, params: Params[Tensor]) -> None:
        check_weights(self.model, params, self.mesh)
        if self.llm is None:
            self._start(params)
        self.release()
        self.give_weights(params)
        self.version, self.salt = self.version + 1, uuid.uuid4().hex
        for connector in self.connectors:
            connector.weights_changed()

    def submit(self, request: Request, **extra: Any) -> None:
        """`extra` goes to vLLM's connectors."""
        from vllm.sampling_params import RequestOutputKind, SamplingParams

        request.check(self.model.config)
        salt, sampling, name = loaded(self.salt), request.sampling, next(self._names)
        if len(request.prompt) + sampling.max_new_tokens > (room := self.llm.model_config.max_model_len):
            raise PlaitError(
                f"A prompt of {len(request.prompt)} tokens and {sampling.max_new_tokens} new ones do not fit in a "
                f"cache of {room} tokens. Raise cache_tokens, or lower max_new_tokens."
            )
        if sampling.stop:  # without a tokenizer, this is the place to fail
            stop_strings(self.model.folder, sampling.stop)
        params = SamplingParams(
            max_tokens=sampling.max_new_tokens,
            ignore_eos=True,  # the stop tokens are plait's to name
            stop_token_ids=[] if sampling.ignore_eos else sorted(self.model.stop_tokens),
            logprobs=0,
            detokenize=False,
            output_kind=RequestOutputKind.FINAL_ONLY,
            extra_args={"seed": request.seed, "sampling": sampling, "folder": self.model.folder, **extra},
            **self.sampling_options(request),
        )
        self.llm.add_request(name, {"prompt_token_ids": list(request.prompt), "cache_salt": salt}, params)
        self.requests[name] = request

    def poll(self) -> dict[Hashable, Completion]:
        finished = {}
        for request, result, _ in self.step():
            if isinstance(result, PlaitError):
                raise result
            finished[request.id] = result
        return finished

    def step(self) -> list[tuple[Request, Completion | PlaitError, Any]]:
        """As `poll`, with what vLLM's connectors have to say about each request."""
        finished: list[tuple[Request, Completion | PlaitError, Any]] = []
        passes = self.passes
        for output in self.llm.step():
            request, (result,) = self.requests.pop(output.request_id), output.outputs
            if result.finish_reason not in ("stop", "length"):
                finished.append((request, PlaitError("vLLM gave a request up, as its KV could not be loaded."), None))
                continue
            ids = list(result.token_ids)
            logprobs = [each[token].logprob for token, each in zip(ids, result.logprobs, strict=True)]
            completion = Completion(ids, logprobs, result.finish_reason, self.version, result.routed_experts)
            finished.append((request, completion, output.kv_transfer_params))
        if self.passes == passes:
            time.sleep(0.001)  # all are waiting for a transfer, which other threads carry out
        return finished

    def abort(self, ids: Collection[Hashable]) -> None:
        if names := [name for name, request in self.requests.items() if request.id in ids]:
            self.llm.abort_request(names)
            self.requests = {name: request for name, request in self.requests.items() if request.id not in ids}

    def release(self) -> None:
        if self.salt is not None:
            self.salt = None
            self.abort({request.id for request in self.requests.values()})
            self.llm.reset_prefix_cache(reset_connector=self.llm.vllm_config.kv_transfer_config is not None)
            self.give_back_memory()

    def close(self) -> None:
        self.release()
        if self.llm is not None:
            self.llm.engine_core.shutdown()
            self.llm = None
        for connector in self.connectors:
            connector.close()

    @property
    def busy(self) -> bool:
        """Whether a step would do anything. A connector may have work after the last request has finished."""
        return self.llm is not None and self.llm.engine_core.engine_core.scheduler.has_requests()

    @property
    def passes(self) -> int:
        """How often the model has run."""
        return self.llm.engine_core.engine_core.num_executed_steps

    @property
    def worker(self) -> Any:
        return self.llm.model_executor.driver_worker.worker

    # What a subclass that runs another model replaces.

    def engine_options(self) -> dict[str, Any]:
        return {
            "worker_cls": "plait.rollout.vllm.worker.Worker",
            "hf_overrides": {
                "architectures": ["PlaitForCausalLM"],
                "plait_kv_heads": own_kv_heads(self.model, self.mesh),
            },
            "block_size": PAGE_SIZE,
            "enforce_eager": True,  # plait compiles and captures for itself
        }

    def sampling_options(self, request: Request) -> dict[str, Any]:
        return {}

    def give_weights(self, params: Params[Tensor]) -> None:
        self.worker.load(self.model, self.decode, params, self.mesh, self.limits.overlap)

    def give_back_memory(self) -> None:
        self.worker.release()

    def _start(self, params: Params[Tensor]) -> None:
        self.device: torch.device = params.embedding.device
        environment.prepare(self.device)
        from vllm import EngineArgs, LLMEngine
        from vllm.config import KVTransferConfig
        from vllm.usage.usage_lib import UsageContext

        model, limits = self.model, self.limits
        tokens = limits.cache_tokens or default_cache_tokens(model, self.device, limits.max_running, self.mesh)
        configs = [config for connector in self.connectors if (config := connector.config(self, params))]
        if len(configs) > 1:
            configs = [
                {
                    "kv_connector": "MultiConnector",
                    "kv_role": "kv_both",
                    "kv_connector_extra_config": {"connectors": configs},
                }
            ]
        options = {
            "model": str(model.folder),
            "dtype": model.dtype,
            "skip_tokenizer_init": True,
            "generation_config": "vllm",  # nothing of the checkpoint's
            "logprobs_mode": "processed_logprobs",
            "max_model_len": min(model.config.context, tokens),
            # vLLM keeps a page to itself.
            "kv_cache_memory_bytes": (tokens + 4 * PAGE_SIZE) * bytes_per_token(model, self.mesh),
            "max_num_seqs": limits.max_running,
            "max_num_batched_tokens": max(limits.prefill_tokens, limits.max_running),
            "enable_prefix_caching": True,
            "enable_chunked_prefill": True,
            "async_scheduling": False,
            "scheduler_cls": "plait.rollout.vllm.scheduler.Scheduler",
            "distributed_executor_backend": "uni",
            "kv_transfer_config": KVTransferConfig(**configs[0]) if configs else None,
        }
        config = EngineArgs(**options | self.engine_options()).create_engine_config(UsageContext.ENGINE_CONTEXT)
        config.device_config.device = self.device  # or the stock worker of every rank would take the first GPU
        self.llm = LLMEngine.from_vllm_config(config)
