"""Copies the episodes of `Experiment.data_from` into a run's replay, in the form of its env."""

import hashlib
import itertools
import math
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
from gymnasium import spaces

from amago_like.errors import ConfigError, FormatError, warn
from amago_like.files import PathLike, check_version, read_json, write_text
from amago_like.loading.datasets.base import RLDataset
from amago_like.loading.datasets.disk import DiskTrajDataset
from amago_like.loading.formats import shard_format
from amago_like.loading.formats.shard import Shard
from amago_like.loading.importers.demonstrations import EpisodeCodec
from amago_like.loading.importers.survey import Buffer
from amago_like.loading.replay.writer import SHARD_BYTES
from amago_like.spaces import Arrays, ObservationCodec, action_codec
from amago_like.spaces.description import build_space, same_space
from amago_like.trajectory import Trajectory

__all__: list[str] = []

FORMAT_VERSION, RECORD = 1, "import.json"
Spaces = tuple[spaces.Space, spaces.Space]


def spaces_of(source: PathLike) -> Spaces | None:
    """Those of imported logs or of a run. A bare buffer does not tell them."""
    for path in (Path(source, RECORD), Path(source, "ckpts", "policy.json")):
        if path.is_file():
            try:
                record = read_json(path)
                check_version(path, record.get("format_version"), FORMAT_VERSION)
                return build_space(record["observation_space"]), build_space(record["action_space"])
            except (AttributeError, KeyError, TypeError) as error:
                raise FormatError(f"{path} does not describe spaces ({error!r}).") from error
    if Path(source, "meta", "info.json").is_file():
        raise ConfigError(
            f"{source} is a LeRobot dataset, which is read where it lies. In place of --data, give "
            "--config lerobot_cloning, and bind LeRobotReader.source to it."
        )
    if Path(source).is_file():
        raise ConfigError(f"{source} is a file. Make a folder of it with `amago-like import`.")
    Buffer.at(Path(source))
    return None


def write_shards(episodes: Iterable[Trajectory], folder: Path, stem: str) -> None:
    """The same episodes give the same names, so that a second try replaces a first."""
    waiting, nbytes, number = list[Trajectory](), 0, 0
    for episode in itertools.chain(episodes, [None]):
        if waiting and (episode is None or nbytes >= SHARD_BYTES):
            path = folder / f"{stem}-{number:06d}{shard_format.SUFFIX}"
            shard_format.write(path, [Shard.join(waiting)])
            waiting, nbytes, number = [], 0, number + 1
        if episode is not None:
            waiting.append(episode)
            nbytes += episode.rl2s.nbytes + sum(array.nbytes for array in episode.obs.values())


def adopt_episodes(
    source: PathLike, observation_space: spaces.Space, action_space: spaces.Space, data: RLDataset
) -> None:
    if not isinstance(data, DiskTrajDataset):
        raise ConfigError(
            f"--data needs a replay buffer, and this run has a {type(data).__name__}."
        )
    stem = "from-" + hashlib.blake2b(bytes(Path(source).resolve()), digest_size=4).hexdigest()
    if (done := Path(data.protected_path).with_name(stem)).exists():
        return
    theirs, buffer = spaces_of(source), Buffer.at(Path(source))
    same = theirs and all(map(same_space, theirs, (observation_space, action_space)))
    if not same and (record := Path(source, RECORD)).is_file():
        for name, words in read_json(record).get("categories", {}).items():
            warn(
                f"The env gets the words of '{name}' as {dict(enumerate(words))}. If it numbers "
                "them otherwise, put its numbers in the log."
            )
    shards = (shard for folder in buffer.folders for *_, shard in buffer.read(folder))
    episodes = (replace(one, extras={}, notes={}) for s in shards for one in s.trajectories())
    try:
        fitted = _fitted(episodes, theirs, (observation_space, action_space))
        write_shards(fitted, Path(data.protected_path), stem)
    except ConfigError as error:
        raise ConfigError(f"The data in {source} does not fit the env. {error}") from error
    for problem in buffer.bad_files.values():
        warn(f"{problem} It is left out.")
    if not any(Path(data.protected_path).glob(f"{stem}-*")):
        raise ConfigError(f"There are no sound trajectories in {source}.")
    write_text(done, f"{source}\n")


def _fitted(
    episodes: Iterable[Trajectory], theirs: Spaces | None, ours: Spaces
) -> Iterator[Trajectory]:
    flat, size = ObservationCodec(ours[0]).space, action_codec(ours[1]).size
    same_actions = theirs is None or same_space(theirs[1], ours[1])
    codec = EpisodeCodec(flat, spaces.Discrete(1) if same_actions else ours[1], clip_actions=False)
    columns = list(theirs[0].keys()) if theirs and isinstance(theirs[0], spaces.Dict) else []
    for episode in episodes:
        order = columns if set(columns) == set(episode.obs) else list(episode.obs)
        obs = codec.encode_observations(_matched(episode.obs, order, flat), len(episode) + 1)
        rl2s = episode.rl2s
        if theirs is not None and not same_actions:
            if {type(theirs[1]), type(ours[1])} & {spaces.Dict, spaces.Tuple}:
                raise ConfigError(f"Its actions are {theirs[1]}, and the env's {ours[1]}.")
            logged = action_codec(theirs[1])
            actions = logged.to_env(logged.from_stored(episode.actions))
            if not isinstance(ours[1], spaces.Box):  # scaling has left them a rounding error off
                actions = np.where(
                    np.abs(actions - actions.round()) < 1e-3, actions.round(), actions
                )
            stored = codec.encode_actions(actions.astype(float))
            rl2s = np.hstack([rl2s[:, :1], np.vstack([np.zeros_like(stored[:1]), stored])])
        if rl2s.shape[1] != 1 + size:
            raise ConfigError(
                f"Its actions take {rl2s.shape[1] - 1} numbers, and the env's {size}."
            )
        yield replace(episode, obs=obs, rl2s=rl2s)


def _matched(obs: Arrays, order: list[str], flat: spaces.Dict) -> Arrays:
    """By name; or, for an env with one array, the columns joined in the order of their import."""
    by_name = {key.casefold(): array for key, array in obs.items()}
    if not (missing := [key for key in flat if key.casefold() not in by_name]):
        return {key: obs.get(key, by_name[key.casefold()]) for key in flat}
    joined = np.hstack([obs[key].reshape(len(obs[key]), -1) for key in order])
    shape = flat[missing[0]].shape or ()
    if len(flat) == 1 and joined.shape[1] == math.prod(shape):
        return {missing[0]: joined.reshape(-1, *shape)}
    raise ConfigError(
        f"The env observes '{missing[0]}', of shape {shape}, and the data has "
        f"{order}, which are {joined.shape[1]} numbers."
    )
