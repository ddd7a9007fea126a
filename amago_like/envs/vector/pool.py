"""`EnvPool`: N envs as the policy sees them, with exploration, scores and recording."""

import traceback
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

import numpy as np
from gymnasium import spaces

from amago_like.contract import EXPLORER_ACTION
from amago_like.envs.exploration import ExplorationWrapper
from amago_like.envs.vector.group import EnvShape, RetiredEnvs, StepEvents, Stepper, rows_of
from amago_like.envs.vector.histories import ReturnHistory, SpecialMetricHistory
from amago_like.envs.vector.members import PoolMember
from amago_like.envs.vector.recorder import Recorder
from amago_like.envs.vector.tally import StepTally
from amago_like.errors import ConfigError, EnvError, warn
from amago_like.loading.logged_actions import space_as_text
from amago_like.loading.replay.writer import TrajectoryWriter
from amago_like.spaces import ACTION_MASK, Arrays, ObservationCodec, action_codec
from amago_like.spaces.description import agent_interface
from amago_like.spaces.observations import BoxBounds
from amago_like.system.processes import Terminated
from amago_like.system.seeding import derive_seed, short_seed
from amago_like.trajectory import Trajectory

__all__ = ["EnvPool"]

UNCUT = (2**62, 2**62)


class EnvPool:
    """Steps N envs together. `obs`, `rl2s` and `time_idxs` always hold the next policy input.

    Those arrays are overwritten in place by each step. A time index of 0 marks a new episode.

    Args:
        exploration: A wrapper class that works on the whole batch, or None.
        writer: Where finished trajectories go. Without one, nothing is recorded.
        length_range: The lengths at which trajectories are cut in mid-episode.

    Attributes:
        counted: (N,) marks of the rows whose episodes are scored and saved. The other envs begin
            no new episode, unless they reset themselves.
        weights_version: The version that trajectories are stamped with as they begin.
        needs_reset: The envs have not been reset yet, or another pool has stepped them since.
        episodes_ended: The episodes that have ended in all envs, whether scored or not.
        tally: Statistics of the steps that are recorded.
        truncated_is_done: A truncated episode is recorded as terminated too.
        is_as_configured: The run built these envs and no `call` has reached them, so new ones
            would be the same.
    """

    def __init__(
        self,
        stepper: Stepper,
        seed: int,
        exploration: Callable[[Any], ExplorationWrapper] | None = None,
        writer: TrajectoryWriter | None = None,
        length_range: tuple[int, int] = UNCUT,
    ) -> None:
        self.stepper, self._seed, self.writer = stepper, seed, writer
        try:
            self._adopt_spaces(stepper.shapes)
            self.arrays = stepper.attach()
            count = self.num_envs
            self.obs = self.arrays.obs
            self.rl2s = np.zeros((count, 1 + self.action_codec.size), np.float32)
            self.time_idxs = np.zeros((count, 1), np.int64)
            self.running_returns = np.zeros(count)
            self._exploration = exploration(self._as_batched_env()) if exploration else None
        except BaseException:
            stepper.close()
            raise
        self._recorder, self.tally = None, StepTally(self.action_codec)
        if writer is not None:
            if self.action_codec.unbounded.any():  # a reader must know their scale
                writer.action_space = space_as_text(self.shape.action_space)
            self._recorder = Recorder(self.obs, self.rl2s, length_range, derive_seed(seed, "cuts"))
        self.finished: list[Trajectory] = []
        self.counted = np.ones(count, bool)
        self.env_names = [""] * count
        self.weights_version = -1
        self.truncated_is_done = self.is_as_configured = False
        self.steps = 0  # of each env
        self._frames_by_row: list[Counter[str]] = [Counter() for _ in range(count)]
        self._named_at_step = [0] * count
        self._frames_taken, self._steps_taken = Counter[str](), 0
        self._was_reset, self.needs_reset, self.episodes_ended = False, True, 0
        self._pending_call: tuple[Any, ...] = ()
        self.reset_stats()

    def _adopt_spaces(self, shapes: list[EnvShape]) -> None:
        self.num_envs = sum(shape.rows for shape in shapes)
        self.observation_codec = ObservationCodec(shapes[0].observation_space)
        self.action_codec = action_codec(shapes[0].action_space)
        self.single_observation_space = self.observation_codec.space
        self.single_action_space = self.action_codec.space
        rl2 = spaces.Box(-np.inf, np.inf, (1 + self.action_codec.size,), np.float32)
        self.rl2_space = spaces.Dict(obs=self.single_observation_space, rl2=rl2)
        for shape in shapes[1:]:
            require_same_spaces(shapes[0], shape)
        flat = [ObservationCodec(shape.observation_space).space for shape in shapes]
        self._bounds = None if self.writer is None else BoxBounds(flat)  # for training data only

    @property
    def shape(self) -> EnvShape:
        return self.stepper.shapes[0]

    def _as_batched_env(self) -> SimpleNamespace:
        """Return the attributes that an exploration wrapper reads from an `AMAGOEnv`."""
        masked = self.action_codec.is_masked_in(self.single_observation_space)
        return SimpleNamespace(
            action_mask=self.obs[ACTION_MASK] if masked else None,
            obs=self.obs,
            observation_space=self.single_observation_space,
            action_space=self.single_action_space,
            action_codec=self.action_codec,
            batched_envs=self.num_envs,
            step_count=self.time_idxs[:, 0],
            running_returns=self.running_returns,
        )

    def reset(self, *, seed: int | None = None, options: None = None) -> tuple[Arrays, dict]:
        """Start new episodes everywhere. Unfinished ones are kept as trajectories, not scored."""
        self.close_open_trajectories()
        if seed is None and not self._was_reset:
            seed = self._seed
        envs = range(len(self.stepper.shapes))
        seeds = [None if seed is None else short_seed(derive_seed(seed, i)) for i in envs]
        if self._exploration and seed is not None:
            self._exploration.reseed(seed)
        self._was_reset, self.needs_reset = True, False
        with refusing_exit():
            self._update_env_names(self.stepper.reset(seeds))
        self._refuse_invalid(self.obs)
        self.counted[:] = True
        self._begin_episodes(np.ones(self.num_envs, bool))
        return self.obs, {}

    def step(
        self, actions: np.ndarray, extras: Arrays | None = None
    ) -> tuple[Arrays, np.ndarray, np.ndarray, np.ndarray, dict]:
        """Take (N, width) actions in policy form. `extras` (N, ...) are recorded with them."""
        arrays = self.arrays
        actions = np.reshape(actions, arrays.actions.shape)
        extras = dict(extras or {})
        explorer_action = extras.pop(EXPLORER_ACTION, None)
        if self._exploration:
            self._exploration.explorer_action = explorer_action
        arrays.actions[:] = self._exploration.action(actions) if self._exploration else actions
        arrays.resting[:] = ~self.counted & (self.time_idxs[:, 0] == 0)
        try:  # a `with` would cost each step more
            events = self.stepper.step()
        except SystemExit:
            with refusing_exit():
                raise
        if self._recorder:
            self.tally.add(actions, arrays.actions, arrays.rewards)
        self.steps += 1
        self.time_idxs += 1
        ended = arrays.terminated | arrays.truncated
        any_ended = bool(ended.any())

        arrived = self.obs
        if any_ended:
            arrived = {key: array.copy() for key, array in self.obs.items()}
            for key, array in arrived.items():
                array[ended] = arrays.final_obs[key][ended]
            self._refuse_invalid(self.obs)
        self._refuse_invalid(arrived, arrays.rewards)
        self.rl2s[:, 0] = arrays.rewards
        self.rl2s[:, 1:] = self.action_codec.to_stored(arrays.actions)
        self.running_returns += arrays.rewards

        if events:
            self._record_scores(events)
        if self._recorder:
            due = self._recorder.append(arrived, self.rl2s, extras, self.weights_version)
            if any_ended or due.any():
                self._cut(np.flatnonzero(ended | due))
        if any_ended:
            self.episodes_ended += int(ended.sum())
            self._update_env_names(events)
            self._begin_episodes(ended)
        if arrays.only_reset.any():
            self._begin_episodes(arrays.only_reset)
            for row in np.flatnonzero(arrays.only_reset).tolist():
                self._frames_by_row[row][self.env_names[row]] -= 1
        terminated, truncated = arrays.terminated.copy(), arrays.truncated.copy()
        return self.obs, arrays.rewards.copy(), terminated, truncated, {}

    def _refuse_invalid(self, obs: Arrays, rewards: np.ndarray | None = None) -> None:
        found = self.observation_codec.find_invalid(obs)
        if not found and rewards is not None and not np.isfinite(rewards).all():
            found = int(np.argmin(np.isfinite(rewards))), "a NaN or infinite reward"
        if found:
            row, problem = found
            raise EnvError(
                f"Env {row} ({self.env_names[row]}) returned {problem} at step "
                f"{self.time_idxs[row, 0]} of an episode. That step was not saved."
            )
        found = self._bounds.find_outside(obs) if self._bounds else None
        if found:
            row, problem = found
            self._bounds = None
            warn(f"Env {row} ({self.env_names[row]}) observed {problem}. This is said only once.")

    def _record_scores(self, events: StepEvents) -> None:
        for row, name, metric, values in events.metrics:
            if row < 0 or self.counted[row]:
                self.special_histories[max(row, 0)].add_score(name, metric, values)
        for row, name, _ in events.names:
            self.env_names[row] = name
            if self.counted[row]:
                self.return_histories[row].add_score(name, float(self.running_returns[row]))
                self.return_histories[row].lengths.append(int(self.time_idxs[row, 0]))
                self.episodes_scored += 1

    def _update_env_names(self, events: StepEvents | None) -> None:
        for row, _, name in events.names if events else ():
            frames = self.steps - self._named_at_step[row]
            if frames:
                self._frames_by_row[row][self.env_names[row]] += frames
            self.env_names[row], self._named_at_step[row] = name, self.steps

    def _begin_episodes(self, marks: np.ndarray) -> None:
        if self._exploration:  # first, so that it can see how the last ones went
            self._exploration.begin_episodes(marks)
        self.rl2s[marks] = 0
        self.time_idxs[marks] = 0
        self.running_returns[marks] = 0
        if self._recorder:
            self._recorder.begin(np.flatnonzero(marks), self.obs, self.rl2s, self.time_idxs[:, 0])

    def _cut(self, rows: np.ndarray, mid_episode: bool = False) -> None:
        assert self._recorder is not None
        for row in rows[self.counted[rows]].tolist():
            terminated = bool(self.arrays.terminated[row]) and not mid_episode
            truncated = bool(self.arrays.truncated[row]) and not mid_episode
            terminated |= truncated and self.truncated_is_done
            name = self.env_names[row]
            self.finished.append(self._recorder.cut(row, terminated, truncated, name))
            self.tally.add_trajectory(row, self.finished[-1])
        self._recorder.begin(rows, self.obs, self.rl2s, self.time_idxs[:, 0])

    def close_open_trajectories(self) -> None:
        """Cut every unfinished trajectory where it stands, so that its steps can be saved."""
        if self._recorder:
            self._cut(self._recorder.open_rows(), mid_episode=True)

    def save_finished_trajs(self) -> None:
        """Write the finished trajectories, and open ones' new steps if the writer wants them."""
        if self.writer is None:
            return
        if self._recorder and self.writer.open_store is not None:
            self.writer.open_store.update_open(*self._recorder.take_new_steps(self.env_names))
        if self.finished:
            self.writer.write(self.finished)
            self.finished = []

    def flush(self) -> None:
        """Put the finished trajectories on disk now, though the writer would wait for more."""
        self.save_finished_trajs()
        if self.writer is not None:
            self.writer.flush()

    def reset_stats(self) -> None:
        self.return_histories = [ReturnHistory() for _ in range(self.num_envs)]
        self.special_histories = [SpecialMetricHistory() for _ in range(self.num_envs)]
        self.episodes_scored = 0

    def set_exploration_steps(self, steps: int) -> None:
        """Move the annealing clock, which counts the steps of each env."""
        self.stepper.set_exploration_steps(steps)
        if self._exploration:
            self._exploration.global_step = steps

    def frames_by_env_name(self, rows: Sequence[int] | None = None) -> Counter[str]:
        frames: Counter[str] = Counter()
        for row in range(self.num_envs) if rows is None else rows:
            frames.update(self._frames_by_row[row])
            frames[self.env_names[row]] += self.steps - self._named_at_step[row]
        return frames

    def take_step_counts(self) -> tuple[Counter[str], int]:
        """Return the steps since the last call: those of all envs by name, and those of each."""
        frames = self.frames_by_env_name()
        new = frames - self._frames_taken, self.steps - self._steps_taken
        self._frames_taken, self._steps_taken = frames, self.steps
        return new

    def call(self, name: str, *args: Any) -> list[Any]:
        """Read or call a member of `SequenceWrapper`, or of the env, for each env object."""
        if not hasattr(PoolMember, name):
            results = self.stepper.call(name, *args)
            self.is_as_configured = False
            return results
        members = [PoolMember(self, rows) for rows in rows_of(self.stepper.shapes)]
        found = [getattr(member, name) for member in members]
        return [item(*args) if callable(item) else item for item in found]

    def call_async(self, name: str, *args: Any) -> None:
        self._pending_call = (name, *args)

    def call_wait(self) -> list[Any]:
        return self.call(*self._pending_call)

    def render(self) -> list[Any]:
        return self.stepper.call("render")

    def retire(self, why: str) -> None:
        """Close the envs, and leave the writer to those that take their place."""
        self.close()
        self.needs_reset = False
        self._recorder, self.stepper = None, RetiredEnvs(self.stepper.shapes, why)

    def close(self) -> None:
        self.stepper.close()


@contextmanager
def refusing_exit() -> Iterator[None]:
    """Raise an error if an env calls `sys.exit`, which would end the run as if all were well."""
    try:
        yield
    except Terminated:
        raise
    except SystemExit as error:
        frames = traceback.extract_tb(error.__traceback__)
        place = next(one for one in reversed(frames) if one.name != "exit")  # wandb wraps that
        raise EnvError(
            f"An env called sys.exit({error.code!r}), in {place.filename}, line {place.lineno}."
        ) from error


def call_async_env(envs: Any, method_name: str, *args: Any) -> list[Any]:
    """Call a method of each env object, or read an attribute, and return the results."""
    envs.call_async(method_name, *args)
    return envs.call_wait()


def require_same_spaces(first: EnvShape, other: EnvShape) -> None:
    """Refuse two envs that one agent cannot fit. Only the finite bounds of a Box may differ."""
    one, another = (agent_interface(x.observation_space, x.action_space) for x in (first, other))
    if one != another:
        raise ConfigError(
            "All envs of one agent need the same spaces. One observes "
            f"{first.observation_space} and acts in {first.action_space}; another observes "
            f"{other.observation_space} and acts in {other.action_space}. Actions that are "
            "unbounded in only one of them need an ActionRange.limit."
        )
