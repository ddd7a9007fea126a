"""Opens the settings of a stored run, which may be someone else's."""

from pathlib import Path

from amago_like.engine.checkpoints.saved_settings import settings_by_source
from amago_like.engine.run.folder import RunFolder
from amago_like.envs.third_party import is_known_id
from amago_like.settings.stored import Command, StoredSettings

__all__: list[str] = []


def stored_settings(folder: RunFolder, command: Command) -> StoredSettings:
    """Refuse a run that names code to run, unless this user trained it or the command names it."""
    by_source = settings_by_source(folder)
    files = [Path(one.removeprefix("file ")) for one in by_source if one.startswith("file ")]
    values = {key: value for own in by_source.values() for key, value in own.items()}
    return StoredSettings(folder.settings_records, values, command, is_known_id, files)
