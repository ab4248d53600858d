"""Writes the demo's data into the given folder. The task is to answer with nothing but the year in a sentence."""

import json
import random
import sys
from pathlib import Path

# The held-out prompts share no name, city or year with the training prompts.
NAMES = ["Ada", "Bruno", "Chen", "Dara", "Emil", "Fatima", "Goran", "Hana", "Ivan", "Jun", "Kofi", "Lena"]
CITIES = ["Oslo", "Lima", "Cairo", "Kyoto", "Porto", "Accra", "Quito", "Perth", "Turin", "Hanoi", "Dakar", "Lyon"]
YEARS = list(range(1900, 2026))


def row(name: str, city: str, year: int) -> dict[str, object]:
    question = f"{name} moved to {city} in {year}. Output only the year."
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": question}]
    return {"prompt": messages, "answer": str(year)}


def main(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    rng = random.Random(0)
    for file, count, held_out in (("train.jsonl", 256, False), ("held-out.jsonl", 64, True)):
        pools = [[x for i, x in enumerate(pool) if (i % 3 == 0) == held_out] for pool in (NAMES, CITIES, YEARS)]
        rows = (row(*map(rng.choice, pools)) for _ in range(count))
        (folder / file).write_text("".join(json.dumps(each) + "\n" for each in rows))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
