"""Times a benchmark case, and the reference rates that give its upper bound on this machine."""

import functools
import itertools
import multiprocessing
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, nullcontext
from multiprocessing.connection import Connection
from typing import Any, NamedTuple, TypeVar

import gymnasium as gym
import numpy as np
import torch

from amago_like.bench.cases import CASES, Case
from amago_like.bench.counting import count_flops, count_launches
from amago_like.errors import RunError
from amago_like.experiment import Experiment
from amago_like.settings.config_files import load_config
from amago_like.system.hardware import available_cores, peak_memory_mb, torch_threads
from amago_like.system.supervisor import Supervisor

T = TypeVar("T")
_VECTOR_ENVS = 32
_ROUNDS_BEFORE_A_GRAPH = 13  # of three updates, which stay eager while the inputs are measured
OBSERVATION_SIZE, ACTION_COUNT = 16, 4
_SMALL = [
    *("TformerTrajEncoder.d_model = 64", "TformerTrajEncoder.d_ff = 256"),
    *("TformerTrajEncoder.n_layers = 2", "TformerTrajEncoder.n_heads = 2"),
    *("FFTstepEncoder.d_hidden = 128", "FFTstepEncoder.d_output = 64"),
    *("Actor.d_hidden = 128", "NCritics.d_hidden = 128"),
]


class _FreeEnv(gym.Env):
    """An env that costs nothing to step, and whose episodes are exactly one context long."""

    observation_space = gym.spaces.Box(0, 1, (OBSERVATION_SIZE,), np.float32)

    def __init__(self, length: int, continuous: bool) -> None:
        self.action_space = (
            gym.spaces.Box(-1, 1, (6,)) if continuous else gym.spaces.Discrete(ACTION_COUNT)
        )
        self._length = length
        self._frames = np.random.default_rng(0).random((31, OBSERVATION_SIZE), np.float32)

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[Any, dict]:
        self._time = 0
        return self._frames[0], {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict]:
        self._time += 1
        return self._frames[self._time % 31], self._time % 3, self._time == self._length, False, {}


def _median_seconds(
    work: Callable[[], Any], repeats: int = 3, clock: Callable[[], float] = time.perf_counter
) -> float:
    spans = []
    for _ in range(1 + repeats):  # the first pass only warms up
        start = clock()
        work()
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        spans.append(clock() - start)
    return statistics.median(spans[1:])


def _vector_env_rate(mode: str) -> float:
    envs = gym.make_vec("CartPole-v1", _VECTOR_ENVS, vectorization_mode=mode)
    try:
        envs.reset(seed=0)
        actions = np.arange(_VECTOR_ENVS) % 2
        return 50 * _VECTOR_ENVS / _median_seconds(lambda: [envs.step(actions) for _ in range(50)])
    finally:
        envs.close()


def measure_yardsticks() -> dict[str, Any]:
    """Measure this machine's rates of env steps, matrix products and memory copies."""
    env = gym.make("CartPole-v1")
    env.reset(seed=0)

    def play() -> None:
        for action in itertools.islice(itertools.cycle((0, 1)), 5000):
            _, _, terminated, truncated, _ = env.step(action)
            if terminated or truncated:
                env.reset()

    rates = {
        "bare CartPole frames/s": 5000 / _median_seconds(play, 5),
        "Gymnasium sync frames/s": _vector_env_rate("sync"),
        "Gymnasium async frames/s": _vector_env_rate("async"),
    }
    on_gpu = torch.cuda.is_available()
    torch.set_num_threads(min(torch.get_num_threads(), available_cores()))
    side = 8192 if on_gpu else 1024
    matrix = torch.randn(side, side, device="cuda" if on_gpu else "cpu")
    source = np.ones(1 << 22, np.uint8)
    target = source.copy()
    copy_seconds = _median_seconds(lambda: np.copyto(target, source), 20)
    return {
        "device": torch.cuda.get_device_name() if on_gpu else f"{available_cores()} CPU cores",
        "float32 matmul GFLOP/s": 2 * side**3 / _median_seconds(lambda: matrix @ matrix, 20) / 1e9,
        "memory copy MB/s": source.nbytes / copy_seconds / 1e6,
        **rates,
    }


class Timing(NamedTuple):
    """The time that some units of work took. `launches` are for one update or one step."""

    units: float
    seconds: float
    seconds_at_limit: float
    launches: float | None = None


def _collect(run: Experiment, yardsticks: dict[str, Any], only_acting: bool = False) -> Timing:
    """Time collecting, or only the policy's part of it.

    The limit is two FLOPs for each parameter and frame, plus any steps of the bare env.
    """
    agent, steps = run.policy, run.train_timesteps_per_epoch
    acting = (agent.tstep_encoder, agent.traj_encoder, agent.get_submodule("actor"))
    flops = 2 * sum(parameter.numel() for part in acting for parameter in part.parameters())
    least = flops / 1e9 / yardsticks["float32 matmul GFLOP/s"]
    collect = run.collect_new_training_data
    if only_acting:
        seconds = _median_seconds(collect, 5, lambda: run.rollouts.seconds["acting"])
    else:
        seconds = _median_seconds(collect)
        least += 1 / yardsticks["bare CartPole frames/s"]
    frames = run.parallel_actors * steps
    return Timing(frames, seconds, frames * least, count_launches(run, collect) / steps)


def _update(run: Experiment, yardsticks: dict[str, Any]) -> Timing:
    """Time updates. Their limit is their matmul FLOPs at the machine's peak matmul rate."""
    batches = list(itertools.islice(run.init_dloaders(), 3))

    def train() -> None:
        for batch in batches:
            run.train_step(batch, log_step=False)

    for _ in range(_ROUNDS_BEFORE_A_GRAPH if run.update_graph else 0):
        train()
    seconds = _median_seconds(train)
    steps = sum(int(batch.lengths.sum()) for batch in batches)
    launches = count_launches(run, train) / len(batches)
    run.update_graph = None  # a graph's products cannot be counted
    least = count_flops(train) / 1e9 / yardsticks["float32 matmul GFLOP/s"]
    return Timing(steps, seconds, least, launches)


def _load(run: Experiment, yardsticks: dict[str, Any]) -> Timing:
    """Time loading. Its limit is the time to copy a batch's bytes once."""
    loader = run.init_dloaders()
    batch = next(iter(loader))
    tensors = [batch.rl2s, batch.rews, batch.dones, batch.actions, batch.time_idxs]
    tensors += batch.obs.values()
    least = sum(tensor.nbytes for tensor in tensors) / 1e6 / yardsticks["memory copy MB/s"]
    seconds = _median_seconds(lambda: sum(1 for _ in loader)) / len(loader)
    return Timing(len(batch.lengths), seconds, least)


_WORK: dict[str, tuple[Callable[[Experiment, dict[str, Any]], Timing], str]] = {
    "act": (functools.partial(_collect, only_acting=True), "frames/s"),
    "collect": (_collect, "frames/s"),
    "update": (_update, "steps/s"),
    "load": (_load, "windows/s"),
}


def _settings(case: Case) -> list[str]:
    if case.recipe:  # the recipe's own settings, but in one process
        return ['include "auto.gin"', "Experiment.callbacks = []", "Speedups.second_core = False"]
    if case.dreamer is None:
        return _SMALL if case.small else []
    method = ["Experiment.agent_type = @DreamerAgent", "Experiment.optimizer_type = 'laprop'"]
    return [*method, "Experiment.grad_clip = None", f"DreamerSize.preset = '{case.dreamer}'"]


def measure_case(name: str, yardsticks: dict[str, Any], bindings: list[str]) -> dict[str, Any]:
    """Return a case's rate, its share of the limit, its kernel launches and its memory."""
    case = CASES[name]
    load_config(bindings=[*_settings(case), *bindings])
    free_env = functools.partial(_FreeEnv, case.context, case.env == "continuous")
    with (
        tempfile.TemporaryDirectory() as folder,
        Experiment(
            make_train_env=free_env if case.env in ("discrete", "continuous") else case.env,
            ckpt_base_dir=folder,
            max_seq_len=case.context,
            parallel_actors=case.envs,
            env_mode=case.env_mode,
            train_timesteps_per_epoch=case.steps,
            train_batches_per_epoch=100,
            batch_size=None if case.recipe else case.batch_size,
            val_interval=None,
            seed=0,
            verbose=False,
        ) as run,
    ):
        run.start()
        if case.work in ("update", "load"):
            run.collect_new_training_data()
            run.data.on_end_of_collection(run)
        on_gpu = run.DEVICE.type == "cuda"
        peak_mb = (lambda: torch.cuda.max_memory_allocated() / 1e6) if on_gpu else peak_memory_mb
        before_mb = peak_mb()
        measure, unit = _WORK[case.work]
        # Training uses one thread for networks as small as the recipe's.
        with torch_threads(1) if case.recipe else nullcontext():
            units, seconds, least_seconds, launches = measure(run, yardsticks)
        if case.recipe and not on_gpu:  # the limit was measured with all threads
            least_seconds *= torch.get_num_threads()
        if case.dreamer:
            units, unit = units / (case.batch_size * case.context), "updates/s"
        return {
            "rate": units / seconds,
            "unit": unit,
            "share_of_limit": least_seconds / seconds,
            "launches": launches,
            "peak_memory_mb": peak_mb(),
            "memory_growth_mb": peak_mb() - before_mb,
        }


@contextmanager
def _calling(start_method: str, _: Connection) -> Iterator[Callable[[Callable[[], T]], T]]:
    multiprocessing.set_start_method(start_method, force=True)
    yield lambda work: work()


def in_new_process(function: Callable[..., T], *arguments: object, seconds: float = 3600) -> T:
    """Call the function in a new process, so that cases share no peak memory or warm caches."""
    # Its own children are started as a script's would be, not spawned like itself.
    service = functools.partial(_calling, multiprocessing.get_start_method())
    with closing(Supervisor("spawn")) as supervisor:
        server = supervisor.serve(service, "bench", function.__name__)
        server.send(functools.partial(function, *arguments))
        if not server.poll(seconds):
            raise RunError(f"{function.__name__} took over {seconds:.0f} seconds.")
        result: T = server.receive()
    return result
