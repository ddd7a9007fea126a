"""Schedules a sweep's runs, and keeps its record, from which it continues after any stop."""

import functools
import itertools
import json
import os
import re
import shlex
import statistics
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import torch

from amago_like.api import TrainRequest, lock_folder
from amago_like.cluster.connection import connected
from amago_like.cluster.layout import RayCluster
from amago_like.engine.logging.reporting import print_line
from amago_like.engine.run.folder import RunFolder, new_run_name
from amago_like.errors import ConfigError, FormatError, RunError
from amago_like.files import check_version, read_json, require_writable, write_json, write_text
from amago_like.hardware import available_cores
from amago_like.processes import StopRequest
from amago_like.report.runs import Run, read_run
from amago_like.report.tables import as_csv
from amago_like.report.text import figure
from amago_like.settings import gin_state
from amago_like.settings.checks import Size, checked
from amago_like.settings.config_files import require_setting, resolve_settings
from amago_like.sweeps.axes import parse_axis
from amago_like.sweeps.process import LOG, STOP, run_in_process
from amago_like.sweeps.search import Search, Settings

__all__: list[str] = []

FORMAT_VERSION = 1
_POLL_SECONDS = 1.0


@dataclass
class _Trial:
    """One choice of settings. `errors` has the last words of each seed that has failed."""

    settings: Settings
    pruned: bool = False
    errors: dict[str, str] = field(default_factory=dict)


class Sweep:
    """`options` are those of `train`, and the rest are the flags of `amago-like sweep`."""

    def __init__(
        self,
        options: dict[str, Any],
        grid: Sequence[str],
        search: Sequence[str],
        trials: int | None,
        prunes: bool = True,
    ) -> None:
        if grid and search:
            raise ConfigError("--grid and --search cannot go together. --search takes lists too.")
        if bool(search) != (checked("--trials", trials, Size | None) is not None):
            raise ConfigError("--search and --trials N go together. Give both, or neither.")
        self._axes = [parse_axis("--search" if search else "--grid", one) for one in grid or search]
        keys = [axis.key for axis in self._axes]
        if twice := [key for key in keys if keys.count(key) > 1]:
            raise ConfigError(f"{twice[0]} is varied twice. Give all its values at once.")
        own = dict(options)
        self._ray, place, seed, seeds = map(own.pop, ("ray", "run_dir", "seed", "seeds"))
        self._seeds = [seed or 0] if seeds is None else seeds
        with_axes: dict[str, Any] = own | {"bind": [*own["bind"], *(f"{key} =" for key in keys)]}
        TrainRequest(**with_axes, seeds=self._seeds)  # which refuses flags that clash
        if seed is not None and seeds is not None:
            raise ConfigError("--seed and --seeds cannot go together. Drop one.")
        self._options = json.loads(json.dumps(own | {"resume": True}, default=os.fspath))
        self._check_settings(keys)
        self.path = Path(os.path.abspath(place or Path("runs", new_run_name("sweep"))))
        self._count, self._prunes = trials, prunes
        self._trials: list[_Trial] = []
        self._left: dict[int, list[int]] = {}  # the seeds that each trial still waits for

    def _check_settings(self, keys: list[str]) -> None:
        """A mistake that every trial would meet is reported once."""
        configs, env = self._options["config"], {"Experiment.make_train_env": self._options["env"]}
        with gin_state.isolated():
            resolve_settings(configs=configs, flags=env, bindings=self._options["bind"])
            for key in keys:
                require_setting(key)

    # The record

    def _open_record(self) -> None:
        if RunFolder(self.path).holds_a_run():
            raise ConfigError(f"{self.path} holds a single run. Choose another --run-dir.")
        if not (path := self.path / "sweep.json").exists():
            return
        try:
            record = read_json(path)
            check_version(path, record.get("format_version"), FORMAT_VERSION)
            self._trials = [_Trial(**one) for one in record["trials"]]
            earlier = record["options"] | {"what is varied": record["varied"]}
        except (AttributeError, KeyError, TypeError) as error:
            raise FormatError(f"{path} is not the record of a sweep.") from error
        now = self._options | {"what is varied": self._varied}
        if changed := [name for name in now if earlier.get(name) != now[name]]:
            raise ConfigError(
                f"{self.path} holds another sweep: its {changed[0].replace('_', '-')} was "
                f"{earlier.get(changed[0])!r}. Repeat its command, or choose another --run-dir."
            )
        for trial in self._trials:  # whatever made them fail may have been mended
            trial.errors.clear()

    @property
    def _varied(self) -> list[Any]:
        """A grid may gain values. A search's ranges are part of what it has learned."""
        return json.loads(json.dumps([a if self._count else a.key for a in self._axes]))

    def _folder(self, number: int, seed: int) -> Path:
        return self.path / f"trial-{number}" / f"seed-{seed}"

    def _read(self, number: int, seed: int) -> Run:
        return read_run(self._folder(number, seed), f"trial-{number}/seed-{seed}")

    def _summary(self, number: int, seed: int) -> dict[str, Any]:
        """Empty unless the run has finished."""
        run = read_run(self._folder(number, seed), "", only_summary=True)
        return run.summary if run.finished else {}

    def _save(self) -> None:
        record = {"format_version": FORMAT_VERSION, "options": self._options}
        trials = [asdict(trial) for trial in self._trials]
        write_json(self.path / "sweep.json", record | {"varied": self._varied, "trials": trials})
        kept = ("score", "total_frames", "gradient_steps", "wall_seconds", "stopped_by")
        rows: list[Sequence[object]] = []
        rows.append(
            ["trial", *(a.key for a in self._axes), "seed", "status", *kept, "run", "error"]
        )
        for (number, trial), seed in itertools.product(enumerate(self._trials), self._seeds):
            summary, error = self._summary(number, seed), trial.errors.get(str(seed))
            status = "failed" if error else "pruned" if trial.pruned else "unfinished"
            values = [_shown(trial.settings[axis.key]) for axis in self._axes]
            outcome = ["finished" if summary else status, *map(summary.get, kept)]
            rows.append([number, *values, seed, *outcome, f"trial-{number}/seed-{seed}", error])
        write_text(self.path / "results.csv", as_csv(rows))

    def _score(self, number: int) -> float | None:
        """The mean over its seeds, once each has one."""
        scores = [self._summary(number, seed).get("score") for seed in self._seeds]
        return None if None in scores else statistics.fmean(map(float, scores))  # type: ignore[arg-type]

    # Running

    def _runs_to_do(self, search: Search | None) -> Iterator[tuple[int, int]]:
        """A search chooses each trial as late as it can."""
        if search is None:
            for values in itertools.product(*(axis.choices for axis in self._axes)):
                settings = dict(zip((axis.key for axis in self._axes), values, strict=True))
                if settings not in [trial.settings for trial in self._trials]:
                    self._trials.append(_Trial(settings))
        for number in range(max(len(self._trials), self._count or 0)):
            if search and number == len(self._trials):
                self._trials.append(_Trial(search.ask(number)))
            elif search:
                search.ask(number, self._trials[number].settings)
                search.should_prune(number, self._read(number, self._seeds[0]))
            self._save()
            self._left[number] = todo = [s for s in self._seeds if not self._summary(number, s)]
            if self._trials[number].pruned:
                todo.clear()
            if search and not todo:
                search.tell(number, self._score(number), self._trials[number].pruned)
            yield from ((number, seed) for seed in list(todo))

    @contextmanager
    def _launcher(self, jobs: int) -> Iterator[Callable[[dict[str, Any]], int]]:
        if self._ray is None:
            threads = max(1, min(available_cores() // jobs, torch.get_num_threads()))
            yield functools.partial(run_in_process, threads=threads, home=os.getcwd())
            return
        with gin_state.isolated():
            resolve_settings(configs=self._options["config"], bindings=self._options["bind"])
            layout = RayCluster()
        with connected(self._ray, layout, whole_run=False) as ray:
            cpus, gpus = layout.per_learner["CPU"], layout.per_learner["GPU"]
            if not any(
                all(node["Resources"].get(k, 0) >= n for k, n in layout.per_learner.items())
                for node in ray.nodes()
            ):
                raise ConfigError(
                    f"No node of the cluster has {cpus:g} CPUs and {gpus:g} GPUs for a run."
                )
            task = ray.remote(run_in_process).options(num_cpus=cpus, num_gpus=gpus)
            threads = max(1, int(cpus))
            yield lambda options: ray.get(task.remote(options, threads, os.getcwd()))

    def run(self, jobs: int = 1) -> None:
        checked("--jobs", jobs, Size)
        require_writable(self.path)
        running: dict[Future[int], tuple[int, int]] = {}
        with ExitStack() as stack:
            self._open_record()
            lock_folder(self.path / "lock", self.path, stack)
            search = Search(self._axes, seed=len(self._trials)) if self._count else None
            launch = stack.enter_context(self._launcher(jobs))
            stack.enter_context((stop := StopRequest()).listening())
            pool, todo = stack.enter_context(ThreadPoolExecutor(jobs)), self._runs_to_do(search)
            stack.callback(self._stop, running.values())
            while not stop:
                while len(running) < jobs and (one := next(todo, None)):
                    running[pool.submit(self._train, launch, *one)] = one
                if not running:
                    break
                for done in wait(running, _POLL_SECONDS, FIRST_COMPLETED).done:
                    if not stop:
                        self._note_end(*running.pop(done), done, search)
                if search and self._prunes:
                    self._prune(search, list(running.values()))
        self._save()
        if stop:
            print_line("The same command continues this sweep.")
            raise (
                KeyboardInterrupt
                if stop.signal and stop.signal.name == "SIGINT"
                else SystemExit(143)
            )
        self._conclude()

    def _train(self, launch: Callable[[dict[str, Any]], int], number: int, seed: int) -> int:
        if self._trials[number].pruned:
            return 0
        (folder := self._folder(number, seed)).mkdir(parents=True, exist_ok=True)
        (folder / STOP).unlink(missing_ok=True)
        own = [f"{key} = {text}" for key, text in self._trials[number].settings.items()]
        bind = [*self._options["bind"], *own]
        return launch(self._options | {"bind": bind, "seed": seed, "run_dir": str(folder)})

    def _stop(self, runs: Iterable[tuple[int, int]]) -> None:
        for number, seed in runs:
            write_text(self._folder(number, seed) / STOP, "")

    def _prune(self, search: Search, running: list[tuple[int, int]]) -> None:
        """By a trial's first seed."""
        for number, seed in running:
            trial = self._trials[number]
            if seed == self._seeds[0] and search.should_prune(number, self._read(number, seed)):
                trial.pruned = True
            if trial.pruned:
                self._stop([(number, seed)])

    def _note_end(self, number: int, seed: int, done: Future[int], search: Search | None) -> None:
        trial, summary = self._trials[number], self._summary(number, seed)
        if summary:
            fate = "no score" if summary["score"] is None else f"score {figure(summary['score'])}"
        elif trial.pruned:
            fate = "pruned"
        else:
            log = self._folder(number, seed) / LOG
            lines = log.read_text(errors="replace").strip().splitlines() if log.exists() else []
            if error := done.exception():
                last_words = repr(error)
            else:
                said = [
                    line for line in lines if re.match(r"error: |[\w.]*(Error|Exception)\b", line)
                ]
                is_own = said and done.result() in (1, 2)
                last_words = said[-1] if is_own else f"it ended with status {done.result()}"
            trial.errors[str(seed)] = last_words
            fate = f"failed: {last_words} (see {log})"
        print_line(f"Trial {number}{_describe(trial)}, seed {seed}: {fate}")
        self._left[number].remove(seed)
        if search and seed == self._seeds[0]:
            search.should_prune(number, self._read(number, seed))  # for its last scores
        if search and not self._left[number]:
            score = self._score(number)
            search.tell(number, score, trial.pruned and score is None)
        self._save()

    def _conclude(self) -> None:
        numbers = range(len(self._trials))
        if not any(self._summary(*one) for one in itertools.product(numbers, self._seeds)):
            raise RunError(f"Every run failed. {self.path / 'results.csv'} says why.")
        scores = {n: score for n in numbers if (score := self._score(n)) is not None}
        if scores:
            best = max(scores, key=scores.__getitem__)
            mean = figure(scores[best])
            print_line(f"Best: trial {best}{_describe(self._trials[best])}, with a mean of {mean}.")
        if failures := sum(len(trial.errors) for trial in self._trials):
            print_line(f"Runs that failed: {failures}. The same command tries them again.")
        print_line(f"Wrote {self.path / 'results.csv'}.")
        print_line(f"To chart the runs: amago-like report {shlex.quote(str(self.path))}")


def _shown(text: str) -> str:
    """Without gin's quotes or its mark for a class."""
    return text[1:-1] if re.fullmatch(r"'[^']*'|\"[^\"]*\"", text) else text.removeprefix("@")


def _describe(trial: _Trial) -> str:
    settings = ", ".join(f"{key} = {text}" for key, text in trial.settings.items())
    return f" ({settings})" if settings else ""
