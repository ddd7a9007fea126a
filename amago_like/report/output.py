"""Puts a report in its folder. It replaces an earlier report, and never a file of the user's.

The page lists each file of its report with a checksum, so a file that was edited counts as the
user's too.
"""

import base64
import os
import re
from pathlib import Path

from amago_like.errors import ConfigError
from amago_like.files import atomic_write, digest

PAGE = "index.html"
OPENING = '<!doctype html>\n<html lang="en">\n<meta name="generator" content="amago_like">\n'
_LISTING = re.compile(rb'<meta name="files" content="([^"]*)">\n')
_LISTED_FILE = re.compile(r"(?<!\S)([a-z0-9-]+\.[a-z]+):(\w+)")
_EMBEDDED_CHART = re.compile(rb'base64,([^"]+)" alt="[^"]*" title="([a-z0-9-]+)\.png"')
_TABLE_OPENINGS = {
    "runs.csv": b"run,group,task,seed,score,frames,updates,seconds,stopped_by\n",
    "scores.csv": b"method,task,statistic,value,low,high,runs\n",
    "scores.tex": b"\\begin{tabular}{l",
}
_MOST_SECONDS_OF_WRITING = 60


def replace_report(out: Path, page: str, files: dict[str, bytes]) -> None:
    """Write the page and the files beside it, or refuse before anything is changed."""
    try:
        earlier = _files_of_earlier_report(out)
        for name in (PAGE, *files):
            if name not in earlier and os.path.lexists(out / name):
                raise ConfigError(
                    f"{out / name} is not a report's own file, or has been edited, so it is not "
                    "replaced. Move it, or choose another --out."
                )
        for name in earlier - {PAGE}:  # those that are not written again would pass for new ones
            (out / name).unlink()
    except OSError as error:
        raise ConfigError(
            f"Cannot replace {error.filename}: {error.strerror}. Choose another --out."
        ) from error
    contents = {PAGE: page.encode()} | files
    listing = " ".join(f"{name}:{digest(content)}" for name, content in contents.items())
    listed = f'{OPENING}<meta name="files" content="{listing}">\n{page.removeprefix(OPENING)}'
    # The page goes first, so that a kill leaves no file which it does not list.
    for name, content in (contents | {PAGE: listed.encode()}).items():
        with atomic_write(out / name) as file:
            file.write(content)


def _content(path: Path) -> bytes:
    return path.read_bytes() if path.is_file() else b""


def _files_of_earlier_report(out: Path) -> set[str]:
    """Return the names of those that are still as they were written."""
    page = _content(out / PAGE)
    if not page.startswith(OPENING.encode()):
        return set()
    listing = _LISTING.search(page)
    if listing is None:
        return _files_of_unlisted_report(out, page)
    names = set()
    for name, checksum in _LISTED_FILE.findall(listing[1].decode(errors="replace")):
        content = _LISTING.sub(b"", page, count=1) if name == PAGE else _content(out / name)
        if content and digest(content) == checksum:
            names.add(name)
    return names


def _files_of_unlisted_report(out: Path, page: bytes) -> set[str]:
    """An earlier release's page has no list, but it embeds its charts and was written last."""

    def came_with_page(name: str, mark: bytes) -> bool:
        if mark not in _content(out / name):
            return False
        lead = (out / PAGE).stat().st_mtime - (out / name).stat().st_mtime
        return 0 <= lead < _MOST_SECONDS_OF_WRITING

    names = {PAGE} | {name for name, mark in _TABLE_OPENINGS.items() if came_with_page(name, mark)}
    for embedded, stem in _EMBEDDED_CHART.findall(page):
        png, *vectors = (f"{stem.decode()}.{kind}" for kind in ("png", "pdf", "svg"))
        if base64.b64encode(_content(out / png)) == embedded:
            names.add(png)
        names.update(name for name in vectors if came_with_page(name, b"Matplotlib"))
    return names
