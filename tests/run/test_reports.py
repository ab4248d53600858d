import json
import random
import re

import pytest

from plait import PlaitError, run
from plait.run import reports
from tests import browser, tiny
from tests.browser import HOSTILE
from tests.run.task import contents, write_rows


@pytest.fixture(scope="module")
def show():
    with browser.chromium() as show:
        yield show


def group(step, row, texts=("yes", "no"), rewards=(1.0, 0.0), prompt=(0,)):
    completions = [
        {
            "ids": [5, 6, 7],
            "logprobs": [-0.5] * 3,
            "text": text,
            "finish_reason": "stop",
            "reward": reward,
            "advantage": 0.0 if reward is None else reward - rewards[-1],
        }
        for text, reward in zip(texts, rewards, strict=True)
    ]
    return {"step": step, "row": row, "prompt_ids": list(prompt), "completions": completions}


def write(folder, rewards, groups=(), config="steps = 10", **columns):
    folder.mkdir(parents=True)
    (folder / "config.toml").write_text(config)
    columns = {"reward": rewards, **columns}
    lines = [{"step": i + 1, **{key: values[i] for key, values in columns.items()}} for i in range(len(rewards))]
    write_rows(folder / "metrics.jsonl", lines)
    write_rows(folder / "samples.jsonl", groups)
    return folder


def embedded(path):
    return json.loads(re.search(r'<script id="data"[^>]*>(.*?)</script>', path.read_text())[1])["runs"]


def test_runs_stand_side_by_side_with_their_curves_settings_and_samples(tmp_path, show):
    counts = {"logprob_compared": [10, 10, 10], "time/step": [9.0, 2.0, 3.0]}
    groups = [group(step, row) for step in (1, 2, 3) for row in range(10)]
    groups[3] = group(1, 3, ("a Needle", "hay"), (None, 1.0))
    a = write(tmp_path / "a/out", [0.0, 0.25, 1.0], groups, "steps = 3\nlr = 1", logprob_mismatch=[0, 4, 0], **counts)
    b = write(tmp_path / "b/out", [0.5, None], [group(1, 3), group(2, 0)], "steps = 3\nlr = 2", kl=[0.0, 1e-7])
    write_rows(a / "eval.jsonl", [{"step": 0, "reward": 0.125}, {"step": 3, "reward": 0.75}])

    with show(run.report([a, b])) as page:
        assert [row.locator("td").all_inner_texts() for row in page.locator("#runs tr").all()[1:]] == [
            ["a/out", "lr 1", "3", "0 → 1", "0.125 → 0.75", "4 of 30 tokens", "3 s"],
            ["b/out", "lr 2", "2 of 3", "0.5", "n/a", "n/a", "n/a"],
        ]
        assert page.locator("#settings td").all_text_contents() == ["lr", "1", "2", "steps", "3", "3"]
        titles = ["Reward", "Held-out reward", "KL from the base model", "Mismatched tokens", "Step time, seconds"]
        assert page.locator("figure h3").all_inner_texts() == titles

        reward = page.locator("[data-key=reward]")
        xs, ys = zip(
            *(map(float, p.split(",")) for p in reward.locator("polyline").first.get_attribute("points").split()),
            strict=True,
        )
        assert xs[1] - xs[0] == pytest.approx(xs[2] - xs[1], abs=0.2)
        assert ys[0] > ys[2] and (ys[0] - ys[1]) / (ys[0] - ys[2]) == pytest.approx(0.25, abs=0.01)
        reward.locator("circle").nth(1).hover(force=True)
        assert reward.locator(".readout > span").all_inner_texts() == ["0.25 at 2", "0.5 at 1"]

        headers = page.locator(".columns > div").first.locator("header span")
        assert headers.all_inner_texts()[::2] == ["step 3"] * 8
        page.get_by_text("Show more").first.click()
        assert headers.all_inner_texts()[1::2] == [f"row {row}" for row in range(10)]
        reward.locator("circle").first.click(force=True)
        assert set(headers.all_inner_texts()[::2]) == {"step 1"}
        page.get_by_label("Filter").select_option("Unscored")
        assert page.locator(".text").all_inner_texts() == ["a Needle", "hay"]
        page.get_by_label("Filter").select_option("All groups")
        page.get_by_label("Search").fill("nEEdle")
        assert headers.all_inner_texts() == ["step 1", "row 3"]
        page.get_by_text("This row at every step").click()
        assert headers.all_inner_texts() == ["step 1", "row 3", "step 2", "row 3", "step 3", "row 3"]

        page.get_by_label("a/out").uncheck()
        assert reward.locator("polyline").count() == page.locator("article").count() == 1


def test_markup_in_any_part_of_a_run_is_shown_as_text(tmp_path, show):
    tokenizer, text = tiny.tokenizer(), HOSTILE + " \u2028 é 🙂"
    tokenizer.save_pretrained(tmp_path / "base")
    sample = group(1, 0, (text, "\ud800"), prompt=tokenizer.encode(text))
    sample["completions"][0]["extra"] = {"note": "<b>bold</b>"}
    config = f"model = '{tmp_path}/base'\nreward = ['{HOSTILE}']"
    folder = write(tmp_path / "<img src=x>", [1.0], [sample], config, **{HOSTILE: [1], "__proto__": [2]})

    with show(run.report([folder])) as page:
        assert page.locator(".text").first.text_content() == text
        assert page.locator(".prompt").text_content() == "<s>" + text
        assert '{"note": "<b>bold</b>"}' in page.locator("article").text_content()
        assert HOSTILE in page.locator("#settings td").all_text_contents()
        assert page.title().startswith("<img src=x>")
        page.get_by_text("All other metrics").click()
        page.locator("[data-key=__proto__]").wait_for()
        assert page.locator("figure h3").all_text_contents() == ["Reward", HOSTILE, "__proto__"]


def test_a_run_with_torn_or_damaged_lines_or_no_steps_is_shown_and_left_as_it_was(tmp_path, show):
    torn, new = write(tmp_path / "torn", [0.5, 1.0], [group(1, 0)]), tmp_path / "new"
    for log in "metrics.jsonl", "samples.jsonl":
        with (torn / log).open("a") as file:
            file.write('\0\0\0\n[]\n{"step": 3, "reward": 0.')
    new.mkdir()
    (new / "config.toml").write_text("steps = 5")
    before = contents(torn)

    with show(run.report([torn, new], tmp_path / "both.html")) as page:
        assert page.locator("#runs td:nth-child(3)").all_inner_texts() == ["2 of 10\nunreadable lines: 4", "0 of 5"]
        assert page.locator(".text").all_inner_texts() == ["yes", "no"]
        assert "No tokenizer" in page.locator(".prompt").inner_text()
    with show(run.report([new])) as page:
        assert "No steps" in page.locator("#curves").inner_text()
    assert contents(torn) == before


def test_a_long_run_keeps_its_spikes_its_ends_and_a_bounded_size(tmp_path, show, monkeypatch):
    monkeypatch.setattr(reports, "SAMPLE_BYTES", 100_000)
    steps = 20_003
    spike = [7 * (step == 12_345) for step in range(steps)]
    folder = write(tmp_path / "long", [0.5] * steps, [group(i + 1, 0) for i in range(steps)], logprob_mismatch=spike)
    path = run.report([folder])
    (shown,) = embedded(path)
    curve = dict(shown["curves"])["logprob_mismatch"]
    assert max(point[3] for point in curve) == 7 and curve[-1][0] == steps and path.stat().st_size < 150_000
    assert [each["step"] for each in shown["groups"]] == [1, *range(100, steps, 100), steps]
    with show(path) as page:
        assert "1 found among 202 of 20,003 groups" in page.locator("#samples").inner_text()


@pytest.mark.parametrize("seed", range(8))
def test_samples_of_any_shape_stay_within_the_budget_and_span_the_run(tmp_path, monkeypatch, seed):
    draw = random.Random(seed)
    steps, rows, budget = draw.choice([1, 7, 300]), draw.choice([1, 40]), draw.choice([5_000, 80_000])
    monkeypatch.setattr(reports, "SAMPLE_BYTES", budget)
    folder = write(tmp_path / "run", [0.0], [group(step + 1, row) for step in range(steps) for row in range(rows)])
    (shown,) = embedded(run.report([folder]))
    kept, line = [each["step"] for each in shown["groups"]], len(json.dumps(group(1, 0)))
    assert (kept[0], kept[-1], shown["group_count"]) == (1, steps, steps * rows)
    assert min(steps * rows, budget / line / 3) <= len(kept) <= budget / line + len(set(kept))


@pytest.mark.parametrize(
    ("folder", "out", "message"),
    [
        ("gone", None, "gone holds no run"),
        ("run", "run/metrics.jsonl", "must name an .html file"),
        ("run", "folder.html", "must name an .html file"),
        ("run", "gone/report.html", "Cannot write"),
    ],
)
def test_a_wrong_path_is_refused_and_nothing_is_lost(tmp_path, folder, out, message):
    write(tmp_path / "run", [1.0])
    write(tmp_path / "folder.html", [1.0])
    before = contents(tmp_path)
    with pytest.raises(PlaitError, match=message):
        run.report([tmp_path / folder], out and tmp_path / out)
    assert contents(tmp_path) == before
