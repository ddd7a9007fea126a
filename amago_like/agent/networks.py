"""The networks of the actor-critic: how they are built, and how they turn a history into an action.

Shapes: T real timesteps, D features, G discounts, A listed actions, K the width of their memory.
"""

import copy
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.distributions as D
from gymnasium import spaces
from torch import Tensor

from amago_like.agent.base import BaseAgent, grad_norm, weight_matrices
from amago_like.agent.explorer import Explorer
from amago_like.agent.reward_model import RewardModel
from amago_like.agent.steps import Steps, unroll
from amago_like.agent.support import SupportConstraint
from amago_like.contract import EXPLORER_ACTION, ActOutput, State, StepInput
from amago_like.loading import Batch
from amago_like.loading.goals import DESIRED
from amago_like.loading.replay.states import MEMORY, state_updates
from amago_like.loading.replay.window_mix import WindowMix
from amago_like.nets.actor_critic.action_table import ActionMemory, ActionTable, add_queries
from amago_like.nets.actor_critic.actors import LEGAL_ACTIONS, BaseActorHead
from amago_like.nets.actor_critic.critics import BaseCriticHead
from amago_like.nets.layers.activations import LogDict
from amago_like.nets.layers.packing import MAGIC_PAD_VAL
from amago_like.nets.policy_dists.joint import forced_dist_type
from amago_like.nets.traj_encoders import IdentityTrajEncoder
from amago_like.nets.traj_encoders.direct import DirectPath
from amago_like.nets.transition_encoder import TransitionEncoder
from amago_like.nets.tstep_encoders import FFTstepEncoder, Observations
from amago_like.system.overrides import overrides

# Of each window. A fused RNN gives only its last state, so each one costs another call.
_STATES_WRITTEN_BACK = 8


class Encoding(NamedTuple):
    """What the heads are given.

    Attributes:
        states: (1, T, D) outputs of the trajectory encoder.
        for_actor: The observations that go straight to the actor, with any mask of actions.
        keys: (T, A, K): what each action last led to, if the agent remembers that.
        tokens: (1, T, width) inputs of the trajectory encoder, unless a subclass hides them.
        replay_updates: Fresh recurrent states, for the dataset to store.
        behaviour: The clone of the logging policy, if the agent keeps to its logs.
    """

    states: Tensor
    for_actor: Observations
    keys: Tensor | None
    tokens: Tensor | None
    replay_updates: dict[str, Tensor]
    behaviour: D.Distribution | None = None

    @property
    def legal(self) -> Tensor | None:
        return self.for_actor.get(LEGAL_ACTIONS)


class ActorCriticNetworks(BaseAgent):
    """The half of `Agent` that acts. `Agent` holds the settings that are declared here.

    The recurrent state is the trajectory encoder's. A transition encoder pairs that with the last
    observation, and a memory of actions pairs the result with its keys.
    """

    gammas: Tensor
    tau: float
    num_critics: int
    use_target_actor: bool
    actor_type: type[BaseActorHead]
    critic_type: type[BaseCriticHead]
    table: ActionTable | None
    action_memory: ActionMemory | None
    transition_encoder: TransitionEncoder | None
    explorer: Explorer | None
    reward_model: RewardModel | None
    support: SupportConstraint | None
    _actor_inputs: dict[str, str]
    _burn_in: int
    _store_states: bool
    _transition_width: int

    # Building

    def init_encoders(self) -> None:
        self.tstep_encoder = self.tstep_encoder_type(
            obs_space=self.obs_space, rl2_space=self.rl2_space
        )
        self.traj_encoder = self.traj_encoder_type(
            tstep_dim=self._transition_width or self.tstep_encoder.emb_dim,
            max_seq_len=self.max_seq_len,
        )

    def _add_paths(self, direct_path: bool) -> None:
        """Add the transition encoder, and the path that leads around the trajectory encoder."""
        self.transition_encoder = None
        if self._transition_width:
            width = self.traj_encoder.tstep_dim
            self.transition_encoder = TransitionEncoder(self.tstep_encoder, width)
        if direct_path and self._transition_width:
            self.traj_encoder = DirectPath(self.traj_encoder, self.tstep_encoder.emb_dim)
        elif direct_path and not isinstance(self.traj_encoder, IdentityTrajEncoder):
            self.traj_encoder = DirectPath(self.traj_encoder)

    def _add_table(self, listed: bool, memory_width: int, remembered: Sequence[float]) -> None:
        """List the actions, and give each a memory if their number is within `remembered`."""
        space: Any = self.action_space
        self.table = ActionTable(space) if listed else None
        self.action_memory = None
        fewest, most = remembered
        if self.table is not None and memory_width and fewest <= self.table.size <= most:
            self.action_memory = ActionMemory(self.state_dim, memory_width)

    def _explorable_space(self) -> spaces.Dict:
        """Return the observations that the agent reads, less a goal, which no action changes."""
        keys = set(self.obs_space)
        if isinstance(self.tstep_encoder, FFTstepEncoder):
            extracted = getattr(self.tstep_encoder, "extracted_keys", ())
            keys = {*self.tstep_encoder.flatten.keys, *extracted}
        keys = keys - {DESIRED} or set(self.obs_space)
        return spaces.Dict({key: self.obs_space[key] for key in sorted(keys)})

    def init_actor_critic(self) -> None:
        shared: dict[str, Any] = {
            "state_dim": self.state_dim,
            "action_dim": self.action_dim,
            "discrete": self.discrete,
            "gammas": self.gammas.clone(),
        }
        family = forced_dist_type(self.action_space)
        if self.table is not None:
            query_width = 0 if self.action_memory is None else self.action_memory.width
            shared |= {"action_dim": self.table.size + query_width, "discrete": True}
            family = {}
        self.critics = self.critic_type(**shared, num_critics=self.num_critics)
        self.actor = self.actor_type(**shared, **family)
        self.actor.policy_dist.adapt_to(self.action_space)
        self.critics.adapt_to(self.action_space)
        self.target_critics = copy.deepcopy(self.critics).requires_grad_(False).eval()
        self.target_actor = None
        if self.use_target_actor:
            self.target_actor = copy.deepcopy(self.actor).requires_grad_(False).eval()

    def describe(self) -> str:
        parts = (self, self.tstep_encoder, getattr(self.traj_encoder, "inner", self.traj_encoder))
        return ", ".join(type(part).__name__ for part in parts)

    # What the dataset is asked for

    @property
    def window_memory(self) -> tuple[int, int]:
        """The timesteps of burn-in, and the width of a stored state."""
        if not self._store_states:
            return self._burn_in, 0
        return self._burn_in, self.traj_encoder.init_hidden_state(1, self.gammas.device).numel()

    @property
    def window_mix(self) -> WindowMix | None:
        """How long the windows of a batch should be. None asks for the whole context."""
        if self.reward_model is None:
            return None
        adapted = self.reward_model.adaptation(self.gammas)
        return WindowMix(float(adapted.memory_need), float(adapted.stretch))

    # Acting

    def init_hidden_state(self, batch_size: int, device: torch.device) -> State:
        state = super().init_hidden_state(batch_size, device)
        if self.transition_encoder is not None:
            width = self.transition_encoder.vector_width
            state = state, torch.zeros(batch_size, width, device=device) if width else None
        if self.table is not None and self.action_memory is not None:
            state = state, self.action_memory.init_state(batch_size, self.table.size, device)
        return state

    def reset_state(self, state: State, is_first: Tensor) -> State:
        if state is None or self.action_memory is None:
            return self._reset_encoders(state, is_first)
        encoders, keys = state
        cleared = keys.masked_fill(is_first[:, None, None], 0)
        return self._reset_encoders(encoders, is_first), cleared

    def _reset_encoders(self, state: State, is_first: Tensor) -> State:
        if state is None or self.transition_encoder is None:
            return super().reset_state(state, is_first)
        return super().reset_state(state[0], is_first), state[1]  # which a first step ignores

    def get_state_embedding(
        self, obs: Observations, rl2s: Tensor, time_idxs: Tensor, hidden_state: State = None
    ) -> tuple[Tensor, State]:
        if self.transition_encoder is None:
            return super().get_state_embedding(obs, rl2s, time_idxs, hidden_state)
        state, previous = hidden_state or (None, None)
        embedding = self.tstep_encoder(obs, self._for_tstep_encoder(rl2s))
        changes, latest = self.transition_encoder.changes(obs, time_idxs, previous)
        real = (rl2s != MAGIC_PAD_VAL).any(-1).reshape(-1, 1) if self.training else None
        tokens = self._append_embedding(
            self.transition_encoder(embedding, changes, rl2s, real), embedding
        )
        features, state = self.traj_encoder(tokens, time_idxs=time_idxs, hidden_state=state)
        return features, (state, latest if latest.shape[-1] else None)

    def _for_tstep_encoder(self, rl2s: Tensor) -> Tensor:
        """Leave the previous reward and action to the transition encoder, if there is one.

        An encoder of the user's own may count on them, so it gets them too.
        """
        if self.transition_encoder is None or not isinstance(self.tstep_encoder, FFTstepEncoder):
            return rl2s
        is_padding = (rl2s == MAGIC_PAD_VAL).all(-1, keepdim=True)
        return rl2s * is_padding  # all zeros, but for the marks of the padding

    def _append_embedding(self, tokens: Tensor, embedding: Tensor) -> Tensor:
        """Append the observation's embedding to its token, where a direct path will take it off."""
        if isinstance(self.traj_encoder, DirectPath):
            return torch.cat([tokens, embedding], dim=-1)
        return tokens

    def act(
        self, observation: StepInput, state: State, is_first: Tensor, sample: bool = True
    ) -> ActOutput:
        state = self.reset_state(state, is_first)
        if state is None and (self._store_states or self.transition_encoder or self.action_memory):
            state = self.init_hidden_state(len(is_first), is_first.device)
        extras = self._to_store(state)
        keys = None
        if self.table is None or self.action_memory is None:
            features, state = self.get_state_embedding(*observation, state)
        else:
            features, encoders = self.get_state_embedding(*observation, state[0])
            led_here = self.table(observation.rl2s[:, 0, 1:])
            memory = self.action_memory.step(features[:, 0], led_here, state[1])
            state, keys = (encoders, memory), self._scale_by_memory_need(memory[..., :-1])
        for_actor = {name: observation.obs[key] for name, key in self._actor_inputs.items()}
        encoding = Encoding(features, for_actor, keys, None, {})
        if self.explorer is not None:
            extras[EXPLORER_ACTION] = self.explorer.act(features, encoding.legal)[:, 0]
        return ActOutput(self._choose(encoding, sample), state, self.step_extras | extras)

    def _scale_by_memory_need(self, keys: Tensor) -> Tensor:
        """Fade the memory of actions out where windows are short, and so hold only a part of it."""
        if self.reward_model is None:
            return keys
        memory_need, _ = self.reward_model.need_and_noise()
        return keys * memory_need

    def _choose(self, encoding: Encoding, sample: bool) -> Tensor:
        if self.table is None or self._actor_suffices:
            return self.actor.act(encoding.states, encoding.for_actor, sample)
        policy = self._policy(self.actor, self._with_behaviour(encoding))
        chosen = self.actor.policy_dist.choose(policy, sample)
        return self.table.chosen[chosen[..., -1, 0]]

    @property
    def _actor_suffices(self) -> bool:
        """Whether the actor's outputs are the logits, with no combinations, queries or prior."""
        is_plain = self.discrete and self.action_memory is None and self.support is None
        return self.table is None or is_plain

    def _with_behaviour(self, encoding: Encoding) -> Encoding:
        if self.support is None:
            return encoding
        return encoding._replace(behaviour=self._policy(self.support.behaviour, encoding))

    def _log_prior(self, encoding: Encoding) -> Tensor | None:
        """Return what the logs add to the logits of listed actions, if the agent keeps to them."""
        if self.support is None or encoding.behaviour is None or self.table is None:
            return None
        return self.support.log_prior(encoding.behaviour)

    def _policy(
        self, actor: BaseActorHead, encoding: Encoding, log: LogDict = None
    ) -> D.Distribution:
        """Return the actor's distribution for each timestep and discount."""
        if self.table is None or self._actor_suffices:
            return actor(encoding.states, log_dict=log, straight_from_obs=encoding.for_actor)
        unmasked = {name: one for name, one in encoding.for_actor.items() if name != LEGAL_ACTIONS}
        logits = add_queries(actor.outputs(encoding.states, unmasked, log), encoding.keys)
        if (log_prior := self._log_prior(encoding)) is not None:
            logits = logits + log_prior
        if encoding.legal is not None:
            logits = actor.policy_dist.masked(logits, self.table(encoding.legal).unsqueeze(2))
        return actor.policy_dist(logits, log_dict=log)

    def _to_store(self, state: State) -> dict[str, Tensor]:
        if not self._store_states:
            return {}
        for part in (self.action_memory, self.transition_encoder):
            state = state if part is None else state[0]
        return {MEMORY: state.transpose(0, 1).flatten(1).half()}

    # Encoding a batch

    @property
    def _overrides_encoding(self) -> bool:
        """Whether a subclass has its own `get_state_embedding`, which training must use too."""
        return bool(overrides(self, ActorCriticNetworks, "get_state_embedding"))

    def _encode(self, steps: Steps, log: LogDict) -> Encoding:
        batch, packing = steps.batch, steps.packing
        updates: dict[str, Tensor] = {}
        tokens = None if self._overrides_encoding else self._tokens(steps, log)
        if self._store_states and batch.states is not None:
            padded = None if tokens is None else packing.unpack(tokens)
            features, updates = self._unroll(batch, padded)
            states = packing.pack(features)
        elif tokens is None:
            inputs = batch.obs, batch.rl2s, batch.time_idxs
            states = packing.pack(self.get_state_embedding(*inputs)[0])
        elif self._burn_in:
            states = self.traj_encoder.replay(tokens, steps.times, packing)
        else:
            states = self.traj_encoder.forward_packed(tokens, steps.times, packing, log)
        keys = None
        if self.table is not None and self.action_memory is not None:
            keys = self.action_memory(states, self.table(batch.rl2s[..., 1:]), packing)
            keys = self._scale_by_memory_need(keys)
        for_actor = {n: packing.pack(batch.obs[key])[None] for n, key in self._actor_inputs.items()}
        tokens = None if tokens is None else tokens[None]
        return self._with_behaviour(Encoding(states[None], for_actor, keys, tokens, updates))

    def _tokens(self, steps: Steps, log: LogDict) -> Tensor:
        """Return the (T, width) inputs of the trajectory encoder."""
        batch, packing = steps.batch, steps.packing
        rl2s = self._for_tstep_encoder(batch.rl2s)
        embedding = self.tstep_encoder.forward_packed(batch.obs, rl2s, packing, log)
        if self.transition_encoder is None:
            return embedding
        changes, _ = self.transition_encoder.changes(batch.obs, batch.time_idxs, None)
        real = None if packing.real is None else packing.real[:, None]
        step = packing.pack(changes), packing.pack(batch.rl2s)
        return self._append_embedding(self.transition_encoder(embedding, *step, real), embedding)

    def _unroll(self, batch: Batch, tokens: Tensor | None) -> tuple[Tensor, dict[str, Tensor]]:
        """Return (B, L, D) features from the stored states, and fresh states to store."""
        assert batch.states is not None
        times, (rows, width, _) = batch.time_idxs, batch.rl2s.shape
        previous = None  # the transition encoder's state, which is carried but not stored

        def advance(span: slice, state: Tensor) -> tuple[Tensor, Tensor]:
            nonlocal previous
            if tokens is not None:
                return self.traj_encoder(tokens[:, span], times[:, span], state)
            obs = {key: values[:, span] for key, values in batch.obs.items()}
            inputs = obs, batch.rl2s[:, span], times[:, span]
            if self.transition_encoder is None:
                return self.get_state_embedding(*inputs, state)
            features, (state, previous) = self.get_state_embedding(*inputs, (state, previous))
            return features, state

        initial = self.traj_encoder.init_hidden_state(rows, times.device).transpose(0, 1)
        stored = torch.where(times[:, 0] == 0, initial.flatten(1), batch.states.float())
        stride = math.ceil((width - 1) / _STATES_WRITTEN_BACK)
        cuts = range(stride, width, stride)
        features, fresh = unroll(advance, stored.view(initial.shape), cuts)
        return features, state_updates(fresh.flatten(2), cuts)

    def on_collected_data(self) -> None:
        if self.support is not None:
            self.support.begin_to_fade()

    def adopt_weights(self, state: dict[str, Any]) -> dict[str, Any]:
        """Forget how long the episodes were, since this run's env may cut them sooner."""
        if self.support is not None:  # which the other run may have lacked
            state = self.support.state_dict(prefix="support.") | state
        key = "reward_model.latest_time"
        return state | {key: torch.zeros_like(state[key])} if key in state else state

    # Optimizers and target networks

    def outer_layers(self) -> list[Tensor]:
        layers = super().outer_layers()
        for head in (self.actor, self.critics, self.explorer, self.reward_model, self.support):
            layers += [] if head is None else weight_matrices(head)[-1:]
        if self.transition_encoder is not None:
            layers.append(self.transition_encoder.from_step.weight)
        return layers

    def _live_and_target(self) -> list[tuple[torch.nn.Module, torch.nn.Module]]:
        pairs = [(self.critics, self.target_critics), (self.actor, self.target_actor)]
        return [(live, target) for live, target in pairs if target is not None]

    def train(self, mode: bool = True) -> "ActorCriticNetworks":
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
