"""C independent MLPs, run as batched matrix products."""

import torch
from torch import Tensor, nn

from amago_like.nets.ff import drop, hidden_activation, plain_layer_norm


def _uniform(bound: float, *shape: int) -> nn.Parameter:
    return nn.Parameter(torch.empty(shape).uniform_(-bound, bound))


class EnsembleMLP(nn.Module):
    """MLPs whose input is a state and, optionally, some extra features.

    The first layer is split, so that one state's product serves any number of extras.
    """

    def __init__(
        self,
        members: int,
        d_state: int,
        d_extra: int,
        d_hidden: int,
        n_layers: int,
        d_output: int,
        activation: str,
        dropout_p: float,
        layer_norm: bool,
    ) -> None:
        super().__init__()
        self.members, self.dropout_p, self.layer_norm = members, dropout_p, layer_norm
        self.activation = hidden_activation(activation)
        spread = (d_state + d_extra) ** -0.5
        self.state_weight = _uniform(3**0.5 * spread, members * d_hidden, d_state)
        self.state_bias = _uniform(spread, members * d_hidden)
        self.extra_weight = None
        if d_extra:
            self.extra_weight = _uniform(3**0.5 * spread, members, d_extra, d_hidden)
        spread, widths = d_hidden**-0.5, [d_hidden] * (n_layers - 1) + [d_output]
        self.weights = nn.ParameterList(
            _uniform(3**0.5 * spread, members, d_hidden, width) for width in widths
        )
        self.biases = nn.ParameterList(_uniform(spread, members, 1, width) for width in widths)

    def project(self, states: Tensor) -> Tensor:
        """(T, D) to (C, T, hidden): the state's part of the first layer."""
        weights = self.state_weight.view(self.members, -1, states.shape[-1]).mT
        biases = self.state_bias.view(self.members, 1, -1)
        return torch.baddbmm(biases, states.expand(self.members, -1, -1), weights)

    def forward(
        self, projected: Tensor, extras: Tensor | None = None, frozen: bool = False
    ) -> Tensor:
        """With (R, T, E) extras, gives (C, R * T, outputs); without, (C, T, outputs).

        `frozen` stops the gradient to everything but the extras. Without extras, `projected` may
        be overwritten.
        """

        def maybe_detach(tensor: Tensor) -> Tensor:
            return tensor.detach() if frozen else tensor

        hidden = maybe_detach(projected)
        if extras is not None:
            assert self.extra_weight is not None
            rows = extras.flatten(0, 1).expand(self.members, -1, -1)
            repeated = hidden.repeat(1, len(extras), 1) if len(extras) > 1 else hidden
            hidden = torch.baddbmm(repeated, rows, maybe_detach(self.extra_weight))
        for weight, bias in zip(self.weights, self.biases, strict=True):
            if self.layer_norm:
                hidden = plain_layer_norm(hidden)
            hidden = drop(self.activation(hidden), self.dropout_p, self.training)
            hidden = torch.baddbmm(maybe_detach(bias), hidden, maybe_detach(weight))
        return hidden
