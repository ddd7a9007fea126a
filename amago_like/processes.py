"""Stop signals, for a run's main process and for its helpers."""

import multiprocessing
import os
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from amago_like.errors import RunError, warn

__all__: list[str] = []

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)


class StopRequest:
    """Turns SIGTERM and Ctrl-C into a flag. A second Ctrl-C interrupts at once."""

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
        # A launcher repeats the signal that the terminal has just sent; a person is slower.
        elif number == signal.SIGINT and time.monotonic() - self._asked_at > 1:
            raise KeyboardInterrupt

    @contextmanager
    def listening(self) -> Iterator[None]:
        self.signal = None
        in_main_thread = threading.current_thread() is threading.main_thread()
        before = {n: signal.signal(n, self._handle) for n in STOP_SIGNALS if in_main_thread}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)


class RestartLimit:
    """Lets a helper be replaced, unless it keeps dying."""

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


@contextmanager
def holding_stop_signals() -> Iterator[None]:
    """For starting helpers, which inherit the mask and so are safe until `follow_parent`."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def follow_parent(_worker_index: int = 0) -> None:
    """Set up a helper process: it leaves stop signals to its parent, and never outlives it.

    Ctrl-C and Slurm signal a whole process group, and the parent needs its helpers while it
    finishes its step and saves.
    """
    for number in STOP_SIGNALS:
        # A handler that does nothing, since an ignored signal would be inherited through exec.
        signal.signal(number, lambda *_: None)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
    end_with_parent()


def end_with_parent(cleanly: bool = False) -> None:
    """Watch for the parent's death. `cleanly` then stops this process as SIGTERM would."""
    creator = multiprocessing.parent_process()
    parent_id = os.getppid()

    def watch() -> None:
        while os.getppid() == parent_id and (creator is None or creator.is_alive()):
            time.sleep(0.25)
        os.kill(os.getpid(), signal.SIGTERM if cleanly else signal.SIGKILL)

    threading.Thread(target=watch, daemon=True).start()
