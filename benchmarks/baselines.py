"""What an oracle and random actions score, on the levels that the trained policies are scored on.

python benchmarks/baselines.py minihack
python benchmarks/baselines.py maze
python benchmarks/baselines.py wall
python benchmarks/baselines.py pusht
python benchmarks/baselines.py crafter
"""

import argparse
from collections.abc import Callable
from typing import Any

import gin
import gymnasium as gym
import numpy as np

from amago_like import load_config
from amago_like.envs.builtin.crafter_env import Crafter, crafter_score
from amago_like.envs.builtin.fog_maze import ExploringOracle, FogMaze
from amago_like.envs.builtin.minihack_envs import MiniHack
from amago_like.envs.builtin.pusht import PushT
from amago_like.envs.builtin.two_rooms import TwoRooms


def play(env: gym.Env, policy: Callable[[Any], Any], level: int) -> tuple[bool, int]:
    """Whether it won, and in how many steps."""
    (observation, _), steps = env.reset(seed=level), 0
    while (action := policy(observation)) is not None:
        observation, reward, terminated, truncated, _ = env.step(action)
        steps += 1
        if terminated or truncated:
            return terminated and float(reward) > 0, steps
    return False, steps


def at_random(actions: gym.Space) -> Callable[[Any], Any]:
    actions.seed(0)
    return lambda _: actions.sample()


def show(name: str, env: gym.Env, policy: Callable[[Any], Any], levels: range) -> None:
    wins, steps = np.mean([play(env, policy, level) for level in levels], 0)
    print(f"{name}: {wins:.0%} of {len(levels)} levels, {steps:.0f} steps", flush=True)


def minihack() -> None:
    load_config("dagger_minihack")
    for suite in ("id", "ood"):
        for env_id in gin.query_parameter(f"{suite}/minihack_tasks.env_ids"):
            with MiniHack(env_id) as env, gym.make(env_id) as native:
                show(f"{env_id}, oracle", env, ExploringOracle(env).act, range(100))
                # From the task's own actions, which are fewer.
                show(f"{env_id}, random", env, at_random(native.action_space), range(100))


def maze() -> None:
    show("oracle", env := FogMaze(), ExploringOracle(env).act, range(100))
    show("random", env, at_random(env.action_space), range(100))


def wall() -> None:
    for first, half in enumerate(["same room", "other room"]):
        show(f"random, {half}", env := TwoRooms(), at_random(env.action_space), range(first, 50, 2))


def pusht() -> None:
    with PushT() as env:
        show("random", env, at_random(env.action_space), range(50))


def crafter() -> None:
    env, returns, endings = Crafter(), [], []
    policy = at_random(env.action_space)
    for level in range(100):
        env.reset(seed=level)
        steps = [env.step(policy(None))]
        while not (steps[-1][2] or steps[-1][3]):
            steps.append(env.step(policy(None)))
        returns.append(sum(step[1] for step in steps))
        endings.append(steps[-1][4])
    rates = {
        f"Average {key.partition(' ')[2]}": np.mean([info[key] for info in endings])
        for key in endings[0]
    }
    print(f"random: a return of {np.mean(returns):.2f} on 100 levels", crafter_score(rates))


if __name__ == "__main__":
    tasks = {task.__name__: task for task in (minihack, maze, wall, pusht, crafter)}
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("task", choices=tasks)
    tasks[parser.parse_args().task]()
