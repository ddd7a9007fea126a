"""The files of a policy's past versions, which it plays against."""

import re
from pathlib import Path


class PastVersions:
    """A bounded pool, spread evenly over the whole run. A version is named by its updates."""

    def __init__(self, folder: Path, size: int) -> None:
        self.folder, self.size = folder, size

    def path_of(self, version: int) -> Path:
        return self.folder / f"version_{version}.pt"

    def stored(self) -> list[int]:
        matches = (re.fullmatch(r"version_(\d+)\.pt", one.name) for one in self.folder.glob("*"))
        return sorted(int(match[1]) for match in matches if match)

    def as_of(self, updates: int) -> list[int]:
        """Return the pool at that point of the run, whatever has been stored since.

        Past its size, the version whose neighbours are closest together is left out.
        """
        versions = [one for one in self.stored() if one <= updates]
        while len(versions) > self.size:
            earlier = [0, *versions[:-2]]
            gaps = [after - before for before, after in zip(earlier, versions[1:], strict=True)]
            del versions[gaps.index(min(gaps))]
        return versions
