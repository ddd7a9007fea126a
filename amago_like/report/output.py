"""Writes results into a folder that the user shares, and never replaces a file of the user's."""

import os
from collections.abc import Mapping
from pathlib import Path

from amago_like.errors import ConfigError
from amago_like.system.files import atomic_write, digest, read_json, write_json


def replace_own_files(manifest: Path, files: Mapping[str, bytes]) -> None:
    """Write the files beside `manifest`, in place of those that the last call wrote.

    The manifest lists each file with its checksum. A file that it does not list, or that has been
    edited, is the user's. If one is in the way, nothing is changed.
    """
    folder = manifest.parent
    try:
        earlier = _unedited_files(manifest)
        for name in files:
            if name not in earlier and os.path.lexists(folder / name):
                raise ConfigError(
                    f"{folder / name} is not ours, or has been edited, so it is not replaced. "
                    "Move it, or choose another folder."
                )
        for name in earlier.keys() - files.keys():  # it would pass for a new one
            (folder / name).unlink()
    except OSError as error:
        raise ConfigError(f"Cannot replace {error.filename}: {error.strerror}.") from error
    # The manifest goes first and lists both versions, so a kill leaves no file unlisted.
    checksums = {name: [digest(content), earlier.get(name)] for name, content in files.items()}
    write_json(manifest, checksums)
    for name, content in files.items():
        with atomic_write(folder / name) as file:
            file.write(content)


def _unedited_files(manifest: Path) -> dict[str, str]:
    """Return the checksum of each listed file that is still as it was written."""
    listed = read_json(manifest) if manifest.exists() else {}
    paths = [path for path in manifest.parent.iterdir() if path.name in listed and path.is_file()]
    found = {path.name: digest(path.read_bytes()) for path in paths}
    return {name: checksum for name, checksum in found.items() if checksum in str(listed[name])}
