"""Runs the benchmarks that docs/performance.md names, and writes their tables there, with hardware and versions."""

import argparse
import os
import platform
import re
import subprocess
import sys
from importlib.metadata import distributions
from pathlib import Path

ROOT = Path(__file__).parents[1]
PAGE = ROOT / "docs/performance.md"
BLOCK = r"(?s)(<!-- benchmarks\.({}) -->\n).*?(<!-- end -->)"
PACKAGES = "torch", "transformers", "trl", "vllm"


def output(*command: str) -> str:
    """What `command` prints, which is shown as it comes."""
    lines = []
    with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, text=True) as process:
        for line in process.stdout:
            print(line, end="", flush=True)
            lines.append(line)
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, command)
    return "".join(lines).strip()


def provenance() -> str:
    cpus = Path("/proc/cpuinfo").read_text() if sys.platform == "linux" else ""
    cpu = next(iter(re.findall(r"model name\s*: (.*)", cpus)), platform.machine())
    installed = {each.name: each.version for each in distributions()}
    versions = ", ".join(f"{name} {installed[name]}" for name in PACKAGES if name in installed)
    commit = subprocess.run(["git", "rev-parse", "--short", "HEAD"], cwd=ROOT, capture_output=True, text=True).stdout
    return f"*{os.cpu_count()} cores of {cpu}; {versions}; plait at `{commit.strip() or 'unknown'}`.*"


def filled(page: str, name: str, text: str) -> str:
    return re.sub(BLOCK.format(name), lambda block: f"{block[1]}{text}\n{block[3]}", page)


def main() -> None:
    known = [name for _, name, _ in re.findall(BLOCK.format(r"\w+"), PAGE.read_text(encoding="utf-8"))]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=known, default=[name for name in known if name != "gpu"])
    failed = []
    for name in parser.parse_args().only:
        source = provenance()
        try:
            tables = output(sys.executable, "-m", f"benchmarks.{name}")
        except subprocess.CalledProcessError:
            failed.append(name)
        else:
            PAGE.write_text(filled(PAGE.read_text(encoding="utf-8"), name, f"{tables}\n\n{source}"), encoding="utf-8")
    if failed:
        sys.exit(f"These failed, and their tables are as they were: {', '.join(failed)}.")


if __name__ == "__main__":
    main()
