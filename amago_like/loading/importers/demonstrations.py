"""Episodes in an env's own form, checked and stored as trajectories."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import spaces

from amago_like.errors import ConfigError, EnvError
from amago_like.loading.logged_actions import encode_actions, finite_numbers, space_as_text
from amago_like.loading.replay.writer import TrajectoryWriter
from amago_like.spaces import Arrays, ObservationCodec, action_codec
from amago_like.system.files import PathLike, require_writable
from amago_like.trajectory import Trajectory, build_rl2s

__all__ = ["DemonstrationWriter"]


class EpisodeCodec:
    """Checks episodes and encodes them. With `clip_actions`, it clips Box actions to the space."""

    def __init__(
        self, observation_space: spaces.Space, action_space: spaces.Space, clip_actions: bool
    ) -> None:
        self.observations = ObservationCodec(observation_space)
        self.actions = action_codec(action_space)
        self.clip_actions = clip_actions

    def encode(self, observations: Any, actions: Any, rewards: Any, **facts: Any) -> Trajectory:
        """Return one episode as a trajectory. `facts` are further fields of `Trajectory`."""
        stored = self.encode_actions(actions)
        rewards = finite_numbers("rewards", rewards)
        if rewards.shape not in ((len(stored),), (len(stored), 1)):
            raise ConfigError(
                f"{len(stored)} actions need {len(stored)} rewards, not the shape {rewards.shape}."
            )
        if self._count(observations) == len(stored):
            # The final observation is missing. The last one stands in for it, so that the last
            # action and its reward are kept.
            obs = self.encode_observations(observations, len(stored))
            obs = {key: np.concatenate([array, array[-1:]]) for key, array in obs.items()}
        else:
            obs = self.encode_observations(observations, len(stored) + 1)
        return Trajectory(obs, build_rl2s(rewards, stored), **facts)

    def _count(self, observations: Any) -> int:
        space = self.observations.env_space
        while isinstance(observations, Mapping) or (
            isinstance(observations, tuple) and isinstance(space, spaces.Tuple)
        ):
            parts = observations.values() if isinstance(observations, Mapping) else observations
            observations, space = next(iter(parts), ()), _first_part(space)
        return len(list(observations)) if np.iterable(observations) else 0

    def encode_actions(self, actions: Any) -> np.ndarray:
        return encode_actions(self.actions, actions, self.clip_actions)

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


def _first_part(space: Any) -> Any:
    parts = getattr(space, "spaces", [space])
    return next(iter(parts.values() if isinstance(parts, Mapping) else parts))


class DemonstrationWriter:
    """Writes one's own episodes for training. Use it in a `with` block, or call `flush` last.

    Args:
        folder: Usually a `DiskTrajDataset`'s `protected_path`, which is never evicted from.
        observation_space, action_space: Those that the episodes were played in. The files record
            the action space, so an env with other bounds gets the same actions in its own units.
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
        self._writer.action_space = space_as_text(self._codec.actions.env_space)
        require_writable(Path(folder))

    def add(self, observations: Any, actions: Any, rewards: Any, *, terminated: bool) -> None:
        """Check and store one episode. If it is refused, nothing of it is kept.

        Args:
            observations: The n+1 that `reset` and `step` returned: as a list, or stacked into an
                array or into the dict or tuple of arrays that a vector env gives. With only n, the
                last of them also stands in for the final observation.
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
