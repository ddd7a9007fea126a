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

# From tokens and (B,) times to (B, H, classes) logits.
Denoiser = Callable[[Tensor, Tensor], Tensor]
_EPS, _MAX_WEIGHT = 1e-5, 1000.0


@configurable("methods.dagger")
@dataclass
class MaskedDiffusion:
    """The forward (masking) process, the loss, and the reverse-process samplers.

    Args:
        schedule: Noise schedule alpha(t), the probability that a token is unmasked at time t.
        weighted: Weight the cross-entropy as in MDLM's ELBO, not equally over masked tokens.
        steps: Denoising steps of the ReMDM sampler.
        temperature: Softmax temperature of that sampler.
        top_p: Probability mass that its nucleus sampling keeps.
        remasking: ReMDM's remasking schedule: rescaled, max-capped or confidence-based.
        eta: ReMDM's remasking strength. 0 never remasks, which is MDLM's sampler.
        greedy_steps: Denoising steps of greedy decoding, which is used without `sample`.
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
        """Return the ELBO's weight of each time, -alpha' / (1 - alpha)."""
        angles = math.pi * times / (2 if self.schedule == "cosine" else 1)
        slope = torch.ones_like(times) if self.schedule == "linear" else math.pi / 2 * angles.sin()
        return (slope / (1 - self.alpha(times)).clamp(min=_EPS)).clamp(max=_MAX_WEIGHT)

    def corrupt(self, plans: Tensor, mask: int) -> tuple[Tensor, Tensor]:
        """Mask each plan at a random time, and return the tokens and the (B,) times.

        A token below 0 is unknown, and is always masked.
        """
        times = torch.rand(len(plans), device=plans.device).clamp(_EPS, 1 - _EPS)
        hidden = torch.rand(plans.shape, device=plans.device) >= self.alpha(times)[:, None]
        return plans.masked_fill(hidden | (plans < 0), mask), times

    def loss(self, logits: Tensor, plans: Tensor, scored: Tensor, times: Tensor) -> Tensor:
        """Return the cross-entropy over the `scored` tokens, which are masked and known."""
        errors = F.cross_entropy(logits.float().mT, plans.clamp(min=0), reduction="none") * scored
        if self.weighted:
            return (self.weight(times) * errors.mean(1)).mean()
        return errors.sum() / scored.sum().clamp(min=1)

    def remask_chance(self, sigma_max: float, confidence: Tensor, filled: Tensor) -> Tensor:
        """Return ReMDM's (B, H) sigma. `confidence` is each token's probability when drawn."""
        if self.remasking == "conf":
            scores = torch.exp(-confidence) * filled
            return self.eta * sigma_max * scores / scores.sum(1, keepdim=True).clamp(min=1e-12)
        chance = min(self.eta, sigma_max) if self.remasking == "cap" else self.eta * sigma_max
        return torch.full_like(confidence, chance)

    def _draw(self, logits: Tensor) -> Tensor:
        """Draw a token for each position, by nucleus sampling."""
        probs, order = (logits / self.temperature).softmax(-1).sort(-1, descending=True)
        probs = probs * (probs.cumsum(-1) - probs < self.top_p)
        drawn = torch.multinomial(probs.flatten(0, 1), 1).view(*order.shape[:2], 1)
        return order.gather(-1, drawn)[..., 0]

    def sample(self, denoise: Denoiser, blank: Tensor, mask: int) -> Tensor:
        """Draw plans by ReMDM, starting from `blank`, in which every token is `mask`."""
        tokens, confidence = blank, torch.zeros(blank.shape, device=blank.device)
        alphas = self.alpha(torch.arange(self.steps + 1) / self.steps).tolist()
        for step in range(self.steps, 0, -1):
            logits = denoise(tokens, confidence.new_full((len(blank),), step / self.steps)).float()
            alpha_t, alpha_s = alphas[step], alphas[step - 1]
            filled = tokens != mask
            sigma_max = min(1.0, (1 - alpha_s) / max(alpha_t, 1e-8))
            sigma = self.remask_chance(sigma_max, confidence, filled)
            noise = torch.rand_like(confidence)
            candidates = self._draw(logits)
            unmask_prob = (alpha_s - (1 - sigma) * alpha_t) / (1 - alpha_t)
            unmask = ~filled & ((noise < unmask_prob) | (step == 1))
            remask = filled & (noise < sigma)
            probs = logits.softmax(-1).gather(-1, candidates[..., None])[..., 0]
            confidence = torch.where(unmask, probs, confidence)
            tokens = torch.where(unmask, candidates, tokens).masked_fill(remask, mask)
        return tokens

    def decode_greedily(self, denoise: Denoiser, blank: Tensor, mask: int) -> Tensor:
        """Unmask an equal share of the plan at each step, the most confident positions first."""
        tokens = blank
        rows, length = blank.shape
        rounds = min(self.greedy_steps, length)
        for done in range(rounds):
            times = torch.full((rows,), 1 - done / rounds, device=blank.device)
            confidence, best = denoise(tokens, times).float().softmax(-1).max(-1)
            count = length * (done + 1) // rounds - length * done // rounds
            places = confidence.masked_fill(tokens != mask, -1).topk(count).indices
            tokens = tokens.scatter(1, places, best.gather(1, places))
        return tokens
