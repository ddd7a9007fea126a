"""Marks the runs that this user trained, since only their settings may name code to run."""

import hashlib
import os
from collections.abc import Sequence
from pathlib import Path

from amago_like.errors import warn


def _mark_of(records: Sequence[Path]) -> Path:
    """Return the file that marks these records as the user's. Its name is their checksum."""
    digest = hashlib.sha256()
    for path in records:
        digest.update(hashlib.sha256(path.read_bytes() if path.exists() else b"").digest())
    state = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")
    return Path(state, "amago_like", "own-runs", digest.hexdigest())


def mark_as_own(records: Sequence[Path]) -> None:
    """Note in this user's home folder that their own training wrote these files."""
    mark = _mark_of(records)
    try:
        mark.parent.mkdir(parents=True, exist_ok=True)
        mark.touch()
    except OSError as error:
        warn(
            f"Cannot write to {mark.parent} ({error.strerror}), so later commands will ask you to "
            "name this run's env and modules again. XDG_STATE_HOME sets another folder."
        )


def is_own(records: Sequence[Path]) -> bool:
    """Whether this user's own training wrote these files, exactly as they are now."""
    return os.path.exists(_mark_of(records))
