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
from amago_like.compat.adapters import ACT, RESET
from amago_like.contract import ActOutput, State, StepInput
from amago_like.engine.graphs.acting import ActingGraph, cloned
from amago_like.engine.graphs.recording import why_not_recordable
from amago_like.engine.learning.speedups import Speedups, threads_for
from amago_like.envs import EnvPool
from amago_like.envs.vector.histories import Histories

__all__: list[str] = []

Act = Callable[[StepInput, State, Tensor, bool], ActOutput]


class PolicyRunner:
    """Runs an agent in pools of envs.

    Args:
        autocast: Gives the mixed-precision context.
        on_step: Is called after each step of `interact`, and ends it by returning True.
        say: Is told if a graph turns out not to work.

    Attributes:
        graphs: By pool, and then by whether actions are sampled.
        seconds: The total time spent on "acting" and in the "env".
    """

    def __init__(
        self,
        agent: BaseAgent,
        device: torch.device,
        speedups: Speedups,
        autocast: Callable[[], AbstractContextManager[Any]] = nullcontext,
        on_step: Callable[[], bool] = lambda: False,
        say: Callable[[str], None] = lambda _: None,
    ) -> None:
        self.agent, self.device = agent, device
        self._autocast, self._on_step = autocast, on_step
        self._parameters, self._pure = agent.parameter_count, agent.is_pure
        self._records = speedups.records_on(device) and why_not_recordable(agent) is None
        self._say, self.graphs = say, WeakKeyDictionary[EnvPool, dict[bool, ActingGraph]]()
        self._pinned = speedups.asynchronous and device.type == "cuda"
        self.seconds = defaultdict[str, float](float)

    def interact(
        self,
        envs: EnvPool,
        timesteps: int,
        hidden_state: State = None,
        render: bool = False,
        save_on_done: bool = False,
        episodes: int | None = None,
        sample: bool = True,
    ) -> tuple[State, Histories]:
        """See `Experiment.interact`."""
        if envs.needs_reset:
            hidden_state, _ = None, envs.reset()
        envs.reset_stats()

        def after_step() -> bool:
            if render:
                envs.render()
            if save_on_done:
                envs.save_finished_trajs()
            return self._on_step() or (episodes is not None and envs.episodes_scored >= episodes)

        hidden_state = self.run(envs, int(timesteps), hidden_state, sample, after_step)
        if save_on_done and envs.writer is not None:
            envs.writer.flush()
        return hidden_state, (envs.return_histories, envs.special_histories)

    def run(
        self,
        envs: EnvPool,
        timesteps: int,
        hidden_state: State,
        sample: bool,
        after_step: Callable[[], bool],
    ) -> State:
        """Take `timesteps` steps in each env, or fewer if `after_step` returns True.

        The state comes and goes with no reset pending, and a fresh one is never reset.
        """
        agent, state = self.agent.eval(), hidden_state
        if state is None:
            state = agent.init_hidden_state(envs.num_envs, self.device)
        inputs = _Inputs(envs, self.device, not self._pure, self._pinned)
        graph = self._graph_for(envs, sample) if self._records else None
        act: Act = graph or ACT.method_of(agent)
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
                on_host = _to_numpy(action), {k: _to_numpy(value) for k, value in extras.items()}
                acting_seconds += time.perf_counter() - step_start
                envs.step(*on_host)
                inputs.mark_new_episodes()
                if after_step():
                    break
            state = cloned(state) if graph else state
            if inputs.is_first.any():
                state = RESET.method_of(agent)(state, inputs.current()[1])
        self.seconds["acting"] += acting_seconds
        self.seconds["env"] += time.perf_counter() - start - acting_seconds
        return state

    def _graph_for(self, envs: EnvPool, sample: bool) -> ActingGraph:
        graphs = self.graphs.setdefault(envs, {})
        if sample not in graphs:
            graphs[sample] = ActingGraph(self.agent, self._autocast, self._say)
        graphs[sample].forget_if_stale()
        return graphs[sample]


def _to_numpy(tensor: Tensor) -> np.ndarray:
    return (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).cpu().numpy()


class _Inputs:
    """A pool's arrays as (N, 1, ...) tensors: views on a CPU, unless they must be `private`."""

    def __init__(self, envs: EnvPool, device: torch.device, private: bool, pinned: bool) -> None:
        arrays = [*envs.obs.values(), envs.rl2s, envs.time_idxs]
        self._keys, self._device, self._private = list(envs.obs), device, private
        self._times, self.is_first = envs.time_idxs[:, 0], np.zeros(envs.num_envs, bool)
        self._views = [torch.from_numpy(array).unsqueeze(1) for array in arrays]
        self._views.append(torch.from_numpy(self.is_first))
        self._staging = [view.pin_memory() for view in self._views] if pinned else []

    def mark_new_episodes(self) -> None:
        np.equal(self._times, 0, out=self.is_first)

    def current(self) -> tuple[StepInput, Tensor]:
        """The next input, and the (N,) mask of the envs whose episodes begin with it."""
        tensors = self._views
        if self._staging:  # safe to reuse, because reading each step's actions waits for the device
            pairs = zip(self._staging, tensors, strict=True)
            tensors = [own.copy_(view).to(self._device, non_blocking=True) for own, view in pairs]
        elif self._private or self._device.type != "cpu":
            tensors = [view.to(self._device, copy=True) for view in tensors]
        *obs, rl2s, time_idxs, is_first = tensors
        return StepInput(dict(zip(self._keys, obs, strict=True)), rl2s, time_idxs), is_first
