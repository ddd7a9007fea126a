"""This checkout beside a release, taking turns on a machine that does nothing else.

    git archive --prefix=release/ b911b09 | tar -x -C /tmp
    python benchmarks/release_race.py scores /tmp/release     the whole command's time to a score
    python benchmarks/release_race.py rates /tmp/release      the cases of `amago-like bench`

Both get every core and their own defaults. Figures are medians over the rounds, and a round of
`scores` is a seed. Memory is the most that a command's processes held together (PSS).
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

ROOT = Path(__file__).resolve().parent.parent
TARGETS = {
    "popgym-RepeatPreviousMedium-v0": 0.95,
    "popgym-CountRecallEasy-v0": 0.9,
    "CartPole-v1": 475,
    "Pendulum-v1": -200,
}
CASES = ("collect", "update", "load", "context-2048", "dreamer")
Row = dict[str, Any]


def start(home: Path, *arguments: object) -> psutil.Popen:
    command = [sys.executable, "-m", "amago_like", *map(str, arguments)]
    variables = os.environ | {"PYTHONPATH": str(home)}
    return psutil.Popen(command, cwd=home, env=variables, stdout=subprocess.PIPE, text=True)


def memory_mb(process: psutil.Process) -> float:
    with suppress(psutil.NoSuchProcess):
        family = [process, *process.children(recursive=True)]
        return sum(one.memory_full_info().pss for one in family) / 1e6
    return 0.0


def time_to_score(home: Path, env: str, seed: int) -> Row:
    with tempfile.TemporaryDirectory() as folder:
        began, peak = time.monotonic(), 0.0
        limits = (f"--target-score={TARGETS[env]}", "--max-minutes", 5)
        child = start(home, "train", "--env", env, "--seed", seed, "--run-dir", folder, *limits)
        while child.returncode is None:
            try:
                child.communicate(timeout=2)
            except subprocess.TimeoutExpired:
                peak = max(peak, memory_mb(child))
        seconds, summary = time.monotonic() - began, Path(folder, "summary.json").read_text()
    kept = {key: json.loads(summary)[key] for key in ("score", "gradient_steps", "stopped_by")}
    return {"name": env, "value": round(seconds, 1), "memory_mb": round(peak), **kept}


def rates(home: Path) -> Iterator[Row]:
    printed = start(home, "bench", "--json", *CASES).communicate()[0]
    for name, row in json.loads(printed[printed.index("{") :])["cases"].items():
        yield {"name": name, "value": row["rate"], "memory_mb": round(row["peak_memory_mb"])}


def print_table(rows: list[Row], lower_is_better: bool) -> None:
    print("| | Release | Now | Times as fast | MB, release | MB, now |\n" + "|---" * 6 + "|")
    ratios = []
    for name in dict.fromkeys(row["name"] for row in rows):
        old, new, old_mb, new_mb = (
            statistics.median(r[key] for r in rows if (r["name"], r["side"]) == (name, side))
            for key in ("value", "memory_mb")
            for side in ("release", "now")
        )
        ratios.append(old / new if lower_is_better else new / old)
        print(f"| {name} | {old:.5g} | {new:.5g} | {ratios[-1]:.2f} | {old_mb} | {new_mb} |")
    print(f"The geometric mean is {statistics.geometric_mean(ratios):.2f}.")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("race", choices=["scores", "rates"])
    parser.add_argument("release", type=Path, help="a folder that holds its files")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--folder", type=Path, default=Path("runs/benchmarks"))
    flags = parser.parse_args()
    if not (flags.release / "amago_like").is_dir():  # or this checkout would race itself
        parser.error(f"{flags.release} has no folder amago_like")
    homes, rows = {"release": flags.release.resolve(), "now": ROOT}, []
    flags.folder.mkdir(parents=True, exist_ok=True)
    with open(flags.folder / f"release_{flags.race}.jsonl", "w") as file:
        for number in range(flags.rounds):
            for env in TARGETS if flags.race == "scores" else [None]:
                for side, home in homes.items():
                    for row in [time_to_score(home, env, number)] if env else rates(home):
                        rows.append(row | {"side": side, "round": number})
                        print(json.dumps(rows[-1]), file=file, flush=True)
    print_table(rows, lower_is_better=flags.race == "scores")


if __name__ == "__main__":
    main()
