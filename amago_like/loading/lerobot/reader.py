"""Any stretch of any episode of a LeRobot dataset. Only the files that hold it are opened."""

import io
import itertools
import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from gymnasium import spaces

from amago_like.errors import ConfigError, FormatError, import_extra
from amago_like.files import PathLike
from amago_like.loading.lerobot.depth import DEPTH_MODES, DepthCoding, is_marked_as_depth
from amago_like.loading.lerobot.files import INFO, files_of
from amago_like.settings import Count, Size, configurable
from amago_like.spaces import Arrays

__all__ = ["LeRobotReader"]

ACTION, REWARD, _STATE = "action", "next.reward", "observation.state"
_EPISODE, _FRAME = "episode_index", "frame_index"
_TABLES_IN_MEMORY = 8


class _MissingFileError(FormatError):
    """The dataset lacks a file that it lists."""


class RobotEpisode(NamedTuple):
    """Row t has frame t, and the action that was then taken."""

    number: int
    frames: int
    table: str  # as the dataset lists it, which may be wrong
    video: str | None  # None if the frames are in the table
    start_seconds: float = 0.0  # within the video


@configurable("loading")
class LeRobotReader:
    """One camera, the state and the actions of a LeRobot dataset.

    Args:
        source: The dataset's folder, or its id on the Hugging Face Hub.
        camera: A video or image feature, in full or by its last part. It may be None if there is
            only one, or only one that is not a depth camera.
        state: The feature that is proprioception. The default is "observation.state", if it exists.
        max_episodes: Use only the first this many episodes.
        revision: A branch, tag or commit on the Hub. The default is the tag of the dataset's
            format, such as "v3.0", or else "main".
        cache_dir: Where the Hub's files are kept. The default is `~/.cache/amago_like/lerobot`.
        cache_bytes: The most that they take; the least recently used are deleted.

    Attributes:
        depth: How a depth camera's values become metres. It is None for a colour camera.
    """

    def __init__(
        self,
        source: PathLike | None = None,
        camera: str | None = None,
        state: str | None = None,
        max_episodes: Size | None = None,
        revision: str | None = None,
        cache_dir: PathLike | None = None,
        cache_bytes: Count = 20 << 30,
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
            self._fps, self.camera = float(info["fps"]), self._choose_camera(features, camera)
            self._in_video = features[self.camera]["dtype"] == "video"
            self.state = state or (_STATE if _STATE in features else None)
            self._columns = [ACTION, *filter(None, [self.state]), *features.keys() & {REWARD}]
            if missing := [name for name in self._columns if name not in features]:
                raise ConfigError(f"{self.name} has no '{missing[0]}', only {list(features)}.")
            total = max(0, int(info["total_episodes"]))
            self._chunk_size = int(info.get("chunks_size", 1000))
            coding = DepthCoding.of(features[self.camera])
        listed = self._episodes_of_v3() if version.startswith("v3.") else self._episodes_of_v2()
        self.episodes = list(itertools.islice(listed, min(max_episodes or total, total)))
        if not self.episodes:
            raise ConfigError(f"{self.name} has no episodes.")
        self.depth = coding if self._is_depth(features[self.camera]) else None

    def _is_depth(self, feature: dict[str, Any]) -> bool:
        if is_marked_as_depth(feature):
            return True
        if self._in_video or 3 in feature.get("shape", [3]):
            return False
        # Depth images from before LeRobot had a mark for them show it only by their type.
        first = self.episodes[0]
        with self._opened(self.file_of_frames(first)) as file:
            images = self._from_table(file, first, range(1))
            return any(image.mode in DEPTH_MODES for _, image in images)

    def _choose_camera(self, features: dict[str, Any], wanted: str | None) -> str:
        cameras = [name for name, one in features.items() if one["dtype"] in ("video", "image")]
        fitting = [name for name in cameras if wanted in (None, name, name.rpartition(".")[2])]
        if wanted is None:
            in_colour = [name for name in fitting if not is_marked_as_depth(features[name])]
            fitting = in_colour or fitting
        if len(fitting) != 1:
            raise ConfigError(f"Set LeRobotReader.camera to one of those of {self.name}: {cameras}")
        return fitting[0]

    @contextmanager
    def _opened(self, name: str) -> Iterator[BinaryIO]:
        """Whatever goes wrong in reading it is reported under its name."""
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

    def _path(self, template: str, **fields: object) -> str:
        return self._info[template].format(video_key=self.camera, **fields)

    def _episodes_of_v2(self) -> Iterator[RobotEpisode]:
        """Each has files of its own."""
        with self._opened("meta/episodes.jsonl") as file:
            for row in map(json.loads, filter(bytes.strip, file)):
                chunk = row[_EPISODE] // self._info["chunks_size"]
                place = {"episode_chunk": chunk, "episode_index": row[_EPISODE]}
                video = self._path("video_path", **place) if self._in_video else None
                table = self._path("data_path", **place)
                yield RobotEpisode(row[_EPISODE], int(row["length"]), table, video)

    def _episodes_of_v3(self) -> Iterator[RobotEpisode]:
        """They lie end to end in shared files."""
        video = f"videos/{self.camera}"
        holders = {"data_path": "data"} | ({"video_path": video} if self._in_video else {})
        fields = ("chunk_index", "file_index")
        columns = [f"{holder}/{field}" for holder in holders.values() for field in fields]
        columns += [_EPISODE, "length", *[f"{video}/from_timestamp"] * self._in_video]
        for number in itertools.count():
            chunk, index = divmod(number, self._chunk_size)
            with self._opened(f"meta/episodes/chunk-{chunk:03d}/file-{index:03d}.parquet") as file:
                for row in _read_table(file, columns).to_pylist():
                    paths = {
                        kind: self._path(kind, **{one: int(row[f"{own}/{one}"]) for one in fields})
                        for kind, own in holders.items()
                    }
                    earlier_tables = int(row["data/chunk_index"]) * self._chunk_size
                    table_number = earlier_tables + int(row["data/file_index"])
                    self._table_numbers[paths["data_path"]] = table_number
                    yield RobotEpisode(
                        *(int(row[_EPISODE]), int(row["length"]), paths["data_path"]),
                        paths.get("video_path"),
                        float(row.get(f"{video}/from_timestamp", 0)),
                    )

    def action_space(self) -> spaces.Box:
        """The range of the actions, from the statistics that come with the dataset."""
        by_episode = self._info["codebase_version"] == "v2.1"
        with self._opened("meta/episodes_stats.jsonl" if by_episode else "meta/stats.json") as file:
            lines = (json.loads(line)["stats"] for line in file if line.strip())
            stats = [one[ACTION] for one in (lines if by_episode else [json.load(file)])]
            low = np.min([one["min"] for one in stats], 0).astype(np.float32).ravel()
            high = np.max([one["max"] for one in stats], 0).astype(np.float32).ravel()
            return spaces.Box(low, np.where(high > low, high, low + 1))

    def _table(self, path: str) -> Arrays:
        if (table := self._tables.pop(path, None)) is None:
            with self._opened(path) as file:
                read = _read_table(file, [*self._columns, _EPISODE])
                table = {name: _numbers(read[name], np.float32) for name in self._columns}
                table[_EPISODE] = read[_EPISODE].to_numpy()
        self._tables = dict([*self._tables.items(), (path, table)][-_TABLES_IN_MEMORY:])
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
            path = self._path("data_path", chunk_index=chunk, file_index=index)
        return episode.table

    def file_of_frames(self, episode: RobotEpisode) -> str:
        return episode.video or self._find_table(episode)

    def rows(self, episode: RobotEpisode) -> Arrays:
        """(frames, width) float32 for the action, the state and the reward, where they exist."""
        path = self._find_table(episode)
        table = self._table(path)
        own = np.flatnonzero(table[_EPISODE] == episode.number)
        where = f"Episode {episode.number} in {path} of {self.name}"
        if len(own) != episode.frames:
            raise FormatError(f"{where} has {len(own)} rows, but is listed with {episode.frames}.")
        rows = {name: table[name][own] for name in self._columns}
        if bad := [name for name, values in rows.items() if not np.isfinite(values).all()]:
            raise FormatError(f"{where} has NaN or infinite values in '{bad[0]}'.")
        return rows

    def frames(
        self, episode: RobotEpisode, steps: range, size: Sequence[int] | None = None
    ) -> np.ndarray:
        """Return (len(steps), height, width, 3) uint8, or one float32 channel of depth in metres.

        They are resized if `size` gives a height and a width.
        """
        with self._opened(self.file_of_frames(episode)) as file:
            decode = self._from_video if episode.video else self._from_table
            found = {}
            for step, picture in decode(file, episode, steps):
                found[step] = self._as_array(picture, size)
            if missing := [step for step in steps if step not in found]:
                raise LookupError(f"it lacks frame {missing[0]} of episode {episode.number}")
        return np.stack([found[step] for step in steps])

    def _as_array(self, picture: Any, size: Sequence[int] | None) -> np.ndarray:
        """`picture` is a frame of a video, or a PIL image from a table."""
        if self.depth is None:
            image = picture.to_image() if self._in_video else picture.convert("RGB")
            return np.asarray(image.resize((size[1], size[0]), reducing_gap=2) if size else image)
        metres = self.depth.of_frame(picture) if self._in_video else self.depth.of_image(picture)
        if size:
            # A blend of two depths would be a surface that is not there.
            pillow = import_extra("PIL.Image", "lerobot")
            resized = pillow.fromarray(metres).resize((size[1], size[0]), pillow.Resampling.NEAREST)
            metres = np.asarray(resized)
        return metres[..., None]

    def _from_video(self, file: BinaryIO, episode: RobotEpisode, steps: range) -> Iterator[Any]:
        with import_extra("av", "lerobot").open(file) as video:
            stream, first = video.streams.video[0], episode.start_seconds + steps[0] / self._fps
            stream.thread_count = 1  # a few frames do not repay threads, which a fork would lose
            # A frame early, since a stored time may be rounded up past its key frame.
            video.seek(int(max(0, first - 1 / self._fps) / stream.time_base), stream=stream)
            for frame in video.decode(stream):
                if (step := round((frame.time - episode.start_seconds) * self._fps)) in steps:
                    yield step, frame
                if step >= steps[-1]:
                    return

    def _from_table(self, file: BinaryIO, episode: RobotEpisode, steps: range) -> Iterator[Any]:
        wanted = [(_EPISODE, "=", episode.number), (_FRAME, "in", list(steps))]
        for row in _read_table(file, [_FRAME, self.camera], filters=wanted).to_pylist():
            stored = io.BytesIO(row[self.camera]["bytes"])
            yield row[_FRAME], import_extra("PIL.Image", "lerobot").open(stored)


def _read_table(file: BinaryIO, columns: list[str], **options: Any) -> Any:
    parquet = import_extra("pyarrow.parquet", "lerobot")
    return parquet.read_table(file, columns=columns, use_threads=False, **options)


def _numbers(column: Any, dtype: type) -> np.ndarray:
    """A column of numbers, or of lists of them, as (rows, width)."""
    values = column.combine_chunks()
    values = getattr(values, "storage", values)  # `datasets` has types of its own for matrices
    while hasattr(values, "flatten"):
        values = values.flatten()
    return values.to_numpy(zero_copy_only=False).astype(dtype).reshape(len(column), -1)
