"""Holds PPO's fresh fragments, and draws minibatches of what the agent prepares from them."""

import math
import random
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from amago_like.errors import ConfigError, FormatError, warn
from amago_like.hindsight import FrozenTraj
from amago_like.loading import (
    Batch,
    RLData,
    RLDataset,
    TrajectoryWriter,
    get_path_to_trajs,
    read_trajectories,
)
from amago_like.loading.datasets.base import BatchSize
from amago_like.loading.formats import files_in
from amago_like.loading.protocols import RunSettings, RunState
from amago_like.loading.replay.arrivals import Arrivals, add_marks
from amago_like.loading.replay.writer import MemoryWriter
from amago_like.methods.ppo.fragments import LOG_PROB, PLACE, Annotator, Slices
from amago_like.settings import Count, Size, configurable
from amago_like.system.files import UnreachableError
from amago_like.system.seeding import derive_seed
from amago_like.trajectory import Trajectory

if TYPE_CHECKING:
    from amago_like.experiment import Experiment
    from amago_like.methods.ppo.agent import PPOAgent

_JUDGED_ITERATIONS = 10


@dataclass(slots=True)
class _Held:
    """A fragment, with the number of iterations that have trained on it."""

    fragment: Trajectory
    uses: int = 0


@configurable("methods.ppo")
class FragmentDataset(RLDataset):
    """An iteration is one epoch's training, on every fragment that is still fresh.

    `Experiment.train_timesteps_per_epoch` is the length of a fragment, and
    `train_batches_per_epoch` is `minibatches` times the number of PPO epochs.

    Args:
        context_length: Steps in a slice: the length of truncated backpropagation through time.
        minibatches: Minibatches in each PPO epoch.
        max_staleness: Policy lag, in iterations, beyond which a fragment is dropped.
        max_reuse: Iterations that one fragment is trained in.
        recompute_batch_size: Slices in each forward pass that recomputes values and log-probs.
        dset_max_size: An actor waits once this many of its fragments are unread.
    """

    arrivals: Arrivals
    slices: Slices
    """The slices of the present iteration."""

    def __init__(
        self,
        context_length: Size = 32,
        minibatches: Size = 4,
        max_staleness: Count = 2,
        max_reuse: Size = 1,
        recompute_batch_size: Size = 256,
        dset_max_size: Size = 4800,
    ) -> None:
        super().__init__()
        self.context_length, self.minibatches = context_length, minibatches
        self.max_reuse, self.recompute_batch_size = max_reuse, recompute_batch_size
        self.dset_max_size, self.arrivals = dset_max_size, Arrivals()
        self.iterations = 0
        self._annotator: Annotator | None = None
        self._versions: deque[int] = deque(maxlen=max_staleness)  # of the latest iterations
        self._held: list[_Held] = []
        self._fresh = MemoryWriter()
        self._skipped_files: set[Path] = set()
        self._dropped = 0
        self._wasteful: deque[bool] | None = deque(maxlen=_JUDGED_ITERATIONS)

    def configure_from_experiment(self, experiment: RunSettings) -> None:
        super().configure_from_experiment(experiment)
        experiment = cast("Experiment", experiment)
        needs = {"exploration_wrapper_type": None, "sample_actions_train": True}
        for name, value in needs.items():
            if getattr(experiment, name) != value:
                raise ConfigError(
                    f"PPO learns from its own sampled actions. Set Experiment.{name} = {value}, "
                    "or start from --config ppo."
                )
        if experiment.trajectory_lengths[0] <= experiment.train_timesteps_per_epoch + 1:
            raise ConfigError(
                "PPO cuts its own fragments at each epoch. Leave Experiment.traj_save_len unset."
            )
        if experiment.train_ratio is not None:
            raise ConfigError(
                "PPO takes no train_ratio. Its reuse of data is train_batches_per_epoch divided "
                "by FragmentDataset.minibatches."
            )
        if not isinstance(self, experiment.agent_type.dataset_type or ()):
            raise ConfigError("A FragmentDataset needs Experiment.agent_type = @PPOAgent.")
        if experiment.learns and experiment.train_batches_per_epoch < self.minibatches:
            warn("train_batches_per_epoch is below minibatches, so some data is never trained on.")
        run = experiment.folder.path
        self._folder = Path(get_path_to_trajs(run.parent, run.name, fifo=True))
        self._learns = experiment.learns

    @property
    def save_new_trajs_to(self) -> Path:
        return self._folder

    def get_description(self) -> str:
        return f"fresh fragments, in slices of {self.context_length} steps"

    def describe_batch(self, size: BatchSize) -> str:
        return f"1/{self.minibatches} of those"

    # Collecting

    def open_writer(self, save_trajs_as: str, sole_reader: bool) -> TrajectoryWriter:
        self._annotator = None  # the envs are new
        return self._fresh if self._learns else TrajectoryWriter(self._folder, "traj")

    @contextmanager
    def while_collecting(self, experiment: RunState) -> Iterator[None]:
        run, agent = cast("Experiment", experiment), cast("PPOAgent", experiment.policy)
        envs, states = run.train_envs, None
        if self._annotator is None:
            seed = run.seed_for("streams", run.start_number, envs.steps)
            self._annotator = Annotator(seed, envs.num_envs, agent.prefix_length)
        if agent.stores_state and run.hidden_state is not None:
            states = run.hidden_state.transpose(0, 1).cpu().numpy().copy()
        try:
            yield
        finally:
            envs.close_open_trajectories()
            for fragment in (*self._fresh.kept, *envs.finished):
                if PLACE not in fragment.notes:
                    self._annotator.annotate(fragment, states)

    def _take_from_actors(self) -> list[Trajectory]:
        """Read the files that other processes have left, and delete them, as they soon go stale."""
        fragments: list[Trajectory] = []
        for path in files_in(self._folder) if self._folder.exists() else ():
            if path in self._skipped_files:
                continue
            try:
                found = read_trajectories(path)
                if not all(PLACE in one.notes and LOG_PROB in one.extras for one in found):
                    raise FormatError(f"{path} was not recorded by a PPO actor.")
            except UnreachableError as error:
                warn(f"{error} It will be tried again.")
                continue
            except (FormatError, FileNotFoundError) as error:
                self._skipped_files.add(path)
                warn(f"{error} It is skipped, and left where it is.")
                continue
            path.unlink()
            add_marks(self.arrivals.marks, [path.name])
            for fragment in found:
                self.arrivals.frames[fragment.env_name] += len(fragment)
                self.arrivals.latest_weights_version = fragment.weights_version
            fragments += found
        return fragments

    def on_end_of_collection(self, experiment: RunState) -> dict[str, Any]:
        ranks = experiment.ranks
        arrived = [fragment for fragment in self._fresh.take() if PLACE in fragment.notes]
        from_actors = ranks.from_main(self._take_from_actors() if ranks.is_main else [])
        # Newer weights than ours are from before a crash, and were lost with it.
        newest = experiment.weights_version
        oldest = min(self._versions, default=newest)
        if any(fragment.weights_version < oldest for fragment in arrived) and not self._dropped:
            warn("Fragments arrive too old to use. Raise FragmentDataset.max_staleness.")
        held = self._held + [_Held(f) for f in arrived + from_actors[ranks.rank :: ranks.count]]
        self._held = [h for h in held if oldest <= h.fragment.weights_version <= newest]
        self._dropped += sum(not h.uses for h in held) - sum(not h.uses for h in self._held)
        self._warn_of_waste(from_actors, range(oldest, newest + 1))
        return {"Fragments": len(self._held), "Fragments Dropped Unused": self._dropped}

    def _warn_of_waste(self, from_actors: list[Trajectory], fresh: range) -> None:
        """Warn if most iterations drop most fragments. One may, on a backlog after a resume."""
        if from_actors and self._wasteful is not None:
            dropped = sum(one.weights_version not in fresh for one in from_actors)
            self._wasteful.append(2 * dropped > len(from_actors))
            if sum(self._wasteful) > _JUDGED_ITERATIONS // 2:
                self._wasteful = None
                warn(
                    "Most of the actors' fragments arrive too old to use. Raise "
                    "FragmentDataset.max_staleness, or set Pacing.min_replay_ratio."
                )

    @property
    def ready_for_training(self) -> bool:
        return any(not held.uses for held in self._held)

    # Training

    def on_start_of_training(self, experiment: RunState) -> dict[str, Any]:
        run, agent = cast("Experiment", experiment), cast("PPOAgent", experiment.policy)
        fragments = [held.fragment for held in self._held]
        sizes = self.context_length, self.recompute_batch_size
        with run.caster():
            self.slices, metrics = agent.prepare(fragments, self.iterations, *sizes, run.ranks)
        versions = np.array([held.fragment.weights_version for held in self._held])
        metrics |= {
            "Mean Staleness": (versions[:, None] <= list(self._versions)).sum(1).mean(),
            "Mean Earlier Uses": sum(held.uses for held in self._held) / len(self._held),
        }
        for held in self._held:
            held.uses += 1
        self._held = [held for held in self._held if held.uses < self.max_reuse]
        self._versions.append(run.weights_version)
        self._first_batch = run.progress.batches
        self.iterations += 1
        return metrics

    def on_end_of_training(self, experiment: RunState) -> None:
        """Update the input statistics, which acting, recomputing and training had to share."""
        agent, count = cast("PPOAgent", experiment.policy), len(self.slices)
        if self.iterations > agent.value_warmup_iterations:
            some = np.arange(0, count, math.ceil(count / self.recompute_batch_size))
            agent.observe_inputs(self.slices.batch(some).to(experiment.DEVICE))

    def numbered_batch(self, size: BatchSize, seed: int, number: int) -> Batch:
        """Return a minibatch. The slices are shuffled anew for every PPO epoch."""
        passes, part = divmod(number - self._first_batch, self.minibatches)
        order = list(range(len(self.slices)))
        random.Random(derive_seed(seed, self._first_batch, passes)).shuffle(order)
        return self.slices.batch(np.array(order[part % len(order) :: self.minibatches]))

    def sample_random_trajectory(self) -> RLData:
        if not self._held:
            raise ConfigError("A FragmentDataset holds fragments only until they are trained on.")
        return RLData.from_frozen(FrozenTraj.copy_of(random.choice(self._held).fragment))

    def state_dict(self) -> dict[str, Any]:
        return {"iterations": self.iterations, "versions": list(self._versions)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.iterations = state["iterations"]
        self._versions = deque(state["versions"], self._versions.maxlen)
