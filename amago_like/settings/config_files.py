"""Resolves settings from gin files and bindings, and explains what is wrong with them."""

import copy
import functools
import importlib
import inspect
import io
import os
import re
import sys
import tokenize
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import gin

from amago_like import registry
from amago_like.errors import ConfigError
from amago_like.files import PathLike
from amago_like.settings import gin_state, gin_text
from amago_like.settings.checks import checked, suggestion

__all__ = ["load_config"]

# Endings of the settings that take a class or function, which the library calls for itself.
_NOT_BUILT = ("_type", "_func")
PROBE, SETTINGS = "probe: ", "settings"
_opened: list[Path] = []  # gin tells which files a config includes, but not where it found them
_envs: list[Any] = []  # those that flags and configs name, perhaps before they are bound
EXPERIMENT = ("", "amago_like.experiment.Experiment")
ENV_KEYS = ("Experiment.make_train_env", "Experiment.make_val_env")
_NETWORKS = [f"Experiment.{part}_type" for part in ("agent", "tstep_encoder", "traj_encoder")]
_BY_SHORT_NAME = {
    "agent_type": (registry.get_agent_cls, registry.list_registered_agents),
    "tstep_encoder_type": (registry.get_tstep_encoder_cls, registry.list_registered_tstep_encoders),
    "traj_encoder_type": (registry.get_traj_encoder_cls, registry.list_registered_traj_encoders),
    "exploration_wrapper_type": (
        registry.get_exploration_cls,
        registry.list_registered_explorations,
    ),
}
_PACKAGE = Path(__file__).parent.parent
# A wheel holds the configs inside the package; a checkout has them beside it.
SHIPPED = _PACKAGE / "gin_configs"
if not SHIPPED.is_dir():
    SHIPPED = _PACKAGE.parent / "gin_configs"
_AUTO = (SHIPPED / "auto.gin").resolve()


def resolve_settings(
    *,
    recipe: str | None = None,
    configs: Iterable[PathLike] = (),
    flags: Mapping[str, object] | None = None,
    bindings: Iterable[str] = (),
    settings: Mapping[str, object] | None = None,
    from_python: Iterable[str] | Mapping[str, object] = (),
    envs: Iterable[object] = (),
    beneath_configs: Callable[[], None] | None = None,
    beneath_flags: Callable[[], None] | None = None,
) -> set[str]:
    """Add these layers to gin's bindings, and record the source of each value. Later layers win.

    Args:
        recipe: The name of a shipped config.
        configs: gin files, or names of shipped configs.
        flags: Values by key, such as "Experiment.seed".
        bindings: Lines of gin, from --bind.
        settings: Values by key, from `train`.
        from_python: Lines of gin, or values by key.
        envs: Classes and functions, or their names, that may be bound though not decorated.
        beneath_configs, beneath_flags: Each binds a layer of its own there.

    Returns:
        The names of the shipped configs that were read, included ones too.
    """
    _opened.clear()
    gin_state.add_file_reader(_open_text, os.path.isfile)
    _make_importable(Path.cwd())
    if recipe is not None:
        _apply_file(find_config(recipe), f"recipe {recipe}")
    _envs[:] = [*envs, *(one.get(key) for one in (flags, settings) if one for key in ENV_KEYS)]
    if beneath_configs:
        beneath_configs()
    for path in map(find_config, configs):
        _apply_file(path, source_of_config(path))
    if beneath_flags:
        beneath_flags()
    _apply(flags or {}, "flag")
    _apply(bindings, "--bind")
    _apply(settings or {}, SETTINGS)
    _apply(from_python, gin_state.PYTHON)
    _expand_short_names()
    _check_bound_values()
    return {path.stem for path in _opened if path.parent == SHIPPED.resolve()}


def source_of_config(name: PathLike) -> str:
    path = find_config(name)
    return f"config {path.stem}" if path.parent == SHIPPED else f"file {path.resolve()}"


def require_setting(key: str) -> None:
    _declare_envs_in(key)
    is_users(key)


def is_users(key: str) -> bool:
    """A setting such as "Agent.gamma" is bound, and not by a recipe or its probe."""
    with _explaining_keys():
        source = gin_state.source_of(key)
    return source is not None and not source.startswith(("recipe ", PROBE))


def suggest_settings(values: Mapping[str, object], reason: str) -> dict[str, object]:
    """Bind those that the user has not, and return them. The reason is part of their source."""
    free = {key: value for key, value in values.items() if not is_users(key)}
    _apply(free, PROBE + reason)
    _check_bound_values()
    return free


def _expand_short_names() -> None:
    for option, (find, names) in _BY_SHORT_NAME.items():
        given = gin_state.current_bindings().get(EXPERIMENT, {}).get(option)
        if isinstance(given, str):
            if (name := given.lower()) not in names():
                raise ConfigError(
                    f"Experiment.{option} is {given!r}, but must be a class (@Name in gin) or one "
                    f"of: {', '.join(sorted(names()))}."
                )
            key = f"Experiment.{option}"
            _apply({key: find(name)}, gin_state.source_of(key) or gin_state.PYTHON)


def _declare_envs_in(text: str) -> None:
    """Only those that the text has a binding for, since a name could clash with one of ours."""
    bound = gin_state.current_bindings().get(EXPERIMENT, {})
    _envs.extend(re.findall(r"make_\w+_env\s*=[\s\\]*[\"']([\w.]+:\w+)[\"']", text))
    for env in [*_envs, *(bound.get(key.partition(".")[2]) for key in ENV_KEYS)]:
        module, _, name = env.rpartition(":") if isinstance(env, str) else ("", "", "")
        if re.search(rf"\b{re.escape(name or getattr(env, '__name__', '?'))}\.\w", text):
            with suppress(ImportError, TypeError):  # making the env will say what is wrong
                env = getattr(importlib.import_module(module), name, None) if module else env
            if inspect.isclass(env) or inspect.isfunction(env):
                gin_state.declare_env(env)


def _apply_file(path: Path, source: str) -> None:
    _make_importable(path.parent)
    with gin_state.attributed_to(source):
        _parse(_open_text(str(path)), str(path))


def _apply(settings: Iterable[str] | Mapping[str, object], source: str) -> None:
    with gin_state.attributed_to(source):
        if isinstance(settings, Mapping):
            for key, value in settings.items():
                bind(key, value)
        else:
            for line in settings:
                where = f"binding {line!r}"
                text = gin_text.normalise(line).strip()
                gin_text.refuse_split_numbers(text, where)
                _parse(text, where)


def load_config(*configs: PathLike, bindings: Iterable[str] = ()) -> None:
    """Parse gin files or shipped configs (by name) in order, then `bindings`.

    They add to whatever is bound already, until `gin.clear_config()`. Modules in the working
    directory or beside a file can be imported by that file.
    """
    resolve_settings(configs=configs, from_python=bindings)


def apply_stored(text: str, where: str, folders: Iterable[Path]) -> None:
    """Parse a run's own settings, whose modules may lie in `folders`. Unknown names are skipped."""
    load_config()
    for folder in folders:
        _make_importable(folder)
    _parse(text, where, skip_unknown=True)


def read_config(path: Path) -> str:
    """Return a gin file's text, without applying it."""
    before = list(_opened)
    text = _open_text(str(path)).getvalue()
    _opened[:] = before
    return text


def bind(key: str, value: Any) -> None:
    """Classes and functions are bound as references, which a run's settings.gin can hold."""
    _declare_envs_in(key)
    if isinstance(value, functools.partial) and key.endswith("_type") and not value.args:
        own = {name: one for name, one in value.keywords.items() if _is_literal(one)}
        if gin_state.is_configurable(value.func) and own == value.keywords and key in _NETWORKS:
            for name, one in own.items():
                bind(f"{gin_state.gin_name(value.func)}.{name}", one)
            value = value.func
    if callable(value) and key not in ENV_KEYS and gin_state.is_configurable(value):
        value = gin.config.parse_value(f"@{gin_state.gin_name(value)}")
    elif callable(value) and key.endswith("_type"):
        value = copy_of_callable(key, value)  # gin copies it at each use, and would not explain
    with _explaining_keys():
        gin.bind_parameter(key, value)


def copy_of_callable(key: str, value: Callable[..., Any]) -> Callable[..., Any]:
    """Copy a method together with its object. A class or a function is returned as it is."""
    try:
        return copy.deepcopy(value)
    except (TypeError, RuntimeError) as error:
        raise ConfigError(
            f"{key} belongs to an object that cannot be copied ({error}). If one object can serve "
            "every use, give a plain function that calls it."
        ) from error


def _is_literal(value: object) -> bool:
    return value is None or isinstance(value, bool | int | float | str)


@contextmanager
def _explaining_keys() -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise ConfigError(_explain(str(error).splitlines()[0])) from error


def shipped_names() -> list[str]:
    return sorted(path.stem for path in SHIPPED.glob("*.gin"))


def find_config(name: PathLike) -> Path:
    text = os.fspath(name)
    for path in (Path(text), SHIPPED / text, SHIPPED / f"{text}.gin"):
        if path.is_file():
            return path
    raise ConfigError(
        f"There is no config '{text}'.{suggestion(text, shipped_names())} "
        f"Give the path of a gin file, or one of: {', '.join(shipped_names())}."
    )


def _make_importable(folder: Path) -> None:
    """Let configs import the modules and include the files in `folder`."""
    place = str(folder.resolve())
    if place not in sys.path:
        sys.path.append(place)
    gin_state.search_first(place, str(SHIPPED))


def _open_text(path: str) -> io.StringIO:
    if (place := Path(path).resolve()) == _AUTO and _AUTO in _opened:
        return io.StringIO()  # it is the recipe, and a second reading would make it the user's
    try:
        content = Path(path).read_bytes()
    except OSError as error:
        raise ConfigError(f"Cannot read {path}: {error.strerror}.") from error
    text = re.sub(r"\r\n?", "\n", gin_text.decode(content, path))
    text = gin_text.normalise(text)
    gin_text.refuse_split_numbers(text, path)
    _opened.append(place)
    file = io.StringIO(text)
    file.name = path  # gin quotes it in errors
    return file


def _parse(source: io.StringIO | str, where: str, skip_unknown: bool = False) -> None:
    _declare_envs_in(source if isinstance(source, str) else source.getvalue())
    try:
        gin.parse_config(source, skip_unknown)
    except SyntaxError as error:
        place = f"{error.filename}, line {error.lineno}" if error.filename else where
        line = (error.text or "").strip()
        said = error.msg.partition("\n")[0]
        usual = "Write Class.setting = value, with text in straight quotes and classes as @Name."
        cause = gin_text.cause_in(line) or f"{said} {usual}"
        raise ConfigError(f"{place}: cannot read '{line}': {cause}") from error
    except tokenize.TokenError as error:
        raise ConfigError(f"{where}: a bracket or quote is never closed.") from error
    except RecursionError as error:
        raise ConfigError(f"{where}: a config includes itself.") from error
    except (ValueError, KeyError, TypeError, ImportError, OSError) as error:
        problem = str(error).splitlines()[0]
        if place_match := re.search(r'In file "(.+)", line (\d+)', str(error)):
            where = "{}, line {}".format(*place_match.groups())
        raise ConfigError(f"{where}: {_explain(problem)}") from error


def _explain(problem: str) -> str:
    if match := re.search(r"Configurable '(.+)' doesn't have a parameter named '(.+)'", problem):
        owner, name = match.groups()
        return f"{owner} has no setting '{name}'.{suggestion(name, gin_state.parameters_of(owner))}"
    if match := re.search(r"No configurable matching (?:reference )?'@?([^'(]+)", problem):
        short_names = [name.rpartition(".")[2] for name in gin_state.registered()]
        near = suggestion(match[1].rpartition(".")[2], short_names)
        hint = " Your own code needs @gin.configurable, and an import line in the config."
        return f"gin knows nothing called '{match[1]}'.{near or hint}"
    return problem


def _check_bound_values() -> None:
    """Refuse a bad value now, even if its class is built much later."""
    bindings = gin_state.current_bindings()
    for (_, owner), values in bindings.items():
        for name, value in values.items():
            key = f"{owner.rpartition('.')[2]}.{name}"
            ours = owner.startswith("amago_like.")
            if repr(value).startswith("%") and value.selector == "gin.macro":
                if value.config_key not in bindings:
                    raise ConfigError(f"{key} uses the macro {value!r}, which is never defined.")
            elif repr(value).endswith("()") and ours and name.endswith(_NOT_BUILT):
                raise ConfigError(f"{key} is {value!r}, but must be written without brackets.")
            elif ours and not re.search("[@%]", repr(value)):
                parameter = gin_state.parameters_of(owner).get(name)
                checked(key, value, parameter and parameter.annotation)
