"""One run of a sweep, in a process of its own. `python -m` this is that process."""

import json
import os
import subprocess
import sys
from pathlib import Path
from typing import Any

from amago_like.errors import exit_status
from amago_like.files import open_privately
from amago_like.redaction import find_secrets
from amago_like.system.processes import end_with_parent

LOG, STOP = "train.log", "stop"
_POLL_SECONDS = 0.2


def run_in_process(options: dict[str, Any], threads: int, home: str) -> int:
    """`options` are those of `train`. Returns the exit status.

    A file `STOP` in the run folder ends it cleanly, which works across machines too.
    """
    folder = Path(options["run_dir"])
    variables = os.environ | {"OMP_NUM_THREADS": str(threads)}
    command = [sys.executable, "-m", __spec__.name, str(os.getpid())]
    private = bool(find_secrets(options))  # a traceback in the log may quote one
    with (
        open(folder / LOG, "a", opener=open_privately if private else None) as log,
        subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=log, stderr=log, env=variables, cwd=home
        ) as child,
    ):
        assert child.stdin is not None
        with child.stdin as pipe:  # any user of the machine can read a process's arguments
            pipe.write(json.dumps(options).encode())
        while not (folder / STOP).exists():
            try:
                return child.wait(_POLL_SECONDS)
            except subprocess.TimeoutExpired:
                continue
        child.terminate()
    return child.returncode


if __name__ == "__main__":
    end_with_parent(cleanly=True)
    if os.getppid() != int(sys.argv[1]):
        sys.exit("The sweep was killed while this run was starting.")
    from amago_like.runs import train

    sys.exit(exit_status(lambda: train(**json.load(sys.stdin))))
