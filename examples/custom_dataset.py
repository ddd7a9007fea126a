"""Offline to online: your own dataset of demonstrations, mixed with a growing replay buffer.

python examples/custom_dataset.py --run_name pole --buffer_dir runs --no_log
"""

import random
from argparse import ArgumentParser

import gymnasium as gym
import numpy as np
import torch

from amago_like import cli_utils
from amago_like.loading import DiskTrajDataset, MixtureOfDatasets, RLData, RLDataset


def demonstrate(seed):
    """One CartPole episode by a controller that pushes the way the pole is falling."""
    env, steps, done = gym.make("CartPole-v1"), [], False
    observations = [env.reset(seed=seed)[0]]
    while not done:
        action = int(observations[-1][2] + observations[-1][3] > 0)
        observation, reward, terminated, truncated, _ = env.step(action)
        observations.append(observation)
        steps.append((action, reward, terminated))
        done = terminated or truncated
    return torch.from_numpy(np.stack(observations)), *map(torch.tensor, zip(*steps, strict=True))


class Demonstrations(RLDataset):
    def __init__(self, episodes):
        super().__init__()
        self.episodes = [demonstrate(seed) for seed in range(episodes)]

    @property
    def save_new_trajs_to(self):
        return None

    def get_description(self):
        return f"{len(self.episodes)} demonstrations"

    def sample_random_trajectory(self):
        observations, actions, rewards, terminated = random.choice(self.episodes)
        return RLData(
            obs={"observation": observations},
            actions=torch.eye(2)[actions],
            rews=rewards[:, None],
            dones=terminated[:, None],
            time_idxs=torch.arange(len(observations))[:, None],
        )


if __name__ == "__main__":
    args = cli_utils.add_common_cli(ArgumentParser()).parse_args()
    config = {}
    types = {
        "tstep_encoder_type": cli_utils.switch_tstep_encoder(config, "ff", d_hidden=128),
        "traj_encoder_type": cli_utils.switch_traj_encoder(
            config, args.traj_encoder, args.memory_size, args.memory_layers
        ),
        "agent_type": cli_utils.switch_agent(
            config, args.agent_type, online_coeff=0, offline_coeff=1
        ),
    }
    cli_utils.use_config(config, args.configs)

    online = DiskTrajDataset(args.buffer_dir, args.run_name, args.dset_max_size)
    dataset = MixtureOfDatasets([Demonstrations(20), online], [0.8, 0.2], smooth_sudden_starts=50)
    with cli_utils.create_experiment_from_cli(
        args,
        make_train_env="CartPole-v1",
        make_val_env="CartPole-v1",
        max_seq_len=32,
        group_name=args.run_name,
        run_name=args.run_name,
        dataset=dataset,
        start_collecting_at_epoch=args.epochs // 2,
        **types,
    ) as experiment:
        experiment.learn()
