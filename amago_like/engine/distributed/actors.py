"""Starts a learner's actors, replaces those that die, and stops them at the end."""

import multiprocessing
import os
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from multiprocessing.process import BaseProcess

import torch

from amago_like.engine.logging.reporting import plain_warnings
from amago_like.envs import WorkerProcesses
from amago_like.errors import ConfigError, exit_status
from amago_like.settings import handover
from amago_like.settings.gin_state import bound
from amago_like.system.hardware import available_cores
from amago_like.system.processes import RestartLimit, end_with_parent

__all__: list[str] = []

# Runs an actor, with some more gin bindings. It must be picklable.
Act = Callable[[Sequence[str]], None]
MAX_RESTARTS = 3
_STOP_SECONDS = 20.0
# What a launcher sets to make a process one of its ranks. Actors are not.
_RANK_VARIABLES = (
    "RANK",
    "LOCAL_RANK",
    "WORLD_SIZE",
    "LOCAL_WORLD_SIZE",
    "ACCELERATE_USE_CPU",
    "TORCHELASTIC_RUN_ID",
)


def _run_actor(
    act: handover.Parcel, bindings: Sequence[str], threads: int, gpu: str | None
) -> None:
    end_with_parent()
    if gpu is not None:
        os.environ["CUDA_VISIBLE_DEVICES"] = gpu
    for name in _RANK_VARIABLES:
        os.environ.pop(name, None)
    torch.set_num_threads(threads)
    with plain_warnings():
        sys.exit(exit_status(lambda: handover.unpack(act)(bindings)))


def place_actors(count: int, wanted: Sequence[int] | None, gpus: int) -> list[str | None]:
    """CUDA_VISIBLE_DEVICES for each, on a machine that shows this many GPUs. None leaves it."""
    listed = os.environ.get("CUDA_VISIBLE_DEVICES")
    names = listed.split(",")[:gpus] if listed else list(map(str, range(gpus)))
    if wanted is None:
        wanted = range(int(os.environ.get("LOCAL_WORLD_SIZE", "1")), gpus) or range(gpus)
        if not wanted or os.environ.get("ACCELERATE_USE_CPU", "").lower() == "true":
            return [None if not gpus else ""] * count
    if missing := [index for index in wanted if index >= gpus]:
        raise ConfigError(f"Experiment.actor_gpus has {missing[0]}, but there are {gpus} GPUs.")
    return [names[wanted[actor % len(wanted)]] if wanted else "" for actor in range(count)]


class ActorGroup:
    """`stopping` says that the learner has had a signal, which its actors have then had too."""

    def __init__(
        self, count: int, stopping: Callable[[], bool], gpus: Sequence[int] | None = None
    ) -> None:
        self._gpus = place_actors(count, gpus, torch.cuda.device_count()) if count else []
        self._stopping, self._threads = stopping, max(1, available_cores() // (count + 1))
        self._bindings = [
            *("Experiment.verbose = False", "Experiment.log_to_wandb = False"),
            *("Experiment.max_minutes = None", "Experiment.resume = False"),
        ]
        if "workers" not in bound(WorkerProcesses):
            self._bindings.append(f"WorkerProcesses.workers = {self._threads}")
        self._actors: list[BaseProcess] = []
        self._limits = [RestartLimit(f"Actor {index}", MAX_RESTARTS) for index in range(count)]

    def _start(self, index: int) -> BaseProcess:
        work = (self._act, self._bindings, self._threads, self._gpus[index])
        actor = multiprocessing.get_context("spawn").Process(target=_run_actor, args=work)
        actor.start()
        return actor

    @contextmanager
    def running(self, act: Act) -> Iterator[None]:
        self._act = handover.pack(act)
        try:
            self._actors.extend(map(self._start, range(len(self._limits))))
            spare = available_cores() - len(self._actors) * self._threads
            torch.set_num_threads(max(1, min(torch.get_num_threads(), spare)))
            yield
        finally:
            for actor in self._actors:
                actor.terminate()
            deadline = time.monotonic() + _STOP_SECONDS
            for actor in self._actors:
                actor.join(max(0.0, deadline - time.monotonic()))
                actor.kill()
                actor.join()

    def replace_dead(self) -> None:
        for index, actor in enumerate(self._actors):
            if not (actor.is_alive() or self._stopping()):
                self._limits[index].note_death(f"ended with exit code {actor.exitcode}")
                self._actors[index] = self._start(index)
