import json
import re
import shutil
import signal
from dataclasses import replace
from pathlib import Path
from statistics import fmean

import pytest
import torch
import xxhash
from safetensors.torch import load_file, save_file

from plait import run, tree
from plait.errors import PlaitError
from tests import tiny
from tests.run import task
from tests.run.task import checkpoints, contents, read_rows, results


@pytest.fixture(scope="module", autouse=True)
def _compiled_once():
    with task.compiled_once():
        yield


@pytest.fixture(scope="module")
def finished(tmp_path_factory, checkpoint):
    """The settings of an unbroken run. Do not change its folder."""
    root = tmp_path_factory.mktemp("task")
    options = task.write(root, checkpoint("llama"))
    settings = run.Settings(**options, out=root / "out", eval_data=root / "held.jsonl", save_every=4, strict=True)
    run.train(settings)
    return settings


@pytest.fixture
def fresh(finished, tmp_path):
    return replace(finished, out=tmp_path / "runs/out", eval_data=None, save_every=None)


@pytest.fixture
def copied(finished, tmp_path):
    return replace(finished, out=shutil.copytree(finished.out, tmp_path / "out"))


def test_the_reward_rises_in_training_and_on_held_out_prompts(finished):
    rewards = [line["reward"] for line in read_rows(finished.out / "metrics.jsonl")]
    assert fmean(rewards[:2]) < 0.65 and fmean(rewards[-2:]) > 0.85
    before, after = read_rows(finished.out / "eval.jsonl")
    assert (before["step"], before["count"], after["step"], after["count"]) == (0, 70, 16, 70)
    assert after["reward"] > before["reward"] + 0.2


def test_the_trainer_compares_every_token_of_every_varied_group_and_none_differs(finished):
    samples, metrics = read_rows(finished.out / "samples.jsonl"), read_rows(finished.out / "metrics.jsonl")
    assert [line["step"] for line in metrics] == list(range(1, 17))
    for line in metrics:
        groups = [group["completions"] for group in samples if group["step"] == line["step"]]
        varied = [each for group in groups if len({each["reward"] for each in group}) > 1 for each in group]
        assert line["logprob_compared"] == sum(len(each["ids"]) for each in varied)
        assert (line["logprob_mismatch"], line["logprob_gap"]) == (0, 0)
    assert metrics[0]["logprob_compared"] == metrics[0]["completions/tokens"] > 0
    # Among them are stop tokens, which are this tokenizer's padding too, and ids that their text would not give.
    varied = [
        each for group in samples if any(c["advantage"] for c in group["completions"]) for each in group["completions"]
    ]
    assert any(each["ids"][-1] == tiny.tokenizer().pad_token_id for each in varied if each["finish_reason"] == "stop")
    assert tiny.tokenizer().encode(varied[0]["text"], add_special_tokens=False) != varied[0]["ids"]


def test_the_logs_of_a_step_agree_with_transformers(fresh):
    """One group is computed and three are left out, whose entropy is estimated."""
    settings = replace(fresh, reward=fresh.reward[0].replace("early", "first_row_only"), prompts_per_step=4)
    with run.start(settings) as training:
        metrics = training.step()
    assert [metrics] == read_rows(fresh.out / "metrics.jsonl")

    model, tokenizer, entropies, rewards = tiny.build("llama"), tiny.tokenizer(), [], []
    for group in read_rows(fresh.out / "samples.jsonl"):
        prompt = read_rows(fresh.data)[group["row"]]["prompt"]
        text = f"<s>{prompt}" if isinstance(prompt, str) else f"<s>user: {prompt[0]['content']}</s>assistant: "
        assert tokenizer.decode(group["prompt_ids"]) == text
        for each in group["completions"]:
            logits = model(torch.tensor([group["prompt_ids"] + each["ids"]])).logits[0, -len(each["ids"]) - 1 : -1]
            policy = torch.distributions.Categorical(logits=logits.detach() / fresh.temperature)
            logprobs = policy.log_prob(torch.tensor(each["ids"]))
            assert each["logprobs"] == pytest.approx(logprobs.tolist(), abs=1e-4)
            assert each["text"] == tokenizer.decode(each["ids"], skip_special_tokens=True)
            assert each["finish_reason"] == ("stop" if each["ids"][-1] == tiny.EOS else "length")
            assert each["reward"] == (sum(each["ids"]) if group["row"] == 0 else 1)
            assert (each["advantage"] != 0) == (group["row"] == 0)
            entropies += (policy.entropy() if group["row"] == 0 else -logprobs).tolist()
            rewards.append(each["reward"])
    assert metrics["entropy"] == pytest.approx(fmean(entropies), abs=1e-4)
    assert (metrics["reward"], metrics["frac_reward_zero_std"]) == (pytest.approx(fmean(rewards)), 0.75)


def test_the_exported_model_evaluates_as_the_run_did(finished):
    settings = run.EvalSettings.load(
        finished.out / "config.toml", model=finished.out / "model", data=finished.eval_data
    )
    assert {"step": 16, **run.evaluate(settings)} == read_rows(finished.out / "eval.jsonl")[-1]


def test_the_folder_holds_what_the_manual_says(finished):
    assert run.Settings.load(finished.out / "config.toml") == finished
    assert checkpoints(finished.out) == {"step-16", "step-12"}
    manual = (Path(__file__).parents[2] / "docs/run-folder.md").read_text()
    for name in [*read_rows(finished.out / "metrics.jsonl")[0], *(p.name for p in finished.out.glob("[!.]*"))]:
        assert re.search(f"`{name.replace('early', 'NAME')}[`/]", manual)


def test_checkpoints_keep_their_stored_format(finished):
    from torch.distributed.checkpoint import FileSystemReader

    folder = finished.out / "checkpoints/step-16"
    sums = {
        path.name: xxhash.xxh3_128_hexdigest(path.read_bytes()) for path in folder.iterdir() if path.suffix != ".json"
    }
    assert json.loads((folder / "checkpoint.json").read_text()) == {"format": 1, "step": 16, "xxh3": sums}
    layer = ["attention_norm", "mlp_norm", *(f"{name}.weight" for name in ("q", "k", "v", "o", "gate", "up", "down"))]
    leaves = ["embedding", "norm", *(f"layers.{i}.{name}" for i in range(2) for name in layer)]
    expected = {f"{part}.{leaf}" for part in ("params", "optimizer.1.mean", "optimizer.1.variance") for leaf in leaves}
    stored = FileSystemReader(folder).read_metadata().state_dict_metadata.keys()
    assert stored == expected | {"optimizer.1.count", "optimizer.1.learning_rate"}


def test_a_run_that_is_interrupted_fails_and_is_extended_ends_bit_equal(finished, fresh, monkeypatch):
    with pytest.raises(KeyboardInterrupt), run.start(replace(fresh, steps=5)) as training:
        update = training.trainer.update
        training.step()
        training.trainer.update = lambda *args: (update(*args), signal.raise_signal(signal.SIGINT))[0]
        training.step()
    assert checkpoints(fresh.out) == {"step-2"}  # the update that Ctrl-C fell into is kept

    monkeypatch.setenv("FAULT", "4 1 / 0")
    with pytest.raises(PlaitError, match="ZeroDivisionError"):
        run.train(replace(fresh, steps=5))
    assert (fresh.out / "checkpoints/step-3").is_dir()
    monkeypatch.delenv("FAULT")

    run.train(replace(fresh, steps=5, save_minutes=1e-9))
    assert checkpoints(fresh.out) == {"step-4", "step-5"}
    run.train(fresh)
    assert results(fresh.out) == results(finished.out)


def test_what_a_kill_in_mid_save_leaves_behind_is_dropped(finished, copied):
    (copied.out / "checkpoints/step-16").rename(copied.out / "checkpoints/.step-16.partial")
    shutil.rmtree(copied.out / "model")
    with (copied.out / "samples.jsonl").open("a") as log:
        log.write('{"step": 1')
    run.train(copied)
    assert results(copied.out) == results(finished.out)
    assert read_rows(copied.out / "eval.jsonl") == read_rows(finished.out / "eval.jsonl")
    assert contents(copied.out).keys() == contents(finished.out).keys()


def test_repeating_a_finished_run_changes_nothing_even_if_its_inputs_have_moved(copied, tmp_path):
    before = contents(copied.out)
    moved = {"data": shutil.copy(copied.data, tmp_path), "model": shutil.copytree(copied.model, tmp_path / "base")}
    outcome = run.train(replace(copied, **moved))
    assert contents(copied.out) | {"config.toml": b""} == before | {"config.toml": b""}
    assert [{"step": 0, **outcome.before}, {"step": 16, **outcome.after}] == read_rows(copied.out / "eval.jsonl")


def other_model(settings):
    folder = shutil.copytree(settings.model, settings.out.parent / "other")
    weights = load_file(folder / "model.safetensors")
    save_file(weights | {"model.norm.weight": weights["model.norm.weight"] + 1e-3}, folder / "model.safetensors")
    return {"model": folder}


def damage(pattern, content):
    return lambda settings: next(settings.out.glob(pattern)).write_text(content) and {}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda s: {"lr": 0.02}, "started with --lr 0.01, not 0.02"),
        (lambda s: {"reward": "exact"}, "started with --reward"),
        (lambda s: {"data": s.eval_data}, "started with other data"),
        (other_model, "started with another base model"),
        (lambda s: {"steps": 15}, "at step 16, past --steps 15"),
        (lambda s: (s.out / "run.json").unlink() or {}, "holds something other than a plait run"),
        (lambda s: shutil.rmtree(s.out / "checkpoints") or {}, "no checkpoint left"),
        (damage("checkpoints/step-16/checkpoint.json", '{"format": 2}'), "checkpoint format 2"),
    ],
)
def test_a_run_that_cannot_be_continued_is_refused_with_nothing_overwritten(copied, change, message):
    settings = replace(copied, **{"steps": 20, **change(copied)})
    before = contents(copied.out)
    with pytest.raises(PlaitError, match=message):
        run.train(settings)
    assert contents(copied.out) == before


def flip_a_bit(data):
    return data[: len(data) // 2] + bytes([data[len(data) // 2] ^ 1]) + data[len(data) // 2 + 1 :]


@pytest.mark.parametrize(
    ("pattern", "spoil", "continues"),
    [
        ("step-16/*.distcp", lambda data: data[:-100], "Continuing from step 12"),
        ("step-16/*.distcp", flip_a_bit, "Continuing from step 12"),
        ("step-16/.metadata", lambda data: b"short", "Continuing from step 12"),
        ("step-*/checkpoint.json", lambda data: b"", "step  1/16"),
    ],
)
def test_a_damaged_checkpoint_is_named_and_set_aside_for_the_one_before(
    finished, copied, capsys, pattern, spoil, continues
):
    for path in (copied.out / "checkpoints").glob(pattern):
        path.write_bytes(spoil(path.read_bytes()))
    spoilt = contents(copied.out / "checkpoints/step-16")
    run.train(copied)
    output = capsys.readouterr().out
    assert "step-16 is damaged" in output and continues in output
    assert results(copied.out) == results(finished.out)
    assert contents(next((copied.out / "checkpoints").glob("damaged-step-16-*"))) == spoilt


def test_a_checkpoint_as_pytorch_writes_it_without_checksums_opens(finished, copied):
    import torch.distributed.checkpoint as dcp

    shutil.rmtree(copied.out / "checkpoints/step-16")
    with run.start(copied) as training:
        tensors = tree.named_tensors(training.state)
    shutil.rmtree(folder := copied.out / "checkpoints/step-12")
    dcp.save(tensors, checkpoint_id=folder, no_dist=True)
    (folder / "checkpoint.json").write_text('{"format": 1, "step": 12}')
    with run.start(copied) as training:
        assert training.done == 12
    run.train(copied)
    assert results(copied.out) == results(finished.out)


def test_a_lack_of_memory_halves_the_micro_batches_until_they_fit(finished, fresh, capsys):
    def cramped(limit):
        def update(state, batch, reference):
            torch.empty(1 << 50 if max(len(part.tokens) for part in batch) > limit else 1)
            return real(state, batch, reference)

        return update

    with run.start(replace(fresh, token_budget=800)) as training:
        real = training.trainer.update
        training.trainer.update = cramped(200)
        training.step()
        assert read_rows(fresh.out / "samples.jsonl") == read_rows(finished.out / "samples.jsonl")[:3]
        assert results(fresh.out)[0] == results(finished.out)[0][:1]
        assert "out of memory in the update. Trying again with --token-budget 200" in capsys.readouterr().out
        training.trainer.update = cramped(1)
        with pytest.raises(PlaitError, match="even with one sequence"):
            training.step()
    assert checkpoints(fresh.out) == {"step-1"}


def test_a_reward_that_spins_costs_its_step_and_not_the_run(fresh, monkeypatch):
    monkeypatch.setenv("FAULT", "2 while True: pass")
    run.train(replace(fresh, steps=3, reward_timeout=2))
    lines = read_rows(fresh.out / "metrics.jsonl")
    assert [(line["reward_timeouts"], line["unscored"]) for line in lines] == [(0, 0), (1, 24), (0, 0)]


def test_a_second_run_in_the_same_folder_is_refused(fresh):
    with run.start(fresh), pytest.raises(PlaitError, match="Another process"):
        run.train(fresh)


def unsupported(settings, folder):
    model = shutil.copytree(settings.model, folder / "gpt2")
    (model / "config.json").write_text('{"model_type": "gpt2"}')
    return {"model": model}


def too_long(settings, folder):
    task.write_rows(folder / "long.jsonl", [{"prompt": "a" * 245}, {"prompt": "a" * 246}])
    return {"eval_data": folder / "long.jsonl"}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (unsupported, "architecture 'gpt2' is not supported"),
        (too_long, "long.jsonl, line 2: The prompt is too long: its 247 tokens and 10 new ones .* 256"),
        (lambda s, _: {"cache_tokens": 32}, "train.jsonl, line 3: .* --cache-tokens 32"),
        (lambda s, _: {"reward": s.reward[0].replace("early", "too_short")}, "1 values for 24 completions"),
    ],
)
def test_bad_input_that_takes_a_model_to_see_creates_nothing(fresh, tmp_path, change, message):
    with pytest.raises(PlaitError, match=message):
        run.train(replace(fresh, **change(fresh, tmp_path)))
    assert not (tmp_path / "runs").exists()


def test_no_learning_signal_is_announced_once_with_its_causes(fresh, tmp_path, capsys):
    task.write_rows(tmp_path / "chat.jsonl", [{"prompt": [{"role": "user", "content": "Say a."}]}])
    reward = fresh.reward[0].replace("early", "compares_with_text")
    run.train(replace(fresh, data=tmp_path / "chat.jsonl", reward=reward, steps=4, max_new_tokens=1, group_size=2))
    [warning] = [line for line in capsys.readouterr().out.splitlines() if "no learning signal" in line]
    assert "raise --max-new-tokens" in warning and "completion[0]['content']" in warning


def tamper(training, change):
    """Make the sampler report `change(logprob)` for the first token of each completion."""
    sample = training.sampler.engine.sample

    def tampered(*args, **options):
        groups = sample(*args, **options)
        for completion in (each for group in groups for each in group.completions):
            completion.logprobs[0] = change(completion.logprobs[0])
        return groups

    training.sampler.engine.sample = tampered


def test_strict_makes_a_mismatch_an_error_and_keeps_no_trace_of_that_step(fresh):
    with run.start(fresh) as training:
        training.step()
        tamper(training, lambda logprob: logprob + 1e-3)
        with pytest.raises(PlaitError, match=r"Step 2: .* for 24 of .* --strict"):
            training.step()
        with pytest.raises(PlaitError, match="broke off"):
            training.finish()
    assert len(read_rows(fresh.out / "metrics.jsonl")) == 1
    assert not checkpoints(fresh.out)


def test_a_gradient_that_is_not_finite_is_announced_changes_nothing_and_logs_valid_json(fresh, capsys):
    with run.start(replace(fresh, strict=False)) as training:
        before = [tensor.clone() for tensor in tree.tensors(training.state)]
        tamper(training, lambda logprob: float("nan"))
        update = training.trainer.update

        def poisoned(state, batch, reference):
            for leaf in batch:
                leaf.advantages.fill_(float("inf"))
                leaf.sampled.nan_to_num_()
            return update(state, batch, reference)

        training.trainer.update = poisoned
        training.step()
        assert all(map(torch.equal, before, tree.tensors(training.state)))
    assert read_rows(fresh.out / "metrics.jsonl")[0]["grad_norm"] is None
    assert read_rows(fresh.out / "samples.jsonl")[0]["completions"][0]["logprobs"][0] is None
    output = capsys.readouterr().out
    assert "step 1 is not finite" in output and "differs from the sampler's" in output


def test_the_kl_penalty_is_against_the_base_model_also_after_a_resume(fresh):
    settings = replace(fresh, beta=0.1, reward=fresh.reward[0].replace("early", "first_row_only"), prompts_per_step=4)
    run.train(replace(settings, steps=1))
    with run.start(settings) as training:
        assert torch.equal(training.trainer.reference.norm, tiny.build("llama").model.norm.weight)
        training.step()
    first, second = read_rows(fresh.out / "metrics.jsonl")
    assert first["kl"] == 0 < second["kl"]
    assert all(line["logprob_compared"] == line["completions/tokens"] for line in (first, second))
