import json
import os
import re
import signal
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import pytest

from plait.errors import PlaitError
from plait.run import EvalSettings, builtin_rewards
from plait.run.data import read_data
from plait.run.rewards import Rewards
from tests.run.processes import alive, wait_until

CHAT = [{"role": "user", "content": "b"}]
ROWS = [{"prompt": "a", "answer": "007", "tags": [1, None]}, {"prompt": CHAT, "answer": 7}]


@pytest.fixture
def rewards(tmp_path, monkeypatch):
    """`with rewards(source, *specs) as score`: `score()` rates the completions "007" and " 8", one for each row."""
    monkeypatch.chdir(tmp_path)

    @contextmanager
    def open_rewards(source, *specs, rows=ROWS, **options):
        Path("r.py").write_text(source)
        Path("rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        settings = EvalSettings(model="m", data="rows.jsonl", reward=specs or "r.py:f", **options)
        data, state = read_data(settings.data), SimpleNamespace(global_step=4)
        with Rewards(settings, open_rewards.said.append) as scorer:
            scorer.check(data)
            yield lambda: scorer.score(data, [0, 1], ["007", " 8"], [[5, 6], [7]], state)

    open_rewards.said = []
    return open_rewards


def test_a_reward_gets_what_trl_passes(rewards):
    source = """
def f(trainer_state, log_extra, log_metric, **kwargs):
    log_extra("seen", [kwargs, trainer_state.global_step])
    log_metric("m", 1), log_metric("m", 2)
    return [1, 2]
"""
    with rewards(source) as score:
        scores = score()
    expected = {
        "prompts": ["a", CHAT],
        "completions": ["007", [{"role": "assistant", "content": " 8"}]],
        "completion_ids": [[5, 6], [7]],
        "answer": ["007", 7],
        "tags": [[1, None], None],
    }
    assert scores.extras == {"seen": [expected, 4]}
    assert scores.metrics == {"m": 1.5}


def test_rewards_are_summed_and_unscored_is_not_zero(rewards):
    source = """
import asyncio, numpy
loops = set()
async def f(completions):
    loops.add(asyncio.get_running_loop())
    return [0.25 * len(loops), None]
class G:
    def __call__(self, **kwargs):
        return numpy.array([2, numpy.nan])
g = G()
"""
    with rewards(source, "r.py:f", "r.py:g", "r.py:g") as score:
        assert score().totals == score().totals == [4.25, None]
    with rewards(source, "r.py:f", "exact") as score:
        assert score().totals == [1.25, 0.0]


def test_the_answer_field_feeds_built_in_rewards_and_hides_no_column(rewards):
    rows = [{"prompt": "a", "gold": "7", "answer": 3}, {"prompt": "b", "gold": 8, "answer": 4}]
    with rewards("f = lambda answer, **_: answer", "exact", "r.py:f", rows=rows, answer_field="gold") as score:
        assert score().by_reward == {"exact": [0, 1], "f": [3, 4]}


def test_user_code_has_a_main_thread_its_neighbours_its_own_pool_and_no_torch(rewards):
    Path("neighbour.py").write_text("WEIGHT = 3")
    source = """
import multiprocessing, signal, sys
from neighbour import WEIGHT
def weigh(ids):
    return WEIGHT * len(ids)
def f(completion_ids, **kwargs):
    assert "torch" not in sys.modules
    signal.signal(signal.SIGALRM, print), signal.alarm(0)
    print("scoring")
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.map(weigh, completion_ids)
"""
    with rewards(source) as score:
        assert score().totals == [6, 3]
    assert "scoring" in rewards.said


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("return [1.0]", "returned 1 values for 2 completions"),
        ("return 1.0", "returned 1.0, not a list"),
        ("pass", "returned None, not a list"),
        ("return {0: 1, 1: 0}", "not a list"),
        ("return ['1', '0']", "gave '1' for a completion"),
        ("return [0, -float('inf')]", "gave -inf for a completion"),
        ("return kwargs['gold']", "raised KeyError: 'gold'\nIt was scoring rows.jsonl, line 1.\nTraceback"),
        ("kwargs['log_extra']('x', [1]); return [0, 1]", "gave log_extra 1 values of 'x' for 2 completions"),
        ("import signal, time; signal.alarm(1); time.sleep(600)", "died: Alarm clock"),
        ("raise SystemExit(3)", "raised SystemExit: 3"),
        ("os._exit(3)", "died: exit status 3"),
        ("os.kill(os.getpid(), 9)", "died: Killed"),
    ],
)
def test_a_misbehaving_reward_is_named_with_its_fault(rewards, body, message):
    with (
        rewards(f"import os\ndef f(**kwargs):\n    {body}") as score,
        pytest.raises(PlaitError, match=rf"r\.py:f .*{re.escape(message)}"),
    ):
        score()


@pytest.mark.parametrize(
    ("source", "spec", "message"),
    [
        ("def f(completion, answer): ...", "r.py:f", "r.py:f(completion, answer) has the wrong signature"),
        ("def f(completions, /, **kwargs): ...", "r.py:f", "has the wrong signature"),
        ("def f(completions, solution, **kwargs): ...", "r.py:f", "takes 'solution', but the columns of rows.jsonl"),
        ("def score(**kwargs): ...", "r.py:scor", "no function 'scor'. Did you mean score?"),
        ("def f(:", "r.py:f", "raised SyntaxError"),
        ("import no_such_module", "r.py:f", "No module named 'no_such_module'"),
        ("", "gone.py:f", "Cannot find the reward's file gone.py"),
        ("", "r.py", "Give exact, math or FILE.py:FUNC"),
        ("", "exatc", "Did you mean exact?"),
    ],
)
def test_a_reward_that_cannot_work_is_refused_before_it_is_called(rewards, source, spec, message):
    with pytest.raises(PlaitError, match=re.escape(message)), rewards(source, spec):
        pass


def test_a_row_without_an_answer_is_refused_by_a_built_in_reward_and_announced_for_a_users(rewards):
    rows = [ROWS[0], {"prompt": "b"}]
    with pytest.raises(PlaitError, match=r"line 2: .* no column 'answer'"), rewards("", "exact", rows=rows):
        pass
    with rewards("f = lambda completions, answer: [a is None for a in answer]", rows=rows) as score:
        assert score().totals == [0, 1]
    assert "rows.jsonl, line 2" in rewards.said[0]


SPINS_ONCE = """
import os, pathlib, re, subprocess
def f(**kwargs):
    if not os.path.exists("pids"):
        child = subprocess.Popen(["sleep", "600"], start_new_session=os.uname().sysname == "Linux")
        pathlib.Path("new").write_text(f"{os.getpid()} {child.pid}")
        os.rename("new", "pids")
        re.match("(a+)+$", "a" * 100 + "b")  # holds the interpreter's lock for ever
    return [1, 2]
"""


def test_a_reward_that_hangs_is_killed_leaves_its_completions_unscored_and_is_started_again(rewards):
    with rewards(SPINS_ONCE, reward_timeout=2) as score:
        first = score()
        assert (first.totals, first.timeouts) == ([None, None], 1)
        assert "--reward-timeout" in rewards.said[0]
        wait_until(lambda: not any(map(alive, Path("pids").read_text().split())))
        assert score().totals == [1, 2]


def test_a_stuck_worker_and_its_children_die_with_their_parent(rewards):
    with rewards(SPINS_ONCE):
        pass
    script = """
from plait.run import EvalSettings, data, rewards
settings = EvalSettings(model="m", data="rows.jsonl", reward="r.py:f")
rewards.Rewards(settings, print).score(data.read_data(settings.data), [0], ["a"], [[1]], None)
"""
    root = str(Path(__file__).parents[2])
    with subprocess.Popen([sys.executable, "-c", script], env=os.environ | {"PYTHONPATH": root}) as parent:
        try:
            wait_until(Path("pids").exists)
            pids = Path("pids").read_text().split()
            assert all(map(alive, pids))
        finally:
            parent.send_signal(signal.SIGKILL)
    wait_until(lambda: not any(map(alive, pids)))


def test_math_names_its_missing_package(rewards, monkeypatch):
    monkeypatch.setitem(sys.modules, "math_verify", None)
    with pytest.raises(PlaitError, match="pip install math-verify"), rewards("", "math"):
        pass


@pytest.mark.parametrize(
    ("completion", "gold", "expected"),
    [
        ("So she earns $1,200 a month.", "She earns 3 * $400 = $<<3*400=1200>>1200.\n#### 1,200", 1),
        ("3 * 400 = 1200, less 5.\n#### 1195", "3 * 400 = 1200\n#### 1,200", 0),
        ("#### Step 1\nHalve 3.\nThe answer is \\boxed{1.5}", "\\frac{3}{2}", 1),
        ("\\boxed{2\\sqrt{2}}", "$\\sqrt{8}$", 1),
        ("\\boxed{2}", "2\\sqrt{2}", 0),
        ([{"role": "assistant", "content": "It is -4."}], -4, 1),
        ("It is 0.00001", 1e-5, 1),
        ("I do not know.", "4", 0),
        ("4", "", None),
    ],
)
def test_math_compares_final_answers_by_value(completion, gold, expected):
    pytest.importorskip("math_verify")
    assert builtin_rewards.math([completion], [gold]) == [expected]


def test_exact_ignores_only_how_a_file_happens_to_spell_the_answer():
    completions = [" 1987\n", "1987", "100", "Zo\u00eb", "7", "1987.", "paris"]
    answers = ["1987", 1987.0, 100.0, "Zoe\u0308", "007", "1987", "Paris"]
    assert builtin_rewards.exact(completions, answers) == [1, 1, 1, 1, 0, 0, 0]


def test_trls_own_rewards_and_a_data_set_saved_for_it_run_unchanged(tmp_path):
    datasets = pytest.importorskip("datasets")
    pytest.importorskip("trl")
    rows = [{"prompt": CHAT, "solution": solution} for solution in (r"$\frac{1}{2}$", "$7$")]
    datasets.Dataset.from_list(rows).save_to_disk(tmp_path / "rows")
    (tmp_path / "r.py").write_text(
        "from trl.rewards import accuracy_reward, get_soft_overlong_punishment, think_format_reward\n"
        "overlong = get_soft_overlong_punishment(max_completion_len=10, soft_punish_cache=4)\n"
    )
    names = "accuracy_reward", "think_format_reward", "overlong"
    settings = EvalSettings(model="m", data=tmp_path / "rows", reward=[f"{tmp_path}/r.py:{name}" for name in names])
    data, texts = read_data(settings.data), [r"So \boxed{0.5}", r"<think>Hm.</think> \boxed{8}"]
    with Rewards(settings, print) as rewards:
        rewards.check(data)
        scores = rewards.score(data, [0, 1], texts, [[5] * 6, [5] * 8], SimpleNamespace(global_step=0))
    assert scores.by_reward == dict(zip(names, ([1, 0], [0, 1], [0, -0.5]), strict=True))
