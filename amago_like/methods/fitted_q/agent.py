"""Fitted Q evaluation (Le et al., 2019) with a sequence model.

Shapes: T real timesteps, D features, A the action's stored width.
"""

import math
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from gymnasium import spaces
from torch import Tensor, nn

from amago_like.agent.base import BaseAgent, weight_matrices
from amago_like.agent.steps import Steps
from amago_like.contract import ActOutput, LossOutput, State, StepInput
from amago_like.loading import Batch
from amago_like.nets.ff import MLP, plain_layer_norm
from amago_like.nets.layers.statistics import InputNorm
from amago_like.nets.traj_encoders.direct import DirectPath
from amago_like.settings import Count, Fraction, Positive, Size, configurable

# Each logged observation is given these two as well.
POLICY_ACTION = "action of the evaluated policy"  # in stored form
STEPS_LEFT = "steps left"  # until the end of the longest episode
SAME_ACTION = 2e-3  # stored actions that differ by less count as the same
_NEAR_BOUND = 0.8  # random amounts never hit a bound, so those beyond this stand in for it
_MOST_PREDICTED = 1024  # entries of an observation
_LOSS_WEIGHTS = {"Critic Loss": 1, "Outcome Loss": 20, "Bracket Loss": 4, "Behaviour Loss": 16}


def brackets(logged: Tensor, wanted: Tensor) -> Tensor:
    """Return (..., 2A) marks of the logged entries that are at least, then at most, the wanted.

    Logs cover an action where both happen now and then. For a one-hot, that is where it is taken.
    """
    at_least = (logged >= wanted - SAME_ACTION) | (logged >= _NEAR_BOUND)
    at_most = (logged <= wanted + SAME_ACTION) | (logged <= -_NEAR_BOUND)
    return torch.cat([at_least, at_most], dim=-1)


def centred(rewards: Tensor, is_last: Tensor, left: Tensor, trend: float, gamma: float) -> Tensor:
    """Take `trend` off the reward of every step, up to the end of the longest episode.

    The last step of a shorter episode pays for those it leaves out, so no advantage changes.
    """
    steps = left if gamma == 1 else (1 - gamma**left) / (1 - gamma)
    return rewards - trend * torch.where(is_last, steps, 1)


class Prediction(NamedTuple):
    """What `FittedQ` makes of each timestep.

    Attributes:
        of_logged, of_policy: (..., F) features of the history with the logged action, and with the
            evaluated policy's. Values are linear in them.
        bracket_logits: (..., 2A) for `brackets`.
        logged_action: (..., A) the expected logged action.
    """

    of_logged: Tensor
    of_policy: Tensor
    bracket_logits: Tensor
    logged_action: Tensor


@configurable("methods.fitted_q")
class FittedQ(BaseAgent):
    """Learns the values of the policy whose actions are in the observations. It never acts.

    Its targets are those of Q(λ) with off-policy corrections (Harutyunyan et al., 2016), and the
    end of a logged episode is a real end. The same features predict each reward and next
    observation, which trains a memory sooner. It also predicts the logged actions.

    Args:
        gamma, td_lambda: The discount and the λ of the targets. The estimated return is not
            discounted: `gamma` sets how far the effects of an action are followed.
        burn_in: Timesteps before each window that only warm up the memory.
        d_hidden: Width of the heads' hidden layers.
        value_scale, advantage_scale: Typical sizes of these, which are measured from the logs.
        trend: The logs' mean return for each step of the longest episode. Values leave it out,
            since their fall with time would dwarf the differences between states.
    """

    pure = fixed_shapes = True
    gammas: Tensor

    def __init__(
        self,
        gamma: Fraction = 0.98,
        td_lambda: Fraction = 0.5,
        burn_in: Count = 8,
        d_hidden: Size = 96,
        value_scale: Positive = 1.0,
        advantage_scale: Positive = 1.0,
        trend: float = 0.0,
        **spaces_and_encoders: Any,
    ) -> None:
        super().__init__(**spaces_and_encoders)
        self.gamma, self.td_lambda, self.window_memory = gamma, td_lambda, (burn_in, 0)
        self.value_scale, self.advantage_scale, self.trend = value_scale, advantage_scale, trend
        self.traj_encoder = DirectPath(self.traj_encoder)
        self._predicted = [key for key, leaf in self.obs_space.items() if _is_amounts(key, leaf)]
        outcomes = 1 + sum(math.prod(self.obs_space[key].shape or ()) for key in self._predicted)
        self.outcome_norm = InputNorm(outcomes)
        self.from_state = nn.Linear(self.state_dim, 2 * d_hidden)
        self.from_action = nn.Linear(self.action_dim, d_hidden, bias=False)
        self.state_value = nn.Linear(d_hidden, 1)
        self.action_value = nn.Linear(d_hidden, 1, bias=False)
        self.outcome = nn.Linear(2 * d_hidden, outcomes)
        self.behaviour = MLP(self.state_dim, d_hidden, 1, 3 * self.action_dim, "relu", "layer")
        for weight in (self.state_value.weight, self.action_value.weight):
            nn.init.zeros_(weight)
        self.register_buffer("gammas", torch.tensor([float(gamma)]), persistent=False)

    def outer_layers(self) -> list[Tensor]:
        layers = self.from_action, self.state_value, self.action_value, self.outcome
        weights = [weight_matrices(layer)[-1] for layer in (*layers, self.behaviour)]
        return super().outer_layers() + weights

    def act(
        self, observation: StepInput, state: State, is_first: Tensor, sample: bool = True
    ) -> ActOutput:
        raise NotImplementedError("FittedQ scores another policy, and has none of its own.")

    def predict(self, steps: Steps) -> Prediction:
        """Return (1, T, ...) predictions."""
        batch, packing = steps.batch, steps.packing
        tokens = self.tstep_encoder.forward_packed(batch.obs, batch.rl2s, packing, None)
        states = self.traj_encoder.replay(tokens, steps.times, packing)[None]
        alone, before_action = plain_layer_norm(self.from_state(states)).chunk(2, dim=-1)
        features = [
            torch.cat([alone, before_action + self.from_action(actions)], dim=-1).relu()
            for actions in (steps.actions, packing.pack(batch.obs[POLICY_ACTION])[None])
        ]
        behaviour = self.behaviour(states).split([2 * self.action_dim, self.action_dim], dim=-1)
        return Prediction(*features, *behaviour)

    def loss(self, batch: Batch, log_step: bool = False) -> LossOutput:
        steps = Steps(batch)
        predicted = self.predict(steps)
        wanted = brackets(steps.actions, steps.packing.pack(batch.obs[POLICY_ACTION])[None])
        errors = {
            "Critic Loss": self._td_errors(steps, predicted).square(),
            "Outcome Loss": (self.outcome(predicted.of_logged) - self._outcomes(steps)).square(),
            "Bracket Loss": F.binary_cross_entropy_with_logits(
                predicted.bracket_logits, wanted.float(), reduction="none"
            ),
            "Behaviour Loss": (predicted.logged_action - steps.actions).square(),
        }
        losses = {name: steps.mean(values) for name, values in errors.items()}
        total = torch.stack([_LOSS_WEIGHTS[name] * loss for name, loss in losses.items()]).sum()
        return LossOutput(total, losses, {})

    def _values(self, features: Tensor) -> Tensor:
        """Return (1, T, 1, 1) values, less the trend."""
        alone, with_action = features.chunk(2, dim=-1)
        value = self.value_scale * self.state_value(alone)
        return (value + self.advantage_scale * self.action_value(with_action))[..., None]

    def _td_errors(self, steps: Steps, predicted: Prediction) -> Tensor:
        q = self._values(predicted.of_logged)
        with torch.no_grad():
            value = self._values(predicted.of_policy)
            left = steps.packing.pack(steps.batch.obs[STEPS_LEFT]).view_as(q)
            rewards = centred(steps.rewards, steps.dones > 0, left, self.trend, self.gamma)
            rewards = rewards - (q - value)  # as if the policy had chosen each action
            returns = steps.targets(rewards, value, self.gammas, None, self.td_lambda)
            targets = returns + (q - value)
        return (q - targets) / self.advantage_scale

    def _outcomes(self, steps: Steps) -> Tensor:
        """Return each step's reward and next observation, standardised."""
        packed = [steps.packing.pack(steps.batch.obs[key]) for key in self._predicted]
        following = [values.roll(-1, 0).reshape(len(values), -1).float() for values in packed]
        outcomes = torch.cat([steps.rewards.view(-1, 1), *following], dim=-1)
        if self.training:
            self.outcome_norm.observe(outcomes, steps.acted.view(-1, 1))
        return self.outcome_norm(outcomes).clamp(-20, 20)


def _is_amounts(key: str, space: spaces.Space) -> bool:
    """Return whether this is one of the env's own observations, and a short list of numbers."""
    is_short = isinstance(space, spaces.Box) and math.prod(space.shape) <= _MOST_PREDICTED
    return is_short and key not in (POLICY_ACTION, STEPS_LEFT)
