"""One env of the old `gym` API, or of any mixture of the two, as Gymnasium's API has it."""

import inspect
import reprlib
from collections.abc import Mapping
from typing import Any, NoReturn

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from amago_like.envs.wrappers.forwarding import ForwardingWrapper, layers_of
from amago_like.errors import ConfigError

__all__: list[str] = []

_RESET_ARGUMENTS = frozenset({"seed", "options"})
_SCALARS = frozenset({bool, int, float, *(np.dtype(code).type for code in "?bhilqBHILQefd")})


class GymnasiumApi(ForwardingWrapper):
    """Converts what is old about an env, and refuses a step that cannot be learned from."""

    def __init__(self, env: Any) -> None:
        super().__init__(env)
        self.observation_space = _converted(env.observation_space)
        self.action_space = _converted(env.action_space)
        for name in ("spec", "metadata", "render_mode"):  # `gym.Env` has its own, so none forwards
            setattr(self, name, getattr(env, name, getattr(self, name)))
        # Gymnasium's wrappers and ours fail on an old env, so it is converted beneath them too.
        lowest = None
        for layer in layers_of(env):
            known = type(layer).__module__.startswith(("gymnasium.", "amago_like."))
            if not (known and isinstance(layer, gym.Wrapper)):
                break
            lowest = layer
        if lowest is not None and _reset_arguments(lowest.env) != _RESET_ARGUMENTS:
            lowest.env = GymnasiumApi(lowest.env)
        self._takes = _reset_arguments(env)

    @property
    def np_random(self) -> np.random.Generator:
        return self.env.np_random

    @np_random.setter
    def np_random(self, generator: np.random.Generator) -> None:
        self.env.np_random = generator

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[Any, Any]:
        if seed is not None and "seed" not in self._takes:
            if callable(getattr(self.env, "seed", None)):
                self.env.seed(seed)
            elif isinstance(self.unwrapped, gym.Env):
                gym.Env.reset(self.unwrapped, seed=seed)
        given = {"seed": seed, "options": options}
        result = self.env.reset(**{name: given[name] for name in self._takes})
        if not self._has_info(result):
            return result, {}
        return result[0], result[1] if isinstance(result[1], Mapping) else {}

    def _has_info(self, result: Any) -> bool:
        """An observation may be a pair too."""
        if not (isinstance(result, tuple) and len(result) == 2):
            return False
        if not (isinstance(space := self.observation_space, spaces.Tuple) and len(space) == 2):
            return space.shape != (2,) or not np.isscalar(result[0])
        if isinstance(space[1], spaces.Dict) and isinstance(result[1], Mapping):
            return result[1].keys() != space[1].keys()
        return result[1] is None or isinstance(result[1], Mapping)

    def step(self, action: Any) -> tuple[Any, Any, Any, Any, Any]:
        try:
            result = self.env.step(action)
        except ValueError as error:
            if "(expected 5, got 4)" not in str(error):
                raise
            raise ConfigError(
                f"A wrapper of {type(self.unwrapped).__name__} got the old gym API's four values "
                "from step(). Return five, or give the env without wrappers, as module:Class."
            ) from error
        if not isinstance(result, tuple | list) or len(result) not in (4, 5):
            refuse_step(self, result)
        if len(result) == 4:
            observation, reward, done, info = result
            cut_short = isinstance(info, Mapping) and bool(info.get("TimeLimit.truncated"))
            result = observation, reward, *((False, done) if cut_short else (done, False)), info
        observation, reward, terminated, truncated, info = result
        usual = type(reward) in _SCALARS and type(terminated) in _SCALARS
        if not (usual and type(truncated) in _SCALARS and type(info) is dict):
            if _problem_of(result, 1):
                refuse_step(self, result)
            return observation, reward, terminated, truncated, info or {}
        return observation, reward, terminated, truncated, info

    def render(self) -> Any:
        takes_mode = "mode" in inspect.signature(self.unwrapped.render).parameters
        is_old = takes_mode and self.render_mode is None and self._takes != _RESET_ARGUMENTS
        return self.env.render(mode="rgb_array") if is_old else self.env.render()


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
    is_empty = result[4] is None or (isinstance(result[4], list | tuple) and not result[4])
    if not (isinstance(result[4], Mapping) or is_empty):
        return f"a {type(result[4]).__name__} as info, which must be a dict"
    return None


def _reset_arguments(env: Any) -> frozenset[str]:
    """Which of Gymnasium's its `reset` takes. A wrapper with `**kwargs` passes them on."""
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


def _converted(space: Any) -> Any:
    """A space of the old package is told by name, since importing that warns."""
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
        return spaces.Dict([(key, _converted(part)) for key, part in space.spaces.items()])
    return spaces.Tuple(map(_converted, space.spaces)) if "Tuple" in kinds else space
