"""Finds run folders and reads them, even while they are being written."""

import json
import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from amago_like.engine.logging.summary import SUMMARY_VERSION
from amago_like.engine.run.folder import RunFolder
from amago_like.envs.vector.histories import OVERALL_RETURN
from amago_like.errors import ConfigError, FormatError, warn
from amago_like.files import NewerFormatError, check_version, read_json

__all__: list[str] = []

SCORE, TRAINING_RETURN = "val/Score", f"train-rollout/{OVERALL_RETURN}"
_CHARTED = re.compile(r"(val|suite|time)/.*|train-update/.*Loss.*|" + re.escape(TRAINING_RETURN))
_SETTING = re.compile(r"([\w./]+) = (.*)")
_LARGEST = 1e100  # beyond it, variances and the limits of axes overflow


class Moment(NamedTuple):
    seconds: float = 0
    total_frames: float = 0
    gradient_steps: float = 0

    def is_past(self, other: "Moment") -> bool:
        """By the counters alone, since seconds are rounded in some files."""
        return self.total_frames > other.total_frames or self.gradient_steps > other.gradient_steps


@dataclass(eq=False)
class Run:
    """What a run folder says.

    Attributes:
        settings: Each value as the text that gin wrote.
        summary: Empty unless it tells of the run's latest stop.
        pictures: For each key, the path of the newest GIF or PNG, as it was logged.
        problems: What was wrong with its files.
    """

    path: Path
    name: str
    settings: dict[str, str] = field(default_factory=dict)
    summary: dict[str, Any] = field(default_factory=dict)
    series: dict[str, list[tuple[Moment, float]]] = field(default_factory=dict)
    pictures: dict[str, tuple[Moment, str]] = field(default_factory=dict)
    env_names: set[str] = field(default_factory=set)
    reached: Moment = Moment()
    problems: list[str] = field(default_factory=list)

    @property
    def stopped_by(self) -> str | None:
        reason = self.summary.get("stopped_by")
        return reason if isinstance(reason, str) else None

    @property
    def finished(self) -> bool:
        return bool(self.summary) and self.stopped_by not in ("SIGINT", "SIGTERM", "steps_per_run")

    @property
    def seed(self) -> str | None:
        seed = str(self.summary.get("seed", self.settings.get("Experiment.seed")))
        return seed if seed.isdecimal() else None

    @property
    def final_score(self) -> float | None:
        return number(self.summary.get("score"))

    def latest(self, key: str) -> float | None:
        return self.series[key][-1][1] if key in self.series else None

    def complain(self, problem: str) -> None:
        self.problems.append(problem)
        warn(problem)


def number(value: Any) -> float | None:
    """None for anything that cannot be drawn, NaN included."""
    return float(value) if isinstance(value, int | float) and abs(value) < _LARGEST else None


def natural_order(text: str) -> str:
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), text)


def find_runs(places: Iterable[Path]) -> list[Run]:
    """Each place is a run folder, or has run folders one or two levels below it."""
    folders: dict[Path, Path] = {}
    for place in places:
        try:
            if not place.is_dir():
                problem = "is not a folder" if place.exists() else "does not exist"
                raise ConfigError(f"{place} {problem}. Give a run folder, or a folder of them.")
            found = list(_run_folders(Path(os.path.abspath(place)), depth=2))
        except OSError as error:
            raise ConfigError(f"Cannot read {error.filename}: {error.strerror}.") from error
        if not found:
            raise ConfigError(
                f"There is no run in {place}. Give a folder with a metrics.jsonl, or a folder of "
                "such folders."
            )
        for folder in found:
            folders.setdefault(folder.resolve(), folder)
    paths = list(folders.values())
    return [read_run(path, name) for path, name in zip(paths, _names(paths), strict=True)]


def _run_folders(place: Path, depth: int) -> Iterator[Path]:
    if RunFolder(place).holds_a_run():
        yield place
    elif depth:
        for inner in sorted(place.iterdir(), key=lambda path: natural_order(path.name)):
            if inner.is_dir() and not inner.name.startswith("."):
                yield from _run_folders(inner, depth - 1)


def _names(paths: list[Path]) -> list[str]:
    """The shortest endings that tell the paths apart. `seed-0` alone tells nothing."""
    kept = [2 if re.fullmatch(r"seed-\d+", path.name) else 1 for path in paths]
    while True:
        names = [str(Path(*path.parts[-n:])) for path, n in zip(paths, kept, strict=True)]
        uses = Counter(names)
        if len(uses) == len(names):
            return names
        kept = [n + (uses[name] > 1) for name, n in zip(names, kept, strict=True)]


def read_run(path: Path, name: str) -> Run:
    """A file that cannot be read costs a warning, and its part of the report."""
    run, folder = Run(path, name), RunFolder(path)
    readers = {
        folder.config: _read_settings,
        folder.settings: _read_settings,
        folder.metrics: _read_metrics,
        folder.summary: _read_summary,
    }
    for file, read in readers.items():
        try:
            if file.exists():
                read(run, file)
        except NewerFormatError:
            raise
        except FormatError as error:
            run.complain(f"{str(error).rstrip('.')}. It is left out.")
        except OSError as error:
            run.complain(f"Cannot read {file}: {error.strerror}. It is left out.")
    return run


def _read_settings(run: Run, path: Path) -> None:
    """As text: parsing it with gin would import the modules that it names."""
    text = path.read_text(encoding="utf-8", errors="replace")
    for line in re.sub(r"\\?\n[ \t]+", " ", text).split("\n"):  # gin wraps long values
        if match := _SETTING.fullmatch(line):
            run.settings[match[1]] = match[2].strip()
    if not run.settings:
        raise FormatError(f"{path} holds no settings.")


def _moment_of(row: Any) -> Moment | None:
    if not isinstance(row, dict):
        return None
    counters = [value for name in Moment._fields if (value := number(row.get(name))) is not None]
    return Moment(*counters) if len(counters) == len(Moment._fields) else None


def _read_metrics(run: Run, path: Path) -> None:
    series: dict[str, list[tuple[Moment, float]]] = defaultdict(list)
    damaged, diverged, went_back = [], set(), False
    with open(path, "rb") as file:
        for line_number, line in enumerate(file, 1):
            try:
                row = json.loads(line)
            except (ValueError, RecursionError):
                if not line.endswith(b"\n") or line.isspace():  # a live run is still writing it
                    continue
                row = None
            if (moment := _moment_of(row)) is None:
                damaged.append(line_number)
                continue
            if run.reached.is_past(moment):
                went_back = True
                for points in series.values():
                    while points and not moment.is_past(points[-1][0]):
                        points.pop()
            run.reached = moment
            if (mean_return := f"val/{OVERALL_RETURN}") in row:
                row.setdefault(SCORE, row[mean_return])
            for key, value in row.items():
                if isinstance(value, str):
                    if value.lower().endswith((".gif", ".png")):
                        run.pictures[key] = (moment, value)
                elif key.startswith("total_frames-"):
                    run.env_names.add(key.partition("-")[2])
                elif _CHARTED.fullmatch(key):
                    if (plain := number(value)) is not None:
                        series[key].append((moment, plain))
                    elif key == SCORE or "Loss" in key:
                        diverged.add(key)
    run.series = {key: points for key, points in series.items() if points}
    if damaged:
        run.complain(
            f"{path} has damaged lines, which are left out: {len(damaged):,} in all, from line "
            f"{damaged[0]:,}."
        )
    if diverged:
        run.complain(f"{path} has values of {min(diverged)} that are not finite, and not drawn.")
    if went_back:
        run.complain(f"The counters in {path} go back. Later rows replace those that they repeat.")


def _read_summary(run: Run, path: Path) -> None:
    summary = read_json(path)
    if not isinstance(summary, dict):
        raise FormatError(f"{path} is not the summary of a run.")
    check_version(path, summary.get("format_version"), SUMMARY_VERSION)
    if (moment := _moment_of(summary)) is None:
        raise FormatError(f"{path} lacks one of {', '.join(Moment._fields)}.")
    if not run.reached.is_past(moment):  # or else the run has been resumed since
        run.summary, run.reached = summary, moment
