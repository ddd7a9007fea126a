"""A turn in a game, and what plays one."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from amago_like.spaces import ACTION_MASK, action_codec
from amago_like.spaces.masks import MaskReader


class Turn(NamedTuple):
    """What a seat knows when it is to move.

    Attributes:
        row: The game's place in its batch.
        seat: The agent's id in the env.
        reward: All that the seat has been paid since its last move.
        is_first: It has not moved yet in this game.
    """

    row: int
    seat: Any
    observation: Any
    reward: float
    info: Mapping[str, Any]
    is_first: bool

    @property
    def mask(self) -> Any:
        """The legal moves, as the observation or else `info` gives them, or None."""
        seen = self.observation if isinstance(self.observation, Mapping) else {}
        return seen.get(ACTION_MASK, self.info.get(ACTION_MASK))


class Player(Protocol):
    def act(self, turns: Sequence[Turn]) -> list[Any]:
        """Return the env's action for each turn. No two of them are in the same game."""


class RandomPlayer:
    """Draws legal moves from each seat's action space."""

    def __init__(self, table: Any, seed: int) -> None:
        self._spaces = {
            one: copy.deepcopy(table.action_space(one)) for one in table.possible_agents
        }
        self._codecs = {seat: action_codec(space) for seat, space in self._spaces.items()}
        self.reseed(seed)

    def reseed(self, seed: int) -> None:
        self._rng = np.random.default_rng(seed)
        for space in self._spaces.values():
            space.seed(int(self._rng.integers(2**31)))

    def act(self, turns: Sequence[Turn]) -> list[Any]:
        return [self._move(turn) for turn in turns]

    def _move(self, turn: Turn) -> Any:
        action, codec = self._spaces[turn.seat].sample(), self._codecs[turn.seat]
        if turn.mask is None:
            return action
        legal = MaskReader(codec).read(turn.mask)[None]
        return codec.to_env_list(codec.make_legal(codec.from_env(action), legal, self._rng))[0]
