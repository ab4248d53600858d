"""Keeps NIXL on the addresses that the user has named."""

import ctypes
import functools
import importlib.util
import ipaddress
import os
import socket
import tempfile
from pathlib import Path

import torch

from plait.errors import PlaitError

LOOPBACK = "127.0.0.1"


def is_loopback(host: str) -> bool:
    try:
        return all(ipaddress.ip_address(info[4][0]).is_loopback for info in socket.getaddrinfo(host, None))
    except (OSError, UnicodeError) as error:
        raise PlaitError(f"Cannot resolve the host {host!r}: {error}") from None


def prepare_nixl(local: bool) -> None:
    """Call this before NIXL is imported. With `local`, it listens on loopback only."""
    if importlib.util.find_spec("nixl") is None:
        raise PlaitError("NIXL is not installed. Install it with `pip install '.[nixl]'` in plait's folder.")
    os.environ.setdefault("NIXL_PLUGIN_DIR", _plugins().name)
    os.environ.setdefault("NIXL_LOG_LEVEL", "ERROR")
    if local:
        os.environ.setdefault("UCX_NET_DEVICES", "lo")


@functools.cache
def _plugins() -> tempfile.TemporaryDirectory[str]:
    """A folder with only the UCX plugin. Some of the others are clients of cloud stores."""
    package = f"nixl_cu{(torch.version.cuda or '13').partition('.')[0]}"
    site = Path(importlib.util.find_spec("nixl").origin).parents[1]  # type: ignore[arg-type, union-attr]
    folder = tempfile.TemporaryDirectory(prefix="plait-nixl-")
    for plugin in site.glob(f".{package}.*/plugins/libplugin_UCX.so"):
        ctypes.CDLL(str(plugin))  # from the link, it would not find the libraries that lie beside it
        (Path(folder.name) / plugin.name).symlink_to(plugin)
    return folder
