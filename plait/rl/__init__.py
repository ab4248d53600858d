"""Advantages, packing, losses and the GRPO step. All of it is pure."""

from plait.rl.advantage import advantages, overlong_penalty
from plait.rl.batch import Batch
from plait.rl.losses import grpo_loss, kl_estimate
from plait.rl.packing import pack
from plait.rl.ratios import mean_ratio, policy_ratio, sequence_ratio
from plait.rl.state import State
from plait.rl.step import Objective, grpo_step

__all__ = [
    "Batch",
    "Objective",
    "State",
    "advantages",
    "grpo_loss",
    "grpo_step",
    "kl_estimate",
    "mean_ratio",
    "overlong_penalty",
    "pack",
    "policy_ratio",
    "sequence_ratio",
]
