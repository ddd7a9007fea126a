"""Schedules a sweep's runs, and keeps its record, from which it continues after any stop."""

import itertools
import json
import os
import re
import shlex
import signal
import statistics
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import torch

from amago_like.cluster.connection import connected
from amago_like.cluster.layout import RayCluster
from amago_like.engine.logging.reporting import print_line
from amago_like.engine.run.folder import RunFolder, new_run_name
from amago_like.errors import ConfigError, FormatError, RunError, warn
from amago_like.experiment import Experiment
from amago_like.report.naming import plain_value
from amago_like.report.output import replace_own_files
from amago_like.report.runs import RunRecord, read_run
from amago_like.report.tables import as_csv
from amago_like.report.text import figure
from amago_like.runs.launch import TrainRequest, configure, lock_folder
from amago_like.settings import gin_state
from amago_like.settings.checks import Size, checked
from amago_like.settings.config_files import ConfigReader
from amago_like.sweeps.axes import parse_axis
from amago_like.sweeps.process import LOG, STOP, LocalJobs, run_in_process
from amago_like.sweeps.ranking import describe_best
from amago_like.sweeps.search import Search, Settings
from amago_like.system.devices import visible_gpus
from amago_like.system.files import (
    check_version,
    read_json,
    require_writable,
    write_json,
    write_text,
)
from amago_like.system.hardware import available_cores
from amago_like.system.processes import StopRequest
from amago_like.system.redaction import Numbering, note_secrets, redact

FORMAT_VERSION = 1
_POLL_SECONDS = 1.0
_RECORD, _RESULTS, _LOCK = "sweep.json", "results.csv", "lock"
_CHECKSUMS = ".sweep-checksums.json"


@dataclass
class _Trial:
    """One choice of settings. `errors` has the error message of each seed that has failed."""

    settings: Settings
    pruned: bool = False
    errors: dict[str, str] = field(default_factory=dict)


class Sweep:
    """Trains each trial of a grid or a search with each seed.

    `options` are those of `train`, and the other arguments are the flags of `amago-like sweep`.
    """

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
        note_secrets([options, grid, search])
        self._axes = [parse_axis("--search" if search else "--grid", one) for one in grid or search]
        keys = [axis.key for axis in self._axes]
        if twice := [key for key in keys if keys.count(key) > 1]:
            raise ConfigError(f"{twice[0]} is varied twice. Give all its values at once.")
        own = dict(options)
        self._ray, place, seed, seeds = map(own.pop, ("ray", "run_dir", "seed", "seeds"))
        self._seeds = [seed or 0] if seeds is None else seeds
        # A request refuses the flags and bindings that cannot go with several seeds.
        with_axes: dict[str, Any] = own | {"bind": [*own["bind"], *(f"{key} =" for key in keys)]}
        TrainRequest(**with_axes, seeds=self._seeds, seed=None if seeds is None else seed)
        self._options = json.loads(json.dumps(own | {"resume": True}, default=os.fspath))
        self.path = Path(os.path.abspath(place or Path("runs", new_run_name("sweep"))))
        self._check_settings(keys, is_new_search=bool(search) and not self._record.exists())
        self._search_trials, self._prunes = trials, prunes
        self._trials: list[_Trial] = []
        self._numbering = Numbering()
        self._pending_seeds: dict[int, list[int]] = {}  # by trial

    def _check_settings(self, keys: list[str], is_new_search: bool) -> None:
        """Refuse, before any run starts, the mistakes that every trial would meet."""
        with gin_state.isolated():
            configure(TrainRequest(**self._options))
            for key in keys:
                ConfigReader().key_of(key)
            self._layout = None if self._ray is None else RayCluster()
            of_task = {"Experiment.make_val_env", "Evaluator.metric"}
            if gin_state.bound(Experiment).get("make_val_env") is None:
                of_task.add("Experiment.make_train_env")
        if is_new_search and (varied := of_task.intersection(keys)):
            raise ConfigError(
                f"--search cannot vary {min(varied)}, since it would pick the task with the "
                "highest scores. Use --grid, or run a search for each task."
            )

    # The record

    @property
    def _record(self) -> Path:
        return self.path / _RECORD

    def _refuse_users_files(self) -> None:
        """Check, before a new sweep starts, that its files would replace nothing."""
        taken = [*self.path.glob(_RESULTS), *self.path.glob("trial-*/seed-*")]
        taken += [lock for lock in self.path.glob(_LOCK) if lock.stat().st_size]
        if taken:
            raise ConfigError(
                f"{taken[0]} belongs to no sweep, so it is not replaced. Choose another --run-dir."
            )

    def _open_record(self) -> None:
        """Load the trials of an earlier start, which must have had the same command."""
        if RunFolder(self.path).holds_a_run():
            raise ConfigError(f"{self.path} holds a single run. Choose another --run-dir.")
        path = self._record
        if not path.exists():
            self._refuse_users_files()
            return
        try:
            record = read_json(path)
            check_version(path, record.get("format_version"), FORMAT_VERSION)
            self._trials = [_Trial(**one) for one in record["trials"]]
            earlier = record["options"] | {"what is varied": record["varied"]}
        except (AttributeError, KeyError, TypeError) as error:
            raise FormatError(f"{path} is not the record of a sweep.") from error
        note_secrets([earlier, [_as_bindings(trial) for trial in self._trials]])
        now = self._options | {"what is varied": self._varied}
        del now["device"]  # which is chosen at each start
        # A record that is older than a flag was made without it.
        compared = [name for name in now if name in earlier or now[name]]
        if changed := [name for name in compared if earlier.get(name) != now[name]]:
            raise ConfigError(
                f"{self.path} holds another sweep: its {changed[0].replace('_', '-')} was "
                f"{redact(earlier.get(changed[0]))!r}. Repeat its command, or choose another "
                "--run-dir."
            )
        for trial in self._trials:  # whatever made them fail may have been mended
            trial.errors.clear()

    @property
    def _varied(self) -> list[Any]:
        """The part of the axes that may not change: a grid's keys, or a search's whole ranges."""
        fixed = [axis if self._search_trials else axis.key for axis in self._axes]
        return json.loads(json.dumps(fixed))

    def _folder(self, number: int, seed: int) -> Path:
        return self.path / f"trial-{number}" / f"seed-{seed}"

    def _read(self, number: int, seed: int) -> RunRecord:
        return read_run(
            self._folder(number, seed), f"trial-{number}/seed-{seed}", numbering=self._numbering
        )

    def _summary(self, number: int, seed: int) -> dict[str, Any]:
        """Return the run's summary if it has finished, and otherwise an empty one."""
        run = read_run(self._folder(number, seed), "", only_summary=True)
        return run.summary if run.finished else {}

    def _save(self) -> None:
        record = {
            "format_version": FORMAT_VERSION,
            "options": self._options,
            "varied": self._varied,
            "trials": [asdict(trial) for trial in self._trials],
        }
        write_json(self._record, record, private=redact(record) != record)
        try:
            self._write_results()
        except ConfigError as error:  # the table was edited in mid-sweep, which must not end it
            warn(str(error))

    def _write_results(self) -> None:
        """Write the table of runs, unless the user has edited it."""
        outcomes = ("score", "total_frames", "gradient_steps", "wall_seconds", "stopped_by")
        keys = [axis.key for axis in self._axes]
        rows: list[Sequence[object]] = []
        rows.append(["trial", *keys, "seed", "status", *outcomes, "run", "error", "episodes"])
        for (number, trial), seed in itertools.product(enumerate(self._trials), self._seeds):
            summary = self._summary(number, seed)
            values = [_redacted(key, trial.settings[key], self._numbering) for key in keys]
            error = trial.errors.get(str(seed))
            if summary:
                status = "finished"
            elif error:
                status = "failed"
            else:
                status = "pruned" if trial.pruned else "unfinished"
            row = [number, *map(plain_value, values), seed, status, *map(summary.get, outcomes)]
            episodes = summary.get("final_evaluation", {}).get("Episodes")
            rows.append([*row, f"trial-{number}/seed-{seed}", error, episodes])
        if not (self.path / _CHECKSUMS).exists():  # a stored sweep may have a table but no checksum
            (self.path / _RESULTS).unlink(missing_ok=True)
        replace_own_files(self.path / _CHECKSUMS, {_RESULTS: as_csv(rows).encode()})

    def _score(self, number: int) -> float | None:
        """Return a trial's mean score over its seeds, or None until each has one."""
        scores = [self._summary(number, seed).get("score") for seed in self._seeds]
        known = [score for score in scores if score is not None]
        return statistics.fmean(known) if len(known) == len(scores) else None

    # Running

    def _runs_to_do(self, search: Search | None) -> Iterator[tuple[int, int]]:
        """Yield the trial and seed of each unfinished run. A search picks a trial only when due."""
        if search is None:
            for values in itertools.product(*(axis.choices for axis in self._axes)):
                settings = dict(zip((axis.key for axis in self._axes), values, strict=True))
                if settings not in [trial.settings for trial in self._trials]:
                    self._trials.append(_Trial(settings))
        for number in range(max(len(self._trials), self._search_trials or 0)):
            if search and number == len(self._trials):
                self._trials.append(_Trial(search.ask(number)))
            elif search:
                search.ask(number, self._trials[number].settings)
                search.report(number, self._read(number, self._seeds[0]))
            self._save()
            trial = self._trials[number]
            seeds = [] if trial.pruned else self._seeds
            todo = [seed for seed in seeds if not self._summary(number, seed)]
            self._pending_seeds[number] = list(todo)
            if todo:
                self._refuse_values_not_given(trial)
            elif search:
                search.tell(number, self._score(number), trial.pruned)
            yield from ((number, seed) for seed in todo)

    def _refuse_values_not_given(self, trial: _Trial) -> None:
        """Refuse a recorded value that the command lacks, since its text could name code to run."""
        given = {(axis.key, choice) for axis in self._axes for choice in axis.choices}
        varied = {axis.key for axis in self._axes}
        for key, text in trial.settings.items():
            is_number = key in varied and re.fullmatch(r"[-+\d.e]+", text)
            if (key, text) not in given and not is_number:
                raise ConfigError(
                    f"{self.path} has an unfinished trial with {key} = {redact(text, key)}, which "
                    "this command does not give. Add that value, or choose another --run-dir."
                )

    @contextmanager
    def _launcher(self, jobs: int) -> Iterator[Callable[[dict[str, Any]], int]]:
        layout = self._layout
        if layout is None:
            threads = max(1, min(available_cores() // jobs, torch.get_num_threads()))
            yield LocalJobs(jobs, threads, visible_gpus(torch.cuda.device_count()))
            return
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
        """Train the runs that are left, `jobs` at a time, and print the best trial."""
        checked("--jobs", jobs, Size)
        require_writable(self.path)
        running: dict[Future[int], tuple[int, int]] = {}
        with ExitStack() as stack:
            self._open_record()
            lock_folder(self.path / _LOCK, self.path, stack)
            if self._record.exists():
                self._write_results()  # an edited table is refused before any run starts
            search = Search(self._axes, seed=len(self._trials)) if self._search_trials else None
            launch = stack.enter_context(self._launcher(jobs))
            stop = StopRequest()
            stack.enter_context(stop.listening())
            pool = stack.enter_context(ThreadPoolExecutor(jobs))
            todo = self._runs_to_do(search)
            stack.callback(self._stop, running.values())
            while not stop:
                for number, seed in itertools.islice(todo, jobs - len(running)):
                    running[pool.submit(self._train, launch, number, seed)] = number, seed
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
            raise KeyboardInterrupt if stop.signal == signal.SIGINT else SystemExit(143)
        self._conclude()

    def _train(self, launch: Callable[[dict[str, Any]], int], number: int, seed: int) -> int:
        if self._trials[number].pruned:
            return 0
        folder = self._folder(number, seed)
        folder.mkdir(parents=True, exist_ok=True)
        (folder / STOP).unlink(missing_ok=True)
        bind = [*self._options["bind"], *_as_bindings(self._trials[number])]
        return launch(self._options | {"bind": bind, "seed": seed, "run_dir": str(folder)})

    def _stop(self, runs: Iterable[tuple[int, int]]) -> None:
        for number, seed in runs:
            write_text(self._folder(number, seed) / STOP, "")

    def _prune(self, search: Search, running: list[tuple[int, int]]) -> None:
        """Stop every run of each trial whose first seed has fallen below the median."""
        for number, seed in running:
            trial = self._trials[number]
            if seed == self._seeds[0] and search.report(number, self._read(number, seed)):
                trial.pruned |= search.should_prune(number)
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
            trial.errors[str(seed)] = error = redact(_cause_of_failure(done, log))
            fate = f"failed: {error} (see {log})"
        print_line(f"Trial {number}{_describe(trial, self._numbering)}, seed {seed}: {fate}")
        self._pending_seeds[number].remove(seed)
        if search and seed == self._seeds[0]:
            search.report(number, self._read(number, seed))
        if search and not self._pending_seeds[number]:
            score = self._score(number)
            search.tell(number, score, trial.pruned and score is None)
        self._save()

    def _conclude(self) -> None:
        numbers = range(len(self._trials))
        if not any(self._summary(*one) for one in itertools.product(numbers, self._seeds)):
            raise RunError(f"Every run failed. {self.path / _RESULTS} says why.")
        complete = {
            f"trial {number}{_describe(trial, self._numbering)}": [
                self._read(number, seed) for seed in self._seeds
            ]
            for number, trial in enumerate(self._trials)
            if self._score(number) is not None
        }
        for line in describe_best(complete):
            print_line(line)
        if failures := sum(len(trial.errors) for trial in self._trials):
            print_line(f"Runs that failed: {failures}. The same command tries them again.")
        print_line(f"Wrote {self.path / _RESULTS}.")
        print_line(f"To chart the runs: amago-like report {shlex.quote(str(self.path))}")


def _cause_of_failure(done: Future[int], log: Path) -> str:
    """Return the last error in a failed run's log, or else how its process ended."""
    if done.exception() is not None:
        return repr(done.exception())
    text = log.read_text(errors="replace") if log.exists() else ""
    errors = re.findall(r"^(?:error: |[\w.]*(?:Error|Exception)\b).*", text, re.MULTILINE)
    if errors and done.result() in (1, 2):  # any other status is that of a crash or a kill
        return errors[-1]
    return f"it ended with status {done.result()}"


def _as_bindings(trial: _Trial) -> list[str]:
    return [f"{key} = {text}" for key, text in trial.settings.items()]


def _redacted(key: str, text: str, numbering: Numbering) -> str:
    return redact(f"{key} = {text}", hide=numbering).partition(" = ")[2]


def _describe(trial: _Trial, numbering: Numbering) -> str:
    settings = ", ".join(redact(_as_bindings(trial), hide=numbering))
    return f" ({settings})" if settings else ""
