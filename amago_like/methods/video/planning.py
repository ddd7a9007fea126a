"""Trajectory optimisation in feature space, towards the features of a goal image.

A plan is (steps, A) standardised actions, one for each env step.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from amago_like.errors import ConfigError
from amago_like.settings import Fraction, NonNegative, Positive, Size, configurable

# From (n, steps, A) plans to their (n,) costs.
Cost = Callable[[Tensor], Tensor]
# From a cost, a plan to start from, and the (A,) lower and upper bounds, to a plan of low cost.
Search = Callable[[Cost, Tensor, Tensor, Tensor], Tensor]


@configurable("methods.video")
@dataclass
class CEM:
    """The cross-entropy method. Candidates are clipped before they are rolled out.

    Args:
        samples: Population size: candidate plans per iteration.
        elites: Lowest-cost candidates that the Gaussian is refitted to.
        iterations: Rounds of sampling and refitting per plan.
        min_std: Floor on the standard deviation, in standardised actions, against early collapse.
        smoothness: AR(1) coefficient of the noise along the plan. Temporally correlated noise
            explores farther (Pinneri et al., 2020).
        keep_best: Return the best candidate, not the last mean, which may lie between two modes.
    """

    samples: Size = 300
    elites: Size = 30
    iterations: Size = 10
    min_std: NonNegative = 0.05
    smoothness: Fraction = 0.0
    keep_best: bool = False

    def __post_init__(self) -> None:
        if not 2 <= self.elites <= self.samples:
            raise ConfigError(f"CEM.elites must be from 2 to CEM.samples ({self.samples}).")

    def __call__(self, cost: Cost, start: Tensor, low: Tensor, high: Tensor) -> Tensor:
        mean, std = start, torch.ones_like(start)
        best, least_cost = start, start.new_tensor(torch.inf)
        for _ in range(self.iterations):
            noise = torch.randn(self.samples, *start.shape, device=start.device)
            for step in range(1, len(start)):
                noise[:, step] *= (1 - self.smoothness**2) ** 0.5
                noise[:, step] += self.smoothness * noise[:, step - 1]
            noise[0] = 0
            plans = torch.clamp(mean + std * noise, low, high)
            costs, order = cost(plans).topk(self.elites, largest=False)
            elites = plans[order]
            best = torch.where(costs[0] < least_cost, elites[0], best)
            least_cost = least_cost.minimum(costs[0])
            mean, std = elites.mean(0), elites.std(0).clamp(min=self.min_std)
        return best if self.keep_best else mean


@configurable("methods.video")
@dataclass
class GradientDescent:
    """Gradient-based planning with Adam, whose steps do not depend on the scale of the features.

    Args:
        iterations: Gradient steps per plan.
        learning_rate: Adam's step size, in standardised actions.
        starts: Plans optimised in parallel: the warm start, and random restarts.
        noise: Standard deviation of the Gaussian noise that is added after each step.
    """

    iterations: Size = 40
    learning_rate: Positive = 0.2
    starts: Size = 8
    noise: NonNegative = 0.003

    def __call__(self, cost: Cost, start: Tensor, low: Tensor, high: Tensor) -> Tensor:
        with torch.inference_mode(False), torch.enable_grad():
            others = torch.randn(self.starts - 1, *start.shape, device=start.device)
            plans = torch.cat([start[None], others]).clamp(low, high).requires_grad_()
            adam = torch.optim.Adam([plans], self.learning_rate)
            for _ in range(self.iterations):
                (plans.grad,) = torch.autograd.grad(cost(plans).sum(), plans)
                adam.step()
                with torch.no_grad():
                    plans.add_(self.noise * torch.randn_like(plans)).clamp_(low, high)
        return plans.detach()[cost(plans.detach()).argmin()]


@configurable("methods.video")
class MPC:
    """Model predictive control: plan, execute the first steps, and replan from a warm start.

    Args:
        search_type: The trajectory optimiser, such as `CEM` or `GradientDescent`.
        horizon: Planning horizon, in model steps of `frame_skip` env steps each.
        execute: Model steps executed from each plan before replanning.
        max_rounds: Plans per episode, after which it takes the data's mean action. With 1, and
            `execute` equal to `horizon`, control is open loop.
        frames: Which predicted frames the cost compares with the goal: the "last", "all" equally,
            all with weights "doubling" at each step, or the "nearest". That one allows a detour,
            and does not put off arriving.
        impatience: With "nearest", the time penalty per model step before that frame.
    """

    def __init__(
        self,
        search_type: Callable[[], Search] = CEM,
        horizon: Size = 5,
        execute: Size = 5,
        max_rounds: Size | None = None,
        frames: Literal["last", "all", "doubling", "nearest"] = "last",
        impatience: NonNegative = 0.02,
    ) -> None:
        if execute > horizon:
            raise ConfigError(f"MPC.execute ({execute}) must not exceed MPC.horizon ({horizon}).")
        self.search, self.horizon, self.execute = search_type(), horizon, execute
        self.max_rounds, self.frames, self.impatience = max_rounds, frames, impatience

    def cost(self, predicted: Tensor, goal: Tensor) -> Tensor:
        """Return the (n,) costs of (n, K, P, C) predicted frames, for a (P, C) goal."""
        if self.frames == "last":
            predicted = predicted[:, -1:]
        errors = torch.linalg.vector_norm(predicted - goal, dim=(2, 3)).square() / goal.numel()
        steps = torch.arange(errors.shape[1], device=errors.device)
        if self.frames == "nearest":
            return (errors + self.impatience * steps).amin(1)
        weights = (2.0 if self.frames == "doubling" else 1.0) ** steps
        return (errors * weights).sum(1) / weights.sum()
