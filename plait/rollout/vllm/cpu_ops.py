"""The compiled ops that vLLM's stock CPU worker calls and its official wheel lacks, in PyTorch.

They cover what plait asks of it: causal attention, one token a step, and a temperature. `rows` maps each request of
a batch to its row in the worker's tables, and `starts` to its first token.
"""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from plait import ops


def _op(f: Callable[..., Any]) -> None:
    setattr(torch.ops._C, f.__name__, f)


def _spans(rows: Tensor, starts: Tensor) -> Iterator[tuple[int, slice]]:
    return zip(rows.tolist(), itertools.starmap(slice, itertools.pairwise(starts.tolist())), strict=False)


@_op
def init_cpu_memory_env(nodes: list[int]) -> None:
    """It would pin the whole process, trainer included, to one NUMA node."""


@_op
def gather_block_table_cpu(table: Tensor, out: Tensor, rows: Tensor, counts: Tensor, padded: int) -> None:
    out[:padded] = F.pad(table[rows], (0, 0, 0, padded - len(rows)))


@_op
def compute_slot_mapping_cpu(
    table: Tensor, slots: Tensor, rows: Tensor, starts: Tensor, positions: Tensor, page: int, enabled: bool, pad: int
) -> None:
    slots[:] = pad
    for row, span in _spans(rows, starts):
        slots[span] = table[row, positions[span] // page] * page + positions[span] % page


@_op
def prepare_prefill_inputs_cpu(
    ids: Tensor, lookahead: Tensor, rows: Tensor, starts: Tensor, history: Tensor, prompt: Tensor, computed: Tensor
) -> None:
    for row, span in _spans(rows, starts):
        if computed[row] < prompt[row]:
            ids[span] = history[row, computed[row] :][: span.stop - span.start]


@_op
def prepare_pos_seq_lens_cpu(
    rows: Tensor, starts: Tensor, computed: Tensor, positions: Tensor, lengths: Tensor
) -> None:
    lengths[:] = 0
    for i, (row, span) in enumerate(_spans(rows, starts)):
        end = lengths[i] = int(computed[row]) + span.stop - span.start
        positions[span] = torch.arange(int(computed[row]), end)


@_op
def combine_sampled_and_draft_tokens_cpu(
    ids: Tensor, rows: Tensor, last: Tensor, starts: Tensor, lengths: Tensor, prompt: Tensor, *speculation: Any
) -> Tensor:
    """Feeds each request its last token, and gives the places at which to sample."""
    for i, (row, span) in enumerate(_spans(rows, starts)):
        if lengths[i] > prompt[row]:
            ids[span.stop - 1] = last[row].item()
    return starts[1 : len(rows) + 1].long() - 1


@_op
def post_update_cpu(
    rows: Tensor,
    computed: Tensor,
    last: Tensor,
    penalties: Tensor | None,
    sampled: Tensor,
    counts: Tensor,
    rejected: Tensor,
    starts: Tensor,
    history: Tensor,
    totals: Tensor,
) -> None:
    for (row, span), count, [token] in zip(_spans(rows, starts), counts.tolist(), sampled.tolist(), strict=False):
        computed[row] += span.stop - span.start
        if count:
            last[row] = history[row, totals[row]] = token
            totals[row] += 1


@_op
def gumbel_sample_cpu(
    logits: Tensor, rows: Tensor, temperatures: Tensor, seeds: Tensor, positions: Tensor, scale: bool, *_: bool
) -> Tensor:
    temperature, keys = temperatures[rows], zip(seeds[rows].tolist(), positions.tolist(), strict=True)
    uniform = torch.tensor([np.random.default_rng(key).random() for key in keys], dtype=torch.float64)
    if scale:
        logits = logits / temperature.where(temperature > 0, 1)[:, None]
    return ops.sample(logits.float().log_softmax(-1), uniform.where(temperature > 0, -1))


@_op
def get_scheduler_metadata(*_: Any) -> Tensor:
    return torch.empty(0)


@_op
def cpu_attn_reshape_and_cache(k: Tensor, v: Tensor, keys: Tensor, values: Tensor, slots: Tensor, *_: Any) -> None:
    """`keys` and `values` are [pages, heads, page size, head size]."""
    pages, places = slots // keys.shape[2], slots % keys.shape[2]
    for cache, new in (keys, k), (values, v):
        cache[pages, :, places] = new[: len(slots)]


@_op
def cpu_attention_with_kv_cache(
    q: Tensor, keys: Tensor, values: Tensor, out: Tensor, starts: Tensor, lengths: Tensor, scale: float, *rest: Any
) -> None:
    table, counts = rest[3], starts[: len(lengths) + 1].diff()
    # All that decode go together, and each that prefills alone.
    for batch in [(counts == 1).nonzero()[:, 0], *(counts > 1).nonzero()]:
        if len(batch):
            within = torch.arange(int(counts[batch[0]]))
            tokens, positions = starts[batch, None] + within, (lengths - counts)[batch, None] + within
            pages = table[batch, : int(positions.max()) // keys.shape[2] + 1]
            k, v = (cache[pages].transpose(1, 2).flatten(2, 3) for cache in (keys, values))
            visible = torch.arange(k.shape[2]) <= positions[:, None, :, None]
            mixed = F.scaled_dot_product_attention(
                q[tokens].transpose(1, 2), k, v, visible, scale=scale, enable_gqa=True
            )
            out[tokens] = mixed.transpose(1, 2)


@_op
def prepack_moe_weight(weight: Tensor, out: Tensor, isa: str) -> None:
    out.copy_(weight)


@_op
def cpu_fused_moe(out: Tensor, x: Tensor, gate_up: Tensor, down: Tensor, *rest: Any) -> None:
    weights, chosen = rest[2:4]
    out.zero_()
    for expert in chosen.unique().tolist():
        tokens, slots = (chosen == expert).nonzero().T
        gate, up = F.linear(x[tokens], gate_up[expert]).chunk(2, -1)
        out[tokens] += F.linear(F.silu(gate) * up, down[expert]) * weights[tokens, slots, None]
