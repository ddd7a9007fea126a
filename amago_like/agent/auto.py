"""The actor-critic of the recipe `auto`, whose losses need no tuning to a task's scales.

Shapes: T real timesteps, C critics, G discounts, A listed actions, K the width of their memory.
"""

import copy
import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from amago_like.agent.actor_critic import Agent
from amago_like.agent.steps import Steps
from amago_like.contract import ActOutput, LossOutput, State, StepInput
from amago_like.errors import ConfigError
from amago_like.loading import Batch
from amago_like.nets.actor_critic.action_table import ActionMemory, ActionTable
from amago_like.nets.actor_critic.actors import LEGAL_ACTIONS
from amago_like.nets.actor_critic.critics import BaseCriticHead, NCritics
from amago_like.nets.layers.activations import short_softmax
from amago_like.nets.layers.statistics import mean_over_ranks
from amago_like.nets.policy_dists.base import MASKED_LOGIT, pick
from amago_like.nets.traj_encoders import IdentityTrajEncoder
from amago_like.nets.traj_encoders.direct import DirectPath
from amago_like.nets.tstep_encoders import Observations
from amago_like.settings import Count, Fraction, Positive, Size, configurable
from amago_like.settings.gin_state import takes_settings_of
from amago_like.spaces import ACTION_MASK

__all__ = ["AutoAgent"]

_TEMPERATURE_RATE, _FIRST_TEMPERATURE = 0.02, 0.01
_SOFTENING = 10.0  # temperature for each unit of share above `soften_above`


class _Terms(NamedTuple):
    """Each is (1, T, G, 1), but for `q`: (1, T, C, G, 1). Values are in return units."""

    q: Tensor
    target_values: Tensor
    actor_loss: Tensor
    entropy: Tensor
    on_policy: Tensor | float = 1.0  # the taken action's probability over the likeliest one's


@configurable("agent")
class AutoAgent(Agent):
    """An `Agent`, with its settings, that has Q(λ) targets and a direct path to its heads.

    Discrete actions, and MultiDiscrete ones with up to 1,024 combinations, get an exact table of
    values. Others are sampled, under an entropy bonus that is tuned as in SAC.

    Args:
        td_lambda: λ of Peng's Q(λ) targets (Peng and Williams, 1994), in place of `n_step`.
        horizon: Steps after which every episode ends for good, so nothing is bootstrapped there.
        greedy_temperature: For a table: fit the policy to the softmax of the advantages, in units
            of their spread in each state, at this temperature. None uses `Agent`'s actor loss.
        action_memory: For a table: the width of a memory of what each action last led to.
        target_entropy: For sampled actions: the entropy to hold, in nats for each action dimension.
            None leaves the bonus at `entropy_coeff`.
        cut_traces: For a table: scale λ by how likely the policy is to take each stored action,
            against its favourite, so that exploration is not blamed on the steps before it.
        soften_above: With `greedy_temperature`, where survival pays: a share of the value of never
            failing. As the mean value passes it, the temperature rises. A policy that never fails
            has the same value everywhere, and would drift with the critics' noise.
    """

    pure = fixed_shapes = True
    averaged_over_ranks = ("log_temperature",)
    log_temperature: Tensor

    @takes_settings_of(Agent)
    def __init__(
        self,
        *args: Any,
        td_lambda: Fraction = 0.8,
        horizon: Size | None = None,
        greedy_temperature: Positive | None = 0.1,
        action_memory: Count = 0,
        target_entropy: float | None = -0.5,
        cut_traces: bool = False,
        soften_above: Fraction | None = None,
        **settings: Any,
    ) -> None:
        self._memory_width = action_memory
        super().__init__(*args, **settings)
        self.td_lambda, self.horizon, self.cut_traces = td_lambda, horizon, cut_traces
        self.greedy_temperature, self.target_entropy = greedy_temperature, target_entropy
        self.soften_above = soften_above
        self.register_buffer("log_temperature", torch.tensor(math.log(_FIRST_TEMPERATURE)))
        if self.fake_filter:
            raise ConfigError("For plain cloning, set Experiment.agent_type = @Agent.")
        if self._store_states and self.action_memory is not None:
            raise ConfigError("Agent.store_states needs AutoAgent.action_memory = 0.")

    def init_encoders(self) -> None:
        super().init_encoders()
        if not isinstance(self.traj_encoder, IdentityTrajEncoder):
            self.traj_encoder = DirectPath(self.traj_encoder)

    def init_actor_critic(self) -> None:
        space: Any = self.action_space
        self.table = ActionTable(space) if ActionTable.fits(space) else None
        self.action_memory = None
        if self.table is None:
            return super().init_actor_critic()
        outputs = self.table.size
        if self._memory_width:
            self.action_memory = ActionMemory(self.state_dim, self._memory_width)
            outputs += self.action_memory.width
        gammas = self.gammas.clone()
        self.actor = self.actor_type(self.state_dim, outputs, True, gammas)
        # One more output is the state's value. The advantages are centred only once they are whole.
        sizes = (self.state_dim, 1 + outputs, True, gammas, self.num_critics)
        self.critics = NCritics(*sizes, dueling=False)
        self.target_critics = copy.deepcopy(self.critics).requires_grad_(False).eval()
        self.target_actor = None

    def describe(self) -> str:
        parts = (self, self.tstep_encoder, getattr(self.traj_encoder, "inner", self.traj_encoder))
        return ", ".join(type(part).__name__ for part in parts)

    # Acting. With a memory of actions, the state is a pair: the encoder's, and that memory's.

    def init_hidden_state(self, batch_size: int, device: torch.device) -> State:
        state = super().init_hidden_state(batch_size, device)
        if self.table is None or self.action_memory is None:
            return state
        return state, self.action_memory.init_state(batch_size, self.table.size, device)

    def reset_state(self, state: State, is_first: Tensor) -> State:
        if self.action_memory is None:
            return super().reset_state(state, is_first)
        encoder_state, memory = state
        cleared = memory.masked_fill(is_first[:, None, None], 0)
        return super().reset_state(encoder_state, is_first), cleared

    def act(
        self, observation: StepInput, state: State, is_first: Tensor, sample: bool = True
    ) -> ActOutput:
        if self.table is None:
            return super().act(observation, state, is_first, sample)
        if state is None:
            state = self.init_hidden_state(len(is_first), is_first.device)
        state, keys = self.reset_state(state, is_first), None
        recorded = self._to_store(state)
        if self.action_memory is None:
            features, state = self.get_state_embedding(*observation, state)
        else:
            features, encoder_state = self.get_state_embedding(*observation, state[0])
            led_here = self.table(observation.rl2s[:, 0, 1:])
            memory = self.action_memory.step(features[:, 0], led_here, state[1])
            state, keys = (encoder_state, memory), memory[..., :-1]
        logits = self._logits(features, keys, observation.obs.get(ACTION_MASK))[:, :, -1]
        chosen = self.table.chosen[pick(logits.softmax(-1), sample)[..., 0]]
        return ActOutput(chosen, state, recorded)

    # Learning

    def loss(self, batch: Batch, log_step: bool = False) -> LossOutput:
        steps = Steps(self.reward_guard(batch), self.horizon)
        states, for_actor, updates = self._encode(steps, None)
        rewards = self._scaled_rewards(steps).detach()
        if self.table is None:
            terms = self._sampled(steps, states, for_actor)
        else:
            terms = self._listed(steps, states, for_actor, rewards)
        with torch.no_grad():
            targets = steps.lambda_targets(
                rewards, terms.target_values, self.gammas, self.td_lambda * terms.on_policy
            )
            if self.training:
                self.popart.update_stats(targets, steps.acted)
        errors = ((terms.q - targets.unsqueeze(2)) / self.popart.sigma).square()
        total, metrics = self._total(steps, states, terms.actor_loss, errors)
        if log_step:
            shown = {"Q(s, a)": terms.q, "TD Target": targets, "Policy Entropy": terms.entropy}
            metrics |= {name: steps.mean(x.detach()[..., -1, :]) for name, x in shown.items()}
            metrics["PopArt Sigma"] = self.popart.sigma[-1, 0]
        return LossOutput(total, metrics, updates)

    def _sampled(self, steps: Steps, states: Tensor, for_actor: Observations) -> _Terms:
        family, policy = self.actor.policy_dist, self.actor(states, straight_from_obs=for_actor)
        taken = steps.actions.unsqueeze(2).expand(-1, -1, len(self.gammas), -1)
        output, of_policy = self._evaluate_critics(states, taken, policy, None)
        with torch.no_grad():
            target_values = self._target_values(states.detach(), policy, for_actor)
        entropy, lowest = family.entropy(policy), self._in_returns(of_policy).amin(2)
        tuned = self.target_entropy is not None
        bonus = entropy * (self.log_temperature.exp() if tuned else self.entropy_coeff)
        gain = self.online_coeff * lowest / self.popart.sigma + bonus
        gain = gain - self._overreach(steps, policy)
        if self.offline_coeff:
            weights = self.fbc_filter_func((output - of_policy).detach().mean(2))
            gain = gain + self.offline_coeff * weights * family.log_prob(policy, taken)
        if self.training and self.target_entropy is not None:
            per_dimension = mean_over_ranks(steps.mean(entropy.detach())) / self.action_dim
            shortfall = (self.target_entropy - per_dimension).clamp(-1, 1).nan_to_num()
            self.log_temperature.add_(shortfall, alpha=_TEMPERATURE_RATE).clamp_(max=0)
        return _Terms(self._in_returns(output), target_values, -gain, entropy)

    def _listed(
        self, steps: Steps, states: Tensor, for_actor: Observations, rewards: Tensor
    ) -> _Terms:
        assert self.table is not None
        keys, mask = self._keys(steps, states), for_actor.get(LEGAL_ACTIONS)
        taken = self.table(steps.actions).byte().argmax(-1).view(1, -1, 1, 1)
        taken = taken.expand(-1, -1, len(self.gammas), -1)
        log_probs = short_softmax(self._logits(states, keys, mask), log=True)
        probs, (gaps, offsets) = log_probs.exp(), self._q(self.critics, states, keys)
        entropy = -(probs * log_probs).sum(-1, keepdim=True)
        with torch.no_grad():
            # The mean of the critics: with an exact expectation, their minimum underestimates.
            of_target = [part.mean(2) for part in self._q(self.target_critics, states, keys)]
            target_values = (of_target[0] * probs).sum(-1, keepdim=True) + of_target[1]
            values = gaps.mean(2)  # without their offset, which the actor's losses ignore
        if self.greedy_temperature is not None:
            wanted = self._greedy(values, mask, self._temperature(steps, target_values, rewards))
            gain = self.online_coeff * (wanted * log_probs).sum(-1, keepdim=True)
        else:
            advantages = (
                values - (probs.detach() * values).sum(-1, keepdim=True)
            ) / self.popart.sigma
            expected = (probs * advantages).sum(-1, keepdim=True)
            weights = self.fbc_filter_func(advantages.gather(-1, taken))
            gain = self.online_coeff * expected + self.entropy_coeff * entropy
            gain = gain + self.offline_coeff * weights * log_probs.gather(-1, taken)
        q = gaps.gather(-1, taken.unsqueeze(2).expand_as(offsets)) + offsets
        terms = _Terms(q, target_values, -gain, entropy)
        if self.cut_traces:
            on_policy = probs.gather(-1, taken) / probs.amax(-1, keepdim=True)
            return terms._replace(on_policy=on_policy.detach())
        return terms

    def _keys(self, steps: Steps, states: Tensor) -> Tensor | None:
        """(T, A, K): what each action last led to."""
        if self.table is None or self.action_memory is None:
            return None
        return self.action_memory(states[0], self.table(steps.batch.rl2s[..., 1:]), steps.packing)

    def _taken_and_expected(
        self, steps: Steps, states: Tensor, for_actor: Observations
    ) -> tuple[Tensor, Tensor]:
        if self.table is None:
            return super()._taken_and_expected(steps, states, for_actor)
        keys = self._keys(steps, states)
        q = torch.add(*self._q(self.critics, states, keys)) / self.popart.sigma
        taken = self.table(steps.actions)[:, :, None, None]
        probs = self._logits(states, keys, for_actor.get(LEGAL_ACTIONS)).softmax(-1).unsqueeze(2)
        return (q * taken).sum(-1, keepdim=True), (q * probs).sum(-1, keepdim=True)

    def _from_filter_units(self, values: Tensor) -> Tensor:
        return self._in_returns(values) if self.table is None else values * self.popart.sigma

    def _temperature(self, steps: Steps, values: Tensor, rewards: Tensor) -> Tensor | float:
        """`values` are the policy's: (1, T, G, 1)."""
        assert self.greedy_temperature is not None
        if self.soften_above is None:
            return self.greedy_temperature
        means = torch.stack([steps.mean(values[:, :, -1]), steps.mean(rewards)])
        value, reward = mean_over_ranks(means)
        share = torch.where(reward > 0, value * (1 - self.gammas[-1]) / reward, 0).clamp(max=1)
        return self.greedy_temperature + _SOFTENING * (share - self.soften_above).clamp(min=0)

    def _greedy(self, values: Tensor, mask: Tensor | None, temperature: Tensor | float) -> Tensor:
        """Action gaps can be a thousandth of a value, so they are measured against each other."""
        assert self.table is not None
        legal = torch.ones_like(values) if mask is None else self.table(mask).unsqueeze(2).float()
        share = legal / legal.sum(-1, keepdim=True).clamp(min=1)
        gaps = values - (share * values).sum(-1, keepdim=True)
        spread = (share * gaps.square()).sum(-1, keepdim=True).sqrt()
        logits = gaps / (temperature * spread + 1e-8)
        return short_softmax(logits.masked_fill(legal == 0, MASKED_LOGIT))

    def _logits(self, states: Tensor, keys: Tensor | None, mask: Tensor | None) -> Tensor:
        """(B, L, G, A)"""
        assert self.table is not None
        logits = _scores(self.actor.outputs(states, None).float(), keys)
        if mask is None:
            return logits
        return logits.masked_fill(~self.table(mask).unsqueeze(2), MASKED_LOGIT)

    def _q(
        self, critics: BaseCriticHead, states: Tensor, keys: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """Q in return units, as the sum of (1, T, C, G, A) gaps and their (1, T, C, G, 1) offset.

        It is a dueling head, whose advantages are in reward units.
        """
        outputs = critics.action_values(states).float()
        value, own = outputs.split([1, outputs.shape[-1] - 1], dim=-1)
        gaps = _scores(own, keys)
        return gaps, self._in_returns(value) - gaps.mean(-1, keepdim=True)


def _scores(outputs: Tensor, keys: Tensor | None) -> Tensor:
    """(B, L, ..., A+K) to (B, L, ..., A): an action's own output, plus a query of its key."""
    if keys is None:
        return outputs
    timesteps, actions, width = keys.shape
    own, query = outputs.reshape(timesteps, -1, actions + width).split([actions, width], dim=-1)
    return torch.baddbmm(own, query, keys.float().mT).float().view(*outputs.shape[:-1], actions)
