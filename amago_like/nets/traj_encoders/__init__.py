"""Trajectory encoders: causal sequence models that give the agent its memory."""

import functools
from collections.abc import Callable
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor, nn

from amago_like.errors import ConfigError
from amago_like.nets.capabilities import declares
from amago_like.nets.ff import FFBlock, LayerType, Norm, drop, make_norm
from amago_like.nets.layers.activations import (
    Activation,
    LogDict,
    activation_switch,
    add_activation_log,
)
from amago_like.nets.layers.attention import FlashAttention, KVCache, SelfAttention
from amago_like.nets.layers.packing import Packing, upload
from amago_like.nets.layers.positions import FixedPosEmb, LearnablePosEmb, RotaryPosEmb
from amago_like.nets.traj_encoders.base import TrajEncoder, done_marks
from amago_like.nets.traj_encoders.mamba import MambaTrajEncoder
from amago_like.nets.transformer import TransformerLayer
from amago_like.registry import register_traj_encoder
from amago_like.settings import Count, Fraction, Size, configurable

__all__ = [
    "FFTrajEncoder",
    "GRUTrajEncoder",
    "IdentityTrajEncoder",
    "MambaTrajEncoder",
    "TformerTrajEncoder",
    "TrajEncoder",
]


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
    """No memory and no weights."""

    packs = pure = fixed_shapes = True

    def __init__(self, tstep_dim: int, max_seq_len: int) -> None:
        super().__init__(tstep_dim, max_seq_len)

    @property
    def emb_dim(self) -> int:
        return self.tstep_dim

    def forward(
        self, seq: Tensor, time_idxs: Any = None, hidden_state: Any = None, log_dict: LogDict = None
    ) -> tuple[Tensor, Any]:
        return seq, hidden_state


@register_traj_encoder("ff")
@configurable("nets.traj_encoders")
class FFTrajEncoder(_Memoryless):
    """Residual blocks with no memory: the control for whether a task needs any."""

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
        self.pure = declares(self.input, "pure")  # `layer_type` may be anyone's
        self.fixed_shapes = declares(self.input, "fixed_shapes")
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
        self, seq: Tensor, time_idxs: Any = None, hidden_state: Any = None, log_dict: LogDict = None
    ) -> tuple[Tensor, Any]:
        hidden = self.layers(self.activation(self.input(seq)))
        return self.out_norm(self.output(hidden)), hidden_state


@register_traj_encoder("rnn")
@configurable("nets.traj_encoders")
class GRUTrajEncoder(TrajEncoder):
    """The state is (`n_layers`, N, `d_hidden`)."""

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

    def reset_hidden_state(self, hidden_state: Tensor | None, dones: np.ndarray) -> Tensor | None:
        if hidden_state is None:
            return None
        return hidden_state.masked_fill(upload(done_marks(dones), hidden_state.device)[:, None], 0)

    def forward(
        self, seq: Tensor, time_idxs: Any = None, hidden_state: Any = None, log_dict: LogDict = None
    ) -> tuple[Tensor, Any]:
        memory, hidden_state = self.rnn(seq.float(), hidden_state)
        return self.out_norm(self.output(memory)), hidden_state.float()


@register_traj_encoder("transformer")
@configurable("nets.traj_encoders")
class TformerTrajEncoder(TrajEncoder):
    """A causal Transformer. While acting, each token sees at most `max_seq_len` tokens.

    Args:
        dropout_attn, dropout_qkv: Off by default, since recall can hinge on a single token.
        sigma_reparam: Bounds the attention logits, which keeps long runs stable.
        qkv_bias: With rotary positions, lets a head attend at a fixed distance whatever the tokens.
        always_project: Start with a linear layer even if the input is `d_model` wide already.
    """

    packs = pure = fixed_shapes = True

    def __init__(
        self,
        tstep_dim: int,
        max_seq_len: int,
        d_model: Size = 256,
        n_heads: Size = 8,
        d_ff: Size = 1024,
        n_layers: Size = 3,
        dropout_ff: Fraction = 0.05,
        dropout_emb: Fraction = 0.05,
        dropout_attn: Fraction = 0.0,
        dropout_qkv: Fraction = 0.0,
        activation: Activation = "leaky_relu",
        norm: Norm = "layer",
        pos_emb: Literal["fixed", "learnable", "rope", "fixed+rope", "none"] = "fixed",
        sigma_reparam: bool = True,
        normformer_norms: bool = True,
        head_scaling: bool = True,
        attention_type: type[SelfAttention] = FlashAttention,
        qkv_bias: bool = False,
        always_project: bool = True,
    ) -> None:
        super().__init__(tstep_dim, max_seq_len)
        if d_model % n_heads:
            raise ConfigError(
                f"TformerTrajEncoder.d_model ({d_model}) must be a multiple of n_heads ({n_heads})."
            )
        self.d_model, self.dropout_emb = d_model, dropout_emb
        # Empty, but saved: weights then refuse to load into another split of the same width.
        self.register_buffer("head_split", torch.empty(n_heads, 0))
        projects = always_project or tstep_dim != d_model
        self.input = nn.Linear(tstep_dim, d_model) if projects else nn.Identity()
        self.positions: nn.Module | None = None
        if pos_emb not in ("rope", "none"):
            self.positions = (LearnablePosEmb if pos_emb == "learnable" else FixedPosEmb)(d_model)
        self.rotary = RotaryPosEmb(n_heads, d_model // n_heads) if "rope" in pos_emb else None
        self.attention = attention_type(causal=True, dropout=dropout_attn)
        sizes = (d_model, n_heads, d_ff, dropout_ff, dropout_qkv)
        options: tuple[Any, ...] = (
            activation,
            norm,
            sigma_reparam,
            normformer_norms,
            head_scaling,
            qkv_bias,
        )
        self.layers = nn.ModuleList(TransformerLayer(*sizes, *options) for _ in range(n_layers))
        self.out_norm = make_norm(norm, d_model)

    @property
    def emb_dim(self) -> int:
        return self.d_model

    @property
    def _capacity(self) -> int:
        window, sinks = self.attention.window, self.attention.sink_size
        return self.max_seq_len if window is None else min(self.max_seq_len, sinks + window + 1)

    @property
    def reach(self) -> int:
        """Each layer reads cached tokens that had read earlier ones."""
        if self.attention.sink_size:
            raise ConfigError("Memory with attention sinks cannot be replayed. Set sink_size = 0.")
        return len(self.layers) * (self._capacity - 1)

    def init_hidden_state(self, batch_size: int, device: torch.device) -> KVCache:
        return KVCache(batch_size, self._capacity, self.attention.sink_size, torch.device(device))

    def reset_hidden_state(self, hidden_state: KVCache | None, dones: np.ndarray) -> KVCache | None:
        if hidden_state is not None:
            hidden_state.reset(done_marks(dones))
        return hidden_state

    def forward(
        self, seq: Tensor, time_idxs: Tensor, hidden_state: Any = None, log_dict: LogDict = None
    ) -> tuple[Tensor, Any]:
        times = time_idxs.reshape(seq.shape[:2])
        if hidden_state is None:
            packing = Packing.unpadded(seq)
            output = self._whole(packing.pack(seq), packing.pack(times), packing, log_dict)
            return packing.unpack(output), None
        steps = [self._step(seq[:, t], times[:, t], hidden_state) for t in range(seq.shape[1])]
        return torch.stack(steps, dim=1), hidden_state

    def forward_packed(
        self, tokens: Tensor, times: Tensor, packing: Packing, log_dict: LogDict = None
    ) -> Tensor:
        if not declares(self, "packs"):
            return super().forward_packed(tokens, times, packing, log_dict)
        return self._whole(tokens, times, packing, log_dict)

    def replay(self, tokens: Tensor, times: Tensor, packing: Packing) -> Tensor:
        if packing.width <= self._capacity or not declares(self, "packs"):
            return self.forward_packed(tokens, times, packing)
        steps = torch.arange(packing.width, device=tokens.device)
        evicted = steps[:, None] - steps >= self._capacity
        bias = self.attention.logit_bias(steps[:, None], steps).masked_fill(evicted, -torch.inf)
        return self._whole(tokens, times, packing, None, bias)

    def _whole(
        self,
        tokens: Tensor,
        times: Tensor,
        packing: Packing,
        log_dict: LogDict,
        bias: Tensor | None = None,
    ) -> Tensor:
        if bias is None:
            bias = self.attention.sequence_bias(packing.width, tokens.device)

        def attend(_: int, *qkv: Tensor) -> Tensor:
            # Padding is on the right, so the causal mask already hides it.
            rows = (packing.unpack(part).transpose(1, 2) for part in qkv)
            return packing.pack(self.attention(*rows, bias).transpose(1, 2))

        output = self._encode(tokens, times, attend)
        add_activation_log("traj_encoder", output, log_dict)
        return output

    def _step(self, tokens: Tensor, times: Tensor, cache: KVCache) -> Tensor:
        bias = cache.advance(self.attention)

        def attend(layer: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
            keys, values = cache.store(layer, key, value)
            return self.attention(query.unsqueeze(2), keys, values, bias).squeeze(2)

        return self._encode(tokens, times, attend)

    def _encode(self, tokens: Tensor, times: Tensor, attend: Callable[..., Tensor]) -> Tensor:
        x = self.input(tokens)
        if self.positions is not None:
            x = x + self.positions(times)
        x = drop(x, self.dropout_emb, self.training)
        rotation = () if self.rotary is None else self.rotary(times)
        for index, layer in enumerate(self.layers):
            x = layer(x, rotation, functools.partial(attend, index))
        return self.out_norm(x)
