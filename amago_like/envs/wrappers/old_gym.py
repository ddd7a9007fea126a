"""Gives an env of the old `gym` API that of Gymnasium, and checks what any env's step returns.

Shimmy's wrappers are not used. They need the old package, whose spaces the env must have, and a
`seed` method, which envs that were half ported to Gymnasium lack.
"""

import inspect
import reprlib
from collections.abc import Mapping
from typing import Any, NoReturn

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from amago_like.envs.wrappers.forwarding import ForwardingWrapper, layers_of
from amago_like.errors import ConfigError

Step = tuple[Any, Any, Any, Any, Any]
_RESET_ARGUMENTS = frozenset({"seed", "options"})
_SCALARS = frozenset({bool, int, float, *(np.dtype(code).type for code in "?bhilqBHILQefd")})


class GymnasiumApi(ForwardingWrapper):
    """Converts an env's spaces, `reset` and `step` where they are old."""

    def __init__(self, env: Any) -> None:
        super().__init__(env)
        self.observation_space = as_gymnasium_space(env.observation_space)
        self.action_space = as_gymnasium_space(env.action_space)
        for name in ("spec", "metadata", "render_mode"):  # `gym.Env` has its own, so none forwards
            setattr(self, name, getattr(env, name, getattr(self, name)))
        _convert_beneath_wrappers(env)
        self._reset_arguments = _reset_arguments(env)

    @property
    def np_random(self) -> np.random.Generator:
        return self.env.np_random

    @np_random.setter
    def np_random(self, generator: np.random.Generator) -> None:
        self.env.np_random = generator

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[Any, Any]:
        if seed is not None and "seed" not in self._reset_arguments:
            if callable(getattr(self.env, "seed", None)):
                self.env.seed(seed)
            elif isinstance(self.unwrapped, gym.Env):
                gym.Env.reset(self.unwrapped, seed=seed)
        given = {"seed": seed, "options": options}
        result = self.env.reset(**{name: given[name] for name in self._reset_arguments})
        if not self._has_info(result):
            return result, {}
        return result[0], result[1] if isinstance(result[1], Mapping) else {}

    def _has_info(self, result: Any) -> bool:
        """Tell (observation, info) from an observation that is itself a pair."""
        if not (isinstance(result, tuple) and len(result) == 2):
            return False
        space = self.observation_space
        if not (isinstance(space, spaces.Tuple) and len(space) == 2):
            return space.shape != (2,) or not np.isscalar(result[0])
        if isinstance(space[1], spaces.Dict) and isinstance(result[1], Mapping):
            return result[1].keys() != space[1].keys()
        return result[1] is None or isinstance(result[1], Mapping)

    def step(self, action: Any) -> Step:
        return checked_step(self, self.env.step(action))

    def render(self) -> Any:
        takes_mode = "mode" in inspect.signature(self.unwrapped.render).parameters
        if takes_mode and self.render_mode is None and self._reset_arguments != _RESET_ARGUMENTS:
            return self.env.render(mode="rgb_array")
        return self.env.render()


def _convert_beneath_wrappers(env: Any) -> None:
    """Gymnasium's wrappers and ours fail on an old env, so convert it below the lowest of them."""
    lowest = None
    for layer in layers_of(env):
        is_known = type(layer).__module__.startswith(("gymnasium.", "amago_like."))
        if not (is_known and isinstance(layer, gym.Wrapper)):
            break
        lowest = layer
    if lowest is not None and _reset_arguments(lowest.env) != _RESET_ARGUMENTS:
        lowest.env = GymnasiumApi(lowest.env)


def _reset_arguments(env: Any) -> frozenset[str]:
    """Return which of `seed` and `options` the env takes. A wrapper's `**kwargs` pass them on."""
    for layer in layers_of(env):
        try:
            parameters = inspect.signature(layer.reset).parameters
        except (AttributeError, ValueError):  # compiled code may have no signature
            break
        if not any(one.kind is one.VAR_KEYWORD for one in parameters.values()):
            return _RESET_ARGUMENTS.intersection(parameters)
        if "seed" in parameters:
            break
    return _RESET_ARGUMENTS


def checked_step(env: ForwardingWrapper, result: Any) -> Step:
    """Return what one env's `step` gave as Gymnasium's five values, or refuse it."""
    if not isinstance(result, tuple | list) or len(result) not in (4, 5):
        refuse_step(env, result)
    if len(result) == 4:
        observation, reward, done, info = result
        is_truncated = isinstance(info, Mapping) and bool(info.get("TimeLimit.truncated"))
        terminated, truncated = (False, done) if is_truncated else (done, False)
    else:
        observation, reward, terminated, truncated, info = result
    step = observation, reward, terminated, truncated, info
    are_scalars = type(reward) in _SCALARS and type(terminated) in _SCALARS
    if are_scalars and type(truncated) in _SCALARS and type(info) is dict:
        return step
    if _problem_of(step, rows=1):
        refuse_step(env, step)
    return observation, reward, terminated, truncated, info or {}


def explain_four_values(env: ForwardingWrapper, error: ValueError) -> None:
    """Raise a clearer error if a wrapper of Gymnasium's has failed to unpack an old step."""
    if "(expected 5, got 4)" in str(error):
        raise ConfigError(
            f"A wrapper of {type(env.unwrapped).__name__} got the old gym API's four values from "
            "step(). Return five, or give the env without wrappers, as module:Class."
        ) from error


def refuse_step(env: ForwardingWrapper, result: Any, rows: int = 1) -> NoReturn:
    problem = _problem_of(result, rows) or reprlib.repr(result[1:])
    raise ConfigError(
        f"step() of {type(env.unwrapped).__name__} must return (observation, reward, terminated, "
        f"truncated, info), but returned {problem}."
    )


def _problem_of(result: Any, rows: int) -> str | None:
    if not isinstance(result, tuple | list):
        return f"a {type(result).__name__}"
    if len(result) != 5:
        return f"{len(result)} values"
    for name, value in zip(("reward", "terminated", "truncated"), result[1:], strict=False):
        is_other = isinstance(value, Mapping | str) or (value is None and name == "reward")
        if is_other or np.asarray(value, object).size != rows:
            shown = " ".join(reprlib.repr(value).split())
            return f"{shown} as {name}, which must be one number for each env"
    info = result[4]
    is_empty = info is None or (isinstance(info, list | tuple) and not info)
    if not (isinstance(info, Mapping) or is_empty):
        return f"a {type(info).__name__} as info, which must be a dict"
    return None


def as_gymnasium_space(space: Any) -> Any:
    """Convert a space of the old package. It is told by name, since importing that warns."""
    kinds = {cls.__name__ for cls in type(space).__mro__ if cls.__module__.startswith("gym.")}
    if isinstance(space, spaces.Space):
        return space
    if "Box" in kinds:
        return spaces.Box(space.low, space.high, space.shape, space.dtype)
    if "Discrete" in kinds:
        return spaces.Discrete(space.n, start=getattr(space, "start", 0))
    if "MultiDiscrete" in kinds:
        return spaces.MultiDiscrete(space.nvec)
    if "MultiBinary" in kinds:
        return spaces.MultiBinary(space.n)
    if "Text" in kinds:
        return spaces.Text(space.max_length, min_length=space.min_length)
    if "Dict" in kinds:
        return spaces.Dict([(key, as_gymnasium_space(one)) for key, one in space.spaces.items()])
    if "Tuple" in kinds:
        return spaces.Tuple(map(as_gymnasium_space, space.spaces))
    return space
