"""Starts child processes, talks to them, and makes sure that they stop.

Env workers, the second core, a learner's actors and the runs of a sweep all start here.
"""

import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from multiprocessing.util import Finalize
from typing import Any

from amago_like.errors import ConfigError, RunError, warn
from amago_like.system.processes import Terminated, follow_parent, holding_stop_signals

Service = Callable[[Connection], AbstractContextManager[Callable[[Any], Any]]]
"""A server enters this with its end of the pipe, and gets the function that answers requests."""

_EXIT_CODE_SECONDS = 3.0  # how long a process may outlive its end of the pipe
_REPEAT_SECONDS = 0.05


class Child:
    """A child process, which stops cleanly on `stop_signal`."""

    stop_signal = signal.SIGTERM

    def __init__(self, process: BaseProcess | subprocess.Popen) -> None:
        assert process.pid is not None
        self._process, self.pid = process, process.pid

    def wait(self, seconds: float | None = 0.0) -> int | None:
        """Return the exit code, or None if the process is still running after `seconds`."""
        if isinstance(self._process, BaseProcess):
            self._process.join(seconds)
            return self._process.exitcode
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(seconds)
        return self._process.returncode

    def ask_to_stop(self) -> None:
        if self.wait() is None:
            os.kill(self.pid, self.stop_signal)

    def kill(self) -> None:
        self._process.kill()
        self.wait(None)


class Server(Child):
    """A child process that answers requests, one at a time.

    It leaves Ctrl-C and SIGTERM to its parent, which still needs it while it saves.
    """

    stop_signal = signal.SIGUSR2

    def __init__(
        self, process: BaseProcess, pipe: Connection, label: str, error_type: type[RunError]
    ) -> None:
        super().__init__(process)
        self.pipe, self.label, self._error_type = pipe, label, error_type
        self._has_exited = False

    def send(self, request: object) -> None:
        with suppress(ConnectionError):  # `receive` reports the death, with its exit code
            self.pipe.send(request)

    def poll(self, seconds: float = 0.0) -> bool:
        """Wait up to `seconds` until there is a reply or a death for `receive` to report."""
        if self.pipe.poll(seconds):
            return True
        # A dead server's own children can hold its pipe open, so the process is checked too.
        self._has_exited = self.wait() is not None
        return self._has_exited

    def receive(self) -> Any:
        """Return the reply that `poll` found, or raise the server's error."""
        try:
            if self._has_exited and not self.pipe.poll():
                raise EOFError
            reply = self.pipe.recv()
        except (EOFError, OSError):
            code = self.wait(_EXIT_CODE_SECONDS)
            raise self._error_type(f"{self.label} died with exit code {code}.") from None
        if isinstance(reply, Exception):
            raise reply
        return reply

    def kill(self) -> None:
        super().kill()
        self.pipe.close()


class Supervisor:
    """Owns a group of child processes.

    Args:
        context: The start method of `multiprocessing`. None is the platform's.
        grace_seconds: How long children may take to stop before they are killed. None waits.

    Attributes:
        close: Stops every child. It also runs when this object is collected, and at exit.
    """

    def __init__(self, context: str | None = None, grace_seconds: float | None = 5.0) -> None:
        self._context: Any = multiprocessing.get_context(context)
        self._children: list[Child] = []
        # With a priority, it runs before `multiprocessing` would wait for the children at exit.
        self.close = Finalize(self, _stop, (self._children, grace_seconds), exitpriority=10)

    @property
    def forks(self) -> bool:
        return self._context.get_start_method() == "fork"

    def run(self, function: Callable[..., object], *args: object) -> Child:
        """Call a function in a child process."""
        process = self._context.Process(target=function, args=args)
        process.start()
        self._children.append(child := Child(process))
        return child

    def run_command(self, command: list[str], stdin: bytes, **popen_options: Any) -> Child:
        """Run a program with `stdin` as its input."""
        process = subprocess.Popen(command, stdin=subprocess.PIPE, **popen_options)
        self._children.append(child := Child(process))
        assert process.stdin is not None
        with process.stdin as pipe:
            pipe.write(stdin)
        return child

    def serve(
        self, service: Service, name: str, label: str, error_type: type[RunError] = RunError
    ) -> Server:
        """Start a server. Its errors begin with `label`, and its process is called `name`."""
        ours, theirs = self._context.Pipe()
        arguments = (theirs, service, label, error_type)
        # It is not a daemon, because an env may start processes of its own.
        process = self._context.Process(target=_serve, args=arguments, name=name)
        with holding_stop_signals():
            process.start()
            self._children.append(server := Server(process, ours, label, error_type))
        theirs.close()
        return server


def _stop(children: list[Child], grace_seconds: float | None) -> None:
    for child in children:
        child.ask_to_stop()
    deadline = None if grace_seconds is None else time.monotonic() + grace_seconds
    for child in children:
        child.wait(None if deadline is None else max(0.0, deadline - time.monotonic()))
        child.kill()
    children.clear()


def _serve(pipe: Connection, service: Service, label: str, error_type: type[RunError]) -> None:
    def leave(*_: object) -> None:
        raise Terminated  # unwinding the stack lets the service close its envs

    def leave_again(swallowed: Any) -> None:
        """Python cannot raise out of a finalizer, so a signal that lands in one is repeated."""
        if isinstance(swallowed.exc_value, Terminated):
            threading.Timer(_REPEAT_SECONDS, os.kill, (os.getpid(), Server.stop_signal)).start()
        else:
            sys.__unraisablehook__(swallowed)

    signal.signal(Server.stop_signal, leave)
    sys.unraisablehook = leave_again
    follow_parent()
    try:
        # Reading comes first, so that a service that hangs as it starts cannot block the sender.
        request = pipe.recv()
        with service(pipe) as answer:
            while True:
                pipe.send(answer(request))
                request = pipe.recv()
    except Exception as error:  # noqa: BLE001  (the parent raises it)
        with suppress(ConnectionError):  # the parent is gone, so nobody is left to tell
            pipe.send(picklable_error(error, label, error_type))
    finally:
        signal.signal(Server.stop_signal, signal.SIG_IGN)  # there is nothing left to unwind


def picklable_error(error: Exception, label: str, error_type: type[RunError]) -> Exception:
    """Return an error that survives a pipe. An unexpected one keeps its traceback, as text."""
    if isinstance(error, ConfigError | RunError):
        return type(error)(str(error))
    return error_type(f"{label} raised:\n{''.join(traceback.format_exception(error))}")


class RestartLimit:
    """Counts the deaths of a worker that is being replaced, and raises if there are too many."""

    def __init__(self, name: str, max_restarts: int, window_seconds: float = 600.0) -> None:
        self._name, self._max_restarts, self._window_seconds = name, max_restarts, window_seconds
        self._deaths: list[float] = []

    def note_recovery(self) -> None:
        self._deaths.clear()

    def note_death(self, fate: str) -> None:
        now = time.monotonic()
        recent = [when for when in self._deaths if now - when < self._window_seconds]
        self._deaths = [*recent, now]
        if len(recent) >= self._max_restarts:
            raise RunError(f"{self._name} {fate}, after {self._max_restarts} restarts.")
        warn(f"{self._name} {fate}, and is being replaced.")
