"""What is done along a batch's time axis: unrolling a state, n-step targets and masked means."""

import itertools
from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from amago_like.loading import Batch
from amago_like.nets.layers.statistics import mean_over_ranks

MaskEditor = Callable[[Batch, Tensor, Tensor], Tensor]


def unroll(
    advance: Callable[[slice, Tensor], tuple[Tensor, Tensor]], states: Tensor, cuts: Sequence[int]
) -> tuple[Tensor, Tensor]:
    """Run a recurrent encoder over a batch's rows, from their stored (B, layers, ...) states.

    `advance` maps a span of timesteps and a (layers, B, ...) state to features and the next state.
    Returns (B, L, D) features, and the (B, K, layers, ...) states before the K timesteps `cuts`.
    """
    state, features, before = states.transpose(0, 1).contiguous(), [], []
    for start, stop in itertools.pairwise([0, *cuts, None]):
        if start:
            before.append(state.detach().transpose(0, 1))
        part, state = advance(slice(start, stop), state.clone())
        features.append(part)
    return torch.cat(features, dim=1), torch.stack(before, dim=1)


class Steps:
    """The T real timesteps of a batch, row after row, with a leading axis of 1.

    Each row's last timestep only serves to bootstrap from, and its burn-in only to warm up the
    state. They are given a zero action and reward, and no weight in any mean.

    Attributes:
        actions: (1, T, A).
        rewards, dones: (1, T, 1, 1), which broadcasts over (1, T, G, 1).
        acted: (1, T, 1, 1), false at those timesteps.
    """

    def __init__(self, batch: Batch) -> None:
        self.batch = batch
        self.packing, self.transitions = batch.packing(), batch.transition_count()
        self.acted = batch.acted().view(1, -1, 1, 1)
        self._weights = self.acted.flatten() / self.transitions
        self.times = self.packing.pack(batch.time_idxs).flatten()

        joined = torch.cat([batch.rews, batch.dones, batch.actions], dim=-1).float()
        packed = self.packing.pack(F.pad(joined, (0, 0, 0, 1)))
        packed = torch.where(self.acted.view(-1, 1), packed, 0)[None]
        self.rewards, self.dones = packed[:, :, 0, None, None], packed[:, :, 1, None, None]
        self.actions = packed[:, :, 2:]

    @property
    def previous_rewards(self) -> Tensor:
        """(1, T, 1, 1): the reward of the step that led to each timestep."""
        return self.packing.pack(self.batch.rl2s[..., 0]).view_as(self.rewards)

    def targets(
        self,
        rewards: Tensor,
        values: Tensor,
        gammas: Tensor,
        n_step: int | None,
        decay: Tensor | float = 1.0,
    ) -> Tensor:
        """Return (1, T, G, 1) λ-returns, bootstrapped in full where a window ends.

        Args:
            values: (1, T, G, 1) values of each timestep's own state.
            n_step: The most rewards in a return. None takes all that the window has.
            decay: λ. A tensor has each step's, by which its return counts towards the step before.
        """
        discounts = gammas[:, None] * (1 - self.dones)
        if n_step is not None:
            targets = torch.addcmul(rewards, discounts, values.roll(-1, dims=1))
            for _ in range(n_step - 1):
                onward = torch.where(self.acted, values.lerp(targets, decay), values)
                targets = torch.addcmul(rewards, discounts, onward.roll(-1, dims=1))
            return targets
        discounts = discounts * self.acted
        carried = discounts * (decay * self.acted).roll(-1, dims=1)
        targets = torch.addcmul(rewards, discounts - carried, values.roll(-1, dims=1))
        # Each pass doubles the span that has been summed.
        for doubling in range((self.packing.width - 2).bit_length()):
            targets = torch.addcmul(targets, carried, targets.roll(-(2**doubling), dims=1))
            carried = carried * carried.roll(-(2**doubling), dims=1)
        return targets

    def pad(self, values: Tensor) -> Tensor:
        """(1, T, ...) to (B, L-1, ...), with zeros where there is no transition."""
        acted = self.acted.view(-1, *[1] * (values.ndim - 2))
        return self.packing.unpack(torch.where(acted, values.squeeze(0), 0))[:, :-1]

    def pad_mask(self, like: Tensor) -> Tensor:
        """True for the real transitions of a (B, L-1, ...) tensor."""
        real = self.packing.unpack(self.acted.flatten())[:, :-1]
        return real.view(*real.shape, *[1] * (like.ndim - 2)).expand_as(like).clone()

    def mean(self, values: Tensor) -> Tensor:
        """Of (1, T, ...) values, over all axes and the real transitions."""
        weights = self._weights.view(1, -1, *[1] * (values.ndim - 2))
        return (values * weights).sum() * (len(self._weights) / values.numel())

    def edited_mean(self, values: Tensor, edit_mask: MaskEditor) -> tuple[Tensor, Tensor]:
        """The mean under a user's mask, and how many transitions that mask keeps."""
        padded = self.pad(values)
        real = self.pad_mask(padded)
        mask = edit_mask(self.batch, padded, real.clone()).bool() & real
        kept = mask.sum(dtype=torch.float32)
        # The learner weights each rank's loss by its real transitions. Undoing that here, and
        # dividing by the mask's count on all ranks, gives the mean over the joined batch.
        counts = mean_over_ranks(torch.stack([kept, kept.new_zeros(()) + self.transitions]))
        divisor = (counts[0] + 1e-5) * self.transitions / counts[1]
        return torch.where(mask, padded, 0).sum() / divisor, kept / mask[0, 0].numel()
