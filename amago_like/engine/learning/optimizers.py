"""Optimizers."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from amago_like.agent import BaseAgent
from amago_like.errors import ConfigError
from amago_like.settings import Fraction, Positive, Size, configurable
from amago_like.system.devices import on_host

__all__ = ["AdamWRel", "LaProp", "Muon"]

Optimizers = dict[str, torch.optim.Optimizer]
_NARROWEST_MATRIX, _NEGLIGIBLE = 32, 1e-15


@configurable("engine")
class Muon(torch.optim.Optimizer):
    """SGD with momentum whose updates are orthogonalised (Jordan et al., 2024).

    Steps are scaled to the size of AdamW's (Liu et al., 2025), so both share a learning rate.
    Unlike torch's own Muon, it works in float32, which CPUs are fast at, and treats all matrices
    of one shape in one batch. Leading axes of a parameter count as separate matrices.

    Args:
        lr, weight_decay: The learning rate and decoupled decay. `Experiment` passes its own.
        momentum: Nesterov momentum coefficient.
        iterations: Newton-Schulz steps that orthogonalise each update.
        block_rows: Orthogonalise a matrix in blocks of this many rows, if they divide its shorter
            side. The cost for each weight grows with the rows. None takes whole matrices.
    """

    _step_supports_amp_scaling = True  # torch's mark for optimizers that honour `found_inf`

    def __init__(
        self,
        params: Iterable[Tensor],
        lr: float,
        weight_decay: float = 0.0,
        momentum: Fraction = 0.9,
        iterations: Size = 3,
        block_rows: Size | None = None,
    ) -> None:
        settings = {"weight_decay": weight_decay, "momentum": momentum, "iterations": iterations}
        super().__init__(params, {"lr": lr, "block_rows": block_rows, **settings})

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        skip = getattr(self, "found_inf", None)
        gate: Any = 1.0 if skip is None else 1 - skip
        for group in self.param_groups:
            by_shape = defaultdict(list)
            for parameter in group["params"]:
                if parameter.grad is not None:
                    by_shape[_wide(parameter).shape].append(parameter)
            for parameters in by_shape.values():
                self._step_alike(parameters, group, gate)

    def _step_alike(self, parameters: list[Tensor], group: dict[str, Any], gate: Any) -> None:
        for parameter in parameters:
            if "momentum" not in self.state[parameter]:
                self.state[parameter]["momentum"] = torch.zeros_like(_wide(parameter)).contiguous()
        momenta = [self.state[parameter]["momentum"] for parameter in parameters]
        gradients = torch.stack([_wide(parameter.grad) for parameter in parameters])  # type: ignore[arg-type]
        if isinstance(gate, Tensor):
            gradients.nan_to_num_(0.0, 0.0, 0.0).mul_(gate)
        momentum = torch.stack(momenta).lerp_(gradients, gate * (1 - group["momentum"]))
        # The momentum of a dead unit would decay into subnormal numbers, which are very slow.
        momentum = F.hardshrink(momentum, _NEGLIGIBLE)
        torch._foreach_copy_(momenta, momentum.unbind())
        nesterov = gradients.lerp_(momentum, group["momentum"])
        rows, columns = nesterov.shape[-2:]
        if group["block_rows"] and rows % group["block_rows"] == 0:
            rows = group["block_rows"]
        blocks = nesterov.reshape(-1, rows, columns)
        steps = orthogonalize(blocks, group["iterations"]).view_as(nesterov)
        rate = gate * group["lr"]
        if group["weight_decay"]:
            torch._foreach_mul_(parameters, 1 - rate * group["weight_decay"])
        steps.mul_(rate * 0.2 * columns**0.5)
        torch._foreach_sub_([_wide(parameter) for parameter in parameters], steps.unbind())


def _wide(matrix: Tensor) -> Tensor:
    return matrix.mT if matrix.shape[-2] > matrix.shape[-1] else matrix


def orthogonalize(matrices: Tensor, iterations: int) -> Tensor:
    """Run a quintic Newton-Schulz iteration on (n, rows, columns), with rows <= columns."""
    x = matrices / (torch.linalg.vector_norm(matrices, dim=(1, 2), keepdim=True) + 1e-12)
    for _ in range(iterations):
        gram = x @ x.mT
        polynomial = torch.baddbmm(gram, gram, gram, beta=-4.775, alpha=2.0315)
        x = torch.baddbmm(x, polynomial, x, beta=3.4445)
    return x


@configurable("engine")
class LaProp(torch.optim.Optimizer):
    """Adam with momentum applied after RMS normalisation, not before (Ziyin et al., 2020).

    Args:
        lr, weight_decay: The learning rate and decoupled decay. `Experiment` passes its own.
        momentum: Decay of the average of normalised gradients (beta 1).
        variance_decay: Decay of the second-moment estimate (beta 2).
        clip: Adaptive gradient clipping (AGC) threshold (Brock et al., 2021). None does not clip.
    """

    _step_supports_amp_scaling = True

    def __init__(
        self,
        params: Iterable[Tensor],
        lr: float,
        weight_decay: float = 0.0,
        momentum: Fraction = 0.9,
        variance_decay: Fraction = 0.999,
        clip: Positive | None = 0.3,
    ) -> None:
        settings = {"momentum": momentum, "variance_decay": variance_decay, "clip": clip}
        super().__init__(params, {"lr": lr, "weight_decay": weight_decay, **settings})

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        skip = getattr(self, "found_inf", None)
        gate: Any = 1 if skip is None else 1 - skip
        for group in self.param_groups:
            by_age = defaultdict(list)
            for parameter in (p for p in group["params"] if p.grad is not None):
                if not (state := self.state[parameter]):
                    state.update(mean=torch.zeros_like(parameter), steps=0)
                    state["variance"] = torch.zeros_like(parameter)
                by_age[state["steps"]].append(parameter)
            for steps, parameters in by_age.items():
                if skip is not None and not isinstance(steps, Tensor):
                    steps = skip.new_full((), steps, dtype=torch.float64)  # which they then share
                steps += gate
                for parameter in parameters:
                    self.state[parameter]["steps"] = steps
                self._step_alike(parameters, group, steps, gate)

    def _step_alike(
        self, parameters: list[Any], group: dict[str, Any], steps: Any, gate: Any
    ) -> None:
        grads = [parameter.grad for parameter in parameters]
        momentum, decay = group["momentum"], group["variance_decay"]
        if group["clip"]:
            sizes, norms = (torch.stack(torch._foreach_norm(of)) for of in (parameters, grads))
            factors = group["clip"] * sizes.clamp(min=1e-3) / norms
            torch._foreach_mul_(grads, factors.clamp(max=1).unbind())
        corrections = [1 - momentum**steps, (1 - decay**steps) ** 0.5]
        if isinstance(gate, Tensor):
            torch._foreach_mul_([grad.nan_to_num_(0.0, 0.0, 0.0) for grad in grads], gate)
            corrections = [one.where(steps > 0, 1).float() for one in corrections]
        means, variances = ([self.state[p][k] for p in parameters] for k in ("mean", "variance"))
        torch._foreach_mul_(variances, 1 - gate * (1 - decay))
        torch._foreach_addcmul_(variances, grads, grads, 1 - decay)
        roots = torch._foreach_sqrt(variances)
        torch._foreach_mul_(roots, 1 / corrections[1])
        torch._foreach_add_(roots, 1e-20)
        torch._foreach_mul_(means, 1 - gate * (1 - momentum))
        torch._foreach_addcdiv_(means, grads, roots, 1 - momentum)
        rate = gate * group["lr"]
        if group["weight_decay"]:
            torch._foreach_mul_(parameters, 1 - rate * group["weight_decay"])
        torch._foreach_sub_(parameters, torch._foreach_mul(means, rate / corrections[0]))

    def state_dict(self) -> dict[str, Any]:
        saved = super().state_dict()
        states = on_host(saved["state"]).items()
        return saved | {"state": {key: one | {"steps": int(one["steps"])} for key, one in states}}


@configurable("utils")
class AdamWRel(torch.optim.AdamW):
    """AdamW that restarts its step count every `reset_interval` steps (Ellis et al., 2024).

    Args:
        reset_interval: Steps between resets of the count that bias correction uses.
        lr: Learning rate.
        betas: Decays of the first and second moment estimates.
        eps: Added to the denominator, for numerical stability.
        weight_decay: Decoupled weight decay.
        amsgrad: Use the AMSGrad variant (Reddi et al., 2018).
    """

    def __init__(
        self,
        params: Iterable[Tensor],
        reset_interval: Size,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
    ) -> None:
        super().__init__(params, lr, betas, eps, weight_decay, amsgrad)
        self.reset_interval = reset_interval

    def step(self, closure: Any = None) -> Any:
        for state in self.state.values():
            if state and state["step"] >= self.reset_interval:
                state["step"].zero_()
        return super().step(closure)


def make_optimizers(
    agent: BaseAgent, kind: str, learning_rate: float, weight_decay: float, fused: bool | None
) -> Optimizers:
    """Return the agent's own optimizers, after one of `kind` for the remaining parameters."""
    own: Optimizers = agent.make_optimizers()
    taken = [p for one in own.values() for group in one.param_groups for p in group["params"]]
    if len(claimed := set(taken)) < len(taken):
        raise ConfigError(f"The optimizers {list(own)} share a parameter. Give each to one.")
    left: list[Tensor] = [
        parameter for parameter in agent.trainable_params if parameter not in claimed
    ]
    usual = _of_kind(agent, left, kind, learning_rate, weight_decay, fused) if left else {}
    if clash := usual.keys() & own.keys():
        raise ConfigError(f"The optimizer name {clash.pop()!r} is Experiment's. Choose another.")
    return usual | own


def _of_kind(
    agent: BaseAgent,
    parameters: list[Tensor],
    kind: str,
    learning_rate: float,
    weight_decay: float,
    fused: bool | None,
) -> Optimizers:
    """Build AdamW or LaProp for everything, or Muon for hidden matrices and AdamW for the rest."""
    if kind == "laprop":
        return {"laprop": LaProp(parameters, learning_rate, weight_decay)}
    if kind == "adamw":
        adamw = torch.optim.AdamW(parameters, learning_rate, weight_decay=weight_decay, fused=fused)
        return {"adamw": adamw}
    tables = {module.weight for module in agent.modules() if isinstance(module, nn.Embedding)}
    outer = tables.union(agent.outer_layers())
    matrices: list[Tensor] = []
    rest: list[Tensor] = []
    for parameter in parameters:
        wide_enough = parameter.ndim in (2, 3) and min(parameter.shape[-2:]) >= _NARROWEST_MATRIX
        (matrices if wide_enough and parameter not in outer else rest).append(parameter)
    optimizers: Optimizers = {
        "adamw": torch.optim.AdamW(rest, learning_rate, (0.9, 0.99), weight_decay=0, fused=fused)
    }
    if matrices:
        optimizers["muon"] = Muon(matrices, learning_rate, weight_decay)
    return optimizers
