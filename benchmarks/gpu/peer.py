"""TRL's update on the same work. It is handed completions, so that none of its time is generation."""

import random
import statistics
import sys
import tempfile
from dataclasses import fields
from typing import Any

import torch

from benchmarks.gpu.timing import now, timed
from benchmarks.gpu.workloads import WORKLOADS
from plait.target import default_device

CHECKPOINTING = "activation_checkpointing", "gradient_checkpointing"  # its name follows `transformers`' version


def measure(name: str, rows: int, variant: str, steps: int, layers: int | None = None) -> dict[str, Any]:
    """`rows` sequences are a micro-batch. Its weights are float32 under autocast, as plait's masters are."""
    sys.modules["vllm"] = None  # TRL would import it without using it
    from datasets import Dataset
    from tokenizers import Tokenizer, models
    from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast, TrainerCallback
    from trl import GRPOConfig, GRPOTrainer

    workload, rng, times = WORKLOADS[name], random.Random(0), [0.0]
    prompts, sequences = workload.draw_prompts(0), workload.prompts * workload.group

    def rollout(asked: list[str], trainer: Any) -> dict[str, Any]:
        completions = [rng.choices(range(2, 150_000), k=workload.new_tokens) for _ in asked]
        return {"prompt_ids": [prompts[int(i)] for i in asked], "completion_ids": completions, "logprobs": None}

    def reward(completion_ids: list[list[int]], **_: Any) -> list[float]:
        return [sum(ids) % 1000 / 1000 for ids in completion_ids]

    class Trainer(GRPOTrainer):
        def _generate_and_score_completions(self, inputs: Any) -> Any:
            batch, seconds = timed(lambda: GRPOTrainer._generate_and_score_completions(self, inputs))
            times[-1] -= seconds
            return batch

    class Clock(TrainerCallback):
        def on_step_begin(self, *args: Any, **kwargs: Any) -> None:
            times.append(-now())

        def on_step_end(self, *args: Any, **kwargs: Any) -> None:
            times[-1] += now()

    with default_device():
        model = AutoModelForCausalLM.from_config(workload.config(layers), attn_implementation="sdpa")
    words = Tokenizer(models.WordLevel({"<pad>": 0, "<end>": 1}, "<pad>"))
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>", eos_token="<end>")
    dataset = Dataset.from_list([{"prompt": str(i)} for i in range(workload.prompts)])
    with tempfile.TemporaryDirectory() as folder:
        config = GRPOConfig(
            output_dir=folder,
            max_steps=steps + 1,
            num_generations=workload.group,
            max_completion_length=workload.new_tokens,
            per_device_train_batch_size=rows,
            gradient_accumulation_steps=sequences // rows,
            optim="adamw_torch_fused",
            bf16=True,
            use_liger_kernel=variant == "liger",
            torch_compile=variant == "compiled",
            use_cpu=not torch.cuda.is_available(),
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
            **{field.name: False for field in fields(GRPOConfig) if field.name in CHECKPOINTING},
        )
        options = {"train_dataset": dataset, "processing_class": tokenizer, "rollout_func": rollout}
        Trainer(model, reward, config, callbacks=[Clock()], **options).train()
    return {
        "workload": name,
        "TRL with": f"{variant}, {rows} sequences at a time",
        "update": f"{statistics.median(times[2:] or times[1:]):.2f} s",
        "peak memory": f"{torch.cuda.max_memory_allocated() / 2**30:.0f} GiB",
    }
