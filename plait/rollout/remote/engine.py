"""An engine that samples on servers. A group stays on one server, so its prompt is computed once."""

import dataclasses
import threading
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from pathlib import Path

from torch import Tensor

from plait import tree
from plait.errors import PlaitError
from plait.models import Model, Params, check_params
from plait.rollout.network import is_loopback
from plait.rollout.protocol import Completion, Engine, Request, Sampling, loaded
from plait.rollout.remote import weights, wire
from plait.rollout.remote.client import Server

GROUPS_PER_SERVER = 256  # in flight


class Remote(Engine):
    """Weights go over NIXL, or through `weights_dir`. A server may be without progress for `timeout` seconds."""

    def __init__(
        self,
        model: Model,
        urls: Sequence[str],
        exact: bool = True,
        weights_dir: Path | None = None,
        timeout: float = 120,
    ) -> None:
        self.model, self.exact, self.weights_dir = model, exact, weights_dir
        self.servers = list({server.url: server for server in (Server(url, timeout) for url in urls)}.values())
        roles = {server: self._checked_info(server)["role"] for server in self.servers}
        if ("prefill" in roles.values()) != ("decode" in roles.values()):
            raise PlaitError("Servers with the roles prefill and decode work together: name at least one of each.")
        self.decoders = {server for server in roles if roles[server] == "decode"}
        # Tokens in flight on each server.
        self.prefillers = {server: 0 for server in roles if roles[server] == "prefill"}
        self.samplers = {server: 0 for server in roles if roles[server] != "prefill"}
        self.name = "vLLM at " + ", ".join(server.url for server in self.servers)
        self.version = 0
        self._checksum: str | None = None
        self._queued: dict[tuple[tuple[int, ...], Sampling], list[Request]] = defaultdict(list)
        self._sent: set[Future[dict[Hashable, Completion]]] = set()
        self._pool, self._lock = ThreadPoolExecutor(GROUPS_PER_SERVER * len(self.servers)), threading.Lock()

    def load(self, params: Params[Tensor]) -> None:
        check_params(self.model.config, params)
        self.release()
        tensors = [tensor.detach().contiguous() for tensor in tree.tensors(self.model.cast(params))]
        checksum, version = weights.checksum(tensors), self.version + 1
        if stale := [server for server in self.servers if self._checked_info(server)["checksum"] != checksum]:
            with weights.offer(tensors, self.weights_dir, all(is_loopback(s.host) for s in self.servers)) as source:
                body = {"version": version, "checksum": checksum, "source": source}
                list(self._pool.map(lambda server: server.post("/weights", **body), stale))
        self.version, self._checksum = version, checksum

    def submit(self, request: Request) -> None:
        request.check(self.model.config)
        loaded(self._checksum)
        self._queued[request.prompt, request.sampling].append(request)

    def poll(self) -> dict[Hashable, Completion]:
        self._sent |= {
            self._pool.submit(self._generate, group, loaded(self._checksum)) for group in self._queued.values()
        }
        self._queued.clear()
        done, self._sent = wait(self._sent, return_when=FIRST_COMPLETED)
        return {name: completion for future in done for name, completion in future.result().items()}

    def release(self) -> None:
        for future in self._sent:
            future.cancel()
        for server in self.servers:
            server.hang_up()
        self._checksum, self._sent = None, set()
        self._queued.clear()

    def close(self) -> None:
        self.release()
        self._pool.shutdown(wait=False)

    def _generate(self, group: list[Request], checksum: str) -> dict[Hashable, Completion]:
        prompt, sampling, version = group[0].prompt, group[0].sampling, self.version
        with self._least_busy(self.samplers, len(prompt) + len(group) * sampling.max_new_tokens) as server:
            handoff = None
            if server in self.decoders:
                with self._least_busy(self.prefillers, len(prompt)) as prefiller:
                    handoff = prefiller.post("/prefill", checksum=checksum, prompt=prompt)
            results = server.post(
                "/generate",
                checksum=checksum,
                prompt=prompt,
                sampling=dataclasses.asdict(sampling),
                seeds=[request.seed for request in group],
                handoff=handoff,
            )
        # The server has sampled with the weights of `checksum`, or refused. Their version is the client's to name.
        completions = (Completion(**result | {"version": version}) for result in results)
        return dict(zip((request.id for request in group), completions, strict=True))

    @contextmanager
    def _least_busy(self, loads: dict[Server, int], tokens: int) -> Iterator[Server]:
        with self._lock:
            server = min(loads, key=loads.__getitem__)
            loads[server] += tokens
        try:
            yield server
        finally:
            with self._lock:
                loads[server] -= tokens

    def _checked_info(self, server: Server) -> dict[str, object]:
        info = server.info()
        for key, ours in wire.identity(self.model).items():
            if (theirs := info["model"].get(key)) != ours:
                detail = "differ" if key == "frequencies" else f"is {theirs}, not {ours}"
                raise PlaitError(f"The server {server.url} serves another model: its {key} {detail}.")
        if (info["numerics"] == "exact") != self.exact:
            raise PlaitError(
                f"The server {server.url} runs with --numerics {info['numerics']}. Use the same on both sides."
            )
        return info
