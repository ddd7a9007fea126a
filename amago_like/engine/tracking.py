"""Where metrics go: metrics.jsonl, and wandb if it is on."""

import json
import math
import numbers
import re
import secrets
import sys
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from amago_like.engine.media import Histogram, Video
from amago_like.errors import ConfigError
from amago_like.files import write_error, write_text

__all__: list[str] = []


def plain_metrics(metrics: dict[str, Any]) -> dict[str, Any]:
    """Scalar tensors become floats, and other tensors are dropped."""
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


class Tracker:
    """Does nothing unless it has a `path`, which only the main rank gives it."""

    def __init__(self, path: Path | None) -> None:
        self._path = path
        self._wandb_run: Any = None
        self._bytes_at_checkpoint = 0

    def start_wandb(self, folder: Path, resume: bool, **settings: Any) -> None:
        if self._path is None:
            return
        import wandb

        id_file = folder / "run_id.txt"
        if not (resume and id_file.exists()):
            write_text(id_file, secrets.token_hex(4))
        try:
            self._wandb_run = wandb.init(
                id=id_file.read_text(), resume="allow" if resume else None, dir=folder, **settings
            )
        except wandb.Error as error:
            raise ConfigError(
                f"wandb did not start: {error}\nLog in, set WANDB_MODE=offline, or set "
                "Experiment.log_to_wandb = False."
            ) from error

    def write(self, row: dict[str, Any]) -> None:
        if self._path is None:
            return
        in_json: dict[str, Any] = {}
        for name, value in row.items():
            if isinstance(value, Video):
                label = re.sub(r"\W+", "-", name.partition("/")[2])
                in_json[name] = f"videos/{label}-{row['total_frames']}-{row['gradient_steps']}.gif"
                value.save(self._path.parent / in_json[name])
            elif isinstance(value, Histogram):
                in_json[name] = asdict(value)
            elif isinstance(value, numbers.Real | str):
                finite = not isinstance(value, float) or math.isfinite(value)
                in_json[name] = value if finite else None
        _append(self._path, json.dumps(in_json).encode() + b"\n")
        # A script may have finished the wandb run itself.
        if self._wandb_run is not None and id(sys.modules["wandb"].run) == id(self._wandb_run):
            self._wandb_run.log({k: self._for_wandb(v, in_json.get(k)) for k, v in row.items()})

    def _for_wandb(self, value: Any, in_json: Any) -> Any:
        wandb = sys.modules["wandb"]
        if isinstance(value, Video) and self._path is not None:
            return wandb.Video(str(self._path.parent / in_json), format="gif")
        if isinstance(value, Histogram):
            return wandb.Histogram(np_histogram=(value.counts, value.edges))
        return value

    def state_dict(self) -> dict[str, Any]:
        return {"bytes": self._path.stat().st_size if self._path and self._path.exists() else 0}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._bytes_at_checkpoint = state["bytes"]

    def set_aside_lost_rows(self) -> None:
        """Move rows logged after the restored checkpoint to another file, so curves never fold."""
        if self._path is None or not self._path.exists():
            return
        with open(self._path, "r+b") as file:
            file.seek(self._bytes_at_checkpoint)
            if lost := file.read():
                _append(self._path.with_suffix(".abandoned.jsonl"), lost.rstrip(b"\n") + b"\n")
                file.truncate(self._bytes_at_checkpoint)

    def close(self) -> None:
        if self._wandb_run is not None:
            self._wandb_run, finishing = None, self._wandb_run
            finishing.finish()
