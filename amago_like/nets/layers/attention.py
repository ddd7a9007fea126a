"""Causal attention over whole sequences, and the KV cache for one step at a time."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from amago_like.errors import ConfigError
from amago_like.nets.capabilities import Capable, has_hooks
from amago_like.nets.layers.tracing import can_branch_on, is_tracing
from amago_like.settings import Count, Fraction, NonNegative, configurable

__all__ = [
    "ClippedSlidingSinkAttention",
    "FlashAttention",
    "SelfAttention",
    "SlidingWindowFlexAttention",
    "VanillaAttention",
]

_ENTRIES_FOR_A_CALL = 50_000  # of keys: a CPU attends to this many in the time that a call takes


class SelfAttention(Capable):
    """Scaled dot-product attention, which picks the fastest kernel that the device has.

    Args:
        causal: Mask future tokens. It must be True.
        dropout: Dropout probability on the attention weights; the encoder's `dropout_attn`.

    Attributes:
        window: How many earlier tokens a token attends to; None for all.
        sink_size, sink_bias: The number of attention sinks, and the bias on their logits.
    """

    pure = fixed_shapes = True
    window: int | None = None
    sink_size = 0
    sink_bias = 0.0

    def __init__(self, causal: bool = True, dropout: float = 0.0) -> None:
        super().__init__()
        if not causal:
            raise ConfigError("A policy cannot see the future, so its attention must be causal.")
        self.dropout = dropout

    def logit_bias(self, query_steps: Tensor, key_steps: Tensor) -> Tensor:
        """Minus infinity where a key is masked. A negative step marks an empty slot."""
        visible = (key_steps >= 0) & (key_steps <= query_steps)
        if self.window is None and not self.sink_bias:
            return torch.where(visible, 0.0, -math.inf)
        is_sink = key_steps < self.sink_size
        if self.window is not None:
            visible = visible & ((query_steps - key_steps <= self.window) | is_sink)
        return torch.where(visible, is_sink * self.sink_bias, -math.inf)

    def sequence_bias(self, length: int, device: torch.device) -> Tensor | None:
        """(L, L), or None where plain causal masking does the same and is faster."""
        if not self.sink_bias and (self.window is None or self.window >= length - 1):
            return None
        steps = torch.arange(length, device=device)
        return self.logit_bias(steps[:, None], steps)

    def forward(self, query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None) -> Tensor:
        """All are (B, heads, tokens, head width). Without `bias` the mask is causal."""
        return F.scaled_dot_product_attention(
            query,
            key,
            value,
            attn_mask=None if bias is None else bias.to(query.dtype),
            dropout_p=self.dropout if self.training else 0.0,
            is_causal=bias is None,
        )


@configurable("nets.transformer")
class VanillaAttention(SelfAttention):
    """Causal attention over the whole context."""

    def __init__(self, causal: bool = True, dropout: Fraction = 0.0) -> None:
        super().__init__(causal, dropout)


@configurable("nets.transformer")
class FlashAttention(SelfAttention):
    """Causal attention, with FlashAttention's argument for a sliding window.

    Args:
        window_size: (earlier tokens attended to, unused), with -1 for no limit.
    """

    def __init__(
        self, causal: bool = True, dropout: Fraction = 0.0, window_size: Sequence[int] = (-1, -1)
    ) -> None:
        super().__init__(causal, dropout)
        if len(window_size) != 2:
            raise ConfigError(f"FlashAttention.window_size is {window_size}, but must be a pair.")
        self.window = window_size[0] if window_size[0] >= 0 else None


@configurable("nets.transformer")
class SlidingWindowFlexAttention(SelfAttention):
    """Causal sliding-window attention.

    Args:
        window_size: Earlier tokens attended to, besides the current one.
    """

    def __init__(self, causal: bool, dropout: Fraction, window_size: Count) -> None:
        super().__init__(causal, dropout)
        self.window = window_size


@configurable("nets.transformer")
class ClippedSlidingSinkAttention(SelfAttention):
    """Sliding-window attention with attention sinks (Xiao et al., 2024) and clipped logits.

    Args:
        window_size: Earlier tokens attended to, besides the current one and the sinks.
        logit_clip: Clamp attention logits to plus or minus this; 0 turns clipping off.
        sink_size: Number of attention sinks: first tokens that stay visible beyond the window.
        sink_bias: Added to the sinks' attention logits.
    """

    pure = fixed_shapes = True

    def __init__(
        self,
        causal: bool,
        dropout: Fraction,
        window_size: Count,
        logit_clip: NonNegative = 0.0,
        sink_size: Count = 0,
        sink_bias: float = 0.0,
    ) -> None:
        super().__init__(causal, dropout)
        self.window, self.logit_clip = window_size, logit_clip
        self.sink_size, self.sink_bias = sink_size, float(sink_bias)

    def forward(self, query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None) -> Tensor:
        if not self.logit_clip:
            return super().forward(query, key, value, bias)
        if bias is None:
            steps = torch.arange(query.shape[-2], device=query.device)
            bias = self.logit_bias(steps[:, None], steps)
        logits = (query @ key.mT * query.shape[-1] ** -0.5).clamp(-self.logit_clip, self.logit_clip)
        weights = F.dropout((logits + bias).softmax(-1), self.dropout, self.training)
        return weights.to(value.dtype) @ value


class KVCache(NamedTuple):
    """Each env's latest keys and values, in a ring buffer that is updated in place.

    Attributes:
        layers: For each layer, (N, 2, heads, capacity, head width), in the steps' precision.
        steps: (N, 1) tokens since each env's reset.
        slot_steps: (N, capacity) the step that each slot holds; -1 if none.
    """

    layers: list[Tensor]
    steps: Tensor
    slot_steps: Tensor

    def advance(self, attention: SelfAttention) -> tuple[Tensor, Tensor]:
        """Claim the next token's (N,) slots. Also returns its (N, 1, 1, slots in use) bias."""
        _, steps, slot_steps = self
        capacity = slot_steps.shape[1]
        slots = steps % capacity
        if sinks := min(attention.sink_size, capacity - 1):
            slots = torch.where(steps < sinks, steps, sinks + (steps - sinks) % (capacity - sinks))
        slot_steps.scatter_(1, slots, steps)
        if can_branch_on(steps):  # then attention can skip the slots that no env has reached
            slot_steps = slot_steps[:, : int(steps.max()) + 1]
        bias = attention.logit_bias(steps, slot_steps)
        steps.add_(1)
        return slots[:, 0], bias[:, None, None]

    def spans(self, attention: SelfAttention, width: int) -> list[tuple[slice, int]]:
        """Return the envs and the number of cache slots for each call of the attention.

        The first call is for all envs. An env whose episode is much longer than the others' gets a
        further call of its own, so that the first call can be short.
        """
        (rows, capacity), everyone = self.slot_steps.shape, slice(None)
        if not can_branch_on(self.steps) or torch.is_grad_enabled() or has_hooks(attention):
            return [(everyone, capacity)]
        lengths = self.steps.numpy()[:, 0].clip(max=capacity)
        order = np.argsort(-lengths)
        longest_first = lengths[order]
        each_alone = longest_first + _ENTRIES_FOR_A_CALL // width
        apart = int(np.argmin(rows * longest_first + each_alone.cumsum() - each_alone))
        own = [(slice(row, row + 1), int(lengths[row])) for row in order[:apart].tolist()]
        return [(everyone, int(longest_first[apart])), *own]

    def ring(self, layer: int, dtype: torch.dtype) -> Tensor:
        """A layer's buffer. It is cast here if it was made outside of the steps' autocast."""
        if self.layers[layer].dtype != dtype and not is_tracing():  # a graph keeps its buffers
            with torch.inference_mode(False):
                self.layers[layer] = self.layers[layer].to(dtype)
        return self.layers[layer]

    def reset(self, dones: Tensor | np.ndarray) -> None:
        """Empty the cache of the envs that the (N,) bool mask marks."""
        marks = torch.as_tensor(dones, device=self.steps.device)[:, None]
        self.steps.masked_fill_(marks, 0)
        self.slot_steps.masked_fill_(marks, -1)
