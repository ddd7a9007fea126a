"""Steps many games from one of the learner's turns to its next."""

import copy
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from gymnasium.vector.utils import iterate

from amago_like.envs.games.rows import Lineup, SeatRows
from amago_like.envs.games.seats import Seats
from amago_like.envs.games.turns import Player, Turn
from amago_like.envs.wrappers.logged import AMAGO_ENV_LOG_PREFIX
from amago_like.errors import EnvError
from amago_like.system.seeding import derive_seed, short_seed

_MOST_GAMES_WITHOUT_THE_SEAT, _MOST_TURNS_OF_OTHERS = 100, 50_000


@dataclass
class _Episode:
    """One episode of a table.

    Attributes:
        returns: What each seat has been told of its rewards.
        unpaid: The learner's rewards that no step has returned yet.
        turn: The learner's latest.
        ends: Whether the learner's episode is terminated, and whether it is truncated.
        final: The observation that it ended with.
        turns_of_others: Since the learner's latest.
    """

    seat: Any
    players: dict[Any, Player]
    rivals: list[Any]
    returns: defaultdict[Any, float] = field(default_factory=lambda: defaultdict(float))
    moved: set[Any] = field(default_factory=set)
    unpaid: float = 0.0
    turn: Turn | None = None
    ends: tuple[bool, bool] = (False, False)
    final: dict[str, Any] | None = None
    turns_of_others: int = 0

    @property
    def results(self) -> dict[str, float]:
        """These metrics compare the learner's return with its rivals'. A shared win is a win."""
        own = self.returns[self.seat]
        leads = np.sign([own - self.returns[seat] for seat in self.rivals])
        return {
            "Win": leads.min() >= 0 and leads.any(),
            "Draw": not leads.any(),
            "Loss": leads.min() < 0,
            # Each rival counts as one match, so equal players expect a half however many there are.
            "Points": (leads.mean() + 1) / 2,
            f"Return as {self.seat}": own,
        }


class OneSeat(SeatRows):
    """In each game the learner has one seat, which rotates from game to game.

    So its experience in a seat is an ordinary episode, whose rewards include those that arrive on
    others' turns. The episode ends when that seat leaves. The other seats' moves are asked of their
    players in batches.

    Args:
        tables: Turn-based PettingZoo envs.
        levels: Its start and step give the games' seeds, table after table. A game's seed then
            also decides the learner's seat.
        scores_outcomes: Play a game with rivals to its end, and log who had the highest return.

    Attributes:
        after_move: If set, it is called after each seat's move. Dealing a new game unsets it.
    """

    def __init__(
        self,
        tables: Sequence[Any],
        seats: Seats,
        lineup: Lineup,
        levels: range | None = None,
        scores_outcomes: bool = False,
    ) -> None:
        super().__init__(tables, seats, lineup, 1)
        self._levels, self._scores_outcomes = levels, scores_outcomes
        self._games: dict[int, _Episode] = {}
        self._dealt = Counter[int]()
        self._seed: int | None = None
        self.after_move: Callable[[], None] | None = None

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[Any, dict]:
        if seed is not None:
            self._dealt.clear()
            self._seed = seed
            self.lineup.reseed(seed)
        self._begin(range(self.num_envs))
        return self._observations(), {}

    def step(self, actions: Any) -> tuple[Any, np.ndarray, np.ndarray, np.ndarray, dict]:
        games = [self._games[row] for row in range(self.num_envs)]
        # A game may be over before the learner's first turn. It gets one step all the same.
        playing = [row for row, game in enumerate(games) if not any(game.ends)]
        moves = list(iterate(self.action_space, actions))
        for row in playing:
            self._move(row, moves[row])
        self._play_others(playing)

        rewards = np.array([game.unpaid for game in games])
        terminated, truncated = np.array([game.ends for game in games], bool).T
        ended = np.flatnonzero(terminated | truncated).tolist()
        for game in games:
            game.unpaid = 0.0
        info = self._last_info(ended) if ended else {}
        self._begin(ended)
        return self._observations(), rewards, terminated, truncated, info

    def _move(self, row: int, action: Any) -> None:
        self.tables[row].step(action)
        if self.after_move is not None:
            self.after_move()

    def _begin(self, rows: Sequence[int]) -> None:
        """Start new games, and play them up to the learner's first turn."""
        for attempt in range(_MOST_GAMES_WITHOUT_THE_SEAT):
            for row in rows:
                self._deal(row, attempt)
            self._play_others(rows)
            self._dealt.update(row for row in rows if self._games[row].turn is not None)
            rows = [row for row in rows if self._games[row].turn is None]
            if not rows:
                return
        raise EnvError(f"None of the seats {self.seats.names} takes part in the game.")

    def _deal(self, row: int, attempt: int) -> None:
        """Reset a table. Each further attempt tries the next seat, since one was not dealt in."""
        number, seed = row + self._dealt[row] * self.num_envs, None
        if self._levels is not None:
            seed = number = self._levels.start + self._levels.step * number
        elif self._seed is not None and not (self._dealt[row] or attempt):
            seed = short_seed(derive_seed(self._seed, row))
        self.tables[row].reset(seed=seed)
        self.after_move = None
        seat = self.seats.trained[(number + attempt) % len(self.seats.trained)]
        self._games[row] = _Episode(seat, *self.lineup.draw(seat))

    def _play_others(self, rows: Sequence[int]) -> None:
        """Play these games until the learner is to move in each, or has left it."""
        while rows:
            waiting = defaultdict[Player, list[Turn]](list)
            for turn in filter(None, map(self._next_turn, rows)):
                waiting[self._games[turn.row].players[turn.seat]].append(turn)
            for player, turns in waiting.items():
                for turn, action in zip(turns, player.act(turns), strict=True):
                    self._move(turn.row, action)
            rows = [turn.row for turns in waiting.values() for turn in turns]

    def _next_turn(self, row: int) -> Turn | None:
        """Retire the seats that have left, and return the turn of another player if it is next."""
        table, game = self.tables[row], self._games[row]
        while table.agents:
            seat = table.agent_selection
            observation, reward, terminated, truncated, info = table.last()
            turn = Turn(row, seat, observation, float(reward), info, seat not in game.moved)
            game.moved.add(seat)
            game.returns[seat] += turn.reward
            if seat == game.seat:
                game.turn, game.ends = turn, (bool(terminated), bool(truncated))
                game.unpaid += turn.reward
                game.turns_of_others = 0
                if any(game.ends):  # a copy, since the env may write its arrays again
                    game.final = copy.deepcopy(self._seen(turn))
            if not (terminated or truncated):
                return None if seat == game.seat or self._abandons(game) else turn
            table.step(None)
        if game.turn is not None and not any(game.ends):
            raise EnvError(f"The game dropped {game.seat} without terminating or truncating it.")
        return None

    def _abandons(self, game: _Episode) -> bool:
        """Return whether to stop a game that goes on. Only its outcome can need the rest."""
        game.turns_of_others += 1
        is_too_long = game.turns_of_others > _MOST_TURNS_OF_OTHERS
        if any(game.ends):
            return is_too_long or not (self._scores_outcomes and game.rivals)
        if is_too_long:
            raise EnvError(
                f"{game.seat} has had no turn in {_MOST_TURNS_OF_OTHERS:,} of the others'."
            )
        return False

    def _observations(self) -> Any:
        turns = filter(None, (self._games[row].turn for row in range(self.num_envs)))
        return self._stacked(map(self._seen, turns))

    def _last_info(self, ended: list[int]) -> dict[str, Any]:
        """Return the final observations of the games that have ended, and their outcomes."""
        final = [self._games[row].final for row in range(self.num_envs)]
        info: dict[str, Any] = {"final_obs": final}
        scored = [row for row in ended if self._scores_outcomes and self._games[row].rivals]
        for row in scored:
            for name, value in self._games[row].results.items():
                key = f"{AMAGO_ENV_LOG_PREFIX} {name}"
                info.setdefault(key, np.zeros(self.num_envs))[row] = value
                info.setdefault(f"_{key}", np.zeros(self.num_envs, bool))[row] = True
        return info
