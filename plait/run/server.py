"""`plait serve`: vLLM behind an HTTP port, until a signal ends it."""

import ipaddress
import socket
import threading
from contextlib import closing
from typing import Any

from plait import models
from plait.errors import PlaitError
from plait.rollout.network import LOOPBACK, is_loopback
from plait.rollout.remote import wire
from plait.rollout.vllm.handoff import Handoff
from plait.run import engines
from plait.run.display import Display
from plait.run.settings import ServeSettings


def serve(settings: ServeSettings, display: Display) -> None:
    host, token, local = settings.host, wire.token(), is_loopback(settings.host)
    if not local and not token:
        raise PlaitError(
            f"Others can reach {host}, so the server needs a token. Set {wire.TOKEN_VARIABLE} on both sides."
        )
    with _bind(host, settings.port) as listener:
        address, port = listener.getsockname()[:2]
        if settings.role != "both" and ipaddress.ip_address(address).is_unspecified:
            raise PlaitError(
                "Prefill and decode servers call each other, so --host must be one address of this machine."
            )
        handoff = [Handoff(settings.role, host, settings.kv_host_buffer)] if settings.role != "both" else []
        model = models.describe(settings.model)
        engine: Any = engines.engine(settings, model, "vllm", *handoff)

        import uvicorn

        from plait.rollout.remote import routes
        from plait.rollout.remote.service import Service

        with closing(engine):
            service = Service(engine, models.load_params(settings.model, model.config), settings.weights_dir, local)
            app = routes.app(service, settings.role, {host, address, LOOPBACK, "localhost"}, token)
            web = uvicorn.Server(
                uvicorn.Config(app, log_level="warning", lifespan="off", ws="none", proxy_headers=False)
            )
            listener.listen(2048)
            thread = threading.Thread(target=web.run, args=([listener.dup()],), daemon=True)
            thread.start()
            display.say(f"Serving {engine.name} at http://{f'[{host}]' if ':' in host else host}:{port}")
            try:
                service.run(thread.is_alive)
            finally:
                web.should_exit = web.force_exit = True


def _bind(host: str, port: int) -> socket.socket:
    """Take the port at once, so that a clash is reported early. Until the engine is ready, it refuses connections."""
    family, kind, _, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
    listener = socket.socket(family, kind)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    try:
        listener.bind(address)
    except OSError as error:
        listener.close()
        raise PlaitError(f"Cannot listen on {host}, port {port}: {error.strerror}.") from None
    return listener
