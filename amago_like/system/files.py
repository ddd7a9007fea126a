"""Atomic writes, and reads that unpickle nothing."""

import errno
import functools
import hashlib
import io
import json
import os
import pickle
import secrets
import time
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any, ParamSpec, TypeVar

from amago_like.errors import ConfigError, FormatError, RunError

PathLike = str | os.PathLike[str]
PARTIAL_SUFFIX = ".partial"
OUR_MARK = "Written by amago_like"
PASSING_ERRORS = (errno.ESTALE, errno.EIO)
_RETRY_SECONDS = (0.01, 0.05, 0.25)
_DAMAGE = (zipfile.BadZipFile, RuntimeError, EOFError, ValueError, LookupError, OverflowError)
P = ParamSpec("P")
T = TypeVar("T")


@contextmanager
def atomic_write(path: Path, durable: bool = False, private: bool = False) -> Iterator[IO[bytes]]:
    """Write under a temporary name, then rename.

    `durable` calls fsync first, so that the file also survives a power cut. A `private` file is
    readable by its owner alone.
    """
    partial = path.with_name(f".{secrets.token_hex(6)}{PARTIAL_SUFFIX}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with open(partial, "wb", opener=open_privately if private else None) as file:
            yield file
            if durable:
                file.flush()
                os.fsync(file.fileno())
        os.replace(partial, path)
        if durable:
            sync_folder(path.parent)
    except OSError as error:
        raise write_error(path, error) from error
    finally:
        with suppress(FileNotFoundError, NotADirectoryError):
            partial.unlink()


def open_privately(path: str, flags: int) -> int:
    """Open a file for `open`, as its `opener`, so that a new one is readable by its owner alone."""
    return os.open(path, flags, 0o600)


def sync_folder(folder: Path) -> None:
    """fsync a folder, so that a rename is durable before anything older is deleted."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno != errno.EINVAL:  # some network file systems have no such call
            raise
    finally:
        os.close(descriptor)


def write_error(path: Path, error: OSError) -> RunError:
    return RunError(f"Cannot write {path}: {error.strerror}. Files saved earlier are intact.")


def retrying(read: Callable[P, T]) -> Callable[P, T]:
    """Retry a function that opens a file, since a network file system's errors often pass."""

    @functools.wraps(read)
    def retried(*args: P.args, **kwargs: P.kwargs) -> T:
        for seconds in _RETRY_SECONDS:
            try:
                return read(*args, **kwargs)
            except OSError as error:
                if error.errno not in PASSING_ERRORS:
                    raise
            time.sleep(seconds)
        return read(*args, **kwargs)

    return retried


def require_writable(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        probe = folder / f".{secrets.token_hex(6)}{PARTIAL_SUFFIX}"
        probe.touch()
        probe.unlink()
    except OSError as error:
        raise ConfigError(
            f"Cannot write to the folder {folder}: {error.strerror}. Choose another folder."
        ) from error


def require_replaceable(flag: str, path: Path) -> None:
    """Refuse to write over a picture or a video, unless it has `OUR_MARK` in its metadata."""
    try:
        if not os.path.lexists(path) or OUR_MARK.encode() in path.read_bytes():
            return
    except OSError as error:
        raise ConfigError(f"{flag} {path} cannot be replaced: {error.strerror}.") from error
    raise ConfigError(
        f"{flag} {path} exists, and amago_like did not write it. Choose another name, or delete it."
    )


def digest(content: bytes) -> str:
    """Return a short checksum, which tells later whether a file is still as it was written."""
    return hashlib.sha256(content).hexdigest()[:16]


def write_text(path: Path, text: str, private: bool = False) -> None:
    with atomic_write(path, private=private) as file:
        file.write(text.encode())


def write_json(path: Path, content: Any, private: bool = False) -> None:
    write_text(path, json.dumps(content, indent=2, ensure_ascii=False) + "\n", private)


@retrying
def read_json(path: Path) -> dict[str, Any]:
    """Return the JSON object that a file holds."""
    try:
        content = json.loads(path.read_text(encoding="utf-8-sig"))
    except (ValueError, RecursionError) as error:
        raise FormatError(f"{path} is not valid JSON: {error}") from error
    if not isinstance(content, dict):
        raise FormatError(f"{path} is damaged: it does not hold a JSON object.")
    return content


def write_tensors(path: Path, content: Any, durable: bool = False) -> None:
    import torch  # not at the top, since the command's help imports this module

    # Serialised in memory, because torch reports a full disk as an internal assertion.
    buffer = io.BytesIO()
    torch.save(content, buffer)
    with atomic_write(path, durable) as file:
        file.write(buffer.getbuffer())


@retrying
def read_tensors(path: Path) -> Any:
    """Load tensors and plain values onto the CPU, after checking the file's checksums."""
    import torch

    with open(path, "rb") as file:
        try:
            with zipfile.ZipFile(file) as archive:
                if any(item.compress_type != zipfile.ZIP_STORED for item in archive.infolist()):
                    raise FormatError(f"{path} is compressed, so torch did not write it.")
                if archive.testzip() is not None:
                    raise FormatError(f"{path} is damaged: a checksum does not match.")
            file.seek(0)
            return torch.load(file, map_location="cpu", weights_only=True)
        except pickle.UnpicklingError as error:
            raise FormatError(
                f"{path} holds pickled objects, which are never loaded because they can run code."
            ) from error
        except FormatError:
            raise
        except (*_DAMAGE, OSError) as error:
            if getattr(error, "errno", None) in PASSING_ERRORS:
                raise
            raise FormatError(f"{path} is damaged, or is not a torch file: {error}") from error


class NewerFormatError(FormatError):
    """A later release wrote the file. It is intact, so nothing should fall back to an older one."""


class UnreachableError(FormatError):
    """The file system has failed, and the file may be intact, so it is worth trying again later."""


def check_version(path: Path, found: Any, supported: int) -> None:
    if not isinstance(found, int):
        raise FormatError(f"{path} has no format version, so amago_like did not write it.")
    if found > supported:
        raise NewerFormatError(
            f"{path} has format version {found}; this release reads up to {supported}. "
            "Upgrade amago_like."
        )


def cache_home() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "amago_like")
