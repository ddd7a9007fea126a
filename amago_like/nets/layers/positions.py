"""Position encodings. A position is the timestep in the episode, not in the window."""

import torch
from torch import Tensor, nn

from amago_like.errors import ConfigError
from amago_like.nets.layers.deferred import DefersChecks
from amago_like.nets.layers.tracing import can_branch_on
from amago_like.settings import Positive, Size, configurable

__all__ = ["FixedPosEmb", "LearnablePosEmb", "RotaryPosEmb"]


@configurable("nets.transformer")
class FixedPosEmb(nn.Module):
    """Sinusoidal position encoding (Vaswani et al., 2017): (T,) times to (T, `d_model`).

    Args:
        d_model: Width of the encoding, which the Transformer passes.
        amplitude: Scale of the sinusoids that are added to the token embeddings.
    """

    rates: Tensor
    phases: Tensor

    def __init__(self, d_model: Size, amplitude: Positive = 1.0) -> None:
        super().__init__()
        self.amplitude = amplitude
        channels = torch.arange(d_model)
        rates = 10_000 ** (-(channels - channels % 2) / d_model)
        self.register_buffer("rates", rates, persistent=False)
        self.register_buffer("phases", channels % 2 * (torch.pi / 2), persistent=False)

    def forward(self, times: Tensor) -> Tensor:
        return (
            torch.addcmul(self.phases, times[:, None].float(), self.rates)
            .sin_()
            .mul_(self.amplitude)
        )


@configurable("nets.transformer")
class LearnablePosEmb(DefersChecks):
    """Learned absolute position embeddings.

    Args:
        d_model: Width of an embedding, which the Transformer passes.
        max_time_idx: The last timestep of an episode that has an embedding. It must be set.
    """

    latest_step: Tensor

    def __init__(self, d_model: Size, max_time_idx: Size | None = None) -> None:
        super().__init__()
        if max_time_idx is None:
            raise ConfigError("Learned positions need LearnablePosEmb.max_time_idx to be set.")
        self.table = nn.Embedding(max_time_idx + 1, d_model)
        self.register_buffer("latest_step", torch.zeros((), dtype=torch.int64), persistent=False)

    def forward(self, times: Tensor) -> Tensor:
        if times.is_cuda:  # where an index out of range would end the process
            self.latest_step.copy_(self.latest_step.maximum(times.max()))
            return self.table(times.clamp(max=self.table.num_embeddings - 1))
        if can_branch_on(times):
            self._refuse(int(times.max()))
        return self.table(times)

    def report(self) -> None:
        self._refuse(int(self.latest_step))

    def _refuse(self, step: int) -> None:
        if step >= self.table.num_embeddings:
            raise ConfigError(
                f"An episode reached step {step}. Raise LearnablePosEmb.max_time_idx."
            )


@configurable("nets.transformer")
class RotaryPosEmb(nn.Module):
    """Rotary position embedding (RoPE; Su et al., 2021), pairing channels i and i + width/2.

    Args:
        heads, head_width: Number and width of the attention heads, which the Transformer passes.
        base: RoPE's base frequency (theta); a larger one gives longer wavelengths.
    """

    rates: Tensor

    def __init__(self, heads: Size, head_width: Size, base: Positive = 10_000.0) -> None:
        super().__init__()
        if head_width % 2:
            raise ConfigError(f"Rotary positions need an even head width, not {head_width}.")
        rates = base ** (-torch.arange(0, head_width, 2) / head_width)
        # The first half's sines get their minus sign from here.
        self.register_buffer("rates", torch.cat([-rates, rates]).repeat(heads, 1), persistent=False)

    def forward(self, times: Tensor) -> tuple[Tensor, Tensor]:
        """Cosines and sines (T, 1, heads, head width), for `rotate`."""
        angles = times.view(-1, 1, 1, 1) * self.rates
        return angles.cos(), angles.sin()


def rotate(x: Tensor, cosines: Tensor, sines: Tensor) -> Tensor:
    """x is (T, any, heads, head width)."""
    return torch.addcmul(x * cosines, x.roll(x.shape[-1] // 2, -1), sines).to(x.dtype)
