"""What a step's routers did: how evenly they loaded the experts, and how often they disagreed with the rollout's."""

import torch
from torch import Tensor

from plait.models import Sequences


def count(chosen: list[Tensor], batch: Sequences, experts: int) -> dict[str, Tensor]:
    """Sums over a micro-batch, for the routers' own choices: [tokens, top] for each sparse layer."""
    own, segments = torch.stack(chosen, 1), batch.layout.segments
    real = torch.arange(batch.tokens.shape[0], device=own.device) < (segments[:, 0] + segments[:, 1]).max()
    used, sums = own, {}
    if batch.routes is not None:
        routes = batch.routes.expand_as(own)
        known = routes[:, :, 0] >= 0
        used = routes.where(known[:, :, None], own)
        differs = (own[:, :, :, None] != used[:, :, None, :]).all(-1).any(-1)  # whatever the order of the slots
        sums = {"routing_compared": known.sum(), "routing_mismatch": differs.sum()}
    places = used + experts * torch.arange(len(chosen), device=own.device)[:, None]
    ones = real[:, None, None].expand_as(own).long()
    rows = own.new_zeros(len(chosen) * experts).index_add(0, places.flatten(), ones.flatten())
    return sums | {"expert_rows": rows.view(len(chosen), experts)}


def summarize(metrics: dict[str, Tensor]) -> dict[str, Tensor]:
    """`metrics` with scalars in place of the whole step's rows for each layer and expert."""
    metrics = dict(metrics)
    if (rows := metrics.pop("expert_rows", None)) is not None:
        metrics["experts/max_load"] = (rows.amax(1) * rows.shape[1] / rows.sum(1).clamp(min=1)).mean()
        metrics["experts/idle"] = (rows == 0).float().mean()
    return metrics
