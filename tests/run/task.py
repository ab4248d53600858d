"""A task that the tiny model can learn, and ways to read what a run wrote."""

import functools
import json
from contextlib import contextmanager

import pytest

from plait import passes, rl

REWARDS = '''
import os, signal

def plait():
    """The process of the run, whose child watches over this one."""
    return int(open(f"/proc/{os.getppid()}/stat").read().rpartition(")")[2].split()[1])

def early(completion_ids, trainer_state, **kwargs):
    """The share of tokens from the first half of the vocabulary. $FAULT can make a step go wrong."""
    step, _, fault = os.environ.get("FAULT", "0 ").partition(" ")
    if trainer_state.global_step + 1 == int(step):
        exec(fault)
    return [sum(token < 150 for token in ids) / len(ids) for ids in completion_ids]

def first_row_only(completion_ids, answer, **kwargs):
    return [sum(ids) if a == "0" else 1 for ids, a in zip(completion_ids, answer)]

def compares_with_text(completions, **kwargs):
    return [completion == "a" for completion in completions]

def too_short(completions, **kwargs):
    return [1.0]

def wrong_signature(text):
    return 1.0
'''


_steps, _jitted = {}, {}


@contextmanager
def compiled_once():
    """Let the runs in this process share compiled functions, which takes seconds off each.

    Their optimizers must differ only in the learning rate, which is part of the state.
    """
    jit, grpo_step = passes.jit, rl.grpo_step

    def shared_jit(f, **options):
        key = (f.func, f.args) if isinstance(f, functools.partial) else f
        return _jitted.setdefault(key, jit(f, **options))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(passes, "jit", shared_jit)
        patch.setattr(rl, "grpo_step", lambda goal, optimizer: _steps.setdefault(goal, grpo_step(goal, optimizer)))
        yield


def write(folder, model):
    """Write the task's files into `folder`, and return settings for it, less `out`."""
    prompts = [
        "a",
        "one, two",
        [{"role": "user", "content": "Say [red]something[/red]."}],
        "a rather longer prompt " * 3,
    ]
    write_rows(folder / "train.jsonl", [{"prompt": prompt, "answer": str(i)} for i, prompt in enumerate(prompts)])
    write_rows(folder / "held.jsonl", [{"prompt": f"row {i}", "answer": i} for i in range(70)])
    (folder / "scoring.py").write_text(REWARDS)
    return {
        "model": str(model),
        "data": folder / "train.jsonl",
        "reward": f"{folder}/scoring.py:early",
        "steps": 16,
        "prompts_per_step": 3,
        "group_size": 8,
        "max_new_tokens": 10,
        "temperature": 1.3,
        "lr": 0.01,
        "token_budget": 200,
    }


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))


def read_rows(path):
    def refuse(constant):
        raise AssertionError(f"{constant} is not JSON")

    return [json.loads(line, parse_constant=refuse) for line in path.read_text().splitlines()]


def contents(folder):
    return {str(path.relative_to(folder)): path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def results(out):
    """All that must not depend on how often a run was broken off."""
    metrics = [
        {key: value for key, value in line.items() if not key.startswith(("time/", "tokens_per_second"))}
        for line in read_rows(out / "metrics.jsonl")
    ]
    return metrics, read_rows(out / "samples.jsonl"), contents(out / "model")


def checkpoints(out):
    return {path.name for path in (out / "checkpoints").iterdir()}
