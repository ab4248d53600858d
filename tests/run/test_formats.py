import csv
import datetime
import decimal
import io
import json
import random
import re
import sys
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest

from plait.errors import PlaitError
from plait.run import Settings, formats, tables
from plait.run.data import read_data
from plait.run.folder import Folder

ROWS = [
    {"prompt": 'Zoë said "hi", then;\nleft\u2028twice\tor|so', "answer": "007", "level": ""},
    {"prompt": " 1.50 ", "answer": "NaN", "level": "null"},
]


@pytest.fixture(autouse=True)
def _in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def as_table(rows, **dialect):
    writer = csv.DictWriter(text := io.StringIO(), rows[0], lineterminator="\n", **dialect)
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()


def as_parquet(rows):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), file := io.BytesIO())
    return file.getvalue()


WRITERS = {
    "d.jsonl": lambda rows: "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows),
    "d.json": lambda rows: json.dumps(rows, indent=1, ensure_ascii=False),
    "lines.JSON": lambda rows: "\n".join(map(json.dumps, rows)),
    "d.csv": as_table,
    "semicolons.CSV": lambda rows: as_table(rows, delimiter=";", quoting=csv.QUOTE_ALL),
    "d.tsv": lambda rows: as_table(rows, delimiter="\t"),
    "d.parquet": as_parquet,
}


def read(name, content, *options):
    Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
    return read_data(Path(name), *options)


@pytest.mark.parametrize("name", WRITERS)
def test_every_format_gives_the_same_rows_also_with_a_bom_and_crlf(name):
    generator, letters = random.Random(0), "a7é ,;|\t\n\"'\\{}[]\u2028\x85\U0001f600"
    noise = [{key: "x" + "".join(generator.choices(letters, k=8)) for key in ROWS[0]} for _ in range(300)]
    content, expected = WRITERS[name](ROWS + noise), read("clean.jsonl", WRITERS["d.jsonl"](ROWS + noise))
    for saved in [content] if isinstance(content, bytes) else [content, "\ufeff" + content.replace("\n", "\r\n")]:
        data = read(name, saved)
        assert data.rows == ROWS + noise
        assert data.fingerprint() == expected.fingerprint()


@pytest.mark.parametrize(
    "text",
    [
        "Quiz, week 3\nprompt\n\nprompt;answer\na, b;007\n",
        "sep=|\nprompt|answer\na, b|007",
        'PROMPT , Answer\n"a, b", 007\n',
        ',,\nprompt,answer,\n,,\n"a, b",007,\n \n',
        ',prompt,answer\n0,"a, b",007\n',
        "prompt\tanswer\ra, b\t007\t\t\r",
    ],
    ids=["titles", "sep line", "case and spaces", "empty rows and columns", "index", "tabs and CR"],
)
def test_a_table_as_people_save_it_gives_the_clean_rows(text):
    assert read("d.csv", text).rows == [{"prompt": "a, b", "answer": "007"}]


@pytest.mark.parametrize("name", ["d.csv", "d.parquet"])
def test_messages_arrive_with_only_their_own_keys(name):
    chat = [{"role": "user", "content": "a"}, {"role": "tool", "content": "b", "name": "c"}]
    cell = json.dumps(chat) if name == "d.csv" else chat
    assert read(name, WRITERS[name]([{"prompt": cell}])).prompt(0) == chat


def test_parquet_values_that_json_lacks_stay_and_are_fingerprinted():
    row = {"prompt": "a", "day": datetime.date(2024, 1, 2), "answer": decimal.Decimal("1.50"), "raw": b"\xff"}
    data = read("d.parquet", as_parquet([row]))
    assert data.rows == [row]
    assert data.fingerprint() != read("d.parquet", as_parquet([row | {"raw": b"\xfe"}])).fingerprint()


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("d.csv", 'T\nprompt,answer\n"a\nb",1\nc, d,2\n', "line 5: cell 3, '2', has no name in the header"),
        ("d.csv", "prompt,answer,\nc, d,2\n", "line 2: cell 3, '2', has no name"),
        ("d.csv", "prompt,answer\na,1\nTotal\n", "line 3: the row has only 1 of the header's 2 cells: ['Total']"),
        ("d.csv", 'prompt,answer\n"a,1\nb,2\n', "line 2: the quotes do not pair up"),
        ("d.tsv", 'prompt\tanswer\n"Hi" he said\t1\n', "line 2: the quotes do not pair up"),
        ("d.csv", "prompt,answer\na,1\nprompt,answer\n", "line 3: the header stands here again"),
        ("d.csv", "prompt,a,a\nb,1,2\n", "line 1: two columns are named 'a'"),
        ("d.csv", "Quiz, 3\nq;answer;n\na;1;2\n", "line 2: no column 'prompt' among ['q', 'answer', 'n']"),
        ("d.csv", "text,kind\na,prompt\nb,c\n", "line 2: this names 'prompt', but the line above is as wide"),
        ("d.csv", "prompt,answer\n,1\n", "line 2: 'prompt' is empty"),
        ("d.csv", "prompt\n\"[{'role': 'user'}]\"\n", "line 2: 'prompt' holds messages that are not JSON"),
        ("d.csv", b"prompt\ncaf\xe9\n", "line 2: this is not UTF-8"),
        ("d.tsv", "prompt\na\n".encode("utf-16"), "line 1: this is not UTF-8"),
        ("d.csv", "prompt,answer\n", "has no rows"),
        ("d.json", '[\n{"prompt": "a"},\n\n{"prompt": 3}]', "line 4: 'prompt' must be text"),
        ("d.json", '[{"prompt": "a"}, "b"]', "line 1, row 1: this is no JSON object"),
        ("d.json", '[{"prompt": "a"}\n{"prompt": "b"}]', "line 2: invalid JSON at column 1, before '{\"prompt"),
        ("d.json", '[{"prompt": "a"},\n', "line 2: invalid JSON at column 1, at the line's end"),
        ("d.json", '[{"prompt": "a"}]\n[{"prompt": "b"}]', "(Extra data)"),
        ("d.json", '{"data": [{"prompt": "a"}]}', "The whole file was read as one row"),
        ("d.json", '{"prompt": {"0": "a"}}', "The whole file was read as one row"),
        ("d.parquet", as_parquet([{"prompt": "a"}, {"prompt": None}]), "d.parquet, row 1: 'prompt' is empty"),
        ("d.parquet", as_parquet(ROWS)[:-9], "Cannot read d.parquet as Parquet"),
        ("d.xlsx", b"PK", "Save the sheet as CSV"),
    ],
    ids=lambda value: value if isinstance(value, str) else "bytes",
)
def test_a_file_that_could_be_misread_is_refused_with_place_and_cause(name, content, message):
    with pytest.raises(PlaitError, match=re.escape(message)):
        read(name, content)


@pytest.mark.parametrize("name", WRITERS)
def test_a_row_may_be_large_up_to_the_limit(name, monkeypatch):
    for module in formats, tables:
        monkeypatch.setattr(module, "ROW_CHARACTERS", 200_000)
    assert read(name, WRITERS[name]([{"prompt": "a", "tests": "b" * 199_000}] * 2)).rows[1]["tests"] == "b" * 199_000
    with pytest.raises(PlaitError, match=r"(line \d|row 1): .* limit of"):
        read(name, WRITERS[name]([{"prompt": "a", "tests": ""}, {"prompt": "a", "tests": "b" * 200_001}]))


def test_a_line_without_end_is_not_read_to_its_end():
    with Path("d.jsonl").open("wb") as file:
        file.truncate(2**36)  # sparse
    with pytest.raises(PlaitError, match="line 1: the line is over the limit of 50,000,000 characters"):
        read_data(Path("d.jsonl"))
    Path("d.jsonl").unlink()


@pytest.fixture
def datasets(tmp_path, monkeypatch):
    """The library, offline, with the folder `owner/quiz` laid out as on the hub."""
    datasets = pytest.importorskip("datasets")
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    card = "---\nconfigs:\n"
    for subset in "easy", "hard":
        Path("owner/quiz", subset).mkdir(parents=True)
        card += f"- config_name: {subset}\n  data_dir: {subset}\n"
        for split in "train", "test":
            rows = [{"prompt": f"{subset} {split} {i}", "answer": "007"} for i in range(300)]
            Path("owner/quiz", subset, f"{split}.parquet").write_bytes(as_parquet(rows))
    Path("owner/quiz/README.md").write_text(card + "---\n")
    return datasets


def test_a_data_set_is_named_with_its_subset_and_split(datasets):
    data = read_data(Path("hf:owner/quiz:hard:test"))
    assert data.rows == [{"prompt": f"hard test {i}", "answer": "007"} for i in range(300)]
    assert data.where(7) == "hf:owner/quiz:hard:test, row 7"
    for name, message in [
        ("hf:owner/quiz:test", "Name a subset as hf:owner/quiz:SUBSET:SPLIT"),
        ("hf:owner/quiz:hard:dev", "has the splits train, test. Name one, as hf:owner/quiz:hard:SPLIT"),
        ("hf:./gone", "Cannot find hf:./gone"),
        ("owner/gone", "write hf:owner/gone"),
    ]:
        with pytest.raises(PlaitError, match=re.escape(message)):
            read_data(Path(name))


def test_a_saved_data_set_needs_a_split_only_if_it_has_several(datasets):
    one = datasets.Dataset.from_list(ROWS)
    one.save_to_disk("one")
    datasets.DatasetDict(train=one, test=one.select([1])).save_to_disk("two")
    assert (read_data(Path("one")).rows, read_data(Path("hf:two:test")).rows) == (ROWS, ROWS[1:])
    with pytest.raises(PlaitError, match="has the splits train, test"):
        read_data(Path("two"))


def test_data_sets_name_their_missing_package(monkeypatch):
    monkeypatch.setitem(sys.modules, "datasets", None)
    with pytest.raises(PlaitError, match="pip install datasets"):
        read_data(Path("hf:owner/name"))


def test_a_runs_config_names_its_data_sets_from_any_directory(tmp_path):
    Path("local").mkdir()
    settings = Settings(model="m", data="hf:owner/name:train", eval_data="hf:local:test", reward="exact", out="out")
    with Folder(settings).hold() as folder:
        folder.begin(0)
    stored = Settings.load("out/config.toml")
    assert (str(stored.data), str(stored.eval_data)) == ("hf:owner/name:train", f"hf:{tmp_path}/local:test")
