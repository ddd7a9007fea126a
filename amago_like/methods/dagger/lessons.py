"""Replay of lessons: as windows for cloning, or as single steps with the plan that follows."""

import random
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from amago_like.errors import ConfigError, RunError
from amago_like.files import PathLike
from amago_like.hindsight import NoOpRelabeler
from amago_like.loading import Batch, DiskTrajDataset, TrajectoryWriter
from amago_like.loading.batch import Window
from amago_like.loading.datasets.base import BatchSize
from amago_like.loading.formats.shard import EXTRAS, RL2S, Shard
from amago_like.methods.dagger.collector import tasks_of
from amago_like.methods.dagger.teaching import LABEL, DAgger, OracleLabelWrapper
from amago_like.seeding import derive_seed

__all__: list[str] = []

UNKNOWN = -1  # in a plan: the oracle was not followed up to here
_LOSSES_IN_A_ROW = 100


def _labels(rows: dict[str, np.ndarray]) -> np.ndarray:
    """(n, A) for n+1 rows. In demonstrations without labels, the actions are the labels."""
    return rows[EXTRAS + LABEL][:-1] if EXTRAS + LABEL in rows else rows[RL2S][1:, 1:]


class LessonReplay(DiskTrajDataset):
    """A `DiskTrajDataset`, with its settings, whose batches hold the oracle's labels as actions.

    `rl2s` still holds the actions that were taken.
    """

    def __init__(self, dset_root: PathLike, dset_name: str) -> None:
        super().__init__(dset_root, dset_name)
        if type(self.relabeler) is not NoOpRelabeler:
            raise ConfigError("DAgger takes no relabeler: the oracle's labels would not match.")
        self._has_demonstrations = False

    def on_end_of_collection(self, experiment: Any = None) -> dict[str, Any]:
        if experiment is not None and not self._has_demonstrations:
            frames = (
                self._record_demonstrations(experiment) if experiment.ranks.is_main else Counter()
            )
            experiment.collector.add_frames(frames, 0)
            self._has_demonstrations = True
        return super().on_end_of_collection(experiment)

    def _record_demonstrations(self, run: Any) -> Counter[str]:
        """Those that are still missing, taking the tasks in turn. Returns the frames it took."""
        settings, tasks, frames = DAgger(), tasks_of(run), Counter[str]()
        have = sum(len(s) for s in self.store.protected.shards if EXTRAS + LABEL in s.layout)
        missing = range(have, settings.demonstrations * len(tasks))
        if not missing or (settings.oracle_type is None and len(self.store)):
            return frames
        writer = TrajectoryWriter(self.protected_path, run.save_trajs_as)
        with closing(OracleLabelWrapper(tasks, settings)) as room, writer:
            for number in missing:
                for attempt in range(_LOSSES_IN_A_ROW):
                    seed = derive_seed(run.run_seed, "demonstration", number, attempt)
                    report = room.demonstrate(number % len(tasks), seed)
                    frames[report.env_name] += report.oracle_steps
                    if report.lesson is not None:
                        writer.write([report.lesson])
                        break
                else:
                    raise RunError(
                        f"The oracle lost {_LOSSES_IN_A_ROW} levels of {report.env_name} in a row. "
                        "Check its `act` and `won`, and DAgger.max_steps."
                    )
                if run.stopper.stop_requested:
                    break
        return frames

    def _gather(self, windows: Sequence[Window]) -> Batch:
        batch = super()._gather(windows)
        for row, window in zip(batch.actions.numpy(), windows, strict=True):
            row[: window.length] = _labels(window.rows)
        return batch


@dataclass
class PlanBatch(Batch):
    """Windows of one step.

    Attributes:
        plans: (B, H) the oracle's actions from there on. After the end of the episode comes the
            number of actions, which stands for the end. `UNKNOWN` marks what nobody saw.
    """

    plans: Tensor = field(kw_only=True)

    def _apply(self, function: Callable[[Tensor], Tensor]) -> Batch:
        self.plans = function(self.plans)
        return super()._apply(function)


def plan_from(rows: dict[str, np.ndarray], length: int, ends_there: bool) -> np.ndarray:
    """The plan at the first of `rows`. It is known for as long as the oracle was followed."""
    labels, taken = _labels(rows).argmax(1), rows[RL2S][1:, 1:].argmax(1)
    strayed = np.flatnonzero(labels != taken)
    known = strayed[0] + 1 if len(strayed) else len(labels)
    end = rows[RL2S].shape[1] - 1
    plan = np.full(length, end if ends_there and not len(strayed) else UNKNOWN)
    plan[:known] = labels[:known]
    return plan


class PlanReplay(LessonReplay):
    """Every stored step is as likely as any other."""

    plan_length = 1
    _index_of: tuple[Any, ...] = ()

    def describe_batch(self, size: BatchSize) -> str:
        return f"{size.rows or size.timesteps} plans"

    def expect_agent(self, agent: Any) -> None:
        self.plan_length = agent.plan_length

    def _pick(self, uniform: Callable[[], float]) -> tuple[Shard, int]:
        store = self._store
        if self._index_of != (content := (len(store.fifo), store.fifo.start, len(store))):
            places = map(store.locate, range(len(store)))
            self._ends = np.cumsum([shard.entries[index].length for shard, index in places])
            self._index_of = content
        return store.locate(int(self._ends.searchsorted(uniform() * self._ends[-1], "right")))

    def sample_batch(self, size: BatchSize, seed: int) -> Batch:
        uniform = random.Random(seed).random

        def cut(shard: Shard, index: int) -> tuple[Window, np.ndarray]:
            entry = shard.entries[index]
            step = int(uniform() * entry.length)
            stop = min(step + self.plan_length, entry.length)
            rows = shard.rows(entry.first_row + step, entry.first_row + stop + 1)
            plan = plan_from(rows, self.plan_length, entry.terminated and stop == entry.length)
            first = {name: column[:2] for name, column in rows.items()}
            last = entry.terminated and step + 1 == entry.length
            return Window(first, 1, entry.start_time + step, last), plan

        drawn = size.fill(lambda: self._read_any(uniform, cut), lambda _: 1)
        windows, plans = zip(*drawn, strict=True)
        batch = DiskTrajDataset._gather(self, windows)
        return PlanBatch(**vars(batch), plans=torch.from_numpy(np.stack(plans)))
