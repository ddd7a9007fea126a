"""Names of trajectory files, and opening one whatever its format."""

import errno
import re
import secrets
import tokenize
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from zstandard import ZstdError

from amago_like.errors import ConfigError, FormatError, RunError
from amago_like.hindsight import FrozenTraj
from amago_like.loading.formats import npz_format, shard_format
from amago_like.loading.formats.shard import EXTRAS, Shard
from amago_like.system.files import PASSING_ERRORS, PathLike, UnreachableError
from amago_like.trajectory import Trajectory

__all__ = ["get_path_to_trajs", "load_traj_from_disk", "read_trajectories"]

MAX_FILE_BYTES = 4 << 30
HELD_OUT = "held_out"  # the folder of logged episodes that a run does not train on
_BUFFER_FOLDERS = ("fifo", "protected", HELD_OUT)
_NAME = re.compile(r".*_([0-9a-f]{8})_(\d+(?:\.\d+)?)\.\w+")
# What the parsers underneath raise for bytes that are not what they expect.
_DAMAGE = (
    ZstdError,
    AttributeError,
    OverflowError,
    zipfile.BadZipFile,
    zlib.error,
    tokenize.TokenError,
    EOFError,
    LookupError,
    OSError,
    RuntimeError,
    SyntaxError,
    TypeError,
    ValueError,
)


def get_path_to_trajs(dset_root: PathLike, dset_name: str, fifo: bool) -> str:
    return str(Path(dset_root, dset_name, "buffer", "fifo" if fifo else "protected"))


def file_name(env_name: str, unix_microseconds: int, suffix: str, writer: str = "") -> str:
    """Return a file's name. `writer` is 8 hex digits, and only one writer's times are ordered."""
    plain = re.sub(r"[^A-Za-z0-9.-]+", "-", env_name.replace("_", "")).strip(".-")[:80] or "env"
    seconds, fraction = divmod(unix_microseconds, 10**6)
    return f"{plain}_{writer or secrets.token_hex(4)}_{seconds}.{fraction:06d}{suffix}"


def writer_and_time(name: str) -> tuple[str, float] | None:
    match = _NAME.fullmatch(name)
    return (match[1], float(match[2])) if match else None


def time_in_name(name: str) -> float | None:
    return found[1] if (found := writer_and_time(name)) else None


@contextmanager
def reading(path: Path | None) -> Iterator[None]:
    """Report any kind of damage as a `FormatError` that names the file."""
    try:
        yield
    except (FormatError, FileNotFoundError):
        raise
    except PermissionError as error:
        raise FormatError(f"{path} may not be read by this user.") from error
    except _DAMAGE as error:
        number = getattr(error, "errno", None)
        if number in (errno.EMFILE, errno.ENFILE):  # the process is at fault, not the file
            raise RunError(f"Cannot open {path}. Are too many files open?") from error
        if number == errno.ENOMEM:
            raise
        if number in PASSING_ERRORS:
            raise UnreachableError(f"Cannot read {path} for now ({error}).") from error
        raise FormatError(f"{path} is damaged or not a trajectory file ({error!r}).") from error


def inspect_file(path: Path, max_bytes: int = MAX_FILE_BYTES) -> Shard:
    if path.suffix in (".traj", ".pkl", ".pickle"):
        raise FormatError(
            f"{path} is a pickle, which is never loaded because it can run code. "
            "Have AMAGO save with save_trajs_as='npz'."
        )
    with reading(path):
        size = path.stat().st_size
        if path.suffix not in (npz_format.SUFFIX, shard_format.SUFFIX) or not path.is_file():
            raise FormatError(f"{path} is not a trajectory file (.safetensors or .npz).")
        if size > max_bytes:
            raise FormatError(f"{path} has {size:,} bytes; the limit is {max_bytes:,}.")
        if path.suffix == npz_format.SUFFIX:
            shard = npz_format.inspect(path, max_bytes)
        else:
            shard = shard_format.inspect(path)
    if any(dtype.kind not in "biuf" for _, dtype in shard.layout.values()):
        raise FormatError(f"{path} holds arrays that are not numbers.")
    if shard.nbytes > max_bytes:
        raise FormatError(f"{path} unpacks to {shard.nbytes:,} bytes; the limit is {max_bytes:,}.")
    return shard


def load_columns(shard: Shard) -> None:
    with reading(shard.path):
        columns = shard.rows(0, shard.row_count)
    for name, column in columns.items():
        if name in shard.checksums and zlib.crc32(column.data) != shard.checksums[name]:
            raise FormatError(f"{shard.path} is damaged: the checksum of '{name}' does not match.")
        if not name.startswith(EXTRAS) and not np.isfinite(column).all():
            raise FormatError(f"{shard.path} has NaN or infinite values in '{name}'.")
    shard.columns = columns


def buffer_folders(root: Path) -> list[Path]:
    """Return the folders of episodes in a run folder or a buffer. A plain folder has none."""
    for parent in (root / "buffer", root):
        if found := [parent / name for name in _BUFFER_FOLDERS if (parent / name).is_dir()]:
            return found
    return []


def files_in(folder: Path) -> list[Path]:
    """Return a folder's files, oldest first, without the hidden ones that are being written."""
    try:
        files = [file for file in folder.iterdir() if not file.name.startswith(".")]
    except OSError as error:
        raise ConfigError(f"Cannot read {folder}: {error.strerror}.") from error
    return sorted(files, key=lambda file: (time_in_name(file.name) or 0, file.name))


def read_trajectories(path: PathLike) -> list[Trajectory]:
    """Return every trajectory in a file of any format, or in a folder of them, oldest first."""
    path = Path(path)
    if path.is_dir():
        return [one for file in files_in(path) for one in read_trajectories(file)]
    shard = inspect_file(path)
    load_columns(shard)
    return shard.trajectories()


def load_traj_from_disk(path: PathLike) -> FrozenTraj:
    """Return the trajectory in a file that holds just one, such as an `.npz`."""
    trajectories = read_trajectories(path)
    if len(trajectories) != 1:
        raise FormatError(f"{path} holds {len(trajectories)} trajectories. Use read_trajectories.")
    return FrozenTraj.copy_of(trajectories[0])
