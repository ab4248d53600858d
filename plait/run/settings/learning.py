"""The settings of the algorithm: the loss, the optimizer and the shape of a step."""

from dataclasses import dataclass

from plait.run.settings.declaring import Declared, declare


@dataclass(frozen=True, kw_only=True)
class LearningSettings(Declared):
    """What a step is made of, and what it does to the weights."""

    steps: int = declare("The step at which the run ends.", 100, least=1, may_change=True)
    prompts_per_step: int = declare("Prompts in a step.", 8, least=1)
    group_size: int = declare("Completions of each prompt.", 8, least=2)
    loss: str = declare("Average over the step's tokens, or per completion first.", "dapo", choices=("dapo", "grpo"))
    beta: float = declare("The weight of the KL penalty against the base model.", 0.0, least=0)
    importance_cap: float = declare("With --numerics native, the largest weight of a token.", 3.0, least=1)
    lr: float = declare("AdamW's learning rate.", 1e-6, least=0)
    weight_decay: float = declare("AdamW's weight decay.", 0.0, least=0)
    max_grad_norm: float = declare("The norm to which the gradient is clipped.", 1.0, above=0)
