"""Env groups in worker processes: one pipe round trip a step, results in shared memory."""

import math
import mmap
import multiprocessing
import os
import tempfile
import time
import traceback
from collections.abc import Callable, Sequence
from contextlib import suppress
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from multiprocessing.reduction import recv_handle, send_handle
from multiprocessing.util import Finalize
from pathlib import Path
from typing import Any

import numpy as np
import torch

from amago_like.envs.ownership import WORKER_NAME, within_reach_of
from amago_like.envs.vector.group import EnvGroup, EnvShape, StepArrays, StepEvents
from amago_like.errors import ConfigError, EnvError
from amago_like.files import write_error
from amago_like.settings import Positive, Size, configurable, handover
from amago_like.settings.tables import copy_tables, is_table
from amago_like.system.hardware import available_cores
from amago_like.system.processes import follow_parent, holding_stop_signals
from amago_like.system.seeding import derive_seed, seed_globals

__all__ = ["WorkerProcesses"]

_CLOSE_SECONDS = 3.0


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
        self._pipes: list[Connection] = []
        self._processes: list[BaseProcess] = []
        # Runs at exit too, before multiprocessing would wait for the workers.
        self._stop = Finalize(self, _stop, (self._pipes, self._processes), exitpriority=10)
        processes: Any = multiprocessing.get_context(context)
        forked = processes.get_start_method() == "fork"
        # Copies that forked workers make of these tables then share one snapshot of them.
        given = within_reach_of(makers) if forked else {}
        self._tables = copy_tables(filter(is_table, given.values()))
        try:
            for index, share in enumerate(self._shares):
                mine = [makers[i] for i in share]
                ours, theirs = processes.Pipe()
                work = (theirs, mine if forked else handover.pack(mine), derive_seed(seed, index))
                # Not a daemon, because an env may start processes of its own.
                process = processes.Process(target=_serve, args=work, name=f"{WORKER_NAME}-{index}")
                with holding_stop_signals():
                    process.start()
                theirs.close()
                self._pipes.append(ours)
                self._processes.append(process)
        except BaseException:
            self.close()
            raise
        self._shapes_by_worker: list[list[EnvShape]] = self._replies("start")
        self.shapes = [shape for shapes in self._shapes_by_worker for shape in shapes]

    def attach(self) -> StepArrays:
        rows = np.cumsum([0] + [sum(s.rows for s in shapes) for shapes in self._shapes_by_worker])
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

            arrays = StepArrays(self.shapes[0], int(rows[-1]), allocate)
            for pipe, process, first in zip(self._pipes, self._processes, rows, strict=False):
                with suppress(ConnectionError):  # reported when the reply fails to come
                    pipe.send(("attach", self.shapes[0], int(rows[-1]), int(first)))
                    send_handle(pipe, file.fileno(), process.pid)
            self._replies("start")
        return arrays

    def reset(self, seeds: Sequence[int | None]) -> StepEvents | None:
        commands = [("reset", [seeds[i] for i in share]) for share in self._shares]
        return _merged(self._request(commands, "start"))

    def step(self) -> StepEvents | None:
        return _merged(self._request([("step",)] * len(self._pipes), "step"))

    def call(self, name: str, *args: Any) -> list[Any]:
        replies = self._request([("call", name, *args)] * len(self._pipes), "start")
        return [item for reply in replies for item in reply]

    def set_exploration_steps(self, steps: int) -> None:
        self._request([("set_exploration_steps", steps)] * len(self._pipes), "start")

    def close(self) -> None:
        self._stop()

    def _request(self, commands: Sequence[tuple[Any, ...]], kind: str) -> list[Any]:
        if not self._pipes:
            raise EnvError("These envs have been closed.")
        for pipe, command in zip(self._pipes, commands, strict=True):
            with suppress(ConnectionError):  # reported when the reply fails to come
                pipe.send(command)
        return self._replies(kind)

    def _replies(self, kind: str) -> list[Any]:
        try:
            return [self._reply(index, kind) for index in range(len(self._pipes))]
        except BaseException:
            self.close()
            raise

    def _reply(self, index: int, kind: str) -> Any:
        pipe, process, share = self._pipes[index], self._processes[index], self._shares[index]
        slices_left = math.ceil(self._timeouts[kind])
        try:
            # In slices, since a dead worker's own children can hold its pipe open. They are
            # counted, not timed, so that a job can be suspended for longer than the timeout.
            while not pipe.poll(min(1.0, self._timeouts[kind])):
                if not process.is_alive():
                    raise EOFError
                if (slices_left := slices_left - 1) < 0:
                    raise EnvError(
                        f"The worker with envs {share} gave no answer in {self._timeouts[kind]:g} "
                        f"seconds. If they are that slow, raise "
                        f"WorkerProcesses.{kind}_timeout_seconds."
                    )
            error_type, value = pipe.recv()
        except (EOFError, ConnectionError):
            process.join(_CLOSE_SECONDS)
            message = f"The worker with envs {share} died with exit code {process.exitcode}."
            raise EnvError(message) from None
        if error_type is not None:
            raise error_type(value)
        return value


def _merged(replies: list[StepEvents | None]) -> StepEvents | None:
    some = [events for events in replies if events]
    if not some:
        return None
    return StepEvents(
        [n for events in some for n in events.names], [m for n in some for m in n.metrics]
    )


def _stop(pipes: list[Connection], processes: list[BaseProcess]) -> None:
    for pipe in pipes:
        with suppress(ConnectionError):  # already gone
            pipe.send(("close",))
    deadline = time.monotonic() + _CLOSE_SECONDS
    for process in processes:
        process.join(max(0.0, deadline - time.monotonic()))
        process.kill()
        process.join()
        process.close()
    for pipe in pipes:
        pipe.close()
    pipes.clear()
    processes.clear()


def _serve(pipe: Connection, makers: Any, seed: int) -> None:
    follow_parent()
    torch.set_num_threads(1)
    seed_globals(seed)
    try:
        group = EnvGroup(makers if isinstance(makers, list) else handover.unpack(makers))
        pipe.send((None, group.shapes))
        try:
            while (command := pipe.recv())[0] != "close":
                pipe.send((None, _execute(group, pipe, *command)))
        finally:
            group.close()
    except ConfigError as error:
        pipe.send((ConfigError, str(error)))
    except EnvError as error:
        pipe.send((EnvError, str(error)))
    except Exception:  # noqa: BLE001  (the parent raises it)
        with suppress(ConnectionError):  # the parent is gone, so nobody is left to tell
            pipe.send((EnvError, f"An env worker raised:\n{traceback.format_exc()}"))


def _execute(group: EnvGroup, pipe: Connection, name: str, *args: Any) -> Any:
    if name != "attach":
        return getattr(group, name)(*args)
    shape, rows, first_row = args
    with open(recv_handle(pipe), "r+b") as file:
        arrays = StepArrays(shape, rows, lambda size: mmap.mmap(file.fileno(), size))
    group.attach(arrays, first_row)
    return None
