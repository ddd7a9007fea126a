"""How many processes a run asks of a cluster, and whether they fit."""

import math
from typing import Any

from amago_like.errors import ConfigError
from amago_like.settings import Count, NonNegative, Positive, Size, configurable

__all__ = ["RayCluster"]

Resources = dict[str, float]


@configurable("cluster")
class RayCluster:
    """Each worker steps `Experiment.parallel_actors` envs. A collection is one epoch of that.

    Args:
        workers: Rollout workers, over all learners. The default is one for each.
        worker_cpus, worker_gpus: Ray resources of each worker. Fractions are allowed.
        learners: Data-parallel ranks.
        learner_cpus, learner_gpus: Ray resources of each learner.
        prefetch: Collections that each worker may be ahead by. With 0, workers rest while the
            learners train, and all data is from the newest weights.
        max_restarts: Restarts allowed of the learners together, and of one worker in a row.
        schedule_timeout_seconds: How long to wait for resources that other jobs hold.
        worker_timeout_seconds: A worker that gives nothing for this long is replaced.
        runtime_env: Entries for Ray's runtime environment, such as `working_dir` or `pip`.
    """

    def __init__(
        self,
        workers: Size | None = None,
        worker_cpus: NonNegative = 1,
        worker_gpus: NonNegative = 0,
        learners: Size = 1,
        learner_cpus: Positive = 1,
        learner_gpus: Count = 0,
        prefetch: Count = 1,
        max_restarts: Count = 3,
        schedule_timeout_seconds: Positive = 30,
        worker_timeout_seconds: Positive = 600,
        runtime_env: dict | None = None,
    ) -> None:
        self.workers, self.learners = workers or learners, learners
        if self.workers % learners:
            raise ConfigError(
                f"RayCluster.workers ({workers}) must be a multiple of learners ({learners})."
            )
        if worker_gpus > 1 and worker_gpus % 1:
            raise ConfigError("RayCluster.worker_gpus must be a whole number, or below 1.")
        self.per_worker: Resources = {"CPU": worker_cpus, "GPU": worker_gpus}
        self.per_learner: Resources = {"CPU": learner_cpus, "GPU": learner_gpus}
        self.prefetch, self.max_restarts = prefetch, max_restarts
        self.schedule_timeout_seconds = schedule_timeout_seconds
        self.worker_timeout_seconds = worker_timeout_seconds
        self.runtime_env: dict[str, Any] = runtime_env or {}

    def fits(self, nodes: list[Resources]) -> bool:
        """Return whether all processes fit, with the first learner on the run folder's node."""
        left = [dict(node) for node in nodes]
        worker = dict(self.per_worker)
        if 0 < worker["GPU"] < 1:  # a share of a GPU cannot straddle two
            worker["GPU"] = 1 / math.floor(1 / worker["GPU"] + 1e-6)
        wanted = [self.per_learner] * self.learners + [worker] * self.workers
        for index, request in enumerate(wanted):
            for node in left if index else left[:1]:
                if all(node.get(name, 0) >= amount - 1e-6 for name, amount in request.items()):
                    node.update({name: node.get(name, 0) - n for name, n in request.items()})
                    break
            else:
                return False
        return True

    def refusal(self, nodes: list[Resources], state: str) -> ConfigError:
        def shown(resources: Resources) -> str:
            return f"{resources.get('CPU', 0):g} CPUs and {resources.get('GPU', 0):g} GPUs"

        return ConfigError(
            f"The cluster cannot hold {self.learners} learners with {shown(self.per_learner)} "
            f"each, and {self.workers} workers with {shown(self.per_worker)} each. Its nodes "
            f"{state} {'; '.join(map(shown, nodes[:8]))}, and the first learner must be on the "
            "first. Lower the RayCluster settings; fractions of a CPU are allowed."
        )
