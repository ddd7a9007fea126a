"""A game's seats: which of them are trained, what they see, and whether they compete."""

from collections.abc import Mapping, Sequence
from typing import Any

from gymnasium import spaces

from amago_like.envs.games.random_play import RandomPlay
from amago_like.envs.games.turns import Turn
from amago_like.envs.makers import EnvMaker, is_game, make_env
from amago_like.errors import ConfigError, import_extra
from amago_like.spaces import ACTION_MASK, action_codec
from amago_like.spaces.masks import MaskReader

SEAT = "seat"  # the observation that tells a shared policy which seat it has


def open_table(maker: EnvMaker) -> Any:
    """Make a game, with the turn-based API whichever it has."""
    env = make_env(maker)
    if not is_game(env):
        raise ConfigError("A list of envs cannot mix PettingZoo's with Gymnasium's.")
    pettingzoo = import_extra("pettingzoo", "games")
    if not hasattr(env, "metadata"):
        env.metadata = {}
    if isinstance(env, pettingzoo.ParallelEnv):
        from pettingzoo.utils.conversions import parallel_to_aec

        env.render_mode = getattr(env, "render_mode", None)  # which the conversion reads
        env = parallel_to_aec(env)
    if not getattr(env, "possible_agents", None):
        raise ConfigError(f"The game {env} must list its agents in `possible_agents`.")
    return env


class Seats:
    """What one policy needs to know of a game. Some random play in `table` finds it out.

    Args:
        names: The seats to train. None is all.

    Attributes:
        everyone, trained: The agents' ids.
        observation_space, action_space: The policy's.
        own_keys: See `as_the_env_gave`.
        move_at_once: The game is a parallel one, or can be made one.
        compete: What one seat gains, the others tend to lose.
        teams, steady_length: See `RandomPlay`.
        hide_something: The game has chance, or moves that another seat does not see.
    """

    def __init__(self, table: Any, names: Sequence[str] | None) -> None:
        self.everyone = list(table.possible_agents)
        by_name = {str(seat): seat for seat in self.everyone}
        if unknown := [name for name in names or () if name not in by_name]:
            raise ConfigError(f"The game has no seat {unknown[0]!r}. It has {', '.join(by_name)}.")
        self.trained = [seat for name, seat in by_name.items() if not names or name in names]
        own, self.action_space = self._shared_spaces(table)
        played = RandomPlay(table)
        self.move_at_once = bool(table.metadata.get("is_parallelizable"))
        self.hide_something = self.move_at_once or not played.is_open
        # Where random play earns nothing, a game with turns is most likely a contest.
        takes_turns = len(self.everyone) > 1 and not self.move_at_once
        self.compete = takes_turns if played.are_opposed is None else played.are_opposed
        self.teams, self.steady_length = played.teams, played.steady_length

        leaves = dict(own) if isinstance(own, spaces.Dict) else {"observation": own}
        if SEAT in leaves and len(self.trained) > 1:
            raise ConfigError(f"The game observes '{SEAT}', which the library adds. Rename it.")
        self.own_keys = list(own) if isinstance(own, spaces.Dict) else []
        codec = action_codec(self.action_space)
        if played.has_masks and codec.mask_size:
            leaves[ACTION_MASK] = spaces.MultiBinary(codec.mask_size)
        if len(self.trained) > 1:
            leaves[SEAT] = spaces.Discrete(len(self.trained))
        self.observation_space = spaces.Dict(leaves)

    @property
    def names(self) -> list[str]:
        return list(map(str, self.trained))

    def _shared_spaces(self, table: Any) -> tuple[spaces.Space, spaces.Space]:
        pairs = [(table.observation_space(seat), table.action_space(seat)) for seat in self.trained]
        alike = [name for name, pair in zip(self.names, pairs, strict=True) if pair == pairs[0]]
        if len(alike) < len(pairs):
            other = next(name for name in self.names if name not in alike)
            raise ConfigError(
                f"The seats {alike[0]} and {other} have different spaces, so one policy cannot "
                "play both. Name the seats to train, and give the others a policy, as in: "
                f"--seats {' '.join(alike)} --opponent random"
            )
        return pairs[0]


def seen_by_policy(turn: Turn, names: Sequence[str], masks: MaskReader | None) -> dict[str, Any]:
    """Return a turn's observation as a policy for the seats `names` takes it."""
    observation = turn.observation
    seen = dict(observation) if isinstance(observation, Mapping) else {"observation": observation}
    if masks is not None:
        seen[ACTION_MASK] = masks.read(turn.mask)
    if len(names) > 1:
        seen[SEAT] = names.index(str(turn.seat))
    return seen
