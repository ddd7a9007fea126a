"""Builds the sequence model's token from the step that has just happened."""

import math

import torch
from gymnasium import spaces
from torch import Tensor, nn

from amago_like.nets.ff import plain_layer_norm
from amago_like.nets.layers.calibration import InputRescale
from amago_like.nets.layers.statistics import InputNorm
from amago_like.nets.tstep_encoders import FFTstepEncoder, Observations, TstepEncoder

# Tokens keep this size, since growing ones would drown out the position encoding.
_TOKEN_SCALE = 0.3


class TransitionEncoder(nn.Module):
    """An MLP over an observation's embedding, its change, and the previous reward and action.

    The change of each float entry since the previous timestep is standardised on its own, since a
    velocity is often a hundredth of the spread of the position that it moves.

    Args:
        tstep_encoder: The encoder of the observation. What it hides or skips is left out here too.
        width: Width of a token.

    Attributes:
        keys: The observations whose changes are read.
    """

    pure = fixed_shapes = True
    shown: Tensor

    def __init__(self, tstep_encoder: TstepEncoder, width: int) -> None:
        super().__init__()
        obs_space = tstep_encoder.obs_space
        read = tstep_encoder.flatten.keys if isinstance(tstep_encoder, FFTstepEncoder) else []
        self.keys = [key for key in read if _is_float_box(obs_space[key])]
        self.vector_width = sum(math.prod(obs_space[key].shape or ()) for key in self.keys)
        shown = torch.ones(tstep_encoder.rl2_space.shape)
        if tstep_encoder.hide_rewards:
            shown[0] = 0
        elif tstep_encoder.hide_rl2s:
            shown[:] = 0
        self.register_buffer("shown", shown, persistent=False)
        self.rescale = InputRescale(self.vector_width + 1)
        self.in_norm = InputNorm(self.vector_width + 1)
        self.from_embedding = nn.Linear(tstep_encoder.emb_dim, width)
        self.from_step = nn.Linear(self.vector_width + len(shown), width, bias=False)
        self.output = nn.Linear(width, width)

    def changes(
        self, obs: Observations, time_idxs: Tensor, previous: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """Return the (B, L, D) changes of the float entries, and their last (B, D) values.

        `previous` holds the values before the first timestep. A change is 0 if they are unknown.
        """
        rows, steps = time_idxs.shape[:2]
        parts = [obs[key].reshape(rows, steps, -1).float() for key in self.keys]
        values = torch.cat([self.shown.new_zeros(rows, steps, 0), *parts], dim=-1)
        first = values[:, :1] if previous is None else previous[:, None]
        before = torch.cat([first, values[:, :-1]], dim=1)
        return torch.where(time_idxs > 0, values - before, 0), values[:, -1]

    def forward(
        self, embedding: Tensor, changes: Tensor, rl2s: Tensor, real: Tensor | None = None
    ) -> Tensor:
        """Return (..., `width`) tokens. `real` has a row for each, and is false for padding."""
        rl2s = rl2s * self.shown
        amounts = torch.cat([changes, rl2s[..., :1]], dim=-1)
        if self.training:
            self.rescale.observe(amounts.flatten(0, -2), real)
        amounts = self.rescale(amounts)
        if self.training:
            self.in_norm.observe(amounts.flatten(0, -2), real)
        step = torch.cat([self.in_norm(amounts), rl2s[..., 1:]], dim=-1)
        hidden = (self.from_embedding(embedding) + self.from_step(step)).relu()
        return _TOKEN_SCALE * plain_layer_norm(self.output(hidden))


def _is_float_box(space: spaces.Space) -> bool:
    return isinstance(space, spaces.Box) and space.dtype.kind == "f"
