"""Mamba (Gu and Dao, 2023) as a trajectory encoder."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from amago_like.contract import State
from amago_like.nets.capabilities import declares
from amago_like.nets.ff import Norm, make_norm
from amago_like.nets.layers.activations import LogDict, add_activation_log
from amago_like.nets.layers.packing import Packing
from amago_like.nets.layers.tracing import may_have_any
from amago_like.nets.traj_encoders.base import TrajEncoder
from amago_like.nets.traj_encoders.selective_scan import selective_scan
from amago_like.registry import register_traj_encoder
from amago_like.settings import Size, configurable

__all__ = ["MambaTrajEncoder"]

_FIRST_STEP_SIZES = (1e-3, 1e-1)


class _MambaBlock(nn.Module):
    """x + Mamba(norm(x)), on (T, `d_model`) tokens. D is the inner width, N is `d_state`."""

    def __init__(self, d_model: int, d_state: int, d_conv: int, d_inner: int, norm: Norm) -> None:
        super().__init__()
        rank = math.ceil(d_model / 16)
        self._selection_widths = [rank, d_state, d_state]
        self.norm = make_norm(norm, d_model)
        self.input = nn.Linear(d_model, 2 * d_inner, bias=False)
        bound = d_conv**-0.5
        self.conv_taps = nn.Parameter(torch.empty(d_conv, d_inner).uniform_(-bound, bound))
        self.conv_bias = nn.Parameter(torch.empty(d_inner).uniform_(-bound, bound))
        self.selection = nn.Linear(d_inner, rank + 2 * d_state, bias=False)
        self.step_size = nn.Linear(rank, d_inner)
        with torch.no_grad():  # log-uniform step sizes, put through the inverse of softplus
            self.step_size.bias.uniform_(*map(math.log, _FIRST_STEP_SIZES)).exp_().expm1_().log_()
        rates = torch.arange(1.0, d_state + 1)[:, None].repeat(1, d_inner)
        self.log_rates = nn.Parameter(rates.log())
        self.skip = nn.Parameter(torch.ones(d_inner))
        self.output = nn.Linear(d_inner, d_model, bias=False)

    def forward(self, tokens: Tensor, packing: Packing, offsets: Tensor) -> Tensor:
        """`offsets` (T, 1) is each token's position in its own row."""
        x, gate = self.input(self.norm(tokens)).chunk(2, dim=-1)
        reach = len(self.conv_taps) - 1
        earlier = F.pad(x, (0, 0, reach, 0))
        mixed = torch.addcmul(self.conv_bias, x, self.conv_taps[-1])
        for tap in range(reach):
            same_row = torch.where(offsets >= reach - tap, earlier[tap : tap + len(x)], 0)
            mixed = torch.addcmul(mixed, same_row, self.conv_taps[tap])
        x, dt, a, b, c = self._select(mixed)
        return self._finish(tokens, selective_scan(x, dt, a, b, c, packing), x, gate)

    def step(self, tokens: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        """`state` is (envs, `d_conv` - 1 + N, D): the convolution state, then the SSM state."""
        x, gate = self.input(self.norm(tokens)).chunk(2, dim=-1)
        reach = len(self.conv_taps) - 1
        window = torch.cat([state[:, :reach], x[:, None].to(state.dtype)], dim=1)
        x, dt, a, b, c = self._select((window * self.conv_taps).sum(1) + self.conv_bias)
        kept = (dt[:, None] * a).exp() * state[:, reach:]
        memory = torch.addcmul(kept, b[..., None], (dt * x)[:, None])
        y = (c[..., None] * memory).sum(1)
        return self._finish(tokens, y, x, gate), torch.cat([window[:, 1:], memory], dim=1)

    def _select(self, mixed: Tensor) -> tuple[Tensor, ...]:
        """The scan's x, dt, a, b and c. Its long products need the weights' full precision."""
        x, a = F.silu(mixed), -self.log_rates.exp()
        low_rank, b, c = self.selection(x).split(self._selection_widths, dim=-1)
        dt = F.softplus(self.step_size(low_rank).to(a.dtype))
        return x.to(a.dtype), dt, a, b.to(a.dtype), c.to(a.dtype)

    def _finish(self, tokens: Tensor, y: Tensor, x: Tensor, gate: Tensor) -> Tensor:
        return tokens + self.output(torch.addcmul(y, x, self.skip) * F.silu(gate))


@register_traj_encoder("mamba")
@configurable("nets.traj_encoders")
class MambaTrajEncoder(TrajEncoder):
    """A selective state-space model. Its state is (`n_layers`, N, `d_conv` - 1 + `d_state`, D).

    It is plain PyTorch. On CUDA, whole sequences use the scan kernel of `mamba_ssm` if that can be
    imported, with the same weights. That path has not been run; `make test-gpu` checks it.

    Args:
        d_model: Width of the residual stream and of the output.
        d_state: SSM state size for each channel.
        d_conv: Kernel size of the causal depthwise convolution, in timesteps.
        expand: Expansion factor: a block's inner width D is `expand` * `d_model`.
        n_layers: Number of Mamba blocks.
        norm: Normalisation before each block, and of the output.
    """

    packs = carries_state = pure = fixed_shapes = True

    def __init__(
        self,
        tstep_dim: int,
        max_seq_len: int,
        d_model: Size = 256,
        d_state: Size = 16,
        d_conv: Size = 4,
        expand: Size = 2,
        n_layers: Size = 3,
        norm: Norm = "layer",
    ) -> None:
        super().__init__(tstep_dim, max_seq_len)
        self.input = nn.Linear(tstep_dim, d_model)
        self.layers = nn.ModuleList(
            _MambaBlock(d_model, d_state, d_conv, expand * d_model, norm) for _ in range(n_layers)
        )
        self.out_norm = make_norm(norm, d_model)
        self._state_shape = (d_conv - 1 + d_state, expand * d_model)

    @property
    def emb_dim(self) -> int:
        return self.input.out_features

    def init_hidden_state(self, batch_size: int, device: torch.device) -> Tensor:
        return torch.zeros(len(self.layers), batch_size, *self._state_shape, device=device)

    def reset_state(self, state: Tensor | None, is_first: Tensor) -> Tensor | None:
        if state is None or not may_have_any(is_first):
            return state
        return state.masked_fill(is_first[:, None, None], 0)

    def forward(
        self,
        seq: Tensor,
        time_idxs: Any = None,
        hidden_state: State = None,
        log_dict: LogDict = None,
    ) -> tuple[Tensor, State]:
        if hidden_state is None:
            packing = Packing.unpadded(seq)
            return packing.unpack(self._whole(packing.pack(seq), packing, log_dict)), None
        states, outputs = list(hidden_state), []
        for x in self.input(seq).unbind(1):
            for index, layer in enumerate(self.layers):
                assert isinstance(layer, _MambaBlock)
                x, states[index] = layer.step(x, states[index])
            outputs.append(x)
        return self.out_norm(torch.stack(outputs, dim=1)), torch.stack(states)

    def forward_packed(
        self, tokens: Tensor, times: Tensor, packing: Packing, log_dict: LogDict = None
    ) -> Tensor:
        if not declares(self, "packs"):
            return super().forward_packed(tokens, times, packing, log_dict)
        return self._whole(tokens, packing, log_dict)

    def _whole(self, tokens: Tensor, packing: Packing, log_dict: LogDict) -> Tensor:
        columns = torch.arange(packing.width, device=tokens.device)
        offsets = packing.pack(columns.expand(packing.rows, -1))[:, None]
        x = self.input(tokens)
        for layer in self.layers:
            x = layer(x, packing, offsets)
        output = self.out_norm(x)
        add_activation_log("traj_encoder", output, log_dict)
        return output
