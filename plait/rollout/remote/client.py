"""Calls one server. It uses no proxy and follows no redirect, so it reaches only the address that it was given."""

import http.client
import json
import socket
from contextlib import closing, suppress
from typing import Any
from urllib.parse import urlsplit

from plait.errors import PlaitError
from plait.rollout.protocol import EngineLost
from plait.rollout.remote import wire

CONNECT_SECONDS = 10
LONGEST_ANSWER = 1 << 30


class Server:
    def __init__(self, url: str, timeout: float) -> None:
        self.url, self.timeout, self.token = url.rstrip("/"), timeout, wire.token()
        self.sockets: set[socket.socket] = set()
        try:
            parts = urlsplit(self.url)
            self.host, self.port, self.secure = parts.hostname or "", parts.port, parts.scheme == "https"
            if parts.scheme not in ("http", "https") or not self.host or any([parts.path, parts.query, parts.username]):
                raise ValueError
        except ValueError:
            raise PlaitError("A server's address looks like http://HOST:PORT, with no path or password.") from None

    def info(self) -> dict[str, Any]:
        info = self._request("GET", "/info", None, min(self.timeout, CONNECT_SECONDS))
        if info.get("protocol") != wire.PROTOCOL:
            raise PlaitError(f"{self.url} is not a server of this version of plait. Start one with `plait serve`.")
        return info

    def post(self, route: str, **body: Any) -> Any:
        return self._request("POST", route, json.dumps(body).encode(), self.timeout)["result"]

    def hang_up(self) -> None:
        """End the calls that other threads are waiting in. The server then drops their requests."""
        for each in list(self.sockets):
            with suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)

    def _request(self, method: str, route: str, body: bytes | None, timeout: float) -> dict[str, Any]:
        kind = http.client.HTTPSConnection if self.secure else http.client.HTTPConnection
        headers = {"Content-Type": "application/json"} | (
            {"Authorization": f"Bearer {self.token}"} if self.token else {}
        )
        with closing(kind(self.host, self.port, timeout=min(timeout, CONNECT_SECONDS))) as connection:
            try:
                connection.connect()
            except (OSError, UnicodeError) as error:
                raise EngineLost(
                    f"Cannot reach the server {self.url}: {error}. Is `plait serve` running there?"
                ) from None
            self.sockets.add(link := connection.sock)
            try:
                link.settimeout(timeout)
                connection.request(method, route, body, headers)
                response = connection.getresponse()
                while (line := response.readline(LONGEST_ANSWER)) == b"\n":
                    pass
            except TimeoutError:
                raise EngineLost(f"The server {self.url} has shown no progress for {timeout:g} s.") from None
            except (OSError, http.client.HTTPException) as error:
                raise EngineLost(f"The server {self.url} broke off: {error!r}") from None
            finally:
                self.sockets.remove(link)
        return self._parse(response.status, line)

    def _parse(self, status: int, line: bytes) -> dict[str, Any]:
        if not line and status == 200:
            raise EngineLost(f"The server {self.url} broke off.")
        with suppress(ValueError):
            if isinstance(answer := json.loads(line), dict):
                if isinstance(answer.get("error"), str):
                    raise PlaitError(f"The server {self.url} refuses. {answer['error']}")
                if status == 200:
                    return answer
        raise PlaitError(f"{self.url} does not answer as `plait serve` does (HTTP status {status}).")
