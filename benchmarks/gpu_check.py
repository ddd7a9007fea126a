"""Checks and times everything that needs a GPU, in under ten minutes.

    python benchmarks/gpu_check.py [--release DIR] [--out DIR]

It times updates and collecting eagerly, graphed, and in the release that DIR holds
(`git archive b911b09 | tar -x -C DIR`). It trains one task to its score, and runs the GPU tests.
Each part has a time limit and a log of its own, so that one failure costs no other part's figures.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
COMMAND = ("-m", "amago_like")
CASES = ("collect-default", "update-default", "dreamer-1M")
GRAPHED = ("--bind", 'include "gpu.gin"')
TASK = ("--env", "amago_like.envs.builtin.recall:SymbolRecall", "--target-score", "0.95")


def run(name: str, seconds: float, out: Path, *arguments: str, home: Path = ROOT) -> str | None:
    """Its standard output, or None if it failed or ran out of time."""
    start, printed = time.monotonic(), out / f"{name}.out"
    with open(printed, "w") as stdout, open(out / f"{name}.err", "w") as stderr:
        paths = os.pathsep.join([str(home), os.environ.get("PYTHONPATH", "")])
        child = subprocess.Popen(
            [sys.executable, *arguments],
            cwd=home,
            env=os.environ | {"PYTHONPATH": paths},
            stdout=stdout,
            stderr=stderr,
            start_new_session=True,
        )
        try:
            fate = f"exit status {child.wait(seconds)}"
        except subprocess.TimeoutExpired:
            os.killpg(child.pid, signal.SIGKILL)
            fate = "out of time"
    print(f"{name}: {fate} after {time.monotonic() - start:.0f} s", flush=True)
    return printed.read_text() if child.returncode == 0 else None


def print_rates(reports: dict[str, dict]) -> None:
    print(f"\n| Case | {' | '.join(reports)} |\n" + "|---" * (1 + len(reports)) + "|")
    bare = (f"{one['yardsticks']['bare CartPole frames/s']:,.0f}" for one in reports.values())
    print(f"| bare CartPole, frames/s | {' | '.join(bare)} |")
    cases = {name: row["unit"] for one in reports.values() for name, row in one["cases"].items()}
    for case, unit in cases.items():
        rows = [one["cases"].get(case) for one in reports.values()]
        cells = [f"{row['rate']:,.1f}" if row else "" for row in rows]
        print(f"| `{case}`, {unit} | {' | '.join(cells)} |")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--release", type=Path, metavar="DIR")
    parser.add_argument("--out", type=Path, default=Path("runs/gpu-check"), metavar="DIR")
    flags = parser.parse_args()
    out = flags.out.resolve() / time.strftime("%Y%m%d-%H%M%S")
    out.mkdir(parents=True)
    bench = (*COMMAND, "bench", "--json", *CASES)
    timed = {
        "graphed": run("graphed", 110, out, *bench, "recipe", *GRAPHED),
        "eager": run("eager", 100, out, *bench, "recipe"),
    }
    if flags.release:
        timed["release"] = run("release", 80, out, *bench, home=flags.release.resolve())
    place = ("--run-dir", str(out / "run"), "--max-minutes", "0.75")
    trained = run("task", 60, out, *COMMAND, "train", "--config", "gpu", *TASK, *place)
    tests = ("-m", "pytest", "-q", "-n", "8", "-m", "gpu or graphs")
    passed = run("tests", 230, out, *tests)

    print_rates({name: json.loads(text[text.index("{") :]) for name, text in timed.items() if text})
    reached = False
    if trained is not None:
        summary = json.loads((out / "run" / "summary.json").read_text())
        reached = summary["stopped_by"] == "target_score"
        print(f"\nOn {summary['device']}: {summary['score']} in {summary['wall_seconds']:.0f} s.")
    print(*(out / "tests.out").read_text().splitlines()[-15:], f"The logs are in {out}.", sep="\n")
    sys.exit(not (reached and passed and all(timed.values())))


if __name__ == "__main__":
    main()
