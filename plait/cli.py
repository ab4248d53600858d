"""The command line. Its options follow from the declarations in `plait.run.settings`."""

import inspect
import io
import json
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from dataclasses import MISSING
from pathlib import Path
from typing import Annotated, Any

import typer

from plait import run
from plait.errors import PlaitError
from plait.run.display import quiet_libraries
from plait.run.sampling import as_text
from plait.run.settings import EngineSettings, Setting
from plait.run.signals import Stopped
from plait.run.text import printable, summary
from plait.run.verify import VerifySettings, verify

app = typer.Typer(
    help="Train language models with GRPO, with a trainer and a sampler that agree bit for bit.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120},
)
Config = Annotated[Path | None, typer.Option(metavar="RUN.toml", help="Settings from a file. Options win over it.")]


def _with_options(settings: type[EngineSettings]) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Put an option for each setting in the place of a command's `**options`. One that is not given is None."""

    def parameter(setting: Setting) -> inspect.Parameter:
        kind: Any = list[str] if setting.kind is list else str if setting.kind is Path else setting.kind
        note = "required" if setting.default is MISSING else f"default: {setting.shown_default}"
        option = typer.Option(help=f"{setting.help}  [{note}]", metavar=setting.placeholder or None, show_default=False)
        annotation = Annotated[kind | None, option]
        return inspect.Parameter(setting.name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)

    def decorate(command: Any) -> Any:
        own = [p for p in inspect.signature(command).parameters.values() if p.kind is p.KEYWORD_ONLY]
        command.__signature__ = inspect.Signature([*map(parameter, settings.declared()), *own])
        return command

    return decorate


def _given(options: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None}


@contextmanager
def _exit_status() -> Iterator[None]:
    try:
        yield
    except PlaitError as error:
        sys.exit(f"Error: {printable(str(error))}")
    except Stopped as stop:
        sys.exit(128 + stop.number)


@app.command()
@_with_options(run.Settings)
def train(*, config: Config = None, **options: Any) -> None:
    """Train a model, or continue the run in --out."""
    with _exit_status():
        run.train(run.Settings.load(config, **_given(options)))


@app.command("eval")
@_with_options(run.EvalSettings)
def evaluate(
    *,
    config: Config = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the result as JSON, and nothing else.")] = False,
    **options: Any,
) -> None:
    """Score a model's greedy completion of every prompt, or with --eval-samples several sampled ones."""
    with _exit_status(), redirect_stdout(sys.stderr):
        result = run.evaluate(run.EvalSettings.load(config, **_given(options)))
    print(json.dumps(result) if as_json else summary(result))


@app.command()
@_with_options(run.SampleSettings)
def sample(
    *,
    config: Config = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print a line of JSON for each prompt, with ids.")] = False,
    **options: Any,
) -> None:
    """Print a model's completions of a --prompt, or of those in --data."""
    with _exit_status(), redirect_stdout(sys.stderr):
        if options["prompt"] and options["data"]:
            raise PlaitError("Give --prompt or --data, and not both.")
        records = run.sample(run.SampleSettings.load(config, **_given(options)))
    print("\n".join(json.dumps(each, default=str) for each in records) if as_json else as_text(records))


@app.command()
@_with_options(run.ServeSettings)
def serve(*, config: Config = None, **options: Any) -> None:
    """Serve rollouts from vLLM, for `plait train --engine URL`."""
    with _exit_status():
        run.serve(run.ServeSettings.load(config, **_given(options)))


@app.command()
@_with_options(run.GraphSettings)
def graph(*, config: Config = None, **options: Any) -> None:
    """Show what the compiler makes of the update and of decode, from a model's config.json alone."""
    with _exit_status():
        print(printable(run.graph(run.GraphSettings.load(config, **_given(options)))))


@app.command("verify")
@_with_options(VerifySettings)
def check(*, config: Config = None, **options: Any) -> None:
    """Compare rollout with training, and compiled gradients with the reference. Exit 0 only if all comparisons hold."""
    with _exit_status():
        holds = verify(VerifySettings.load(config, **_given(options))).holds
    sys.exit(int(not holds))


@app.command()
@_with_options(run.ProfileSettings)
def profile(*, config: Config = None, **options: Any) -> None:
    """Time a training step on made-up prompts, by phase and by kernel, and write a trace."""
    with _exit_status():
        print(printable(str(run.profile(run.ProfileSettings.load(config, **_given(options))))))


@app.command()
def report(
    folders: Annotated[list[Path], typer.Argument(metavar="RUN_DIR...", help="Run folders, finished or not.")],
    out: Annotated[Path | None, typer.Option(metavar="FILE.html", help="[default: report.html in the first]")] = None,
) -> None:
    """Write one HTML page with the curves and samples of runs, side by side."""
    with _exit_status():
        print(printable(f"Wrote {run.report(folders, out)}"))


@app.command()
def export(
    source: Annotated[Path, typer.Argument(metavar="DIR", help="A run folder, one of its checkpoints, or a model.")],
    out: Annotated[Path, typer.Option(metavar="DIR", help="A new or empty folder.")],
    merge: Annotated[bool, typer.Option("--merge", help="Add adapters to their base model's weights.")] = False,
    dtype: Annotated[str, typer.Option(metavar="float32|bfloat16|float16", help="Of the tensors.")] = "float32",
    model: Annotated[str | None, typer.Option(metavar="ID_OR_DIR", help="The run's base model, if it moved.")] = None,
) -> None:
    """Write a Hugging Face model or a PEFT adapter from a run, finished or not."""
    with _exit_status():
        print(printable(f"Wrote {run.export(source, out, merge=merge, dtype=dtype, model=model)}"))


def main() -> None:
    quiet_libraries()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # as on standard error: no text may end a run
    app(prog_name="plait")
