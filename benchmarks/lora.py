"""Trains the demo in full and with LoRA, each as a `plait train` process, and compares their peak resident memory.

Any arguments, such as `--model`, go to both runs.
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

EXAMPLES = Path(__file__).parents[1] / "examples"
ROWS = {"full": "year.toml", "lora": "year-lora.toml"}


def train(name: str, folder: Path) -> str:
    """A row of the table. The peak is that of the largest process, which is the trainer."""
    out, config = folder / name, EXAMPLES / ROWS[name]
    command = [sys.executable, "-m", "plait", "train", "--config", str(config), "--out", str(out), *sys.argv[1:]]
    process = subprocess.Popen(command, cwd=folder, stdout=sys.stderr)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"The run {name} failed.")
    before, *_, after = (json.loads(line)["reward"] for line in (out / "eval.jsonl").read_text().splitlines())
    checkpoint = sum(path.stat().st_size for path in max(out.glob("checkpoints/step-*")).iterdir())
    peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    cpu = usage.ru_utime + usage.ru_stime
    return f"{before:.0%} to {after:.0%} | {peak / 2**20:,.0f} MiB | {checkpoint / 2**20:,.0f} MiB | {cpu:.0f} s"


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run([sys.executable, EXAMPLES / "year.py", "runs/year-data"], cwd=folder, check=True)
        rows = {name: train(name, Path(folder)) for name in ROWS}
    print("| training | held-out accuracy | peak memory | checkpoint | CPU time |\n" + "| --- " * 5 + "|")
    for name, row in rows.items():
        print(f"| {name} | {row} |")


if __name__ == "__main__":
    main()
