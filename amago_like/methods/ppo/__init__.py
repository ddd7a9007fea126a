"""Recurrent PPO (Schulman et al., 2017), as MineStudio runs it (Cai et al., 2024)."""

from amago_like.methods.ppo.agent import PPOAgent
from amago_like.methods.ppo.dataset import FragmentDataset

__all__ = ["FragmentDataset", "PPOAgent"]
