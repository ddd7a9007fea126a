"""A path from each timestep's embedding straight to the heads, beside the sequence model."""

import torch
from torch import Tensor

from amago_like.contract import State
from amago_like.nets.capabilities import declares
from amago_like.nets.ff import plain_layer_norm
from amago_like.nets.layers.activations import LogDict
from amago_like.nets.layers.packing import Packing
from amago_like.nets.traj_encoders.base import TrajEncoder

__all__: list[str] = []


class DirectPath(TrajEncoder):
    """Joins `inner`'s output with its input, so that what needs no memory is learned as fast."""

    packs = pure = fixed_shapes = carries_state = True

    def __init__(self, inner: TrajEncoder) -> None:
        super().__init__(inner.tstep_dim, inner.max_seq_len)
        self.inner, self.carries_state = inner, declares(inner, "carries_state")

    @property
    def emb_dim(self) -> int:
        return self.inner.emb_dim + self.tstep_dim

    @property
    def reach(self) -> int:
        return self.inner.reach

    def init_hidden_state(self, batch_size: int, device: torch.device) -> State:
        return self.inner.init_hidden_state(batch_size, device)

    def reset_state(self, state: State, is_first: Tensor) -> State:
        return self.inner.reset_state(state, is_first)

    def forward(
        self, seq: Tensor, time_idxs: Tensor, hidden_state: State = None, log_dict: LogDict = None
    ) -> tuple[Tensor, State]:
        encoded, state = self.inner(seq, time_idxs=time_idxs, hidden_state=hidden_state)
        return _joined(encoded, seq), state

    def forward_packed(
        self, tokens: Tensor, times: Tensor, packing: Packing, log_dict: LogDict = None
    ) -> Tensor:
        return _joined(self.inner.forward_packed(tokens, times, packing, log_dict), tokens)

    def replay(self, tokens: Tensor, times: Tensor, packing: Packing) -> Tensor:
        return _joined(self.inner.replay(tokens, times, packing), tokens)


def _joined(encoded: Tensor, tokens: Tensor) -> Tensor:
    return torch.cat([encoded, plain_layer_norm(tokens)], dim=-1)
