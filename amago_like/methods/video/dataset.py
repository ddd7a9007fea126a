"""Windows of clips whose features are cached."""

import functools
import itertools
import math
import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, cast

import numpy as np
from gymnasium import spaces
from torch import nn

from amago_like.errors import ConfigError, warn
from amago_like.loading import Batch
from amago_like.loading.datasets.base import BatchSize
from amago_like.loading.logged_actions import convert_actions
from amago_like.loading.protocols import RunSettings
from amago_like.methods.video.cache import FEATURES, PICTURES, FeatureCache, read_rows
from amago_like.methods.video.clip_data import (
    IMAGE,
    PROPRIO,
    ClipData,
    as_batch,
    bounds_of,
    box_between,
    join_actions,
    shuffled_batches,
    strided_starts,
)
from amago_like.methods.video.sources import Clip, ClipSource, SourceRun
from amago_like.settings import Count, Fraction, configurable
from amago_like.spaces import Arrays, action_codec
from amago_like.system.files import PathLike
from amago_like.system.seeding import derive_seed

_NAMED_SHORT_CLIPS, _CLIPS_FOR_STATISTICS = 3, 512


@dataclass(eq=False)
class _CachedClip:
    path: Path
    episode: str
    actions: np.ndarray  # (steps, frame_skip x A)
    in_memory: Arrays = field(default_factory=dict)

    def rows(self, name: str, start: int, stop: int) -> np.ndarray:
        if name in self.in_memory:
            return self.in_memory[name][start:stop]
        return read_rows(self.path, name, start, stop)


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
        self.training: list[_CachedClip] = []
        self.held_out: list[_CachedClip] = []

    def configure_from_experiment(self, experiment: RunSettings) -> None:
        super().configure_from_experiment(experiment)
        run = cast(SourceRun, experiment)
        if self._wants_proprio:
            self.source.proprio_key = self.source.proprio_key or PROPRIO
        self._ranks, self._console = run.ranks, run.console
        self._prepare = functools.partial(self.source.prepare, run, held_out=self._is_val_dataset)

    def _prepare_once(self) -> None:
        """Prepare the source. That may take long, so it is put off until the clips are needed."""
        if not self._prepared:
            self._prepare()
            self._prepared = True

    def _clips(self) -> Iterator[Clip]:
        self._prepare_once()
        clip = None
        for clip in self.source.clips():
            yield clip
        if clip is None:
            place = getattr(self.source, "folder", "its dataset")
            raise ConfigError(f"{type(self.source).__name__} found no clips in {place}.")

    def env_spaces(self) -> tuple[spaces.Space, spaces.Space]:
        return self._spaces

    @functools.cached_property
    def _spaces(self) -> tuple[spaces.Space, spaces.Space]:
        first = next(self._clips())
        width, known = first.actions.shape[1], self.source.action_space()
        actions = known or spaces.Box(-1, 1, (width,))
        if self.action_bounds is not None:
            actions = box_between(self.action_bounds, width)
        elif self.source.in_env_units and known is None:
            alike = [clip.actions for clip in self._clips() if clip.actions.shape[1] == width]
            actions = bounds_of(np.concatenate(alike)) if len(first.actions) else actions
        return self._spaces_for(first.read_frames().shape[1:], actions, first.proprio)

    def expect_agent(self, agent: nn.Module) -> None:
        super().expect_agent(agent)
        self._match_image_key()
        model, ranks = self._agent, self._ranks
        if model.proprio_size:
            self.source.proprio_key = self.source.proprio_key or PROPRIO
        cache = FeatureCache(self.cache_dir, model.encoder, model.frame_skip)
        self._cache_folder = cache.folder
        self._prepare_once()  # or its time would count in the encoding's progress bar
        if ranks.count > 1:  # share the work first; on one disk nothing is then left to do
            for mine in itertools.islice(self._clips(), ranks.rank, None, ranks.count):
                cache.fill(mine, self._device)
            ranks.sum(0)  # a barrier
        self._split(self._fill(cache))
        self._names = [FEATURES] if model.decoder is None else [FEATURES, PICTURES]
        room = self.memory_bytes
        for name, clip in itertools.product(self._names, self.training + self.held_out):
            if room > 0:
                clip.in_memory[name] = read_rows(clip.path, name, 0, len(clip.actions) + 1)
                room -= clip.in_memory[name].nbytes
        if model.proprio_size:
            self._names.append(PROPRIO)
        some = self.training[:: math.ceil(len(self.training) / _CLIPS_FOR_STATISTICS)]
        everything = (as_batch(*self._cut([(c, 0)], len(c.actions))) for c in some)
        model.fit_scales(everything, np.concatenate([clip.actions for clip in self.training]))

    def _match_image_key(self) -> None:
        source, planned_from = self.source, self._agent.image_key
        if source.image_key is None and planned_from != IMAGE:
            source.image_key = planned_from
        elif source.image_key in self._agent.obs_space.keys() - {planned_from}:
            raise ConfigError(
                f"The clips show '{source.image_key}', but plans would start from "
                f"'{planned_from}'. Set VideoWorldModel.image_key to match."
            )

    def _fill(self, cache: FeatureCache) -> list[_CachedClip]:
        kept, short, agent = [], [], self._agent
        for clip in self._console.counting(self._clips(), "Encoding", "clips"):
            path, frames = cache.fill(clip, self._device)
            followed = clip.actions[: frames - 1]
            actions = self._stored_form(clip.name, followed, self.source.in_env_units)
            # Without an env or a known space, [-1, 1] stands for whatever bounds the clips had.
            if clip.action_space and (self._has_env or self.source.action_space()):
                actions = convert_actions(actions, action_codec(clip.action_space), self._codec)
            proprio = self._proprio_of(clip.name, clip.proprio, frames)
            if len(actions) < agent.num_hist * agent.frame_skip:
                short.append(self._too_short(clip.name, frames, agent.num_hist))
            else:
                kept.append(
                    _CachedClip(path, clip.episode, join_actions(actions, agent.frame_skip))
                )
                if proprio is not None:
                    kept[-1].in_memory[PROPRIO] = proprio[:: agent.frame_skip]
        if not kept:
            raise ConfigError(f"{short[0]} No clip is long enough: lower num_hist or frame_skip.")
        if short and self._is_main:
            named = "\n  ".join(short[:_NAMED_SHORT_CLIPS])
            warn(f"{len(short)} of the clips are too short, and are left out:\n  {named}")
        return kept

    def _split(self, clips: list[_CachedClip]) -> None:
        episodes = sorted({clip.episode for clip in clips}, key=derive_seed)
        count = max(int(self.holds_out), round(self.held_out_share * len(episodes)))
        if count >= len(episodes):
            raise ConfigError(
                f"Holding out {count} of {len(episodes)} episodes leaves none to train on. Add "
                "episodes, or lower ClipDataset.held_out_share."
            )
        unseen = set(episodes[:count])
        self.training = [clip for clip in clips if clip.episode not in unseen]
        self.held_out = [clip for clip in clips if clip.episode in unseen]

    def get_description(self) -> str:
        steps = sum(len(clip.actions) for clip in self.training)
        return (
            f"{len(self.training):,} clips ({steps:,} steps), and {len(self.held_out):,} held out; "
            f"features in {self._cache_folder}"
        )

    def _cut(
        self, places: Sequence[tuple[_CachedClip, int]], length: int
    ) -> tuple[Arrays, np.ndarray]:
        obs = {
            name: np.stack([clip.rows(name, start, start + length + 1) for clip, start in places])
            for name in self._names
        }
        return obs, np.stack([clip.actions[start : start + length] for clip, start in places])

    def numbered_batch(self, size: BatchSize, seed: int, number: int) -> Batch:
        rows, length, places = self._rows(size), self._agent.num_hist, []
        starts = random.Random(derive_seed(seed, number))
        for row in range(number * rows, (number + 1) * rows):
            passes, turn = divmod(row, len(self.training))
            order = _order(len(self.training), derive_seed(seed, "pass", passes))
            clip = self.training[order[turn]]
            places.append((clip, starts.randint(0, len(clip.actions) - length)))
        return as_batch(*self._cut(places, length))

    def sample_batch(self, size: BatchSize, seed: int) -> Batch:
        return self.numbered_batch(size, seed, 0)

    def held_out_windows(self, size: BatchSize, length: int) -> Iterator[Batch]:
        clips = self.training + self.held_out if self._is_val_dataset else self.held_out
        places = [
            (clip, start) for clip in clips for start in strided_starts(len(clip.actions), length)
        ]
        batches = shuffled_batches(places, self._rows(size))
        return (as_batch(*self._cut(some, length)) for some in batches)

    def batch_to_show(self, size: BatchSize, seed: int) -> Batch:
        clips = sorted(self.held_out or self.training, key=lambda clip: -len(clip.actions))
        shown = clips[: self._rows(size)]
        length = min(2 * self._agent.rollout_steps, len(shown[-1].actions))
        return as_batch(*self._cut([(clip, 0) for clip in shown], length))


@functools.lru_cache(maxsize=2)
def _order(count: int, seed: int) -> np.ndarray:
    return np.random.default_rng(seed).permutation(count)
