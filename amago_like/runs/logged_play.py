"""Finds what a policy would have done at each step of logged episodes."""

import copy
import math
from collections.abc import Iterator, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium import spaces

from amago_like.agent.blueprint import Blueprint
from amago_like.contract import StepInput
from amago_like.engine.run.folder import RunFolder
from amago_like.envs.makers import build_env, listed, with_arguments
from amago_like.envs.oracle import FoundPolicy, FunctionOracle, Rule, checked_action, plain_choice
from amago_like.envs.vector.group import EnvShape
from amago_like.errors import ConfigError
from amago_like.loading.importers.adoption import read_whole_episodes, require_same_words
from amago_like.loading.logged_actions import encode_actions
from amago_like.loading.origin import Origin
from amago_like.policy import Policy, load_policy
from amago_like.runs.arena import EnvFlags
from amago_like.spaces import ACTION_MASK, ObservationCodec, action_codec
from amago_like.spaces.actions import ActionCodec
from amago_like.spaces.labels import Labels
from amago_like.spaces.observations import as_the_env_gave
from amago_like.trajectory import Trajectory

_MOST_STEPS = 200_000  # about as many as the critics have time to look at
_EPISODES_AT_ONCE = 128
_SLACK = 0.02  # of the logged range, by which an action may pass it


class LoggedPlay(NamedTuple):
    """Logged episodes, and a policy's actions at their timesteps.

    Attributes:
        episodes: All the whole ones, or a random sample of very many.
        policy_actions: (n+1, A) for each episode, in stored form.
        share_beyond: The share of those that lay outside the range of an import's actions.
        logged_score: The mean return of all the whole episodes.
    """

    episodes: list[Trajectory]
    policy_actions: list[np.ndarray]
    share_beyond: float
    logged_score: float
    observation_space: spaces.Dict
    action_space: spaces.Space
    labels: Labels
    sampled_actions: bool


def play_along(
    policy: FoundPolicy, checkpoint: int | str, data: Path, flags: EnvFlags
) -> LoggedPlay:
    """Show a policy the logged histories, including the logged actions, and note its own."""
    origin, blueprint = Origin.of(data), None
    if isinstance(policy, Path):
        blueprint = Blueprint.read(RunFolder(policy).policy_files(checkpoint)[0])
    shape, has_env_spaces = _shape_of(blueprint, origin, flags)
    needs_order = has_env_spaces and bool(flags.env or blueprint)
    episodes = read_whole_episodes(data, shape.observation_space, shape.action_space, needs_order)
    logged_score = float(np.mean([one.rews.sum(dtype=np.float64) for one in episodes]))
    count = math.ceil(len(episodes) * _MOST_STEPS / sum(map(len, episodes)))
    chosen_numbers = np.sort(np.random.default_rng(0).permutation(len(episodes))[:count])
    episodes = [episodes[number] for number in chosen_numbers]
    labels = origin.labels if origin else blueprint.labels if blueprint else Labels()

    flat, codec = ObservationCodec(shape.observation_space).space, action_codec(shape.action_space)
    if isinstance(policy, Path):
        chosen = _network_actions(load_policy(policy, checkpoint), episodes, codec)
    elif callable(policy):
        labels.require_order(data)  # or the rule's numbers might mean other words
        words = next(iter(labels.actions), None) or []
        chosen = _rule_actions(policy, episodes, shape, words, as_columns=not has_env_spaces)
    else:
        chosen = _random_actions(episodes, flat, codec)
    stored, beyond = zip(*(_stored(one, codec, has_env_spaces) for one in chosen), strict=True)
    return LoggedPlay(
        episodes=episodes,
        policy_actions=list(stored),
        share_beyond=float(np.concatenate([marks[:-1] for marks in beyond]).mean()),
        logged_score=logged_score,
        observation_space=flat,
        action_space=shape.action_space,
        labels=labels,
        sampled_actions=bool(blueprint and blueprint.sample_actions),
    )


def _shape_of(
    blueprint: Blueprint | None, origin: Origin | None, flags: EnvFlags
) -> tuple[EnvShape, bool]:
    """Return the spaces to read the logs in, and whether they are an env's and not an import's."""
    if blueprint is not None:
        actions = blueprint.action_space
        if flags.env:
            raise ConfigError("A run knows its spaces, so --env cannot go with --data. Drop one.")
        if origin is not None:
            require_same_words(blueprint.labels, origin.labels)
            if blueprint.bounds_from_logs and isinstance(actions, spaces.Box):
                actions = origin.action_space
        return EnvShape(blueprint.observation_space, actions, 1), not blueprint.bounds_from_logs
    if flags.env:
        maker = listed(with_arguments(flags.env, flags.env_kwargs), "The env")[0]
        with closing(build_env(maker)) as env:
            return EnvShape.of(env), True
    if origin is None:
        raise ConfigError("The data does not record its spaces. Give --env, which is not stepped.")
    shape = EnvShape(origin.observation_space, origin.action_space, 1, own_keys=origin.own_keys)
    return shape, origin.is_run or origin.is_recording


def _stored(
    actions: list[Any], codec: ActionCodec, may_clip: bool
) -> tuple[np.ndarray, np.ndarray]:
    """Return actions in stored form, and marks of those that lay beyond the space."""
    space, beyond = codec.env_space, np.zeros(len(actions), bool)
    if isinstance(space, spaces.Box) and not may_clip:
        amounts = np.reshape([np.ravel(one) for one in actions], (len(actions), *space.shape))
        slack = _SLACK * (space.high - space.low)
        outside = (amounts < space.low - slack) | (amounts > space.high + slack)
        beyond = outside.reshape(len(actions), -1).any(1)
    elif isinstance(space, spaces.Discrete):
        beyond = ~np.isin(actions, space.start + np.arange(space.n))
        actions = np.where(beyond, space.start, actions).tolist()
    return codec.to_stored(np.concatenate([codec.from_env(one) for one in actions])), beyond


def _rule_actions(
    rule: Rule, episodes: Sequence[Trajectory], shape: EnvShape, words: list[str], as_columns: bool
) -> Iterator[list[Any]]:
    """Yield each episode's actions. `as_columns` gives an import's numbers the shape (1,)."""
    oracle, codec = FunctionOracle(None, rule), action_codec(shape.action_space)
    observations = ObservationCodec(shape.observation_space)
    scalars = [key for key, leaf in observations.space.items() if _is_number(leaf) and as_columns]
    takes_any_choice = as_columns and isinstance(shape.action_space, spaces.Discrete)
    for episode in episodes:
        oracle.reset()
        arrays = {key: array.copy() for key, array in episode.obs.items()}
        arrays |= {key: arrays[key][:, None] for key in scalars}
        actions = []
        for step in range(len(episode)):
            seen = observations.nest({key: array[step] for key, array in arrays.items()})
            action = plain_choice(oracle.act(as_the_env_gave(seen, shape.own_keys)), codec)
            if isinstance(action, str) and action in words:
                action = codec.to_env_list(np.array([[words.index(action)]]))[0]
            if not (takes_any_choice and isinstance(action, int)):
                checked_action(oracle, action, codec)
            actions.append(action)
        yield [*actions, actions[-1]]  # nothing follows the final observation


def _is_number(space: spaces.Space) -> bool:
    return isinstance(space, spaces.Box) and not space.shape


def _random_actions(
    episodes: Sequence[Trajectory], observed: spaces.Dict, codec: ActionCodec
) -> Iterator[list[Any]]:
    space, rng = copy.deepcopy(codec.env_space), np.random.default_rng(0)
    space.seed(1)
    for episode in episodes:
        actions = np.concatenate([codec.from_env(space.sample()) for _ in episode.rl2s])
        if codec.is_masked_in(observed):
            actions = codec.make_legal(actions, episode.obs[ACTION_MASK], rng)
        yield codec.to_env_list(actions)


@torch.no_grad()
def _network_actions(
    policy: Policy, episodes: Sequence[Trajectory], logged: ActionCodec
) -> Iterator[list[Any]]:
    """Step the agent through several episodes at once. Shorter ones repeat their last timestep."""
    own, agent = action_codec(policy.action_space), policy.agent
    torch.manual_seed(0)
    for first in range(0, len(episodes), _EPISODES_AT_ONCE):
        some = episodes[first : first + _EPISODES_AT_ONCE]
        lengths = np.array([len(one) for one in some])
        starts = np.cumsum(lengths + 1) - lengths - 1
        obs = {key: np.concatenate([one.obs[key] for one in some]) for key in some[0].obs}
        rl2s = np.concatenate([one.rl2s for one in some])
        if isinstance(own.env_space, spaces.Box):  # whose bounds may be those of other logs
            rl2s[:, 1:] = encode_actions(own, logged.to_env(rl2s[:, 1:]), clip=True)
            rl2s[starts] = 0
        state, steps = agent.init_hidden_state(len(some), torch.device("cpu")), []
        for time in range(lengths.max() + 1):
            rows = (starts + np.minimum(time, lengths))[:, None]
            observation = StepInput(
                {key: torch.from_numpy(array[rows]) for key, array in obs.items()},
                torch.from_numpy(rl2s[rows]),
                torch.full((len(some), 1, 1), time),
            )
            is_first = torch.zeros(len(some), dtype=torch.bool)
            action, state, _ = agent.act(observation, state, is_first, policy.sample)
            steps.append(action.numpy().reshape(len(some), -1).astype(own.dtype))
        for actions, length in zip(np.stack(steps, 1), lengths, strict=True):
            yield own.to_env_list(actions[: length + 1])
