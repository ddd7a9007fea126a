"""The collector of a learner on Ray, whose rollout workers are Ray actors."""

import math
import time
from collections import Counter, deque
from typing import Any

import ray

from amago_like.cluster.connection import require_size
from amago_like.cluster.layout import RayCluster
from amago_like.cluster.worker import Collection, RayWorker
from amago_like.engine.acting.collection import Collector, pooled_metrics
from amago_like.engine.distributed.exchange import Snapshot
from amago_like.errors import ConfigError
from amago_like.experiment import Experiment
from amago_like.settings import handover
from amago_like.system.supervisor import RestartLimit

_POLL_SECONDS = 0.5


class _Slot:
    """One of the learner's workers, across its restarts. `pending` holds its requested rollouts."""

    def __init__(self, number: int, max_restarts: int) -> None:
        self.number, self.starts = number, 0
        self.limit = RestartLimit(f"Rollout worker {number}", max_restarts, math.inf)
        self.actor: Any = None
        self.pending: deque[Any] = deque()
        self.awaited_seconds = 0.0  # since its last collection; training time does not count


class RayCollector(Collector):
    """An epoch takes one collection for each of this rank's workers, from whichever are ready.

    The workers belong to this process, so they end with it.
    """

    def __init__(self, experiment: Experiment, layout: RayCluster, parcel: handover.Parcel) -> None:
        super().__init__(experiment)
        self._layout, self._parcel = layout, parcel
        ranks = experiment.ranks
        numbers = range(ranks.rank, layout.workers, ranks.count)
        self._slots = [_Slot(number, layout.max_restarts) for number in numbers]
        self._weights: Any = None
        self._receiving_seconds = 0.0

    def _start_all(self) -> None:
        """Start the workers, with the run's clock stopped. A failure shows again in `collect`."""
        run = self.experiment
        with run.progress.clock.running(False):
            for slot in self._slots:
                self._start(slot)
            starts = [slot.actor.start.remote() for slot in self._slots]
            deadline = time.monotonic() + self._layout.worker_timeout_seconds
            while starts and time.monotonic() < deadline and not run.stopper.request:
                _, starts = ray.wait(starts, num_returns=len(starts), timeout=_POLL_SECONDS)

    def _start(self, slot: _Slot) -> None:
        run, needs = self.experiment, self._layout.per_worker
        seed = run.seed_for("worker", run.start_number, slot.number, slot.starts)
        remote = ray.remote(num_cpus=needs["CPU"], num_gpus=needs["GPU"])(RayWorker)
        # Naming a strategy keeps the worker out of the learners' reserved resources.
        placed = remote.options(scheduling_strategy="DEFAULT")
        slot.actor = placed.remote(self._parcel, seed, needs["CPU"])
        slot.starts, slot.awaited_seconds = slot.starts + 1, 0.0
        slot.pending.clear()

    def _fill(self, slot: _Slot, depth: int) -> None:
        while len(slot.pending) < depth:
            steps = self.experiment.progress.steps_per_env
            slot.pending.append(slot.actor.collect.remote(self._weights, steps))

    def collect(self) -> dict[str, float]:
        if self._weights is None:
            self._start_all()
        run, start = self.experiment, time.perf_counter()
        snapshot = Snapshot.of(run.policy, run.pacing.own_status())
        self._weights = ray.put(snapshot)
        metrics: dict[str, float] = {
            "Weights (bytes)": sum(a.nbytes for a in snapshot.arrays.values())
        }
        metrics["Sending Weights (seconds)"] = time.perf_counter() - start

        self._receiving_seconds = 0.0
        collections: list[Collection] = []
        while len(collections) < len(self._slots) and not run.stopper.stop_requested:
            collections += self._receive(len(self._slots) - len(collections))
        for slot in self._slots:
            self._fill(slot, self._layout.prefetch)

        shards = [collection.shard for collection in collections if collection.shard]
        if run.train_envs.writer is not None:
            run.train_envs.writer.write([t for shard in shards for t in shard.trajectories()])
        frames = sum((collection.frames for collection in collections), Counter[str]())
        self.add_frames(frames, run.train_timesteps_per_epoch)
        if collections:
            oldest = min(collection.weights_version for collection in collections)
            metrics |= {
                "Policy Lag (updates)": run.weights_version - oldest,
                "Loading Weights (seconds)": max(c.loading_seconds for c in collections),
                "Trajectories": sum(map(len, shards)),
                "Trajectories (bytes)": sum(shard.nbytes for shard in shards),
                "Receiving Trajectories (seconds)": self._receiving_seconds,
                "Workers Replaced": sum(slot.starts - 1 for slot in self._slots),
            }
        run.log(metrics, key="ray")
        if collections:
            for panel, own in collections[0].logged.items():
                run.log(own, key=panel)
        returns = [history for c in collections for history in c.histories[0]]
        specials = [history for c in collections for history in c.histories[1]]
        return pooled_metrics(run, (returns, specials))

    def _receive(self, wanted: int) -> list[Collection]:
        """Wait briefly for one collection, and deal with any worker that has failed."""
        # Without prefetching, nothing is asked for that this epoch will not use.
        idle = [slot for slot in self._slots if not slot.pending]
        spare = None if self._layout.prefetch else max(0, wanted - len(self._slots) + len(idle))
        for slot in idle[:spare]:
            self._fill(slot, 1)
        # The one that has been awaited longest comes first, so that none is starved.
        busy = sorted((s for s in self._slots if s.pending), key=lambda slot: -slot.awaited_seconds)
        start = time.monotonic()
        with self.experiment.progress.clock.timing("waiting"):
            ready, _ = ray.wait([slot.pending[0] for slot in busy], timeout=_POLL_SECONDS)
        waited, collections = time.monotonic() - start, []
        for slot in busy:
            slot.awaited_seconds += waited
            if slot.pending[0] in ready:
                collections += self._take(slot)
            elif slot.awaited_seconds > self._layout.worker_timeout_seconds:
                self._replace(slot, "gave nothing within RayCluster.worker_timeout_seconds")
        return collections

    def _take(self, slot: _Slot) -> list[Collection]:
        start, slot.awaited_seconds = time.perf_counter(), 0.0
        try:
            collection = ray.get(slot.pending.popleft())
            slot.limit.note_recovery()
            return [collection]
        except ray.exceptions.RayTaskError as error:
            if isinstance(error.cause, ConfigError):
                raise ConfigError(f"In a rollout worker: {error.cause}") from error
            self._replace(slot, f"raised an error:\n{error}\nIt ended")
        except (ray.exceptions.RayActorError, ray.exceptions.ObjectLostError):
            self._replace(slot, "died")
        except ray.exceptions.OutOfMemoryError:
            self._replace(slot, "was killed because its node ran out of memory")
        except ray.exceptions.RayError as error:  # a lost node, say; Ray has many such classes
            self._replace(slot, f"failed:\n{error}\nIt ended")
        finally:
            self._receiving_seconds += time.perf_counter() - start
        return []

    def _replace(self, slot: _Slot, fate: str) -> None:
        ray.kill(slot.actor)
        slot.limit.note_death(fate)
        require_size(ray, self._layout)  # its node may have gone
        self._start(slot)
