"""Generalised advantage estimation (Schulman et al., 2016), joined across fragments."""

import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from amago_like.loading.protocols import RankGroup
from amago_like.methods.ppo.fragments import PLACE
from amago_like.trajectory import Trajectory


class _Link(NamedTuple):
    """What a fragment's neighbours need to know of it. It is all that ranks exchange."""

    stream: int
    number: int
    length: int
    start_time: int
    first_value: float
    first_advantage: float
    last_value: float


def joined_advantages(
    fragments: Sequence[Trajectory],
    values: Sequence[np.ndarray],
    gamma: float,
    gae_lambda: float,
    gather: Callable[[list[_Link]], list[list[_Link]]],
) -> list[np.ndarray]:
    """Return (n,) advantages for each fragment, from its (n+1,) values in reward units.

    Each fragment first bootstraps from its own last value. If the next fragment of its episode is
    on any rank, one correction then gives the advantages that the unbroken episode would have.
    """
    decay = gamma * gae_lambda
    alone, links = [], []
    for fragment, value in zip(fragments, values, strict=True):
        deltas = fragment.rews[:, 0] + gamma * value[1:] - value[:-1]
        if fragment.terminated:
            deltas[-1] -= gamma * value[-1]
        # A_t = delta_t + decay * A_t+1, from the last step back to the first.
        backwards = itertools.accumulate(deltas[::-1].tolist(), lambda later, d: d + decay * later)
        alone.append(np.array(list(backwards))[::-1])
        ends = float(value[0]), float(alone[-1][0]), float(value[-1])
        stream, number = fragment.notes[PLACE][0].tolist()
        links.append(_Link(stream, number, len(fragment), fragment.start_time, *ends))

    everyones = {link[:2]: link for theirs in gather(links) for link in theirs}
    corrections = dict.fromkeys(everyones, 0.0)  # to each fragment's last step
    for link in sorted(everyones.values(), reverse=True):
        after = everyones.get((link.stream, link.number + 1))
        if after is not None and after.start_time == link.start_time + link.length:
            onward = after.first_advantage + corrections[after[:2]] * decay ** (after.length - 1)
            corrections[link[:2]] = gamma * (after.first_value - link.last_value) + decay * onward
    return [
        own + corrections[link[:2]] * decay ** np.arange(link.length)[::-1]
        for own, link in zip(alone, links, strict=True)
    ]


def pooled_moments(values: np.ndarray, ranks: RankGroup) -> tuple[float, float]:
    """Return the mean and the standard deviation over all ranks."""
    of_each_rank = ranks.gather((len(values), values.sum(), values @ values))
    count, total, squares = np.sum(of_each_rank, axis=0)
    mean = total / count
    return mean, max(0.0, squares / count - mean**2) ** 0.5
