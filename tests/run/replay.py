"""A finished run, trained again from its samples.jsonl with nothing but `transformers` and `torch.optim`."""

import copy
from statistics import fmean

import pytest
import torch

from plait import rollout
from tests import grpo
from tests.run.task import read_rows


def check(settings, sampled_after=lambda step: step - 1):
    """Each step must be sampled by the weights after step `sampled_after(step)`, and log this loss and norm."""
    from transformers import AutoModelForCausalLM

    hf = AutoModelForCausalLM.from_pretrained(settings.model)
    optimizer, versions = torch.optim.AdamW(hf.parameters(), weight_decay=0), [copy.deepcopy(hf)]
    samples, sampling = read_rows(settings.out / "samples.jsonl"), rollout.Sampling(temperature=settings.temperature)
    for line in read_rows(settings.out / "metrics.jsonl"):
        rows = [row for row in samples if row["step"] == line["step"]]
        groups = [
            rollout.Group(row["prompt_ids"], list(map(_completion, row["completions"])), sampling) for row in rows
        ]
        rewards = [[each["reward"] for each in row["completions"]] for row in rows]
        for group in groups:
            theirs = grpo.logprobs(versions[sampled_after(line["step"])], group, group.completions[0])
            assert group.completions[0].logprobs == pytest.approx(theirs.tolist(), abs=2e-3)

        optimizer.param_groups[0]["lr"], count, updates = line["learning_rate"], settings.minibatches, []
        for i in list(range(count)) * settings.iterations:
            loss, grads = grpo.backward(hf, groups[i::count], rewards[i::count])
            for name, parameter in hf.named_parameters():
                parameter.grad = grads[name]
            updates.append((loss.item(), torch.nn.utils.clip_grad_norm_(hf.parameters(), 1.0).item()))
            optimizer.step()
        expected = list(map(fmean, zip(*updates, strict=True)))
        assert [line["loss"], line["grad_norm"]] == pytest.approx(expected, rel=2e-3, abs=1e-4)
        versions.append(copy.deepcopy(hf))


def _completion(row):
    return rollout.Completion(row["ids"], row["logprobs"], row["finish_reason"], 0)
