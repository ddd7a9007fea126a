"""Atomic writes, and reads that unpickle nothing."""

import errno
import io
import json
import os
import pickle
import secrets
import time
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

from amago_like.errors import ConfigError, FormatError, RunError

__all__: list[str] = []

PathLike = str | os.PathLike[str]
PARTIAL_SUFFIX = ".partial"
ABANDONED_AFTER_SECONDS = 3600


@contextmanager
def atomic_write(path: Path, durable: bool = False) -> Iterator[IO[bytes]]:
    """Write under a temporary name, then rename.

    `durable` calls fsync first, so that the file also survives a power cut.
    """
    partial = path.with_name(f".{secrets.token_hex(6)}{PARTIAL_SUFFIX}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with open(partial, "wb") as file:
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


def remove_if_abandoned(partial: Path) -> None:
    """Delete a killed writer's leftover. A young one may belong to a live process."""
    with suppress(FileNotFoundError):
        if time.time() - partial.stat().st_mtime > ABANDONED_AFTER_SECONDS:
            partial.unlink()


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


def write_text(path: Path, text: str) -> None:
    with atomic_write(path) as file:
        file.write(text.encode())


def write_json(path: Path, content: Any) -> None:
    write_text(path, json.dumps(content, indent=2, ensure_ascii=False) + "\n")


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_text(encoding="utf-8"))
    except ValueError as error:
        raise FormatError(f"{path} is not valid JSON: {error}") from error


def write_tensors(path: Path, content: Any, durable: bool = False) -> None:
    import torch  # not at the top, since the command's help imports this module

    # Serialised in memory, because torch reports a full disk as an internal assertion.
    buffer = io.BytesIO()
    torch.save(content, buffer)
    with atomic_write(path, durable) as file:
        file.write(buffer.getbuffer())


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
        except (zipfile.BadZipFile, RuntimeError, EOFError, UnicodeError) as error:
            raise FormatError(f"{path} is damaged, or is not a torch file: {error}") from error


class NewerFormatError(FormatError):
    """The file is intact, so nothing should quietly fall back to an older one."""


def check_version(path: Path, found: Any, supported: int) -> None:
    if not isinstance(found, int):
        raise FormatError(f"{path} has no format version, so amago_like did not write it.")
    if found > supported:
        raise NewerFormatError(
            f"{path} has format version {found}; this release reads up to {supported}. "
            "Upgrade amago_like."
        )
