"""Times plait and its peers on one GPU, and prints Markdown tables. It downloads nothing."""

import argparse
import gc
import sys
from collections.abc import Iterable, Iterator
from contextlib import redirect_stdout
from importlib.metadata import version
from typing import Any

import torch

from benchmarks import mixture
from benchmarks.gpu import kernels, peer, steps
from benchmarks.gpu.workloads import WORKLOADS

TRL_ROWS = {"math": 16, "long-prompt": 2}  # the micro-batch in which it is fastest


def table(rows: Iterable[dict[str, Any]]) -> None:
    for i, row in enumerate(rows):
        if not i:
            print("\n| " + " | ".join(row) + " |\n" + "| --- " * len(row) + "|")
        print("| " + " | ".join(map(str, row.values())) + " |", flush=True)
        gc.collect()
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()


def trl(options: argparse.Namespace) -> Iterator[dict[str, Any]]:
    for name in (name for name in options.workloads if name in TRL_ROWS):
        with redirect_stdout(sys.stderr):
            row = peer.measure(name, TRL_ROWS[name], "liger", options.steps)
        yield row


PIECES = {
    "attention": lambda _: table(kernels.attention()),
    "head": lambda _: table(kernels.head()),
    "experts": lambda _: mixture.main([8192, 32768], 9),
    "exact": lambda o: table(steps.measure(name, "exact", o.steps, profile=o.profile) for name in o.workloads),
    "native": lambda o: table(steps.measure(name, "native", o.steps, profile=o.profile) for name in o.workloads),
    "trl": lambda options: table(trl(options)),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pieces", nargs="+", choices=PIECES, default=list(PIECES))
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--steps", type=int, default=2, help="timed steps, after the first")
    parser.add_argument("--profile", action="store_true", help="also list the kernels of a rollout and of an update")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        sys.exit("This benchmark needs a GPU.")
    print(torch.cuda.get_device_name(), "with Triton", version("triton"))
    for piece in options.pieces:
        PIECES[piece](options)


if __name__ == "__main__":
    main()
