"""The files of a dataset, in a folder or on the Hugging Face Hub."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path, PurePosixPath
from typing import BinaryIO
from urllib.parse import quote

from amago_like.errors import ConfigError, FormatError, RunError, import_extra
from amago_like.system.files import PathLike, cache_home, require_writable, write_text

INFO = "meta/info.json"
# LeRobot reads the tag of its own format, and the main branch only if there is no such tag.
_DEFAULT_REVISIONS = ("v3.0", "v2.1", "v2.0", "main")
_COMMIT = "[0-9a-f]" * 40  # as a glob
# Only in folders named owner--name--commit, so never a user's own files; nor the client's .cache.
_FETCHED = f"*--*--{_COMMIT}/[!.]*/**/*.*"
_SLACK = 0.1  # of the cache is freed at a time, since finding the oldest files takes a scan


class FolderFiles:
    def __init__(self, root: Path) -> None:
        self.root, self.name = root, str(root)

    def _path(self, name: str) -> Path:
        if (inner := PurePosixPath(name)).is_absolute() or ".." in inner.parts:
            raise FormatError(f"{self.name} names a file outside itself: {name}")
        return self.root / inner

    def open(self, name: str) -> BinaryIO:
        """Open one of the dataset's files, or raise `FileNotFoundError`."""
        return open(self._path(name), "rb")

    def version(self, name: str) -> str:
        """Return a text that changes whenever the file does."""
        path = self._path(name)
        facts = path.stat()
        return f"{path.resolve()} {facts.st_size} {facts.st_mtime_ns}"


class HubFiles(FolderFiles):
    """One commit's files, each fetched when it is opened. The least recently used make room."""

    def __init__(self, repo: str, commit: str, cache: Path, cache_bytes: int) -> None:
        self._commit = commit
        super().__init__(cache / f"{_flat(repo)}--{commit}")
        self.name, self._cache, self._cache_bytes = repo, cache, cache_bytes
        self._room = 0.0  # bytes that may be fetched before the next scan
        require_writable(self.root)

    def open(self, name: str) -> BinaryIO:
        path, fetched = self._path(name), False
        if not path.exists() and (copy := _in_other_caches(self.name, name, self._commit)):
            return open(copy, "rb")
        while True:  # another process may evict it at any time
            with suppress(FileNotFoundError):
                file = open(path, "rb")  # noqa: SIM115
                break
            self._fetch(name)
            fetched = True
        os.utime(file.fileno())
        if fetched:
            self._room -= os.fstat(file.fileno()).st_size
        if self._room < 0:
            self._evict()
        return file

    def _fetch(self, name: str) -> None:
        hub = import_extra("huggingface_hub", "lerobot")
        where = {"repo_type": "dataset", "revision": self._commit, "local_dir": self.root}
        try:
            with _without_progress_bars():
                hub.hf_hub_download(self.name, name, **where)
        except Exception as error:
            if _is_not_found(error):
                raise FileNotFoundError(name) from error
            raise RunError(f"Cannot fetch {name} of {self.name}: {_first_line(error)}") from error

    def _evict(self) -> None:
        found = []
        for path in self._cache.glob(_FETCHED):
            with suppress(FileNotFoundError):
                if path.is_file():
                    facts = path.stat()
                    found.append((facts.st_mtime_ns, facts.st_size, path))
        excess = sum(size for _, size, _ in found) - (1 - _SLACK) * self._cache_bytes
        for _, size, path in sorted(found)[:-1]:
            if excess > 0:
                path.unlink(missing_ok=True)
                excess -= size
        self._room = _SLACK * self._cache_bytes

    def version(self, name: str) -> str:
        return f"{self._commit} {name}"


@contextmanager
def _without_progress_bars() -> Iterator[None]:
    """Hide the Hub client's bars. Its own switch is a context manager only in newer releases."""
    utils = import_extra("huggingface_hub.utils", "lerobot")
    were_disabled = utils.are_progress_bars_disabled()
    utils.disable_progress_bars()
    try:
        yield
    finally:
        if not were_disabled:
            utils.enable_progress_bars()


def _flat(repo: str) -> str:
    return repo.replace("/", "--")


def _is_not_found(error: Exception) -> bool:
    return getattr(getattr(error, "response", None), "status_code", None) == 404


def _lerobot_home() -> Path:
    """Return the folder where LeRobot itself records and downloads datasets."""
    constants = import_extra("huggingface_hub.constants", "lerobot")
    return Path(os.environ.get("HF_LEROBOT_HOME", Path(constants.HF_HOME, "lerobot"))).expanduser()


def _in_other_caches(repo: str, name: str, revision: str) -> Path | None:
    """Return the file if LeRobot or the Hub's client has already downloaded it."""
    hub = import_extra("huggingface_hub", "lerobot")
    for cache in (_lerobot_home() / "hub", None):
        found = hub.try_to_load_from_cache(repo, name, cache, revision, repo_type="dataset")
        if isinstance(found, str):
            return Path(found)
    return None


def _commit_on_hub(repo: str, revision: str | None) -> str:
    hub = import_extra("huggingface_hub", "lerobot")
    candidates = [revision] if revision else list(_DEFAULT_REVISIONS)
    while True:
        url = hub.hf_hub_url(repo, INFO, repo_type="dataset", revision=candidates.pop(0))
        try:
            return hub.get_hf_file_metadata(url).commit_hash
        except Exception as error:
            if not (candidates and _is_not_found(error)):
                raise


def _record_of(repo: str, revision: str | None, cache: Path) -> Path:
    """Return the file that holds the commit which the Hub last gave for this revision."""
    return cache / "refs" / f"{_flat(repo)}@{quote(revision or '', safe='')}"


def _cached_commit(repo: str, revision: str | None, cache: Path) -> str | None:
    if (record := _record_of(repo, revision, cache)).is_file():
        return record.read_text()
    for candidate in [revision] if revision else _DEFAULT_REVISIONS:
        if info := _in_other_caches(repo, INFO, candidate):
            return info.parents[1].name
    # A commit needs no record, and a cache that an earlier release filled has none.
    folders = cache.glob(f"{_flat(repo)}--{_COMMIT}")
    for folder in sorted(folders, key=os.path.getmtime, reverse=True):
        commit = folder.name.rpartition("--")[2]
        if revision in (None, commit):
            return commit
    return None


def _files_by_id(repo: str, revision: str | None, cache: Path, cache_bytes: int) -> FolderFiles:
    local = _lerobot_home() / repo
    has_local = revision is None and (local / INFO).is_file()
    if has_local and not (local / ".cache/huggingface/download").exists():
        return FolderFiles(local)  # it was recorded here, and may be ahead of the Hub's copy
    try:
        commit = _commit_on_hub(repo, revision)
    except Exception as error:  # the client's transport errors share no base class
        if cached := _cached_commit(repo, revision, cache):
            return HubFiles(repo, cached, cache, cache_bytes)
        if has_local:
            return FolderFiles(local)
        raise ConfigError(
            f"'{repo}' is no folder here, is not cached, and the Hub gives no LeRobot dataset of "
            f"that name: {_first_line(error)}"
        ) from error
    files = HubFiles(repo, commit, cache, cache_bytes)
    write_text(_record_of(repo, revision, cache), commit)
    return files


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__


def files_of(
    source: PathLike, revision: str | None, cache_dir: PathLike | None, cache_bytes: int
) -> FolderFiles:
    if (folder := Path(source).expanduser()).exists():
        if not (folder / INFO).is_file():
            raise ConfigError(f"{folder} is no LeRobot dataset: it has no {INFO}.")
        return FolderFiles(folder.absolute())
    if not (isinstance(source, str) and re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", source)):
        raise ConfigError(f"There is no folder {source}, nor is that a Hub id such as owner/name.")
    cache = cache_home() / "lerobot" if cache_dir is None else Path(cache_dir).expanduser()
    return _files_by_id(source, revision, cache, cache_bytes)
