"""One trainer in a process of its own. It takes a step for each line that it reads, and answers with a line of JSON."""

import itertools
import json
import os
import resource
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from benchmarks import workloads
from benchmarks.workloads import MODEL, WORKLOADS, Workload

Report = Callable[[float, float], None]  # takes a step's seconds, and its rollout's; returns when the next may start
STEPS = 1000  # the parent ends the process before that


def plait(workload: Workload, data: Path, out: Path, report: Report) -> None:
    from rich.console import Console

    from plait import run

    settings = run.Settings(
        model=MODEL,
        data=data,
        reward=[f"{workloads.__file__}:reward"],
        out=out,
        steps=STEPS,
        prompts_per_step=workload.prompts,
        group_size=workload.group,
        max_new_tokens=workload.new_tokens,
        ignore_eos=True,
        strict=True,
        save_minutes=1e6,
    )
    with run.start(settings, Console(quiet=True)) as training:
        while True:
            started = time.perf_counter()
            metrics = training.step()
            seconds = time.perf_counter() - started
            workload.check(metrics)
            report(seconds, metrics["time/rollout"])


def plait_api(workload: Workload, data: Path, out: Path, report: Report) -> None:
    """A loop of the user's own, as in the notebooks."""
    from plait import jit, models, optim, rl, rollout

    model, params = models.load(MODEL)
    tokenizer, optimizer = models.Tokenizer(model.folder), optim.chain(optim.clip_by_global_norm(1), optim.adamw(1e-6))
    state, engine = rl.State.create(params, optimizer), rollout.engine(model)
    update = jit(rl.grpo_step(rl.Objective(model), optimizer), donate="state")
    del params
    rows = itertools.cycle(map(json.loads, data.read_text().splitlines()))
    options = {"n": workload.group, "sampling": rollout.Sampling(workload.new_tokens, ignore_eos=True)}
    for key in range(STEPS):
        started = time.perf_counter()
        prompts = [tokenizer.encode(next(rows)["prompt"]) for _ in range(workload.prompts)]
        groups = engine.sample(state.params, prompts, key=key, **options)
        sampled = time.perf_counter()
        rewards = [workloads.reward([each.ids for each in group.completions]) for group in groups]
        state, metrics = update(state, rl.pack(groups, rl.advantages(rewards)))
        workload.check(metrics)
        report(time.perf_counter() - started, sampled - started)


def trl_at_its_best() -> dict[str, Any]:
    """Call it before TRL is imported. It gives the options for `GRPOConfig` on a CPU."""
    sys.modules["vllm"] = None  # TRL would import it without using it, which would count against its memory
    import trl.trainer.utils

    # As on a GPU, run the head on completions only. On a CPU, stock TRL also scores every prompt token.
    trl.trainer.utils._use_triton = lambda device: True
    return {
        "lr_scheduler_type": "constant",
        "optim": "adamw_torch_fused",
        "activation_checkpointing": False,
        "model_init_kwargs": {"dtype": "float32", "attn_implementation": "sdpa"},
        "use_cpu": True,
        "bf16": False,
        "dataloader_pin_memory": False,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    }


def trl(workload: Workload, data: Path, out: Path, report: Report, compiled: bool = False) -> None:
    options = trl_at_its_best()
    from datasets import Dataset
    from transformers import TrainerCallback
    from trl import GRPOConfig, GRPOTrainer

    clock: dict[str, float] = {}

    class Trainer(GRPOTrainer):
        def _generate(self, prompts: Any) -> Any:
            started = time.perf_counter()
            result = super()._generate(prompts)
            clock["rollout"] = time.perf_counter() - started
            assert {len(ids) for ids in result[1]} == {workload.new_tokens}
            return result

    class Reporter(TrainerCallback):
        def on_step_begin(self, *args: Any, **kwargs: Any) -> None:
            clock["start"] = time.perf_counter()

        def on_step_end(self, *args: Any, **kwargs: Any) -> None:
            report(time.perf_counter() - clock["start"], clock["rollout"])

    config = GRPOConfig(
        output_dir=str(out),
        max_steps=STEPS,
        num_generations=workload.group,
        max_completion_length=workload.new_tokens,
        generation_kwargs={"min_new_tokens": workload.new_tokens},
        per_device_train_batch_size=workload.trl_rows,
        gradient_accumulation_steps=workload.prompts * workload.group // workload.trl_rows,
        learning_rate=1e-6,
        torch_compile=compiled,
        **options,
    )
    dataset = Dataset.from_list([json.loads(line) for line in data.read_text().splitlines()])
    Trainer(MODEL, workloads.reward, config, train_dataset=dataset, callbacks=[Reporter()]).train()


SIDES = {"plait": plait, "plait-api": plait_api, "trl": trl, "trl-compiled": lambda *args: trl(*args, compiled=True)}


def main(side: str, workload: str, data: str) -> None:
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # whatever the trainer prints stays out of the answers

    def report(step: float, rollout: float) -> None:
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
        print(json.dumps({"step": step, "rollout": rollout, "peak": peak}), file=answers)
        if not sys.stdin.readline():
            os._exit(0)  # without saving a checkpoint

    SIDES[side](WORKLOADS[workload], Path(data), Path(tempfile.mkdtemp(dir=Path(data).parent)), report)


if __name__ == "__main__":
    main(*sys.argv[1:])
