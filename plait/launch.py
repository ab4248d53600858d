"""What torchrun tells a process. It imports no torch."""

import os


def launched() -> tuple[int, int]:
    """This process's rank and the number of ranks, if torchrun has started it. Other tools set RANK too."""
    return (int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])) if "LOCAL_WORLD_SIZE" in os.environ else (0, 1)
