"""Plays an env at random for a moment, and measures what the recipe `auto` goes by."""

import dataclasses
import functools
import math
import time
from collections import defaultdict
from contextlib import closing
from typing import NamedTuple

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn

from amago_like.engine.acting.pools import build_pool
from amago_like.envs import EnvPool
from amago_like.envs.exploration import HeldEpsilonGreedy
from amago_like.errors import ConfigError
from amago_like.experiment import Experiment
from amago_like.loading.replay.writer import MemoryWriter
from amago_like.nets.actor_critic.action_table import ActionTable
from amago_like.nets.tstep_encoders import FlatObservations
from amago_like.settings import gin_state
from amago_like.settings.config_files import bind
from amago_like.spaces.observations import category_bounds, count_categories
from amago_like.system.seeding import borrowed_globals
from amago_like.trajectory import Trajectory

__all__: list[str] = []

_FEWEST_STEPS, _MOST_STEPS, _MOST_SECONDS, _MOST_BYTES = 250, 2100, 3.0, 128 << 20
_MOST_INPUTS, _MOST_TARGETS, _MOST_ROWS, _HISTORY = 512, 64, 8000, 4
_MOST_ENTRIES, _MOST_CATEGORIES, _MOST_STEP_BYTES = 1 << 17, 4096, 16 << 20


class Predictability(NamedTuple):
    """Shares of variance that a small network explains on held-out steps, from 0 to 1.

    Attributes:
        observation: Of the next observation, from this one and the action: the mean over features.
        reward: Likewise of the reward, before an episode's end. None if it never varied.
        history_gain: The most that the last few steps add, for any feature or the reward.
    """

    observation: float
    reward: float | None
    history_gain: float


class Findings(NamedTuple):
    """What random play showed.

    Attributes:
        cue_fades: Some feature tells episodes apart as they begin, and not later.
        longest, shortest: Steps of the longest episode, and of the shortest that ended.
        time_limit: The length of every truncated episode, if they have one and none is longer.
        terminates, all_ended: Some episode terminated; every env ended one.
        reward_density: The share of steps whose reward is not the commonest one.
        survival_pays: Some episode terminated, and most steps had a positive reward.
        recurs: Actions are Discrete, and most steps showed an observation seen before.
        actions: How many there are, or 0 if they cannot be listed.
        actions_echo: An action's last use in the episode may tell what its next will bring.
        observation_size: Numbers in one observation.
        step_seconds: The wall time that one frame takes.
        random_score: The mean return of uniform actions. None unless every env ended an episode.
        step_bytes: What one timestep of one env takes to store.
    """

    predictable: Predictability
    cue_fades: bool
    longest: int
    shortest: int
    time_limit: int | None
    terminates: bool
    all_ended: bool
    reward_density: float
    survival_pays: bool
    recurs: bool
    actions: int
    actions_echo: bool
    observation_size: int
    step_seconds: float
    random_score: float | None = None
    step_bytes: int = 0


def probe(plan: Experiment) -> Findings:
    """It has a seed of its own, so that every seed of a run gets the same settings."""
    writer, bindings = MemoryWriter(), gin_state.current_bindings()
    at_random = {key: one for key, one in bindings.items() if "EpsilonGreedy" not in key[1]}
    with borrowed_globals(0), gin_state.only(at_random):
        bind("EpsilonGreedy.randomize_eps", False)
        bind("EpsilonGreedy.eps_end", 1.0)
        pool = build_pool(plan, plan.train_makers, "make_train_env", 0, HeldEpsilonGreedy, writer)
        with closing(pool) as envs:
            step_bytes = _step_bytes(envs)
            all_ended, step_seconds = _play(envs, step_bytes)
        played = writer.take()
        episodes, flatten = _thinned(played, envs.single_observation_space)
        predictable = predictability(episodes, flatten)
    longest, space = max(map(len, episodes)), envs.single_action_space
    limits = {len(one) for one in episodes if one.truncated}
    rewards = np.concatenate([one.rews for one in episodes])
    _, counts = np.unique(rewards, return_counts=True)
    terminates = any(one.terminated for one in episodes)
    return Findings(
        predictable,
        _cue_fades(episodes, flatten),
        longest,
        min((len(one) for one in episodes if one.terminated or one.truncated), default=0),
        time_limit=longest if limits == {longest} else None,
        terminates=terminates,
        all_ended=all_ended,
        reward_density=float(1 - counts.max() / counts.sum()),
        survival_pays=terminates and bool(np.median(rewards) > 0),
        recurs=isinstance(space, spaces.Discrete) and _recurs(played),
        actions=ActionTable(space).size if ActionTable.fits(space) else 0,  # type: ignore[arg-type]
        actions_echo=_actions_echo(episodes, flatten),
        observation_size=flatten.width,
        step_seconds=step_seconds,
        random_score=_random_score(episodes) if all_ended else None,
        step_bytes=step_bytes,
    )


def _step_bytes(envs: EnvPool) -> int:
    total = envs.rl2s[0].nbytes + sum(array[0].nbytes for array in envs.obs.values())
    if total > _MOST_STEP_BYTES:
        raise ConfigError(
            f"One timestep of this env takes {total / 2**20:,.0f} MiB, and the limit is "
            f"{_MOST_STEP_BYTES >> 20} MiB. Shrink its observations, as "
            "gymnasium.wrappers.ResizeObservation does for images."
        )
    return total


def _thinned(
    episodes: list[Trajectory], space: spaces.Dict
) -> tuple[list[Trajectory], FlatObservations]:
    """Keep a sample of the entries of huge observations and actions, and fold huge categories."""
    episodes = [
        dataclasses.replace(one, obs=dict(one.obs), rl2s=one.rl2s[:, : 1 + _MOST_INPUTS * 2])
        for one in episodes
    ]
    leaves = dict(space)
    for key, leaf in space.items():
        size = math.prod(leaf.shape or ())
        if isinstance(leaf, spaces.Discrete | spaces.MultiDiscrete):
            if count_categories(leaf) > _MOST_CATEGORIES:
                first, stop = (bound.reshape(-1) for bound in category_bounds(leaf))
                counts = np.minimum(stop - first, max(2, _MOST_INPUTS // size))
                leaves[key] = spaces.MultiDiscrete(counts)
                for one in episodes:
                    one.obs[key] = (one.obs[key].reshape(-1, size) - first) % counts
        elif size > _MOST_ENTRIES:
            kept = np.random.permutation(size)[: _MOST_ENTRIES // 4]
            leaves[key] = spaces.Box(-np.inf, np.inf, kept.shape)
            for one in episodes:
                one.obs[key] = one.obs[key].reshape(-1, size)[:, kept]
    return episodes, FlatObservations(spaces.Dict(leaves))


def _play(envs: EnvPool, step_bytes: int) -> tuple[bool, float]:
    """Until each env has ended an episode, as far as the limits allow. Also times one frame."""
    envs.reset()
    idle = np.zeros((envs.num_envs, envs.action_codec.width), envs.action_codec.dtype)
    most = min(_MOST_STEPS, _MOST_BYTES // (envs.num_envs * step_bytes))
    ended, times = np.zeros(envs.num_envs, bool), [time.monotonic()]
    while True:
        _, _, terminated, truncated, _ = envs.step(idle)
        ended |= terminated | truncated
        times.append(time.monotonic())
        enough = min(most, _FEWEST_STEPS) if ended.all() else most
        if envs.steps >= enough or times[-1] - times[0] > _MOST_SECONDS:
            break
    envs.close_open_trajectories()
    envs.save_finished_trajs()
    return bool(ended.all()), float(np.median(np.diff(times))) / envs.num_envs


def _random_score(episodes: list[Trajectory]) -> float | None:
    """From the rows that hold no actions, and as many episodes of each, lest short ones prevail."""
    returns = defaultdict(list)
    for one in episodes:
        if one.env_index % 2 and (one.terminated or one.truncated):
            returns[one.env_index].append(float(one.rews.sum()))
    if len({one.env_name for one in episodes}) > 1 or not returns:
        return None
    each = min(map(len, returns.values()))
    return float(f"{np.mean([own[:each] for own in returns.values()]):.4g}")


def _recurs(episodes: list[Trajectory]) -> bool:
    seen = [
        hash(b"".join(part.tobytes() for part in parts))
        for one in episodes
        for parts in zip(*one.obs.values(), strict=True)
    ]
    return 2 * len(set(seen)) < len(seen)


def _actions_echo(episodes: list[Trajectory], flatten: FlatObservations) -> bool:
    """Its reward or a feature that follows it is like the last time's, or repeats pay otherwise."""
    outcomes = []
    before: list[int] = []  # the row of each step's last use, or -1
    for one in episodes:
        obs = {key: torch.from_numpy(array)[None, 1:] for key, array in one.obs.items()}
        outcomes.append(torch.cat([torch.tensor(one.rews), flatten(obs)[0, :, :_MOST_INPUTS]], 1))
        last_use: dict[bytes, int] = {}
        for row, action in enumerate(one.actions, start=len(before)):
            before.append(last_use.get(action.tobytes(), -1))
            last_use[action.tobytes()] = row
    outcome, earlier = torch.cat(outcomes), torch.tensor(before)
    repeats = earlier >= 0
    if repeats.sum() < 64:  # nothing can be told
        return True
    alike = _standardized(outcome[repeats]) * _standardized(outcome[earlier[repeats]])
    for_repeats = _standardized(outcome[:, 0]) * _standardized(repeats.float())
    return bool(alike.mean(0).abs().max() > 0.25 or for_repeats.mean().abs() > 0.1)


def _cue_fades(episodes: list[Trajectory], flatten: FlatObservations) -> bool:
    lasting = [one for one in episodes if len(one) >= 4][:128]
    if len(lasting) < 8:
        return False
    # For each episode: its first observations, and three from its middle.
    early = min(16, *map(len, lasting))
    picked = [(one, [*range(early), *(len(one) * n // 8 for n in (3, 4, 5))]) for one in lasting]
    obs = {
        key: torch.from_numpy(np.stack([one.obs[key][steps] for one, steps in picked]))
        for key in lasting[0].obs
    }
    features = flatten(obs)
    spread, later = features.std(0), features[:, early:].flatten(0, 1).std(0)
    # A cue splits episodes into sizeable groups, which a rare object in a corner does not.
    common = (features[:, 0] != features[:, 0].mode(0).values).float().mean(0) > 0.15
    for cue in torch.nonzero(common & (later < 0.02 * spread[0]))[:16, 0]:
        gone_at = int((spread[:, cue] < 0.02 * spread[0, cue]).float().argmax())
        others = _standardized(features[:, gone_at])
        correlations = _standardized(features[:, 0, cue]) @ others / (len(lasting) - 1)
        if correlations.abs().max() < 0.9:  # or it has only moved, as a ball does
            return True
    return False


def predictability(episodes: list[Trajectory], flatten: FlatObservations) -> Predictability:
    columns = np.random.permutation(flatten.width)[:_MOST_INPUTS]
    parts = zip(*(_transitions(one, flatten, columns) for one in episodes), strict=True)
    inputs, history, following, rewards = (torch.cat(part) for part in parts)
    if len(rewards) < 64:  # nothing can be told, so memory is kept
        return Predictability(0.0, None, 0.0)
    # A feature that drifts is predicted by its change, and one that jumps by its value.
    changes = following - inputs[:, : len(columns)]
    targets = torch.where(changes.std(0) < following.std(0), changes, following)
    varying = torch.nonzero(changes.std(0) > 0)[:, 0]
    targets = torch.cat([targets[:, varying[:_MOST_TARGETS]], rewards], dim=1)
    continuous = (targets != targets.round()).any(0)
    # Or a few collisions would be most of the variance of smooth motion.
    low, high = targets.quantile(torch.tensor([0.05, 0.95]), dim=0)
    is_smooth = (targets != targets.mode(0).values).float().mean(0) > 0.9
    targets = torch.where(is_smooth, targets.clamp(low, high), targets)
    alone = _explained(inputs, targets)
    gains = _explained(torch.cat([inputs, history], dim=1), targets) - alone
    return Predictability(
        float(alone[:-1].mean()) if len(varying) else 0.0,
        float(alone[-1]) if rewards.std() > 1e-6 * rewards.abs().max() else None,
        float((gains * continuous).max()),
    )


def _transitions(one: Trajectory, flatten: FlatObservations, columns: np.ndarray) -> list[Tensor]:
    """For each step but a terminal one: inputs, recent history, the next features, the reward."""
    obs = {key: torch.from_numpy(array)[None] for key, array in one.obs.items()}
    features, actions = flatten(obs)[0][:, columns], torch.from_numpy(one.actions)
    moves = torch.cat([features.diff(dim=0)[:, :_MOST_TARGETS], actions], dim=1)
    padded = nn.functional.pad(moves, (0, 0, _HISTORY, 0))
    history = torch.cat([padded[lag : lag + len(one)] for lag in range(_HISTORY)], dim=1)
    rows = (
        torch.cat([features[:-1], actions], dim=1),
        history,
        features[1:],
        torch.tensor(one.rews),
    )
    return [part[: len(one) - one.terminated] for part in rows]


def _explained(inputs: Tensor, targets: Tensor, updates: int = 150) -> Tensor:
    """R² of each target, on the last quarter of the rows, which are other episodes'."""
    stride = -(-len(inputs) // _MOST_ROWS)
    inputs, targets = (_standardized(rows[::stride]) for rows in (inputs, targets))
    split, layer = len(inputs) * 3 // 4, functools.partial(nn.Linear, out_features=64)
    net = nn.Sequential(layer(inputs.shape[1]), nn.ReLU(), layer(64), nn.ReLU())
    optimizer = torch.optim.Adam(
        net.append(nn.Linear(64, targets.shape[1])).parameters(), fused=True
    )
    for update in range(updates):
        optimizer.param_groups[0]["lr"] = 1e-2 * min(1, 2 - 2 * update / updates)
        rows = torch.randint(split, (256,))
        errors = (net(inputs[rows]) - targets[rows]).square().mean(0)
        optimizer.zero_grad()
        (errors.mean() + errors[-1]).backward()  # the reward weighs as much as all the features
        optimizer.step()
    with torch.no_grad():
        errors = (net(inputs[split:]) - targets[split:]).square().mean(0)
    return (1 - errors / targets[split:].var(0).clamp(min=1e-3)).clamp(min=0)


def _standardized(rows: Tensor) -> Tensor:
    return ((rows - rows.mean(0)) / rows.std(0).clamp(min=1e-6)).clamp(-10, 10)
