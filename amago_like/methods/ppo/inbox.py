"""Fragments that actors in other processes have left in the run folder."""

from pathlib import Path

from amago_like.errors import FormatError, warn
from amago_like.loading import read_trajectories
from amago_like.loading.formats import time_in_name
from amago_like.loading.replay.arrivals import Arrivals, add_marks
from amago_like.methods.ppo.fragments import LOG_PROB, PLACE
from amago_like.system.files import UnreachableError
from amago_like.trajectory import Trajectory


class FolderInbox:
    """Each file is read once and deleted, since its fragments are soon too old to use."""

    def __init__(self, folder: Path, arrivals: Arrivals) -> None:
        self._folder, self._arrivals = folder, arrivals
        self._skipped: set[Path] = set()

    def take(self) -> list[Trajectory]:
        fragments: list[Trajectory] = []
        paths = set(self._folder.glob("[!.]*")) - self._skipped
        for path in sorted(paths, key=lambda path: (time_in_name(path.name) or 0.0, path)):
            try:
                found = read_trajectories(path)
                if not all(PLACE in f.notes and LOG_PROB in f.extras for f in found):
                    raise FormatError(f"{path} was not recorded by a PPO actor.")
            except UnreachableError as error:
                warn(f"{error} It will be tried again.")
                continue
            except (FormatError, FileNotFoundError) as error:
                self._skipped.add(path)
                warn(f"{error} It is skipped, and left where it is.")
                continue
            path.unlink()
            fragments += found
            add_marks(self._arrivals.marks, [path.name])
            self._arrivals.latest_weights_version = found[-1].weights_version
            for fragment in found:
                self._arrivals.frames[fragment.env_name] += len(fragment)
        return fragments
