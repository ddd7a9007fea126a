"""Kuhn poker, and fixed players for the games of games.py."""

import functools
import itertools
import random
from collections.abc import Callable
from typing import Any

import numpy as np
from gymnasium import spaces
from pettingzoo import AECEnv

PASS, BET = 0, 1
Bets = tuple[int, ...]
Strategy = Callable[[int, Bets], float]  # from a card and the bets so far, to the chance of betting


def kuhn_payoff(cards: tuple[int, ...], bets: Bets) -> int | None:
    """Return what the first player wins, or None if the hand goes on."""
    showdown = 1 if cards[0] > cards[1] else -1
    if bets[-2:] == (BET, BET):
        return 2 * showdown
    if bets[-2:] == (BET, PASS):
        return 1 if len(bets) == 2 else -1
    return showdown if bets == (PASS, PASS) else None


def kuhn_observation(card: int, bets: Bets) -> np.ndarray:
    seen = np.zeros(9, np.float32)
    seen[[card, *(3 + 2 * turn + bet for turn, bet in enumerate(bets))]] = 1
    return seen


class Kuhn(AECEnv):
    """Poker with three cards and one bet (Kuhn, 1950). A player sees its card and the bets."""

    metadata = {"name": "kuhn"}
    possible_agents = ["first", "second"]
    _observations, _actions = spaces.Box(0, 1, (9,)), spaces.Discrete(2)

    def observation_space(self, agent: str) -> spaces.Space:
        return self._observations

    def action_space(self, agent: str) -> spaces.Space:
        return self._actions

    def reset(self, seed: int | None = None, options: dict | None = None) -> None:
        if seed is not None or not hasattr(self, "rng"):
            self.rng = random.Random(seed)
        self.cards, self.bets = tuple(self.rng.sample(range(3), 2)), ()
        self.agents, self.agent_selection = list(self.possible_agents), "first"
        self.rewards = dict.fromkeys(self.agents, 0)
        self._cumulative_rewards = dict.fromkeys(self.agents, 0)
        self.terminations = dict.fromkeys(self.agents, False)
        self.truncations = dict.fromkeys(self.agents, False)
        self.infos = {one: {} for one in self.agents}

    def observe(self, agent: str) -> np.ndarray:
        return kuhn_observation(self.cards[agent == "second"], self.bets)

    def step(self, action: Any) -> None:
        if self.terminations[self.agent_selection]:
            return self._was_dead_step(action)
        self.bets += (int(action),)
        self.agent_selection = self.possible_agents[len(self.bets) % 2]
        payoff = kuhn_payoff(self.cards, self.bets)
        if payoff is not None:
            self.rewards = {"first": payoff, "second": -payoff}
            self.terminations = dict.fromkeys(self.agents, True)
            self._accumulate_rewards()


def exploitability(strategy: Strategy) -> float:
    """Return what a best response wins a hand against a strategy, averaged over both seats."""

    def value(seat: int, card: int, bets: Bets, chances: dict[int, float]) -> float:
        """`chances` are those of each card of the rival's, together with its bets so far."""
        deals = {other: (card, other) if seat == 0 else (other, card) for other in chances}
        payoffs = {other: kuhn_payoff(cards, bets) for other, cards in deals.items()}
        if None not in payoffs.values():
            return (1 - 2 * seat) * sum(chances[other] * payoffs[other] for other in chances)
        if len(bets) % 2 == seat:
            return max(value(seat, card, (*bets, move), chances) for move in (PASS, BET))
        betting = {other: chance * strategy(other, bets) for other, chance in chances.items()}
        passing = {other: chances[other] - betting[other] for other in chances}
        return value(seat, card, (*bets, BET), betting) + value(seat, card, (*bets, PASS), passing)

    cases = itertools.product(range(2), range(3))
    rest = {card: {other: 1 / 6 for other in range(3) if other != card} for card in range(3)}
    return sum(value(seat, card, (), rest[card]) for seat, card in cases) / 2


class Habits:
    """Plays rock-paper-scissors by one habit for a whole match. It sees its rival's last move."""

    def reset(self) -> None:
        self.habit, self.shift, self.round = random.randrange(3), random.randrange(3), 0

    def act(self, rivals_last: Any) -> int:
        self.round += 1
        always, cycling, answering = 0, self.round, int(rivals_last)
        return ((always, cycling, answering)[self.habit] + self.shift) % 3


def _has_line(marks: np.ndarray, length: int) -> bool:
    padded = np.pad(marks, length)
    return any(
        np.all([np.roll(padded, (k * down, k * right), (0, 1)) for k in range(length)], 0).any()
        for down, right in ((0, 1), (1, 0), (1, 1), (1, -1))
    )


@functools.cache
def _values_of_moves(own: frozenset[int], other: frozenset[int]) -> dict[int, int]:
    values = {}
    for cell in set(range(9)) - own - other:
        wins = _has_line(np.isin(np.arange(9), [*own, cell]).reshape(3, 3), 3)
        replies = {} if wins else _values_of_moves(other, own | {cell})
        values[cell] = 1 if wins else -max(replies.values(), default=0)
    return values


def _any_best(values: dict[int, int]) -> int:
    return random.choice([move for move, value in values.items() if value == max(values.values())])


def perfect_tictactoe(seen: dict[str, np.ndarray]) -> int:
    planes = seen["observation"].reshape(9, 2).T
    return _any_best(_values_of_moves(*(frozenset(np.flatnonzero(p).tolist()) for p in planes)))


def search_of_depth_two(seen: dict[str, np.ndarray]) -> int:
    """In Connect Four: win if it can, and else leave the rival no winning reply if it can."""

    def drops(own: np.ndarray, other: np.ndarray) -> dict[int, np.ndarray]:
        heights, after = (own | other).sum(0), {}
        for column in np.flatnonzero(heights < 6).tolist():
            after[column] = own.copy()
            after[column][5 - heights[column], column] = True
        return after

    own, other = np.moveaxis(seen["observation"].astype(bool), -1, 0)
    values = {}
    for column, mine in drops(own, other).items():
        loses = any(_has_line(reply, 4) for reply in drops(other, mine).values())
        values[column] = 1 if _has_line(mine, 4) else -int(loses)
    return _any_best(values)


def spread_out(seen: np.ndarray) -> int:
    """In simple_spread: head for its landmark under the best assignment of the three agents."""
    velocity, landmarks = seen[:2], seen[4:10].reshape(3, 2)
    agents = np.vstack([np.zeros(2), seen[10:14].reshape(2, 2)])
    orders = map(list, itertools.permutations(range(3)))
    order = min(orders, key=lambda one: np.linalg.norm(landmarks[one] - agents, axis=1).sum())
    wanted = landmarks[order[0]] - 0.3 * velocity
    axis = int(np.abs(wanted).argmax())
    return 0 if abs(wanted[axis]) < 0.03 else 1 + 2 * axis + int(wanted[axis] > 0)
