"""`plait sample`: its settings, its prompts, and its completions as records and as text."""

# ruff: noqa: RUF009 (`declare` returns a dataclass field)

from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from plait.errors import PlaitError
from plait.run.data import Data, load_data
from plait.run.prompt_form import PromptForm
from plait.run.settings import EvalSettings, Setting, declare
from plait.run.text import printable

if TYPE_CHECKING:
    from plait.run.prompts import Prompts
    from plait.run.sampler import Sampler


@dataclass(frozen=True, kw_only=True)
class SampleSettings(EvalSettings):
    """What `plait sample` takes: all that `plait eval` does but what is about scores."""

    prompt: list[str] | None = declare("A prompt, in the place of --data. Repeat it for several.", None, metavar="TEXT")
    data: Any = declare("", None)
    reward: Any = declare("", ())
    samples: int = declare("Completions of each prompt.", 1, least=1)
    limit: int | None = declare("Take only the first N prompts.", None, unset="all", least=1)
    temperature: float = declare("The sampling temperature. 0 takes the likeliest token.", 1.0, least=0)

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.prompt and not self.data:
            raise PlaitError("Missing --prompt or --data. Give one of them.")

    @classmethod
    def declared(cls) -> list[Setting]:
        scoring, first = ("reward", "answer_", "eval_", "pass_"), ("model", "prompt", "data", "samples", "limit")
        known = {each.name: each for each in super().declared() if not each.name.startswith(scoring)}
        known["data"] = replace(next(each for each in EvalSettings.declared() if each.name == "data"), default=None)
        return [*(known.pop(name) for name in first), *known.values()]


def read_prompts(settings: SampleSettings) -> Data:
    if not settings.prompt:
        data = load_data(settings.data, settings)
    else:
        rows, form = (
            [{"prompt": each} for each in settings.prompt],
            PromptForm(system=settings.system_prompt, chat=settings.chat),
        )
        data = Data(Path("--prompt"), form, rows, [None] * len(rows))
        for i, row in enumerate(rows):
            try:
                form.check(row)
            except ValueError as error:
                raise PlaitError(f"{data.where(i)}: {error}") from None
    return replace(data, rows=data.rows[: settings.limit], lines=data.lines[: settings.limit])


def draw(settings: SampleSettings, sampler: "Sampler", prompts: "Prompts") -> list[dict[str, Any]]:
    """A record for each row, like a line of `samples.jsonl`."""
    rows, n = range(len(prompts.ids)), settings.samples
    with sampler.display.phase("sampling", n * len(rows)):
        options = {"key": settings.seed, "sampling": settings.sampling(), "on_completion": sampler.display.advance}
        groups = sampler.draw(prompts, rows, n=n, **options)
    return [
        {
            "row": row,
            "prompt": prompts.data.prompt(row),
            "prompt_ids": list(group.prompt),
            "completions": [
                {
                    "ids": each.ids,
                    "logprobs": each.logprobs,
                    "text": sampler.tokenizer.decode(each.ids),
                    "finish_reason": each.finish_reason,
                }
                for each in group.completions
            ],
        }
        for row, group in enumerate(groups)
    ]


def as_text(records: list[dict[str, Any]]) -> str:
    """A lone completion as it is. Several get a heading each, and stand under their prompts."""
    if len(records) == len(records[0]["completions"]) == 1:
        return printable(records[0]["completions"][0]["text"])
    lines = []
    for record in records:
        prompt = record["prompt"]
        lines += [f"=== row {record['row']}", prompt if isinstance(prompt, str) else prompt[-1].get("content") or ""]
        for i, each in enumerate(record["completions"]):
            lines += [f"--- completion {i}: {len(each['ids'])} tokens, {each['finish_reason']}", each["text"]]
    return printable("\n".join(lines))
