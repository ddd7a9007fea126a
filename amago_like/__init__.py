"""A trainer for reinforcement learning agents that need memory."""
