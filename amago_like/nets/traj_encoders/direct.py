"""A path from each timestep's embedding straight to the heads, beside the sequence model."""

import torch
from torch import Tensor, nn

from amago_like.contract import State
from amago_like.nets.capabilities import declares
from amago_like.nets.ff import plain_layer_norm
from amago_like.nets.layers.activations import LogDict
from amago_like.nets.layers.packing import Packing
from amago_like.nets.traj_encoders.base import TrajEncoder


class DirectPath(TrajEncoder):
    """Joins `inner`'s output with an embedding, so that what needs no memory is learned as fast.

    Args:
        own_width: If positive, each input is `inner`'s token followed by an embedding this wide,
            to which `inner`'s output is added. Otherwise the token is the embedding, and the two
            are concatenated.
    """

    packs = pure = fixed_shapes = carries_state = True

    def __init__(self, inner: TrajEncoder, own_width: int = 0) -> None:
        super().__init__(inner.tstep_dim + own_width, inner.max_seq_len)
        self.inner, self.carries_state = inner, declares(inner, "carries_state")
        self.project = nn.Linear(inner.emb_dim, own_width, bias=False) if own_width else None

    @property
    def emb_dim(self) -> int:
        if self.project is None:
            return self.inner.emb_dim + self.tstep_dim
        return self.project.out_features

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
        tokens = self._inner_part(seq)
        encoded, state = self.inner(tokens, time_idxs=time_idxs, hidden_state=hidden_state)
        return self._joined(encoded, seq), state

    def forward_packed(
        self, tokens: Tensor, times: Tensor, packing: Packing, log_dict: LogDict = None
    ) -> Tensor:
        encoded = self.inner.forward_packed(self._inner_part(tokens), times, packing, log_dict)
        return self._joined(encoded, tokens)

    def replay(self, tokens: Tensor, times: Tensor, packing: Packing) -> Tensor:
        return self._joined(self.inner.replay(self._inner_part(tokens), times, packing), tokens)

    def _inner_part(self, inputs: Tensor) -> Tensor:
        return inputs[..., : self.inner.tstep_dim]

    def _joined(self, encoded: Tensor, inputs: Tensor) -> Tensor:
        if self.project is None:
            return torch.cat([encoded, plain_layer_norm(inputs)], dim=-1)
        return inputs[..., self.inner.tstep_dim :] + self.project(encoded)
