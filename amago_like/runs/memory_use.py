"""Measures how a policy uses its memory: its score with less of it, and where it attends."""

from contextlib import closing
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_map

from amago_like.agent import BaseAgent
from amago_like.contract import ActOutput, LossOutput, State, StepInput
from amago_like.engine.acting.pools import build_pool
from amago_like.envs.makers import EnvMaker
from amago_like.errors import ConfigError
from amago_like.experiment import Experiment
from amago_like.loading import Batch
from amago_like.nets.layers.attention import KVCache, SelfAttention
from amago_like.nets.traj_encoders import TformerTrajEncoder
from amago_like.system.seeding import seed_torch


class ShortMemory(BaseAgent):
    """Acts as `agent` would on seeing only this timestep and the `steps` before it.

    It keeps `steps` + 1 copies of each env's state, which are reset in turn. The oldest acts.
    """

    def __init__(self, agent: BaseAgent, steps: int) -> None:
        torch.nn.Module.__init__(self)
        self.agent, self._copies = agent, steps + 1

    def init_hidden_state(self, batch_size: int, device: torch.device) -> State:
        return self.agent.init_hidden_state(batch_size * self._copies, device)

    def reset_state(self, state: State, is_first: Tensor) -> State:
        return state  # `act` goes by the time index

    def act(
        self, observation: StepInput, state: State, is_first: Tensor, sample: bool = True
    ) -> ActOutput:
        times, count = observation.time_idxs.reshape(-1, 1), self._copies
        resets = (times % count == torch.arange(count, device=times.device)) | (times == 0)
        repeated = tree_map(lambda tensor: tensor.repeat_interleave(count, 0), observation)
        actions, state, _ = self.agent.act(repeated, state, resets.flatten(), sample)
        oldest = count * torch.arange(len(times), device=times.device) + (times[:, 0] + 1) % count
        return ActOutput(actions[oldest], state, {})

    def loss(self, batch: Batch, log_step: bool = False) -> LossOutput:
        return self.agent.loss(batch, log_step)


def attention_by_lag(run: Experiment, maker: EnvMaker, seed: int, most_steps: int) -> np.ndarray:
    """Return (layers, timesteps, lags) attention weights of one episode, averaged over heads."""
    found = (one for one in run.policy.modules() if isinstance(one, TformerTrajEncoder))
    if (encoder := next(found, None)) is None:
        raise ConfigError(f"--attention needs a Transformer, and this is {run.policy.describe()}.")
    rows: list[Tensor] = []
    cache: list[KVCache] = []

    def note_cache(_: object, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        cache[:] = [one for one in (*args, *kwargs.values()) if isinstance(one, KVCache)]

    def note_weights(attention: SelfAttention, args: tuple[Any, ...]) -> None:
        query, keys, _, bias = args
        slots = torch.eye(keys.shape[-2], dtype=keys.dtype, device=keys.device)
        # With the identity as values, the output is the weights, whatever the kind of attention.
        weights = attention.forward(
            query[:1], keys[:1], slots.expand_as(keys[:1] @ keys[:1].mT), bias[:1]
        )
        held = cache[0].slot_steps[0, : len(slots)]
        lags = (cache[0].steps[0] - 1 - held)[held >= 0]
        row = slots.new_zeros(int(lags.max()) + 1)
        rows.append(row.index_copy(0, lags, weights[0, :, 0].mean(0)[held >= 0]).float().cpu())

    pool = build_pool(run, maker, "The env", seed, first_only=True)
    with (
        closing(pool) as envs,
        encoder.register_forward_pre_hook(note_cache, with_kwargs=True),
        encoder.attention.register_forward_pre_hook(note_weights),
    ):
        seed_torch(seed)
        envs.reset(seed=seed)
        envs.counted[1:] = False
        run.interact(envs, most_steps, episodes=1, sample=False)
    padded = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True)
    return padded.unflatten(0, (-1, len(encoder.layers))).transpose(0, 1).numpy()
