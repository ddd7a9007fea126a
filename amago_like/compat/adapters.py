"""AMAGO's agent methods as adapters of ours, and ours as adapters of them.

| Ours | AMAGO's |
|---|---|
| `act` | `get_actions`, with `step_extras` |
| `loss` | `forward`, with `update_info` |
| `reset_state` | `reset_hidden_state` |

A class defines either one of a pair, and gets the other. Each adapter is tied to the method of the
class that it was made for, so `super()` works across the two styles.
"""

import functools
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from amago_like.contract import ActOutput, LossOutput, State, StepInput
from amago_like.errors import ConfigError

Method = Callable[..., Any]


def _act(
    self: nn.Module,
    get_actions: Method,
    /,
    observation: StepInput,
    state: State,
    is_first: Tensor,
    sample: bool = True,
) -> ActOutput:
    state = self.reset_state(state, is_first)  # type: ignore[operator]
    action, state = get_actions(self, **observation._asdict(), hidden_state=state, sample=sample)
    return ActOutput(action, state, vars(self)["step_extras"])


def _get_actions(
    self: nn.Module,
    act: Method,
    obs: dict[str, Tensor],
    rl2s: Tensor,
    time_idxs: Tensor,
    hidden_state: State = None,
    sample: bool = True,
) -> tuple[Tensor, State]:
    """AMAGO's form of `act`. The caller resets the state, and finds extras in `step_extras`."""
    no_resets = torch.zeros(len(rl2s), dtype=torch.bool, device=rl2s.device)
    observation = StepInput(obs, rl2s, time_idxs)
    action, state, extras = act(self, observation, hidden_state, no_resets, sample)
    vars(self)["step_extras"] = extras
    return action, state


def _loss(self: nn.Module, forward: Method, /, batch: object, log_step: bool = False) -> LossOutput:
    return loss_from_forward(functools.partial(forward, self), self, batch, log_step)


def _forward(self: nn.Module, loss: Method, batch: object, log_step: bool = False) -> Tensor:
    """AMAGO's form of `loss`. It leaves the metrics in `update_info`."""
    attributes = vars(self)
    attributes["update_info"] = {}  # a subclass's hooks may add to it along the way
    total, metrics, attributes["replay_updates"] = loss(self, batch, log_step)
    attributes["update_info"] |= metrics
    return total


def loss_from_forward(call: Method, agent: nn.Module, batch: object, log_step: bool) -> LossOutput:
    """Return the result of `agent.loss`, given the agent's `forward` or a wrapper around it."""
    total = call(batch, log_step=log_step)
    return LossOutput(total, vars(agent)["update_info"], vars(agent).pop("replay_updates", {}))


def _reset_state(self: nn.Module, reset: Method, /, state: State, is_first: Tensor) -> State:
    dones = is_first.cpu().numpy().copy()
    return reset(self, state, dones) if dones.any() else state


def _reset_hidden_state(
    self: nn.Module, reset: Method, hidden_state: State, dones: np.ndarray
) -> State:
    """AMAGO's form of `reset_state`, with the mask on the host."""
    is_first = torch.from_numpy(np.array(dones, bool).reshape(-1))
    own = next(itertools.chain(self.parameters(), self.buffers()), is_first)
    return reset(self, hidden_state, is_first.to(own.device, non_blocking=True))


def _defines(cls: type, name: str) -> bool:
    """Return whether the class's own body has the method, and not just an adapter."""
    return name in vars(cls) and not isinstance(vars(cls)[name], functools.partialmethod)


class MethodPair(NamedTuple):
    """The names of our method and of AMAGO's, and the adapters that make each from the other."""

    ours: str
    amago: str
    as_ours: Method
    as_amago: Method

    def complete(self, cls: type) -> None:
        """Give a new class, and each of its mixins, the other half of what it defines."""
        base = max(index for index, one in enumerate(cls.__mro__) if self.ours in vars(one))
        for one in cls.__mro__[:base]:
            if _defines(one, self.ours) and _defines(one, self.amago):
                raise ConfigError(
                    f"{one.__name__} defines both `{self.ours}` and `{self.amago}`, which are two "
                    f"forms of one method. Keep one, or rename `{self.ours}` if it is a helper."
                )
            if self.ours in vars(one) and self.amago not in vars(one):
                adapter = functools.partialmethod(self.as_amago, getattr(one, self.ours))
                setattr(one, self.amago, adapter)
            elif self.amago in vars(one) and self.ours not in vars(one):
                adapter = functools.partialmethod(self.as_ours, getattr(one, self.amago))
                setattr(one, self.ours, adapter)

    def has_amago_form(self, module: nn.Module) -> bool:
        """Return whether the module, or one of its classes, defines AMAGO's half of the pair."""
        if self.amago in vars(module) and "_original_forward" not in vars(module):
            return True  # that attribute marks Accelerate's own replacement, for autocast
        classes = type(module).__mro__
        return any(_defines(cls, self.amago) for cls in classes if cls not in nn.Module.__mro__)


ACT = MethodPair("act", "get_actions", _act, _get_actions)
LOSS = MethodPair("loss", "forward", _loss, _forward)
RESET = MethodPair("reset_state", "reset_hidden_state", _reset_state, _reset_hidden_state)
