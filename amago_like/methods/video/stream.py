"""Windows of the clips that a user's own loader gives."""

import itertools
import random
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium import spaces

from amago_like.errors import ConfigError
from amago_like.loading import Batch, StreamDataset
from amago_like.loading.datasets.base import BatchSize
from amago_like.methods.video.cache import PICTURES, require_matching
from amago_like.methods.video.clip_data import PROPRIO, ClipData, ClipSteps, bounds_of, box_between
from amago_like.nets.layers.frames import Frames
from amago_like.settings import configurable
from amago_like.system.seeding import borrowed_globals

_BATCHES_FOR_STATISTICS = 8


class _Item(NamedTuple):
    """A batch of the loader, once it has been checked."""

    frames: np.ndarray  # (B, L, height, width, 1 or 3) uint8
    actions: np.ndarray  # (B, L-1, A)
    proprio: np.ndarray | None  # (B, L, D)


def _unpack(item: Any) -> _Item:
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
    pictures = Frames(tuple(frames.shape[2:]))(frames).unflatten(0, frames.shape[:2])
    proprio = torch.as_tensor(item[PROPRIO]).float().cpu().numpy() if PROPRIO in item else None
    followed = actions[:, : frames.shape[1] - 1]
    return _Item(pictures.numpy(), followed.float().numpy(), proprio)


@configurable("methods.video")
class ClipStream(ClipData, StreamDataset):
    """A `StreamDataset` of clips. Windows are cut first, and then encoded; nothing is cached.

    Args:
        loader: An iterable of dicts: `frames`, (B, L, ...) images as uint8 or from 0 to 1;
            `actions`, (B, L-1, A) or (B, L, A), as the env takes them; and perhaps `proprio`,
            (B, L, D).
        action_bounds: (low, high) of those actions, for a run without the env. The default is their
            range in the first batches.
        clip_actions: Clip actions that are outside the action space, in place of refusing them.
    """

    def __init__(
        self, loader: Any, action_bounds: Sequence[Any] | None = None, clip_actions: bool = False
    ) -> None:
        StreamDataset.__init__(self, loader)
        self.action_bounds = action_bounds
        self.clip_actions = clip_actions

    def _first_items(self, count: int = _BATCHES_FOR_STATISTICS) -> list[_Item]:
        with borrowed_globals(0):
            items = list(itertools.islice(self._start(), count))
        if not items:
            raise ConfigError("The loader gives no batches.")
        return [_unpack(item) for item in items]

    def env_spaces(self) -> tuple[spaces.Space, spaces.Space]:
        frames, actions, proprio = zip(*self._first_items(), strict=True)
        seen = np.concatenate([some.reshape(-1, some.shape[-1]) for some in actions])
        given = self.action_bounds and box_between(self.action_bounds, seen.shape[1])
        return self._spaces_for(frames[0].shape[2:], given or bounds_of(seen), proprio[0])

    def expect_agent(self, agent: torch.nn.Module) -> None:
        super().expect_agent(agent)
        self._fit_scales([clip for item in self._first_items() for clip in self._clips_in(item)])

    def _clips_in(self, item: _Item) -> list[ClipSteps]:
        reason = self._why_too_short("A batch of the loader", item.frames.shape[1])
        if reason:
            raise ConfigError(reason)
        clips = []
        for row, frames in enumerate(item.frames):
            obs = {PICTURES: frames[:: self._agent.frame_skip]}
            actions = self._stored_form("The loader", item.actions[row], in_env_units=True)
            proprio = None if item.proprio is None else item.proprio[row]
            clips.append(self._steps_of("Each clip of the loader", obs, actions, proprio))
        return clips

    def to_batch(self, item: Any, seed: int) -> Batch:
        length, rng = self._agent.num_hist, random.Random(seed)
        clips = self._clips_in(_unpack(item))
        windows = [(clip, rng.randint(0, len(clip.actions) - length)) for clip in clips]
        return self._batch_of(windows, length)

    def _held_out_clips(self) -> list[ClipSteps]:
        return self._clips_in(self._first_items(1)[0])

    def held_out_windows(self, size: BatchSize, length: int) -> Iterator[Batch]:
        """Yield the windows of one whole pass, without holding more than one item of it."""
        for item in self._start():
            clips = self._clips_in(_unpack(item))
            yield from self._all_windows(clips, len(clips), length)
