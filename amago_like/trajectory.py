"""The in-memory trajectory. Time alignment is defined here and nowhere else."""

from dataclasses import dataclass, field

import numpy as np

from amago_like.spaces import Arrays

__all__ = ["Trajectory"]


def build_rl2s(rews: np.ndarray, actions: np.ndarray, first: np.ndarray | float = 0) -> np.ndarray:
    """Return the (n+1, 1+A) policy inputs for n rewards and (n, A) actions. Row 0 is `first`."""
    rl2s = np.empty((len(actions) + 1, 1 + actions.shape[1]), np.float32)
    rl2s[0] = first
    rl2s[1:, 0] = rews.reshape(-1)
    rl2s[1:, 1:] = actions
    return rl2s


@dataclass(slots=True)
class Trajectory:
    """n consecutive transitions of one episode, as n+1 timesteps.

    Timestep t holds what the policy knew when it chose action t: the observation, and in
    `rl2s[t]` the reward and then the action that *led to* it. So action t and its reward are
    in `rl2s[t + 1]`. The last timestep is the true final observation, never the next episode's
    first. `rl2s[0]` is zero unless the trajectory starts in mid-episode.

    Attributes:
        obs: (n+1, ...) for each key.
        rl2s: (n+1, 1+A) float32, with actions in stored form.
        terminated: The last observation is terminal, so nothing is bootstrapped from it.
        truncated: The episode ended there for another reason. If neither is set, it went on.
        start_time: Steps between the episode's reset and timestep 0.
        weights_version: Updates behind the weights that chose action 0; -1 if unknown.
        extras: (n, ...) for each key: what the agent attached to each action.
        notes: Arrays about the whole trajectory, such as the memory that it began with. Their
            first axis has any length above 0.
        env_index: The row of the env pool that recorded it, or -1. It is not saved.
    """

    obs: Arrays
    rl2s: np.ndarray
    terminated: bool = False
    truncated: bool = False
    start_time: int = 0
    env_name: str = ""
    weights_version: int = -1
    extras: Arrays = field(default_factory=dict)
    notes: Arrays = field(default_factory=dict)
    env_index: int = -1

    def __post_init__(self) -> None:
        timesteps = len(self.rl2s)
        if self.rl2s.ndim != 2 or timesteps < 2:
            raise ValueError(f"rl2s must be (n+1, 1+A) with n >= 1, not {self.rl2s.shape}.")
        for arrays, rows in ((self.obs, timesteps), (self.extras, timesteps - 1)):
            for key, array in arrays.items():
                if len(array) != rows:
                    raise ValueError(
                        f"'{key}' has {len(array)} rows, but {len(self)} transitions need {rows}."
                    )

    def __len__(self) -> int:
        return len(self.rl2s) - 1

    @property
    def actions(self) -> np.ndarray:
        """The (n, A) actions, in stored form."""
        return self.rl2s[1:, 1:]

    @property
    def rews(self) -> np.ndarray:
        """The (n, 1) rewards."""
        return self.rl2s[1:, :1]

    @property
    def dones(self) -> np.ndarray:
        """The (n, 1) flags of the transitions that lead to a terminal observation."""
        dones = np.zeros((len(self), 1), bool)
        dones[-1] = self.terminated
        return dones

    @property
    def time_idxs(self) -> np.ndarray:
        """The (n+1, 1) numbers of steps since the reset of the episode."""
        return np.arange(self.start_time, self.start_time + len(self.rl2s), dtype=np.int64)[:, None]
