"""Episodes in an env's own form, checked and stored as trajectories."""

from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from amago_like.errors import ConfigError, EnvError, warn
from amago_like.files import PathLike, require_writable
from amago_like.loading.replay.writer import TrajectoryWriter
from amago_like.spaces import Arrays, ObservationCodec, action_codec
from amago_like.spaces.actions import ActionCodec, JoinedActions
from amago_like.trajectory import Trajectory, build_rl2s

__all__ = ["DemonstrationWriter"]

_ROUNDING = 1e-4  # of a Box's span: how far outside it an action may lie


class Episode(NamedTuple):
    """As `DemonstrationWriter.add` takes it, with a name for messages."""

    name: str
    observations: Any
    actions: Any
    rewards: Any
    terminated: bool


class EpisodeCodec:
    """`clip_actions`: Box actions outside the space are clipped to it, not refused."""

    def __init__(
        self, observation_space: spaces.Space, action_space: spaces.Space, clip_actions: bool
    ) -> None:
        self.observations = ObservationCodec(observation_space)
        self.actions = action_codec(action_space)
        self.clip_actions = clip_actions

    def encode(self, observations: Any, actions: Any, rewards: Any, **facts: Any) -> Trajectory:
        """`facts` are further fields of `Trajectory`."""
        stored = self.encode_actions(actions)
        rewards = _numbers("rewards", rewards)
        if rewards.shape not in ((len(stored),), (len(stored), 1)):
            raise ConfigError(
                f"{len(stored)} actions need {len(stored)} rewards, not the shape {rewards.shape}."
            )
        if self._count(observations) != len(stored):
            obs = self.encode_observations(observations, len(stored) + 1)
            return Trajectory(obs, build_rl2s(rewards, stored), **facts)
        # The final observation is missing. Nothing is bootstrapped from a terminal one.
        obs = self.encode_observations(observations, len(stored))
        if facts.get("terminated"):
            obs = {key: np.concatenate([array, array[-1:]]) for key, array in obs.items()}
            return Trajectory(obs, build_rl2s(rewards, stored), **facts)
        if len(stored) == 1:
            raise ConfigError("Its one action has no observation after it, and is not terminal.")
        return Trajectory(obs, build_rl2s(rewards, stored)[:-1], **facts)

    def encode_all(self, episodes: Iterable[Episode], **facts: Any) -> Iterator[Trajectory]:
        """A bad one is named and skipped, unless all are bad."""
        problems, good = [], 0
        for name, *steps, ended in episodes:
            try:
                yield self.encode(*steps, terminated=bool(ended), truncated=not ended, **facts)
                good += 1
            except ConfigError as error:
                problems.append(f"Episode {name}: {error}")
        if problems and not good:
            raise ConfigError(problems[0])
        if problems:
            shown = "\n  ".join(problems[:10])
            warn(f"{len(problems):,} of {len(problems) + good:,} episodes are skipped.\n  {shown}")

    def _count(self, observations: Any) -> int:
        space = self.observations.env_space
        while isinstance(observations, Mapping) or (
            isinstance(observations, tuple) and isinstance(space, spaces.Tuple)
        ):
            parts = observations.values() if isinstance(observations, Mapping) else observations
            observations, space = next(iter(parts), ()), _first_part(space)
        return len(list(observations)) if np.iterable(observations) else 0

    def encode_actions(self, actions: Any) -> np.ndarray:
        return self._stored(self.actions, actions)

    def _stored_parts(self, codec: JoinedActions, actions: Any) -> np.ndarray:
        """From a list of actions, or from their parts stacked as a vector env takes them."""
        try:
            stacked = _is_stacked(codec, actions)
            columns = [actions[k] if stacked else [one[k] for one in actions] for k in codec.keys]
        except (LookupError, TypeError) as error:
            raise ConfigError(f"Each action needs the parts {codec.keys}.") from error
        parts = [self._stored(*pair) for pair in zip(codec.parts, columns, strict=True)]
        if len(lengths := {len(part) for part in parts}) > 1:
            raise ConfigError(f"The parts of the actions have {sorted(lengths)} steps.")
        return np.hstack(parts)

    def _stored(self, codec: ActionCodec, given: Any) -> np.ndarray:
        if isinstance(codec, JoinedActions):
            return self._stored_parts(codec, given)
        space, actions = codec.env_space, _numbers("actions", given)
        if actions.ndim == 0 or len(actions) == 0:
            raise ConfigError("An episode needs a sequence of at least one action.")
        if actions[0].squeeze().shape != tuple(size for size in space.shape if size != 1):
            raise ConfigError(
                f"Each action has the shape {actions.shape[1:]}, but {space} has {space.shape}. "
                "Give actions as the env's step takes them."
            )
        actions = actions.reshape(len(actions), *space.shape)
        chosen = codec.from_env(actions)
        if isinstance(space, spaces.Box):
            span = space.high.astype(float) - space.low
            slack = _ROUNDING * np.where(codec.unbounded.reshape(space.shape), 1, span)
            outside = (actions < space.low - slack) | (actions > space.high + slack)
            outside &= not self.clip_actions
        else:
            counts = getattr(space, "nvec", space.n if isinstance(space, spaces.Discrete) else 2)
            index = chosen.reshape(actions.shape)
            outside = (index < 0) | (index >= counts) | (actions % 1 != 0)
        if outside.any():
            step = np.argwhere(outside)[0, 0]
            raise ConfigError(f"The action at step {step}, {actions[step]}, is outside {space}.")
        return codec.to_stored(chosen)

    def encode_observations(self, observations: Any, count: int) -> Arrays:
        codec = self.observations
        stacked_tuple = isinstance(observations, tuple) and isinstance(
            codec.env_space, spaces.Tuple
        )
        stacked = stacked_tuple or isinstance(observations, Mapping)
        if not stacked and len(observations) != count:
            raise ConfigError(
                f"{count - 1} actions need {count} observations, not {len(observations)}: the one "
                "from reset, then one from each step."
            )
        stacked |= isinstance(observations, np.ndarray) and observations.dtype != object
        arrays = codec.empty(count)
        try:
            if stacked:
                codec.write(observations, arrays, slice(0, count))
            else:
                for step, observation in enumerate(observations):
                    codec.write(observation, arrays, step)
        except EnvError as error:
            raise ConfigError(str(error)) from error
        if (invalid := codec.find_invalid(arrays)) is not None:
            raise ConfigError(f"Step {invalid[0]} has {invalid[1]}.")
        return arrays


def _is_stacked(codec: JoinedActions, actions: Any) -> bool:
    """A tuple may also hold the steps, as `zip` gives them."""
    parts = len(codec.keys)
    if not (isinstance(codec.env_space, spaces.Tuple) and isinstance(actions, tuple)):
        return isinstance(actions, Mapping)
    if len(actions) == parts and all(type(x) is tuple and len(x) == parts for x in actions):
        raise ConfigError(
            f"{parts} tuples of {parts} may be steps or parts of actions. Give a list of the steps."
        )
    return len(actions) == parts


def _first_part(space: Any) -> Any:
    parts = getattr(space, "spaces", [space])
    return next(iter(parts.values() if isinstance(parts, Mapping) else parts))


def _numbers(name: str, values: Any) -> np.ndarray:
    try:
        array = np.asarray(values, np.float64)
    except (TypeError, ValueError) as error:
        raise ConfigError(f"The {name} are not numbers of one shape: {error}") from error
    if not (np.abs(array) <= np.finfo(np.float32).max).all():
        raise ConfigError(f"The {name} hold NaN or infinite values.")
    return array


class DemonstrationWriter:
    """Writes one's own episodes for training. Use it in a `with` block, or call `flush` last.

    Args:
        folder: Usually a `DiskTrajDataset`'s `protected_path`, which is never evicted from.
        observation_space, action_space: The env's own.
        clip_actions: Clip Box actions to the space. Otherwise those outside it are refused.
    """

    def __init__(
        self,
        folder: PathLike,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        env_name: str = "demonstrations",
        save_trajs_as: str = "traj",
        clip_actions: bool = False,
    ) -> None:
        self.env_name = env_name
        self._codec = EpisodeCodec(observation_space, action_space, clip_actions)
        self._writer = TrajectoryWriter(folder, save_trajs_as)
        require_writable(Path(folder))

    def add(self, observations: Any, actions: Any, rewards: Any, *, terminated: bool) -> None:
        """Check and store one episode. If it is refused, nothing of it is kept.

        Args:
            observations: The n+1 that `reset` and `step` returned: as a list, or stacked into an
                array or into the dict or tuple of arrays that a vector env gives. With only n, the
                last step is kept if it is terminal, and otherwise gives just its observation.
            actions: The n that `step` was given.
            rewards: The n that it returned.
            terminated: Its last `terminated` flag. Otherwise the episode counts as truncated.
        """
        if np.ndim(terminated):
            raise ConfigError("terminated is one flag, that of the episode's last step.")
        ends = {"terminated": bool(terminated), "truncated": not terminated}
        episode = self._codec.encode(observations, actions, rewards, env_name=self.env_name, **ends)
        self._writer.write([episode])

    def flush(self) -> None:
        self._writer.flush()

    def __enter__(self) -> "DemonstrationWriter":
        return self

    def __exit__(self, *_: object) -> None:
        self.flush()
