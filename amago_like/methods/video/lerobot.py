"""Reads the clips of a LeRobot dataset, either to encode them all beforehand or as a stream."""

import functools
import hashlib
import math
import random
from collections.abc import Iterator

import torch
from gymnasium import spaces

from amago_like.errors import ConfigError
from amago_like.loading import Batch
from amago_like.loading.datasets.base import BatchSize
from amago_like.loading.lerobot.order import EpisodeOrder
from amago_like.loading.lerobot.reader import ACTION, LeRobotReader, RobotEpisode
from amago_like.methods.video.cache import PICTURES
from amago_like.methods.video.clip_data import ClipData, ClipSteps
from amago_like.methods.video.sources import Clip, ClipSource
from amago_like.settings import Count, configurable
from amago_like.system.seeding import derive_seed

_STEPS_TO_KEEP = 48  # model steps that are read of an episode, for validation or for statistics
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
        self._openings: list[ClipSteps] = []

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
        span = self._agent.num_hist * self._agent.frame_skip
        self._order = EpisodeOrder(self.reader, span, span + 1, self._hold_out)
        if not self._agent.fitted:
            episodes = self._order.training
            some = episodes[:: math.ceil(len(episodes) / _EPISODES_FOR_STATISTICS)]
            self._fit_scales([self._opening(episode) for episode in some])

    def _read(self, episode: RobotEpisode, first: int, length: int) -> ClipSteps:
        """Decode `length` steps of the model, from the frame `first` on."""
        reader, skip = self.reader, self._agent.frame_skip
        name, rows = f"Episode {episode.number} of {reader.name}", reader.rows(episode)
        last = first + length * skip
        frames = reader.frames(episode, range(first, last + 1, skip))
        # The encoder resizes them, as it does the frames that are planned from.
        pictures = self._agent.encoder.resize(torch.tensor(frames)).numpy()
        actions = self._stored_form(name, rows[ACTION][first:last], in_env_units=True)
        proprio = rows[reader.state][first : last + 1] if reader.state else None
        return self._steps_of(name, {PICTURES: pictures}, actions, proprio)

    def _opening(self, episode: RobotEpisode) -> ClipSteps:
        steps = (episode.frames - 1) // self._agent.frame_skip
        return self._read(episode, 0, min(_STEPS_TO_KEEP, steps))

    def _held_out_clips(self) -> list[ClipSteps]:
        if not self._openings:
            episodes = self._order.held_out or self._order.training[:_EPISODES_FOR_STATISTICS]
            self._openings = [self._opening(episode) for episode in episodes]
        return self._openings

    def numbered_batch(self, size: BatchSize, seed: int, number: int) -> Batch:
        rows, length = self._rows(size), self._agent.num_hist
        rng = random.Random(derive_seed(seed, number))
        windows = []
        for place in range(number * rows, (number + 1) * rows):
            episode = self._order.at(seed, place)
            first = rng.randrange(episode.frames - length * self._agent.frame_skip)
            windows.append((self._read(episode, first, length), 0))
        return self._batch_of(windows, length)

    def sample_batch(self, size: BatchSize, seed: int) -> Batch:
        return self.numbered_batch(size, seed, 0)
