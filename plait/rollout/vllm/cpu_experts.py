"""vLLM's stock CPU worker, made to return the experts that it chose, as its GPU worker does."""

from typing import Any

import numpy as np
import torch
from vllm.distributed.aux_output_connector.worker import get_aux_output_connector
from vllm.v1.worker.cpu_worker import CPUWorker


class Worker(CPUWorker):
    def initialize_from_config(self, plan: Any) -> None:
        super().initialize_from_config(plan)
        # vLLM's own CPU worker lacks this, so it is no option there. The scheduler, which is made next, reads it.
        outputs = self.vllm_config.aux_output_config
        outputs.enable_return_routed_experts = outputs.compact_layers = True
        # Under this name, vLLM's `flush_aux_output` finds it.
        self.recorder = self.model_runner.aux_output_connector = get_aux_output_connector(
            self.get_model(), self.vllm_config
        )
        self.recorder.initialize_output_storage(plan)

    def execute_model(self, step: Any) -> Any:
        self.recorder.begin_step(step.aux_output_connector_metadata)
        return super().execute_model(step)

    @torch.inference_mode()
    def sample_tokens(self, grammar: Any) -> Any:
        pending = self.recorder.prepare_output(self.model_runner.execute_model_state.input_batch)
        output = super().sample_tokens(grammar)
        sampled = np.array([len(ids) for ids in output.sampled_token_ids])
        pending.enqueue_cpu_copy(sampled, np.zeros_like(sampled))
        output.aux_output_connector_output = pending.process_output()
        return output
