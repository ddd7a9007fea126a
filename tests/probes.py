"""Tiny envs whose right answers are known. Worker processes and gin files import them too."""

import os
import time

import gin
import gymnasium as gym
import numpy as np
from gymnasium import spaces

from amago_like.envs import AMAGO_ENV_LOG_PREFIX, Oracle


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

    def answer(self, action):
        return np.ravel(action["answer"] if isinstance(action, dict) else action)[-1]

    def step(self, action):
        self.t += 1
        if self.t <= self.delay:
            return 3 if self.t == self.delay else 2, 0.0, False, False, {}
        return 2, float((self.answer(action) > 0) == self.cue), True, False, {}


class Endless(gym.Env):
    """Pays 1 a step and shows nothing, so only the kind of ending tells on the value."""

    observation_space, action_space = spaces.Discrete(1), spaces.Discrete(2)

    def __init__(self, terminated, truncated):
        self.flags = terminated, truncated

    def reset(self, *, seed=None, options=None):
        self.t = 0
        return 0, {}

    def step(self, action):
        self.t += 1
        return 0, 1.0, *(flag and self.t == 8 for flag in self.flags), {}


class MaskedRecall(gym.Env):
    """Recall in which two copies of each answer exist, and one of each is legal at a time."""

    action_space = spaces.Discrete(4)

    def __init__(self, in_observation):
        self.inner, self.in_observation = Recall(), in_observation
        self.observation_space = self.inner.observation_space
        if in_observation:
            self.observation_space = spaces.Dict(
                cue=self.observation_space, action_mask=spaces.MultiBinary(4)
            )

    def show(self, cue, ended=False):
        self.mask = np.zeros(4, np.int8)
        self.mask[2 * self.inner.np_random.integers(2, size=2) + [0, 1]] = not ended
        if self.in_observation:
            return {"cue": cue, "action_mask": self.mask}, {}
        return cue, {"legal": self.mask}

    def reset(self, *, seed=None, options=None):
        return self.show(self.inner.reset(seed=seed)[0])

    def step(self, action):
        assert self.mask[action], "a masked action was taken"
        cue, reward, ended, *_ = self.inner.step(action % 2)
        observation, info = self.show(cue, ended)
        return observation, reward, False, ended, info  # truncated, so the last row is bootstrapped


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


@gin.configurable
class Corridor(gym.Env):
    """Walk right, to the end. The seed sets its length, from 2 to 6. Observes what is left."""

    observation_space, action_space = spaces.Box(0, 20, (1,), np.float32), spaces.Discrete(2)

    def __init__(self, limit=12):
        self.limit = limit

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.left, self.t = int(self.np_random.integers(2, 7)), 0
        return [self.left], {}

    def step(self, action):
        self.left, self.t = self.left - int(action), self.t + 1
        won = self.left == 0
        return [self.left], float(won), won, not won and self.t == self.limit, {}


@gin.configurable
class GoRight(Oracle):
    def act(self, observation):
        return 1


@gin.configurable
class RecallOracle(Oracle):
    def act(self, observation):
        return self.env.cue


@gin.configurable
class Slider(gym.Env):
    """A bar of light that the action moves. Its goal is three or more steps away."""

    action_space = spaces.Box(-2, 2, (1,), np.float32)
    observation_space = spaces.Dict(
        dict.fromkeys(["image", "goal"], spaces.Box(0, 255, (16, 16, 3), np.uint8))
    )

    def __init__(self, lengths=(12,), goals=True, steerable=True):
        self.lengths, self.goals, self.steerable = lengths, goals, steerable

    @staticmethod
    def picture(x):
        row = 255 * np.exp(-0.5 * ((np.arange(16) - x) / 2.5) ** 2)
        return np.broadcast_to(row[:, None], (16, 16, 3)).round().astype(np.uint8)

    def observe(self):
        return {"image": self.picture(self.x), "goal": self.picture(self.goal)}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.x, self.left = self.np_random.uniform(1, 15), self.np_random.choice(self.lengths)
        self.goal = self.x + (6 if self.x < 8 else -6)
        return self.observe(), {}

    def step(self, action):
        move = action[0] if self.steerable else self.np_random.uniform(-2, 2)
        self.x, self.left = np.clip(self.x + move, 0, 15), self.left - 1
        won = bool(self.goals and abs(self.x - self.goal) < 1)
        return self.observe(), float(won), won, not won and self.left == 0, {}
