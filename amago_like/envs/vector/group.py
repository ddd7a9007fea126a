"""Steps several envs in one process and writes the results into shared arrays."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NoReturn, Protocol

import numpy as np
from gymnasium import spaces

from amago_like.envs.ownership import objects_shared_by_envs, refuse_changes, states_of
from amago_like.envs.vector.info_averages import InfoAverages, last_of_members
from amago_like.envs.wrappers.base import AMAGOEnv, ForwardingWrapper, PolicyActions
from amago_like.envs.wrappers.logged import AMAGO_ENV_LOG_PREFIX
from amago_like.envs.wrappers.old_gym import GymnasiumApi, checked_step, explain_four_values
from amago_like.envs.wrappers.time_limit import declared_time_limit
from amago_like.envs.wrappers.vector_adapter import ONLY_RESET
from amago_like.errors import ConfigError, EnvError, warn
from amago_like.spaces import Arrays, ObservationCodec, action_codec
from amago_like.system.overrides import overrides

_STEPS_WATCHED = 32  # for changes to objects that several envs hold
_ALIGNMENT = 64


@dataclass
class EnvShape:
    """The spaces of one env object, the number of sub-envs that it steps, and its time limit."""

    observation_space: spaces.Space
    action_space: spaces.Space
    rows: int
    time_limit: int | None = None
    own_keys: list[str] | None = None  # see `as_the_env_gave`

    @classmethod
    def of(cls, env: ForwardingWrapper) -> "EnvShape":
        own_spaces = env.observation_codec.env_space, env.action_codec.env_space
        return cls(*own_spaces, env.batched_envs, declared_time_limit(env), env.own_keys)


def rows_of(shapes: Sequence[EnvShape], first_row: int = 0) -> list[range]:
    """Return the consecutive rows that env objects of these shapes take."""
    ends = itertools.accumulate((shape.rows for shape in shapes), initial=first_row)
    return [range(start, stop) for start, stop in itertools.pairwise(ends)]


class StepArrays:
    """One step of N envs. Everything lies in one buffer, which may be shared memory.

    `obs` is what the policy sees next, so after an episode's end it opens the next episode.
    `final_obs` then holds the last observation of the one that ended. `only_reset` marks the rows
    that made no transition, and stand at the start of an episode. An env that is marked as
    `resting` stays there, unless it resets itself.
    """

    def __init__(
        self, shape: EnvShape, rows: int, allocate: Callable[[int], Any] = bytearray
    ) -> None:
        actions = action_codec(shape.action_space)
        like = ObservationCodec(shape.observation_space).empty(0)
        flags = [((), bool)] * 4
        observations = [(array.shape[1:], array.dtype) for array in like.values()]
        fields: list[Any] = [((actions.width,), actions.dtype), ((), np.float32), *flags]
        fields += observations * 2  # the next ones, and the final ones
        sizes = [rows * math.prod(dims) * np.dtype(dtype).itemsize for dims, dtype in fields]
        offsets = np.cumsum([0] + [math.ceil(size / _ALIGNMENT) * _ALIGNMENT for size in sizes])
        buffer = allocate(int(offsets[-1]))
        arrays = [
            np.ndarray((rows, *dims), dtype, buffer, offset)
            for (dims, dtype), offset in zip(fields, offsets, strict=False)
        ]
        self.actions, self.rewards = arrays[:2]
        self.terminated, self.truncated, self.only_reset, self.resting = arrays[2:6]
        self.bytes = np.frombuffer(buffer, np.uint8)
        self.obs = dict(zip(like, arrays[6 : 6 + len(like)], strict=True))
        self.final_obs = dict(zip(like, arrays[6 + len(like) :], strict=True))


@dataclass
class StepEvents:
    """The variable-length results of a step: episode boundaries and logged metrics.

    Attributes:
        names: (row, name during the episode that just ended, name from now on).
        metrics: (row, env name, metric, values).
    """

    names: list[tuple[int, str, str]] = field(default_factory=list)
    metrics: list[tuple[int, str, str, list[float]]] = field(default_factory=list)


class Stepper(Protocol):
    """Envs that a pool can step: a local `EnvGroup`, or `WorkerProcesses`."""

    shapes: list[EnvShape]

    def attach(self) -> StepArrays: ...
    def reset(self, seeds: Sequence[int | None]) -> StepEvents | None: ...
    def step(self) -> StepEvents | None: ...
    def call(self, name: str, *args: Any) -> list[Any]: ...
    def set_exploration_steps(self, steps: int) -> None: ...
    def close(self) -> None: ...


@dataclass
class RetiredEnvs:
    """Stands in for envs that have been closed. Using them raises `why` as an error."""

    shapes: list[EnvShape]
    why: str

    def _refuse(self, *_: Any) -> NoReturn:
        raise ConfigError(self.why)

    def _ignore(self, *_: Any) -> None:
        pass

    attach = reset = step = call = _refuse
    set_exploration_steps = close = _ignore


def _is_plain_wrapper(env: ForwardingWrapper) -> bool:
    """Whether the env inside can be stepped directly, skipping a `Timestep` per step."""
    changed = overrides(env, AMAGOEnv, "step", "reset", "inner_step", "inner_reset")
    return not changed and type(env.env) is PolicyActions and not env.resets_itself


class EnvGroup:
    """Envs that take consecutive rows of `StepArrays`. An ended episode is reset at once."""

    def __init__(self, makers: Sequence[Callable[[], ForwardingWrapper]]) -> None:
        self.envs: list[ForwardingWrapper] = []
        try:
            for maker in makers:
                self.envs.append(maker())
        except BaseException:
            self.close()
            raise
        self.shapes = [EnvShape.of(env) for env in self.envs]
        # Where an `AMAGOEnv` adds nothing, the env inside it is stepped directly.
        self._direct = [env.env.env if _is_plain_wrapper(env) else None for env in self.envs]
        self._innermost = [one.env if type(one) is GymnasiumApi else one for one in self._direct]
        self._steps, self._shared_objects = 0, list[Any]()
        self._names = [""] * len(self.envs)
        self._non_finite_metrics: set[str] = set()

    def attach(self, arrays: StepArrays | None = None, first_row: int = 0) -> StepArrays:
        self._rows = [slice(rows.start, rows.stop) for rows in rows_of(self.shapes, first_row)]
        self._arrays = arrays or StepArrays(self.shapes[0], self._rows[-1].stop)
        codec = self.envs[0].action_codec
        # Box bounds may differ between the tasks of one run.
        alike = all(
            repr(shape.action_space) == repr(codec.env_space)
            and shape.action_space == codec.env_space
            for shape in self.shapes
        )
        self._shared_codec = codec if alike and all(e is not None for e in self._direct) else None
        return self._arrays

    def reset(self, seeds: Sequence[int | None]) -> StepEvents:
        events, self._infos = StepEvents(), [InfoAverages() for _ in self.envs]
        for index, seed in enumerate(seeds):
            self._reset_one(index, seed, events)
        return events

    def step(self) -> StepEvents | None:
        """Step every env with its row of the arrays' actions, and write the results there."""
        if self._steps == 0:
            self._shared_objects = objects_shared_by_envs()
        self._steps += 1
        watched = self._shared_objects if self._steps <= _STEPS_WATCHED else []
        states = states_of(watched)
        events, arrays = StepEvents(), self._arrays
        own_rows = slice(self._rows[0].start, self._rows[-1].stop)
        arrays.only_reset[own_rows] = False
        if self._shared_codec:
            actions = self._shared_codec.to_env_list(arrays.actions[own_rows])
        for index, (env, inner) in enumerate(zip(self.envs, self._innermost, strict=True)):
            row = self._rows[index].start
            if arrays.resting[row] and not env.resets_itself:
                arrays.rewards[row], arrays.only_reset[row] = 0, True
                arrays.terminated[row] = arrays.truncated[row] = False
                continue
            if inner is None:
                self._step_wrapped(index, events)
                continue
            if self._shared_codec:
                action = actions[index]
            else:
                (action,) = env.action_codec.to_env_list(arrays.actions[row : row + 1])
            try:
                result = inner.step(action)
            except ValueError as error:
                explain_four_values(env, error)
                raise
            observation, reward, terminated, truncated, info = checked_step(env, result)
            arrays.rewards[row : row + 1] = reward
            arrays.terminated[row], arrays.truncated[row] = bool(terminated), bool(truncated)
            if info:
                env.refuse_overlooked_mask(info)
                self._read_metrics(index, info, events)
                self._infos[index].add(info)
            if terminated or truncated:
                self._report_info_averages(index, events)
                env.observation_codec.write(observation, arrays.final_obs, row)
                self._reset_one(index, None, events)
            else:
                env.observation_codec.write(observation, arrays.obs, row)
        refuse_changes(watched, states)
        return events if events.names or events.metrics else None

    def _step_wrapped(self, index: int, events: StepEvents) -> None:
        env, rows, arrays = self.envs[index], self._rows[index], self._arrays
        timestep, reward, terminated, truncated, info = env.step(arrays.actions[rows].copy())
        # An exploration wrapper may have changed the action.
        arrays.actions[rows] = env.action_codec.from_stored(timestep.prev_action)
        arrays.rewards[rows] = reward
        arrays.terminated[rows], arrays.truncated[rows] = terminated, truncated
        _store(env, timestep.obs, arrays.obs, rows)
        if info:
            arrays.only_reset[rows] = info.get(ONLY_RESET, False)
            self._read_metrics(index, info, events)
            self._infos[index].add({} if env.resets_itself else info)
        ended = np.flatnonzero(np.logical_or(terminated, truncated))
        if not len(ended):
            return
        for key, value in timestep.obs.items():
            arrays.final_obs[key][rows] = value
        if not env.resets_itself:
            self._report_info_averages(index, events)
            self._reset_one(index, None, events)
            return
        final_obs, name = info.get("final_obs"), str(env.env_name)
        for member, key, last in last_of_members(info, env.batched_envs, ended):
            events.metrics.append((rows.start + member, name, key, [last]))
        for row in (rows.start + ended).tolist():
            if final_obs is not None:
                env.observation_codec.write(final_obs[row - rows.start], arrays.final_obs, row)
            events.names.append((row, name, name))

    def _report_info_averages(self, index: int, events: StepEvents) -> None:
        row, name = self._rows[index].start, str(self.envs[index].env_name)
        events.metrics += [(row, name, k, [v]) for k, v in self._infos[index].end_episode()]

    def _reset_one(self, index: int, seed: int | None, events: StepEvents) -> None:
        env, direct, rows = self.envs[index], self._direct[index], self._rows[index]
        old_name = str(env.env_name) if self._names[index] else ""
        if direct is None:
            timestep, _ = env.reset(seed=seed)
            _store(env, timestep.obs, self._arrays.obs, rows)
        else:
            observation, info = direct.reset(seed=seed, options=None)
            env.refuse_overlooked_mask(info)
            env.observation_codec.write(observation, self._arrays.obs, rows.start)
        self._names[index] = name = str(env.env_name)
        events.names += [(row, old_name, name) for row in range(rows.start, rows.stop)]

    def _read_metrics(self, index: int, info: dict, events: StepEvents) -> None:
        for member, key, value in _logged(info, self.shapes[index].rows):
            metric = key.removeprefix(AMAGO_ENV_LOG_PREFIX).strip()
            row, name = self._rows[index].start + member, str(self.envs[index].env_name)
            try:
                values = np.asarray(value, np.float64).reshape(-1).tolist()
            except (TypeError, ValueError) as error:
                raise EnvError(f"{name} logged '{metric}' as {value!r}, not a number.") from error
            if not all(map(math.isfinite, values)) and metric not in self._non_finite_metrics:
                self._non_finite_metrics.add(metric)
                warn(f"{name} logged a NaN or infinite '{metric}'. Such values are left out.")
            events.metrics.append((row, name, metric, list(filter(math.isfinite, values))))

    def call(self, name: str, *args: Any) -> list[Any]:
        found = [getattr(env, name) for env in self.envs]
        return [item(*args) if callable(item) else item for item in found]

    def set_exploration_steps(self, steps: int) -> None:
        for env in self.envs:
            if "global_step" in vars(env):
                vars(env)["global_step"] = steps

    def close(self) -> None:
        while self.envs:
            self.envs.pop().close()


def _store(env: ForwardingWrapper, obs: Arrays, target: Arrays, rows: slice) -> None:
    """Write observations to their rows. A wrapper of the `AMAGOEnv` may have changed a dtype."""
    for key, value in obs.items():
        fits = getattr(value, "dtype", None) is target[key].dtype
        target[key][rows] = value if fits else env.observation_codec.cast(key, np.asarray(value))


def _logged(info: dict, rows: int) -> Iterator[tuple[int, str, Any]]:
    """Yield (member, key, value) for each metric in an `info`. Member -1 is all of them."""
    for key, value in info.items():
        if key == "final_info" and isinstance(value, dict):
            yield from _logged(value, rows)
        elif isinstance(key, str) and key.startswith(AMAGO_ENV_LOG_PREFIX):
            # Gymnasium's vector envs mark the members that gave a value.
            if (present := info.get(f"_{key}")) is not None:
                yield from ((int(i), key, value[i]) for i in np.flatnonzero(present))
            elif rows > 1 and isinstance(value, np.ndarray) and value.shape[:1] == (rows,):
                yield from ((member, key, item) for member, item in enumerate(value))
            else:
                yield (0 if rows == 1 else -1), key, value
