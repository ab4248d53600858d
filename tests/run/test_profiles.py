import gzip
import json
from pathlib import Path

import pytest

from plait import PlaitError, run
from plait.run.timeline import kernel_times
from tests.run import task


def test_a_profile_counts_a_steps_work_and_writes_nothing_but_its_trace(checkpoint, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    sizes = {"prompts_per_step": 2, "group_size": 3, "prompt_tokens": 9, "max_new_tokens": 5, "repeats": 1}
    result = run.profile(run.ProfileSettings(model=str(checkpoint("llama")), engine="embedded", **sizes))
    assert list(task.contents(tmp_path)) == ["plait-trace.json.gz"]

    tokens, keys = 9 + 3 * 4, sum(range(1, 10)) + 3 * sum(range(10, 14))
    layer = 2 * tokens * 48 * (48 + 16 + 16 + 48 + 3 * 90) + 4 * keys * 48
    forward = 2 * (2 * layer + 2 * 15 * 48 * 300)
    assert result.flops == pytest.approx({"rollout": forward, "update": 3 * forward, "step": 4 * forward})
    assert result.tokens == 30 and result.peak_bytes > 100 << 20

    events = json.loads(gzip.decompress(result.trace.read_bytes()))["traceEvents"]
    for phase, passes, alone, joined in ("rollout", 6, 2, 2), ("update", 1, 7, 0):
        calls = {each.name: each.calls for each in result.kernels[phase]}
        assert calls["_onednn_linear"] == passes * 2 * alone and calls["Inductor's code"]
        assert calls.get("_onednn_linears", 0) == passes * 2 * joined
        (mark,) = (event for event in events if event["name"] == phase and event["cat"] == "user_annotation")
        assert sum(each.seconds for each in result.kernels[phase]) == pytest.approx(mark["dur"] / 1e6)
    assert all(word in str(result) for word in ("tokens/s", "utilisation", "Peak memory", "_onednn_linear"))


def span(name, start, duration, cat="cpu_op", tid=1):
    return {"ph": "X", "name": name, "ts": start * 1e6, "dur": duration * 1e6, "cat": cat, "tid": tid}


def test_time_goes_to_the_outermost_op_or_to_the_gpus_kernel():
    events = [
        span("aten::copy_", 12, 1),
        span("host", 0, 100, "user_annotation"),
        span("autograd::engine::evaluate_function: X", 5, 60),
        span("## Call CompiledFxGraph a ##", 10, 50, "user_annotation"),
        span("plait_kernels::head", 11, 8),
        span("plait_kernels::head", 20, 7),
        span("aten::mm", 70, 5),
        span("aten::mm", 70, 9, tid=2),
        {"ph": "M", "name": "process_name"},
        span("device", 100, 10, "user_annotation"),
        span("aten::mm", 101, 1),
        span("_matmul", 102, 3, "kernel", tid=7),
        span("_matmul", 105, 3, "kernel", tid=7),
    ]
    assert kernel_times(events, ["host", "device"]) == {
        "host": [("(Python, and waiting)", 0, 45), ("Inductor's code", 1, 35), ("head", 2, 15), ("aten::mm", 1, 5)],
        "device": [("_matmul", 2, 6), ("(idle)", 0, 4)],
    }


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"trace": Path("train.jsonl")}, "must name a .json.gz file"),
        ({"trace": Path("gone/trace.json.gz")}, "in a folder that exists"),
        ({"prompt_tokens": 250}, "the model's context of 256"),
    ],
)
def test_bad_settings_are_refused_before_the_work(checkpoint, change, message):
    with pytest.raises(PlaitError, match=message):
        run.profile(run.ProfileSettings(model=str(checkpoint("llama")), **change))
