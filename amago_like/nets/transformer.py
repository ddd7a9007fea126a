"""A pre-norm Transformer layer over packed tokens."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from amago_like.nets.ff import SigmaReparam, drop, hidden_activation, make_norm
from amago_like.nets.layers.attention import (
    ClippedSlidingSinkAttention,
    FlashAttention,
    SelfAttention,
    SlidingWindowFlexAttention,
    VanillaAttention,
)
from amago_like.nets.layers.positions import FixedPosEmb, LearnablePosEmb, RotaryPosEmb, rotate

__all__ = [
    "ClippedSlidingSinkAttention",
    "FixedPosEmb",
    "FlashAttention",
    "LearnablePosEmb",
    "RotaryPosEmb",
    "SelfAttention",
    "SigmaReparam",
    "SlidingWindowFlexAttention",
    "VanillaAttention",
]

# Queries, keys and values, each (T, heads, head width), to an output of that shape.
Attend = Callable[[Tensor, Tensor, Tensor], Tensor]


class TransformerLayer(nn.Module):
    """The extra norms and the head scales are NormFormer's (Shleifer et al., 2021)."""

    per_token_methods = ("project", "combine")  # what `Speedups.compile` compiles

    def __init__(
        self,
        d_model: int,
        n_heads: int,
        d_ff: int,
        dropout_ff: float,
        dropout_qkv: float,
        activation: str,
        norm: str | None,
        sigma_reparam: bool,
        normformer_norms: bool,
        head_scaling: bool,
        qkv_bias: bool,
    ) -> None:
        super().__init__()
        linear = SigmaReparam if sigma_reparam else nn.Linear
        extra_norm = norm if normformer_norms else None
        self.n_heads, self.dropout_ff, self.dropout_qkv = n_heads, dropout_ff, dropout_qkv
        self.attention_norm = make_norm(norm, d_model)
        self.qkv = linear(d_model, 3 * d_model, bias=qkv_bias)
        self.head_scales = nn.Parameter(torch.ones(n_heads, 1)) if head_scaling else None
        self.attention_out = linear(d_model, d_model)
        self.attention_out_norm = make_norm(extra_norm, d_model)
        self.ff_norm = make_norm(norm, d_model)
        self.ff_in = linear(d_model, d_ff)
        self.activation = hidden_activation(activation)
        self.ff_hidden_norm = make_norm(extra_norm, d_ff)
        self.ff_out = linear(d_ff, d_model)

    def forward(self, x: Tensor, rotation: tuple[Tensor, ...], attend: Attend) -> Tensor:
        """(T, d_model) to the same. `rotation` is empty, or what `rotate` takes."""
        return self.combine(x, attend(*self.project(x, *rotation)).flatten(1))

    def project(self, x: Tensor, *rotation: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        qkv = drop(self.qkv(self.attention_norm(x)), self.dropout_qkv, self.training)
        heads = qkv.view(x.shape[0], 3, self.n_heads, -1)
        query_and_key, value = heads.split_with_sizes([2, 1], dim=1)
        query, key = (rotate(query_and_key, *rotation) if rotation else query_and_key).unbind(1)
        return query, key, value.squeeze(1)

    def combine(self, x: Tensor, mixed: Tensor) -> Tensor:
        if self.head_scales is not None:
            mixed = (mixed.unflatten(1, (self.n_heads, -1)) * self.head_scales).flatten(1)
        x = x + self.attention_out_norm(self.attention_out(mixed))
        hidden = self.ff_hidden_norm(self.activation(self.ff_in(self.ff_norm(x))))
        return x + drop(self.ff_out(hidden), self.dropout_ff, self.training)
