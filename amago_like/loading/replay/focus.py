"""Spends more of each batch on the newest steps and on the best episodes."""

import numpy as np

from amago_like.loading.formats.shard import Shard
from amago_like.loading.replay.sampler import Draw, seeded_uniforms
from amago_like.loading.replay.store import TrajectoryStore

_ALWAYS_RECENT = 10_000  # steps: fewer would be learned by heart
_FAR_OUT = 3  # interquartile ranges above the upper quartile (Tukey, 1977)


class Focus:
    """See `DiskTrajDataset` for the arguments."""

    def __init__(self, best_share: float, recent_share: float, best_above: float | None) -> None:
        self._best_above = best_above
        self._best_share, self._recent_share = best_share, recent_share
        self._best = np.empty(0, np.int64)  # trajectory numbers
        self._best_among: tuple[int, ...] | None = None

    def draws(self, store: TrajectoryStore, seed: int, window: int, recent: bool = True) -> Draw:
        """Return a drawing function. Without `recent`, old steps are as likely as new ones."""
        best = self._best_of(store) if self._best_share else self._best
        sampler = store.sampler
        sums = store.fifo.index.cumulative_weights(window)
        in_fifo = int(sums[-1] - sums[0])
        # The oldest trajectories have the first numbers, so skipping them shifts the uniforms.
        stale = max(0.0, in_fifo - max(_ALWAYS_RECENT, self._recent_share * in_fifo))
        stale = stale / max(1, sampler.total_weight(window)) if recent else 0.0

        def draw(count: int) -> tuple[np.ndarray, np.ndarray]:
            kind, which, where = seeded_uniforms(seed, 3 * count).reshape(count, 3).T
            numbers = sampler.pick(stale + which * (1 - stale), window)
            if len(best):
                among_best = best[(which * len(best)).astype(np.int64)]
                numbers = np.where(kind < self._best_share, among_best, numbers)
            return numbers, where

        return draw

    def _best_of(self, store: TrajectoryStore) -> np.ndarray:
        while (among := (store.fifo.start, len(store.fifo), len(store.protected))) != (
            self._best_among
        ):
            returns = _returns_in(store)
            if returns is None:
                continue
            self._best_among = among
            self._best = np.flatnonzero(self._are_best(returns) if len(returns) else [])
        return self._best

    def _are_best(self, returns: np.ndarray) -> np.ndarray:
        if self._best_above is not None:
            return returns >= np.quantile(returns, self._best_above)
        # Favouring merely good returns would favour luck, and make the critics optimistic.
        lower, upper = np.percentile(returns, [25, 75])
        return returns > upper + _FAR_OUT * (upper - lower)


def _returns_in(store: TrajectoryStore) -> np.ndarray | None:
    """By trajectory number. None if a file had gone bad, which changes the numbers."""
    parts, passed = [np.empty(0)], 0
    for queue in (store.fifo, store.protected):
        for shard, end in zip(queue.shards, queue.ends, strict=True):
            if (live := end - queue.start) <= 0:
                continue
            returns = shard.known_returns
            if returns is None:
                returns = store.read(passed + live - 1, lambda own, _: Shard.returns(own))
            if returns is None:
                return None
            parts.append(returns[-live:])
        passed += len(queue)
    return np.concatenate(parts)
