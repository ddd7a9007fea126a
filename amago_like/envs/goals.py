"""Finds the goal interface of an env."""

import inspect
from contextlib import ExitStack

from gymnasium import spaces

from amago_like.envs.makers import EnvMaker, build_env
from amago_like.envs.wrappers.forwarding import envs_within
from amago_like.errors import warn
from amago_like.loading.goals import ACHIEVED, DESIRED, GoalEnv
from amago_like.system.seeding import borrowed_globals


def has_goals(observation_space: spaces.Dict) -> bool:
    """Return whether a flat space has an achieved goal that could stand in for the desired one."""
    achieved, desired = (observation_space.spaces.get(key) for key in (ACHIEVED, DESIRED))
    return achieved is not None and desired is not None and achieved.shape == desired.shape


def open_judge(maker: EnvMaker, cleanup: ExitStack) -> GoalEnv | None:
    """Build one more env, and return its methods for judging goals, if it has them.

    The envs that collect may be in other processes, where the learner cannot ask them.
    """
    try:
        env = build_env(maker)
    except Exception as error:  # noqa: BLE001  (a simulator may allow only one copy)
        warn(f"Goals are not relabeled, since no further copy of the env can be built ({error!r}).")
        return None
    cleanup.callback(env.close)
    for layer in envs_within(env):
        if callable(inspect.getattr_static(layer, "compute_reward", None)):
            with borrowed_globals(0):
                env.reset(seed=0)  # which may set what the methods read
            return GoalEnv(layer.compute_reward, getattr(layer, "compute_terminated", None))
    return None
