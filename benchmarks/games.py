"""Trains on games with `--env` alone, and prints a line of JSON for each run.

    python benchmarks/games.py [GAME ...] [--seeds 0 1]

Other flags go to `train`. A run has one thread. The rock-paper-scissors runs name their opponent.
"""

import argparse
import json
import random
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from game_envs import (
    BET,
    PASS,
    Bets,
    Kuhn,
    exploitability,
    kuhn_observation,
    perfect_tictactoe,
    search_of_depth_two,
    spread_out,
)
from suite import output_of

import amago_like

RPS = ["--env", "pettingzoo.classic.rps_v2:env", "--opponent", "game_envs:Habits"]
NO_MEMORY = "Experiment.traj_encoder_type = @IdentityTrajEncoder"
GAMES = {
    "tictactoe": (2, ["--env", "pettingzoo.classic.tictactoe_v3:env"]),
    "connect-four": (5, ["--env", "pettingzoo.classic.connect_four_v3:env"]),
    "kuhn": (3, ["--env", "game_envs:Kuhn"]),
    "rps": (1, RPS),
    "rps-no-memory": (1, [*RPS, "--bind", NO_MEMORY]),
    "spread": (5, ["--env", "mpe2.simple_spread_v3:parallel_env"]),
}
RIVALS = {"tictactoe": (perfect_tictactoe, 500), "connect-four": (search_of_depth_two, 200)}
DRAWS = 1000  # of an action, to measure its chance


def kuhn_strategy(run: amago_like.Run) -> dict[tuple[int, Bets], float]:
    """Return the chance that the policy bets, in each situation."""
    chances, policy = {}, run.policy(num_envs=DRAWS)
    for card in range(3):
        for bets in [(), (PASS,), (BET,), (PASS, BET)]:
            seat = Kuhn.possible_agents[len(bets) % 2]
            policy.reset()
            if len(bets) == 2:  # it remembers its own pass
                policy.act(np.tile(kuhn_observation(card, ()), (DRAWS, 1)), seat=[seat] * DRAWS)
                policy._rl2[:, 1:] = np.eye(2)[PASS]
            seen = np.tile(kuhn_observation(card, bets), (DRAWS, 1))
            chances[card, bets] = float(policy.act(seen, seat=[seat] * DRAWS).mean())
    return chances


def measure(game: str, run: amago_like.Run) -> dict[str, object]:
    env = GAMES[game][1][1]
    if game in RIVALS:
        (rival, games), kept = RIVALS[game], ("wins", "draws", "losses")
        results = {"random": run.evaluate(1000, env=env)}
        results[rival.__name__] = run.evaluate(games, env=env, opponent=rival)
        return {name: [round(own[key], 3) for key in kept] for name, own in results.items()}
    if game == "kuhn":
        chances = kuhn_strategy(run)
        return {"exploitability": exploitability(lambda *situation: chances[situation])}
    if game == "spread":
        players = {"ours": run, "random": "random", "scripted": spread_out}
        return {name: amago_like.evaluate(one, env)["score"] for name, one in players.items()}
    return {"interval": run.summary["interval"]}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("games", nargs="*", metavar="GAME", help=f"of: {', '.join(GAMES)}")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1])
    parser.add_argument("--folder", type=Path, help="keep the runs here")
    flags, train_flags = parser.parse_known_args()
    torch.set_num_threads(1)
    for game in flags.games or GAMES:
        for seed in flags.seeds:
            minutes, arguments = GAMES[game]
            with tempfile.TemporaryDirectory() as scratch:
                folder, start = Path(flags.folder or scratch, f"{game}-{seed}"), time.monotonic()
                limits = ("--max-minutes", minutes, "--seed", seed, "--run-dir", folder)
                output_of("-m", "amago_like", "train", *arguments, *limits, *train_flags)
                row = {"game": game, "seed": seed, "seconds": round(time.monotonic() - start)}
                run = amago_like.Run(folder)
                kept = ("score", "total_frames", "gradient_steps", "sampled_actions")
                random.seed(seed)
                row |= {name: run.summary[name] for name in kept} | measure(game, run)
            print(json.dumps(row), flush=True)


if __name__ == "__main__":
    main()
