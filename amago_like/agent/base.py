"""The contract between a learning method and the engine."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from functools import partialmethod
from typing import Any, ClassVar

import torch
from gymnasium import spaces
from torch import Tensor, nn

from amago_like.agent.reward_guard import RewardGuard
from amago_like.compat.adapters import ACT, LOSS, RESET
from amago_like.contract import ActOutput, LossOutput, State, StepInput
from amago_like.errors import ConfigError
from amago_like.loading import Batch, RLDataset
from amago_like.nets.capabilities import Capability, Capable, why_not
from amago_like.nets.traj_encoders import TrajEncoder
from amago_like.nets.tstep_encoders import Observations, TstepEncoder
from amago_like.spaces import action_codec

__all__ = ["BaseAgent"]


class BaseAgent(Capable, ABC):
    """Acts with explicit recurrent state, and turns a batch into one scalar loss.

    A subclass defines `act` and `loss`, or AMAGO's `get_actions` and `forward`. It may declare
    itself `pure`, with `fixed_shapes`: see `nets.capabilities`.

    Attributes:
        update_info: Metrics of the last `forward`.
        step_extras: (N, ...) tensors that `get_actions` wants recorded with its actions.
        reward_guard: A `loss` that learns from rewards passes its batch through this first.
        dataset_type: For an agent that can learn from one kind of dataset only. It is built with
            no arguments if the run is given none.
        collector_type, evaluator_type: Likewise, for an agent that needs its own.
        has_held_out_loss: `loss` takes the batches of `Experiment.val_dataset`.
    """

    dataset_type: ClassVar[type[RLDataset] | None] = None
    collector_type: ClassVar[type | None] = None
    evaluator_type: ClassVar[type | None] = None
    has_held_out_loss: ClassVar[bool] = True

    def __init__(
        self,
        obs_space: spaces.Dict,
        rl2_space: spaces.Box,
        action_space: spaces.Space,
        max_seq_len: int,
        tstep_encoder_type: type[TstepEncoder],
        traj_encoder_type: type[TrajEncoder],
    ) -> None:
        super().__init__()
        self.obs_space, self.rl2_space, self.action_space = obs_space, rl2_space, action_space
        self.max_seq_len = max_seq_len
        self.tstep_encoder_type, self.traj_encoder_type = tstep_encoder_type, traj_encoder_type
        self.discrete = isinstance(action_space, spaces.Discrete)
        self.multibinary = isinstance(action_space, spaces.MultiBinary)
        self.action_dim = action_codec(action_space).size
        self.update_info: dict[str, Any] = {}
        self.step_extras: dict[str, Tensor] = {}
        self.step_applied: Tensor | float = 1.0
        self.reward_guard = RewardGuard()
        self.init_encoders()

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        for pair in (ACT, LOSS, RESET):
            pair.complete(cls)

    def __setattr__(self, name: str, value: Any) -> None:
        # Either would be ignored: a method hides a layer of its name, and the engine calls `act`.
        if name in ("act", "loss") and isinstance(value, nn.Module):
            raise ConfigError(f"`{name}` is a method of every agent. Give the layer another name.")
        if name in ("get_actions", "reset_hidden_state"):
            raise ConfigError(f"Override `{name}` in a subclass, and not on an instance.")
        super().__setattr__(name, value)

    def init_encoders(self) -> None:
        self.tstep_encoder = self.tstep_encoder_type(
            obs_space=self.obs_space, rl2_space=self.rl2_space
        )
        self.traj_encoder = self.traj_encoder_type(
            tstep_dim=self.tstep_encoder.emb_dim, max_seq_len=self.max_seq_len
        )

    def describe(self) -> str:
        """For the start-up summary."""
        parts = (self, self.tstep_encoder, self.traj_encoder)
        return ", ".join(type(part).__name__ for part in parts)

    @property
    def context(self) -> int:
        """The context length in training, in timesteps."""
        return self.max_seq_len

    @property
    def state_dim(self) -> int:
        return self.traj_encoder.emb_dim

    def get_state_embedding(
        self, obs: Observations, rl2s: Tensor, time_idxs: Tensor, hidden_state: State = None
    ) -> tuple[Tensor, State]:
        """(B, L, ...) inputs to (B, L, `state_dim`) and the new recurrent state."""
        tokens = self.tstep_encoder(obs, rl2s)
        return self.traj_encoder(tokens, time_idxs=time_idxs, hidden_state=hidden_state)

    def init_hidden_state(self, batch_size: int, device: torch.device) -> State:
        return self.traj_encoder.init_hidden_state(batch_size, device)

    def reset_state(self, state: State, is_first: Tensor) -> State:
        """Reset the recurrent state of the envs that the (N,) bool mask marks."""
        return self.traj_encoder.reset_state(state, is_first)

    @abstractmethod
    def act(
        self, observation: StepInput, state: State, is_first: Tensor, sample: bool = True
    ) -> ActOutput:
        """One timestep of N envs. It begins with `reset_state`, for the episodes that start here.

        Tensors go in and come out, and their shapes never change, so that it can be captured.
        """

    @abstractmethod
    def loss(self, batch: Batch, log_step: bool = False) -> LossOutput:
        """`log_step`: the metrics will be logged, so the costly ones are wanted too."""

    get_actions = partialmethod(ACT.as_amago, act)
    forward = partialmethod(LOSS.as_amago, loss)
    reset_hidden_state = partialmethod(RESET.as_amago, reset_state)

    def why_not(self, capability: Capability) -> str | None:
        """Which module is not `pure`, or has no `fixed_shapes`, and why. None if there is none."""
        return why_not(self, capability)

    @property
    def is_pure(self) -> bool:
        """Every parameter gets a gradient, no input is modified, and no tensor is kept."""
        return self.why_not("pure") is None

    @property
    def trainable_params(self) -> Iterable[nn.Parameter]:
        return [parameter for parameter in self.parameters() if parameter.requires_grad]

    @property
    def parameter_count(self) -> int:
        return sum(parameter.numel() for parameter in self.trainable_params)

    def make_optimizers(self) -> dict[str, torch.optim.Optimizer]:
        """Named optimizers over disjoint parameters. `Experiment`'s own takes those left over."""
        return {}

    def make_schedules(self) -> dict[str, Callable[[int], float]]:
        """LR schedules by optimizer name: from gradient steps to a multiplier.

        The optimizers that are not named follow `Experiment`'s warm-up and decay.
        """
        return {}

    def outer_layers(self) -> list[Tensor]:
        """The weights of the input and output layers. Muon leaves them to AdamW."""
        return weight_matrices(self.tstep_encoder)[:1]

    def on_collected_data(self) -> None:
        """Runs before each epoch's updates, once the run has collected frames of its own."""

    def before_optimizer_step(self) -> None:
        """Runs before gradient clipping. A parameter whose `grad` is set to None is not updated."""

    def after_optimizer_step(self, applied: Tensor | float) -> None:
        """`applied` is 1, or a tensor on the device that is 0 if the step was skipped there."""
        self.step_applied = applied
        self.soft_sync_targets()
        self.step_applied = 1.0

    def soft_sync_targets(self) -> None:
        """Polyak-average the target networks, with the coefficient times `step_applied`."""

    def hard_sync_targets(self) -> None:
        """Copy the online networks' weights to the target networks."""

    def get_grad_norms(self) -> dict[str, Tensor]:
        return {
            "TrajEncoder Grad Norm": grad_norm(self.traj_encoder),
            "TstepEncoder Grad Norm": grad_norm(self.tstep_encoder),
        }

    def edit_actor_mask(self, batch: Batch, actor_loss: Tensor, pad_mask: Tensor) -> Tensor:
        """Which entries of the (B, L-1, G, 1) actor loss count."""
        return pad_mask

    def edit_critic_mask(
        self, batch: Batch, critic_loss: Tensor | None, pad_mask: Tensor
    ) -> Tensor:
        """Which entries of the (B, L-1, C, G, 1) critic loss count."""
        return pad_mask

    def first_values(self, batch: Batch) -> tuple[Tensor, float] | None:
        """For a batch that opens its episodes: their (B,) values in reward units, and the discount.

        They are logged beside the real returns. None if the agent has no values.
        """
        return None

    def why_no_predictions(self) -> str | None:
        """None if `predict_images` works."""
        return f"{type(self).__name__} has no world model"

    def predict_images(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """True frames and open-loop predictions: (B, L, height, width, channels), 0 to 1."""
        raise NotImplementedError(self.why_no_predictions())

    def adopt_weights(self, state: dict[str, Any]) -> dict[str, Any]:
        """The state dict to load, when a run starts from the weights `state` of another."""
        return state

    def on_checkpoint_loaded(self, is_resume: bool = False) -> None:
        """`is_resume`: the optimizers and counters were restored too."""


def weight_matrices(module: nn.Module) -> list[Tensor]:
    return [p for name, p in module.named_parameters() if "weight" in name and p.ndim > 1]


def grad_norm(module: nn.Module) -> Tensor:
    return nn.utils.get_total_norm([p.grad for p in module.parameters() if p.grad is not None])
