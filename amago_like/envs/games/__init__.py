"""PettingZoo envs (Terry et al., 2021), as vector envs whose rows are the learner's seats."""

from amago_like.envs.games.batch import Games, SeatRows
from amago_like.envs.games.seats import SEAT, Player, Seats, Turn, open_table
from amago_like.envs.games.teams import Teams

__all__ = ["SEAT", "Games", "Player", "SeatRows", "Seats", "Teams", "Turn", "open_table"]
