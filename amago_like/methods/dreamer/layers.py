"""Dreamer's building blocks."""

from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from amago_like.nets.layers.activations import short_softmax, symexp
from amago_like.nets.layers.two_hot import two_hot

M = TypeVar("M", bound=nn.Module)
UNIMIX = 0.01
_NORM_EPS = 1e-4
_NORM_EPS_TENSOR = torch.tensor(_NORM_EPS)


def initialised(module: M, fan_in: int, scale: float = 1.0) -> M:
    """Draw truncated normal weights of variance 1 / `fan_in`, times `scale`. Biases are zero."""
    sigma = 1.1368 / fan_in**0.5
    for name, parameter in module.named_parameters():
        if name == "weight":
            nn.init.trunc_normal_(parameter, std=sigma, a=-2 * sigma, b=2 * sigma).data.mul_(scale)
        else:
            nn.init.zeros_(parameter)
    return module


def linear(inputs: int, outputs: int, scale: float = 1.0, bias: bool = True) -> nn.Linear:
    return initialised(nn.Linear(inputs, outputs, bias), inputs, scale)


def _inverse_rms(x: Tensor) -> Tensor:
    norm = torch.linalg.vector_norm(x, dim=-1, keepdim=True)
    return torch.addcmul(_NORM_EPS_TENSOR, norm, norm, value=1 / x.shape[-1]).rsqrt_()


class _RMSNormOnCPU(torch.autograd.Function):
    """RMSNorm with its gradient from LayerNorm's fused kernel, as a CPU has none for RMSNorm."""

    @staticmethod
    def forward(context: Any, x: Tensor, gain: Tensor) -> Tensor:
        factor = _inverse_rms(x)
        context.save_for_backward(x, gain, factor)
        return (x * factor).mul_(gain)

    @staticmethod
    def backward(context: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        x, gain, factor = context.saved_tensors
        means, wanted = torch.zeros_like(factor), [True, True, False]
        of_x, of_gain, _ = torch.ops.aten.native_layer_norm_backward.default(
            grad, x, gain.shape, means, factor, gain, None, wanted
        )
        # Put back what LayerNorm takes off for having subtracted a mean.
        return of_x.add_((grad @ gain)[..., None].mul_(factor), alpha=1 / len(gain)), of_gain


class NormAct(nn.Module):
    """RMSNorm over the last axis, in float32, then SiLU."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.gain = nn.Parameter(torch.ones(width))

    def forward(self, x: Tensor) -> Tensor:
        x, gain = x.float(), self.gain
        if not x.is_cpu:
            return F.silu(F.rms_norm(x, gain.shape, gain, _NORM_EPS))
        if torch.is_grad_enabled():
            return F.silu(_RMSNormOnCPU.apply(x, gain))
        return F.silu((x * _inverse_rms(x)).mul_(gain), inplace=True)


class Layer(nn.Module):
    """A linear layer, then RMSNorm and SiLU."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.linear, self.activate = linear(inputs, outputs), NormAct(outputs)

    def forward(self, x: Tensor) -> Tensor:
        return self.activate.forward(self.linear.forward(x))


def stack(inputs: int, units: int, layers: int) -> nn.Sequential:
    return nn.Sequential(*(Layer(units if index else inputs, units) for index in range(layers)))


def head(inputs: int, units: int, layers: int, outputs: int, scale: float = 1.0) -> nn.Sequential:
    return stack(inputs, units, layers).append(linear(units, outputs, scale))


class BlockLinear(nn.Module):
    """A block-diagonal linear layer: (n, inputs) to (n, groups, outputs / groups)."""

    def __init__(self, inputs: int, outputs: int, groups: int, fan_in: int | None = None) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(groups, inputs // groups, outputs // groups))
        self.bias = nn.Parameter(torch.empty(groups, 1, outputs // groups))
        initialised(self, fan_in or inputs)

    def forward(self, x: Tensor) -> Tensor:
        slices = x.view(len(x), len(self.weight), -1).transpose(0, 1)
        return torch.baddbmm(self.bias, slices, self.weight).transpose(0, 1)


def unimix(logits: Tensor) -> Tensor:
    """Return a softmax mixed with 1% of the uniform distribution, which bounds the KL losses."""
    return short_softmax(logits.float()) * (1 - UNIMIX) + UNIMIX / logits.shape[-1]


def deterministic_draws(times: Tensor, variables: int) -> Tensor:
    """Hash (n, 1) timesteps into (n, variables, 1) numbers that are spread evenly over (0, 1).

    A greedy policy draws its latents with these, so it is deterministic, yet its latents are
    distributed as in training. Their mode would not be.
    """
    keys = (times % 1009 * variables + torch.arange(variables, device=times.device)) % 1009 + 3
    return ((keys * keys * keys * 613 % 1013).float()[..., None] + 0.5) / 1013


def draw_one_hot(probabilities: Tensor, draws: Tensor | None = None) -> Tensor:
    """Draw one-hot samples along the last axis, with a straight-through gradient."""
    plain = probabilities.detach()
    draws = torch.rand_like(plain[..., :1]) if draws is None else draws
    # Inverse-CDF sampling takes one random number for each variable, not for each class.
    passed = plain[..., :-1].cumsum(-1) < draws
    drawn = torch.zeros_like(plain).scatter_(-1, passed.sum(-1, keepdim=True), 1.0)
    return drawn + (probabilities - plain) if probabilities.requires_grad else drawn


class TwoHot(nn.Module):
    """The symexp two-hot head: (..., `count`) logits over exponentially spaced bins."""

    bins: Tensor

    def __init__(self, count: int) -> None:
        super().__init__()
        self._half = count // 2
        positive = symexp(torch.linspace(0, 20, self._half + 1)[1:])
        bins = torch.cat([-positive.flip(0), torch.zeros(1), positive])
        self.register_buffer("bins", bins, persistent=False)

    def mean(self, logits: Tensor) -> Tensor:
        """Return the expected value. Mirrored bins cancel first, or rounding would swamp it."""
        probabilities, half = logits.float().softmax(-1), self._half
        surplus = probabilities[..., -half:] - probabilities[..., :half].flip(-1)
        return (surplus * self.bins[-half:]).sum(-1)

    def loss(self, logits: Tensor, targets: Tensor) -> Tensor:
        """Return (..., k) cross-entropies, of the same logits against each of k `targets`."""
        indices, weight = two_hot(targets, self.bins)
        lower, upper = logits.float().log_softmax(-1).gather(-1, indices).chunk(2, -1)
        return -torch.lerp(lower, upper, weight)
