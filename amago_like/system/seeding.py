"""Random streams. Each follows from the run's seed and a label, so none needs saving."""

import hashlib
import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch


def derive_seed(*labels: int | str) -> int:
    """Return a 63-bit seed that differs whenever any label does."""
    digest = hashlib.blake2b("/".join(map(str, labels)).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little") >> 1


def short_seed(seed: int) -> int:
    """Return 31 bits of a seed, for libraries and envs that take no more."""
    return seed % 2**31


def seed_torch(seed: int) -> None:
    # torch.manual_seed also visits every other back end, which is slow for once a batch.
    torch.default_generator.manual_seed(seed)
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed(seed)


def seed_globals(seed: int) -> None:
    """Seed the generators that users' envs and datasets tend to draw from."""
    random.seed(seed)
    np.random.seed(short_seed(seed))
    seed_torch(seed)


@contextmanager
def borrowed_globals(seed: int) -> Iterator[None]:
    """Seed the global generators for a block, then put them back as they were."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    with torch.random.fork_rng(devices=[]):
        random.seed(seed)
        np.random.seed(short_seed(seed))
        torch.default_generator.manual_seed(seed)
        try:
            yield
        finally:
            random.setstate(python_state)
            np.random.set_state(numpy_state)
