import re
from pathlib import Path

import pytest

from plait.errors import PlaitError
from plait.run import EvalSettings, ServeSettings, Settings

REQUIRED = {"model": "m", "data": "d.jsonl", "reward": "exact", "out": "o"}


def test_the_defaults_are_the_usual_recipe():
    s = Settings(**REQUIRED)
    assert (s.prompts_per_step, s.group_size, s.max_new_tokens, s.temperature) == (8, 8, 512, 1.0)
    assert (s.loss, s.beta, s.lr, s.weight_decay, s.max_grad_norm, s.save_minutes) == ("dapo", 0, 1e-6, 0, 1, 10)
    assert (s.reward, s.data, s.out) == (["exact"], Path("d.jsonl"), Path("o"))


def test_overrides_win_over_the_file_even_with_a_default_value(tmp_path):
    (config := tmp_path / "run.toml").write_bytes(b"\xef\xbb\xbfsteps = 3\r\nlr = 1\r\nstrict = true\r\nseed = 5\r\n")
    settings = Settings.load(config, **REQUIRED, strict=False, seed=0)
    assert (settings.steps, repr(settings.lr), settings.strict, settings.seed) == (3, "1.0", False, 0)


def test_evaluation_takes_its_part_of_a_training_file(tmp_path):
    (config := tmp_path / "run.toml").write_text("model = 'm'\ndata = 'd'\nreward = ['exact']\nsteps = 3\n")
    assert EvalSettings.load(config) == EvalSettings(model="m", data="d", reward="exact")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("stpes = 3", "unknown setting 'stpes'. Did you mean steps?"),
        ("max-new-tokens = 3", "Did you mean max_new_tokens?"),
        ("learning_rate = 0.1", "Did you mean lr?"),
        ("[train]\nsteps = 3", "in no [table]"),
        ("steps = '3'", "steps must be a whole number, not '3'"),
        ("steps = 2.5", "steps must be a whole number"),
        ("steps = true", "steps must be a whole number"),
        ("strict = 1", "strict must be true or false"),
        ("group_size = 1", "group_size must be at least 2, not 1"),
        ("temperature = 0", "temperature must be above 0"),
        ("lr = nan", "lr must be finite"),
        ("loss = 'gpro'", "or sapo or FILE.py:FUNC, not 'gpro'. Did you mean grpo?"),
        ("engine = 'mine.py:f'", "engine must be auto or"),
        ("reward = []", "reward must be text or a list of texts"),
        ("reward = [1]", "reward must be text, not 1"),
        ("reward_weight = [1, 'half']", "reward_weight must be a number, not 'half'"),
        ("reward_weight = [inf]", "reward_weight must be finite"),
        ("reward_per = 'grop'", "Did you mean group?"),
        ("out = ''", "out must be a path"),
        ("steps = 1\nsteps 3", "line 2"),
    ],
)
def test_a_bad_file_is_refused_by_name(tmp_path, text, message):
    (config := tmp_path / "run.toml").write_text(text)
    with pytest.raises(PlaitError, match=rf"run\.toml.*{re.escape(message)}"):
        Settings.load(config, **REQUIRED)


def test_python_callers_are_checked_too():
    with pytest.raises(PlaitError, match="--beta must be at least 0, not -1"):
        Settings(**REQUIRED, beta=-1)
    with pytest.raises(PlaitError, match="one --reward-weight for each --reward: 1, not 2"):
        Settings(**REQUIRED, reward_weight=[1, 2])
    with pytest.raises(PlaitError, match="one for each --reward: 1, not 2"):
        Settings(**REQUIRED, reward_per=["step", "group"])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"loss": "missing.py:f"}, "Cannot find the file of the loss"),
        ({"loss": "cispo", "epsilon_high": 0.28}, "the largest ratio itself"),
        ({"minibatches": 9}, "at most --prompts-per-step, 8"),
        ({"staleness": 1}, "needs servers"),
        ({"eval_every": 5}, "needs --eval-data"),
        ({"mask_truncated": True, "ignore_eos": True}, "none to train on"),
        ({"overlong_tokens": 513}, "at most --max-new-tokens, 512"),
        ({"min_lr": 1e-7}, "need --lr-decay"),
        ({"lr_decay": "cosine", "min_lr": 1.0}, "at most --lr"),
        ({"lr_decay": "linear", "decay_steps": 100, "warmup_steps": 100}, "above --warmup-steps"),
        ({"lr_decay": "linear", "decay_steps": 99}, "would be 0 after"),
    ],
)
def test_settings_that_cannot_work_together_are_refused(options, message):
    with pytest.raises(PlaitError, match=message):
        Settings(**REQUIRED, **options)


def test_the_manual_lists_a_servers_own_settings():
    shared, manual = {s.name for s in Settings.declared()}, (Path(__file__).parents[2] / "docs/engines.md").read_text()
    for s in (s for s in ServeSettings.declared() if s.name not in shared):
        option = f"{s.option} {s.placeholder}".strip().replace("|", r"\|")
        assert f"| `{option}` | {s.shown_default} | {s.help} |" in manual


def test_the_manual_lists_every_setting_as_declared():
    in_eval = {setting.name for setting in EvalSettings.declared()}
    expected = [
        "| `{}` | {} | {} | {} | {} |".format(
            f"{s.option} {s.placeholder}".strip().replace("|", r"\|"),
            s.shown_default,
            s.help,
            "yes" if s.name in in_eval else "",
            "yes" if s.may_change else "",
        )
        .replace("|  |", "| |")
        .replace("|  |", "| |")
        for s in Settings.declared()
    ]
    manual = (Path(__file__).parents[2] / "docs/training.md").read_text()
    found = [line for line in manual.splitlines() if line.startswith("| `--")]
    assert found == expected, "The table should read:\n" + "\n".join(expected)
