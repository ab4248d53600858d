"""Advantages, packing, losses and the GRPO step. All of it is pure."""

from plait.rl.advantage import advantages
from plait.rl.losses import grpo_loss, kl_estimate
from plait.rl.packing import Batch, pack
from plait.rl.state import State
from plait.rl.step import Objective, grpo_step

__all__ = ["Batch", "Objective", "State", "advantages", "grpo_loss", "grpo_step", "kl_estimate", "pack"]
