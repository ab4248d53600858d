"""Runs on local ranks, whole and with faults. This process is the first rank, unless a test has to kill that one."""

import os
import random
import resource
import shutil
import signal
import subprocess
import sys
import threading
import time
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import plait
from plait import run, tree
from plait.errors import PlaitError
from plait.run.trainer import Trainer
from tests import tiny
from tests.run import task
from tests.run.processes import alive, descendants, wait_until
from tests.run.task import checkpoints, read_rows, results

pytestmark = pytest.mark.usefixtures("uncompiled")
STEPS = 8


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory, uncompiled):
    """The settings of a finished run on two ranks. Its MLP is whole vectors wide, so eager `silu` is exact."""
    root = tmp_path_factory.mktemp("ranks")
    options = task.write(root, tiny.save("qwen3", root / "base", intermediate_size=64)) | {"steps": STEPS}
    settings = run.Settings(**options, out=root / "out", tp=2, save_every=2, strict=True, rank_timeout=8)
    run.train(settings)
    return settings


@pytest.fixture
def fresh(unbroken, tmp_path):
    return replace(unbroken, out=tmp_path / "out")


def followers(parent=None):
    return [pid for pid, command in descendants(parent or os.getpid()).items() if "follow_parent" in command]


def stored_state(settings, folder):
    """The last checkpoint, as PyTorch alone reads it."""
    from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

    dcp_to_torch_save(settings.out / f"checkpoints/step-{STEPS}", folder / "state.pt")
    return torch.load(folder / "state.pt")


def test_two_ranks_draw_one_processs_first_samples_and_export_what_they_saved(unbroken, fresh, tmp_path):
    run.train(replace(fresh, tp=1, steps=1))
    (alone,), metrics = read_rows(fresh.out / "metrics.jsonl"), read_rows(unbroken.out / "metrics.jsonl")
    assert read_rows(fresh.out / "samples.jsonl") == read_rows(unbroken.out / "samples.jsonl")[:3]
    assert metrics[0]["grad_norm"] == pytest.approx(alone["grad_norm"], rel=1e-5)
    assert all(line["logprob_compared"] > 0 == line["logprob_mismatch"] for line in metrics)
    exported, saved = load_file(unbroken.out / "model/model.safetensors"), stored_state(unbroken, tmp_path)
    assert torch.equal(exported["lm_head.weight"], saved["params.head"])
    assert torch.equal(exported["model.layers.1.mlp.down_proj.weight"], saved["params.layers.1.down.weight"])
    assert not followers()


def _whole_state(trainer):
    return tree.named_tensors(plait.gather(trainer.state))


@pytest.mark.parametrize("layout", [{"tp": 1}, {"tp": 1, "dp": 2, "rollout_tp": 2}], ids=str)
def test_a_run_saved_on_tp_2_continues_on_another_layout_from_the_same_state(unbroken, tmp_path, layout):
    settings = replace(unbroken, out=shutil.copytree(unbroken.out, tmp_path / "out"), steps=STEPS + 1, **layout)
    stopped = pytest.raises(KeyboardInterrupt, match="SIGTERM") if "dp" in layout else nullcontext()
    with stopped, run.start(settings) as training:
        assert training.done == STEPS
        torch.testing.assert_close(training.crew.call(_whole_state), stored_state(unbroken, tmp_path), rtol=0, atol=0)
        assert training.step()["logprob_mismatch"] == 0
        if followers():
            all_ranks_skip_a_step_and_stop_together(training)
    assert f"step-{training.done}" in checkpoints(settings.out)


def _poison_the_second_ranks_batch(trainer):
    def update(state, batch, reference, real=trainer.update):
        for part in batch:
            part.advantages.fill_(torch.inf)
        return real(state, batch, reference)

    trainer.update = update if trainer.mesh.rank == 1 else trainer.update


def all_ranks_skip_a_step_and_stop_together(training):
    before = tree.map(torch.clone, training.crew.call(_whole_state))
    training.crew.call(_poison_the_second_ranks_batch)
    assert training.step()["grad_norm"] is None
    torch.testing.assert_close(training.crew.call(_whole_state), before, rtol=0, atol=0)
    os.kill(followers()[0], signal.SIGTERM)
    training.step()


def test_ranks_that_die_or_stop_are_named_and_replaced_and_the_run_ends_bit_equal(unbroken, fresh, capsys):
    with run.start(fresh) as training:
        while training.done < 4:
            training.step()
        os.kill(followers()[0], signal.SIGKILL)  # while the checkpoint of step 4 is being written
        assert training.step()["step"] == 3
        output = capsys.readouterr().out
        assert "rank 1 on" in output and "is gone" in output and "Continuing from step 2" in output

        stop = threading.Timer(random.Random(0).uniform(0.05, 0.3), os.kill, (followers()[0], signal.SIGSTOP))
        stop.start()
        while training.done < STEPS - 1:
            training.step()
        stop.join()
        training.step()
        training.finish()
        assert "gave no sign of life for 8 s" in capsys.readouterr().out
    assert results(fresh.out) == results(unbroken.out)
    assert not followers()


def _run_out_of_memory_once(trainer):
    real = trainer.update

    def update(*args):
        trainer.update = real
        torch.empty(1 << 50)

    trainer.update = update if trainer.mesh.rank == 1 else real


def _fill_the_disk(trainer):
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    if trainer.mesh.rank == 1:
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, resource.RLIM_INFINITY))


def test_one_ranks_lack_of_memory_loses_no_step_and_its_full_disk_no_checkpoint(unbroken, fresh, capsys):
    with pytest.raises(PlaitError, match=r"Cannot save the checkpoint of step 4: .*File too large"):  # noqa: SIM117
        with run.start(replace(fresh, token_budget=400)) as training:
            training.crew.call(_run_out_of_memory_once)
            same = followers()
            assert [training.step()["step"] for _ in range(3)] == [1, 2, 3] and followers() == same
            training.crew.call(_fill_the_disk)
            training.step()
            training.step()
    output = capsys.readouterr().out
    assert "rank 1 ran out of memory" in output and "All ranks still hold step 0" in output
    assert checkpoints(fresh.out) == {"step-2"}
    run.train(fresh)
    assert results(fresh.out) == results(unbroken.out)


def test_killing_the_command_at_random_leaves_no_process_and_the_same_command_ends_bit_equal(unbroken, fresh):
    command = [sys.executable, "-m", "plait", "train", "--config", unbroken.out / "config.toml", "--out", fresh.out]
    with subprocess.Popen(command, cwd=Path(__file__).parents[2], stdout=subprocess.DEVNULL) as process:
        wait_until(lambda: (fresh.out / "checkpoints/.step-4.partial").exists() or process.poll() is not None)
        others = descendants(process.pid)
        time.sleep(random.Random(1).uniform(0, 0.05))
        process.kill()
    assert process.returncode == -signal.SIGKILL and len(others) >= 2
    wait_until(lambda: not any(map(alive, others)), 30)
    run.train(fresh)
    assert results(fresh.out) == results(unbroken.out)


@pytest.mark.parametrize(
    ("layout", "message"),
    [
        ({"tp": 4}, "6 heads, 2 KV heads .* takes tp 1 or 2.*\n.* would fit: dp 4, dp 2 × tp 2"),
        ({"tp": 1, "dp": 3, "rollout_tp": 2}, "must divide the 3 ranks"),
    ],
)
def test_a_layout_that_does_not_fit_is_refused_before_any_weight_is_read(fresh, tmp_path, monkeypatch, layout, message):
    monkeypatch.setattr(Trainer, "__init__", None)
    with pytest.raises(PlaitError, match=message):
        run.train(replace(fresh, **layout))
    assert not fresh.out.exists() and not followers()


def test_a_model_that_the_devices_cannot_hold_is_refused(fresh, monkeypatch):
    monkeypatch.setattr("plait.target.Target.memory", lambda self, ranks: 100_000)
    with pytest.raises(PlaitError, match=r"state takes .* on each rank"):
        run.train(fresh)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)  # once vLLM is imported, it follows the count
    with pytest.raises(PlaitError, match=r"takes 4 GPUs, and this machine has 2\. These would fit: dp 2, tp 2"):
        run.train(replace(fresh, dp=2))
