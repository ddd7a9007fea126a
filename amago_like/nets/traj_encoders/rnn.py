"""A GRU as a trajectory encoder."""

from typing import Any

import torch
from torch import Tensor, nn

from amago_like.contract import State
from amago_like.nets.ff import Norm, make_norm
from amago_like.nets.layers.activations import (
    LogDict,
)
from amago_like.nets.layers.tracing import may_have_any
from amago_like.nets.traj_encoders.base import TrajEncoder
from amago_like.registry import register_traj_encoder
from amago_like.settings import Size, configurable

__all__ = ["GRUTrajEncoder"]


@register_traj_encoder("rnn")
@configurable("nets.traj_encoders")
class GRUTrajEncoder(TrajEncoder):
    """A stacked GRU (Cho et al., 2014). Its hidden state is (`n_layers`, N, `d_hidden`).

    Args:
        d_hidden: Width of each layer's hidden state.
        n_layers: Number of GRU layers.
        d_output, norm: Width of the linear output projection, and the normalisation after it.
    """

    carries_state = pure = fixed_shapes = True

    def __init__(
        self,
        tstep_dim: int,
        max_seq_len: int,
        d_hidden: Size = 256,
        n_layers: Size = 2,
        d_output: Size = 256,
        norm: Norm = "layer",
    ) -> None:
        super().__init__(tstep_dim, max_seq_len)
        self.rnn = nn.GRU(tstep_dim, d_hidden, n_layers, batch_first=True)
        self.output = nn.Linear(d_hidden, d_output)
        self.out_norm = make_norm(norm, d_output)

    @property
    def emb_dim(self) -> int:
        return self.output.out_features

    def init_hidden_state(self, batch_size: int, device: torch.device) -> Tensor:
        return torch.zeros(self.rnn.num_layers, batch_size, self.rnn.hidden_size, device=device)

    def reset_state(self, state: Tensor | None, is_first: Tensor) -> Tensor | None:
        if state is None or not may_have_any(is_first):
            return state
        return state.masked_fill(is_first[:, None], 0)

    def forward(
        self,
        seq: Tensor,
        time_idxs: Any = None,
        hidden_state: State = None,
        log_dict: LogDict = None,
    ) -> tuple[Tensor, State]:
        memory, hidden_state = self.rnn(seq.float(), hidden_state)
        return self.out_norm(self.output(memory)), hidden_state.float()
