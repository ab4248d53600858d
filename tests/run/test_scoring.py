"""Steps of several groups, with rewards that are given as functions."""

import functools
import os
import random
import re
import signal
import subprocess
import sys
import threading
import time
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import pyarrow
import pyarrow.parquet
import pytest

from plait.errors import PlaitError
from plait.run import Settings
from plait.run.data import load_data
from plait.run.folder import Folder
from plait.run.rewards import Rewards
from tests.run.processes import alive, wait_until
from tests.run.task import write_rows

GROUPS = [(2, ["1", "2"]), (0, ["3", "4"]), (0, ["5", "6"]), (1, ["7", "8"])]  # one row may come twice in a step


@pytest.fixture(autouse=True)
def _in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_rows(Path("d.jsonl"), [{"prompt": "abc"[i], "answer": answer} for i, answer in enumerate("382")])


def settings(reward, **options):
    return Settings(**{"model": "m", "data": "d.jsonl", "out": "out", "reward": reward} | options)


@contextmanager
def step(reward, order=range(4), said=None, **options):
    """The scoring of a step, to which the groups have been added in `order`."""
    with Rewards(given := settings(reward, **options), print if said is None else said.append) as rewards:
        rewards.check(data := load_data(given.data, given))
        with rewards.scoring(data, SimpleNamespace(global_step=0)) as scoring:
            for slot in order:
                scoring.add(slot, *GROUPS[slot], [[0], [0]])
            yield scoring


def score(reward, **options):
    with step(reward, **options) as scoring:
        return scoring.finish()


def test_a_reward_gets_the_whole_step_unless_told_otherwise():
    def total(completions):
        return [sum(map(int, completions))] * len(completions)

    assert score(total, order=[3, 1, 0, 2]).totals == [36] * 8
    assert list(score([total] * 3, reward_per=["step", "group", "completion"]).by_reward.values()) == [
        [36] * 8,
        [3, 3, 7, 7, 11, 11, 15, 15],
        [1, 2, 3, 4, 5, 6, 7, 8],
    ]


def test_rewards_of_a_whole_step_run_in_order_and_share_a_notebooks_globals():
    cell = """
seen = []
def first(completions, **kwargs):
    seen.extend(completions)
    return [None] * len(completions)
def second(completions, scale, **kwargs):
    return [scale * int(text) for text in seen]
"""
    exec(cell, notebook := {"__name__": "__main__"})
    scores = score([notebook["first"], functools.partial(notebook["second"], scale=10)], reward_workers=4)
    assert scores.by_reward == {"first": [None] * 8, "second": [10, 20, 30, 40, 50, 60, 70, 80]}
    assert notebook["seen"] == []


def test_scores_depend_neither_on_the_order_of_arrival_nor_on_the_workers():
    def noisy(completions, log_extra, log_metric):
        log_metric("m", 0.1 * int(completions[0]))
        if completions != ["2"]:
            log_extra("text", completions)
        return [random.random()]

    alone = score(noisy, reward_per="completion", reward_workers=1)
    assert alone == score(noisy, reward_per="completion", reward_workers=3, order=[3, 1, 0, 2, 1])
    assert len(set(alone.totals)) == 8
    assert (alone.extras, alone.metrics) == ({"text": ["1", None, *"345678"]}, {"m": pytest.approx(0.45)})


def test_groups_are_scored_side_by_side_before_the_step_is_complete():
    def meet(completions):
        Path(f"began-{completions[0]}").touch()
        while len(list(Path().glob("began-*"))) < 2:
            time.sleep(0.01)
        return [1, 2]

    with step(meet, order=[0, 1], reward_per="group", reward_workers=2) as scoring:
        wait_until(lambda: len(list(Path().glob("began-*"))) == 2)
        scoring.add(2, *GROUPS[2], [[0], [0]])
        assert scoring.finish().totals == [1, 2] * 3


def test_weights_scale_the_sum_and_not_each_rewards_own_values():
    scores = score(["exact", lambda completions: [None, *[4] * 7]], reward_weight=["2", -0.5])
    assert scores.by_reward == {"exact": [0, 1, 1, 0, 0, 0, 0, 1], "lambda": [None, *[4] * 7]}
    assert scores.totals == [0, 0, 0, -2, -2, -2, -2, 0]


@pytest.mark.parametrize(
    ("per", "totals"), [("completion", [1, 2, None, 1, 1, 1, 1, 2]), ("group", [1, 2, 1, 0, 1, 1, 1, 2])]
)
def test_a_timeout_costs_one_call_and_never_ranks_a_completion_below_its_group(per, totals):
    def hangs(completions):
        time.sleep(600 * ("3" in completions))
        return [1] * len(completions)

    scores = score([hangs, "exact"], reward_per=per, reward_timeout=2, reward_workers=1, said=(said := []))
    assert (scores.totals, scores.timeouts) == (totals, 1)
    assert len(said) == 1 and "of d.jsonl, line 1." in said[0]


@pytest.mark.parametrize("per", ["step", "completion"])
@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("1 / 0", r"raised ZeroDivisionError.*\n{row}\nTraceback .*\n.*in faulty\n(?s:.*)\nZeroDivisionError"),
        ("os.kill(os.getpid(), 15)", r"died: Terminated.*\n{row}$"),
        ("float('inf')", r"gave inf for a completion.*\n{row}$"),
    ],
    ids=["raises", "dies", "infinity"],
)
def test_a_fault_is_traced_to_the_first_row_that_causes_it(per, fault, message):
    def faulty(completions):
        return [eval(fault, {"os": os}) if text in "48" else 0 for text in completions]

    with pytest.raises(PlaitError, match=message.format(row=r"It was scoring d\.jsonl, line 1\.")):
        score(faulty, reward_per=per, reward_workers=2, order=[3, 2, 1, 0])


def test_a_fault_of_no_single_row_lists_them_all():
    with pytest.raises(PlaitError, match=r"scoring d\.jsonl, line 3; line 1; line 2\.\n"):
        score(lambda completions: [1 / (len(completions) - 8) for _ in completions])


def test_an_alarm_that_a_reward_leaves_is_gone_by_the_next_call():
    assert score(lambda completions: [signal.alarm(600)], reward_per="completion", reward_workers=1).totals == [0] * 8


def test_leaving_a_step_ends_its_calls_and_all_that_they_started():
    def stuck(completions):
        command = [sys.executable, "-c", "import subprocess as s; print(s.Popen(['sleep', '600'], stdout=-3).pid)"]
        orphan = subprocess.run(command, stdout=subprocess.PIPE, text=True, start_new_session=sys.platform == "linux")
        Path("new").write_text(f"{os.getppid()} {os.getpid()} {orphan.stdout}")
        Path("new").rename("pids")
        time.sleep(600)

    threads = threading.enumerate()
    with step(stuck, reward_per="group", reward_workers=1) as scoring:
        with scoring:
            wait_until(Path("pids").exists)
            pids = Path("pids").read_text().split()
            assert len(pids) == 3 and all(map(alive, pids))
        wait_until(lambda: not any(map(alive, pids)))
    wait_until(lambda: set(threading.enumerate()) <= set(threads))


def test_a_function_that_cannot_travel_is_refused():
    lock = threading.Lock()
    with pytest.raises(PlaitError, match=r"Cannot send the reward lambda .*_thread\.lock"):
        score(lambda completions: [lock])


def test_a_run_remembers_a_function_by_its_name():
    def begin(given):
        with Folder(given).hold() as folder:
            folder.check()
            folder.begin(0)

    def brevity(completions): ...

    begin(settings(["exact", brevity], reward_weight=[1, 0.5]))
    begin(Settings.load("out/config.toml", reward=["exact", brevity]))
    with pytest.raises(PlaitError, match="python:brevity was a function given from Python"):
        begin(Settings.load("out/config.toml"))
    with pytest.raises(PlaitError, match=re.escape("started with --reward-weight [1.0, 0.5], not [1.0, 1.0]")):
        begin(settings(["exact", brevity], reward_weight=[1, 1]))


def test_verls_layout_needs_no_option_and_rewards_get_the_finished_prompt():
    rows = [
        {
            "data_source": "quiz",
            "prompt": [{"role": "user", "content": "a"}],
            "reward_model": {"style": "rule", "ground_truth": answer},
            "extra_info": {"index": i},
        }
        for i, answer in enumerate("382")
    ]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), "verl.parquet")

    def own(prompts, completions, answer, extra_info):
        assert [message["content"] for message in prompts[0] + completions[0]] == ["Be brief.", "a", "1"]
        return [10 * info["index"] + int(gold) for info, gold in zip(extra_info, answer, strict=True)]

    scores = score(["exact", own], data="verl.parquet", system_prompt="Be brief.")
    assert scores.by_reward == {"exact": [0, 1, 1, 0, 0, 0, 0, 1], "own": [22, 22, 3, 3, 3, 3, 18, 18]}


def test_empty_answers_are_announced():
    Path("d.csv").write_text("prompt,answer\na,1\nb,\nc, \n")
    score("exact", data="d.csv", said=(said := []))
    assert said == ["Warning: 'answer' is empty in 2 rows. The first is d.csv, line 3."]
