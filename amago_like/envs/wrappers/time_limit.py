"""Reads the time limit that an env declares."""

from numbers import Integral
from typing import Any

from amago_like.envs.wrappers.forwarding import layers_of


def declared_time_limit(env: Any) -> int | None:
    """Return a number of steps by which every episode has ended, or None if the env names none."""
    layers = list(layers_of(env))
    members = getattr(layers[-1], "envs", None)  # of a vector env
    if isinstance(members, list) and members:
        layers += layers_of(members[0])
    limits, attempts = [], 1
    for layer in layers:
        for holder in (layer, getattr(layer, "spec", None)):
            limits.append(getattr(holder, "max_episode_steps", None))
            limits.append(getattr(holder, "_max_episode_steps", None))
        if isinstance(k_episodes := getattr(layer, "k_episodes", None), Integral):
            attempts = int(k_episodes)
    steps = max((int(limit) for limit in limits if isinstance(limit, Integral)), default=0)
    if attempts > 1 and steps:
        return attempts * (steps + 1)  # a step may lie between two attempts
    return steps or None
