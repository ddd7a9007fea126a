"""Lets a batched env that simulates on a GPU be stepped with arrays."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only, tree_unflatten

from amago_like.envs.wrappers.forwarding import ForwardingWrapper
from amago_like.system.devices import on_host


class HostArrays(ForwardingWrapper):
    """If the env's observations are on a GPU, sends its actions there and brings its results back.

    Any other env is left as it is.
    """

    def __init__(self, env: Any) -> None:
        self.env = env  # whose spaces are forwarded, since a vector env may lack its batched ones
        self._gpu: torch.device | None = None

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> Any:
        result = self.env.reset(seed=seed, options=options)
        tensors = (one for one in tree_leaves(result) if isinstance(one, Tensor))
        self._gpu = next((one.device for one in tensors if one.is_cuda), None)
        return result if self._gpu is None else _as_arrays(result)

    def step(self, action: Any) -> Any:
        if self._gpu is None:
            return self.env.step(action)
        sent = tree_map_only(np.ndarray, lambda one: torch.tensor(one, device=self._gpu), action)
        return _as_arrays(self.env.step(sent))


def _as_arrays(result: Any) -> Any:
    leaves, nesting = tree_flatten(result)
    arrays = tree_map_only(Tensor, lambda one: one.detach().numpy(), on_host(leaves))
    return tree_unflatten(arrays, nesting)
