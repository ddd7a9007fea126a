"""Runs one trial of a sweep in a process of its own, which executes this module."""

import itertools
import json
import os
import queue
import sys
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

from amago_like.errors import exit_status
from amago_like.system.files import open_privately
from amago_like.system.processes import end_with_parent
from amago_like.system.redaction import find_secrets
from amago_like.system.supervisor import Supervisor

LOG, STOP = "train.log", "stop"
_POLL_SECONDS = 0.2


def run_in_process(options: dict[str, Any], threads: int, home: str, gpu: str | None = None) -> int:
    """Call `train(**options)` in a new process, and return its exit status.

    A file `STOP` in the run folder ends it cleanly, which works across machines too.
    """
    folder = Path(options["run_dir"])
    variables = os.environ | {"OMP_NUM_THREADS": str(threads)}
    if gpu is not None:
        variables["CUDA_VISIBLE_DEVICES"] = gpu
    command = [sys.executable, "-m", __spec__.name, str(os.getpid())]
    private = bool(find_secrets(options))  # a traceback in the log may quote one
    request = json.dumps(options).encode()  # not in the arguments, which any user can read
    with (
        open(folder / LOG, "a", opener=open_privately if private else None) as log,
        closing(Supervisor(grace_seconds=None)) as supervisor,
    ):
        child = supervisor.run_command(
            command, request, stdout=log, stderr=log, env=variables, cwd=home
        )
        while child.wait(_POLL_SECONDS) is None and not (folder / STOP).exists():
            pass
    status = child.wait()
    assert status is not None  # closing the supervisor has waited for it
    return status


class LocalJobs:
    """Runs up to `jobs` trials at a time on this machine, spread over its GPUs."""

    def __init__(self, jobs: int, threads: int, gpus: Sequence[str]) -> None:
        self._threads, self._home = threads, os.getcwd()
        self._free_places = queue.SimpleQueue[str | None]()
        for gpu in itertools.islice(itertools.cycle(gpus or [None]), jobs):  # type: ignore[list-item]
            self._free_places.put(gpu)

    def __call__(self, options: dict[str, Any]) -> int:
        gpu = self._free_places.get()
        try:
            return run_in_process(options, self._threads, self._home, gpu)
        finally:
            self._free_places.put(gpu)


if __name__ == "__main__":
    end_with_parent(cleanly=True)
    if os.getppid() != int(sys.argv[1]):
        sys.exit("The sweep was killed while this run was starting.")
    from amago_like.runs import train

    sys.exit(exit_status(lambda: train(**json.load(sys.stdin))))
