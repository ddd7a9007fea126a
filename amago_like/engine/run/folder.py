"""Where a run keeps its files."""

import inspect
import re
import secrets
import time
from pathlib import Path
from typing import Any

from amago_like.agent import BaseAgent
from amago_like.agent.blueprint import PRIVATE_SUFFIX
from amago_like.engine.checkpoints.weights import EXPORTED_DESCRIPTION, EXPORTED_WEIGHTS
from amago_like.errors import ConfigError
from amago_like.loading import DiskTrajDataset, RLDataset
from amago_like.settings import gin_state
from amago_like.system.files import PathLike, atomic_write, require_writable
from amago_like.system.redaction import redact


def new_run_name(makers: object) -> str:
    label = makers if isinstance(makers, str) else getattr(makers, "__name__", "run")
    plain = re.sub(r"[^\w.-]+", "-", redact(label)).strip(".-")
    return f"{plain}-{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}"


class RunFolder:
    """Names the files of one run. Creating it writes nothing."""

    def __init__(self, path: PathLike) -> None:
        self.path = Path(path)
        self.ckpts = self.path / "ckpts"
        self.config = self.ckpts / "config.txt"
        self.settings = self.ckpts / "settings.gin"
        self.settings_records = [self.settings, self.ckpts / "settings.json"]
        self.blueprint = self.ckpts / "policy.json"
        self.latest = self.ckpts / "latest" / "policy.pt"
        self.best = self.ckpts / "best"
        self.weights = self.ckpts / "policy_weights"
        self.states = self.ckpts / "training_states"
        self.starts = self.ckpts / "starts"
        self.past_versions = self.ckpts / "past_versions"
        self.metrics = self.path / "metrics.jsonl"
        self.summary = self.path / "summary.json"

    def actor_metrics(self, start_number: int) -> Path:
        return self.path / "actors" / f"metrics-{start_number}.jsonl"

    def default_dataset(self, agent_type: type[BaseAgent]) -> RLDataset:
        """Build the agent's usual dataset. A buffer on disk lies here, unless gin moves it."""
        kind: Any = getattr(agent_type, "dataset_type", None) or DiskTrajDataset
        if inspect.isabstract(kind):
            raise ConfigError(f"{agent_type.__name__} needs data. Set Experiment.dataset.")
        if not issubclass(kind, DiskTrajDataset):
            return kind()
        place = {"dset_root": self.path.parent, "dset_name": self.path.name}
        bound = gin_state.bound(DiskTrajDataset)
        for name in place.keys() & bound.keys():
            place[name] = gin_state.resolve(bound[name])
        return kind(**place)

    def holds_a_run(self) -> bool:
        return any(path.exists() for path in (self.config, self.metrics, self.latest))

    def records(self) -> dict[Path, bytes]:
        """Return the small files that say how the run was trained, by their relative paths."""
        files = [*self.settings_records, self.summary, self.description]
        files.append(self.blueprint.with_suffix(PRIVATE_SUFFIX))
        found = {file: file.read_bytes() for file in files if file and file.is_file()}
        found |= dict.fromkeys(self.states_by_epoch().values(), b"")  # only their names
        return {file.relative_to(self.path): content for file, content in found.items()}

    def has_trained(self) -> bool:
        return self.latest.exists() or self.best.exists() or any(self.weights.glob("*.pt"))

    def holds_results(self) -> bool:
        """Whether a run has saved a policy or an outcome here."""
        return self.has_trained() or self.summary.exists()

    def refuse_foreign_files(self) -> None:
        """Refuse a folder that no run has used, if a run would write over files in it."""
        if any(path.exists() for path in (self.starts, self.settings, self.blueprint)):
            return
        logs = [self.summary, self.metrics, self.metrics.with_suffix(".abandoned.jsonl")]
        records = [self.config, *self.settings_records]
        for path in [*logs, *records, *self.best.glob("*.pt"), *self.ckpts.glob("uploads/*")]:
            if path.exists():
                raise ConfigError(
                    f"{path} was not written by a run, and this one would replace it. Move it, or "
                    "choose another folder for the run."
                )

    def has_lost_checkpoints(self) -> bool:
        """Return whether a run with no checkpoint once had some. A kill may leave one policy."""
        saved = len(list(self.weights.glob("policy_epoch_*.pt")))
        return saved > 1 or (saved == 1 and (self.summary.exists() or not self.states.exists()))

    def keep_policies(self, start_number: int, after_epoch: int) -> Path | None:
        """Copy the policies that training on from that epoch would replace. Return where to."""
        kept = self.ckpts / "kept" / str(start_number)
        names = {self.latest: "latest.pt", self.best / "policy.pt": "best.pt"}
        for path in self.weights.glob("policy_epoch_*.pt"):
            epoch = path.stem.rpartition("_")[2]
            if epoch.isdecimal() and int(epoch) > after_epoch:
                names[path] = path.name
        for path, name in (names | {self.blueprint: self.blueprint.name}).items():
            if path.is_file():
                with atomic_write(kept / name) as file:
                    file.write(path.read_bytes())
        return kept if kept.exists() else None

    def refuse_to_overwrite(self, resume: bool) -> None:
        if self.holds_a_run() and not resume:
            raise ConfigError(
                f"{self.path} already holds a run. Add --resume to continue it, or choose another "
                "--run-dir."
            )

    def weights_of(self, epoch: int) -> Path:
        return self.weights / f"policy_epoch_{epoch}.pt"

    def states_by_epoch(self) -> dict[int, Path]:
        """Return the checkpoints, oldest first. Their suffix finds them, even after a rename."""
        matches = ((re.search(r"_epoch_(\d+)$", p.name), p) for p in self.states.glob("*_epoch_*"))
        return dict(sorted((int(match[1]), path) for match, path in matches if match))

    def state_of(self, epoch: int) -> Path:
        return self.states_by_epoch().get(epoch, self.states / f"{self.path.name}_epoch_{epoch}")

    def newest_weights(self) -> Path | None:
        saved = [self.weights_of(epoch) for epoch in self.states_by_epoch()]
        return next((path for path in [self.latest, *reversed(saved)] if path.exists()), None)

    @property
    def description(self) -> Path | None:
        """The path of policy.json, in a run or in an export."""
        return next(
            (p for p in (self.path / EXPORTED_DESCRIPTION, self.blueprint) if p.is_file()), None
        )

    def weights_to_adopt(self) -> Path:
        """Return the weights for `init_from`, which may name a run, an export or a file."""
        exported = self.path / EXPORTED_WEIGHTS
        return exported if exported.is_file() else self.newest_weights() or self.path

    def policy_files(self, checkpoint: int | str) -> tuple[Path, Path]:
        """Return the paths of a policy's description and weights, in a run or in an export."""
        if checkpoint not in ("latest", "best") and not isinstance(checkpoint, int):
            raise ConfigError(
                f"checkpoint is {checkpoint!r}, but must be 'latest', 'best' or an epoch."
            )
        description, weights = self.blueprint, self.newest_weights()
        if checkpoint == "latest" and (self.path / EXPORTED_DESCRIPTION).exists():
            description, weights = self.path / EXPORTED_DESCRIPTION, self.path / EXPORTED_WEIGHTS
        elif checkpoint == "best":
            weights = self.best / "policy.pt"
        elif isinstance(checkpoint, int):
            weights = self.weights_of(checkpoint)
        if weights is None or not (weights.exists() and description.exists()):
            seeds = sorted(path.name for path in self.path.glob("seed-*"))
            raise ConfigError(
                f"{self.path} is not a run folder with a saved policy ({checkpoint})."
                + (f" Name one of the runs in it: {', '.join(seeds)}." if seeds else "")
            )
        return description, weights

    def claim_start_number(self) -> int:
        """Take a number that no other process of this run has had, past or present.

        It goes into the seeds of envs, so actors differ and a resumed run repeats no episode.
        """
        require_writable(self.starts)
        number = 0
        while True:
            try:
                (self.starts / str(number)).touch(exist_ok=False)
                return number
            except FileExistsError:
                number += 1

    def release_start_number(self, number: int) -> None:
        (self.starts / str(number)).unlink()
