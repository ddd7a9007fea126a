"""Envs that ship with the library, and adapters for other packages.

Importing this package registers them with gin. An optional dependency is imported only when an
env that needs it is built.
"""

from amago_like.envs.builtin import (
    ale_retro,
    babyai,
    dmc,
    fog_maze,
    gymnax_envs,
    half_cheetah_v4_vel,
    mazerunner,
    metaworld_ml,
    minigrid_envs,
    minihack_envs,
    pendulum_data,
    point,
    popgym_envs,
    pusht,
    recall,
    tmaze,
    toy_gym,
    two_rooms,
)

__all__ = [
    "ale_retro",
    "babyai",
    "dmc",
    "fog_maze",
    "gymnax_envs",
    "half_cheetah_v4_vel",
    "mazerunner",
    "metaworld_ml",
    "minigrid_envs",
    "minihack_envs",
    "pendulum_data",
    "point",
    "popgym_envs",
    "pusht",
    "recall",
    "tmaze",
    "toy_gym",
    "two_rooms",
]
