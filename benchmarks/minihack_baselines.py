"""The oracle's and a random policy's wins, on the levels that `dagger_minihack` is scored on.

python benchmarks/minihack_baselines.py [LEVELS]
"""

import sys
from collections.abc import Callable
from typing import Any

import gin
import gymnasium as gym
import numpy as np

from amago_like import load_config
from amago_like.envs import AMAGO_ENV_LOG_PREFIX
from amago_like.envs.builtin.fog_maze import ExploringOracle
from amago_like.envs.builtin.minihack_envs import MiniHack


def play(env: MiniHack, policy: Callable[[Any], Any], level: int) -> tuple[bool, int]:
    """Whether it won, and in how many steps."""
    (observation, _), steps = env.reset(seed=level), 0
    while (action := policy(observation)) is not None:
        observation, _, terminated, truncated, info = env.step(action)
        steps += 1
        if terminated or truncated:
            return info[f"{AMAGO_ENV_LOG_PREFIX} Success"], steps
    return False, steps


def main(levels: int = 100) -> None:
    load_config("dagger_minihack")
    print("| Env | Oracle (steps) | Random (steps) |\n|---|---|---|")
    for suite in ("id", "ood"):
        for env_id in gin.query_parameter(f"{suite}/minihack_tasks.env_ids"):
            with MiniHack(env_id) as env, gym.make(env_id) as native:
                native.action_space.seed(0)  # the task's own actions, which are fewer
                policies = (ExploringOracle(env).act, lambda _: native.action_space.sample())
                means = [np.mean([play(env, p, n) for n in range(levels)], 0) for p in policies]
            cells = " | ".join(f"{wins:.0%} ({steps:.0f})" for wins, steps in means)
            print(f"| {env_id} | {cells} |", flush=True)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
