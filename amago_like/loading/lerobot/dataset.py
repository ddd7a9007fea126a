"""A LeRobot dataset as offline data for the sequence agents."""

import itertools
import random
from collections.abc import Iterator
from typing import cast

import numpy as np
import torch
from gymnasium import spaces

from amago_like.errors import ConfigError
from amago_like.loading.batch import Batch, BatchSize, RLData, RLData_pad_collate, window_bounds
from amago_like.loading.datasets.base import RLDataset
from amago_like.loading.lerobot.order import EpisodeOrder
from amago_like.loading.lerobot.reader import (
    ACTION,
    ENVIRONMENT_STATE,
    REWARD,
    LeRobotReader,
    RobotEpisode,
)
from amago_like.loading.logged_actions import encode_actions
from amago_like.loading.protocols import RunSettings
from amago_like.settings import Count, Size, configurable
from amago_like.spaces import action_codec
from amago_like.system.seeding import derive_seed
from amago_like.trajectory import build_rl2s

__all__ = ["LeRobotDataset"]


def _is_image_like(leaf: spaces.Box, own: spaces.Box) -> bool:
    """Return whether resizing is all that the data's frames need to become the env's."""
    if own.dtype == np.uint8:
        return leaf.dtype == np.uint8 and leaf.shape[2:] == (3,)
    is_map = len(leaf.shape) == 2 or leaf.shape[2:] == (1,)
    return is_map and np.issubdtype(leaf.dtype, np.floating)


def _keys_of_cameras(cameras: list[str], image_key: str) -> dict[str, str]:
    """Return each camera by its observation key. Several go by the last parts of their names."""
    if len(cameras) == 1:
        return {image_key: cameras[0]}
    keys = {camera.rpartition(".")[2]: camera for camera in cameras}
    return keys if len(keys) == len(cameras) else {camera: camera for camera in cameras}


@configurable("loading")
class LeRobotDataset(RLDataset):
    """A LeRobot dataset, decoded as it is sampled. Its rewards are "next.reward", or else 0.

    Args:
        reader: The `LeRobotReader`. By default, one with its gin bindings.
        image_key, proprio_key: The observation keys that the frames and the state go under.
            Several cameras go under their own names. A `proprio_key` of None leaves the state out.
        side: Without an env, the height and width that frames are resized to. With one, they take
            the size of its image.
        held_out_episodes: The most that are kept for the validation loss.
        clip_actions: Clip actions that are outside the action space, in place of refusing them.
    """

    knows_action_units = True

    def __init__(
        self,
        reader: LeRobotReader | None = None,
        image_key: str = "image",
        proprio_key: str | None = "proprio",
        side: Size = 96,
        held_out_episodes: Count = 16,
        clip_actions: bool = False,
    ) -> None:
        self.reader = reader or LeRobotReader()
        super().__init__("lerobot")
        self.image_key, self.proprio_key = image_key, proprio_key
        self.clip_actions = clip_actions
        self._hold_out, self.holds_out = held_out_episodes, held_out_episodes > 0
        rows = self.reader.rows(self.reader.episodes[0])
        self._cameras = _keys_of_cameras(self.reader.cameras, image_key)
        self._leaves: dict[str, spaces.Box] = {}
        for key, camera in self._cameras.items():
            if camera in self.reader.depths:
                self._leaves[key] = spaces.Box(
                    0, self.reader.depths[camera].farthest, (side, side, 1)
                )
            else:
                self._leaves[key] = spaces.Box(0, 255, (side, side, 3), np.uint8)
        self._states: dict[str, str] = {}  # the features, by observation key
        if self.reader.state and proprio_key:
            self._states[proprio_key] = self.reader.state
        if ENVIRONMENT_STATE in rows and self.reader.state != ENVIRONMENT_STATE:
            self._states["environment_state"] = ENVIRONMENT_STATE
        for key, feature in self._states.items():
            self._leaves[key] = spaces.Box(-np.inf, np.inf, rows[feature][0].shape)
        if not self._leaves:
            raise ConfigError(
                f"Neither a camera nor a state of {self.reader.name} is read. Set "
                "LeRobotReader.camera or LeRobotReader.state."
            )
        self._action_width, self._held_out = rows[ACTION].shape[1], list[Batch]()

    @property
    def save_new_trajs_to(self) -> None:
        return None

    def get_description(self) -> str:
        reader, frames = self.reader, sum(one.frames for one in self.reader.episodes)
        return f"{len(reader.episodes):,} episodes ({frames:,} frames) of {reader.name}"

    def env_spaces(self) -> tuple[spaces.Space, spaces.Space]:
        return spaces.Dict(dict(self._leaves)), self.reader.action_space()

    def configure_from_experiment(self, experiment: RunSettings) -> None:
        super().configure_from_experiment(experiment)
        self._order = EpisodeOrder(self.reader, self.max_seq_len, 2, self._hold_out)

    def expect_spaces(self, rl2_space: spaces.Dict) -> None:
        wanted = cast(dict[str, spaces.Box], dict(cast(spaces.Dict, rl2_space["obs"])))
        for key, leaf in wanted.items():
            own = self._leaves.get(key)
            if own is None:
                raise ConfigError(
                    f"The env observes '{key}', and the data has {list(self._leaves)}. Set "
                    "LeRobotDataset.image_key and proprio_key to the env's names."
                )
            fits = _is_image_like(leaf, own) if key in self._cameras else leaf.shape == own.shape
            if not fits:
                raise ConfigError(f"The env's '{key}' is {leaf}, and the data's is like {own}.")
        self._leaves = wanted

    def expect_actions(self, action_space: spaces.Space) -> None:
        self._codec = action_codec(action_space)
        if self._codec.width != self._action_width or action_space.shape is None:
            raise ConfigError(
                f"The data has {self._action_width} numbers an action, not {action_space}."
            )

    def _stored_actions(self, episode: RobotEpisode, actions: np.ndarray) -> np.ndarray:
        space = self._codec.env_space
        try:
            shaped = actions.reshape(len(actions), *space.shape)
            return encode_actions(self._codec, shaped, self.clip_actions)
        except ConfigError as error:
            problem = f"Episode {episode.number} of {self.reader.name}: {error}"
            if isinstance(space, spaces.Box):
                problem += (
                    " That is the env's space, or without an env the range in the dataset's "
                    "statistics. If the units agree, set LeRobotDataset.clip_actions = True."
                )
            raise ConfigError(problem) from error

    def _cut(self, episode: RobotEpisode, start: int, stop: int) -> RLData:
        """Return these steps. The last row's action is left out, as no frame follows it."""
        rows, steps, obs = self.reader.rows(episode), range(start, stop + 1), {}
        for key, leaf in self._leaves.items():
            if key in self._cameras:
                frames = self.reader.frames(episode, steps, leaf.shape[:2], self._cameras[key])
                obs[key] = frames.reshape(len(steps), *leaf.shape)
            else:
                obs[key] = rows[self._states[key]][steps].astype(leaf.dtype)
        actions = self._stored_actions(episode, rows[ACTION])
        rewards = np.array(rows.get(REWARD, np.zeros(len(actions))))
        rewards[-2] += rewards[-1]  # a success is often paid only in the last row
        rl2s = torch.tensor(build_rl2s(rewards, actions)[steps])
        return RLData(
            {key: torch.tensor(values) for key, values in obs.items()},
            rews=rl2s[1:, :1],
            dones=torch.zeros(stop - start),
            actions=rl2s[1:, 1:],
            time_idxs=torch.tensor(steps),
            rl2s=rl2s,
        )

    def _window(self, episode: RobotEpisode, draw: float) -> RLData:
        bounds = window_bounds(episode.frames - 1, self.max_seq_len, self.padded_sampling, draw)
        return self._cut(episode, *map(int, bounds))

    def sample_random_trajectory(self) -> RLData:
        episode = random.choice(self._order.training)
        return self._cut(episode, 0, episode.frames - 1)

    def _batch(self, episodes: Iterator[RobotEpisode], rows: int, seed: int) -> Batch:
        rng, chosen = random.Random(seed), itertools.islice(episodes, rows)
        return RLData_pad_collate([self._window(one, rng.random()) for one in chosen])

    def numbered_batch(self, size: BatchSize, seed: int, number: int) -> Batch:
        rows = size.rows_of(self.max_seq_len)
        episodes = (self._order.at(seed, place) for place in itertools.count(number * rows))
        return self._batch(episodes, rows, derive_seed(seed, number))

    def sample_batch(self, size: BatchSize, seed: int) -> Batch:
        return self.numbered_batch(size, seed, 0)

    def held_out_batches(self, size: BatchSize, count: int) -> Iterator[Batch]:
        """The batches are kept, since their files may leave the cache between validations."""
        episodes = itertools.cycle(self._order.held_out or self._order.training)
        if len(self._held_out) != count:
            rows = size.rows_of(self.max_seq_len)
            self._held_out = [self._batch(episodes, rows, k) for k in range(count)]
        return iter(self._held_out)
