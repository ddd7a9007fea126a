"""Finds run folders and reads them, even while they are being written."""

import functools
import itertools
import json
import os
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

from amago_like.engine.checkpoints.saved_settings import settings_by_source
from amago_like.engine.logging.reporting import natural_order
from amago_like.engine.logging.summary import FAILED, PAUSES, SUMMARY_VERSION
from amago_like.engine.run.folder import RunFolder
from amago_like.envs.vector.histories import OVERALL_RETURN
from amago_like.errors import ConfigError, FormatError
from amago_like.report.series import Log, Moment, moment_of, number, read_log
from amago_like.system.files import NewerFormatError, check_version, read_json
from amago_like.system.redaction import Numbering, find_secrets, redact

TRAINING_RETURN = f"train-rollout/{OVERALL_RETURN}"
_SETTING = re.compile(r"([\w./]+) = (.*)")


class Departure(BaseModel):
    """A situation in the logs, and the share of its steps at which the policy acts otherwise."""

    where: str
    steps: int
    share: float
    logged: str
    policy: str


class Estimate(BaseModel):
    """What a summary says of a policy that was scored on held-out logs."""

    score: float
    interval: tuple[float, float]
    episodes: int
    logged_score: float
    reliable: bool
    reason: str | None
    departures: list[Departure]


@dataclass(eq=False)
class RunRecord(Log):
    """The settings, metrics and summary that a run folder holds, with any secrets hidden.

    Attributes:
        settings: Each value, as the text that gin wrote.
        chosen: The settings that the user gave, and the recipe's name.
        summary: The contents of summary.json. It is empty if the run has been resumed since.
        secrets: The secrets in its settings, which are kept out of all text from the run.
        numbering: It numbers the hidden secrets. Runs that are compared share one.
    """

    path: Path
    name: str
    settings: dict[str, str] = field(default_factory=dict)
    chosen: dict[str, str] = field(default_factory=dict)
    label: str | None = None
    summary: dict[str, Any] = field(default_factory=dict)
    estimate: Estimate | None = None
    secrets: set[str] = field(default_factory=set, repr=False)
    numbering: Numbering = field(default_factory=Numbering, repr=False)

    @property
    def stopped_by(self) -> str | None:
        reason = self.summary.get("stopped_by")
        return reason if isinstance(reason, str) else None

    @property
    def finished(self) -> bool:
        return bool(self.summary) and self.stopped_by not in (*PAUSES, FAILED)

    @property
    def seed(self) -> str | None:
        seed = str(self.summary.get("seed", self.settings.get("Experiment.seed")))
        return seed if seed.isdecimal() else None

    @property
    def final_score(self) -> float | None:
        return number(self.summary.get("score"))

    @property
    def final_episodes(self) -> int | None:
        """The number of episodes behind the final score."""
        evaluation = self.summary.get("final_evaluation")
        count = number(evaluation.get("Episodes")) if isinstance(evaluation, dict) else None
        return None if count is None else int(count)

    def latest(self, key: str) -> float | None:
        return self.series[key][-1][1] if key in self.series else None

    def setting(self, key: str) -> float | None:
        """Return the value of a numeric setting, or None if it is missing or no number."""
        with suppress(KeyError, ValueError):
            return number(float(self.settings[key]))
        return None


def find_runs(
    places: Sequence[Path], labels: Sequence[str] = (), metric: str | None = None
) -> list[RunRecord]:
    """Read every run in these folders, at any depth. A folder's label goes to all its runs."""
    if labels and len(labels) != len(places):
        raise ConfigError(
            f"There are {len(labels)} labels for {len(places)} folders. Give one each."
        )
    folders: dict[Path, tuple[Path, str | None]] = {}
    for place, label in itertools.zip_longest(places, labels):
        try:
            if not place.is_dir():
                problem = "is not a folder" if place.exists() else "does not exist"
                raise ConfigError(f"{place} {problem}. Give a run folder, or a folder of them.")
            found = list(_run_folders(Path(os.path.abspath(place)), set()))
        except OSError as error:
            raise ConfigError(f"Cannot read {error.filename}: {error.strerror}.") from error
        if not found:
            raise ConfigError(
                f"There is no run in {place}. Give a folder with a metrics.jsonl, or a folder of "
                "such folders."
            )
        for folder in found:
            folders.setdefault(folder.resolve(), (folder, label))
    paths = [path for path, _ in folders.values()]
    numbering = Numbering()
    runs = []
    for (path, label), name in zip(folders.values(), _names(paths), strict=True):
        run = read_run(path, name, metric, numbering=numbering)
        run.label = label
        runs.append(run)
    return runs


def _run_folders(place: Path, seen: set[Path]) -> Iterator[Path]:
    """Yield the run folders under `place`. Folders in `seen` are skipped, as links may loop."""
    seen.add(place.resolve())
    if RunFolder(place).holds_a_run():
        yield place
        return
    for inner in sorted(place.iterdir(), key=lambda path: natural_order(path.name)):
        if inner.is_dir() and not inner.name.startswith(".") and inner.resolve() not in seen:
            yield from _run_folders(inner, seen)


def _names(paths: list[Path]) -> list[str]:
    """Return the shortest endings that tell the paths apart. `seed-N` keeps its parent."""
    kept = [2 if re.fullmatch(r"seed-\d+", path.name) else 1 for path in paths]
    while True:
        names = [str(Path(*path.parts[-n:])) for path, n in zip(paths, kept, strict=True)]
        uses = Counter(names)
        if len(uses) == len(names):
            return names
        kept = [n + (uses[name] > 1) for name, n in zip(names, kept, strict=True)]


def read_run(
    path: Path,
    name: str,
    metric: str | None = None,
    only_summary: bool = False,
    numbering: Numbering | None = None,
) -> RunRecord:
    """Read a run folder. A file that cannot be read is noted among the run's problems."""
    run, folder = RunRecord(path, name, numbering=numbering or Numbering()), RunFolder(path)
    readers: dict[Path, Callable[[RunRecord, Path], None]] = {
        folder.config: _read_settings,
        folder.settings: _read_settings,
        folder.ckpts / "settings.json": _read_sources,
        folder.metrics: functools.partial(read_log, metric=metric),
        folder.summary: _read_summary,
    }
    for file, read in readers.items():
        try:
            if file.exists() and (file == folder.summary or not only_summary):
                read(run, file)
        except NewerFormatError:
            raise
        except FormatError as error:
            run.problems.append(f"{str(error).rstrip('.')}. It is left out.")
        except OSError as error:
            run.problems.append(f"Cannot read {file}: {error.strerror}. It is left out.")
    _hide_secrets(run)
    return run


def _hide_secrets(run: RunRecord) -> None:
    """Hide the secrets in the record. The run's files hold the real values, for a resume."""

    def macro_value(match: re.Match[str]) -> str:
        return run.settings.get(match[1], match[0])

    def hide(text: str) -> str:
        return redact(text, known=run.secrets, hide=run.numbering)

    for key, text in [*run.settings.items(), *run.chosen.items()]:
        run.secrets |= find_secrets(f"{key} = " + re.sub(r"%([\w./]+)", macro_value, text))
    for settings in (run.settings, run.chosen):
        for key, text in settings.items():
            settings[key] = hide(f"{key} = {text}").partition(" = ")[2]
    run.env_names = set(map(hide, run.env_names))
    run.series = {hide(key): points for key, points in run.series.items()}
    run.extremes = {hide(key): ends for key, ends in run.extremes.items()}


def _read_settings(run: RunRecord, path: Path) -> None:
    """Read a gin file as text, since parsing it would import the modules that it names."""
    text = path.read_text(encoding="utf-8", errors="replace")
    for line in re.sub(r"\\?\n[ \t]+", " ", text).split("\n"):  # gin wraps long values
        if match := _SETTING.fullmatch(line):
            run.settings[match[1]] = match[2].strip()
    if not run.settings:
        raise FormatError(f"{path} holds no settings.")


def _read_sources(run: RunRecord, path: Path) -> None:
    for source, values in settings_by_source(RunFolder(run.path)).items():
        if source.startswith("recipe "):
            run.chosen["Recipe"] = source.removeprefix("recipe ")
        elif not source.startswith(("default", "implied ")):
            for key, value in values.items():  # it has some that gin cannot write
                run.secrets |= find_secrets(value, key)
                value = _without_positional_arguments(value, run.numbering)
                if key == "Experiment.env_kwargs" and isinstance(value, dict):
                    with suppress(KeyError, TypeError, ValueError):
                        run.settings.setdefault(key, repr(dict(value["dict"])))
                run.chosen[key] = run.settings.get(key, json.dumps(value))


def _without_positional_arguments(value: Any, hide: Numbering) -> Any:
    """Hide the positional strings of stored partials, since any of them may be a secret."""
    match value:
        case {"partial": [function, list() as args, keywords]}:
            args = [hide(arg) if isinstance(arg, str) else arg for arg in args]
            return {"partial": _without_positional_arguments([function, args, keywords], hide)}
        case dict():
            return {key: _without_positional_arguments(item, hide) for key, item in value.items()}
        case list():
            return [_without_positional_arguments(item, hide) for item in value]
    return value


def _read_summary(run: RunRecord, path: Path) -> None:
    summary = read_json(path)
    check_version(path, summary.get("format_version"), SUMMARY_VERSION)
    moment = moment_of(summary)
    if moment is None:
        raise FormatError(f"{path} lacks one of {', '.join(Moment._fields)}.")
    if not run.reached.is_past(moment):  # or else the run has been resumed since
        run.summary, run.reached = summary, moment
    if "estimate" in run.summary:
        try:
            run.estimate = Estimate.model_validate(summary["estimate"])
        except ValidationError as error:
            raise FormatError(f"The estimate in {path} is damaged.") from error
