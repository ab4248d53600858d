import os
from collections import Counter
from contextlib import closing, contextmanager

import pytest

from plait import PlaitError, rollout
from plait.rollout.vllm import environment, tiers
from plait.target import default_device
from tests.rollout.vllm.sampling import counter, finish, trained

BLOCK = 16 * 2 * 2 * 32 * 4  # tokens × (key, value) × layers × head size × bytes
PROMPTS = [list(range(start, start + 200)) for start in range(10, 16)]


@pytest.fixture(autouse=True)
def vllm_is_set_up():
    environment.prepare(default_device())


@contextmanager
def tiered(model, **options):
    """The cache holds one prompt, so each pushes the one before it out."""
    connectors = (rollout.Tiers(**options),)
    with closing(rollout.engine(model, "vllm", cache_tokens=224, max_running=2, connectors=connectors)) as engine:
        yield engine


def one_by_one(engine):
    return [finish(engine, prompt) for prompt in PROMPTS]


def blocks(folder):
    return [path for path in folder.glob("plait-kv-*/blocks/*/*") if path.suffix != ".tmp"]


@pytest.mark.parametrize("tier", ["host", "folders"])
def test_a_hit_gives_the_same_bits_and_new_weights_get_none(wide, embedded, tmp_path, monkeypatch, tier):
    monkeypatch.setattr(tiers, "recomputing_speed", lambda *_: 0)
    folders = (tmp_path / "a", tmp_path / "b") if tier == "folders" else ()
    # With folders, the host holds a third of the prompts, so that the second round must come from the files.
    with tiered(wide[0], host_bytes=BLOCK * (26 if folders else 200), folders=folders) as engine:
        for params in (wide[1], trained(wide[1])):
            embedded.load(params)
            engine.load(params)
            assert not any(map(blocks, folders))
            expected, before = one_by_one(embedded), counter("external_prefix_cache_hits_total")
            assert one_by_one(engine) == expected
            assert counter("external_prefix_cache_hits_total") == before
            assert one_by_one(engine) == expected
            assert counter("external_prefix_cache_hits_total") - before > 4 * 176
    assert not any(path for folder in folders for path in folder.iterdir())


def test_the_folders_never_hold_more_than_their_bound(wide, embedded, tmp_path, monkeypatch):
    monkeypatch.setattr(tiers, "recomputing_speed", lambda *_: 0)
    with tiered(wide[0], host_bytes=BLOCK * 26, folders=(tmp_path,), folder_bytes=BLOCK * 20) as engine:
        engine.load(wide[1])
        embedded.load(wide[1])
        assert one_by_one(engine) == one_by_one(engine) == one_by_one(embedded)
        assert sum(path.stat().st_size for path in blocks(tmp_path)) == BLOCK * 20


def test_a_folder_that_is_slower_than_recomputing_is_not_used(wide, tmp_path, monkeypatch):
    monkeypatch.setattr(tiers, "recomputing_speed", lambda *_: 2e6)
    monkeypatch.setattr("plait.rollout.vllm.shelves._read_speed", lambda *_: 1e6)
    with tiered(wide[0], folders=(tmp_path,)) as engine:
        engine.load(wide[1])
        one_by_one(engine)
        assert engine.llm.vllm_config.kv_transfer_config is None and not blocks(tmp_path)


def test_blocks_are_spread_by_speed_and_only_dead_engines_files_are_removed(tmp_path):
    from plait.rollout.vllm.shelves import Shelves

    (tmp_path / "fast/plait-kv-dead").mkdir(parents=True)
    for name in ("plait-kv-dead/lock", "notes.txt"):
        (tmp_path / "fast" / name).touch()
    speeds = {"fast": 3.0, "slow": 1.0, "useless": 0.0}
    with closing(Shelves([tmp_path / name for name in speeds], 0)) as shelves, closing(Shelves([tmp_path / "fast"], 0)):
        shelves.weigh(lambda folder, measured: speeds[folder.name] * (measured > 0), BLOCK)
        places = Counter(os.path.relpath(shelves.get_file_name(b"%d" % i), tmp_path).split("/")[0] for i in range(4000))
        assert places == pytest.approx({"fast": 3000, "slow": 1000}, rel=0.1)
        assert len(list((tmp_path / "fast").glob("plait-kv-*"))) == 2
    assert [path.name for path in (tmp_path / "fast").iterdir()] == ["notes.txt"]


def test_the_direct_tier_keeps_to_the_same_bound(tmp_path):
    from vllm.v1.kv_offload.base import ReqContext, StoreTrigger

    from plait.rollout.vllm.offload import BoundedManager
    from plait.rollout.vllm.shelves import Shelves

    with closing(Shelves([tmp_path], 2 * BLOCK)) as shelves:
        manager = BoundedManager(shelves, BLOCK)
        plan = manager.prepare_store([b"a", b"b", b"c"], ReqContext("r"), trigger=next(iter(StoreTrigger)))
        manager.shutdown()
    assert plan.keys_to_store == [b"a", b"b"]


def test_mistakes_are_named(wide, tmp_path):
    (tmp_path / "file").touch()
    for options, message in [
        ({"folders": (tmp_path / "file",)}, "Cannot keep KV blocks in"),
        ({"host_bytes": 100}, "at least four pages"),
        ({"direct": True}, "needs an NVIDIA GPU and a KV folder"),
    ]:
        with pytest.raises(PlaitError, match=message), tiered(wide[0], **options) as engine:
            engine.load(wide[1])
    with pytest.raises(PlaitError, match="add --engine vllm"):
        rollout.engine(wide[0], "embedded", connectors=(rollout.Tiers(1 << 20),))
