"""vLLM's entry points into plait. Every vLLM process imports this, so it does nothing until plait starts an engine."""

import pkgutil

device: str | None = None  # the type of the device on which plait has started vLLM in this process


def platform() -> str | None:
    return "plait.rollout.vllm.platform.Cpu" if device == "cpu" else None


def register() -> None:
    if device is not None:
        pkgutil.resolve_name("plait.rollout.vllm.model:register")()
