"""Every private PyTorch API that plait uses, so that a new PyTorch has one file to break."""

from torch.utils import _pytree as pytree

__all__ = ["pytree"]
