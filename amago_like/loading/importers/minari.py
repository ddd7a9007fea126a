"""Training on Minari datasets, and exporting trajectories as one."""

import itertools
import os
import random
from collections.abc import Callable, Iterator
from contextlib import closing
from pathlib import Path
from types import ModuleType
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces

from amago_like.errors import ConfigError, FormatError, import_extra
from amago_like.hindsight import FrozenTraj
from amago_like.loading.batch import Batch, RLData
from amago_like.loading.datasets.base import BatchSize, RLDataset
from amago_like.loading.formats import files_in, inspect_file, load_columns
from amago_like.loading.formats.shard import OBS, RL2S, Shard
from amago_like.loading.importers.demonstrations import EpisodeCodec
from amago_like.loading.logged_actions import assume_earlier_range, convert_shard, space_as_text
from amago_like.loading.origin import Origin
from amago_like.loading.replay.memory import ReplayMemory
from amago_like.loading.replay.sampler import TrajectoryIndex, WindowSampler
from amago_like.settings import Size, configurable
from amago_like.spaces import ObservationCodec, Tokens, action_codec
from amago_like.spaces.description import same_space
from amago_like.spaces.observations import category_bounds
from amago_like.spaces.text import holds_text
from amago_like.system.files import PathLike
from amago_like.trajectory import Trajectory

__all__ = ["MinariDataset", "export_to_minari"]

_CATEGORIES = (spaces.Discrete, spaces.MultiDiscrete)


@configurable("loading")
class MinariDataset(RLDataset):
    """A Minari dataset, read into memory once. It never downloads, and keeps no new trajectories.

    Args:
        dataset_id: A local dataset's id or folder, or a dataset that Minari has opened.
        dset_name: Its name in metrics. By default, its id.
        max_episodes: Use only the first this many episodes.
        relabeler: Rewrites each sampled episode before a window is cut from it.
    """

    knows_action_units = True

    def __init__(
        self,
        dataset_id: Any,
        dset_name: str | None = None,
        max_episodes: Size | None = None,
        relabeler: Callable[[FrozenTraj], FrozenTraj] | None = None,
    ) -> None:
        source = open_minari(dataset_id)
        super().__init__(dset_name or source.id)
        self.dataset_id, self.relabeler = source.id, relabeler
        # Recorded actions often overshoot the space, and were clipped by the env.
        self._codec = EpisodeCodec(source.observation_space, source.action_space, clip_actions=True)
        self._source, self._max_episodes = source, max_episodes
        self._load(self._codec.actions.env_space)

    def _load(self, action_space: spaces.Space) -> None:
        """Read the episodes into memory, with their actions stored as this space stores them."""
        source, self._action_space = self._source, action_space
        self._episodes = list(itertools.islice(self._read(source), self._max_episodes))
        if not self._episodes:
            raise ConfigError(f"The Minari dataset '{source.id}' has no steps.")
        logged = space_as_text(self._codec.actions.env_space)
        self._memory, index = ReplayMemory(), TrajectoryIndex()
        for episode in self._episodes:
            episode.action_space = logged
            convert_shard(episode, action_space)
            self._memory.admit(episode)
        index.extend(self._episodes)
        self._sampler, self._layout = WindowSampler(index), self._episodes[0].layout

    def _read(self, source: Any) -> Iterator[Shard]:
        try:
            for episode in source.iterate_episodes():
                if len(episode.rewards):
                    yield Shard.join([self._encode(episode)])
        except (ConfigError, KeyError, OSError) as error:
            raise FormatError(f"The Minari dataset '{source.id}' is unusable: {error}") from error

    def _encode(self, episode: Any) -> Trajectory:
        steps = episode.observations, episode.actions, episode.rewards
        terminated = bool(episode.terminations[-1])
        try:
            return self._codec.encode(*steps, terminated=terminated, truncated=not terminated)
        except ConfigError as error:
            raise ConfigError(
                f"Episode {episode.id}: {error} To train on the others, open the dataset with "
                "Minari, and give what its filter_episodes returns."
            ) from error

    @property
    def save_new_trajs_to(self) -> None:
        return None

    def get_description(self) -> str:
        steps = sum(shard.entries[0].length for shard in self._episodes)
        return f"{len(self._episodes):,} episodes ({steps:,} steps) of Minari's {self.dataset_id}"

    def env_spaces(self) -> tuple[spaces.Space, spaces.Space]:
        return self._codec.observations.env_space, self._codec.actions.env_space

    def expect_actions(self, action_space: spaces.Space) -> None:
        is_alike = action_codec(action_space).size == self._codec.actions.size
        if not is_alike or same_space(action_space, self._action_space):
            return  # `expect_spaces` refuses actions of another size
        try:
            self._load(action_space)
        except ConfigError as error:
            raise ConfigError(
                f"The Minari dataset '{self.dataset_id}' does not fit the env. {error}"
            ) from error

    def expect_spaces(self, rl2_space: spaces.Dict) -> None:
        if self.relabeler is not None:  # it may reshape what is stored
            return
        wanted: Any = rl2_space["obs"]
        rl2: Any = rl2_space["rl2"]
        held, actions = self._codec.observations.space, self._codec.actions
        problems = [
            f"the observation '{key}' is {held.spaces.get(key, 'missing')} in the data (whose keys "
            f"are {list(held)}) but {leaf} in the env"
            for key, leaf in wanted.items()
            if key not in held.spaces or not _fits(held[key], leaf)
        ]
        if rl2.shape[-1] - 1 != actions.size:
            problems.append(
                f"its actions, {actions.env_space}, take {actions.size} numbers but the env's "
                f"take {rl2.shape[-1] - 1}"
            )
        if problems:
            raise ConfigError(
                f"The Minari dataset '{self.dataset_id}' does not fit the env: {problems[0]}. "
                "Use the env and the wrappers that it was recorded with."
            )
        leaves = {RL2S: rl2} | {OBS + key: leaf for key, leaf in wanted.items()}
        self._layout = {name: (leaf.shape, np.dtype(leaf.dtype)) for name, leaf in leaves.items()}

    def sample_random_trajectory(self) -> RLData:
        traj = FrozenTraj.copy_of(random.choice(self._episodes).trajectory(0))
        traj.obs = {
            key: array.astype(self._layout[OBS + key][1], copy=False)
            for key, array in traj.obs.items()
            if OBS + key in self._layout
        }
        return RLData.from_frozen(traj if self.relabeler is None else self.relabeler(traj))

    def sample_batch(self, size: BatchSize, seed: int) -> Batch:
        if self.relabeler is not None or not self._samples_as(MinariDataset):
            return super().sample_batch(size, seed)

        def draw(count: int) -> tuple[np.ndarray, np.ndarray]:
            rng, episodes = random.Random(seed), len(self._episodes)
            pairs = np.array([(rng.randrange(episodes), rng.random()) for _ in range(count)])
            return pairs[:, 0].astype(np.int64), pairs[:, 1]

        windows = self._sampler.sample(size, draw, self.max_seq_len, self.padded_sampling)
        columns = self._memory.buffer.gather(windows.buffer_rows(), self._layout)
        for name, (_, dtype) in self._layout.items():
            columns[name] = torch.from_numpy(columns[name].numpy().astype(dtype, copy=False))
        return windows.as_batch(columns)


def _import_minari() -> ModuleType:
    for needed_by_its_storage in ("h5py", "PIL"):
        import_extra(needed_by_its_storage, "offline")
    return import_extra("minari", "offline")


def open_minari(source: Any) -> Any:
    minari = _import_minari()
    if isinstance(source, minari.MinariDataset):
        return source
    if not isinstance(source, str | os.PathLike):
        raise ConfigError(f"A Minari dataset is named by an id or a folder, not by {source!r}.")
    folders = [Path(source), Path(source, "data")]
    folder = next((path for path in folders if (path / "metadata.json").is_file()), None)
    try:
        return minari.MinariDataset(folder) if folder else minari.load_dataset(str(source))
    except FileNotFoundError as error:
        raise ConfigError(
            f"There is no Minari dataset '{source}' on this machine. Run `minari list local` to "
            f"see those there are, or `minari download {source}`."
        ) from error
    except (AssertionError, ImportError, KeyError, OSError, ValueError) as error:
        raise FormatError(f"Minari cannot open '{source}': {error!r}") from error


def _fits(held: spaces.Space, wanted: spaces.Space) -> bool:
    if held.shape != wanted.shape:
        return False
    if isinstance(wanted, _CATEGORIES):
        return isinstance(held, _CATEGORIES) and np.array_equal(
            category_bounds(held), category_bounds(wanted)
        )
    return np.dtype(held.dtype).kind != "f" or np.dtype(wanted.dtype).kind == "f"


def export_to_minari(path: PathLike, dataset_id: str, env: gym.Env | str, **metadata: Any) -> Any:
    """Write a folder or file of trajectories as a new local Minari dataset, and return that.

    Each trajectory becomes an episode, truncated unless it terminated. Text becomes its word ids.

    Args:
        env: The env they came from, or its id.
        metadata: For `minari.create_dataset_from_buffers`, such as `author` and `description`.
    """
    minari = _import_minari()
    if isinstance(env, str):
        try:
            made = gym.make(env)
        except gym.error.Error as error:
            raise ConfigError(f"The env '{env}' cannot be made: {error}") from error
        with closing(made):
            return export_to_minari(path, dataset_id, made, **metadata)
    try:
        version = minari.dataset.minari_dataset.parse_dataset_id(dataset_id)[2]
    except (TypeError, ValueError):
        version = None
    if version is None:
        raise ConfigError(f"'{dataset_id}' is not a Minari id, such as 'cartpole/expert-v0'.")
    if (taken := minari.storage.get_dataset_path(dataset_id)).exists():
        raise ConfigError(f"The Minari dataset '{dataset_id}' exists already, in {taken}.")
    observations, actions = ObservationCodec(env.observation_space), action_codec(env.action_space)
    if not Path(path).exists() or not (trajectories := _read_for(Path(path), actions.env_space)):
        raise ConfigError(f"There are no trajectories in {path}.")
    leaves = observations.space
    expected = {"actions": (actions.size,), "obs": {k: leaf.shape for k, leaf in leaves.items()}}

    def to_episode(trajectory: Trajectory) -> Any:
        shapes = {key: array.shape[1:] for key, array in trajectory.obs.items()}
        if (found := {"actions": trajectory.actions.shape[1:], "obs": shapes}) != expected:
            raise ConfigError(f"{path} is from another env: it has {found}, not {expected}.")
        last = np.arange(len(trajectory)) == len(trajectory) - 1
        return minari.data_collector.EpisodeBuffer(
            observations=observations.nest(trajectory.obs),
            actions=actions.to_env(actions.from_stored(trajectory.actions)),
            rewards=trajectory.rews[:, 0],
            terminations=last & trajectory.terminated,
            truncations=last & (trajectory.truncated or not trajectory.terminated),
        )

    return minari.create_dataset_from_buffers(
        dataset_id,
        [to_episode(trajectory) for trajectory in trajectories],
        env=env,
        observation_space=_with_text_as_ids(env.observation_space),
        action_space=env.action_space,
        **({"jpeg_encoding": False} | metadata),  # Minari's default for images is lossy
    )


def _read_for(path: Path, action_space: spaces.Space) -> list[Trajectory]:
    """Read the trajectories in a file or a folder, with their actions converted to this space."""
    if path.is_dir():
        return [one for file in files_in(path) for one in _read_for(file, action_space)]
    shard = inspect_file(path)
    load_columns(shard)
    try:
        if origin := Origin.of(path.parent):
            origin.labels.require_order("It")
            origin.describe(shard)
            origin.number_words_as(shard, action_space)
        assume_earlier_range(shard, action_space)
        convert_shard(shard, action_space)
    except ConfigError as error:
        raise ConfigError(f"{path} is from another env. {error}") from error
    return shard.trajectories()


def _with_text_as_ids(space: spaces.Space) -> spaces.Space:
    if isinstance(space, spaces.Dict):
        return spaces.Dict([(key, _with_text_as_ids(child)) for key, child in space.items()])
    if isinstance(space, spaces.Tuple):
        return spaces.Tuple(map(_with_text_as_ids, space))
    return Tokens() if holds_text(space) else space
