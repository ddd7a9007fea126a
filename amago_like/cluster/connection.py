"""Starting or joining Ray, with the user's code on the way to every process.

All uses of Ray's private names are here, and are why pyproject.toml bounds its version.
"""

import importlib.metadata
import json
import logging
import os
import site
import socket
import sys
import sysconfig
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any
from unittest import mock

from amago_like.cluster.layout import RayCluster, Resources
from amago_like.errors import ConfigError, import_extra
from amago_like.system.hardware import available_cores

_CONNECT_SECONDS = 10
_LOOPBACK_ONLY = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # despite its name, this binds to loopback anywhere
    "GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0",
    "NCCL_SOCKET_IFNAME": "lo",
    "RAY_USAGE_STATS_ENABLED": "0",
}
_FORWARDED = ("AMAGO_", "WANDB_", "HF_TOKEN", "HF_ENDPOINT", "HF_HUB_OFFLINE")  # prefixes
_SUBMITTED_JOB = "RAY_JOB_CONFIG_JSON_ENV_VAR"  # where `ray job submit` puts the job's settings


@contextmanager
def private_ray() -> Iterator[ModuleType]:
    """Nodes that are started in this block talk to nothing beyond this machine."""
    with mock.patch.dict(os.environ, _LOOPBACK_ONLY):
        ray = import_extra("ray", "ray")
        # Even with the dashboard and usage reports off, Ray's API server asks the metadata
        # addresses of three clouds which one it is on. Training has no use for that process.
        with (
            mock.patch.object(ray._private.node.Node, "start_api_server", return_value=None),
            mock.patch.object(ray._private.ray_constants, "ENABLE_RAY_CLUSTER", False),
        ):
            yield ray


@contextmanager
def connected(address: str, layout: RayCluster, whole_run: bool = True) -> Iterator[ModuleType]:
    """Start or join Ray for a block. `address` is "local", "auto", or a head node's HOST:PORT.

    With `whole_run`, it waits until all of the layout's processes fit.
    """
    os.environ.setdefault("RAY_DISABLE_WORKER_LOG_PREFIX", "1")  # Ray reads it as it is imported
    options: dict[str, Any] = {"logging_level": logging.ERROR}
    options["runtime_env"] = _runtime_env(layout.runtime_env, address == "local")
    if address == "local":
        with private_ray() as ray:
            os.environ.pop(_SUBMITTED_JOB, None)  # its uploads are on another cluster
            cores = max(2, available_cores())  # one learner and one worker must always fit
            ray.init("local", num_cpus=cores, include_dashboard=False, **options)
    else:
        ray = import_extra("ray", "ray")
        _require_listening(address)
        try:
            # Ray would refuse any entry that a submitted job has too. Ours include the job's.
            with mock.patch.dict(os.environ, RAY_OVERRIDE_JOB_RUNTIME_ENV="1"):
                ray.init(address, **options)
        except ConnectionError as error:
            raise ConfigError(f"Cannot join Ray at '{address}': {error}") from error
    try:
        if whole_run:
            _require_room(ray, layout)
        yield ray
    finally:
        ray.shutdown()


def _runtime_env(given: dict[str, Any], is_local: bool) -> dict[str, Any]:
    job = json.loads(os.environ.get(_SUBMITTED_JOB, "{}")).get("runtime_env") or {}
    # Where the disk is shared, modules that are imported only later are found too.
    paths = [os.path.abspath(path) for path in sys.path if not _is_installed(path)]
    paths += filter(None, [job.get("env_vars", {}).get("PYTHONPATH")])
    variables = {name: value for name, value in os.environ.items() if name.startswith(_FORWARDED)}
    variables |= {"PYTHONPATH": os.pathsep.join(paths), **given.get("env_vars", {})}
    modules = [] if is_local else [*_users_modules(), *job.get("py_modules", ())]
    modules += given.get("py_modules", ())
    entries = {"worker_process_setup_hook": _setup_hook(), **given, "env_vars": variables}
    return entries | {"py_modules": modules} if modules else entries


def scratch_folder() -> Path:
    """Return this job's folder on this node. Ray owns it, since a killed process cannot tidy up."""
    context = import_extra("ray", "ray").get_runtime_context()
    name = f"amago_like-{context.get_job_id()}-{context.get_node_id()[:8]}"
    folder = Path(context.get_temp_dir(), context.get_session_name(), name)
    folder.mkdir(exist_ok=True)
    return folder


def kill_train_controller() -> None:
    """Kill this job's Ray Train controller, which stops its learners. Ray has no call for that."""
    ray = import_extra("ray", "ray")
    job = ray.JobID.from_hex(ray.get_runtime_context().get_job_id())
    for name, actor in ray._private.state.actors(job_id=job).items():
        if actor["ActorClassName"] == "TrainController" and actor["State"] == "ALIVE":
            core = ray._private.worker.global_worker.core_worker
            core.kill_actor(ray.ActorID.from_hex(name), True)


def hide_other_gpus() -> None:
    """Hide the GPUs from a process that asked for none, since Ray leaves them all in view."""
    if not import_extra("ray", "ray").get_gpu_ids():
        os.environ["CUDA_VISIBLE_DEVICES"] = ""


def _setup_hook() -> Callable[[], None]:
    """Return the function that each of Ray's processes calls first.

    It is nested so that Ray sends it by value, and its helpers need not import torch.
    """

    def ignore_cleaner_errors() -> None:
        usual = threading.excepthook

        def report(error: threading.ExceptHookArgs) -> None:
            # This thread of Ray Train's ends in a traceback wherever there is no dashboard.
            if error.thread is None or error.thread.name != "PlacementGroupCleanerMonitor":
                usual(error)

        threading.excepthook = report

    return ignore_cleaner_errors


def _require_listening(address: str) -> None:
    """Raise if nothing answers at the address, where Ray would retry for many minutes."""
    if address == "auto":
        return
    host, _, port = address.rpartition(":")
    if not (host and port.isdecimal() and int(port) < 2**16) or "://" in host:
        raise ConfigError(
            f"The Ray address is '{address}', but must be 'local', 'auto' or HOST:PORT. Run the "
            "command on a node of the cluster."
        )
    try:
        socket.create_connection((host.strip("[]"), int(port)), _CONNECT_SECONDS).close()
    except OSError as error:
        raise ConfigError(f"No Ray cluster answers at {address}: {error}.") from error


def _ours_first(ray: Any, by_node: dict[str, Resources]) -> list[Resources]:
    return [by_node.pop(ray.get_runtime_context().get_node_id(), {}), *by_node.values()]


def require_size(ray: Any, layout: RayCluster) -> None:
    alive = {node["NodeID"]: node["Resources"] for node in ray.nodes() if node["Alive"]}
    if not layout.fits(nodes := _ours_first(ray, alive)):
        raise layout.refusal(nodes, "have")


def _require_room(ray: Any, layout: RayCluster) -> None:
    require_size(ray, layout)
    available = ray._private.state.available_resources_per_node
    deadline = time.monotonic() + layout.schedule_timeout_seconds
    while not layout.fits(free := _ours_first(ray, available())):
        if time.monotonic() > deadline:
            raise layout.refusal(free, "are busy, with room for only")
        time.sleep(0.2)


def _is_installed(path: str) -> bool:
    roots = [sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")]
    roots += [*site.getsitepackages(), site.getusersitepackages()]
    return any(Path(path).resolve().is_relative_to(Path(root).resolve()) for root in roots)


def _users_modules() -> list[str]:
    """Return the files and package folders that have been imported but are not installed."""
    installed = {*importlib.metadata.packages_distributions(), "amago_like"}
    paths = []
    for name, module in list(sys.modules.items()):
        file = getattr(module, "__file__", None) if "." not in name else None
        if file and name not in installed and not (name.startswith("__") or _is_installed(file)):
            path = Path(file).absolute()
            paths.append(str(path.parent if path.stem == "__init__" else path))
    return paths
