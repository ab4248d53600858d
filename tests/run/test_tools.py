"""Tools and environments in real workers. Where the model's turns matter, they are scripted."""

import runpy
from contextlib import chdir, contextmanager
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
from typer.testing import CliRunner

from plait import cli, rollout, run
from plait.errors import PlaitError
from plait.run.data import load_data
from plait.run.display import Display
from plait.run.rewards import Rewards
from plait.run.sampler import Sampler, length_metrics
from plait.run.sampling import SampleSettings
from tests import talk
from tests.run import task
from tests.run.task import read_rows
from tests.talk import call

CALCULATOR = Path(__file__).parents[2] / "examples/calculator.py"
CODE = '''
import os, pathlib, random, threading, time

def do(code: str):
    """Run it.

    Args:
        code: Python.
    """
    return eval(code)

async def wait_for(file: str):
    """Wait.

    Args:
        file: A path.
    """
    while not os.path.exists(file):
        time.sleep(0.01)
    return "there"

def undocumented(x): ...

class Counter:
    def reset(self, start, **row):
        self.count, self.replies = start, []
        return f" Reach {random.randrange(1000)}."

    def add(self, n: int):
        """Count.

        Args:
            n: How far.
        """
        self.count += n
        time.sleep(600 * (n == 13))
        return self.count

    async def get_reward(self):
        return self.count

class Quiz:
    def reset(self, **row):
        self.heard = []

    def get_reply(self, said):
        self.heard.append(said)
        return eval(said) if said.startswith("0") else "Again." if len(self.heard) < 3 else None

class Locked(Quiz):
    def __init__(self):
        self.lock = threading.Lock()

class Fickle:
    def reset(self, **row):
        return os.urandom(8).hex()

def seen(prompts, completions, log_extra, environments=None):
    log_extra("prompts", prompts), log_extra("messages", completions)
    log_extra("state", [vars(each) for each in environments] if environments else prompts)
    return [len(messages) for messages in completions]
'''


@pytest.fixture(scope="module")
def caller(tmp_path_factory):
    return talk.save_caller(tmp_path_factory.mktemp("caller"))


@pytest.fixture(scope="module")
def playing(caller, tmp_path_factory):
    """`with playing(**settings) as play`: `play(*scripts)` gives the episodes, scores and metrics of those turns."""
    options = {"model": str(caller), "data": "rows.jsonl", "reward": "user.py:seen", "chat": True, "tool_workers": 2}

    @contextmanager
    def opened(**changes):
        settings, said = run.EvalSettings(**options | changes), []
        with Rewards(settings, said.append) as rewards:
            rewards.check(data := load_data(settings.data, settings))
            crew = SimpleNamespace(start=bool, size=1, trainer=SimpleNamespace(engine=talk.Scripted([])))
            sampler = Sampler(settings, rewards, Display(None), crew)

            def play(*scripts, n=1, key=0, **limits):
                encode, rewards.tools.settings = sampler.tokenizer.encode, replace(settings, **limits)
                sampler.engine = talk.Scripted([[encode(turn + "<|im_end|>") for turn in each] for each in scripts])
                drawing = {"n": n, "key": key, "sampling": rollout.Sampling(600)}
                groups, _, scores = sampler.sample(sampler.encode(data), [0] * len(scripts), None, **drawing)
                return groups, scores, length_metrics(groups)

            play.decode, play.said = sampler.tokenizer.hf.decode, said
            yield play

    with chdir(tmp_path_factory.mktemp("user")):
        Path("user.py").write_text(CODE)
        task.write_rows(Path("rows.jsonl"), [{"prompt": "Go.", "start": 100, "answer": "5"}])
        yield opened


@pytest.fixture(scope="module")
def play(playing):
    def double(x: int) -> int:
        """Twice.

        Args:
            x: Once.
        """
        return 2 * x

    tools = [f"{CALCULATOR}:calculate", "user.py:do", "user.py:wait_for", double]
    with playing(tool=tools, reward=["user.py:seen", "exact"]) as play:
        yield play


def results(scores):
    return [[m["content"] for m in messages if m["role"] != "assistant"] for messages in scores.extras["messages"]]


def test_rewards_get_the_messages_that_trl_gives(play):
    (group,), scores, metrics = play([f"<think>Hm.</think>Well\n{call('calculate', expression='2 + 3')}", "5"])
    function = {"name": "calculate", "arguments": {"expression": "2 + 3"}}
    calls = [{"type": "function", "function": function}]
    assert scores.extras["messages"][0] == [
        {"role": "assistant", "reasoning_content": "Hm.", "content": "Well", "tool_calls": calls},
        {"role": "tool", "name": "calculate", "content": "5"},
        {"role": "assistant", "content": "5"},
    ]
    assert scores.extras["prompts"] == [[{"role": "user", "content": "Go."}]] and scores.by_reward["exact"] == [1]
    assert "Work out an arithmetic expression." in play.decode(group.prompt)
    ((start, stop),), ids = group.completions[0].given, group.completions[0].ids
    given = "\n<|im_start|>user\n<tool_response>\n5\n</tool_response><|im_end|>\n<|im_start|>assistant\n"
    assert play.decode(ids[start:stop]) == given and metrics["completions/tokens"] == len(ids) - (stop - start)
    assert (metrics["episodes/mean_turns"], metrics["tools/call_frequency"], metrics["tools/failure_frequency"]) == (
        2,
        1,
        0,
    )


def test_each_way_for_a_call_to_fail_has_a_name_and_the_episode_goes_on(play):
    cases = [
        ("unknown", call("nothing"), "Tool nothing not found."),
        ("bad_arguments", call("do", kode="1"), "do takes the arguments ['code'], and requires ['code']."),
        ("raised", call("do", code="1 / 0"), "division by zero"),
        ("timed_out", call("do", code="time.sleep(600)"), "The call was stopped after 2 s."),
        ("crashed", call("do", code="os._exit(3)"), "The process that ran the call died."),
    ]
    scripts = [[turn, call("do", code="chr(0xD800)"), "Done."] for _, turn, _ in cases]
    _, scores, metrics = play(*scripts, ["<tool_call>{oops</tool_call>"], tool_timeout=2)
    assert results(scores) == [*([str({"error": text}), "?"] for *_, text in cases), []]
    assert all(metrics[f"tools/{kind}"] == 1 for kind in ["malformed", *(kind for kind, *_ in cases)])
    assert metrics["tools/failure_frequency"] == 0.5
    assert len(play.said) == 3 and all("rows.jsonl, line 1" in each for each in play.said)


def test_a_slow_tool_holds_up_no_other_episode(play):
    other = [call("do", code="1"), call("do", code="pathlib.Path('gate').touch()"), "Done."]
    _, scores, _ = play([call("wait_for", file="gate"), "Done."], other)
    assert results(scores) == [["there"], ["1", "None"]]


def test_a_tools_random_numbers_follow_from_its_place(play):
    script = [call("do", code="random.random()") * 2] * 2 + ["Done."]
    drawn = [[x for row in results(play(script, script, n=2, key=key)[1]) for x in row] for key in (0, 0, 1)]
    assert drawn[0] == drawn[1] and len({*drawn[0], *drawn[2]}) == 32


def test_at_a_limit_no_tool_runs_in_vain_and_rewards_see_only_what_the_model_saw(play):
    endless = [call("do", code="1"), call("do", code="pathlib.Path('ran').touch()")]
    _, scores, metrics = play(endless, [call("do", code="'x' * 2000")], max_turns=2)
    assert results(scores) == [["1"], []] and not Path("ran").exists()
    assert metrics["episodes/out_of_turns"] == metrics["episodes/out_of_tokens"] == 0.5


def test_a_tool_may_be_a_function_from_python(play):
    assert results(play([call("double", x=21), "Done."])[1]) == [["42"]]


def test_each_episode_has_an_environment_of_its_own_which_outlives_a_killed_worker(playing):
    with playing(environment="user.py:Counter", tool_timeout=2) as play:
        scripts = [call("add", n=1), call("add", n="2"), "Done."], [call("add", n=13), call("add", n=5), "Done."]
        groups, scores, metrics = play(*scripts, n=2)
    assert scores.by_reward["environment"] == [each["count"] for each in scores.extras["state"]] == [103, 103, 105, 105]
    assert results(scores)[0] == ["101", "103"] and metrics["tools/timed_out"] == 2
    asked = [prompt[0]["content"] for prompt in scores.extras["prompts"]]
    assert (
        asked[0] == asked[1] != asked[2]
        and asked[2].startswith("Go. Reach")
        and asked[2] in play.decode(groups[1].prompt)
    )


def test_an_environment_may_answer_as_the_user_without_any_tool(playing):
    with playing(environment="user.py:Quiz") as play:
        _, scores, _ = play(["a", "b", "c"])
        assert results(scores) == [["Again."] * 2] and scores.extras["state"] == [{"heard": ["a", "b", "c"]}]
        with pytest.raises(PlaitError, match=r"(?s)user.py:Quiz raised ZeroDivisionError.*line 1.*in get_reply"):
            play(["0 / 0"])
        with pytest.raises(PlaitError, match=r"get_reply of the environment .* must return text or None, not 0"):
            play(["0"])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"tool": "user.py"}, "Unknown tool 'user.py'. Give FILE.py:FUNC"),
        ({"tool": "user.py:doo"}, "has no function 'doo'. Did you mean do"),
        ({"tool": "user.py:undocumented"}, "Cannot describe the tool .* no docstring"),
        ({"tool": "user.py:Quiz"}, "is a class. Give it as --environment"),
        ({"tool": "user.py:do", "chat": False}, "line 1: tools and environments need a chat.* Add --chat"),
        ({"environment": "user.py:Locked"}, "must be picklable between calls"),
        ({"environment": "user.py:Fickle"}, "gave different texts for rows.jsonl, line 1"),
        ({"environment": "user.py:Quiz", "reward": "environment"}, "needs an --environment with a method get_reward"),
    ],
)
def test_a_mistake_is_named_before_anything_is_sampled(playing, changes, message):
    with pytest.raises(PlaitError, match=message), playing(**changes) as play:
        play([], n=2)


@pytest.fixture(scope="module")
def trained(caller, tmp_path_factory, uncompiled):
    """The settings of a run through the command line. Its data set and its reward are as TRL takes them."""
    datasets = pytest.importorskip("datasets")
    root = tmp_path_factory.mktemp("tools")
    rows = [{"prompt": [{"role": "user", "content": f"What is {i}?"}], "solution": f"${i}$"} for i in range(3)]
    datasets.Dataset.from_list(rows).to_parquet(root / "rows.parquet")
    (root / "rewards.py").write_text(
        "def used_tools(completions, solution, **kwargs):\n"
        "    return [sum(m['role'] == 'tool' and 'error' not in m['content'] for m in c) for c in completions]\n"
    )
    words = f"""train --model {caller} --data {root}/rows.parquet --eval-data {root}/rows.parquet --out {root}/out
        --reward {root}/rewards.py:used_tools --tool {CALCULATOR}:calculate --tool-workers 2 --max-turns 3 --steps 2
        --prompts-per-step 2 --group-size 6 --max-new-tokens 900 --lr 0.003 --strict --engine embedded"""
    with task.compiled_once():
        result = CliRunner().invoke(cli.app, words.split(), catch_exceptions=False)
        assert result.exit_code == 0, result.output
        yield run.Settings.load(root / "out/config.toml")


def test_no_log_probability_differs_over_three_turn_episodes(trained):
    samples = read_rows(trained.out / "samples.jsonl")
    for line in read_rows(trained.out / "metrics.jsonl"):
        groups = [group["completions"] for group in samples if group["step"] == line["step"]]
        taught = [each for group in groups if any(each["advantage"] for each in group) for each in group]
        assert any(len(each.get("given", ())) == 2 for each in taught)
        sampled = sum(len(each["ids"]) - sum(b - a for a, b in each.get("given", ())) for each in taught)
        assert (line["logprob_compared"], line["logprob_mismatch"], line["logprob_gap"]) == (sampled, 0, 0)
        assert line["grad_norm"] > 0 and line["tools/call_frequency"] > 0 and line["episodes/mean_turns"] > 1
    assert "<tool_response>\n" in "".join(each["text"] for each in taught)
    assert all("tools/call_frequency" in line for line in read_rows(trained.out / "eval.jsonl"))


def test_a_run_continues_only_with_the_same_tools(trained):
    with pytest.raises(PlaitError, match=r"started with --tool \['calculator.py:calculate'\], not None"):
        run.train(replace(trained, tool=None))


def test_plait_sample_plays_episodes(trained, playing):
    changes = {"tool": None, "environment": "user.py:Quiz", "samples": 2, "limit": 1}
    (record,) = run.sample(SampleSettings.load(trained.out / "config.toml", **changes))
    assert [each["text"].count("Again.") for each in record["completions"]] == [2, 2]


def test_the_calculator_is_exact_and_runs_nothing():
    calculate = runpy.run_path(CALCULATOR)["calculate"]
    right = {"0.1 + 0.2": "0.3", "-(2 + 3) * 4 % 7": "1", "2^10": "1024", "1 / 3": "0.333333333333", "9 ** 0.5": "3"}
    assert {text: calculate(text) for text in right} == right
    for text in [
        "9**9**9",
        "1/0",
        "1e999",
        "().x",
        "__import__('os')",
        "(" * 400,
        "'a' * 9",
        "(-1) ** .5",
        "",
        "\0",
        "True",
    ]:
        with pytest.raises(ValueError, match=r"\.$"):
            calculate(text)
