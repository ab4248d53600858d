"""Training and evaluation from start to end. All that can be checked without a model is, before torch is imported."""

import functools
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

from rich.console import Console

from plait import heap
from plait.errors import PlaitError
from plait.launch import launched
from plait.run.data import Data, load_data
from plait.run.display import Display
from plait.run.folder import Folder
from plait.run.rewards import Rewards
from plait.run.sampling import SampleSettings, draw, read_prompts
from plait.run.settings import EngineSettings, EvalSettings, ServeSettings, Settings
from plait.run.signals import Signals
from plait.run.text import summary
from plait.run.tools import Tools

if TYPE_CHECKING:
    from plait.run.crew import Crew
    from plait.run.loop import Run
    from plait.run.sampler import Sampler


@dataclass(frozen=True)
class Outcome:
    model: Path  # the Hugging Face folder
    before: dict[str, Any] | None  # the evaluations, if there is `eval_data`
    after: dict[str, Any] | None


def train(settings: Settings, console: Console | None = None) -> Outcome:
    """Run, or continue, to `settings.steps`. Progress goes to `console`, by default on standard output."""
    with start(settings, console) as run:
        while run.done < settings.steps:
            run.step()
        run.finish()
        outcome = Outcome(run.folder.model, run.evaluations.get(0), run.evaluations.get(run.done))
        for when, evaluation in ("before", outcome.before), ("after", outcome.after):
            if evaluation:
                run.display.say(f"Held out, {when + ':':7} {summary(evaluation)}")
        run.display.say(f"Done after {run.done} steps. The model is in {outcome.model}")
    return outcome


@contextmanager
def start(settings: Settings, console: Console | None = None) -> Iterator["Run"]:
    """The run, to be driven by `step()` and `finish()`. However the block ends, its finished steps are saved."""
    with (
        Display(console) as display,
        ranks(settings, display) as (signals, crew),
        Rewards(settings, display.say) as rewards,
    ):
        data = _checked(settings.data, rewards)
        held_out = _checked(settings.eval_data, rewards) if settings.eval_data else None
        with Folder(settings).hold() as folder:
            folder.check(data=data.fingerprint(), eval_data=held_out.fingerprint() if held_out else None)
            with heap.growing():
                sampler = _sampler(settings, rewards, display, crew)
                from plait.run.loop import Run

                run = Run(settings, data, held_out, sampler, folder, signals)
            with closing(run):
                yield run


def evaluate(settings: EvalSettings, console: Console | None = None) -> dict[str, Any]:
    """The mean `reward` over all `count` rows, and with `eval_samples` pass@k. Progress goes to standard error."""
    display = Display(console or Console(stderr=True))
    with display, ranks(settings, display) as (_, crew), Rewards(settings, display.say) as rewards:
        data = _checked(settings.data, rewards)
        sampler = _sampler(settings, rewards, display, crew)
        from plait.run import evaluation
        from plait.run.trainer import Trainer

        prompts = sampler.encode(data)
        sampler.crew.call(Trainer.load)
        return evaluation.evaluate(sampler, prompts, SimpleNamespace(global_step=0, max_steps=0, epoch=0.0))


def sample(settings: SampleSettings, console: Console | None = None) -> list[dict[str, Any]]:
    """For each prompt, its `row`, `prompt`, `prompt_ids` and `completions`. Progress goes to standard error."""
    display = Display(console or Console(stderr=True))
    with display, ranks(settings, display) as (_, crew), closing(Tools(settings, display.say)) as tools:
        tools.check(data := read_prompts(settings))
        sampler = _sampler(settings, None, display, crew, tools)
        from plait.run.trainer import Trainer

        prompts = sampler.encode(data)
        sampler.crew.call(Trainer.load)
        return draw(settings, sampler, prompts)


def serve(settings: ServeSettings, console: Console | None = None) -> None:
    """Run a rollout server until Ctrl-C or SIGTERM."""
    with Display(console) as display, Signals(display.stop_soon):
        announce(settings, display)
        from plait.run import server

        server.serve(settings, display)


def _checked(path: Path, rewards: Rewards) -> Data:
    data = load_data(path, rewards.settings)
    rewards.check(data)
    return data


def announce(settings: EngineSettings, display: Display) -> None:
    if settings.model.startswith(("/", ".", "~")) and not Path(settings.model).is_dir():
        raise PlaitError(f"Cannot find the model's folder {settings.model}.")
    display.say(f"Loading {settings.model}")


@contextmanager
def ranks(settings: EvalSettings, display: Display) -> Iterator[tuple[Signals, Callable[[], "Crew"]]]:
    """The signals, and a function that gives the crew. Under torchrun, only the first rank ever gets past this."""
    with Signals(display.stop_soon) as signals, ExitStack() as stack:

        @functools.cache
        def crew() -> "Crew":
            from plait.run.crew import Crew

            made = Crew(settings, signals)
            stack.push(lambda kind, *_: made.close(int(kind is not None)))
            return made

        rank, size = launched()
        if size > 1:
            if rank:
                display.console = Console(quiet=True)
            crew().join()
        yield signals, crew


@heap.growing()
def _sampler(
    settings: EvalSettings,
    rewards: Rewards | None,
    display: Display,
    crew: Callable[[], "Crew"],
    tools: Tools | None = None,
) -> "Sampler":
    announce(settings, display)
    from plait.run.sampler import Sampler

    return Sampler(settings, rewards, display, crew(), tools)
