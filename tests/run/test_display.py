import io
import logging

from rich.console import Console

from plait.run.display import Display


def terminal():
    return Console(
        file=io.StringIO(), force_terminal=True, force_interactive=True, width=200, _environ={"TERM": "xterm"}
    )


def finish(display, step, seconds):
    times = {"time/step": seconds, "time/rollout": 1.0, "time/reward": 0.0, "time/update": 2.0}
    rest = {"reward": 0.5, "grad_norm": None, "completions/mean_length": 3, "logprob_mismatch": 0}
    display.finish_step({"step": step, "tokens_per_second": 1234, **times, **rest})


def compile_something():
    for compiling in True, False:
        logging.getLogger("plait.fx").info("...", extra={"compiling": compiling})


def test_plain_output_announces_compiling_and_leaves_it_out_of_the_time_left():
    with Display(Console(file=(file := io.StringIO()), force_terminal=False)) as display:
        display.steps = 22
        with display.phase("update"):
            compile_something()
            compile_something()
        finish(display, 1, 60.0)
        finish(display, 2, 3.0)
    announcement, first, second = file.getvalue().splitlines()
    assert announcement.startswith("Compiling") and "left" not in first
    assert second.endswith("1,234 tokens/s  (rollout 1.0s  reward 0.0s  update 2.0s)  0:01:00 left")


def test_a_terminal_shows_the_phase_and_that_it_is_compiling():
    console = terminal()
    with Display(console) as display, display.phase("rollout", 8):
        display.advance()
        logging.getLogger("plait.fx").info("...", extra={"compiling": True})
        display.say("a line, which redraws the live view")
    assert "rollout 1/8" in console.file.getvalue() and "Compiling" in console.file.getvalue()


def test_users_text_is_neither_markup_nor_terminal_escapes():
    console = terminal()
    Display(console).say("[red]x[/bold] :smile: \x1b[2J\x9b1m \ud83d")
    assert console.file.getvalue() == "[red]x[/bold] :smile: \\x1b[2J\\x9b1m \\ud83d\n"
