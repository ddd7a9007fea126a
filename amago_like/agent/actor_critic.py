"""AMAGO's off-policy actor-critic (Grigsby et al., 2024).

Shapes: T real timesteps, C critics, G discounts, K sampled actions, A the action's stored width.
"""

import copy
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributions as D
from gymnasium import spaces
from torch import Tensor

from amago_like.agent.base import BaseAgent, grad_norm, weight_matrices
from amago_like.agent.filters import binary_filter
from amago_like.agent.steps import Steps, unroll
from amago_like.agent.trust_region import TrustRegion
from amago_like.contract import ActOutput, LossOutput, State, StepInput
from amago_like.errors import ConfigError
from amago_like.loading import Batch
from amago_like.loading.replay.states import MEMORY, state_updates
from amago_like.nets.actor_critic.actors import LEGAL_ACTIONS, Actor, BaseActorHead
from amago_like.nets.actor_critic.critics import (
    BaseCriticHead,
    NCritics,
    NCriticsTwoHot,
    typical_returns,
)
from amago_like.nets.capabilities import declares
from amago_like.nets.layers.activations import LogDict
from amago_like.nets.layers.statistics import PopArtLayer, RewardScale
from amago_like.nets.policy_dists.joint import forced_dist_type
from amago_like.nets.traj_encoders import TrajEncoder
from amago_like.nets.tstep_encoders import Observations, TstepEncoder, require_key
from amago_like.registry import register_agent
from amago_like.settings import Count, Fraction, NonNegative, Positive, Size, configurable
from amago_like.spaces import ACTION_MASK, action_codec
from amago_like.system.overrides import overrides

__all__ = ["Agent", "Multigammas"]

_EXTRA_GAMMAS = (0.1, 0.9, 0.95, 0.97, 0.99, 0.995)
# Of each window. A fused RNN gives only its last state, so each one costs another call.
_STATES_WRITTEN_BACK = 8


@configurable("agent")
class Multigammas:
    """Auxiliary discount factors, learned beside the acting one as extra tasks for the encoders.

    Args:
        discrete: The auxiliary discounts for a Discrete action space.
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
class Agent(BaseAgent):
    """One sequence model, trained through an actor and a critic ensemble for several discounts.

    Args:
        num_critics: Size of the critic ensemble.
        num_critics_td: Target critics behind each TD target, as in REDQ. They are drawn with
            replacement, so it may exceed `num_critics`.
        online_coeff: Weight of the actor loss that maximises Q.
        offline_coeff: Weight of filtered behaviour cloning of the stored actions.
        critic_loss_weight: Weight of the critics' TD loss, against 1 for the actor loss.
        gamma: Discount factor of the policy that acts.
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
        n_step: Length of the n-step return in the TD target.
        actor_type, critic_type: The classes of the policy head and of the critic ensemble.
        pass_obs_keys_to_actor: Observation keys that also reach the actor head directly.
        entropy_coeff: Coefficient of the entropy bonus in the actor loss.
        burn_in: Timesteps before each window that are encoded to warm up the memory, and that
            carry no loss (Kapturowski et al., 2019).
        store_states: Start each window from a stored recurrent state, which acting records and
            updates refresh. For encoders whose state is one tensor, such as the GRU and Mamba.
    """

    gammas: Tensor
    pure = fixed_shapes = True

    def __init__(
        self,
        obs_space: spaces.Dict,
        rl2_space: spaces.Box,
        action_space: spaces.Space,
        max_seq_len: int,
        tstep_encoder_type: type[TstepEncoder],
        traj_encoder_type: type[TrajEncoder],
        num_critics: Size = 4,
        num_critics_td: Size = 2,
        online_coeff: NonNegative = 1.0,
        offline_coeff: NonNegative = 0.1,
        critic_loss_weight: NonNegative = 10.0,
        gamma: Fraction = 0.999,
        reward_multiplier: Positive | None = 10.0,
        tau: Fraction = 0.003,
        fake_filter: bool = False,
        num_actions_for_value_in_critic_loss: Size = 1,
        num_actions_for_value_in_actor_loss: Size = 1,
        fbc_filter_func: Callable[[Tensor], Tensor] = binary_filter,
        popart: bool = True,
        use_target_actor: bool = True,
        use_multigamma: bool = True,
        n_step: Size = 1,
        actor_type: type[BaseActorHead] = Actor,
        critic_type: type[BaseCriticHead] = NCritics,
        pass_obs_keys_to_actor: Sequence[str] | None = None,
        entropy_coeff: NonNegative = 0.0,
        burn_in: Count = 0,
        store_states: bool = False,
    ) -> None:
        super().__init__(
            obs_space, rl2_space, action_space, max_seq_len, tstep_encoder_type, traj_encoder_type
        )
        self.num_critics, self.num_critics_td = num_critics, num_critics_td
        self.online_coeff, self.offline_coeff = online_coeff, offline_coeff
        self.critic_loss_weight, self.entropy_coeff = critic_loss_weight, entropy_coeff
        self.reward_multiplier, self.tau, self.n_step = reward_multiplier, tau, n_step
        self.fake_filter, self.fbc_filter_func = fake_filter, fbc_filter_func
        self.num_actions_for_value_in_critic_loss = num_actions_for_value_in_critic_loss
        self.num_actions_for_value_in_actor_loss = num_actions_for_value_in_actor_loss
        self.use_target_actor = use_target_actor
        self._burn_in, self._store_states = burn_in, store_states
        self.actor_type, self.critic_type = actor_type, critic_type
        self.pass_obs_keys_to_actor = list(pass_obs_keys_to_actor or ())
        for key in self.pass_obs_keys_to_actor:
            require_key(obs_space, key)
        self._actor_inputs = {key: key for key in self.pass_obs_keys_to_actor}
        if action_codec(action_space).is_masked_in(obs_space):
            self._actor_inputs[LEGAL_ACTIONS] = ACTION_MASK

        extra = Multigammas()
        gammas = (extra.discrete if self.discrete else extra.continuous) if use_multigamma else []
        self.register_buffer("gammas", torch.tensor([*gammas, gamma], dtype=torch.float32), False)
        scales: dict[str, Any] = {}
        if reward_multiplier is None:
            self.reward_scale = RewardScale()
            scales["init_nu"] = typical_returns(self.gammas).square().tolist()
        self.popart = PopArtLayer(len(self.gammas), enabled=popart, **scales)
        unbounded = action_codec(action_space).unbounded
        self.trust_region = TrustRegion(unbounded) if unbounded.any() else None
        self.init_actor_critic()
        self.init_extra_networks()
        self._refuse_impossible_settings()
        if not self.uses_critics:
            self.critics.requires_grad_(False)
        self.hard_sync_targets()

    def init_actor_critic(self) -> None:
        shared: dict[str, Any] = {
            "state_dim": self.state_dim,
            "action_dim": self.action_dim,
            "discrete": self.discrete,
            "gammas": self.gammas.clone(),
        }
        self.critics = self.critic_type(**shared, num_critics=self.num_critics)
        self.actor = self.actor_type(**shared, **forced_dist_type(self.action_space))
        self.actor.policy_dist.adapt_to(self.action_space)
        self.critics.adapt_to(self.action_space)
        self.target_critics = copy.deepcopy(self.critics).requires_grad_(False).eval()
        self.target_actor = None
        if self.use_target_actor:
            self.target_actor = copy.deepcopy(self.actor).requires_grad_(False).eval()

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
    def window_memory(self) -> tuple[int, int]:
        """What the dataset is asked for: timesteps of burn-in, and the width of a stored state."""
        if not self._store_states:
            return self._burn_in, 0
        return self._burn_in, self.init_hidden_state(1, self.gammas.device).numel()

    def act(
        self, observation: StepInput, state: State, is_first: Tensor, sample: bool = True
    ) -> ActOutput:
        state = self.reset_state(state, is_first)
        if self._store_states and state is None:
            state = self.init_hidden_state(len(is_first), is_first.device)
        recorded = self._to_store(state)
        features, state = self.get_state_embedding(*observation, state)
        for_actor = {name: observation.obs[key] for name, key in self._actor_inputs.items()}
        action = self.actor.act(features, for_actor, sample)
        return ActOutput(action, state, self.step_extras | recorded)

    def _to_store(self, state: State) -> dict[str, Tensor]:
        return {MEMORY: state.transpose(0, 1).flatten(1).half()} if self._store_states else {}

    def loss(self, batch: Batch, log_step: bool = False) -> LossOutput:
        metrics: dict[str, Any] = {}
        log = metrics if log_step else None
        steps = Steps(self.reward_guard(batch))
        # One pass gives each state and its successor; there is no target encoder.
        states, for_actor, updates = self._encode(steps, log)
        policy = self.actor(states, log_dict=log, straight_from_obs=for_actor)
        taken = steps.actions.unsqueeze(2).expand(-1, -1, len(self.gammas), -1)
        log_probs = self.actor.policy_dist.log_prob(policy, taken)

        critic_loss, weights = None, None
        actor_loss = torch.zeros_like(log_probs)
        if self.uses_critics:
            output, policy_values = self._evaluate_critics(states, taken, policy, log)
            with torch.no_grad():
                values = self._target_values(states.detach(), policy, for_actor)
                targets = self._targets(steps, values)
                if self.training:
                    self.popart.update_stats(targets, steps.acted)
                if self.offline_coeff and not self.fake_filter:
                    advantages = (self._values(output) - policy_values).mean(2)
                    weights = self.fbc_filter_func(advantages).float()
            critic_loss = self._critic_loss(output, targets.unsqueeze(2))
            if self.online_coeff:
                lowest = self._in_returns(policy_values).min(dim=2).values
                actor_loss = -self.online_coeff * self.popart.normalize_values(lowest)
                actor_loss = actor_loss + self._overreach(steps, policy)
            if log_step:
                metrics |= self._value_metrics(steps, output, targets, weights)
        if self.offline_coeff:
            cloning = log_probs if weights is None else weights * log_probs
            actor_loss = actor_loss - self.offline_coeff * cloning
        if self.entropy_coeff:
            actor_loss = actor_loss - self.entropy_coeff * self.actor.policy_dist.entropy(policy)
        if log_step:
            # Nothing random follows in this batch, so a sampled estimate cannot change the run.
            with torch.no_grad():
                entropy = self.actor.policy_dist.entropy(policy)
            metrics["Policy Entropy"] = steps.mean(entropy[..., -1, :])
        total, parts = self._total(steps, states, actor_loss, critic_loss)
        return LossOutput(total, metrics | parts, updates)

    def _encode(self, steps: Steps, log: LogDict) -> tuple[Tensor, Observations, dict[str, Tensor]]:
        """(1, T, D) states, the observations that go straight to the actor, and replay updates."""
        batch, packing = steps.batch, steps.packing
        updates: dict[str, Tensor] = {}
        # An override must shape training as it does acting.
        overridden = overrides(self, BaseAgent, "get_state_embedding")
        tokens = None
        if not overridden:
            tokens = self.tstep_encoder.forward_packed(batch.obs, batch.rl2s, packing, log)
        if self._store_states and batch.states is not None:
            padded, updates = self._unroll(
                batch, None if tokens is None else packing.unpack(tokens)
            )
            states = packing.pack(padded)
        elif tokens is None:
            inputs = batch.obs, batch.rl2s, batch.time_idxs
            states = packing.pack(self.get_state_embedding(*inputs)[0])
        elif self._burn_in:
            states = self.traj_encoder.replay(tokens, steps.times, packing)
        else:
            states = self.traj_encoder.forward_packed(tokens, steps.times, packing, log)
        for_actor = {n: packing.pack(batch.obs[key])[None] for n, key in self._actor_inputs.items()}
        return states[None], for_actor, updates

    def _unroll(self, batch: Batch, tokens: Tensor | None) -> tuple[Tensor, dict[str, Tensor]]:
        """(B, L, D) features from the stored states, and fresh states to store."""
        assert batch.states is not None
        times, (rows, width, _) = batch.time_idxs, batch.rl2s.shape

        def advance(span: slice, state: Tensor) -> tuple[Tensor, Tensor]:
            if tokens is not None:
                return self.traj_encoder(tokens[:, span], times[:, span], state)
            obs = {key: values[:, span] for key, values in batch.obs.items()}
            return self.get_state_embedding(obs, batch.rl2s[:, span], times[:, span], state)

        initial = self.init_hidden_state(rows, times.device).transpose(0, 1)
        stored = torch.where(times[:, 0] == 0, initial.flatten(1), batch.states.float())
        stride = math.ceil((width - 1) / _STATES_WRITTEN_BACK)
        cuts = range(stride, width, stride)
        features, fresh = unroll(advance, stored.view(initial.shape), cuts)
        return features, state_updates(fresh.flatten(2), cuts)

    def _evaluate_critics(
        self, states: Tensor, taken: Tensor, policy: D.Distribution, log: LogDict
    ) -> tuple[Tensor, Tensor]:
        """The critics' output for the stored actions, and their value of the policy.

        The first trains the critics and the encoders. The second, (1, T, C, G, 1), trains only
        through the actor.
        """
        if self._sums_over_actions:
            table = self.critics.action_values(states, log).float()
            return _expectation(table, taken), _expectation(table.detach(), policy.probs)  # type: ignore[attr-defined]
        with torch.set_grad_enabled(torch.is_grad_enabled() and bool(self.online_coeff)):
            proposed = self.actor.policy_dist.sample(
                policy, self.num_actions_for_value_in_actor_loss
            )
        output, of_proposed = self.critics.judge(states, taken[None], proposed, log)
        return output.squeeze(0).float(), self._values(of_proposed).mean(0)

    def _overreach(self, steps: Steps, policy: D.Distribution) -> Tensor | float:
        """Return the actor's (1, T, G, 1) penalty for unbounded actions that are untried."""
        if self.trust_region is None or not self.online_coeff:
            return 0.0
        # A penalty on samples would outweigh a faint slope, and hold the policy in mid-range.
        family = self.actor.policy_dist
        proposed = family.stored(family.choose(policy, sample=False))
        return self.online_coeff * self.trust_region(proposed, steps.actions)

    def _target_values(
        self, states: Tensor, policy: D.Distribution, for_actor: Observations
    ) -> Tensor:
        """Each state's value by the target networks: (1, T, G, 1), in return units."""
        if self.target_actor is not None:
            policy = self.target_actor(states, straight_from_obs=for_actor)
        if self._sums_over_actions:
            table = self.target_critics.action_values(states).float()
            values = _expectation(table, policy.probs)  # type: ignore[attr-defined]
        else:
            actions = self.actor.policy_dist.sample(
                policy, self.num_actions_for_value_in_critic_loss
            )
            values = self._values(self.target_critics(states, actions)).mean(0)
        # A random subset for each step and discount (Chen et al., 2021). The minimum offsets
        # the actor's search for overestimates; without that search it only underestimates.
        shape = (*values.shape[:2], self.num_critics_td, *values.shape[3:])
        subset = values.gather(2, torch.randint(self.num_critics, shape, device=values.device))
        return self._in_returns(subset.amin(2) if self.online_coeff else subset.mean(2))

    def _targets(self, steps: Steps, values: Tensor) -> Tensor:
        """(1, T, G, 1) in return units, shared by all critics."""
        return steps.targets(self._scaled_rewards(steps), values, self.gammas, self.n_step)

    def _scaled_rewards(self, steps: Steps) -> Tensor:
        if self.reward_multiplier is None:
            return self.reward_scale(steps.rewards, steps.acted)
        return self.reward_multiplier * steps.rewards

    # How a critic's output is read. `MultiTaskAgent` differs in these alone.
    _expects_bins = False

    @property
    def _sums_over_actions(self) -> bool:
        return self.discrete and not self._expects_bins

    def _values(self, output: Tensor) -> Tensor:
        """Values (..., 1) in the units that advantages are measured in."""
        return output.float()

    def _in_returns(self, values: Tensor) -> Tensor:
        return self.popart(values, normalized=False)

    def _critic_loss(self, output: Tensor, targets: Tensor) -> Tensor:
        return ((self._in_returns(output) - targets) / self.popart.sigma).square()

    def _total(
        self, steps: Steps, states: Tensor, actor_losses: Tensor, critic_losses: Tensor | None
    ) -> tuple[Tensor, dict[str, Any]]:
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
        if overrides(self, Agent, "auxiliary_loss"):  # or unpacking would be wasted
            auxiliary = self.auxiliary_loss(steps.packing.unpack(states[0]), steps.batch)
            if auxiliary is not None:
                total, metrics["Auxiliary Loss"] = total + auxiliary, auxiliary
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
            states, for_actor, _ = self.eval()._encode(steps, None)
            q_sa, v_s = self._taken_and_expected(steps, states, for_actor)
        finally:
            self.train(was_training)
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
        values = self._from_filter_units(self.get_values(batch)["v_s"])[:, 0, -1, 0]
        scale = self.reward_multiplier or self.reward_scale(values.new_ones(()), values)
        return values / scale, float(self.gammas[-1])

    def _from_filter_units(self, values: Tensor) -> Tensor:
        return self._in_returns(values)

    def _taken_and_expected(
        self, steps: Steps, states: Tensor, for_actor: Observations
    ) -> tuple[Tensor, Tensor]:
        """Q(s, a) and V(s) in the critics' units, each (1, T, C, G, 1)."""
        policy = self.actor(states, straight_from_obs=for_actor)
        taken = steps.actions.unsqueeze(2).expand(-1, -1, len(self.gammas), -1)
        output, v_s = self._evaluate_critics(states, taken, policy, None)
        return self._values(output), v_s

    def outer_layers(self) -> list[Tensor]:
        last = [weight_matrices(head)[-1:] for head in (self.actor, self.critics)]
        return super().outer_layers() + last[0] + last[1]

    def _live_and_target(self) -> list[tuple[torch.nn.Module, torch.nn.Module]]:
        pairs = [(self.critics, self.target_critics), (self.actor, self.target_actor)]
        return [(live, target) for live, target in pairs if target is not None]

    def train(self, mode: bool = True) -> "Agent":
        super().train(mode)
        for _, target in self._live_and_target():
            target.eval()
        return self

    def hard_sync_targets(self) -> None:
        for live, target in self._live_and_target():
            target.load_state_dict(live.state_dict())

    @torch.no_grad()
    def soft_sync_targets(self) -> None:
        rate = self.tau * self.step_applied
        for live, target in self._live_and_target():
            moving: list[Tensor] = list(target.parameters())
            rates: Any = [rate] * len(moving) if isinstance(rate, Tensor) else rate
            torch._foreach_lerp_(moving, list(live.parameters()), rates)
            for target_buffer, buffer in zip(target.buffers(), live.buffers(), strict=True):
                target_buffer.copy_(buffer)

    def get_grad_norms(self) -> dict[str, Tensor]:
        heads = {"Actor Grad Norm": self.actor, "Critic Grad Norm": self.critics}
        return super().get_grad_norms() | {name: grad_norm(head) for name, head in heads.items()}


def _expectation(table: Tensor, probs: Tensor) -> Tensor:
    """(1, T, C, G, A) values under (1, T, G, A) probabilities, to (1, T, C, G, 1)."""
    return (table * probs.unsqueeze(2)).sum(-1, keepdim=True)
