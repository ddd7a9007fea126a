"""A rollout worker: an `Experiment` that only collects, and keeps nothing on its disk."""

import math
import tempfile
import time
from collections import Counter
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from amago_like.cluster.connection import hide_other_gpus, scratch_folder
from amago_like.engine.distributed.exchange import LearnerStatus
from amago_like.envs import WorkerProcesses
from amago_like.envs.vector.histories import Histories
from amago_like.loading.formats.shard import Shard
from amago_like.loading.replay.writer import MemoryWriter
from amago_like.settings import gin_state, handover
from amago_like.settings.config_files import bind

__all__: list[str] = []


class Weights(NamedTuple):
    """As arrays, which the object store shares between the workers of a node without copying."""

    arrays: dict[str, np.ndarray]
    status: LearnerStatus


class Collection(NamedTuple):
    """What one epoch of one worker gave."""

    shard: Shard | None
    histories: Histories
    frames: Counter[str]
    weights_version: int
    loading_seconds: float
    logged: dict[str, dict[str, float]]  # by panel, what its collector logged


class _ObjectStoreExchange:
    """A worker's end: weights arrive as an argument, and trajectories leave as a result."""

    def __init__(self) -> None:
        self.outbox = MemoryWriter()
        self.arrived: Weights | None = None

    def open_writer(self, save_trajs_as: str, sole_reader: bool) -> MemoryWriter:
        return self.outbox

    def publish(self, agent: nn.Module, status: LearnerStatus) -> None:
        raise TypeError("A rollout worker has no weights of its own to publish.")

    def has_news(self) -> bool:
        return self.arrived is not None

    def fetch(self, agent: nn.Module) -> LearnerStatus | None:
        if self.arrived is None:
            return None
        (arrays, status), self.arrived = self.arrived, None
        agent.load_state_dict({name: torch.tensor(array) for name, array in arrays.items()})
        return status


class RolloutWorker:
    """Runs as a Ray actor. Nothing is built before `start`, so that errors reach the caller."""

    def __init__(self, parcel: handover.Parcel, seed: int, cpus: float) -> None:
        self._parcel, self._seed, self._threads = parcel, seed, max(1, math.floor(cpus))
        self._exchange = _ObjectStoreExchange()
        self._run: Any = None

    def start(self) -> None:
        if self._run is not None:
            return
        hide_other_gpus()
        make_experiment = handover.unpack(self._parcel)
        if "workers" not in gin_state.bound(WorkerProcesses):
            bind("WorkerProcesses.workers", self._threads)
        torch.set_num_threads(self._threads)
        run = make_experiment()
        run.ckpt_base_dir, run.seed = tempfile.mkdtemp(dir=scratch_folder()), self._seed
        run.train_batches_per_epoch, run.always_load_latest = 0, True
        run.val_interval = run.ckpt_interval = run.target_score = run.init_from = None
        run.verbose = run.log_to_wandb = run.resume = False
        run.other_exchange = self._exchange
        run.start()
        self._run = run

    def collect(self, weights: Weights, steps_per_env: int) -> Collection:
        self.start()
        run, start = self._run, time.perf_counter()
        self._exchange.arrived = weights
        run.read_latest_policy()
        loading_seconds, frames_before = time.perf_counter() - start, run.progress.frames.copy()
        envs = run.train_envs
        envs.set_exploration_steps(steps_per_env)
        logged: dict[str, dict[str, float]] = {}
        run.log = lambda metrics, key: logged.setdefault(key, {}).update(metrics)
        run.collector.collect()
        run.epoch += 1
        trajectories = self._exchange.outbox.take()
        return Collection(
            Shard.join(trajectories) if trajectories else None,
            (envs.return_histories, envs.special_histories),
            run.progress.frames - frames_before,
            weights.status.updates,
            loading_seconds,
            logged,
        )
