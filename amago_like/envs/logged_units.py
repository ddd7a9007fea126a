"""Lets a policy that was trained on logs alone act in an env with other bounds or more choices."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import gymnasium as gym
import numpy as np

from amago_like.envs.makers import EnvMaker, build_env
from amago_like.envs.wrappers.base import AMAGOEnv, ForwardingWrapper
from amago_like.spaces import action_codec
from amago_like.spaces.actions import ActionCodec
from amago_like.spaces.description import includes, same_space


class _SameAmounts(ForwardingWrapper):
    """Converts the policy's actions to those that mean the same amounts within the env's bounds."""

    def __init__(self, env: Any, trained: ActionCodec, own: ActionCodec) -> None:
        super().__init__(env)
        self._trained, self._own = trained, own
        self.action_space = trained.space

    def step(self, action: Any) -> Any:
        amounts = self._trained.to_env(np.asarray(action).reshape(-1, self._trained.width))
        return self.env.step(self._own.from_env(amounts).reshape(np.shape(action)))


def acting_within(
    makers: Sequence[EnvMaker], action_space: gym.Space, may_have_more_choices: bool = True
) -> list[EnvMaker]:
    """Return makers of envs that show this action space, and clip actions to their own bounds.

    An env whose actions differ in more than their bounds is left as it is.

    Args:
        may_have_more_choices: Also accept an env with discrete actions that the policy lacks.
    """
    return [_BuilderWithin(maker, action_space, may_have_more_choices) for maker in makers]


@dataclass(eq=False)
class _BuilderWithin:
    maker: EnvMaker
    action_space: gym.Space
    may_have_more_choices: bool

    def __call__(self) -> ForwardingWrapper:
        env = build_env(self.maker)
        layers: list[Any] = [env]
        while not isinstance(layers[-1], AMAGOEnv):
            layers.append(layers[-1].env)
        inner = layers[-1]
        own, trained = inner.action_codec, action_codec(self.action_space)
        fits = same_space(own.space, trained.space)
        if self.may_have_more_choices and not inner.is_masked:  # a mask may forbid all the others
            fits |= includes(own.env_space, self.action_space)
        if fits and not same_space(own.env_space, self.action_space):
            inner.env, inner.action_codec = _SameAmounts(inner.env, trained, own), trained
            inner.action_size = trained.size
            for layer in layers:
                layer.action_space = trained.space
        return env
