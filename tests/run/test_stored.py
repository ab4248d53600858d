"""A run that plait 0.1.0 stored, at commit 3223d02, before most of today's settings existed.

The archive holds its model, data and reward, the run after two steps, and the weights that it reached with a third.
Never write it anew: a later format gets an archive of its own.
"""

import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from plait import run
from plait.run.exporting import export
from tests.run.task import read_rows


@pytest.fixture
def stored(tmp_path, monkeypatch):
    shutil.unpack_archive(Path(__file__).with_name("format-1.tar.xz"), tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    return Path("run")


@pytest.mark.skipif(torch.cuda.is_available(), reason="it was trained in float32")
def test_it_continues_as_it_would_have(stored, uncompiled):
    run.train(run.Settings.load(stored / "config.toml", steps=3))
    assert [line["step"] for line in read_rows(stored / "metrics.jsonl")] == [1, 2, 3]
    weights = load_file(stored / "model/model.safetensors")
    torch.testing.assert_close(weights, load_file("step-3.safetensors"), rtol=0, atol=1e-4)  # a step is 1e-2


def test_its_checkpoint_exports_and_its_logs_are_drawn(stored):
    final = load_file(stored / "model/model.safetensors")
    exported = load_file(export(stored, "new", dtype="bfloat16") / "model.safetensors")
    torch.testing.assert_close(exported, {name: x.bfloat16() for name, x in final.items()}, rtol=0, atol=0)
    assert run.report([stored]).stat().st_size
