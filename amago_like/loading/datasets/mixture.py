"""Sampling from several datasets at once."""

import functools
import math
import random
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from amago_like.errors import ConfigError, RunError
from amago_like.loading.batch import Batch, RLData
from amago_like.loading.datasets.base import BatchSize, RLDataset
from amago_like.loading.protocols import RunSettings, RunState
from amago_like.loading.replay.arrivals import Arrivals
from amago_like.loading.replay.writer import TrajectoryWriter
from amago_like.nets.layers.packing import MAGIC_PAD_VAL
from amago_like.settings import Count, NonNegative, configurable
from amago_like.system.files import PathLike
from amago_like.system.overrides import overrides
from amago_like.system.seeding import borrowed_globals

__all__ = ["MixtureOfDatasets"]

_Part = tuple[list[int], Batch]  # a member's batch, and which rows of the whole it fills


@configurable("loading")
class MixtureOfDatasets(RLDataset):
    """Draws each row of a batch from one of `datasets`, of which at most one takes new files.

    Args:
        datasets: The members.
        sampling_weights: Each member's share of a batch's rows; they sum to 1. Members that are
            not ready weigh 0, and the rest are renormalised.
        initial_sampling_weights: Where each member's ramp starts. Without them it starts at 0,
            and a member that is ready from the start has no ramp.
        smooth_sudden_starts: The epochs that a ramp takes, from when its member is first ready.
        dset_name: Its name in messages.
    """

    def __init__(
        self,
        datasets: Sequence[RLDataset],
        sampling_weights: Sequence[NonNegative],
        initial_sampling_weights: Sequence[NonNegative] | None = None,
        smooth_sudden_starts: Count | None = None,
        dset_name: str | None = None,
    ) -> None:
        super().__init__(dset_name)
        for name, weights in (
            ("sampling_weights", sampling_weights),
            ("initial_sampling_weights", initial_sampling_weights),
        ):
            if weights is not None and len(weights) != len(datasets):
                raise ConfigError(
                    f"MixtureOfDatasets.{name} has {len(weights)} entries for "
                    f"{len(datasets)} datasets."
                )
        if not math.isclose(total := sum(sampling_weights), 1, abs_tol=1e-3):
            raise ConfigError(f"MixtureOfDatasets.sampling_weights sum to {total:g}, not 1.")
        takers = [member for member in datasets if member.save_new_trajs_to is not None]
        if len(takers) > 1:
            raise ConfigError(
                f"Only one dataset of a mixture can take new trajectories, but {len(takers)} have "
                "a save_new_trajs_to. Put fixed files in the protected folder of one of them."
            )
        self.datasets, self.sampling_weights = list(datasets), list(sampling_weights)
        self.initial_sampling_weights = initial_sampling_weights
        self.smooth_sudden_starts = smooth_sudden_starts
        self._taker = takers[0] if takers else None
        self._dtypes: dict[str, torch.dtype] = {}
        self._epoch, self._started = -1, False
        self._ramp_starts: list[int | None] = [None] * len(datasets)

    @property
    def arrivals(self) -> Arrivals | None:  # type: ignore[override]
        return None if self._taker is None else self._taker.arrivals

    @property
    def save_new_trajs_to(self) -> PathLike | None:
        return None if self._taker is None else self._taker.save_new_trajs_to

    @property
    def ready_for_training(self) -> bool:
        return self.configured and any(self.current_weights)

    @property
    def current_weights(self) -> list[float]:
        """Each member's share of the rows now; all 0 if none can be sampled."""
        weights = [
            self._ramped_weight(index) if member.ready_for_training else 0.0
            for index, member in enumerate(self.datasets)
        ]
        return [weight / (sum(weights) or 1) for weight in weights]

    def _ramped_weight(self, index: int) -> float:
        final, start = self.sampling_weights[index], self._ramp_starts[index]
        if not self.smooth_sudden_starts:
            return final
        initial = self.initial_sampling_weights[index] if self.initial_sampling_weights else 0.0
        epochs = 1 if start is None else max(1, self._epoch - start + 1)
        return initial + (final - initial) * min(1, epochs / self.smooth_sudden_starts)

    def _spare_the_ready_a_ramp(self) -> None:
        """Once, before any new trajectory has arrived."""
        if not self._started and self.smooth_sudden_starts and not self.initial_sampling_weights:
            self._start_ramps(-self.smooth_sudden_starts)
        self._started = True

    def _start_ramps(self, epoch: int) -> None:
        for index, member in enumerate(self.datasets):
            if self._ramp_starts[index] is None and member.ready_for_training:
                self._ramp_starts[index] = epoch

    def get_description(self) -> str:
        shares = zip(self.sampling_weights, self.datasets, strict=True)
        return "; ".join(f"{weight:.0%} {member.get_description()}" for weight, member in shares)

    def configure_from_experiment(self, experiment: RunSettings) -> None:
        super().configure_from_experiment(experiment)
        for member in self.datasets:
            if overrides(member, RLDataset, "configure_from_experiment"):
                member.configure_from_experiment(experiment)

    def configure(
        self, items_per_epoch: int, max_seq_len: int, padded_sampling: str, has_edit_rights: bool
    ) -> None:
        super().configure(items_per_epoch, max_seq_len, padded_sampling, has_edit_rights)
        for member in self.datasets:
            member.configure(items_per_epoch, max_seq_len, padded_sampling, has_edit_rights)

    def expect_actions(self, action_space: spaces.Space) -> None:
        for member in self.datasets:
            member.expect_actions(action_space)

    def expect_spaces(self, rl2_space: spaces.Dict) -> None:
        obs_space: Any = rl2_space["obs"]
        self._dtypes = {
            key: torch.from_numpy(np.empty(0, leaf.dtype)).dtype for key, leaf in obs_space.items()
        }
        for member in self.datasets:
            member.expect_spaces(rl2_space)
        if self.has_edit_rights:  # a mere actor should not read the buffer
            self._spare_the_ready_a_ramp()

    def open_writer(self, save_trajs_as: str, sole_reader: bool) -> TrajectoryWriter | None:
        return None if self._taker is None else self._taker.open_writer(save_trajs_as, sole_reader)

    def on_end_of_collection(self, experiment: RunState | None = None) -> dict[str, Any]:
        self._spare_the_ready_a_ramp()
        reports = [member.on_end_of_collection(experiment) or {} for member in self.datasets]  # type: ignore[arg-type]
        self._epoch = getattr(experiment, "epoch", self._epoch + 1)
        self._start_ramps(self._epoch)
        names = [member.dset_name for member in self.datasets]
        metrics: dict[str, Any] = {}
        for index, weight in enumerate(self.current_weights):
            name = names[index] if names.count(names[index]) == 1 else f"{names[index]} {index}"
            report = reports[index] | {"Sampling Weight": weight}
            metrics |= {f"{name} {key}": value for key, value in report.items()}
        return metrics

    def space_limits(self) -> tuple[int, int] | None:
        return None if self._taker is None else self._taker.space_limits()

    def make_room(self) -> None:
        for member in self.datasets:
            member.make_room()

    def on_resume(self) -> None:
        for member in self.datasets:
            member.on_resume()

    def delete(self) -> None:
        for member in self.datasets:
            member.delete()

    def state_dict(self) -> dict[str, Any]:
        members = [getattr(member, "state_dict", lambda: None)() for member in self.datasets]
        return {"epoch": self._epoch, "ramp_starts": list(self._ramp_starts), "members": members}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if len(state["ramp_starts"]) != len(self.datasets):
            raise ConfigError(
                f"The checkpoint mixes {len(state['ramp_starts'])} datasets, but this run mixes "
                f"{len(self.datasets)}. Load only its weights."
            )
        self._epoch, self._ramp_starts = state["epoch"], list(state["ramp_starts"])
        self._started = True
        for member, saved in zip(self.datasets, state["members"], strict=True):
            if saved is not None and hasattr(member, "load_state_dict"):
                member.load_state_dict(saved)

    def _draw_members(self, count: int) -> list[int]:
        if not any(weights := self.current_weights):
            raise RunError(f"No dataset of {self.dset_name} is ready to be sampled.")
        return random.choices(range(len(weights)), weights, k=count)

    def sample_random_trajectory(self) -> RLData:
        data = self.datasets[self._draw_members(1)[0]].sample_random_trajectory()
        data.obs = {key: x.to(self._dtypes.get(key, x.dtype)) for key, x in data.obs.items()}
        return data

    def sample_batch(self, size: BatchSize, seed: int) -> Batch:
        """Each member is asked for a batch, since it may have a faster way than row by row."""
        if not self._samples_as(MixtureOfDatasets):
            return super().sample_batch(size, seed)
        parts: list[_Part] = []
        lengths = np.zeros(0, np.int64)
        with borrowed_globals(seed):
            while not len(lengths) or (size.rows is None and lengths.sum() < size.timesteps):
                typical = lengths.mean() if len(lengths) else self.max_seq_len
                count = size.rows or max(1, math.ceil((size.timesteps - lengths.sum()) / typical))
                members, first = self._draw_members(count), len(lengths)
                lengths = np.pad(lengths, (0, count))
                for index in sorted(set(members)):
                    rows = [row for row, drawn in enumerate(members, first) if drawn == index]
                    member_seed = random.getrandbits(63)
                    batch = self.datasets[index].sample_batch(BatchSize(len(rows)), member_seed)
                    parts.append((rows, batch))
                    lengths[rows] = batch.lengths
        if size.rows is None:
            lengths = lengths[: np.searchsorted(lengths.cumsum(), size.timesteps) + 1]
        return self._merge(parts, lengths)

    def _merge(self, parts: list[_Part], lengths: np.ndarray) -> Batch:
        """Rows beyond `lengths` are left out, as are keys that a member lacks."""
        batches, longest = [batch for _, batch in parts], int(lengths.max())
        kept_rows = [
            torch.tensor([r for r in rows if r < len(lengths)]).long() for rows, _ in parts
        ]

        def join(name: str, tensors: list[Tensor], width: int, dtype: Any = None) -> Tensor:
            if len(shapes := {tuple(tensor.shape[2:]) for tensor in tensors}) > 1:
                raise ConfigError(
                    f"The datasets of {self.dset_name} differ in the shape of '{name}': "
                    f"{sorted(shapes)}."
                )
            dtype = dtype or functools.reduce(torch.promote_types, [t.dtype for t in tensors])
            joined = torch.full((len(lengths), width, *shapes.pop()), MAGIC_PAD_VAL, dtype=dtype)
            for rows, tensor in zip(kept_rows, tensors, strict=True):
                joined[rows, : tensor.shape[1]] = tensor[: len(rows), :width].to(dtype)
            return joined

        obs = {
            key: join(
                key, [batch.obs[key] for batch in batches], longest + 1, self._dtypes.get(key)
            )
            for key in batches[0].obs
            if all(key in batch.obs for batch in batches)
        }
        extra_rows = {"actions": 0, "rews": 0, "dones": 0, "rl2s": 1, "time_idxs": 1}
        fields: dict[str, Any] = {
            name: join(name, [getattr(batch, name) for batch in batches], longest + extra)
            for name, extra in extra_rows.items()
        }
        return Batch(obs=obs, lengths=lengths, **fields)
