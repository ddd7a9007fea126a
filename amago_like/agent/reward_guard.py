"""Keeps a one-off huge reward out of the losses, and lets a recurring one in."""

import copy
import dataclasses
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from amago_like.errors import warn
from amago_like.loading import Batch
from amago_like.nets.layers.calibration import (
    OUTLIER_RATIO,
    RARE_FRACTION,
    Calibrated,
    has_peers,
    max_over_ranks,
)
from amago_like.nets.layers.deferred import DefersChecks
from amago_like.nets.layers.packing import MAGIC_PAD_VAL
from amago_like.nets.layers.tracing import can_branch_on
from amago_like.settings import Positive, configurable
from amago_like.trajectory import Trajectory

__all__ = ["RewardGuard"]

_BUCKETS = 509  # a prime
_SIGHTINGS = 3
_HASHED_ENTRIES = 32  # of each observation key, at most


@configurable("agent")
class RewardGuard(Calibrated, DefersChecks):
    """Clips a reward that is over 100 times what three different transitions have paid.

    Replay shows one glitch again and again, so transitions are told apart by a hash, and the
    largest reward of each hash bucket is kept. Rewards that fill 5% of a batch are accepted too.

    Args:
        trusted: Rewards up to this magnitude are never clipped, however rare. None clips none.
    """

    pure = fixed_shapes = True
    greatest_over_ranks = ("calibration",)
    outlier: Tensor

    def __init__(self, trusted: Positive | None = 1000.0) -> None:
        super().__init__(torch.zeros(_BUCKETS))
        self.trusted, self._warned = trusted, False
        self.register_buffer("outlier", torch.zeros(()), persistent=False)  # 0 until there is one

    def report(self) -> None:
        if self.training:  # or acting would wait for nothing
            self._warn_of_outlier()

    def _warn_of_outlier(self) -> None:
        if self._warned or not self.outlier:
            return
        self._warned = True
        warn(
            f"A reward of {float(self.outlier):g} is far beyond all others, so it is clipped until "
            f"{_SIGHTINGS} different transitions have paid about as much. If it is meant, raise "
            "RewardGuard.trusted."
        )

    def _has_nothing_to_do(self, rewards: Tensor) -> bool:
        if self.trusted is None:
            return True
        alone = can_branch_on(rewards) and not has_peers()
        return alone and rewards.abs().max().item() <= self.trusted

    @torch.no_grad()
    def _limits(self, rewards: Tensor, hashes: Tensor, record: bool) -> tuple[Tensor, Tensor]:
        """From (n,) rewards and hashes: the largest magnitude to accept, and what to clip to."""
        assert self.trusted is not None
        sizes = rewards.abs().nan_to_num(0, 0)
        many = min(len(sizes), max(2 * _SIGHTINGS, int(RARE_FRACTION * len(sizes))))
        peaks = self.calibration.scatter_reduce(0, hashes % _BUCKETS, sizes, "amax")
        peaks = peaks.maximum(sizes.topk(many).values[-1])
        if record:
            self.calibration.copy_(max_over_ranks(peaks).where(peaks > self.trusted, 0))
        usual = peaks.topk(_SIGHTINGS).values[-1]
        limit = (OUTLIER_RATIO * usual).clamp(min=self.trusted)
        size, place = sizes.max(0, keepdim=True)
        self.outlier.copy_(torch.where(size > limit, rewards[place], self.outlier)[0])
        if can_branch_on(sizes):
            self._warn_of_outlier()
        # It stays the best or the worst of all outcomes.
        return limit, torch.where(usual > 0, 2 * usual, 1)

    def forward(self, batch: Batch) -> Batch:
        """The batch, or a copy with its outliers clipped. In training, every rank must call it."""
        if self._has_nothing_to_do(batch.rl2s[..., 0]) and self._has_nothing_to_do(batch.rews):
            return batch
        real = (batch.rl2s != MAGIC_PAD_VAL).any(-1, keepdim=True)
        # A window's first timestep holds a reward too: that of the transition before the window.
        rewards = torch.cat([batch.rl2s[:, :1, :1], batch.rews], 1).float().where(real, 0)
        hashes = _hashes([batch.rl2s, batch.time_idxs, *batch.obs.values()])
        limits = self._limits(rewards.flatten(), hashes, self.training)
        batch = copy.copy(batch)
        batch.rews = _clipped(batch.rews, *limits)
        batch.rl2s = torch.cat([_clipped(batch.rl2s[..., :1], *limits), batch.rl2s[..., 1:]], -1)
        return batch

    def of_fresh(self, fragments: Sequence[Trajectory], first: int) -> Sequence[Trajectory]:
        """The same for on-policy data, whose transitions are numbered from `first`, not hashed."""
        rewards = torch.from_numpy(np.concatenate([one.rews[:, 0] for one in fragments]))
        if self._has_nothing_to_do(rewards):
            return fragments
        rewards = rewards.to(self.calibration.device)
        numbers = first + torch.arange(len(rewards), device=rewards.device)
        limit, stand_in = map(float, self._limits(rewards, numbers, record=True))
        self._warn_of_outlier()

        def clipped(fragment: Trajectory) -> Trajectory:
            rl2s = fragment.rl2s.copy()
            far = np.abs(rl2s[:, 0]) > limit
            rl2s[far, 0] = np.sign(rl2s[far, 0]) * stand_in
            return dataclasses.replace(fragment, rl2s=rl2s)

        return [clipped(one) if np.abs(one.rews).max() > limit else one for one in fragments]


def _clipped(rewards: Tensor, limit: Tensor, stand_in: Tensor) -> Tensor:
    """What is not finite stays, so that the update is skipped and reported."""
    far = (rewards.abs() > limit) & rewards.isfinite()
    return torch.where(far, rewards.sign() * stand_in, rewards)


def _hashes(fields: list[Tensor]) -> Tensor:
    """(B * L,) from (B, L, ...) fields. Integer sums are the same in a batch of any shape."""
    rows = [field.reshape(fields[0].shape[:2].numel(), -1) for field in fields if field.numel()]
    some = [row[:, :: -(-row.shape[1] // _HASHED_ENTRIES)].float() for row in rows]
    bits = torch.cat(some, 1).view(torch.int32).long()
    return (bits * torch.arange(1, 1 + bits.shape[1], device=bits.device)).sum(1)
