"""The settings of the algorithm: the loss, the optimizer and the shape of a step."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from plait.errors import PlaitError
from plait.run.settings.declaring import FUNCTION, Declared, declare


@dataclass(frozen=True, kw_only=True)
class LearningSettings(Declared):
    """What a step is made of, and what it does to the weights."""

    steps: int = declare("The step at which the run ends.", 100, least=1, may_change=True)
    prompts_per_step: int = declare("Prompts in a step.", 8, least=1)
    group_size: int = declare("Completions of each prompt.", 8, least=2)
    dynamic_sampling: int = declare("Sample up to N more sets of prompts, for groups whose rewards vary.", 0, least=0)
    minibatches: int = declare("Deal a step's groups out to N updates.", 1, least=1)
    iterations: int = declare("Train on a step's groups N times over.", 1, least=1)
    staleness: int = declare(
        "Let servers sample N steps ahead of the update, with older weights.", 0, least=0, most=64, may_change=True
    )
    eval_every: int | None = declare("Also evaluate --eval-data every N steps.", None, least=1, may_change=True)

    loss: str = declare(
        "dapo, grpo, dr_grpo, gspo, rloo, cispo, sapo, or your own as FILE.py:FUNC.",
        "dapo",
        metavar="LOSS",
        choices=("dapo", "grpo", "dr_grpo", "gspo", "rloo", "cispo", "sapo", FUNCTION),
    )
    scale_rewards: str | None = declare(
        "Whose deviation the advantages are divided by.",
        None,
        unset="group; none for rloo",
        choices=("group", "batch", "none"),
    )
    epsilon: float = declare("Ratios are clipped below at 1 minus this.", 0.2, least=0, most=1)
    epsilon_high: float | None = declare(
        "And above at 1 plus this. For cispo, the cap itself.", None, unset="--epsilon; 5 for cispo", least=0
    )
    sapo_temperature_pos: float = declare("SAPO's temperature for positive advantages.", 1.0, above=0)
    sapo_temperature_neg: float = declare("And for negative ones.", 1.05, above=0)
    beta: float = declare("The weight of the KL penalty against the base model.", 0.0, least=0)
    entropy_bonus: float = declare("The weight of the mean entropy, which is taken off the loss.", 0.0)
    mask_truncated: bool = declare("Do not train on completions that --max-new-tokens cuts off.", False)
    overlong_tokens: int = declare("Add a reward that falls from 0 to -1 over the last N tokens allowed.", 0, least=0)
    importance_cap: float = declare("With --numerics native, the largest weight of a token.", 3.0, least=1)

    lr: float = declare("AdamW's learning rate, at its peak.", 1e-6, least=0)
    warmup_steps: int = declare("Steps over which the rate rises from 0.", 0, least=0)
    lr_decay: str = declare("How the rate falls after that.", "constant", choices=("constant", "linear", "cosine"))
    decay_steps: int | None = declare("The step after which it has fallen to --min-lr.", None, unset="--steps", least=1)
    min_lr: float = declare("The rate at the end of the decay.", 0.0, least=0)
    weight_decay: float = declare("AdamW's weight decay.", 0.0, least=0)
    max_grad_norm: float = declare("The norm to which the gradient is clipped.", 1.0, above=0)

    def __post_init__(self) -> None:
        super().__post_init__()
        for broken, message in _rules(self):
            if broken:
                raise PlaitError(message)

    @property
    def keep_all(self) -> bool:
        """Whether a group without advantages has a gradient too."""
        return bool(self.beta or self.entropy_bonus)

    @property
    def own_loss(self) -> tuple[Path, str] | None:
        """Its file and its name."""
        file, _, name = self.loss.rpartition(":")
        return (Path(file).expanduser(), name) if file else None


def _rules(s: Any) -> list[tuple[Any, str]]:
    """What must not hold of a run's settings, and what to say if it does."""
    return [
        (s.own_loss and not s.own_loss[0].is_file(), f"Cannot find the file of the loss {s.loss}."),
        (
            s.loss == "cispo" and s.epsilon_high is not None and s.epsilon_high < 1,
            "For cispo, --epsilon-high is the largest ratio itself, so it must be at least 1.",
        ),
        (
            s.minibatches > s.prompts_per_step,
            f"A group is never split, so --minibatches must be at most --prompts-per-step, {s.prompts_per_step}.",
        ),
        (
            s.staleness and "://" not in s.engine,
            "--staleness needs servers that sample during the update. Start `plait serve`, and give --engine its URL.",
        ),
        (s.eval_every and not s.eval_data, "--eval-every needs --eval-data."),
        (
            s.mask_truncated and s.ignore_eos and not s.stop,
            "With --ignore-eos every completion is cut off, so --mask-truncated would leave none to train on.",
        ),
        (
            s.overlong_tokens > s.max_new_tokens,
            f"--overlong-tokens must be at most --max-new-tokens, {s.max_new_tokens}.",
        ),
        (
            s.lr_decay == "constant" and (s.decay_steps or s.min_lr),
            "--decay-steps and --min-lr need --lr-decay linear or cosine.",
        ),
        (s.min_lr > s.lr, f"--min-lr must be at most --lr, {s.lr}."),
        (
            s.decay_steps and s.decay_steps <= s.warmup_steps,
            f"--decay-steps counts from the start, so it must be above --warmup-steps, {s.warmup_steps}.",
        ),
        (
            s.decay_steps and s.decay_steps < s.steps and not s.min_lr,
            f"The rate would be 0 after --decay-steps {s.decay_steps}. Raise that to --steps, or give --min-lr.",
        ),
    ]
