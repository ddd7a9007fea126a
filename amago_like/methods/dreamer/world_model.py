"""The world model and its losses. Shapes: B windows of L timesteps, n of them real."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from gymnasium import spaces
from torch import Tensor, nn

from amago_like.loading import Batch
from amago_like.methods.dreamer.layers import TwoHot, head, linear
from amago_like.methods.dreamer.observations import Decoder, Encoder, ObservationSpec
from amago_like.methods.dreamer.rssm import RSSM, join_features, kl_divergence
from amago_like.methods.dreamer.size import DreamerSize
from amago_like.nets.layers.packing import Packing
from amago_like.nets.layers.precision import full_precision
from amago_like.nets.tstep_encoders import Observations
from amago_like.settings import NonNegative, configurable

_CONTEXT_STEPS = 5


class Filtered(NamedTuple):
    """A batch's real timesteps, each (n, ...), with their posterior states."""

    packing: Packing
    obs: Observations
    embeddings: Tensor
    memories: Tensor
    posteriors: Tensor
    features: Tensor


@configurable("methods.dreamer")
class WorldModel(nn.Module):
    """DreamerV3's world model: an encoder, an RSSM, and reward, continue and decoder heads.

    Args:
        action_width, size, two_hot: The action's width, the `DreamerSize` and the reward's two-hot
            coding, which the agent passes.
        decoder: True reconstructs observations, as DreamerV3 does. False has the state predict
            the encoder's output instead, as R2-Dreamer does, which is cheaper on images.
        input_keys: A regular expression for the observation keys that are read.
        free_nats: Free bits: a timestep's KL losses are clipped below at this many nats.
        dynamics_weight: Scale of the dynamics loss, KL(sg(posterior) || prior).
        representation_weight: Scale of the representation loss, KL(posterior || sg(prior)).
        reconstruction_weight: Scale of the decoder's squared error.
        redundancy_weight: Scale of the Barlow Twins loss that replaces it when there is no decoder.
        off_diagonal_weight: Barlow Twins' weight on the off-diagonal cross-correlations.
    """

    def __init__(
        self,
        obs_space: spaces.Dict,
        action_width: int,
        size: DreamerSize,
        two_hot: TwoHot,
        decoder: bool = True,
        input_keys: str = ".*",
        free_nats: NonNegative = 1.0,
        dynamics_weight: NonNegative = 1.0,
        representation_weight: NonNegative = 0.1,
        reconstruction_weight: NonNegative = 1.0,
        redundancy_weight: NonNegative = 0.05,
        off_diagonal_weight: NonNegative = 5e-4,
    ) -> None:
        super().__init__()
        self.free_nats, self.off_diagonal_weight = free_nats, off_diagonal_weight
        self.loss_weights = {
            "Dynamics Loss": dynamics_weight,
            "Representation Loss": representation_weight,
            "Image Loss": reconstruction_weight,
            "Vector Loss": reconstruction_weight,
            "Redundancy Loss": redundancy_weight,
        }
        self.two_hot = two_hot
        spec = ObservationSpec(obs_space, input_keys)
        self.encoder = Encoder(spec, size)
        self.rssm = RSSM(size, self.encoder.width, action_width)
        self.reward_head = head(size.features, size.units, 1, len(two_hot.bins), scale=0)
        self.continue_head = head(size.features, size.units, 1, 1)
        self.decoder = Decoder(spec, size) if decoder else None
        if not decoder:
            self.projection = linear(size.features, self.encoder.width, bias=False)

    def filter(self, batch: Batch) -> Filtered:
        """Infer the posterior states. A window in mid-episode starts from its stored h_t."""
        packing = batch.packing()
        obs = {key: packing.pack(values) for key, values in batch.obs.items()}
        if self.training:
            self.encoder.spec.observe(obs)
        embeddings = self.encoder(obs)
        start = self.rssm.first_memory(batch.rl2s).expand(packing.rows, -1)
        if batch.states is not None:
            start = torch.where(batch.time_idxs[:, 0] == 0, start, batch.states.float())
        padded = self.rssm.observe(start.contiguous(), packing.unpack(embeddings), batch.actions)
        memories, latents, posteriors = map(packing.pack, padded)
        features = join_features(latents, memories)
        return Filtered(packing, obs, embeddings, memories, posteriors, features)

    def losses(
        self, filtered: Filtered, rewards: Tensor, terminal: Tensor
    ) -> tuple[dict[str, Tensor], Tensor]:
        """Return the unweighted losses and the priors. `rewards` led to each of n timesteps."""
        features, posteriors = filtered.features, filtered.posteriors
        priors = self.rssm.prior(filtered.memories)
        divergences = {
            "Dynamics Loss": kl_divergence(posteriors.detach(), priors),
            "Representation Loss": kl_divergence(posteriors, priors.detach()),
        }
        errors = {name: nats.clamp(min=self.free_nats) for name, nats in divergences.items()}
        errors["Reward Loss"] = self.two_hot.loss(self.reward_head(features), rewards[:, None])
        errors["Continue Loss"] = F.binary_cross_entropy_with_logits(
            self.continue_head(features)[:, 0].float(), 1 - terminal, reduction="none"
        )
        if self.decoder is not None:
            errors |= self.decoder.errors(features, filtered.obs)
        losses = {name: filtered.packing.mean(values) for name, values in errors.items()}
        if self.decoder is None:
            predicted, target = self.projection(features), filtered.embeddings.detach()
            weight, real = self.off_diagonal_weight, filtered.packing.real
            losses["Redundancy Loss"] = redundancy(predicted, target, weight, real)
        return losses, priors

    def predict(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """Return the reward for reaching each state, and the chance that it is not terminal."""
        continues = self.continue_head(features)[..., 0].float().sigmoid()
        return self.two_hot.mean(self.reward_head(features)), continues

    def predict_images(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """Return the true and the predicted (B, L, height, width, channels), from 0 to 1.

        After the first few timesteps, the prediction is open-loop: it is given only the actions.
        """
        assert self.decoder is not None
        filtered = self.filter(batch)
        features = list(filtered.packing.unpack(filtered.features)[:, :_CONTEXT_STEPS].unbind(1))
        for actions in batch.actions[:, len(features) - 1 :].unbind(1):
            features.append(self.rssm.imagine(features[-1], actions))
        predicted = self.decoder.image(filtered.packing.pack(torch.stack(features, 1)))
        first_image = slice(self.decoder.spec.image_channels[0])
        truth = self.decoder.spec.image(filtered.obs)[..., first_image]
        return filtered.packing.unpack(truth), filtered.packing.unpack(predicted[..., first_image])


def redundancy(
    first: Tensor, second: Tensor, off_diagonal_weight: float, real: Tensor | None = None
) -> Tensor:
    """Return the Barlow Twins loss (Zbontar et al., 2021) over two matrices' `real` rows."""
    counts = torch.ones_like(first[:, :1], dtype=torch.bool) if real is None else real[:, None]
    rows = counts.sum()

    def standardized(x: Tensor) -> Tensor:
        centred = (x - (x * counts).sum(0) / rows) * counts
        return centred / (torch.linalg.vector_norm(centred, dim=0) * (rows - 1).rsqrt() + 1e-8)

    with full_precision(first.device):
        correlation = standardized(first.float()).T @ standardized(second.float()) / rows
    diagonal = correlation.diagonal()
    off_diagonal = correlation.square().sum() - diagonal.square().sum()
    return (diagonal - 1).square().sum() + off_diagonal_weight * off_diagonal
