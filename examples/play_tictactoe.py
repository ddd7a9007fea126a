"""Play tic-tac-toe against a trained agent: play_tictactoe.py RUN [--second]

Train it with: amago-like train --env pettingzoo.classic.tictactoe_v3:env --max-minutes 2
"""

import argparse

from pettingzoo.classic import tictactoe_v3

import amago_like


def show(observation):
    """Print the board as its observer sees it, with the numbers of the free squares."""
    cells = observation["observation"].reshape(9, 2)
    marks = ["X" if own else "O" if other else str(n) for n, (own, other) in enumerate(cells, 1)]
    print("\n".join(" ".join(marks[row : row + 3]) for row in (0, 3, 6)))


def ask(observation):
    free = [str(n) for n, legal in enumerate(observation["action_mask"], 1) if legal]
    while (answer := input("You are X. Your square: ").strip()) not in free:
        print(f"Choose one of {', '.join(free)}.")
    return int(answer) - 1


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("run", help="a run folder, or an export")
parser.add_argument("--second", action="store_true", help="let the agent begin")
flags = parser.parse_args()

policy, env = amago_like.load_policy(flags.run), tictactoe_v3.env()
env.reset()
you = env.possible_agents[flags.second]
for seat in env.agent_iter():
    observation, reward, terminated, truncated, _ = env.last()
    if seat == you:
        show(observation)
    if terminated or truncated:
        if seat == you:
            print("You win." if reward > 0 else "You lose." if reward < 0 else "It is a draw.")
        env.step(None)
    else:
        env.step(ask(observation) if seat == you else policy.act(observation, reward, seat=seat))
