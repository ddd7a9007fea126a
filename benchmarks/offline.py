"""Learns from logs of a rule for the inventory task, with `auto` and by plain cloning.

    python benchmarks/offline.py

The expert logs are 100 episodes of the best base-stock rule. In the mixed logs, each episode has
its own stock level, from far too low to far too high, and noisy orders. Other flags go to `train`.
"""

import argparse
import json
import statistics
import tempfile
from pathlib import Path

import numpy as np
from suite import output_of
from suite_envs import Inventory

from amago_like.loading import DemonstrationWriter, DiskTrajDataset

BEST_DAYS, LOGS = 4.4, ("expert", "mixed")
METHODS = {
    "auto": [],
    "cloning": [
        *("Agent.fake_filter = True", "Agent.online_coeff = 0", "Agent.offline_coeff = 1"),
        *("Agent.entropy_coeff = 0", "Experiment.max_seq_len = 32"),
    ],
}


def record(folder: Path, mixed: bool) -> float:
    """Orders up to some days of smoothed demand. Returns the logs' mean return."""
    env, rng, returns = Inventory(), np.random.default_rng(0), []
    place = DiskTrajDataset(folder, "logs").protected_path
    with DemonstrationWriter(place, env.observation_space, env.action_space) as writer:
        for level in range(1000, 1100):
            days, noise = (rng.uniform(2.5, 7.5), 15) if mixed else (BEST_DAYS, 0)
            seen, orders, rewards, demand = [env.reset(seed=level)[0]], [50.0] * 3, [], 50.0
            for _ in range(300):
                demand += 0.3 * (seen[-1]["demand_kg"][0] - demand)
                wanted = days * demand - seen[-1]["stock_kg"][0] - sum(orders[-3:])
                orders.append(float(np.clip(wanted + rng.normal(0, noise), 0, 200)))
                observation, reward, *_ = env.step(np.float32(orders[-1:]))
                seen.append(observation)
                rewards.append(reward)
            writer.add(seen, np.float32(orders[3:])[:, None], rewards, terminated=False)
            returns.append(sum(rewards))
    return statistics.fmean(returns)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=list(METHODS))
    parser.add_argument("--logs", nargs="+", choices=LOGS, default=LOGS)
    flags, train_flags = parser.parse_known_args()
    for logs in flags.logs:
        with tempfile.TemporaryDirectory() as folder:
            print(f"{logs} logs: {record(Path(folder), logs == 'mixed'):.0f}", flush=True)
            offline = [
                *("Experiment.dataset = @DiskTrajDataset()", "DiskTrajDataset.dset_name = 'logs'"),
                f"DiskTrajDataset.dset_root = {folder!r}",
                *("Experiment.train_timesteps_per_epoch = 0", "Experiment.val_interval = None"),
                *("Experiment.budget = '2800 updates'", "Evaluator.max_time_share = None"),
            ]
            for method in flags.methods:
                for seed in flags.seeds:
                    run = Path(folder, f"{method}-{seed}")
                    output_of(
                        *("-m", "amago_like", "train", "--env", "suite_envs:Inventory"),
                        *("--seed", seed, "--run-dir", run),
                        *(f"--bind={line}" for line in offline + METHODS[method]),
                        *train_flags,
                    )
                    score = json.loads((run / "summary.json").read_text())["score"]
                    print(f"  {method}, seed {seed}: {score:.0f}", flush=True)


if __name__ == "__main__":
    main()
