"""Real Ray, on loopback. Each run takes most of a minute to start, so each checks many things."""

import ipaddress
import json
import signal
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from amago_like.engine.run.folder import RunFolder
from tests.methods.presets import METHODS, as_flags
from tests.support import (
    ROOT,
    fingerprint,
    free_port,
    is_gone,
    metric_rows,
    stored,
    summary,
    wait_until,
)

pytestmark = [pytest.mark.extras, pytest.mark.timeout(600)]

OWN_MODULE = """
import gin
from tests.probes import Counter, Noise

@gin.configurable
class Tagged(Noise):
    def __init__(self, tag=0):
        super().__init__()
        self.tag = tag

    def step(self, action):
        observation, _, *rest = super().step(action)
        return observation, self.tag, *rest

@gin.configurable
def make(env_type=Counter):
    return env_type()
"""
OWN_CONFIG = """
import own_env
Experiment.make_train_env = @own_env.make
own_env.make.env_type = @Tagged
Tagged.tag = 17
"""
HANGING_MODULE = """
import gymnasium
from tests.probes import Faulty

gymnasium.register("Hang-v0", lambda: Faulty("sleep"))
"""
LOOPBACK = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": 0, "RAY_USAGE_STATS_ENABLED": 0}


@pytest.fixture
def own_env(tmp_path):
    (tmp_path / "own_env.py").write_text(OWN_MODULE)
    (tmp_path / "own.gin").write_text(OWN_CONFIG)
    return "--config=own.gin"


def titled(child, title):
    found = []
    for process in child.descendants():
        with suppress(psutil.NoSuchProcess):
            found += [process] * (title in " ".join(process.cmdline()))
    return found


def addresses_in_use(processes):
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            for connection in process.net_connections("inet"):
                address = ipaddress.ip_address((connection.raddr or connection.laddr).ip)
                yield getattr(address, "ipv4_mapped", None) or address


def test_a_local_run_outlives_its_worker_and_its_learner_and_stops_cleanly(
    train, own_env, tmp_path
):
    run, folder = train("run", own_env, "--ray=local", epochs=1e9), RunFolder(tmp_path / "run")

    def latest(key="ray/Workers Replaced"):
        return (metric_rows(folder.path, key) or [{"Epoch": -1, key: 0}])[-1]

    run.wait_for(lambda: latest()["Epoch"] >= 2, seconds=240)
    assert not titled(run, "dashboard/dashboard.py")
    assert all(address.is_loopback for address in addresses_in_use(run.descendants()))
    titled(run, "ray::RayWorker")[0].kill()
    run.wait_for(lambda: latest()["ray/Workers Replaced"] == 1)
    run.wait_for(lambda: "Rollout worker 0 died, and is being replaced" in run.output)

    titled(run, "ray::RayTrainWorker")[0].kill()
    killed_at = latest()["Epoch"]
    run.wait_for(lambda: latest()["Epoch"] > killed_at + 2, seconds=240)
    family = run.descendants()
    run.process.send_signal(signal.SIGTERM)
    assert run.finish(143).count("Resuming from") == 1
    wait_until(lambda: all(map(is_gone, family)))
    assert summary(folder.path)["stopped_by"] == "SIGTERM"
    epochs = [row["Epoch"] for row in metric_rows(folder.path, "time/Frames per Second")]
    assert epochs == sorted(set(epochs)) and max(folder.states_by_epoch()) >= epochs[-1]
    assert (
        max(row["ray/Policy Lag (updates)"] for row in metric_rows(folder.path, "ray/Trajectories"))
        == 4
    )

    trajectories = stored(folder.path)
    assert all((trajectory.rews == 17).all() for trajectory in trajectories)
    assert len(set(map(fingerprint, trajectories))) == len(trajectories)


def test_two_learners_on_two_nodes_need_no_shared_folder(launch, train, own_env, tmp_path):
    nodes = launch(Path(__file__).with_name("two_nodes.py"), tmp_path)
    nodes.wait_for((tmp_path / "cluster.json").exists)
    cluster = json.loads((tmp_path / "cluster.json").read_text())
    settings = ["learners = 2", "learner_cpus = 1.5", "worker_cpus = 0.5", "prefetch = 0"]
    # The nodes cannot see the folder with the env's module, so Ray must bring it.
    settings += [f"runtime_env = {{'env_vars': {{'PYTHONPATH': '{ROOT}'}}}}"]
    flags = [own_env, f"--ray={cluster['address']}", *(f"--bind=RayCluster.{s}" for s in settings)]
    train("run", *flags, variables=LOOPBACK).finish(seconds=300)

    outcome = summary(tmp_path / "run")
    assert (outcome["world_size"], outcome["gradient_steps"]) == (2, 12)
    assert outcome["total_frames"] == 3 * 2 * 4 * 25
    assert {row.get("ray/Policy Lag (updates)", 0) for row in metric_rows(tmp_path / "run")} == {0}
    (elsewhere,) = Path(cluster["session"]).glob("amago_like-*/run")
    first, second = (set(map(fingerprint, stored(run))) for run in (tmp_path / "run", elsewhere))
    assert first and second and not first & second

    ppo = ["--config=ppo", "--bind=RayCluster.prefetch = 1"]
    train("ppo", *flags, *ppo, variables=LOOPBACK, parallel_actors=4).finish(seconds=300)
    staleness = metric_rows(tmp_path / "ppo", "dataset/Mean Staleness")
    assert [row["dataset/Mean Staleness"] for row in staleness] == [0, 1, 1]
    assert summary(tmp_path / "ppo")["world_size"] == 2


def test_a_worker_that_keeps_hanging_ends_the_run(train, tmp_path):
    (tmp_path / "registers.py").write_text(HANGING_MODULE)
    (tmp_path / "hang.gin").write_text("import registers\nExperiment.make_train_env = 'Hang-v0'")
    settings = ["max_restarts = 1", "worker_timeout_seconds = 5"]
    flags = ["--config=hang.gin", "--ray=local", *(f"--bind=RayCluster.{s}" for s in settings)]
    flags += ["--config=popgym"]
    output = train("run", *flags, val_interval=None).finish(1, seconds=300)
    assert "error: Rollout worker 0 gave nothing within" in output and "after 1 restarts" in output


def test_an_error_of_the_first_learner_alone_does_not_leave_the_second_waiting(train, tmp_path):
    (tmp_path / "run" / "ckpts" / "latest" / "policy.pt").mkdir(parents=True)  # cannot be written
    settings = ["learners = 2", "learner_cpus = 0.5", "worker_cpus = 0.5"]
    flags = ["--ray=local", "--resume", *(f"--bind=RayCluster.{s}" for s in settings)]
    assert "policy.pt" in train("run", *flags).finish(1, seconds=300).rpartition("error: ")[2]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--ray=local", "--bind=RayCluster.worker_gpus = 64"], "cannot hold 1 learners"),
        ([f"--ray=127.0.0.1:{free_port()}"], "No Ray cluster answers"),
        (["--ray=lokal"], "must be 'local', 'auto' or HOST:PORT"),
        (["--ray=local", "--actors=2"], "starts every process itself"),
        (["--ray=local", "--env=Nope-v0"], "Cannot make the env 'Nope-v0'"),
    ],
    ids=["too much", "nobody there", "misspelt", "actors too", "unknown env"],
)
def test_what_cannot_work_is_refused_within_a_minute(train, flags, message):
    start, output = time.monotonic(), train("run", *flags, variables=LOOPBACK).finish(2)
    assert message in output and "Traceback" not in output and time.monotonic() - start < 60


@pytest.mark.parametrize("method", ["dreamer", "dagger", "video"])
def test_the_other_methods_run_on_ray(train, tmp_path, method):
    train("run", "--ray=local", *as_flags(METHODS[method])).finish(seconds=300)
    outcome = summary(tmp_path / "run")
    assert outcome["gradient_steps"] > 0 and outcome["score"] is not None
    assert bool(metric_rows(tmp_path / "run", "ray/Trajectories")) == (method != "video")
    assert bool(metric_rows(tmp_path / "run", "dagger/Lessons")) == (method == "dagger")
