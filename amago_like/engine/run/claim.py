"""Keeps a new run from mixing its results with those of an earlier run of the same name."""

from pathlib import Path

from amago_like.engine.checkpoints.saved_settings import write_settings
from amago_like.engine.run.setup import RunSetup
from amago_like.errors import ConfigError
from amago_like.settings.stored import mark_as_own
from amago_like.system.files import PathLike


class FolderClaim:
    """A run's right to write in its folder.

    A run may start in a used folder, since a script may only want to evaluate what is there. It
    may write there once it has resumed, or has loaded one of the folder's checkpoints.
    """

    def __init__(self, run: RunSetup) -> None:
        self._run, self._folder = run, run.folder
        self._is_held = self._has_loaded_from_folder = False

    @property
    def _belongs_to_another_run(self) -> bool:
        return self._folder.holds_results() and not self._run.resume

    def record_settings(self) -> None:
        """Write the run's settings, unless they would replace those of an earlier run."""
        if self._is_held or not self._belongs_to_another_run:
            write_settings(self._folder, self._run)
            mark_as_own(self._folder.settings_records)

    def note_loaded(self, path: PathLike) -> None:
        """Note a checkpoint that the run has loaded."""
        inside = Path(path).resolve().is_relative_to(self._folder.path.resolve())
        self._has_loaded_from_folder |= inside

    def take(self) -> None:
        """Claim the folder before writing results to it, or refuse if it is another run's."""
        if not self._run.owns_folder:
            return
        inherits = not self._is_held and self._belongs_to_another_run
        if inherits and not self._has_loaded_from_folder:
            raise ConfigError(
                f"{self._folder.path} already holds a run, whose buffer and policies this one "
                "would mix with its own. Set resume=True or call load_checkpoint to continue it, "
                "or choose another run_name."
            )
        self._is_held = True
        if inherits:
            if not any(self._run.progress.position):  # it counts from 0, so it would replace them
                self._folder.keep_policies(self._run.start_number, after_epoch=-1)
            self.record_settings()
