"""The work that every side of a benchmark is given."""

import json
import random
from dataclasses import dataclass
from pathlib import Path
from typing import Any

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LARGER = "HuggingFaceTB/SmolLM2-360M-Instruct"
WORDS = ("red", "bird", "boat", "runs", "over", "cold", "hill", "and", "tree", "water", "road", "home")  # a token each


@dataclass(frozen=True)
class Workload:
    prompts: int
    group: int
    prompt_tokens: int
    new_tokens: int
    trl_rows: int  # the micro-batch in which TRL is fastest within about 4 GiB

    def check(self, metrics: dict[str, Any]) -> None:
        assert metrics["logprob_compared"] == self.prompts * self.group * self.new_tokens
        assert metrics["logprob_mismatch"] == 0 and metrics["grad_norm"] > 0


WORKLOADS = {"short": Workload(4, 8, 48, 32, trl_rows=8), "long-prompt": Workload(2, 8, 384, 32, trl_rows=2)}


def rows(workload: Workload, steps: int) -> list[dict[str, Any]]:
    """Distinct chat prompts of exactly `prompt_tokens` tokens, the template's included."""
    from transformers import AutoTokenizer

    tokenizer, rng = AutoTokenizer.from_pretrained(MODEL), random.Random(0)

    def chat(words: int) -> list[dict[str, str]]:
        return [{"role": "user", "content": " ".join(["Go on:", *rng.choices(WORDS, k=words)])}]

    def length(messages: list[dict[str, str]]) -> int:
        return len(tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"])

    prompts = [chat(workload.prompt_tokens - length(chat(0))) for _ in range(workload.prompts * steps)]
    assert {length(prompt) for prompt in prompts} == {workload.prompt_tokens}
    return [{"prompt": prompt} for prompt in prompts]


def write_rows(folder: Path, workload: Workload, steps: int) -> Path:
    (path := folder / "data.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows(workload, steps)))
    return path


def reward(completion_ids: list[list[int]], **_: Any) -> list[float]:
    """Varies within every group, so that none is skipped."""
    return [sum(ids) % 1000 / 1000 for ids in completion_ids]
