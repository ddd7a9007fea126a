"""A peer at its defaults: python suite_peer.py PEER ENV TARGET SECONDS SEED

It trains until 30 greedy episodes reach the target, or the seconds are up. They count from the
start of the process, and leave out its evaluations. It prints the last score and the seconds.
The peers named sbx-* need `pip install sbx-rl tfp-nightly`.
"""

import importlib
import json
import sys
import time

import gymnasium as gym
import psutil
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy

from amago_like.envs.makers import make_by_id

# The algorithm, its policy, its envs, and settings. PPO's default of 2,048 steps is over 8 envs.
PEERS = {
    "ppo": ("stable_baselines3.PPO", "MlpPolicy", 8, {"n_steps": 256}),
    "sac": ("stable_baselines3.SAC", "MlpPolicy", 1, {}),
    "lstm": ("sb3_contrib.RecurrentPPO", "MlpLstmPolicy", 8, {}),
    "sbx-ppo": ("sbx.PPO", "MlpPolicy", 8, {"n_steps": 256}),
    "sbx-sac": ("sbx.SAC", "MlpPolicy", 1, {}),
}
SECONDS_BETWEEN_LOOKS = 5


def flat(env_id: str) -> gym.Env:
    env = make_by_id(env_id)
    if env_id.startswith("MiniGrid"):  # its mission is text, which the peer cannot read
        env = gym.wrappers.FilterObservation(env, ["image"])
    return gym.wrappers.FlattenObservation(env)


def main(peer: str, env_id: str, target: float, limit: float, seed: int) -> None:
    path, policy, count, settings = PEERS[peer]
    module, _, name = path.partition(".")
    envs = make_vec_env(lambda: flat(env_id), count, seed)
    model = getattr(importlib.import_module(module), name)(policy, envs, seed=seed, **settings)
    val_envs = make_vec_env(lambda: flat(env_id), 10, seed + 1000)
    origin, next_look, result = psutil.Process().create_time(), 0.0, {}

    def goes_on(*_: object) -> bool:
        nonlocal origin, next_look
        seconds = time.time() - origin
        if seconds < min(next_look, limit):
            return True
        score, _ = evaluate_policy(model, val_envs, 10)
        if score >= target or seconds >= limit:
            score, _ = evaluate_policy(model, val_envs, 30)
        result.update(score=float(score), wall_seconds=round(seconds, 1))
        origin = time.time() - seconds
        next_look = seconds + max(SECONDS_BETWEEN_LOOKS, seconds / 10)
        return score < target and seconds < limit

    model.learn(10**9, goes_on)
    print(json.dumps(result | {"total_frames": model.num_timesteps}))


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], float(sys.argv[3]), float(sys.argv[4]), int(sys.argv[5]))
