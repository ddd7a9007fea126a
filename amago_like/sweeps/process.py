"""One run of a sweep, in a process of its own. `python -m` this is that process."""

import json
import os
import subprocess
import sys
from pathlib import Path
from typing import Any

from amago_like.errors import exit_status
from amago_like.processes import end_with_parent

__all__: list[str] = []

LOG, STOP = "train.log", "stop"
_POLL_SECONDS = 0.2


def run_in_process(options: dict[str, Any], threads: int, home: str) -> int:
    """`options` are those of `train`. Returns the exit status.

    A file `STOP` in the run folder ends it cleanly, which works across machines too.
    """
    folder = Path(options["run_dir"])
    variables = os.environ | {"OMP_NUM_THREADS": str(threads)}
    command = [sys.executable, "-m", __spec__.name, json.dumps(options)]
    with (
        open(folder / LOG, "a") as log,
        subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, env=variables, cwd=home
        ) as child,
    ):
        while not (folder / STOP).exists():
            try:
                return child.wait(_POLL_SECONDS)
            except subprocess.TimeoutExpired:
                continue
        child.terminate()
    return child.returncode


if __name__ == "__main__":
    end_with_parent(cleanly=True)
    from amago_like.runs import train

    sys.exit(exit_status(lambda: train(**json.loads(sys.argv[1]))))
