"""Where clips come from. Action t leads from frame t to frame t+1."""

import functools
import hashlib
import shutil
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from gymnasium import spaces

from amago_like.engine.distributed.ranks import Ranks
from amago_like.engine.logging.reporting import Console
from amago_like.envs.makers import EnvMaker, build_env
from amago_like.envs.oracle import Expert, Oracle, as_trajectory, ask, make_oracle
from amago_like.envs.wrappers.base import ForwardingWrapper
from amago_like.envs.wrappers.levels import RESERVED_LEVELS
from amago_like.errors import ConfigError, FormatError, import_extra
from amago_like.experiment import Experiment
from amago_like.loading import TrajectoryWriter, read_trajectories
from amago_like.loading.formats import buffer_folders, files_in
from amago_like.loading.importers.demonstrations import EpisodeCodec
from amago_like.loading.importers.minari import open_minari
from amago_like.loading.origin import Origin, recorded_action_space
from amago_like.nets.layers.frames import Frames
from amago_like.settings import Fraction, Size, configurable
from amago_like.spaces import Arrays
from amago_like.system.files import PARTIAL_SUFFIX, PathLike, atomic_write
from amago_like.system.seeding import borrowed_globals
from amago_like.trajectory import Trajectory

_VIDEO_SUFFIXES = (".avi", ".gif", ".mkv", ".mov", ".mp4", ".webm")


@dataclass
class Clip:
    """Consecutive frames of one episode.

    Attributes:
        name: The place that it came from, for messages.
        episode: Clips with the same text here are all trained on, or all held out.
        fingerprint: A text that changes whenever the frames do. It names the clip's cache file.
        actions: (L-1, A), or (L, A). The last of L is dropped, since no frame follows it.
        read_frames: It returns (L, height, width, 1 or 3) uint8, and is called to fill the cache.
        proprio: (L, D) proprioception, such as joint angles, if there is any.
        action_space: If `actions` are in stored form, the space that they were logged in.
    """

    name: str
    episode: str
    fingerprint: str
    actions: np.ndarray
    read_frames: Callable[[], np.ndarray]
    proprio: np.ndarray | None = None
    action_space: spaces.Space | None = None


class ClipSource(ABC):
    """The base class of sources of clips. A source gives the same clips each time.

    Attributes:
        in_env_units: Its actions are as an env takes them, and not in stored form.
    """

    in_env_units = False
    image_key: str | None = None
    proprio_key: str | None = None

    def prepare(self, experiment: Experiment, held_out: bool) -> None:  # noqa: B027
        """Prepare on every rank before anything is read. `held_out` marks a validation source."""

    @abstractmethod
    def clips(self) -> Iterator[Clip]: ...

    def action_space(self) -> spaces.Space | None:
        """Return the env's action space, if it is known."""
        return None


def _fingerprint(frames: np.ndarray) -> str:
    return hashlib.sha256(repr(frames.shape).encode() + frames.tobytes()).hexdigest()


def _frames_in(obs: Arrays, key: str | None, name: str) -> np.ndarray:
    pictures = [k for k, array in obs.items() if array.dtype == np.uint8 and array.ndim in (3, 4)]
    if key is None and (len(pictures) == 1 or "image" in pictures):
        key = "image" if "image" in pictures else pictures[0]
    if key not in pictures:
        raise ConfigError(
            f"{name} has the uint8 pictures {pictures}, among the observations {list(obs)}. Set "
            "the source's image_key to one of them."
        )
    frames = Frames(obs[key].shape[1:])(torch.tensor(obs[key])).numpy()
    if frames.shape[-1] not in (1, 3):
        raise ConfigError(f"{name}: '{key}' has {frames.shape[-1]} channels, not 1 or 3.")
    return frames


def _proprio_in(obs: Arrays, key: str | None, name: str) -> np.ndarray | None:
    if key is not None and key not in obs:
        raise ConfigError(f"{name} has no proprioception '{key}' among {list(obs)}.")
    return None if key is None else obs[key].reshape(len(obs[key]), -1).copy()


@configurable("methods.video")
class TrajectoryClips(ClipSource):
    """Stored trajectories, each a clip.

    Args:
        folder: A folder of trajectory files, a replay buffer, or a run folder.
        image_key: Observation key of the frames. The default is "image", or else the only image.
        proprio_key: Observation key of the proprioception. The default is "proprio".
    """

    def __init__(
        self, folder: PathLike, image_key: str | None = None, proprio_key: str | None = None
    ) -> None:
        self.folder = Path(folder).expanduser()
        self.image_key, self.proprio_key = image_key, proprio_key

    def clips(self) -> Iterator[Clip]:
        unfinished: dict[tuple[int, str], str] = {}  # episodes, by the time and frame of their cut
        folders = buffer_folders(self.folder) or filter(Path.is_dir, [self.folder])
        for path in (file for folder in folders for file in files_in(folder)):
            logged_in = recorded_action_space(path, Origin.of(self.folder))
            for index, one in enumerate(read_trajectories(path)):
                name = f"{path} (trajectory {index})"
                frames = _frames_in(one.obs, self.image_key, name)
                fingerprint = _fingerprint(frames)
                episode = unfinished.pop((one.start_time, _fingerprint(frames[0])), fingerprint)
                if not (one.terminated or one.truncated):
                    unfinished[one.start_time + len(one), _fingerprint(frames[-1])] = episode
                proprio = _proprio_in(one.obs, self.proprio_key, name)
                actions = one.actions.copy()
                yield Clip(name, episode, fingerprint, actions, frames.copy, proprio, logged_in)


@configurable("methods.video")
class RecordedClips(TrajectoryClips):
    """Episodes of an env, which are recorded into the run's `buffer/clips` at its first start only.

    They are the same in every run, so their features are shared through the cache.

    Args:
        make_env: The env to record: an id, or a function that makes one.
        episodes: Number of episodes to record.
        oracle_type: The behaviour policy: a function from an observation to an action, or a
            subclass of `Oracle`. The default is uniform random actions.
        persistence: Probability that the random policy repeats its last action (sticky actions).
        max_steps: Env steps after which a recorded episode is truncated.
    """

    def __init__(
        self,
        make_env: EnvMaker,
        episodes: Size = 300,
        oracle_type: Expert | None = None,
        persistence: Fraction = 0.5,
        max_steps: Size = 1000,
    ) -> None:
        super().__init__("")
        self.make_env, self.episodes, self.oracle_type = make_env, episodes, oracle_type
        self.persistence, self.max_steps = persistence, max_steps

    def prepare(self, experiment: Experiment, held_out: bool) -> None:
        self.folder = experiment.folder.path / "buffer" / ("val_clips" if held_out else "clips")
        first_level = RESERVED_LEVELS * (2 if held_out else 1)
        if experiment.ranks.is_main and not self.folder.exists():
            with borrowed_globals(first_level):  # for an env or an oracle that draws from them
                self._record(first_level, experiment.console)
        _copy_to_every_disk(self.folder, experiment.ranks)

    def _record(self, first_level: int, console: Console) -> None:
        partial = self.folder.with_name(self.folder.name + PARTIAL_SUFFIX)
        if partial.exists():
            shutil.rmtree(partial)
        with closing(build_env(self.make_env)) as env, TrajectoryWriter(partial) as writer:
            oracle = make_oracle(self.oracle_type, env.unwrapped) if self.oracle_type else None
            for number in console.counting(range(self.episodes), "Recording", "episodes"):
                writer.write([self._play(env, oracle, first_level + number)])
        partial.rename(self.folder)

    def _play(self, env: ForwardingWrapper, oracle: Oracle | None, level: int) -> Trajectory:
        codec = env.action_codec
        steps = [env.reset(seed=level)[0]]
        rng = np.random.default_rng([level, 1])
        codec.env_space.seed(int(rng.integers(2**31)))
        action, over = None, False
        if oracle is not None:
            oracle.reset()
        while not over and len(steps) <= self.max_steps:
            if oracle is not None:
                action = ask(oracle, env, steps[-1])
            elif action is None or rng.random() >= self.persistence:
                action = codec.from_env(codec.env_space.sample())
            if action is None:
                raise ConfigError(f"{oracle} gave up while clips were recorded.")
            timestep, _, terminated, truncated, _ = env.step(action)
            steps.append(timestep)
            over = terminated[0] or truncated[0]
        return as_trajectory(steps, str(env.env_name))


def _copy_to_every_disk(folder: Path, ranks: Ranks) -> None:
    """Copy the main rank's clips. Recording again would give others if an env ignores its seed."""
    ranks.barrier()  # until it has recorded them
    own = [path.name for path in files_in(folder)] if folder.exists() else []
    names = ranks.from_main(own)
    if not ranks.any(own != names):
        return
    # Ranks that share a disk do the same work, which is safe because each step is atomic.
    for name in set(own) - set(names):
        (folder / name).unlink(missing_ok=True)
    for name in names:
        content = ranks.on_main((folder / name).read_bytes)
        if name not in own:
            with atomic_write(folder / name) as file:
                file.write(content)
    ranks.barrier()


@configurable("methods.video")
class MinariClips(ClipSource):
    """The episodes of a local Minari dataset.

    Args:
        dataset_id: The dataset's Minari id, or its folder.
        image_key: Observation key of the frames. The default is "image", or else the only image.
        proprio_key: Observation key of the proprioception. The default is "proprio".
    """

    def __init__(
        self, dataset_id: Any, image_key: str | None = None, proprio_key: str | None = None
    ) -> None:
        self._source = open_minari(dataset_id)
        self.image_key, self.proprio_key = image_key, proprio_key

    def action_space(self) -> spaces.Space:
        return self._source.action_space

    def clips(self) -> Iterator[Clip]:
        source = self._source
        codec = EpisodeCodec(source.observation_space, source.action_space, clip_actions=True)
        for episode in source.iterate_episodes():
            name = f"{source.id} (episode {episode.id})"
            try:
                one = codec.encode(episode.observations, episode.actions, episode.rewards)
            except ConfigError as error:
                raise FormatError(f"{name}: {error}") from error
            frames = _frames_in(one.obs, self.image_key, name)
            proprio = _proprio_in(one.obs, self.proprio_key, name)
            actions, logged_in = one.actions.copy(), codec.actions.env_space
            yield Clip(name, name, _fingerprint(frames), actions, frames.copy, proprio, logged_in)


@configurable("methods.video")
class VideoClips(ClipSource):
    """Video files, each an episode.

    Args:
        folder: Searched recursively. Beside `x.mp4` of L frames lies `x.npy`, with L-1 or L
            rows of actions as the env takes them, and perhaps `x.proprio.npy`, with (L, D).
    """

    in_env_units = True

    def __init__(self, folder: PathLike) -> None:
        self.folder = Path(folder).expanduser()

    def clips(self) -> Iterator[Clip]:
        for path in sorted(self.folder.rglob("*")):
            if path.suffix.lower() in _VIDEO_SUFFIXES and not path.name.startswith("."):
                digest = hashlib.sha256(path.read_bytes()).hexdigest()
                frames = functools.partial(_read_video, path)
                actions = path.with_suffix(".npy")
                if not actions.is_file():
                    raise ConfigError(
                        f"{path} has no actions. Save them with numpy.save as {actions}."
                    )
                states = path.with_suffix(".proprio.npy")
                proprio = _read_rows(states) if states.is_file() else None
                yield Clip(str(path), digest, digest, _read_rows(actions), frames, proprio)


def _read_rows(path: Path) -> np.ndarray:
    try:
        rows = np.load(path, allow_pickle=False).astype(np.float32)
    except (AttributeError, EOFError, OSError, ValueError) as error:
        raise FormatError(f"{path} is not an array of numbers: {error}") from error
    if rows.ndim not in (1, 2) or not np.isfinite(rows).all():
        raise FormatError(f"{path} must hold (steps, A) finite numbers; it is {rows.shape}.")
    return rows[:, None] if rows.ndim == 1 else rows


def _read_video(path: Path) -> np.ndarray:
    av = import_extra("av", "video")
    try:
        # From an open file, so that no name is taken for a URL or a pattern.
        with open(path, "rb") as file, av.open(file) as video:
            return np.stack([frame.to_ndarray(format="rgb24") for frame in video.decode(video=0)])
    except (av.FFmpegError, IndexError, ValueError) as error:
        raise FormatError(f"{path} is not a video that can be read: {error}") from error
