"""What follows from the options alone: the device, the ranks, the folder, the data and seeds."""

import functools
import inspect
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from amago_like.engine.distributed.ranks import Ranks, make_accelerator
from amago_like.engine.learning.speedups import Speedups
from amago_like.engine.run.folder import RunFolder, new_run_name
from amago_like.engine.run.options import NO_ENV, Options
from amago_like.envs.makers import SpacesOnly
from amago_like.errors import ConfigError
from amago_like.loading import DiskTrajDataset, RLDataset
from amago_like.seeding import derive_seed

if TYPE_CHECKING:
    from accelerate import Accelerator

__all__: list[str] = []


@dataclass(eq=False, repr=False)
class Context(Options):
    """Each is worked out when it is first asked for, so scripts may edit options until then."""

    @functools.cached_property
    def accelerator(self) -> "Accelerator":
        return make_accelerator(self.mixed_precision, self.batches_per_update)

    @functools.cached_property
    def ranks(self) -> Ranks:
        self.accelerator.wait_for_everyone()  # building it is what joins the process group
        return Ranks()

    @functools.cached_property
    def speedups(self) -> Speedups:
        return Speedups()

    @property
    def DEVICE(self) -> torch.device:
        return self.accelerator.device

    @property
    def is_sole_reader(self) -> bool:
        """No other process is waiting for this one's trajectories."""
        return self.learns and self.ranks.count == 1

    @property
    def owns_folder(self) -> bool:
        """Other ranks and actors may share the run folder, and must not write over its files."""
        return self.ranks.is_main and not self.is_actor

    @property
    def run_seed(self) -> int:
        if self.seed is None:
            self.seed = self.ranks.from_main(int(torch.randint(2**31, ())))
        return self.seed

    def stream(self, *labels: int | str) -> int:
        """The seed of this rank's random stream for some purpose."""
        return derive_seed(self.run_seed, self.ranks.rank, *labels)

    seed_for = stream

    @property
    def folder(self) -> RunFolder:
        if self.run_name is None:
            self.run_name = self.ranks.from_main(new_run_name(self.make_train_env))
        return RunFolder(Path(self.ckpt_base_dir, self.run_name))

    @property
    def data(self) -> RLDataset:
        """`dataset`, which by default is a replay buffer in the run folder."""
        needed = getattr(self.agent_type, "dataset_type", None)
        if self.dataset is None and inspect.isabstract(needed):
            raise ConfigError(f"{self.agent_type.__name__} needs data. Set Experiment.dataset.")
        if self.dataset is None:
            self.dataset = self.folder.default_dataset(needed or DiskTrajDataset)
        elif needed is not None and not isinstance(self.dataset, needed):
            raise ConfigError(
                f"{self.agent_type.__name__} learns from a {needed.__name__}, not from a "
                f"{type(self.dataset).__name__}. Leave Experiment.dataset unset."
            )
        return self.dataset

    @property
    def held_out_data(self) -> RLDataset | None:
        own = self.data if self.data.holds_out else None
        return own if self.val_dataset is None else self.val_dataset

    @property
    def datasets(self) -> list[RLDataset]:
        return [self.data] + ([] if self.val_dataset is None else [self.val_dataset])

    @property
    def train_makers(self) -> Any:
        """Without an env, one that only has the spaces of the data stands in."""
        if self.make_train_env is not None:
            return self.make_train_env
        if (spaces := self.data.env_spaces()) is None:
            raise ConfigError(NO_ENV)
        return functools.partial(SpacesOnly, *spaces)

    @property
    def val_makers(self) -> Any:
        return self.train_makers if self.make_val_env is None else self.make_val_env
