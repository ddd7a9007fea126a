"""What follows from a run's options before any part is built: its ranks, seed, folder and data."""

import functools
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from amago_like.agent import BaseAgent
from amago_like.agent.blueprint import Blueprint
from amago_like.engine.distributed.launcher import follow_launcher
from amago_like.engine.distributed.ranks import Ranks, make_accelerator
from amago_like.engine.learning.speedups import Speedups
from amago_like.engine.run.folder import RunFolder, new_run_name
from amago_like.engine.run.options import NO_ENV, Options
from amago_like.engine.run.schedule import Progress
from amago_like.envs.logged_units import acting_within
from amago_like.envs.makers import EnvMaker, SpacesOnly, listed, with_arguments
from amago_like.envs.oracle import FoundPolicy
from amago_like.errors import ConfigError
from amago_like.loading import RLDataset
from amago_like.loading.importers.adoption import Spaces, labels_of, spaces_of
from amago_like.system.devices import choose_device
from amago_like.system.seeding import derive_seed

if TYPE_CHECKING:
    from accelerate import Accelerator

_AUTOCAST_TYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}


class RunSetup(Options):
    """The engine's parts take this in place of the `Experiment`, since it has no hook.

    Reading one of its properties changes no option and writes no file.
    """

    start_number = 0
    """Tells this process from all others of the run, past or present, once it has started."""
    blueprint: Blueprint
    policy: BaseAgent
    # A function or "random" that an evaluation plays in place of `policy`.
    scripted_policy: FoundPolicy | None = None

    @functools.cached_property
    def progress(self) -> Progress:
        return Progress()

    @functools.cached_property
    def accelerator(self) -> "Accelerator":
        follow_launcher(self, Options)
        device, timeout = choose_device(self.device), self.rank_timeout_minutes
        return make_accelerator(device, self.precision, self.batches_per_update, timeout)

    @functools.cached_property
    def ranks(self) -> Ranks:
        self.accelerator.wait_for_everyone()  # building it is what joins the process group
        return Ranks(self.rank_timeout_minutes)

    @functools.cached_property
    def DEVICE(self) -> torch.device:
        return self.accelerator.device

    @property
    def precision(self) -> str:
        """The autocast type in use. A `mixed_precision` of "auto" follows from the device."""
        return self._best_precision if self.mixed_precision == "auto" else self.mixed_precision

    @functools.cached_property
    def _best_precision(self) -> str:
        on_gpu = choose_device(self.device) == "cuda"
        return (
            "bf16" if on_gpu and torch.cuda.is_bf16_supported(including_emulation=False) else "no"
        )

    def caster(self) -> AbstractContextManager[Any]:
        """Return the mixed-precision context, for acting and training alike."""
        if self.precision == "no":
            return nullcontext()
        return torch.autocast(self.DEVICE.type, _AUTOCAST_TYPES[self.precision])

    @functools.cached_property
    def speedups(self) -> Speedups:
        return Speedups()

    @property
    def owns_folder(self) -> bool:
        """Whether this process writes the run's files. Other ranks and actors share the folder."""
        return self.ranks.is_main and not self.process_role.follows

    @property
    def is_sole_reader(self) -> bool:
        """Whether no other process is waiting for this one's trajectories."""
        return self.learns and self.ranks.count == 1

    @functools.cached_property
    def _drawn_seed(self) -> int:
        return self.ranks.from_main(int(torch.randint(2**31, ())))

    @property
    def run_seed(self) -> int:
        return self._drawn_seed if self.seed is None else self.seed

    def seed_for(self, *labels: int | str) -> int:
        """Return the seed of this rank's random stream for the purpose that the labels name."""
        return derive_seed(self.run_seed, self.ranks.rank, *labels)

    @functools.cached_property
    def _new_name(self) -> str:
        return self.ranks.from_main(new_run_name(self.make_train_env))

    @property
    def folder(self) -> RunFolder:
        name = self._new_name if self.run_name is None else self.run_name
        return RunFolder(Path(self.ckpt_base_dir, name))

    @functools.cached_property
    def past_versions_folder(self) -> Path:
        return self.folder.past_versions

    @property
    def scores_by_sampling(self) -> bool:
        """Whether evaluation samples actions, as `sample_actions_val` says or a trial has found."""
        if self.sample_actions_val is None:
            return self.progress.sampling_is_better
        return self.sample_actions_val

    @functools.cached_property
    def _default_dataset(self) -> RLDataset:
        return self.folder.default_dataset(self.agent_type)

    @property
    def data(self) -> RLDataset:
        """The training data: `dataset`, or by default a replay buffer in the run folder."""
        return self._default_dataset if self.dataset is None else self.dataset

    @property
    def held_out_data(self) -> RLDataset | None:
        if self.val_dataset is not None:
            return self.val_dataset
        return self.data if self.data.holds_out else None

    @property
    def datasets(self) -> list[RLDataset]:
        return [self.data] if self.val_dataset is None else [self.data, self.val_dataset]

    @property
    def train_makers(self) -> EnvMaker | Sequence[EnvMaker]:
        """The makers of the training envs. A run without an env gets one with its data's spaces."""
        if self.make_train_env is not None:
            return with_arguments(self.make_train_env, self.env_kwargs)
        return functools.partial(SpacesOnly, *self._spaces_of_data())

    def _spaces_of_data(self) -> Spaces:
        if self.data_from is None:
            spaces = self.data.env_spaces()
        else:
            spaces = spaces_of(self.data_from, self.folder.path if self.resume else None)
        if spaces is None:
            raise ConfigError(NO_ENV)
        return spaces

    @property
    def _has_bounds_from_logs(self) -> bool:
        has_logs = self.data_from is not None or self.data.knows_action_units
        return has_logs and self.make_train_env is None

    @property
    def val_makers(self) -> EnvMaker | Sequence[EnvMaker]:
        if self.make_val_env is None:
            return self.train_makers
        makers = with_arguments(self.make_val_env, self.env_kwargs)
        if self._has_bounds_from_logs:
            labels = labels_of(self.data_from, self.folder.path, self.resume, self.has_env)
            actions = self._spaces_of_data()[1]
            return acting_within(listed(makers, "make_val_env"), actions, not labels.action_labels)
        return makers
