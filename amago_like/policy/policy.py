"""Runs a trained agent on its own, with no env, dataset, Accelerator or gin file."""

from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from gymnasium import spaces
from numpy.typing import ArrayLike

from amago_like.agent.blueprint import Blueprint, blaming
from amago_like.contract import StepInput
from amago_like.engine.checkpoints.weights import load_weights, read_weights, write_export
from amago_like.engine.run.folder import RunFolder
from amago_like.envs.games import SEAT
from amago_like.errors import ConfigError, EnvError
from amago_like.nets.layers.deferred import deferring_modules
from amago_like.policy.onnx_graph import write_onnx
from amago_like.settings import gin_state
from amago_like.settings.checks import Size, checked
from amago_like.spaces import ACTION_MASK, Arrays, ObservationCodec, action_codec
from amago_like.spaces.masks import MaskReader, row_of
from amago_like.system.files import PathLike, require_writable

__all__ = ["Policy", "export_policy", "load_policy"]

_LARGEST_REWARD = float(np.finfo(np.float32).max)


class Policy:
    """Acts in one env or a batch of them, and keeps the recurrent state of each episode.

    Call `act` at every frame. A policy trained with `action_repeat` holds its actions itself.
    `load_policy` makes one.

    Attributes:
        agent: The network.
        observation_space, action_space: The spaces of one env.
        action_labels: If the logged actions were words, the word of each choice, in order. A
            MultiDiscrete action has such a list, or None, for each entry.
        observation_labels: The words, in order, of each observation that was logged as words.
        seats: If it was trained in a game, the agents that it plays.
    """

    def __init__(
        self, blueprint: Blueprint, device: torch.device, sample: bool, num_envs: int | None
    ) -> None:
        if num_envs is not None and blueprint.action_repeat > 1:
            raise ConfigError(
                "A policy with action_repeat cannot act in a batch, whose episodes begin at "
                "different frames. Load one for each env."
            )
        with torch.random.fork_rng(devices=[]):  # loading must not move the caller's generator
            self.agent = blueprint.build().to(device).eval()
        self.observation_space = blueprint.observation_space
        self.action_space = blueprint.action_space
        self.action_labels = blueprint.labels.action_labels
        self.observation_labels = blueprint.labels.observations
        self.seats = blueprint.labels.seats
        self._places = np.zeros((), np.int64)  # of the seats that it is playing
        self.sample, self.num_envs = sample, num_envs
        self._blueprint, self._device, self._rows = blueprint, device, num_envs or 1
        self._observations = ObservationCodec(self.observation_space)
        self._actions = action_codec(self.action_space)
        self._masked = self._actions.is_masked_in(self._observations.space)
        self._masks, self._deferring = MaskReader(self._actions), deferring_modules(self.agent)
        self._rng = np.random.default_rng(0)
        # If the observations are the columns of a table, `act` also takes a row of it.
        space = self.observation_space
        leaves = dict(space) if isinstance(space, spaces.Dict) else {}
        is_table = all(leaf.shape in ((), (1,)) for leaf in leaves.values())
        self._columns = list(leaves) if is_table else []
        self._action = np.zeros((self._rows, self._actions.width), self._actions.dtype)
        self.reset()

    def reset(self, dones: ArrayLike | None = None) -> None:
        """Reset the state of all envs, or of those that `dones` marks in a batch.

        Call it before acting on the first observation of an episode.
        """
        if dones is None:
            self._state = self.agent.init_hidden_state(self._rows, self._device)
            self._rl2 = np.zeros((self._rows, 1 + self._actions.size), np.float32)
            self._frames = np.zeros(self._rows, np.int64)
            self._to_reset = np.zeros(self._rows, bool)
            return
        ended = self._for_each_env("dones", dones).astype(bool)
        self._to_reset |= ended & (self._frames > 0)  # a state that is still fresh needs none
        self._rl2[ended] = self._frames[ended] = 0

    def _for_each_env(self, name: str, values: ArrayLike) -> np.ndarray:
        array = np.asarray(values, np.float64)
        if array.ndim and array.size != self._rows:
            raise ValueError(f"{name} has {array.size} entries, for {self._rows} envs.")
        return np.broadcast_to(array.reshape(-1), self._rows)

    @torch.no_grad()
    def act(
        self, observation: Any, reward: ArrayLike = 0.0, action_mask: Any = None, seat: Any = None
    ) -> Any:
        """Return the action for `env.step`. In a batch, all values are as a vector env has them.

        Args:
            reward: The last step's reward. It is ignored at an episode's first step.
            action_mask: What `info["action_mask"]`, `action_masks()` or `AMAGOEnv.mask_key` gives,
                in any form that training takes. One in the observation "action_mask" need not be
                passed.
            seat: In a game, the agent that is to move. Load one policy for each seat that it plays,
                since each has its own memory.
        """
        if self.seats:
            observation = self._with_seat(observation, seat)
        if isinstance(observation, np.ndarray | list) and self._columns and self.num_envs is None:
            observation = dict(zip(self._columns, observation, strict=True))
        if self._masked:
            observation = self._with_mask(observation, action_mask)
        obs = self._observations.encode(observation, self.num_envs)
        invalid = self._observations.find_invalid(obs)
        if invalid:
            raise ValueError(f"Cannot act on {invalid[1]}.")
        # Rewards add up over the frames for which an action is repeated.
        rewards = self._rl2[:, 0] + self._for_each_env("reward", reward)
        if not (abs(rewards) <= _LARGEST_REWARD).all():  # NaN fails this too
            raise ValueError(f"Cannot act on a reward of {reward!s}.")
        self._rl2[:, 0] = np.where(self._frames > 0, rewards, 0)
        if self._frames[0] % self._blueprint.action_repeat == 0:
            self._choose(obs)
        if action_mask is not None and not self._masked and self._actions.mask_size:
            self._replace_illegal_actions(action_mask)
        self._frames += 1
        if self.num_envs is None:
            return self._actions.to_env_list(self._action)[0]
        return self._actions.to_env(self._action)

    def _with_seat(self, observation: Any, seat: Any) -> dict[str, Any]:
        leaves = observation if isinstance(observation, dict) else {"observation": observation}
        names = np.asarray(self.seats[0] if seat is None and len(self.seats) == 1 else seat, str)
        if not np.isin(names, self.seats).all():
            raise EnvError(f"This policy plays a game. Pass it seat=, one of {self.seats}.")
        places = np.argmax(names[..., None] == self.seats, axis=-1)
        if ((places != self._places) & (self._frames > 0)).any():
            raise EnvError(
                "A Policy remembers one seat's game. Load one for each, or call reset()."
            )
        self._places = places
        return leaves | {SEAT: places} if len(self.seats) > 1 else leaves

    def _with_mask(self, observation: Any, mask: Any) -> dict[str, Any]:
        leaves = observation if isinstance(observation, dict) else {"observation": observation}
        if mask is None:
            mask = leaves.get(ACTION_MASK)
        if mask is None:
            raise EnvError("This policy was trained with action masks. Pass it action_mask=.")
        if not isinstance(self._observations.space[ACTION_MASK], spaces.MultiBinary):
            return leaves | {ACTION_MASK: mask}  # the network has learned from the env's own values
        legal = self._read_masks(mask)
        return leaves | {ACTION_MASK: legal[0] if self.num_envs is None else legal}

    def _read_masks(self, mask: Any) -> np.ndarray:
        """Return (N, entries) marks of the legal choices."""
        if self.num_envs is None:
            return self._masks.read(mask)[None]
        for_each_env = isinstance(mask, tuple) and len(mask) == self.num_envs  # from `envs.call`
        rows = (mask[row] if for_each_env else row_of(mask, row) for row in range(self.num_envs))
        return np.stack(list(map(self._masks.read, rows)))

    def _replace_illegal_actions(self, mask: Any) -> None:
        """Swap each illegal action for a random legal one, as this policy knows no masks."""
        self._action = self._actions.make_legal(self._action, self._read_masks(mask), self._rng)
        self._rl2[:, 1:] = self._actions.to_stored(self._action)

    def _choose(self, obs: Arrays) -> None:
        """Step the agent, and keep its action as the next step's input."""

        def as_step(array: np.ndarray) -> torch.Tensor:
            return torch.tensor(array[:, None], device=self._device)

        observation = StepInput(
            obs={key: as_step(array) for key, array in obs.items()},
            rl2s=as_step(self._rl2),
            time_idxs=as_step(self._frames[:, None] // self._blueprint.action_repeat),
        )
        is_first = torch.tensor(self._to_reset, device=self._device)
        self._to_reset[:] = False
        act = self.agent.act
        chosen, self._state, _ = act(observation, self._state, is_first, self.sample)
        for module in self._deferring:
            module.report()
        self._action = chosen.cpu().numpy().reshape(self._rows, -1).astype(self._actions.dtype)
        self._rl2[:, 0] = 0
        self._rl2[:, 1:] = self._actions.to_stored(self._action)


def load_policy(
    run: PathLike,
    checkpoint: int | str = "latest",
    device: str | torch.device = "cpu",
    sample: bool | None = None,
    num_envs: int | None = None,
) -> Policy:
    """Open a run folder or an export. Import the modules of your own encoders or agents first.

    Args:
        checkpoint: Of a run: "latest", "best" (by validation), or a saved epoch.
        sample: Draw actions from the policy, instead of taking the most likely. None acts in the
            way that the run was scored.
        num_envs: Act in a batch of this many envs.
    """
    description, weights = RunFolder(run).policy_files(checkpoint)
    rows = checked("num_envs", num_envs, Size | None)
    place = torch.device(device)
    with gin_state.TURN, blaming(description if place.type == "cpu" else None):
        blueprint = Blueprint.read(description)
        sample = blueprint.sample_actions if sample is None else sample
        policy = Policy(blueprint, place, sample, rows)
    load_weights(policy.agent, read_weights(weights)[0], weights)
    return policy


def export_policy(
    run: PathLike, folder: PathLike, checkpoint: int | str = "latest", format: str = "safetensors"
) -> None:
    """Write `policy.safetensors` and `policy.json`, or `policy.onnx`, into an empty folder."""
    place = Path(folder)
    checked("format", format, Literal["safetensors", "onnx"])
    if place.is_dir() and any(place.iterdir()):
        raise ConfigError(f"{place} is not empty. Choose a new folder for the export.")
    policy = load_policy(run, checkpoint)  # which proves that the description is enough
    require_writable(place)
    if format == "onnx":
        write_onnx(policy.agent, policy._blueprint, place)
    else:
        write_export(place, policy.agent, policy._blueprint)
