"""A Minari dataset of mostly random Pendulum-v1 play, for trying offline training."""

import fcntl
import shutil
import warnings
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np

from amago_like.errors import import_extra
from amago_like.settings import Fraction, Size, configurable

__all__ = ["pendulum_dataset", "swing_up"]

_MAX_TORQUE = 2.0
_GRAVITY = 15.0  # angular acceleration of the level rod, in radians per second squared
_CATCH_COSINE = 0.85


def swing_up(observation: np.ndarray) -> np.ndarray:
    """Swing up by energy control, with PD control near the top (Åström and Furuta, 2000)."""
    cosine, sine, speed = observation
    if cosine > _CATCH_COSINE:
        torque = -10 * np.arctan2(sine, cosine) - 2 * speed
    else:
        missing_energy = _GRAVITY * (1 - cosine) - speed**2 / 2
        torque = missing_energy * np.copysign(1, speed)
    return np.array([torque], np.float32).clip(-_MAX_TORQUE, _MAX_TORQUE)


@configurable("envs.builtin.pendulum_data")
def pendulum_dataset(episodes: Size = 500, good_share: Fraction = 0.2) -> str:
    """Return the dataset's id, after recording it into Minari's local folder if it is not there.

    Args:
        episodes: Size of the dataset, in episodes of 200 steps.
        good_share: Fraction of episodes by the expert `swing_up`; the rest act at random.
    """
    minari, good = import_extra("minari", "offline"), round(episodes * good_share)
    dataset_id = f"amago_like/pendulum-{good}-good-of-{episodes}-v0"
    root: Path = minari.storage.get_dataset_path()
    with open(root / ".amago_like.lock", "w") as lock:
        fcntl.lockf(lock, fcntl.LOCK_EX)  # every rank comes here at once
        finished = root / dataset_id / "finished"
        if not finished.exists():
            if finished.parent.exists():  # a recording that was cut off
                shutil.rmtree(finished.parent)
            _record(minari.DataCollector(gym.make("Pendulum-v1")), dataset_id, episodes, good)
            finished.touch()
    return dataset_id


def _record(env: Any, dataset_id: str, episodes: int, good: int) -> None:
    with env:
        env.action_space.seed(0)
        for episode in range(episodes):
            (observation, _), over = env.reset(seed=episode), False
            while not over:
                action = swing_up(observation) if episode < good else env.action_space.sample()
                observation, _, _, over, _ = env.step(action)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "`.*` is set to None")  # an author, a permalink...
            env.create_dataset(dataset_id, algorithm_name="energy control, and random actions")
