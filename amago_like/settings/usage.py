"""Finds the user's bindings that have had no effect, in a run's process or its helpers."""

import os
import re
import time
from contextlib import suppress
from pathlib import Path

from amago_like.errors import warn
from amago_like.settings import gin_state
from amago_like.settings.checks import suggestion
from amago_like.settings.config_files import SETTINGS, SHIPPED

__all__: list[str] = []

Key = tuple[str, str]  # a scope, and the full name of a configurable
_MACRO, _EXEMPTION = "gin.macro", "# some of these may go unused"
_OF_NETWORKS = ("amago_like.nets.", "amago_like.agent.")
_WHERE_ENVS_RUN = ("amago_like.envs.", "amago_like.methods.dagger.", "amago_like.spaces.")
_SECONDS_TO_BUILD = 120.0
_record: str | None = None  # the file in which every process notes its first call of each key
_noted: set[Key] = set()


def record_in(path: str | None) -> None:
    """Forks inherit this, and a spawned process is given `record()`."""
    global _record
    _record = path
    _noted.clear()
    gin_state.on_each_call(note_use)


def record() -> str | None:
    return _record


def note_use(name: str, scope: str = "") -> None:
    if _record is not None and (scope, name) not in _noted:
        _noted.add((scope, name))
        # It is missing on another machine, and a full disk is for the run's own files to report.
        with suppress(OSError), open(os.open(_record, os.O_WRONLY | os.O_APPEND), "w") as file:
            file.write(f"{scope} {name.replace('__mp_main__', '__main__')}\n")


class UnusedBindings:
    """Watches from now on, and warns at most once.

    Args:
        file: An empty file of this process's own, which its helpers can reach.
    """

    def __init__(self, file: Path) -> None:
        self._file, self._is_done, self._began = file, False, time.monotonic()
        record_in(str(file.absolute()))

    @property
    def is_due(self) -> bool:
        """A long run should hear of them well before its end, but after its parts are built."""
        return time.monotonic() - self._began > _SECONDS_TO_BUILD

    def report(self, envs_are_elsewhere: bool) -> None:
        if self._is_done or not self._file.exists():
            return
        self._is_done, bindings = True, gin_state.current_bindings()
        noted = (line.partition(" ")[::2] for line in self._file.read_text().splitlines())
        called = {*gin_state.used_values(), *noted}
        expected, lines = _with_what_they_name(called, bindings), []
        for key, sources in gin_state.current_sources().items():
            scope, owner = key
            is_ours = owner.startswith("amago_like.")
            unseen = owner.startswith(_WHERE_ENVS_RUN) or not (is_ours or owner == _MACRO)
            if _reaches(key, expected) or (envs_are_elsewhere and unseen):
                continue
            for name, source in sources.items():
                short = owner.rpartition(".")[2]
                text = scope if owner == _MACRO else f"{scope}/{short}.{name}".lstrip("/")
                if _is_users(text, source) and not owner.startswith("amago_like.cluster."):
                    lines.append(f"{text}: {_why(key, name, called)}")
        if lines:
            warn("These settings have had no effect:\n  " + "\n  ".join(lines))


def _reaches(key: Key, calls: set[Key]) -> bool:
    """A binding applies in its own scope, and in those inside it."""
    scope, owner = key
    inside = (one for one, name in calls if name == owner)
    return any(not scope or f"{one}/".startswith(f"{scope}/") for one in inside)


def _with_what_they_name(called: set[Key], bindings: gin_state.Bindings) -> set[Key]:
    """What a setting in use names may be called later. A network would have been by now."""
    known = set(called)
    while True:
        named = {
            target
            for key, values in bindings.items()
            for target in gin_state.references_in(list(values.values()))
            if target[1] == _MACRO
            or (_reaches(key, known) and not target[1].startswith(_OF_NETWORKS))
        }
        if named <= known:
            return known
        known |= named


def _is_users(text: str, source: str) -> bool:
    if not source.startswith("file "):
        return source in ("--bind", SETTINGS, gin_state.PYTHON)
    file = Path(source.removeprefix("file "))
    if not file.is_file() or file.match("ckpts/settings.gin"):  # a run's record has its recipe too
        return False
    own, line = file.read_text("utf-8-sig"), re.compile(rf"^[\w.]*\b{re.escape(text)} *=", re.M)
    # What a file includes has that file as its source.
    shipped = (path.read_text("utf-8") for path in SHIPPED.glob("*.gin"))
    return _EXEMPTION not in own and (bool(line.search(own)) or not any(map(line.search, shipped)))


def _why(key: Key, name: str, called: set[Key]) -> str:
    """The cause, and what was probably meant."""
    (scope, owner), known = key, gin_state.registered()
    built = sorted({one for _, one in called if one in known and not one.startswith("gin.")})
    if owner == _MACRO:
        cause, name = "a name without a class is a macro, which nothing uses.", Path(scope).name
    elif owner in built:
        cause = f"it is never built in the scope '{scope}'."
        return f"{cause} Did you mean {owner.rpartition('.')[2]}.{name}?"
    else:
        cause = f"this run builds no {owner.rpartition('.')[2]}."
    peers = [one for one in built if _are_alternatives(known.get(owner), known[one])]
    takers = {one.rpartition(".")[2]: gin_state.parameters_of(one) for one in peers or built}
    meant = [f"{one}.{name}" for one, parameters in takers.items() if name in parameters]
    if len(meant) == 1 or (meant and (peers or owner == _MACRO)):
        return f"{cause} Did you mean {' or '.join(meant[:3])}?"
    if peers:
        return f"{cause} It has a {' and a '.join(takers)} in that place."
    by_name = {setting: one for one, parameters in takers.items() for setting in parameters}
    near = suggestion(name, by_name).partition("'")[2].partition("'")[0]
    return f"{cause} Did you mean {by_name[near]}.{near}?" if near and owner == _MACRO else cause


def _are_alternatives(first: object, other: object) -> bool:
    """They fill one of the library's roles, such as that of the trajectory encoder."""
    if not (isinstance(first, type) and isinstance(other, type)):
        return False
    roles = r"Base\w+|TrajEncoder|TstepEncoder|ExplorationWrapper|RLDataset|PolicyOutput"
    return any(re.fullmatch(roles, base.__name__) for base in {*first.__mro__} & {*other.__mro__})
