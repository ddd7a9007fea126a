"""Fetches the GIFs and PNGs that a run has logged."""

from typing import NamedTuple

from amago_like.errors import FormatError
from amago_like.report.runs import RunRecord
from amago_like.report.series import Moment

MAX_BYTES = 20_000_000
_SIGNATURES = {b"GIF8": "gif", b"\x89PNG": "png"}


class LoggedPicture(NamedTuple):
    """An image file that a run logged. `kind` is "gif" or "png"."""

    run: RunRecord
    key: str
    moment: Moment
    kind: str
    content: bytes


def newest_pictures(run: RunRecord) -> list[LoggedPicture]:
    """Read the newest picture of each key. All of them would make the page too big to send."""
    pictures = []
    for key, (moment, logged) in run.pictures.items():
        try:
            pictures.append(LoggedPicture(run, key, moment, *_read(run, logged)))
        except (OSError, ValueError) as error:
            reason = error.strerror if isinstance(error, OSError) else error
            run.problems.append(f"{logged!r}, logged by {run.name}, is left out: {reason}.")
    return pictures


def _read(run: RunRecord, logged: str) -> tuple[str, bytes]:
    path = (run.path / logged).resolve()
    # Someone else's run must not pull this user's private files into a report.
    if not path.is_relative_to(run.path.resolve()):
        raise FormatError("it lies outside the run's folder")
    if not path.is_file():
        raise FormatError("there is no such file")
    if path.stat().st_size > MAX_BYTES:
        raise FormatError(f"it has more than {MAX_BYTES:,} bytes")
    content = path.read_bytes()
    if content[:4] not in _SIGNATURES:
        raise FormatError("it is not a GIF or a PNG")
    return _SIGNATURES[content[:4]], content
