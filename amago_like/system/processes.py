"""How a run's main process and its children respond to Ctrl-C and SIGTERM."""

import math
import multiprocessing
import os
import signal
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)
_REPEAT_SECONDS = 1.0  # a launcher repeats the signal that its group just had; people are slower
_GRACE_SECONDS = 5.0


class Terminated(SystemExit):
    """Ends the process because of a signal, as opposed to an env that calls `sys.exit`."""


class StopRequest:
    """Turns SIGTERM and Ctrl-C into a flag. A second signal stops at once."""

    def __init__(self) -> None:
        self.signal: signal.Signals | None = None
        self._asked_at = 0.0

    def __bool__(self) -> bool:
        return self.signal is not None

    def _handle(self, number: int, _: object) -> None:
        if self.signal is None:
            self.signal, self._asked_at = signal.Signals(number), time.monotonic()
            with suppress(OSError):  # Ctrl-C also ends a `tee` that reads our output
                os.write(2, b"\nStopping cleanly.\n")
        elif time.monotonic() - self._asked_at > _REPEAT_SECONDS:
            raise KeyboardInterrupt if number == signal.SIGINT else Terminated(143)

    @contextmanager
    def listening(self) -> Iterator[None]:
        self.signal = None
        with ExitStack() as stack:
            if threading.current_thread() is threading.main_thread():
                for number in STOP_SIGNALS:
                    stack.callback(signal.signal, number, signal.signal(number, self._handle))
                stack.enter_context(_exiting_if_stuck())
            yield


@contextmanager
def _exiting_if_stuck() -> Iterator[None]:
    """Exit on a second signal even if an env hangs in C, where Python's handlers never run."""
    ours, theirs = socket.socketpair()
    theirs.setblocking(False)

    def watch() -> None:
        first_at = math.inf
        with ours:
            for (number,) in iter(lambda: ours.recv(1), b""):  # until the block ends
                if number not in STOP_SIGNALS:
                    continue
                first_at = min(first_at, time.monotonic())
                is_repeat = time.monotonic() - first_at > _REPEAT_SECONDS
                if is_repeat and not over.wait(_GRACE_SECONDS):
                    os._exit(128 + number)

    with theirs:
        # An event loop, as in a notebook, has that descriptor, and its process is not ours to end.
        if (before := signal.set_wakeup_fd(theirs.fileno())) != -1:
            signal.set_wakeup_fd(before)
        over = threading.Event()
        threading.Thread(target=watch, daemon=True).start()
        try:
            yield
        finally:
            signal.set_wakeup_fd(before)
            over.set()
            theirs.shutdown(socket.SHUT_WR)  # forks hold copies of it, so closing is not enough


# A signal to a fork, an env's own too, must not pass for one to this process.
os.register_at_fork(after_in_child=lambda: signal.set_wakeup_fd(-1))


@contextmanager
def holding_stop_signals() -> Iterator[None]:
    """Block stop signals while a child starts. It inherits the mask until `follow_parent`."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def follow_parent(_worker_index: int = 0) -> None:
    """Set up a child process, so that it leaves stop signals to its parent, and never outlives it.

    Ctrl-C and Slurm signal a whole process group, and the parent needs its children while it
    finishes its step and saves.
    """
    for number in STOP_SIGNALS:
        # A handler that does nothing, since an ignored signal would be inherited through exec.
        signal.signal(number, lambda *_: None)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
    end_with_parent()


def end_with_parent(cleanly: bool = False) -> None:
    """Kill this process when its parent dies. With `cleanly`, send it SIGTERM instead."""
    creator = multiprocessing.parent_process()
    parent_id = os.getppid()

    def watch() -> None:
        while os.getppid() == parent_id and (creator is None or creator.is_alive()):
            time.sleep(0.25)
        os.kill(os.getpid(), signal.SIGTERM if cleanly else signal.SIGKILL)

    threading.Thread(target=watch, daemon=True).start()
