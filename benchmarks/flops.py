"""The arithmetic that a rollout needs, from which utilisation is counted."""

from plait import models, rollout


def forward_flops(groups: list[rollout.Group], config: models.Config) -> float:
    """With each prompt once, and nothing masked or computed again. An update needs three times as many."""
    attention = 2 * config.width * config.head_size * (config.heads + config.kv_heads)
    mlp = config.width * (3 * config.top * config.expert_mlp + config.experts if config.sparse else 3 * config.mlp)
    completions = [(len(group.prompt), len(each.ids) - 1) for group in groups for each in group.completions]
    segments = [(0, len(group.prompt)) for group in groups] + completions
    rows, pairs = sum(n for _, n in segments), sum(n * (before + (n + 1) / 2) for before, n in segments)
    layer = rows * (attention + mlp) + 2 * pairs * config.heads * config.head_size
    drawn = sum(len(each.sampled) for group in groups for each in group.completions)
    return 2 * (config.layers * layer + drawn * config.width * config.vocabulary)
