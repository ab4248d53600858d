"""Sets vLLM up before it is imported: in this process, without usage reports, and on no address that was not named."""

import importlib.metadata
import importlib.util
import os

import torch

from plait import vllm_plugin
from plait.errors import PlaitError
from plait.rollout.network import LOOPBACK
from plait.sharding import world

VERSION = "0.36.0"
INSTALL = "Install it with `pip install '.[vllm]'` in plait's folder."


def problem() -> str | None:
    """Why vLLM cannot be used, if it cannot."""
    if importlib.util.find_spec("vllm") is None:
        return f"vLLM is not installed. {INSTALL}"
    if (found := importlib.metadata.version("vllm").partition("+")[0]) != VERSION:
        return f"plait needs vLLM {VERSION}, and {found} is installed. {INSTALL}"
    return None


def prepare(device: torch.device) -> None:
    if cause := problem():
        raise PlaitError(cause)
    os.environ.update(
        VLLM_NO_USAGE_STATS="1",
        VLLM_DO_NOT_TRACK="1",
        VLLM_HOST_IP=LOOPBACK,  # or vLLM finds its own address by way of a public one
        VLLM_LOOPBACK_IP=LOOPBACK,
        VLLM_ENABLE_V1_MULTIPROCESSING="0",
        VLLM_ALLOW_LONG_MAX_MODEL_LEN="1",  # plait has checked the context
    )
    defaults = {"VLLM_LOGGING_LEVEL": "ERROR", "VLLM_LOGGING_STREAM": "ext://sys.stderr"}
    if not world.joined():  # the ranks of a mesh have chosen their interface
        defaults |= world.LOOPBACK
    os.environ.update(defaults | {name: os.environ[name] for name in defaults.keys() & os.environ.keys()})
    vllm_plugin.device = device.type

    from vllm.platforms import current_platform

    if device.type == "cpu" and not type(current_platform).__module__.startswith("plait."):
        raise PlaitError(
            "vLLM has not taken plait's CPU platform. Start plait's engine before anything else uses vLLM, and leave "
            "VLLM_TARGET_DEVICE and VLLM_PLUGINS unset."
        )
    vllm_plugin.register()  # vLLM runs its plugins once, which may have been before plait's was switched on
