"""Recurrent networks as trajectory encoders."""

from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from amago_like.contract import State
from amago_like.nets.ff import Norm, make_norm
from amago_like.nets.layers.activations import LogDict
from amago_like.nets.layers.precision import full_precision
from amago_like.nets.layers.tracing import may_have_any
from amago_like.nets.traj_encoders.base import TrajEncoder
from amago_like.nets.traj_encoders.min_gru import MinGRU
from amago_like.registry import register_traj_encoder
from amago_like.settings import Size, configurable

__all__ = ["GRUTrajEncoder", "LSTMTrajEncoder", "MinGRUTrajEncoder"]


class _Recurrent(TrajEncoder):
    """A network that is called as `nn.GRU` is, then a linear projection and a normalisation."""

    def _build(self, rnn: "nn.GRU | _JoinedLSTM | MinGRU", d_output: int, norm: Norm) -> None:
        self.rnn = rnn
        self.output = nn.Linear(rnn.hidden_size, d_output)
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
        # cuDNN would run torch's own networks in fp16 under any autocast, with no loss scaling.
        with nullcontext() if isinstance(self.rnn, MinGRU) else full_precision(seq.device):
            memory, hidden_state = self.rnn(seq.float(), hidden_state)
        return self.out_norm(self.output(memory)), hidden_state.float()


@register_traj_encoder("gru")
@register_traj_encoder("rnn")
@configurable("nets.traj_encoders")
class GRUTrajEncoder(_Recurrent):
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
        self._build(nn.GRU(tstep_dim, d_hidden, n_layers, batch_first=True), d_output, norm)


class _JoinedLSTM(nn.Module):
    """An LSTM whose hidden and cell states are one tensor, of twice as many layers."""

    def __init__(self, d_input: int, width: int, layers: int) -> None:
        super().__init__()
        self.num_layers, self.hidden_size = 2 * layers, width
        self.lstm = nn.LSTM(d_input, width, layers, batch_first=True)
        for layer in range(layers):  # a forget-gate bias of 1 (Jozefowicz et al., 2015)
            self.lstm.get_parameter(f"bias_ih_l{layer}").data[width : 2 * width] += 1

    def forward(self, seq: Tensor, state: Tensor | None) -> tuple[Tensor, Tensor]:
        pair = None if state is None else state.contiguous().chunk(2)
        memory, pair = self.lstm(seq, pair)
        return memory, torch.cat(pair)


@register_traj_encoder("lstm")
@configurable("nets.traj_encoders")
class LSTMTrajEncoder(_Recurrent):
    """A stacked LSTM (Hochreiter and Schmidhuber, 1997). A CPU trains it faster than a GRU.

    Its state is (2 * `n_layers`, N, `d_hidden`): the hidden states, then the cell states.

    Args:
        d_hidden: Width of each layer's hidden state and cell state.
        n_layers: Number of LSTM layers.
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
        self._build(_JoinedLSTM(tstep_dim, d_hidden, n_layers), d_output, norm)


@register_traj_encoder("mingru")
@configurable("nets.traj_encoders")
class MinGRUTrajEncoder(_Recurrent):
    """minGRU (Feng et al., 2024): a gated linear recurrence, trained by a parallel scan.

    Its state is (`n_layers`, N, `d_hidden`). Initial timescales run from 2 steps to `max_seq_len`.

    Args:
        d_hidden: Width of each layer's hidden state, and of the residual stream.
        n_layers: Number of residual blocks, each a minGRU and an MLP.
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
        self._build(MinGRU(tstep_dim, d_hidden, n_layers, max_seq_len), d_output, norm)
