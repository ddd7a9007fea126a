"""Each method at a tiny size, for a GPU to record CUDA graphs of."""

import gin
import torch

from amago_like.nets.tstep_encoders import FFTstepEncoder
from tests.methods.presets import DREAMER, PPO
from tests.probes import Noise
from tests.support import ACTION_SPACES

RECORDING, EAGER = ("Speedups.cuda_graphs = True",), ("Speedups.cuda_graphs = False",)
QUIET = (
    "Experiment.log_interval = 1000",
    "Experiment.val_interval = None",
    "InputRescale.batches = 2",
)
AUTO = ("Experiment.agent_type = @AutoAgent", "Experiment.optimizer_type = 'muon'")
METHODS = {"actor-critic": (), "ppo": PPO, "dreamer": (*DREAMER, "DreamerAgent.horizon = 2")}
BOX = ("Experiment.make_train_env = @continuous",)


@gin.configurable
def continuous():
    return Noise(action_space=ACTION_SPACES["box"])


def encoder(name):
    return (f"Experiment.traj_encoder_type = @{name}TrajEncoder",)


def shake(agent, seed=0):
    generator = torch.Generator().manual_seed(seed)
    for weight in agent.trainable_params:
        weight.data += 0.1 * torch.randn(weight.shape, generator=generator).to(weight.device)


class Undeclared(FFTstepEncoder):
    def inner_forward(self, *args, **kwargs):
        return super().inner_forward(*args, **kwargs)


class ReadsOnTheHost(Undeclared):
    pure = fixed_shapes = True

    def inner_forward(self, obs, rl2s, *args, **kwargs):
        return super().inner_forward(obs, rl2s, *args, **kwargs) * rl2s.abs().mean().item()
