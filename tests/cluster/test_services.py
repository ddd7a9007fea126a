"""Real Ray on loopback, without Ray Train, which takes most of a run's start-up."""

import json
import os
from pathlib import Path

import pytest

from tests.support import ROOT, TINY

pytestmark = pytest.mark.extras

SHORT_OF_MEMORY = f"""
from amago_like import Experiment, load_config
from amago_like.cluster import RayCluster
from amago_like.cluster.collector import RayCollector
from amago_like.cluster.connection import connected
from amago_like.engine.run.role import Backends
from amago_like.settings import handover

load_config({str(TINY)!r})
layout, parcel = RayCluster(max_restarts=1), handover.pack(Experiment)
with connected("local", layout), Experiment(verbose=False) as run:
    run.run_backends = Backends(collector=lambda: RayCollector(run, layout, parcel))
    run.learn()
"""
SUBMITTED = """
import json, os, sys
import own_module
from amago_like.cluster import RayCluster
from amago_like.cluster.connection import connected

with connected(sys.argv[1], RayCluster()) as ray:
    seen = ray.get(ray.remote(lambda: dict(os.environ)).remote())
    seen["modules"] = len(ray.get_runtime_context().runtime_env["py_modules"])
with open("seen.json", "w") as file:
    json.dump(seen, file)
"""
LOOPBACK = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": 0, "RAY_USAGE_STATS_ENABLED": 0}


def test_a_worker_that_ray_kills_for_memory_is_replaced(launch):
    """With a threshold that any machine is above, Ray kills the replacement too."""
    limit = {"RAY_memory_usage_threshold": 0.001, "RAY_memory_monitor_refresh_ms": 100}
    output = launch("-c", SHORT_OF_MEMORY, **limit).finish(1)
    assert "ran out of memory, and is being replaced" in output
    assert "RunError: Rollout worker 0 was killed" in output and "after 1 restarts" in output


def test_a_submitted_job_keeps_its_variables_and_tokens_reach_the_nodes(launch, tmp_path):
    """`ray job submit` needs Ray's API server, so the driver is started here as it would be."""
    nodes = launch(Path(__file__).with_name("two_nodes.py"), tmp_path)
    nodes.wait_for((tmp_path / "cluster.json").exists)
    address = json.loads((tmp_path / "cluster.json").read_text())["address"]
    for module in ("own_module.py", "imported_later.py"):
        (tmp_path / module).touch()
    of_job = {"WANDB_PROJECT": "mazes", "PYTHONPATH": f"{ROOT}{os.pathsep}src"}
    job = {"runtime_env": {"env_vars": of_job, "py_modules": ["imported_later.py"]}, "metadata": {}}
    of_shell = {"HF_TOKEN": "hf_not_a_secret", "AMAGO_WANDB_ENTITY": "us"}
    variables = LOOPBACK | of_job | of_shell | {"RAY_JOB_CONFIG_JSON_ENV_VAR": json.dumps(job)}
    launch("-c", SUBMITTED, address, **variables).finish()
    seen = json.loads((tmp_path / "seen.json").read_text())
    assert seen.items() >= (of_shell | {"WANDB_PROJECT": "mazes", "modules": 2}).items()
    assert {"src", str(tmp_path)} <= set(seen["PYTHONPATH"].split(os.pathsep))
