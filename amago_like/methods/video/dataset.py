"""Windows of clips whose features are cached."""

import functools
import itertools
import random
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces
from torch import nn

from amago_like.errors import ConfigError, warn
from amago_like.loading import Batch
from amago_like.loading.datasets.base import BatchSize
from amago_like.loading.logged_actions import convert_actions
from amago_like.methods.video.cache import FEATURES, PICTURES, CachedRows, FeatureCache
from amago_like.methods.video.clip_data import (
    IMAGE,
    PROPRIO,
    ClipData,
    ClipSteps,
    bounds_of,
    box_between,
)
from amago_like.methods.video.sources import Clip, ClipSource
from amago_like.settings import Count, Fraction, configurable
from amago_like.spaces import action_codec
from amago_like.system.files import PathLike
from amago_like.system.seeding import derive_seed

_NAMED_SHORT_CLIPS = 3


@configurable("methods.video")
class ClipDataset(ClipData):
    """Each pass over the training clips, in a new order, takes one random window from each.

    Args:
        source: The `ClipSource` that gives the frames and actions.
        held_out_share: Fraction of episodes kept for validation. The split ignores the run's seed.
        cache_dir: Folder of the feature cache. The default is `~/.cache/amago_like/features`.
        memory_bytes: Bytes of features kept in RAM; the rest is read from disk as it is sampled.
        action_bounds: (low, high) of the env's actions, for a run without that env.
        clip_actions: Clip actions that are outside the action space, in place of refusing them.
    """

    def __init__(
        self,
        source: ClipSource,
        held_out_share: Fraction = 0.1,
        cache_dir: PathLike | None = None,
        memory_bytes: Count = 4 << 30,
        action_bounds: Sequence[Any] | None = None,
        clip_actions: bool = False,
    ) -> None:
        super().__init__()
        self.clip_actions = clip_actions
        self.source, self.held_out_share = source, held_out_share
        self.cache_dir, self.memory_bytes = cache_dir, memory_bytes
        self.action_bounds, self.holds_out = action_bounds, held_out_share > 0
        self._prepared = False
        self.training: list[ClipSteps] = []
        self.held_out: list[ClipSteps] = []

    def _clips(self) -> Iterator[Clip]:
        """Return the source's clips. Preparing it may take long, so that is put off until now."""
        if self._wants_proprio:
            self.source.proprio_key = self.source.proprio_key or PROPRIO
        if not self._prepared:
            self.source.prepare(self._experiment, held_out=self._is_val_dataset)
            self._prepared = True
        clips = iter(self.source.clips())
        first = next(clips, None)
        if first is None:
            place = getattr(self.source, "folder", "its dataset")
            raise ConfigError(f"{type(self.source).__name__} found no clips in {place}.")
        return itertools.chain([first], clips)

    def env_spaces(self) -> tuple[spaces.Space, spaces.Space]:
        return self._spaces

    @functools.cached_property
    def _spaces(self) -> tuple[spaces.Space, spaces.Space]:
        first = next(self._clips())
        width = first.actions.shape[1]
        known = self.source.action_space()
        actions = known or spaces.Box(-1, 1, (width,))
        if self.action_bounds is not None:
            actions = box_between(self.action_bounds, width)
        elif self.source.in_env_units and known is None and len(first.actions):
            alike = [clip.actions for clip in self._clips() if clip.actions.shape[1] == width]
            actions = bounds_of(np.concatenate(alike))
        return self._spaces_for(first.read_frames().shape[1:], actions, first.proprio)

    def expect_agent(self, agent: nn.Module) -> None:
        super().expect_agent(agent)
        self._match_image_key()
        model, ranks = self._agent, self._experiment.ranks
        cache = FeatureCache(self.cache_dir, model.encoder, model.frame_skip)
        self._cache_folder = cache.folder
        if ranks.count > 1:  # share the work first; on one disk nothing is then left to do
            for mine in itertools.islice(self._clips(), ranks.rank, None, ranks.count):
                cache.fill(mine, self._experiment.DEVICE)
            ranks.barrier()
        clips = self._encode_clips(cache)
        self._split(clips)
        room = self.memory_bytes
        for name, (_, clip) in itertools.product((FEATURES, PICTURES), clips):
            if room > 0 and name in clip.obs:
                rows = clip.obs[name] = clip.obs[name][:]
                room -= rows.nbytes
        self._fit_scales(self.training or self.held_out)

    def _match_image_key(self) -> None:
        source, planned_from = self.source, self._agent.image_key
        if source.image_key is None and planned_from != IMAGE:
            source.image_key = planned_from
        elif source.image_key in self._agent.obs_space.keys() - {planned_from}:
            raise ConfigError(
                f"The clips show '{source.image_key}', but plans would start from "
                f"'{planned_from}'. Set VideoWorldModel.image_key to match."
            )

    def _encode_clips(self, cache: FeatureCache) -> list[tuple[str, ClipSteps]]:
        """Fill the cache, and return each clip that is long enough, with its episode."""
        run = self._experiment
        names = [FEATURES] if self._agent.decoder is None else [FEATURES, PICTURES]
        kept, short = [], []
        for clip in run.console.counting(self._clips(), "Encoding", "clips"):
            path, frames = cache.fill(clip, run.DEVICE)
            followed = clip.actions[: frames - 1]
            actions = self._stored_form(clip.name, followed, self.source.in_env_units)
            # Without an env or a known space, [-1, 1] stands for whatever bounds the clips had.
            if clip.action_space and (run.has_env or self.source.action_space()):
                actions = convert_actions(actions, action_codec(clip.action_space), self._codec)
            reason = self._why_too_short(clip.name, frames)
            if reason:
                short.append(reason)
            else:
                obs = {name: CachedRows(path, name) for name in names}
                kept.append((clip.episode, self._steps_of(clip.name, obs, actions, clip.proprio)))
        if not kept:
            raise ConfigError(f"{short[0]} No clip is long enough: lower num_hist or frame_skip.")
        if short and run.ranks.is_main:
            named = "\n  ".join(short[:_NAMED_SHORT_CLIPS])
            warn(f"{len(short)} of the clips are too short, and are left out:\n  {named}")
        return kept

    def _split(self, clips: list[tuple[str, ClipSteps]]) -> None:
        """Hold out whole episodes. A validation dataset holds out all of them."""
        if self._is_val_dataset:
            self.held_out = [clip for _, clip in clips]
            return
        episodes = sorted({episode for episode, _ in clips}, key=derive_seed)
        count = max(int(self.holds_out), round(self.held_out_share * len(episodes)))
        if count >= len(episodes):
            raise ConfigError(
                f"Holding out {count} of {len(episodes)} episodes leaves none to train on. Add "
                "episodes, or lower ClipDataset.held_out_share."
            )
        unseen = set(episodes[:count])
        self.training = [clip for episode, clip in clips if episode not in unseen]
        self.held_out = [clip for episode, clip in clips if episode in unseen]

    def get_description(self) -> str:
        steps = sum(len(clip.actions) for clip in self.training)
        return (
            f"{len(self.training):,} clips ({steps:,} steps), and {len(self.held_out):,} held out; "
            f"features in {self._cache_folder}"
        )

    def numbered_batch(self, size: BatchSize, seed: int, number: int) -> Batch:
        rows, length = self._rows(size), self._agent.num_hist
        rng = random.Random(derive_seed(seed, number))
        windows = []
        for row in range(number * rows, (number + 1) * rows):
            passes, turn = divmod(row, len(self.training))
            order = _order(len(self.training), derive_seed(seed, "pass", passes))
            clip = self.training[order[turn]]
            windows.append((clip, rng.randint(0, len(clip.actions) - length)))
        return self._batch_of(windows, length)

    def sample_batch(self, size: BatchSize, seed: int) -> Batch:
        return self.numbered_batch(size, seed, 0)

    def _held_out_clips(self) -> list[ClipSteps]:
        return self.held_out or self.training


@functools.lru_cache(maxsize=2)
def _order(count: int, seed: int) -> np.ndarray:
    return np.random.default_rng(seed).permutation(count)
