"""Memoryless trajectory encoders."""

from typing import Any

from torch import Tensor, nn

from amago_like.contract import State
from amago_like.nets.capabilities import declares
from amago_like.nets.ff import FFBlock, LayerType, Norm, make_norm
from amago_like.nets.layers.activations import (
    Activation,
    LogDict,
    activation_switch,
)
from amago_like.nets.layers.packing import Packing
from amago_like.nets.traj_encoders.base import TrajEncoder
from amago_like.registry import register_traj_encoder
from amago_like.settings import Count, Fraction, Size, configurable

__all__ = ["FFTrajEncoder", "IdentityTrajEncoder"]


class _Memoryless(TrajEncoder):
    def forward_packed(
        self, tokens: Tensor, times: Tensor, packing: Packing, log_dict: LogDict = None
    ) -> Tensor:
        if not declares(self, "packs"):
            return super().forward_packed(tokens, times, packing, log_dict)
        return self(tokens, times, None, log_dict)[0]


@register_traj_encoder("identity")
@configurable("nets.traj_encoders")
class IdentityTrajEncoder(_Memoryless):
    """Passes the timestep embeddings through: no memory and no weights."""

    packs = pure = fixed_shapes = True

    def __init__(self, tstep_dim: int, max_seq_len: int) -> None:
        super().__init__(tstep_dim, max_seq_len)

    @property
    def emb_dim(self) -> int:
        return self.tstep_dim

    def forward(
        self,
        seq: Tensor,
        time_idxs: Any = None,
        hidden_state: State = None,
        log_dict: LogDict = None,
    ) -> tuple[Tensor, State]:
        return seq, hidden_state


@register_traj_encoder("ff")
@configurable("nets.traj_encoders")
class FFTrajEncoder(_Memoryless):
    """Residual feed-forward blocks: the memoryless baseline.

    Args:
        d_model: Width of the residual stream and of the output.
        d_ff: Hidden width of each block. None is 4 * `d_model`.
        n_layers: Number of residual blocks.
        dropout: Dropout probability after each activation in a block.
        activation: Activation function of the hidden layers.
        norm, out_norm: Normalisation before each activation in a block, and of the output.
        layer_type: Class of the linear layers, such as `SigmaReparam`.
    """

    packs = pure = fixed_shapes = True

    def __init__(
        self,
        tstep_dim: int,
        max_seq_len: int,
        d_model: Size = 256,
        d_ff: Size | None = None,
        n_layers: Count = 1,
        dropout: Fraction = 0.0,
        activation: Activation = "leaky_relu",
        norm: Norm = None,
        out_norm: Norm = "layer",
        layer_type: LayerType = nn.Linear,
    ) -> None:
        super().__init__(tstep_dim, max_seq_len)
        self.d_model = d_model
        self.input = layer_type(tstep_dim, d_model)
        self.pure &= declares(self.input, "pure")  # `layer_type` may be anyone's
        self.fixed_shapes &= declares(self.input, "fixed_shapes")
        self.activation = activation_switch(activation)
        sizes = (d_model, d_ff or 4 * d_model)
        self.layers = nn.Sequential(
            *(FFBlock(*sizes, dropout, activation, norm, layer_type) for _ in range(n_layers))
        )
        self.output = layer_type(d_model, d_model)
        self.out_norm = make_norm(out_norm, d_model)

    @property
    def emb_dim(self) -> int:
        return self.d_model

    def forward(
        self,
        seq: Tensor,
        time_idxs: Any = None,
        hidden_state: State = None,
        log_dict: LogDict = None,
    ) -> tuple[Tensor, State]:
        hidden = self.layers(self.activation(self.input(seq)))
        return self.out_norm(self.output(hidden)), hidden_state
