import hashlib
import re

import pytest

from plait.errors import PlaitError
from plait.run.data import read_data, rows_of_step

CLEAN = '{"prompt": "a\u2028b\x85é", "answer": "007"}\n{"prompt": [{"role": "user", "content": "c"}], "n": 1.0}\n'
ROWS = [{"prompt": "a\u2028b\x85é", "answer": "007"}, {"prompt": [{"role": "user", "content": "c"}], "n": 1.0}]


def read(tmp_path, content, **options):
    (path := tmp_path / "rows.jsonl").write_bytes(content.encode() if isinstance(content, str) else content)
    return read_data(path, **options)


@pytest.mark.parametrize(
    "text",
    [CLEAN, "\ufeff" + CLEAN, CLEAN.replace("\n", "\r\n"), CLEAN.replace("\n", "\n \t\n"), CLEAN.rstrip()],
    ids=["clean", "bom", "crlf", "blank lines", "no final newline"],
)
def test_rows_arrive_unaltered_however_the_file_was_saved(tmp_path, text):
    data = read(tmp_path, text)
    assert repr(data.rows) == repr(ROWS)
    assert data.fingerprint() == read(tmp_path, CLEAN).fingerprint()
    assert data.fingerprint() != read(tmp_path, CLEAN.replace("007", "7")).fingerprint()


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (b'{"prompt": "a",}', "invalid JSON at column"),
        (b'[{"prompt": "a"}]', "this is no JSON object"),
        (b'{"question": "a"}', "no column 'prompt' among ['question']"),
        (b'{"prompt": ""}', "'prompt' is empty"),
        (b'{"prompt": 3}', "'prompt' must be text, or a list of messages"),
        (b'{"prompt": [{"from": "human", "value": "a"}]}', "'prompt' must be text, or a list of messages"),
        (b'{"prompt": "\\ud83d"}', "'prompt' has half of a character"),
        (b'{"prompt": "caf\xe9"}', "this is not UTF-8"),
        pytest.param(b"[" * 100_000, "maximum recursion depth", id="nested"),
    ],
)
def test_a_bad_row_is_refused_with_file_line_and_cause(tmp_path, line, message):
    with pytest.raises(PlaitError, match=re.escape(f"rows.jsonl, line 3: {message}")):
        read(tmp_path, b'{"prompt": "a"}\n\n' + line + b'\n{"prompt": "a"}\n')


def test_the_fingerprint_is_the_one_that_stored_runs_hold(tmp_path):
    stored = rb'{"answer": 7, "prompt": "\u00e9"}{"prompt": "b"}'
    assert (
        read(tmp_path, '{"prompt":"é","answer":7}\n{"prompt":"b"}').fingerprint() == hashlib.sha256(stored).hexdigest()
    )


def test_a_file_without_rows_is_refused(tmp_path):
    with pytest.raises(PlaitError, match="has no rows"):
        read(tmp_path, "\n\n")


def test_each_pass_has_every_row_once_in_a_new_order():
    stream = [row for step in range(1, 21) for row in rows_of_step(30, 3, 0, step)]
    assert sorted(stream[:30]) == sorted(stream[30:]) == list(range(30))
    assert stream[:30] != stream[30:]
    assert rows_of_step(30, 3, 0, 2) == stream[3:6] != rows_of_step(30, 3, 1, 2)


def test_data_smaller_than_a_batch_is_repeated():
    assert sorted(rows_of_step(2, 8, 0, 5)) == [0, 0, 0, 0, 1, 1, 1, 1]
