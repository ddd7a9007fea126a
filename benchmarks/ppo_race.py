"""Seconds of collecting and training to a score: our PPO, then sb3-contrib's RecurrentPPO.

    python benchmarks/ppo_race.py

Both get one thread, and neither is charged for evaluation. Ours must confirm its score over 100
fresh episodes; RecurrentPPO has only to show it once, over 32.
"""

import argparse
import json
import os
import statistics
import time
from pathlib import Path

import gymnasium as gym
import torch
from sb3_contrib import RecurrentPPO
from scores import HERE, Run, train
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy

RACES = {
    "ppo_cartpole": ("CartPole-v1", 475),
    "ppo_popgym": ("popgym:popgym-RepeatPreviousEasy-v0", 0.95),
}
PEER_SETTINGS = {"n_steps": 128, "batch_size": 512, "n_epochs": 4, "learning_rate": 1e-3}
FRAMES_BETWEEN_EVALUATIONS = 8192
GIVE_UP_SECONDS = 300


def peer(env_id: str, target: float, seed: int) -> dict[str, float]:
    def make() -> gym.Env:
        return gym.wrappers.FlattenObservation(gym.make(env_id))

    envs, held_out = (make_vec_env(make, 16, first) for first in (seed, seed + 1000))
    network = {"lstm_hidden_size": 64}
    model = RecurrentPPO("MlpLstmPolicy", envs, seed=seed, policy_kwargs=network, **PEER_SETTINGS)
    seconds, score = 0.0, -float("inf")
    while score < target and seconds < GIVE_UP_SECONDS:
        start = time.perf_counter()
        model.learn(FRAMES_BETWEEN_EVALUATIONS, reset_num_timesteps=False)
        seconds += time.perf_counter() - start
        score = float(evaluate_policy(model, held_out, n_eval_episodes=32)[0])
    return {"score": score, "seconds": seconds, "total_frames": model.num_timesteps}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, default=Path("runs/benchmarks/ppo_race"))
    folder = parser.parse_args().folder
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)
    results = []
    for config, (env_id, target) in RACES.items():
        ours, theirs = [], []
        for seed in range(3):
            flags = (f"--config={config}", f"--target-score={target}", f"--seed={seed}")
            ours.append(train(Run(config, f"seed {seed}", (*flags, "--max-minutes=5")), folder))
            theirs.append({"row": f"RecurrentPPO on {env_id}", "column": f"seed {seed}"})
            theirs[-1] |= peer(env_id, target, seed)
            print(theirs[-1], flush=True)
        medians = [statistics.median(run["seconds"] for run in runs) for runs in (ours, theirs)]
        print(f"{config}: {medians[1] / medians[0]:.1f} times sooner, by the medians", flush=True)
        results += ours + theirs
    (HERE / "results").mkdir(exist_ok=True)
    (HERE / "results" / "ppo_race.jsonl").write_text("".join(json.dumps(r) + "\n" for r in results))


if __name__ == "__main__":
    main()
