"""A relabeler that shapes rewards at sampling time. Files and scores keep the real ones.

python examples/custom_relabeler.py

For hindsight goal relabeling, use the library's own `hindsight.InstructionRelabeler`.
"""

import sys

import gin
import numpy as np

import amago_like
from amago_like.hindsight import Relabeler


@gin.configurable
class StayCentred(Relabeler):
    """Penalises CartPole's distance from the middle of the track."""

    def __init__(self, price=0.5):
        self.price = price

    def relabel(self, traj):
        traj.rews -= self.price * np.abs(traj.obs["observation"][1:, :1])
        traj.rl2s[1:, :1] = traj.rews  # the policy's input holds each reward too
        return traj


if __name__ == "__main__":
    # While acting, the policy would see unshaped rewards, so it is shown none.
    settings = ["DiskTrajDataset.relabeler = @StayCentred()", "FFTstepEncoder.hide_rewards = True"]
    amago_like.load_config("popgym", "cartpole", bindings=[*settings, *sys.argv[1:]])
    with amago_like.Experiment(target_score=475) as experiment:
        experiment.learn()
