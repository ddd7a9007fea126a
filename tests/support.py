"""Builders and readers that several test modules share."""

import json
import os
import socket
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import psutil
import torch
from gymnasium import spaces

from amago_like import Agent, load_config
from amago_like.agent.blueprint import Blueprint
from amago_like.hindsight import FrozenTraj, Trajectory
from amago_like.loading import RLData, RLData_pad_collate, read_trajectories
from amago_like.nets.traj_encoders import TformerTrajEncoder
from amago_like.nets.tstep_encoders import FFTstepEncoder
from amago_like.spaces import action_codec
from amago_like.trajectory import build_rl2s
from tests.forked import ForkedScript

ROOT = Path(__file__).parent.parent
TINY = ROOT / "tests" / "tiny.gin"
CHILD_ENVIRONMENT = os.environ | {
    "PYTHONPATH": os.pathsep.join([str(ROOT), *filter(None, [os.environ.get("PYTHONPATH")])]),
    "WANDB_MODE": "offline",
    "WANDB_ERROR_REPORTING": "false",
    "OMP_NUM_THREADS": "1",
    "GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0",
}
ACTION_SPACES = {
    "discrete": spaces.Discrete(3),
    "box": spaces.Box(-1, 1, (2,), np.float32),
    "multidiscrete": spaces.MultiDiscrete([3, 2]),
    "multibinary": spaces.MultiBinary(2),
    "dict": spaces.Dict(
        a=spaces.Discrete(3), b=spaces.Tuple([spaces.Box(-1, 1, (2,)), spaces.MultiBinary(2)])
    ),
}


def make_agent(actions="discrete", encoder=TformerTrajEncoder, agent=Agent, bindings=()):
    load_config(TINY, bindings=bindings)
    torch.manual_seed(0)
    observations = spaces.Box(-1, 1, (4,), np.float32)
    return Blueprint(
        observations, ACTION_SPACES[actions], agent, FFTstepEncoder, encoder, 8
    ).build()


def random_trajectory(length, actions="discrete", seed=0, **fields):
    rng, codec = np.random.default_rng(seed), action_codec(ACTION_SPACES[actions])
    chosen = codec.perturb(np.zeros((length, codec.width), codec.dtype), np.ones(length), rng)
    return Trajectory(
        {"observation": rng.normal(size=(length + 1, 4)).astype(np.float32)},
        build_rl2s(rng.normal(size=length), codec.to_stored(chosen)),
        **{"terminated": True, "env_name": "Noise"} | fields,
    )


def collate(trajectories):
    return RLData_pad_collate([RLData.from_frozen(FrozenTraj.copy_of(t)) for t in trajectories])


def random_batch(lengths, actions="discrete"):
    """A row depends only on its length, so batches can be split and joined."""
    return collate([random_trajectory(length, actions, seed=length) for length in lengths])


def stored(run_dir):
    return read_trajectories(Path(run_dir, "buffer", "fifo"))


def fingerprint(trajectory):
    arrays = [trajectory.rl2s, *(trajectory.obs[key] for key in sorted(trajectory.obs))]
    ends = (trajectory.terminated, trajectory.truncated, trajectory.start_time)
    return (*ends, *(array.tobytes() for array in arrays))


def same_weights(first, second):
    return first.keys() == second.keys() and all(torch.equal(first[k], second[k]) for k in first)


def metric_rows(run_dir, key=None, file="metrics.jsonl"):
    path = Path(run_dir, file)
    lines = path.read_text().split("\n")[:-1] if path.exists() else []
    return [row for row in map(json.loads, lines) if key is None or key in row]


def summary(run_dir):
    return json.loads(Path(run_dir, "summary.json").read_text())


def train_arguments(run_dir, *flags, **settings):
    binds = [f"--bind=Experiment.{name} = {value}" for name, value in settings.items()]
    return ["--config", str(TINY), "--run-dir", str(run_dir), *map(str, flags), *binds]


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def two_ranks():
    port = free_port()
    return [rank_environment(rank, 2, port) for rank in range(2)]


def rank_environment(rank, count, port):
    names = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": count, "LOCAL_WORLD_SIZE": count}
    return {**names, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}


class Child:
    """A real Python process in a process group of its own, with its output kept in a file."""

    def __init__(self, log, *arguments, cwd=None, fork=False, **variables):
        self.log, arguments, cwd = log, list(map(str, arguments)), cwd or log.parent
        env = CHILD_ENVIRONMENT | {name: str(value) for name, value in variables.items()}
        with open(log, "w") as output:
            if fork:
                self.process = ForkedScript(arguments, env, cwd, log)
                return
            self.process = subprocess.Popen(
                [sys.executable, *arguments],
                env=env,
                cwd=cwd,
                stdout=output,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )

    @property
    def output(self):
        return self.log.read_text()

    def finish(self, status=0, seconds=150):
        self.process.wait(seconds)
        assert status is None or self.process.returncode == status, self.output
        return self.output

    def wait_for(self, condition, seconds=120):
        def holds():  # it may hold only for a moment, so it is not asked again
            has_ended, met = self.process.poll() is not None, condition()
            assert met or not has_ended, self.output
            return met

        wait_until(holds, seconds)

    def descendants(self):
        return psutil.Process(self.process.pid).children(recursive=True)


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.02)


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
