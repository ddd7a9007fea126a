"""A causal Transformer as a trajectory encoder."""

import functools
from collections.abc import Callable
from typing import Any, Literal

import torch
from torch import Tensor, nn

from amago_like.contract import State
from amago_like.errors import ConfigError
from amago_like.nets.capabilities import declares
from amago_like.nets.ff import Norm, drop, make_norm
from amago_like.nets.layers.activations import (
    Activation,
    LogDict,
    add_activation_log,
)
from amago_like.nets.layers.attention import FlashAttention, KVCache, SelfAttention
from amago_like.nets.layers.packing import Packing
from amago_like.nets.layers.positions import FixedPosEmb, LearnablePosEmb, RotaryPosEmb
from amago_like.nets.layers.precision import autocasts
from amago_like.nets.layers.tracing import may_have_any
from amago_like.nets.traj_encoders.base import TrajEncoder
from amago_like.nets.transformer import TransformerLayer
from amago_like.registry import register_traj_encoder
from amago_like.settings import Fraction, Size, configurable

__all__ = ["TformerTrajEncoder"]


@register_traj_encoder("transformer")
@configurable("nets.traj_encoders")
class TformerTrajEncoder(TrajEncoder):
    """A causal pre-norm Transformer. While acting, its KV cache holds `max_seq_len` tokens.

    Args:
        d_model: Width of the residual stream and of the output.
        n_heads: Attention heads in each layer. It must divide `d_model`.
        d_ff: Hidden width of the feed-forward sublayers.
        n_layers: Number of Transformer layers.
        dropout_ff, dropout_emb: Dropout probability on each feed-forward output, and on the input
            embeddings.
        dropout_attn, dropout_qkv: Dropout probability on the attention weights, and on queries,
            keys and values. Off by default, since recall can hinge on a single token.
        activation: Activation function of the feed-forward sublayers.
        norm: Normalisation before each sublayer, and of the output.
        pos_emb: Position encoding of the episode's timestep: sinusoidal ("fixed"), learned, rotary
            ("rope"), sinusoidal and rotary together, or none.
        sigma_reparam: Spectrally normalise the layers' weights, against attention entropy collapse.
        normformer_norms: NormFormer's extra norms, after attention and after the activation.
        head_scaling: NormFormer's learned scale for each head's output.
        attention_type: Class of the attention, which decides the window and any attention sinks.
        qkv_bias: Give the QKV projection a bias. With RoPE, a head can then attend by offset alone.
        always_project: Keep the linear input projection even if the input is `d_model` wide.
    """

    packs = pure = fixed_shapes = True
    head_split: Tensor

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
        """The receptive field grows by one window with each layer."""
        if self.attention.sink_size:
            raise ConfigError("Memory with attention sinks cannot be replayed. Set sink_size = 0.")
        return len(self.layers) * (self._capacity - 1)

    def init_hidden_state(self, batch_size: int, device: torch.device) -> KVCache:
        heads, dtype = len(self.head_split), self.head_split.dtype
        if autocasts(device := torch.device(device)):
            dtype = torch.get_autocast_dtype(device.type)
        shape = (batch_size, 2, heads, self._capacity, self.d_model // heads)
        with torch.inference_mode(False):  # so that it can be updated in any mode
            return KVCache(
                [torch.zeros(shape, dtype=dtype, device=device) for _ in self.layers],
                torch.zeros(batch_size, 1, dtype=torch.int64, device=device),
                torch.full((batch_size, self._capacity), -1, device=device),
            )

    def reset_state(self, state: KVCache | None, is_first: Tensor) -> KVCache | None:
        if state is not None and may_have_any(is_first):
            state.reset(is_first)
        return state

    def forward(
        self, seq: Tensor, time_idxs: Tensor, hidden_state: State = None, log_dict: LogDict = None
    ) -> tuple[Tensor, State]:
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
        slots, bias = cache.advance(self.attention)
        rows = torch.arange(len(slots), device=slots.device)
        shared_span, *own_spans = cache.spans(self.attention, self.d_model)

        def attend(layer: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
            ring = cache.ring(layer, value.dtype)
            ring[rows, :, :, slots] = torch.stack([key, value], 1).to(ring.dtype)

            def within(envs: slice, length: int) -> Tensor:
                length = min(length, bias.shape[-1])
                keys, values = ring[envs, :, :, :length].to(value.dtype).unbind(1)
                mask = bias[envs, :, :, :length]
                return self.attention(query[envs, :, None], keys, values, mask).squeeze(2)

            mixed = within(*shared_span)
            for env, length in own_spans:
                mixed[env] = within(env, length)
            return mixed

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
