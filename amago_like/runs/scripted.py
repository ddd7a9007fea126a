"""Agents that act by a user's function, or at random."""

import copy

import numpy as np
import torch
from torch import Tensor

from amago_like.agent import BaseAgent
from amago_like.contract import ActOutput, LossOutput, State, StepInput
from amago_like.envs.oracle import FunctionOracle, Rule, checked_action
from amago_like.envs.vector.group import EnvShape
from amago_like.loading import Batch
from amago_like.spaces import ACTION_MASK, ObservationCodec, action_codec
from amago_like.spaces.observations import as_the_env_gave


class _Scripted(BaseAgent):
    """An agent that has no networks of its own, and acts on a CPU."""

    def __init__(self, shape: EnvShape) -> None:
        torch.nn.Module.__init__(self)
        self._observations = ObservationCodec(shape.observation_space)
        self._actions = action_codec(shape.action_space)

    def init_hidden_state(self, batch_size: int, device: torch.device) -> State:
        return None

    def reset_state(self, state: State, is_first: Tensor) -> State:
        return state  # `act` does it

    def loss(self, batch: Batch, log_step: bool = False) -> LossOutput:
        raise NotImplementedError(f"{type(self).__name__} does not learn.")


class RuleAgent(_Scripted):
    """Acts by a function from the env's observation to its action. Each env has a copy of it."""

    def __init__(self, rule: Rule, shape: EnvShape) -> None:
        super().__init__(shape)
        self._rule, self._own_keys = rule, shape.own_keys

    def init_hidden_state(self, batch_size: int, device: torch.device) -> State:
        return [FunctionOracle(None, self._rule) for _ in range(batch_size)]

    def act(
        self, observation: StepInput, state: State, is_first: Tensor, sample: bool = True
    ) -> ActOutput:
        arrays = {key: values.numpy()[:, 0].copy() for key, values in observation.obs.items()}
        actions = []
        for row, oracle in enumerate(state):
            if observation.time_idxs[row] == 0:
                oracle.reset()
            seen = self._observations.nest({key: array[row] for key, array in arrays.items()})
            action = oracle.act(as_the_env_gave(seen, self._own_keys))
            actions.append(checked_action(oracle, action, self._actions))
        return ActOutput(torch.from_numpy(np.stack(actions)), state, {})


class RandomActions(_Scripted):
    """Replaces a share of an agent's actions with legal draws from the action space.

    Args:
        agent: None takes random actions only.
    """

    def __init__(self, agent: BaseAgent | None, share: float, shape: EnvShape, seed: int) -> None:
        super().__init__(shape)
        self.agent, self._share = agent, share
        self._space = copy.deepcopy(self._actions.env_space)
        self._space.seed(seed)
        self._rng = np.random.default_rng([seed, 1])

    def init_hidden_state(self, batch_size: int, device: torch.device) -> State:
        return self.agent and self.agent.init_hidden_state(batch_size, device)

    def act(
        self, observation: StepInput, state: State, is_first: Tensor, sample: bool = True
    ) -> ActOutput:
        # `reset_state` does not reach the agent inside, so its episodes go by the time index.
        codec, is_first = self._actions, observation.time_idxs.flatten() == 0
        actions = np.concatenate([codec.from_env(self._space.sample()) for _ in is_first])
        if codec.is_masked_in(self._observations.space):
            legal = observation.obs[ACTION_MASK].numpy()[:, 0]
            actions = codec.make_legal(actions, legal, self._rng)
        if self.agent is not None:
            own, state, _ = self.agent.act(observation, state, is_first, sample)
            keeps = self._rng.random((len(actions), 1)) >= self._share
            actions = np.where(keeps, own.numpy().reshape(actions.shape), actions)
        return ActOutput(torch.from_numpy(actions[:, None]), state, {})
