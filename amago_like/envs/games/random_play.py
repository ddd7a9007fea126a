"""Finds out, from a few games of random moves, what PettingZoo's API does not declare."""

import copy
import hashlib
from collections import defaultdict
from typing import Any

import numpy as np
from torch.utils._pytree import tree_leaves

from amago_like.envs.games.turns import RandomPlayer, Turn

Moves = list[tuple[Turn, Any]]  # the turns of a game with their actions, None as a seat leaves
_GAMES, _OPENING_TURNS, _CLEAR_GAMES, _DENSE_SHARE = 32, 16, 50, 0.9
_ENOUGH_ENDS, _ENOUGH_TURNS, _MOST_TURNS = 6, 500, 4000


class RandomPlay:
    """Plays some games to their end, and the openings of more."""

    def __init__(self, table: Any) -> None:
        self._seats = list(table.possible_agents)
        self._games: list[Moves] = []
        self._ended: list[Moves] = []
        player, turns = RandomPlayer(table, 0), 0
        for seed in range(_GAMES):
            has_enough = len(self._ended) >= _ENOUGH_ENDS and turns >= _ENOUGH_TURNS
            limit = _OPENING_TURNS if has_enough else max(_OPENING_TURNS, _MOST_TURNS - turns)
            table.reset(seed=seed)
            game: Moves = []
            for seat in table.agent_iter(limit):
                observation, reward, terminated, truncated, info = table.last()
                seen = copy.deepcopy(observation) if len(game) < _OPENING_TURNS else observation
                turn = Turn(0, seat, seen, float(reward), dict(info), False)
                game.append((turn, None if terminated or truncated else player.act([turn])[0]))
                table.step(game[-1][1])
                if len(game) > _OPENING_TURNS:  # only its reward is needed, and images are large
                    game[-1] = turn._replace(observation=None), None
            turns += len(game)
            self._games.append(game)
            self._ended += [] if table.agents else [game]

    @property
    def has_masks(self) -> bool:
        return any(turn.mask is not None for game in self._games for turn, _ in game)

    @property
    def is_open(self) -> bool:
        """Whether the moves so far, and what the mover has seen, each determine the other."""
        seen_after: dict[bytes, bytes] = {}
        moves_behind: dict[bytes, bytes] = {}
        for game in self._games:
            moves, views = b"", defaultdict[Any, bytes](bytes)
            for turn, action in (step for step in game if step[1] is not None):
                view = _digest(views[turn.seat], str(turn.seat), turn.observation)
                if seen_after.setdefault(moves, view) != view:
                    return False
                if moves_behind.setdefault(view, moves) != moves:
                    return False
                moves, views[turn.seat] = _digest(moves, action), _digest(view, action)
        return True

    @property
    def are_opposed(self) -> bool | None:
        """Whether the seats' returns mostly cancel out. It is None if no seat was ever paid."""
        returns = self._returns()
        if not returns.any():
            return None
        # Unrelated returns may cancel out by chance, so fewer games must show it more clearly.
        limit = min(0.5, len(returns) / _CLEAR_GAMES)
        centred = returns - returns.mean(0)  # for a game whose returns have a constant sum
        return any(
            np.square(values.sum(1)).sum() < limit * np.square(values).sum()
            for values in (returns, centred)
        )

    @property
    def teams(self) -> list[list[Any]]:
        """Teams go by names such as red_0 and blue_0, or else by returns that vary alike."""
        by_name, by_returns = defaultdict(list), defaultdict(list)
        for place, (seat, own) in enumerate(zip(self._seats, self._returns().T, strict=True)):
            by_name[str(seat).rstrip("0123456789")].append(seat)
            by_returns[tuple(own.round(6)) if np.ptp(own) else place].append(seat)
        return list((by_name if 1 < len(by_name) < len(self._seats) else by_returns).values())

    @property
    def steady_length(self) -> int | None:
        """This is a seat's number of moves in a game of fixed length with dense rewards.

        It is None if the lengths differ, or if a reward often equals the one before it.
        """
        rewards = self._rewards(self._ended)
        if len(self._ended) < 2 or len(set(map(len, rewards))) > 1:
            return None
        changes = np.diff(rewards) != 0
        return changes.shape[1] if changes.sum() > _DENSE_SHARE * changes.size else None

    def _rewards(self, games: list[Moves]) -> list[list[float]]:
        """Return a list of rewards, one at each turn, for each seat of each game."""
        return [
            [t.reward for t, _ in game if t.seat == seat] for game in games for seat in self._seats
        ]

    def _returns(self) -> np.ndarray:
        """Return the (games, seats) returns.

        If all are 0, it sums only positive rewards, since Hanabi takes those back on a loss.
        """
        rewards = self._rewards(self._ended or self._games)
        sums = [(sum(own), sum(max(0, reward) for reward in own)) for own in rewards]
        returns, gains = np.transpose(sums).reshape(2, -1, len(self._seats))
        return returns if returns.any() else gains


def _digest(*values: Any) -> bytes:
    parts = (np.asarray(leaf).tobytes() for leaf in tree_leaves(values))
    return hashlib.blake2b(b"|".join(parts)).digest()
