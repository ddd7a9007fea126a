"""A forked copy of this process that answers requests, one at a time."""

import functools
import gc
import multiprocessing
import os
import signal
import sys
import time
import traceback
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from multiprocessing.connection import Connection
from multiprocessing.util import Finalize
from typing import Generic, TypeVar

import torch

from amago_like.errors import ConfigError, RunError
from amago_like.system.hardware import available_cores
from amago_like.system.processes import Terminated, follow_parent, holding_stop_signals

__all__: list[str] = []

Request = TypeVar("Request")
Answer = TypeVar("Answer")
Pulse = Callable[[], None]
_CLOSE_SECONDS = 5.0
_READY = "ready"
SILENT_SECONDS = 60.0


def has_spare_core() -> bool:
    """One that a fork can use. Whoever limits torch to one thread wants the run on one core."""
    forks_safely = sys.platform == "linux" and not torch.cuda.is_initialized()
    forks_safely &= not multiprocessing.current_process().daemon  # which may have no children
    return forks_safely and min(available_cores(), torch.get_num_threads()) > 1


def portable(error: Exception, name: str) -> Exception:
    """The error as another process can raise it. Not every exception survives a pipe."""
    if isinstance(error, ConfigError | RunError):
        return type(error)(str(error))
    return RunError(f"{name} raised:\n{''.join(traceback.format_exception(error))}")


class ForkDiedError(RunError):
    """It ended without an error of Python's, as after a crash or a kill."""


class Fork(Generic[Request, Answer]):
    """It starts with all that this process has, and shares the memory that neither one changes.

    Args:
        name: Begins its error messages.
        serving: Is entered in the copy, and gives the function that answers there. It is passed a
            function to call as a sign of life.
    """

    def __init__(
        self,
        name: str,
        serving: Callable[[Pulse], AbstractContextManager[Callable[[Request], Answer]]],
    ) -> None:
        context = multiprocessing.get_context("fork")
        self._name, (self._pipe, theirs) = name, context.Pipe()
        self._is_ready, self._unsent = False, list[Request]()
        self._pulse_at = pulse_at = context.RawValue("d", time.monotonic())
        own = functools.partial(serving, lambda: setattr(pulse_at, "value", time.monotonic()))
        # Not a daemon, because envs may have processes of their own.
        self._process = context.Process(target=_serve, args=(theirs, own, name), name=name)
        with holding_stop_signals():
            self._process.start()
        theirs.close()
        # It runs at exit too, before multiprocessing would wait for the copy.
        self.close = Finalize(self, _stop, (self._pipe, self._process), exitpriority=10)

    def ask(self, request: Request) -> None:
        """Only after the last answer has been taken."""
        self._pulse_at.value = time.monotonic()
        if not self._is_ready:  # sending would block for as long as its start does
            self._unsent.append(request)
            return
        with suppress(ConnectionError):  # reported when the answer fails to come
            self._pipe.send(request)

    @property
    def is_silent(self) -> bool:
        """It has shown no sign of life for a minute since it was asked."""
        return time.monotonic() - self._pulse_at.value > SILENT_SECONDS

    def answer(self, seconds: float = 0.0) -> Answer | None:
        """None if it has not come within that time. An error of the copy is raised here."""
        try:
            was_alive = self._process.is_alive()  # its own children can hold a dead one's pipe open
            if not self._pipe.poll(seconds):
                if was_alive:
                    return None
                raise EOFError
            answer = self._pipe.recv()
        except (EOFError, OSError):
            self._process.join(_CLOSE_SECONDS)
            code = self._process.exitcode
            raise ForkDiedError(f"{self._name} died with exit code {code}.") from None
        if isinstance(answer, Exception):
            raise answer
        if not self._is_ready:
            self._is_ready = True
            while self._unsent:
                self.ask(self._unsent.pop())
            return None
        return answer


def _stop(pipe: Connection, process: multiprocessing.process.BaseProcess) -> None:
    if process.is_alive() and process.pid is not None:
        os.kill(process.pid, signal.SIGUSR2)
    process.join(_CLOSE_SECONDS)
    process.kill()
    process.join()
    process.close()
    pipe.close()


def _leave(*_: object) -> None:
    raise Terminated


def _serve(
    pipe: Connection,
    serving: Callable[[], AbstractContextManager[Callable[[Request], Answer]]],
    name: str,
) -> None:
    signal.signal(signal.SIGUSR2, _leave)  # so that `serving` closes its envs
    follow_parent()
    gc.freeze()  # a collection would write to, and so copy, every page of the parent's objects
    torch.set_num_threads(1)  # the parent's OpenMP threads are not here to be waited for
    try:
        with serving() as answer:
            pipe.send(_READY)
            while True:
                pipe.send(answer(pipe.recv()))
    except Exception as error:  # noqa: BLE001  (the parent raises it)
        with suppress(ConnectionError):  # the parent is gone, so nobody is left to tell
            pipe.send(portable(error, name))
