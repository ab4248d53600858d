import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from typer.testing import CliRunner

from plait import cli, run
from plait.run.verify import Comparison, Verdict
from tests.run import task

# `plait`, but with exit status 99 if torch was imported.
WITHOUT_TORCH = """
import os, sys
from plait.cli import main
sys.addaudithook(lambda event, args: event == "import" and args[0] == "torch" and os._exit(99))
main()
"""


@pytest.fixture
def options(tmp_path, checkpoint, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return task.write(tmp_path, checkpoint("llama")) | {"out": "runs/out", "steps": 5}


def plait(*words, options=None, torch=True, **environment):
    pairs = [(f"--{name.replace('_', '-')}", str(value)) for name, value in (options or {}).items()]
    start = ["-m", "plait"] if torch else ["-c", WITHOUT_TORCH]
    command = [sys.executable, *start, *words, *(word for pair in pairs for word in pair)]
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[1])} | environment
    return subprocess.run(command, capture_output=True, text=True, env=environment, timeout=1800)


def test_help_lists_every_setting_without_importing_torch():
    assert plait("--help", torch=False).returncode == 0
    done = plait("train", "--help", torch=False)
    assert done.returncode == 0
    assert all(f"{setting.option} " in done.stdout for setting in run.Settings.declared())
    for command, own in ("graph", "--target"), ("profile", "--trace"), ("verify", "--kernels"), ("sample", "--prompt"):
        text = plait(command, "--help", torch=False).stdout
        assert f"{own} " in text and "--tp " in text and "--reward" not in text


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"data": "[red]gone\x1b[0m.jsonl"}, "Cannot read [red]gone\\x1b[0m.jsonl: No such file"),
        ({"prompt_field": "question"}, "train.jsonl, line 1: no column 'question'"),
        ({"reward": "exact", "answer_field": "gold"}, "no column 'gold'"),
        ({"model": "./gone"}, "Cannot find the model's folder ./gone"),
        ({"reward": "scoring.py:wrong_signature"}, "wrong_signature(text) has the wrong signature"),
        ({"config": "typo.toml"}, "unknown setting 'grup_size'. Did you mean group_size?"),
        ({"loss": "dpao"}, "Did you mean dapo?"),
        ({"out": "."}, "holds something other than a plait run"),
        ({"out": "typo.toml/out"}, "Cannot write typo.toml/out"),
    ],
)
def test_bad_input_gets_a_short_message_before_torch_is_imported_and_changes_nothing(options, change, message):
    Path("typo.toml").write_text("grup_size = 4")
    before = task.contents(Path())
    done = plait("train", options=options | change, torch=False, PYTHONDONTWRITEBYTECODE="1")
    assert done.returncode == 1
    assert message in done.stderr and len(done.stderr.splitlines()) <= 2
    assert task.contents(Path()) == before


@pytest.mark.parametrize(("outcomes", "status"), [((True, True), 0), ((True, False), 1)])
def test_verify_exits_with_0_only_if_every_comparison_holds(monkeypatch, outcomes, status):
    verdict = Verdict([Comparison("what", "found", holds) for holds in outcomes], [])
    monkeypatch.setattr(cli, "verify", lambda settings: settings.tokens == 5 and verdict)
    assert (
        CliRunner().invoke(cli.app, ["verify", "--model", "any", "--tokens", "5"], catch_exceptions=False).exit_code
        == status
    )


def test_a_mistyped_option_gets_a_suggestion():
    done = plait("train", "--grop-size", "4", torch=False)
    assert done.returncode == 2 and "--group-size" in done.stderr


def test_a_model_that_is_on_no_hub_is_named(options):
    done = plait("train", options=options | {"model": "nobody/nothing"}, HF_HUB_OFFLINE="1")
    assert done.returncode == 1 and "'nobody/nothing'" in done.stderr and len(done.stderr.splitlines()) == 1
    assert not Path("runs").exists()


def test_a_run_that_is_terminated_and_then_killed_ends_bit_equal_to_an_unbroken_one(options):
    out = Path(options["out"])
    done = plait("train", options=options, FAULT="3 os.kill(plait(), signal.SIGTERM); signal.pause()")
    assert (done.returncode, done.stderr) == (143, "")
    assert "Compiling" in done.stdout and "step 2/5  reward" in done.stdout and "\x1b" not in done.stdout
    assert "checkpoint of step 2" in done.stdout

    config = ["train", "--config", f"{out}/config.toml"]
    assert plait(*config, FAULT="5 os.kill(plait(), signal.SIGKILL); signal.pause()").returncode == -9
    assert len(task.read_rows(out / "metrics.jsonl")) == 4 and task.checkpoints(out) == {"step-2"}

    with task.compiled_once():
        run.train(run.Settings(**options))
        run.train(run.Settings(**options | {"out": "unbroken"}))
    assert task.results(out) == task.results(Path("unbroken"))

    done = plait("report", str(out), "unbroken", torch=False)
    assert (done.returncode, done.stdout) == (0, "Wrote runs/out/report.html\n")
    assert "user: Say [red]something[/red]." in (out / "report.html").read_text()


def test_eval_prints_only_json_and_sums_its_rewards_over_every_row(options):
    Path("noisy.py").write_text(
        "print('imported')\nf = lambda completions, answer: print('called') or [a or None for a in answer]"
    )
    given = {"model": options["model"], "data": "held.jsonl", "max_new_tokens": 2}
    done = plait("eval", "--json", "--reward", "noisy.py:f", "--reward", "noisy.py:f", options=given)
    result = json.loads(done.stdout)
    assert (result["reward"], result["count"], result["unscored"]) == (70, 70, 1)  # twice the mean of 1 to 69
    assert "imported" in done.stderr and "called" in done.stderr
