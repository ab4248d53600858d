"""Runs a function on several real processes, which meet through a file and talk over loopback."""

import importlib
import os
import pickle
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).parents[1]


def run(count, function, *args, timeout=1200):
    """What `function(*args)` gives on each rank. It must lie at the top of a module under tests/."""
    module = ".".join(Path(function.__code__.co_filename).relative_to(ROOT).with_suffix("").parts)
    with tempfile.TemporaryDirectory() as folder:
        (Path(folder) / "call").write_bytes(pickle.dumps((module, function.__name__, args)))
        environment = os.environ | {"OMP_NUM_THREADS": "1"}
        processes = [
            subprocess.Popen(
                [sys.executable, "-m", "tests.ranks", folder, str(rank), str(count)], cwd=ROOT, env=environment
            )
            for rank in range(count)
        ]
        try:
            assert [process.wait(timeout) for process in processes] == [0] * count
        finally:
            for process in processes:
                process.kill()
        return [pickle.loads((Path(folder) / str(rank)).read_bytes()) for rank in range(count)]


def _main(folder, rank, count):
    import torch.distributed as dist

    from plait.sharding import world

    module, name, args = pickle.loads((folder / "call").read_bytes())
    function = getattr(importlib.import_module(module), name)
    world.join(dist.FileStore(str(folder / "store")), rank, count, rank, count)
    result = function(*args)
    world.current().exchange(tuple(range(count)), None)  # none leaves while another still needs it
    (folder / str(rank)).write_bytes(pickle.dumps(result))


if __name__ == "__main__":
    _main(Path(sys.argv[1]), *map(int, sys.argv[2:]))
