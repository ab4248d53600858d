"""Top-k and top-p. A row's *cut* is the pair (k, p); its *floor* is the lowest logit that the cut keeps."""

import torch
from torch import Tensor

from plait.ops.library import op

NO_CUT = (0.0, 1.0)
DROPPED = -1e30  # finite, so that its share of an entropy is 0 and not NaN


@op
def truncate(logits: Tensor, cut: Tensor, targets: Tensor | None = None) -> Tensor:
    """logits [rows, vocabulary], with those below their row's floor `DROPPED`. cut is [rows, 2].

    The k highest stay, or all if k is 0. Of those, the fewest stay that hold the share p of their mass. Equal logits
    stay or go together. A row's one of `targets` [rows] always stays, so its log-probability is finite even under
    other weights than drew it.
    """
    (k, p), ranked = cut.view(logits.shape[0], 2).double().split(1, 1), logits.detach().sort(descending=True).values
    words = torch.arange(logits.shape[1], device=logits.device)
    top = ranked >= ranked.gather(1, k.where(k > 0, len(words)).clamp(max=len(words)).long() - 1)
    mass = (ranked.double() - ranked[:, :1]).exp().where(top, 0)
    needed = (mass.cumsum(1) - mass < p * mass.sum(1, keepdim=True)) | (p >= 1) | (words == 0)
    dropped = logits < ranked.where(top & needed, torch.inf).amin(1, keepdim=True)
    if targets is not None:
        dropped = dropped & (words != targets.view(logits.shape[0], 1))
    return logits.masked_fill(dropped, DROPPED)
