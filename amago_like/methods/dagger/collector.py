"""Collects DAgger's data: the learner plays, and the oracle labels what it should have done."""

import functools
from collections import Counter, deque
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
from amago_like.methods.dagger.labelling import DAgger, LevelResult, OracleLabelWrapper
from amago_like.settings import Fraction, Positive, Size, configurable

if TYPE_CHECKING:
    from amago_like.experiment import Experiment


def tasks_of(run: "Experiment") -> Sequence[EnvMaker]:
    """Return the run's training envs, each of which is a task of the curriculum."""
    return listed(run.train_makers, "make_train_env")


@configurable("methods.dagger")
class Curriculum:
    """Favours tasks of intermediate difficulty.

    Args:
        tasks: Number of tasks. The library passes it.
        window: Episodes in each task's moving success rate. It starts out half successes.
        bounds: Rising success rates that divide the tasks into bands.
        weights: Unnormalised sampling weight of a task in each band, the hardest first.
    """

    def __init__(
        self,
        tasks: int,
        window: Size = 100,
        bounds: Sequence[Fraction] = (0.15, 0.85),
        weights: Sequence[Positive] = (0.2, 1.0, 0.1),
    ) -> None:
        if len(weights) != len(bounds) + 1 or list(bounds) != sorted(bounds):
            raise ConfigError("Curriculum.bounds must rise, and number one less than its weights.")
        self._bounds, self._weights = bounds, np.array(weights)
        prefill = [index % 2 == 0 for index in range(window)]  # alternating, so it fades evenly
        self._outcomes = [deque(prefill, window) for _ in range(tasks)]

    def record(self, task: int, won: bool) -> None:
        self._outcomes[task].append(won)

    @property
    def win_rates(self) -> list[float]:
        return [sum(outcomes) / len(outcomes) for outcomes in self._outcomes]

    @property
    def shares(self) -> np.ndarray:
        """The probability of drawing each task."""
        weights = self._weights[np.searchsorted(self._bounds, self.win_rates, side="right")]
        return weights / weights.sum()

    def state_dict(self) -> dict[str, Any]:
        return {"outcomes": [list(outcomes) for outcomes in self._outcomes]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore the outcomes, unless the number of tasks has changed and they cannot match."""
        if len(state["outcomes"]) == len(self._outcomes):
            for outcomes, saved in zip(self._outcomes, state["outcomes"], strict=True):
                outcomes.extend(saved)


class DAggerCollector(Collector):
    """Steps the learner in all envs at once, and stores the episodes that the oracle labels.

    The oracle's own steps count as frames too.
    """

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
        if not run.process_role.collects:  # such a process needs only the env's spaces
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
        results = [result for own in run.train_envs.call("take_results") for result in own]
        oracle_frames = Counter[str]()
        for result in results:
            oracle_frames[result.env_name] += result.oracle_steps
        self.add_frames(oracle_frames, 0)
        self._store(results, oracle_frames.total())
        outcomes = [result._replace(trajectory=None) for result in results]  # they are large
        self._update_statistics([outcome for own in run.ranks.gather(outcomes) for outcome in own])
        self.totals["Frames"] += run.progress.frames.total() - frames_before
        logged = self._metrics()
        if settings.labels == "states":
            logged["Beta"] = beta
        run.log(logged, "dagger")
        return metrics

    def _store(self, results: list[LevelResult], oracle_frames: int) -> None:
        run, envs = self.experiment, self.experiment.train_envs
        trajectories = [one.trajectory for one in results if one.trajectory and one.wanted]
        # A separate learner counts an actor's frames from its files, so at least one is stored.
        if run.process_role.follows and run.run_backends.sink is None and not trajectories:
            trajectories = [result.trajectory for result in results if result.trajectory][:1]
        self._frames_in_files -= oracle_frames
        for trajectory in trajectories:
            trajectory.weights_version = run.weights_version
            if envs.writer is not None and envs.writer.format == "traj":
                spent = envs.steps * envs.num_envs - self._frames_in_files
                trajectory.notes[FRAMES_SPENT] = np.array([spent])
                self._frames_in_files += spent
        envs.finished += trajectories
        envs.save_finished_trajs()

    def _update_statistics(self, results: list[LevelResult]) -> None:
        for result in results:
            if result.won is not None:
                self.curriculum.record(result.task, result.won)
                self._task_names[result.task] = result.env_name
            self.totals.update({"Episodes": 1, "Lessons": int(result.wanted)})
            self.totals["Oracle Frames"] += result.oracle_steps
            if result.oracle_won is not None:
                self.totals[f"played {result.task}"] += 1
                self.totals[f"won {result.task}"] += result.oracle_won

    def _metrics(self) -> dict[str, float]:
        totals = self.totals
        metrics: dict[str, float] = {k: totals[k] for k in ("Episodes", "Lessons", "Oracle Frames")}
        metrics["Learner Frames"] = totals["Frames"] - totals["Oracle Frames"]
        rates, shares = self.curriculum.win_rates, self.curriculum.shares
        for task, name in self._task_names.items():
            metrics |= {f"Win Rate in {name}": rates[task], f"Share of {name}": shares[task]}
            played = totals[f"played {task}"]
            if played:
                metrics[f"Oracle Win Rate in {name}"] = totals[f"won {task}"] / played
        return metrics

    def state_dict(self) -> dict[str, Any]:
        return {"curriculum": self.curriculum.state_dict(), "totals": dict(self.totals)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.curriculum.load_state_dict(state["curriculum"])
        self.totals = Counter(state["totals"])
