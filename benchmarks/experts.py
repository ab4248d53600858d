"""Times a mixture of experts, and prints a Markdown table: one layer beside `transformers`, or the dispatch."""

import argparse

import torch

from benchmarks import dispatch, mixture


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["layer", "dispatch"])
    tokens = [8192, 32768] if torch.cuda.is_available() else [256, 2048]
    parser.add_argument("--tokens", nargs="+", type=int, default=tokens, help="for the layer")
    parser.add_argument("--repeats", type=int, default=3, help="timed runs of each side")
    options = parser.parse_args()
    if options.what == "layer":
        mixture.main(options.tokens, options.repeats)
    else:
        dispatch.main(options.repeats)


if __name__ == "__main__":
    main()
