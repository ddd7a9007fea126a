"""The check behind `amago-like bench --gpu`: short runs that exercise what only a GPU can show."""

import importlib.util
import os
import platform
import shutil
import socket
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import torch

from amago_like.bench.measure import in_new_process, measure_case, measure_yardsticks
from amago_like.errors import RunError
from amago_like.experiment import Experiment
from amago_like.settings.config_files import load_config
from amago_like.system.devices import choose_device
from amago_like.system.files import read_json
from amago_like.system.supervisor import Supervisor

T = TypeVar("T")
_CASES = ("recipe-update", "recipe-act", "update-default", "dreamer-1M")
_SHORT_RUN = ("--env=CartPole-v1", "--device=cuda", "--bind=Experiment.budget = '400 updates'")
_MOST_SECONDS, _MOST_SECONDS_FOR_A_PART, _RACE_SECONDS = 600, 180, 120
_LEAST_GRAPHED = 0.85


class Finding(NamedTuple):
    """One line of the report. `passed` is None for a figure that is only shown."""

    name: str
    text: str
    passed: bool | None = None


class GpuCheck:
    """Each part runs in processes of its own, so that a failure costs no other part's figures.

    Args:
        folder: Where the runs and their logs go.
        bindings: Settings for every run.
    """

    def __init__(self, folder: Path, bindings: Sequence[str] = ()) -> None:
        self._folder, self._bindings = folder, list(bindings)
        self._deadline = time.monotonic() + _MOST_SECONDS

    @property
    def _seconds_allowed(self) -> float:
        return max(0, min(_MOST_SECONDS_FOR_A_PART, self._deadline - time.monotonic()))

    def _call(self, function: Callable[..., T], *arguments: object) -> T:
        return in_new_process(function, *arguments, seconds=self._seconds_allowed)

    def findings(self) -> Iterator[Finding]:
        versions = f"Python {platform.python_version()}, torch {torch.__version__}"
        yield Finding("machine", f"{torch.cuda.device_count()} GPUs, {versions}")
        parts: list[Callable[[], Iterator[Finding]]] = [
            *(self.several_seeds, self.recording_again, self.two_ranks),
            *(self.against_the_cpu, self.throughput),
        ]
        for part in parts:
            try:
                yield from part()
            except Exception as error:  # noqa: BLE001  (it is reported, and fails the check)
                yield Finding(part.__name__.replace("_", " "), repr(error), False)

    def several_seeds(self) -> Iterator[Finding]:
        """Train in one process, so that the graphs of a run are released before the next's."""
        seeds = ("0", "1", "2")
        place = self._train("seeds", *_SHORT_RUN, "--seeds", *seeds)
        for name in (f"seed-{seed}" for seed in seeds):
            yield _of_graphed_run(name, read_json(place / name / "summary.json"))

    def recording_again(self) -> Iterator[Finding]:
        yield self._call(_train_across_a_change, self._folder / "recording", self._bindings)

    def two_ranks(self) -> Iterator[Finding]:
        if torch.cuda.device_count() < 2:
            yield Finding("two ranks", "skipped, since there is one GPU")
            return
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            port = probe.getsockname()[1]
        launcher = ["-m", "torch.distributed.run", "--nproc-per-node=2"]
        launcher += ["--master-addr=127.0.0.1", f"--master-port={port}"]
        place = self._train("ranks", *_SHORT_RUN, launcher=launcher)
        yield _of_graphed_run("two ranks", read_json(place / "summary.json"))

    def throughput(self) -> Iterator[Finding]:
        yardsticks = self._call(measure_yardsticks)
        matmul, env = yardsticks["float32 matmul GFLOP/s"], yardsticks["bare CartPole frames/s"]
        yield Finding(yardsticks["device"], f"{matmul:,.0f} GFLOP/s, {env:,.0f} CartPole frames/s")
        eagerly = [*self._bindings, "Speedups.cuda_graphs = False"]
        for case in _CASES:
            graphed = self._call(measure_case, case, yardsticks, self._bindings)
            eager = self._call(measure_case, case, yardsticks, eagerly)
            rates = f"{graphed['rate']:,.1f} {graphed['unit']}, and {eager['rate']:,.1f} eagerly"
            yield Finding(case, rates)

    def against_the_cpu(self) -> Iterator[Finding]:
        """Time the plain command to a target, on both devices."""
        has_mujoco = importlib.util.find_spec("mujoco") is not None
        env, target = ("HalfCheetah-v5", 2500) if has_mujoco else ("Pendulum-v1", -200)
        task = [f"--env={env}", f"--target-score={target}", f"--max-minutes={_RACE_SECONDS / 60}"]
        outcomes = {}
        for device in ("cuda", "cpu"):
            place = self._train(device, *task, "--seed=0", f"--device={device}")
            outcomes[device] = read_json(place / "summary.json")
            yield Finding(f"{env} to {target} on {device}", _describe(outcomes[device]))
        arrivals = {
            device: outcome["wall_seconds"]
            for device, outcome in outcomes.items()
            if outcome["stopped_by"] == "target_score"
        }
        first = min(arrivals, key=arrivals.__getitem__, default="neither")
        yield Finding("first at the target", first)

    def _train(self, name: str, *flags: str, launcher: Sequence[str] = ()) -> Path:
        """Run `amago-like train`, and return its run folder."""
        place, log = self._folder / name, self._folder / f"{name}.log"
        command = [sys.executable, *launcher, "-m", "amago_like", "train", f"--run-dir={place}"]
        command += [*flags, *(f"--bind={binding}" for binding in self._bindings)]
        variables = os.environ | dict.fromkeys(("NCCL_SOCKET_IFNAME", "GLOO_SOCKET_IFNAME"), "lo")
        seconds = self._seconds_allowed
        with open(log, "w") as output, closing(Supervisor()) as supervisor:
            child = supervisor.run_command(
                command, b"", stdout=output, stderr=output, env=variables
            )
            status = child.wait(seconds)
        if status != 0:
            fate = f"took over {seconds:.0f} seconds" if status is None else f"ended with {status}"
            raise RunError(f"The command {fate}. Its output is in {log}.")
        return place


def _describe(outcome: dict[str, Any]) -> str:
    return (
        f"score {outcome['score']:.4g} in {outcome['wall_seconds']:.0f} s, "
        f"{outcome['gradient_steps']:,} updates, {outcome['graphed_share']:.0%} graphed"
    )


def _of_graphed_run(name: str, outcome: dict[str, Any]) -> Finding:
    return Finding(name, _describe(outcome), outcome["graphed_share"] >= _LEAST_GRAPHED)


def _train_across_a_change(place: Path, bindings: Sequence[str]) -> Finding:
    """Change a number that the graphs hold, so that all are released and recorded again."""
    load_config("auto", bindings=["Experiment.epochs = 6", *bindings])
    options: dict[str, Any] = {"make_train_env": "CartPole-v1", "device": "cuda", "verbose": False}
    with Experiment(ckpt_base_dir=place.parent, run_name=place.name, **options) as run:
        run.learn()
        graph = run.update_graph
        if graph is None:
            return Finding("recording again", "; ".join(run.graph_plan.notes), False)
        before = graph.replays
        vars(run.policy)["critic_loss_weight"] *= 0.9
        run.epochs *= 2
        run.learn()
        after, skipped = graph.replays - before, run.learner.skipped
    text = f"{before} replays before a change and {after} after it, {skipped} updates skipped"
    passed = bool(before and after and not skipped and not graph.why_off)
    return Finding("recording again", graph.why_off or text, passed)


def check_gpu(bindings: Sequence[str], say: Callable[[str], None]) -> None:
    """Print each finding as it comes, and raise if any has failed."""
    choose_device("cuda")
    folder = Path(tempfile.mkdtemp(prefix="amago-like-gpu-"))
    failures = 0
    for name, text, passed in GpuCheck(folder, bindings).findings():
        verdict = {True: "ok", False: "FAILED", None: ""}[passed]
        say(f"{name:<34}{verdict:<8}{text}")
        failures += passed is False
    if failures:
        raise RunError(f"{failures} parts of the check failed. The runs are in {folder}.")
    shutil.rmtree(folder)
