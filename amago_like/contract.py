"""What passes between an agent and the engine."""

from typing import Any, NamedTuple

from torch import Tensor

State = Any
"""An agent's recurrent state: None, or tensors in any nesting that `torch.utils._pytree` knows."""

EXPLORER_ACTION = "explorer action"
"""An extra of `ActOutput` that is not recorded: the (N, A) stored form of an exploring action."""


class StepInput(NamedTuple):
    """What the policy knows at one timestep of N envs, as sequences of length 1.

    Attributes:
        obs: (N, 1, ...) for each key.
        rl2s: (N, 1, 1+A): the last reward, then the last action in stored form.
        time_idxs: (N, 1, 1) steps since each episode began.
    """

    obs: dict[str, Tensor]
    rl2s: Tensor
    time_idxs: Tensor


class ActOutput(NamedTuple):
    """What an agent does at that timestep.

    Attributes:
        action: (N, 1, width) in policy form.
        state: To pass to the next call. It may be the state that came in, updated in place.
        extras: (N, ...) for each key, to record with the action.
    """

    action: Tensor
    state: State
    extras: dict[str, Tensor]


class LossOutput(NamedTuple):
    """What an agent makes of one batch.

    Attributes:
        loss: A scalar: the mean over the batch's real transitions.
        metrics: Numbers to log.
        replay_updates: Tensors for the dataset to store, such as fresh recurrent states.
    """

    loss: Tensor
    metrics: dict[str, Any]
    replay_updates: dict[str, Tensor]
