"""Train on your own env with the default recipe, then act with the saved policy.

python examples/custom_env.py
"""

import sys

import gymnasium as gym

import amago_like
from amago_like.envs import AMAGO_ENV_LOG_PREFIX


class Password(gym.Env):
    """Shows a digit once, and asks for it ten steps later."""

    HIDDEN, ASKING = 10, 11
    observation_space = gym.spaces.Discrete(12)
    action_space = gym.spaces.Discrete(10)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.digit, self.time = self.np_random.integers(10), 0
        return self.digit, {}

    def step(self, action):
        self.time += 1
        if self.time <= 10:
            return self.ASKING if self.time == 10 else self.HIDDEN, 0.0, False, False, {}
        info = {f"{AMAGO_ENV_LOG_PREFIX} Error": abs(action - self.digit)}
        return self.HIDDEN, float(action == self.digit), True, False, info


if __name__ == "__main__":
    amago_like.load_config("popgym", bindings=sys.argv[1:])
    with amago_like.Experiment(make_train_env=Password, target_score=0.99) as experiment:
        experiment.learn()

    env, policy = Password(), amago_like.load_policy(experiment.folder.path)
    (observation, _), reward, done = env.reset(), 0.0, False
    while not done:
        action = policy.act(observation, reward)
        observation, reward, done, _, _ = env.step(action)
    print(f"The password was {env.digit}, and the agent said {action}.")
