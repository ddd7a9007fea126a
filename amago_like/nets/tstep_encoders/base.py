"""The contract of a timestep encoder."""

from abc import ABC, abstractmethod
from typing import Any

from gymnasium import spaces
from torch import Tensor

from amago_like.errors import ConfigError
from amago_like.nets.capabilities import Capable, declares
from amago_like.nets.layers.activations import LogDict
from amago_like.nets.layers.packing import MAGIC_PAD_VAL, Packing
from amago_like.settings import configurable
from amago_like.settings.checks import suggestion

__all__ = ["TstepEncoder"]

Observations = dict[str, Tensor]


@configurable("nets.tstep_encoders")
class TstepEncoder(Capable, ABC):
    """Subclasses supply `emb_dim` and `inner_forward`, and treat each timestep alone.

    Args:
        hide_rl2s: Zero the RL² inputs: the previous reward and action.
        hide_rewards: Zero the previous reward only; it wins if both are set.
    """

    def __init__(
        self,
        obs_space: spaces.Dict,
        rl2_space: spaces.Box,
        hide_rl2s: bool = False,
        hide_rewards: bool = False,
    ) -> None:
        super().__init__()
        self.obs_space, self.rl2_space = obs_space, rl2_space
        self.hide_rl2s, self.hide_rewards = hide_rl2s, hide_rewards

    @property
    @abstractmethod
    def emb_dim(self) -> int: ...

    @abstractmethod
    def inner_forward(self, obs: Observations, rl2s: Tensor, log_dict: LogDict = None) -> Tensor:
        """(B, L, ...) observations and (B, L, 1+A) rl2s to (B, L, `emb_dim`)."""

    def forward(self, obs: Observations, rl2s: Tensor, log_dict: LogDict = None) -> Tensor:
        if self.hide_rl2s or self.hide_rewards:
            padding = (rl2s == MAGIC_PAD_VAL).all(-1, keepdim=True)  # keeps its marker
            rl2s, hidden = rl2s.clone(), slice(1 if self.hide_rewards else None)
            rl2s[..., hidden] = padding * MAGIC_PAD_VAL
        return self.inner_forward(obs, rl2s, log_dict=log_dict)

    def forward_packed(
        self, obs: Observations, rl2s: Tensor, packing: Packing, log_dict: LogDict = None
    ) -> Tensor:
        """A padded batch to (T, `emb_dim`). Unless it `packs`, it is shown the padding too."""
        if not declares(self, "packs"):
            return packing.pack(self(obs, rl2s, log_dict=log_dict))
        packed = {key: packing.pack(value)[None] for key, value in obs.items()}
        rl2s = packing.pack(rl2s)
        if packing.real is not None:  # so that running statistics leave the filler out
            rl2s = rl2s.where(packing.real[:, None], MAGIC_PAD_VAL)
        return self(packed, rl2s[None], log_dict=log_dict).squeeze(0)


def require_key(obs_space: spaces.Dict, key: str) -> Any:
    if key not in obs_space.spaces:
        raise ConfigError(
            f"The observation has no key '{key}'; its keys are {list(obs_space)}."
            + suggestion(key, obs_space)
        )
    return obs_space[key]
