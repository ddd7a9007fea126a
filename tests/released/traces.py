"""Seeded loss traces of each method: python -m tests.released.traces NAME

It writes them into a new folder. A release's traces are never written again.
"""

import contextlib
import json
import sys
import tempfile
from pathlib import Path

import gin
import torch
from gymnasium import spaces

from amago_like import Experiment, load_config
from tests.methods.presets import METHODS
from tests.support import TINY

TRACED = METHODS | {
    "actor-critic, continuous": ("Agent.n_step = 2", "Experiment.batches_per_update = 2"),
    "actor-critic, recipe": ("Experiment.batch_size = None", "Experiment.batch_timesteps = 40"),
    "actor-critic, windows": ("Noise.longest = 30", "Experiment.padded_sampling = 'both'"),
    "actor-critic, mamba": ("Experiment.traj_encoder_type = @MambaTrajEncoder",),
    "multitask": ("Experiment.agent_type = @MultiTaskAgent", "Agent.fbc_filter_func = @exp_filter"),
    "ppo, transformer": (*METHODS["ppo"], "Experiment.traj_encoder_type = @TformerTrajEncoder"),
    "ppo, continuous, kl": (*METHODS["ppo"], "PPOAgent.kl_coeff = 0.5"),
    "dreamer, continuous": (*METHODS["dreamer"], "Experiment.train_ratio = 1"),
    "dagger, cloning": (*METHODS["dagger"], "Experiment.agent_type = @CloningAgent"),
}


@contextlib.contextmanager
def tiny_experiment(*configs, bindings=()):
    gin.clear_config()
    load_config(*configs, TINY, bindings=bindings)
    with (
        tempfile.TemporaryDirectory() as folder,
        Experiment(ckpt_base_dir=folder, seed=0, verbose=False) as run,
    ):
        yield run


def trace(case):
    """The loss of each batch, and the counters, of a seeded run of three epochs."""
    torch.set_num_threads(1)
    with tiny_experiment(*["popgym"] * case.endswith("recipe"), bindings=TRACED[case]) as run:
        if "continuous" in case:
            gin.bind_parameter("Noise.action_space", spaces.Box(-1, 1, (2,)))
        run.start()
        if case.startswith("dreamer"):  # at first, its outer bins of 5e8 would magnify rounding
            bins = run.policy.two_hot.bins
            bins.copy_(torch.linspace(-4, 4, len(bins)))
        rows = list(run.learn())
    keys = ("train-update/Loss", "train-rollout/Average Total Return (Across All Env Names)")
    counters = {name: run.outcome[name] for name in ("total_frames", "gradient_steps")}
    return {key: [row[key] for row in rows if key in row] for key in keys} | counters


def random_draws():
    """Traces can agree only where torch's generator gives the same numbers."""
    generator = torch.Generator().manual_seed(0)
    kinds = ("uniform_", "normal_", "exponential_", "bernoulli_")
    return [getattr(torch.empty(64), kind)(generator=generator).sum().item() for kind in kinds]


if __name__ == "__main__":
    (folder := Path(__file__).with_name(sys.argv[1])).mkdir()
    traces = {case: trace(case) for case in TRACED}
    content = json.dumps({"random draws": random_draws(), "traces": traces}, indent=1)
    (folder / "traces.json").write_text(content + "\n")
