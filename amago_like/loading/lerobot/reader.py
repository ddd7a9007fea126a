"""Reads any part of any episode of a LeRobot dataset, opening only the files that hold it."""

import io
import itertools
import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from gymnasium import spaces

from amago_like.errors import ConfigError, FormatError, import_extra
from amago_like.loading.lerobot.depth import DEPTH_MODES, DepthCoding, is_marked_as_depth
from amago_like.loading.lerobot.files import INFO, files_of
from amago_like.settings import Count, Size, configurable
from amago_like.spaces import Arrays
from amago_like.system.files import PathLike

__all__ = ["LeRobotReader"]

ACTION, REWARD = "action", "next.reward"
ENVIRONMENT_STATE = "observation.environment_state"
_EPISODE, _FRAME = "episode_index", "frame_index"
_TABLES_IN_MEMORY = 8


class _MissingFileError(FormatError):
    """The dataset lacks a file that it lists."""


class RobotEpisode(NamedTuple):
    """Where an episode is stored. Its row t has frame t, and the action that was then taken."""

    number: int
    frames: int
    table: str  # as the dataset lists it, which may be wrong
    videos: dict[str, tuple[str, float]]  # by camera: the file, and the episode's start in seconds

    @property
    def video(self) -> str | None:
        """The first camera's video, or None if all frames are in the table."""
        return next((path for path, _ in self.videos.values()), None)


@configurable("loading")
class LeRobotReader:
    """Reads the cameras, the state and the actions of a LeRobot dataset.

    Args:
        source: The dataset's folder, or its id on the Hugging Face Hub.
        camera: A video or image feature, in full or by its last part, or a list of those. The
            default is all colour cameras, or else all depth cameras. An empty list reads none.
        state: The feature that is proprioception. The default is "observation.state", if it exists.
        max_episodes: Use only the first this many episodes.
        revision: A branch, tag or commit on the Hub. The default is the tag of the dataset's
            format, such as "v3.0", or else "main".
        cache_dir: Where the Hub's files are kept. The default is `~/.cache/amago_like/lerobot`.
        cache_bytes: The most that they take; the least recently used are deleted.
        action: The feature that is the action. The default is "action" or "actions".

    Attributes:
        cameras: The full names of the cameras that are read.
        depths: For each depth camera among them, how its values become metres.
    """

    def __init__(
        self,
        source: PathLike | None = None,
        camera: str | Sequence[str] | None = None,
        state: str | None = None,
        max_episodes: Size | None = None,
        revision: str | None = None,
        cache_dir: PathLike | None = None,
        cache_bytes: Count = 20 << 30,
        action: str | None = None,
    ) -> None:
        if source is None:
            raise ConfigError("Set LeRobotReader.source to a dataset's folder, or its Hub id.")
        self.files = files_of(source, revision, cache_dir, cache_bytes)
        self.name, self._tables = self.files.name, dict[str, Arrays]()
        self._table_numbers: dict[str, int] = {}  # of format 3's tables, counted over all chunks
        with self._opened(INFO) as file:
            self._info = info = json.load(file)
            version, features = str(info["codebase_version"]), info["features"]
            if not version.startswith(("v2.", "v3.")):
                raise FormatError(f"{self.name} has LeRobot's format {version}, not v2 or v3.")
            self._fps = float(info["fps"])
            self.cameras = self._choose_cameras(features, camera)
            self._video_cameras = [one for one in self.cameras if features[one]["dtype"] == "video"]
            self._action, self.state = _action_and_state(features, action, state)
            self._columns = [self._action, *filter(None, [self.state]), *features.keys() & {REWARD}]
            if not self.cameras and ENVIRONMENT_STATE in features:
                self._columns.append(ENVIRONMENT_STATE)  # it shows what a camera would
            if missing := [name for name in self._columns if name not in features]:
                raise ConfigError(
                    f"{self.name} has no '{missing[0]}', only {list(features)}. Name the features "
                    "with LeRobotReader.action and LeRobotReader.state."
                )
            total = max(0, int(info["total_episodes"]))
            self._chunk_size = int(info.get("chunks_size", 1000))
            codings = {name: DepthCoding.of(features[name]) for name in self.cameras}
        listed = self._episodes_of_v3() if version.startswith("v3.") else self._episodes_of_v2()
        self.episodes = list(itertools.islice(listed, min(max_episodes or total, total)))
        if not self.episodes:
            raise ConfigError(f"{self.name} has no episodes.")
        self.depths = {name: one for name, one in codings.items() if self._is_depth(name)}

    def _is_depth(self, camera: str) -> bool:
        feature = self._info["features"][camera]
        if is_marked_as_depth(feature):
            return True
        if camera in self._video_cameras or 3 in feature.get("shape", [3]):
            return False
        # Depth images from before LeRobot had a mark for them show it only by their type.
        first = self.episodes[0]
        with self._opened(self.file_of_frames(first, camera)) as file:
            images = self._from_table(file, first, camera, range(1))
            return any(image.mode in DEPTH_MODES for _, image in images)

    def _choose_cameras(
        self, features: dict[str, Any], wanted: str | Sequence[str] | None
    ) -> list[str]:
        cameras = [name for name, one in features.items() if one["dtype"] in ("video", "image")]
        if wanted is None:
            return [name for name in cameras if not is_marked_as_depth(features[name])] or cameras
        chosen = []
        for one in [wanted] if isinstance(wanted, str) else wanted:
            fitting = [name for name in cameras if one in (name, name.rpartition(".")[2])]
            if len(fitting) != 1:
                raise ConfigError(
                    f"Set LeRobotReader.camera to one of those of {self.name}: {cameras}"
                )
            chosen += fitting
        return list(dict.fromkeys(chosen))

    @contextmanager
    def _opened(self, name: str) -> Iterator[BinaryIO]:
        """Open one of the dataset's files, and report any failure to read it under its name."""
        av, arrow = (import_extra(module, "lerobot") for module in ("av", "pyarrow"))
        damage = (ArithmeticError, AttributeError, LookupError, OSError, TypeError, ValueError)
        try:
            with self.files.open(name) as file:
                yield file
        except ConfigError:
            raise
        except FileNotFoundError as error:
            raise _MissingFileError(f"{self.name} lacks its file {name}.") from error
        except (*damage, av.FFmpegError, arrow.ArrowException) as error:
            raise FormatError(f"{name} of {self.name} cannot be read: {error!r}") from error

    def _episodes_of_v2(self) -> Iterator[RobotEpisode]:
        """In format 2, each episode has files of its own."""
        with self._opened("meta/episodes.jsonl") as file:
            for row in map(json.loads, filter(bytes.strip, file)):
                number = row[_EPISODE]
                place = {"episode_chunk": number // self._chunk_size, "episode_index": number}
                videos = {
                    camera: (self._info["video_path"].format(video_key=camera, **place), 0.0)
                    for camera in self._video_cameras
                }
                table = self._info["data_path"].format(**place)
                yield RobotEpisode(number, int(row["length"]), table, videos)

    def _episodes_of_v3(self) -> Iterator[RobotEpisode]:
        """In format 3, episodes lie end to end in shared files."""
        columns = [_EPISODE, "length", "data/chunk_index", "data/file_index"]
        for camera in self._video_cameras:
            fields = ("chunk_index", "file_index", "from_timestamp")
            columns += [f"videos/{camera}/{field}" for field in fields]
        for number in itertools.count():
            chunk, index = divmod(number, self._chunk_size)
            with self._opened(f"meta/episodes/chunk-{chunk:03d}/file-{index:03d}.parquet") as file:
                yield from map(self._episode_of_v3, _read_table(file, columns).to_pylist())

    def _episode_of_v3(self, row: dict[str, Any]) -> RobotEpisode:
        def place_of(prefix: str) -> dict[str, int]:
            return {key: int(row[f"{prefix}/{key}"]) for key in ("chunk_index", "file_index")}

        videos = {}
        for camera in self._video_cameras:
            path = self._info["video_path"].format(video_key=camera, **place_of(f"videos/{camera}"))
            videos[camera] = path, float(row[f"videos/{camera}/from_timestamp"])
        place = place_of("data")
        table = self._info["data_path"].format(**place)
        self._table_numbers[table] = place["chunk_index"] * self._chunk_size + place["file_index"]
        return RobotEpisode(int(row[_EPISODE]), int(row["length"]), table, videos)

    def action_space(self) -> spaces.Box:
        """Return the range of the actions, from the statistics that come with the dataset."""
        if self._info["codebase_version"] == "v2.1":
            with suppress(_MissingFileError), self._opened("meta/episodes_stats.jsonl") as file:
                lines = filter(bytes.strip, file)
                return _range_of([json.loads(line)["stats"][self._action] for line in lines])
        with self._opened("meta/stats.json") as file:
            return _range_of([json.load(file)[self._action]])

    def _table(self, path: str) -> Arrays:
        """Return a table's numbers. The tables that were used last stay in memory."""
        table = self._tables.pop(path, None)
        if table is None:
            with self._opened(path) as file:
                read = _read_table(file, [*self._columns, _EPISODE])
                table = {name: _numbers(read[name], np.float32) for name in self._columns}
                table[_EPISODE] = read[_EPISODE].to_numpy()
        self._tables[path] = table
        if len(self._tables) > _TABLES_IN_MEMORY:
            del self._tables[next(iter(self._tables))]
        return table

    def _find_table(self, episode: RobotEpisode) -> str:
        """Return the table that holds the episode, or the listed one if none does.

        LeRobot's converter to format 3 listed the first episode of each table under the table
        before. LeRobot joins all the tables, and so never notices. They hold the episodes in order.
        """
        if episode.table not in self._table_numbers:
            return episode.table
        listed = self._table_numbers[episode.table]
        number, path, tried = listed, episode.table, set()
        while number >= 0 and number not in tried:
            tried.add(number)
            try:
                held = self._table(path)[_EPISODE]
            except _MissingFileError:
                if number != listed:
                    break
                held = np.empty(0)
            if episode.number in held:
                return path
            number += -1 if (held > episode.number).any() else 1
            chunk, index = divmod(number, self._chunk_size)
            path = self._info["data_path"].format(chunk_index=chunk, file_index=index)
        return episode.table

    def file_of_frames(self, episode: RobotEpisode, camera: str) -> str:
        return episode.videos[camera][0] if camera in episode.videos else self._find_table(episode)

    def rows(self, episode: RobotEpisode) -> Arrays:
        """Return (frames, width) float32 for `ACTION`, and for the state and `REWARD` if any."""
        path = self._find_table(episode)
        table = self._table(path)
        own = np.flatnonzero(table[_EPISODE] == episode.number)
        where = f"Episode {episode.number} in {path} of {self.name}"
        if len(own) != episode.frames:
            raise FormatError(f"{where} has {len(own)} rows, but is listed with {episode.frames}.")
        rows = {name: table[name][own] for name in self._columns}
        if bad := [name for name, values in rows.items() if not np.isfinite(values).all()]:
            raise FormatError(f"{where} has NaN or infinite values in '{bad[0]}'.")
        return rows | {ACTION: rows[self._action]}

    def frames(
        self,
        episode: RobotEpisode,
        steps: range,
        size: Sequence[int] | None = None,
        camera: str | None = None,
    ) -> np.ndarray:
        """Return (len(steps), height, width, 3) uint8, or one float32 channel of depth in metres.

        Args:
            size: A height and a width to resize them to.
            camera: One of `cameras`. The default is the first.
        """
        camera = camera or self.cameras[0]
        with self._opened(self.file_of_frames(episode, camera)) as file:
            decode = self._from_video if camera in episode.videos else self._from_table
            found = {}
            for step, picture in decode(file, episode, camera, steps):
                found[step] = self._as_array(picture, camera, size)
            if missing := [step for step in steps if step not in found]:
                raise LookupError(f"it lacks frame {missing[0]} of episode {episode.number}")
        return np.stack([found[step] for step in steps])

    def _as_array(self, picture: Any, camera: str, size: Sequence[int] | None) -> np.ndarray:
        """Convert a frame of a video, or a PIL image from a table, and resize it."""
        depth, is_frame = self.depths.get(camera), camera in self._video_cameras
        if depth is None:
            image = picture.to_image() if is_frame else picture.convert("RGB")
            return np.asarray(image.resize((size[1], size[0]), reducing_gap=2) if size else image)
        metres = depth.of_frame(picture) if is_frame else depth.of_image(picture)
        if size:
            # A blend of two depths would be a surface that is not there.
            pillow = import_extra("PIL.Image", "lerobot")
            resized = pillow.fromarray(metres).resize((size[1], size[0]), pillow.Resampling.NEAREST)
            metres = np.asarray(resized)
        return metres[..., None]

    def _from_video(
        self, file: BinaryIO, episode: RobotEpisode, camera: str, steps: range
    ) -> Iterator[tuple[int, Any]]:
        _, start_seconds = episode.videos[camera]
        with import_extra("av", "lerobot").open(file) as video:
            stream, first = video.streams.video[0], start_seconds + steps[0] / self._fps
            stream.thread_count = 1  # a few frames do not repay threads, which a fork would lose
            # Seek a frame early, since a stored time may be rounded up past its key frame.
            video.seek(int(max(0, first - 1 / self._fps) / stream.time_base), stream=stream)
            for frame in video.decode(stream):
                step = round((frame.time - start_seconds) * self._fps)
                if step in steps:
                    yield step, frame
                if step >= steps[-1]:
                    return

    def _from_table(
        self, file: BinaryIO, episode: RobotEpisode, camera: str, steps: range
    ) -> Iterator[tuple[int, Any]]:
        wanted = [(_EPISODE, "=", episode.number), (_FRAME, "in", list(steps))]
        for row in _read_table(file, [_FRAME, camera], filters=wanted).to_pylist():
            stored = io.BytesIO(row[camera]["bytes"])
            yield row[_FRAME], import_extra("PIL.Image", "lerobot").open(stored)


def _action_and_state(
    features: dict[str, Any], action: str | None, state: str | None
) -> tuple[str, str | None]:
    """Fill in the names that are not given. openpi's datasets have "actions" and "state"."""
    is_openpi = ACTION not in features and "actions" in features
    states = ["observation.state", "state"] if is_openpi else ["observation.state"]
    state = state or next((name for name in states if name in features), None)
    return action or ("actions" if is_openpi else ACTION), state


def _range_of(statistics: list[dict[str, Any]]) -> spaces.Box:
    low = np.min([one["min"] for one in statistics], 0).astype(np.float32).ravel()
    high = np.max([one["max"] for one in statistics], 0).astype(np.float32).ravel()
    return spaces.Box(low, np.where(high > low, high, low + 1))


def _read_table(file: BinaryIO, columns: list[str], **options: Any) -> Any:
    parquet = import_extra("pyarrow.parquet", "lerobot")
    return parquet.read_table(file, columns=columns, use_threads=False, **options)


def _numbers(column: Any, dtype: type) -> np.ndarray:
    """Return a column of numbers, or of lists of them, as (rows, width)."""
    values = column.combine_chunks()
    values = getattr(values, "storage", values)  # `datasets` has types of its own for matrices
    while hasattr(values, "flatten"):
        values = values.flatten()
    return values.to_numpy(zero_copy_only=False).astype(dtype).reshape(len(column), -1)
