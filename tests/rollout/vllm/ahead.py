"""Asynchronous training, and episodes on servers. test_servers.py collects these tests, and gives them its server."""

import threading
from contextlib import closing
from dataclasses import replace

import pytest

from plait import PlaitError, rollout, run
from plait.rollout.remote.client import Server
from tests.run import replay, task

# A step's reward ends only once the next two steps' have begun, so a run that does not overlap them times out.
MEETING = """
import pathlib, time

def meeting(completion_ids, trainer_state, **kwargs):
    folder, step = pathlib.Path(__file__).parent, trainer_state.global_step + 1
    (folder / f"scoring-{step}").touch()
    while not (folder / f"scoring-{min(step + 2, trainer_state.max_steps)}").exists():
        time.sleep(0.01)
    return [sum(token < 150 for token in ids) / len(ids) for ids in completion_ids]
"""


def settings_for(server, model, folder):
    options = task.write(folder, model.folder) | {"steps": 5, "lr": 1e-4, "prompts_per_step": 2, "group_size": 3}
    return run.Settings(**options, out=folder / "out", engine=server.url, staleness=2, strict=True)


def test_steps_ahead_overlap_and_are_trained_against_the_weights_that_sampled(whole, wide, tmp_path):
    (tmp_path / "meeting.py").write_text(MEETING)
    rewards = {"reward": f"{tmp_path}/meeting.py:meeting", "reward_per": "group", "reward_workers": 6}
    settings = replace(settings_for(whole, wide[0], tmp_path), **rewards)
    with task.compiled_once():
        run.train(settings)
    lines = task.results(settings.out)[0]
    assert [(line["staleness"], line["unscored"]) for line in lines] == [(0, 0), (1, 0), (2, 0), (2, 0), (2, 0)]
    assert [line["logprob_compared"] for line in lines] == [lines[0]["completions/tokens"], 0, 0, 0, 0]
    assert all(line["logprob_drift"] > 0.02 for line in lines[1:])
    replay.check(settings, lambda step: max(step - 3, 0))


def test_a_failure_ahead_waits_for_its_step_and_the_run_resumes_from_fresh_weights(whole, wide, tmp_path, monkeypatch):
    task.write_rows(tmp_path / "few.jsonl", [{"prompt": "a"}, {"prompt": "b"}])
    settings = replace(settings_for(whole, wide[0], tmp_path), eval_data=tmp_path / "few.jsonl", eval_every=1)
    with task.compiled_once():
        monkeypatch.setenv("FAULT", "3 1 / 0")
        with pytest.raises(PlaitError, match="ZeroDivisionError"):
            run.train(settings)
        assert task.checkpoints(settings.out) == {"step-2"}
        monkeypatch.delenv("FAULT")
        run.train(settings)
    assert [line["staleness"] for line in task.results(settings.out)[0]] == [0, 1, 0, 1, 2]
    assert [line["step"] for line in task.read_rows(settings.out / "eval.jsonl")] == list(range(6))
    replay.check(settings, lambda step: 0 if step < 3 else 2)
    for thread in (each for each in threading.enumerate() if each.name.startswith("plait-step")):
        thread.join(60)
        assert not thread.is_alive()


def test_an_episodes_turns_stay_on_the_server_that_has_their_kv(whole, wide, monkeypatch):
    asked, post, both = {}, Server.post, threading.Barrier(2)

    def noted(server, route, **body):
        if route == "/generate":
            asked[body["prompt"]] = server.url
            if len(body["prompt"]) == 1:
                both.wait(60)  # so that the first turns find each other's server busy
        return post(server, route, **body)

    monkeypatch.setattr(Server, "post", noted)
    with closing(rollout.engine(wide[0], f"{whole.url},{whole.url.replace('127.0.0.1', 'localhost')}")) as engine:
        engine.load(wide[1])
        for prompts in [(5,), (6,)], [(6, 7)], [(5, 7)]:
            for prompt in prompts:
                engine.submit(rollout.Request(prompt[0], prompt, rollout.Sampling(2), (0,), keep=True))
            done = {}
            while len(done) < len(prompts):
                done |= engine.poll()
    assert asked[5,] == asked[5, 7] != asked[6,] == asked[6, 7]
