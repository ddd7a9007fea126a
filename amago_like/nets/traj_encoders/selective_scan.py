"""The recurrence of a selective state-space layer (Gu and Dao, 2023), over whole sequences.

For each of D channels and N state entries:

    h[t] = exp(dt[t] * a) * h[t-1] + b[t] * dt[t] * x[t]        y[t] = sum over N of c[t] * h[t]
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from amago_like.nets.layers.packing import Packing, upload
from amago_like.nets.layers.precision import full_precision

_Chunk = tuple[slice, slice]  # timesteps, and the rows that have not ended before them


def selective_scan(
    x: Tensor, dt: Tensor, a: Tensor, b: Tensor, c: Tensor, packing: Packing
) -> Tensor:
    """`x` and `dt` (T, D), `a` (N, D), `b` and `c` (T, N), all of one dtype, to y (T, D)."""
    if x.is_cuda and (kernel := _cuda_kernel()) is not None:
        x, dt, b, c = (packing.unpack(part).mT for part in (x, dt, b, c))
        return packing.pack(kernel(x, dt, a.T.contiguous(), b, c).mT)
    length = math.isqrt(packing.width - 1) + 1
    starts = range(0, int(packing.lengths.max()), length)
    chunks = [(slice(t, t + length), slice(int((packing.lengths > t).sum()))) for t in starts]
    # With the longest rows first, those that have ended can be sliced off.
    order = np.argsort(-packing.lengths, kind="stable")
    rows, row_of = (_reordering(one, x.device) for one in (order, np.argsort(order)))
    time_major = (
        packing.unpack(part).transpose(0, 1).index_select(1, rows) for part in (dt * x, dt, b, c)
    )
    y = _Scan.apply(*time_major, a, chunks)
    return packing.pack(y.transpose(0, 1).index_select(0, row_of))


def _reordering(order: np.ndarray, device: torch.device) -> Tensor:
    """A graph cannot copy from the host, and its rows are always in order."""
    in_order = (np.diff(order) > 0).all()
    return torch.arange(len(order), device=device) if in_order else upload(order, device)


@functools.cache
def _cuda_kernel() -> Callable[..., Tensor] | None:
    try:
        from mamba_ssm.ops.selective_scan_interface import selective_scan_fn
    except ImportError:
        return None
    return selective_scan_fn


def _unroll(u: Tensor, dt: Tensor, b: Tensor, a: Tensor, before: Tensor) -> tuple[Tensor, Tensor]:
    """The decays and states (timesteps, rows, N, D) of a chunk, from the state `before` it."""
    decays = (dt[:, :, None] * a).exp_()
    states = b[..., None] * u[:, :, None]
    for state, decay in zip(states, decays, strict=True):
        before = state.addcmul_(decay, before)
    return decays, states


class _Scan(torch.autograd.Function):
    """Inputs are (L, B, ...), with u = dt * x.

    Autograd would keep several (L, B, N, D) tensors. This keeps one state for each chunk of
    sqrt(L) timesteps, and the backward pass unrolls each chunk again.
    """

    @staticmethod
    def forward(
        ctx: Any, u: Tensor, dt: Tensor, b: Tensor, c: Tensor, a: Tensor, chunks: list[_Chunk]
    ) -> Tensor:
        y, state, befores = torch.zeros_like(u), u.new_zeros(u.shape[1], *a.shape), []
        with full_precision(u.device):
            for chunk in chunks:
                befores.append(state[chunk[1]].clone())
                _, states = _unroll(u[chunk], dt[chunk], b[chunk], a, befores[-1])
                y[chunk] = (c[chunk][:, :, None] @ states).squeeze(2)
                state = states[-1]
        ctx.save_for_backward(u, dt, b, c, a, *befores)
        ctx.chunks = chunks
        return y

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_y: Tensor) -> tuple[Tensor | None, ...]:
        u, dt, b, c, a, *befores = ctx.saved_tensors
        d_u, d_dt, d_b, d_c, d_a = map(torch.zeros_like, (u, dt, b, c, a))
        d_y, from_later = d_y.contiguous(), torch.zeros_like(befores[0])
        with full_precision(u.device):
            for chunk, before in zip(ctx.chunks[::-1], befores[::-1], strict=True):
                decays, states = _unroll(u[chunk], dt[chunk], b[chunk], a, before)
                d_states = c[chunk][..., None] * d_y[chunk][:, :, None]
                # Each decay is overwritten with the gradient that passes back through it.
                passed = from_later[chunk[1]]
                for d_state, decay in zip(
                    d_states.unbind()[::-1], decays.unbind()[::-1], strict=True
                ):
                    passed = decay.mul_(d_state.add_(passed))
                from_later[chunk[1]] = passed
                d_c[chunk] = (d_y[chunk][:, :, None] @ states.mT).squeeze(2)
                d_b[chunk] = (u[chunk][:, :, None] @ d_states.mT).squeeze(2)
                d_u[chunk] = (b[chunk][:, :, None] @ d_states).squeeze(2)
                d_exponents = decays
                d_exponents[0] *= before
                d_exponents[1:] *= states[:-1]
                d_dt[chunk] = torch.mul(d_exponents, a, out=states).sum(2)
                d_a += d_exponents.mul_(dt[chunk][:, :, None]).sum((0, 1))
        return d_u, d_dt, d_b, d_c, d_a, None
