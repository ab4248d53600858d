"""The ops that only passes put in a graph, each defined as the chain that it replaces."""

from torch import Tensor

from plait.ops.attend import attention, from_dealt, paged_attention, to_dealt
from plait.ops.cut import truncate
from plait.ops.dense import linear, rms_norm, rope, sample, widen
from plait.ops.library import op


@op
def norm_rope(x: Tensor, weight: Tensor | None, eps: float, cos: Tensor, sin: Tensor) -> Tensor:
    """RoPE, after a norm over each head if there is a `weight`."""
    return rope(x if weight is None else rms_norm(x, weight, eps), cos, sin)


@op
def rope_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    q_weight: Tensor | None,
    k_weight: Tensor | None,
    eps: float,
    cos: Tensor,
    sin: Tensor,
    segments: Tensor,
    prefixes: Tensor,
) -> Tensor:
    """`attention` on `norm_rope` of q and of k. Its kernels give no gradient to `cos` and `sin`."""
    q, k = norm_rope(q, q_weight, eps, cos, sin), norm_rope(k, k_weight, eps, cos, sin)
    return attention(q, k, v, segments, prefixes)


@op
def paged_rope_attention(
    q: Tensor,
    keys: Tensor,
    values: Tensor,
    q_weight: Tensor | None,
    eps: float,
    cos: Tensor,
    sin: Tensor,
    segments: Tensor,
    pages: Tensor,
    first: int = 0,
    step: int = 1,
) -> Tensor:
    """`paged_attention` on `norm_rope` of q: the tokens `first`, `first + step`, ... Its kernels have no backward."""
    whole = from_dealt(norm_rope(q, q_weight, eps, cos, sin), step)
    return to_dealt(paged_attention(whole, keys, values, segments, pages), q.shape[0], first, step)


def _logits(hidden: Tensor, weight: Tensor, temperature: Tensor) -> Tensor:
    return linear(widen(hidden), widen(weight)) / temperature


def _read(logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    logprobs = logits.log_softmax(-1)
    return logprobs.gather(-1, targets), -(logprobs.exp() * logprobs).sum(-1)


def draw(logits: Tensor, uniform: Tensor) -> tuple[Tensor, Tensor]:
    logprobs = logits.log_softmax(-1)
    tokens = sample(logprobs, uniform)
    return tokens, logprobs.gather(-1, tokens[:, None])


@op
def head_logprobs(hidden: Tensor, weight: Tensor, temperature: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """The log-probabilities of targets [rows, 1], as float32 [rows, 1], and each row's entropy, [rows].

    hidden is [rows, width], weight [vocabulary, width], temperature float32 [rows, 1]. Its kernels give no
    gradient to `temperature`.
    """
    return _read(_logits(hidden, weight, temperature), targets)


@op
def head_sample(hidden: Tensor, weight: Tensor, temperature: Tensor, uniform: Tensor) -> tuple[Tensor, Tensor]:
    """Tokens [rows] drawn as in `sample`, and their log-probabilities [rows, 1], bit-equal to `head_logprobs`'."""
    return draw(_logits(hidden, weight, temperature), uniform)


@op
def cut_logprobs(
    hidden: Tensor, weight: Tensor, temperature: Tensor, cut: Tensor, targets: Tensor
) -> tuple[Tensor, Tensor]:
    """`head_logprobs` of the distribution that `truncate` leaves, given the same targets."""
    return _read(truncate(_logits(hidden, weight, temperature), cut, targets), targets)


@op
def cut_sample(
    hidden: Tensor, weight: Tensor, temperature: Tensor, cut: Tensor, uniform: Tensor
) -> tuple[Tensor, Tensor]:
    """`head_sample` from the distribution that `truncate` leaves, bit-equal to `cut_logprobs`."""
    return draw(truncate(_logits(hidden, weight, temperature), cut), uniform)
