"""Starts a learner's actors, replaces those that die, and stops them at the end."""

import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager

import torch

from amago_like.engine.logging.reporting import plain_warnings
from amago_like.envs import WorkerProcesses
from amago_like.errors import ConfigError, exit_status
from amago_like.settings import handover
from amago_like.settings.gin_state import bound
from amago_like.system.devices import launched_for_cpu, visible_gpus
from amago_like.system.hardware import available_cores
from amago_like.system.processes import end_with_parent
from amago_like.system.supervisor import Child, RestartLimit, Supervisor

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
    if gpu == "":  # though its learner may have asked for a GPU
        bindings = [*bindings, "Experiment.device = 'cpu'"]
    for name in _RANK_VARIABLES:
        os.environ.pop(name, None)
    torch.set_num_threads(threads)
    with plain_warnings():
        sys.exit(exit_status(lambda: handover.unpack(act)(bindings)))


def place_actors(count: int, wanted: Sequence[int] | None, gpus: int) -> list[str | None]:
    """Return each actor's CUDA_VISIBLE_DEVICES, given the number of GPUs. None leaves it as is."""
    names = visible_gpus(gpus)
    if wanted is None:
        wanted = range(int(os.environ.get("LOCAL_WORLD_SIZE", "1")), gpus) or range(gpus)
        if not wanted or launched_for_cpu():
            return [None if not gpus else ""] * count
    if missing := [index for index in wanted if index >= gpus]:
        raise ConfigError(f"Experiment.actor_gpus has {missing[0]}, but there are {gpus} GPUs.")
    return [names[wanted[actor % len(wanted)]] if wanted else "" for actor in range(count)]


class ActorGroup:
    """The actors of `--actors`.

    Args:
        stopping: Tells whether the learner has had a stop signal. Its actors have then had one
            too, and are not replaced.
    """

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
        self._actors: list[Child] = []
        self._limits = [RestartLimit(f"Actor {index}", MAX_RESTARTS) for index in range(count)]

    def _start(self, index: int) -> Child:
        arguments = (self._act, self._bindings, self._threads, self._gpus[index])
        return self._supervisor.run(_run_actor, *arguments)

    @contextmanager
    def running(self, act: Act) -> Iterator[None]:
        self._act = handover.pack(act)
        with closing(Supervisor("spawn", _STOP_SECONDS)) as self._supervisor:
            self._actors = [self._start(index) for index in range(len(self._limits))]
            spare = available_cores() - len(self._actors) * self._threads
            torch.set_num_threads(max(1, min(torch.get_num_threads(), spare)))
            yield

    def replace_dead(self) -> None:
        for index, actor in enumerate(self._actors):
            exit_code = actor.wait()
            if exit_code is not None and not self._stopping():
                self._limits[index].note_death(f"ended with exit code {exit_code}")
                self._actors[index] = self._start(index)
