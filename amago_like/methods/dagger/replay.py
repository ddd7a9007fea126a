"""Replays labelled episodes: as windows for cloning, or as steps with the plan that follows."""

from collections import Counter
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, cast

import numpy as np
import torch
from torch import Tensor, nn

from amago_like.errors import ConfigError, RunError
from amago_like.hindsight import NoOpRelabeler
from amago_like.loading import MAGIC_PAD_VAL, Batch, BatchSize, DiskTrajDataset, TrajectoryWriter
from amago_like.loading.formats.shard import EXTRAS, RL2S
from amago_like.loading.protocols import RunState
from amago_like.loading.replay.sampler import Windows, WindowSampler
from amago_like.methods.dagger.collector import tasks_of
from amago_like.methods.dagger.labelling import LABEL, DAgger, OracleLabelWrapper
from amago_like.spaces import Arrays
from amago_like.system.files import PathLike
from amago_like.system.seeding import derive_seed

if TYPE_CHECKING:
    from amago_like.experiment import Experiment
    from amago_like.methods.dagger.planner import DiffusionPlanner

UNKNOWN = -1  # a step of a plan that has no label, as the learner had left the oracle's path
_MAX_FAILURES = 100


def _labels(rows: Arrays) -> np.ndarray:
    """Return (n+1, A) labels, the last unused. A demonstration's actions are its own labels."""
    if EXTRAS + LABEL in rows:
        return rows[EXTRAS + LABEL].astype(np.float32, copy=False)
    return np.roll(rows[RL2S][:, 1:], -1, axis=0)


class LabelledReplay(DiskTrajDataset):
    """A `DiskTrajDataset`, with its settings, whose batches hold the oracle's labels as actions.

    `rl2s` still holds the actions that were taken.
    """

    def __init__(self, dset_root: PathLike, dset_name: str) -> None:
        super().__init__(dset_root, dset_name)
        if type(self.relabeler) is not NoOpRelabeler:
            raise ConfigError("DAgger takes no relabeler: the oracle's labels would not match.")
        self._has_demonstrations = False
        self._store.memory.derived[LABEL] = _labels

    def on_end_of_collection(self, experiment: RunState | None = None) -> dict[str, Any]:
        if experiment is not None and not self._has_demonstrations:
            run = cast("Experiment", experiment)
            frames = self._record_demonstrations(run) if run.ranks.is_main else Counter()
            run.collector.add_frames(frames, 0)
            self._has_demonstrations = True
        return super().on_end_of_collection(experiment)

    def _record_demonstrations(self, run: "Experiment") -> Counter[str]:
        """Record the missing demonstrations, of each task in turn. Return the frames spent."""
        settings, tasks = DAgger(), tasks_of(run)
        frames = Counter[str]()
        have = sum(len(s) for s in self.store.protected.shards if EXTRAS + LABEL in s.layout)
        missing = range(have, settings.demonstrations * len(tasks))
        if not missing or (settings.oracle_type is None and len(self.store)):
            return frames
        writer = TrajectoryWriter(self.protected_path, run.save_trajs_as)
        with closing(OracleLabelWrapper(tasks, settings)) as env, writer:
            for number in missing:
                for attempt in range(_MAX_FAILURES):
                    seed = derive_seed(run.run_seed, "demonstration", number, attempt)
                    result = env.demonstrate(number % len(tasks), seed)
                    frames[result.env_name] += result.oracle_steps
                    if result.trajectory is not None:
                        writer.write([result.trajectory])
                        break
                else:
                    raise RunError(
                        f"The oracle lost {_MAX_FAILURES} levels of {result.env_name} in a row. "
                        "Check its `act` and `won`, and DAgger.max_steps."
                    )
                if run.stopper.stop_requested:
                    break
        return frames

    def _batch_of(self, windows: Windows) -> Batch | None:
        columns = self._store.gather(windows)
        if columns is None:
            return None
        batch = windows.as_batch(columns)
        batch.actions = columns[LABEL][:, :-1].clone()
        padding = np.arange(batch.actions.shape[1]) >= batch.ends[:, None]
        batch.actions[torch.from_numpy(padding)] = MAGIC_PAD_VAL
        return batch


@dataclass
class PlanBatch(Batch):
    """A batch of windows of one step, each with the plan that is its target.

    Attributes:
        plans: The oracle's (B, H) actions from that step on. Past the episode's end, they are the
            end token, which is the number of actions. Where they are not known, they are `UNKNOWN`.
    """

    plans: Tensor = field(kw_only=True)

    def _apply(self, function: Callable[[Tensor], Tensor]) -> Batch:
        self.plans = function(self.plans)
        return super()._apply(function)


def plans_from(
    labels: np.ndarray, taken: np.ndarray, lengths: np.ndarray, terminated: np.ndarray, length: int
) -> np.ndarray:
    """Return (B, `length`) plans, from the (B, L-1, A) one-hot labels and actions of windows.

    A plan is known only up to the first step at which the action taken was not the oracle's.
    """
    choices = labels.argmax(-1)
    steps = np.arange(labels.shape[1])
    strayed = (choices != taken.argmax(-1)) & (steps < lengths[:, None])
    known = np.where(strayed.any(1), strayed.argmax(1) + 1, lengths)
    ends_there = (terminated > 0) & ~strayed.any(1)
    plans = np.where(ends_there, labels.shape[-1], UNKNOWN)[:, None].repeat(length, 1)
    np.copyto(plans[:, : len(steps)], choices, where=steps < known[:, None])
    return plans


class PlanReplay(LabelledReplay):
    """Samples stored steps uniformly, each with the oracle's plan from there on."""

    plan_length = 1

    def describe_batch(self, size: BatchSize) -> str:
        return f"{size.rows or size.timesteps} plans"

    def expect_agent(self, agent: nn.Module) -> None:
        self.plan_length = cast("DiffusionPlanner", agent).plan_length

    @property
    def _weight_floor(self) -> int:
        return 1

    def sample_batch(self, size: BatchSize, seed: int) -> Batch:
        return self._gather_batch(size, seed)

    def _draw_windows(self, sampler: WindowSampler, size: BatchSize, seed: int) -> Windows:
        rows = BatchSize(size.rows_of(1))
        return sampler.sample(rows, sampler.draws(seed, floor=1), self.plan_length, "any step")

    def _batch_of(self, windows: Windows) -> Batch | None:
        is_last = windows.terminated * (windows.lengths == 1)
        first_steps = windows._replace(lengths=np.ones_like(is_last), terminated=is_last)
        ahead = self._store.gather(windows, [LABEL, RL2S])
        columns = self._store.gather(first_steps)
        if ahead is None or columns is None:
            return None
        labels = ahead[LABEL][:, :-1].cpu().numpy()
        taken = ahead[RL2S][:, 1:, 1:].cpu().numpy()
        plans = plans_from(labels, taken, windows.lengths, windows.terminated, self.plan_length)
        return PlanBatch(**vars(first_steps.as_batch(columns)), plans=torch.from_numpy(plans))
