"""The base of the library's own wrappers."""

from collections.abc import Iterator
from typing import Any

import gymnasium as gym


class ForwardingWrapper(gym.Env):
    """Passes unknown attributes down the chain of wrappers, as Gymnasium did before 1.0."""

    is_open, claimed_at = True, 0  # see `ownership.claim`

    def __init__(self, env: Any) -> None:
        self.env = env
        self.observation_space = env.observation_space
        self.action_space = env.action_space

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "env":
            raise AttributeError(name)
        if isinstance(getattr(type(self), name, None), property):
            # The property raised AttributeError: show that one, not a missing attribute.
            return object.__getattribute__(self, name)
        inner = self.env
        while not hasattr(inner, name) and isinstance(inner, gym.Wrapper):
            inner = inner.env
        return getattr(inner, name)

    @property
    def unwrapped(self) -> Any:
        return getattr(self.env, "unwrapped", self.env)

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> Any:
        return self.env.reset(seed=seed, options=options)

    def step(self, action: Any) -> Any:
        return self.env.step(action)

    def render(self) -> Any:
        return self.env.render()

    def close(self) -> None:
        self.is_open = False
        if hasattr(self.env, "close"):
            self.env.close()


def layers_of(env: Any) -> Iterator[Any]:
    """Yield the env and whatever it wraps, from the outside in."""
    seen: set[int] = set()
    while env is not None and id(env) not in seen:
        yield env
        seen.add(id(env))
        env = getattr(env, "__dict__", {}).get("env")


def envs_within(env: Any) -> Iterator[Any]:
    """Yield the env and every env inside it, under any attribute, or in a list of members."""
    seen, waiting = {id(env)}, [env]
    while waiting:
        yield (outer := waiting.pop())
        for value in getattr(outer, "__dict__", {}).values():
            if type(value) is dict:
                value = list(value.values())
            holds_envs = type(value) in (list, tuple) and value and _is_env(value[0])
            for inner in value if holds_envs else [value]:
                if id(inner) not in seen and _is_env(inner):
                    seen.add(id(inner))
                    waiting.append(inner)


def _is_env(value: object) -> bool:
    return hasattr(type(value), "step") and hasattr(type(value), "reset")
