"""Measures the path from a rule's logs to a policy. Each result is printed as a line of JSON.

python benchmarks/logs.py estimates    estimates from noisy logs, against the true returns
python benchmarks/logs.py narrow       the same from logs with no noise, which cannot tell
python benchmarks/logs.py online       the press: from 1,000 noisy shifts, and then in the env
"""

import argparse
import json
import statistics
import tempfile
import time
from pathlib import Path

import torch
from plants import RULES, run_press

import amago_like

EPISODES = {"plants:Press": 1000, "suite_envs:Inventory": 100, "Pendulum-v1": 200}
NOISE, FIRST_EPISODES = 0.2, 100
TRAINING_RETURN = "train-rollout/Average Total Return (Across All Env Names)"


def show(**row: object) -> None:
    print(json.dumps(row), flush=True)


def estimates(folder: Path, env: str, seeds: list[int], noise: float) -> None:
    rules = RULES[env] if noise else RULES[env][1:3]
    truths = [amago_like.evaluate(rule, env, episodes=EPISODES[env])["score"] for rule in rules]
    for seed in seeds:
        logs, scores = folder / str(seed), []
        amago_like.record(RULES[env][0], logs, env, episodes=EPISODES[env], noise=noise, seed=seed)
        for number, (rule, truth) in enumerate(zip(rules, truths, strict=True)):
            start = time.monotonic()
            found = amago_like.evaluate(rule, data=logs, settings={"seed": seed})
            kept = {name: found[name] for name in ("score", "interval", "logged_score", "reason")}
            seconds = round(time.monotonic() - start)
            show(env=env, noise=noise, seed=seed, rule=number, truth=truth, **kept, seconds=seconds)
            scores.append(found["score"])
        if noise:
            show(env=env, seed=seed, correlation=statistics.correlation(truths, scores))


def online(folder: Path, seed: int, minutes: float) -> None:
    env, start = "plants:Press", time.monotonic()
    logs = amago_like.record(run_press, folder / "logs", env, episodes=1000, noise=NOISE, seed=seed)
    settings = {"verbose": False, "keep_checkpoints": None, "ckpt_interval": 63}
    run = amago_like.train(
        env,
        data=logs,
        collect=True,
        seed=seed,
        max_minutes=minutes,
        run_dir=folder / "run",
        settings=settings,
    )
    seconds = round(time.monotonic() - start)
    returns = [row[TRAINING_RETURN] for row in run.history if TRAINING_RETURN in row]
    first = statistics.fmean(returns[: -(-FIRST_EPISODES // 32)])  # a row has 32 episodes
    offline = run.evaluate(1000, checkpoint=63, against="random")
    share = (first - offline["against"]["score"]) / offline["difference"]
    final = run.evaluate(1000, against=run_press)
    kept = {name: final[name] for name in ("score", "difference", "difference_interval")}
    show(seed=seed, offline=offline["score"], first=first, share=share, **kept, seconds=seconds)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("what", choices=["estimates", "narrow", "online"])
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--envs", nargs="+", choices=EPISODES, default=list(EPISODES))
    parser.add_argument("--minutes", type=float, default=2.8, help="of each online run")
    flags = parser.parse_args()
    torch.set_num_threads(1)
    for case in flags.seeds if flags.what == "online" else flags.envs:
        with tempfile.TemporaryDirectory() as folder:
            if flags.what == "online":
                online(Path(folder), case, flags.minutes)
            else:
                estimates(Path(folder), case, flags.seeds, NOISE * (flags.what == "estimates"))


if __name__ == "__main__":
    main()
