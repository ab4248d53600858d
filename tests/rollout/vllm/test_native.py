"""vLLM's stock CPU worker replaces parts of `torch` for its whole process, so it gets processes of its own."""

import subprocess
import sys
from contextlib import closing

import torch

from plait import models, rl, rollout
from tests import grpo, tiny, warpers
from tests.rollout.vllm.sampling import NARROW, PROMPTS, drawn, ends_at_its_first_stop, trained
from tests.rollout.vllm.test_servers import Serving, remote
from tests.run import task

ROUNDING = 0.3 if torch.cuda.is_available() else 1e-4


def test_the_stock_model_follows_the_weights_the_sampling_spec_and_the_seed(wide):
    options = "--numerics", "native", "--cache-tokens", 256
    hf, (model, params) = tiny.build("wide").requires_grad_(False), wide
    with closing(Serving(model, *options)) as server, remote(model, server, numerics="native") as engine:
        for weights in (params, trained(params)):
            hf.load_state_dict(grpo.by_name(model, weights))
            for group in engine.sample(weights, PROMPTS, n=3, sampling=rollout.Sampling(40, 0.6)):
                assert not group.exact and len({tuple(each.ids) for each in group.completions}) == 3
                for each in group.completions:
                    assert (torch.tensor(each.logprobs) - grpo.logprobs(hf, group, each)).abs().max() < ROUNDING
        hf.load_state_dict(grpo.by_name(model, params))
        for group in engine.sample(params, PROMPTS[1:3], n=3, sampling=NARROW):
            for each in group.completions:
                assert ends_at_its_first_stop((each.ids, None, each.finish_reason))
                gaps = (torch.tensor(each.logprobs) - warpers.logprobs(hf, group, each)).abs()
                assert gaps.quantile(0.8, interpolation="lower") < ROUNDING  # which may move a word across the floor
        assert server.count("num_preemptions_total") > 0
        assert drawn(engine, params, PROMPTS[2:3], n=1)[0][0][0] == drawn(engine, params, PROMPTS[2:3], n=1)[0][0][0]


def test_a_native_run_measures_its_gap_at_every_step_and_learns(wide, tmp_path):
    settings = task.write(tmp_path, wide[0].folder) | {"out": tmp_path / "out", "steps": 6, "lr": 2e-3}
    words = [word for name, value in settings.items() for word in (f"--{name.replace('_', '-')}", str(value))]
    command = [sys.executable, "-m", "plait", "train", "--engine", "vllm", "--numerics", "native", *words]
    done = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True)
    assert "Sampling with vLLM's stock model" in done.stdout and "Warning" not in done.stdout
    lines = task.read_rows(tmp_path / "out/metrics.jsonl")
    assert all(line["logprob_mismatch"] > 0 and 0 < line["logprob_gap"] < ROUNDING for line in lines)
    assert lines[-1]["reward"] > lines[0]["reward"] + 0.15


def test_the_stock_mixture_of_experts_names_the_experts_that_it_used(checkpoint):
    model, params = models.load(checkpoint("moe-wide"))
    options = "--numerics", "native", "--cache-tokens", 256
    with closing(Serving(model, *options)) as server, remote(model, server, numerics="native") as engine:
        groups = engine.sample(params := trained(params), PROMPTS[:2], n=3, sampling=rollout.Sampling(30, 0.6))
    (batch,) = rl.pack(groups, rl.advantages(grpo.rewards(groups)))
    _, metrics = rl.Objective(model)(params, batch)
    assert metrics["routing_compared"] == 2 * len(batch.tokens) and metrics["logprob_gap"] < ROUNDING
    assert metrics["routing_mismatch"] <= ROUNDING * metrics["routing_compared"]
