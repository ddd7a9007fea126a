"""Tiny envs whose right answers are known. Worker processes and gin files import them too."""

import os
import time

import gin
import gymnasium as gym
import numpy as np
from gymnasium import spaces

from amago_like.envs import AMAGO_ENV_LOG_PREFIX


@gin.configurable
class Counter(gym.Env):
    """Observes (tag, episode, step) and pays the step's number. Lengths repeat in a cycle."""

    observation_space = spaces.Box(0, 1e6, (3,), np.float32)
    action_space = spaces.Discrete(3)

    def __init__(self, lengths=(3, 5, 8), tag=0, truncate=False):
        self.lengths, self.tag, self.truncate, self.episode = lengths, tag, truncate, -1

    def observe(self):
        return np.array([self.tag, self.episode, self.t], np.float32)

    def reset(self, *, seed=None, options=None):
        self.episode, self.t = self.episode + 1, 0
        return self.observe(), {}

    def step(self, action):
        self.t += 1
        end = self.t == self.lengths[self.episode % len(self.lengths)]
        info = {f"{AMAGO_ENV_LOG_PREFIX} Length": self.t} if end else {}
        return self.observe(), float(self.t), end and not self.truncate, end and self.truncate, info


@gin.configurable
class Noise(gym.Env):
    """Seeded random observations and lengths, so that no two episodes are alike."""

    def __init__(self, observation_space=None, action_space=None, longest=9, step_seconds=0.0):
        vector = spaces.Box(-1, 1, (4,), np.float32)
        self.observation_space = vector if observation_space is None else observation_space
        self.action_space = action_space or spaces.Discrete(3)
        self.longest, self.step_seconds = longest, step_seconds

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observation_space.seed(int(self.np_random.integers(2**31)))
        self.left = self.np_random.integers(2, self.longest + 1)
        return self.observation_space.sample(), {}

    def step(self, action):
        assert self.action_space.contains(action), action
        if self.step_seconds:
            time.sleep(self.step_seconds)
        self.left -= 1
        return self.observation_space.sample(), self.np_random.normal(), self.left == 0, False, {}


@gin.configurable
class Recall(gym.Env):
    """Shows a bit, hides it for `delay` steps, then pays 1 for repeating it. Guessing earns 0.5."""

    observation_space = spaces.Discrete(4)

    def __init__(self, delay=2, action_space=None):
        self.delay, self.action_space = delay, action_space or spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cue, self.t = int(self.np_random.integers(2)), 0
        return self.cue, {}

    def step(self, action):
        self.t += 1
        if self.t <= self.delay:
            return 3 if self.t == self.delay else 2, 0.0, False, False, {}
        return 2, float((np.ravel(action)[-1] > 0) == self.cue), True, False, {}


@gin.configurable
class Faulty(Counter):
    """Goes wrong in the constructor, or at its `at`-th step."""

    def __init__(self, fault, at=7):
        if fault == "constructor":
            raise OSError("no simulator licence")
        super().__init__()
        self.fault, self.steps_left = fault, at

    def step(self, action):
        observation, reward, *rest = super().step(action)
        self.steps_left -= 1
        if self.steps_left == 0:
            if self.fault == "raise":
                raise ArithmeticError("the physics blew up")
            if self.fault == "exit":
                os._exit(17)
            if self.fault == "sleep":
                time.sleep(600)
            if self.fault == "observation":
                observation[1] = np.nan
            if self.fault == "reward":
                reward = np.inf
        return observation, reward, *rest


@gin.configurable
def tagged_counter(tag=0, env_type=Noise):
    return env_type(tag=tag)


gym.register("Unsupported-v0", lambda: Noise(spaces.Sequence(spaces.Discrete(2))))
