"""From settings to the meshes of the trainer and the sampler, and whether they fit the model and the devices."""

from dataclasses import replace

import torch

from plait import models, tree
from plait.errors import PlaitError
from plait.launch import launched
from plait.models.adapters import adapter_specs
from plait.models.peft_format import is_adapter
from plait.run.settings import EvalSettings, Settings
from plait.sharding import Mesh
from plait.target import Target, default_device


def meshes(settings: EvalSettings) -> tuple[Mesh, Mesh]:
    """The trainer's mesh, and the sampler's on the same ranks."""
    started, replica = launched()[1], Mesh(ep=settings.ep, cp=settings.cp, tp=settings.tp)
    mesh = replace(replica, dp=settings.dp or max(started // replica.size, 1))
    if started > 1 and mesh.size != started:
        raise PlaitError(
            f"torchrun has started {started} ranks, and {mesh} takes {mesh.size}. "
            f"Choose --tp, --cp and --ep so that their product divides {started}, and leave --dp out."
        )
    sampler = Mesh(ep=settings.rollout_ep or settings.ep, cp=settings.rollout_cp, tp=settings.rollout_tp or settings.tp)
    if mesh.size % sampler.size:
        sizes = "--rollout-tp times --rollout-cp" + " times --rollout-ep" * (sampler.ep > 1)
        raise PlaitError(f"{sizes} must divide the {mesh.size} ranks, and is {sampler.size}.")
    return mesh, replace(sampler, dp=mesh.size // sampler.size)


def check(settings: EvalSettings, model: models.Model) -> None:
    """Refuse a layout that cannot work, and name those that could. It reads no weights."""
    mesh, sampler = meshes(settings)
    if isinstance(settings, Settings) and settings.out and is_adapter(settings.model):
        raise PlaitError(
            f"{settings.model} is an adapter, and a run needs a whole model. Make one with `plait export --merge`."
        )
    for each in mesh, sampler:
        models.check_mesh(model.config, each)
    gpus = torch.cuda.device_count()
    if launched()[1] == 1 and 0 < gpus < mesh.size:
        fitting = ", ".join(
            str(Mesh(dp=gpus // tp, tp=tp)) for tp in models.tensor_splits(model.config) if gpus % tp == 0
        )
        raise PlaitError(f"{mesh} takes {mesh.size} GPUs, and this machine has {gpus}. These would fit: {fitting}.")

    needed, memory = _state_bytes(settings, model), Target.of(default_device()).memory(mesh.size)
    if needed > memory * mesh.size:
        remedy = f"{-(-needed // memory)} GPUs or more would hold it, with --dp." if gpus else "It needs more machines."
        raise PlaitError(
            f"The model's state takes {needed / mesh.size / 2**30:.1f} GiB on each rank, which has "
            f"{memory / 2**30:.1f} GiB. {remedy}"
        )


def _state_bytes(settings: EvalSettings, model: models.Model) -> int:
    """What is trained has a float32 master, a gradient and AdamW's two moments."""

    def count(specs: object) -> int:
        return sum(torch.Size(spec.shape).numel() for spec in tree.flatten(specs)[0])

    weights, size = count(models.specs(model.config)), model.dtype.itemsize
    if not isinstance(settings, Settings):
        return 4 * weights
    if settings.lora:  # the base model, and its merged copy for a rollout
        return 2 * size * weights + 16 * count(adapter_specs(model.config, settings.lora))
    return (16 + size * (settings.beta > 0)) * weights
