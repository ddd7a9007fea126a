"""Finds the user's bindings that have had no effect, by comparing gin's two configs.

The operative config has only the calls of this process, so the settings of code that may run in
another one are not judged.
"""

import re
import time
from pathlib import Path

from amago_like.errors import warn
from amago_like.settings import gin_state, gin_text
from amago_like.settings.checks import nearest
from amago_like.settings.config_files import is_record
from amago_like.settings.layers import BIND, MACRO, PYTHON, SETTINGS, Key, Layer

Call = tuple[str, str]  # a scope, and the full name of a configurable
_EXEMPTION = "# some of these may go unused"
_OF_NETWORKS = ("amago_like.nets.", "amago_like.agent.")
_WHERE_ENVS_RUN = ("amago_like.envs.", "amago_like.methods.dagger.", "amago_like.spaces.")
_ROLES = re.compile(r"Base\w+|TrajEncoder|TstepEncoder|ExplorationWrapper|RLDataset|PolicyOutput")
_SECONDS_TO_BUILD = 120.0


class UnusedBindings:
    """Warns of a run's unused bindings, at most once."""

    def __init__(self) -> None:
        self._is_done, self._began = False, time.monotonic()

    @property
    def is_due(self) -> bool:
        """Whether the run has had time to build its parts, so that a long one can be told early."""
        return time.monotonic() - self._began > _SECONDS_TO_BUILD

    def report(self, envs_are_elsewhere: bool) -> None:
        """Warn now. `envs_are_elsewhere` says that this process does not step the envs."""
        if self._is_done:
            return
        self._is_done = True
        settings, calls = gin_state.current_layer(), gin_state.calls()
        expected = _with_named_calls(calls, settings)
        lines = [
            f"{key}: {_explain(key, calls)}"
            for key, (_, source) in settings.items()
            if not _applies_to(key, expected)
            and _can_be_judged(key, envs_are_elsewhere)
            and _is_meant_for_this_run(source)
        ]
        if lines:
            warn("These settings have had no effect:\n  " + "\n  ".join(lines))


def _applies_to(key: Key, calls: set[Call]) -> bool:
    """Whether one of the calls is to the key's configurable, in its scope or in one inside that."""
    scopes = (scope for scope, owner in calls if owner == key.owner)
    return any(not key.scope or f"{scope}/".startswith(f"{key.scope}/") for scope in scopes)


def _with_named_calls(calls: set[Call], settings: Layer) -> set[Call]:
    """Add what the settings in use refer to, since it may be called later, unlike a network."""
    expected = set(calls)
    while True:
        named = {
            (scope, owner)
            for key, (value, _) in settings.items()
            for scope, owner in gin_state.references_in(value)
            if owner == MACRO or (_applies_to(key, expected) and not owner.startswith(_OF_NETWORKS))
        }
        if named <= expected:
            return expected
        expected |= named


def _can_be_judged(key: Key, envs_are_elsewhere: bool) -> bool:
    # Ray's settings are used by the driver, and a declared env's are passed without gin.
    if key.owner.startswith("amago_like.cluster.") or gin_state.is_declared_env(key.owner):
        return False
    is_users_code = not key.owner.startswith(("amago_like.", MACRO))
    return not (envs_are_elsewhere and (is_users_code or key.owner.startswith(_WHERE_ENVS_RUN)))


def _is_meant_for_this_run(source: str) -> bool:
    """Whether the user wrote the binding, and not in a file that serves several kinds of run."""
    if not source.startswith("file "):
        return source in (BIND, SETTINGS, PYTHON)
    file = Path(source.removeprefix("file "))
    if not file.is_file():
        return False
    text = gin_text.read_text(file)
    return _EXEMPTION not in text and not is_record(file, text)


def _explain(key: Key, calls: set[Call]) -> str:
    """Say why a binding had no effect, and what was probably meant."""
    known = gin_state.registered()
    built = sorted({owner for _, owner in calls if owner in known and not owner.startswith("gin.")})
    if key.owner in built:
        unscoped = key._replace(scope="")
        return f"it is never built in the scope '{key.scope}'. Did you mean {unscoped}?"
    if key.owner == MACRO:
        cause = "a name without a class is a macro, which nothing uses."
        names = {name for owner in built for name in gin_state.parameters_of(owner)}
        meant = _settings_named(nearest(key.scope.rpartition("/")[2], names), built)
        return f"{cause} Did you mean {' or '.join(meant[:3])}?" if meant else cause
    cause = f"this run builds no {key.owner.rpartition('.')[2]}."
    peers = [owner for owner in built if _are_alternatives(known.get(key.owner), known[owner])]
    meant = _settings_named(key.name, peers or built)
    if len(meant) == 1 or (meant and peers):
        return f"{cause} Did you mean {' or '.join(meant[:3])}?"
    if peers:
        classes = " and a ".join(owner.rpartition(".")[2] for owner in peers)
        return f"{cause} It has a {classes} in that place."
    return cause


def _settings_named(name: str | None, owners: list[str]) -> list[str]:
    having = [owner for owner in owners if name in gin_state.parameters_of(owner)]
    return [f"{owner.rpartition('.')[2]}.{name}" for owner in having]


def _are_alternatives(first: object, other: object) -> bool:
    """Whether two classes fill one of the library's roles, such as the trajectory encoder's."""
    if not (isinstance(first, type) and isinstance(other, type)):
        return False
    return any(_ROLES.fullmatch(base.__name__) for base in {*first.__mro__} & {*other.__mro__})
