"""Layers that treat each timestep alone."""

from collections.abc import Callable
from itertools import pairwise
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from amago_like.errors import ConfigError
from amago_like.nets.layers.activations import activation_switch
from amago_like.nets.layers.precision import full_precision
from amago_like.nets.layers.tracing import can_branch_on
from amago_like.settings import Size, configurable
from amago_like.settings.checks import checked

__all__ = ["MLP", "FFBlock", "Normalization", "SigmaReparam", "SimNorm"]

Norm = Literal[
    "layer", "rmsnorm", "unitball", "unitball-detach", "hypersphere", "simnorm", "none", None
]
LayerType = Callable[..., nn.Module]


@configurable("nets.ff")
class SimNorm(nn.Module):
    """Simplicial normalisation: a softmax within each group of features (Hansen et al., 2024).

    Args:
        dim: Features in each group (simplex).
    """

    def __init__(self, dim: Size = 8) -> None:
        super().__init__()
        self.dim = dim

    def forward(self, x: Tensor) -> Tensor:
        return x.unflatten(-1, (-1, self.dim)).softmax(-1).flatten(-2)


class _L2Norm(nn.Module):
    def __init__(self, length: float, detach: bool = False) -> None:
        super().__init__()
        self.length, self.detach = length, detach

    def forward(self, x: Tensor) -> Tensor:
        norm = torch.linalg.vector_norm(x.detach() if self.detach else x, dim=-1, keepdim=True)
        return x * (self.length / (norm + 1e-5))


def make_norm(method: str | None, width: int) -> nn.Module:
    match checked("norm", method, Norm):
        case "layer":
            return nn.LayerNorm(width)
        case "rmsnorm":
            return nn.RMSNorm(width, eps=1e-5)
        case "unitball" | "unitball-detach":
            return _L2Norm(1.0, detach=method == "unitball-detach")
        case "hypersphere":
            return _L2Norm(width**0.5)
        case "simnorm":
            if width % (norm := SimNorm()).dim:
                raise ConfigError(f"simnorm needs a width divisible by {norm.dim}, not {width}.")
            return norm
    return nn.Identity()


class Normalization(nn.Module):
    """A normalisation layer chosen by name."""

    def __init__(self, method: str | None, d_model: int) -> None:
        super().__init__()
        self.norm = make_norm(method, d_model)

    def forward(self, x: Tensor) -> Tensor:
        return self.norm(x)


def plain_layer_norm(x: Tensor) -> Tensor:
    """With no learned scale. torch's CPU kernel is three times as fast when it is given one."""
    width = x.shape[-1:]
    return F.layer_norm(x, width, x.new_ones(width), x.new_zeros(width))


def hidden_activation(activation: str, norm: str | None = None) -> Callable[[Tensor], Tensor]:
    """In place, unless the norm before it needs its own output for the backward pass."""
    return activation_switch(activation, in_place=norm in (None, "none", "layer"))


def drop(x: Tensor, probability: float, training: bool) -> Tensor:
    return F.dropout(x, probability) if probability and training else x


class MLP(nn.Module):
    """`n_layers` activated hidden layers, then a linear output layer."""

    def __init__(
        self,
        d_inp: int,
        d_hidden: int,
        n_layers: int,
        d_output: int,
        activation: str = "leaky_relu",
        normalization: str | None = None,
        dropout_p: float = 0.0,
        layer_type: LayerType = nn.Linear,
    ) -> None:
        super().__init__()
        widths = [int(d_inp), *[int(d_hidden)] * n_layers]
        self.layers = nn.ModuleList(layer_type(*pair) for pair in pairwise(widths))
        self.norms = nn.ModuleList(make_norm(normalization, width) for width in widths[1:])
        self.output = layer_type(widths[-1], int(d_output))
        self.activation = hidden_activation(activation, normalization) if n_layers else None
        self.dropout_p = dropout_p

    def forward(self, x: Tensor) -> Tensor:
        # Flat, because an in-place activation on a reshaped result is copied by autograd.
        hidden = x.reshape(-1, x.shape[-1])
        for layer, norm in zip(self.layers, self.norms, strict=True):
            assert self.activation is not None
            hidden = drop(self.activation(norm(layer(hidden))), self.dropout_p, self.training)
        return self.output(hidden).reshape(*x.shape[:-1], -1)


class FFBlock(nn.Module):
    """x + act(W2 act(W1 x))"""

    def __init__(
        self,
        d_model: int,
        d_ff: int,
        dropout: float = 0.0,
        activation: str = "leaky_relu",
        norm: str | None = None,
        layer_type: LayerType = nn.Linear,
    ) -> None:
        super().__init__()
        self.mlp = MLP(d_model, d_ff, 1, d_model, activation, norm, dropout, layer_type)
        self.norm = make_norm(norm, d_model)
        self.activation = activation_switch(activation)
        self.dropout = dropout

    def forward(self, x: Tensor) -> Tensor:
        return x + drop(self.activation(self.norm(self.mlp(x))), self.dropout, self.training)


@configurable("nets.transformer")
class SigmaReparam(nn.Linear):
    """A spectrally normalised linear layer with a learned scale (Zhai et al., 2023).

    Args:
        d_in, d_out, bias: As for `nn.Linear`; the layer's owner passes them.
        fast_init: Initialise the top singular vectors by power iteration, not by an SVD.
    """

    pure = fixed_shapes = True
    u: Tensor
    v: Tensor

    def __init__(self, d_in: Size, d_out: Size, bias: bool = True, fast_init: bool = False) -> None:
        super().__init__(d_in, d_out, bias)
        nn.init.trunc_normal_(self.weight, std=0.02)
        self.gamma = nn.Parameter(torch.ones(()))
        self.register_buffer("u", torch.empty(d_out))
        self.register_buffer("v", F.normalize(torch.randn(d_in), dim=0))
        if not fast_init:
            self.v = torch.linalg.svd(self.weight.detach(), full_matrices=False).Vh[0].clone()
        for _ in range(15 if fast_init else 1):
            self._power_iteration()
        self._folded: tuple[Any, Tensor] | None = None

    @torch.no_grad()
    def _power_iteration(self) -> None:
        self.u.copy_(F.normalize(self.weight @ self.v, dim=0))
        self.v.copy_(F.normalize(self.u @ self.weight, dim=0))

    def effective_weight(self) -> Tensor:
        with full_precision(self.weight.device):
            if self.training:
                self._power_iteration()
            # Copies, because a later pass moves u and v before this one's backward may have run.
            sigma = self.u.clone() @ (self.weight @ self.v.clone())
            return self.weight * (self.gamma / sigma)

    def train(self, mode: bool = True) -> "SigmaReparam":
        self._folded = None
        return super().train(mode)

    def forward(self, x: Tensor) -> Tensor:
        if self.training or torch.is_grad_enabled() or not can_branch_on(x):
            return F.linear(x, self.effective_weight(), self.bias)
        weight = self.weight  # while a CPU acts, the normalised weight is cached until it changes
        version = (weight._version, self.gamma._version, weight.device, weight.dtype)
        if self._folded is None or self._folded[0] != version:
            # Column-major, in which a product with a few rows takes a quarter less time.
            self._folded = (version, self.effective_weight().T.contiguous().T)
        return F.linear(x, self._folded[1], self.bias)
