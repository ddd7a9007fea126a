"""Text as word ids. Hashing needs no vocabulary, so every process agrees on them."""

import functools
import re
import zlib

import numpy as np
from gymnasium import spaces

__all__ = ["Tokens"]

# Stored trajectories hold these ids, so neither number nor the hash may ever change.
WORDS, VOCABULARY = 32, 4096


class Tokens(spaces.Box):
    """The first `words` words of a text, as ids from 1, padded on the right with 0."""

    def __init__(self, words: int = WORDS, vocabulary: int = VOCABULARY) -> None:
        super().__init__(0, vocabulary - 1, (words,), np.int32)


def holds_text(space: spaces.Space) -> bool:
    """Return whether it is Gymnasium's Text, or a space of strings like MiniGrid's missions."""
    return isinstance(space, spaces.Text) or getattr(space.dtype, "kind", None) == "U"


@functools.lru_cache(maxsize=4096)
def tokenize(text: str) -> np.ndarray:
    words = re.findall(r"\w+|[^\w\s]", text.lower())[:WORDS]
    ids = [1 + zlib.crc32(word.encode()) % (VOCABULARY - 1) for word in words]
    return np.array(ids + [0] * (WORDS - len(ids)), np.int32)
