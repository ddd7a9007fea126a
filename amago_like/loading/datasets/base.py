"""The dataset contract."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sized
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch.utils.data
from gymnasium import spaces

from amago_like.errors import ConfigError, warn
from amago_like.loading.batch import Batch, BatchSize, PaddedSampling, RLData, RLData_pad_collate
from amago_like.loading.protocols import RunSettings, RunState, window_memory
from amago_like.loading.replay.arrivals import Arrivals
from amago_like.loading.replay.writer import TrajectoryWriter
from amago_like.settings import configurable
from amago_like.settings.checks import checked
from amago_like.system.files import PathLike
from amago_like.system.overrides import overrides
from amago_like.system.seeding import borrowed_globals, derive_seed

__all__ = ["BatchSize", "DoNothingDataset", "RLDataset"]


class RLDataset(torch.utils.data.Dataset, Sized, ABC):
    """A source of trajectories. Indexing ignores the index and gives a random window.

    Subclasses may draw from the global generators of `random`, NumPy and torch: they are seeded
    for each batch.
    """

    configured = False
    items_per_epoch = 0
    has_edit_rights = True
    holds_out = False
    """It keeps a part from training, which `held_out_batches` gives."""
    knows_action_units = False
    """The action space of `env_spaces` is in an env's units, though its bounds may differ."""
    arrivals: Arrivals | None = None
    """What other processes have added, for a learner that collects nothing itself."""

    def __init__(self, dset_name: str | None = None) -> None:
        self.dset_name = dset_name or type(self).__name__

    @abstractmethod
    def sample_random_trajectory(self) -> RLData:
        """A whole trajectory, as a new object: cutting a window from it changes it."""

    @property
    @abstractmethod
    def save_new_trajs_to(self) -> PathLike | None:
        """The folder that actors write to, or None to keep nothing."""

    @abstractmethod
    def get_description(self) -> str:
        """A line for the start-up summary."""

    def describe_batch(self, size: BatchSize) -> str:
        return f"{size.rows} windows" if size.rows else f"{size.timesteps:,} timesteps"

    @property
    def ready_for_training(self) -> bool:
        return self.configured

    def on_end_of_collection(self, experiment: RunState) -> dict[str, Any]:
        """Runs on each learner between collection and training. Returns metrics."""
        return {}

    def while_collecting(self, experiment: RunState) -> AbstractContextManager[None]:
        """Surrounds each epoch's acting, in every process that collects."""
        return nullcontext()

    def on_start_of_training(self, experiment: RunState) -> dict[str, Any]:
        """Runs on all ranks or none, just before an epoch's batches are drawn. Returns metrics."""
        return {}

    def on_end_of_training(self, experiment: RunState) -> None:
        """Runs on all ranks after those batches, before the weights are saved or published."""

    def apply_updates(self, batch: Batch, updates: dict[str, torch.Tensor]) -> None:
        """Store what the agent's loss returned for one of this dataset's batches."""

    def space_limits(self) -> tuple[int, int] | None:
        """The most bytes of memory, and of disk, that new trajectories will take."""
        return None

    def make_room(self) -> None:
        """Evict what is over the limits. It runs before a resumed run writes anything."""

    def on_resume(self) -> None:
        """Runs on the main rank once a run that had collected and trained has been restored."""

    def on_checkpoint(self) -> None:
        """Runs on the main rank before each checkpoint, for state too large to go in one."""

    def delete(self) -> None:
        """Remove what this dataset has put on disk."""

    def configure_from_experiment(self, experiment: RunSettings) -> None:
        batches = experiment.train_batches_per_epoch * experiment.ranks.count
        self.configure(
            items_per_epoch=batches * (experiment.batch_size or 1),
            max_seq_len=experiment.max_seq_len,
            padded_sampling=experiment.padded_sampling,
            has_edit_rights=experiment.has_dset_edit_rights,
        )

    def configure(
        self, items_per_epoch: int, max_seq_len: int, padded_sampling: str, has_edit_rights: bool
    ) -> None:
        self.items_per_epoch = items_per_epoch
        self.max_seq_len = max_seq_len
        self.padded_sampling = checked("padded_sampling", padded_sampling, PaddedSampling)
        self.has_edit_rights = has_edit_rights
        self.configured = True

    def env_spaces(self) -> tuple[spaces.Space, spaces.Space] | None:
        """The observation and action spaces, if the data tells them. Then no env is needed."""
        return None

    def held_out_batches(self, size: BatchSize, count: int) -> Iterator[Batch]:
        """Batches to validate on, the same each time. By default `count` are drawn."""
        if not self.ready_for_training:
            raise ConfigError(f"There is too little to validate on in {self.get_description()}.")
        return (self.sample_batch(size, derive_seed("held out", k)) for k in range(count))

    def batch_to_show(self, size: BatchSize, seed: int) -> Batch:
        """For pictures of a model's predictions."""
        return self.sample_batch(size, seed)

    def expect_actions(self, action_space: spaces.Space) -> None:
        """Told the env's own action space, so that data with other bounds can be converted."""

    def expect_spaces(self, rl2_space: spaces.Dict) -> None:
        """Told once the envs exist, so that data of another shape can be refused early."""

    def expect_agent(self, agent: torch.nn.Module) -> None:
        """Told once the agent exists and has its weights, before any batch is drawn."""
        if any(window_memory(agent)):
            warn(
                f"A {type(self).__name__} gives no burn-in or stored states, so its windows start "
                "from empty memory. A plain DiskTrajDataset without a relabeler gives them."
            )

    def open_writer(self, save_trajs_as: str, sole_reader: bool) -> TrajectoryWriter | None:
        """The writer for new trajectories. `sole_reader`: no other process needs them soon."""
        folder = self.save_new_trajs_to
        return None if folder is None else TrajectoryWriter(folder, save_trajs_as)

    def __len__(self) -> int:
        return self.items_per_epoch

    def __getitem__(self, index: int) -> RLData:
        if not self.configured:
            raise ConfigError(f"Call configure() on {type(self).__name__} before sampling from it.")
        return self.sample_random_trajectory().random_slice(self.max_seq_len, self.padded_sampling)

    def _samples_as(self, cls: type) -> bool:
        """Whether a shortcut of `cls` still holds: no subclass has changed what a row is."""
        return not overrides(self, cls, "sample_random_trajectory", "__getitem__")

    def numbered_batch(self, size: BatchSize, seed: int, number: int) -> Batch:
        """The run's batch `number`. Override it if batches are not drawn independently."""
        return self.sample_batch(size, derive_seed(seed, number))

    def sample_batch(self, size: BatchSize, seed: int) -> Batch:
        """The same seed and data give the same batch."""
        with borrowed_globals(seed):
            return RLData_pad_collate(size.fill(lambda: self[0], len))


@configurable("loading")
class DoNothingDataset(RLDataset):
    """Saves nothing and is never ready: for runs that only evaluate."""

    def __init__(self) -> None:
        super().__init__()

    @property
    def save_new_trajs_to(self) -> None:
        return None

    @property
    def ready_for_training(self) -> bool:
        return False

    def get_description(self) -> str:
        return "none"

    def expect_agent(self, agent: torch.nn.Module) -> None:
        """It draws no windows, whatever the agent asks of them."""

    def sample_random_trajectory(self) -> RLData:
        raise ConfigError("DoNothingDataset holds no trajectories.")
