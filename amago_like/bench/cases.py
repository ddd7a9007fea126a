"""The cases of `amago-like bench`: the default recipe, AMAGO's architecture, and Dreamer's."""

from dataclasses import dataclass
from typing import Literal

from amago_like.errors import ConfigError
from amago_like.settings.checks import suggestion


@dataclass(frozen=True)
class Case:
    """One piece of work to time. The envs "discrete" and "continuous" cost nothing to step."""

    work: Literal["act", "collect", "update", "load"]
    env: Literal["CartPole-v1", "discrete", "continuous"]
    small: bool = True
    envs: int = 4
    steps: int = 260
    context: int = 128
    batch_size: int = 24
    env_mode: Literal["sync", "async"] = "sync"
    dreamer: str | None = None  # a `DreamerSize.preset`
    recipe: bool = False  # the networks, optimizer and batch of `auto`


CASES = {
    "recipe-update": Case("update", "discrete", envs=32, recipe=True),
    "recipe-act": Case("act", "discrete", envs=32, steps=128, recipe=True),
    "collect-small": Case("collect", "CartPole-v1", envs=32, steps=150),
    "collect-small-async": Case("collect", "CartPole-v1", envs=32, steps=100, env_mode="async"),
    "collect-default": Case("collect", "CartPole-v1", small=False, envs=12, steps=150),
    "update-default": Case("update", "discrete", small=False),
    "update-default-ragged": Case("update", "CartPole-v1", small=False),
    "update-small": Case("update", "discrete"),
    "update-small-continuous": Case("update", "continuous"),
    "load": Case("load", "discrete", envs=32, steps=1300),
    **{
        f"context-{n}": Case("update", "discrete", envs=2, steps=n, context=n, batch_size=2)
        for n in (512, 1024, 2048, 4096, 8192)
    },
    "dreamer-cpu": Case("update", "discrete", context=15, batch_size=16, dreamer="cpu"),
    "dreamer-1M": Case("update", "discrete", context=63, batch_size=16, dreamer="1M"),
}


def cases_named(prefixes: list[str]) -> list[str]:
    """Return the names that start with one of `prefixes`, or all names if none is given."""
    for prefix in prefixes:
        if not any(name.startswith(prefix) for name in CASES):
            raise ConfigError(f"No case is called '{prefix}'.{suggestion(prefix, CASES)}")
    return [name for name in CASES if name.startswith(tuple(prefixes or [""]))]
