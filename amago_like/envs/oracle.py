"""Policies that are the user's own code: experts to imitate, and rules to compare with."""

import copy
import functools
import inspect
import os
import pkgutil
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Literal

import gymnasium
import numpy as np

from amago_like.envs.wrappers.base import ForwardingWrapper
from amago_like.errors import ConfigError, EnvError
from amago_like.hindsight import Timestep
from amago_like.settings.config_files import make_importable
from amago_like.spaces.actions import ActionCodec
from amago_like.system.files import PathLike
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
        """Prepare for a new episode. It is called after each reset of the env."""

    @abstractmethod
    def act(self, observation: Any) -> Any:
        """Return the action for `env.step`, or None to give up on the episode.

        It is queried once per step. When it labels the learner's states, the executed action may
        be another.
        """

    def won(self, reward: float, terminated: bool, info: dict) -> bool:
        """Return whether an episode that ended with this step was a success."""
        return terminated and reward > 0

    def __str__(self) -> str:
        return f"{type(self).__name__}.act"


# A subclass of `Oracle`, or a function or method from an observation to an action. Text names
# one as "module:name".
Expert = type[Oracle] | Callable[..., Any] | str


class _Instance:
    """Acts as a new instance of a class. A copy is another one, with its own random numbers."""

    def __init__(self, cls: type) -> None:
        self._cls, instance = cls, cls()
        self._act = getattr(instance, "act", instance)
        self.reset = getattr(instance, "reset", None)
        if not callable(self._act):
            raise ConfigError(f"{cls.__name__} needs a method act(observation) to be a policy.")

    def __call__(self, observation: Any) -> Any:
        return self._act(observation)

    def __deepcopy__(self, memo: object) -> "_Instance":
        return _Instance(self._cls)

    def __repr__(self) -> str:
        return self._cls.__name__


def find_expert(given: Expert) -> Callable[..., Any]:
    """Import an expert that is named. A plain class gives one that acts by its `act`."""
    # `engine.checkpoints.opening` knows code in someone else's run by this form.
    if isinstance(given, str) and not re.fullmatch(r"[\w.]+:[A-Za-z_][\w.]*", given):
        raise ConfigError(f"{given!r} is neither a run nor a function, as in module:function.")
    try:
        found = pkgutil.resolve_name(given) if isinstance(given, str) else given
    except (AttributeError, ImportError, ValueError) as error:
        raise ConfigError(f"Cannot find the policy '{given}': {error}") from error
    if isinstance(found, type) and not issubclass(found, Oracle):
        return _Instance(found)
    if not callable(found):
        raise ConfigError(f"{given!r} is no function from an observation to an action.")
    return found


Rule = Callable[..., Any]
GivenPolicy = PathLike | Rule
FoundPolicy = Path | Rule | Literal["random"]


def find_policy(given: GivenPolicy) -> FoundPolicy:
    """Return what a command's POLICY names: a run or an export, a function, or "random"."""
    if given == "random":
        return "random"
    if isinstance(given, os.PathLike):
        return Path(given).expanduser()
    if isinstance(given, str) and (":" not in given or os.path.exists(given)):
        return Path(given).expanduser()
    make_importable(Path.cwd())
    rule = find_expert(given)
    if isinstance(rule, type):
        raise ConfigError(f"{rule.__name__} reads its env. Give a function of the observation.")
    return rule


class FunctionOracle(Oracle):
    """An expert that is a function or a method. It does not say which episodes are successes."""

    def __init__(self, env: Any, function: Callable[..., Any]) -> None:
        super().__init__(env)
        self._name = getattr(function, "__qualname__", repr(function))
        self._owner: object = None
        self._takes_observation = True
        if _is_method_of(type(env), function):
            # It reads the state of its env, which must be the env that is being labelled.
            self._function = getattr(env, function.__name__)
            self._takes_observation = bool(inspect.signature(self._function).parameters)
        else:
            # An object may remember, as a PID controller does, so each env has a copy of it.
            try:
                self._function = copy.deepcopy(function)
            except (TypeError, RuntimeError) as error:
                raise ConfigError(
                    f"{self._name} belongs to an object that cannot be copied ({error}). If one "
                    "object can serve every env, give a plain function that calls it."
                ) from error
            self._owner = _owner_of(self._function)
        if isinstance(self._owner, gymnasium.Env):
            raise ConfigError(
                f"The expert {self._name} would read another env than the {type(env).__name__} "
                "that it labels. Make it a subclass of Oracle, which has that env as self.env."
            )

    def reset(self) -> None:
        reset_owner = getattr(self._owner, "reset", None)
        if callable(reset_owner):
            reset_owner()

    def act(self, observation: Any) -> Any:
        return self._function(observation) if self._takes_observation else self._function()

    def __str__(self) -> str:
        return self._name


def _owner_of(function: Callable[..., Any]) -> object:
    """Return the object of a bound method. Any other callable is its own."""
    if isinstance(function, functools.partial):
        return _owner_of(function.func)
    return getattr(function, "__self__", function)


def _is_method_of(cls: type, function: Callable[..., Any]) -> bool:
    unbound = getattr(function, "__func__", function)
    return inspect.isfunction(unbound) and getattr(cls, unbound.__name__, None) is unbound


def make_oracle(expert: Expert, env: Any) -> Oracle:
    """Build the oracle of one unwrapped env."""
    expert = find_expert(expert) if isinstance(expert, str) else expert
    maker = expert.func if isinstance(expert, functools.partial) else expert
    if not isinstance(maker, type):
        return FunctionOracle(env, expert)
    if not issubclass(maker, Oracle):
        raise ConfigError(
            f"oracle_type is the class {maker.__name__}, which is no subclass of Oracle. Make it "
            f"one, or give a method of an instance, such as {maker.__name__}().act."
        )
    return expert(env)


def ask(oracle: Oracle, amago_env: ForwardingWrapper, latest: Timestep) -> np.ndarray | None:
    """Return the oracle's action in policy form, or None if it gives up."""
    if (action := oracle.act(amago_env.as_the_env_gave(latest))) is None:
        return None
    return checked_action(oracle, action, amago_env.action_codec)


def plain_choice(action: Any, codec: ActionCodec) -> Any:
    """Return a Discrete action as an int, where it is a comparison's result or a tiny array."""
    is_one = isinstance(action, np.ndarray | np.generic) and action.size == 1
    if is_one and isinstance(codec.env_space, gymnasium.spaces.Discrete):
        return int(action.item()) if action.dtype.kind in "biu" else action
    return action


def checked_action(oracle: Oracle, action: Any, codec: ActionCodec) -> np.ndarray:
    """Return an oracle's action in policy form, as (1, width), or refuse one that does not fit."""
    action = plain_choice(action, codec)
    if not codec.accepts(action):
        raise EnvError(f"{oracle} gave {action!r}, which is not in {codec.env_space}.")
    return codec.from_env(action)


def as_trajectory(episode: Sequence[Timestep], env_name: str) -> Trajectory:
    """Join one env's timesteps from a reset on. Unless they terminate, they count as truncated."""
    first, *later = episode
    obs = {key: np.concatenate([step.obs[key] for step in episode]) for key in first.obs}
    rewards = np.concatenate([step.reward for step in later])
    rl2s = build_rl2s(rewards, np.concatenate([step.prev_action for step in later]))
    if not all(np.isfinite(array).all() for array in (rl2s, *obs.values())):
        raise EnvError(f"{env_name} returned a NaN or infinite value. That episode was not saved.")
    terminated = bool(later[-1].terminal[0])
    return Trajectory(obs, rl2s, terminated, not terminated, env_name=env_name)
