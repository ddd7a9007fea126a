"""The recurrent state-space model (Hafner et al., 2019), as DreamerV3 builds it."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from amago_like.methods.dreamer.layers import (
    BlockLinear,
    Layer,
    NormAct,
    draw_one_hot,
    head,
    initialised,
    linear,
    unimix,
)
from amago_like.methods.dreamer.size import DreamerSize


class RSSM(nn.Module):
    """An RSSM with deterministic state h_t (`memory`) and stochastic state z_t (`latent`)."""

    per_token_methods = ("advance", "posterior")  # what `Speedups.compile` compiles

    def __init__(self, size: DreamerSize, embedding_width: int, action_width: int) -> None:
        super().__init__()
        self.size, self._action_width = size, action_width
        memory, units, groups = size.memory, size.units, size.groups
        self.from_memory = Layer(memory, units)
        self.from_latent = Layer(size.latent, units)
        self.from_action = Layer(action_width, units)
        # Each GRU block reads its own slice of h_t and all three of those. That is a block-diagonal
        # layer plus a dense one, with nothing repeated for each block.
        fan_in = memory + groups * 3 * units
        self.own = BlockLinear(memory, memory, groups, fan_in)
        self.shared = initialised(nn.Linear(3 * units, memory, bias=False), fan_in)
        self.activate = NormAct(memory)
        self.gates = BlockLinear(memory, 3 * memory, groups)
        self.prior_net = head(memory, units, 2, size.latent)
        # The posterior's first layer in two halves, so that one runs outside the loop over time.
        fan_in = memory + embedding_width
        self.recall = initialised(nn.Linear(memory, units, bias=False), fan_in)
        self.evidence = initialised(nn.Linear(embedding_width, units), fan_in)
        self.posterior_net = nn.Sequential(NormAct(units), linear(units, size.latent))

    def encode_actions(self, actions: Tensor) -> Tensor:
        return self.from_action(actions.clamp(-1, 1))

    def advance(self, memory: Tensor, latent: Tensor, encoded_action: Tensor) -> Tensor:
        """Return h_t from h_t-1, z_t-1 and a_t-1, by one step of a block-diagonal GRU."""
        inputs = torch.cat([self.from_memory(memory), self.from_latent(latent), encoded_action], -1)
        hidden = self.activate(self.shared(inputs) + self.own(memory).flatten(1))
        reset, candidate, update = self.gates(hidden).float().chunk(3, -1)
        target = torch.tanh(reset.sigmoid() * candidate)
        return torch.lerp(memory.view(target.shape), target, (update - 1).sigmoid()).flatten(1)

    def first_memory(self, like: Tensor) -> Tensor:
        """Return the (1, memory) h_0, which is one step on from a zero state and action."""
        widths = (self.size.memory, self.size.latent, self._action_width)
        memory, latent, action = (like.new_zeros(1, width) for width in widths)
        return self.advance(memory, latent, self.encode_actions(action))

    def _probabilities(self, logits: Tensor) -> Tensor:
        return unimix(logits.view(len(logits), self.size.variables, -1))

    def prior(self, memory: Tensor) -> Tensor:
        """Return p(z_t | h_t), as (n, variables, classes)."""
        return self._probabilities(self.prior_net(memory))

    def posterior(self, memory: Tensor, evidence: Tensor) -> Tensor:
        """Return q(z_t | h_t, x_t), shaped as the prior. `evidence` is x_t's projection."""
        return self._probabilities(self.posterior_net(self.recall(memory) + evidence))

    def observe(
        self, memory: Tensor, embeddings: Tensor, actions: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Filter (B, L, ...) embeddings and the (B, L-1, A) actions between them.

        `memory` is that of timestep 0. Returns (B, L, ...) memories, latents and posteriors.
        """
        encoded = self.encode_actions(actions).unbind(1)
        memories: list[Tensor] = []
        latents: list[Tensor] = []
        posteriors: list[Tensor] = []
        for time, evidence in enumerate(self.evidence(embeddings).unbind(1)):
            if time:
                memory = self.advance(memory, latents[-1], encoded[time - 1])
            memories.append(memory)
            posteriors.append(self.posterior(memory, evidence))
            latents.append(draw_one_hot(posteriors[-1]).flatten(1))
        return torch.stack(memories, 1), torch.stack(latents, 1), torch.stack(posteriors, 1)

    def imagine(self, features: Tensor, actions: Tensor) -> Tensor:
        """Imagine one step, and return the next (n, features), sampled from the prior."""
        latent, memory = features.split([self.size.latent, self.size.memory], -1)
        memory = self.advance(memory, latent, self.encode_actions(actions))
        return join_features(draw_one_hot(self.prior(memory)).flatten(1), memory)


def join_features(latent: Tensor, memory: Tensor) -> Tensor:
    return torch.cat([latent, memory], -1)


def kl_divergence(first: Tensor, second: Tensor) -> Tensor:
    """Return KL(first || second) of (n, variables, classes), summed over the variables."""
    return F.kl_div(second.log(), first.log(), reduction="none", log_target=True).sum((-2, -1))
