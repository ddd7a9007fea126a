"""AMAGO's off-policy actor-critic (Grigsby et al., 2024).

This module has its settings. `networks` builds it and acts, and `losses` has its loss.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from gymnasium import spaces
from torch import Tensor

from amago_like.agent.discount import FIRST_HORIZON
from amago_like.agent.explorer import Explorer
from amago_like.agent.filters import binary_filter
from amago_like.agent.losses import CLONING_WEIGHT, ActorCriticLosses
from amago_like.agent.networks import ActorCriticNetworks
from amago_like.agent.reward_model import RewardModel
from amago_like.agent.support import SupportConstraint
from amago_like.agent.trust_region import TrustRegion
from amago_like.errors import ConfigError
from amago_like.nets.actor_critic.action_table import ActionTable
from amago_like.nets.actor_critic.actors import LEGAL_ACTIONS, Actor, BaseActorHead
from amago_like.nets.actor_critic.critics import (
    BaseCriticHead,
    NCritics,
    NCriticsTwoHot,
    typical_returns,
)
from amago_like.nets.capabilities import declares
from amago_like.nets.layers.statistics import PopArtLayer, RewardScale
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
_FIRST_ENTROPY_COEFF = 0.01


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
class Agent(ActorCriticLosses):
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
            `reward_model` raise it towards 0.999, and λ with it, where rewards are dense.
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
        cap_end_penalty: With a `reward_model`, and rewards that vary at every step, cap a crash's
            penalty at 20 typical rewards. After 1,024 batches the cap doubles every 512.
        keep_to_logs: If positive, the online loss keeps to a clone of the stored actions, until
            1,000 updates after the run begins to collect. A higher value keeps closer.
        soft_temperature: For listed actions, in place of `greedy_temperature`: fit the policy to
            the softmax of the values, at this temperature in standard deviations of the returns.
    """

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
        cap_end_penalty: bool = True,
        keep_to_logs: NonNegative = 0.0,
        soft_temperature: Positive | None = None,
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
            offline_coeff = CLONING_WEIGHT if clones else 0.0
        self.online_coeff, self.offline_coeff = online_coeff, offline_coeff
        self.critic_loss_weight, self.entropy_coeff = critic_loss_weight, entropy_coeff
        self.reward_multiplier, self.tau, self.n_step = reward_multiplier, tau, n_step
        self.fake_filter, self.fbc_filter_func = fake_filter, fbc_filter_func
        self.num_actions_for_value_in_critic_loss = num_actions_for_value_in_critic_loss
        self.num_actions_for_value_in_actor_loss = num_actions_for_value_in_actor_loss
        self.use_target_actor = use_target_actor
        self.td_lambda, self.cut_traces = td_lambda, cut_traces
        self.greedy_temperature, self.target_entropy = greedy_temperature, target_entropy
        self.soft_temperature = soft_temperature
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
        self.support = None
        if keep_to_logs and online_coeff:
            self.support = SupportConstraint(self.actor, keep_to_logs)
        self.explorer = None
        if explorer:
            self.explorer = Explorer(self._explorable_space(), action_space, self.state_dim)
        self.reward_model, self.cap_end_penalty = None, cap_end_penalty
        if reward_model and self.uses_critics and not own_encoding:
            self.reward_model = RewardModel(
                self.traj_encoder.tstep_dim, self.action_dim, gamma is None
            )
        self.init_extra_networks()
        self._refuse_impossible_settings()
        if not self.uses_critics:
            self.critics.requires_grad_(False)
        self.hard_sync_targets()

    def init_extra_networks(self) -> None:
        """A hook for subclasses. Whatever it adds is trained too."""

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
