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
from typing import Any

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
        self._supervisor = Supervisor(context, _CLOSE_SECONDS)
        self._workers: list[Server] = []
        forks = self._supervisor.forks
        # Copies that forked workers make of these tables then share one snapshot of them.
        given = within_reach_of(makers) if forks else {}
        self._tables = copy_tables(filter(is_table, given.values()))
        try:
            for index, share in enumerate(self._shares):
                own = [makers[i] for i in share]
                sent = own if forks else handover.pack(own)
                service = functools.partial(_step_envs, sent, derive_seed(seed, index))
                name, label = f"{WORKER_NAME}-{index}", f"The worker with envs {share}"
                self._workers.append(self._supervisor.serve(service, name, label, EnvError))
        except BaseException:
            self.close()
            raise
        replies = self._request([("shapes",)] * count, "start")
        self.shapes: list[EnvShape] = [shape for shapes in replies for shape in shapes]

    def attach(self) -> StepArrays:
        rows = rows_of(self.shapes)
        memory_disk = "/dev/shm" if os.access("/dev/shm", os.W_OK) else None
        # The file has no name, so a killed run leaks nothing.
        with tempfile.TemporaryFile(dir=memory_disk) as file:

            def allocate(size: int) -> mmap.mmap:
                try:
                    file.write(bytes(size))
                    file.flush()
                except OSError as error:
                    raise write_error(Path(memory_disk or tempfile.gettempdir()), error) from error
                return mmap.mmap(file.fileno(), size)

            arrays = StepArrays(self.shapes[0], rows[-1].stop, allocate)
            for worker, share in zip(self._workers, self._shares, strict=True):
                worker.send(("attach", self.shapes[0], rows[-1].stop, rows[share[0]].start))
                with suppress(ConnectionError):  # reported when the reply fails to come
                    send_handle(worker.pipe, file.fileno(), worker.pid)
            self._replies("start")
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
        self._supervisor.close()
        self._workers = []

    def _request(self, commands: Sequence[Command], kind: str) -> list[Any]:
        """Send each worker its command, and wait as long as `<kind>_timeout_seconds` allows."""
        if not self._workers:
            raise EnvError("These envs have been closed.")
        for worker, command in zip(self._workers, commands, strict=True):
            worker.send(command)
        return self._replies(kind)

    def _replies(self, kind: str) -> list[Any]:
        try:
            return [self._reply(worker, kind) for worker in self._workers]
        except BaseException:
            self.close()
            raise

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
