"""Players for a game's other seats: a user's function, or a network."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map

from amago_like.agent import BaseAgent
from amago_like.contract import State, StepInput
from amago_like.envs.games import Turn
from amago_like.envs.games.seats import seen_by_policy
from amago_like.envs.oracle import FunctionOracle, checked_action
from amago_like.envs.vector.group import EnvShape
from amago_like.nets.layers.attention import KVCache
from amago_like.spaces import ACTION_MASK, ObservationCodec, action_codec
from amago_like.spaces.masks import MaskReader


class RulePlayer:
    """Plays by a function of the env's observation. Each seat of each game has its own copy."""

    def __init__(self, rule: Callable[..., Any], table: Any) -> None:
        self._oracles = defaultdict[object, FunctionOracle](lambda: FunctionOracle(None, rule))
        self._codecs = {one: action_codec(table.action_space(one)) for one in table.possible_agents}

    def act(self, turns: Sequence[Turn]) -> list[Any]:
        actions = []
        for turn in turns:
            oracle, codec = self._oracles[turn.row, turn.seat], self._codecs[turn.seat]
            if turn.is_first:
                oracle.reset()
            actions += codec.to_env_list(
                checked_action(oracle, oracle.act(turn.observation), codec)
            )
        return actions


class NetworkPlayer:
    """Plays one seat in each of `rows` games, with a recurrent state for each.

    Args:
        shape: The spaces that the agent was trained in.
        names: The seats that the agent was trained for.
        samples: Tells whether to sample its actions.
    """

    def __init__(
        self,
        agent: BaseAgent,
        shape: EnvShape,
        names: Sequence[str],
        rows: int,
        samples: Callable[[], bool],
    ) -> None:
        self._agent, self._names, self._samples = agent, names, samples
        self._observations = ObservationCodec(shape.observation_space)
        self._actions = action_codec(shape.action_space)
        self._masks = MaskReader(self._actions) if ACTION_MASK in agent.obs_space.spaces else None
        self._device = next(agent.parameters()).device
        self._obs = self._observations.empty(rows)
        self._rl2s = np.zeros((rows, 1 + self._actions.size), np.float32)
        self._times = np.zeros((rows, 1), np.int64)
        self._state: State = None
        self._row_axes: list[int] = []

    # Envs are stepped in inference mode and reset outside it, and one state serves both.
    @torch.inference_mode(False)
    @torch.no_grad()
    def act(self, turns: Sequence[Turn]) -> list[Any]:
        rows = [turn.row for turn in turns]
        moves, is_first = np.zeros((2, len(self._times)), bool)
        moves[rows], is_first[rows] = True, [turn.is_first for turn in turns]
        for turn in turns:
            seen = seen_by_policy(turn, self._names, self._masks)
            self._observations.write(seen, self._obs, turn.row)
            self._rl2s[turn.row, 0] = turn.reward
        self._rl2s[is_first] = self._times[is_first] = 0
        chosen = self._step(torch.tensor(moves), torch.tensor(is_first))[rows]
        self._rl2s[rows, 1:] = self._actions.to_stored(chosen)
        self._times[rows] += 1
        return self._actions.to_env_list(chosen)

    def _step(self, moves: Tensor, is_first: Tensor) -> np.ndarray:
        """Step the agent in every row, and then put back the state of those that did not move."""
        agent, device = self._agent, self._device
        if agent.training:
            agent.eval()
        if self._state is None:
            self._state = agent.init_hidden_state(len(moves), device)
            # A state may have its rows on any axis. That is the one that grows with their number.
            wider = _changing_parts(agent.init_hidden_state(len(moves) + 1, torch.device("meta")))
            pairs = zip(_changing_parts(self._state), wider, strict=True)
            self._row_axes = [int(np.argmax(np.subtract(b.shape, a.shape))) for a, b in pairs]
        arrays = StepInput(self._obs, self._rl2s, self._times)  # type: ignore[arg-type]
        observation = tree_map(lambda array: torch.tensor(array[:, None], device=device), arrays)
        before = [part.clone() for part in _changing_parts(self._state)]
        action, self._state, _ = agent.act(
            observation, self._state, is_first.to(device), self._samples()
        )
        waiting = (~moves).nonzero()[:, 0].to(device)
        for old, new, axis in zip(
            before, _changing_parts(self._state), self._row_axes, strict=True
        ):
            new.index_copy_(axis, waiting, old.index_select(axis, waiting).to(new.dtype))
        return action.float().cpu().numpy().reshape(len(moves), -1).astype(self._actions.dtype)


def _changing_parts(state: State) -> list[Tensor]:
    """Return the tensors of a state that must be put back to undo a step.

    A cache's keys and values need not be, since the next step writes the same slot.
    """
    parts = []
    for leaf in tree_leaves(state, is_leaf=lambda node: isinstance(node, KVCache)):
        if isinstance(leaf, KVCache):
            parts += [leaf.steps, leaf.slot_steps]
        elif isinstance(leaf, Tensor):
            parts.append(leaf)
    return parts
