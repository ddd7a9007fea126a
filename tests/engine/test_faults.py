"""Real processes that are signalled, killed, or run out of disk."""

import os
import resource
import signal
import subprocess
import sys
import time

import psutil
import pytest
import torch

from amago_like import load_policy
from amago_like.engine.checkpoints.weights import read_weights
from amago_like.loading import read_trajectories
from tests.support import (
    CHILD_ENVIRONMENT,
    ROOT,
    TINY,
    is_gone,
    metric_rows,
    stored,
    summary,
    train_arguments,
    wait_until,
)


def training(run):
    return lambda: metric_rows(run, "time/update (seconds)")


def test_sigterm_to_the_whole_group_saves_and_a_new_process_carries_on(train, tmp_path):
    run, settings = (
        tmp_path / "run",
        {"env_mode": "'async'", "dloader_workers": 1, "ckpt_interval": 1000},
    )
    first = train(run, epochs=10**6, **settings)
    first.wait_for(training(run))
    assert "Another process is training" in train(run, "--resume").finish(status=2)
    family = first.descendants()
    os.killpg(first.process.pid, signal.SIGTERM)
    assert "Traceback" not in first.finish(status=143)
    assert family and all(map(is_gone, family))

    stopped, policy = summary(run), load_policy(run)
    train(run, "--resume", epochs=0, **settings).finish()
    restored = load_policy(run)
    observations = torch.rand(20, 4).numpy()
    assert [policy.act(o) for o in observations] == [restored.act(o) for o in observations]
    assert summary(run)["gradient_steps"] == stopped["gradient_steps"] > 0
    assert summary(run)["total_frames"] == stopped["total_frames"]


def test_workers_do_not_outlive_a_killed_trainer_even_in_mid_step(train, tmp_path):
    run = tmp_path / "run"
    child = train(
        run,
        "--config=popgym",
        "--bind",
        "Faulty.fault = 'sleep'",
        make_train_env="@Faulty",
        env_mode="'async'",
        val_interval=None,
    )
    child.wait_for((run / "ckpts/config.txt").exists)
    family = child.descendants()
    child.process.kill()
    wait_until(lambda: all(map(is_gone, family)), 10)
    assert family


@pytest.mark.skipif(not hasattr(psutil.Process, "rlimit"), reason="needs prlimit")
def test_a_full_disk_stops_the_run_with_the_last_checkpoint_whole(train, tmp_path):
    run = tmp_path / "run"
    child = train(run, epochs=10**6, log_interval=10**6)
    child.wait_for(lambda: len(metric_rows(run, "time/update (seconds)")) > 1)
    # The kernel now fails any write past 40 kB part-way, as it does when a disk fills.
    psutil.Process(child.process.pid).rlimit(resource.RLIMIT_FSIZE, (40_000, 40_000))
    output = child.finish(status=1)
    assert "error: Cannot write" in output and "Traceback" not in output
    assert stored(run) and not [path for path in run.rglob("*.partial") if path.is_file()]
    output = train(run, "--resume", epochs=1).finish()
    assert "Resuming" in output and "Falling back" not in output


WRITER = """
import itertools, sys, torch
from pathlib import Path
from amago_like.engine.checkpoints.weights import write_weights
from amago_like.loading import TrajectoryWriter
from tests.support import random_trajectory

folder, layer = Path(sys.argv[1]), torch.nn.Linear(1000, 1000)
trajectory = random_trajectory(20_000)
writers = [TrajectoryWriter(folder / "fifo", name, flush_seconds=0) for name in ("traj", "npz")]
for number in range(400):
    torch.nn.init.constant_(layer.weight, number)
    write_weights(folder / "policy.pt", layer, updates=number)
    writers[number % 2].write([trajectory])
"""


def test_a_reader_never_sees_part_of_a_file(launch, tmp_path):
    writer, versions = launch("-c", WRITER, tmp_path), set()

    def read_everything():
        state, facts = read_weights(tmp_path / "policy.pt")
        assert (state["weight"] == facts["updates"]).all()
        versions.add(facts["updates"])
        for path in (tmp_path / "fifo").glob("[!.]*"):
            assert list(map(len, read_trajectories(path))) == [20_000]
            path.unlink()

    writer.wait_for((tmp_path / "fifo").exists)
    deadline = time.monotonic() + 60
    while len(versions) < 10 and time.monotonic() < deadline:
        read_everything()
    writer.wait_for(lambda: any(tmp_path.rglob("*.partial")))
    writer.process.kill()
    writer.finish(status=None)
    read_everything()
    assert len(versions) >= 10


@pytest.mark.extras
def test_a_short_chaos_run(launch, tmp_path):
    arguments = ("--faults", 24, "--folder", tmp_path / "chaos")
    output = launch(ROOT / "benchmarks/chaos.py", *arguments).finish(seconds=280)
    assert "24 faults, every resume worked" in output


def test_ctrl_c_saves_even_when_the_reader_of_the_output_has_gone(tmp_path):
    run = tmp_path / "run"
    arguments = train_arguments(run, epochs=10**6, ckpt_interval=10**6)
    command = [sys.executable, "-m", "amago_like", "train", *arguments]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen(command, env=CHILD_ENVIRONMENT, **pipes) as child:
        try:
            wait_until(training(run))
            child.stdout.close()
            child.send_signal(signal.SIGINT)
            assert child.wait(60) == 130
        finally:
            child.kill()
    assert summary(run)["stopped_by"] == "SIGINT"


@pytest.mark.extras
def test_an_error_in_training_ends_a_script_that_has_loader_workers(launch, tmp_path):
    program = f"""
import amago_like
class Broken(amago_like.Experiment):
    def compute_loss(self, batch, log_step):
        raise MemoryError
amago_like.load_config({str(TINY)!r})
Broken(dloader_workers=1).learn()
"""
    assert "MemoryError" in launch("-c", program).finish(status=1, seconds=60)


@pytest.mark.parametrize("helper", ["dloader_workers=1", "env_mode='async'"])
def test_a_helper_outlives_a_signal_that_comes_as_it_starts(launch, tmp_path, helper):
    script = tmp_path / "early.py"
    script.write_text(
        "import os, signal, amago_like\n"
        "os.register_at_fork(after_in_child=lambda: os.kill(os.getpid(), signal.SIGTERM))\n"
        f"amago_like.load_config({str(TINY)!r})\n"
        f"with amago_like.Experiment(epochs=1, {helper}) as run:\n"
        "    run.learn()\n"
    )
    launch(script, fork=True).finish()
