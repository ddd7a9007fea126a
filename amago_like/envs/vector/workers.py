"""Env groups in worker processes: one pipe round trip a step, results in shared memory."""

import functools
import math
import mmap
import os
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle, send_handle
from pathlib import Path
from typing import IO, Any

import numpy as np
import torch

from amago_like.envs.ownership import WORKER_NAME, within_reach_of
from amago_like.envs.vector.group import EnvGroup, EnvShape, StepArrays, StepEvents, rows_of
from amago_like.errors import EnvError
from amago_like.settings import Positive, Size, configurable, handover
from amago_like.settings.tables import copy_tables, is_table
from amago_like.system.files import write_error
from amago_like.system.hardware import available_cores
from amago_like.system.seeding import derive_seed, seed_globals
from amago_like.system.supervisor import Server, Supervisor

__all__ = ["WorkerProcesses"]

_CLOSE_SECONDS = 3.0
# What torch says, and what CUDA itself says to other libraries.
_CUDA_IN_A_FORK = (
    "Cannot re-initialize CUDA",
    "CUDA_ERROR_NOT_INITIALIZED",
    "initialization error",
)
Command = tuple[Any, ...]  # the name of an `EnvGroup` method, then its arguments


@configurable("envs")
class WorkerProcesses:
    """Steps envs in a few processes, for `env_mode="async"`.

    Args:
        makers, seed, context: Env makers, seed and multiprocessing start method, from `Experiment`.
        workers: Worker processes; by default one for each available core. Raise it for I/O-bound
            envs; set it to `parallel_actors` for envs that need a process each.
        step_timeout_seconds: Longest that a worker may take to step its envs, or the run fails.
        start_timeout_seconds: Longest that a worker may take to build or reset them.
    """

    def __init__(
        self,
        makers: Sequence[Callable[[], Any]],
        seed: int,
        context: str | None = None,
        workers: Size | None = None,
        step_timeout_seconds: Positive = 60.0,
        start_timeout_seconds: Positive = 600.0,
    ) -> None:
        self._timeouts = {"step": step_timeout_seconds, "start": start_timeout_seconds}
        count = min(len(makers), workers or available_cores())
        self._shares = [share.tolist() for share in np.array_split(np.arange(len(makers)), count)]
        self._makers, self._seed = makers, seed
        self._workers: list[Server] = []
        self._memory: IO[bytes] | None = None
        self._start(context)
        # What forked workers have been told before their first step, in case they are replaced.
        self._first_requests: list[tuple[Sequence[Command], str]] | None = None
        if context is None and self._supervisor.forks:
            self._first_requests = []
        replies = self._request([("shapes",)] * count, "start")
        self.shapes: list[EnvShape] = [shape for shapes in replies for shape in shapes]

    def _start(self, context: str | None) -> None:
        self._supervisor = Supervisor(context, _CLOSE_SECONDS)
        forks = self._supervisor.forks
        # Copies that forked workers make of these tables then share one snapshot of them.
        given = within_reach_of(self._makers) if forks else {}
        self._tables = copy_tables(filter(is_table, given.values()))
        try:
            for index, share in enumerate(self._shares):
                own = [self._makers[i] for i in share]
                sent = own if forks else handover.pack(own)
                service = functools.partial(_step_envs, sent, derive_seed(self._seed, index))
                name, label = f"{WORKER_NAME}-{index}", f"The worker with envs {share}"
                self._workers.append(self._supervisor.serve(service, name, label, EnvError))
        except BaseException:
            self.close()
            raise

    def attach(self) -> StepArrays:
        rows = rows_of(self.shapes)
        memory_disk = "/dev/shm" if os.access("/dev/shm", os.W_OK) else None
        # The file has no name, so a killed run leaks nothing.
        self._memory = file = tempfile.TemporaryFile(dir=memory_disk)  # noqa: SIM115

        def allocate(size: int) -> mmap.mmap:
            try:
                file.write(bytes(size))
                file.flush()
            except OSError as error:
                raise write_error(Path(memory_disk or tempfile.gettempdir()), error) from error
            return mmap.mmap(file.fileno(), size)

        arrays = StepArrays(self.shapes[0], rows[-1].stop, allocate)
        starts = [rows[share[0]].start for share in self._shares]
        self._request([("attach", self.shapes[0], rows[-1].stop, row) for row in starts], "start")
        return arrays

    def reset(self, seeds: Sequence[int | None]) -> StepEvents | None:
        commands = [("reset", [seeds[i] for i in share]) for share in self._shares]
        return _merged(self._request(commands, "start"))

    def step(self) -> StepEvents | None:
        return _merged(self._request([("step",)] * len(self._workers), "step"))

    def call(self, name: str, *args: Any) -> list[Any]:
        replies = self._request([("call", name, *args)] * len(self._workers), "start")
        return [item for reply in replies for item in reply]

    def set_exploration_steps(self, steps: int) -> None:
        self._request([("set_exploration_steps", steps)] * len(self._workers), "start")

    def close(self) -> None:
        self._stop_workers()
        if self._memory is not None:
            with suppress(OSError):  # a failed write has been reported, and closing repeats it
                self._memory.close()

    def _stop_workers(self) -> None:
        self._supervisor.close()
        self._workers = []

    def _request(self, commands: Sequence[Command], kind: str) -> list[Any]:
        """Send each worker its command, and wait as long as `<kind>_timeout_seconds` allows."""
        if not self._workers:
            raise EnvError("These envs have been closed.")
        try:
            replies = self._exchange_or_respawn(commands, kind)
        except BaseException:
            self.close()
            raise
        if kind == "step":
            self._first_requests = None
        elif self._first_requests is not None:
            self._first_requests.append((commands, kind))
        return replies

    def _exchange_or_respawn(self, commands: Sequence[Command], kind: str) -> list[Any]:
        """Replace forks by fresh processes if their envs turn out to need CUDA.

        Most envs do not, and a fork starts far sooner and needs no guard in the user's script.
        """
        try:
            return self._exchange(commands, kind)
        except EnvError as error:
            if not any(sign in str(error) for sign in _CUDA_IN_A_FORK):
                raise
            if self._first_requests is None:
                advice = 'For an env that uses CUDA, set Experiment.async_env_mp_context = "spawn".'
                raise EnvError(f"{error}\n{advice}") from None
        requests, self._first_requests = self._first_requests, None
        self._stop_workers()
        self._start("spawn")
        for request in requests:
            self._exchange(*request)
        return self._exchange(commands, kind)

    def _exchange(self, commands: Sequence[Command], kind: str) -> list[Any]:
        for worker, command in zip(self._workers, commands, strict=True):
            worker.send(command)
            if command[0] == "attach":
                assert self._memory is not None
                with suppress(ConnectionError):  # reported when the reply fails to come
                    send_handle(worker.pipe, self._memory.fileno(), worker.pid)
        return [self._reply(worker, kind) for worker in self._workers]

    def _reply(self, worker: Server, kind: str) -> Any:
        timeout = self._timeouts[kind]
        # The waits are counted, not timed, so that a job can be suspended past the timeout.
        for _ in range(math.ceil(timeout) + 1):
            if worker.poll(min(1.0, timeout)):
                return worker.receive()
        raise EnvError(
            f"{worker.label} gave no answer in {timeout:g} seconds. If they are that slow, raise "
            f"WorkerProcesses.{kind}_timeout_seconds."
        )


def _merged(replies: list[StepEvents | None]) -> StepEvents | None:
    some = [events for events in replies if events]
    if not some:
        return None
    names = [name for events in some for name in events.names]
    metrics = [metric for events in some for metric in events.metrics]
    return StepEvents(names, metrics)


@contextmanager
def _step_envs(makers: Any, seed: int, pipe: Connection) -> Iterator[Callable[[Command], Any]]:
    """Build a worker's envs in its process, and yield the function that runs commands on them."""
    torch.set_num_threads(1)
    seed_globals(seed)
    unpacked = makers if isinstance(makers, list) else handover.unpack(makers)
    with closing(EnvGroup(unpacked)) as group:
        yield functools.partial(_execute, group, pipe)


def _execute(group: EnvGroup, pipe: Connection, command: Command) -> Any:
    name, *args = command
    if name == "shapes":
        return group.shapes
    if name != "attach":
        return getattr(group, name)(*args)
    shape, rows, first_row = args
    with open(recv_handle(pipe), "r+b") as file:
        arrays = StepArrays(shape, rows, lambda size: mmap.mmap(file.fileno(), size))
    group.attach(arrays, first_row)
    return None
