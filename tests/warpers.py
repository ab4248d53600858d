"""Top-k and top-p as `transformers` applies them."""

import torch


def warp(logits, cut):
    from transformers import TopKLogitsWarper, TopPLogitsWarper

    k, p = cut or (0, 1)
    logits = TopKLogitsWarper(int(k))(None, logits) if k else logits
    return TopPLogitsWarper(p)(None, logits) if p < 1 else logits


def logprobs(hf, group, completion):
    """Of the completion's tokens. One that the cut drops has -inf."""
    ids = torch.tensor([*group.prompt, *completion.ids], device=hf.device)
    logits = hf(ids[None]).logits[0, len(group.prompt) - 1 : -1] / group.sampling.temperature
    cut = group.sampling.top_k, group.sampling.top_p
    return warp(logits, cut).log_softmax(-1).gather(1, ids[len(group.prompt) :, None])[:, 0]
