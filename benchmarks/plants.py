"""A press that wears out unseen, and hand-written rules for it and for two other tasks."""

from functools import partial

import gymnasium as gym
import numpy as np

FAST, SLOW, SERVICE = range(3)
Observation = dict[str, np.ndarray]


class Press(gym.Env):
    """Run fast, run slowly or stop for service, for a shift of 60 steps.

    Wear and its rate are hidden, and a worn press breaks down. The operator sees a noisy vibration
    sensor and the product's price.
    """

    observation_space = gym.spaces.Dict(
        vibration=gym.spaces.Box(-5, 20, (1,)), price=gym.spaces.Box(0, 200, (1,))
    )
    action_space = gym.spaces.Discrete(3)

    def observe(self) -> Observation:
        vibration = 2 + 4 * self.wear + self.np_random.normal()
        return {"vibration": np.float32([vibration]), "price": np.float32([self.price])}

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple:
        super().reset(seed=seed)
        uniform = self.np_random.uniform
        self.wear, self.rate, self.price = uniform(0, 0.4), uniform(0.04, 0.12), uniform(30, 70)
        self.time = 0
        return self.observe(), {}

    def step(self, action: int) -> tuple:
        # Every step draws alike, so that two policies meet the same luck on a level.
        chance, load = self.np_random.random(), self.np_random.uniform(0.5, 1.5)
        output, strain = {FAST: (1, 1), SLOW: (0.55, 0.3), SERVICE: (0, 0)}[action]
        self.wear += strain * load * self.rate
        reward = output * self.price / 25
        if action == SERVICE:
            reward, self.wear = -4.0, 0.0
        elif chance * (1 + np.exp(12 * (1 - self.wear))) < 1:
            reward, self.wear = -30.0, 0.0
        drift = 0.15 * (50 - self.price) + self.np_random.normal(0, 12)
        self.price = min(150, max(5, self.price + drift))
        self.time += 1
        return self.observe(), float(reward), False, self.time == 60, {}


def run_press(seen: Observation, service_above: float = 4.6, slow_below: float = 35) -> int:
    if seen["vibration"][0] > service_above:
        return SERVICE
    return SLOW if seen["price"][0] < slow_below else FAST


def order_stock(seen: Observation, target: float = 60, gain: float = 0.2) -> np.ndarray:
    """Replace what was asked for, and make up a part of the gap to a target stock."""
    return np.clip(seen["demand_kg"] + gain * (target - seen["stock_kg"]), 0, 200)


def swing_up(seen: np.ndarray, strength: float = 2, grip: float = 10) -> np.ndarray:
    """Pump energy into Gymnasium's pendulum, and balance it once it is near the top."""
    cosine, sine, speed = seen
    if cosine > 0.8:
        torque = -grip * (sine + 0.2 * speed)
    else:
        energy = speed**2 / 30 + cosine - 1
        torque = -5 * energy * np.sign(speed)
    return np.float32([np.clip(torque, -strength, strength)])


# The first rule of each task is the one whose noisy play is logged.
RULES = {
    "plants:Press": [
        run_press,
        partial(run_press, service_above=3.4),
        partial(run_press, service_above=5.4),
        partial(run_press, service_above=6.4),
        partial(run_press, slow_below=70),
    ],
    "suite_envs:Inventory": [
        order_stock,
        partial(order_stock, target=0),
        partial(order_stock, target=150),
        partial(order_stock, target=300),
        partial(order_stock, gain=0.05),
    ],
    "Pendulum-v1": [
        swing_up,
        partial(swing_up, strength=1),
        partial(swing_up, strength=0.5),
        partial(swing_up, grip=4),
        partial(swing_up, grip=1),
    ],
}
