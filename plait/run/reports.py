"""`plait report`: what runs have logged, as one HTML page. The logs may be long, and still growing."""

import itertools
import json
import math
import os
import re
import statistics
import tomllib
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import jinja2

from plait.errors import PlaitError
from plait.run import files
from plait.run.folder import EVALS, METRICS, SAMPLES, finite

POINTS = 500  # in a curve
SAMPLE_BYTES = 48 << 20  # of the runs' samples.jsonl together. Most are ids and log-probabilities, which stay out
FEWEST_STEPS = 10  # a long run shows fewer groups of each step rather than fewer steps than this

STEP = re.compile(rb'\{"step": ?(\d+)')

Series = list[tuple[int, float]]


def report(folders: Sequence[str | Path], out: str | Path | None = None) -> Path:
    """Write the page for the runs in `folders` to `out`, by default `report.html` in the first of them."""
    runs = list(dict.fromkeys(Path(folder).resolve() for folder in folders))
    if not runs:
        raise PlaitError("A report needs at least one run folder.")
    for folder in map(Path, folders):
        if not any((folder / name).is_file() for name in ("config.toml", METRICS)):
            raise PlaitError(f"{folder} holds no run: it has no {METRICS}. A run writes that after its first step.")
    path = Path(out or Path(folders[0]) / "report.html")
    if path.suffix != ".html" or path.is_dir():
        raise PlaitError(f"--out must name an .html file, not {path}.")

    root = os.path.commonpath([run.parent for run in runs])
    data = {"runs": [{"name": str(run.relative_to(root)), **_read(run, SAMPLE_BYTES // len(runs))} for run in runs]}
    template = jinja2.Environment(loader=jinja2.PackageLoader("plait", "pages")).get_template("report.html")
    with files.replacing(path) as new:
        new.write_text(template.render(data=finite(data)), encoding="utf-8")
    return path


def _read(folder: Path, sample_bytes: int) -> dict[str, Any]:
    settings, series, damaged = _settings(folder / "config.toml"), defaultdict[str, Series](list), 0
    done = 0
    for log, prefix in (METRICS, ""), (EVALS, "eval/"):
        for _, line in _lines(folder / log):
            try:
                record = json.loads(line)
                done = max(done, step := int(record.pop("step")))
            except (ValueError, LookupError, TypeError, AttributeError):
                damaged += 1
                continue
            for key, value in record.items():
                if isinstance(value, int | float) and math.isfinite(value):
                    series[prefix + key].append((step, value))

    lines, count = _choose(folder / SAMPLES, sample_bytes)
    decode, groups = _decoder(folder, str(settings.get("model", ""))), []
    for line in lines:
        try:
            groups.append(_group(json.loads(line), decode))
        except (ValueError, LookupError, TypeError, OverflowError):
            damaged += 1
    return {
        "settings": [(name, ", ".join(map(str, x)) if isinstance(x, list) else str(x)) for name, x in settings.items()],
        "summary": {"done": done, "damaged": damaged, **_summary(series)},
        "curves": [(key, _thin(points)) for key, points in series.items()],
        "groups": groups,
        "group_count": count,
    }


def _settings(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(files.read_text(path)) if path.exists() else {}
    except ValueError as error:
        raise PlaitError(f"{path} is not valid TOML: {error}") from None


def _lines(path: Path, start: int = 0) -> Iterator[tuple[int, bytes]]:
    """Each whole line from byte `start` on, with its place. The last may still be in the writing."""
    try:
        with suppress(FileNotFoundError), path.open("rb") as file:
            file.seek(start)
            for line in itertools.takewhile(lambda line: line.endswith(b"\n"), file):
                yield start, line
                start += len(line)
    except OSError as error:
        raise PlaitError(f"Cannot read {path}: {error.strerror}.") from None


def _summary(series: dict[str, Series]) -> dict[str, Any]:
    def values(key: str) -> list[float]:
        return [value for _, value in series.get(key, [])]

    def ends(key: str) -> list[float]:
        return values(key)[:1] + values(key)[1:][-1:]

    return {
        "reward": ends("reward"),
        "held_out": ends("eval/reward"),
        "compared": sum(values("logprob_compared")),
        "mismatched": sum(values("logprob_mismatch")),
        "seconds": statistics.median(values("time/step")) if values("time/step") else None,
    }


def _thin(points: Series) -> list[list[float]]:
    """[last step, mean, lowest, highest] of each stretch of steps, so that a single spike still shows."""
    size = math.ceil(len(points) / POINTS)
    stretches = (zip(*points[start : start + size], strict=True) for start in range(0, len(points), size))
    return [
        [steps[-1], *(float(f"{of(values):.6g}") for of in (statistics.fmean, min, max))] for steps, values in stretches
    ]


def _choose(path: Path, budget: int) -> tuple[list[bytes], int]:
    """About `budget` bytes of lines, from evenly spaced steps; and how many lines there are. Only those are parsed."""
    starts: dict[int, int] = {}
    sizes = defaultdict[int, list[int]](list)
    for place, line in _lines(path):
        step = int(match[1]) if (match := STEP.match(line)) else next(reversed(starts), 0)
        starts.setdefault(step, place)
        sizes[step].append(len(line))
    total, steps = sum(map(sum, sizes.values())), list(starts)
    if total > budget:
        # A round stride, so that runs of different sizes have steps in common.
        most = max(FEWEST_STEPS, len(steps) * budget / total)
        strides = (digit * 10**power for power in itertools.count() for digit in (1, 2, 5))
        stride = next(stride for stride in strides if len(steps) / stride <= most)
        steps = [step for step in steps if step % stride == 0 or step in (steps[0], steps[-1])]
    share = min(1, budget / sum(sum(sizes[step]) for step in steps)) if steps else 1
    chosen = (itertools.islice(_lines(path, starts[step]), math.ceil(share * len(sizes[step]))) for step in steps)
    return [line for lines in chosen for _, line in lines], sum(map(len, sizes.values()))


def _decoder(folder: Path, model: str) -> Callable[[list[int]], str | None]:
    """Prompts are logged as ids. The tokenizer is the run's, or the base model's if that is on this machine."""
    from huggingface_hub import try_to_load_from_cache
    from tokenizers import Tokenizer

    places: list[Any] = [folder / "model" / "tokenizer.json", Path(model, "tokenizer.json")]
    with suppress(ValueError):  # the model is a folder, and no id
        places.append(try_to_load_from_cache(model, "tokenizer.json"))
    for place in places:
        with suppress(Exception):  # for a file that is missing or damaged, the Rust parser raises plain Exception
            tokenizer = Tokenizer.from_file(str(place))
            return lambda ids: tokenizer.decode(ids, skip_special_tokens=False)
    return lambda ids: None


def _group(record: dict[str, Any], decode: Callable[[list[int]], str | None]) -> dict[str, Any]:
    completions = [
        {
            **{key: each[key] for key in ("text", "reward", "advantage")},
            "tokens": len(each["ids"]),
            "cut": each["finish_reason"] == "length",
            "extra": json.dumps(each["extra"], ensure_ascii=False) if "extra" in each else None,
        }
        for each in record["completions"]
    ]
    prompt = {"prompt": decode(record["prompt_ids"]), "prompt_tokens": len(record["prompt_ids"])}
    return {"step": record["step"], "row": record["row"], **prompt, "completions": completions}
