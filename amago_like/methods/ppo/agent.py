"""PPO's networks, advantages and loss. Shapes: B slices, T steps that are learned from."""

import copy
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn

from amago_like.agent.base import BaseAgent, grad_norm, weight_matrices
from amago_like.agent.steps import unroll
from amago_like.contract import ActOutput, LossOutput, State, StepInput
from amago_like.loading import Batch
from amago_like.loading.protocols import RankGroup
from amago_like.methods.ppo.advantages import joined_advantages, pooled_moments
from amago_like.methods.ppo.dataset import FragmentDataset
from amago_like.methods.ppo.fragments import LOG_PROB, Slices
from amago_like.nets.actor_critic.actors import LEGAL_ACTIONS, Actor, BaseActorHead
from amago_like.nets.capabilities import declares
from amago_like.nets.ff import MLP, SigmaReparam
from amago_like.nets.layers.packing import Packing
from amago_like.nets.layers.statistics import ValueScale
from amago_like.nets.policy_dists.joint import forced_dist_type
from amago_like.nets.traj_encoders import TrajEncoder
from amago_like.nets.tstep_encoders import TstepEncoder
from amago_like.registry import register_agent
from amago_like.settings import Count, Fraction, NonNegative, Positive, Size, configurable
from amago_like.spaces import ACTION_MASK, action_codec
from amago_like.trajectory import Trajectory

_POLICY_PARTS = ("tstep_encoder", "traj_encoder", "actor")
_MAX_LOG_RATIO = 50.0


@register_agent("ppo")
@configurable("methods.ppo")
class PPOAgent(BaseAgent):
    """A PPO agent, whose policy head and value head share their encoders.

    Args:
        gamma: Discount factor.
        gae_lambda: The lambda of generalised advantage estimation (GAE).
        clip_range: PPO's epsilon: the probability ratio is clipped to 1 +/- this.
        value_clip_range: Clip on the change in a normalised value prediction. None does not clip.
        critic_loss_weight: Coefficient of the value loss.
        entropy_coeff: Coefficient of the entropy bonus.
        normalize_advantages: Standardise advantages over the whole iteration, on all ranks.
        value_warmup_iterations: Iterations at the start in which only the value head is trained.
        kl_coeff: Coefficient of the KL penalty to the policy that the run started with.
        kl_decay: Factor by which `kl_coeff` is multiplied at each iteration.
        max_stale_weight: Cap on the importance weight of data from older weights (Hilton et al.,
            2022).
        actor_type: The class of the policy head.
        value_layers, value_width: Hidden layers of the value head, and units in each.
    """

    dataset_type = FragmentDataset
    pure = fixed_shapes = True
    has_held_out_loss = False  # its loss is relative to the policy that collected
    _iteration: Tensor

    def __init__(
        self,
        obs_space: spaces.Dict,
        rl2_space: spaces.Box,
        action_space: spaces.Space,
        max_seq_len: int,
        tstep_encoder_type: type[TstepEncoder],
        traj_encoder_type: type[TrajEncoder],
        gamma: Fraction = 0.99,
        gae_lambda: Fraction = 0.95,
        clip_range: Positive = 0.2,
        value_clip_range: Positive | None = None,
        critic_loss_weight: NonNegative = 0.5,
        entropy_coeff: NonNegative = 0.003,
        normalize_advantages: bool = True,
        value_warmup_iterations: Count = 0,
        kl_coeff: NonNegative = 0.0,
        kl_decay: Fraction = 0.9995,
        max_stale_weight: Positive = 2.0,
        actor_type: type[BaseActorHead] = Actor,
        value_layers: Count = 1,
        value_width: Size = 64,
    ) -> None:
        super().__init__(
            obs_space, rl2_space, action_space, max_seq_len, tstep_encoder_type, traj_encoder_type
        )
        self.gamma, self.gae_lambda = gamma, gae_lambda
        self.clip_range, self.value_clip_range = clip_range, value_clip_range
        self.critic_loss_weight, self.entropy_coeff = critic_loss_weight, entropy_coeff
        self.normalize_advantages = normalize_advantages
        self.value_warmup_iterations = value_warmup_iterations
        self.kl_coeff, self.kl_decay, self.max_stale_weight = kl_coeff, kl_decay, max_stale_weight
        self.register_buffer("_iteration", torch.tensor(0), persistent=False)
        self.iteration = 0
        self._masked = action_codec(action_space).is_masked_in(obs_space)

        self.actor = actor_type(
            state_dim=self.state_dim,
            action_dim=self.action_dim,
            discrete=self.discrete,
            gammas=torch.tensor([gamma]),
            **forced_dist_type(action_space, sum_bits=True),
        )
        self.actor.policy_dist.adapt_to(action_space)
        if isinstance(self.actor, Actor):  # start wide, since PPO has no other exploration
            self.actor.mlp.output.get_parameter("bias").data += self.actor.policy_dist.wide_start()
        self.value_head = MLP(self.state_dim, value_width, value_layers, 1, "relu", "layer")
        for parameter in self.value_head.output.parameters():
            nn.init.zeros_(parameter)
        self.value_scale = ValueScale()
        self.reference: Any = None
        if kl_coeff:
            copies = {name: copy.deepcopy(getattr(self, name)) for name in _POLICY_PARTS}
            self.reference = nn.ModuleDict(copies).requires_grad_(False)

        # A recurrent state is stored with each fragment. Other encoders get a burn-in.
        state = self.traj_encoder.init_hidden_state(1, torch.device("cpu"))
        self.stores_state = isinstance(state, Tensor) and declares(
            self.traj_encoder, "carries_state"
        )
        self.prefix_length = 0 if state is None or self.stores_state else self.traj_encoder.reach
        self.train()

    @property
    def iteration(self) -> int:
        """The iteration that was last prepared. It is kept on the device, for a graph to read."""
        return int(self._iteration)

    @iteration.setter
    def iteration(self, number: int) -> None:
        self._iteration.fill_(number)
        self._only_values_learn = number < self.value_warmup_iterations

    def train(self, mode: bool = True) -> "PPOAgent":
        """Keep dropout and moving statistics off, since either would move the ratio by itself."""
        super().train(False)
        for module in (m for name in _POLICY_PARTS for m in getattr(self, name).modules()):
            # cuDNN has no backward pass otherwise, and a spectral norm must follow its weights.
            if isinstance(module, nn.RNNBase | SigmaReparam):
                module.train(mode)
        self.training = mode
        return self

    @torch.no_grad()
    def observe_inputs(self, batch: Batch) -> None:
        """Let the timestep encoder's statistics move, once, on all ranks together."""
        try:
            self.tstep_encoder.train().forward_packed(batch.obs, batch.rl2s, batch.packing())
        finally:
            self.tstep_encoder.eval()

    # Acting

    @property
    def _carries_reference(self) -> bool:
        """Whether the second half of the state's first axis belongs to the reference policy."""
        return self.reference is not None and self.stores_state

    def init_hidden_state(self, batch_size: int, device: torch.device) -> Any:
        state = super().init_hidden_state(batch_size, device)
        return torch.cat([state, state]) if self._carries_reference else state

    def act(
        self, observation: StepInput, state: State, is_first: Tensor, sample: bool = True
    ) -> ActOutput:
        state = self.reset_state(state, is_first)
        obs, rl2s, time_idxs = observation
        if self._carries_reference:
            state, theirs = state.chunk(2)
            tokens = self.reference.tstep_encoder(obs, rl2s)
            _, theirs = self.reference.traj_encoder(tokens, time_idxs, theirs)
        features, state = self.get_state_embedding(obs, rl2s, time_idxs, state)
        if self._carries_reference:
            state = torch.cat([state, theirs])
        legal = {LEGAL_ACTIONS: obs[ACTION_MASK]} if self._masked else None
        family = self.actor.policy_dist
        policy = family(self.actor.outputs(features, legal)[..., 0, :])
        actions = family.choose(policy, sample)
        log_probs = family.log_prob(policy, family.stored(actions))[:, -1, 0]
        return ActOutput(actions, state, {LOG_PROB: log_probs})

    # Learning

    def _unroll(
        self, nets: Any, batch: Batch, steps: Packing, state: Any
    ) -> tuple[Tensor, Tensor, Any]:
        """Run this policy, or the reference, over a batch.

        Returns (B, L, D) features, (T, outputs) of the actor, and the state before timestep L-1.
        """
        packing, times = batch.packing(), batch.time_idxs
        tokens = nets.tstep_encoder.forward_packed(batch.obs, batch.rl2s, packing)
        if state is None:
            features = nets.traj_encoder.replay(tokens, packing.pack(times).flatten(), packing)
            features = packing.unpack(features)
        else:
            tokens = packing.unpack(tokens)
            features, state = unroll(
                lambda span, state: nets.traj_encoder(tokens[:, span], times[:, span], state),
                state,
                cuts=[packing.width - 1],
            )
            state = state[:, 0].transpose(0, 1)
        legal = {LEGAL_ACTIONS: _steps(steps, batch.obs[ACTION_MASK])[None]} if self._masked else {}
        return features, nets.actor.outputs(_steps(steps, features)[None], legal)[0, :, 0], state

    def _states(self, batch: Batch) -> tuple[Any, ...]:
        """Return the batch's stored states for this policy, and for the reference."""
        if self._carries_reference and batch.states is not None:
            return batch.states.chunk(2, dim=1)
        return batch.states, None

    def _log_probs(self, policy: Any, batch: Batch, steps: Packing) -> Tensor:
        return self.actor.policy_dist.log_prob(policy, _steps(steps, batch.actions))[:, 0]

    @torch.no_grad()
    def recompute(self, batch: Batch) -> tuple[dict[str, Tensor], Tensor, Tensor | None]:
        """Recompute a batch's log-probabilities and values with the present weights.

        Returns:
            (T, ...) "old" quantities for the loss; (B, L) values in reward units; and the
            (layers, B, ...) states that follow the longest rows.
        """
        (ours, theirs), steps = self._states(batch), batch.transitions()
        features, outputs, state = self._unroll(self, batch, steps, ours)
        old = {"old_log_probs": self._log_probs(self.actor.policy_dist(outputs), batch, steps)}
        if self.reference is not None:
            _, outputs, theirs = self._unroll(self.reference, batch, steps, theirs)
            old["reference_outputs"] = outputs.float()
            state = None if state is None else torch.cat([state, theirs])
        return old, self.value_scale.restore(self.value_head(features)[..., 0].float()), state

    def first_values(self, batch: Batch) -> tuple[Tensor, float]:
        features, _ = self.get_state_embedding(batch.obs, batch.rl2s, batch.time_idxs)
        return self.value_scale.restore(self.value_head(features)[:, 0, 0].float()), self.gamma

    def prepare(
        self,
        fragments: Sequence[Trajectory],
        iteration: int,
        context_length: int,
        batch_size: int,
        ranks: RankGroup,
    ) -> tuple[Slices, dict[str, float]]:
        """Cut fragments into slices with advantages and returns. Every rank must call it."""
        self.iteration = iteration
        initial_state = None
        if self.stores_state:
            initial_state = self.init_hidden_state(1, torch.device("cpu"))[:, 0].numpy()
        fragments = self.reward_guard.of_fresh(fragments, iteration)
        slices = Slices(fragments, context_length, self.prefix_length, initial_state)
        old_values, last_values = self._recompute_slices(slices, batch_size)
        by_fragment = np.split(old_values, slices.first_steps[slices.depths == 0][1:])
        values = [np.append(*pair) for pair in zip(by_fragment, last_values, strict=True)]
        joined = joined_advantages(fragments, values, self.gamma, self.gae_lambda, ranks.gather)
        advantages = np.concatenate(joined)
        returns = advantages + old_values

        mean, deviation = pooled_moments(advantages, ranks)
        explained = 1 - deviation**2 / (pooled_moments(returns, ranks)[1] ** 2 + 1e-12)
        if self.normalize_advantages:
            advantages = (advantages - mean) / (deviation + 1e-8)
        targets = {"advantages": advantages, "returns": returns, "old_values": old_values}
        targets[LOG_PROB] = np.concatenate([fragment.extras[LOG_PROB] for fragment in fragments])
        slices.targets |= {key: array.astype(np.float32) for key, array in targets.items()}
        # It moves only here, so that all of an iteration's updates see the same scale.
        self.value_scale.observe(torch.from_numpy(returns).to(self.value_scale.mu.device))
        return slices, {"Explained Variance": explained}

    def _recompute_slices(self, slices: Slices, batch_size: int) -> tuple[np.ndarray, np.ndarray]:
        """Fill in the slices' states and old log-probabilities.

        Returns the (T,) values of the steps, and of each fragment's last timestep.
        """
        values, after = np.zeros(slices.lengths.sum()), np.zeros(len(slices))
        targets: dict[str, np.ndarray] = {}
        for depth in range(slices.depths.max() + 1):  # each starts from the state of the one before
            level = np.flatnonzero(slices.depths == depth)
            level = level[slices.windows.lengths[level].argsort(kind="stable")]  # less padding
            for group in np.split(level, range(batch_size, len(level), batch_size)):
                batch, steps = slices.batch(group), slices.steps_of(group)
                old, padded, states = self.recompute(batch.to(self.value_scale.mu.device))
                for key, rows in old.items():
                    if key not in targets:
                        targets[key] = np.zeros((len(values), *rows.shape[1:]), np.float32)
                    targets[key][steps] = rows.float().cpu().numpy()
                found = padded.cpu().numpy()
                values[steps] = found[batch.learned_steps(found.shape[1])]
                after[group] = found[np.arange(len(group)), batch.ends]
                if states is not None and slices.states is not None:
                    continues = ~slices.is_last[group]
                    following = states.transpose(0, 1).cpu().numpy()
                    slices.states[group[continues] + 1] = following[continues]
        slices.targets |= targets
        return values, after[slices.is_last]

    def loss(self, batch: Batch, log_step: bool = False) -> LossOutput:
        assert batch.targets is not None
        family, targets, steps = self.actor.policy_dist, batch.targets, batch.transitions()
        features, outputs, _ = self._unroll(self, batch, steps, self._states(batch)[0])
        values = self.value_head(_steps(steps, features))[:, 0].float()
        value_loss = 0.5 * steps.mean(self._value_errors(values, targets))

        policy, advantages = family(outputs), targets["advantages"]
        log_probs = self._log_probs(policy, batch, steps)
        log_ratio = (log_probs - targets["old_log_probs"]).clamp(max=_MAX_LOG_RATIO)
        ratio = log_ratio.exp()
        clipped = ratio.clamp(1 - self.clip_range, 1 + self.clip_range)
        staleness = (targets["old_log_probs"] - targets[LOG_PROB]).exp()
        gain = torch.minimum(advantages * ratio, advantages * clipped)
        policy_loss = -steps.mean(staleness.clamp(max=self.max_stale_weight) * gain)
        entropy = steps.mean(family.entropy(policy))
        actor_loss = policy_loss - self.entropy_coeff * entropy

        metrics: dict[str, Any] = {"Policy Loss": policy_loss, "Policy Entropy": entropy}
        if self.reference is not None:
            kl = steps.mean(family.kl(policy, family(targets["reference_outputs"])))
            kl_weight = (self.kl_coeff * self.kl_decay ** self._iteration.double()).float()
            actor_loss = actor_loss + kl_weight * kl
            metrics |= {"KL to Reference": kl, "KL Weight": kl_weight}
        metrics |= {"Actor Loss": actor_loss, "Critic Loss": value_loss}
        if log_step:
            metrics["Approximate KL"] = steps.mean(ratio - 1 - log_ratio)
            metrics["Clip Fraction"] = steps.mean((ratio != clipped).float())
        return LossOutput(actor_loss + self.critic_loss_weight * value_loss, metrics, {})

    def _value_errors(self, values: Tensor, targets: dict[str, Tensor]) -> Tensor:
        wanted = self.value_scale.normalize(targets["returns"])
        errors = (values - wanted).square()
        limit = self.value_clip_range
        if limit is not None:
            old = self.value_scale.normalize(targets["old_values"])
            errors = errors.maximum((old + (values - old).clamp(-limit, limit) - wanted).square())
        return errors

    def before_optimizer_step(self) -> None:
        """Drop the policy's gradients during the value warm-up. DDP needs them until now."""
        if self._only_values_learn:
            for name in _POLICY_PARTS:
                getattr(self, name).zero_grad()

    def adopt_weights(self, state: dict[str, Any]) -> dict[str, Any]:
        """Take the policy of a PPO run or of an `Agent`, and make it the reference too."""
        ours = self.state_dict()
        policy = {name: v for name, v in state.items() if name.startswith(_POLICY_PARTS)}
        if not any(name.startswith("value_head.") for name in state):
            # An `Agent` has an output for each discount, and acts by the last.
            last_layer = [name for name in policy if name.startswith("actor.")][-2:]
            for name in set(last_layer) & set(ours):
                if len(policy[name]) % len(ours[name]) == 0:
                    policy[name] = policy[name][-len(ours[name]) :]
        values = {name: state.get(name, v) for name, v in ours.items() if name.startswith("value_")}
        reference = {f"reference.{name}": v for name, v in policy.items()}
        return policy | values | (reference if self.reference is not None else {})

    def outer_layers(self) -> list[Tensor]:
        last = [weight_matrices(head)[-1] for head in (self.actor, self.value_head)]
        return super().outer_layers() + last

    def get_grad_norms(self) -> dict[str, Tensor]:
        heads = {"Actor Grad Norm": self.actor, "Critic Grad Norm": self.value_head}
        return super().get_grad_norms() | {name: grad_norm(head) for name, head in heads.items()}


def _steps(steps: Packing, padded: Tensor) -> Tensor:
    """Pack a (B, L or L-1, ...) tensor into the (T, ...) steps that are learned from."""
    return steps.pack(padded[:, : steps.width])
