"""Strikes runs at random moments, and checks that each resumes and that nothing is lost or left.

    python benchmarks/chaos.py --faults 1000

The faults are SIGKILL to one process, SIGTERM to all, and a disk that takes no more. They are
shared among the cases below. After each, every visible file must be whole, only the oldest
trajectories may have gone, no checkpoint or best score may go back, and no process or shared
memory may remain. It needs Linux.
"""

import argparse
import json
import multiprocessing
import os
import random
import resource
import signal
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import psutil

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))  # for the tests' tiny presets

from amago_like import load_policy
from amago_like.cli import main as amago_like_main
from amago_like.engine.run.folder import RunFolder
from amago_like.loading import read_trajectories
from amago_like.loading.formats import writer_and_time
from amago_like.system.files import read_tensors
from tests.methods.presets import METHODS
from tests.support import TINY, two_ranks

BUFFER_SIZE = 160
# Short epochs with a checkpoint after each, so that most faults land in or near a write.
SETTINGS = (
    *("Experiment.epochs = 1e9", "Experiment.keep_checkpoints = 2"),
    *("Experiment.val_interval = 4", "Experiment.log_interval = 20"),
    f"DiskTrajDataset.dset_max_size = {BUFFER_SIZE}",
)
ASYNC = ("Experiment.env_mode = 'async'", "WorkerProcesses.workers = 2")
FAULTS = ("SIGKILL", "SIGTERM", "full disk")


class Case(NamedTuple):
    bindings: Sequence[str] = ()
    modes: Sequence[str] = ("both",)
    ranks: int = 1


CASES = {
    "second core": Case(),
    "async envs": Case((*ASYNC, "Speedups.second_core = False")),
    "learner and actor": Case(ASYNC, ("learn", "collect")),
    "two ranks": Case(ranks=2),
    **{name: Case(METHODS[name]) for name in ("ppo", "dreamer", "dagger", "video")},
}


def _train(log: Path, arguments: list[str], variables: dict[str, object]) -> None:
    os.setsid()
    os.environ.update({name: str(value) for name, value in variables.items()})
    multiprocessing.set_start_method("fork", force=True)
    with open(log, "a") as file:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(file.fileno(), stream.fileno())
    sys.exit(amago_like_main(arguments))


def shared_inodes_of(pid: int) -> set[int]:
    """Return the files of /dev/shm that a process maps. Other programs keep files there too."""
    with suppress(FileNotFoundError, ProcessLookupError):
        mappings = Path(f"/proc/{pid}/maps").read_text().splitlines()
        return {int(line.split()[4]) for line in mappings if " /dev/shm/" in line}
    return set()


class Job:
    """One role in one run folder. Its ranks start from a warm server, which saves the imports."""

    def __init__(self, folder: RunFolder, case: Case, mode: str) -> None:
        self.folder, self.case, self.mode = folder, case, mode
        self.log = folder.path.with_name(f"{folder.path.name} {mode}.log")
        self.ranks: list[Any] = []
        self.shared_inodes: set[int] = set()

    def start(self) -> None:
        arguments = ["train", "--config", str(TINY), "--seed", "0", "--resume"]
        arguments += ["--run-dir", str(self.folder.path), "--mode", self.mode]
        arguments += [f"--bind={setting}" for setting in (*SETTINGS, *self.case.bindings)]
        own = {"GLOO_SOCKET_IFNAME": "lo", "XDG_CACHE_HOME": self.folder.path.parent / "cache"}
        context = multiprocessing.get_context("forkserver")
        self.log.write_text("")
        self.ranks = [
            context.Process(target=_train, args=(self.log, arguments, own | variables))
            for variables in (two_ranks() if self.case.ranks == 2 else [{}])
        ]
        for rank in self.ranks:
            rank.start()

    def family(self) -> list[psutil.Process]:
        leaders, found = {rank.pid for rank in self.ranks}, []
        for process in psutil.process_iter():
            with suppress(psutil.NoSuchProcess, ProcessLookupError):
                is_ours = process.pid in leaders or os.getsid(process.pid) in leaders
                if is_ours and process.status() != psutil.STATUS_ZOMBIE:
                    found.append(process)
        return found

    def strike(self, fault: str, rng: random.Random, has_joined: bool) -> None:
        targets = self.family()
        self.shared_inodes = {inode for one in targets for inode in shared_inodes_of(one.pid)}
        if fault == "SIGKILL":  # until ranks have met, it is their launcher that ends the others
            ranks = [rng.choice(self.ranks)] if has_joined else self.ranks
            targets = [one for one in targets if one.pid in {rank.pid for rank in ranks}]
        for process in targets:
            with suppress(psutil.NoSuchProcess):
                if fault == "full disk":  # the kernel fails a write part-way, as a full disk does
                    process.rlimit(resource.RLIMIT_FSIZE, 2 * (rng.randrange(200),))
                else:
                    process.send_signal(signal.Signals[fault])
        self.wait_for(lambda: not self.family(), f"is still there after {fault}", alive=False)
        for rank in self.ranks:
            rank.join()
            assert rank.exitcode != 0, f"Status 0 after {fault}:\n{self.log.read_text()}"

    def kill(self) -> None:
        for process in self.family():
            with suppress(psutil.NoSuchProcess):
                process.kill()

    def progress(self) -> float:
        if self.mode == "collect":
            return max((writer_and_time(p.name)[1] for p in files_of(self.folder)), default=-1)
        return max(self.folder.states_by_epoch(), default=-1)

    def wait_for(self, condition: Callable[[], bool], problem: str, alive: bool = True) -> None:
        deadline = time.monotonic() + 120
        while not condition():
            is_well = not alive or all(rank.is_alive() for rank in self.ranks)
            assert is_well and time.monotonic() < deadline, (
                f"{self.log.stem} {problem}:\n{self.log.read_text()}"
            )
            time.sleep(0.02)


def files_of(folder: RunFolder) -> set[Path]:
    return set((folder.path / "buffer" / "fifo").glob("[!.]*"))


class Audit:
    def __init__(self, folder: RunFolder) -> None:
        self.folder, self.sizes = folder, dict[Path, int]()
        self.epoch, self.best, self.evicted = -1, -float("inf"), 0

    def after_fault(self, job: Job) -> None:
        if job.mode != "collect":  # otherwise the learner is alive, and is pruning
            self._check_trajectories()
            self._check_checkpoints()
        if self.folder.latest.exists():
            load_policy(self.folder.path)
        assert "Falling back" not in job.log.read_text(), job.log.read_text()
        left = [one.name for one in os.scandir("/dev/shm") if one.inode() in job.shared_inodes]
        assert not left, f"Shared memory is left: {left}"

    def _check_trajectories(self) -> None:
        files = files_of(self.folder)
        gone = self.sizes.keys() - files
        self.sizes = {path: self.sizes.get(path) or len(read_trajectories(path)) for path in files}
        for path in gone:
            writer, time_written = writer_and_time(path.name)
            kept = (writer_and_time(one.name) for one in files)
            assert all(w != writer or t > time_written for w, t in kept), f"Lost: {path}"
            assert sum(self.sizes.values()) >= BUFFER_SIZE * 0.8, f"Evicted too soon: {path}"
        self.evicted += len(gone)

    def _check_checkpoints(self) -> None:
        folder = self.folder
        for path in folder.ckpts.rglob("[!.]*.pt"):
            read_tensors(path)
        for line in folder.metrics.read_text().split("\n")[:-1]:  # a full disk may cut the last
            json.loads(line)
        epoch, best = max(folder.states_by_epoch()), self.best
        if (state := folder.best / "state.pt").exists():
            best = read_tensors(state)["parts"]["progress"]["best_score"]
        else:
            assert best == -float("inf"), "The best checkpoint has gone."
        assert epoch >= self.epoch and best >= self.best, "A checkpoint has gone back."
        self.epoch, self.best = epoch, best


def run_case(folder: RunFolder, case: Case, count: int, rng: random.Random) -> str:
    jobs, audit = [Job(folder, case, mode) for mode in case.modes], Audit(folder)
    faults, is_under_way = Counter[str](), dict.fromkeys(jobs, True)
    try:
        for job in jobs:
            job.start()
        jobs[0].wait_for(lambda: jobs[0].progress() >= 0, "never saved")
        for turn in range(count):
            job = jobs[turn % len(jobs)]
            fault = rng.choice(FAULTS) if is_under_way[job] else "SIGKILL"
            time.sleep(rng.uniform(0, 0.4))
            job.strike(fault, rng, is_under_way[job])
            audit.after_fault(job)
            faults[fault] += 1
            before = job.progress()
            job.start()
            # One restart in four is not waited for, so that kills also hit start-up.
            is_under_way[job] = rng.random() < 0.75 or turn >= count - len(jobs)
            if is_under_way[job]:
                job.wait_for(lambda job=job, was=before: job.progress() > was, "got no further")
    finally:
        for job in jobs:
            job.kill()
    return f"{dict(sorted(faults.items()))}, to epoch {audit.epoch}; {audit.evicted} files evicted"


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--faults", "--kills", type=int, default=300)
    parser.add_argument("--cases", nargs="+", choices=list(CASES), default=list(CASES))
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--folder", type=Path, help="default: a temporary one")
    flags = parser.parse_args()
    root = flags.folder or Path(tempfile.mkdtemp(prefix="chaos-"))
    root.mkdir(parents=True, exist_ok=True)
    multiprocessing.set_forkserver_preload(
        ["amago_like.runs", "amago_like.methods", "accelerate", "torch._dynamo", "tests.support"]
    )
    rng = random.Random(flags.seed)
    for number, name in enumerate(flags.cases):
        count = len(range(number, flags.faults, len(flags.cases)))
        print(f"{name}: {run_case(RunFolder(root / name), CASES[name], count, rng)}", flush=True)
    print(f"{flags.faults} faults, every resume worked, and nothing was lost or left.")


if __name__ == "__main__":
    main()
