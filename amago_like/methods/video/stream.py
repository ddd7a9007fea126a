"""Windows of the clips that a user's own loader gives."""

import itertools
import random
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from gymnasium import spaces

from amago_like.errors import ConfigError
from amago_like.loading import Batch, StreamDataset
from amago_like.loading.datasets.base import BatchSize
from amago_like.methods.video.cache import FEATURES, PICTURES, require_matching
from amago_like.methods.video.clip_data import (
    ClipData,
    as_batch,
    bounds_of,
    box_between,
    join_actions,
    spaces_for,
    strided_starts,
)
from amago_like.nets.layers.frames import Frames
from amago_like.seeding import borrowed_globals
from amago_like.settings import configurable

__all__ = ["ClipStream"]

_BATCHES_FOR_STATISTICS = 8


@configurable("methods.video")
class ClipStream(ClipData, StreamDataset):
    """A `StreamDataset` of clips. Windows are cut first, and then encoded; nothing is cached.

    Args:
        loader: An iterable of dicts: `frames`, (B, L, ...) images as uint8 or from 0 to 1, and
            `actions`, (B, L-1, A) as the env takes them.
        action_bounds: (low, high) of those actions, for a run without the env. The default is their
            range in the first batches.
    """

    def __init__(self, loader: Any, action_bounds: Sequence[Any] | None = None) -> None:
        StreamDataset.__init__(self, loader)
        self.action_bounds = action_bounds

    def _first_items(self) -> Iterable[tuple[torch.Tensor, np.ndarray]]:
        with borrowed_globals(0):
            items = list(itertools.islice(self._start(), _BATCHES_FOR_STATISTICS))
        if not items:
            raise ConfigError("The loader gives no batches.")
        return map(self._unpack, items)

    def env_spaces(self) -> tuple[spaces.Space, spaces.Space]:
        frames, actions = zip(*self._first_items(), strict=True)
        seen = np.concatenate([some.reshape(-1, some.shape[-1]) for some in actions])
        given = self.action_bounds and box_between(self.action_bounds, seen.shape[1])
        return spaces_for(frames[0].shape[2:], given or bounds_of(seen))

    def expect_agent(self, agent: torch.nn.Module) -> None:
        super().expect_agent(agent)
        batches = [self._cut(*item, [0] * len(item[0]), None) for item in self._first_items()]
        actions = torch.cat([batch.actions.flatten(0, 1) for batch in batches])
        self._agent.fit_scales(batches, actions.numpy())

    def _unpack(self, item: Any) -> tuple[torch.Tensor, np.ndarray]:
        if not (isinstance(item, Mapping) and {"frames", "actions"} <= item.keys()):
            raise ConfigError("Each item of the loader must be a dict of 'frames' and 'actions'.")
        frames, actions = (torch.as_tensor(item[key]).cpu() for key in ("frames", "actions"))
        if frames.ndim != 5 or actions.ndim != 3 or len(frames) != len(actions):
            raise ConfigError(
                f"The loader gave frames of {tuple(frames.shape)} and actions of "
                f"{tuple(actions.shape)}, not (B, L, 3, height, width) and (B, L-1, A)."
            )
        require_matching("A batch of the loader", frames.shape[1], actions.shape[1])
        if frames.dtype != torch.uint8:
            if not (frames.min() >= 0 and frames.max() <= 1):
                raise ConfigError("The loader's frames must be uint8, or lie from 0 to 1.")
            frames = (frames * 255).round().byte()
        pictures = Frames(tuple(frames.shape[2:]))(frames)
        return pictures.unflatten(0, frames.shape[:2]), actions.float().numpy()

    def _steps_in(self, frames: torch.Tensor) -> int:
        if (steps := (frames.shape[1] - 1) // self._agent.frame_skip) < self._agent.num_hist:
            name = "A batch of the loader"
            raise ConfigError(self._too_short(name, frames.shape[1], self._agent.num_hist))
        return steps

    def _cut(
        self, frames: torch.Tensor, actions: np.ndarray, starts: list[int], length: int | None
    ) -> Batch:
        agent, skip = self._agent, self._agent.frame_skip
        length = length or self._steps_in(frames)
        spans = [(row, start * skip, (start + length) * skip) for row, start in enumerate(starts)]
        kept = torch.cat([frames[row, first : last + 1 : skip] for row, first, last in spans])
        pictures = agent.encoder.resize(kept.to(self._device))
        obs = {FEATURES: agent.encoder(pictures), PICTURES: pictures}
        stored = (self._stored_form("The loader", actions[r, a:b], True) for r, a, b in spans)
        return as_batch(
            {name: values.unflatten(0, (len(spans), -1)).cpu() for name, values in obs.items()},
            np.stack([join_actions(own, skip) for own in stored]),
        )

    def to_batch(self, item: Any, seed: int) -> Batch:
        frames, actions = self._unpack(item)
        length, rng = self._agent.num_hist, random.Random(seed)
        starts = [rng.randint(0, self._steps_in(frames) - length) for _ in frames]
        return self._cut(frames, actions, starts, length)

    def held_out_windows(self, size: BatchSize, length: int) -> Iterator[Batch]:
        for frames, actions in map(self._unpack, self._start()):
            for start in strided_starts(self._steps_in(frames), length):
                yield self._cut(frames, actions, [start] * len(frames), length)
