"""`plait sample`, and evaluation with pass@k."""

import itertools
import json
from pathlib import Path

import pytest
import torch
from typer.testing import CliRunner

from plait import cli, rollout, run
from plait.run.evaluation import pass_at
from tests import tiny, warpers
from tests.run import task

REWARD = """
import json
def even(completion_ids, answer, **kwargs):
    values = [None if a == 3 or ids[0] % 7 == 0 else 0.5 * (ids[0] % 2) for ids, a in zip(completion_ids, answer)]
    open("calls.jsonl", "a").write(json.dumps([answer, completion_ids, values]) + "\\n")
    return values
"""


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Its own, so that no other test shares the functions that are left uncompiled here."""
    return tiny.save("llama", tmp_path_factory.mktemp("model"))


@pytest.fixture(autouse=True)
def files(tmp_path, model, monkeypatch, uncompiled):
    monkeypatch.chdir(tmp_path)
    Path("reward.py").write_text(REWARD)
    Path("model").symlink_to(model)
    task.write_rows(Path("rows.jsonl"), [{"prompt": f"row {i}", "answer": i} for i in range(25)])
    with task.compiled_once():
        yield


def plait(*words):
    done = CliRunner().invoke(cli.app, [*words, "--model", "./model"], catch_exceptions=False)
    assert done.exit_code == 0, done.output
    return done.stdout


def by_counting(k, right):
    choices = list(itertools.combinations(right, k))
    return sum(map(any, choices)) / len(choices)


def test_the_estimator_is_the_share_of_subsets_with_a_right_sample():
    for k, right in itertools.product(range(1, 7), range(7)):
        assert pass_at(k, 6, right) == pytest.approx(by_counting(k, [i < right for i in range(6)]))
    assert pass_at(1, 5000, 50) == pytest.approx(0.01) and pass_at(2500, 5000, 1) == pytest.approx(0.5)


def test_eval_reports_pass_at_k_of_samples_at_the_given_settings():
    options = "--data", "rows.jsonl", "--reward", "reward.py:even", "--max-new-tokens", "2", "--top-k", "4"
    result = json.loads(plait("eval", "--json", *options, "--eval-samples", "6", "--pass-reward", "0.5"))
    calls = task.read_rows(Path("calls.jsonl"))
    seen = [each for call in calls for each in zip(*call, strict=True)]
    rows = [[value for answer, _, value in seen if answer == row] for row in range(25)]
    assert all(len(row) == 6 for row in rows) and max(len(call[0]) for call in calls) <= 64
    assert {len({ids[0] for answer, ids, _ in seen if answer == row}) for row in range(25)} <= {1, 2, 3, 4}

    scored, values = [row for row in rows if row != [None] * 6], [x for row in rows for x in row if x is not None]
    assert (result["count"], result["samples"], result["unscored"]) == (25, 6, 25 - len(scored))
    assert result["reward"] == pytest.approx(sum(values) / len(values))
    expected = {f"pass@{k}": sum(by_counting(k, row) for row in scored) / len(scored) for k in (1, 2, 4, 6)}
    assert {name: x for name, x in result.items() if "@" in name} == pytest.approx(expected)
    assert 0 < result["pass@1"] < result["pass@6"]

    greedy = json.loads(plait("eval", "--json", *options))
    assert set(result) - set(greedy) == {"samples", *expected}
    hf, tokenizer, (_, ids, _) = tiny.build("llama"), tiny.tokenizer(), task.read_rows(Path("calls.jsonl"))[-1]
    likeliest = [hf(torch.tensor([tokenizer.encode(f"row {i}")])).logits[0, -1].argmax().item() for i in range(25)]
    assert [each[0] for each in ids] == likeliest


def test_sample_prints_each_rows_completions_as_json_or_as_text():
    options = "--data", "rows.jsonl", "--limit", "2", "--samples", "3", "--max-new-tokens", "9", "--top-p", "0.5"
    records = [json.loads(line) for line in plait("sample", *options, "--json").splitlines()]
    assert [(each["row"], each["prompt"], len(each["completions"])) for each in records] == [
        (0, "row 0", 3),
        (1, "row 1", 3),
    ]
    hf, tokenizer = tiny.build("llama"), tiny.tokenizer()
    for record in records:
        group = rollout.Group(tokenizer.encode(record["prompt"]), [], rollout.Sampling(top_p=0.5))
        for each in record["completions"]:
            expected = warpers.logprobs(hf, group, rollout.Completion(each["ids"], [], "length", 0))
            assert each["logprobs"] == pytest.approx(expected.tolist(), abs=5e-5)
            assert each["text"] == tokenizer.decode(each["ids"], skip_special_tokens=True)
    text = plait("sample", *options)
    assert text.count("\n--- completion 2: ") == 2 and "=== row 1\nrow 1\n" in text
    assert not set(text) & set(map(chr, range(9))) and text != plait("sample", *options, "--seed", "1")


def test_a_prompt_takes_the_place_of_a_runs_data_and_keeps_its_chat_settings():
    Path("run.toml").write_text(
        'data = "gone.jsonl"\nreward = "math"\nprompt_template = "{q}"\nsystem_prompt = "Hush."'
    )
    settings = run.SampleSettings.load("run.toml", model="./model", prompt="{q}?", temperature=0, max_new_tokens=5)
    ((record,), tokenizer) = run.sample(settings), tiny.tokenizer()
    assert tokenizer.decode(record["prompt_ids"]) == "<s>system: Hush.</s>user: {q}?</s>assistant: "
    ids = tiny.build("llama").generate(torch.tensor([record["prompt_ids"]]), max_new_tokens=5, do_sample=False)
    assert record["completions"][0]["ids"] == ids[0, len(record["prompt_ids"]) :].tolist()


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ((), "Missing --prompt or --data"),
        (("--prompt", "a", "--data", "rows.jsonl"), "and not both"),
        (("--prompt", "a\udcff"), "half of a character"),
        (("--prompt", "a", "--top-p", "1.5"), "--top-p must be at most 1"),
        (("--prompt", "a" * 300), "--prompt, row 0: The prompt is too long"),
    ],
)
def test_bad_input_to_sample_is_named(words, message):
    done = CliRunner().invoke(cli.app, ["sample", "--model", "./model", *words], catch_exceptions=False)
    assert done.exit_code == 1 and message in done.output
