"""vLLM in this process with its stock model, worker and sampler. Its log-probabilities differ from the trainer's."""

from typing import Any

import numpy as np
from torch import Tensor

from plait import models, ops
from plait.errors import PlaitError
from plait.models.stacking import unstack
from plait.rollout.protocol import Request
from plait.rollout.vllm.engine import Vllm

CPU_HEAD_SIZES = (32, 64, 80, 96, 112, 128, 160, 192, 224, 256, 512)


class NativeVllm(Vllm):
    name = "vLLM's stock model"
    exact = False

    def engine_options(self) -> dict[str, Any]:
        options: dict[str, Any] = {"load_format": "dummy"}  # the weights come from the trainer
        if self.device.type != "cpu":
            if self.model.config.sparse:
                options["aux_output_config"] = {"enable_return_routed_experts": True, "compact_layers": True}
            # vLLM refuses to start with less than this share of the GPU free. Its cache has a size of its own.
            return options | {"enable_sleep_mode": not self.connectors, "gpu_memory_utilization": 0.01}
        if self.model.config.head_size not in CPU_HEAD_SIZES:
            raise PlaitError(
                f"On a CPU, vLLM's stock model has no attention for heads of {self.model.config.head_size}."
            )
        import plait.rollout.vllm.cpu_ops  # noqa: F401 (it defines the ops)

        if self.model.config.sparse:
            options["worker_cls"] = "plait.rollout.vllm.cpu_experts.Worker"
        return options | {
            "compilation_config": {"custom_ops": ["none"]},
            "enforce_eager": True,
            "block_size": 32,
            "kernel_config": {"enable_jit_warmup": False},
        }

    def sampling_options(self, request: Request) -> dict[str, Any]:
        seed = int(np.random.SeedSequence(request.seed).generate_state(1, np.uint64)[0]) >> 1
        k, p = request.sampling.cut or ops.NO_CUT
        return {"temperature": request.sampling.temperature, "top_k": int(k), "top_p": p, "seed": seed}

    def give_weights(self, params: models.Params[Tensor]) -> None:
        if self.llm.is_sleeping():
            self.llm.wake_up()
        named = (
            (name, x.to(self.model.dtype))
            for each in models.paired(self.model.config, params)
            for name, x in unstack(*each)
        )
        self.llm.collective_rpc("reload_weights", kwargs={"weights_iterator": named})

    def give_back_memory(self) -> None:
        if self.llm.model_config.enable_sleep_mode:
            self.llm.sleep(level=2)
