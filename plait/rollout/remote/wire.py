"""What client and server agree on. Everything on the wire is JSON.

The answer to a POST is a stream of lines: an empty one for each second in which the engine has made progress, then
one with `result` or `error`.
"""

import base64
import dataclasses
import os
from typing import Any

import numpy as np

from plait.errors import PlaitError
from plait.models import Model
from plait.rollout.protocol import Completion

PROTOCOL = 2
TOKEN_VARIABLE = "PLAIT_TOKEN"


def token() -> str:
    """It is no setting, so that it never lands in a run's config.toml or in a list of processes."""
    value = os.environ.get(TOKEN_VARIABLE, "").strip()
    if not (value.isascii() and value.isprintable()):
        raise PlaitError(f"{TOKEN_VARIABLE} must be printable ASCII.")
    return value


def identity(model: Model) -> dict[str, Any]:
    """All that two sides must share, besides the weights, to compute the same thing."""
    config = model.config
    return dataclasses.asdict(config) | {
        "frequencies": [f"{frequency:.4g}" for frequency in config.frequencies],  # `pow` differs between CPUs
        "biased": sorted(config.biased),
        "sparse": list(config.sparse),
        "dtype": str(model.dtype),
        "stop_tokens": sorted(model.stop_tokens),
    }


def encode(completion: Completion) -> dict[str, Any]:
    routes = completion.routes
    return vars(completion) | {
        "routes": None if routes is None else base64.b64encode(routes.astype("<i2").tobytes()).decode()
    }


def decode(fields: dict[str, Any], model: Model) -> Completion:
    text, shape = fields.get("routes"), (-1, len(model.config.sparse), model.config.top)
    routes = np.frombuffer(base64.b64decode(text), "<i2").reshape(shape) if text else None
    return dataclasses.replace(Completion(**fields), routes=routes)
