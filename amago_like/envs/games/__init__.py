"""PettingZoo envs (Terry et al., 2021), as vector envs whose rows are the learner's seats.

A *seat* is one of a game's agents, and a *table* is one copy of the env.
"""

from amago_like.envs.games.every_seat import EverySeat
from amago_like.envs.games.one_seat import OneSeat
from amago_like.envs.games.rows import SeatRows
from amago_like.envs.games.seats import SEAT, Seats, open_table
from amago_like.envs.games.turns import Player, RandomPlayer, Turn

__all__ = [
    "SEAT",
    "EverySeat",
    "OneSeat",
    "Player",
    "RandomPlayer",
    "SeatRows",
    "Seats",
    "Turn",
    "open_table",
]
