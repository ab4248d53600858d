"""Trains plait and TRL alike on sorting four digits, and plots held-out reward against steps and against time.

Both get the same prompts in the same order, and draw their own samples. Each runs alone, in a process of its own.
"""

import argparse
import json
import multiprocessing
import os
import random
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.sides import trl_at_its_best
from benchmarks.workloads import MODEL

DIGITS, PROMPTS, GROUP, HELD_OUT, TRAINING = 4, 4, 8, 128, 2000
Rows = list[dict[str, str]]


class Point(NamedTuple):
    step: int
    seconds: float  # of training, with any compiling in it and without the evaluations
    reward: float


def task() -> tuple[Rows, Rows]:
    """Training and held-out rows, which share no number."""
    numbers = [f"{number:0{DIGITS}}" for number in random.Random(0).sample(range(10**DIGITS), TRAINING + HELD_OUT)]
    rows = [{"prompt": f"{number} sorted is ", "answer": "".join(sorted(number))} for number in numbers]
    return rows[:TRAINING], rows[TRAINING:]


def in_place(completions: list[str], answer: list[str], **_: Any) -> list[float]:
    """The share of the digits that stand where they should."""
    return [sum(map(str.__eq__, text, right)) / DIGITS for text, right in zip(completions, answer, strict=True)]


def plait(options: argparse.Namespace, seed: int, folder: Path) -> list[Point]:
    from rich.console import Console

    from plait import run

    for name, rows in zip(("train", "held-out"), task(), strict=True):
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    settings = run.Settings(
        model=MODEL,
        data=folder / "train.jsonl",
        eval_data=folder / "held-out.jsonl",
        eval_every=options.every,
        reward=[f"{__file__}:in_place"],
        out=folder / "run",
        steps=options.steps,
        prompts_per_step=PROMPTS,
        group_size=GROUP,
        max_new_tokens=DIGITS,
        lr=options.lr,
        seed=seed,
        strict=True,
        save_minutes=1e6,
    )
    with run.start(settings, Console(stderr=True)) as training:
        seconds = [training.step()["time/step"] for _ in range(options.steps)]
        training.finish()
        return [Point(step, sum(seconds[:step]), each["reward"]) for step, each in training.evaluations.items()]


def trl(options: argparse.Namespace, seed: int, folder: Path) -> list[Point]:
    options_of_trl = trl_at_its_best()
    import torch
    from datasets import Dataset
    from transformers import TrainerCallback
    from trl import GRPOConfig, GRPOTrainer

    from plait.run.data import rows_of_step

    (rows, held_out), points, seconds = task(), [], []
    order = [row for step in range(options.steps) for row in rows_of_step(len(rows), PROMPTS, seed, step + 1)]

    def evaluate() -> None:
        tokenizer, model = trainer.processing_class, trainer.model
        prompts = tokenizer([row["prompt"] for row in held_out], return_tensors="pt")  # all are equally long
        with torch.no_grad():
            ids = model.generate(**prompts, do_sample=False, max_new_tokens=DIGITS, use_cache=True)
        texts = tokenizer.batch_decode(ids[:, prompts["input_ids"].shape[1] :], skip_special_tokens=True)
        reward = statistics.fmean(in_place(texts, [row["answer"] for row in held_out]))
        points.append(Point(len(seconds), sum(seconds), reward))

    class Clock(TrainerCallback):
        def on_step_begin(self, *args: Any, **kwargs: Any) -> None:
            self.started = time.perf_counter()

        def on_step_end(self, *args: Any, **kwargs: Any) -> None:
            seconds.append(time.perf_counter() - self.started)
            if len(seconds) % options.every == 0 or len(seconds) == options.steps:
                evaluate()

    config = GRPOConfig(
        output_dir=str(folder),
        max_steps=options.steps,
        num_generations=GROUP,
        max_completion_length=DIGITS,
        per_device_train_batch_size=PROMPTS * GROUP,
        learning_rate=options.lr,
        seed=seed,
        shuffle_dataset=False,
        **options_of_trl,
    )
    trainer = GRPOTrainer(MODEL, in_place, config, Dataset.from_list([rows[i] for i in order]), callbacks=[Clock()])
    evaluate()
    trainer.train()
    return points


SIDES = {"plait": plait, "TRL": trl}


def train(side: str, options: argparse.Namespace, seed: int) -> list[Point]:
    os.dup2(2, 1)  # whatever the trainer prints stays out of the table
    with tempfile.TemporaryDirectory() as folder:
        return SIDES[side](options, seed, Path(folder))


def averaged(runs: list[list[Point]]) -> list[Point]:
    return [Point(*map(statistics.mean, zip(*points, strict=True))) for points in zip(*runs, strict=True)]


def plot(curves: dict[str, list[list[Point]]], path: Path) -> None:
    """Each side's mean over its seeds, and faintly each seed."""
    from matplotlib.figure import Figure

    figure = Figure((9, 3.4), layout="constrained")
    panels = figure.subplots(1, 2, sharey=True)
    for column, (panel, label) in enumerate(zip(panels, ("steps", "seconds of training"), strict=True)):
        for (side, runs), color, marker in zip(curves.items(), ("#0b6fb8", "#d9730d"), "os", strict=False):
            for points in runs if len(runs) > 1 else ():
                panel.plot([p[column] for p in points], [p.reward for p in points], color=color, alpha=0.3, lw=0.8)
            mean = averaged(runs)
            panel.plot(
                [p[column] for p in mean], [p.reward for p in mean], color=color, marker=marker, ms=4, label=side
            )
        panel.set(xlabel=label, xlim=(0, None))
        panel.grid(alpha=0.25)
        panel.spines[["top", "right"]].set_visible(False)
    panels[0].set_ylabel("held-out reward")
    panels[0].legend(frameon=False, loc="lower right")
    figure.suptitle(f"{MODEL.partition('/')[2]} learns to sort {DIGITS} digits")
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=48)
    parser.add_argument("--every", type=int, default=6, help="steps between evaluations")
    parser.add_argument("--lr", type=float, default=2e-5)
    parser.add_argument("--seeds", type=int, default=2, help="runs of each side")
    parser.add_argument("--sides", nargs="+", choices=SIDES, default=list(SIDES))
    parser.add_argument("--plot", type=Path, default=Path(__file__).parents[1] / "docs/learning.png")
    options = parser.parse_args()
    os.environ |= {"CUDA_VISIBLE_DEVICES": "", "HF_HUB_DISABLE_TELEMETRY": "1"}
    print(f"{os.cpu_count()} cores,", ", ".join(f"{name} {version(name)}" for name in ("torch", "transformers", "trl")))
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        curves = {
            side: [pool.submit(train, side, options, seed).result() for seed in range(options.seeds)]
            for side in options.sides
        }
    print("\n| step |", " | ".join(f"{side}: reward | {side}: seconds" for side in curves), "|")
    print("| --- " * (1 + 2 * len(curves)) + "|")
    for points in zip(*map(averaged, curves.values()), strict=True):
        print(f"| {points[0].step} |", " | ".join(f"{p.reward:.3f} | {p.seconds:.0f}" for p in points), "|")
    plot(curves, options.plot)


if __name__ == "__main__":
    main()
