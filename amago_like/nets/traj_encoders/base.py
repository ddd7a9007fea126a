"""The contract of a trajectory encoder."""

from abc import ABC, abstractmethod
from functools import partialmethod
from typing import Any

import torch
from torch import Tensor

from amago_like.compat.adapters import RESET
from amago_like.contract import State
from amago_like.nets.capabilities import Capable
from amago_like.nets.layers.activations import LogDict
from amago_like.nets.layers.packing import Packing

__all__ = ["TrajEncoder"]


class TrajEncoder(Capable, ABC):
    """A causal sequence model. Subclasses supply `emb_dim` and `forward`.

    One with memory also supplies `init_hidden_state`, and `reset_state` or AMAGO's
    `reset_hidden_state`. Stepping through a sequence must give the outputs of one pass over it.
    A subclass of a built-in one that declares `packs` promises that `forward_packed` still agrees
    with `forward`. `check_traj_encoder` tests both.
    """

    def __init__(self, tstep_dim: int, max_seq_len: int) -> None:
        super().__init__()
        self.tstep_dim, self.max_seq_len = tstep_dim, max_seq_len

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        RESET.complete(cls)

    @property
    @abstractmethod
    def emb_dim(self) -> int: ...

    @abstractmethod
    def forward(
        self, seq: Tensor, time_idxs: Tensor, hidden_state: State = None, log_dict: LogDict = None
    ) -> tuple[Tensor, State]:
        """(B, L, `tstep_dim`) and (B, L, 1) to (B, L, `emb_dim`) and the new state.

        Training passes up to `max_seq_len` + 1 timesteps and no state; acting passes one.
        """

    def init_hidden_state(self, batch_size: int, device: torch.device) -> State:
        return None

    def reset_state(self, state: State, is_first: Tensor) -> State:
        """Reset the state of the envs that the (N,) bool mask marks. It runs before every step."""
        return state

    reset_hidden_state = partialmethod(RESET.as_amago, reset_state)

    def forward_packed(
        self, tokens: Tensor, times: Tensor, packing: Packing, log_dict: LogDict = None
    ) -> Tensor:
        """(T, `tstep_dim`) and (T,) to (T, `emb_dim`), from the initial state."""
        seq, time_idxs = packing.unpack(tokens), packing.unpack(times[:, None])
        return packing.pack(self(seq, time_idxs=time_idxs, hidden_state=None, log_dict=log_dict)[0])

    @property
    def reach(self) -> int:
        """The receptive field while acting, in earlier timesteps."""
        return self.max_seq_len

    def replay(self, tokens: Tensor, times: Tensor, packing: Packing) -> Tensor:
        """`forward_packed` for rows of any length, with the context window that acting has."""
        return self.forward_packed(tokens, times, packing)
