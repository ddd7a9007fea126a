"""The expert policy for imitation learning."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np

from amago_like.envs.wrappers.base import ForwardingWrapper
from amago_like.errors import EnvError
from amago_like.hindsight import Timestep
from amago_like.trajectory import Trajectory, build_rl2s

__all__ = ["Oracle"]


class Oracle(ABC):
    """An expert policy for one env, which may read privileged state from it.

    Args:
        env: The unwrapped Gymnasium env, kept as the attribute `env`. The library passes it.
    """

    def __init__(self, env: Any) -> None:
        self.env = env

    def reset(self) -> None:  # noqa: B027
        """Runs after each reset of the env."""

    @abstractmethod
    def act(self, observation: Any) -> Any:
        """The action for `env.step`, or None to give up on the episode.

        It is queried once per step. When it labels the learner's states, the executed action may
        be another.
        """

    def won(self, reward: float, terminated: bool, info: dict) -> bool:
        """Whether an episode that ended with this step was a success."""
        return terminated and reward > 0


def ask(oracle: Oracle, amago_env: ForwardingWrapper, latest: Timestep) -> np.ndarray | None:
    """The oracle's action in policy form."""
    if (action := oracle.act(amago_env.as_the_env_gave(latest))) is None:
        return None
    if not (codec := amago_env.action_codec).accepts(action):
        name = type(oracle).__name__
        raise EnvError(f"{name}.act gave {action!r}, which is not in {codec.env_space}.")
    return codec.from_env(action)


def as_trajectory(episode: Sequence[Timestep], env_name: str) -> Trajectory:
    """Of one env's timesteps from its reset on. Unless it terminated, it counts as truncated."""
    first, *later = episode
    obs = {key: np.concatenate([step.obs[key] for step in episode]) for key in first.obs}
    rewards = np.concatenate([step.reward for step in later])
    rl2s = build_rl2s(rewards, np.concatenate([step.prev_action for step in later]))
    if not all(np.isfinite(array).all() for array in (rl2s, *obs.values())):
        raise EnvError(f"{env_name} returned a NaN or infinite value. That episode was not saved.")
    terminated = bool(later[-1].terminal[0])
    return Trajectory(obs, rl2s, terminated, not terminated, env_name=env_name)
