"""Counts how often observations like a given one have been replayed."""

import math

import numpy as np
import torch
import torch.nn.functional as F
from gymnasium import spaces
from torch import Tensor, nn

from amago_like.errors import ConfigError
from amago_like.nets.layers.frames import Frames
from amago_like.nets.layers.statistics import RunningMoments, mean_over_ranks
from amago_like.nets.tstep_encoders import Observations

_TABLES, _BITS = 4, 14
_MOST_ENTRIES = 1024  # of one observation key; a larger one is averaged down
_POOLED_SIDE = 12
_FORGETTING = 1e-3  # at each update, since the codes drift with the running statistics
_GOLDEN_ANGLE = 2.39996  # its multiples spread whole numbers evenly around a circle
_WAVES = 8  # that describe one category


class VisitCounts(nn.Module):
    """Counts observations by their SimHash codes (Tang et al., 2017), in several tables.

    A code says on which side of some random planes the standardised observation lies.
    """

    pure = fixed_shapes = True
    averaged_over_ranks = ("counts",)
    counts: Tensor
    planes: Tensor
    offsets: Tensor
    place_values: Tensor

    def __init__(self, obs_space: spaces.Dict) -> None:
        super().__init__()
        self.obs_space = obs_space
        blank = {key: torch.zeros(1, *(leaf.shape or ())) for key, leaf in obs_space.items()}
        width = self._flatten(blank).shape[1]
        generator = torch.Generator().manual_seed(0)  # so that the planes need not be saved
        planes = torch.randn(width + 1, _TABLES * _BITS, generator=generator)
        self.register_buffer("planes", planes[1:], persistent=False)
        self.register_buffer("offsets", planes[0], persistent=False)
        self.register_buffer("place_values", 2 ** torch.arange(_BITS), persistent=False)
        self.register_buffer("counts", torch.zeros(_TABLES, 2**_BITS))
        self.moments = RunningMoments(torch.zeros(width), beta=1e-4, has_prior=False)

    def _flatten(self, obs: Observations) -> Tensor:
        if missing := sorted(set(self.obs_space) - set(obs)):
            raise ConfigError(
                f"The batch lacks the observations {missing}, whose novelty is counted. If a "
                "relabeler removes them, set Agent.explorer = False."
            )
        return torch.cat([_entries(obs[key], leaf) for key, leaf in self.obs_space.items()], dim=1)

    @torch.no_grad()
    def forward(self, obs: Observations, counted: Tensor) -> Tensor:
        """Return the (T,) novelty of consecutive observations, and count those that are marked.

        The novelty is 1 / sqrt(1 + count). It is 0 where nothing has changed since the timestep
        before, or an agent would be paid for standing still in a rare place.
        """
        flat = self._flatten(obs)
        if self.training:
            self.moments.observe(flat, counted[:, None])
        variance = (self.moments.nu - self.moments.mu.square()).clamp(min=0)
        varies = variance > 1e-6 * self.moments.nu
        standard = (flat - self.moments.mu) * (variance + 1e-20).rsqrt()
        projected = (standard.clamp(-10, 10) * varies) @ self.planes
        # In few dimensions, planes through the mean would tell directions apart but no distances.
        bits = projected > self.offsets * varies.sum().clamp(max=4).sqrt()
        codes = (bits.view(-1, _TABLES, _BITS) * self.place_values).sum(-1).T
        if self.training:
            seen = torch.zeros_like(self.counts)
            seen.scatter_add_(1, codes, counted.float().expand_as(codes))
            self.counts.mul_(1 - _FORGETTING).add_(mean_over_ranks(seen))
        novelty = (1 + self.counts.gather(1, codes)).rsqrt().mean(0)
        return novelty * (flat != flat.roll(1, 0)).any(-1)


def _entries(values: Tensor, space: spaces.Space) -> Tensor:
    """Flatten (T, ...) values into numbers that are close where the observations are alike."""
    shape = space.shape or ()
    flat = values.float().reshape(len(values), -1)
    if math.prod(shape) > _MOST_ENTRIES:
        if len(shape) not in (2, 3, 4):
            return F.adaptive_avg_pool1d(flat, _MOST_ENTRIES)
        frames = Frames(shape)(flat.view(1, -1, *shape)).permute(0, 3, 1, 2)
        pooled = F.adaptive_avg_pool2d(frames, _POOLED_SIDE).flatten(1)
        return pooled[:, :: math.ceil(pooled.shape[1] / _MOST_ENTRIES)]
    if np.dtype(space.dtype).kind in "fb":
        return flat
    # Whole numbers may be ids, of which neighbours are no more alike than any others.
    if isinstance(space, spaces.Box):
        return (flat * _GOLDEN_ANGLE).cos()
    rates = _GOLDEN_ANGLE * torch.arange(1, 1 + _WAVES, device=flat.device).sqrt()
    return (flat[..., None] * rates).cos().flatten(1)
