"""A trained agent on its own: no env, dataset, Accelerator or gin file is needed."""

from pathlib import Path
from typing import Any

import numpy as np
import torch

from amago_like.agent.blueprint import Blueprint
from amago_like.engine.run_folder import RunFolder
from amago_like.engine.weights import load_weights, read_weights
from amago_like.errors import ConfigError
from amago_like.files import PathLike
from amago_like.spaces import ACTION_MASK, Arrays, ObservationCodec, action_codec

__all__ = ["Policy", "load_policy"]

_LARGEST_REWARD = float(np.finfo(np.float32).max)


class Policy:
    """Acts in one env, and keeps the memory of the episode in progress.

    Call `act` at every frame. A policy trained with `action_repeat` holds its actions itself.
    """

    def __init__(self, blueprint: Blueprint, device: torch.device, sample: bool) -> None:
        with torch.random.fork_rng(devices=[]):  # loading must not move the caller's generator
            self.agent = blueprint.build().to(device).eval()
        self.observation_space = blueprint.observation_space
        self.action_space = blueprint.action_space
        self.sample, self._device, self._repeat = sample, device, blueprint.action_repeat
        self._observations = ObservationCodec(self.observation_space)
        self._actions = action_codec(self.action_space)
        self.reset()

    def reset(self) -> None:
        """Forget the episode. Call it whenever the env is reset."""
        self._hidden_state = self.agent.init_hidden_state(1, self._device)
        self._rl2 = np.zeros((1, 1 + self._actions.size), np.float32)
        self._action: np.ndarray = np.zeros(0)
        self._frames = 0

    @torch.no_grad()
    def act(self, observation: Any, reward: float = 0.0, action_mask: Any = None) -> Any:
        """The action for `env.step`. `reward` is the last step's, and 0 after a reset.

        `action_mask` is for a policy that was trained with `AMAGOEnv.mask_key`.
        """
        if action_mask is not None:
            leaves = observation if isinstance(observation, dict) else {"observation": observation}
            observation = leaves | {ACTION_MASK: action_mask}
        obs = self._observations.encode(observation)
        if found := self._observations.find_invalid(obs):
            raise ValueError(f"Cannot act on {found[1]}.")
        if not abs(float(self._rl2[0, 0]) + reward) <= _LARGEST_REWARD:  # NaN fails this too
            raise ValueError(f"Cannot act on a reward of {reward}.")
        self._rl2[:, 0] += reward
        if self._frames % self._repeat == 0:
            self._choose(obs)
        self._frames += 1
        return self._actions.to_env_list(self._action)[0]

    def _choose(self, obs: Arrays) -> None:
        def as_step(array: np.ndarray) -> torch.Tensor:
            return torch.tensor(array[:, None], device=self._device)

        chosen, self._hidden_state = self.agent.get_actions(
            obs={key: as_step(array) for key, array in obs.items()},
            rl2s=as_step(self._rl2),
            time_idxs=as_step(np.array([[self._frames // self._repeat]])),
            hidden_state=self._hidden_state,
            sample=self.sample,
        )
        self._action = chosen.cpu().numpy().reshape(1, -1).astype(self._actions.dtype)
        self._rl2[:, 0], self._rl2[:, 1:] = 0, self._actions.to_stored(self._action)


def load_policy(
    run: PathLike,
    checkpoint: int | str = "latest",
    device: str | torch.device = "cpu",
    sample: bool = False,
) -> Policy:
    """Open a run folder. Import the modules of your own encoders or agents first.

    Args:
        checkpoint: "latest", "best" (by validation), or a saved epoch.
        sample: Draw actions from the policy, instead of taking the most likely.
    """
    folder = RunFolder(run)
    path: Path | None
    if checkpoint == "latest":
        path = folder.newest_weights()
    elif checkpoint == "best":
        path = folder.best / "policy.pt"
    elif isinstance(checkpoint, int):
        path = folder.weights_of(checkpoint)
    else:
        raise ConfigError(
            f"checkpoint is {checkpoint!r}, but must be 'latest', 'best' or an epoch."
        )
    if path is None or not (path.exists() and folder.blueprint.exists()):
        raise ConfigError(f"{folder.path} is not a run folder with a saved policy ({checkpoint}).")
    policy = Policy(Blueprint.read(folder.blueprint), torch.device(device), sample)
    load_weights(policy.agent, read_weights(path)[0], path)
    return policy
