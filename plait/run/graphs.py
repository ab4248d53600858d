"""`plait graph`: a run's two programs, lowered from the model's config alone."""

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from plait.errors import PlaitError
from plait.run import files
from plait.run.inspection import GraphSettings

if TYPE_CHECKING:
    from plait.fx import Lowered

PAGE = "graph.html"
STALE = ("[0-9][0-9]-*.txt", "[0-9][0-9]-*.diff", "inductor/*.py")  # other settings give other files


def graph(settings: GraphSettings) -> str:
    """Write the page and the text files to `settings.out`, and return the summary."""
    out = settings.out
    with files.writing(out):
        if out.exists() and not (out / PAGE).is_file() and (not out.is_dir() or any(out.iterdir())):
            raise PlaitError(f"{out} holds something other than graphs. Choose another --out.")

    from plait.fx import page
    from plait.fx.generated import why_not
    from plait.run.programs import lower_both

    functions, summaries, texts = [], [], dict[Path, str]()
    for lowered, caption in lower_both(settings):
        refusal = why_not(lowered.program)
        code = lowered.inductor() if settings.inductor and not refusal else {}
        functions.append(page.describe(lowered, code, caption))
        texts |= {Path(lowered.name, name): text for name, text in _files(lowered, code) if text}
        summaries.append(lowered.summary().replace("\n", f"\n{caption}\n", 1))
    summary = "\n\n\n".join(summaries)

    with files.writing(out):
        out.mkdir(parents=True, exist_ok=True)
        (out / PAGE).write_text(page.render(Path(settings.model).absolute().name, functions), encoding="utf-8")
        for stale in [path for each in functions for name in STALE for path in (out / each["name"]).glob(name)]:
            stale.unlink()
        for path, text in {**texts, Path("summary.txt"): summary + "\n"}.items():
            (out / path).parent.mkdir(parents=True, exist_ok=True)
            (out / path).write_text(text, encoding="utf-8")
    hint = refusal or ("" if settings.inductor else "--inductor adds Inductor's code.")
    return f"{summary}\n\nWrote {out / PAGE}, and the same as text beside it. {hint}".rstrip()


def _files(lowered: "Lowered", code: dict[str, str]) -> Iterator[tuple[str, str]]:
    for i, stage in enumerate(lowered.stages):
        yield f"{i:02}-{stage}.txt", lowered.text(stage)
        yield f"{i:02}-{stage}.diff", lowered.diff(stage)
    yield "final.txt", lowered.text()
    yield "backward.txt", lowered.backward()
    yield from ((f"inductor/{part}.py", text) for part, text in code.items())
