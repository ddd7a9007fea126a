"""A forked copy of this process that works on a spare core."""

import gc
import multiprocessing
import sys
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from multiprocessing.connection import Connection
from typing import Generic, TypeVar

import torch

from amago_like.system.hardware import available_cores
from amago_like.system.supervisor import Supervisor

Request = TypeVar("Request")
Reply = TypeVar("Reply")
Heartbeat = Callable[[], None]
SILENT_SECONDS = 60.0
_CLOSE_SECONDS = 5.0


def has_spare_core() -> bool:
    """Return whether a fork would have a core to itself. One torch thread asks for one core."""
    forks_safely = sys.platform == "linux" and not torch.cuda.is_initialized()
    forks_safely &= not multiprocessing.current_process().daemon  # which may have no children
    return forks_safely and min(available_cores(), torch.get_num_threads()) > 1


class Fork(Generic[Request, Reply]):
    """A server that starts with this process's objects, and that is watched for hanging.

    Args:
        label: The start of its error messages.
        service: The fork enters it, and gets the function that answers requests. It is given a
            heartbeat, to call while it works.
    """

    def __init__(
        self,
        label: str,
        service: Callable[[Heartbeat], AbstractContextManager[Callable[[Request], Reply]]],
    ) -> None:
        last_beat = self._last_beat = multiprocessing.RawValue("d", time.monotonic())

        def beat() -> None:
            last_beat.value = time.monotonic()

        def open_service(_: Connection) -> AbstractContextManager[Callable[[Request], Reply]]:
            gc.freeze()  # a collection would write to, and so copy, all of the parent's objects
            torch.set_num_threads(1)  # the parent's OpenMP threads do not exist here
            return service(beat)

        self._supervisor = Supervisor("fork", _CLOSE_SECONDS)
        self._server = self._supervisor.serve(open_service, label, label)

    def send(self, request: Request) -> None:
        self._last_beat.value = time.monotonic()
        self._server.send(request)

    def reply(self, seconds: float = 0.0) -> Reply | None:
        """Return the reply, or None if it takes longer than `seconds`. Raise the fork's error."""
        return self._server.receive() if self._server.poll(seconds) else None

    @property
    def is_silent(self) -> bool:
        """Whether a minute has passed since the last request or heartbeat."""
        return time.monotonic() - self._last_beat.value > SILENT_SECONDS

    def close(self) -> None:
        self._supervisor.close()
