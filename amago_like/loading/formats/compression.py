"""Lossless forms of a trajectory file's columns, from which any range of rows is read quickly."""

import math
from collections.abc import Mapping
from typing import Any, BinaryIO, NamedTuple

import numpy as np
import zstandard

from amago_like.loading.formats.shard import RL2S
from amago_like.loading.formats.tensor_file import StoredArray, checked_sizes
from amago_like.spaces import Arrays

_BLOCKS, _BLOCK_ENDS, _REWARDS, _ONES = "blocks/", "block_ends/", "rewards", "action_indices"
# A block holds several frames, so that what they share is stored once, but is quick to decode.
_BLOCK_BYTES, _LEVEL = 1 << 17, 3
_WIDE_ROW_BYTES, _WIDE_ACTION = 64, 64


class CompressedArray(NamedTuple):
    """Blocks of `block_rows` rows, each a Zstandard frame. `edges` has their bytes' bounds."""

    dtype: np.dtype
    shape: tuple[int, ...]
    block_rows: int
    edges: np.ndarray
    blocks: StoredArray

    def read(self, file: BinaryIO, start: int, stop: int) -> np.ndarray:
        first, size = start // self.block_rows, math.prod(self.shape[1:]) * self.dtype.itemsize
        edges = self.edges[first : math.ceil(stop / self.block_rows) + 1].tolist()
        data, parts = self.blocks.read(file, edges[0], edges[-1]).data, []
        decompressor = zstandard.ZstdDecompressor()
        for number, (low, high) in enumerate(zip(edges, edges[1:], strict=False), first):
            block, row = data[low - edges[0] : high - edges[0]], number * self.block_rows
            count = min(self.block_rows, self.shape[0] - row)
            if zstandard.frame_content_size(block) != count * size:
                raise ValueError("a block has the wrong size")
            rows = np.frombuffer(decompressor.decompress(block), self.dtype)
            parts.append(rows.reshape(count, *self.shape[1:])[max(0, start - row) : stop - row])
        return np.concatenate(parts)


class IndexedActions(NamedTuple):
    """Rebuilds `rl2s` from (R,) rewards and the (R, k) indices of one-hot actions; -1 is none."""

    dtype: np.dtype
    shape: tuple[int, ...]
    rewards: CompressedArray
    ones: CompressedArray

    def read(self, file: BinaryIO, start: int, stop: int) -> np.ndarray:
        ones = self.ones.read(file, start, stop)
        rl2s = np.zeros((len(ones), self.shape[1]), self.dtype)
        np.put_along_axis(rl2s, ones + 1, 1, axis=1)  # filler lands on the reward
        rl2s[:, 0] = self.rewards.read(file, start, stop)
        return rl2s


Column = StoredArray | CompressedArray | IndexedActions


def compress(columns: Arrays) -> tuple[Arrays, dict[str, Any]] | None:
    """Return compressed tensors and the facts to open them, or None if the size does not halve."""
    if max(column[0].nbytes for column in columns.values()) < _WIDE_ROW_BYTES:
        return None
    tensors: Arrays = {}
    layout, plain = {}, dict(columns)
    if (ones := _places_of_ones(columns[RL2S][:, 1:])) is not None:
        plain |= {_REWARDS: plain.pop(RL2S)[:, 0].copy(), _ONES: ones}
    compressor = zstandard.ZstdCompressor(_LEVEL, write_checksum=True)
    for name, column in plain.items():
        rows = max(1, _BLOCK_BYTES // max(1, column[0].nbytes))
        starts = range(0, len(column), rows)
        blocks = [compressor.compress(column[start : start + rows].tobytes()) for start in starts]
        tensors[_BLOCKS + name] = np.frombuffer(b"".join(blocks), np.uint8)
        tensors[_BLOCK_ENDS + name] = np.cumsum(list(map(len, blocks)), dtype=np.int64)
        layout[name] = {"dtype": column.dtype.name, "shape": column.shape, "block_rows": rows}
    before, after = (sum(a.nbytes for a in arrays.values()) for arrays in (columns, tensors))
    facts = {"columns": layout, "rl2s_shape": columns[RL2S].shape}
    return (tensors, facts) if 2 * after <= before else None


def _places_of_ones(actions: np.ndarray) -> np.ndarray | None:
    """Return the indices of the ones in (R, A) actions, or None unless they are wide and sparse."""
    if actions.shape[1] < _WIDE_ACTION or 8 * np.count_nonzero(actions[-1]) > actions.shape[1]:
        return None
    rows, places = np.nonzero(actions)
    if (actions[rows, places] != 1).any():
        return None
    counts = np.bincount(rows, minlength=len(actions))
    ones = np.full((len(actions), max(1, counts.max())), -1, np.int32)
    ones[rows, np.arange(len(rows)) - (counts.cumsum() - counts)[rows]] = places
    return ones


def open_columns(
    file: BinaryIO, arrays: Mapping[str, StoredArray], facts: Mapping[str, Any]
) -> dict[str, Column]:
    found = {}
    for name, own in facts["columns"].items():
        shape, (rows,) = checked_sizes(own["shape"]), checked_sizes([own["block_rows"]])
        edges, blocks = np.append(0, arrays[_BLOCK_ENDS + name].read(file)), arrays[_BLOCKS + name]
        in_order = edges.dtype == np.int64 and (np.diff(edges) > 0).all()
        if not (in_order and rows and len(edges) == math.ceil(shape[0] / rows) + 1):
            raise ValueError(f"the blocks of '{name}' do not fit its rows")
        found[name] = CompressedArray(np.dtype(own["dtype"]), shape, rows, edges, blocks)
    if RL2S in found:
        return dict(found)
    shape, parts = checked_sizes(facts["rl2s_shape"]), (found.pop(_REWARDS), found.pop(_ONES))
    if parts[0].shape != shape[:1] or parts[1].shape[0] != shape[0] or parts[1].shape[1] > shape[1]:
        raise ValueError("its rewards and actions do not fit each other")
    return {RL2S: IndexedActions(np.dtype(np.float32), shape, *parts), **found}
