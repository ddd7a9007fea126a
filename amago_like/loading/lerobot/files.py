"""The files of a dataset, in a folder or on the Hugging Face Hub."""

import os
import re
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import BinaryIO

from amago_like.errors import ConfigError, FormatError, RunError, import_extra
from amago_like.files import PathLike, cache_home, require_writable

__all__: list[str] = []

INFO = "meta/info.json"
# Only in folders named owner--name--commit, so never a user's own files; nor the client's .cache.
_FETCHED = f"*--*--{'[0-9a-f]' * 40}/[!.]*/**/*.*"
_SLACK = 0.1  # of the cache is freed at a time, since finding the oldest files takes a scan


class FolderFiles:
    def __init__(self, root: Path) -> None:
        self.root, self.name = root, str(root)

    def _path(self, name: str) -> Path:
        if (inner := PurePosixPath(name)).is_absolute() or ".." in inner.parts:
            raise FormatError(f"{self.name} names a file outside itself: {name}")
        return self.root / inner

    def open(self, name: str) -> BinaryIO:
        """Raises `FileNotFoundError` if the dataset has no such file."""
        return open(self._path(name), "rb")

    def version(self, name: str) -> str:
        """Changes whenever the file does."""
        facts = (path := self._path(name)).stat()
        return f"{path.resolve()} {facts.st_size} {facts.st_mtime_ns}"


class HubFiles(FolderFiles):
    """One commit's files, each fetched when it is opened. The least recently used make room."""

    def __init__(self, repo: str, revision: str | None, cache: Path, cache_bytes: int) -> None:
        hub = import_extra("huggingface_hub", "lerobot")
        try:
            url = hub.hf_hub_url(repo, INFO, repo_type="dataset", revision=revision)
            self._commit = hub.get_hf_file_metadata(url).commit_hash
        except Exception as error:  # the client's transport errors share no base class
            raise ConfigError(
                f"'{repo}' is no folder here, and the Hub gives no LeRobot dataset of that name: "
                f"{_first_line(error)}"
            ) from error
        super().__init__(cache / f"{repo.replace('/', '--')}--{self._commit}")
        self.name, self._cache, self._cache_bytes = repo, cache, cache_bytes
        self._room = 0.0  # bytes that may be fetched before the next scan
        require_writable(self.root)

    def open(self, name: str) -> BinaryIO:
        path, fetched = self._path(name), False
        while True:  # another process may evict it at any time
            with suppress(FileNotFoundError):
                file = open(path, "rb")  # noqa: SIM115
                break
            self._fetch(name)
            fetched = True
        os.utime(file.fileno())
        self._room -= fetched * os.fstat(file.fileno()).st_size
        if self._room < 0:
            self._evict()
        return file

    def _fetch(self, name: str) -> None:
        hub = import_extra("huggingface_hub", "lerobot")
        where = {"repo_type": "dataset", "revision": self._commit, "local_dir": self.root}
        try:
            with hub.utils.disable_progress_bars():
                hub.hf_hub_download(self.name, name, **where)
        except Exception as error:
            if getattr(getattr(error, "response", None), "status_code", None) == 404:
                raise FileNotFoundError(name) from error
            raise RunError(f"Cannot fetch {name} of {self.name}: {_first_line(error)}") from error

    def _evict(self) -> None:
        found = []
        for path in self._cache.glob(_FETCHED):
            with suppress(FileNotFoundError):
                if path.is_file():
                    found.append(((facts := path.stat()).st_mtime_ns, facts.st_size, path))
        excess = sum(size for _, size, _ in found) - (1 - _SLACK) * self._cache_bytes
        for _, size, path in sorted(found)[:-1]:
            if excess > 0:
                path.unlink(missing_ok=True)
                excess -= size
        self._room = _SLACK * self._cache_bytes

    def version(self, name: str) -> str:
        return f"{self._commit} {name}"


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
    return HubFiles(source, revision, cache, cache_bytes)
