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
import inspect
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from amago_like.contract import ActOutput, LossOutput, State, StepInput

__all__: list[str] = []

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
    state = RESET.method_of(self)(state, is_first)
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
    action, state, vars(self)["step_extras"] = act(
        self, observation, hidden_state, no_resets, sample
    )
    return action, state


def _loss(self: nn.Module, forward: Method, /, batch: object, log_step: bool = False) -> LossOutput:
    return loss_through(functools.partial(forward, self), self, batch, log_step)


def _forward(self: nn.Module, loss: Method, batch: object, log_step: bool = False) -> Tensor:
    """AMAGO's form of `loss`. It leaves the metrics in `update_info`."""
    left = vars(self)
    left["update_info"] = {}  # a subclass's hooks may add to it along the way
    total, metrics, left["replay_updates"] = loss(self, batch, log_step)
    left["update_info"] |= metrics
    return total


def loss_through(call: Method, agent: nn.Module, batch: object, log_step: bool) -> LossOutput:
    """`agent.loss` by way of `forward`, which is all that DDP, autocast and torch's hooks wrap."""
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


def _written(cls: type, name: str) -> bool:
    """The class's own body defines it, as opposed to inheriting it or getting an adapter."""
    return name in vars(cls) and not isinstance(vars(cls)[name], functools.partialmethod)


class MethodPair(NamedTuple):
    """`marker` is an argument of ours. A method of that name without it is a user's own helper."""

    ours: str
    marker: str
    released: str
    as_ours: Method
    as_released: Method

    def complete(self, cls: type) -> None:
        """Give a new class, and each of its mixins, the other half of what it defines."""
        if owner := _helper_owner(self, cls):
            if next(parent for parent in cls.__mro__ if self.ours in vars(parent)) is not owner:
                setattr(cls, self.ours, vars(owner)[self.ours])  # ours must not hide a mixin's
            return
        base = max(index for index, one in enumerate(cls.__mro__) if self.ours in vars(one))
        for one in cls.__mro__[:base]:
            if self.ours in vars(one) and self.released not in vars(one):
                adapter = functools.partialmethod(self.as_released, getattr(one, self.ours))
                setattr(one, self.released, adapter)
            elif self.released in vars(one) and self.ours not in vars(one):
                adapter = functools.partialmethod(self.as_ours, getattr(one, self.released))
                setattr(one, self.ours, adapter)

    def method_of(self, module: nn.Module) -> Method:
        """Ours, bound; also where a released class has taken its name for something else."""
        cls: type = type(module)
        if self.released not in vars(module) and not _helper_owner(self, cls):
            return functools.partial(getattr(cls, self.ours), module)

        def released(_: nn.Module, *args: Any, **kwargs: Any) -> Any:
            return getattr(module, self.released)(*args, **kwargs)

        return functools.partial(self.as_ours, module, released)


@functools.cache
def _helper_owner(pair: MethodPair, cls: type) -> type | None:
    """The nearest class that uses the name of our method for something of its own."""
    owners = [parent for parent in cls.__mro__ if _written(parent, pair.ours)]
    for owner in owners:
        method = vars(owner)[pair.ours]
        has_marker = callable(method) and pair.marker in inspect.signature(method).parameters
        # A released `forward` may well call a `loss(batch, log_step)` of its own.
        if not has_marker or (pair is LOSS and _written(owner, pair.released)):
            return owners[0] if issubclass(owners[0], owner) else owner
    return None


ACT = MethodPair("act", "is_first", "get_actions", _act, _get_actions)
LOSS = MethodPair("loss", "log_step", "forward", _loss, _forward)
RESET = MethodPair(
    "reset_state", "is_first", "reset_hidden_state", _reset_state, _reset_hidden_state
)
