"""Stable-Baselines3 at its defaults: python suite_peer.py ppo|sac|lstm ENV SECONDS SEED

It trains for that many CPU seconds on one thread, and prints the mean of 30 greedy episodes.
"""

import json
import sys
import time

import gymnasium as gym
import torch
from sb3_contrib import RecurrentPPO
from stable_baselines3 import PPO, SAC
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy

from amago_like.envs.makers import make_by_id

# The algorithm, its policy, its envs, and settings. PPO's default of 2,048 steps is over 8 envs.
PEERS = {
    "ppo": (PPO, "MlpPolicy", 8, {"n_steps": 256}),
    "sac": (SAC, "MlpPolicy", 1, {}),
    "lstm": (RecurrentPPO, "MlpLstmPolicy", 8, {}),
}


def flat(env_id: str) -> gym.Env:
    env = make_by_id(env_id)
    if env_id.startswith("MiniGrid"):  # its mission is text, which the peer cannot read
        env = gym.wrappers.FilterObservation(env, ["image"])
    return gym.wrappers.FlattenObservation(env)


def main(peer: str, env_id: str, seconds: float, seed: int) -> None:
    torch.set_num_threads(1)
    algorithm, policy, count, settings = PEERS[peer]
    envs = make_vec_env(lambda: flat(env_id), count, seed)
    model, end = algorithm(policy, envs, seed=seed, **settings), time.process_time() + seconds
    model.learn(10**9, lambda *_: time.process_time() < end)
    score, _ = evaluate_policy(model, make_vec_env(lambda: flat(env_id), 10, seed + 1000), 30)
    print(json.dumps({"score": float(score), "total_frames": model.num_timesteps}))


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], float(sys.argv[3]), int(sys.argv[4]))
