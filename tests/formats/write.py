"""Writes a small run of each method, as this version stores it: python -m tests.formats.write NAME

Add a new folder whenever a format changes. Never rewrite one that a release has shipped.
"""

import contextlib
import json
import os
import shutil
import sys
from pathlib import Path

import gin
import numpy as np
import torch

from amago_like import Experiment, export_policy, load_config, load_policy
from amago_like.loading import TrajectoryWriter, read_trajectories
from amago_like.trajectory import Trajectory, build_rl2s
from tests.methods.presets import METHODS
from tests.probes import Corridor, Noise, Slider
from tests.support import TINY, random_trajectory

ENVS = {"dagger": Corridor, "video": Slider}
SMALLEST = (
    *("FFTstepEncoder.d_hidden = 4", "FFTstepEncoder.d_output = 4", "Actor.d_hidden = 4"),
    *("TformerTrajEncoder.d_model = 8", "TformerTrajEncoder.d_ff = 4", "NCritics.d_hidden = 4"),
    *("GRUTrajEncoder.d_hidden = 4", "GRUTrajEncoder.d_output = 4", "PPOAgent.value_width = 4"),
    *("DreamerSize.memory = 8", "DreamerSize.units = 8", "DreamerAgent.bins = 5"),
    *("DiffusionPlanner.d_model = 8", "FramePredictor.d_model = 8", "FramePredictor.d_ff = 4"),
    *("RecordedClips.episodes = 3", "Experiment.epochs = 2", "Experiment.keep_checkpoints = 1"),
    *("Experiment.log_interval = 100", "Experiment.learning_rate = 0.1"),
    "Experiment.callbacks = [@EMA(), @CheckpointEvaluation()]",
)


def sample_trajectories():
    facts = {"terminated": False, "truncated": True, "start_time": 7, "weights_version": 3}
    return [random_trajectory(2), random_trajectory(3, extras={"x": np.arange(3.0)}, **facts)]


def sample_frames():
    """They take several blocks of a compressed file, and their actions are stored as indices."""
    episodes = []
    for length in (9, 4):
        camera, steps = np.zeros((length + 1, 96, 96, 3), np.uint8), np.arange(length + 1)
        camera[steps, steps, 2 * steps] = 200 + length
        rl2s = build_rl2s(steps[1:] / 2, np.eye(100, dtype=np.float32)[7 * steps[1:]])
        episodes.append(Trajectory({"camera": camera, "step": steps}, rl2s, truncated=True))
    return episodes


def behaviour(place, method):
    """The first actions in one episode, and a sum over the weights."""
    policy, env, actions = load_policy(place), ENVS.get(method, Noise)(), []
    (observation, _), reward = env.reset(seed=0), 0
    for _ in range(2):
        torch.manual_seed(0)
        actions.append(np.ravel(action := policy.act(observation, reward)).tolist())
        observation, reward, *_ = env.step(action)
    weights = sum(parameter.abs().sum().item() for parameter in policy.agent.parameters())
    return {"actions": actions, "weights": weights}


def write():
    expected = {}
    for method, bindings in METHODS.items():
        gin.clear_config()
        load_config(TINY, bindings=[*bindings, *SMALLEST])
        with Experiment(ckpt_base_dir=".", run_name=method, seed=0, verbose=False) as run:
            run.learn()
        shutil.rmtree(run.folder.best)
        export_policy(method, f"{method}/export")
        expected[method] = behaviour(method, method) | {"trajectories": 0}
        with contextlib.suppress(FileNotFoundError):
            expected[method]["trajectories"] = len(read_trajectories(f"{method}/buffer/fifo"))
    Path("expected.json").write_text(json.dumps(expected) + "\n")
    for form in ("traj", "npz", "npz-compressed"):
        for trajectory in sample_trajectories():
            with TrajectoryWriter(f"trajectories/{form}", form) as writer:
                writer.write([trajectory])
    with TrajectoryWriter("trajectories/frames") as writer:
        writer.write(sample_frames())


if __name__ == "__main__":
    (folder := Path(__file__).with_name(sys.argv[1])).mkdir()
    os.chdir(folder)
    write()
