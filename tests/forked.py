"""Scripts as real processes, forked from a server that has already imported torch.

Those imports are most of what a short run costs. Nothing of amago_like is imported beforehand.
"""

import atexit
import multiprocessing
import os
import runpy
import subprocess
import sys

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["torch", "torch._dynamo", "accelerate", "gymnasium"])


def _run_script(arguments, env, cwd, log):
    os.setsid()
    with open(log, "a") as output:
        for descriptor in (1, 2):
            os.dup2(output.fileno(), descriptor)
    for stream in (sys.stdout, sys.stderr):
        stream.reconfigure(line_buffering=True)
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(env)
    sys.modules["torch"].set_num_threads(1)
    multiprocessing.set_start_method(None, force=True)
    is_module = arguments[0] == "-m"
    sys.argv = arguments[is_module:]
    sys.path.insert(0, os.getcwd() if is_module else os.path.dirname(arguments[0]))
    try:
        (runpy.run_module if is_module else runpy.run_path)(sys.argv[0], run_name="__main__")
    finally:
        atexit._run_exitfuncs()


class ForkedScript:
    """As much of `subprocess.Popen` as the tests use."""

    def __init__(self, arguments, env, cwd, log):
        self._process = _CONTEXT.Process(target=_run_script, args=(arguments, env, cwd, log))
        self._process.start()
        self.pid = self._process.pid

    @property
    def returncode(self):
        return self._process.exitcode

    def poll(self):
        return self.returncode

    def wait(self, seconds=None):
        self._process.join(seconds)
        if self.returncode is None:
            raise subprocess.TimeoutExpired(str(self.pid), seconds)

    def send_signal(self, number):
        os.kill(self.pid, number)

    def kill(self):
        self._process.kill()
