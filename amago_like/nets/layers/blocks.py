"""A plain Transformer block, for sets of tokens that are not a sequence of timesteps."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from amago_like.errors import ConfigError

_FEW_TOKENS = 64


def _attend(queries: Tensor, keys: Tensor, values: Tensor, may_attend: Tensor | None) -> Tensor:
    if queries.device.type != "cpu" or queries.shape[-2] > _FEW_TOKENS:
        return F.scaled_dot_product_attention(queries, keys, values, may_attend)
    # torch's CPU kernel is built for long sequences, and takes several times as long here.
    scores = keys @ (queries * queries.shape[-1] ** -0.5).mT
    if may_attend is not None:
        scores = scores.masked_fill(~may_attend.mT, -torch.inf)
    return scores.softmax(-2).mT @ values


class Block(nn.Module):
    """Pre-norm attention, then a pre-norm GELU layer.

    Args:
        d_head: The default is `d_model` over `n_heads`.
    """

    def __init__(
        self, d_model: int, n_heads: int, d_ff: int, d_head: int | None = None, dropout: float = 0.0
    ) -> None:
        super().__init__()
        if d_head is None and d_model % n_heads:
            raise ConfigError(f"A width of {d_model} cannot be split into {n_heads} heads.")
        self.n_heads, inner = n_heads, n_heads * d_head if d_head else d_model
        self.norm, self.qkv = nn.LayerNorm(d_model), nn.Linear(d_model, 3 * inner, bias=False)
        self.out, self.dropout = nn.Linear(inner, d_model), nn.Dropout(dropout)
        self.feed_forward = nn.Sequential(
            nn.LayerNorm(d_model), nn.Linear(d_model, d_ff), nn.GELU(), nn.Linear(d_ff, d_model)
        )

    def forward(self, x: Tensor, may_attend: Tensor | None = None) -> Tensor:
        """`x` is (B, T, D). `may_attend` (T, T) is true where a row's token sees a column's."""
        heads = self.qkv(self.norm(x)).unflatten(-1, (3, self.n_heads, -1)).permute(2, 0, 3, 1, 4)
        mixed = _attend(heads[0], heads[1], heads[2], may_attend)
        x = x + self.dropout(self.out(mixed.transpose(1, 2).flatten(2)))
        return x + self.dropout(self.feed_forward(x))
