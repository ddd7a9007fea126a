"""Finds the goal interface of an env."""

from typing import Any

from gymnasium import spaces

from amago_like.envs.wrappers.forwarding import layers_of
from amago_like.loading.goals import ACHIEVED, DESIRED, GoalEnv

__all__: list[str] = []


def has_goals(observation_space: spaces.Dict) -> bool:
    """Whether a flat observation space has an achieved goal that could stand in for the desired."""
    achieved, desired = (observation_space.spaces.get(key) for key in (ACHIEVED, DESIRED))
    return achieved is not None and desired is not None and achieved.shape == desired.shape


def goal_interface(env: Any) -> GoalEnv | None:
    """Return the env's methods for judging goals, from whichever of its layers has them."""
    for layer in layers_of(env):
        if callable(getattr(type(layer), "compute_reward", None)):
            return GoalEnv(layer.compute_reward, getattr(layer, "compute_terminated", None))
    return None
