import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from plait import PlaitError, run
from tests import browser, tiny
from tests.run.task import contents

WIDTH, LAYERS, MLP, VOCABULARY = 4096, 36, 12288, 151936
QWEN3_8B = {
    "model_type": "qwen3",
    "hidden_size": WIDTH,
    "num_hidden_layers": LAYERS,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "intermediate_size": MLP,
    "vocab_size": VOCABULARY,
    "tie_word_embeddings": False,
}


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    """The output folder, and what was printed."""
    folder = tmp_path_factory.mktemp("qwen")
    (folder / "config.json").write_text(json.dumps(QWEN3_8B))
    options = f"--tp 4 --target rocm:gfx942 --inductor --token-budget 8192 --out {folder}/out --model {folder}"
    # `ru_maxrss` would start from that of the parent, which is pytest.
    report = "import atexit; atexit.register(lambda: print(open('/proc/self/status').read()))" * (
        sys.platform == "linux"
    )
    command = [sys.executable, "-c", f"{report}\nfrom plait.cli import main; main()", "graph", *options.split()]
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2])}
    done = subprocess.run(command, capture_output=True, text=True, env=environment, timeout=900)
    assert (done.returncode, done.stderr) == (0, "")
    return folder / "out", done.stdout


def rows(text, name):
    return [re.split(r"\s{2,}", line.strip()) for line in text.splitlines() if line.startswith(f"  {name} ")]


def test_a_config_alone_shows_the_fusion_collectives_and_kernels_of_other_hardware(qwen):
    out, printed = qwen
    assert "rope_attention -> triton_rope_attention, the batch-invariant kernel for bfloat16 on rocm:gfx942" in printed
    assert "only for the machine at hand" in printed and not list(out.rglob("*.py"))
    (fusion,) = out.glob("update/*-fuse_rope_attention.diff")
    assert re.search(r"^-.* = plait.rope\(.*^\+.* = plait.rope_attention\(", fusion.read_text(), re.M | re.S)
    decode, backward = (out / "decode/final.txt").read_text(), (out / "update/backward.txt").read_text()
    assert "given params.layers.*.q.weight: bfloat16[1024, 4096]{0: tp} (x36)\n" in decode
    assert len(re.findall(r"^    \w+: bfloat16\[n_tokens, 4096\] = all_reduce\(.*over=tp", decode, re.M)) == 2
    # In a layer: two products for each of seven weights, and the transpose of each collective.
    layer = re.findall(r"^        .* = ([\w.]+)\(", backward, re.M)
    assert [layer.count(op) for op in ("aten.mm", "all_gather", "reduce_scatter")] == [14, 2, 2]
    assert not re.search(r"getitem_\d{3}", backward + (out / "update/final.txt").read_text())  # it would count layers
    assert not any(str(Path(run.__file__).parent.parent) in path.read_text() for path in out.rglob("*.*"))


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_it_takes_less_than_2_gib(qwen):
    assert int(re.search(r"VmHWM:\s*(\d+) kB", qwen[1])[1]) < 2 << 20


def test_the_costs_are_those_worked_out_by_hand(qwen):
    update, decode = (qwen[0] / "summary.txt").read_text().split("decode for")
    layer, words = WIDTH * (2 * WIDTH + 2 * 1024 + 3 * MLP) / 4, 38400  # the first rank has 6 of 24 vocabulary leaves
    tokens, keys = 256 + 8 * 511, sum(range(1, 257)) + 8 * sum(range(257, 768))
    forward = (2 * tokens * layer + 4 * keys * WIDTH / 4) * LAYERS + 2 * 8 * 512 * words * WIDTH
    assert rows(update, "total")[0][2:] == [f"{forward / 1e12:.4g} TFLOP", f"{2 * forward / 1e12:.4g} TFLOP"]
    parameters = LAYERS * (layer + 2 * WIDTH + 2 * 128) + 2 * words * WIDTH + WIDTH
    assert rows(update, "arguments") == [["arguments", f"{12 * parameters / 2**30:.4g} GiB"]]
    # Three quarters of 64 rows go out as float32 parts, and again as bfloat16 sums.
    each = [str(LAYERS), f"{64 * WIDTH * 6 * 0.75 / 2**20} MiB"]  # after attention, and after the MLP
    assert [row[4:6] for row in rows(decode, "all_reduce")].count(each) == 2


def test_in_no_drawing_of_the_page_do_boxes_overlap(qwen):
    tour = """() => {
        const press = (selector, each) => [...document.querySelectorAll(selector)].forEach((_, i) => {
            document.querySelectorAll(selector)[i].click();
            each();
        });
        const found = [];
        press("nav .tabs button", () => press("nav > button", () => press("main button[title]", () => {
            const boxes = [...document.querySelectorAll(".node rect")].map((box) => box.getBoundingClientRect());
            const meet = (a, b) => a.left < b.right && b.left < a.right && a.top < b.bottom && b.top < a.bottom;
            found.push(boxes.length && boxes.every((a, i) => a.width && !boxes.slice(i + 1).some((b) => meet(a, b))));
        })));
        return found;
    }"""
    with browser.chromium() as show, show(qwen[0] / "graph.html") as page:
        assert "triton_rope_attention" in page.locator(".node.kernel .op").all_text_contents()
        page.locator(".node.collective").first.click()
        assert "all_gather over tp sends" in page.locator("aside").inner_text()
        drawings = page.evaluate(tour)
        assert len(drawings) > 40 and all(drawings)


def test_a_runs_config_serves_and_a_second_call_replaces_only_its_own_files(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(tiny.SHAPE | {"model_type": "llama"}))
    (tmp_path / "run.toml").write_text(f"model = '{tmp_path}'\nout = '{tmp_path}/run'\nsteps = 3\nbeta = 0.1\ncp = 2")
    with pytest.raises(PlaitError, match="Missing --out"):
        run.GraphSettings.load(tmp_path / "run.toml")
    out = tmp_path / "out"
    (out / "update").mkdir(parents=True)
    for name in "update/notes.txt", "update/77-gone.txt":
        (out / name).write_text("earlier")
    settings, before = run.GraphSettings.load(tmp_path / "run.toml", out=out), contents(out)
    with pytest.raises(PlaitError, match="holds something other than graphs"):
        run.graph(settings)
    assert contents(out) == before

    (out / "graph.html").write_text("earlier")
    assert "on cp 2" in run.graph(settings)
    assert [name for name, text in contents(out).items() if text == b"earlier"] == ["update/notes.txt"]
    assert "given reference.embedding" in (out / "update/final.txt").read_text()
    assert "= prefetch_backward(" in (out / "update/backward.txt").read_text()
