"""An engine that samples on servers. A group stays on one server, so its prompt is computed once."""

import dataclasses
import logging
import threading
import time
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from torch import Tensor

from plait import tree
from plait.errors import PlaitError
from plait.models import Model, Params, check_params
from plait.rollout.network import is_loopback
from plait.rollout.protocol import Completion, Engine, EngineLost, Request, Sampling, loaded
from plait.rollout.remote import weights, wire
from plait.rollout.remote.client import Server

log = logging.getLogger("plait.rollout")

GROUPS_PER_SERVER = 256  # in flight
POLL_SECONDS = 0.02  # a signal may not end a wait, and a tool's answer is submitted only between two polls
RETURN_FACTOR = 5  # times the timeout: how long the last server may take to come back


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
        self.version, self.timeout, self._turn = 0, timeout, 0
        self.up, self._cause = set(self.servers), EngineLost("No server is up.")
        self._checksum: str | None = None
        self._queued: dict[tuple[tuple[int, ...], Sampling, Server | None], list[Request]] = defaultdict(list)
        self._homes: dict[Hashable, Server] = {}  # where an episode's earlier turns have their KV
        self._sent: set[Future[dict[Hashable, Completion]]] = set()
        self._pool, self._lock = ThreadPoolExecutor(GROUPS_PER_SERVER * max(len(self.servers), 1)), threading.Lock()

    def load(self, params: Params[Tensor]) -> None:
        check_params(self.model.config, params)
        self.release()
        tensors = [tensor.detach().contiguous() for tensor in tree.tensors(self.model.cast(params))]
        self.send(tensors, 0, weights.checksum(tensors))

    def send(self, tensors: list[Tensor], first: int, checksum: str | None) -> None:
        """Replace the tensors from number `first` on. The last part of an update has the `checksum` of all of it."""
        version, held = self.version + 1, self._answering() if first == 0 else dict.fromkeys(self.up)
        if stale := [server for server in held if not checksum or held[server] != checksum]:
            with weights.offer(tensors, self.weights_dir, all(is_loopback(s.host) for s in self.servers)) as source:
                body = {
                    "version": version,
                    "checksum": checksum,
                    "source": source,
                    "span": (first, first + len(tensors)),
                }
                list(self._pool.map(lambda server: self._post(server, "/weights", **body), stale))
        if checksum:
            self.version, self._checksum = version, checksum

    def submit(self, request: Request) -> None:
        request.check(self.model.config)
        loaded(self._checksum)
        self._queued[request.prompt, request.sampling, self._homes.get(request.id)].append(request)

    def poll(self) -> dict[Hashable, Completion]:
        self._sent |= {
            self._pool.submit(self._generate, group, home, loaded(self._checksum))
            for (_, _, home), group in self._queued.items()
        }
        self._queued.clear()
        done, self._sent = wait(self._sent, POLL_SECONDS, FIRST_COMPLETED)
        return {name: completion for future in done for name, completion in future.result().items()}

    def release(self) -> None:
        self._turn += 1
        for future in self._sent:
            future.cancel()
        for server in self.servers:
            server.hang_up()
        self._checksum, self._sent, self._homes = None, set(), {}
        self._queued.clear()

    def close(self) -> None:
        self.release()
        self._pool.shutdown(wait=False)

    def _answering(self) -> dict[Server, object]:
        """The servers that are up, with their weights' checksums. If none of them samples, it waits for one."""
        deadline = time.monotonic() + RETURN_FACTOR * self.timeout
        while True:
            found = {}
            for server in self.servers:
                try:
                    found[server] = self._checked_info(server)["checksum"]
                except EngineLost as error:
                    self._lose(server, error)
            self.up = set(found)
            if self.up & self.samplers.keys():
                return found
            if time.monotonic() > deadline:
                raise PlaitError(f"{self._cause} No server has come back within {RETURN_FACTOR * self.timeout:g} s.")
            time.sleep(1)

    def _lose(self, server: Server, error: EngineLost) -> None:
        with self._lock:
            if server in self.up:
                log.warning("%s Its work goes to the other servers, or waits for its return.", error)
            self.up, self._cause = self.up - {server}, error

    def _post(self, server: Server, route: str, **body: Any) -> Any:
        """None if the server is lost. It then gets no work until it has been given the weights again."""
        turn = self._turn
        try:
            return server.post(route, **body)
        except EngineLost as error:
            if turn != self._turn:  # `release` has hung up
                raise
            self._lose(server, error)
            return None

    def _generate(self, group: list[Request], home: Server | None, checksum: str) -> dict[Hashable, Completion]:
        prompt, sampling, version = group[0].prompt, group[0].sampling, self.version
        body = {"sampling": dataclasses.asdict(sampling), "seeds": [request.seed for request in group]}
        results, homes, tokens = None, self._homes, len(prompt) + len(group) * sampling.max_new_tokens
        while results is None:
            with self._least_busy(self.samplers, tokens, home) as server:
                if server is None:
                    raise self._cause
                prefillers = self.prefillers if server in self.decoders and server is not home else {}
                with self._least_busy(prefillers, len(prompt)) as prefiller:
                    handoff = prefiller and self._post(prefiller, "/prefill", checksum=checksum, prompt=prompt)
                results = self._post(server, "/generate", checksum=checksum, prompt=prompt, handoff=handoff, **body)
        homes.update({request.id: server for request in group if request.keep and server})
        # The server has sampled with the weights of `checksum`, or refused. Their version is the client's to name.
        completions = (wire.decode(result | {"version": version}, self.model) for result in results)
        return dict(zip((request.id for request in group), completions, strict=True))

    @contextmanager
    def _least_busy(self, loads: dict[Server, int], tokens: int, home: Server | None = None) -> Iterator[Server | None]:
        """Or `home`, while that is up."""
        with self._lock:
            candidates = [home] if home and home in self.up else [each for each in loads if each in self.up]
            if server := min(candidates, key=loads.__getitem__, default=None):
                loads[server] += tokens
        try:
            yield server
        finally:
            with self._lock:
                if server:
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
