"""Checks that a run costs no more as it gets older, or as its buffer grows.

python benchmarks/endurance.py soak --minutes 20    memory and open files, with eviction
python benchmarks/endurance.py buffer               20,000 trajectories against 200,000
"""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil

from amago_like import Experiment, load_config
from amago_like.hindsight import Trajectory
from amago_like.loading import DiskTrajDataset, TrajectoryWriter


def soak(folder: Path, minutes: float) -> None:
    settings = ["DiskTrajDataset.dset_max_size = 300", "Experiment.env_mode = 'async'"]
    settings += ["Experiment.ckpt_interval = '20 seconds'", "Experiment.verbose = False"]
    command = [sys.executable, "-m", "amago_like", "train", "--env=CartPole-v1", "--seed=0"]
    command += [f"--run-dir={folder}", f"--max-minutes={minutes}"]
    run = psutil.Popen([*command, *(f"--bind={setting}" for setting in settings)])
    print("minute, memory of the process and its workers (MB), open files, files in the buffer")
    for tenth in range(1, 11):
        time.sleep(6 * minutes)
        family = [run, *run.children(recursive=True)]
        memory_mb = sum(process.memory_info().rss for process in family) / 1e6
        open_files = sum(process.num_fds() for process in family)
        buffer_files = len(list(folder.glob("buffer/fifo/*")))
        print(
            f"{tenth * minutes / 10:6.1f} {memory_mb:8.1f} {open_files:4} {buffer_files:4}",
            flush=True,
        )
    if run.wait():
        raise subprocess.CalledProcessError(run.returncode, command)


def full_experiment(folder: Path, size: int) -> Experiment:
    """Its buffer is full, in files of 500 episodes, so each epoch evicts."""
    episode = Trajectory(
        {"observation": np.ones((21, 4), np.float32)}, np.ones((21, 3), np.float32)
    )
    dataset = DiskTrajDataset(folder, str(size), dset_max_size=size)
    with TrajectoryWriter(dataset.fifo_path, flush_seconds=0) as writer:
        for _ in range(size // 500):
            writer.write([episode] * 500)
    options = {"val_interval": None, "ckpt_interval": None, "verbose": False, "seed": 0}
    run = Experiment(str(size), folder, dataset=dataset, make_train_env="CartPole-v1", **options)
    run.start()
    return run


def buffer(folder: Path) -> None:
    load_config("popgym")
    runs = [full_experiment(folder, size) for size in (20_000, 200_000)]
    spans: dict[str, list[list[float]]] = {"batch": [[], []], "epoch boundary": [[], []]}
    for _ in range(100):  # in turn, so that both see the same noise
        for index, run in enumerate(runs):
            run.interact(run.train_envs, run.train_timesteps_per_epoch)
            start = time.process_time()
            # All that lies between acting and the first update, or follows the last one.
            run.train_envs.save_finished_trajs()
            run.data.on_end_of_collection(run)
            loader = run.init_dloaders()
            run.write_latest_policy()
            middle = time.process_time()
            batches = sum(1 for _ in loader)
            spans["epoch boundary"][index].append(middle - start)
            spans["batch"][index].append((time.process_time() - middle) / batches)
    for name, by_size in spans.items():
        small, large = (1000 * statistics.fmean(seconds[1:]) for seconds in by_size)
        print(f"{name}: {small:.3f} ms, then {large:.3f} ms: {large / small:.2f} times as much")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("check", choices=["soak", "buffer"])
    parser.add_argument("--minutes", type=float, default=20)
    flags = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        if flags.check == "soak":
            soak(Path(folder), flags.minutes)
        else:
            buffer(Path(folder))


if __name__ == "__main__":
    main()
