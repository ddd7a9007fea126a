"""Finds wrappers that normalise by running statistics, which no saved policy would hold."""

import inspect
from collections.abc import Iterator
from typing import Any

from gymnasium.vector import AsyncVectorEnv

from amago_like.envs.wrappers.forwarding import envs_within
from amago_like.errors import ConfigError, warn

# The names that Gymnasium, the old gym, Stable-Baselines3 and Tianshou give to their statistics,
# and to the switches that freeze them.
_STATISTICS = {
    "obs_rms": "NormalizeObservation",
    "return_rms": "NormalizeReward",
    "ret_rms": "NormalizeReward",
}
_SWITCHES = ("_update_running_mean", "update_running_mean", "training", "update_obs_rms")
_OF_METAWORLD = "NormalizeRewardsExponential"


def check_normalizers(env: Any, allowed: bool) -> None:
    """Refuse an env that has a running normaliser at any depth, unless that is `allowed`."""
    names = sorted({name for inner in envs_within(env) for name in _running_in(inner)})
    if not names:
        return
    problem = (
        f"The env is wrapped in {' and '.join(names)}, whose running statistics differ from one "
        "env to the next and are not saved with the policy, so its scores are not the task's."
    )
    if not allowed:
        raise ConfigError(
            f"{problem} Remove that: the agent normalises observations and returns itself. "
            "Frozen statistics (update_running_mean = False) and fixed scaling are fine."
        )
    warn(f"{problem} Train a new run without that.")


def _running_in(env: Any) -> Iterator[str]:
    if isinstance(env, AsyncVectorEnv):
        yield from _running_in_workers(env)
    elif type(env).__name__ == _OF_METAWORLD or _updates_statistics(env):
        yield type(env).__name__


def _updates_statistics(env: Any) -> bool:
    own = getattr(env, "__dict__", {})
    if all(own.get(name) is None for name in _STATISTICS):
        return False
    if not all(own.get(switch, True) for switch in _SWITCHES):
        return False
    if not (own.get("norm_obs", True) or own.get("norm_reward", True)):
        return False
    # A wrapper of the user's own may only apply statistics that it was given.
    methods = (one for cls in type(env).__mro__ for one in vars(cls).values())
    names = (method.__code__.co_names for method in methods if inspect.isfunction(method))
    return any("update" in used and _STATISTICS.keys() & set(used) for used in names)


def _running_in_workers(env: AsyncVectorEnv) -> Iterator[str]:
    """Step a vector env once to see whether the statistics in its worker processes move."""
    found = [name for name in _STATISTICS if all(env.call("has_wrapper_attr", name))]
    if not found:
        return

    def counts(name: str) -> list[Any]:
        return [getattr(one, "count", None) for one in env.get_attr(name)]

    before = {name: counts(name) for name in found}
    env.reset(seed=0)
    env.step(env.action_space.sample())
    yield from (_STATISTICS[name] for name in found if counts(name) != before[name])
