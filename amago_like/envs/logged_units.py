"""Lets a policy that was trained on logs alone act in an env whose Box has other bounds."""

import functools
from collections.abc import Sequence
from typing import Any

import gymnasium as gym
import numpy as np

from amago_like.envs.makers import EnvMaker, build_env
from amago_like.envs.wrappers.base import AMAGOEnv, ForwardingWrapper
from amago_like.spaces import action_codec
from amago_like.spaces.actions import ActionCodec
from amago_like.spaces.description import same_space

__all__: list[str] = []


class _SameAmounts(ForwardingWrapper):
    """Converts the policy's actions to those that mean the same amounts within the env's bounds."""

    def __init__(self, env: Any, trained: ActionCodec, own: ActionCodec) -> None:
        super().__init__(env)
        self._trained, self._own = trained, own

    def step(self, action: Any) -> Any:
        amounts = self._trained.to_env(np.asarray(action).reshape(-1, self._trained.width))
        return self.env.step(self._own.from_env(amounts).reshape(np.shape(action)))


def acting_within(makers: Sequence[EnvMaker], action_space: gym.Space) -> list[EnvMaker]:
    """Return makers of envs that show this action space, and clip actions to their own bounds.

    An env whose actions differ in more than their bounds is left as it is.
    """
    return [functools.partial(_build_within, maker, action_space) for maker in makers]


def _build_within(maker: EnvMaker, action_space: gym.Space) -> ForwardingWrapper:
    env = build_env(maker)
    inner: Any = env
    while not isinstance(inner, AMAGOEnv):
        inner = inner.env
    own, trained = inner.action_codec, action_codec(action_space)
    if not same_space(own.env_space, action_space) and same_space(own.space, trained.space):
        inner.env, inner.action_codec = _SameAmounts(inner.env, trained, own), trained
    return env
