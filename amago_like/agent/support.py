"""Keeps a policy near the actions that its logs hold, since no new data corrects an overestimate.

Listed actions follow a clone of the logging policy that is tilted towards high values, and never go
beyond what it might take, as in discrete BCQ (Fujimoto et al., 2019). Others pay for their distance
from the logged ones, as in TD3+BC (Fujimoto and Gu, 2021).

Shapes: T real timesteps, G discounts, A the action's stored width.
"""

import copy
import math

import torch
import torch.distributions as D
from torch import Tensor, nn

from amago_like.agent.steps import Steps
from amago_like.nets.actor_critic.actors import BaseActorHead
from amago_like.nets.layers.statistics import RunningMoments
from amago_like.nets.policy_dists.base import MASKED_LOGIT

_LEAST_LOG_RATIO = math.log(0.02)  # of an action's probability in the logs, to the likeliest one's
_TEMPERATURE = 0.25  # of the tilt, for each unit of the weight
_LOGGED_SHARE = 0.7  # of `mixed`: three departures in a row are then rare
_UPDATES_TO_TRUST, _UPDATES_TO_FADE = 1400, 1000


class SupportConstraint(nn.Module):
    """Holds a clone of the logging policy. The constraint fades once the run collects for itself.

    Args:
        weight: Of the distance from the logged actions.

    Attributes:
        behaviour: The head that clones the stored actions.
        residuals: The moments of their differences from the clone's.
        advantages: The moments of their advantages.
        trust: It rises from 0 to 1 over the first updates, as the critics learn.
        strength: It falls from 1 to 0 over the first updates with collected data.
    """

    pure = fixed_shapes = True
    strength: Tensor
    trust: Tensor
    strength_change: Tensor

    def __init__(self, actor: BaseActorHead, weight: float) -> None:
        super().__init__()
        self.behaviour, self.weight = copy.deepcopy(actor), weight
        self.advantages = RunningMoments(
            torch.zeros(actor.num_gammas, 1), beta=0.02, has_prior=False
        )
        self.residuals = RunningMoments(torch.ones(actor.action_dim), beta=0.02, has_prior=False)
        self.register_buffer("strength", torch.ones(()))
        self.register_buffer("trust", torch.zeros(()))
        # Adopted weights may have let go of other logs. A graph needs this to be a tensor.
        self.register_buffer("strength_change", torch.tensor(0.01), persistent=False)

    def begin_to_fade(self) -> None:
        self.strength_change.fill_(-1 / _UPDATES_TO_FADE)

    def loss(self, steps: Steps, behaviour: D.Distribution, taken: Tensor) -> Tensor:
        """Return the clone's loss on the (1, T, G, A) stored actions."""
        family = self.behaviour.policy_dist
        if self.training:
            self.strength.add_(self.strength_change).clamp_(0, 1)
        if self.training and not family.is_discrete:
            residuals = taken - self._usual(behaviour)
            self.residuals.observe(residuals[0, :, -1], steps.acted.view(-1, 1))
        return -steps.mean(family.log_prob(behaviour, taken))

    def log_prior(self, behaviour: D.Distribution) -> Tensor:
        """Return what is added to the logits of listed actions. It masks the unlogged ones."""
        logits = behaviour.logits.detach()  # type: ignore[attr-defined]
        log_ratios = self.strength * (logits - logits.amax(-1, keepdim=True))
        return log_ratios.masked_fill(log_ratios < _LEAST_LOG_RATIO, MASKED_LOGIT)

    def mixed(self, probs: Tensor, behaviour: D.Distribution) -> Tensor:
        """Return the probabilities of a policy that leaves a share of its steps to the logging one.

        Its values are learned well, since it seldom strays far into states that the logs lack.
        """
        logged = behaviour.probs.detach()  # type: ignore[attr-defined]
        return probs.lerp(logged, self.strength * _LOGGED_SHARE)

    def _usual(self, behaviour: D.Distribution) -> Tensor:
        family = self.behaviour.policy_dist
        return family.stored(family.choose(behaviour, sample=False)).detach()

    @property
    def _deviation(self) -> Tensor:
        return self.residuals.nu.sqrt() + 1e-3

    def for_critics(self, behaviour: D.Distribution, actions: Tensor) -> Tensor:
        """Express (..., G, A) actions by how they differ from the clone's.

        A logged action mostly follows from the history. Critics would read it as a sign of the
        state, and credit it with effects that it does not have (Robinson, 1988).
        """
        residuals = (actions - self._usual(behaviour)) / (2 * self._deviation)
        return actions.lerp(residuals.tanh(), self.strength)

    def value_weight(self, steps: Steps, advantages: Tensor) -> Tensor:
        """Return the (G, 1) weight of values against the logs, given (1, T, G, 1) advantages.

        It makes their usual size 1. At first it is lower, so that the policy is a clone: critics
        learn an action's immediate reward long before its delayed effects.
        """
        if self.training:
            self.advantages.observe(advantages[0], steps.acted[0])
            self.trust.add_(1 / _UPDATES_TO_TRUST).clamp_(max=1)
        return self.trust.square() / self.advantages.nu.sqrt().clamp(min=1e-4)

    def tilted(self, log_prior: Tensor, values: Tensor) -> Tensor:
        """Return the clone's probabilities of listed actions, tilted towards high `values`."""
        return (log_prior + values / (_TEMPERATURE * self.weight)).softmax(-1)

    def penalty(self, steps: Steps, proposed: Tensor) -> Tensor:
        """Return the (1, T, G, 1) cost of actions' distance from the logged ones.

        It is measured in the logs' own spread, so a policy hardly moves where they never vary.
        """
        gaps = (proposed - steps.actions.unsqueeze(2)) / self._deviation
        return self.weight * gaps.square().mean(-1, keepdim=True) / 2
