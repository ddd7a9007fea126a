"""The acting loop."""

import time
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from amago_like.agent import BaseAgent
from amago_like.engine.learning.speedups import Speedups, has_only_our_modules, threads_for
from amago_like.envs import EnvPool
from amago_like.nets.layers.attention import KVCache

__all__: list[str] = []

_STEPS_WORTH_A_GRAPH = 200
_WARM_UP_STEPS = 3  # before a CUDA graph is captured, so that lazy allocations are over


class Rollouts:
    """Runs an agent in pools of envs.

    Attributes:
        seconds: Time spent on "acting" and in the "env", since whoever reads it last cleared it.
    """

    def __init__(self, agent: BaseAgent, device: torch.device, speedups: Speedups) -> None:
        self._agent, self._device = agent, device
        self._parameters = agent.parameter_count
        self._trusted = has_only_our_modules(agent)
        capturable = self._trusted and agent.acts_in_fixed_shapes
        self._cuda_graphs = speedups.cuda_graphs and device.type == "cuda" and capturable
        self._pinned = speedups.asynchronous and device.type == "cuda"
        self.seconds: defaultdict[str, float] = defaultdict(float)

    def run(
        self,
        envs: EnvPool,
        timesteps: int,
        hidden_state: Any,
        sample: bool,
        after_step: Callable[[], bool],
    ) -> Any:
        """Take `timesteps` steps in each env, or fewer if `after_step` returns True."""
        agent = self._agent.eval()
        if hidden_state is None:
            hidden_state = agent.init_hidden_state(envs.num_envs, self._device)
        inputs = _Inputs(envs, self._device, not self._trusted, self._pinned)
        act: Callable[..., tuple[Tensor, Any]] = agent.get_actions
        # Evaluation is made of short runs that end with each episode, and capturing is slow.
        worth_capturing = envs.writer is not None and timesteps >= _STEPS_WORTH_A_GRAPH
        if (
            self._cuda_graphs
            and worth_capturing
            and isinstance(hidden_state, KVCache | Tensor | None)
        ):
            act = _Graphed(act)
        # Tensors made in inference mode can never be trained through, and a user's module might
        # keep one.
        no_gradients = torch.inference_mode() if self._trusted else torch.no_grad()
        acting_seconds, start = 0.0, time.perf_counter()
        with no_gradients, threads_for(self._parameters, envs.num_envs):
            for _ in range(timesteps):
                step_start = time.perf_counter()
                obs, rl2s, time_idxs = inputs.current()
                actions, hidden_state = act(
                    obs=obs,
                    rl2s=rl2s,
                    time_idxs=time_idxs,
                    hidden_state=hidden_state,
                    sample=sample,
                )
                extras = {key: _to_numpy(value) for key, value in agent.step_extras.items()}
                host_actions = _to_numpy(actions)
                acting_seconds += time.perf_counter() - step_start
                envs.step(host_actions, extras)
                if not envs.time_idxs.all():
                    hidden_state = agent.reset_hidden_state(hidden_state, envs.time_idxs[:, 0] == 0)
                if after_step():
                    break
        self.seconds["acting"] += acting_seconds
        self.seconds["env"] += time.perf_counter() - start - acting_seconds
        return hidden_state


def _to_numpy(tensor: Tensor) -> np.ndarray:
    return (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).cpu().numpy()


class _Inputs:
    """A pool's arrays as (N, 1, ...) tensors: views on a CPU, unless they must be `private`."""

    def __init__(self, envs: EnvPool, device: torch.device, private: bool, pinned: bool) -> None:
        arrays = [*envs.obs.values(), envs.rl2s, envs.time_idxs]
        self._keys, self._device, self._private = list(envs.obs), device, private
        self._views = [torch.from_numpy(array).unsqueeze(1) for array in arrays]
        self._staging = [view.pin_memory() for view in self._views] if pinned else []

    def current(self) -> tuple[dict[str, Tensor], Tensor, Tensor]:
        tensors = self._views
        if self._staging:  # safe to reuse, because reading each step's actions waits for the device
            pairs = zip(self._staging, tensors, strict=True)
            tensors = [own.copy_(view).to(self._device, non_blocking=True) for own, view in pairs]
        elif self._private or self._device.type != "cpu":
            tensors = [view.to(self._device, copy=True) for view in tensors]
        *obs, rl2s, time_idxs = tensors
        return dict(zip(self._keys, obs, strict=True)), rl2s, time_idxs


class _Graphed:
    """Captures `get_actions` as a CUDA graph and replays it, for as long as weights stay put."""

    def __init__(self, get_actions: Callable[..., tuple[Tensor, Any]]) -> None:
        self._get_actions, self._calls = get_actions, 0
        self._graph = torch.cuda.CUDAGraph()

    def __call__(self, hidden_state: Any, sample: bool, **inputs: Any) -> tuple[Tensor, Any]:
        self._calls += 1
        if self._calls <= _WARM_UP_STEPS:
            return self._get_actions(**inputs, hidden_state=hidden_state, sample=sample)
        tensors = [*inputs["obs"].values(), inputs["rl2s"], inputs["time_idxs"]]
        # A cache is updated in place. A recurrent state is one more input to copy in.
        tensors += [hidden_state] if isinstance(hidden_state, Tensor) else []
        if self._calls == _WARM_UP_STEPS + 1:
            self._static = tensors
            with torch.cuda.graph(self._graph):
                self._outputs = self._get_actions(
                    **inputs, hidden_state=hidden_state, sample=sample
                )
        else:
            for static, tensor in zip(self._static, tensors, strict=True):
                static.copy_(tensor)
        self._graph.replay()
        actions, state = self._outputs
        return actions, state.clone() if isinstance(state, Tensor) else state
