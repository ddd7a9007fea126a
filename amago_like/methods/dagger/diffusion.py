"""Masked diffusion over plans: MDLM (Sahoo et al., 2024) and ReMDM (Wang et al., 2025).

A plan is (B, H) tokens. Time runs from 0, where all are visible, to 1, where all are masked.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from amago_like.settings import Fraction, Positive, Rate, Size, configurable

__all__ = ["MaskedDiffusion"]

# From tokens and (B,) times to (B, H, classes) logits.
Denoiser = Callable[[Tensor, Tensor], Tensor]
_EDGE, _MAX_WEIGHT = 1e-5, 1000.0


@configurable("methods.dagger")
@dataclass
class MaskedDiffusion:
    """How plans are masked for training, and filled in for acting.

    Args:
        schedule: Of alpha, the chance that a token is visible.
        weighted: The MDLM bound. False takes the plain mean over the batch's masked tokens.
        steps, temperature, top_p: Of sampling.
        remasking, eta: How filled tokens are given a second chance. 0 for `eta` gives none.
        greedy_steps: Rounds of decoding without sampling.
    """

    schedule: Literal["linear", "cosine", "cosine_sq"] = "linear"
    weighted: bool = True
    steps: Size = 10
    temperature: Positive = 0.5
    top_p: Rate = 0.9
    remasking: Literal["rescale", "cap", "conf"] = "conf"
    eta: Fraction = 0.15
    greedy_steps: Size = 5

    def alpha(self, times: Tensor) -> Tensor:
        if self.schedule == "linear":
            return 1 - times
        cosine = torch.cos(math.pi / 2 * times).clamp(min=0)
        return cosine if self.schedule == "cosine" else cosine.square()

    def weight(self, times: Tensor) -> Tensor:
        """-alpha' / (1 - alpha)"""
        fall = torch.ones_like(times)
        if self.schedule != "linear":
            fall = (
                math.pi / 2 * torch.sin(math.pi * times / (2 if self.schedule == "cosine" else 1))
            )
        return (fall / (1 - self.alpha(times)).clamp(min=_EDGE)).clamp(max=_MAX_WEIGHT)

    def corrupt(self, plans: Tensor, mask: int) -> tuple[Tensor, Tensor]:
        """The tokens and their (B,) times. A token below 0 is unknown, and always masked."""
        times = torch.rand(len(plans), device=plans.device).clamp(_EDGE, 1 - _EDGE)
        hidden = torch.rand(plans.shape, device=plans.device) >= self.alpha(times)[:, None]
        return plans.masked_fill(hidden | (plans < 0), mask), times

    def loss(self, logits: Tensor, plans: Tensor, scored: Tensor, times: Tensor) -> Tensor:
        """`scored` marks the masked tokens that are known."""
        errors = F.cross_entropy(logits.float().mT, plans.clamp(min=0), reduction="none") * scored
        if self.weighted:
            return (self.weight(times) * errors.mean(1)).mean()
        return errors.sum() / scored.sum().clamp(min=1)

    def remask_chance(self, most: float, confidence: Tensor, filled: Tensor) -> Tensor:
        """(B, H) sigma, from its upper limit and the probability that each token was filled at."""
        if self.remasking == "conf":
            doubt = torch.exp(-confidence) * filled
            return self.eta * most * doubt / doubt.sum(1, keepdim=True).clamp(min=1e-12)
        chance = min(self.eta, most) if self.remasking == "cap" else self.eta * most
        return torch.full_like(confidence, chance)

    def _draw(self, logits: Tensor) -> Tensor:
        chances, order = (logits / self.temperature).softmax(-1).sort(-1, descending=True)
        chances = chances * (chances.cumsum(-1) - chances < self.top_p)
        drawn = torch.multinomial(chances.flatten(0, 1), 1).view(*order.shape[:2], 1)
        return order.gather(-1, drawn)[..., 0]

    def sample(self, denoise: Denoiser, blank: Tensor, mask: int) -> Tensor:
        """`blank` is all `mask`. Nothing is left masked, since alpha is 1 at the last step."""
        tokens, confidence = blank, torch.zeros(blank.shape, device=blank.device)
        alphas = self.alpha(torch.arange(self.steps + 1) / self.steps).tolist()
        for step in range(self.steps, 0, -1):
            logits = denoise(tokens, confidence.new_full((len(blank),), step / self.steps)).float()
            now, then, filled = alphas[step], alphas[step - 1], tokens != mask
            sigma = self.remask_chance(min(1.0, (1 - then) / max(now, 1e-8)), confidence, filled)
            luck, candidates = torch.rand_like(confidence), self._draw(logits)
            fill = ~filled & ((luck < (then - (1 - sigma) * now) / (1 - now)) | (step == 1))
            theirs = logits.softmax(-1).gather(-1, candidates[..., None])[..., 0]
            confidence = torch.where(fill, theirs, confidence)
            tokens = torch.where(fill, candidates, tokens).masked_fill(
                filled & (luck < sigma), mask
            )
        return tokens

    def decode_greedily(self, denoise: Denoiser, blank: Tensor, mask: int) -> Tensor:
        """Each round fills an equal share of the plan, the surest positions first."""
        tokens, (rows, length) = blank, blank.shape
        rounds = min(self.greedy_steps, length)
        for done in range(rounds):
            times = torch.full((rows,), 1 - done / rounds, device=blank.device)
            sureness, best = denoise(tokens, times).float().softmax(-1).max(-1)
            count = length * (done + 1) // rounds - length * done // rounds
            places = sureness.masked_fill(tokens != mask, -1).topk(count).indices
            tokens = tokens.scatter(1, places, best.gather(1, places))
        return tokens
