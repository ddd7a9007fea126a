"""Copies of large arrays and data frames that take memory only where they are written to."""

import hashlib
import mmap
import sys
import tempfile
import weakref
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from amago_like.system.files import write_error

# Below these sizes, of one array and of all together, a plain copy costs less than a mapping.
_SMALLEST_ARRAY_BYTES, _SMALLEST_TOTAL_BYTES = 1 << 12, 1 << 20


class Snapshot:
    """A file with no name that holds the bytes of some arrays, each under its digest."""

    def __init__(self, contents: dict[bytes, np.ndarray]) -> None:
        self.offsets: dict[bytes, int] = {}
        try:
            self.file = tempfile.TemporaryFile()  # noqa: SIM115
            weakref.finalize(self, self.file.close)
            for digest, content in contents.items():
                self.offsets[digest] = self.file.tell()
                self.file.write(content.data)
                self.file.write(bytes(-len(content) % 64))  # keeps the next array aligned
            self.file.flush()
        except OSError as error:
            raise write_error(Path(tempfile.gettempdir()), error) from error


class _PrivateMapping(mmap.mmap):
    """A mapping that keeps its file alive. The system copies a page when it is first written."""

    snapshot: Snapshot


# A snapshot lasts as long as a copy that was made from it.
_snapshots: weakref.WeakValueDictionary[bytes, Snapshot] = weakref.WeakValueDictionary()


def is_instance(value: object, module: str, name: str) -> bool:
    """Do as `isinstance` does, for a class whose module is optional or slow to import."""
    return issubclass(type(value), getattr(sys.modules.get(module), name, ()))


def _is_frame(value: object) -> bool:
    return is_instance(value, "pandas", "DataFrame") or is_instance(value, "pandas", "Series")


def is_table(value: Any) -> bool:
    """Whether a value is a data frame, or an array or a plain tensor of numbers."""
    if type(value) in (np.ndarray, np.memmap, np.recarray):
        return not value.dtype.hasobject
    torch = sys.modules.get("torch")
    if torch and type(value) is torch.Tensor:
        is_plain = value.layout is torch.strided and not value.requires_grad
        return is_plain and value.is_cpu and value.dtype is not torch.bfloat16
    return _is_frame(value)


def copy_tables(tables: Iterable[Any]) -> dict[int, Any]:
    """Return a copy of each table by the id of its original, as `copy.deepcopy` takes them.

    Arrays that are views of one another still are afterwards.
    """
    arrays = [(table, _arrays_in(table)) for table in tables]
    owners = {id(owner): owner for _, own in arrays for owner in map(_owner_of, own)}
    copies = _copy_owners(list(owners.values()))
    result = {}
    for table, own in arrays:
        views = [_same_view(array, copies[id(_owner_of(array))]) for array in own]
        result[id(table)] = _rebuilt(table, views)
    return result


def _pandas_copies_on_write() -> bool:
    return int(sys.modules["pandas"].__version__.partition(".")[0]) >= 3


def _arrays_in(table: Any) -> list[np.ndarray]:
    if is_instance(table, "torch", "Tensor"):
        return [table.numpy()]
    if not _is_frame(table):
        return [table]
    if _pandas_copies_on_write():
        return []
    return [block.values for block in table._mgr.blocks if is_table(block.values)]


def _rebuilt(table: Any, arrays: list[np.ndarray]) -> Any:
    if is_instance(table, "torch", "Tensor"):
        return sys.modules["torch"].from_numpy(arrays[0])
    if not _is_frame(table):
        return arrays[0]
    frame = table.copy(deep=False)
    if not _pandas_copies_on_write():
        remaining = iter(arrays)
        for block in frame._mgr.blocks:
            block.values = next(remaining) if is_table(block.values) else block.values.copy()
    return frame


def _owner_of(array: np.ndarray) -> np.ndarray:
    """Return the contiguous array that this one is a view of, or else the array itself."""
    owner = array
    while isinstance(owner.base, np.ndarray):
        owner = owner.base
    return owner if owner.flags.forc and array.flags.writeable and array.size else array


def _same_view(array: np.ndarray, copied_owner: np.ndarray) -> np.ndarray:
    owner = _owner_of(array)
    if owner is array:
        return copied_owner
    offset = array.ctypes.data - owner.ctypes.data
    view = np.ndarray(array.shape, array.dtype, _bytes_of(copied_owner).data, offset, array.strides)
    return view.view(np.recarray) if isinstance(array, np.recarray) else view


def _order_of(array: np.ndarray) -> Any:
    return "F" if array.flags.fnc else "C"


def _bytes_of(array: np.ndarray) -> np.ndarray:
    return np.asarray(array).ravel(_order_of(array)).view(np.uint8)


def _copy_owners(owners: list[np.ndarray]) -> dict[int, np.ndarray]:
    copies, large = {}, []
    for array in owners:
        if not array.flags.writeable:
            copies[id(array)] = array
        elif isinstance(array, np.memmap) and array.filename and array.mode != "c":
            layout = array.offset, array.shape, _order_of(array)
            copies[id(array)] = np.memmap(array.filename, array.dtype, "c", *layout)
        elif array.nbytes < _SMALLEST_ARRAY_BYTES:
            copies[id(array)] = array.copy("K")
        else:
            large.append(array)
    if sum(array.nbytes for array in large) < _SMALLEST_TOTAL_BYTES:
        return copies | {id(array): array.copy("K") for array in large}
    return copies | _map_privately(large)


def _map_privately(arrays: list[np.ndarray]) -> dict[int, np.ndarray]:
    # Snapshots go by content, since the user may have changed an array since its last copy.
    contents = [_bytes_of(array) for array in arrays]
    digests, repeats = [], Counter[bytes]()
    for content in contents:
        digest = hashlib.sha256(content.data).digest()
        # Two arrays that merely hold the same values must not become one.
        digests.append(digest + b"%d" % repeats[digest])
        repeats[digest] += 1
    snapshots = {digest: found for digest in digests if (found := _snapshots.get(digest))}
    by_digest = dict(zip(digests, contents, strict=True))
    missing = {digest: by_digest[digest] for digest in digests if digest not in snapshots}
    if missing:
        snapshots |= dict.fromkeys(missing, Snapshot(missing))
        _snapshots.update(snapshots)
    mappings: dict[Snapshot, _PrivateMapping] = {}
    copies = {}
    for array, digest in zip(arrays, digests, strict=True):
        snapshot = snapshots[digest]
        if snapshot not in mappings:
            mappings[snapshot] = _PrivateMapping(snapshot.file.fileno(), 0, access=mmap.ACCESS_COPY)
            mappings[snapshot].snapshot = snapshot
        place = mappings[snapshot], snapshot.offsets[digest]
        copy = np.ndarray(array.shape, array.dtype, *place, order=_order_of(array))
        copies[id(array)] = copy.view(np.recarray) if isinstance(array, np.recarray) else copy
    return copies
