"""Stacked minGRU layers (Feng et al., 2024), and the parallel scan that trains them."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd.function import once_differentiable


def _scan(decays: Tensor, inputs: Tensor) -> Tensor:
    """h[t] = decays[t] * h[t-1] + inputs[t] along axis 1 from zero, in log2(L) passes.

    This is Hillis and Steele's scan. Unlike the paper's log-space one it subtracts no running
    sums, so its rounding error does not grow with L.
    """
    decays, states, span = decays.clone(), inputs.clone(), 1
    while span < states.shape[1]:
        states[:, span:] += decays[:, span:] * states[:, :-span]
        # Vanishing products become zeros, since subnormal numbers are slow on a CPU.
        decays[:, span:] = F.threshold(decays[:, span:] * decays[:, :-span], 1e-15, 0.0)
        span *= 2
    return states


class _Scan(torch.autograd.Function):
    """The gradient is the same scan backwards in time, so no intermediate pass is kept."""

    @staticmethod
    def forward(ctx: Any, decays: Tensor, inputs: Tensor, initial: Tensor) -> Tensor:
        inputs = inputs.clone()
        inputs[:, 0] += decays[:, 0] * initial
        ctx.save_for_backward(decays, initial, states := _scan(decays, inputs))
        return states

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        decays, initial, states = ctx.saved_tensors
        grad = _scan(decays.roll(-1, 1).flip(1), grad.flip(1)).flip(1)
        before = torch.cat([initial[:, None], states[:, :-1]], 1)
        return grad * before, grad, grad[:, 0] * decays[:, 0]


def linear_recurrence(decays: Tensor, inputs: Tensor, initial: Tensor) -> Tensor:
    """(B, L, D) decays from 0 to 1 and inputs, and a (B, D) state, to the (B, L, D) states."""
    if decays.shape[1] == 1:
        return torch.addcmul(inputs, decays, initial[:, None])
    return _Scan.apply(decays, inputs, initial)


class _Layer(nn.Module):
    """A pre-norm residual block: the recurrence, which is linear in its state, then an MLP."""

    def __init__(self, width: int, longest_timescale: int) -> None:
        super().__init__()
        self.norm, self.gate_and_candidate = nn.LayerNorm(width), nn.Linear(width, 2 * width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, width), nn.GELU(), nn.Linear(width, width)
        )
        # Chrono initialisation (Tallec and Ollivier, 2018), with log-uniform timescales.
        biases = torch.linspace(0, -math.log(longest_timescale), width)
        self.gate_and_candidate.bias.data[:width] = biases

    def forward(self, x: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        logits, candidates = self.gate_and_candidate(self.norm(x)).float().chunk(2, -1)
        gates = logits.sigmoid()
        states = linear_recurrence(1 - gates, gates * candidates, state)
        return x + self.mlp(states), states[:, -1]


class MinGRU(nn.Module):
    """It is called as a batch-first `nn.GRU` is."""

    def __init__(self, d_input: int, width: int, layers: int, longest_timescale: int) -> None:
        super().__init__()
        self.num_layers, self.hidden_size = layers, width
        self.input = nn.Linear(d_input, width)
        self.layers = nn.ModuleList(_Layer(width, longest_timescale) for _ in range(layers))

    def forward(self, seq: Tensor, state: Tensor | None) -> tuple[Tensor, Tensor]:
        x, after = self.input(seq).float(), []
        if state is None:
            state = x.new_zeros(self.num_layers, len(x), self.hidden_size)
        for layer, before in zip(self.layers, state, strict=True):
            x, last = layer(x, before)
            after.append(last)
        return x, torch.stack(after)
