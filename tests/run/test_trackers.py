import json
import logging
import sys
from pathlib import Path
from unittest import mock

import pytest

from plait import PlaitError
from plait.run.trackers import trackers


def log_steps(names, folder, rewards, done=0):
    with trackers(names, folder, {"lr": 0.5, "data": Path("train.jsonl")}, done) as log:
        for step, reward in enumerate(rewards, done + 1):
            log({"step": step, "reward": reward, "grad_norm": None, "note": "text"})


def test_tensorboard_shows_each_step_of_a_continued_run_once(tmp_path):
    reader = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    log_steps(["tensorboard"], tmp_path, [0.25, 0.5, 9.0, 9.0])
    log_steps(["tensorboard"], tmp_path, [0.75], done=2)
    events = reader.EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    assert events.Tags()["scalars"] == ["reward"]
    assert [(event.step, event.value) for event in events.Scalars("reward")] == [(1, 0.25), (2, 0.5), (3, 0.75)]


def test_a_continued_run_is_the_same_run_to_wandb(tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    for name in "CONFIG", "CACHE", "DATA":
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path / name))
    wandb = pytest.importorskip("wandb")
    from wandb.proto.wandb_internal_pb2 import Record

    try:
        log_steps(["wandb"], tmp_path / "first", [0.25, 9.0])
        log_steps(["wandb"], tmp_path / "first", [0.5], done=1)
    finally:
        wandb.teardown()

    def records(path):
        """The file is a LevelDB log after a header of 7 bytes, and short enough to have one block."""
        rest = path.read_bytes()[7:]
        while rest:
            end = 7 + int.from_bytes(rest[4:6], "little")
            yield Record.FromString(rest[7:end])
            rest = rest[end:]

    def values(items):
        return {item.key or item.nested_key[0]: json.loads(item.value_json) for item in items}

    written = [record for path in sorted(tmp_path.glob("first/wandb/offline-*/*.wandb")) for record in records(path)]
    runs = [record.run for record in written if record.HasField("run")]
    history = [values(record.history.item) for record in written if record.HasField("history")]
    assert len({(run.run_id, run.project, run.display_name) for run in runs}) == 1 and runs[0].display_name == "first"
    assert values(runs[0].config.update).items() >= {"lr": 0.5, "data": "train.jsonl"}.items()
    assert [(line["step"], line["reward"]) for line in history] == [(1, 0.25), (2, 9.0), (2, 0.5)]


def test_nothing_is_written_before_the_first_record_and_a_failing_tracker_only_warns(tmp_path):
    pytest.importorskip("tensorboard")
    log_steps(["tensorboard"], tmp_path / "out", [])
    assert not any(tmp_path.iterdir())
    (tmp_path / "tensorboard").write_text("in the way")
    with mock.patch.object(logging.getLogger("plait.run"), "handle") as handle:
        log_steps(["tensorboard"], tmp_path, [1.0, 2.0])
    assert [call.args[0].getMessage()[:34] for call in handle.call_args_list] == ["logging to tensorboard has stopped"]


@pytest.mark.parametrize(("name", "message"), [("wandB", "Did you mean wandb?"), ("wandb", "pip install wandb")])
def test_an_unknown_or_missing_tracker_is_refused_at_once(tmp_path, monkeypatch, name, message):
    monkeypatch.setitem(sys.modules, "wandb", None)
    with pytest.raises(PlaitError, match=message):
        log_steps([name], tmp_path, [])
