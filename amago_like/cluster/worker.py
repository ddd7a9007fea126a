"""A rollout worker as a Ray actor: weights are its argument, and trajectories its result."""

import math
import tempfile
import time
from collections import Counter
from typing import NamedTuple

import torch

from amago_like.cluster.connection import hide_other_gpus, scratch_folder
from amago_like.engine.distributed.exchange import LearnerStatus, Snapshot
from amago_like.engine.run.role import Backends, Role
from amago_like.envs import WorkerProcesses
from amago_like.envs.vector.histories import Histories
from amago_like.experiment import Experiment
from amago_like.loading.formats.shard import Shard
from amago_like.loading.replay.writer import MemoryWriter
from amago_like.settings import gin_state, handover
from amago_like.settings.config_files import bind


class Collection(NamedTuple):
    """What one epoch of one worker gave."""

    shard: Shard | None
    histories: Histories
    frames: Counter[str]
    weights_version: int
    loading_seconds: float
    logged: dict[str, dict[str, float]]  # by panel, what its collector logged


class RayWorker:
    """Builds the user's `Experiment` as an actor, so that their hooks and collector run here.

    Nothing is built before `start`, so that errors reach the caller.
    """

    def __init__(self, parcel: handover.Parcel, seed: int, cpus: float) -> None:
        self._parcel, self._seed, self._threads = parcel, seed, max(1, math.floor(cpus))
        self._sink = MemoryWriter()
        self._run: Experiment | None = None
        self._logged: dict[str, dict[str, float]] = {}

    def start(self) -> None:
        self._started()

    def _started(self) -> Experiment:
        if self._run is None:
            hide_other_gpus()
            make_experiment = handover.unpack(self._parcel)
            if "workers" not in gin_state.bound(WorkerProcesses):
                bind("WorkerProcesses.workers", self._threads)
            torch.set_num_threads(self._threads)
            run = make_experiment()
            run.take_role(Role.ACTOR)
            run.past_versions_folder = run.folder.past_versions  # the learner's, and not this one's
            run.ckpt_base_dir, run.seed = tempfile.mkdtemp(dir=scratch_folder()), self._seed
            run.verbose, run.log_to_wandb, run.init_from = False, False, None
            run.run_backends = Backends(self._fetch_weights, self._sink)
            vars(run)["log"] = self._keep_for_learner
            run.start()
            self._run = run
        return self._run

    def _fetch_weights(self, agent: torch.nn.Module) -> LearnerStatus:
        self._weights.load_into(agent)
        return self._weights.status

    def _keep_for_learner(self, metrics_dict: dict[str, float], key: str) -> None:
        """Keep metrics for the learner to log, so that an override of `log` sees them once."""
        self._logged.setdefault(key, {}).update(metrics_dict)

    def collect(self, weights: Snapshot, steps_per_env: int) -> Collection:
        run, start = self._started(), time.perf_counter()
        self._weights = weights
        run.read_latest_policy()
        loading_seconds, frames_before = time.perf_counter() - start, run.progress.frames.copy()
        envs = run.train_envs
        envs.set_exploration_steps(steps_per_env)
        self._logged = {}
        run.collector.collect()
        run.epoch += 1
        trajectories = self._sink.take()
        return Collection(
            Shard.join(trajectories) if trajectories else None,
            (envs.return_histories, envs.special_histories),
            run.progress.frames - frames_before,
            weights.status.updates,
            loading_seconds,
            self._logged,
        )
