"""The loss of the actor-critic, from a batch to the critics' TD error and the actor's objective.

Shapes: T real timesteps, C critics, G discounts, A listed actions or an action's stored width.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.distributions as D
from torch import Tensor

from amago_like.agent.base import BaseAgent
from amago_like.agent.networks import ActorCriticNetworks, Encoding
from amago_like.agent.reward_model import Adaptation
from amago_like.agent.steps import Steps
from amago_like.agent.trust_region import TrustRegion
from amago_like.contract import LossOutput
from amago_like.loading import Batch
from amago_like.nets.actor_critic.action_table import greedy_target
from amago_like.nets.layers.activations import LogDict
from amago_like.nets.layers.statistics import PopArtLayer, RewardScale, mean_over_ranks
from amago_like.nets.policy_dists.base import MASKED_LOGIT
from amago_like.system.overrides import overrides

CLONING_WEIGHT, _CAUTIOUS_ENTROPY = 0.3, 0.05
_ENTROPY_COEFF_RATE = 0.02
# An action that is this many deviations of the values worse than the policy divides λ by e.
_TRACE_TOLERANCE = 0.1


class _Values(NamedTuple):
    """What the critics make of a batch, in their own units.

    Attributes:
        output: (1, T, C, G, ...) for the stored actions. It trains the critics and the encoders.
        of_policy: (1, T, C, G, 1) for the policy. It trains only the actor.
        table: (1, T, G, A) for every listed action, averaged over the critics, with no gradient.
    """

    output: Tensor
    of_policy: Tensor
    table: Tensor | None = None


class ActorCriticLosses(ActorCriticNetworks):
    """The half of `Agent` that learns. `Agent` documents and sets what is declared here."""

    averaged_over_ranks = ("log_temperature",)
    log_temperature: Tensor
    popart: PopArtLayer
    reward_scale: RewardScale
    trust_region: TrustRegion | None
    cap_end_penalty: bool
    online_coeff: float
    offline_coeff: float
    entropy_coeff: float
    critic_loss_weight: float
    reward_multiplier: float | None
    n_step: int | None
    td_lambda: float
    cut_traces: bool
    num_critics_td: int | None
    num_actions_for_value_in_critic_loss: int
    num_actions_for_value_in_actor_loss: int
    fake_filter: bool
    fbc_filter_func: Callable[[Tensor], Tensor]
    greedy_temperature: float | None
    soft_temperature: float | None
    target_entropy: float | None

    @property
    def uses_critics(self) -> bool:
        return bool(self.online_coeff) or not self.fake_filter

    @property
    def discounts(self) -> Tensor:
        """The (G,) discounts of the TD targets: `gammas`, unless the acting one adapts."""
        adapted = self._adaptation()
        return self.gammas if adapted is None else adapted.discounts

    def _adaptation(self) -> Adaptation | None:
        if self.reward_model is None:
            return None
        adapted = self.reward_model.adaptation(self.gammas)
        if self._expects_bins:  # whose range is fixed, so their values cannot be centred
            return adapted._replace(offsets=torch.zeros_like(adapted.offsets))
        return adapted

    def loss(self, batch: Batch, log_step: bool = False) -> LossOutput:
        metrics: dict[str, Any] = {}
        log = metrics if log_step else None
        steps = Steps(self.reward_guard(batch))
        # One pass gives each state and its successor; there is no target encoder.
        encoding = self._encode(steps, log)
        policy = self._policy(self.actor, encoding, log)
        taken = self._taken(steps)
        side_losses = self._side_losses(steps, encoding, taken)

        critic_loss, weights, adapted = None, None, None
        actor_loss = taken.new_zeros(*taken.shape[:-1], 1)
        if self.uses_critics:
            if self.reward_model is not None and self.cap_end_penalty:
                steps.rewards = self.reward_model.end_penalty_cap(steps)
            rewards = self._scaled_rewards(steps)
            if self.reward_model is not None and encoding.tokens is not None:
                side_losses["Reward Loss"] = self.reward_model.loss(steps, encoding.tokens, rewards)
                adapted = self._adaptation()
                assert adapted is not None
                metrics |= {"Memory Need": adapted.memory_need, "Reward Noise": adapted.noise}
                # The losses above needed the true ends. Only the TD targets see these.
                steps.dones = self.reward_model.ends_with_time_limit(steps, adapted.memory_need)
            values = self._evaluate_critics(encoding, taken, policy, log)
            with torch.no_grad():
                advantages = (self._values(values.output) - values.of_policy).mean(2)
                next_values = self._target_values(encoding, policy)
                targets = self._targets(steps, rewards, next_values, advantages, adapted)
                if self.training:
                    self.popart.update_stats(targets, steps.acted)
                if self.offline_coeff and not self.fake_filter:
                    weights = self.fbc_filter_func(advantages).float()
            critic_loss = self._critic_loss(values.output, targets.unsqueeze(2))
            if self.online_coeff:
                objective = self._policy_objective(
                    encoding, policy, values, taken, advantages, adapted
                )
                if self.support is not None:
                    kept = self._kept_to_logs(steps, encoding, policy, values, advantages)
                    objective = objective.lerp(kept, self.support.strength)
                actor_loss = (
                    self._trust_region_penalty(steps, policy) - self.online_coeff * objective
                )
            if log_step:
                metrics |= self._value_metrics(steps, values.output, targets, weights)
        if self.offline_coeff:
            log_probs = self.actor.policy_dist.log_prob(policy, taken)
            cloning = log_probs if weights is None else weights * log_probs
            actor_loss = actor_loss - self.offline_coeff * cloning
        actor_loss = actor_loss - self._entropy_bonus(steps, policy)
        if log_step:
            # Nothing random follows in this batch, so a sampled estimate cannot change the run.
            with torch.no_grad():
                entropy = self.actor.policy_dist.entropy(policy)
            metrics["Policy Entropy"] = steps.mean(entropy[..., -1, :])
        total, parts = self._total(steps, actor_loss, critic_loss, adapted)
        total = total + sum(side_losses.values()) if side_losses else total
        return LossOutput(total, metrics | parts | side_losses, encoding.replay_updates)

    def auxiliary_loss(self, features: Tensor, batch: Batch) -> Tensor | None:
        """Override this to train the encoders on a loss of your own, which is added to the total.

        Args:
            features: (B, L, `state_dim`), as the actor and critics get them, and zero in the
                padding. `batch.learned_steps` marks the timesteps that have a transition.
        """
        return None

    def _taken(self, steps: Steps) -> Tensor:
        """Return the (1, T, G, A) stored actions, as one-hots if they are listed."""
        actions = steps.actions
        if self.table is not None and not self.discrete:
            actions = self.table(actions).float()
        return actions.unsqueeze(2).expand(-1, -1, len(self.gammas), -1)

    def _side_losses(self, steps: Steps, encoding: Encoding, taken: Tensor) -> dict[str, Tensor]:
        """Return the losses of the other heads and of the user, which share the encoders."""
        losses = {}
        if self.support is not None and encoding.behaviour is not None:
            losses["Behaviour Loss"] = self.support.loss(steps, encoding.behaviour, taken)
        if self.explorer is not None:
            losses["Explorer Loss"] = self.explorer.loss(steps, encoding.states, encoding.legal)
        if overrides(self, ActorCriticLosses, "auxiliary_loss"):  # or unpacking would be wasted
            auxiliary = self.auxiliary_loss(steps.packing.unpack(encoding.states[0]), steps.batch)
            if auxiliary is not None:
                losses["Auxiliary Loss"] = auxiliary
        return losses

    # The critics

    def _evaluate_critics(
        self, encoding: Encoding, taken: Tensor, policy: D.Distribution, log: LogDict
    ) -> _Values:
        if self.table is not None:
            table = self.critics.listed_values(encoding.states, encoding.keys, log)
            of_policy = _expectation(table.detach(), self._evaluated_probs(encoding, policy))
            return _Values(_expectation(table, taken), of_policy, table.detach().mean(2))
        with torch.set_grad_enabled(torch.is_grad_enabled() and bool(self.online_coeff)):
            count = self.num_actions_for_value_in_actor_loss
            proposed = self.actor.policy_dist.sample(policy, count)
        taken, proposed = (self._for_critics(encoding, one) for one in (taken[None], proposed))
        output, of_proposed = self.critics.judge(encoding.states, taken, proposed, log)
        return _Values(output.squeeze(0).float(), self._values(of_proposed).mean(0))

    def _evaluated_probs(self, encoding: Encoding, policy: D.Distribution) -> Tensor:
        """Return the probabilities of listed actions under which the critics learn values."""
        probs = policy.probs  # type: ignore[attr-defined]
        if self.support is None or encoding.behaviour is None:
            return probs
        return self.support.mixed(probs, encoding.behaviour)

    def _for_critics(self, encoding: Encoding, actions: Tensor) -> Tensor:
        if self.support is None or encoding.behaviour is None:
            return actions
        return self.support.for_critics(encoding.behaviour, actions)

    def _target_values(self, encoding: Encoding, policy: D.Distribution) -> Tensor:
        """Return each state's (1, T, G, 1) value by the target networks, in return units."""
        encoding = encoding._replace(states=encoding.states.detach())
        if self.target_actor is not None:
            policy = self._policy(self.target_actor, encoding)
        if self.table is not None:
            table = self.target_critics.listed_values(encoding.states, encoding.keys)
            values = _expectation(table, self._evaluated_probs(encoding, policy))
        else:
            count = self.num_actions_for_value_in_critic_loss
            actions = self._for_critics(encoding, self.actor.policy_dist.sample(policy, count))
            values = self._values(self.target_critics(encoding.states, actions)).mean(0)
        if self.num_critics_td is not None:
            # A random subset for each step and discount (Chen et al., 2021).
            shape = (*values.shape[:2], self.num_critics_td, *values.shape[3:])
            values = values.gather(2, torch.randint(self.num_critics, shape, device=values.device))
        return self._in_returns(self._over_critics(values))

    def _over_critics(self, values: Tensor) -> Tensor:
        """Take the minimum, as in TD3, unless the expectation is exact or no actor seeks Q."""
        is_exact = self.table is not None and self.num_critics_td is None
        return values.mean(2) if is_exact or not self.online_coeff else values.min(2).values

    def _targets(
        self,
        steps: Steps,
        rewards: Tensor,
        next_values: Tensor,
        advantages: Tensor,
        adapted: Adaptation | None,
    ) -> Tensor:
        """Return the (1, T, G, 1) λ-returns, less any offsets of `adapted`."""
        decay: Tensor | float = self.td_lambda
        if self.cut_traces:
            shortfall = self._in_returns(advantages).clamp(max=0) / self.popart.sigma
            decay = decay * (shortfall / _TRACE_TOLERANCE).exp()
        discounts = self.gammas
        if adapted is not None:
            decay = decay ** (1 / adapted.stretch)  # so that cut traces lengthen too
            decay = decay * (1 - adapted.noise)  # since noisy later rewards would drown this one
            # The offsets would dwarf the differences between states (Naik et al., 2024).
            discounts = adapted.discounts
            rewards = rewards - adapted.offsets * (1 - discounts[:, None] * (1 - steps.dones))
        if self.support is None:
            return steps.targets(rewards, next_values, discounts, self.n_step, decay)
        # On a log, short traces underrate delayed effects, and no new data shows the mistake. So
        # later actions' advantages are taken off in place of a cut (Harutyunyan et al., 2016).
        strength = self.support.strength
        decay = decay + strength * (self.td_lambda - decay)
        gains = strength * self._in_returns(advantages)
        return gains + steps.targets(rewards - gains, next_values, discounts, self.n_step, decay)

    def _uncentred(self, returns: Tensor) -> Tensor:
        """Add the offsets, which the critics leave out, to (..., G, 1) values."""
        adapted = self._adaptation()
        return returns if adapted is None else returns + adapted.offsets

    def _scaled_rewards(self, steps: Steps) -> Tensor:
        if self.reward_multiplier is None:
            return self.reward_scale(steps.rewards, steps.acted)
        return self.reward_multiplier * steps.rewards

    # The actor

    def _policy_objective(
        self,
        encoding: Encoding,
        policy: D.Distribution,
        values: _Values,
        taken: Tensor,
        advantages: Tensor,
        adapted: Adaptation | None,
    ) -> Tensor:
        """Return the (1, T, G, 1) objective by which the policy follows the critics."""
        returns = self._over_critics(self._in_returns(values.of_policy))
        value = self.popart.normalize_values(returns)
        if self.table is None or values.table is None:
            return value
        legal = None if encoding.legal is None else self.table(encoding.legal).unsqueeze(2)
        if (log_prior := self._log_prior(encoding)) is not None:
            is_logged = log_prior > MASKED_LOGIT / 2
            legal = is_logged if legal is None else legal & is_logged
        family = self.actor.policy_dist
        if self.soft_temperature is not None:
            logits = self._in_returns(values.table) / (self.soft_temperature * self.popart.sigma)
            logits = logits if legal is None else logits.masked_fill(~legal, MASKED_LOGIT)
            return family.log_prob(policy, logits.softmax(-1))
        if self.greedy_temperature is None:
            return value
        wanted = greedy_target(values.table, legal, self.greedy_temperature)
        greedy = family.log_prob(policy, wanted)
        if adapted is None:
            return greedy
        # A greedy policy would chase the noise that the critics fit. AMAGO's objective averages it.
        cloning = (advantages > 0) * family.log_prob(policy, taken)
        cautious = value + _CAUTIOUS_ENTROPY * family.entropy(policy) + CLONING_WEIGHT * cloning
        return greedy.lerp(cautious, adapted.memory_need)

    def _kept_to_logs(
        self,
        steps: Steps,
        encoding: Encoding,
        policy: D.Distribution,
        values: _Values,
        advantages: Tensor,
    ) -> Tensor:
        """Return the (1, T, G, 1) objective of a policy that has only logs to go by."""
        assert self.support is not None
        family, log_prior = self.actor.policy_dist, self._log_prior(encoding)
        weight = self.support.value_weight(steps, advantages)
        if values.table is not None and log_prior is not None:
            return family.log_prob(policy, self.support.tilted(log_prior, weight * values.table))
        value = weight * self._over_critics(values.of_policy)
        return value - self.support.penalty(steps, family.sample(policy, 1)[0])

    def _entropy_bonus(self, steps: Steps, policy: D.Distribution) -> Tensor | float:
        """Return the (1, T, G, 1) bonus, and move its tuned part towards `target_entropy`."""
        target = self.target_entropy if self.table is None else None
        if target is None and not self.entropy_coeff:
            return 0.0
        entropy = self.actor.policy_dist.entropy(policy)
        if target is None:
            return self.entropy_coeff * entropy
        # While the policy keeps to its logs, they decide its spread.
        freedom = 1.0 if self.support is None else 1 - self.support.strength
        bonus = entropy * (self.entropy_coeff + freedom * self.log_temperature.exp())
        if self.training:
            per_dimension = mean_over_ranks(steps.mean(entropy.detach())) / self.action_dim
            shortfall = freedom * (target - per_dimension).clamp(-1, 1).nan_to_num()
            self.log_temperature.add_(shortfall, alpha=_ENTROPY_COEFF_RATE).clamp_(max=0)
        return bonus

    def _trust_region_penalty(self, steps: Steps, policy: D.Distribution) -> Tensor | float:
        """Return the actor's (1, T, G, 1) penalty for unbounded actions that are untried."""
        if self.trust_region is None:
            return 0.0
        # A penalty on samples would outweigh a faint slope, and hold the policy in mid-range.
        family = self.actor.policy_dist
        proposed = family.stored(family.choose(policy, sample=False))
        return self.online_coeff * self.trust_region(proposed, steps.actions)

    # How a critic's output is read. `MultiTaskAgent` differs in these alone.
    _expects_bins = False

    def _values(self, output: Tensor) -> Tensor:
        """Values (..., 1) in the units that advantages are measured in."""
        return output.float()

    def _in_returns(self, values: Tensor) -> Tensor:
        return self.popart(values, normalized=False)

    def _critic_loss(self, output: Tensor, targets: Tensor) -> Tensor:
        return ((self._in_returns(output) - targets) / self.popart.sigma).square()

    # Means and metrics

    def _total(
        self,
        steps: Steps,
        actor_losses: Tensor,
        critic_losses: Tensor | None,
        adapted: Adaptation | None,
    ) -> tuple[Tensor, dict[str, Any]]:
        if adapted is not None and critic_losses is not None:
            # Short horizons teach a memory what the reward depends on. Where that is known already,
            # their large errors at rare events would only crowd out the discount that acts.
            auxiliary = adapted.memory_need.expand(len(self.gammas) - 1)
            weights = torch.cat([auxiliary, auxiliary.new_ones(1)])[:, None]
            weights = weights / weights.mean()
            actor_losses, critic_losses = weights * actor_losses, weights * critic_losses
        actor_loss, counted = self._mean(steps, actor_losses, "edit_actor_mask")
        critic_loss: Tensor | float = 0.0
        if critic_losses is not None:
            critic_loss, _ = self._mean(steps, critic_losses, "edit_critic_mask")
        rows, width = steps.packing.rows, steps.packing.width
        total = actor_loss + self.critic_loss_weight * critic_loss
        metrics: dict[str, Any] = {
            "Actor Loss": actor_loss,
            "Critic Loss": critic_loss,
            "Sequence Length": width,
            "Batch Size (in Timesteps)": rows * (width - 1),  # with the padding
            "Unmasked Batch Size (in Timesteps)": counted,
        }
        return total, metrics

    def _mean(self, steps: Steps, losses: Tensor, hook_name: str) -> tuple[Tensor, Tensor | int]:
        if not overrides(self, BaseAgent, hook_name):
            return steps.mean(losses), steps.transitions
        return steps.edited_mean(losses, getattr(self, hook_name))

    @torch.no_grad()
    def _value_metrics(
        self, steps: Steps, output: Tensor, targets: Tensor, weights: Tensor | None
    ) -> dict[str, Tensor]:
        """For the acting discount, in scaled return units."""
        q = self._uncentred(self._in_returns(self._values(output)))
        values = {
            "Q(s, a)": q,
            "TD Target": self._uncentred(targets),
            "Mean Cloning Weight": weights,
        }
        means = {name: steps.mean(x[..., -1, :]) for name, x in values.items() if x is not None}
        return means | {"PopArt Sigma": self.popart.sigma[-1, 0]}

    @torch.no_grad()
    def get_values(self, batch: Batch) -> dict[str, Tensor]:
        """What the cloning filter sees, each (B, L-1, G, 1); `state_mask` marks real steps."""
        was_training = self.training
        try:
            steps = Steps(batch)
            encoding = self.eval()._encode(steps, None)
            policy = self._policy(self.actor, encoding)
            output, v_s, _ = self._evaluate_critics(encoding, self._taken(steps), policy, None)
        finally:
            self.train(was_training)
        q_sa = self._values(output)
        advantage = (q_sa - v_s).mean(2)
        weights = (
            torch.ones_like(advantage) if self.fake_filter else self.fbc_filter_func(advantage)
        )
        values = {
            "q_sa": q_sa.mean(2),
            "v_s": v_s.mean(2),
            "advantage": advantage,
            "filter_weights": weights.float(),
            "q_sa_std": q_sa.std(2, correction=0),
            "v_s_std": v_s.std(2, correction=0),
        }
        padded = {name: steps.pad(value) for name, value in values.items()}
        return padded | {"state_mask": steps.pad_mask(padded["q_sa"])}

    def first_values(self, batch: Batch) -> tuple[Tensor, float] | None:
        if not self.uses_critics:
            return None
        values = self._in_returns(self.get_values(batch)["v_s"])
        values = self._uncentred(values)[:, 0, -1, 0]
        scale = self.reward_multiplier or self.reward_scale(values.new_ones(()), values)
        return values / scale, float(self.discounts[-1])


def _expectation(table: Tensor, probs: Tensor) -> Tensor:
    """(1, T, C, G, A) values under (1, T, G, A) probabilities, to (1, T, C, G, 1)."""
    return (table * probs.unsqueeze(2)).sum(-1, keepdim=True)
