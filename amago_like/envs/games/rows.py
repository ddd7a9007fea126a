"""What the two vector envs of games share."""

from collections.abc import Iterable, Sequence
from typing import Any, Protocol

from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

from amago_like.envs.games.seats import Seats, seen_by_policy
from amago_like.envs.games.turns import Player, Turn
from amago_like.spaces import ACTION_MASK, ObservationCodec, action_codec
from amago_like.spaces.masks import MaskReader


class Lineup(Protocol):
    """Chooses who plays the seats that the learner does not have."""

    def reseed(self, seed: int) -> None: ...

    def draw(self, seat: Any) -> tuple[dict[Any, Player], list[Any]]:
        """Return the other seats' players for a new game, and those seats that are rivals."""


class SeatRows(VectorEnv):
    """A vector env whose rows are seats at some tables, and see them as the policy does."""

    def __init__(self, tables: Sequence[Any], seats: Seats, lineup: Lineup, rows_each: int) -> None:
        self.tables, self.seats, self.lineup = tables, seats, lineup
        self.num_envs = len(tables) * rows_each
        self.metadata = {"autoreset_mode": AutoresetMode.SAME_STEP}
        self.single_observation_space = seats.observation_space
        self.single_action_space = seats.action_space
        self.action_space = batch_space(seats.action_space, self.num_envs)
        self._codec = ObservationCodec(seats.observation_space)
        is_masked = ACTION_MASK in seats.observation_space.spaces
        self._masks = MaskReader(action_codec(seats.action_space)) if is_masked else None

    @property
    def unwrapped(self) -> Any:
        return self.tables[0].unwrapped

    def _seen(self, turn: Turn) -> dict[str, Any]:
        return seen_by_policy(turn, self.seats.names, self._masks)

    def _stacked(self, observations: Iterable[dict[str, Any]]) -> Any:
        arrays = self._codec.empty(self.num_envs)
        for row, observation in enumerate(observations):
            self._codec.write(observation, arrays, row)
        return self._codec.nest(arrays)

    def render(self) -> Any:
        return self.tables[0].render()

    def close_extras(self, **options: Any) -> None:
        for table in self.tables:
            table.close()
