"""Collecting lessons: the learner plays, and the oracle shows what it should have done."""

import functools
from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from amago_like.engine.acting.collection import Collector
from amago_like.engine.acting.pools import build_pool
from amago_like.envs import EnvPool
from amago_like.envs.makers import EnvMaker, listed
from amago_like.errors import ConfigError
from amago_like.loading import TrajectoryWriter
from amago_like.loading.formats.shard import FRAMES_SPENT
from amago_like.methods.dagger.curriculum import Curriculum
from amago_like.methods.dagger.teaching import DAgger, LevelResult, OracleLabelWrapper
from amago_like.trajectory import Trajectory

if TYPE_CHECKING:
    from amago_like.experiment import Experiment

__all__: list[str] = []


def tasks_of(run: "Experiment") -> Sequence[EnvMaker]:
    return listed(run.train_makers, "make_train_env")


class LessonCollector(Collector):
    """The learner takes its steps in all envs at once. The oracle's are added to the frames."""

    def __init__(self, experiment: "Experiment") -> None:
        super().__init__(experiment)
        self.settings = DAgger()
        self.curriculum = Curriculum(len(tasks_of(experiment)))
        self.totals: Counter[str] = Counter()
        self._task_names: dict[int, str] = {}
        self._frames_in_files = 0

    @classmethod
    def make_envs(cls, run: "Experiment", seed: int, writer: TrajectoryWriter | None) -> EnvPool:
        if run.action_repeat > 1:
            raise ConfigError("DAgger cannot be used with Experiment.action_repeat.")
        if not run.process_role.collects:  # then it only tells the spaces
            return build_pool(run, tasks_of(run)[0], "make_train_env", seed, first_only=True)
        maker = functools.partial(OracleLabelWrapper, tasks_of(run), DAgger())
        envs = build_pool(run, maker, "make_train_env", seed, run.exploration_wrapper_type)
        envs.writer = writer  # only now, so that the pool records nothing by itself
        return envs

    def collect(self) -> dict[str, float]:
        run, settings = self.experiment, self.settings
        beta = settings.beta * 0.5 ** (run.weights_version / settings.beta_half_life)
        run.train_envs.call("set_task_weights", self.curriculum.shares, beta)
        frames_before = run.progress.frames.total()
        metrics = super().collect()
        reports: list[LevelResult] = [r for own in run.train_envs.call("take_reports") for r in own]
        oracle_frames = Counter[str]()
        for report in reports:
            oracle_frames[report.env_name] += report.oracle_steps
        self.add_frames(oracle_frames, 0)
        self._store(reports, oracle_frames.total())
        bare = [report._replace(lesson=None, wanted=_is_lesson(report)) for report in reports]
        self._update_statistics([report for own in run.ranks.gather(bare) for report in own])
        self.totals["Frames"] += run.progress.frames.total() - frames_before
        run.log(self._metrics() | ({"Beta": beta} if settings.labels == "states" else {}), "dagger")
        return metrics

    def _store(self, reports: list[LevelResult], oracle_frames: int) -> None:
        run, envs = self.experiment, self.experiment.train_envs
        lessons: list[Trajectory] = [r.lesson for r in reports if r.lesson and r.wanted]
        # A learner hears of an actor's frames only through its files.
        if run.process_role.follows and run.run_backends.sink is None and not lessons:
            lessons = [report.lesson for report in reports if report.lesson][:1]
        self._frames_in_files -= oracle_frames
        for lesson in lessons:
            lesson.weights_version = run.weights_version
            if envs.writer is not None and envs.writer.format == "traj":
                spent = envs.steps * envs.num_envs - self._frames_in_files
                lesson.notes[FRAMES_SPENT] = np.array([spent])
                self._frames_in_files += spent
        envs.finished += lessons
        envs.save_finished_trajs()

    def _update_statistics(self, reports: list[LevelResult]) -> None:
        for report in reports:
            if report.won is not None:
                self.curriculum.note(report.task, report.won)
                self._task_names[report.task] = report.env_name
            self.totals.update({"Episodes": 1, "Lessons": int(report.wanted)})
            self.totals["Oracle Frames"] += report.oracle_steps
            if report.oracle_won is not None:
                self.totals[f"played {report.task}"] += 1
                self.totals[f"won {report.task}"] += report.oracle_won

    def _metrics(self) -> dict[str, float]:
        totals = self.totals
        metrics: dict[str, float] = {k: totals[k] for k in ("Episodes", "Lessons", "Oracle Frames")}
        metrics["Learner Frames"] = totals["Frames"] - totals["Oracle Frames"]
        rates, shares = self.curriculum.win_rates, self.curriculum.shares
        for task, name in self._task_names.items():
            metrics |= {f"Win Rate in {name}": rates[task], f"Share of {name}": shares[task]}
            if played := totals[f"played {task}"]:
                metrics[f"Oracle Win Rate in {name}"] = totals[f"won {task}"] / played
        return metrics

    def state_dict(self) -> dict[str, Any]:
        return {"curriculum": self.curriculum.state_dict(), "totals": dict(self.totals)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.curriculum.load_state_dict(state["curriculum"])
        self.totals = Counter(state["totals"])


def _is_lesson(report: LevelResult) -> bool:
    return report.wanted and report.lesson is not None
