"""Reads and describes a buffer's files, without changing any."""

import functools
import statistics
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from amago_like.errors import ConfigError, FormatError
from amago_like.loading.formats import (
    buffer_folders,
    files_in,
    inspect_file,
    load_columns,
    npz_format,
    shard_format,
)
from amago_like.loading.formats.shard import RL2S, Shard
from amago_like.loading.origin import Origin

SURVEY_VERSION = 1
_SUFFIXES = (npz_format.SUFFIX, shard_format.SUFFIX, ".traj")


@dataclass
class Buffer:
    """The folders of trajectory files in a run folder, a buffer folder, or a plain folder.

    Attributes:
        bad_files: What is wrong with each file that `read` has passed over.
    """

    root: Path
    folders: list[Path]
    bad_files: dict[Path, str] = field(default_factory=dict)

    @classmethod
    def at(cls, root: Path) -> "Buffer":
        mend = "Give a run folder, its buffer/, or a folder of trajectory files."
        try:
            if not root.is_dir():
                problem = "is not a folder" if root.exists() else "does not exist"
                raise ConfigError(f"{root} {problem}. {mend}")
            if found := buffer_folders(root):
                return cls(root, found)
        except OSError as error:
            raise ConfigError(f"Cannot read {root}: {error.strerror}.") from error
        if not any(file.suffix in _SUFFIXES for file in files_in(root)):
            raise ConfigError(f"There are no trajectory files in {root}. {mend}")
        return cls(root, [root])

    @functools.cached_property
    def origin(self) -> Origin | None:
        return Origin.of(self.root)

    def read(self, folder: Path) -> Iterator[tuple[Path, int, Shard]]:
        """Yield each undamaged file, oldest first, with its size and all of its rows."""
        for path in files_in(folder):
            try:
                size, shard = path.stat().st_size, inspect_file(path)
                load_columns(shard)
            except FileNotFoundError:  # a live run has evicted it since the listing
                if path.is_symlink():
                    self.bad_files[path] = f"{path} is a link to nothing."
            except FormatError as error:
                self.bad_files[path] = str(error)
            except OSError as error:
                self.bad_files[path] = f"Cannot read {path}: {error.strerror}."
            else:
                if self.origin:
                    self.origin.describe(shard)
                yield path, size, shard


class _Facts(NamedTuple):
    length: int
    total_reward: float
    terminated: bool
    truncated: bool
    whole: bool


def survey(buffer: Buffer) -> dict[str, Any]:
    """Describe a buffer. Every row is read, one file at a time, so that any damage is found."""
    by_folder: dict[str, list[_Facts]] = {folder.name: [] for folder in buffer.folders}
    by_env: dict[str, list[_Facts]] = defaultdict(list)
    sizes, layouts = Counter[str](), Counter[tuple]()
    for folder in buffer.folders:
        for _, size, shard in buffer.read(folder):
            sizes.update(files=1, bytes=size, uncompressed_bytes=shard.nbytes)
            layouts[tuple(sorted(shard.layout.items()))] += len(shard)
            rewards = shard.rows(0, shard.row_count)[RL2S][:, 0]
            for entry in shard.entries:
                total = rewards[entry.first_row + 1 :][: entry.length].sum(dtype=np.float64)
                ends = (entry.terminated, entry.truncated and not entry.terminated)
                whole = entry.start_time == 0 and any(ends)
                facts = _Facts(entry.length, float(total), *ends, whole)
                by_folder[folder.name].append(facts)
                by_env[entry.env_name].append(facts)
    return {
        "format_version": SURVEY_VERSION,
        **{name: sizes[name] for name in ("files", "bytes", "uncompressed_bytes")},
        **_totals([facts for some in by_folder.values() for facts in some]),
        "folders": {name: _totals(some) for name, some in by_folder.items()},
        "envs": {name: _totals(by_env[name]) for name in sorted(by_env)},
        "layouts": [
            {
                "trajectories": count,
                "columns": {n: {"shape": list(shape), "dtype": t.name} for n, (shape, t) in layout},
            }
            for layout, count in layouts.most_common()
        ],
        "bad_files": [{"path": str(p), "problem": why} for p, why in buffer.bad_files.items()],
    }


def _totals(trajectories: list[_Facts]) -> dict[str, Any]:
    return {
        "trajectories": len(trajectories),
        "steps": sum(t.length for t in trajectories),
        "terminated": sum(t.terminated for t in trajectories),
        "truncated": sum(t.truncated for t in trajectories),
        "whole_episodes": sum(t.whole for t in trajectories),
        "length": _spread([t.length for t in trajectories]),
        "return": _spread([t.total_reward for t in trajectories]),
        "episode_return": _spread([t.total_reward for t in trajectories if t.whole]),
    }


def _spread(values: Sequence[float]) -> dict[str, float] | None:
    if not values:
        return None
    middle = {"median": statistics.median(values), "mean": statistics.fmean(values)}
    return {"min": min(values), **middle, "max": max(values)}
