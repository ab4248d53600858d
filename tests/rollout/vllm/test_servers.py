"""Real `plait serve` processes, on loopback."""

import dataclasses
import http.client
import http.server
import json
import math
import os
import signal
import socket
import subprocess
import sys
import threading
from contextlib import ExitStack, closing, contextmanager
from urllib.parse import urlsplit

import pytest

from plait import Mesh, PlaitError, models, rollout, run, tree
from plait.rollout.remote import relay, weights
from plait.rollout.remote.client import Server
from tests import ranks
from tests.rollout.vllm.ahead import *  # noqa: F403 (tests that share this module's server)
from tests.rollout.vllm.sampling import NARROW, PROMPTS, counter, drawn, finish, played, trained
from tests.run import task

TOKEN = "a secret"


class Serving:
    def __init__(self, model, *options, token=""):
        command = [sys.executable, "-m", "plait", "serve", "--model", model.folder, "--port", "0", *options]
        environment = os.environ | {"PLAIT_TOKEN": token, "OMP_NUM_THREADS": "1"}
        self.process = subprocess.Popen(map(str, command), env=environment, stdout=subprocess.PIPE, text=True)
        self._url = None

    @property
    def url(self):
        self._url = self._url or next(line.split()[-1] for line in self.process.stdout if line.startswith("Serving"))
        return self._url

    def ask(self, method, route, body=None, **headers):
        with closing(http.client.HTTPConnection(urlsplit(self.url).netloc, timeout=60)) as connection:
            connection.request(method, route, body, {"Content-Type": "application/json", **headers})
            response = connection.getresponse()
            return response.status, response.read().decode()

    def count(self, name):
        return counter(name, self.ask("GET", "/metrics", Authorization=f"Bearer {TOKEN}")[1])

    def close(self):
        self.process.terminate()
        self.process.communicate(timeout=60)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("served")


@pytest.fixture(scope="module")
def whole(wide, folder):
    """A server that does all of a request, with a token."""
    with (
        pytest.MonkeyPatch.context() as patch,
        closing(Serving(wide[0], "--weights-dir", folder, token=TOKEN)) as server,
    ):
        patch.setenv("PLAIT_TOKEN", TOKEN)
        yield server


def remote(model, *servers, **options):
    return closing(rollout.engine(model, ",".join(server.url for server in servers), **options))


@pytest.mark.parametrize("via", ["nixl", "folder"])
def test_weights_arrive_and_the_samples_are_the_embedded_ones(whole, wide, embedded, folder, via):
    with remote(wide[0], whole, weights_dir=folder if via == "folder" else None) as engine:
        for version in (1, 2):
            params = trained(wide[1], version + len(via))
            assert drawn(engine, params) == drawn(embedded, params)
            assert Server(whole.url, 10).info()["version"] == version
        (group,) = engine.sample(params, PROMPTS[:1], n=2, sampling=rollout.Sampling(2))
        assert [completion.version for completion in group.completions] == [3, 3]
    assert not any(folder.iterdir())


@pytest.mark.parametrize("via", ["nixl", "folder"])
def test_weights_travel_in_several_buckets(wide, tmp_path, monkeypatch, via):
    monkeypatch.setattr(weights, "BUCKET_BYTES", 4 << 20)
    sent, place, beats = tree.tensors(wide[1]), tmp_path if via == "folder" else None, []
    received = [tensor.new_zeros(tensor.shape) for tensor in sent]
    with weights.offer(sent, place, local=True) as source:
        weights.fetch(json.loads(json.dumps(source)), received, place, True, lambda: beats.append(1))
    assert len(beats) >= 5 and all(a.equal(b) for a, b in zip(sent, received, strict=True))


@pytest.mark.parametrize("damage", ["flipped", "missing"])
def test_nothing_is_sampled_from_weights_that_are_not_whole(whole, wide, embedded, folder, damage):
    server, tensors = Server(whole.url, 30), tree.tensors(trained(wide[1], 9))
    old, new = server.info()["checksum"], weights.checksum(tensors)
    with weights.offer(tensors, folder, local=True) as source:
        (file,) = (folder / source["folder"]).iterdir()
        file.write_bytes(file.read_bytes()[:-1] + b"\x00") if damage == "flipped" else file.unlink()
        with pytest.raises(PlaitError, match="checksum" if damage == "flipped" else "did not arrive"):
            server.post("/weights", version=9, checksum=new, source=source)
    for checksum in (old, new):
        with pytest.raises(PlaitError, match="holds other weights"):
            server.post("/generate", checksum=checksum, prompt=[5], sampling={}, seeds=[[0]])
    with remote(wide[0], whole) as engine:
        assert drawn(engine, wide[1], n=1) == drawn(embedded, wide[1], n=1)


def test_a_second_trainer_gets_the_first_an_error_and_no_wrong_sample(whole, wide):
    with remote(wide[0], whole) as first, remote(wide[0], whole) as second:
        first.load(wide[1])
        second.load(trained(wide[1]))
        with pytest.raises(PlaitError, match="Is another run using it"):
            finish(first, [5, 6])


def test_a_run_ends_with_the_same_bits_on_every_engine(whole, wide, tmp_path):
    settings, results = task.write(tmp_path, wide[0].folder) | {"steps": 3, "lr": 1e-4, "strict": True}, []
    settings |= {"top_k": NARROW.top_k, "top_p": NARROW.top_p, "stop": NARROW.stop}
    with task.compiled_once():
        for i, engine in enumerate(["embedded", "vllm", whole.url]):
            run.train(run.Settings(**settings, engine=engine, out=tmp_path / str(i)))
            results.append(task.results(tmp_path / str(i)))
    assert results[0] == results[1] == results[2]
    assert all(line["logprob_compared"] == line["completions/tokens"] for line in results[0][0])
    completions = [each for group in results[0][1] for each in group["completions"]]
    assert any(each["finish_reason"] == "stop" and each["text"].endswith(NARROW.stop) for each in completions)
    assert all(line["entropy"] < math.log(NARROW.top_k) for line in results[0][0])
    assert TOKEN not in (tmp_path / "2/config.toml").read_text()


def on_two_ranks(folder, url):
    """The samples of vLLM split over both ranks, of one on each, and of a server that gets its weights in rounds."""
    model, params = models.load(folder, mesh=Mesh(dp=2))
    params, samples = tree.map(lambda leaf: leaf * 1.05, params), []
    relay.ROUND_BYTES = 4 << 20
    for name, mesh, connectors in [
        ("vllm", Mesh(tp=2), ()),
        ("vllm", Mesh(dp=2), (rollout.Tiers(host_bytes=1 << 24),)),
        (url, Mesh(dp=2), ()),
    ]:
        with closing(rollout.engine(model, name, mesh=mesh, connectors=connectors)) as engine:
            samples.append(drawn(engine, params))
    return samples


def test_engines_on_a_mesh_draw_the_embedded_samples_from_weights_in_another_layout(whole, wide, embedded):
    expected = drawn(embedded, tree.map(lambda leaf: leaf * 1.05, wide[1]))
    assert ranks.run(2, on_two_ranks, wide[0].folder, whole.url) == [[expected] * 3] * 2


def test_bad_requests_are_refused_and_the_server_goes_on(whole, wide, tmp_path):
    server = Server(whole.url, 30)
    with remote(wide[0], whole, weights_dir=tmp_path) as engine, pytest.raises(PlaitError, match="--weights-dir"):
        engine.load(trained(wide[1], 7))
    with pytest.raises(PlaitError, match="cannot see"):
        server.post("/weights", version=1, checksum="", source={"folder": ".."})
    with remote(wide[0], whole) as engine:
        engine.load(wide[1])
        good = {"checksum": server.info()["checksum"], "prompt": [5], "sampling": {"max_new_tokens": 2}, "seeds": [[0]]}
        for change, message in [
            ({"prompt": [300]}, "from 0 to 299"),
            ({"seeds": [[-1]]}, "negative"),
            ({"sampling": {"max_new_tokens": 0}}, "at least 1"),
            ({"sampling": {"max_new_tokens": 10**9}}, "context"),
            ({"prompt": "text"}, "status 422"),
            ({"handoff": {"do_remote_prefill": True}}, "role"),
        ]:
            with pytest.raises(PlaitError, match=message):
                server.post("/generate", **good | change)
        assert len(server.post("/generate", **good)) == 1


def test_a_server_with_another_model_or_numerics_is_named(whole, wide):
    model = wide[0]
    with pytest.raises(PlaitError, match="serves another model: its layers is 2, not 3"):
        remote(dataclasses.replace(model, config=dataclasses.replace(model.config, layers=3)), whole)
    with pytest.raises(PlaitError, match="runs with --numerics exact"):
        remote(model, whole, numerics="native")


def test_a_server_that_hangs_is_named_after_the_stated_time(whole, wide):
    with remote(wide[0], whole, timeout=3) as engine:
        engine.load(wide[1])
        whole.process.send_signal(signal.SIGSTOP)
        try:
            with pytest.raises(PlaitError, match="no progress for 3 s"):
                finish(engine, [5, 6])
        finally:
            whole.process.send_signal(signal.SIGCONT)


@contextmanager
def web_server():
    with http.server.HTTPServer(("127.0.0.1", 0), http.server.BaseHTTPRequestHandler) as server:
        threading.Thread(target=server.handle_request, daemon=True).start()
        yield server.server_port


def test_an_address_without_a_server_of_ours_is_named(wide):
    with socket.socket() as unheard, web_server() as port:
        unheard.bind(("127.0.0.1", 0))
        for url, message in [
            (f"http://127.0.0.1:{unheard.getsockname()[1]}", "Cannot reach"),
            (f"http://127.0.0.1:{port}", "does not answer as `plait serve` does"),
            ("http://user:password@127.0.0.1:1", "no path or password"),
            ("http://127.0.0.1:port", "looks like"),
        ]:
            with pytest.raises(PlaitError, match=message):
                rollout.engine(wide[0], url)
        with pytest.raises(PlaitError, match=r"Cannot listen on 127.0.0.1"):
            run.serve(run.ServeSettings(model=str(wide[0].folder), port=port))


def test_a_killed_servers_work_is_done_elsewhere_or_on_its_return_with_fresh_values(whole, wide, embedded, tmp_path):
    options, params = ("--kv-folder", tmp_path, "--kv-host-gib", 0.001, "--cache-tokens", 224), trained(wide[1])
    with closing(Serving(wide[0], *options)) as killed, remote(wide[0], killed) as engine:
        drawn(engine, params)
        engine.load(params)
        with remote(wide[0], killed, whole) as pair:
            asked = {"n": 4, "sampling": rollout.Sampling(50, 0.8)}
            groups = pair.sample(params, PROMPTS, on_completion=lambda _: killed.process.kill(), **asked)
            assert pair.up == {pair.servers[1]}
        expected = embedded.sample(params, PROMPTS, **asked)
        assert [[c.logprobs for c in g.completions] for g in groups] == [
            [c.logprobs for c in g.completions] for g in expected
        ]
        with pytest.raises(PlaitError, match=r"Cannot reach|broke off"):
            finish(engine, [5, 6])
        old = list(tmp_path.glob("*/blocks/*/*"))
        assert old
        with closing(Serving(wide[0], *options, "--port", urlsplit(killed.url).port)) as restarted:
            assert drawn(engine, wide[1]) == drawn(embedded, wide[1])  # asked while it is still starting
            assert not any(path.exists() for path in old)
        engine.timeout = 0.2
        with pytest.raises(PlaitError, match="No server has come back within 1 s"):
            drawn(engine, wide[1])
    assert restarted.process.returncode == 128 + signal.SIGTERM and not any(tmp_path.iterdir())


class TestBesidePrefillAndDecode:
    @pytest.fixture(scope="class")
    @staticmethod
    def servers(whole, wide):
        """The two without a token live no longer than they must, as NIXL keeps a core busy in each."""
        with ExitStack() as stack:
            pair = [stack.enter_context(closing(Serving(wide[0], "--role", role))) for role in ("prefill", "decode")]
            yield whole, *pair

    def test_prefill_and_decode_give_one_engines_samples_and_kv_really_moves(self, servers, wide, embedded):
        whole, prefill, decode = servers
        with remote(wide[0], prefill, decode) as engine:
            for params in (wide[1], trained(wide[1])):
                assert drawn(engine, params) == drawn(embedded, params)
        whole_pages = 2 * sum(len(prompt) // 16 for prompt in PROMPTS)
        assert decode.count("nixl_bytes_transferred_sum") >= whole_pages * 8192
        assert decode.count("external_prefix_cache_hits_total") >= (whole_pages - 2) * 16
        with pytest.raises(PlaitError, match="at least one of each"):
            remote(wide[0], whole, prefill)

    def test_groups_are_spread_over_servers_and_none_is_split(self, servers, wide, embedded):
        def finished():
            return [server.count("request_success_total") for server in servers]

        before = finished()
        with remote(wide[0], *servers) as engine:
            assert drawn(engine, wide[1], n=7) == drawn(embedded, wide[1], n=7)
        whole, prefills, decodes = (now - then for now, then in zip(finished(), before, strict=True))
        assert whole and prefills and (whole, decodes) == (7 * (len(PROMPTS) - prefills), (7 + 1) * prefills)

    def test_an_episode_stays_on_the_server_of_its_first_turn(self, servers, wide, embedded):
        before = [server.count("request_success_total") for server in servers]
        with remote(wide[0], *servers) as engine:
            episodes = played(engine, wide[1])
        assert episodes == played(embedded, wide[1])
        whole, prefills, decodes = (s.count("request_success_total") - x for s, x in zip(servers, before, strict=True))
        turns = [sum(len(given) + 1 for *_, given in group) for group in (episodes[:3], episodes[3:])]
        assert min(turns) > 6 and prefills == 1 and sorted([whole, decodes - 1]) == sorted(turns)

    def test_a_token_guards_every_route_and_without_one_web_pages_are_kept_out(self, servers, wide, monkeypatch):
        guarded, unguarded = servers[:2]
        for method, route in [("POST", "/weights"), ("POST", "/generate"), ("POST", "/prefill"), ("GET", "/info")]:
            assert [guarded.ask(method, route, "{}", **h)[0] for h in ({}, {"Authorization": "Bearer wrong"})] == [
                401,
                401,
            ]
        assert guarded.ask("GET", "/health")[0] == unguarded.ask("GET", "/info")[0] == 200
        assert unguarded.ask("GET", "/info", Host="pages.example")[0] == 403
        assert unguarded.ask("POST", "/weights", "{}", Origin="https://pages.example")[0] == 403
        assert unguarded.ask("POST", "/weights", **{"Content-Length": str(1 << 30)})[0] == 413

        monkeypatch.delenv("PLAIT_TOKEN")
        with pytest.raises(PlaitError, match="needs its token in PLAIT_TOKEN"):
            remote(wide[0], guarded)
        with pytest.raises(PlaitError, match="needs a token"):
            run.serve(run.ServeSettings(model=str(wide[0].folder), host="0.0.0.0"))
