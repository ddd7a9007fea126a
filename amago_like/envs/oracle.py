"""The expert that imitation learns from."""

from abc import ABC, abstractmethod
from typing import Any

__all__ = ["Oracle"]


class Oracle(ABC):
    """Knows what to do in one env. It lives beside that env, and may read anything from it.

    Attributes:
        env: The Gymnasium env, without its wrappers.
    """

    def __init__(self, env: Any) -> None:
        self.env = env

    def reset(self) -> None:  # noqa: B027
        """Runs after each reset of the env."""

    @abstractmethod
    def act(self, observation: Any) -> Any:
        """The action for `env.step`, or None to give up on the episode.

        It is asked once at each step. When it labels a learner's states, the action that is then
        taken may be another.
        """

    def won(self, reward: float, terminated: bool, info: dict) -> bool:
        """Whether an episode that ended with this step was a success."""
        return terminated and reward > 0
