"""Writes metrics to metrics.jsonl, and to wandb and TensorBoard if they are on."""

import functools
import json
import math
import numbers
import re
import secrets
import sys
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from amago_like.engine.logging.media import Histogram, Picture, Video
from amago_like.errors import ConfigError, import_extra
from amago_like.system.files import write_error, write_text
from amago_like.system.redaction import redact

# wandb has one current run in a process, whichever tracker or script opened it.
_OUR_WANDB_RUNS: set[str] = set()
_OUR_CONFIG_KEYS: defaultdict[str, set[str]] = defaultdict(set)  # by the id of a user's run


def plain_metrics(metrics: dict[str, Any]) -> dict[str, Any]:
    """Return the metrics with scalar tensors as numbers, and without other tensors."""
    return {
        name: value.item() if isinstance(value, Tensor | np.generic) else value
        for name, value in metrics.items()
        if not isinstance(value, Tensor) or value.numel() == 1
    }


def _append(path: Path, data: bytes) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with open(path, "ab") as file:
            file.write(data)
    except OSError as error:
        raise write_error(path, error) from error


class History(Sequence[dict[str, Any]]):
    """The rows of a metrics file so far. They are read when first used, as there may be many."""

    def __init__(self, path: Path | None) -> None:
        self._path, self._bytes = path, _size(path)

    @functools.cached_property
    def _rows(self) -> list[dict[str, Any]]:
        text = self._path.read_bytes()[: self._bytes] if self._path and self._bytes else b""
        whole_lines = text.split(b"\n")[:-1]  # a live or a killed run may be in mid-line
        return [json.loads(line) for line in whole_lines]

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: Any) -> Any:
        return self._rows[index]


@contextmanager
def _command_line_redacted() -> Iterator[None]:
    """Hide the secrets in `sys.argv` during the block, since wandb sends the command line."""
    typed, sys.argv = sys.argv, redact(sys.argv)
    try:
        yield
    finally:
        sys.argv = typed


def _size(path: Path | None) -> int:
    return path.stat().st_size if path and path.exists() else 0


class Tracker:
    """Writes a run's metrics. It writes nothing without a `path`, which only the main rank has."""

    def __init__(self, path: Path | None) -> None:
        self._path = path
        self._wandb_run: Any = None
        self._owns_wandb_run = self._failed = False
        self._wandb_axis: str | None = None
        self._charted: set[str] = set()
        self._board: Any = None
        self._bytes_at_checkpoint = 0
        self._captured: dict[str, dict[str, Any]] | None = None

    @property
    def history(self) -> History:
        return History(self._path)

    @property
    def wandb_run(self) -> Any:
        """The wandb run, or None if wandb is off or a script has finished the run itself."""
        live = self._wandb_run is not None and id(sys.modules["wandb"].run) == id(self._wandb_run)
        return self._wandb_run if live else None

    def start_tensorboard(self, folder: Path, updates_done: int) -> None:
        """Log to TensorBoard by updates. It hides the later ones, which a resume has undone."""
        import_extra("tensorboard", "tensorboard")
        from torch.utils.tensorboard import SummaryWriter

        self._board = SummaryWriter(str(folder), purge_step=updates_done + 1)

    def start_wandb(self, folder: Path, resume: bool, **settings: Any) -> None:
        """Log into the wandb run that the user has open, or else start one with these settings."""
        if self._path is None:
            return
        import wandb

        if wandb.run is not None and wandb.run.id in _OUR_WANDB_RUNS:
            wandb.run.finish()  # it is that of an earlier experiment, which was never closed
        self._wandb_axis, self._charted, self._failed = None, set(), False
        self._owns_wandb_run = wandb.run is None
        if not self._owns_wandb_run:
            self._join_wandb_run(wandb.run, settings.get("config", {}))
            return
        id_file = folder / "run_id.txt"
        if not (resume and id_file.exists()):
            write_text(id_file, secrets.token_hex(4))
        run_id = id_file.read_text()
        try:
            with _command_line_redacted():
                self._wandb_run = wandb.init(
                    id=run_id, resume="allow" if resume else None, dir=folder, **settings
                )
        except wandb.Error as error:
            raise ConfigError(
                f"wandb did not start: {error}\nLog in, set WANDB_MODE=offline, or set "
                "Experiment.log_to_wandb = False."
            ) from error
        _OUR_WANDB_RUNS.add(self._wandb_run.id)

    def _join_wandb_run(self, run: Any, config: dict[str, str]) -> None:
        """Add the settings to the run's config, but keep each entry that the user has made."""
        users_keys = set(run.config.keys()) - _OUR_CONFIG_KEYS[run.id]
        added = {key: text for key, text in config.items() if key not in users_keys}
        run.config.update(added, allow_val_change=True)
        _OUR_CONFIG_KEYS[run.id].update(added)
        self._wandb_run = run

    @contextmanager
    def capturing(self) -> Iterator[dict[str, dict[str, Any]]]:
        """Yield a dict that collects the metrics which are written in the block, by panel."""
        panels: dict[str, dict[str, Any]] = {}
        self._captured = panels
        try:
            yield panels
        finally:
            self._captured = None

    def write(self, panel: str, metrics: dict[str, Any], axes: dict[str, Any]) -> None:
        """Write one row, with the counters in `axes` and each metric as `<panel>/<name>`."""
        if self._captured is not None:
            self._captured.setdefault(panel, {}).update(metrics)
        if self._path is None:
            return
        row = axes | {f"{panel}/{name}": value for name, value in metrics.items()}
        row = {redact(name): redact(value) for name, value in row.items()}
        in_json: dict[str, Any] = {}
        for name, value in row.items():
            if isinstance(value, Video | Picture):
                label = re.sub(r"\W+", "-", name.partition("/")[2])
                when = f"{row['total_frames']}-{row['gradient_steps']}"
                in_json[name] = f"videos/{label}-{when}{value.suffix}"
                value.save(self._path.parent / in_json[name])
            elif isinstance(value, Histogram):
                in_json[name] = asdict(value)
            elif isinstance(value, numbers.Real | str):
                finite = not isinstance(value, float) or math.isfinite(value)
                in_json[name] = value if finite else None
        _append(self._path, json.dumps(in_json).encode() + b"\n")
        if self.wandb_run is not None:
            self._choose_wandb_axis(panel, row)
            self._write_to_wandb(row, in_json, self._path.parent)
        if self._board is not None:
            self._write_to_tensorboard(row, in_json)

    def _choose_wandb_axis(self, panel: str, row: dict[str, Any]) -> None:
        """Chart against frames, unless updates come first: on fixed data, frames stay at 0."""
        moving = (name for name in ("total_frames", "gradient_steps") if row.get(name))
        self._wandb_axis = self._wandb_axis or next(moving, None)
        metrics = "*" if self._owns_wandb_run else f"{panel}/*"  # a user's charts keep their axes
        if self._wandb_axis and metrics not in self._charted:
            self._wandb_run.define_metric(metrics, step_metric=self._wandb_axis)
            self._charted.add(metrics)

    def _write_to_wandb(self, row: dict[str, Any], in_json: dict[str, Any], folder: Path) -> None:
        import wandb

        converted: dict[str, object] = {}
        for name, value in row.items():
            if isinstance(value, Video):
                converted[name] = wandb.Video(str(folder / in_json[name]), format="gif")
            elif isinstance(value, Picture):
                converted[name] = wandb.Image(str(folder / in_json[name]))
            elif isinstance(value, Histogram):
                arrays = np.array(value.counts), np.array(value.edges)
                converted[name] = wandb.Histogram(np_histogram=arrays)
        self._wandb_run.log(row | converted)

    def _write_to_tensorboard(self, row: dict[str, Any], in_json: dict[str, Any]) -> None:
        for name, value in row.items():
            if isinstance(value, Picture):
                self._board.add_image(name, value.pixels, row["gradient_steps"], dataformats="HWC")
            elif isinstance(in_json.get(name), int | float):
                self._board.add_scalar(name, value, row["gradient_steps"])
        self._board.flush()

    def state_dict(self) -> dict[str, Any]:
        return {"bytes": _size(self._path)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._bytes_at_checkpoint = state["bytes"]

    def set_aside_lost_rows(self) -> None:
        """Move rows logged after the restored checkpoint to another file, so curves never fold."""
        if self._path is None or not self._path.exists():
            return
        with open(self._path, "r+b") as file:
            file.seek(self._bytes_at_checkpoint)
            lost = file.read()
            if lost:
                _append(self._path.with_suffix(".abandoned.jsonl"), lost.rstrip(b"\n") + b"\n")
                file.truncate(self._bytes_at_checkpoint)

    def note_error(self, error: object = None) -> None:
        """Mark the wandb run as failed if `error` is one. Ctrl-C and SIGTERM are not failures."""
        exited_badly = isinstance(error, SystemExit) and error.code not in (None, 0, 143)
        self._failed |= exited_badly or isinstance(error, Exception)

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Mark the wandb run as failed if the block raises, even if a script catches the error."""
        self._failed = False
        try:
            yield
        except BaseException as error:
            self.note_error(error)
            raise

    def close(self) -> None:
        """Close TensorBoard's file, and finish the wandb run unless it is the user's."""
        board, wandb_run = self._board, self._wandb_run
        self._board = self._wandb_run = None
        if board is not None:
            board.close()
        if wandb_run is not None and self._owns_wandb_run:
            wandb_run.finish(exit_code=int(self._failed))
