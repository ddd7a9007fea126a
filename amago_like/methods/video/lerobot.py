"""Clips of a LeRobot dataset: all encoded beforehand, or streamed."""

import functools
import hashlib
import math
import random
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from gymnasium import spaces

from amago_like.errors import ConfigError
from amago_like.loading import Batch
from amago_like.loading.datasets.base import BatchSize
from amago_like.loading.lerobot.order import EpisodeOrder
from amago_like.loading.lerobot.reader import ACTION, LeRobotReader, RobotEpisode
from amago_like.methods.video.clip_data import (
    ClipData,
    RawWindow,
    shuffled_batches,
    strided_starts,
)
from amago_like.methods.video.sources import Clip, ClipSource
from amago_like.settings import Count, configurable
from amago_like.system.seeding import derive_seed

_STEPS_TO_KEEP = 48  # of the model, from each episode that is held out or gives statistics
_EPISODES_FOR_STATISTICS = 32


def _with_one_colour_camera(reader: LeRobotReader | None) -> LeRobotReader:
    reader = reader or LeRobotReader()
    if len(reader.cameras) != 1:
        raise ConfigError(
            f"The world model reads one camera. Set LeRobotReader.camera to one of those of "
            f"{reader.name}: {reader.cameras}"
        )
    if reader.depths:
        raise ConfigError(
            f"{reader.cameras[0]} of {reader.name} is a depth camera, and the world model encodes "
            "colour images. Set LeRobotReader.camera to a colour camera."
        )
    return reader


@configurable("methods.video")
class LeRobotClips(ClipSource):
    """Gives each episode as a clip. If their features would fill the disk, use `LeRobotStream`.

    Args:
        reader: The `LeRobotReader`. By default, one with its gin bindings.
    """

    in_env_units = True

    def __init__(self, reader: LeRobotReader | None = None) -> None:
        self.reader = _with_one_colour_camera(reader)

    def action_space(self) -> spaces.Space:
        return self.reader.action_space()

    def clips(self) -> Iterator[Clip]:
        reader, camera = self.reader, self.reader.cameras[0]
        for one in reader.episodes:
            rows, name = reader.rows(one), f"Episode {one.number} of {reader.name}"
            version = reader.files.version(reader.file_of_frames(one, camera))
            video, start_seconds = one.videos.get(camera, (None, 0.0))
            facts = version, camera, one.number, one.frames, one.table, video, start_seconds
            digest = hashlib.sha256(repr(facts).encode()).hexdigest()
            frames = functools.partial(reader.frames, one, range(one.frames))
            actions, proprio = rows[ACTION][:-1], rows.get(reader.state or "")
            yield Clip(name, str(one.number), digest, actions, frames, proprio)


@configurable("methods.video")
class LeRobotStream(ClipData):
    """Fetches, decodes and encodes windows as they are sampled. No features are cached.

    Args:
        reader: The `LeRobotReader`. By default, one with its gin bindings.
        held_out_episodes: The most that are kept for validation. Their first frames stay in memory.
        clip_actions: Clip actions that are outside the action space, in place of refusing them.
    """

    def __init__(
        self,
        reader: LeRobotReader | None = None,
        held_out_episodes: Count = 32,
        clip_actions: bool = False,
    ) -> None:
        super().__init__()
        self.reader = _with_one_colour_camera(reader)
        self.clip_actions = clip_actions
        self._hold_out, self.holds_out = held_out_episodes, held_out_episodes > 0

    def get_description(self) -> str:
        training, held_out = len(self._order.training), len(self._order.held_out)
        return f"{training:,} episodes, and {held_out:,} held out, streamed from {self.reader.name}"

    def env_spaces(self) -> tuple[spaces.Space, spaces.Space]:
        reader, first = self.reader, self.reader.episodes[0]
        proprio = reader.rows(first).get(reader.state or "")
        shape = reader.frames(first, range(1)).shape[1:]
        return self._spaces_for(shape, reader.action_space(), proprio)

    def expect_agent(self, agent: torch.nn.Module) -> None:
        super().expect_agent(agent)
        model = self._agent
        span = model.num_hist * model.frame_skip
        self._order = order = EpisodeOrder(self.reader, span, span + 1, self._hold_out)
        if not model.fitted:
            some = order.training[:: math.ceil(len(order.training) / _EPISODES_FOR_STATISTICS)]
            openings = [self._opening(one) for one in some]
            batches = (self._encoded([one]) for one in openings)
            model.fit_scales(batches, np.concatenate([one.actions for one in openings]))

    def _steps(self, episode: RobotEpisode) -> int:
        return (episode.frames - 1) // self._agent.frame_skip

    def _window(self, episode: RobotEpisode, first: int, length: int) -> RawWindow:
        """Return the window that begins at the frame `first`, and has `length` model steps."""
        reader, skip = self.reader, self._agent.frame_skip
        rows, steps = reader.rows(episode), range(first, first + length * skip + 1, skip)
        # The encoder's own resizing, so that a frame that is planned from is treated alike.
        frames = self._agent.encoder.resize(torch.tensor(reader.frames(episode, steps)))
        name = f"Episode {episode.number} of {reader.name}"
        proprio = self._proprio_of(name, rows.get(reader.state or ""), episode.frames)
        actions = self._stored_form(name, rows[ACTION][first : steps[-1]], in_env_units=True)
        return RawWindow(
            frames, actions.reshape(length, -1), None if proprio is None else proprio[steps]
        )

    def _opening(self, episode: RobotEpisode) -> RawWindow:
        return self._window(episode, 0, min(_STEPS_TO_KEEP, self._steps(episode)))

    @functools.cached_property
    def _held_out(self) -> Sequence[RawWindow]:
        episodes = self._order.held_out or self._order.training[:_EPISODES_FOR_STATISTICS]
        return [self._opening(one) for one in episodes]

    def numbered_batch(self, size: BatchSize, seed: int, number: int) -> Batch:
        rows, length, windows = self._rows(size), self._agent.num_hist, []
        rng, span = random.Random(derive_seed(seed, number)), length * self._agent.frame_skip
        for place in range(number * rows, (number + 1) * rows):
            episode = self._order.at(seed, place)
            windows.append(self._window(episode, rng.randrange(episode.frames - span), length))
        return self._encoded(windows)

    def sample_batch(self, size: BatchSize, seed: int) -> Batch:
        return self.numbered_batch(size, seed, 0)

    def held_out_windows(self, size: BatchSize, length: int) -> Iterator[Batch]:
        windows = [
            one.cut(start, length)
            for one in self._held_out
            for start in strided_starts(len(one.actions), length)
        ]
        return map(self._encoded, shuffled_batches(windows, self._rows(size)))

    def batch_to_show(self, size: BatchSize, seed: int) -> Batch:
        shown = sorted(self._held_out, key=lambda one: -len(one.actions))[: self._rows(size)]
        length = min(2 * self._agent.rollout_steps, len(shown[-1].actions))
        return self._encoded([one.cut(0, length) for one in shown])
