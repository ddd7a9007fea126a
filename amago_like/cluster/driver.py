"""Launches the learners under Ray Train, and stays with them until they end."""

import os
import signal
import tempfile
import threading
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from amago_like.cluster.connection import (
    connected,
    hide_other_gpus,
    kill_train_controller,
    scratch_folder,
)
from amago_like.cluster.layout import RayCluster
from amago_like.engine.logging.reporting import plain_warnings
from amago_like.engine.run.role import Backends
from amago_like.envs.makers import make_by_id
from amago_like.errors import ConfigError, RankLostError, RunError
from amago_like.experiment import Experiment
from amago_like.settings import gin_state, handover
from amago_like.system.files import read_json, write_json
from amago_like.system.processes import StopRequest

__all__ = ["train_on_ray"]

_POLL_SECONDS, _GRACE_SECONDS = 0.1, 15.0


@dataclass
class _Job:
    """What a learner needs. The first runs on the driver's node, and they talk through files."""

    parcel: handover.Parcel
    overrides: dict[str, Any]
    started_at: float
    node_id: str
    shared_folder: Path

    @property
    def stop_file(self) -> Path:
        return self.shared_folder / "stop"

    @property
    def outcome_file(self) -> Path:
        return self.shared_folder / "outcome.json"


def train_on_ray(
    address: str = "local", make_experiment: Callable[[], Experiment] = Experiment
) -> dict[str, Any]:
    """Train to the end on Ray, laid out by `RayCluster`'s gin bindings. Returns summary.json.

    Args:
        address: "local" starts Ray on this machine. "auto" or HOST:PORT joins a cluster.
        make_experiment: Is called in every process, with this process's gin bindings.
    """
    layout, plan = RayCluster(), make_experiment()
    started_at = plan.started_at or time.monotonic()
    plan.check_options()
    makers = plan.make_train_env
    if isinstance(makers, str):  # a misspelt id is told at once, and its module gets imported
        make_by_id(makers).close()
    folder = plan.folder
    folder.refuse_to_overwrite(plan.resume)
    if own := [name for name in gin_state.registered() if name.startswith("__main__.")]:
        raise ConfigError(f"Ray's processes cannot import {own[0]}. Move it into a module.")
    overrides = {
        "run_name": plan.run_name or folder.path.name,
        "ckpt_base_dir": os.path.abspath(plan.ckpt_base_dir),
        "init_from": plan.init_from and os.path.abspath(plan.init_from),
        "resume": True,  # which starts afresh if there is no checkpoint
    }
    parcel = handover.pack(make_experiment)
    with tempfile.TemporaryDirectory() as shared, connected(address, layout) as ray:
        job = _Job(
            parcel, overrides, started_at, ray.get_runtime_context().get_node_id(), Path(shared)
        )
        with (request := StopRequest()).listening():
            outcome = _fit_and_wait(job, _trainer(job, layout, address == "local"), request)
    if "problem" in outcome:
        raise (ConfigError if outcome["in_settings"] else RunError)(outcome["problem"])
    if request.signal is not None:
        raise KeyboardInterrupt if request.signal == signal.SIGINT else SystemExit(143)
    return read_json(folder.summary)


def _fit_and_wait(job: _Job, trainer: Any, request: StopRequest) -> dict[str, Any]:
    """Run the trainer, pass stop signals on to the first learner, and return its outcome."""
    failures: list[Exception] = []

    def fit() -> None:
        try:
            trainer.fit()
        except Exception as error:  # noqa: BLE001  (raised below, unless a learner reported)
            failures.append(error)

    # In a thread, so that signals come here and not to Ray Train's handler.
    fitting = threading.Thread(target=fit, daemon=True)
    fitting.start()
    while fitting.is_alive() and not job.outcome_file.exists():
        fitting.join(_POLL_SECONDS)
        if request.signal is not None:
            write_json(job.stop_file, {"signal": int(request.signal)})
    # After an error of the first learner's own, the others would wait for it in a collective.
    fitting.join(_GRACE_SECONDS)
    if fitting.is_alive():  # Ray ends the whole process if a thread calls it after its shutdown
        kill_train_controller()
        fitting.join(_GRACE_SECONDS)
    if not job.outcome_file.exists():
        raise RunError(f"Ray Train gave up on the learners: {failures[0]}") from failures[0]
    return read_json(job.outcome_file)


def _trainer(job: _Job, layout: RayCluster, embedded: bool) -> Any:
    from ray import train
    from ray.train.torch import TorchTrainer

    from amago_like.cluster.rendezvous import FileRendezvous

    scaling = train.ScalingConfig(
        num_workers=layout.learners,
        use_gpu=bool(layout.per_learner["GPU"]),
        resources_per_worker={name: n for name, n in layout.per_learner.items() if n},
        label_selector=[{"ray.io/node-id": job.node_id}] + [{}] * (layout.learners - 1),
    )
    failures = train.FailureConfig(layout.max_restarts, controller_failure_limit=1)
    config = train.RunConfig("amago_like", str(job.shared_folder), failure_config=failures)
    backend = "nccl" if scaling.use_gpu else "gloo"
    meeting = FileRendezvous(backend, folder=str(job.shared_folder)) if embedded else None
    return TorchTrainer(
        lambda: _learn(job), torch_config=meeting, scaling_config=scaling, run_config=config
    )


def _learn(job: _Job) -> None:
    """Run a learner, and report its error to the driver, since a restart would only repeat it."""
    is_main = os.environ["RANK"] == "0"
    outcome: dict[str, Any] = {}
    try:
        with plain_warnings():
            _run_learner(job, is_main)
    except (KeyboardInterrupt, SystemExit):  # the stop that the driver asked for
        outcome = {"interrupted": True}
    except RankLostError:
        raise
    except Exception as error:
        if not is_main:
            raise
        is_known = isinstance(error, ConfigError | RunError)
        problem = str(error) if is_known else f"The learner raised:\n{traceback.format_exc()}"
        outcome = {"problem": problem, "in_settings": isinstance(error, ConfigError)}
    if is_main:
        write_json(job.outcome_file, outcome)


def _run_learner(job: _Job, is_main: bool) -> None:
    import ray

    from amago_like.cluster.collector import RayCollector

    hide_other_gpus()
    with handover.unpack(job.parcel)() as run:
        vars(run).update(job.overrides)
        if ray.get_runtime_context().get_node_id() != job.node_id:
            run.ckpt_base_dir = scratch_folder()  # only this rank's replay goes there
        run.started_at = job.started_at if is_main else None  # only it shares the driver's clock
        run.run_backends = Backends(collector=lambda: RayCollector(run, RayCluster(), job.parcel))
        run.start()
        if is_main:
            threading.Thread(target=_pass_on_stop, args=(job, run), daemon=True).start()
        run.learn()


def _pass_on_stop(job: _Job, run: Experiment) -> None:
    while True:
        time.sleep(_POLL_SECONDS)
        if job.stop_file.exists():
            run.stopper.request.signal = signal.Signals(read_json(job.stop_file)["signal"])
