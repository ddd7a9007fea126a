"""Copies the episodes of `Experiment.data_from` into a run's replay, in the form of its env."""

import hashlib
import itertools
import math
import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
from gymnasium import spaces

from amago_like.errors import ConfigError, FormatError, warn
from amago_like.loading.datasets.base import RLDataset
from amago_like.loading.datasets.disk import DiskTrajDataset
from amago_like.loading.formats import HELD_OUT, files_in, shard_format
from amago_like.loading.formats.shard import RL2S, Shard
from amago_like.loading.importers.demonstrations import EpisodeCodec
from amago_like.loading.importers.survey import Buffer, survey
from amago_like.loading.logged_actions import assume_earlier_range, convert_shard, space_as_text
from amago_like.loading.origin import Origin
from amago_like.loading.replay.writer import SHARD_BYTES
from amago_like.spaces import ACTION_MASK, Arrays, ObservationCodec
from amago_like.spaces.description import includes
from amago_like.spaces.labels import Labels
from amago_like.system.files import PathLike, write_text
from amago_like.trajectory import Trajectory

_FEWEST_HELD_OUT = 10  # episodes; fewer would tell nothing, so none are held out
Spaces = tuple[spaces.Space, spaces.Space]
# The names of the copies in `protected`, and of the file beside it that says they are whole.
_COPY = re.compile(r"from-[0-9a-f]{8}(-[0-9a-f]{16})?(-\d{6}\.safetensors)?")


def spaces_of(source: PathLike, resumed_run: PathLike | None = None) -> Spaces | None:
    """Return the spaces of imported logs or of a run. A bare buffer does not tell them.

    Args:
        resumed_run: A run that keeps its action space, if the logs' actions still lie within it.
    """
    earlier, origin = _origins(resumed_run, source)
    if origin is None:
        _buffer_at(Path(source))
        return None
    has_words = any(origin.labels.actions)
    if earlier and not has_words and includes(earlier.action_space, origin.action_space):
        return origin.observation_space, earlier.action_space
    return origin.observation_space, origin.action_space


def labels_of(source: PathLike | None, run: PathLike, resumes: bool, has_env: bool) -> Labels:
    """Return the words of a run's logs, or else those that a resumed run has recorded."""
    _, origin = _origins(run if resumes else None, source)
    if origin is None:
        return Labels()
    # A run that has been allowed to start in an env has no order left in doubt.
    return replace(origin.labels, alphabetical=[]) if has_env else origin.labels


def _origins(run: PathLike | None, source: PathLike | None) -> tuple[Origin | None, Origin | None]:
    """Return the records of a resumed run and of its logs. The run's stands in for lost logs."""
    earlier = None if run is None else Origin.of(run)
    origin = Origin.of(source) if source is not None and Path(source).exists() else earlier
    if earlier and origin:
        require_same_words(earlier.labels, origin.labels)
    return earlier, origin


def require_same_words(old: Labels, new: Labels) -> None:
    """Refuse to resume if a choice that the run has learned would stand for another word."""
    pairs = [(old.action_labels, new.action_labels)]
    pairs += [(words, new.observations.get(key)) for key, words in old.observations.items()]
    for learned, logged in pairs:
        if learned and logged and str(learned).casefold() != str(logged).casefold():
            raise ConfigError(
                f"This run has learned the words {learned}, and its logs now have {logged}. Import "
                "them with the run's words as --action-labels or --observation-labels, or start a "
                "new run."
            )


def _buffer_at(source: Path) -> Buffer:
    if (source / "meta" / "info.json").is_file():
        raise ConfigError(
            f"{source} is a LeRobot dataset, which is read where it lies. In place of --data, give "
            "--config lerobot_cloning, and bind LeRobotReader.source to it."
        )
    if source.is_file():
        raise ConfigError(f"{source} is a file. Make a folder of it with `amago-like import`.")
    return Buffer.at(source)


def _write_shards(
    episodes: Iterable[Trajectory], folder: Path, stem: str, action_space: spaces.Space
) -> None:
    """Write episodes to numbered files, so that a second try replaces the files of a first."""
    waiting, nbytes, number = list[Trajectory](), 0, 0
    for episode in itertools.chain(episodes, [None]):
        if waiting and (episode is None or nbytes >= SHARD_BYTES):
            shard = Shard.join(waiting)
            shard.action_space = space_as_text(action_space)
            shard_format.write(folder / f"{stem}-{number:06d}{shard_format.SUFFIX}", [shard])
            waiting, nbytes, number = [], 0, number + 1
        if episode is not None:
            waiting.append(episode)
            nbytes += episode.rl2s.nbytes + sum(array.nbytes for array in episode.obs.values())


def adopt_episodes(
    source: PathLike,
    observation_space: spaces.Space,
    action_space: spaces.Space,
    data: RLDataset,
    has_env: bool = True,
    held_out_share: float = 0.0,
) -> None:
    """Make the run's copies those of what `source` holds now. If that fails, the old ones stay.

    Args:
        has_env: The spaces are an env's, and not the data's own.
        held_out_share: Of the whole episodes, which go to `HELD_OUT` if their returns differ.
    """
    if not isinstance(data, DiskTrajDataset):
        raise ConfigError(
            f"--data needs a replay buffer, and this run has a {type(data).__name__}."
        )
    source, protected = Path(source), Path(data.protected_path)
    prefix = "from-" + hashlib.blake2b(bytes(source.resolve()), digest_size=4).hexdigest()
    if not source.exists() and any(protected.parent.glob(f"{prefix}*")):
        warn(f"{source} no longer exists, so the run goes on with its copy of that data.")
        return
    buffer = _buffer_at(source)
    if protected.resolve() in map(Path.resolve, buffer.folders):
        return  # the run already samples from that very folder
    ours = observation_space, action_space
    stem = f"{prefix}-{_fingerprint(buffer, ours, has_env, held_out_share)}"
    if protected.with_name(stem).exists():
        return
    # A run whose copies have no fingerprint has always numbered such a log's words alphabetically.
    is_earlier_log = buffer.origin is not None and buffer.origin.predates_labels
    needs_order = has_env and not (is_earlier_log and protected.with_name(prefix).exists())
    held_out, kept_apart = protected.with_name(HELD_OUT), list[Trajectory]()
    try:
        episodes = _fitted(buffer, ours, needs_order)
        if held_out_share:
            episodes = _holding_out(episodes, _draw_held_out(buffer, held_out_share), kept_apart)
        _write_shards(episodes, protected, stem, action_space)
        _write_shards(kept_apart, held_out, stem, action_space)
    except ConfigError as error:
        for path in protected.parent.glob(f"*/{stem}-*"):
            path.unlink()
        if isinstance(error, FormatError):
            raise
        raise ConfigError(f"The data in {source} does not fit the env. {error}") from error
    if not any(protected.glob(f"{stem}-*")):
        raise ConfigError(f"There are no trajectories in {source}.")
    for path in [*protected.parent.glob("from-*"), *protected.parent.glob("*/from-*")]:
        if _COPY.fullmatch(path.name) and not path.name.startswith(stem):
            path.unlink()
    write_text(protected.with_name(stem), f"{source}\n")


def _draw_held_out(buffer: Buffer, share: float) -> set[int]:
    """Return numbers of whole episodes. Evenly spaced ones might all be of one shift or weekday."""
    facts = survey(buffer)
    count, returns = int(share * facts["whole_episodes"]), facts["episode_return"]
    if count < _FEWEST_HELD_OUT or returns["min"] == returns["max"]:
        return set()
    return set(np.random.default_rng(0).permutation(facts["whole_episodes"])[:count].tolist())


def _is_whole(episode: Trajectory) -> bool:
    return episode.start_time == 0 and (episode.terminated or episode.truncated)


def _holding_out(
    episodes: Iterable[Trajectory], numbers: set[int], kept_apart: list[Trajectory]
) -> Iterator[Trajectory]:
    """Yield the episodes, but move the whole ones with these numbers to `kept_apart`."""
    whole = itertools.count()
    for episode in episodes:
        if _is_whole(episode) and next(whole) in numbers:
            kept_apart.append(episode)
        else:
            yield episode


def read_whole_episodes(
    source: Path, observation_space: spaces.Space, action_space: spaces.Space, needs_order: bool
) -> list[Trajectory]:
    """Return the episodes that are stored from start to end, in the form of these spaces."""
    fitted = _fitted(_buffer_at(source), (observation_space, action_space), needs_order)
    try:
        episodes = list(filter(_is_whole, fitted))
    except FormatError:
        raise
    except ConfigError as error:
        raise ConfigError(f"The data in {source} does not fit the policy. {error}") from error
    if not episodes:
        raise ConfigError(f"There are no whole episodes in {source}.")
    return episodes


def _fingerprint(buffer: Buffer, ours: Spaces, has_env: bool, held_out_share: float) -> str:
    """Hash all that the copies depend on. Times of files are no guide, since copying sets them."""
    facts = [has_env, *map(space_as_text, ours)]
    facts += [held_out_share] if held_out_share else []
    if origin := buffer.origin:
        facts += [space_as_text(origin.action_space), origin.labels.to_json()]
    digest = hashlib.blake2b(repr(facts).encode(), digest_size=8)
    for path in (path for folder in buffer.folders for path in files_in(folder)):
        try:
            digest.update(path.read_bytes())
        except OSError as error:  # `Buffer.read` names such a file
            digest.update(repr(error.errno).encode())
    return digest.hexdigest()


def _fitted(buffer: Buffer, ours: Spaces, needs_order: bool) -> Iterator[Trajectory]:
    """Yield the buffer's episodes with the observations and the actions of these spaces."""
    flat, origin = ObservationCodec(ours[0]).space, buffer.origin
    codec = EpisodeCodec(flat, ours[1], clip_actions=False)
    columns: list[str] = []
    if origin and isinstance(origin.observation_space, spaces.Dict):
        columns = list(origin.observation_space.keys())
    labels = origin.labels if origin and needs_order else Labels()
    if {key.casefold() for key in flat} <= {key.casefold() for key in columns}:
        labels = _without_unseen(labels, flat)
    labels.require_order("It")
    shifts = _word_shifts(origin, flat) if origin and needs_order else {}
    for shard in (shard for folder in buffer.folders for *_, shard in buffer.read(folder)):
        _matched(shard.trajectory(0).obs, columns, flat)  # another env shows most plainly here
        if origin and needs_order:
            origin.number_words_as(shard, ours[1])
        assume_earlier_range(shard, ours[1])
        convert_shard(shard, ours[1])
        if (size := shard.layout[RL2S][0][0] - 1) != codec.actions.size:
            raise ConfigError(
                f"Its actions take {size} numbers, and the env's {codec.actions.size}."
            )
        for episode in shard.trajectories():
            shifted = {key: episode.obs[key] + shift for key, shift in shifts.items()}
            matched = _matched(episode.obs | shifted, columns, flat)
            obs = codec.encode_observations(matched, len(episode) + 1)
            yield replace(episode, obs=obs, extras={}, notes={})
    if buffer.bad_files:
        problem = next(iter(buffer.bad_files.values()))
        raise FormatError(f"{problem} Replace it, or move it away to train without it.")


def _without_unseen(labels: Labels, flat: spaces.Dict) -> Labels:
    """Stop requiring the order of the words in columns that the env does not observe."""
    seen = {key.casefold() for key in flat}
    unseen = {key for key in labels.observations if key.casefold() not in seen}
    return replace(labels, alphabetical=[key for key in labels.alphabetical if key not in unseen])


def _word_shifts(origin: Origin, flat: spaces.Dict) -> dict[str, int]:
    """Return what brings each observation's first word to the env's first choice, if not 0."""
    logged = ObservationCodec(origin.observation_space).space
    by_name = {key.casefold(): leaf for key, leaf in flat.items()}
    only_leaf = next(iter(flat.values())) if len(flat) == 1 else None
    shifts = {}
    for key in origin.labels.observations.keys() & logged.keys():
        own, wanted = logged[key], by_name.get(key.casefold(), only_leaf)
        if isinstance(own, spaces.Discrete) and isinstance(wanted, spaces.Discrete):
            shifts[key] = int(wanted.start - own.start)
    return shifts


def _matched(obs: Arrays, columns: list[str], flat: spaces.Dict) -> Arrays:
    """Match columns to the env's keys by name, or join them in order for an env with one array."""
    by_name = {key.casefold(): array for key, array in obs.items()}
    if not (missing := [key for key in flat if key.casefold() not in by_name]):
        return {key: obs.get(key, by_name[key.casefold()]) for key in flat}
    if ACTION_MASK in missing:
        raise ConfigError(
            "The env gives action masks, which the agent observes, and the data has none. Import "
            f"them as a column '{ACTION_MASK}', or set AMAGOEnv.find_masks = False."
        )
    order = columns if set(columns) == set(obs) else list(obs)
    joined = np.hstack([obs[key].reshape(len(obs[key]), -1) for key in order])
    shape = flat[missing[0]].shape or ()
    if len(flat) == 1 and joined.shape[1] == math.prod(shape):
        return {missing[0]: joined.reshape(-1, *shape)}
    raise ConfigError(
        f"The env observes '{missing[0]}', of shape {shape}, and the data has "
        f"{order}, which are {joined.shape[1]} numbers."
    )
