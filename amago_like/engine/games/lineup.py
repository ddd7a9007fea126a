"""Decides who plays a game's other seats, in training and in evaluation."""

import functools
import math
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from amago_like.agent import BaseAgent
from amago_like.agent.blueprint import Blueprint, is_unsaved
from amago_like.engine.checkpoints.weights import load_weights, read_weights
from amago_like.engine.games.players import NetworkPlayer, RulePlayer
from amago_like.engine.games.versions import PastVersions
from amago_like.engine.run.folder import RunFolder
from amago_like.envs import AMAGOEnv, EnvPool
from amago_like.envs.games import (
    EverySeat,
    OneSeat,
    Player,
    RandomPlayer,
    SeatRows,
    Seats,
    open_table,
)
from amago_like.envs.makers import EnvMaker
from amago_like.envs.oracle import FoundPolicy, GivenPolicy, find_policy
from amago_like.envs.vector.group import EnvGroup, EnvShape
from amago_like.envs.vector.pool import require_same_spaces
from amago_like.envs.wrappers.forwarding import layers_of
from amago_like.errors import ConfigError
from amago_like.settings import Fraction, Size, configurable

if TYPE_CHECKING:
    from amago_like.engine.run.setup import RunSetup

# Each game's seats ask for players by their place among the other seats. A network has a state for
# one seat of each game, so each place needs its own player.
Cast = Callable[[int], Player]


@configurable("engine")
@dataclass
class Game:
    """Who plays whom in a PettingZoo env.

    Args:
        seats: The agents to train, which share one policy. None is all of them.
        opponent: Plays the seats that are not trained or, if all are, those outside the learner's
            team. It is a run, an export, "random", a function or "module:function", or one of
            those by seat.
        competitive: Without an opponent, whether the policy also plays its past versions, and is
            scored against random play. None finds that out from the returns of random play.
        teams: Lists of the seats that win or lose together, where all seats are trained. None
            finds them out from the seats' names, or else from the returns of random play.
        pool_size: The most past versions that are kept.
        past_share, random_share: Of the training games, those against a past version and against
            random play. The rest are against the latest policy.
    """

    seats: Sequence[str] | None = None
    opponent: GivenPolicy | dict[str, GivenPolicy] | None = None
    competitive: bool | None = None
    teams: Sequence[Sequence[str]] | None = None
    pool_size: Size = 16
    past_share: Fraction = 0.45
    random_share: Fraction = 0.05

    def __post_init__(self) -> None:
        if self.past_share + self.random_share > 1:
            raise ConfigError("Game.past_share and Game.random_share add up to more than 1.")
        if is_unsaved(self.opponent):
            raise ConfigError("The run could not record its opponent. Give --opponent again.")


class Casting:
    """Draws the other players of each new game.

    Attributes:
        is_self_play: The game is competitive, and has no fixed opponent.
        is_cooperative: It is neither, so the latest policy plays every seat.
        weights_version: The updates behind the learner's weights. Later versions are not played.
    """

    def __init__(self, run: "RunSetup", table: Any, seats: Seats, rows: int, trains: bool) -> None:
        self._run, self._table, self.seats, self._rows = run, table, seats, rows
        self._trains, self.settings = trains, Game()
        self.versions = PastVersions(run.past_versions_folder, self.settings.pool_size)
        self.weights_version = 0
        self._random, self._rng = RandomPlayer(table, 0), np.random.default_rng(0)
        self._opponents = self._load_opponents()
        competitive, teams = self.settings.competitive, self.settings.teams
        if competitive is None:
            competitive = len(teams) > 1 if teams else seats.compete
        self.is_self_play = competitive and not self._opponents
        self.is_cooperative = not (competitive or self._opponents)
        self.sides = self._find_sides()
        self._latest: Cast | None = None
        self._past: Cast | None = None
        self._past_games, self._past_drawn_at = 0, -1
        self._rival: Cast | None = None

    def _find_sides(self) -> list[list[Any]]:
        """Group the seats. The latest policy plays those on the learner's side."""
        seats, named = self.seats, self.settings.teams
        if self.is_cooperative:
            return [seats.everyone]
        if untrained := [one for one in seats.everyone if one not in seats.trained]:
            return [seats.trained, untrained]
        teams = seats.teams
        if named is not None:
            if sorted(name for team in named for name in team) != sorted(seats.names):
                raise ConfigError(f"Game.teams must name each seat once: {', '.join(seats.names)}.")
            teams = [[one for one in seats.everyone if str(one) in team] for team in named]
        # In a game with one team, the opponent that the user has named plays the partners.
        return teams if len(teams) > 1 else [[one] for one in seats.everyone]

    def side_of(self, seat: Any) -> list[Any]:
        return next(side for side in self.sides if seat in side)

    def describe(self) -> str:
        """Return a line for the start-up summary."""
        if self.is_cooperative:
            return "cooperative (unless Game.competitive = True): the policy plays every seat"
        sides = " against ".join(" + ".join(map(str, side)) for side in self.sides)
        if self._opponents:
            return f"{sides}, with a fixed opponent"
        return f"competitive (unless Game.competitive = False): {sides}, by self-play"

    def reseed(self, seed: int) -> None:
        self._rng = np.random.default_rng(seed)
        self._random.reseed(seed + 1)

    def draw(self, seat: Any) -> tuple[dict[Any, Player], list[Any]]:
        others = [one for one in self.seats.everyone if one != seat]
        own_side = set(self.side_of(seat))
        rivals = [one for one in others if one not in own_side]
        shared = self._rival_in_self_play() if self.is_self_play else self._own()
        players = {}
        for place, one in enumerate(others):
            cast = self._own() if one in own_side else self._opponents.get(one, shared)
            players[one] = cast(place)
        return players, rivals

    def set_rival(self, version: int | None) -> None:
        """Have an evaluation play this past version. None is random play."""
        self._rival = None if version is None else self._cast_of_version(version)

    def _rival_in_self_play(self) -> Cast:
        chance, settings = self._rng.random(), self.settings
        if not self._trains or chance < settings.random_share:
            return self._rival or self._random_cast
        if chance >= settings.random_share + settings.past_share:
            return self._own()
        # Each network in play costs a pass, so one version at a time gets the new games.
        is_due = self._past is None or self._past_games >= self._rows
        if is_due and self.weights_version != self._past_drawn_at:
            pool = self.versions.as_of(self.weights_version)
            self._past = self._cast_of_version(int(self._rng.choice(pool))) if pool else None
            self._past_games, self._past_drawn_at = 0, self.weights_version
        self._past_games += 1
        return self._past or self._random_cast

    def _random_cast(self, place: int) -> Player:
        return self._random

    def _own(self) -> Cast:
        """Return the learner's own policy. The envs are first reset before there is one."""
        run = self._run
        if self._latest is None and run.scripted_policy is not None:
            self._latest = self._cast_of_policy(run.scripted_policy, self.seats.trained)
        if self._latest is None and hasattr(run, "policy"):
            self._latest = self._cast_like_learner(run.policy)
        return self._latest or self._random_cast

    def _cast_like_learner(self, agent: BaseAgent) -> Cast:
        """Return players that sample their actions if the learner does."""
        shape = EnvShape(self.seats.observation_space, self.seats.action_space, 1)
        return self._cast_of(
            agent, shape, self.seats.names, lambda: self._trains or self._run.scores_by_sampling
        )

    def _cast_of(
        self, agent: BaseAgent, shape: EnvShape, names: Sequence[str], samples: Callable[[], bool]
    ) -> Cast:
        return functools.cache(lambda _: NetworkPlayer(agent, shape, names, self._rows, samples))

    def _cast_of_version(self, version: int) -> Cast:
        return self._cast_like_learner(
            self._built(self._run.blueprint, self.versions.path_of(version))
        )

    def _built(self, blueprint: Blueprint, weights: Path) -> BaseAgent:
        with torch.inference_mode(False), torch.random.fork_rng(devices=[]):
            agent = blueprint.build()
            load_weights(agent, read_weights(weights)[0], weights)
            return agent.to(self._run.DEVICE)

    def _load_opponents(self) -> dict[Any, Cast]:
        """Return the fixed players by seat. If all the seats are trained, each has one."""
        seats, given = self.seats, self.settings.opponent
        untrained = [one for one in seats.everyone if one not in seats.trained]
        if given is None and not untrained:
            return {}
        needed = untrained or seats.everyone
        if given is not None and not isinstance(given, dict):
            return dict.fromkeys(needed, self._cast_of_policy(find_policy(given), needed))
        if missing := [str(one) for one in needed if str(one) not in (given or {})]:
            raise ConfigError(
                f"Nobody plays {', '.join(missing)}. Give --opponent: a run, random or "
                "module:function."
            )
        assert given is not None
        if extra := given.keys() - set(map(str, needed)):
            raise ConfigError(f"Game.opponent names {min(extra)}, which is no seat that it plays.")
        return {one: self._cast_of_policy(find_policy(given[str(one)]), [one]) for one in needed}

    def _cast_of_policy(self, policy: FoundPolicy, plays: Sequence[Any]) -> Cast:
        if policy == "random":
            return self._random_cast
        if callable(policy):
            player = RulePlayer(policy, self._table)
            return lambda _: player
        description, weights = RunFolder(policy).policy_files("latest")
        blueprint = Blueprint.read(description)
        names = blueprint.labels.seats
        if unknown := [str(one) for one in plays if str(one) not in names]:
            raise ConfigError(f"{policy} was not trained to play {unknown[0]}.")
        theirs = Seats(self._table, names)
        shape = EnvShape(blueprint.observation_space, blueprint.action_space, 1)
        require_same_spaces(shape, EnvShape(theirs.observation_space, theirs.action_space, 1))
        agent = self._built(blueprint, weights)
        return self._cast_of(agent, shape, names, lambda: blueprint.sample_actions)


def games_of(envs: EnvPool) -> list[SeatRows]:
    """Return the games in a pool. There are none among envs of a single agent."""
    members = envs.stepper.envs if isinstance(envs.stepper, EnvGroup) else []
    return [layer for env in members for layer in layers_of(env) if isinstance(layer, SeatRows)]


def castings_of(envs: EnvPool) -> list[Casting]:
    return [game.lineup for game in games_of(envs) if isinstance(game.lineup, Casting)]


def plays_itself(envs: EnvPool) -> bool:
    return any(casting.is_self_play for casting in castings_of(envs))


def open_games(
    run: "RunSetup", maker: EnvMaker, count: int, trains: bool, levels: range | None
) -> AMAGOEnv:
    """Return games as one batched env of `count` rows, or a few more to fill its last table."""
    with ExitStack() as on_failure:

        def opened() -> Any:
            table = open_table(maker)
            on_failure.callback(table.close)
            return table

        first = opened()
        seats = Seats(first, Game().seats)
        casting = Casting(run, first, seats, count, trains)
        has_every_seat = trains and seats.move_at_once and casting.is_cooperative
        count = math.ceil(count / len(seats.trained)) if has_every_seat else count
        tables = [first, *(opened() for _ in range(count - 1))]
        if len({id(table.unwrapped) for table in tables}) < count:
            raise ConfigError(
                "An env maker returned the same object twice. It must build a new one."
            )
        games: SeatRows
        if has_every_seat:
            games = EverySeat(tables, seats, casting)
        else:
            games = OneSeat(tables, seats, casting, levels, scores_outcomes=not trains)
        name = first.metadata.get("name") or type(games.unwrapped).__name__
        env = AMAGOEnv(games, env_name=name, find_masks=False)
        env.own_keys = seats.own_keys
        on_failure.pop_all()
    return env
