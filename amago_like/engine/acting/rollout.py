"""The acting loop."""

import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from amago_like.agent import BaseAgent
from amago_like.contract import ActOutput, State, StepInput
from amago_like.engine.graphs.acting import ActingGraph, cloned
from amago_like.engine.graphs.recording import why_not_recordable
from amago_like.engine.learning.speedups import Speedups, threads_for
from amago_like.envs import EnvPool
from amago_like.envs.vector.histories import Histories
from amago_like.nets.layers.deferred import deferring_modules
from amago_like.system.devices import on_host

Act = Callable[[StepInput, State, Tensor, bool], ActOutput]


class PolicyRunner:
    """Runs an agent in pools of envs.

    Args:
        autocast: Gives the mixed-precision context.
        after_step: Is called after each step, and ends the rollout by returning True.
        say: Is told if a graph turns out not to work.

    Attributes:
        graphs: The recorded acting steps, by pool and then by whether actions are sampled.
        seconds: The total time spent on "acting" and in the "env".
    """

    def __init__(
        self,
        agent: BaseAgent,
        device: torch.device,
        speedups: Speedups,
        autocast: Callable[[], AbstractContextManager[Any]] = nullcontext,
        after_step: Callable[[], bool] = lambda: False,
        say: Callable[[str], None] = lambda _: None,
    ) -> None:
        self.agent, self.device = agent, device
        self._autocast, self.after_step = autocast, after_step
        self._parameters, self._pure = agent.parameter_count, agent.is_pure
        self._records = speedups.records_on(device) and why_not_recordable(agent) is None
        self._say, self._deferring = say, deferring_modules(agent)
        self.graphs = WeakKeyDictionary[EnvPool, dict[bool, ActingGraph]]()
        self._pinned = speedups.is_asynchronous_on(device)
        self.seconds = defaultdict[str, float](float)

    def run(
        self,
        envs: EnvPool,
        timesteps: int,
        hidden_state: State = None,
        sample: bool = True,
        after_step: Callable[[], bool] | None = None,
    ) -> tuple[State, Histories]:
        """Take `timesteps` steps in each env, or fewer if `after_step` returns True.

        Returns the recurrent state, already reset for episodes that have just ended, and each
        env's returns and metrics.
        """
        agent, state = self.agent.eval(), hidden_state
        after_step = after_step or self.after_step
        if envs.needs_reset:
            envs.reset()
            state = None
        if state is None:
            state = agent.init_hidden_state(envs.num_envs, self.device)
        envs.reset_stats()
        inputs = _Inputs(envs, self.device, not self._pure, self._pinned)
        graph = self._graph_for(envs, sample) if self._records else None
        act: Act = graph or agent.act
        # Tensors made in inference mode can never be trained through, and a user's module might
        # keep one. So does the generator, at the first capture of a CUDA graph.
        no_gradients = torch.inference_mode() if self._pure and not graph else torch.no_grad()
        precision = nullcontext() if graph else self._autocast()
        acting_seconds, start = 0.0, time.perf_counter()
        with precision, no_gradients, threads_for(self._parameters, envs.num_envs):
            for _ in range(timesteps):
                step_start = time.perf_counter()
                observation, is_first = inputs.current()
                action, state, extras = act(observation, state, is_first, sample)
                if action.is_cuda:
                    action, extras = on_host((action, extras))
                env_action = _to_numpy(action)
                recorded = {name: _to_numpy(value) for name, value in extras.items()}
                acting_seconds += time.perf_counter() - step_start
                envs.step(env_action, recorded)
                inputs.mark_new_episodes()
                if after_step():
                    break
            state = cloned(state) if graph else state
            if inputs.is_first.any():
                state = agent.reset_state(state, inputs.current()[1])
        for module in self._deferring:
            module.report()
        self.seconds["acting"] += acting_seconds
        self.seconds["env"] += time.perf_counter() - start - acting_seconds
        return state, (envs.return_histories, envs.special_histories)

    def _graph_for(self, envs: EnvPool, sample: bool) -> ActingGraph:
        graphs = self.graphs.setdefault(envs, {})
        if sample not in graphs:
            graphs[sample] = ActingGraph(self.agent, self._autocast, self._say)
        graphs[sample].forget_if_stale()
        return graphs[sample]


def _to_numpy(tensor: Tensor) -> np.ndarray:
    return (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).cpu().numpy()


class _Inputs:
    """Presents a pool's arrays as (N, 1, ...) tensors. On a CPU they are views, unless `copies`."""

    def __init__(self, envs: EnvPool, device: torch.device, copies: bool, pinned: bool) -> None:
        arrays = [*envs.obs.values(), envs.rl2s, envs.time_idxs]
        self._keys, self._device, self._copies = list(envs.obs), device, copies
        self._times, self.is_first = envs.time_idxs[:, 0], np.zeros(envs.num_envs, bool)
        self._views = [torch.from_numpy(array).unsqueeze(1) for array in arrays]
        self._views.append(torch.from_numpy(self.is_first))
        self._staging = [view.pin_memory() for view in self._views] if pinned else []

    def mark_new_episodes(self) -> None:
        np.equal(self._times, 0, out=self.is_first)

    def current(self) -> tuple[StepInput, Tensor]:
        """Return the next input, and the (N,) mask of the envs whose episodes begin with it."""
        tensors = self._views
        if self._staging:  # safe to reuse, because reading each step's actions waits for the device
            pairs = zip(self._staging, tensors, strict=True)
            tensors = [own.copy_(view).to(self._device, non_blocking=True) for own, view in pairs]
        elif self._copies or self._device.type != "cpu":
            tensors = [view.to(self._device, copy=True) for view in tensors]
        *obs, rl2s, time_idxs, is_first = tensors
        return StepInput(dict(zip(self._keys, obs, strict=True)), rl2s, time_idxs), is_first
