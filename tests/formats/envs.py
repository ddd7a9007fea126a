"""The envs that the stored runs of `auto` were trained in. They must never change."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces


class Dial(gym.Env):
    """Turn a dial towards zero. The observation tells everything, so no memory is needed."""

    observation_space = spaces.Box(-20, 20, (1,))

    def __init__(self, continuous=False):
        self.action_space = spaces.Box(-1, 1, (1,)) if continuous else spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps, self.angle = 0, self.np_random.uniform(-3, 3)
        return self.observe()

    def observe(self):
        return np.float32([self.angle]), {}

    def turn(self, action):
        return float(action[0]) if np.ndim(action) else int(action) - 1

    def step(self, action):
        self.steps += 1
        self.angle += self.turn(action)
        observation, info = self.observe()
        return observation, -abs(self.angle), False, self.steps == 6, info


class DarkDial(Dial):
    """The dial shows only at the first step, so its angle must be remembered."""

    def observe(self):
        return np.float32([self.angle * (self.steps == 0)]), {}


class Boxes(gym.Env):
    """Each of 8 boxes pays the same whenever it is opened in an episode, and nothing shows it."""

    observation_space, action_space = spaces.Box(0, 8, (1,)), spaces.Discrete(8)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps, self.prizes = 0, self.np_random.normal(size=8)
        return np.float32([0]), {}

    def step(self, action):
        self.steps += 1
        return np.float32([self.steps]), self.prizes[action], self.steps == 8, False, {}


class Market(Dial):
    """Version 2 hid its `log_price` from the agent, and ignored the mask in its `info`."""

    observation_space = spaces.Dict(angle=Dial.observation_space, log_price=spaces.Box(-9, 9, (1,)))

    def observe(self):
        observation = {"angle": np.float32([self.angle]), "log_price": np.float32([self.steps])}
        return observation, {"action_mask": np.int8([0, 1, 1])}


class Orders(Dial):
    """Version 2 kept its unbounded actions within [0, 10]."""

    def __init__(self):
        self.action_space = spaces.Box(0, np.inf, (1,))

    def turn(self, action):
        return float(np.tanh(action[0] - 4))
