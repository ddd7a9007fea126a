"""The Python interface: `train` and the `Run` that it returns, `evaluate` and `record`."""

import functools
import inspect
import os
import secrets
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal, overload

import numpy as np
import torch

from amago_like.engine.logging.reporting import plain_warnings
from amago_like.engine.logging.tracking import History
from amago_like.engine.run.folder import RunFolder
from amago_like.envs.makers import EnvMaker
from amago_like.envs.oracle import GivenPolicy
from amago_like.errors import ConfigError
from amago_like.policy import Policy, export_policy, load_policy
from amago_like.report.findings import findings
from amago_like.report.runs import read_run
from amago_like.report.writing import notebook_view, write_report
from amago_like.runs.evaluation import evaluate_policy
from amago_like.runs.launch import TrainRequest, launch
from amago_like.runs.recording import record_policy
from amago_like.settings import gin_state
from amago_like.system.devices import DeviceChoice
from amago_like.system.files import PathLike, read_json
from amago_like.system.seeding import borrowed_globals

__all__ = ["Run", "evaluate", "record", "train"]

Env = EnvMaker | Sequence[EnvMaker]
Checkpoint = int | str


class Run:
    """A run folder, finished or live. A notebook shows it as its score and learning curve.

    Attributes:
        path: The folder.
    """

    def __init__(self, path: PathLike) -> None:
        self.path = Path(os.path.abspath(os.path.expanduser(path)))
        # `train` fills these in, since the run's files may be unable to hold them.
        self._maker: Env | None = None
        self._env_kwargs: dict[str, Any] = {}
        self._opponent: GivenPolicy | None = None
        if not RunFolder(self.path).holds_a_run():
            seeds = sorted(one.name for one in self.path.glob("seed-*"))
            hint = f" Name one of those in it: {', '.join(seeds)}." if seeds else ""
            raise ConfigError(f"There is no run in {path}.{hint}")

    @property
    def summary(self) -> dict[str, Any]:
        """The contents of summary.json. It is empty until the run has stopped once."""
        file = RunFolder(self.path).summary
        return read_json(file) if file.exists() else {}

    @property
    def score(self) -> float | None:
        """The score of the final evaluation, or None if there has been none."""
        return self.summary.get("score")

    @property
    def history(self) -> History:
        """The logged rows, as dicts: `pandas.DataFrame(run.history)`."""
        return History(RunFolder(self.path).metrics)

    @property
    def findings(self) -> list[str]:
        """Sentences that say what seems to have gone wrong, each with a setting to try."""
        return findings(read_run(self.path, self.path.name))

    def policy(self, checkpoint: Checkpoint = "latest", **options: Any) -> Policy:
        """Load the run's policy. The options are those of `load_policy`."""
        return load_policy(self.path, checkpoint, **options)

    def evaluate(self, episodes: int | None = None, **flags: Any) -> dict[str, Any]:
        """Return what `amago-like evaluate --json` prints. Its flags are keywords here."""
        return evaluate(self.path, episodes=episodes, **self._with_own_env(flags))

    def record(self, out: PathLike, **flags: Any) -> Path:
        """Write the policy's episodes, as `amago-like record` does, and return the folder."""
        return record(self.path, out, **self._with_own_env(flags))

    def _with_own_env(self, flags: dict[str, Any]) -> dict[str, Any]:
        flags = {"opponent": self._opponent} | flags
        if flags.get("env") is not None:
            return flags
        kwargs = self._env_kwargs | dict(flags.get("env_kwargs") or {})
        return flags | {"maker": self._maker, "env_kwargs": kwargs}

    def export(
        self, folder: PathLike, format: str = "safetensors", checkpoint: Checkpoint = "latest"
    ) -> Path:
        """Export the policy, as `amago-like export` does, and return the folder."""
        with _own_settings():
            export_policy(self.path, folder, checkpoint, format)
        return Path(folder)

    def report(self, out: PathLike | None = None, **flags: Any) -> Path:
        """Write a report, by default into the run's `report/`, and return the path of its page."""
        flags["formats"] = flags.pop("format", flags.get("formats", ()))
        given = flags.pop("reference", None)
        if given is not None:
            flags["references"] = given if isinstance(given, Mapping) else {"reference": given}
        return write_report([self.path], Path(out or self.path / "report"), **flags)

    def __fspath__(self) -> str:
        return str(self.path)

    def __repr__(self) -> str:
        return f"Run({str(self.path)!r}, score={self.score})"

    def _repr_html_(self) -> str:
        return notebook_view(self.path)


@overload
def train(env: Env | None = ..., *, seeds: None = ..., **options: Any) -> Run: ...
@overload
def train(env: Env | None = ..., *, seeds: Sequence[int], **options: Any) -> list[Run]: ...
def train(  # type: ignore[misc]
    env: Env | None = None,
    *,
    settings: Mapping[str, Any] | None = None,
    env_kwargs: Mapping[str, Any] | None = None,
    config: PathLike | Sequence[PathLike] = (),
    bind: str | Sequence[str] = (),
    data: PathLike | None = None,
    collect: bool = False,
    seats: Sequence[str] | None = None,
    opponent: GivenPolicy | None = None,
    run_dir: PathLike | None = None,
    seed: int | None = None,
    seeds: Sequence[int] | None = None,
    resume: bool = False,
    init_from: PathLike | None = None,
    mode: Literal["both", "collect", "learn"] = "both",
    actors: int = 0,
    ray: str | None = None,
    max_minutes: float | None = None,
    max_frames: int | None = None,
    target_score: float | None = None,
    device: DeviceChoice | None = None,
    started_at: float | None = None,
) -> Run | list[Run]:
    """Do what `amago-like train` does, with its flags. With `seeds`, it returns a run for each.

    It ignores whatever gin has bound, and leaves that as it was. Calls from several threads take
    turns.

    Args:
        env: An id, a class, a function or a partial; or a list of them.
        settings: Values by key, such as "Agent.gamma". A key without a class is `Experiment`'s.
            Encoders and agents may go by short name, such as "lstm" or "ppo".
        started_at: When `max_minutes` began, by `time.monotonic`. The default is now.
    """
    env, env_kwargs = _nameable(env, _plain(dict(env_kwargs or {})))
    request = TrainRequest(
        config=_listed(config),
        bind=_listed(bind),
        env=env,
        env_kwargs=env_kwargs,
        settings=_keyed(settings),
        data=data,
        collect=collect,
        seats=seats and _listed(seats),
        opponent=_by_name(_plain(opponent)),
        run_dir=run_dir,
        seed=_plain(seed),
        seeds=None if seeds is None else _plain(list(seeds)),
        resume=resume,
        init_from=_plain(init_from),
        mode=mode,
        actors=actors,
        ray=ray,
        max_minutes=_plain(max_minutes),
        max_frames=max_frames,
        target_score=_plain(target_score),
        device=device,
    )
    with _own_settings():
        folders = launch(request, started_at)
    runs = []
    for folder in folders:
        run = Run.__new__(Run)  # without its check, since an actor or a rank may see no run there
        run.path = folder.path.absolute()
        run._maker = None if isinstance(env, str) else env
        run._env_kwargs = {} if resume else env_kwargs
        run._opponent = opponent if callable(opponent) else None
        runs.append(run)
    return runs[0] if seeds is None else runs


def evaluate(policy: GivenPolicy, env: Env | None = None, **flags: Any) -> dict[str, Any]:
    """Return what `amago-like evaluate --json` prints. Its flags are keywords here.

    Args:
        policy: A run, an export, "random", or a function from an observation to an action.
    """
    with _own_settings():
        return evaluate_policy(policy, **_plain_flags(env, flags))


def record(policy: GivenPolicy, out: PathLike, env: Env | None = None, **flags: Any) -> Path:
    """Do what `amago-like record` does, with its flags, and return the folder."""
    with _own_settings():
        record_policy(policy, out, **_plain_flags(env, flags))
    return Path(out)


def _plain_flags(env: Env | None, flags: dict[str, Any]) -> dict[str, Any]:
    env, kwargs = _nameable(env, _plain(dict(flags.get("env_kwargs") or {})))
    lists = {name: _listed(flags.get(name, ())) for name in ("config", "bind")}
    settings = _keyed(flags.get("settings"))
    return flags | lists | {"env": env, "env_kwargs": kwargs, "settings": settings}


@contextmanager
def _own_settings() -> Iterator[None]:
    """Run a block as if it had the process to itself, and leave the process as it was."""
    with gin_state.TURN:
        threads = torch.get_num_threads()
        try:
            with gin_state.isolated(), borrowed_globals(secrets.randbits(63)), plain_warnings():
                yield
        finally:
            torch.set_num_threads(threads)


def _listed(given: Any) -> Sequence[Any]:
    return [given] if isinstance(given, str | os.PathLike) else given


def _keyed(settings: Mapping[str, Any] | None) -> dict[str, Any]:
    """Return the settings with "Experiment." before each key that names no class."""
    settings = settings or {}
    if not isinstance(settings, Mapping):
        raise ConfigError("settings must be a dict. Lines of gin go in `bind`.")
    return {key if "." in key else f"Experiment.{key}": _plain(v) for key, v in settings.items()}


def _plain(value: Any) -> Any:
    """Convert NumPy scalars, paths and ranges to values that gin can write into a file."""
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, range):
        return list(value)
    return type(value)(map(_plain, value)) if type(value) in (list, tuple) else value


def _nameable(env: Env | None, kwargs: dict[str, Any]) -> tuple[Env | None, dict[str, Any]]:
    """Return the env as "module:name" and keywords if possible, so that a run can record it."""
    if isinstance(env, functools.partial):
        parameters = inspect.signature(env.func).parameters.values()
        names = [one.name for one in parameters if one.kind is one.POSITIONAL_OR_KEYWORD]
        if len(names) >= len(env.args) and all(p.kind is not p.POSITIONAL_ONLY for p in parameters):
            by_name = dict(zip(names, env.args, strict=False)) | env.keywords
            kwargs, env = _plain(by_name) | kwargs, env.func
    if hasattr(env, "step") and not isinstance(env, type):
        raise ConfigError("Give an env's id, its class or a function that makes one, not an env.")
    return _by_name(env), kwargs


def _by_name(given: Any) -> Any:
    """Return a class or a function as "module:name" if it can be imported so, or else as it is."""
    module, name = getattr(given, "__module__", ""), getattr(given, "__name__", "")
    importable = module != "__main__" and getattr(sys.modules.get(module), name, 0) is given
    return f"{module}:{name}" if importable else given
