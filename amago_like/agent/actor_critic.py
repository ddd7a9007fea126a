"""AMAGO's off-policy actor-critic (Grigsby et al., 2024).

This module has its settings and its loss, and `networks` has the rest.

Shapes: T real timesteps, C critics, G discounts, A listed actions or an action's stored width.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributions as D
from gymnasium import spaces
from torch import Tensor

from amago_like.agent.base import BaseAgent
from amago_like.agent.discount import FIRST_HORIZON
from amago_like.agent.explorer import Explorer
from amago_like.agent.filters import binary_filter
from amago_like.agent.networks import ActorCriticNetworks, Encoding
from amago_like.agent.reward_model import RewardModel
from amago_like.agent.steps import Steps
from amago_like.agent.trust_region import TrustRegion
from amago_like.contract import LossOutput
from amago_like.errors import ConfigError
from amago_like.loading import Batch
from amago_like.nets.actor_critic.action_table import ActionTable, greedy_target
from amago_like.nets.actor_critic.actors import LEGAL_ACTIONS, Actor, BaseActorHead
from amago_like.nets.actor_critic.critics import (
    BaseCriticHead,
    NCritics,
    NCriticsTwoHot,
    typical_returns,
)
from amago_like.nets.capabilities import declares
from amago_like.nets.layers.activations import LogDict
from amago_like.nets.layers.statistics import PopArtLayer, RewardScale, mean_over_ranks
from amago_like.nets.traj_encoders import TrajEncoder
from amago_like.nets.tstep_encoders import TstepEncoder, require_key
from amago_like.registry import register_agent
from amago_like.settings import (
    Count,
    CountOrInf,
    Fraction,
    NonNegative,
    Positive,
    Size,
    configurable,
)
from amago_like.spaces import ACTION_MASK, action_codec
from amago_like.system.overrides import overrides

__all__ = ["Agent", "Multigammas"]

_EXTRA_GAMMAS = (0.1, 0.9, 0.95, 0.97, 0.99, 0.995)
_CLONING_WEIGHT, _CAUTIOUS_ENTROPY = 0.3, 0.05
_FIRST_ENTROPY_COEFF, _ENTROPY_COEFF_RATE = 0.01, 0.02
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


@configurable("agent")
class Multigammas:
    """Auxiliary discount factors, learned beside the acting one as extra tasks for the encoders.

    Args:
        discrete: The auxiliary discounts where actions are listed, as those of a Discrete are.
        continuous: Those for every other action space.
    """

    def __init__(
        self,
        discrete: Sequence[Fraction] = _EXTRA_GAMMAS,
        continuous: Sequence[Fraction] = _EXTRA_GAMMAS,
    ) -> None:
        self.discrete, self.continuous = list(discrete), list(continuous)


@register_agent("agent")
@configurable("agent")
class Agent(ActorCriticNetworks):
    """One sequence model, trained through an actor and a critic ensemble for several discounts.

    Args:
        num_critics: Size of the critic ensemble.
        num_critics_td: Target critics behind each TD target, as in REDQ. They are drawn with
            replacement, so it may exceed `num_critics`. None takes all: their mean where actions
            are listed, since an exact expectation needs no pessimism, and otherwise their minimum.
        online_coeff: Weight of the actor loss that maximises Q.
        offline_coeff: Weight of filtered behaviour cloning of the stored actions. None is 0, or
            0.3 if cloning is asked for by `fake_filter`, another filter or no online loss.
        critic_loss_weight: Weight of the critics' TD loss, against 1 for the actor loss.
        gamma: Discount factor of the policy that acts. None starts at 0.99, and lets the
            `reward_model` raise it towards 0.999 where rewards are dense.
        reward_multiplier: Reward scale; aim for scaled returns between 1 and 100,000. None divides
            rewards by their running root mean square, and sizes each critic output by its
            discount's horizon.
        tau: Polyak averaging coefficient for the target networks.
        fake_filter: Plain behaviour cloning: every action has weight 1. With no online term, the
            critics are then skipped.
        num_actions_for_value_in_critic_loss: Actions sampled to estimate V(s') in the TD target.
            `Agent` takes the exact expectation over Discrete actions instead.
        num_actions_for_value_in_actor_loss: Likewise for V(s), in the actor loss and advantages.
        fbc_filter_func: Maps an action's advantage to its weight in filtered behaviour cloning.
        popart: PopArt normalisation of each discount's value targets.
        use_target_actor: A Polyak-averaged actor, not the live one, acts in the TD target.
        use_multigamma: Also learn the auxiliary discounts of `Multigammas`.
        n_step: The most rewards in a TD target. None takes all that the window has.
        actor_type, critic_type: The classes of the policy head and of the critic ensemble.
        pass_obs_keys_to_actor: Observation keys that also reach the actor head directly.
        entropy_coeff: Coefficient of the entropy bonus in the actor loss.
        burn_in: Timesteps before each window that are encoded to warm up the memory, and that
            carry no loss (Kapturowski et al., 2019).
        store_states: Start each window from a stored recurrent state, which acting records and
            updates refresh. For encoders whose state is one tensor, such as the GRU and Mamba.
        td_lambda: λ of Peng's Q(λ) (Peng and Williams, 1994), within those `n_step` rewards.
        cut_traces: Shrink λ at a stored action that is clearly worse than the policy, so that
            exploration is not blamed on the steps before it.
        list_actions: Give each of up to 1,024 combinations of a MultiDiscrete its own output.
        greedy_temperature: For listed actions, the online loss fits the policy to the softmax of
            the advantages, in units of their spread, at this temperature. None maximises Q.
        target_entropy: For sampled actions, a further entropy bonus is tuned to hold this many
            nats for each dimension, as in SAC (Haarnoja et al., 2018). None adds none.
        action_memory: For listed actions, the width of a memory of what each last led to.
        action_memory_for: The fewest and the most actions for which that memory is kept.
        direct_path: The heads see the timestep's embedding beside the sequence model's output.
        transition_width: If positive, the timestep encoder reads the observation alone. Tokens of
            this width add how it has changed, and the previous reward and action. A subclass with
            its own `get_state_embedding` has neither these tokens nor a `reward_model`.
        explorer: Train an `Explorer` too, which `HeldEpsilonGreedy` lets play in some envs.
        reward_model: Measure how much of the reward the latest step leaves unexplained. The more
            there is, the longer the windows, the shorter the traces, and the less greedy the actor.
    """

    pure = fixed_shapes = True
    averaged_over_ranks = ("log_temperature",)
    log_temperature: Tensor

    def __init__(
        self,
        obs_space: spaces.Dict,
        rl2_space: spaces.Box,
        action_space: spaces.Space,
        max_seq_len: int,
        tstep_encoder_type: type[TstepEncoder],
        traj_encoder_type: type[TrajEncoder],
        num_critics: Size = 4,
        num_critics_td: Size | None = 2,
        online_coeff: NonNegative = 1.0,
        offline_coeff: NonNegative | None = 0.1,
        critic_loss_weight: NonNegative = 10.0,
        gamma: Fraction | None = 0.999,
        reward_multiplier: Positive | None = 10.0,
        tau: Fraction = 0.003,
        fake_filter: bool = False,
        num_actions_for_value_in_critic_loss: Size = 1,
        num_actions_for_value_in_actor_loss: Size = 1,
        fbc_filter_func: Callable[[Tensor], Tensor] = binary_filter,
        popart: bool = True,
        use_target_actor: bool = True,
        use_multigamma: bool = True,
        n_step: Size | None = 1,
        actor_type: type[BaseActorHead] = Actor,
        critic_type: type[BaseCriticHead] = NCritics,
        pass_obs_keys_to_actor: Sequence[str] | None = None,
        entropy_coeff: NonNegative = 0.0,
        burn_in: Count = 0,
        store_states: bool = False,
        td_lambda: Fraction = 1.0,
        cut_traces: bool = False,
        list_actions: bool = False,
        greedy_temperature: Positive | None = None,
        target_entropy: float | None = None,
        action_memory: Count = 0,
        action_memory_for: tuple[Count, CountOrInf] = (0, math.inf),
        direct_path: bool = False,
        transition_width: Count = 0,
        explorer: bool = False,
        reward_model: bool = False,
    ) -> None:
        own_encoding = overrides(type(self), ActorCriticNetworks, "get_state_embedding")
        self._transition_width = 0 if own_encoding else transition_width  # for `init_encoders`
        super().__init__(
            obs_space, rl2_space, action_space, max_seq_len, tstep_encoder_type, traj_encoder_type
        )
        self.num_critics, self.num_critics_td = num_critics, num_critics_td
        if offline_coeff is None:
            filter_name = getattr(fbc_filter_func, "__name__", None)  # gin wraps what it hands over
            clones = fake_filter or not online_coeff or filter_name != binary_filter.__name__
            offline_coeff = _CLONING_WEIGHT if clones else 0.0
        self.online_coeff, self.offline_coeff = online_coeff, offline_coeff
        self.critic_loss_weight, self.entropy_coeff = critic_loss_weight, entropy_coeff
        self.reward_multiplier, self.tau, self.n_step = reward_multiplier, tau, n_step
        self.fake_filter, self.fbc_filter_func = fake_filter, fbc_filter_func
        self.num_actions_for_value_in_critic_loss = num_actions_for_value_in_critic_loss
        self.num_actions_for_value_in_actor_loss = num_actions_for_value_in_actor_loss
        self.use_target_actor = use_target_actor
        self.td_lambda, self.cut_traces = td_lambda, cut_traces
        self.greedy_temperature, self.target_entropy = greedy_temperature, target_entropy
        self._burn_in, self._store_states = burn_in, store_states
        self.actor_type, self.critic_type = actor_type, critic_type
        self.pass_obs_keys_to_actor = list(pass_obs_keys_to_actor or ())
        for key in self.pass_obs_keys_to_actor:
            require_key(obs_space, key)
        self._actor_inputs = {key: key for key in self.pass_obs_keys_to_actor}
        if action_codec(action_space).is_masked_in(obs_space):
            self._actor_inputs[LEGAL_ACTIONS] = ACTION_MASK

        self._add_paths(direct_path)
        listed = self.discrete or (list_actions and ActionTable.fits(action_space))
        self._add_table(listed and not self._expects_bins, action_memory, action_memory_for)
        extra = Multigammas()
        gammas = (extra.discrete if listed else extra.continuous) if use_multigamma else []
        gammas = [*gammas, 1 - 1 / FIRST_HORIZON if gamma is None else gamma]
        self.register_buffer("gammas", torch.tensor(gammas, dtype=torch.float32), False)
        self._adapts_discount = gamma is None
        scales: dict[str, Any] = {}
        if reward_multiplier is None:
            self.reward_scale = RewardScale()
            scales["init_nu"] = typical_returns(self.gammas).square().tolist()
        self.popart = PopArtLayer(len(self.gammas), enabled=popart, **scales)
        unbounded = action_codec(action_space).unbounded
        self.trust_region = TrustRegion(unbounded) if unbounded.any() else None
        first = torch.tensor(math.log(_FIRST_ENTROPY_COEFF))
        self.register_buffer("log_temperature", first, persistent=target_entropy is not None)
        self.init_actor_critic()
        self.explorer = None
        if explorer:
            self.explorer = Explorer(self._explorable_space(), action_space, self.state_dim)
        self.reward_model = None
        if reward_model and self.uses_critics and not own_encoding:
            self.reward_model = RewardModel(self.traj_encoder.tstep_dim, self.action_dim)
        self.init_extra_networks()
        self._refuse_impossible_settings()
        if not self.uses_critics:
            self.critics.requires_grad_(False)
        self.hard_sync_targets()

    def init_extra_networks(self) -> None:
        """A hook for subclasses. Whatever it adds is trained too."""

    def auxiliary_loss(self, features: Tensor, batch: Batch) -> Tensor | None:
        """Override this to train the encoders on a loss of your own, which is added to the total.

        Args:
            features: (B, L, `state_dim`), as the actor and critics get them, and zero in the
                padding. `batch.learned_steps` marks the timesteps that have a transition.
        """
        return None

    def _refuse_impossible_settings(self) -> None:
        name = type(self).__name__
        if self.online_coeff and not self.actor.actions_differentiable:
            raise ConfigError(
                f"A {type(self.actor.policy_dist).__name__} policy cannot follow a critic's "
                f"gradient. Set {name}.online_coeff = 0."
            )
        if self._store_states and not declares(self.traj_encoder, "carries_state"):
            raise ConfigError(
                f"{name}.store_states needs an encoder that declares `carries_state`, and "
                f"{type(self.traj_encoder).__name__} does not. Use {name}.burn_in instead."
            )
        if isinstance(self.critics, NCriticsTwoHot) != self._expects_bins:
            raise ConfigError(
                f"{name} cannot use {type(self.critics).__name__}: Agent takes NCritics, and "
                "MultiTaskAgent takes NCriticsTwoHot."
            )

    @property
    def uses_critics(self) -> bool:
        return bool(self.online_coeff) or not self.fake_filter

    @property
    def discounts(self) -> Tensor:
        """The (G,) discounts of the TD targets: `gammas`, unless the acting one adapts."""
        if self.reward_model is None or not self._adapts_discount:
            return self.gammas
        return torch.cat([self.gammas[:-1], self.reward_model.gamma[None]])

    def loss(self, batch: Batch, log_step: bool = False) -> LossOutput:
        metrics: dict[str, Any] = {}
        log = metrics if log_step else None
        steps = Steps(self.reward_guard(batch))
        # One pass gives each state and its successor; there is no target encoder.
        encoding = self._encode(steps, log)
        policy = self._policy(self.actor, encoding, log)
        taken = self._taken(steps)
        side_losses = self._side_losses(steps, encoding)

        critic_loss, weights = None, None
        actor_loss = taken.new_zeros(*taken.shape[:-1], 1)
        if self.uses_critics:
            rewards = self._scaled_rewards(steps)
            if self.reward_model is not None and encoding.tokens is not None:
                side_losses["Reward Loss"] = self.reward_model.loss(steps, encoding.tokens, rewards)
                metrics["Memory Need"] = self.reward_model.memory_need
                metrics["Reward Noise"] = self.reward_model.noise
                steps.dones = self.reward_model.ends_with_time_limit(steps)
            values = self._evaluate_critics(encoding, taken, policy, log)
            with torch.no_grad():
                advantages = (self._values(values.output) - values.of_policy).mean(2)
                next_values = self._target_values(encoding, policy)
                decay = self._trace_decay(advantages)
                targets = steps.targets(rewards, next_values, self.discounts, self.n_step, decay)
                if self.training:
                    self.popart.update_stats(targets, steps.acted)
                if self.offline_coeff and not self.fake_filter:
                    weights = self.fbc_filter_func(advantages).float()
            critic_loss = self._critic_loss(values.output, targets.unsqueeze(2))
            if self.online_coeff:
                objective = self._improvement(encoding, policy, values, taken, advantages)
                actor_loss = self._overreach(steps, policy) - self.online_coeff * objective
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
        total, parts = self._total(steps, actor_loss, critic_loss)
        total = total + sum(side_losses.values()) if side_losses else total
        return LossOutput(total, metrics | parts | side_losses, encoding.replay_updates)

    def _taken(self, steps: Steps) -> Tensor:
        """Return the (1, T, G, A) stored actions, as one-hots if they are listed."""
        actions = steps.actions
        if self.table is not None and not self.discrete:
            actions = self.table(actions).float()
        return actions.unsqueeze(2).expand(-1, -1, len(self.gammas), -1)

    def _side_losses(self, steps: Steps, encoding: Encoding) -> dict[str, Tensor]:
        """Return the losses of the explorer and of the user, which share the encoders."""
        losses = {}
        if self.explorer is not None:
            losses["Explorer Loss"] = self.explorer.loss(steps, encoding.states, encoding.legal)
        if overrides(self, Agent, "auxiliary_loss"):  # or unpacking would be wasted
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
            of_policy = _expectation(table.detach(), policy.probs)  # type: ignore[attr-defined]
            return _Values(_expectation(table, taken), of_policy, table.detach().mean(2))
        with torch.set_grad_enabled(torch.is_grad_enabled() and bool(self.online_coeff)):
            count = self.num_actions_for_value_in_actor_loss
            proposed = self.actor.policy_dist.sample(policy, count)
        output, of_proposed = self.critics.judge(encoding.states, taken[None], proposed, log)
        return _Values(output.squeeze(0).float(), self._values(of_proposed).mean(0))

    def _target_values(self, encoding: Encoding, policy: D.Distribution) -> Tensor:
        """Return each state's (1, T, G, 1) value by the target networks, in return units."""
        encoding = encoding._replace(states=encoding.states.detach())
        if self.target_actor is not None:
            policy = self._policy(self.target_actor, encoding)
        if self.table is not None:
            table = self.target_critics.listed_values(encoding.states, encoding.keys)
            values = _expectation(table, policy.probs)  # type: ignore[attr-defined]
        else:
            count = self.num_actions_for_value_in_critic_loss
            actions = self.actor.policy_dist.sample(policy, count)
            values = self._values(self.target_critics(encoding.states, actions)).mean(0)
        if self.num_critics_td is not None:
            # A random subset for each step and discount (Chen et al., 2021).
            shape = (*values.shape[:2], self.num_critics_td, *values.shape[3:])
            values = values.gather(2, torch.randint(self.num_critics, shape, device=values.device))
        return self._in_returns(self._over_critics(values))

    def _over_critics(self, values: Tensor) -> Tensor:
        """The minimum offsets an actor's search for overestimates; without one it only misleads."""
        is_exact = self.table is not None and self.num_critics_td is None
        return values.mean(2) if is_exact or not self.online_coeff else values.min(2).values

    def _trace_decay(self, advantages: Tensor) -> Tensor | float:
        """Return the λ by which each step's return counts towards the step before it."""
        decay: Tensor | float = self.td_lambda
        if self.reward_model is not None:  # noisy later rewards would drown out this step's
            decay = decay * (1 - self.reward_model.noise)
        if self.cut_traces:
            shortfall = self._in_returns(advantages).clamp(max=0) / self.popart.sigma
            decay = decay * (shortfall / _TRACE_TOLERANCE).exp()
        return decay

    def _scaled_rewards(self, steps: Steps) -> Tensor:
        if self.reward_multiplier is None:
            return self.reward_scale(steps.rewards, steps.acted)
        return self.reward_multiplier * steps.rewards

    # The actor

    def _improvement(
        self,
        encoding: Encoding,
        policy: D.Distribution,
        values: _Values,
        taken: Tensor,
        advantages: Tensor,
    ) -> Tensor:
        """Return the (1, T, G, 1) objective by which the policy follows the critics."""
        returns = self._over_critics(self._in_returns(values.of_policy))
        value = self.popart.normalize_values(returns)
        if self.table is None or values.table is None or self.greedy_temperature is None:
            return value
        legal = None if encoding.legal is None else self.table(encoding.legal).unsqueeze(2)
        wanted = greedy_target(values.table, legal, self.greedy_temperature)
        family = self.actor.policy_dist
        greedy = family.log_prob(policy, wanted)
        if self.reward_model is None:
            return greedy
        # A greedy policy would chase the noise that the critics fit. AMAGO's objective averages it.
        cloning = (advantages > 0) * family.log_prob(policy, taken)
        cautious = value + _CAUTIOUS_ENTROPY * family.entropy(policy) + _CLONING_WEIGHT * cloning
        return greedy.lerp(cautious, self.reward_model.memory_need)

    def _entropy_bonus(self, steps: Steps, policy: D.Distribution) -> Tensor | float:
        """Return the (1, T, G, 1) bonus, and move its tuned part towards `target_entropy`."""
        target = self.target_entropy if self.table is None else None
        if target is None and not self.entropy_coeff:
            return 0.0
        entropy = self.actor.policy_dist.entropy(policy)
        if target is None:
            return self.entropy_coeff * entropy
        bonus = entropy * (self.entropy_coeff + self.log_temperature.exp())
        if self.training:
            per_dimension = mean_over_ranks(steps.mean(entropy.detach())) / self.action_dim
            shortfall = (target - per_dimension).clamp(-1, 1).nan_to_num()
            self.log_temperature.add_(shortfall, alpha=_ENTROPY_COEFF_RATE).clamp_(max=0)
        return bonus

    def _overreach(self, steps: Steps, policy: D.Distribution) -> Tensor | float:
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
        self, steps: Steps, actor_losses: Tensor, critic_losses: Tensor | None
    ) -> tuple[Tensor, dict[str, Any]]:
        if self.reward_model is not None and critic_losses is not None:
            # Short horizons teach a memory what the reward depends on. Where that is known already,
            # their large errors at rare events would only crowd out the discount that acts.
            auxiliary = self.reward_model.memory_need.expand(len(self.gammas) - 1)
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
        q = self._in_returns(self._values(output))
        values = {"Q(s, a)": q, "TD Target": targets, "Mean Cloning Weight": weights}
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
        values = self._in_returns(self.get_values(batch)["v_s"])[:, 0, -1, 0]
        scale = self.reward_multiplier or self.reward_scale(values.new_ones(()), values)
        return values / scale, float(self.discounts[-1])


def _expectation(table: Tensor, probs: Tensor) -> Tensor:
    """(1, T, C, G, A) values under (1, T, G, A) probabilities, to (1, T, C, G, 1)."""
    return (table * probs.unsqueeze(2)).sum(-1, keepdim=True)
