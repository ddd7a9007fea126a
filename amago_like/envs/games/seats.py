"""A game's seats: which of them are trained, what they see, and whether they compete."""

import copy
import hashlib
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
from gymnasium import spaces
from torch.utils._pytree import tree_leaves

from amago_like.envs.makers import EnvMaker, is_game, make_env
from amago_like.errors import ConfigError, import_extra
from amago_like.spaces import ACTION_MASK, action_codec
from amago_like.spaces.masks import MaskReader

SEAT = "seat"  # the observation that tells a shared policy which seat it has
_GAMES_TRIED, _TURNS_TRIED = 32, 1000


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


def open_table(maker: EnvMaker) -> Any:
    """Make a game, with the turn-based API whichever it has."""
    env = make_env(maker)
    if not is_game(env):
        raise ConfigError("A list of envs cannot mix PettingZoo's with Gymnasium's.")
    pettingzoo = import_extra("pettingzoo", "games")
    if isinstance(env, pettingzoo.ParallelEnv):
        from pettingzoo.utils.conversions import parallel_to_aec

        env.render_mode = getattr(env, "render_mode", None)  # which the conversion reads
        env = parallel_to_aec(env)
    if not getattr(env, "possible_agents", None):
        raise ConfigError(f"The game {env} must list its agents in `possible_agents`.")
    return env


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
        hide_something: The game has chance, or moves that another seat does not see.
    """

    def __init__(self, table: Any, names: Sequence[str] | None) -> None:
        self.everyone = list(table.possible_agents)
        by_name = {str(seat): seat for seat in self.everyone}
        if unknown := [name for name in names or () if name not in by_name]:
            raise ConfigError(f"The game has no seat {unknown[0]!r}. It has {', '.join(by_name)}.")
        self.trained = [by_name[name] for name in dict.fromkeys(names or by_name)]
        own, self.action_space = self._shared_spaces(table)
        games = _play_at_random(table)
        has_masks = any(turn.mask is not None for game in games for turn, _ in game)
        returns = np.zeros((len(games), len(self.everyone)))
        for number, game in enumerate(games):
            for turn, _ in game:
                returns[number, self.everyone.index(turn.seat)] += turn.reward
        self.move_at_once = bool(table.metadata.get("is_parallelizable"))
        self.compete = _are_opposed(returns, self.move_at_once)
        self.hide_something = self.move_at_once or not _is_open(games)

        leaves = dict(own) if isinstance(own, spaces.Dict) else {"observation": own}
        if SEAT in leaves and len(self.trained) > 1:
            raise ConfigError(f"The game observes '{SEAT}', which the library adds. Rename it.")
        self.own_keys = list(own) if isinstance(own, spaces.Dict) else []
        codec = action_codec(self.action_space)
        if has_masks and codec.mask_size:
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


def _play_at_random(table: Any) -> list[list[tuple[Turn, Any]]]:
    """Return the turns of a few games with their actions, which are None as a seat leaves."""
    player, turns = RandomPlayer(table, 0), 0
    games: list[list[tuple[Turn, Any]]] = []
    while len(games) < _GAMES_TRIED and turns < _TURNS_TRIED:
        table.reset(seed=len(games))
        games.append([])
        # Long games are cut short after the first, so that several openings are seen.
        for seat in table.agent_iter(_TURNS_TRIED // 2 if len(games) == 1 else _TURNS_TRIED // 16):
            observation, reward, terminated, truncated, info = copy.deepcopy(table.last())
            turn = Turn(0, seat, observation, float(reward), info, False)
            action = None if terminated or truncated else player.act([turn])[0]
            games[-1].append((turn, action))
            table.step(action)
        turns += len(games[-1])
    return games


def _is_open(games: list[list[tuple[Turn, Any]]]) -> bool:
    """Return whether the moves so far, and what the mover has seen, each determine the other."""
    seen_after: dict[bytes, bytes] = {}
    moves_behind: dict[bytes, bytes] = {}
    for game in games:
        moves, views = b"", defaultdict[Any, bytes](bytes)
        for turn, action in (step for step in game if step[1] is not None):
            view = views[turn.seat] = _digest(views[turn.seat], str(turn.seat), turn.observation)
            if seen_after.setdefault(moves, view) != view:
                return False
            if moves_behind.setdefault(view, moves) != moves:
                return False
            moves, views[turn.seat] = _digest(moves, action), _digest(view, action)
    return True


def _digest(*values: Any) -> bytes:
    return hashlib.blake2b(b"|".join(np.asarray(x).tobytes() for x in tree_leaves(values))).digest()


def _are_opposed(returns: np.ndarray, is_simultaneous: bool) -> bool:
    """Return whether the seats' returns mostly cancel out, as they are or about their means."""
    if not returns.any():  # random play never got paid, and most games with turns are contests
        return returns.shape[1] > 1 and not is_simultaneous
    return any(
        np.square(values.sum(1)).sum() < 0.5 * np.square(values).sum()
        for values in (returns, returns - returns.mean(0))
    )
