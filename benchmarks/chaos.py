"""Kills runs with SIGKILL at random moments, and checks that nothing finished is lost.

    python benchmarks/chaos.py --kills 100

The kills are shared among a single-process run, a learner and an actor. After each, every
visible file must be whole, no trajectory file may have gone, and a resume must get further.
"""

import argparse
import json
import multiprocessing
import os
import random
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from amago_like import load_policy
from amago_like.cli import main as amago_like_main
from amago_like.engine.run.folder import RunFolder
from amago_like.files import read_tensors
from amago_like.loading import read_trajectories

# Short epochs with a checkpoint after each, so that most kills land in or near a write.
SETTINGS = [
    "Experiment.epochs = 1e9",
    "Experiment.parallel_actors = 4",
    "Experiment.train_timesteps_per_epoch = 30",
    "Experiment.train_batches_per_epoch = 1",
    "Experiment.batch_timesteps = 50",
    "Experiment.ckpt_interval = 1",
    "Experiment.keep_checkpoints = 2",
    "Experiment.val_interval = 10",
    "Evaluator.max_episode_steps = 20",
    "DiskTrajDataset.dset_max_size = 1e9",
]


def _train(log: Path, arguments: list[str]) -> None:
    with open(log, "a") as file:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(file.fileno(), stream.fileno())
    torch.set_num_threads(1)
    sys.exit(amago_like_main(arguments))


class Victim:
    """One role in one run folder. It starts from a warm server, which saves the imports."""

    def __init__(self, run: Path, mode: str) -> None:
        self.folder, self.mode = RunFolder(run), mode
        self.log = run.with_name(f"{mode}.log")
        self.process: Any = None

    def start(self) -> None:
        arguments = ["train", "--env", "CartPole-v1", "--seed", "0", "--resume"]
        arguments += ["--run-dir", str(self.folder.path), "--mode", self.mode]
        arguments += [f"--bind={setting}" for setting in SETTINGS]
        context = multiprocessing.get_context("forkserver")
        self.process = context.Process(target=_train, args=(self.log, arguments))
        self.process.start()

    def kill(self) -> None:
        if self.process is not None:
            self.process.kill()
            self.process.join()

    def progress(self) -> int:
        if self.mode == "collect":
            return len(trajectory_files(self.folder))
        return max(self.folder.states_by_epoch(), default=-1)

    def wait_for(self, condition: Callable[[], bool]) -> None:
        deadline = time.monotonic() + 120
        while not condition():
            alive = self.process.is_alive() and time.monotonic() < deadline
            assert alive, f"The {self.mode} process got no further:\n{self.log.read_text()}"
            time.sleep(0.01)


def trajectory_files(folder: RunFolder) -> set[Path]:
    return set((folder.path / "buffer" / "fifo").glob("[!.]*"))


def audit(victim: Victim, known_files: set[Path], first_observations: set[bytes]) -> None:
    folder, files = victim.folder, trajectory_files(victim.folder)
    assert known_files <= files, f"Lost: {known_files - files}"
    for path in files - known_files:
        for trajectory in read_trajectories(path):
            first = trajectory.obs["observation"][0].tobytes()
            assert first not in first_observations, f"{path} repeats an episode."
            first_observations.add(first)
    known_files |= files
    if folder.latest.exists():
        load_policy(folder.path)
    if victim.mode != "collect":  # otherwise the learner is alive, and is pruning these
        for path in folder.ckpts.rglob("[!.]*.pt"):
            read_tensors(path)
        for line in folder.metrics.read_text().splitlines():
            json.loads(line)
    assert "Falling back" not in victim.log.read_text(), victim.log.read_text()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--folder", type=Path, help="default: a temporary one")
    flags = parser.parse_args()
    root = flags.folder or Path(tempfile.mkdtemp(prefix="chaos-"))
    root.mkdir(parents=True, exist_ok=True)
    multiprocessing.set_forkserver_preload(
        ["amago_like.api", "amago_like.methods", "accelerate", "torch._dynamo"]
    )
    rng, kills = random.Random(flags.seed), 0
    alone = [Victim(root / "alone", "both")]
    pair = [Victim(root / "pair", "learn"), Victim(root / "pair", "collect")]

    for group, count in ((alone, flags.kills // 3), (pair, flags.kills - flags.kills // 3)):
        known_files: set[Path] = set()
        first_observations: set[bytes] = set()
        try:
            for victim in group:
                victim.start()
            group[0].wait_for(lambda first=group[0]: first.progress() >= 0)
            for turn in range(count):
                victim = group[turn % len(group)]
                time.sleep(rng.uniform(0, 0.4))
                victim.kill()
                audit(victim, known_files, first_observations)
                before, kills = victim.progress(), kills + 1
                victim.start()
                # One restart in four is not waited for, so that kills also hit start-up.
                if rng.random() < 0.75 or turn >= count - len(group):
                    victim.wait_for(lambda v=victim, was=before: v.progress() > was)
        finally:
            for victim in group:
                victim.kill()
        print(f"{group[0].folder.path.name}: {count} kills, {len(known_files)} trajectory files")
    print(f"{kills} kills, every resume worked, and no finished file was lost or unreadable.")


if __name__ == "__main__":
    main()
