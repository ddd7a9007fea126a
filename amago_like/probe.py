"""Plays an env at random for a moment, and works out the settings of the recipe `auto`."""

import functools
import time
from contextlib import closing
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from amago_like.engine.acting.pools import build_pool
from amago_like.envs import EnvPool
from amago_like.envs.exploration import HeldEpsilonGreedy
from amago_like.experiment import Experiment
from amago_like.loading.replay.writer import MemoryWriter
from amago_like.nets.actor_critic.action_table import ActionTable
from amago_like.nets.traj_encoders import IdentityTrajEncoder
from amago_like.nets.tstep_encoders import FlatObservations
from amago_like.seeding import borrowed_globals
from amago_like.trajectory import Trajectory

__all__: list[str] = []

_FEWEST_STEPS, _MOST_STEPS, _MOST_SECONDS = 250, 1000, 3.0
_MOST_INPUTS, _MOST_TARGETS, _MOST_ROWS, _HISTORY = 512, 64, 8000, 4
_LONGEST_CONTEXT, _FEWEST_ACTIONS_TO_REMEMBER = 256, 8


class Choice(NamedTuple):
    reason: str
    settings: dict[str, object]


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


def suggest(plan: Experiment) -> list[Choice]:
    """The same env gives the same choices, whatever the run's seed."""
    writer, explore = MemoryWriter(), HeldEpsilonGreedy
    with borrowed_globals(0):
        with closing(
            build_pool(plan, plan.train_makers, "make_train_env", 0, explore, writer)
        ) as envs:
            _play(envs)
        episodes = writer.take()
        found = predictability(episodes, FlatObservations(envs.single_observation_space))
    actions = (
        ActionTable(envs.single_action_space).size
        if ActionTable.fits(envs.single_action_space)
        else 0
    )  # type: ignore[arg-type]
    choices = _memory(found, episodes, actions)
    if not actions:
        sampled = {"Agent.use_multigamma": False, "NCritics.n_layers": 2, "Agent.offline_coeff": 0}
        choices.append(Choice("actions are too many to list, so critics judge samples", sampled))
    return choices


def _play(envs: EnvPool) -> None:
    """Until each env has ended an episode, as far as the limits allow."""
    envs.reset()
    idle = np.zeros((envs.num_envs, envs.action_codec.width), envs.action_codec.dtype)
    ended, deadline = np.zeros(envs.num_envs, bool), time.monotonic() + _MOST_SECONDS
    while envs.steps < (_FEWEST_STEPS if ended.all() else _MOST_STEPS):
        envs.set_exploration_steps(0)  # which keeps every action random
        _, _, terminated, truncated, _ = envs.step(idle)
        ended |= terminated | truncated
        if time.monotonic() > deadline:
            break
    envs.close_open_trajectories()
    envs.save_finished_trajs()


def _memory(found: Predictability, episodes: list[Trajectory], actions: int) -> list[Choice]:
    if found.reward is not None and found.reward < 0.5:
        return _whole_episodes(found.reward, episodes, actions)
    plain = found.observation >= 0.95 or found.reward is not None
    if found.history_gain < 0.3 and plain:
        reason = "the observation and action tell what happens next, so no memory is needed"
        return [Choice(reason, _NO_MEMORY)]
    reason = "recent steps tell" if found.history_gain >= 0.3 else "the observation may not tell"
    return [Choice(f"{reason} what happens next, so the context is 32", _SHORT_MEMORY)]


def _whole_episodes(reward: float, episodes: list[Trajectory], actions: int) -> list[Choice]:
    longest = max(map(len, episodes))
    reason = f"an observation explains {reward:.0%} of the reward, so memory is long"
    # With room to spare, since episodes may grow as the policy learns.
    context = min(_LONGEST_CONTEXT, max(32, 2 * longest))
    choices = [Choice(reason, _LONG_MEMORY | {"Experiment.max_seq_len": context})]
    if {len(one) for one in episodes if one.truncated} == {longest}:
        reason = f"episodes are cut at {longest} steps, which a long memory can count"
        choices.append(Choice(reason, {"AutoAgent.horizon": longest}))
    if actions >= _FEWEST_ACTIONS_TO_REMEMBER:
        reason = f"each of {actions} actions gets a memory of what it last led to"
        choices.append(Choice(reason, {"AutoAgent.action_memory": 8}))
    return choices


_NO_MEMORY: dict[str, object] = {
    "Experiment.traj_encoder_type": IdentityTrajEncoder,
    "Experiment.max_seq_len": 3,
    "Experiment.batch_timesteps": 384,
    "Experiment.train_timesteps_per_epoch": 32,
    "Experiment.learning_rate": 2e-3,
    "Experiment.lr_decay_after": 1000,
    "Agent.use_multigamma": False,
    "HeldEpsilonGreedy.steps_anneal": 2000,
    "FFTstepEncoder.hide_rl2s": True,
    "FFTstepEncoder.out_norm": "layer",
    **dict.fromkeys(["FFTstepEncoder.d_hidden", "FFTstepEncoder.d_output"], 128),
    **dict.fromkeys(["Actor.d_hidden", "NCritics.d_hidden"], 128),
}
_SHORT_MEMORY: dict[str, object] = {"Experiment.max_seq_len": 32}
_LONG_MEMORY: dict[str, object] = {
    "Experiment.parallel_actors": 32,
    "HeldEpsilonGreedy.longest_hold": 1,
    "HeldEpsilonGreedy.steps_anneal": 320,
    "AutoAgent.greedy_temperature": None,
}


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
    alone = _explained(inputs, targets)
    gains = _explained(torch.cat([inputs, history], dim=1), targets) - alone
    continuous = torch.cat([(one != one.round()).any()[None] for one in targets.T])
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
