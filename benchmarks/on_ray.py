"""Trains both methods with --ray local, with and without killing a worker, and prints the costs.

python benchmarks/on_ray.py
"""

import json
import statistics
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

TO_THE_SCORE = ("--target-score=0.95", "--max-minutes=10")
# AMAGO's own size of agent, for the cost of larger weights. It is not trained to any score.
LARGE = ("--config=amago", "--env=CartPole-v1", "--bind=Experiment.epochs = 8")
LARGE += ("--bind=Experiment.train_timesteps_per_epoch = 50", "--bind=Experiment.env_mode = 'sync'")
LARGE += ("--bind=Experiment.train_batches_per_epoch = 1",)
KILL_AFTER_EPOCHS = 3


def ray_rows(folder: Path) -> list[dict[str, float]]:
    path = folder / "metrics.jsonl"
    lines = path.read_text().split("\n")[:-1] if path.exists() else []
    return [row for row in map(json.loads, lines) if row.get("ray/Trajectories")]


def kill_a_worker(run: psutil.Popen, folder: Path) -> None:
    while len(ray_rows(folder)) < KILL_AFTER_EPOCHS and run.poll() is None:
        time.sleep(0.05)
    for process in run.children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            if "ray::RolloutWorker" in " ".join(process.cmdline()):
                process.kill()
                return


def measure(folder: Path, flags: tuple[str, ...], kill: bool) -> None:
    command = [sys.executable, "-m", "amago_like", "train", "--ray=local", "--seed=0", *flags]
    start = time.monotonic()
    run = psutil.Popen([*command, f"--run-dir={folder}", "--bind=Experiment.verbose = False"])
    if kill:
        kill_a_worker(run, folder)
    if run.wait():
        sys.exit(f"{flags[0]} failed.")
    rows = ray_rows(folder)

    def median(key: str, per: str | None = None) -> float:
        return statistics.median(r[f"ray/{key}"] / (r[f"ray/{per}"] if per else 1) for r in rows)

    print(
        f"{flags[0]}: {rows[-1]['ray/Workers Replaced']:g} workers replaced; "
        f"{time.monotonic() - start:.0f} s for the whole command\n"
        f"  weights: {median('Weights (bytes)'):,.0f} bytes, "
        f"{1e3 * median('Sending Weights (seconds)'):.2f} ms to send, "
        f"{1e3 * median('Loading Weights (seconds)'):.2f} ms to load\n"
        f"  a trajectory: {median('Trajectories (bytes)', 'Trajectories'):,.0f} bytes, "
        f"{1e3 * median('Receiving Trajectories (seconds)', 'Trajectories'):.3f} ms to receive; "
        f"{median('Trajectories'):g} in a collection",
        flush=True,
    )


def main() -> None:
    runs = [
        ((f"--config={config}", *TO_THE_SCORE), kill)
        for config in ("ppo_popgym", "popgym_repeat_previous")
        for kill in (False, True)
    ]
    for flags, kill in [*runs, (LARGE, False)]:
        with tempfile.TemporaryDirectory() as folder:
            measure(Path(folder), flags, kill)


if __name__ == "__main__":
    main()
