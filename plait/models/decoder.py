"""Llama, Qwen2, Qwen3 and Qwen3-MoE as one pure function of their parameters."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from plait import ops, tree
from plait.fx import scan
from plait.models.config import Config
from plait.models.params import Layer, Mixture, Params
from plait.models.projection import project
from plait.ops import Cache, Packed, Paged


@tree.node
class Sequences(tree.Ragged):
    """Packed sequences, and the tokens in them that are to be scored."""

    tokens: Tensor  # [tokens]
    layout: Packed
    rows: Tensor  # [targets]: the token from which each target is predicted
    targets: Tensor  # [targets]
    temperature: Tensor  # [targets]
    routes: Tensor | None = field(default=None, kw_only=True)  # the experts to use, as `Model.forward` takes them
    cut: Tensor | None = field(default=None, kw_only=True)  # [targets, 2] float32: top-k and top-p


@dataclass(frozen=True)
class Model:
    """A decoder that computes in `dtype`, whatever the precision of the parameters that it is given."""

    config: Config
    dtype: torch.dtype = torch.float32
    stop_tokens: frozenset[int] = frozenset()
    folder: Path | None = None  # the checkpoint that it came from

    def forward(
        self,
        params: Params[Tensor],
        tokens: Tensor,
        layout: Packed | Paged,
        cache: list[Cache] | None = None,
        routes: Tensor | None = None,
    ) -> tuple[Tensor, list[Any], list[Tensor]]:
        """The final hidden states [tokens, width], the new cache, and each router's choice [tokens, top].

        A `Paged` layout needs a `Cache` per layer. `routes` [tokens, sparse layers, top] overrule the routers,
        except where they are -1.
        """
        config = self.config
        cos, sin = ops.rotary(layout.positions, config.frequencies, config.rope_scale)

        def block(x: Tensor, inputs: tuple[Layer[Tensor], Any, Tensor | None]) -> tuple[Tensor, Any]:
            layer, past, route = self.cast(inputs[0]), *inputs[1:]

            h = ops.rms_norm(x, layer.attention_norm, config.eps)
            q, k, v = (project(h, p).unflatten(-1, (-1, config.head_size)) for p in (layer.q, layer.k, layer.v))
            if config.qk_norm:
                q, k = ops.rms_norm(q, layer.q_norm, config.eps), ops.rms_norm(k, layer.k_norm, config.eps)
            h, past = _attend(ops.rope(q, cos, sin), ops.rope(k, cos, sin), v, layout, past)
            x = x + project(h.flatten(1), layer.o, config.leaves)

            h = ops.rms_norm(x, layer.mlp_norm, config.eps)
            if layer.mixture:
                h, chosen = mix(config, layer.mixture, h, route)
                return x + h, (past, chosen)
            h = F.silu(project(h, layer.gate)) * project(h, layer.up)
            return x + project(h, layer.down, config.leaves), (past, None)

        pasts: list[Any] = cache or [None] * config.layers
        x = self.cast(F.embedding(tokens, params.embedding))
        given = _by_layer(config, routes, tokens)
        x, outs = scan(block, x, list(zip(params.layers, pasts, given, strict=True)))
        x = ops.rms_norm(x, self.cast(params.norm), config.eps)
        return x, [past for past, _ in outs], [outs[i][1] for i in config.sparse]

    def hidden(
        self, params: Params[Tensor], tokens: Tensor, layout: Packed | Paged, cache: list[Cache] | None = None
    ) -> tuple[Tensor, list[Any]]:
        return self.forward(params, tokens, layout, cache)[:2]

    def logits(self, params: Params[Tensor], hidden: Tensor) -> Tensor:
        """[rows, vocabulary], in float32 at least."""
        return ops.widen(F.linear(hidden, self.cast(params.embedding if params.head is None else params.head)))

    def distribution(
        self,
        params: Params[Tensor],
        hidden: Tensor,
        rows: Tensor,
        temperature: Tensor,
        cut: Tensor | None = None,
        targets: Tensor | None = None,
    ) -> Tensor:
        """Log-probabilities [rows, vocabulary] of the token after each of `rows`. Sampler and trainer both use it."""
        logits = self.logits(params, F.embedding(rows, hidden)) / temperature[:, None]
        return (logits if cut is None else ops.truncate(logits, cut, targets)).log_softmax(-1)

    def score(self, params: Params[Tensor], batch: Sequences) -> tuple[Tensor, Tensor]:
        """Each target's log-probability, and the entropy of the distribution that it came from: both [targets]."""
        return self.read(params, self.forward(params, batch.tokens, batch.layout, routes=batch.routes)[0], batch)

    def read(self, params: Params[Tensor], hidden: Tensor, batch: Sequences) -> tuple[Tensor, Tensor]:
        """`score`, from the hidden states."""
        logprobs = self.distribution(params, hidden, batch.rows, batch.temperature, batch.cut, batch.targets)
        targets = batch.targets.view_as(batch.rows)  # tells a trace that the two are equally long
        return logprobs.gather(-1, targets[:, None])[:, 0], -(logprobs.exp() * logprobs).sum(-1)

    def logprobs(self, params: Params[Tensor], batch: Sequences) -> Tensor:
        return self.score(params, batch)[0]

    def cast(self, params: Any) -> Any:
        return tree.map(lambda leaf: leaf.to(self.dtype), params)


def mix(config: Config, mixture: Mixture[Tensor], x: Tensor, route: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """A mixture of experts on x [tokens, width], and its router's own choice."""
    logits = ops.linear(x, mixture.router)
    chosen = ops.choose_experts(logits, config.top)
    experts = chosen if route is None else route.where(route >= 0, chosen)
    weights = ops.expert_weights(logits, experts, config.normalize_top)

    places, counts = ops.sort_slots(experts, config.experts)
    gate, up = ops.grouped_linear(ops.permute(x, places), mixture.gate_up, counts).chunk(2, -1)
    return ops.unpermute(ops.grouped_linear(F.silu(gate) * up, mixture.down, counts), places, weights), chosen


def _by_layer(config: Config, routes: Tensor | None, tokens: Tensor) -> list[Tensor | None]:
    columns = () if routes is None else routes.expand(tokens.shape[0], len(config.sparse), config.top).unbind(1)
    given = {i: column.long() for i, column in zip(config.sparse, columns, strict=False)}
    return [given.get(i) for i in range(config.layers)]


def _attend(q: Tensor, k: Tensor, v: Tensor, layout: Packed | Paged, past: Cache) -> tuple[Tensor, Cache | None]:
    if isinstance(layout, Packed):
        return ops.attention(q, k, v, layout.segments, layout.prefixes), None
    cache = Cache(ops.store(past.keys, layout.slots, k), ops.store(past.values, layout.slots, v))
    return ops.paged_attention(q, cache.keys, cache.values, layout.segments, layout.pages), cache
