"""Activation functions by name, the symlog pair, and a softmax over a few classes."""

from collections.abc import Callable
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from amago_like.settings.checks import checked

__all__ = ["activation_switch", "add_activation_log", "symexp", "symlog"]

Activation = Literal["leaky_relu", "relu", "gelu", "silu", "mish", "adaptive"]
LogDict = dict[str, Any] | None
_FUNCTIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "leaky_relu": F.leaky_relu,
    "relu": F.relu,
    "gelu": F.gelu,
    "silu": F.silu,
    "mish": F.mish,
}
_IN_PLACE: dict[str, Callable[[Tensor], Tensor]] = {"leaky_relu": F.leaky_relu_, "relu": F.relu_}
_FLOATS_IN_A_REGISTER = 16


class _Rational(nn.Module):
    """A Padé activation unit: a learned rational function with no poles (Molina et al., 2020).

    It starts as a smooth rectifier, x/2 + 2x² / (1 + 4|x|).
    """

    def __init__(self) -> None:
        super().__init__()
        self.numerator = nn.Parameter(torch.tensor([0.0, 0.5, 2.0, 0.0]))
        self.denominator = nn.Parameter(torch.tensor([4.0, 0.0]))

    def forward(self, x: Tensor) -> Tensor:
        a, b = self.numerator, self.denominator
        below = 1 + (x * (b[0] + b[1] * x)).abs()
        return a[0] + a[1] * x + x * x * (a[2] + a[3] * x) / below


def activation_switch(activation: str, in_place: bool = False) -> Callable[[Tensor], Tensor]:
    """`in_place` allows a function that overwrites its input, which saves a pass over memory."""
    if checked("activation", activation, Activation) == "adaptive":
        return _Rational()
    return _IN_PLACE[activation] if in_place and activation in _IN_PLACE else _FUNCTIONS[activation]


def symlog(x: Tensor) -> Tensor:
    return x.sign() * x.abs().log1p()


def symexp(x: Tensor) -> Tensor:
    return x.sign() * x.abs().expm1()


def short_softmax(logits: Tensor, log: bool = False) -> Tensor:
    """Over the last axis. torch's CPU kernel is several times slower if that fills no register."""
    function = torch.log_softmax if log else torch.softmax
    if logits.is_cpu and logits.shape[-1] < _FLOATS_IN_A_REGISTER and logits.numel() >= 1024:
        return function(logits.movedim(-1, 0), 0).movedim(0, -1).contiguous()
    return function(logits, -1)


def add_activation_log(root_key: str, activation: Tensor, log_dict: LogDict = None) -> None:
    if log_dict is not None:
        values = activation.detach().float()
        for name in ("max", "min", "std", "mean"):
            log_dict[f"activation-{root_key}-{name}"] = getattr(values, name)()
