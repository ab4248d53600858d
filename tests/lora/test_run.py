"""`--lora-rank` from settings to exported files, which PEFT and `transformers` read."""

import json
import shutil
from dataclasses import replace
from statistics import fmean

import pytest
import torch
from peft import AutoPeftModelForCausalLM
from safetensors.torch import load_file
from torch.distributed.checkpoint import FileSystemReader
from torch.testing import assert_close
from transformers import AutoModelForCausalLM, AutoTokenizer

from plait import PlaitError, run
from plait.run.exporting import export
from tests import tiny
from tests.lora.cases import STANCE
from tests.run import task
from tests.run.task import contents, read_rows, results

TOKENS = torch.arange(5, 45)[None]


@pytest.fixture(scope="module", autouse=True)
def _compiled_once():
    with task.compiled_once(), torch.compiler.set_stance(STANCE):
        yield


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    """A run that `strict` ends at any mismatch. Do not change its folder."""
    root = tmp_path_factory.mktemp("task")
    tiny.build("llama", num_hidden_layers=1, intermediate_size=96).bfloat16().save_pretrained(root / "base")
    tiny.tokenizer().save_pretrained(root / "base")
    options = task.write(root, root / "base") | {"steps": 16, "temperature": 0.5, "lora_rank": 4, "lora_alpha": 12}
    targets = ["v_proj", "o_proj", "up_proj", "down_proj"]
    run.train(settings := run.Settings(**options, out=root / "out", lora_target=targets, save_every=9, strict=True))
    return settings


def logits(kind, folder):
    with torch.no_grad():
        return kind.from_pretrained(folder, dtype=torch.float32)(TOKENS).logits


def test_the_reward_rises_and_a_checkpoint_holds_only_adapters(finished):
    lines = read_rows(finished.out / "metrics.jsonl")
    assert fmean(line["reward"] for line in lines[:2]) + 0.15 < fmean(line["reward"] for line in lines[-2:])
    assert all(line["logprob_compared"] and not line["logprob_mismatch"] for line in lines)
    stored = FileSystemReader(finished.out / "checkpoints/step-16").read_metadata().state_dict_metadata
    adapters = 4 * ((48 + 16) + (48 + 48) + 2 * (48 + 96))
    assert sum(each.size.numel() for each in stored.values() if each.size) == 3 * adapters


def test_a_continued_run_ends_with_the_same_bits_and_keeps_its_rank(finished, tmp_path):
    copy = replace(finished, out=shutil.copytree(finished.out, tmp_path / "out"))
    shutil.rmtree(copy.out / "checkpoints/step-16")
    with pytest.raises(PlaitError, match="started with --lora-rank 4, not 8"):
        run.train(replace(copy, lora_rank=8))
    run.train(run.Settings.load(copy.out / "config.toml", out=copy.out))
    assert results(copy.out) == results(finished.out)


def test_peft_gives_the_log_probabilities_that_the_run_sampled_with(finished, tmp_path):
    peft = AutoPeftModelForCausalLM.from_pretrained(
        export(finished.out / "checkpoints/step-9", tmp_path / "new/adapter"), dtype=torch.float32
    )
    for group in (line for line in read_rows(finished.out / "samples.jsonl") if line["step"] == 10):
        prompt, ids = group["prompt_ids"], group["completions"][0]["ids"]
        rows = peft(torch.tensor([prompt + ids])).logits[0, len(prompt) - 1 : -1] / finished.temperature
        theirs = rows.log_softmax(-1)[range(len(ids)), ids]
        assert theirs.tolist() == pytest.approx(group["completions"][0]["logprobs"], abs=1e-4)


def test_a_merged_model_gives_the_adapters_logits(finished, tmp_path):
    adapted = logits(AutoPeftModelForCausalLM, finished.out / "model")
    assert (adapted - logits(AutoModelForCausalLM, finished.model)).abs().max() > 0.5
    assert contents(export(finished.out, tmp_path / "same")) == contents(finished.out / "model")
    merged = export(finished.out, tmp_path / "merged", merge=True)
    assert_close(logits(AutoModelForCausalLM, merged), adapted, rtol=0, atol=1e-4)
    assert AutoTokenizer.from_pretrained(merged).chat_template == tiny.TEMPLATE

    narrow = export(finished.out / "model", tmp_path / "narrow", merge=True, dtype="bfloat16")
    rounded = {name: x.bfloat16() for name, x in load_file(merged / "model.safetensors").items()}
    assert_close(load_file(narrow / "model.safetensors"), rounded, rtol=0, atol=0)
    assert json.loads((narrow / "config.json").read_text())["dtype"] == "bfloat16"


def test_eval_takes_the_adapter_and_train_says_how_to_merge_it(finished, tmp_path):
    def reward(model):
        options = {name: getattr(finished, name) for name in ("data", "reward", "max_new_tokens")}
        return run.evaluate(run.EvalSettings(model=model, **options))["reward"]

    assert reward(finished.out / "model") == reward(export(finished.out, tmp_path / "merged", merge=True))
    assert reward(finished.out / "model") > reward(finished.model)
    with pytest.raises(PlaitError, match=r"is an adapter.*plait export --merge"):
        run.train(replace(finished, model=finished.out / "model", out=tmp_path / "out"))


def test_export_refuses_what_would_lose_files_or_mix_up_models(finished, checkpoint, tmp_path):
    before, new = contents(finished.out), tmp_path / "new"
    loose = shutil.copytree(finished.out / "checkpoints/step-9", tmp_path / "a/b/loose")
    for source, out, options, message in [
        (finished.out, finished.out / "model", {}, "not an empty folder"),
        (finished.out, finished.out / "run.json", {}, "not an empty folder"),
        (finished.out, new, {"model": str(checkpoint("llama"))}, "started with another base model"),
        (finished.out, new, {"model": str(tmp_path / "gone")}, "Give its new place"),
        (finished.out, new, {"dtype": "int8"}, "--dtype must be"),
        (finished.out / "model", new, {}, "Add --merge"),
        (loose, new, {}, "needs its run folder"),
        (tmp_path / "gone", new, {}, "Cannot find the folder"),
    ]:
        with pytest.raises(PlaitError, match=message):
            export(source, out, **options)
    assert contents(finished.out) == before and not new.exists()

    moved = shutil.copytree(finished.model, tmp_path / "moved")
    config = json.loads((export(finished.out, new, model=str(moved)) / "adapter_config.json").read_text())
    assert config["base_model_name_or_path"] == str(moved)


def test_adapter_settings_without_a_rank_are_refused(finished):
    with pytest.raises(PlaitError, match="need a --lora-rank"):
        replace(finished, lora_rank=0)
